"""The `triage` command."""

import os
from argparse import Namespace

from fuzzcrash.cli import display
from fuzzcrash.cli.commands.shared import is_open, named_views
from fuzzcrash.cli.commands.target import open_target
from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.generate import seeds
from fuzzcrash.minimizer.replay import check_runnable
from fuzzcrash.report.views import View
from fuzzcrash.store import findings
from fuzzcrash.triage import reachability
from fuzzcrash.triage.finding import Finding, FindingStatus
from fuzzcrash.triage.identity import MEMORY_ERRORS, Kind


def _assess(views: list[View], arguments: Namespace) -> None:
    """Measure the reach of those findings that lack it, where this target is the one that they were found with."""
    with (
        open_target(arguments, views=views) as (examiner, catalog),
        display.activity("finding out how they are reached") as tell,
    ):
        valid = seeds.load([arguments.corpus, seeds.shipped_folder()], catalog)
        for view in views:
            finding = view.finding
            tell(finding.id)
            try:
                check_runnable(finding, examiner.sandbox, catalog, scripts=False)
                seen = finding.case and examiner.observe(finding.case)
                if not seen or not finding.identity.is_same(seen.identity):
                    raise CannotRun(f"{finding.id} does not fail here. Give the --python that it was found with.")
            except FuzzcrashError as error:
                display.note(f"warning: reach not assessed: {error}")
                continue
            finding.diagnosis.reach = reachability.assess(finding, examiner, valid.get(finding.identity.api, []))
            if os.access(view.path.parent, os.W_OK):
                with findings.editing(view.path) as stored:
                    stored.diagnosis.reach = finding.diagnosis.reach


def _row(finding: Finding) -> list[str]:
    identity, reach = finding.identity, finding.diagnosis.reach
    how = [reach.trigger, reach.graph] if reach else ["", ""]
    return [finding.id, identity.severity, identity.category, *how, identity.op or identity.api]


def triage(arguments: Namespace) -> int:
    if (arguments.mark or arguments.link) and not arguments.names:
        raise FuzzcrashError("--mark and --link need a finding. Name one or more.")
    views = named_views(arguments)
    if arguments.mark or arguments.link:
        for view in views:
            findings.check_writable(view.path.parent, "place for the file")
        for index, view in enumerate(views):
            with findings.editing(view.path) as stored:
                stored.mark(FindingStatus(arguments.mark or "reported"), arguments.link)
            views[index] = View(view.path, stored)
    else:
        # Each takes about a second. Unless they are named, only the memory errors are worth it.
        wanted = [view for view in views if arguments.names or view.finding.identity.category in MEMORY_ERRORS]
        if lacking := [
            v
            for v in wanted
            if v.finding.case and v.finding.identity.kind is Kind.CRASH and not v.finding.diagnosis.reach
        ]:
            _assess(lacking, arguments)
    if arguments.json:
        display.document([view.document() | {"stack": view.stack()} for view in views])
    elif arguments.mark or arguments.link:
        for view in views:
            display.say(f"{view.finding.id} is {view.finding.history.status}")
    elif arguments.names:
        for view in views:
            display.finding(view, with_script=False)
            display.say()
    else:
        rows = [_row(view.finding) for view in views if is_open(view.finding)]
        display.table(["id", "severity", "class", "trigger", "mode", "where"], rows)
    return 0
