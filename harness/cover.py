"""The fork server's side of block coverage. The breakpoints themselves are in `native/cover.c`."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from typing import Any

_process = ctypes.CDLL(None)
_SITE_SIZE, _ENTRY_SIZE = 40, 24


class Breakpoints:
    """The breakpoints on the basic blocks of the covered libraries.

    All lanes share one file. It holds a 32-bit offset for each block, and then for each block the 16-bit number of the
    target that first reached it, or 0.
    """

    def __init__(self) -> None:
        self._token, self._shared = "", mmap.mmap(-1, 1)
        self._bases: list[int] = []
        self.unarmed: list[str] = []
        """The libraries that are not loaded, or whose code the system does not let us change."""

    def arm(self, layout: dict[str, Any], file: int) -> None:
        """Before a fork: leave a breakpoint on each block that no lane has reached."""
        if layout["token"] == self._token:
            _process.fuzzcrash_catch_up()
            return
        self.drop()
        self._token, self._shared, self._bases, self.unarmed = layout["token"], mmap.mmap(file, 0), [], []
        offsets = ctypes.addressof(ctypes.c_char.from_buffer(self._shared))
        seen = offsets + 4 * sum(count for _, count in layout["libraries"])
        for path, count in layout["libraries"]:
            failed = True
            with contextlib.suppress(OSError):
                # A handle points to the library's link_map, which starts with its load address.
                base = ctypes.c_size_t.from_address(ctypes.CDLL(path, os.RTLD_NOLOAD)._handle).value
                failed = _process.fuzzcrash_cover(*map(ctypes.c_size_t, (base, offsets, count, seen)))
            self._bases.append(0 if failed else base)
            self.unarmed += [path] if failed else []
            offsets, seen = offsets + 4 * count, seen + 2 * count

    def before_a_fork(self, is_covered: bool) -> None:
        """Make a fork quicker if its child will `drop` the breakpoints."""
        if self._token:
            _process.fuzzcrash_fork_clean(not is_covered)

    def watch(self, sites: str) -> str:
        """In a child: log the operands of these comparisons from now on, and return the log so far. Both are in hex."""
        data, bases = bytes.fromhex(sites), (ctypes.c_size_t * len(self._bases))(*self._bases)
        count = _process.fuzzcrash_compare(data, ctypes.c_size_t(len(data) // _SITE_SIZE), bases)
        return bytes((ctypes.c_char * (count * _ENTRY_SIZE)).in_dll(_process, "fuzzcrash_operands")).hex()

    def drop(self) -> None:
        """Remove every breakpoint, which leaves the code as it was built."""
        if self._token:
            _process.fuzzcrash_uncover()
            self._shared.close()
            self._token = ""


class Counter:
    """Counts the blocks that this child is the first to reach."""

    def __init__(self) -> None:
        self._owner = ctypes.c_uint16.in_dll(_process, "fuzzcrash_owner")
        self._fresh = ctypes.c_uint32.in_dll(_process, "fuzzcrash_fresh")

    def credit(self, owner: int) -> None:
        """Mark the blocks that are reached from now on with this target's number."""
        self._owner.value, self._fresh.value = owner, 0  # What is left is that of a case that has faulted.

    def take(self) -> int:
        """The number of new blocks since the last call."""
        fresh, self._fresh.value = self._fresh.value, 0
        return fresh
