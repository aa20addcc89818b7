"""Have a kept script carry the modules and the files that it names, so that it needs no path of this machine."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from fuzzcrash.minimizer.reading.syntax import with_prologue

_MOST_BYTES, _MOST_FILES = 64 << 10, 32
# Minimizing never cuts into this function, or it could leave a script that writes into its reader's folder.
_UNPACK = """def unpack_files(files):
    import os, sys, tempfile
    os.chdir(tempfile.mkdtemp())
    sys.path.insert(0, os.getcwd())
    for name, data in files.items():
        os.makedirs(os.path.dirname(name) or '.', exist_ok=True)
        with open(name, 'wb') as file:
            file.write(data)"""
UNPACKER = "unpack_files"


def with_relative_paths(source: str, folders: Sequence[str]) -> str:
    """The source with each quoted path inside one of its folders made relative to that."""
    for folder in sorted(folders, key=len, reverse=True):
        if folder != "/":
            source = re.sub(rf"(?<=['\"]){re.escape(folder)}(/|(?=['\"]))", lambda end: "" if end[1] else ".", source)
    return source


def _named(source: str, folder: Path) -> Iterator[Path]:
    """The entries of a folder that a source may name: as a module, or as a part of a quoted path."""
    words = set(re.findall(r"\w+", " ".join(re.findall(r"^\s*(?:import|from) .*", source, re.MULTILINE))))
    names = {*words, *(f"{word}.py" for word in words), *re.findall(r"(?<=['\"/])[^'\"/\n]+(?=['\"/])", source)}
    return (entry for entry in sorted(folder.glob("*")) if entry.name in names)


def _reached(
    source: str, folders: Sequence[str], paths_of: Callable[[Path], Iterable[Path]]
) -> Iterator[tuple[str, Path]]:
    """Yield the paths that a source needs, and those that the modules among them need, each with its relative name.

    `paths_of` gives the paths that are needed when an entry of one of the folders is named.
    """
    seen, sources = set[tuple[Path, Path]](), [source]
    while sources:
        text = sources.pop()
        for folder in map(Path, folders):
            for path in (path for entry in _named(text, folder) for path in paths_of(entry)):
                if (folder, path) in seen:
                    continue
                seen.add((folder, path))
                yield str(path.relative_to(folder)), path
                if path.suffix == ".py":
                    with contextlib.suppress(OSError):
                        sources.append(path.read_bytes().decode(errors="replace"))


def named_entries(source: str, folders: Sequence[str]) -> set[str]:
    """The names of the entries of some folders that a source may need, itself or through the modules among them."""
    return {name for name, _ in _reached(source, folders, lambda entry: [entry])}


def _readable_files(entry: Path) -> Iterator[Path]:
    """Yield a file, or each file in a folder except compiled Python."""
    inside = (Path(root, name) for root, _, names in os.walk(entry) for name in names if not name.endswith(".pyc"))
    return (path for path in (inside if entry.is_dir() else [entry]) if path.is_file() and os.access(path, os.R_OK))


def _files(source: str, folders: Sequence[str]) -> dict[str, bytes] | None:
    """The contents of the files that a source needs, by relative path. None if they are too many or too large."""
    files, room = dict[str, bytes](), _MOST_BYTES

    def not_yet_carried(entry: Path) -> Iterator[Path]:
        return (path for path in _readable_files(entry) if str(path.relative_to(entry.parent)) not in files)

    for name, path in _reached(source, folders, not_yet_carried):
        room -= path.stat().st_size
        if room < 0 or len(files) >= _MOST_FILES:
            return None
        files[name] = path.read_bytes()
    return files


def carrying_its_files(source: str, folders: Sequence[str]) -> str | None:
    """The source with lines that first write its files into a new folder. None if it has none, or too many."""
    if not (files := _files(source, folders)):
        return None
    own_place = ["import os", "__file__ = os.path.abspath('script.py')"] if "__file__" in source else []
    return with_prologue(source, [_UNPACK, f"{UNPACKER}({files!r})", *own_place])
