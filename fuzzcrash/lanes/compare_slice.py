"""Run a slice that looks for wrong answers."""

import time
import zlib
from random import Random

from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import SIDES
from fuzzcrash.case.traits import Aspect, traits
from fuzzcrash.compare.comparison import Skipped
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch, identity_of
from fuzzcrash.compare.judge import Judge
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.side_cases import varied_for
from fuzzcrash.compare.side_runner import Died
from fuzzcrash.compare.variations import can_be_compared, vary
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.target_state import TargetState, pack, unpack
from fuzzcrash.generate.weights import WEIGHTS, chance
from fuzzcrash.lanes.confirming import confirm_in_a_slice
from fuzzcrash.lanes.slice import Confirm, ReportFindings, Slice, SliceResult, SlowCase
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.diagnosis import diagnose

_MOST_REMEMBERED = 1000
_MOST_PROPOSALS, _MOST_IN_VAIN = 40, 12


def _kind(case: Case) -> int:
    """A checksum of what makes a compiler take another path: the ops, their dtypes, ranks and settings."""
    settings = sorted(
        str(trait) for trait in traits(case) if trait.aspect in (Aspect.VALUE, Aspect.RANK, Aspect.LENGTH)
    )
    return zlib.crc32(ascii([case.side, case.apis(), settings]).encode())


def _propose(work: Slice, known: TargetState, ctx: MutationContext) -> Case | None:
    rng = ctx.rng
    for _ in range(_MOST_PROPOSALS if known.valid else 0):
        source = (
            known.accepted_broken if known.accepted_broken and ctx.chance(WEIGHTS.compare_broken_seed) else known.valid
        )
        case = varied_for(vary(rng.choice(source), ctx, work.side), work.side, rng)
        is_new = SIDES[work.side].by_values or _kind(case) not in known.compared
        if can_be_compared(case) and (is_new or ctx.chance(WEIGHTS.compare_again)):
            return case
    return None


def _compare(
    case: Case, work: Slice, judge: Judge, examiner: Examiner, result: SliceResult, rng: Random, report: ReportFindings
) -> bool:
    """Returns whether it got as far as the side."""
    expected = judge.runner.ask(case)
    result.accepted += isinstance(expected, list)
    if expected is None or (isinstance(expected, str) and not chance(rng, WEIGHTS.compare_raising)):
        return False
    result.cost += SIDES[work.side].cost
    verdict = judge.compare(case, expected)
    reason = verdict.reason if isinstance(verdict, Skipped) else None
    (result.unanswered if reason and reason.is_unanswered else result.compared)[work.side] += 1
    result.refused[work.side] += bool(reason and reason.is_a_refusal)
    if isinstance(verdict, Mismatch):
        key = identity_of(case, verdict, examiner).crash_key()
        if result.count_hit(key, work) and (found := confirm_mismatch(case, examiner, as_it_is=False)):
            result.settled.add(key)
            result.add(key, [found], report)
    return True


def compare_slice(work: Slice, judge: Judge, examiner: Examiner, report: ReportFindings) -> SliceResult:
    ctx, result = MutationContext.on_pool(work.target, Random(work.seed), work.pool), SliceResult(work.known)
    started, known = time.monotonic(), unpack(work.known, examiner.admits)
    if work.seconds is None:
        judge.close()
    while result.calls < work.calls and result.cost < work.cost:
        if result.calls and work.seconds is not None and time.monotonic() - started > work.seconds:
            break
        case = _propose(work, known, ctx)
        # Most targets have no gradient, no twin in NumPy, or no elements of their own.
        said_nothing = result.unanswered[work.side] + result.refused[work.side]
        is_hopeless = said_nothing >= _MOST_IN_VAIN and result.compared[work.side] == result.refused[work.side]
        if case is None or (is_hopeless and SIDES[work.side].by_values):
            break
        result.calls, result.cost = result.calls + 1, result.cost + 2
        try:
            if (
                _compare(case, work, judge, examiner, result, ctx.rng, report)
                and len(known.compared) < _MOST_REMEMBERED
            ):
                known.compared.add(_kind(case))
        except Died as death:
            result.cost += work.cost // 4
            seen = diagnose(death.outcome, death.case, examiner.ops)
            key = seen.identity.crash_key(on_gpu=death.case.needs_gpu)
            if result.count_hit(key, work):
                crash = death.examiner.unconfirmed(seen, death.case)
                job = Confirm(work.target.name, key, death.case, crash, place=death.place)
                confirm_in_a_slice(job, work, examiner, result, report)
        if work.isolate:
            judge.close()
    result.slow, judge.runner.slow = list(map(SlowCase, judge.runner.slow)), []
    result.known = pack(known)
    result.seconds = time.monotonic() - started
    return result
