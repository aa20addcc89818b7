"""The form that a case must have for a side, and the points at which formulas break."""

from dataclasses import replace
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Tensor, Value
from fuzzcrash.case.sides import SIDES
from fuzzcrash.compare import perturb
from fuzzcrash.generate.weights import WEIGHTS, chance

_POINTS = ((0, 1, -1, 2, 0.5), (0, 0, 3, 1.5), (1, 2, 3, 4, 5, 7), (-9.4, -2.5, -0.7), (20, -20, 45, -45, 300, -700))
_FAR = (3e25, -3e25, 1e-25, 2e19, 1, -1)
_INEXACT = dtypes.FLOATS + dtypes.COMPLEX


def for_the_side(case: Case, side: str) -> Case:
    """The case on a side, in the form that the side needs."""
    return SIDES[side].prepare(replace(case, side=side))


def _at_odd_points(value: Tensor, rng: Random, far: bool) -> Tensor:
    points = rng.choice([*_POINTS, _FAR] if far else _POINTS)
    numbers = [rng.choice(points) for _ in range(2 * rng.choice([1, 2, 3, 5]))]
    if value.dtype in dtypes.COMPLEX:
        return value.change(values=map(complex, numbers[::2], numbers[1::2]))
    return value.change(values=numbers)


def kinds_of_points(case: Case) -> set[str]:
    """Which of the things that make a kink, or that leave a function's domain, are among the floats of a case."""
    data = [one for one in case.tensors() if one.dtype in _INEXACT and one.size]
    numbers = [complex(item).real for one in data for item in one.values if not isinstance(item, bytes)]
    present = {
        "zero": 0 in numbers,
        "one": 1 in numbers or -1 in numbers,
        "negative": any(number < 0 for number in numbers),
        "beyond one": any(abs(number) > 1 for number in numbers),
        "tie": len(set(numbers)) < sum(one.size for one in data),
    }
    return {kind for kind, is_present in present.items() if is_present}


def _with_floats_if_needed(case: Case) -> Case:
    if SIDES[case.side].needs_floats and all(one.dtype not in _INEXACT for one in case.tensors()):
        return perturb.in_the_usual_float(case)
    return case


def ordinary_for(valid: Case, name: str, turn: int) -> Case:
    """A valid call, ready for a side, with floats that no function finds odd. Each third turn keeps its own."""
    case, rng = _with_floats_if_needed(for_the_side(valid, name)), Random(turn)
    # Integers may be indices, and a matrix may have to be symmetric.
    if turn % 3 != 2 and any(one.dtype in _INEXACT for one in case.tensors()[:1]):
        case = perturb.with_ordinary_values(case, turn)
    return case.map(lambda value: SIDES[name].cut(value, rng) if isinstance(value, Tensor) else value)


def varied_for(case: Case, name: str, rng: Random) -> Case:
    """A case of the search, ready for a side. One that goes by values often gets zeros, ones, repeats and tails."""
    is_odd, side = chance(rng, WEIGHTS.odd_points), SIDES[name]
    case = _with_floats_if_needed(for_the_side(case, name))

    def change(value: Value) -> Value:
        if not isinstance(value, Tensor):
            return value
        if is_odd and value.dtype in _INEXACT and chance(rng, WEIGHTS.odd_points_of_a_tensor):
            value = _at_odd_points(value, rng, side.far_points)
        return side.cut(value, rng)

    return case.with_calls(call.map(change) for call in case.calls) if side.by_values else case
