"""Eager mode with oneDNN off, against eager mode with it on."""

from fuzzcrash.case.sides.side import Side, in_another_process

SIDE = Side(in_another_process("sys.executable"), apart=True)
