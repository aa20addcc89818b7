"""Turn the logged operands of a kernel's comparisons into cases that may flip them, as RedQueen and CmpLog do.

For an integer of the case, two runs are compared: one as it is, and one with the integer moved by one. Suppose that
with a size of 3 a comparison saw 12 against 400, and with a size of 4 it saw 16 against 400. A straight line through
those points says that a size of 100 makes the operands equal.

Bytes need no second run: where one operand stands in a string of the case, it is replaced by the other.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Tensor, Value
from fuzzcrash.generate.formats.havoc import strings, with_string
from fuzzcrash.generate.sweep import ties
from fuzzcrash.generate.sweep.ties import Part, Place

K = TypeVar("K")
_LARGEST_SIZE, _LONGEST_VECTOR = 1 << 16, 1 << 12
_MOST_PLACES = 8
_ORDERS: tuple[Literal["little", "big"], ...] = ("little", "big")


class Compared(NamedTuple):
    """The two operands of one execution of a comparison."""

    left: int
    right: int
    width: int
    """In bytes."""

    @property
    def gap(self) -> int:
        """Left minus right, as a signed number of the comparison's width."""
        half = 1 << 8 * self.width - 1
        return (self.left - self.right + half) % (2 * half) - half


Log = dict[tuple[K, int], Compared]
"""What one run compared, by the place of the comparison and how often it had run before."""


def _is_an_integer_vector(value: Value) -> bool:
    """A move keeps such a vector sorted by listing every element, so a long one would make a large seed."""
    return isinstance(value, Tensor) and value.dtype in dtypes.INTEGERS and len(value.shape) == 1 < len(value.values)


class Variable(NamedTuple):
    """An integer of a case that a probe may set: one size, element or attribute, or a size in all its places."""

    case: Case
    places: tuple[Place, ...]
    value: int

    def set_to(self, new: int) -> Case:
        return ties.apply(self.case, ties.move_to(self.places, self.value, new))

    def can_be(self, new: int) -> bool:
        part, holder = self.places[0].part, self.places[0].slot.value
        if part is Part.SIZE:
            is_listed = any(_is_an_integer_vector(place.slot.value) for place in self.places)
            return 0 <= new <= (_LONGEST_VECTOR if is_listed else _LARGEST_SIZE)
        low, high = dtypes.INTEGER_RANGES[holder.dtype if isinstance(holder, Tensor) else "int64"]
        return bool(low <= new <= high)


def variables(case: Case) -> list[Variable]:
    """Each integer of a case alone, and then each size that several places share, so that those can stay equal."""
    alone: list[Variable] = []
    sizes: dict[int, list[Place]] = defaultdict(list)
    for place, number in ties.numbers(case):
        if place.part is not Part.LENGTH:
            alone.append(Variable(case, (place,), number))
        if place.part is Part.SIZE:
            sizes[number].append(place)
    return alone + [Variable(case, tuple(places), size) for size, places in sizes.items() if len(places) > 1]


def solutions(variable: Variable, step: int, before: Log[K], after: Log[K]) -> Iterator[tuple[K, Callable[[], Case]]]:
    """Yield each comparison that adding `step` to the variable has changed, with a maker of a case that may flip it.

    `before` and `after` are the logs of the two runs.
    """
    for key, compared in before.items():
        if key in after and (slope := (after[key].gap - compared.gap) * step):
            meeting = variable.value - compared.gap // slope
            # An equality needs the value itself, and an inequality may need the one beyond it.
            for value in meeting, meeting + (1 if meeting > variable.value else -1):
                if variable.can_be(value) and value - variable.value not in (0, step):
                    yield key[0], partial(variable.set_to, value)


def _encodings(compared: Compared) -> Iterator[tuple[bytes, bytes]]:
    """Yield each operand and the other as bytes, widest first. A narrow field is often widened to be compared."""
    left, right = (operand % (1 << 8 * compared.width) for operand in compared[:2])
    for width in 8, 4, 2, 1:
        if width <= compared.width and max(left, right) < 1 << 8 * width:
            for order in _ORDERS:
                pair = left.to_bytes(width, order), right.to_bytes(width, order)
                yield from (pair, pair[::-1])


def replacements(case: Case, compared: Compared) -> Iterator[Callable[[], Case]]:
    """Yield ways to put one operand where the other stands in a string. They are lazy, as most are not used."""
    for string in strings(case) if compared.gap else ():
        data, widest = string.data, 0
        for old, new in dict.fromkeys(_encodings(compared)):
            if len(old) >= widest and 0 < data.count(old) <= _MOST_PLACES:
                widest, at = len(old), -1
                while (at := data.find(old, at + 1)) >= 0:
                    yield partial(with_string, case, string, data[:at] + new + data[at + len(old) :])
