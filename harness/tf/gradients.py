"""Set the derivatives that TensorFlow computes against central differences, at a point where the function is smooth."""

from __future__ import annotations

import json
from typing import Any, Iterator, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import forwardprop
from tensorflow.python.framework import ops

_STEP, _TOLERANCE, _MARGIN, _LARGEST = 2.0**-8, 0.01, 30, 1e5
_STEPS = (_STEP, _STEP / 2, _STEP / 4)
_MOST_ELEMENTS, _MOST_PROBES = 4096, 4
_ORDERS = (("reverse",), ("forward",), ("reverse", "reverse"), ("forward", "reverse"), ("forward", "forward"))
"""The modes of each derivative, the outer one first."""
Move = Tuple[int, Optional[int], complex]
"""An input, one of its elements or all, and the direction in which that moves."""


class Estimate(NamedTuple):
    value: float
    error: float

    def rejects(self, actual: float) -> bool:
        return not abs(actual - self.value) <= _TOLERANCE * abs(self.value) + _MARGIN * self.error + 1e-7


def _is_double(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype in (tf.float64, tf.complex128)


def _converged(estimates: list[Any], noise: Any) -> tuple[Any, Any] | None:
    """The last of some ever better estimates of each element, with its error, if all have settled."""
    error = np.abs(estimates[-1] - estimates[-2]) + noise
    is_settled = error <= 1e-3 * np.abs(estimates[-1]) + 4 * noise + 1e-9
    if len(estimates) > 2:
        # No error is small beside a derivative of zero. That of a smooth function falls to a quarter with each step.
        is_settled |= (error <= 0.3 * np.abs(estimates[-2] - estimates[-3])) & (error <= 1e-4)
    return (estimates[-1], error) if np.isfinite(error).all() and is_settled.all() else None


class _Function:
    def __init__(self, scope: dict[str, Any], output: int) -> None:
        self._scope, self._output, self._inputs = scope, output, list(scope["inputs"])
        self.here = self._at({})
        self._weights = (1 + np.arange(self.here.size) % 3) * (1 + 0.5j if np.iscomplexobj(self.here) else 1)

    def _at(self, steps: dict[int, Any]) -> Any:
        moved = [x + steps[at] if at in steps else x for at, x in enumerate(self._inputs)]
        return tf.nest.flatten(self._scope["run"](*moved), expand_composites=True)[self._output].numpy().reshape(-1)

    def _values(self, directions: dict[int, Any], sign: int, steps: Sequence[float] = _STEPS) -> list[Any]:
        """The output at each step. It is NaN where the call is refused or changes its shape."""
        found = []
        for step in steps:
            try:
                there = self._at({at: direction * step * sign for at, direction in directions.items()})
            except (tf.errors.OpError, ValueError):
                there = self.here * np.nan
            found.append(there if there.shape == self.here.shape else self.here * np.nan)
        return found

    def _one_sided(self, directions: dict[int, Any], values: list[Any], sign: int) -> tuple[Any, Any] | None:
        """The slope on one side. If three steps do not settle it, a longer one shows how fast its error falls."""

        def extrapolated(outputs: list[Any], steps: Sequence[float]) -> tuple[Any, Any] | None:
            slopes = [(output - self.here) * sign / step for output, step in zip(outputs, steps)]
            return _converged([2 * fine - coarse for coarse, fine in zip(slopes, slopes[1:])], self._noise(values))

        longer = [2 * _STEP]
        return extrapolated(values, _STEPS) or extrapolated(
            self._values(directions, sign, longer) + values, [*longer, *_STEPS]
        )

    def _noise(self, values: list[Any]) -> Any:
        return 64 * 2.0**-52 * (np.abs(self.here) + np.abs(values[0])) / _STEP

    def _summed(self, settled: tuple[Any, Any] | None) -> Estimate | None:
        if settled is None:
            return None
        return Estimate(
            float(np.real(settled[0] * self._weights).sum()), float(np.abs(settled[1] * self._weights).sum())
        )

    def derivatives(self, directions: dict[int, Any]) -> list[Estimate]:
        """Estimates of the first and the second derivative, as far as they exist. A domain's edge has only a first."""
        right, left = self._values(directions, 1), self._values(directions, -1)
        sides = [self._one_sided(directions, values, sign) for values, sign in ((right, 1), (left, -1))]
        for inside, outside in (sides[0], left), (sides[1], right):
            if np.isnan(outside[-1]).any():
                return list(filter(None, [self._summed(inside)]))
        if sides[0] is None or sides[1] is None:
            return []
        if (np.abs(sides[0][0] - sides[1][0]) > 4 * (sides[0][1] + sides[1][1]) + 1e-9).any():
            return []  # It has a kink.
        steps, noise = _STEPS, self._noise(right)
        firsts = [(a - b) / (2 * h) for a, b, h in zip(right, left, steps)]
        seconds = [(a - 2 * self.here + b) / h**2 for a, b, h in zip(right, left, steps)]
        found = [self._summed(_converged(firsts, noise))]
        # The curvature may jump where the slope does not. Then the gap between its two sides stays as the step shrinks.
        gaps = [
            np.abs(right[at] - 2 * right[at + 1] - left[at] + 2 * left[at + 1]) / steps[at + 1] ** 2 for at in (0, 1)
        ]
        if found[0] and (gaps[1] <= 0.6 * gaps[0] + 8 * noise / _STEP + 1e-9).all():
            found.append(self._summed(_converged(seconds, 8 * noise / _STEP)))
        return list(filter(None, found))

    def directions(self, moves: list[Move]) -> dict[int, Any]:
        found = {}
        for at, element, direction in moves:
            x = self._inputs[at].numpy()
            is_moved = np.arange(x.size).reshape(x.shape) == element if element is not None else np.ones(x.shape)
            found[at] = (is_moved * direction).astype(x.dtype)
        return found

    def is_smooth(self, places: list[int]) -> bool:
        """Whether it has a derivative in a direction that breaks every tie. Else one element may spoil the others'."""
        rng, directions = np.random.RandomState(0), {}
        for at in places:
            x = self._inputs[at].numpy()
            real, imaginary = rng.uniform(0.5, 1, (2, *x.shape))
            directions[at] = np.asarray(real + 1j * imaginary if np.iscomplexobj(x) else real)
        return bool(np.isfinite(self.here).all() and self.derivatives(directions))

    def automatic(self, order: tuple[str, ...], moves: list[Move]) -> float | None:
        """None where TensorFlow says that it has no such derivative."""

        def function(t: Any) -> Any:
            return self._scope["along"](t, moves, self._output)

        derivative = function
        for mode in reversed(order):
            derivative = self._scope[mode](derivative)
        try:
            return float(derivative(tf.constant(0.0, tf.float64)))
        except Exception:
            return None

    def connected(self) -> list[int]:
        """The inputs that have a gradient. Any other has none on purpose."""
        places = [at for at, x in enumerate(self._inputs) if _is_double(x) and x.shape.num_elements()]
        with tf.GradientTape() as tape:
            tape.watch([self._inputs[at] for at in places])
            y = tf.nest.flatten(self._scope["run"](*self._inputs), expand_composites=True)[self._output]
        try:
            gradients = tape.gradient(y, [self._inputs[at] for at in places])
        except (LookupError, TypeError, ValueError, tf.errors.OpError):  # An op has none, or none for this dtype.
            return []
        return [at for at, gradient in zip(places, gradients) if gradient is not None]

    def probes(self, places: list[int]) -> Iterator[list[Move]]:
        """Single elements, the oddest of each input first, and then all at once, which has the mixed derivatives."""
        singles: list[tuple[int, int, int | None, complex]] = []
        for at in places:
            flat = self._inputs[at].numpy().reshape(-1)
            odd_first = sorted(range(min(flat.size, 64)), key=lambda n: (flat[n] not in (0, 1, -1), -abs(flat[n])))
            directions = (1, 1j) if np.iscomplexobj(flat) else (1,)
            singles += [(turn, at, element, d) for turn, element in enumerate(odd_first) for d in directions]
        yield from ([(at, element, d)] for _, at, element, d in sorted(singles, key=lambda one: one[:2])[:_MOST_PROBES])
        if len(singles) > 1:
            yield [(at, None, 1) for at in places]


def _first_wrong(function: _Function, places: list[int], orders: Any) -> dict[str, Any] | str | None:
    """The first wrong derivative, None if those that were compared are right, or the reason why none was."""
    probes = [(moves, function.derivatives(function.directions(moves))) for moves in function.probes(places)]
    reason: str | None = "no-gradient" if any(estimates for _, estimates in probes) else "not-smooth"
    for order in orders:
        for moves, estimates in (probe for probe in probes if len(probe[1]) >= len(order)):
            estimate, actual = estimates[len(order) - 1], function.automatic(order, moves)
            if actual is None:
                break
            reason = None
            if estimate.rejects(actual):
                listed = [[at, element, direction == 1j] for at, element, direction in moves]
                return {
                    "order": order,
                    "moves": listed,
                    "expected": estimate.value,
                    "error": estimate.error,
                    "actual": actual,
                }
    return reason


def _is_wrong_nearby(scope: dict[str, Any], output: int, places: list[int]) -> bool:
    """A first derivative that is wrong almost everywhere may be right at one point, where only the second shows it."""
    inputs = scope["inputs"]
    scope["inputs"] = [x + 0.37 if at in places else x for at, x in enumerate(inputs)]
    try:
        function = _Function(scope, output)
        return function.is_smooth(places) and isinstance(_first_wrong(function, places, _ORDERS[:1]), dict)
    except (tf.errors.OpError, ValueError):
        return False
    finally:
        scope["inputs"] = inputs


def _check(scope: dict[str, Any], orders: Any) -> dict[str, Any] | str | None:
    if any(_is_double(x) and not (np.abs(x.numpy()) < _LARGEST).all() for x in scope["inputs"]):
        return "out-of-range"  # A step would be lost beside such a number.
    # The outputs after the first are most often by-products, with no gradient.
    outputs = tf.nest.flatten(scope["run"](*scope["inputs"]), expand_composites=True)
    if not (outputs and _is_double(outputs[0]) and outputs[0].shape.num_elements()):
        return "not-differentiable"
    if outputs[0].shape.num_elements() > _MOST_ELEMENTS:
        return "too-large"
    function = _Function(scope, 0)
    places = function.connected()
    if not places:
        return "no-gradient"
    if not function.is_smooth(places):
        return "not-smooth" if np.isfinite(function.here).all() else "not-finite"
    wrong = _first_wrong(function, places, orders)
    if not isinstance(wrong, dict):
        return wrong
    return "unsteady" if len(wrong["order"]) > 1 and _is_wrong_nearby(scope, 0, places) else dict(wrong, output=0)


def is_registered(op: str) -> str:
    """As JSON: whether an op has a gradient function. One that is declared not differentiable has none."""
    try:
        return json.dumps(ops._gradient_registry.lookup(op) is not None)
    except LookupError:
        return "false"


def check(scope: dict[str, Any], most_forward: int) -> str:
    """As JSON: the first wrong derivative, null if all are right, or the reason why none could be compared.

    `scope` has the case and the modes. A reason is a value of `fuzzcrash.compare.comparison.Reason`.
    """
    # Forward mode traces a function for each op. With this, it does so for any shape and not for each.
    vars(forwardprop)["_TRACE_COUNT_LIMIT"] = 0
    with np.errstate(all="ignore"):
        return json.dumps(_check(scope, [order for order in _ORDERS if order.count("forward") <= most_forward]))
