"""Read the file that somebody hands over, and make a script of it."""

import ast
import codecs
import stat
import subprocess
from pathlib import Path

from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.minimizer.reading.blocks import Block, Line
from fuzzcrash.minimizer.reading.pasted import program
from fuzzcrash.minimizer.reading.syntax import error_in, insert_before, parse
from fuzzcrash.sandbox.scripts import Script

LARGEST_SCRIPT = 1 << 20
_TAKEN_FOR_GRANTED = {"np": "numpy", "tf": "tensorflow"}


def _read(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise FuzzcrashError(f"{path} is not a regular file. Give the path of a Python script.")
        with path.open("rb") as file:
            data = file.read(LARGEST_SCRIPT + 1)
    except OSError as error:
        raise FuzzcrashError(f"cannot read {path}: {error.strerror}. Give the path of a Python script.") from None
    if len(data) > LARGEST_SCRIPT:
        advice = "Clear its outputs." if path.suffix == ".ipynb" else "Cut it down to the part that fails."
        raise FuzzcrashError(f"{path} is larger than {LARGEST_SCRIPT >> 20} MB. {advice}")
    return data


def _is_valid_for(python: str | None, source: str) -> bool:
    """Whether another Python, which may be newer than ours, accepts a source. It only parses it."""
    if not python:
        return False
    ask = [python, "-I", "-S", "-c", "import ast, sys; ast.parse(sys.stdin.buffer.read())"]
    try:
        return not subprocess.run(ask, input=source.encode(), capture_output=True, timeout=60).returncode
    except (OSError, subprocess.TimeoutExpired):
        return False


def _refusal(path: Path, error: SyntaxError, lines: list[Line]) -> FuzzcrashError:
    if not error.lineno:
        return FuzzcrashError(f"{path} is not Python: {error.msg}. Give a plain script.")
    place = lines[min(error.lineno, len(lines)) - 1].place
    # Python's own line numbers count the code alone, and not the file.
    message = error.msg.partition(" (detected at line")[0].partition(" on line ")[0]
    return FuzzcrashError(f"{path} is not Python: {message} ({place}). Mend that line.")


def _with_imports(source: str) -> str:
    """Add missing imports of `tf` and `np` just before their first use, so that earlier settings still take effect."""
    for name, module in _TAKEN_FOR_GRANTED.items():
        tree = parse(source)
        if any(isinstance(node, ast.alias) and (node.asname or node.name) == name for node in ast.walk(tree)):
            continue
        for statement in tree.body:
            uses = [node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id == name]
            if uses:
                if all(isinstance(use.ctx, ast.Load) for use in uses):
                    source = insert_before(source, statement, [f"import {module} as {name}"])
                break
    return source


def read_script(path: Path, python: str | None = None) -> Script:
    """The script in a file of Python, a notebook or a page. `python` is the target, if that is another than ours."""
    data = _read(path)
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeError:
        text = data.decode("latin-1")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = program(text, is_page=path.suffix.lower() in (".md", ".markdown"))
    source = Block("python", lines).text
    if error := error_in(source):
        if not _is_valid_for(python, source):
            raise _refusal(path, error, lines)
    elif all(isinstance(statement, ast.Pass) for statement in parse(source).body):
        raise FuzzcrashError(f"{path} holds no code. Give a script that fails.")
    else:
        source = _with_imports(source)
    # Python refuses some encodings that we read.
    is_the_file = source == text and (error is not None or not error_in(data))
    folders = tuple(dict.fromkeys([str(Path.cwd()), str(path.resolve().parent)]))
    return Script(source, str(path.absolute()) if is_the_file else "", folders)
