"""Turn parsed arguments into the findings and the output file that they name."""

import contextlib
from argparse import Namespace
from pathlib import Path

from fuzzcrash.cli import display
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.files import write_atomically
from fuzzcrash.report.index import summarize
from fuzzcrash.report.views import View
from fuzzcrash.store import findings
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.finding.finding import Finding


def named_views(arguments: Namespace) -> list[View]:
    """The findings that the command line names, or else all of them, most serious first."""
    folder = Store(arguments.out)
    if getattr(arguments, "names", None):
        paths = dict.fromkeys(path for name in arguments.names for path in folder.locate_all(name))
        return [View(path, findings.load(path)) for path in paths]
    for problem in folder.refresh().unreadable.values():
        display.note(f"warning: {problem}")
    return [View(folder.path(one.id), one) for one in sorted(folder.findings.values(), key=lambda one: one.rank())]


def is_open(finding: Finding) -> bool:
    return summarize(finding).is_open


def write_output(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():
        with contextlib.suppress(BrokenPipeError):
            path.write_text(text)  # It is a device or a pipe, such as /dev/stdout, which must not be replaced.
    else:
        write_atomically(path.resolve(), text.encode())


def check_output(path: Path | None) -> None:
    if path and (path.is_dir() or not path.absolute().parent.is_dir() or path.suffix == ".pkl"):
        raise FuzzcrashError(
            f"cannot write {path}: it is a folder or a finding, or its folder is missing. Give another -o."
        )
    if path and not path.exists():
        findings.check_writable(path.parent, "-o")
