"""Indent source text, and break a long call into lines."""

from collections.abc import Iterable

WIDTH = 120
INDENT = "    "


def indent(lines: Iterable[str]) -> list[str]:
    return [INDENT + part if part else "" for line in lines for part in line.split("\n")]


def wrap(function: str, arguments: list[str], room: int, brackets: str = "()") -> str:
    joined = ", ".join(arguments)
    if len(function) + len(joined) + 2 <= room:
        return function + joined.join(brackets)
    rows = [""]
    for argument in arguments:
        if rows[-1] and len(rows[-1] + argument) + 2 * len(INDENT) >= WIDTH:
            rows.append("")
        rows[-1] += f"{argument}, "
    return "\n".join([function + brackets[0], *(INDENT + row.rstrip() for row in rows), brackets[1]])
