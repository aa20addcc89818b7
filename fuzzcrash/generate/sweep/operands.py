"""From the operands of comparisons to cases that may turn them the other way.

A number of the case is moved by one. Where that moves the gap between two operands, a straight line gives the value
that closes the gap. Bytes need no second run: an operand that stands in a string is replaced by the other.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Const, Tensor, Value
from fuzzcrash.case.slots import Slot, fill, slots
from fuzzcrash.generate.formats.havoc import strings, with_string

K = TypeVar("K")
_MOST_LISTED, _MOST_AXES = 16, 6
_LARGEST_SIZE = 1 << 16
_MOST_PLACES = 8
_ORDERS: tuple[Literal["little", "big"], ...] = ("little", "big")


class Compared(NamedTuple):
    left: int
    right: int
    width: int
    """In bytes."""

    @property
    def gap(self) -> int:
        half = 1 << 8 * self.width - 1
        return (self.left - self.right + half) % (2 * half) - half


Log = dict[tuple[K, int], Compared]
"""What one run compared, by the place of the comparison and how often it had run before."""


class Number(NamedTuple):
    """One size, element or attribute of a case."""

    value: int
    put: Callable[[int], Case]
    """Gives the case with another value in its place."""
    bounds: tuple[int, int]


def _with_size(case: Case, slot: Slot, t: Tensor, axis: int, size: int) -> Case:
    return fill(case, slot, t.change(shape=(*t.shape[:axis], size, *t.shape[axis + 1 :])))


def _with_element(case: Case, slot: Slot, t: Tensor, index: int, number: int) -> Case:
    values = t.listed() if t.size <= _MOST_LISTED else list(t.values)
    values[index] = number
    return fill(case, slot, t.change(values=values))


def _with_constant(case: Case, slot: Slot, number: int) -> Case:
    return fill(case, slot, Const(number))


def _with_size_everywhere(case: Case, old: int, new: int) -> Case:
    def change(value: Value) -> Value:
        if isinstance(value, Tensor) and old in value.shape:
            return value.change(shape=[new if size == old else size for size in value.shape])
        return value

    return case.with_calls(call.map(change) for call in case.calls)


def numbers(case: Case) -> Iterator[Number]:
    """Yield the integers of a case. A size that stands in several places is also one number, so that they agree."""
    sizes: list[int] = []
    for slot in slots(case):
        if isinstance(value := slot.value, Const) and type(value.value) is int:
            yield Number(value.value, partial(_with_constant, case, slot), dtypes.INTEGER_RANGES["int64"])
        elif isinstance(value, Tensor):
            sizes += value.shape[:_MOST_AXES]
            for axis, size in enumerate(value.shape[:_MOST_AXES]):
                yield Number(size, partial(_with_size, case, slot, value, axis), (0, _LARGEST_SIZE))
            if value.dtype in dtypes.INTEGERS:
                elements = value.listed() if value.size <= _MOST_LISTED else value.values[:_MOST_LISTED]
                for index, element in enumerate(elements):
                    assert isinstance(element, int)
                    put = partial(_with_element, case, slot, value, index)
                    yield Number(element, put, dtypes.INTEGER_RANGES[value.dtype])
    for size in dict.fromkeys(size for size in sizes if sizes.count(size) > 1):
        yield Number(size, partial(_with_size_everywhere, case, size), (0, _LARGEST_SIZE))


def solutions(number: Number, step: int, before: Log[K], after: Log[K]) -> Iterator[tuple[K, Callable[[], Case]]]:
    """Yield each comparison that `step` moved, with a way to make its operands meet, or just pass."""
    low, high = number.bounds
    for key, compared in before.items():
        if key in after and (slope := (after[key].gap - compared.gap) * step):
            meeting = number.value - compared.gap // slope
            # An equality needs the value itself, and an inequality may need the one beyond it.
            for value in meeting, meeting + (1 if meeting > number.value else -1):
                if low <= value <= high and value - number.value not in (0, step):
                    yield key[0], partial(number.put, value)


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
