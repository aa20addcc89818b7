"""Eager mode again, on a heap whose new blocks are filled with a pattern. Only uninitialised memory can differ."""

from fuzzcrash.case.sides.side import Compiler, Included, Side

SIDE = Side(
    """import ctypes
ctypes.CDLL(None).mallopt(-6, 0x9B)  # M_PERTURB: glibc fills each new block with the byte 0x64
try:
    actual = run(*inputs)
finally:
    ctypes.CDLL(None).mallopt(-6, 0)""",
    where="on a filled heap",
    programs=Compiler(),
    included=Included.BY_DEFAULT,
    rechecks_unasked=True,
    position=8,
)
