"""Slots: the positions in a case that hold a value, such as an argument or an item of a list."""

from typing import NamedTuple

from fuzzcrash.case.model import Block, Call, Case, Container, Dict, Seq, Value


class Slot(NamedTuple):
    call: int
    path: tuple[int, ...]
    """The position of the argument, then of the item in each list, dict or block."""
    name: str
    value: Value


def _add(found: list[Slot], slot: Slot) -> None:
    found.append(slot)
    if isinstance(slot.value, Container):
        for index, item in enumerate(slot.value.items):
            _add(found, Slot(slot.call, (*slot.path, index), slot.name, item))
    elif isinstance(slot.value, Block):
        names = [name for statement in slot.value.statements for name, _ in statement.call.args]
        for index, (name, item) in enumerate(zip([*names, ""], slot.value.items, strict=True)):
            _add(found, Slot(slot.call, (*slot.path, index), name, item))


def slots(case: Case) -> list[Slot]:
    """Every argument and every item of a list or a dict, but not the object that a method is called on."""
    found: list[Slot] = []
    for position, call in enumerate(case.calls):
        for index, (name, value) in enumerate(call.args):
            if name != "self":
                _add(found, Slot(position, (index,), name, value))
    return found


def _replace(outer: Value, path: tuple[int, ...], value: Value) -> Value:
    if not path:
        return value
    assert isinstance(outer, Container | Block)
    items = list(outer.items)
    items[path[0]] = _replace(items[path[0]], path[1:], value)
    if isinstance(outer, Block):
        return outer.with_items(items)
    return Seq(tuple(items), outer.is_tuple) if isinstance(outer, Seq) else Dict(outer.keys, tuple(items))


def fill(case: Case, slot: Slot, value: Value) -> Case:
    """The case with another value in one slot."""
    call, index = case.calls[slot.call], slot.path[0]
    args = list(call.args)
    args[index] = args[index][0], _replace(args[index][1], slot.path[1:], value)
    return case.with_call(slot.call, Call(call.api, tuple(args), call.void))


def value_at(case: Case, slot: Slot) -> Value | None:
    """The value that a changed copy of a case has in one of its slots. None if a list has become too short."""
    value = case.calls[slot.call].args[slot.path[0]][1]
    for index in slot.path[1:]:
        if not isinstance(value, Container | Block) or index >= len(value.items):
            return None
        value = value.items[index]
    return value
