"""The edge cases, each a Hypothesis strategy.

An *edge case* says what goes wrong, such as "the third dimension is zero", and not in which argument. It is a function
from an ordinary value to a broken one, and Hypothesis draws its other parameters. For example, one draw of
`zero_dimension` is `partial(zero_dimension, axis=2)`, which turns the shape (4, 3, 5) into (4, 3, 0). So one draw fits
any target.

An edge case's name is also that of its weight in `weights.py`, and seeds its draws. Renaming it changes the cases.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, Generic, TypeVar

from hypothesis import strategies as st

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Const, Seq, Tensor, Value
from fuzzcrash.case.safe_strings import defuse
from fuzzcrash.generate.weights import Weighted

T = TypeVar("T")
Shape = tuple[int, ...]

MOST_DIMENSIONS = 254
"""TensorFlow's own limit on a rank."""
_ALIGNMENT, _PAGE = 64, 4096
# An overrun must clear a tensor's alignment before anything can see it, at 4, 2 or 1 bytes for an element.
# The last two sizes no longer fit a byte, and a page.
_SIZES_THAT_SHOW_AN_OVERRUN = (*(_ALIGNMENT // width + 1 for width in (4, 2, 1)), 2**8 + 1, _PAGE + 1)
LIMITS = tuple(
    sign * 2**bits + offset for bits in (7, 8, 15, 16, 31, 32, 62, 63) for sign in (1, -1) for offset in (-1, 0, 1)
)
"""Where each integer type ends, or overflows when doubled, and the neighbours."""

_FALLBACK_DTYPES = dtypes.DATA + dtypes.DATA[:6] * 2
"""The dtypes to try where a target does not list its own. The common ones count three times."""

axes = st.integers(0, 11)
"""A position that is taken modulo a rank or a length."""
small_sizes = st.sampled_from([1, 2, 0, 3, 1, 2, 4, 5, 8])
# These overflow 32 bits, or 64 bits once they are multiplied by the size of an element or by a small dimension.
_overflowing_bits = st.sampled_from([31, 31, 32, 60, 61, 62]) | st.integers(31, 62)
huge_sizes = st.builds(lambda bits, less: 2**bits - less, _overflowing_bits, st.integers(0, 1))
small_shapes = st.integers(0, 5).flatmap(lambda rank: st.tuples(*[small_sizes] * rank))
# Kernels have a copy for each rank up to 5 or 8, NumPy stops at 32 or 64, and an op may add an axis to the most.
high_ranks = st.sampled_from([6, 7, 8, 9, 10, 33, 65, MOST_DIMENSIONS - 1, MOST_DIMENSIONS]) | st.integers(11, 32)
small_integers = st.integers(-3, 9)
large_integers = st.one_of(
    st.sampled_from(LIMITS),
    st.integers(8, 62).map(lambda bits: 2**bits),
    st.integers(8, 62).map(lambda bits: -(2**bits)),
    st.integers(-(2**31), 2**31),
    st.integers(-(2**8) - 1, 2**8 + 1),
    st.sampled_from([2**64, 2**100]),  # Python has integers that fit no dtype.
)
odd_strings = st.one_of(
    st.binary(max_size=12),
    st.text(max_size=6).map(str.encode),
    st.text("0123456789 ,:-", max_size=10).map(str.encode),
    st.text("ab%{}()[]*+?\\^$|,->", max_size=8).map(str.encode),
    st.sampled_from([b"", b"\x00", b"\xff\xfe", b"a" * (2**8 + 1)]),
).map(defuse)


class EdgeCase(Generic[T]):
    """A function that breaks a value, with a strategy for each of its keyword parameters."""

    def __init__(self, function: Callable[..., T], draws: int, parameters: dict[str, st.SearchStrategy[Any]]) -> None:
        self.__name__, self.draws = function.__name__, draws
        self.strategy = st.fixed_dictionaries(parameters).map(lambda drawn: partial(function, **drawn))


def edge_case(draws: int = 60, **parameters: st.SearchStrategy[Any]) -> Callable[[Callable[..., T]], EdgeCase[T]]:
    """Make a function an edge case. The search's pool holds `draws` of it, or all that there are."""
    return lambda function: EdgeCase(function, draws, parameters)


def _with_size(shape: Shape, axis: int, size: Callable[[int], int]) -> Shape:
    sizes = list(shape or (1,))
    sizes[axis % len(sizes)] = size(sizes[axis % len(sizes)])
    return tuple(sizes)


@edge_case(axis=axes)
def zero_dimension(shape: Shape, axis: int) -> Shape:
    return _with_size(shape, axis, lambda _: 0)


@edge_case(axis=axes, to_one=st.booleans())
def smaller_dimension(shape: Shape, axis: int, to_one: bool) -> Shape:
    """One size shrinks by one, or to 1, so that it no longer agrees with the other arguments."""
    return _with_size(shape, axis, lambda size: 1 if to_one else max(size - 1, 0))


@edge_case(
    84, axis=axes, growth=st.sampled_from([(1, 1), (2, 0), *((0, size) for size in _SIZES_THAT_SHOW_AN_OVERRUN)])
)
def larger_dimension(shape: Shape, axis: int, growth: tuple[int, int]) -> Shape:
    """One size becomes `factor * size + term`. A large tensor grows less, so that it stays quick to build."""
    factor, term = growth
    term = term if math.prod(shape) < _ALIGNMENT else min(term, 2**8 + 1)
    return _with_size(shape, axis, lambda size: factor * size + term)


@edge_case(
    150,
    rank=st.sampled_from([2, 2, 3]),
    huge=st.tuples(axes, huge_sizes),
    second=st.none() | st.tuples(axes, huge_sizes) | st.tuples(axes, st.just(None)),
    zero=st.just(0) | axes,
)
def huge_beside_zero(
    shape: Shape, rank: int, huge: tuple[int, int], second: tuple[int, int | None] | None, zero: int
) -> Shape:
    """The zero makes the tensor free to build. A second huge size, or the same again, makes a product overflow."""
    sizes = [*shape, *[1] * (rank - len(shape))]
    for axis, size in filter(None, [huge, second]):
        sizes[axis % len(sizes)] = size or huge[1]
    sizes[zero % len(sizes)] = 0
    return tuple(sizes)


@edge_case(120, zero=axes, small=st.sampled_from([2, 3, 4, 5]), bits=st.sampled_from([62, 62, 61, 32, 31]))
def overflow_behind_zero(shape: Shape, zero: int, small: int, bits: int) -> Shape:
    """The product of the other sizes overflows. The zero comes before the last of them, or no such tensor is built."""
    sizes = [*shape, *[1] * (3 - len(shape))]
    *_, one, other = (axis for axis in range(len(sizes)) if axis != zero % (len(sizes) - 1))
    sizes[one], sizes[other] = small * 2 ** (62 - bits), 2**bits
    sizes[zero % (len(sizes) - 1)] = 0
    return tuple(sizes)


@edge_case(axis=axes)
def drop_axis(shape: Shape, axis: int) -> Shape:
    axis %= len(shape) or 1
    return shape[:axis] + shape[axis + 1 :]


@edge_case(axis=axes, size=st.sampled_from([1, 1, 2, 0]))
def add_axis(shape: Shape, axis: int, size: int) -> Shape:
    axis %= len(shape) + 1
    return (*shape[:axis], size, *shape[axis:])[:MOST_DIMENSIONS]


@edge_case(lowest=st.sampled_from([(), (), (0,), (1,), None]))
def lowest_rank(shape: Shape, lowest: Shape | None) -> Shape:
    """A scalar or a vector. None keeps the first axis."""
    return shape[:1] if lowest is None else lowest


@edge_case(100, other=small_shapes)
def other_shape(shape: Shape, other: Shape) -> Shape:
    return other


@edge_case(30, sizes=st.lists(huge_sizes | small_sizes | st.just(2**63 - 1), min_size=1, max_size=4), axis=axes)
def empty_but_huge_shape(shape: Shape, sizes: list[int], axis: int) -> Shape:
    axis %= len(sizes) + 1
    return (*sizes[:axis], 0, *sizes[axis:])


@edge_case(12, rank=high_ranks)
def high_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * rank


@edge_case(rank=st.sampled_from([MOST_DIMENSIONS, MOST_DIMENSIONS - 1]), first=st.booleans())
def empty_at_highest_rank(shape: Shape, rank: int, first: bool) -> Shape:
    """A shortcut for empty tensors may come before the check on the rank of the result."""
    return _with_size((1,) * rank, 0 if first else -1, lambda _: 0)


SHAPES = Weighted(
    zero_dimension,
    smaller_dimension,
    larger_dimension,
    huge_beside_zero,
    overflow_behind_zero,
    drop_axis,
    add_axis,
    lowest_rank,
    other_shape,
    empty_but_huge_shape,
    high_rank,
    empty_at_highest_rank,
)
HUGE_SHAPES = Weighted(huge_beside_zero, overflow_behind_zero)
ZERO_SHAPES = Weighted(zero_dimension)
EMPTY_SHAPES = Weighted(zero_dimension, huge_beside_zero, overflow_behind_zero, empty_at_highest_rank)
WHOLE_SHAPES = Weighted(other_shape, empty_but_huge_shape, high_rank)
"""The edge cases that do not depend on the shape that they replace."""


@edge_case(number=st.sampled_from([0, 0, -1, -1, -2, 1, 2, 3]))
def small_integer(old: int, bound: int, number: int) -> int:
    return number


@edge_case(rule=st.sampled_from([(1, 0), (1, 1), (1, -1), (-1, 0), (-1, -1), (2, 0), (_ALIGNMENT, 0)]))
def near_bound(old: int, bound: int, rule: tuple[int, int]) -> int:
    """An index at either end of a size of the case, or far enough past it to clear the alignment."""
    return rule[0] * bound + rule[1]


@edge_case(step=st.sampled_from([1, -1]))
def neighbour(old: int, bound: int, step: int) -> int:
    return old + step


@edge_case(number=st.sampled_from([2**31 - 1, -(2**31), 2**31, 2**32, 2**63 - 1, -(2**63)]))
def widest_limit(old: int, bound: int, number: int) -> int:
    """Sizes and indices are int32 or int64, so the ends of those two matter most."""
    return number


@edge_case(120, number=large_integers)
def large_integer(old: int, bound: int, number: int) -> int:
    return number


INTEGERS = Weighted(small_integer, near_bound, neighbour, widest_limit, large_integer)


@edge_case(step=st.sampled_from([-1, -1, 0, 1]))
def wrapping_size(unit: int, step: int) -> int:
    """A count of units whose bytes just pass 2**64, or will once an allocator has rounded them up."""
    return min(-(-(2**64) // unit) + step, 2**63 - 1)


WRAPPING_SIZES = Weighted(wrapping_size)


# These are signed zeros, NaN and the infinities, the ends of float32, a number whose square underflows, and numbers
# beyond int32 and beyond float32.
@edge_case(
    number=st.sampled_from(
        [0.0, -0.0, -1.0, math.nan, math.inf, -math.inf, 1e-45, 3e38, -3e38, 1e-20, 1e10, -1e10, 1e300]
    )
)
def special_float(number: float) -> float:
    return number


@edge_case(30, number=st.floats(width=32) | st.floats(-200, 200, width=16))
def any_float(number: float) -> float:
    return number


FLOATS = Weighted(special_float, any_float)


@edge_case(
    patch=st.sampled_from([b"\x00", b"\xff", b"\x80", b"\xff\xff\xff\x7f", b"\xff" * 8])
    | st.binary(min_size=1, max_size=1),
    way=st.sampled_from([0, 0, 1, 2, 3, 4]),
)
def corrupt_bytes(data: bytes, at: int, patch: bytes, way: int) -> bytes:
    """Overwrite or insert a few bytes at a position, cut the data there, or repeat it."""
    start, end = data[:at], data[at:]
    return defuse([start + patch + end[len(patch) :], start + patch + end, start, end, (data * 2)[:_PAGE]][way])


@edge_case(text=odd_strings)
def odd_string(data: bytes, at: int, text: bytes) -> bytes:
    return text


STRINGS = Weighted(corrupt_bytes, odd_string)


@edge_case(position=st.integers(0, 59))
def kernel_dtype(allowed: Sequence[str], position: int) -> str:
    """A dtype that the op has a kernel for. Given to one argument alone, it disagrees with the others."""
    options = allowed if len(allowed) > 1 else _FALLBACK_DTYPES
    return options[position % len(options)]


@edge_case(dtype=st.sampled_from(dtypes.DATA))
def any_dtype(allowed: Sequence[str], dtype: str) -> str:
    return dtype


@edge_case(dtype=st.sampled_from(dtypes.DATA[:6]))
def common_dtype(allowed: Sequence[str], dtype: str) -> str:
    return dtype


DTYPES = Weighted(kernel_dtype, any_dtype, common_dtype)


@edge_case(source=st.integers(0, 4), distance=st.integers(1, 4))
def repeated_axis(numbers: Sequence[int], source: int, distance: int) -> Sequence[int]:
    """One item takes the value of another, so that a permutation names an axis twice."""
    items = list(numbers) if len(numbers) > 1 else [*numbers, *numbers, 0, 0][:2]
    items[(source + 1 + distance % (len(items) - 1)) % len(items)] = items[source % len(items)]
    return items


@edge_case(20, permutation=st.integers(0, 5).flatmap(lambda rank: st.permutations(range(rank))))
def other_permutation(numbers: Sequence[int], permutation: Sequence[int]) -> Sequence[int]:
    """A permutation of any rank, the empty one first."""
    return permutation


@edge_case(other=st.lists(small_integers, max_size=5) | st.lists(small_integers | large_integers, max_size=5))
def other_integers(numbers: Sequence[int], other: Sequence[int]) -> Sequence[int]:
    return other


@edge_case(30, limits=st.lists(st.sampled_from([n for n in LIMITS if 2**31 <= abs(n) < 2**63]), min_size=1, max_size=4))
def all_out_of_range(numbers: Sequence[int], limits: Sequence[int]) -> Sequence[int]:
    """The list keeps its length, which is checked first, and every item leaves the range of an int32."""
    return [limits[index % len(limits)] for index in range(len(numbers))]


INTEGER_LISTS = Weighted(repeated_axis, other_permutation, other_integers, all_out_of_range)


@edge_case()
def empty_list(items: tuple[Value, ...], extra: Value) -> tuple[Value, ...]:
    return ()


@edge_case(position=axes)
def shorter_list(items: tuple[Value, ...], extra: Value, position: int) -> tuple[Value, ...]:
    position %= len(items) or 1
    return items[:position] + items[position + 1 :]


@edge_case(more=st.sampled_from([1, 1, 1, 2, 6]))
def longer_list(items: tuple[Value, ...], extra: Value, more: int) -> tuple[Value, ...]:
    # A list of sizes may name one dimension more than a tensor can have, and no longer one tests anything new.
    return (items + (extra,) * more)[: MOST_DIMENSIONS + 1]


LENGTHS = Weighted(empty_list, shorter_list, longer_list)


def resized(value: Value, old: int, new: int, axis: int | None, in_values: bool) -> Value:
    """The value with the size `old` changed to `new`, on every axis or on one.

    It is applied to all of a call's arguments, so that those which must agree still do. With `in_values`, a short
    vector of integers is taken for a shape, and its elements change instead.
    """

    def sized(sizes: Sequence[Any]) -> list[int]:
        places = range(len(sizes)) if axis is None else [axis % len(sizes)] if sizes else []
        return [new if size == old and index in places else size for index, size in enumerate(sizes)]

    if isinstance(value, Tensor):
        if value.dtype in ("int32", "int64") and len(value.shape) <= 1 and value.size <= 6 and in_values:
            return value.change(values=sized(value.listed()))
        return value.change(shape=sized(value.shape))
    return Const(new) if in_values and axis is None and value == Const(old) and old > 1 else value


# Beside the smallest sizes, these fill a vector register of 4, 8 or 16 elements, or leave one over.
@edge_case(
    120,
    new=st.sampled_from([0, 0, 1, 2, 3, 4, 5, 8, 9, 17]),
    axis=st.sampled_from([None, None, 0, -1, 1, 2]),
    in_values=st.booleans(),
)
def same_size(value: Value, old: int, new: int, axis: int | None, in_values: bool) -> Value:
    return resized(value, old, new, axis, in_values)


AGREEING_SIZES = Weighted(same_size)


class Degenerate(Enum):
    SCALARS = auto()
    NO_ROWS = auto()
    ALL_ZERO = auto()
    EMPTY_LISTS = auto()


@edge_case(way=st.sampled_from(Degenerate))
def degenerate(value: Value, way: Degenerate) -> Value:
    """Every tensor becomes a scalar or empty, or every list of tensors becomes empty."""
    if way is Degenerate.EMPTY_LISTS:
        return Seq(()) if isinstance(value, Seq) and value.items and not isinstance(value.items[0], Const) else value
    if not isinstance(value, Tensor) or not value.shape:
        return value
    if way is Degenerate.SCALARS:
        return value.change(shape=())
    return value.change(shape=(0, *value.shape[1:]) if way is Degenerate.NO_ROWS else [0] * len(value.shape))


DEGENERATE_CALLS = Weighted(degenerate)
