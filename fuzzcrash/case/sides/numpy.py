"""Eager mode, against NumPy and SciPy. Those run outside the target."""

from fuzzcrash.case.sides.side import Side

SIDE = Side("actual = run(*inputs)", has_an_oracle=True)
