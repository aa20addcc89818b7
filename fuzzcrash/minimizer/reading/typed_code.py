"""The Python in one block of text, without what a shell, a console or a notebook has put around it."""

import re
import shlex
import textwrap

from fuzzcrash.minimizer.reading.blocks import Block, Line
from fuzzcrash.minimizer.reading.syntax import error_in

_SETTING = r"[A-Z_][A-Z0-9_]*=(?:\"[^\"\n]*\"|'[^'\n]*'|\S*)"
_COMMAND = rf"[ \t]*(?:\S*[$#] |!)?(?:.*&& *)?(?P<settings>(?:{_SETTING} +)*)"
_PYTHON = r"\S*python[\d.]*(?: +-[XW] +\S+| +-[a-bd-ln-zA-Z]*)*"
_HERE_DOCUMENT = re.compile(
    rf"{_COMMAND}(?=(?:{_PYTHON} *<<|(?:cat|tee)\b.*(?:\.py\b|\| *{_PYTHON})))[^<]*<<-? *[\"'\\]?(?P<end>\w+).*"
)
_INLINE = re.compile(rf"{_COMMAND}{_PYTHON} +-c *(?P<rest>[\"'].*)")
_EXPORT = re.compile(rf"[ \t]*(?:\$ )?export +(?P<settings>(?:{_SETTING} *)+)")
_HAS_PROMPT = re.compile(r"[ \t]*(>>>|In \[\d*\]:)")
_PROMPT = re.compile(r"[ \t]*(?:>>> ?|(?:\.\.\.|In \[\d*\]:|\.{3,}:)(?: |$))(.*)")
_FOREIGN_CELL = re.compile(r"\s*%%(?!time|capture|prun|python|(write)?file .*\.py\b)")
# What each kind of line that Python refuses stands for. The first match wins.
_MAGICS = (
    (r"(\s*)%(?:set_)?env +(\w+)[= ] *([^\s'\\]*)\s*", r"\1import os; os.environ['\2'] = '\3'"),
    (r"(\s*)%(?:time|timeit|prun) +(?:-[nr] *\d+ +|-[oq] +)*(\S.*)", r"\1\2"),
    (r"(\s*\w+ *= *)[!%].*", r"\1[]"),
    (r"(\s*)(?:(?:!|%|\$ |(?:python[\d.]* -m )?pip3? install |python[\d.]* +\S+\.py).*|[\w.]+\?\??)", r"\1pass"),
)
_MOST_MAGICS = 200


def _environment(place: str, settings: str) -> list[Line]:
    pairs = (word.partition("=") for word in _words(settings))
    return [Line(place, f"import os; os.environ[{name!r}] = {value!r}") for name, _, value in pairs]


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return []


def _first_word(text: str) -> str | None:
    """The quoted word that a text starts with, as the shell reads it."""
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return lexer.get_token()
    except ValueError:
        return None


def _dedented(lines: list[Line]) -> list[Line]:
    texts = textwrap.dedent(Block("", lines).text).split("\n")
    return [line._replace(text=text) for line, text in zip(lines, texts, strict=False)]


def _from_shell(lines: list[Line]) -> list[Line]:
    """What shell commands hand to Python, by a here-document or `-c`, with the variables that they set for it."""
    exported: list[Line] = []
    code: list[Line] = []
    at = 0
    while at < len(lines):
        line, at = lines[at], at + 1
        if export := _EXPORT.fullmatch(line.text):
            exported += _environment(line.place, export["settings"])
        elif here := _HERE_DOCUMENT.fullmatch(line.text):
            ends = (end for end in range(at, len(lines)) if lines[end].text.strip() == here["end"])
            end = next(ends, len(lines))
            code += _environment(line.place, here["settings"]) + _dedented(lines[at:end])
            at = end + 1
        elif inline := _INLINE.fullmatch(line.text):
            word = _first_word("\n".join([inline["rest"], *(later.text for later in lines[at:])]))
            texts = (word or inline["rest"]).split("\n")
            typed = [old._replace(text=text) for old, text in zip(lines[at - 1 :], texts, strict=False)]
            code += _environment(line.place, inline["settings"]) + _dedented(typed)
            at += len(texts) - 1
    return exported + code if code else []


def _without_magics(lines: list[Line]) -> list[Line]:
    """Translate a notebook's magics. Only lines that Python refuses count, as a continuation may begin with "%" too."""
    for _ in range(_MOST_MAGICS):
        error = error_in(Block("", lines).text)
        at = (error.lineno or 0) - 1 if error else -1
        if not 0 <= at < len(lines):
            break
        matches = (found.expand(means) for form, means in _MAGICS if (found := re.fullmatch(form, lines[at].text)))
        if (meant := next(matches, None)) is None:
            break
        is_dropped = meant.strip() == "pass"
        while is_dropped and lines[at].text.endswith("\\") and at + 1 < len(lines):
            lines[at : at + 2] = [lines[at]._replace(text=lines[at + 1].text)]
        lines[at] = lines[at]._replace(text=meant)
    return lines


def _is_a_shell_session(lines: list[Line], as_python: list[Line]) -> bool:
    """Whether a block is commands that start Python, and not Python with a command in it."""
    starts = (at for at, line in enumerate(lines) if _HERE_DOCUMENT.fullmatch(line.text) or _INLINE.match(line.text))
    first = next(starts, None)
    if first is None or any(re.match(r"(import|from) \w", line.text) for line in lines[:first]):
        return False
    text = Block("", as_python).text
    return bool(_HERE_DOCUMENT.fullmatch(lines[first].text) or error_in(text) or "(" not in text)


def typed_code(lines: list[Line]) -> list[Line]:
    """The lines of a block as Python would get them."""
    lines = _dedented(lines)
    if _FOREIGN_CELL.match(Block("", lines).text):
        return _from_shell(lines)
    if any(_HAS_PROMPT.match(line.text) for line in lines):
        # The lines without a prompt are what the console printed.
        lines = [line._replace(text=typed[1]) for line in lines if (typed := _PROMPT.fullmatch(line.text))]
    as_python = _without_magics(_dedented(lines))
    return _from_shell(lines) if _is_a_shell_session(lines, as_python) else as_python
