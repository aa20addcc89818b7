"""The floats that go into a case, and copies of the case with other floats. Nearby ones show what rounding can do."""

import itertools
import math
from collections.abc import Callable, Iterator
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Const, Tensor, Value
from fuzzcrash.case.sides import SIDES, side_named
from fuzzcrash.case.slots import slots
from fuzzcrash.compare.differences import EPSILON

# A square of the first overflows float32, and a square of the second is a denormal.
_EXTREMES = {"float16": (250.0, 0.008)}
_EXTREME, _TINY = 1e18, 1e-18


def nudged(case: Case, places: Callable[[], float], off_the_cuts: bool = False) -> Case:
    """The case with each element of each float tensor moved by a few units in its last place."""
    # A gradient may take either side of a kink, and most kinks are at zero. Elsewhere, a zero is exact.
    at_zero = float(any("Grad" in api for api in case.apis()))

    def nudge(value: Value) -> Value:
        if not isinstance(value, Tensor) or value.dtype not in EPSILON:
            return value
        numbers = [item for item in value.listed() if not isinstance(item, bytes)]
        place = max(EPSILON[value.dtype], EPSILON[SIDES[case.side].finest_float])
        if off_the_cuts and value.dtype in dtypes.COMPLEX:
            # A branch cut lies along an axis, and the sign of a zero chooses its side.
            numbers = [
                complex(n.real or places() * place * n.imag, n.imag or places() * place * n.real) for n in numbers
            ]
        return value.change(values=[item + (item or at_zero) * places() * place for item in numbers])

    return case.with_calls(call.map(nudge) for call in case.calls)


def with_nudged_settings(case: Case, places: float) -> Case:
    """The case with each float that is not in a tensor moved by a few units of float32, in which an op holds it."""

    def nudge(value: Value) -> Value:
        if isinstance(value, Const) and isinstance(value.value, float):
            return Const(value.value * (1 + places * EPSILON["float32"]))
        return value

    return case.with_calls(call.map(nudge) for call in case.calls)


def floats(case: Case) -> Iterator[tuple[str, float]]:
    """The size of each float that goes in, with its dtype."""
    for slot in slots(case):
        if isinstance(slot.value, Tensor) and slot.value.dtype in EPSILON:
            parts = (complex(item) for item in slot.value.values if not isinstance(item, bytes))
            yield from ((slot.value.dtype, abs(part.real) + abs(part.imag)) for part in parts)
        elif isinstance(slot.value, Const) and isinstance(slot.value.value, float):
            yield "float64", abs(slot.value.value)


def coarsest(case: Case) -> str:
    """The narrowest float that the case computes in."""
    return max([SIDES[case.side].finest_float, *(dtype for dtype, _ in floats(case))], key=EPSILON.__getitem__)


def is_extreme(case: Case, integer_result: bool) -> bool:
    """Whether a float goes in that is not finite, is a denormal or, for a float result, overflows at the first step."""
    for dtype, size in floats(case):
        high, low = _EXTREMES.get(dtype, (_EXTREME, _TINY))
        high, low = (high**2, low**2) if integer_result else (high, low)
        if not math.isfinite(size) or size > high or 0 < size < low:
            return True
    return False


def has_a_denormal(case: Case) -> bool:
    """Whether a denormal goes in. TensorFlow takes one for zero, on purpose."""
    smallest = {"float16": 2.0**-14, "float64": 2.0**-1022, "complex128": 2.0**-1022}
    return any(0 < size < smallest.get(dtype, 2.0**-126) for dtype, size in floats(case))


def with_ordinary_values(case: Case, turn: int, signed: bool = False) -> Case:
    """The case with data that no function finds odd. An integer tensor of another dtype than the first is an index."""
    tensors = case.tensors()
    rng, low = Random(turn), 0.2 + turn % 2  # Some functions end at 1, and some begin there.

    signs = itertools.cycle([[-1, 1], [1, -1], [-1]][turn % 3] if signed else [1])

    def refill(value: Value) -> Value:
        if not isinstance(value, Tensor) or (value.dtype not in EPSILON and value.dtype != tensors[0].dtype):
            return value
        count, sign = min(value.size, 67), 1 if value.dtype.startswith("uint") else next(signs)
        if value.dtype in dtypes.INTEGERS:
            return value.change(values=[rng.randint(1, 5) * sign for _ in range(count)])
        if value.dtype not in EPSILON:
            return value
        numbers = [rng.uniform(low, low + 0.7) * sign for _ in range(2 * count)]
        return value.change(values=map(complex, numbers, numbers[count:]) if value.dtype in dtypes.COMPLEX else numbers)

    return case.with_calls(call.map(refill) for call in case.calls)


def in_the_usual_float(case: Case) -> Case:
    """The case with its side's usual float in place of its first tensor's dtype, wherever that stands."""
    first = next((value.dtype for value in case.values() if isinstance(value, Tensor)), "")
    usual = side_named(case.side).usual_float

    def retype(value: Value) -> Value:
        return value.change(usual) if isinstance(value, Tensor) and value.dtype == first else value

    return case.with_calls(call.map(retype) for call in case.calls)
