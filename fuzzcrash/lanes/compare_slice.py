"""Looking for wrong answers: a lane's slice of comparisons, and the shrinking of what it finds."""

import contextlib
import time
import zlib
from dataclasses import replace
from random import Random

from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import SIDES
from fuzzcrash.compare.judge import Died, Judge, confirm_mismatch
from fuzzcrash.compare.variations import can_be_compared, vary
from fuzzcrash.generate import strategies
from fuzzcrash.generate.mutate_value import Dice
from fuzzcrash.generate.search import traits
from fuzzcrash.generate.target_state import Knowledge, pack, unpack
from fuzzcrash.lanes.fuzz_slice import COSTS, MOST_DOUBTS, Result, Slice
from fuzzcrash.minimizer.reduce_case import Progress, smallest
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.diagnosis import diagnose
from fuzzcrash.triage.finding import Finding

_MOST_REMEMBERED = 1000
_MOST_PROPOSALS = 40


def _kind(case: Case) -> int:
    """What makes a compiler take another path: the ops, their dtypes, ranks and settings."""
    settings = sorted(trait for trait in traits(case) if " is " in trait or " rank " in trait or " has " in trait)
    return zlib.crc32(ascii([case.side, case.apis(), settings]).encode())


def _propose(work: Slice, known: Knowledge, dice: Dice) -> Case | None:
    rng = dice.rng
    for _ in range(_MOST_PROPOSALS if known.valid else 0):
        source = known.odd if known.odd and rng.random() < 0.15 else known.valid
        case = replace(vary(rng.choice(source), dice), side=work.side)
        if can_be_compared(case) and (_kind(case) not in known.compared or rng.random() < 0.15):
            return case
    return None


def _compare(case: Case, work: Slice, judge: Judge, examiner: Examiner, result: Result, rng: Random) -> bool:
    """Returns whether it got as far as the side."""
    expected = judge.ask(case)
    result.accepted += isinstance(expected, list)
    if expected is None or (isinstance(expected, str) and rng.random() > 0.03):
        return False
    result.cost += COSTS["xla"] if SIDES[work.side].converts else COSTS.get(work.side, 3)
    refusals, verdict = judge.refusals, judge.verdict(case, expected)
    result.compared[work.side] += 1
    result.refused[work.side] += judge.refusals - refusals
    if verdict:
        sighting = f"{verdict.side}, {verdict.category}, {case.apis()[-1]}"
        if result.sight(sighting, work):
            found = confirm_mismatch(case, examiner)
            result.examined[sighting] += MOST_DOUBTS if found else 1
            result.findings += [(sighting, found)] if found else []
    return True


def compare_slice(work: Slice, judge: Judge, examiner: Examiner) -> Result:
    dice, result = Dice(Random(work.seed), strategies.pool(work.pool), work.target), Result(work.known)
    started, known = time.monotonic(), unpack(work.known, examiner.admits)
    if work.seconds is None:
        judge.close()
    while result.calls < work.calls and result.cost < work.cost:
        if result.calls and work.seconds is not None and time.monotonic() - started > work.seconds:
            break
        case = _propose(work, known, dice)
        if case is None:
            break
        result.calls, result.cost = result.calls + 1, result.cost + 2
        try:
            if _compare(case, work, judge, examiner, result, dice.rng) and len(known.compared) < _MOST_REMEMBERED:
                known.compared.add(_kind(case))
        except Died as death:
            result.cost += work.cost // 4
            sighting = diagnose(death.outcome, death.case, examiner.ops).signature
            if result.sight(sighting, work):
                crashes = death.confirm()
                result.examined[sighting] += MOST_DOUBTS if crashes else 1
                result.findings += [(sighting, crash) for crash in crashes]
        if work.isolate:
            judge.close()
    result.known = pack(known)
    result.seconds = time.monotonic() - started
    return result


def minimize_mismatch(
    examiner: Examiner, finding: Finding, seconds: float = float("inf"), progress: Progress = lambda *_: None
) -> Finding | None:
    """The smallest case that differs in the same class on the same side. None if it no longer differs."""
    assert finding.case

    def is_blank(case: Case, output: int) -> bool:
        answer = judge.ask(case)
        return isinstance(answer, list) and output < len(answer) and not any(answer[output].values.tolist())

    def holds(case: Case) -> bool:
        with contextlib.suppress(Died):
            verdict = judge.verdict(case) if case.side and can_be_compared(case) else None
            if verdict and verdict.category == finding.category and case.apis()[-1] == finding.api:
                # A side that leaves its output unwritten often holds zeros, and would then agree by chance.
                return may_be_blank or not is_blank(case, verdict.output)
        return False

    with contextlib.closing(Judge(examiner)) as judge:
        may_be_blank = finding.category != "wrong-values"
        with contextlib.suppress(Died):
            verdict = None if may_be_blank else judge.verdict(finding.case)
            may_be_blank = not verdict or is_blank(finding.case, verdict.output)
        case, finished = smallest(finding.case, holds, time.monotonic() + seconds, progress)
    for option in case, finding.case:
        with contextlib.suppress(Died):
            if (found := confirm_mismatch(option, examiner)) and found.signature == finding.signature:
                original = finding.original or finding.case
                return replace(found, id=finding.id, original=original, minimized=finished and option is case)
    return None
