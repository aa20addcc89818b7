"""Proofs: scripts that make a memory error show in plain Python, where it would often pass unnoticed."""

import zlib
from dataclasses import dataclass

from fuzzcrash.case.config import Guard
from fuzzcrash.case.model import Case
from fuzzcrash.enums import TextEnum


class Way(TextEnum):
    """How a proof makes a memory error show without fuzzcrash, plainest first."""

    AS_IT_IS = "as-it-is"
    LARGER = "larger"
    LOOP = "loop"
    PERTURBED = "perturbed"
    FENCED = "fenced"
    KNOWN_VALUES = "known-values"
    GUARD_ALLOCATOR = "guard-allocator"


TRIALS = 5
"""In how many new interpreters a proof must fail."""


@dataclass(frozen=True)
class Proof:
    """The form of a memory error's script that fails with only TensorFlow, NumPy and the standard library."""

    way: Way
    case: Case | None
    """The case of the script, which may be larger than the finding's. None for an imported script."""
    pinned: bool = True
    """Whether the script sets oneDNN, the allocator and the threads as the fork had them."""
    argument: str = ""
    """The input that it places in memory of its own."""
    guard: Guard = Guard.NONE
    """Which end of that input, or of each block, meets the closed page."""
    heap: bool = False
    """Whether its allocator guards every block of the heap, and not only tensors."""
    hits: int = 0
    """In how many of `tries` new interpreters it has failed. Before the first, only forks have shown it."""
    tries: int = 0

    @property
    def name(self) -> str:
        """A text that tells this proof from the other proofs of the same case."""
        size = str(zlib.crc32(ascii(self.case.calls).encode())) if self.case and self.way is Way.LARGER else ""
        pinned, heap = "pinned" if self.pinned else "", "heap" if self.heap else ""
        parts = [self.way, pinned, self.guard, self.argument, heap, size]
        return " ".join(filter(None, parts))

    @property
    def needs_guards(self) -> bool:
        return self.way in (Way.FENCED, Way.KNOWN_VALUES, Way.GUARD_ALLOCATOR)
