"""Plain Python values that TensorFlow's binding must convert, or refuse, before any kernel runs."""

from hypothesis import strategies as st

from fuzzcrash.case import codec, dtypes
from fuzzcrash.case.model import DEEP_ITEMS, Const, DeepList, Seq, Value, lift
from fuzzcrash.generate.mutate.edges import MOST_DIMENSIONS, edge_case
from fuzzcrash.generate.weights import Weighted

_depths = st.sampled_from([0, 0, 1, 1, 2])


def _inside(depth: int, value: object) -> Value:
    return Seq((_inside(depth - 1, value),)) if depth else lift(value)


@edge_case(above=st.booleans(), depth=_depths)
def beyond_the_dtype(dtype: str, above: bool, depth: int) -> Value:
    """The first integer that the dtype cannot hold, such as -1 for an unsigned one."""
    low, high = dtypes.INTEGER_RANGES.get(dtype, dtypes.INTEGER_RANGES["int64"])
    return _inside(depth, high + 1 if above else low - 1)


@edge_case(number=st.sampled_from([2**63, 2**64, -(2**64), 2**100, 2**200]), depth=_depths, more=st.booleans())
def beyond_any_dtype(dtype: str, number: int, depth: int, more: bool) -> Value:
    """An integer that no dtype holds. With `more`, a second item follows, which a loop may convert regardless."""
    return _inside(depth - 1, [number, 1]) if depth and more else _inside(depth, number)


@edge_case(depth=_depths)
def no_elements(dtype: str, depth: int) -> Value:
    return _inside(depth, [])


@edge_case(value=st.sampled_from([[[1], [1, 2]], [[], [1]], [1, [2]], [[1], 2], [1, 0.5], [1, "a"], [1, None], [1j]]))
def uneven_list(dtype: str, value: list[object]) -> Value:
    """A list whose rows differ in length or in depth, or whose items differ in type."""
    return lift(value)


@edge_case(value=st.sampled_from([None, True, 0.5, 1j, "a", b"a", {}, {"a": 1}, -1]))
def other_python_type(dtype: str, value: object) -> Value:
    return lift(value)


_items = st.sampled_from(DEEP_ITEMS)


@edge_case(limit=st.sampled_from([32, 64]), more=st.sampled_from([1, 2, 8]), item=_items)
def beyond_numpy(dtype: str, limit: int, more: int, item: Const) -> Value:
    """A list with a few more dimensions than NumPy 1 or NumPy 2 allows. TensorFlow itself allows it."""
    return DeepList(limit + more, item)


# These depths are beyond the ranks of TensorFlow, Python's limit on recursion, and the C stack.
@edge_case(depth=st.sampled_from([MOST_DIMENSIONS, MOST_DIMENSIONS + 2, 2000, codec.DEEPEST_LIST]), item=_items)
def deep_list(dtype: str, depth: int, item: Const) -> Value:
    return DeepList(depth, item)


PYTHON_VALUES = Weighted(
    beyond_the_dtype, beyond_any_dtype, no_elements, uneven_list, other_python_type, beyond_numpy, deep_list
)
