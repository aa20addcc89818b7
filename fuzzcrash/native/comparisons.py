"""Describe a `cmp` instruction to the shim, which then logs its operands.

The layouts are those of harness/native/cover.c.
"""

import functools
import os
import struct
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from elftools.elf.elffile import ELFFile
from iced_x86 import Decoder, Instruction, MemorySizeExt, OpKind, Register, RegisterExt

from fuzzcrash.generate.sweep.operands import Compared, Log

MOST_SITES = 4096
_SITE, _OPERAND, _ENTRY = struct.Struct("<IBBBx"), struct.Struct("<qbbB?4x"), struct.Struct("<Qqq")
_LONGEST_INSTRUCTION = 15
# In the order of the registers that a signal handler is given.
_NAMES = "R8 R9 R10 R11 R12 R13 R14 R15 RDI RSI RBP RBX RDX RAX RCX RSP RIP".split()
_REGISTERS = {Register.NONE: -1} | {getattr(Register, name): number for number, name in enumerate(_NAMES)}
_HIGH_BYTES = (Register.AH, Register.BH, Register.CH, Register.DH)


class Site(NamedTuple):
    """Where a comparison is."""

    library: int
    """The position of its library among those that are covered."""
    path: str
    offset: int


@functools.cache
def _code_segments(path: str) -> list[tuple[int, int]]:
    """The address of each segment of code and its position in the file, last first."""
    with open(path, "rb") as file:
        segments = ELFFile(file).iter_segments("PT_LOAD")
        return sorted(((one["p_vaddr"], one["p_offset"]) for one in segments if one["p_flags"] & 1), reverse=True)


def _instruction(site: Site) -> Instruction:
    address, position = next(segment for segment in _code_segments(site.path) if segment[0] <= site.offset)
    with open(site.path, "rb", buffering=0) as file:
        code = os.pread(file.fileno(), _LONGEST_INSTRUCTION, site.offset - address + position)
    return Decoder(64, code, ip=site.offset).decode()


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _operand(one: Instruction, position: int) -> bytes | None:
    """An operand as a number, a base register, a scaled index register, and whether their sum is an address."""
    if one.op_kind(position) == OpKind.REGISTER:
        register = one.op_register(position)
        whole = _REGISTERS[RegisterExt.full_register(register)]
        return None if register in _HIGH_BYTES else _OPERAND.pack(0, whole, -1, 0, False)
    if one.op_kind(position) != OpKind.MEMORY:
        return _OPERAND.pack(_signed(one.immediate(position)), -1, -1, 0, False)
    if one.has_segment_prefix or not {one.memory_base, one.memory_index} <= _REGISTERS.keys():
        return None
    # At a breakpoint, the instruction pointer is one byte into the instruction.
    number = one.memory_displacement - (one.ip + 1 if one.is_ip_rel_memory_operand else 0)
    base, index = _REGISTERS[one.memory_base], _REGISTERS[one.memory_index]
    return _OPERAND.pack(_signed(number), base, index, one.memory_index_scale, True)


@functools.lru_cache(maxsize=1 << 16)
def _describe(site: Site) -> bytes:
    """A comparison in the shim's layout, or no bytes if the shim cannot read its operands."""
    one = _instruction(site)
    left, right = _operand(one, 0), _operand(one, 1)
    if not (left and right):
        return b""
    in_register = one.op0_kind == OpKind.REGISTER
    width = RegisterExt.size(one.op0_register) if in_register else MemorySizeExt.size(one.memory_size)
    return _SITE.pack(site.offset, site.library, one.len, width) + left + right


class Watch:
    """Comparisons whose operands a child is to log."""

    def __init__(self, sites: Sequence[Site]) -> None:
        described = {site: text for site in sorted(sites)[:MOST_SITES] if (text := _describe(site))}
        self.sites = list(described)
        self._widths = [_SITE.unpack_from(text)[3] for text in described.values()]
        self.source = f"__answer__ = breakpoints.watch({b''.join(described.values()).hex()!r})"
        """Run in a child, this replaces the previous watch with this one, and answers with the previous one's log."""

    def read(self, answer: str) -> Log[Site]:
        log: Log[Site] = {}
        hits: Counter[int] = Counter()
        # A child that has damaged its own memory may answer anything.
        try:
            for number, left, right in _ENTRY.iter_unpack(bytes.fromhex(answer)):
                log[self.sites[number], hits[number]] = Compared(left, right, self._widths[number])
                hits[number] += 1
        except (ValueError, IndexError, struct.error):
            return {}
        return log
