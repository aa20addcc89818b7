"""The `triage` command."""

import os
from argparse import Namespace
from collections.abc import Iterator, Mapping

from fuzzcrash.catalog.load import Catalog
from fuzzcrash.cli import display
from fuzzcrash.cli.commands.shared import is_open, named_views
from fuzzcrash.cli.commands.target import explain, open_target, valid_calls
from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.minimizer.replay import check_runnable
from fuzzcrash.report.grouping import Family, grouped
from fuzzcrash.report.index import summarize
from fuzzcrash.report.views import View
from fuzzcrash.store import findings
from fuzzcrash.triage import reachability
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.finding import Finding, FindingStatus
from fuzzcrash.triage.identity import MEMORY_ERRORS, Kind
from fuzzcrash.triage.source_file import add_source


def _lacks_its_reach(finding: Finding, arguments: Namespace) -> bool:
    """That takes about a second. Unless they are named, only the memory errors are worth it."""
    is_wanted = arguments.names or finding.identity.category in MEMORY_ERRORS
    return bool(is_wanted and finding.case and finding.identity.kind is Kind.CRASH and not finding.diagnosis.reach)


def _lacks_its_cause(finding: Finding, arguments: Namespace) -> bool:
    is_crash = finding.identity.kind is Kind.CRASH or (arguments.names and finding.identity.kind is Kind.OOM)
    return bool(is_crash and finding.case and finding.repro.confirmed and not finding.diagnosis.cause)


def _study(view: View, examiner: Examiner, catalog: Catalog, arguments: Namespace) -> None:
    """Raises FuzzcrashError unless this target is the one that the finding was found with."""
    finding, environment = view.finding, examiner.sandbox.environment
    check_runnable(finding, examiner.sandbox, catalog, scripts=False)
    is_tried = _lacks_its_cause(finding, arguments) or _lacks_its_reach(finding, arguments)
    seen = examiner.observe(finding.case) if finding.case and is_tried else None
    is_its_build = finding.environment.versions.get("git") == examiner.versions.get("git")
    if not (seen and finding.identity.is_same(seen.identity) if is_tried else is_its_build):
        raise CannotRun(f"{finding.id} does not fail here. Give the --python that it was found with.")
    if _lacks_its_reach(finding, arguments):
        valid = valid_calls(arguments.corpus, catalog).get(finding.identity.api, [])
        finding.diagnosis.reach = reachability.assess(finding, examiner, valid)
    if _lacks_its_cause(finding, arguments):
        explain(finding, examiner, catalog, arguments)
    else:
        add_source(finding, environment)
    if os.access(view.path.parent, os.W_OK):
        with findings.editing(view.path) as stored:
            stored.diagnosis.reach = finding.diagnosis.reach
        findings.explain(view.path, finding)


def _study_all(views: list[View], arguments: Namespace) -> None:
    """Give these findings the cause, the source and the reach that they lack."""
    lacking = [v for v in views if _lacks_its_cause(v.finding, arguments) or _lacks_its_reach(v.finding, arguments)]
    if not (
        lacking or any(view.finding.case and not view.finding.diagnosis.source for view in views if arguments.names)
    ):
        return
    with open_target(arguments, views=lacking) as (examiner, catalog), display.activity("finding causes") as tell:
        for view in views:
            if view in lacking or (view.finding.case and not view.finding.diagnosis.source):
                tell(view.finding.id)
                try:
                    _study(view, examiner, catalog, arguments)
                except FuzzcrashError as error:
                    if view in lacking:
                        display.note(f"warning: cause and reach not assessed: {error}")


def _rows(family: Family, found: Mapping[str, Finding]) -> Iterator[list[str]]:
    if family.members[1:]:
        yield [family.name, family.members[0].severity, "", "", "", f"{len(family.members):,} findings", family.cause]
    for member in family.members:
        identity, reach = found[member.id].identity, found[member.id].diagnosis.reach
        how = [reach.trigger, reach.graph] if reach else ["", ""]
        id = "  " * bool(family.members[1:]) + member.id
        yield [id, identity.severity, identity.category, *how, member.place, member.cause]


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
        _study_all([view for view in views if arguments.names or is_open(view.finding)], arguments)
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
        found = {view.finding.id: view.finding for view in views if is_open(view.finding)}
        rows = [row for family in grouped(map(summarize, found.values())) for row in _rows(family, found)]
        display.table(["id", "severity", "class", "trigger", "mode", "where", "cause"], rows)
    return 0
