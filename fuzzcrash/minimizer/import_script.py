"""Turn somebody's failing script into a finding. The script is executed, inside the sandbox."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuzzcrash.case.model import Case, Mode
from fuzzcrash.case.traits import in_mode
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch
from fuzzcrash.compare.judge import Judge
from fuzzcrash.compare.preconditions import is_comparable
from fuzzcrash.compare.side_runner import Died, check_sides
from fuzzcrash.compare.variations import can_be_compared
from fuzzcrash.errors import CannotRun, DoesNotFail
from fuzzcrash.generate.recording import Recording, record
from fuzzcrash.minimizer.reduce_script import observe_script, wants_onednn
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage import abi
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.diagnosis import Observation, culprit, diagnose
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import Category, Kind

_LAST_CALLS = 3
_MOST_COMPARED = 200
_MOST_EARLIER = 4
_RUNS_IF_RANDOM = 3
_EAGERLY = "(getattr(tf.config, 'run_functions_eagerly', 0) or tf.config.experimental_run_functions_eagerly)(True)"


def _same_failure(script: Observation, seen: Observation | None) -> bool:
    """Whether one call fails as a whole script does. A script has no API, so their signatures may differ in place."""
    if seen is None or seen.identity.fault != script.identity.fault:
        return False
    # Damage that is noticed late has the stack of whoever noticed it.
    late = script.fault.found_late or Category.HEAP_CORRUPTION in (script.identity.category, seen.identity.category)
    anywhere = bool(late) or script.identity.kind is not Kind.CRASH
    return anywhere or (seen.fault.site, culprit(seen.fault)) == (script.fault.site, culprit(script.fault))


def _suspects(recording: Recording, modes: list[Mode]) -> Iterator[Case]:
    """The last calls: alone, after the calls that used their handles, and after the calls that raised."""
    last = [number for number, call in recording.calls.items() if not call.get("implied")][::-1][:_LAST_CALLS]
    for number in last:
        for case in filter(None, (recording.case(number, with_users) for with_users in (False, True))):
            yield from (in_mode(case, mode) for mode in modes)
    for number in last[:1]:
        raised = [other for other in sorted(recording.raised) if other < number][-_MOST_EARLIER:]
        before = tuple(filter(None, map(recording.case, raised)))
        if before and (alone := recording.case(number)):
            yield replace(alone, before=before)


def _captured(source: str, first: Recording, like: Case, examiner: Examiner, catalog: Catalog) -> Finding | None:
    """The finding for one call of the script, if one shows the same failure."""
    seen = diagnose(first.outcome, None, examiner.ops)
    traced = re.search(r"function|jit_|Graph|Session|predict|disable_", source)
    modes = [mode for mode in catalog.modes if traced or mode == Mode.EAGER]

    def recordings() -> Iterator[Recording]:
        yield first
        if traced:
            # The arguments of a traced function have no values. Run eagerly, they do.
            yield record(examiner.sandbox, [_EAGERLY, source], like=like)

    tried = set()
    for case in (case for recording in recordings() for case in _suspects(recording, modes)):
        case = replace(case, onednn=like.onednn, guard=like.guard)
        if repr(case) not in tried and catalog.allows(case) and _same_failure(seen, examiner.observe(case)):
            found = examiner.examine(case)
            if alike := [one for one in found if one.identity.fault == seen.identity.fault]:
                return alike[0]
        tried.add(repr(case))
    return None


def _as_script(source: str, guard: str, examiner: Examiner) -> Finding | None:
    seen = observe_script(examiner, source, guard)
    if seen is None:
        return None
    finding = examiner.finding(seen, None, None if guard else seen)
    finding.repro.statements, finding.repro.statements_guard = source, guard
    return examiner.measure(finding)


def _worst_mismatch(source: str, sides: Sequence[str], examiner: Examiner, catalog: Catalog) -> Finding | None:
    """The most serious difference that any of the script's calls shows on any side."""
    recording = record(examiner.sandbox, [_EAGERLY, source])
    found: list[Finding] = []
    numbers = [n for n in recording.calls if n not in recording.raised and not recording.calls[n].get("implied")]
    cases = {repr(case): case for case in map(recording.case, numbers[-_MOST_COMPARED:]) if case}
    with contextlib.closing(Judge(examiner)) as judge:
        for case in (replace(case, side=side) for case in cases.values() for side in sides):
            targets = [catalog.get(api) for api in case.apis()]
            if catalog.allows(case) and can_be_compared(case) and all(t and is_comparable(t) for t in targets):
                try:
                    found += filter(None, [judge.verdict(case) and confirm_mismatch(case, examiner)])
                except Died as death:
                    found += death.confirm()
    return min(found, key=Finding.rank, default=None)


def import_script(source: str, name: str, examiner: Examiner, catalog: Catalog, sides: Sequence[str] = ()) -> Finding:
    """Raises DoesNotFail if the script neither crashes nor hangs, and none of its calls differs on any of `sides`."""
    examiner.sandbox.layers.require_both()
    check_sides(sides, examiner)
    plain_runs = _RUNS_IF_RANDOM if re.search(r"random|rand", source) else 1
    for guard in [""] * plain_runs + list(examiner.guards):
        like = Case((), onednn=wants_onednn(source), guard=guard)
        recording = record(examiner.sandbox, [source], like=like)
        outcome = recording.outcome
        if mismatch := abi.behind(outcome, examiner):
            return mismatch
        if outcome.text.startswith(("ModuleNotFoundError", "ImportError")):
            raise CannotRun(f"{name} raises {outcome.text}. Install that, or give the --python that has it.")
        if not outcome.failed:
            continue
        if found := _captured(source, recording, like, examiner, catalog) or _as_script(source, guard, examiner):
            return found
    if sides and (found := _worst_mismatch(source, sides, examiner, catalog)):
        return found
    ending = f"it raises {outcome.text[:200]}" if outcome.ending is Ending.RAISED else "it runs to its end"
    if sides:
        ending += f", and no call that could be compared differs under {', '.join(sides)}"
    if outcome.ending is Ending.RAISED and re.search("ResourceExhausted|MemoryError", outcome.text[:200]):
        raise DoesNotFail(f"{name} ran out of memory before it could crash. Give it more with --memory.")
    where = f"TensorFlow {examiner.versions['tensorflow']}"
    raise DoesNotFail(f"{name} does not crash {where}: {ending}. Give the --python that it was reported for.")
