"""Keep a memory error's case to one flaw while it shrinks.

A flaw is what is wrong with an argument, and a mend is the change that makes the call return.

A step can break a second thing without losing the bug. A fix for that other thing would then refuse the script,
so its test would pass with the bug still there, and no single mend would make it return.
"""

from collections.abc import Iterator, Sequence

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Const, Tensor, Value
from fuzzcrash.case.slots import slots
from fuzzcrash.triage.explain.broken_tie import Result, Usual
from fuzzcrash.triage.explain.cause import Laboratory, plain_causes
from fuzzcrash.triage.finding.causes import CauseKind

_OF_A_SHAPE = (CauseKind.RANK, CauseKind.SIZE, CauseKind.EMPTY)


def _features(case: Case) -> Iterator[tuple[str, str, object]]:
    """For each argument: its rank, whether it holds integers, and whether it is empty or all zeros."""
    for slot in slots(case):
        where, value = (case.calls[slot.call].api, slot.name), slot.value
        if isinstance(value, Tensor):
            yield *where, len(value.shape)
            yield *where, "integers" if value.dtype in dtypes.INTEGER_RANGES else "other data"
            yield *where, "filled" if any(value.values) else "zero" if value.size else "empty"
        elif isinstance(value, Const) and type(value.value) is int and slot.path[1:]:
            yield *where, "filled" if value.value else "zero"


def _like(given: Value, mend: Value) -> Value:
    """A mended tensor's values in the shape, the dtype and the form that its argument has by now."""
    return given.change(values=mend.values) if isinstance(given, Tensor) and isinstance(mend, Tensor) else mend


def _zeros(given: Value, mend: Value) -> Value:
    """Zeros for a tensor of integers, since 0 is the one index that suits every size."""
    return given.change(values=[0]) if isinstance(given, Tensor) and given.dtype in dtypes.INTEGERS else mend


def _mended_alike(smaller: Case, case: Case, mended: Case) -> Iterator[Case]:
    """A smaller case with the mend that turns `case` into `mended`, first fitted to its own tensors."""
    changes = {
        (old.api, name): mend
        for old, new in zip(case.calls, mended.calls, strict=False)
        for name, mend in new.args
        if name and repr(old.get(name)) != repr(mend)
    }
    for fit in _like, _zeros, lambda _, mend: mend:
        calls = list(smaller.calls)
        for (api, name), mend in changes.items():
            calls = [call.put(name, fit(call.get(name) or mend, mend)) if call.api == api else call for call in calls]
        yield smaller.with_calls(calls)


class OneFlaw:
    """Follows one case as it shrinks, and refuses each step that would add a flaw."""

    def __init__(self, case: Case, valid: Sequence[Case], laboratory: Laboratory) -> None:
        self._case, self._laboratory, self._usual = case, laboratory, Usual(valid)
        self._features = {feature for one in valid for feature in _features(one)}
        self._arguments = {feature[:2] for feature in self._features}
        self._flaws = self._count(case)
        # The mend of a shape stops working when other shapes shrink. For such a flaw, only `_count` guards the steps.
        first = next(plain_causes(case, valid, laboratory), None)
        self.mended = first.mended if first and first.cause.kind not in _OF_A_SHAPE else None
        """The smallest case so far, with its flaw mended."""

    def _count(self, case: Case) -> int:
        """In how many ways a case is unlike the valid calls: odd features, and sizes that should be equal."""
        odd = [one for one in _features(case) if one not in self._features and one[:2] in self._arguments]
        return len(odd) + sum(len(by_number) - 1 for by_number in self._usual.splits(case))

    def is_spoilt_by(self, smaller: Case) -> bool:
        """Whether a step brings in a rank, a dtype, a zero or unequal sizes that no valid call has. Nothing runs."""
        return self._count(smaller) > self._flaws

    def takes(self, smaller: Case) -> bool:
        """Whether the same mend still makes a smaller case return. If so, that is the smallest case from now on."""
        if self.mended:
            mends = _mended_alike(smaller, self._case, self.mended)
            if not (mended := next((one for one in mends if self._laboratory.result(one) is Result.RETURNS), None)):
                return False
            self.mended = mended
        self._case, self._flaws = smaller, self._count(smaller)
        return True
