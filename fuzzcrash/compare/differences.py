"""When two answers differ by more than rounding."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuzzcrash.triage.finding.comparisons import Differs
from fuzzcrash.triage.finding.identity import Category, Severity

CLASSES = {
    Category.WRONG_SHAPE: Severity.MEDIUM,
    Category.WRONG_VALUES: Severity.MEDIUM,
    Category.UNINITIALISED: Severity.MEDIUM,
    Category.INTERNAL_ERROR: Severity.LOW,
    Category.NON_FINITE: Severity.NONE,
    Category.UNDEFINED: Severity.NONE,
    Category.ONE_RAISES: Severity.NONE,
}
"""Each class of mismatch with its severity, most serious first. Those of severity none are out of the default view."""
EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
EPSILON |= {"complex128": EPSILON["float64"], "complex64": EPSILON["float32"]}
# Kernels approximate their functions differently, by far more than one unit in the last place.
_TOLERANCE = {"float64": 1e-4, "float32": 2e-3, "float16": 0.1, "bfloat16": 0.25, "complex128": 1e-4, "complex64": 2e-3}
_NOISE_MARGIN = 16


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    values: NDArray[Any]
    """Flat. Floats are float64 or complex128, and all else is Python objects."""


class Difference(NamedTuple):
    differs: Differs
    output: int
    words: str
    """Such as "is 0 in eager mode, and 7"."""
    where: NDArray[np.bool_] | None = None
    """Which elements differ. None when it is the structure, the shape or the dtype."""


def unpack(text: str) -> list[Array] | None:
    def array(dtype: str, shape: list[int], values: list[Any]) -> Array:
        flat = np.array(values, np.float64 if dtype in EPSILON else object)
        return Array(dtype, tuple(shape), flat.view(np.complex128) if dtype.startswith("complex") else flat)

    outputs = json.loads(text)
    return outputs and [array(**output) for output in outputs]


def tolerance(expected: Array, coarsest: str) -> tuple[float, float]:
    """Relative and absolute. `coarsest` is the narrowest float that the case computes in."""
    relative = max(_TOLERANCE[expected.dtype], _TOLERANCE[coarsest])
    finite = np.abs(expected.values[np.isfinite(expected.values)])
    return relative, relative * max(float(finite.max(initial=0)), 0.01)


def _unequal(expected: Array, actual: Array, coarsest: str) -> NDArray[np.bool_]:
    if expected.dtype not in EPSILON:
        return np.asarray(expected.values != actual.values, bool)
    with np.errstate(all="ignore"):
        return np.asarray(~np.isclose(actual.values, expected.values, *tolerance(expected, coarsest), equal_nan=True))


def _at(expected: Array, actual: Array, output: int, where: NDArray[np.bool_]) -> Difference:
    first = int(np.argmax(where))
    want, got = (
        f"{a.values[first]:.7g}" if a.dtype in EPSILON else f"{a.values[first]!a:.30}" for a in (expected, actual)
    )
    return Difference(Differs.VALUES, output, f"{want} in eager mode, and {got}", where)


def differences(expected: Sequence[Array], actual: Sequence[Array], coarsest: str) -> list[Difference]:
    """One for each output that differs. Integers, booleans and strings must be equal, and floats close."""
    if len(expected) != len(actual):
        return [Difference(Differs.OUTPUTS, 0, f"{len(expected)} outputs in eager mode, and {len(actual)}")]
    found = []
    for output, (want, got) in enumerate(zip(expected, actual, strict=True)):
        if want[:2] != got[:2]:
            words = f"{want.dtype}{list(want.shape)} in eager mode, and {got.dtype}{list(got.shape)}"
            found.append(Difference(Differs.SHAPE, output, words))
        elif (where := _unequal(want, got, coarsest)).any():
            found.append(_at(want, got, output, where))
    return found


def beyond_noise(difference: Difference, expected: Array, actual: Array, reruns: Sequence[Array]) -> Difference | None:
    """What is left of a difference, given eager mode's own answers to inputs a hair away, or in more precision.

    Cancellation, a pole, a rounding boundary and a tie all show as a large effect of such a small change.
    """
    assert difference.where is not None
    where = difference.where.copy()
    for rerun in reruns:
        if rerun.shape != expected.shape:
            return None
        if expected.dtype not in EPSILON:
            where &= np.asarray(rerun.values == expected.values, bool)
            continue
        with np.errstate(all="ignore"):
            noise = np.abs(rerun.values - expected.values)
            steady = np.abs(actual.values - expected.values) > _NOISE_MARGIN * noise
        where &= steady | ~np.isfinite(expected.values) | ~np.isfinite(actual.values)
    return _at(expected, actual, difference.output, where) if where.any() else None


def on_finite_values(difference: Difference, expected: Array, actual: Array) -> Difference | None:
    """The part of a difference in which neither answer is NaN or infinite."""
    assert difference.where is not None
    if expected.dtype not in EPSILON:
        return difference
    where = difference.where & np.isfinite(expected.values) & np.isfinite(actual.values)
    return _at(expected, actual, difference.output, where) if where.any() else None


def is_off_by_one(difference: Difference, expected: Array, actual: Array) -> bool:
    """Whether integers differ by no more than rounding a float can make them."""
    gaps = (
        want - got for want, got in zip(expected.values[difference.where], actual.values[difference.where], strict=True)
    )
    return "int" in expected.dtype and all(abs(gap) <= 1 for gap in gaps)
