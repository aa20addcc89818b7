"""The `triage` command."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping

from fuzzcrash.catalog.load import Catalog
from fuzzcrash.cli import display
from fuzzcrash.cli.commands import finishing
from fuzzcrash.cli.commands.shared import is_open, named_views
from fuzzcrash.cli.commands.target import explain, open_target, valid_calls_of
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.minimizer.recurrence import require_failure
from fuzzcrash.minimizer.replay import check_runnable
from fuzzcrash.report.grouping import Family, grouped
from fuzzcrash.report.index import summarize
from fuzzcrash.report.views import View
from fuzzcrash.store import findings
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.source_file import add_source
from fuzzcrash.triage.explain import reachability
from fuzzcrash.triage.finding.finding import Finding, FindingStatus
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Kind
from fuzzcrash.triage.finding.steps import next_step


def _lacks_its_reach(finding: Finding, arguments: Namespace) -> bool:
    """That takes about a second. Unless they are named, only the memory errors are worth it."""
    is_wanted = arguments.names or finding.identity.category in MEMORY_ERRORS
    return bool(is_wanted and finding.case and finding.identity.kind is Kind.CRASH and not finding.diagnosis.reach)


def _lacks_its_cause(finding: Finding, arguments: Namespace) -> bool:
    is_crash = finding.identity.kind is Kind.CRASH or (arguments.names and finding.identity.kind is Kind.OOM)
    # A memory error's cause is sought with its proof, whose script it must be true of.
    is_settled = finding.diagnosis.cause or finding.repro.proof
    return bool(is_crash and finding.case and finding.repro.confirmed and not is_settled)


def _is_to_finish(finding: Finding) -> bool:
    """A kept script runs only for `minimize --run-script`."""
    return bool(finding.is_serious and finding.case and next_step(finding))


def _study(view: View, examiner: Examiner, catalog: Catalog, arguments: Namespace) -> View:
    """Raises FuzzcrashError unless this target is the one that the finding was found with."""
    finding, environment = view.finding, examiner.sandbox.environment
    check_runnable(finding, examiner.sandbox, catalog, scripts=False)
    is_its_build = finding.environment.versions.get("git") == examiner.versions.get("git")
    elsewhere = finishing.of_another_version(finding)
    if _is_to_finish(finding) and finding.tensorflow == examiner.versions["tensorflow"]:
        return finishing.finish(view, arguments, examiner, catalog)[0]
    if _lacks_its_cause(finding, arguments) or _lacks_its_reach(finding, arguments):
        with display.activity(f"finding the cause of {finding.id}"):
            seen = require_failure(finding, examiner)
            if not (is_its_build or (seen and finding.identity.is_same(seen.identity))):
                raise elsewhere
            if _lacks_its_reach(finding, arguments):
                valid = valid_calls_of(finding, arguments, catalog)
                finding.diagnosis.reach = reachability.assess(finding, examiner, valid)
            if _lacks_its_cause(finding, arguments):
                explain(finding, examiner, catalog, arguments)
    elif not is_its_build:
        raise elsewhere
    add_source(finding, environment)
    if os.access(view.path.parent, os.W_OK):
        findings.explain(view.path, finding)
    return view


def _has_work(finding: Finding, arguments: Namespace) -> bool:
    return _is_to_finish(finding) or _lacks_its_cause(finding, arguments) or _lacks_its_reach(finding, arguments)


def _study_all(views: list[View], arguments: Namespace) -> list[View]:
    """Finish the high and medium findings among these, and give the others the cause and the source that they lack."""
    wanted = [view for view in views if arguments.names or is_open(view.finding)]
    lacking = [view for view in wanted if _has_work(view.finding, arguments)]
    unsourced = [v for v in wanted if v not in lacking and v.finding.case and not v.finding.diagnosis.source]
    if not (lacking or (unsourced and arguments.names)):
        return views
    if serious := finishing.what_is_left(view.finding for view in lacking if view.finding.is_serious):
        display.note(serious)
    studied = {view.path: view for view in views}
    with open_target(arguments, views=lacking) as (examiner, catalog):
        for view in lacking:
            try:
                studied[view.path] = _study(view, examiner, catalog, arguments)
            except FuzzcrashError as error:
                display.note(f"warning: {error}")
        for view in unsourced:
            with contextlib.suppress(FuzzcrashError):  # Only the build that it was found with can name its source.
                _study(view, examiner, catalog, arguments)
    return list(studied.values())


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
    if not (arguments.mark or arguments.link):
        finishing.join_doubles(arguments)
    views = named_views(arguments)
    if arguments.mark or arguments.link:
        for view in views:
            findings.check_writable(view.path.parent, "place for the file")
        for index, view in enumerate(views):
            with findings.editing(view.path) as stored:
                stored.mark(FindingStatus(arguments.mark) if arguments.mark else None, arguments.link)
            views[index] = View(view.path, stored)
    else:
        views = _study_all(views, arguments)
        if left := finishing.what_is_left(view.finding for view in views):
            display.note(f"{left}. `fuzzcrash minimize` finishes them")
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
