"""The form that a case must have for a side, and the points at which formulas break."""

import math
from collections.abc import Mapping
from dataclasses import replace
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Const, Seq, Tensor, Value, tensor, walk
from fuzzcrash.case.traits import in_form
from fuzzcrash.compare import perturb, references
from fuzzcrash.generate.weights import WEIGHTS, chance

_POINTS = ((0, 1, -1, 2, 0.5), (0, 0, 3, 1.5), (1, 2, 3, 4, 5, 7), (-9.4, -2.5, -0.7), (20, -20, 45, -45, 300, -700))
_FAR = (3e25, -3e25, 1e-25, 2e19, 1, -1)
BY_VALUES = ("gradient", "numpy", "elements")
"""The sides that look for a wrong formula, which shows at certain values. A compiler's go by the kind of case."""


def _tensors(case: Case) -> list[Tensor]:
    return [value for value in case.values() if isinstance(value, Tensor)]


def suits(side: str, valid: Case, docs: Mapping[str, str]) -> bool:
    """Whether a side has anything to say of the target of a valid call."""
    api = valid.calls[valid.main].api
    if side == "gradient":
        return any(one.dtype not in ("string", *dtypes.QUANTIZED) for one in _tensors(for_the_side(valid, side)))
    if side == "elements":
        return len(valid.calls) == 1 and len({one.shape for one in _tensors(valid)} - {()}) == 1
    return side != "numpy" or bool(references.pairs(api, docs.get(api, "")))


def _as_tensor(value: Value) -> Value:
    """A nested list of floats is data, in float32 as TensorFlow would take it."""
    parts = list(walk(value))
    numbers = [part.value for part in parts if isinstance(part, Const) and isinstance(part.value, int | float)]
    shape, first = [], value
    while isinstance(first, Seq) and first.items:
        shape.append(len(first.items))
        first = first.items[0]
    is_data = float in map(type, numbers) and all(isinstance(part, Seq | Const) for part in parts)
    is_data &= all(isinstance(number, float) or abs(number) < 2**64 for number in numbers)
    return tensor("float32", shape, numbers) if shape and is_data and len(numbers) == math.prod(shape) else value


def for_the_side(case: Case, side: str) -> Case:
    """Differences need float64, and NumPy and a gradient need tensors where a list would do."""
    case = replace(case, side=side)
    if side not in BY_VALUES:
        return case
    case = in_form(case, "tensor", ("list", "numpy"))
    case = case.with_calls(replace(call, args=tuple((k, _as_tensor(v)) for k, v in call.args)) for call in case.calls)
    if side != "gradient":
        return case
    is_layer = case.calls[-1].api == "call" and ".layers." in case.calls[0].api
    return perturb.widened(case.with_call(0, case.calls[0].put("dtype", Const("float64"))) if is_layer else case)


def _at_odd_points(value: Tensor, rng: Random, far: bool) -> Tensor:
    points = rng.choice([*_POINTS, *[_FAR] * far])
    numbers = [rng.choice(points) for _ in range(2 * rng.choice([1, 2, 3, 5]))]
    if value.dtype in dtypes.COMPLEX:
        return value.change(values=map(complex, numbers[::2], numbers[1::2]))
    return value.change(values=numbers)


def varied_for(case: Case, side: str, rng: Random) -> Case:
    """Zeros, ones, repeated values and tails, in each tensor of floats by itself."""
    is_odd, case = chance(rng, WEIGHTS.odd_points), for_the_side(case, side)
    if side == "gradient" and all(one.dtype not in dtypes.FLOATS + dtypes.COMPLEX for one in _tensors(case)):
        case = perturb.in_float32(case)

    def change(value: Value) -> Value:
        if not isinstance(value, Tensor):
            return value
        if is_odd and value.dtype in dtypes.FLOATS + dtypes.COMPLEX and chance(rng, WEIGHTS.odd_points_of_a_tensor):
            value = _at_odd_points(value, rng, far=side != "gradient")
        return (
            value.change(shape=[1], values=[rng.choice(value.values)]) if side == "elements" and value.shape else value
        )

    return case.with_calls(call.map(change) for call in case.calls) if side in BY_VALUES else case
