"""Whether eager mode gives the answer of NumPy or SciPy. Where they differ, mpmath says who is right, if it can."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Call, Case, Const, DType, Seq, Tensor, Value
from fuzzcrash.compare import differences, perturb, preconditions, references
from fuzzcrash.compare.comparison import Agrees, Comparison, Reason, Skipped
from fuzzcrash.compare.differences import EPSILON, Array
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.references import Pair
from fuzzcrash.compare.side_runner import Answer, SideRunner
from fuzzcrash.triage.finding.comparisons import Differs, Expected
from fuzzcrash.triage.finding.identity import Category

_SHARED_KEYWORDS = ("axis", "keepdims")
_MOST_SHOWN, _MOST_OPINIONS, _HIGHEST_RANK, _SMALL_INTEGER = 256, 4, 16, 64


class _NoPair(Exception):
    """NumPy has no such argument."""


def _python(value: Value) -> Any:
    """Floats are widened, so that the reference is the more precise of the two."""
    if (
        isinstance(value, Tensor)
        and value.dtype in (*EPSILON, *dtypes.INTEGERS, "bool")
        and len(value.shape) <= _HIGHEST_RANK
    ):
        wide = "complex128" if value.dtype in dtypes.COMPLEX else "float64" if value.dtype in EPSILON else value.dtype
        with np.errstate(all="ignore"):
            exact = np.array(value.listed(), wide).astype("float32" if value.dtype == "bfloat16" else value.dtype)
        if value.dtype == "bfloat16":
            bits = exact.view(np.uint32)
            exact = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).astype(np.uint32).view(np.float32)
        with contextlib.suppress(ValueError):  # It is empty, and its other sizes are huge.
            return exact.astype(wide).reshape(value.shape)
    if isinstance(value, Seq):
        return (tuple if value.is_tuple else list)(map(_python, value.items))
    if isinstance(value, Const):
        # TensorFlow takes a Python float as float32, unless a tensor beside it is wider.
        is_exact = not isinstance(value.value, float) or (
            abs(value.value) < 1e38 and value.value == np.float32(value.value).item()
        )
        if is_exact:
            return value.value
    raise _NoPair


def _arguments(call: Call, order: tuple[str, ...]) -> tuple[list[Any], dict[str, Any]] | None:
    """Those of a call as NumPy takes them, if it can. `order` names the parameters that go by position."""
    given = {name or f"_{at}": value for at, (name, value) in enumerate(call.args) if name != "name"}
    positional = [name for name in given if name.startswith("_")] + [name for name in order if name in given]
    keywords = {name: value for name, value in given.items() if name not in positional and value != Const(None)}
    if not (references.is_promised(call.api) or set(keywords) <= set(_SHARED_KEYWORDS)):
        return None
    with contextlib.suppress(_NoPair):
        named = {
            name: tuple(v) if name == "axis" and type(v := _python(x)) is list else _python(x)
            for name, x in keywords.items()
        }
        return [_python(given[name]) for name in positional], named
    return None


def _reference(call: Call, pair: Pair, order: tuple[str, ...]) -> NDArray[Any] | None:
    arguments = _arguments(call, order)
    outputs = (references.ask("call", pair.path, *arguments) if arguments else None) or []
    return outputs[pair.output] if pair.output < len(outputs) else None


def _as_array(reference: NDArray[Any], like: Array) -> Array | None:
    """The reference in TensorFlow's dtype. None where that cannot hold it, which is a matter of promotion."""
    flat = reference.reshape(-1)
    if like.dtype not in EPSILON:
        low, high = dtypes.INTEGER_RANGES.get(like.dtype, (0, 1))
        fits = reference.dtype.kind != "c" and all(low <= n <= high and n == int(n) for n in flat.tolist())
        return Array(like.dtype, reference.shape, np.array(list(map(int, flat.tolist())), object)) if fits else None
    if reference.dtype.kind == "c" and like.dtype not in dtypes.COMPLEX:
        return None
    with np.errstate(all="ignore"):
        rounded = flat.astype("float32" if like.dtype == "bfloat16" else like.dtype)
    return Array(like.dtype, reference.shape, rounded.astype(like.values.dtype))


def _unequal(expected: Array, actual: Array, coarsest: str, elementwise: bool) -> NDArray[np.bool_]:
    if expected.dtype not in EPSILON:
        return np.asarray(expected.values != actual.values, bool)
    with np.errstate(all="ignore"):
        limits = _limits(expected, coarsest, elementwise)
        return np.asarray(~np.isclose(actual.values, expected.values, *limits, equal_nan=True), bool)


def _limits(expected: Array, coarsest: str, elementwise: bool) -> tuple[float, float]:
    relative, absolute = differences.tolerance(expected, coarsest)
    return relative, relative * 0.01 if elementwise else absolute


class _Referee:
    """Sets an API against a function of NumPy or SciPy that it is paired with."""

    def __init__(self, runner: SideRunner) -> None:
        self._runner, self._required = runner, runner.examiner.required

    def _expected(self, case: Case, pair: Pair, like: Array) -> Array | None:
        answer = _reference(case.calls[0], pair, self._required.get(case.calls[0].api, ()))
        return None if answer is None else _as_array(answer, like)

    def _agrees_when_ordinary(self, case: Case, pair: Pair) -> bool:
        """Whether the two agree on ordinary values, with all else the same. If not, they may differ by design."""
        api, agreed = case.calls[0].api, False
        # Two functions of one name may round or take a remainder each in its own way, which only signs show.
        for turn in range(4 if references.is_promised(api) or references.precise_name(api) else 7):
            ordinary = perturb.with_ordinary_values(case, turn, signed=turn > 3)
            answer = self._runner.ask(ordinary)
            expected = self._expected(ordinary, pair, answer[0]) if isinstance(answer, list) else None
            if not (expected and isinstance(answer, list)) or expected.shape != answer[0].shape:
                return False
            is_defined = np.equal(answer[0].values, answer[0].values) & np.equal(expected.values, expected.values)
            if (_unequal(expected, answer[0], perturb.coarsest(case), False) & is_defined).any():
                return False
            agreed |= bool(is_defined.any())
        return agreed

    def _depends_on_promotion(self, case: Case, pair: Pair, expected: Array) -> bool:
        """Whether large integers lose digits in the result's float, or overflow in NumPy itself."""
        integers = [one for one in case.values() if isinstance(one, Tensor) and one.dtype in dtypes.INTEGERS]
        largest = max((abs(n) for one in integers for n in one.values if isinstance(n, int)), default=0)
        if expected.dtype in EPSILON and largest * EPSILON[expected.dtype] > 1:
            return True
        if largest < _SMALL_INTEGER:
            return False
        in_floats = case.calls[0].map(
            lambda one: one.change("float64") if isinstance(one, Tensor) and one in integers else one
        )
        again = _reference(in_floats, pair, self._required.get(case.calls[0].api, ()))
        values = expected.values.astype(complex)
        return again is not None and not (again.size == values.size and np.allclose(again.reshape(-1), values, 1e-3))

    def _nearby(self, case: Case, pair: Pair, like: Array) -> Iterator[Array | None]:
        at_random = functools.partial(Random(0).uniform, -4, 4)
        for places in (lambda: 3.0, lambda: -3.0, at_random, at_random) if any(perturb.floats(case)) else ():
            yield self._expected(perturb.nudged(case, places, off_the_cuts=True), pair, like)

    def _opinion(self, case: Case, element: int, like: Array) -> Array | None:
        """The answer of mpmath for one element of an elementwise function."""
        call = case.calls[0]
        with contextlib.suppress(_NoPair, ValueError, TypeError):
            inputs = np.broadcast_arrays(*(_python(call.get(name) or Seq(())) for name in self._required[call.api]))
            numbers = [one.reshape(-1)[element].item() for one in inputs if one.shape == like.shape]
            found = references.ask("precise", references.precise_name(call.api), numbers)
            if isinstance(found, complex):
                # A real function has no value where the complex one leaves the axis.
                value = found if like.dtype in dtypes.COMPLEX else np.nan if found.imag else found.real
                return _as_array(np.array([value]), like)
        return None

    def _classify(
        self, case: Case, expected: Array, actual: Array, wrong: list[int]
    ) -> tuple[Category, int, str] | None:
        """The class, the element that shows it best, and who else gives the expected value."""
        is_number = np.isfinite(expected.values) if expected.dtype in EPSILON else np.ones(len(expected.values), bool)
        sizes = [size for _, size in perturb.floats(case)]
        if not all(map(np.isfinite, sizes)) or perturb.has_a_denormal(case) or not is_number[wrong].any():
            return Category.NON_FINITE, wrong[0], ""
        wrong = [at for at in wrong if is_number[at]]
        is_nan = expected.dtype in dtypes.FLOATS and np.isnan(actual.values[wrong]).all()
        if references.precise_name(case.calls[0].api) and expected.dtype in EPSILON:
            for at in wrong[:_MOST_OPINIONS]:
                opinion = self._opinion(case, at, actual)
                sides = [one._replace(values=one.values[at : at + 1]) for one in (expected, actual)]
                against = [opinion is None or _unequal(opinion, one, perturb.coarsest(case), True)[0] for one in sides]
                if against == [False, True]:
                    # A NaN is how a function says that an input is outside the domain that it supports.
                    return Category.NON_FINITE if is_nan else Category.WRONG_VALUES, at, " and mpmath"
            return None
        overflows = expected.dtype in EPSILON and not np.isfinite(actual.values[wrong]).any()
        is_extreme = overflows or perturb.is_extreme(case, expected.dtype not in EPSILON)
        return Category.NON_FINITE if is_extreme else Category.WRONG_VALUES, wrong[0], ""

    def against(self, case: Case, pair: Pair, actual: Array) -> Comparison:
        reference = _reference(case.calls[0], pair, self._required.get(case.calls[0].api, ()))
        if reference is None:
            return Skipped(Reason.NO_REFERENCE)
        if (expected := _as_array(reference, actual)) is None:
            return Skipped(Reason.PROMOTION)
        if expected.shape != actual.shape:
            return Skipped(Reason.OTHER_FUNCTION)
        where = _unequal(expected, actual, perturb.coarsest(case), bool(references.precise_name(case.calls[0].api)))
        if not where.any():
            return Agrees()
        if len(where) > _MOST_SHOWN:
            return Skipped(Reason.TOO_LARGE)
        if self._depends_on_promotion(case, pair, expected):
            return Skipped(Reason.PROMOTION)
        if not self._agrees_when_ordinary(case, pair):
            return Skipped(Reason.OTHER_FUNCTION)
        return self._beyond_noise(case, pair, expected, actual, where) or Skipped(Reason.ROUNDING)

    def _beyond_noise(
        self, case: Case, pair: Pair, expected: Array, actual: Array, where: NDArray[np.bool_]
    ) -> Mismatch | None:
        """The mismatch in the elements `where` the two differ, unless rounding explains it."""
        elementwise, coarsest = bool(references.precise_name(case.calls[0].api)), perturb.coarsest(case)
        nearby = list(self._nearby(case, pair, actual))
        if elementwise and expected.dtype in EPSILON:
            # An input may have to be exact, as a whole exponent of a negative number must. mpmath then decides alone.
            nearby = [
                one and one._replace(values=np.where(np.isnan(one.values), expected.values, one.values))
                for one in nearby
            ]
        difference = differences.Difference(Differs.VALUES, 0, "", where)
        steady = all(nearby) and differences.beyond_noise(difference, expected, actual, list(filter(None, nearby)))
        wrong = np.flatnonzero(steady.where).tolist() if steady and steady.where is not None else []
        if not (classified := wrong and self._classify(case, expected, actual, wrong)):
            return None
        category, at, seconded = classified
        want, got = (f"{one.values[at]:.7g}" if one.dtype in EPSILON else one.values[at] for one in (expected, actual))
        limits = _limits(expected, coarsest, elementwise) if expected.dtype in EPSILON else (0.0, 0.0)
        right = Expected((expected.values.tolist()[at],), f"{pair.path}{seconded}", element=at)
        words = f"{got} in eager mode, and {want} by {right.origin}"
        return Mismatch(category, Differs.VALUES, words, case.side, 0, limits, right)


def has_a_pair(valid: Case, docs: Mapping[str, str]) -> bool:
    api = valid.calls[valid.main].api
    return bool(references.pairs(api, docs.get(api, "")))


def takes(case: Case, runner: SideRunner) -> bool:
    """Whether a case is one call whose arguments NumPy has too."""
    # A list has no dtype, so each would choose its own.
    if any(isinstance(one, DType) or (isinstance(one, Tensor) and one.form != "tensor") for one in case.values()):
        return False
    call = case.calls[0]
    return len(case.calls) == 1 and _arguments(call, runner.examiner.required.get(call.api, ())) is not None


def _precedence(found: Comparison) -> int:
    """An API may have several pairs, and it is right if it agrees with any. Lower goes first."""
    if isinstance(found, Skipped):
        return 1 if found.reason is Reason.ROUNDING else 3
    return 0 if isinstance(found, Agrees) else 2


def compare(case: Case, answer: Answer, runner: SideRunner) -> Comparison:
    if isinstance(answer, str):
        return Skipped(Reason.RAISES)
    api, docs = case.calls[0].api, runner.examiner.docs
    if answer[0].dtype == "string" or not takes(case, runner):
        return Skipped(Reason.NO_COUNTERPART)
    each = [_Referee(runner).against(case, pair, answer[0]) for pair in references.pairs(api, docs.get(api, ""))]
    found = min(each, key=_precedence, default=Skipped(Reason.NO_COUNTERPART))
    return preconditions.excused(case, found, docs) if isinstance(found, Mismatch) else found
