"""Take the functions that a script traces as whole programs, and find the one that a side gets wrong."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fuzzcrash.case import codec, programs
from fuzzcrash.case.config import RunConfig
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import SIDES
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.compare.comparison import Comparison, Reason, Skipped
from fuzzcrash.minimizer.programs.finish import findings_of
from fuzzcrash.minimizer.scripts.keep_comparison import keep_comparison
from fuzzcrash.minimizer.scripts.run_script import for_a_script, wants_onednn
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.diagnosis import Observation
from fuzzcrash.triage.finding.finding import Finding

_SECONDS_TO_SHRINK = 60.0
"""What is left to do after that, `minimize` does."""
_USUAL_SIDES = ("xla", "graph")
Met = Callable[[Finding], None]
"""Is given each other crash that shrinking comes across."""


def traced(script: Script, examiner: Examiner, catalog: Catalog) -> tuple[list[Case], bool]:
    """The functions that a script traces as programs, the last first, and whether it has traced any at all."""
    config, cases = RunConfig(onednn=wants_onednn(script.source)), []
    notes = for_a_script(examiner).script_in_fork(replace(script, notes_functions=True), config)[1]
    for note in reversed(notes):
        with contextlib.suppress(ValueError, KeyError):  # A script's own processes may write at once.
            case = programs.pruned(codec.decode(json.loads(note)["program"])).configured(onednn=config.onednn)
            cases += [case] if catalog.allows(case) and programs.body_of(case).statements else []
    return list(dict.fromkeys(cases)), bool(notes)


def _results(
    cases: Sequence[Case], sides: Sequence[str], examiner: Examiner, met: Met
) -> Iterator[Finding | Comparison]:
    """The default of oneDNN depends on the processor, so a script may have been reported with the other setting."""
    tries = [replace(case, side=side) for case in cases for side in sides if SIDES[side].programs]
    depending = [case for case in tries if getattr(SIDES[case.side].programs, "depends_on_onednn", False)]
    for case in [*tries, *(case.configured(onednn=not case.config.onednn) for case in depending)]:
        found = findings_of(case, examiner, Budget(_SECONDS_TO_SHRINK), met)
        yield from found if isinstance(found, list) else [found]


def crash_of_a_program(
    script: Script, seen: Observation, sides: Sequence[str], examiner: Examiner, catalog: Catalog, met: Met
) -> Finding | None:
    """The finding for the last function that a script has traced, if that crashes as the script does."""
    usual = [side for side in _USUAL_SIDES if SIDES[side].mode in catalog.modes]
    named = [name for side in sides for name in (side, *SIDES[side].companions)]
    results = _results(traced(script, examiner, catalog)[0][:1], list(dict.fromkeys([*named, *usual])), examiner, met)
    found = (one for one in results if isinstance(one, Finding))
    is_it = (one for one in found if (one.identity.fault, one.diagnosis.site) == (seen.identity.fault, seen.fault.site))
    return next(is_it, None)


def worst_program(
    script: Script, sides: Sequence[str], examiner: Examiner, catalog: Catalog, met: Met = lambda _: None
) -> Finding | None:
    """The most serious fault that any of a script's traced functions shows on any side.

    If no program shows one, the fault may lie in what a case cannot hold, and the script itself is tried.
    """
    cases, has_traced = traced(script, examiner, catalog)
    found: list[Finding] = []
    is_explained = False
    for result in _results(cases, sides, examiner, met):
        found += [result] if isinstance(result, Finding) else []
        is_explained |= result in (Skipped(Reason.RANDOM), Skipped(Reason.ROUNDING))
        if found and found[-1].is_serious:
            break
    if has_traced and not (found or is_explained):
        found += filter(None, (keep_comparison(script, side, examiner) for side in sides))
    return min(found, key=Finding.rank, default=None)
