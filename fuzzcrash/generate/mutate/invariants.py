"""Break what kernels assume of the indices of sparse and ragged tensors: that they are sorted, unique and in range.

Every shape stays right, so these cases get past the checks on shapes.
"""

import re
from collections.abc import Sequence

from hypothesis import strategies as st

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Tensor
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.edges import axes, edge_case
from fuzzcrash.generate.weights import Weighted

Rows = Sequence[Sequence[int]]
"""The entries of an index tensor: coordinates for a sparse tensor, and single numbers for a row partition."""
_INDEXES = re.compile(r"indices|splits|_?ids$|row_|_ptrs$|lengths$|partition")
_MOST_ELEMENTS = 64


@edge_case(position=axes, whole=st.booleans())
def out_of_order(rows: Rows, position: int, whole: bool) -> Rows:
    at = position % max(len(rows) - 1, 1)
    return rows[::-1] if whole else [*rows[:at], *rows[at : at + 2][::-1], *rows[at + 2 :]]


@edge_case(position=axes)
def repeated_entry(rows: Rows, position: int) -> Rows:
    """One entry takes the value of the one before it. The count stays, so the values still match it."""
    at = position % len(rows)
    return [rows[at] if index == (at + 1) % len(rows) else row for index, row in enumerate(rows)]


@edge_case(by=st.sampled_from([1, -1, 2, 17, -17]), start=st.sampled_from([0, 1, -1]))
def shifted_entries(rows: Rows, by: int, start: int) -> Rows:
    """The order stays, but the entries no longer begin at zero, or no longer end where the data does."""
    return [*rows[:start], *([number + by for number in row] for row in rows[start:])]


@edge_case(by=st.sampled_from([1, 17, 4097]))
def overshoot(rows: Rows, by: int) -> Rows:
    """An entry in the middle is larger than the last. Both ends stay right, which is all that a quick check reads."""
    middle = len(rows) // 2
    return [*rows[:middle], [number + by for number in rows[-1]], *rows[middle + 1 :]]


ORDERS = Weighted(out_of_order, repeated_entry, shifted_entries, overshoot)


def holds_indices(name: str, value: object) -> bool:
    if not (isinstance(value, Tensor) and value.dtype in dtypes.INTEGERS and value.shape):
        return False
    return 0 < value.size <= _MOST_ELEMENTS and bool(_INDEXES.search(name))


def broken(indices: Tensor, ctx: MutationContext) -> Tensor:
    numbers = [number for number in indices.listed() if isinstance(number, int)]
    width = indices.size // indices.shape[0]
    rows = [numbers[start : start + width] for start in range(0, len(numbers), width)]
    return indices.change(values=[number for row in ctx.edge(ORDERS)(rows) for number in row])
