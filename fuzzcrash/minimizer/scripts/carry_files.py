"""Have a kept script carry the modules and the files that it names, so that it needs no path of this machine."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fuzzcrash.minimizer.reading.syntax import with_prologue

_MOST_BYTES, _MOST_FILES = 64 << 10, 32
# Minimizing keeps this whole, or it could leave a script that writes into its reader's folder.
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


def named_entries(source: str, folders: Sequence[str]) -> set[str]:
    """The names of the files and folders that a source may need in its own, with those that its modules name."""
    found, sources = set[str](), [source]
    while sources:
        text = sources.pop()
        for entry in [entry for folder in folders for entry in _named(text, Path(folder)) if entry.name not in found]:
            found.add(entry.name)
            if entry.suffix == ".py":
                with contextlib.suppress(OSError):
                    sources.append(entry.read_text(errors="replace"))
    return found


def _files(source: str, folders: Sequence[str]) -> dict[str, bytes] | None:
    """Those that a source names, and that its modules name, by their relative paths. None if they are too many."""
    files, sources, room = dict[str, bytes](), [source], _MOST_BYTES
    while sources:
        text = sources.pop()
        for folder in map(Path, folders):
            for entry in _named(text, folder):
                inside = (
                    Path(root, name) for root, _, names in os.walk(entry) for name in names if not name.endswith(".pyc")
                )
                for path in inside if entry.is_dir() else [entry]:
                    if (
                        (name := str(path.relative_to(folder))) not in files
                        and path.is_file()
                        and os.access(path, os.R_OK)
                    ):
                        if (room := room - path.stat().st_size) < 0 or len(files) >= _MOST_FILES:
                            return None
                        files[name] = path.read_bytes()
                        sources += [files[name].decode(errors="replace")] if path.suffix == ".py" else []
    return files


def carrying_its_files(source: str, folders: Sequence[str]) -> str | None:
    """The source with lines that first write its files into a new folder. None if it has none, or too many."""
    if not (files := _files(source, folders)):
        return None
    own_place = ["import os", "__file__ = os.path.abspath('script.py')"] if "__file__" in source else []
    return with_prologue(source, [_UNPACK, f"{UNPACKER}({files!r})", *own_place])
