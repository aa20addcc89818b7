"""The loop that shrinks a case: take each step that holds, which means that it keeps the bug, and remember the rest."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Const, Tensor, Value
from fuzzcrash.minimizer.cases import passes
from fuzzcrash.sandbox.clock import Budget

OnProgress = Callable[[int, Case], None]
"""Is called with the number of tries so far, and the smallest case."""
_TRIES_OF_A_STEP = 3


def _digest(*parts: object) -> int:
    return zlib.crc32(ascii(parts).encode())


def _outline(case: Case) -> int:
    """A case's outline: a digest of what a kernel checks, which is shapes and integers and no other data."""

    def parts() -> Iterator[object]:
        for value in case.values():
            if isinstance(value, Tensor):
                yield value.shape, value.values if value.dtype in dtypes.INTEGERS else ()
            else:
                yield value if isinstance(value, Const) else type(value)

    return _digest(case.config.mode, len(case.before), case.apis(), *parts())


def _change(old: Value | None, new: Value | None) -> object:
    """What a step does to one argument. A tensor's unchanged parts are left out, so that a retry is recognised."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        parts = ["shape"] if old.shape != new.shape else ["dtype"] if old.dtype != new.dtype else ["values", "form"]
        return [(getattr(old, part), getattr(new, part)) for part in parts if getattr(old, part) != getattr(new, part)]
    return new and (old, new)


def _step(case: Case, smaller: Case) -> int:
    """A digest of the change from one case to another. It does not depend on the arguments that stay as they are."""
    if len(case.calls) != len(smaller.calls):
        return _digest([call.api for call in case.calls], [(call.api, call.needs()) for call in smaller.calls])
    changes: list[object] = []
    for at, (old, new) in enumerate(zip(case.calls, smaller.calls, strict=True)):
        before, after = (
            {name or position: value for position, (name, value) in enumerate(call.args)} for call in (old, new)
        )
        if old.api != new.api:
            changes.append((at, new.api))
        changes += [
            (at, name, _change(value, after.get(name))) for name, value in before.items() if value != after.get(name)
        ]
    return _digest(changes, smaller.config.mode, smaller.side, smaller.before if smaller.before != case.before else ())


@dataclass
class Failures:
    """The steps that have not held. A job that is resumed gets them back, and so goes on where it stopped.

    A step is tried again only once the case has another outline, and only a few times. That spares the last round, in
    which every step would fail once more.
    """

    outlines: dict[int, list[int]] = field(default_factory=dict)
    """For each step, the outlines of the cases in which it failed."""
    cases: set[int] = field(default_factory=set)
    """The digests of the cases that did not hold. Two steps may lead to the same case."""

    def rule_out(self, step: int, outline: int) -> bool:
        known = self.outlines.get(step, ())
        return outline in known or len(known) >= _TRIES_OF_A_STEP

    def add(self, step: int, outline: int, case: int) -> None:
        self.outlines.setdefault(step, []).append(outline)
        self.cases.add(case)

    def clear(self) -> None:
        self.outlines, self.cases = {}, set()


def smallest(
    case: Case,
    holds: Callable[[Case], bool],
    budget: Budget,
    failures: Failures | None = None,
    progress: OnProgress = lambda *_: None,
    steps: Sequence[Callable[[Case], Iterator[Case]]] = passes.PASSES,
) -> tuple[Case, bool]:
    """The smallest case that holds, and whether the budget allowed every step that was worth a try."""
    failures, tries, started_from = failures or Failures(), 0, None
    while case is not started_from:
        started_from = case
        for shrink in steps:
            # After a success, a pass starts again on the smaller case, and leaves out what has failed in this turn.
            options, limit, outline, failed_now = shrink(case), passes.size(case), _outline(case), set[int]()
            while (smaller := next(options, None)) is not None:
                step = _step(case, smaller)
                if step in failed_now or failures.rule_out(step, outline) or passes.size(smaller) >= limit:
                    continue
                if (whole := _digest(smaller)) in failures.cases:
                    continue
                if budget.is_spent:
                    return case, False
                if holds(smaller):
                    case = smaller
                    options, limit, outline = shrink(case), passes.size(case), _outline(case)
                else:
                    failed_now.add(step)
                    failures.add(step, outline, whole)
                progress(tries := tries + 1, case)
    return case, True
