"""What is wrong with a finding's input, found by experiment from the nearest valid call.

A case that survives costs a millisecond and one that dies costs a fork, so the experiments start from the valid side.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto

from fuzzcrash.case import render
from fuzzcrash.case.model import Case, Const, Mode, Ref, Tensor, Value
from fuzzcrash.case.traits import is_affordable
from fuzzcrash.harness.protocol import STATEFUL
from fuzzcrash.sandbox.child import Child
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.departures import Contrast, retyped
from fuzzcrash.triage.diagnosis import diagnose
from fuzzcrash.triage.finding import Cause, CauseKind, Finding
from fuzzcrash.triage.identity import MEMORY_ERRORS, Kind

SECONDS = 6.0
_MOST_VALID_CALLS, _MOST_PARTS = 3, 2
_SECONDS_OF_A_TRY = 1.5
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
"""The steps that each departure has taken, by its position."""


class _Result(Enum):
    RETURNS = auto()
    RAISES = auto()
    THE_BUG = auto()
    UNKNOWN = auto()
    """It fails in another way, or there was no time to try it."""


class _Laboratory:
    def __init__(self, finding: Finding, examiner: Examiner, seconds: float) -> None:
        self._finding, self._examiner, self._deadline = finding, examiner, time.monotonic() + seconds
        self._child: Child | None = None
        self._known: dict[str, _Result] = {}

    def close(self) -> None:
        if self._child:
            self._child.close()

    def _run(self, case: Case, source: str) -> _Result:
        if time.monotonic() > self._deadline or (not is_affordable(case) and is_affordable(self._finding.case or case)):
            return _Result.UNKNOWN
        if not (self._child and self._child.alive):
            self._child = self._examiner.child_for(case)
        seconds = _SECONDS_OF_A_TRY * (1 if case.mode is Mode.EAGER else 2)
        (outcome,) = self._child.run([source + STATEFUL * (len(case.calls) > 1)], seconds, cpu_clock=True)
        if not outcome.failed:
            return _Result.RETURNS if outcome.ending is Ending.RETURNED else _Result.RAISES
        own, seen = self._finding.identity, diagnose(outcome, case, self._examiner.ops).identity
        # Which function of a kernel first runs off a tensor depends on the other sizes.
        overruns_too = own.category in MEMORY_ERRORS and seen.category in MEMORY_ERRORS and seen.op == own.op
        return _Result.THE_BUG if own.is_same(seen) or overruns_too else _Result.UNKNOWN

    def result(self, case: Case) -> _Result:
        if (source := render.body(case)) not in self._known:
            self._known[source] = self._run(case, source)
        return self._known[source]


def _tamed(case: Case) -> Case:
    """The case with small positive sizes and numbers, which is valid more often than not."""

    def tame(number: object) -> object:
        return number if type(number) not in (int, float) or 0 < number < 64 else type(number)(1)  # type: ignore[operator,call-arg]

    def change(value: Value) -> Value:
        if isinstance(value, Tensor):
            return value.change(shape=map(tame, value.shape[:5]), values=map(tame, value.values))  # type: ignore[arg-type]
        return Const(tame(value.value)) if isinstance(value, Const) else value  # type: ignore[arg-type]

    return case.with_calls(call.map(change) for call in case.calls)


def _contrasts(case: Case, valid: Sequence[Case]) -> Iterator[Contrast]:
    """The nearest valid calls first, each in the failing call's sizes and dtypes before its own."""
    contrasts = [(Contrast(case, one), one) for one in valid]
    contrasts.sort(key=lambda pair: (pair[1].apis() != case.apis(), len(pair[0].departures)))
    for contrast, one in contrasts[:_MOST_VALID_CALLS]:
        yield from (Contrast(case, retyped(one, contrast.retyping(), sizes)) for sizes in (contrast.resizing(), {}))
        yield contrast
    yield Contrast(case, _tamed(case))


class _Inquiry:
    def __init__(self, contrast: Contrast, laboratory: _Laboratory) -> None:
        self._contrast, self._laboratory = contrast, laboratory
        self._all = {at: len(one.steps) for at, one in enumerate(contrast.departures)}
        ranks = [min(_BY_SUSPICION.index(step.kind) for step in one.steps) for one in contrast.departures]
        self._order = sorted(self._all, key=ranks.__getitem__)

    def result(self, taken: Taken) -> _Result:
        return self._laboratory.result(self._contrast.case(taken))

    def _first_step(self, at: int, others: Taken) -> int:
        """The step of one departure at which the bug shows, or 0."""
        steps = range(1, self._all[at] + 1)
        return next((step for step in steps if self.result({**others, at: step}) is _Result.THE_BUG), 0)

    def _is_needed(self, at: int, step: int) -> bool:
        return self.result({**self._all, at: step - 1}) is not _Result.THE_BUG

    def single(self) -> Taken:
        """One step that breaks the valid call, and without which the failing call lacks the bug."""
        for at in self._order:
            step = self._first_step(at, {})
            if step and (len(self._all) == 1 or self._is_needed(at, step)):
                return {at: step}
        return {}

    def several(self) -> Taken:
        """Steps are added until the bug shows. The last one is needed, and goes first in the next round."""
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
            if self.result(needed) is _Result.THE_BUG:
                return needed
        return {}

    def mending(self) -> Taken:
        """One step without which the failing call returns."""
        for at in self._order:
            if self.result({**self._all, at: 0}) is _Result.RETURNS and (step := self._first_step(at, self._all)):
                return {at: step}
        return {}

    def cause(self, taken: Taken) -> Cause:
        parts = [(self._contrast.departures[at], self._contrast.departures[at].steps[n - 1]) for at, n in taken.items()]
        # Beside a wrong dtype, a shape most often only gets the call past an earlier check.
        parts.sort(key=lambda part: (part[1].kind is not CauseKind.DTYPE, _BY_SUSPICION.index(part[1].kind)))
        text = "; ".join(f"`{departure.name}` {step.words}" for departure, step in parts)
        return Cause(parts[0][1].kind, parts[0][0].name, text)


def _of_its_setting(case: Case, valid: Sequence[Case]) -> Cause | None:
    """The cause where the failing case fails with a valid call's arguments too."""
    main, usual = case.calls[case.main], {api for one in valid for api in one.apis()}
    for name, value in main.args:
        if isinstance(value, Ref) and (maker := case.calls[value.call].api) not in usual:
            return Cause(CauseKind.ORIGIN, name, f"`{name}` comes from {maker}, and in a valid call it does not")
    others = [call for call in case.calls if call.api not in usual | {"iterate"}]
    if not all(isinstance(value, Ref) for value in case.with_calls(others).values()):
        return None  # The fault may be in an argument of one of those.
    if others:
        return Cause(CauseKind.NOTHING, "", f"valid arguments fail too, with {', '.join(one.api for one in others)}")
    where = f"under {case.side}" if case.side else f"in {case.mode} mode" if case.mode is not Mode.EAGER else ""
    return Cause(CauseKind.NOTHING, "", f"valid arguments fail too, {where}") if where else None


def find_cause(finding: Finding, examiner: Examiner, valid: Sequence[Case], seconds: float = SECONDS) -> Cause | None:
    """`valid` holds accepted calls of the API of the finding's case. It is None where no experiment tells."""
    case = finding.case
    if not case or case.before or case.repeats > 1 or not finding.repro.confirmed:
        return None
    if finding.identity.kind not in (Kind.CRASH, Kind.OOM):
        return None
    with contextlib.closing(_Laboratory(finding, examiner, seconds)) as laboratory:
        inquiries, weak = list[_Inquiry](), list[Cause]()
        for contrast in _contrasts(case, valid):
            inquiry = _Inquiry(contrast, laboratory)
            if contrast.departures and inquiry.result({}) is _Result.RETURNS:
                cause = inquiry.cause(taken) if (taken := inquiry.single()) else None
                # A plain value may only switch on the code that a flaw of this valid call then breaks.
                if cause and cause.kind is not CauseKind.VALUE:
                    return cause
                weak += [cause] if cause else []
                inquiries.append(inquiry)
        if weak:
            return weak[0]
        for inquiry in inquiries:
            if taken := inquiry.mending() or inquiry.several():
                return inquiry.cause(taken)
        plain = (laboratory.result(Contrast(case, one).case({})) for one in valid[:_MOST_VALID_CALLS])
        return _of_its_setting(case, valid) if not inquiries and _Result.THE_BUG in plain else None
