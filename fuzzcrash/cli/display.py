"""What commands show in a terminal. Without a terminal, it prints plain lines."""

import contextlib
import io
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from fuzzcrash.report.grouping import Family
from fuzzcrash.report.index import Summary
from fuzzcrash.report.views import View, one_line, printable
from fuzzcrash.triage.finding.identity import Severity

STYLES = {"high": "bold red", "medium": "yellow", "fails": "red", "gone": "green", "none": "dim"}
_COLUMNS = ("id", "severity", "hits", "notes", "title")
_MOST_MEMBERS = 3
_MOST_DRAWN = 500


class _Output(io.FileIO):
    """A standard stream whose reader may go away, as `head` does. The command then still ends with its own status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def open_standard_streams() -> None:
    for name in "stdout", "stderr":
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            file = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
            setattr(
                sys,
                name,
                io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=stream.line_buffering),
            )


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "") -> None:
    print(one_line(text))


def note(text: str) -> None:
    """A line that is not part of a command's result. A closed terminal, or a log on a full disk, stops nothing."""
    with contextlib.suppress(OSError):
        print(one_line(text), file=sys.stderr, flush=True)


def document(data: object) -> None:
    # Indenting takes Python's slow encoder, so a long list gets one line for each item.
    if isinstance(data, list) and len(data) > _MOST_DRAWN:
        print("[", ",\n".join(map(json.dumps, data)), "]", sep="\n")
    else:
        print(json.dumps(data, indent=2))


def _grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold", show_header=bool(header))
    columns = list(zip(*filter(None, [header, *rows]), strict=True))
    room = console().width
    for position, column in enumerate(columns):
        # The last column gets what is left of the line.
        width = max(map(len, column)) if position < len(columns) - 1 else max(room, 10)
        grid.add_column(Text(header[position]) if header else "", no_wrap=True, max_width=width)
        room -= width + 2
    for row in rows:
        grid.add_row(*(Text(cell, STYLES.get(cell, "")) for cell in row))
    return grid


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [[one_line(cell) for cell in row] for row in rows]
    if sys.stdout.isatty() and len(cells) <= _MOST_DRAWN:
        console().print(_grid(header, cells))
        return
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    for row in [header, *cells]:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def facts(pairs: Mapping[str, str]) -> None:
    width = max(map(len, pairs), default=0)
    for name, text in pairs.items():
        say(f"{name.ljust(width)}  {text}")


def script(source: str) -> None:
    if sys.stdout.isatty():
        console().print(Syntax(printable(source).rstrip(), "python", background_color="default"), soft_wrap=True)
    else:
        print(printable(source).rstrip())


def _row(one: Summary, indent: str = "") -> list[str]:
    cause = f". Cause: {one.cause}" if one.cause else ""
    return [indent + one.id, one.severity, str(one.hits), one.notes, one.title + cause]


def findings(found: Iterable[Summary]) -> None:
    table(_COLUMNS, map(_row, found))


def families(found: Iterable[Family]) -> None:
    """A family of one is shown as its finding, and any other with its first members."""
    rows = []
    for family in found:
        first, rest = family.members[:_MOST_MEMBERS], len(family.members) - _MOST_MEMBERS
        if first[1:]:
            hits, cause = sum(one.hits for one in family.members), f". Cause: {family.cause}" if family.cause else ""
            rows.append([family.name, first[0].severity, str(hits), "", family.title + cause])
        rows += [_row(one, "  " if first[1:] else "") for one in first]
        if rest > 0:
            rows.append(["", "", "", "", f"and {rest:,} more: fuzzcrash list {family.name}"])
    table(_COLUMNS, rows)


def finding(view: View, with_script: bool) -> None:
    say(f"{view.finding.id}: {view.finding.diagnosis.title}")
    facts(view.facts() | {"File": str(view.path)})
    if view.stack():
        say()
        for frame in view.stack():
            say(f"  {frame}")
    if with_script:
        say()
        script(view.script())


def by_severity(counts: Mapping[str, int], unconfirmed: int = 0) -> str:
    total, parts = sum(counts.values()), [f"{counts[name]:,} {name}" for name in Severity if counts.get(name)]
    doubt = f"; {unconfirmed:,} unconfirmed" if unconfirmed else ""
    return f"{total:,} finding{'' if total == 1 else 's'}" + (f" ({', '.join(parts)}{doubt})" if parts else "")


@contextlib.contextmanager
def activity(what: str) -> Iterator[Callable[[str], None]]:
    """Shows on standard error that something is going on, and takes the latest news of it."""
    if sys.stderr.isatty():
        with console(stderr=True).status(Text(one_line(what))) as status:
            yield lambda news: status.update(Text(one_line(f"{what}: {news}")))
        return
    shown = time.monotonic()
    note(what)

    def tell(news: str) -> None:
        nonlocal shown
        if time.monotonic() - shown > 2:
            shown = time.monotonic()
            note(f"  {news}")

    yield tell
