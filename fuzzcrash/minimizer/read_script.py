"""Python source out of a script as people paste it: from a web page, a notebook or a console."""

import ast
import codecs
import re
import stat
import textwrap
import warnings
from pathlib import Path

from fuzzcrash.errors import FuzzcrashError

LARGEST_SCRIPT = 1 << 20
_FENCE = re.compile(
    r"^[ \t]*(```+|~~~+)[ \t]*([\w+-]*)[^\n`]*\n(.*?)(?:^[ \t]*\1[`~]*[ \t]*$|\Z)", re.MULTILINE | re.DOTALL
)
_PROMPT = re.compile(r"[ \t]*(?:>>> ?|(?:\.\.\.|In \[\d*\]:|\.{3,}:)(?: |$))(.*)")
_NOT_PYTHON = re.compile(r"^([ \t]*)(?:!|%|\$ |pip3? install ).*", re.MULTILINE)
_MOST_MAGICS = 50
_LANGUAGES = ("", "py", "python", "python3", "pycon", "ipython", "shell")


def _first_error(source: str) -> int | None:
    """The index of the first line that Python refuses, if there is one."""
    try:
        parse(source)
    except SyntaxError as error:
        return (error.lineno or 0) - 1
    except (ValueError, RecursionError, MemoryError):
        return -1
    return None


def _parses(source: str) -> bool:
    return _first_error(source) is None


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _block(text: str) -> str:
    if re.search(r"^[ \t]*(>>>|In \[\d*\]:)", text, re.MULTILINE):
        # The lines without a prompt are what the console printed.
        text = "\n".join(typed[1] for typed in map(_PROMPT.fullmatch, text.split("\n")) if typed)
    text = textwrap.dedent(text)
    lines = text.split("\n")
    # Only a line that Python refuses is a notebook's: a continuation line can begin with "%" or "!=" too.
    for _ in range(_MOST_MAGICS):
        number = _first_error("\n".join(lines))
        if number is None or not 0 <= number < len(lines) or not (magic := _NOT_PYTHON.match(lines[number])):
            break
        continued, lines[number] = lines[number].endswith("\\"), f"{magic[1]}pass"
        while continued and (number := number + 1) < len(lines):
            continued, lines[number] = lines[number].endswith("\\"), ""
    return "\n".join(lines)


def clean(text: str) -> str:
    """Source that is already valid stays as it is, whatever its strings hold."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if _parses(text):
        return text
    text = text.replace("\u00a0", " ")
    blocks = [_block(body) for _, language, body in _FENCE.findall(text) if language.lower() in _LANGUAGES]
    # A report's other blocks hold its log, and one like "Killed" happens to be Python.
    return "\n".join(
        [block for block in blocks if _parses(block) and re.search(r"[(=]|import ", block)]
        or blocks[:1]
        or [_block(text)]
    )


def _is_tf_or_np(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id in ("tf", "np")


def read_script(path: Path) -> str:
    """The source of a pasted script, without comments, and importing `tf` and `np` if it takes them for granted."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise FuzzcrashError(f"{path} is not a regular file. Give the path of a Python script.")
        with path.open("rb") as file:
            data = file.read(LARGEST_SCRIPT + 1)
    except OSError as error:
        raise FuzzcrashError(f"cannot read {path}: {error.strerror}. Give the path of a Python script.") from None
    if len(data) > LARGEST_SCRIPT:
        raise FuzzcrashError(f"{path} is larger than {LARGEST_SCRIPT >> 20} MB. Cut it down to the part that fails.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeError:
        text = data.decode("latin-1")
    try:
        tree = parse(clean(text))
        source = ast.unparse(tree)
    except SyntaxError as error:
        raise FuzzcrashError(f"{path} is not Python: {error.msg} (line {error.lineno or 1}). Mend that line.") from None
    except (ValueError, RecursionError, MemoryError):
        raise FuzzcrashError(f"{path} is not Python, or is nested too deeply. Give a plain script.") from None
    if not tree.body:
        raise FuzzcrashError(f"{path} holds no code. Give a script that fails.")
    bound = {alias.asname or alias.name for alias in ast.walk(tree) if isinstance(alias, ast.alias)}
    used = {name.id for name in ast.walk(tree) if isinstance(name, ast.Name)} - bound
    imports = [
        f"import {module} as {name}\n" for name, module in (("np", "numpy"), ("tf", "tensorflow")) if name in used
    ]
    # They go just before their first use, which is after `from __future__` and after what the import must see.
    uses = (at for at, statement in enumerate(tree.body) if any(_is_tf_or_np(node) for node in ast.walk(statement)))
    first = next(uses, 0)
    tree.body[first:first] = parse("".join(imports)).body
    return (ast.unparse(tree) if imports else source) + "\n"
