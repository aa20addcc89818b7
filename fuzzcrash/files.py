"""Where fuzzcrash keeps files of its own, and how it writes any file: whole or not at all."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

_SCRATCH_PREFIX = "fuzzcrash-"
UNFINISHED = ".fuzzcrash-part"


def write_together(files: Mapping[Path, bytes], durable: bool = False) -> None:
    """Replace files with private ones, in order and only once all are written. `durable` ones survive a power cut."""
    written: dict[str, Path] = {}
    try:
        for path, data in files.items():
            handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=UNFINISHED)
            written[temporary] = path
            with open(handle, "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(handle)
        for temporary, path in written.items():
            os.replace(temporary, path)
        for folder in {path.parent for path in files} if durable else ():
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # Not every file system can.
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                os.fsync(handle)
    except BaseException:
        for temporary in written:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        raise


def write_atomically(path: Path, data: bytes, durable: bool = False) -> None:
    write_together({path: data}, durable)


def sweep_unfinished(folder: Path) -> None:
    """Remove what killed writers left in a folder whose writers hold its lock."""
    with locked(folder):
        for path in folder.glob(f".*{UNFINISHED}"):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of a folder. The lock ends with its holder, however that ends."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def cache_folder() -> Path:
    """The folder for catalogs and symbol tables. All of it can be made again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fuzzcrash"
    for folder in home, Path(tempfile.gettempdir()) / f"fuzzcrash.cache.{os.getuid()}":
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.lstat().st_uid == os.getuid() and os.access(folder, os.W_OK):
                return folder
    raise PermissionError(13, "no cache folder can be written; set XDG_CACHE_HOME", str(home))


def _sweep_scratch() -> None:
    """Remove the scratch folders of killed processes: they are marked as ours, and nobody holds their lock."""
    for mark in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*/.scratch"):
        with contextlib.suppress(OSError), mark.open() as file:
            if mark.parent.lstat().st_uid == os.getuid():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(mark.parent)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder for one sandbox."""
    _sweep_scratch()
    with contextlib.ExitStack() as stack:
        stack.callback(_sweep_scratch)  # A run ends its lanes in the middle of their jobs, and its servers after them.
        name = stack.enter_context(tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, ignore_cleanup_errors=True))
        folder = Path(name).resolve()
        with (folder / ".new").open("w") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX)
            (folder / ".new").rename(folder / ".scratch")
            yield folder
