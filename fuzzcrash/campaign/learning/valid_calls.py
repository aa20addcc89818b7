"""Which calls are worth a place in a corpus: those that return, and that give mutations something to break."""

from collections.abc import Callable, Sequence

from fuzzcrash.case import render
from fuzzcrash.case.config import RunConfig
from fuzzcrash.case.model import Case, Seq, Tensor, walk
from fuzzcrash.case.traits import is_ordinary, scalars, traits
from fuzzcrash.harness.protocol import STATEFUL
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.runner import Sandbox

BATCH = 150


def _substance(case: Case) -> float:
    """How much a case gives mutations to break. A call on scalars or empty lists leaves most of a kernel unrun."""
    parts = [part for _, value in case.calls[case.main].args + case.calls[-1].args for part in walk(value)]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    filled = [min(sum(size > 1 for size in part.shape), 3) for part in tensors]
    return sum(filled) / (len(filled) or 1) - sum(part == Seq(()) for part in parts) / 2 - len(case.calls) / 10


def _asks_for_nothing(case: Case) -> bool:
    """Whether a case asks for an empty result. A kernel returns that at once, whatever the other arguments are."""
    wanted = case.calls[case.main].get("output_shape")
    return wanted is not None and 0 in scalars(wanted)


def choose(cases: Sequence[Case], count: int) -> list[Case]:
    """The call with most substance, and then those that differ most from the ones chosen."""
    cases = [case for case in cases if is_ordinary(case) and not _asks_for_nothing(case)]
    left = sorted({repr(case): case for case in cases}.values(), key=_substance, reverse=True)
    chosen, seen = left[:1], traits(left.pop(0)) if left else set()
    while left and len(chosen) < count:
        best = max(left, key=lambda case: len(traits(case) - seen) + 2 * _substance(case))
        left = [case for case in left if case is not best]
        chosen += [best] if traits(best) - seen else []
        seen |= traits(best)
    return chosen


def returning(
    sandbox: Sandbox,
    cases: Sequence[Case],
    config: RunConfig,
    may_raise: bool = False,
    on_failure: Callable[[Case], None] = lambda _: None,
) -> list[Case]:
    """Those cases that return. `on_failure` hears of each that crashes or hangs."""
    kept, left = [], list(cases)
    while left:
        outcomes = sandbox.fork([render.body(case) + STATEFUL * (len(case.calls) > 1) for case in left[:BATCH]], config)
        fine = (Ending.RETURNED, Ending.RAISED) if may_raise else (Ending.RETURNED,)
        kept += [case for case, outcome in zip(left, outcomes, strict=False) if outcome.ending in fine]
        # A queue or a reader that an earlier case left behind can block a good one, so a failure is tried alone.
        if outcomes[-1].failed and len(outcomes) > 1:
            outcomes.pop()
        elif outcomes[-1].failed:
            on_failure(left[len(outcomes) - 1])
        del left[: len(outcomes)]
    return kept
