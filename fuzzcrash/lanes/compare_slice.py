"""Run a slice that looks for wrong answers."""

import time
import zlib
from collections.abc import Callable
from random import Random

from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import SIDES
from fuzzcrash.case.sides.side import Oracle
from fuzzcrash.case.traits import Aspect, traits
from fuzzcrash.compare.comparison import Agrees, Comparison, Reason, Skipped
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch, identity_of
from fuzzcrash.compare.judge import Judge
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.side_cases import kinds_of_points, ordinary_for, varied_for
from fuzzcrash.compare.side_runner import Died
from fuzzcrash.compare.variations import can_be_compared, vary
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.target_state import TargetState, pack, unpack
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.lanes.confirming import confirm_in_a_slice
from fuzzcrash.lanes.slice import Confirm, ReportFindings, Slice, SliceResult, SlowCase
from fuzzcrash.store.status import Activity
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.identity import Category

_MOST_REMEMBERED = 1000
_MOST_PROPOSALS = 40
# These limit a side that goes by values, on a target on which it has not yet given any verdict.
_MOST_CALLS_IN_VAIN, _MOST_SKIPS_IN_VAIN, _MOST_SLICES_IN_VAIN = 12, 2, 6
_TURNS_WITH_A_TRIAL = 3
"""After these, a slice starts with a variation, for another setting may be what the side needs."""
_LEAST_CASES, _MOST_CALLS_FOR_THOSE, _MOST_SECONDS_FOR_THOSE = 8, 24, 2.0
"""The first case of a target pays for loading its code, so a side that goes by values takes a few, even if late."""


def _kind(case: Case) -> int:
    """A checksum of what makes a compiler take another path: the ops, their dtypes, ranks and settings."""
    settings = sorted(
        str(trait) for trait in traits(case) if trait.aspect in (Aspect.VALUE, Aspect.RANK, Aspect.LENGTH)
    )
    return zlib.crc32(ascii([case.side, case.apis(), settings]).encode())


def _propose(work: Slice, known: TargetState, ctx: MutationContext, is_wanted: Callable[[Case], bool]) -> Case | None:
    """A variation on a valid call, or None if none of many is wanted."""
    rng = ctx.rng
    for _ in range(_MOST_PROPOSALS if known.valid else 0):
        source = (
            known.accepted_broken if known.accepted_broken and ctx.chance(WEIGHTS.compare_broken_seed) else known.valid
        )
        case = varied_for(vary(rng.choice(source), ctx, work.side), work.side, rng)
        is_new = SIDES[work.side].by_values or _kind(case) not in known.compared
        if can_be_compared(case) and (is_new or ctx.chance(WEIGHTS.compare_again)) and is_wanted(case):
            return case
    return None


def _trial(work: Slice, known: TargetState, judge: Judge, turn: int) -> Case | None:
    """A valid call with ordinary values. If even that is skipped, the cause is the target, and not a variation."""
    plain = (ordinary_for(case, work.side, turn) for case in known.valid if can_be_compared(case))
    cases = list(filter(judge.takes, plain))
    return cases[turn % len(cases)] if cases else None


def count_comparison(found: Comparison, side: str, result: SliceResult) -> None:
    reason = found.reason if isinstance(found, Skipped) else None
    (result.unanswered if reason and reason.is_unanswered else result.compared)[side] += 1
    result.refused[side] += bool(reason and reason.is_a_refusal)
    result.is_judged |= reason is None
    if isinstance(found, Skipped):
        result.tally.skip(found.reason)
    elif isinstance(found, Agrees):
        result.tally.agreed += 1
    elif found.category is Category.UNDEFINED:
        result.tally.skip(Reason.EXCUSED)
    else:
        result.tally.differed += 1


class _Comparing:
    """One slice at work."""

    def __init__(self, work: Slice, judge: Judge, examiner: Examiner, report: ReportFindings) -> None:
        self.work, self.judge, self.examiner, self.report = work, judge, examiner, report
        self.ctx = MutationContext.on_pool(work.target, Random(work.seed), work.pool)
        self.result, self.known = SliceResult(work.known, points=dict(work.points)), unpack(work.known, examiner.admits)
        self.started = time.monotonic()
        self.last_reason: Reason | None = None

    @property
    def is_in_doubt(self) -> bool:
        """Whether the side may have nothing to say of the target. Most have no gradient, or no twin in NumPy."""
        return SIDES[self.work.side].by_values and self.work.in_vain is not None and not self.result.is_judged

    def _has_budget(self) -> bool:
        work, result, spent = self.work, self.result, time.monotonic() - self.started
        if result.calls >= work.calls or result.cost >= work.cost:
            return False
        if work.seconds is None or not result.calls or spent <= work.seconds:
            return True
        has_few = result.calls - result.tally.invalid < _LEAST_CASES and result.calls < _MOST_CALLS_FOR_THOSE
        return SIDES[work.side].by_values and has_few and spent < _MOST_SECONDS_FOR_THOSE

    def _is_wanted(self, case: Case) -> bool:
        """Kinds of input that have so far only met kinks, or left the domain, become rare but not impossible."""
        if not self.judge.takes(case):
            return False
        suspects = {kind for kind, has_a_verdict in self.result.points.items() if not has_a_verdict}
        doubts = len(suspects & kinds_of_points(case)) if suspects else 0
        return not doubts or self.ctx.chance(WEIGHTS.compare_again**doubts)

    def _note_points(self, case: Case, found: Comparison) -> None:
        if not isinstance(found, Skipped):
            self.result.points |= dict.fromkeys(sorted(kinds_of_points(case)), True)
        elif found.reason in (Reason.NOT_FINITE, Reason.NOT_SMOOTH):
            self.result.points = dict.fromkeys(sorted(kinds_of_points(case)), False) | self.result.points

    def _is_in_vain(self) -> bool:
        """Whether to leave the target for now."""
        would_recur = self.last_reason is not None and not self.last_reason.depends_on_values
        skips = sum(self.result.tally.skipped.values())
        return self.is_in_doubt and (
            would_recur or skips >= _MOST_SKIPS_IN_VAIN or self.result.calls >= _MOST_CALLS_IN_VAIN
        )

    def _compare(self, case: Case) -> None:
        work, result, side = self.work, self.result, SIDES[self.work.side]
        expected = self.judge.runner.ask(case)
        result.accepted += isinstance(expected, list)
        if expected is None:
            self.last_reason = Reason.NO_TENSORS
            result.tally.skip(Reason.NO_TENSORS)
            return
        # A side may accept what eager mode refuses. Any other oracle has nothing to say of an exception.
        if isinstance(expected, str) and not (
            side.oracle is Oracle.EAGER_MODE and self.ctx.chance(WEIGHTS.compare_raising)
        ):
            result.tally.invalid += 1
            return
        result.cost += side.cost
        found = self.judge.compare(case, expected)
        if isinstance(found, Skipped):
            self.last_reason = found.reason
        elif isinstance(found, Mismatch):
            self._confirm(case, found)
        count_comparison(found, work.side, result)
        if side.by_values:
            self._note_points(case, found)
        if len(self.known.compared) < _MOST_REMEMBERED:
            self.known.compared.add(_kind(case))

    def _confirm(self, case: Case, mismatch: Mismatch) -> None:
        key, result = identity_of(case, mismatch, self.examiner).crash_key(), self.result
        if result.count_hit(key, self.work) and (found := confirm_mismatch(case, self.examiner, as_it_is=False)):
            result.settled.add(key)
            result.add(key, [found], self.report)

    def _examine(self, death: Died) -> None:
        work, result = self.work, self.result
        result.cost, result.is_judged = result.cost + work.cost // 4, True
        result.tally.skip(Reason.CRASHED)
        seen = diagnose(death.outcome, death.case, self.examiner.ops)
        key = seen.identity.crash_key(on_gpu=death.case.needs_gpu)
        if result.count_hit(key, work):
            crash = death.examiner.unconfirmed(seen, death.case)
            job = Confirm(work.target.name, key, death.case, crash, place=death.place)
            confirm_in_a_slice(job, work, self.examiner, result, self.report)

    def _try(self, case: Case) -> None:
        self.result.calls, self.result.cost = self.result.calls + 1, self.result.cost + 2
        try:
            self._compare(case)
        except Died as death:
            self._examine(death)
        if self.work.isolate:
            self.judge.close()

    def run(self) -> None:
        work, turn = self.work, self.work.in_vain or 0
        if self.is_in_doubt and (reason := self.judge.rules_out(work.target, work.side)):
            self.result.hopeless = reason
            return
        if (
            self.is_in_doubt
            and turn < _TURNS_WITH_A_TRIAL
            and self._has_budget()
            and (trial := _trial(work, self.known, self.judge, turn))
        ):
            self._try(trial)
        while self._has_budget() and not self._is_in_vain():
            if (case := _propose(work, self.known, self.ctx, self._is_wanted)) is None:
                break
            self._try(case)
        if self.is_in_doubt and turn + 1 >= _MOST_SLICES_IN_VAIN:
            self.result.hopeless = self.last_reason or (Reason.RAISES if self.result.calls else Reason.NO_COUNTERPART)


def compare_slice(work: Slice, judge: Judge, examiner: Examiner, report: ReportFindings) -> SliceResult:
    comparing = _Comparing(work, judge, examiner, report)
    if work.seconds is None:
        judge.close()
    comparing.run()
    result = comparing.result
    result.slow, judge.runner.slow = list(map(SlowCase, judge.runner.slow)), []
    result.known = pack(comparing.known)
    result.seconds = time.monotonic() - comparing.started
    result.spent[Activity.COMPARING] = result.seconds - sum(result.spent.values())
    return result
