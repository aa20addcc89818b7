"""Shrink a real program's call until it is small enough to mutate. Only running the results tells which are valid."""

from collections.abc import Iterator

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Const, Tensor, Value

_LONGEST_AXES = (8, 24)
_ENOUGH_FLOATS = 16


def _is_blob(value: Tensor) -> bool:
    """Whether it is a vector of bytes. That is most often a serialized model, which is invalid once it is cut."""
    return value.dtype == "uint8" and len(value.shape) == 1


def _with_sizes(case: Case, sizes: dict[int, int], wraps: bool) -> Case:
    """The case with sizes replaced, in shapes and in integers that equal one.

    With `wraps`, any other large integer is taken for an index, and is brought below the smallest new size.
    """
    bound = min(sizes.values(), default=0)

    def number(item: object) -> object:
        if type(item) is not int:
            return item
        return sizes.get(item, item % bound if wraps and item > bound else item)

    def change(value: Value) -> Value:
        if isinstance(value, Const):
            return Const(sizes.get(value.value, value.value)) if type(value.value) is int else value
        if not isinstance(value, Tensor) or _is_blob(value):
            return value
        values = value.values[:_ENOUGH_FLOATS] if value.dtype in dtypes.FLOATS else map(number, value.values)
        return value.change(shape=[sizes.get(size, size) for size in value.shape], values=values)  # type: ignore[arg-type]

    return case.with_calls(call.map(change) for call in case.calls)


def forms(case: Case) -> Iterator[Case]:
    """Yield smaller forms of a case, the smallest first and the case itself last. Sizes that were equal stay equal."""
    tensors = case.tensors()
    all_sizes = {size for one in tensors if not _is_blob(one) for size in one.shape}
    for longest in _LONGEST_AXES:
        large = sorted(size for size in all_sizes if size > longest)
        sizes = {size: min(longest // 2 + rank, longest) for rank, size in enumerate(large)}
        yield from (_with_sizes(case, sizes, wraps) for wraps in (False, True) if sizes)
    yield _with_sizes(case, {}, False)
    yield case
