"""What is wrong with a finding's input, found by experiment.

The cause of a memory error comes with its mend: the same case with that one thing changed, which returns under guard
pages. For any other crash it is enough that the mended case no longer dies, since a refusal is what the kernel owed.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuzzcrash.case import render
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case, Const, DType, Ref, Tensor, Value
from fuzzcrash.case.slots import fill, slots
from fuzzcrash.case.traits import is_affordable
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.explain.broken_tie import Result, Tie, TieSearch
from fuzzcrash.triage.finding.causes import Cause, CauseKind
from fuzzcrash.triage.finding.departures import Contrast, argument_name, retyped
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Kind

SECONDS_FOR_A_CAUSE = 16.0
_MOST_VALID_CALLS, _MOST_PARTS = 3, 2
_HEAPS_FOR_A_MEND = 6
_VAGUE = (CauseKind.SIZE, CauseKind.VALUE)
"""These say only that an argument differs from a valid call's, and not what it should agree with."""
_MAY_BE_A_TIE = (*_VAGUE, CauseKind.EMPTY, CauseKind.RANK, CauseKind.ZERO)
"""In a memory error, these too are often one end of a tie."""
_BY_SUSPICION = (
    CauseKind.NESTING,
    CauseKind.HUGE,
    CauseKind.NEGATIVE,
    CauseKind.EMPTY,
    CauseKind.RANK,
    CauseKind.ZERO,
    CauseKind.DTYPE,
    CauseKind.NON_FINITE,
    CauseKind.SIZE,
    CauseKind.VALUE,
)
Taken = Mapping[int, int]
"""How many steps each departure (see `departures.py`) has taken, by its position."""


class Explanation(NamedTuple):
    cause: Cause
    mended: Case | None = None
    """The case with its cause mended, if that returns."""
    tie: Tie | None = None


class Laboratory:
    """Tells how the variants of one finding's case end."""

    def __init__(self, finding: Finding, examiner: Examiner, budget: Budget) -> None:
        """The examiner should be `paced_for` the finding's case, and `reusing` its children."""
        assert finding.case
        self._finding, self._examiner, self._budget = finding, examiner, budget
        self._is_large = not is_affordable(finding.case)
        own = finding.case.config.guard
        # A case that has only moved its bad access to the other end of the block is not mended.
        others = examiner.guards_for(finding.case) if finding.is_memory_error else ()
        self._guards = list(dict.fromkeys([own, *others] if own else [*others, own]))

    def _result(self, case: Case) -> Result:
        outcome = self._examiner.run(case, render.body(case))
        if not outcome.failed:
            return Result.RETURNS if outcome.ending is Ending.RETURNED else Result.RAISES
        own, seen = self._finding.identity, diagnose(outcome, case, self._examiner.ops).identity
        # Which function of a kernel first runs off a tensor depends on the other sizes.
        overruns_too = own.category in MEMORY_ERRORS and seen.category in MEMORY_ERRORS and seen.op == own.op
        return Result.THE_BUG if own.is_same(seen) or overruns_too else Result.UNKNOWN

    def result(self, case: Case) -> Result:
        if self._budget.is_spent or not (self._is_large or is_affordable(case)):
            return Result.UNKNOWN
        results = (self._result(case.configured(guard=guard)) for guard in self._guards)
        return next((result for result in results if result is not Result.RETURNS), Result.RETURNS)

    def is_mended(self, case: Case) -> bool:
        result = self.result(case)
        return result is Result.RETURNS or (result is Result.RAISES and not self._finding.is_memory_error)


def tamed(case: Case) -> Case:
    """The case with small positive sizes and numbers, which is valid more often than not."""

    def tame(number: object) -> object:
        return number if type(number) not in (int, float) or 0 < number < 64 else type(number)(1)  # type: ignore[operator,call-arg]

    def change(value: Value) -> Value:
        if isinstance(value, Tensor):
            return value.change(shape=map(tame, value.shape[:5]), values=map(tame, value.values))  # type: ignore[arg-type]
        return Const(tame(value.value)) if isinstance(value, Const) else value  # type: ignore[arg-type]

    return case.with_calls(call.map(change) for call in case.calls)


def _contrasts(case: Case, valid: Sequence[Case]) -> Iterator[Contrast]:
    """The case beside each valid call, nearest first. Each call comes in the case's sizes and dtypes, then its own."""
    contrasts = [(Contrast(case, one), one) for one in valid]
    contrasts.sort(key=lambda pair: (pair[1].apis() != case.apis(), len(pair[0].departures)))
    for contrast, one in contrasts[:_MOST_VALID_CALLS]:
        yield from (Contrast(case, retyped(one, contrast.retyping(), sizes)) for sizes in (contrast.resizing(), {}))
        yield contrast
    yield Contrast(case, tamed(case))


class _Inquiry:
    """Searches the cases between one valid call and the failing one for the steps that cause the bug."""

    def __init__(self, contrast: Contrast, laboratory: Laboratory) -> None:
        self._contrast, self._laboratory = contrast, laboratory
        self._all = {at: len(one.steps) for at, one in enumerate(contrast.departures)}
        ranks = [min(_BY_SUSPICION.index(step.kind) for step in one.steps) for one in contrast.departures]
        self._order = sorted(self._all, key=ranks.__getitem__)

    def result(self, taken: Taken) -> Result:
        return self._laboratory.result(self._contrast.case(taken))

    def _first_step(self, at: int, others: Taken) -> int:
        """The step of one departure at which the bug shows, or 0."""
        steps = range(1, self._all[at] + 1)
        return next((step for step in steps if self.result({**others, at: step}) is Result.THE_BUG), 0)

    def _without(self, taken: Taken) -> Case:
        """The failing case with some steps taken back."""
        return self._contrast.case({**self._all, **{at: step - 1 for at, step in taken.items()}})

    def single(self) -> Taken:
        """One step that breaks the valid call, and without which the failing call is mended."""
        for at in self._order:
            if (step := self._first_step(at, {})) and self._laboratory.is_mended(self._without({at: step})):
                return {at: step}
        return {}

    def several(self) -> Taken:
        """Steps that cause the bug only together. Each round adds steps until it shows, and keeps the last one."""
        needed: dict[int, int] = {}
        while len(needed) < _MOST_PARTS:
            taken = dict(needed)
            for at in (at for at in self._order if at not in needed):
                if step := self._first_step(at, taken):
                    needed[at] = step
                    break
                taken[at] = self._all[at]
            else:
                return {}
            if self.result(needed) is Result.THE_BUG:
                return needed if self._laboratory.result(self._without(needed)) is Result.RETURNS else {}
        return {}

    def mending(self) -> Taken:
        """One step without which the failing call returns."""
        for at in self._order:
            if self.result({**self._all, at: 0}) is Result.RETURNS and (step := self._first_step(at, self._all)):
                return {at: step} if self._laboratory.is_mended(self._without({at: step})) else {}
        return {}

    def explanation(self, taken: Taken) -> Explanation:
        parts = [(self._contrast.departures[at], self._contrast.departures[at].steps[n - 1]) for at, n in taken.items()]
        # Beside a wrong dtype, a shape most often only gets the call past an earlier check.
        parts.sort(key=lambda part: (part[1].kind is not CauseKind.DTYPE, _BY_SUSPICION.index(part[1].kind)))
        text = "; ".join(f"`{departure.name}` {step.words}" for departure, step in parts)
        mended = self._without(taken)
        returns = self._laboratory.result(mended) is Result.RETURNS
        return Explanation(Cause(parts[0][1].kind, parts[0][0].name, text), mended if returns else None)


def _of_its_setting(case: Case, valid: Sequence[Case]) -> Cause | None:
    """The cause of a bug that shows with a valid call's arguments too: another call of the case, or its mode."""
    main, usual = case.calls[case.main], {api for one in valid for api in one.apis()}
    for name, value in main.args:
        if isinstance(value, Ref) and (maker := case.calls[value.call].api) not in usual:
            return Cause(CauseKind.ORIGIN, name, f"`{name}` comes from {maker}, and in a valid call it does not")
    others = [call for call in case.calls if call.api not in usual | {"iterate"}]
    if not all(isinstance(value, Ref) for value in case.with_calls(others).values()):
        return None  # The fault may be in an argument of one of those.
    if others:
        return Cause(CauseKind.NOTHING, "", f"valid arguments fail too, with {', '.join(one.api for one in others)}")
    where = (
        f"under {case.side}"
        if case.side
        else f"in {case.config.mode} mode"
        if case.config.mode is not Mode.EAGER
        else ""
    )
    return Cause(CauseKind.NOTHING, "", f"valid arguments fail too, {where}") if where else None


def _inquiries(case: Case, valid: Sequence[Case], laboratory: Laboratory) -> Iterator[_Inquiry]:
    inquiries = (_Inquiry(contrast, laboratory) for contrast in _contrasts(case, valid) if contrast.departures)
    return (inquiry for inquiry in inquiries if inquiry.result({}) is Result.RETURNS)


def _of_two_dtypes(case: Case, laboratory: Laboratory) -> Iterator[Explanation]:
    """Causes in which the call that makes a handle and the call that uses it name different dtypes."""
    named = [(slot, slot.value.name) for slot in slots(case) if isinstance(slot.value, DType)]
    for (maker, right), (user, wrong) in itertools.combinations(named, 2):
        mended = fill(case, user, maker.value)
        if maker.call < user.call and right != wrong and laboratory.result(mended) is Result.RETURNS:
            one, other = (argument_name(case, slot.call, slot.name) for slot in (user, maker))
            text = f"`{one}` is {wrong}, and `{other}` is {right}: nothing checks that they agree"
            yield Explanation(Cause(CauseKind.DTYPE, one, text), mended)


def plain_causes(case: Case, valid: Sequence[Case], laboratory: Laboratory) -> Iterator[Explanation]:
    """The causes that cost few runs, such as one difference that breaks a valid call and mends this one."""
    yield from _of_two_dtypes(case, laboratory)
    for inquiry in _inquiries(case, valid, laboratory):
        if taken := inquiry.single():
            yield inquiry.explanation(taken)


def find_cause(finding: Finding, examiner: Examiner, valid: Sequence[Case], budget: Budget) -> Explanation | None:
    """The cause of a finding's case, or None where no experiment tells. `valid` holds accepted calls of its API."""
    case = finding.case
    if case and case.is_program:  # Its cause was found as it was minimized, and no argument is at fault.
        return Explanation(finding.diagnosis.cause) if finding.diagnosis.cause else None
    if not case or case.before or case.config.repeats > 1 or not finding.repro.confirmed:
        return None
    if finding.identity.kind not in (Kind.CRASH, Kind.OOM):
        return None
    with examiner.reusing() as quick:
        quick = quick.paced_for(case)
        found = _explain(finding, case, valid, Laboratory(finding, quick, budget))
        # Where no guard page makes a fault sure, a false mend can return by luck.
        if found and (mended := found.mended) and finding.is_memory_error and not case.config.guard:
            heaps = (replace(quick, reused=None, shuffle=number) for number in range(_HEAPS_FOR_A_MEND))
            if any(one.run(mended, render.body(mended)).ending is not Ending.RETURNED for one in heaps):
                return None
        return found


def _explain(finding: Finding, case: Case, valid: Sequence[Case], laboratory: Laboratory) -> Explanation | None:
    # Shrinking may have kept a mended case beside the failing one, and no valid call is nearer.
    nearest, vague = [*filter(None, [finding.diagnosis.mended]), *valid], list[Explanation]()
    for found in plain_causes(case, nearest, laboratory):
        if found.cause.kind not in (_MAY_BE_A_TIE if finding.is_memory_error else _VAGUE):
            return found
        vague.append(found)
    # The search for a tie can take hundreds of runs, which an abort is worth only where a size is already suspect.
    search = TieSearch(case, valid, laboratory.result)
    may_have_a_tie = finding.is_memory_error or any(one.cause.kind is CauseKind.SIZE for one in vague)
    if may_have_a_tie and (tie := search.tie()):
        return Explanation(tie.cause(case), tie.mended(case), tie)
    if vague:
        # A plain value may only switch on the code that a flaw of one valid call then breaks.
        return min(vague, key=lambda one: one.cause.kind is CauseKind.VALUE)
    inquiries = list(_inquiries(case, nearest, laboratory))
    for inquiry in inquiries:
        if taken := inquiry.mending() or inquiry.several():
            return inquiry.explanation(taken)
    if end := search.one_end():
        return Explanation(*end)
    plain = (laboratory.result(Contrast(case, one).case({})) for one in valid[:_MOST_VALID_CALLS])
    is_its_setting = not (inquiries or finding.is_memory_error) and Result.THE_BUG in plain
    return Explanation(cause) if is_its_setting and (cause := _of_its_setting(case, valid)) else None
