"""Eager mode, against NumPy and SciPy. Those run outside the target."""

from fuzzcrash.case.sides.preparing import with_data_as_tensors
from fuzzcrash.case.sides.side import Included, Oracle, Side

SIDE = Side(
    "actual = run(*inputs)",
    prepare=with_data_as_tensors,
    by_values=True,
    oracle=Oracle.NUMPY_AND_SCIPY,
    included=Included.BY_DEFAULT,
    rechecks_unasked=True,
    position=10,
)
