"""What an API promises: which answers must be the same everywhere, and which inputs void that."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzcrash.case import dtypes
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Call, Case, Const, DType, Ref, Tensor, Value, walk
from fuzzcrash.case.traits import scalars
from fuzzcrash.catalog.targets import Target
from fuzzcrash.compare.differences import CLASSES
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.triage.finding.identity import Category, Severity

_NOT_A_FUNCTION_OF_ITS_INPUTS = re.compile(
    r"random|stateless|sampler|dropout|noise|shuffle|timestamp|\.rand|Empty$|\.empty|FakeParam|Inplace|Fractional|fractional|uid$"
    r"|Dataset|\.data\.|assert|print|Debug|Variable|variable|lookup\.|TensorArray|placeholder|Summary|summary|sample"
    r"|truncated_normal|multinomial|elastic_transform|is_symbolic|raw_ops\.Batch$",
    re.IGNORECASE,
)
_UNIQUE_UP_TO_SIGN_OR_ORDER = re.compile(
    r"svd|(?<![nw])eig(?!h_tri)|qr$|\.lu|approx_?(top|max|min)|non_?max|pinv|lstsq|solve_?ls", re.IGNORECASE
)
_A_CHOICE = re.compile(r"(mode|method|interpolation)$")


_search = functools.lru_cache(maxsize=1 << 16)(re.search)
"""The same few patterns are sought in the same names and documentation for each statement of each program."""


def is_comparable(target: Target) -> bool:
    has_handle = any(param.dtypes == ("resource",) or param.ref for param in target.params)
    pure = not (target.stateful or has_handle or _NOT_A_FUNCTION_OF_ITS_INPUTS.search(target.name))
    return pure and {Mode.EAGER, Mode.GRAPH} <= set(target.modes) and not (target.op and not target.outputs)


def is_random(ops: Iterable[str]) -> bool:
    """Whether any of these ops draws numbers. Even with one seed, each compiler draws its own."""
    return any(_search("Random|TruncatedNormal|Multinomial|StatelessShuffle|Rng|SdcaOptimizer", op) for op in ops)


def _numbers(value: Value) -> list[float]:
    return [item for item in scalars(value) if isinstance(item, int | float)]


def _crossed_bounds(call: Call) -> bool:
    """A minimum that is not below its maximum. Complex numbers have no order, and a result may be anything."""
    pairs = [(low, call.get(name.replace("min", "max"))) for name, low in call.args if "min" in name]
    for low, high in ((low, high) for low, high in pairs if high and Const(None) not in (low, high)):
        if not (_numbers(low) and _numbers(high)) or max(_numbers(low)) >= min(_numbers(high)):
            return True
    return False


def _unsorted(call: Call) -> bool:
    for value in (value for name, value in call.args if name.startswith("sorted_") or name in ("bins", "boundaries")):
        if isinstance(value, Ref):
            return True
        row = value.shape[-1] if isinstance(value, Tensor) and value.shape else 0
        items = (
            _numbers(value)
            if not isinstance(value, Tensor)
            else [complex(x).real for x in value.listed() if not isinstance(x, bytes)]
        )
        if any(low > high and not (row and (at + 1) % row == 0) for at, (low, high) in enumerate(pairwise(items))):
            return True
    return False


def _made_up_forward_result(call: Call) -> bool:
    """A gradient that is given its forward op's input and result may trust either, and here they do not agree."""
    names = {name for name, _ in call.args}
    return "Grad" in call.api and bool(names & {"orig_output", "output_image", "argmax", "reserve_space_1"})


def _no_such_class(call: Call) -> bool:
    """Labels count along the last axis of the scores."""
    scores, labels = (
        call.get("predictions") or call.get("logits") or call.get("y_pred"),
        call.get("targets") or call.get("labels") or call.get("y_true"),
    )
    numbers = [number for number in _numbers(labels) if isinstance(number, int)] if labels else []
    classes = scores.shape[-1] if isinstance(scores, Tensor) and scores.shape else 1
    return bool(scores) and any(not 0 <= number < classes for number in numbers)


def _no_such_mode(call: Call, doc: str) -> bool:
    """Some kernels take a mode that their documentation does not list, and then do anything."""
    modes = [value.value for name, value in call.args if isinstance(value, Const) and _A_CHOICE.search(name)]
    return any(isinstance(mode, str) and '"' in doc and mode.lower() not in doc.lower() for mode in modes)


def _declines_a_safeguard(call: Call, doc: str) -> bool:
    """The documentation warns of a problem, and names a flag against it that the call leaves off."""
    flags = re.findall(r"Set\s+(\w+)\s+to\s+`?True`?\s+to\s+avoid", doc)
    return any(call.get(flag) in (None, Const(False), Const(None)) for flag in flags)


def _tensors(call: Call, names: str = "") -> list[Tensor]:
    named = (part for name, value in call.args if _search(names, name) for part in walk(value))
    return [part for part in named if isinstance(part, Tensor) and part.dtype != "string"]


def _arrays(call: Call, names: str = "") -> list[NDArray[Any]]:
    return [
        np.array(one.listed(), complex).reshape(one.shape)
        for one in _tensors(call, names)
        if one.size and len(one.shape) < 32
    ]


def _shifts_too_far(call: Call, _: str) -> bool:
    tensors = _tensors(call) if _search("(left|right)_?shift", call.api, re.IGNORECASE) else []
    return bool(tensors) and any(not 0 <= n < 8 * dtypes.width(tensors[0].dtype) for n in _numbers(call.args[-1][1]))


def _repeats_an_index(call: Call, doc: str) -> bool:
    rows = [one.reshape(-1, one.shape[-1] if one.ndim > 1 else 1) for one in _arrays(call, "indices") if one.size]
    keys = [tuple(row) for one in rows for row in one]
    return bool(_search("duplicate|unique|appears? (in both|more)|repeat", doc, re.I)) and len(set(keys)) < len(keys)


def _unordered_sparse_indices(call: Call, _: str) -> bool:
    tables = [one.real.tolist() for one in _arrays(call, "indices") if one.ndim == 2 and "sparse" in call.api.lower()]
    return "reorder" not in call.api.lower() and any(a >= b for rows in tables for a, b in pairwise(rows))


def _bad_segments(call: Call, doc: str) -> bool:
    ids = [one.real.reshape(-1) for one in _arrays(call, "segment_ids|row_?splits|rowids")]
    return any((one < 0).any() or ("unsorted" not in call.api.lower() and (np.diff(one) < 0).any()) for one in ids)


def _index_out_of_range(call: Call, doc: str) -> bool:
    shape, axis = next((one.shape for one in _tensors(call)), ()) or (0,), _numbers(call.get("axis") or Const(0))
    # With several indices to an element, any axis may be the one.
    sizes = (
        shape
        if _search("_?nd|Nd|Tensor", call.api[3:])
        else [shape[int(n) % len(shape)] for n in axis[:1] if abs(n) < 99] or shape[:1]
    )
    indices = [one.real for one in _arrays(call, "indices|^ids$|^index$|^perm|_lengths$")]
    is_stated = _search("out.of.(bound|range)|must be in|undefined", doc, re.IGNORECASE)
    return bool(is_stated) and any(((one < 0) | (one >= min(sizes))).any() for one in indices)


def _has_ties(call: Call, _: str) -> bool:
    is_ranking = _search("arg_?(max|min|sort|partition)|top_?k", call.api, re.IGNORECASE)
    return bool(is_ranking) and any(len(np.unique(one)) < one.size for one in _arrays(call)[:1])


def _does_not_fit(call: Call, doc: str) -> bool:
    """A float outside an integer dtype's range becomes anything, where the docs warn and it does not saturate."""
    ranges = [dtypes.INTEGER_RANGES.get(value.name) for _, value in call.args if isinstance(value, DType)]
    floats = [n.real for one in _tensors(call) for n in one.values if isinstance(n, float | complex)]
    saturates = "saturate" in call.api or call.get("saturate") == Const(True)
    is_stated = bool(_search("undefined|overflow", doc))
    return (
        is_stated and not saturates and any(not low <= n <= high for low, high in filter(None, ranges) for n in floats)
    )


def _divides_by_zero(call: Call, _: str) -> bool:
    tensors = _tensors(call) if _search("div|mod|remainder|reciprocal|inv$", call.api, re.IGNORECASE) else []
    return bool(tensors) and tensors[-1].dtype in dtypes.INTEGERS and 0 in tensors[-1].values


def _power_overflows(call: Call, _: str) -> bool:
    if not _search("pow(er)?$", call.api, re.IGNORECASE) or len(tensors := _tensors(call)) != 2:
        return False
    base, exponent = (max(map(abs, _numbers(one)), default=0) for one in tensors)
    return (
        tensors[0].dtype in dtypes.INTEGERS
        and exponent * math.log2(base or 1) >= 8 * dtypes.width(tensors[0].dtype) - 1
    )


def _matrices(call: Call) -> Iterator[NDArray[Any]]:
    for one in _arrays(call)[:1]:
        if one.ndim > 1 and one.shape[-1] == one.shape[-2] and one.size and np.isfinite(one).all():
            yield from one.reshape(-1, *one.shape[-2:])


def _is_not_definite(call: Call, doc: str) -> bool:
    is_asked = _search("positive.definite|self-adjoint|hermitian|symmetric matri", doc, re.IGNORECASE)
    return bool(is_asked) and any(
        not np.allclose(one, one.conj().T) or ("definite" in doc and np.linalg.eigvalsh(one).min() <= 0)
        for one in _matrices(call)
    )


def _is_singular(call: Call, _: str) -> bool:
    is_asked = _search(
        r"inv(erse)?$|solve|log_?(abs|matrix)?_?det|logm|sqrtm|square_?root|rank", call.api, re.IGNORECASE
    )
    return bool(is_asked) and any(np.linalg.cond(one) > 1e4 for one in _matrices(call))


def _outside_the_stated_range(call: Call, doc: str) -> bool:
    """The documentation of an argument says that it is positive, or lies between two numbers."""
    for name, value in call.args:
        found = _search(rf"^\s*`?{re.escape(name)}`?:(.*(?:\n(?!\s*`?\w+`?:).+)*)", doc, re.MULTILINE) if name else None
        about, numbers = " ".join(found[1].split()) if found else "", _numbers(value)
        bounds = _search(r"(?:between|range|in|interval) `?[\[(]?`?(-?[\d.]*\d)\.?`?(?:,| and) ?`?(-?[\d.]*\d)", about)
        with contextlib.suppress(ValueError):
            if bounds and any(not float(bounds[1]) <= n <= float(bounds[2]) for n in numbers):
                return True
        if _search(r"positive|non-?negative|>=? ?0|greater than (0|zero)", about) and min(numbers, default=0) < 0:
            return True
    # HSV is defined only for colours from 0 to 1, which the docs of the raw ops leave unsaid.
    states_a_range = _search(r"(in|within) (the range )?`?\[0, ?1[\])]|into HSV", doc)
    is_image = states_a_range and _search("rgb|hsv|yuv|yiq|hue|satur", call.api, re.I)
    return bool(is_image) and any(((one.real < 0) | (one.real > 1)).any() for one in _arrays(call)[:1])


_PRECONDITIONS: dict[str, Callable[[Call, str], bool]] = {
    "its minimum is not below its maximum": lambda call, _: _crossed_bounds(call),
    "what must be sorted is not": lambda call, _: _unsorted(call),
    "its forward result is made up": lambda call, _: _made_up_forward_result(call),
    "a label is no class": lambda call, _: _no_such_class(call),
    "it asks for no order": lambda call, _: call.get("sorted") == Const(False),
    "its mode is none that the documentation lists": _no_such_mode,
    "it leaves off a safeguard that the documentation asks for": _declines_a_safeguard,
    "a shift is negative, or as wide as its dtype": _shifts_too_far,
    "an index repeats": _repeats_an_index,
    "its sparse indices repeat, or are not in order": _unordered_sparse_indices,
    "its segments are negative or not in order": _bad_segments,
    "an index is out of range": _index_out_of_range,
    "equal elements may come in any order": _has_ties,
    "a float does not fit the integer dtype": _does_not_fit,
    "an integer power overflows": _power_overflows,
    "an integer is divided by zero": _divides_by_zero,
    "its matrix is not symmetric, or not positive definite": _is_not_definite,
    "its matrix is singular, or nearly": _is_singular,
    "an argument is outside its documented range": _outside_the_stated_range,
    "its answer is unique only up to sign, order or ties": lambda call, _: bool(
        _UNIQUE_UP_TO_SIGN_OR_ORDER.search(call.api)
    ),
}


def means_nothing(call: Call, output: int, doc: str) -> str:
    """Why an output may hold anything, or "". No other excuse covers a leak."""
    switched_off = any(name.startswith("compute_") and value == Const(False) for name, value in call.args)
    if (output and switched_off) or (output > 2 and "reserve_space" in doc):
        return "this output is switched off, or reserved"
    return ""


def broken(call: Call, output: int, doc: str) -> str:
    """The precondition that this very call breaks, or why this output means nothing. It is "" if there is none."""
    if reason := means_nothing(call, output, doc):
        return reason
    with np.errstate(all="ignore"):
        return next((words for words, is_broken in _PRECONDITIONS.items() if is_broken(call, doc)), "")


def excused(case: Case, mismatch: Mismatch, docs: Mapping[str, str]) -> Mismatch:
    """The mismatch, in the class `undefined` if it has an excuse or its case breaks a precondition."""
    excuse = mismatch.excuse
    if not excuse and CLASSES[mismatch.category] is not Severity.NONE:
        ask = means_nothing if mismatch.category is Category.UNINITIALISED else broken
        excuse = next(filter(None, (ask(call, mismatch.output, docs.get(call.api, "")) for call in case.calls)), "")
    return mismatch._replace(category=Category.UNDEFINED, excuse=excuse) if excuse else mismatch


def leaves_a_shape_open(case: Case) -> bool:
    """Whether the elements of a list are declared with an unknown shape, or with two. A compiler may know better."""
    declared = [_numbers(value) for call in case.calls for name, value in call.args if name == "element_shape"]
    leading = {
        size for call in case.calls for name, value in call.args if name == "leading_dims" for size in _numbers(value)
    }
    return any(min(shape, default=0) < 0 or shape != declared[0] or leading - set(shape[:1]) for shape in declared)


def promise(doc: str) -> str:
    """What the documentation says that an API does: its opening, up to its examples or arguments."""
    opening = re.split(r"\n\s*(?:Args:|Arguments:|>>>|```|For example|Example)", doc)[0]
    return " ".join(opening.split())[:600]
