"""Eager mode in another version of TensorFlow. The script gets its interpreter from the command line alone."""

from fuzzcrash.case.sides.side import Side, in_another_process

SIDE = Side(in_another_process("OTHER_PYTHON"), apart=True, other_python=True, position=7)
