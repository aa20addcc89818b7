"""Eager mode once more. It is the control: a mismatch on this side is a false alarm."""

from fuzzcrash.case.sides.side import Compiler, Side

SIDE = Side("actual = run(*inputs)", programs=Compiler(), rechecks_unasked=True, position=13)
