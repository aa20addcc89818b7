"""Mismatch: what an oracle says of a case on which an answer is wrong."""

from typing import NamedTuple

from fuzzcrash.triage.finding.comparisons import Differs, Expected
from fuzzcrash.triage.finding.identity import Category


class Mismatch(NamedTuple):
    category: Category
    differs: Differs
    words: str
    side: str
    output: int = 0
    tolerance: tuple[float, float] | None = None
    expected: Expected | None = None
    """The right value, where it comes from outside TensorFlow."""
    way: str = ""
    """What tells it from another wrong answer of the same op, besides the dtypes of its case."""
    excuse: str = ""
    """For the class `undefined`, the precondition that the case breaks."""
    place: str = ""
    """What is at fault, where that is not the op."""
