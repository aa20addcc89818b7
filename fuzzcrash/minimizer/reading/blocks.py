"""Split a notebook or a Markdown page into its blocks of code. Each line keeps its place in the user's file."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_FENCE = re.compile(r"(?P<before>[ \t>]*(?:(?:[-*+]|\d+\.) +)?)(?P<marks>`{3,}|~{3,})[ \t]*(?P<language>[\w+-]*)[^`]*")
_QUOTE = r"[ \t]*> ?"


class Line(NamedTuple):
    place: str
    text: str


class Block(NamedTuple):
    language: str
    lines: list[Line]

    @property
    def text(self) -> str:
        return "\n".join(line.text for line in self.lines)


def numbered(text: str, within: str = "") -> list[Line]:
    return [Line(f"{within}line {number}", line) for number, line in enumerate(text.split("\n"), 1)]


def cells(text: str) -> list[Block] | None:
    """The code cells of a notebook, or None if the text is not one."""
    try:
        return [
            Block("python", numbered("".join(cell["source"]).replace("\r\n", "\n"), f"cell {number}, "))
            for number, cell in enumerate(json.loads(text)["cells"], 1)
            if cell["cell_type"] == "code"
        ]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def unquoted(lines: list[Line]) -> list[Line]:
    """The lines without the marks of a quotation that covers them all."""
    while any(line.text.strip() for line in lines) and all(
        re.match(r"[ \t]*(>(?!>> ?\S)|$)", line.text) for line in lines
    ):
        lines = [line._replace(text=re.sub(f"^{_QUOTE}", "", line.text)) for line in lines]
    return lines


def _is_bare(line: Line) -> bool:
    fence = _FENCE.fullmatch(line.text)
    return bool(fence and not fence["language"])


def _closes_twice(lines: list[Line]) -> bool:
    """Whether the next fence is followed at once by another, and neither names a language."""
    filled = [line for line in lines if line.text.strip(" \t>")]
    at = next((at for at, line in enumerate(filled) if _FENCE.fullmatch(line.text)), len(filled))
    return len(filled[at : at + 2]) == 2 and all(map(_is_bare, filled[at : at + 2]))


def fenced(lines: list[Line]) -> Iterator[Block]:
    """The fenced blocks of a page. GitHub's forms put a fence around a field, and people paste their own inside it."""
    opened: list[re.Match[str]] = []
    body: list[Line] = []
    for at, line in enumerate(lines):
        fence = _FENCE.fullmatch(line.text)
        is_empty = not any(earlier.text.strip() for earlier in body) if fence else False
        if fence and (not opened or (is_empty and (fence["language"] or _closes_twice(lines[at + 1 :])))):
            opened.append(fence)
        elif fence and fence["marks"].startswith(opened[-1]["marks"]):
            yield Block(opened[-1]["language"].lower(), body)
            opened, body = [*opened, fence] if fence["language"] else opened[:-1], []
            # A fence with a language opens a block. Unless that has an end of its own, the last one lacked its end.
            if fence["language"] and not _closes_twice(lines[at + 1 :]):
                opened = [fence]
        elif opened:
            depth = opened[-1]["before"].count(">")
            text = re.sub(rf"^(?:{_QUOTE}){{0,{depth}}}", "", line.text)
            closed = re.fullmatch(rf"(.*[^`~\s])\s*{opened[-1]['marks']}\s*", text)
            body.append(line._replace(text=closed[1] if closed else text))
            if closed:
                yield Block(opened.pop()["language"].lower(), body)
                body = []
    if opened:
        yield Block(opened[-1]["language"].lower(), body)


def has_fences(lines: list[Line]) -> bool:
    """Whether there is a fence that is not inside a docstring."""
    first = next((at for at, line in enumerate(lines) if _FENCE.fullmatch(line.text)), None)
    before = Block("", lines[:first]).text
    return first is not None and not (before.count('"""') % 2 or before.count("'''") % 2)


def indented(lines: list[Line]) -> Iterator[Block]:
    """The blocks of a page that are marked by their indentation alone."""
    body: list[Line] = []
    for before, line in zip([Line("", ""), *lines], [*lines, Line("", "end")], strict=True):
        is_indented = line.text.startswith(("    ", "\t"))
        if (is_indented and not before.text.strip()) or (body and (is_indented or not line.text.strip())):
            body.append(line)
        elif body:
            yield Block("", body)
            body = []
