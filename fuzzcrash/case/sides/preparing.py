"""What several sides do to a case before they run it."""

import math
from dataclasses import replace

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Const, Seq, Value, tensor, walk
from fuzzcrash.case.traits import in_form

_WIDER = dict.fromkeys(dtypes.FLOATS, "float64") | {"complex64": "complex128"}


def widened(case: Case) -> Case:
    """The case in double precision."""
    return case.retyped(_WIDER)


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


def with_data_as_tensors(case: Case) -> Case:
    """The case with a tensor in place of each array and each list of floats. A list has no dtype and no gradient."""
    case = in_form(case, "tensor", ("list", "numpy"))
    return case.with_calls(
        replace(call, args=tuple((key, _as_tensor(value)) for key, value in call.args)) for call in case.calls
    )
