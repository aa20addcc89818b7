"""The commands that only read the folder of findings: `list`, `status`, `show` and `report`."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from fuzzcrash.cli import display, screen
from fuzzcrash.cli.commands.shared import check_output, is_open, named_views, write_output
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.report import html, markdown, regression_test, sarif
from fuzzcrash.report.grouping import grouped
from fuzzcrash.report.index import Index, Summary, read_status, summarize


def _filtered(summaries: Sequence[Summary], index: Index, arguments: Namespace) -> list[Summary]:
    """The findings that pass `--severity`, `--status` and `--new`."""
    last = index.last_run() if arguments.new else None
    return [
        one
        for one in summaries
        if one.severity in (arguments.severity or [one.severity])
        and one.status in (arguments.status or [one.status])
        and (not arguments.new or one.run == last)
    ]


def _totals(shown: Sequence[Summary], hidden: int, folder: Path) -> str:
    """The line under the list."""
    counts = display.by_severity(Counter(one.severity for one in shown), sum(not one.confirmed for one in shown))
    line, families = f"{counts} in {folder}/", len({one.family for one in shown})
    if 1 < families < len(shown):
        line += f", in {families:,} families"
    return f"{line}; --all shows {hidden} more" if hidden else line


def list_findings(arguments: Namespace) -> int:
    index, views = Index(arguments.out), named_views(arguments) if arguments.names else []
    for problem in index.unreadable:
        display.note(f"warning: {problem}")
    named = [summarize(view.finding) for view in views]
    found, fits = _filtered(named or index.summaries, index, arguments), None
    if arguments.model:
        from fuzzcrash.cli.commands.model_listing import fits_in_the_model  # It is slow to import.

        fits = fits_in_the_model(arguments, [one.id for one in found])
        found = [one for one in found if one.id in fits]
    if arguments.json:
        own = {view.finding.id: view.document() for view in views}
        display.document(
            [
                (own.get(one.id) or index.document(one.id)) | ({"in_model": fits[one.id]._asdict()} if fits else {})
                for one in found
            ]
        )
        return 0
    shows_all = named or arguments.all or arguments.severity or arguments.status
    shown = [one for one in found if shows_all or one.is_open]
    if shown and fits:
        rows = [[one.id, one.severity, fits[one.id].words(), one.title] for one in shown]
        display.table(["id", "severity", "attributes and dtypes", "title"], rows)
    elif shown and (arguments.flat or named):
        display.findings(shown)
    elif shown:
        display.families(grouped(shown))
    display.note(_totals(shown, len(found) - len(shown), arguments.out))
    return 0


def status(arguments: Namespace) -> int:
    standing, history, coverage_summary = read_status(arguments.out)
    if arguments.json:
        display.document(
            asdict(standing) | {"history": list(map(asdict, history)), "coverage": asdict(coverage_summary)}
        )
    else:
        screen.show(standing, history, coverage_summary, arguments.out)
    return 0


def show(arguments: Namespace) -> int:
    view, *relatives = named_views(arguments)
    if relatives:
        display.note(f"the first of {len(relatives) + 1:,} findings, which `fuzzcrash list {arguments.names[0]}` names")
    if arguments.json:
        display.document(view.document() | {"script": view.script(), "stack": view.stack()})
    else:
        display.finding(view, with_script=True)
    return 0


def report(arguments: Namespace) -> int:
    check_output(arguments.output)
    views = named_views(arguments)
    if arguments.format in ("md", "test") and not arguments.names:
        views = [view for view in views if is_open(view.finding)]
        if not views:
            raise FuzzcrashError(f"there is no open finding in {arguments.out}. See `fuzzcrash list --all`.")
    if arguments.format == "test" and views[1:]:
        for reason in filter(None, (regression_test.objection(view.finding) for view in views)):
            display.note(f"warning: {reason}")
        views = [view for view in views if not regression_test.objection(view.finding)] or views
    if arguments.format == "html":
        text = html.render(views) if arguments.names else html.render(views, *read_status(arguments.out)[1:])
    else:
        text = {"md": markdown, "sarif": sarif, "test": regression_test}[arguments.format].render(views)
    if arguments.output:
        write_output(arguments.output, text)
        display.note(f"wrote {arguments.output}")
    if arguments.json:
        display.document({"format": arguments.format, "file": arguments.output and str(arguments.output), "text": text})
    elif not arguments.output:
        print(text, end="")
    return 0
