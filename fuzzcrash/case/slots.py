"""Slots: the places in a case that hold a value, so that one of them can be changed."""

from collections.abc import Iterator
from typing import NamedTuple

from fuzzcrash.case.model import Call, Case, Seq, Value


class Slot(NamedTuple):
    call: int
    path: tuple[int, ...]
    """The position of the argument, then of the item in each list."""
    name: str
    value: Value


def _inside(slot: Slot) -> Iterator[Slot]:
    yield slot
    if isinstance(slot.value, Seq):
        for index, item in enumerate(slot.value.items):
            yield from _inside(Slot(slot.call, (*slot.path, index), slot.name, item))


def slots(case: Case) -> list[Slot]:
    """Every argument and every item of a list, but not the object that a method is called on."""
    return [
        inner
        for position, call in enumerate(case.calls)
        for index, (name, value) in enumerate(call.args)
        if name != "self"
        for inner in _inside(Slot(position, (index,), name, value))
    ]


def _replace(outer: Value, path: tuple[int, ...], value: Value) -> Value:
    if not path:
        return value
    assert isinstance(outer, Seq)
    items = list(outer.items)
    items[path[0]] = _replace(items[path[0]], path[1:], value)
    return Seq(tuple(items), outer.is_tuple)


def fill(case: Case, slot: Slot, value: Value) -> Case:
    """The case with another value in one slot."""
    call, index = case.calls[slot.call], slot.path[0]
    args = list(call.args)
    args[index] = slot.name, _replace(args[index][1], slot.path[1:], value)
    return case.with_call(slot.call, Call(call.api, tuple(args), call.void))
