"""Mutations of a whole case: break one value, or change several together so that they still agree."""

from collections.abc import Callable
from dataclasses import replace

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import (
    Call,
    Case,
    Const,
    DType,
    Result,
    Seq,
    Tensor,
    Value,
    insert_calls,
    renumber,
    select_calls,
)
from fuzzcrash.case.slots import Slot, fill, slots
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate import handles
from fuzzcrash.generate.builder import Sketch
from fuzzcrash.generate.guess import guess_value
from fuzzcrash.generate.mutate_value import Dice, any_break, huge_beside_zero

_MOST_CALLS = 12
_MOST_ELEMENTS = 1 << 20


class Seed:
    """A case to mutate, with what every mutation of it would otherwise work out again."""

    def __init__(self, case: Case) -> None:
        self.case, self.main = case, case.main
        self.slots = slots(case)
        self.tensors = [slot for slot in self.slots if isinstance(slot.value, Tensor)]
        # The target's own arguments come first, and a long list counts as much as one tensor.
        self.weighted = [
            slot
            for slot in self.slots
            for _ in range((3 if slot.call >= self.main else 1) * _weight(slot))
            if not isinstance(slot.value, Result) or slot.call >= self.main
        ]
        self.sizes = [size for slot in self.tensors for size in _tensor(slot).shape[:6]] or [1]
        constants = [slot.value.value for slot in self.slots if isinstance(slot.value, Const)]
        self.numbers = self.sizes + [number for number in constants if type(number) is int]
        self.numbers += [len(_tensor(slot).shape) for slot in self.tensors[:1]]


def _tensor(slot: Slot) -> Tensor:
    assert isinstance(slot.value, Tensor)
    return slot.value


def _weight(slot: Slot) -> int:
    if isinstance(slot.value, Tensor):
        return 4
    minor = isinstance(slot.value, Result) or (
        isinstance(slot.value, Const) and isinstance(slot.value.value, bool | str)
    )
    return 1 if minor or (len(slot.path) > 1 and isinstance(slot.value, Const)) else 3


def _everywhere(case: Case, change: Callable[[Value], Value]) -> Case:
    return case.with_calls([call.map(change) for call in case.calls])


def break_one(seed: Seed, d: Dice) -> Case:
    if not seed.weighted:
        return set_parameter(seed, d)
    slot = d.rng.choice(seed.weighted)
    d.param = d.target.param(slot.name) if slot.call >= seed.main else None
    return fill(seed.case, slot, any_break(slot.value, d))


def break_alike(seed: Seed, d: Dice) -> Case:
    """Break one tensor's shape, and give the same shape to those that had its old one."""
    if not seed.tensors:
        return break_one(seed, d)
    old = _tensor(d.rng.choice(seed.tensors))
    new = huge_beside_zero(old, d) if d.rng.random() < 0.15 else any_break(old, d)
    if not isinstance(new, Tensor) or new.shape == old.shape:
        return resize(seed, d)
    return _everywhere(
        seed.case, lambda v: v.change(shape=new.shape) if isinstance(v, Tensor) and v.shape == old.shape else v
    )


def resize(seed: Seed, d: Dice) -> Case:
    """Change one size wherever it stands, or at one axis of every tensor. The call often stays valid."""
    rng = d.rng
    old, new = rng.choice(seed.sizes), rng.choice((0, 0, 1, 2, 3, 4, 5, 8, 9, 17))
    axis, in_values = rng.choice((None, None, 0, -1, 1, 2)), rng.random() < 0.6

    def sized(sizes: list[dtypes.Scalar]) -> list[int]:
        places = range(len(sizes)) if axis is None else [axis % len(sizes)] if sizes else []
        return [new if size == old and index in places else size for index, size in enumerate(sizes)]  # type: ignore[misc]

    def change(value: Value) -> Value:
        if isinstance(value, Tensor):
            if value.dtype in ("int32", "int64") and len(value.shape) <= 1 and value.size <= 6 and in_values:
                return value.change(values=sized(value.listed()))
            return value.change(shape=sized(list(value.shape)))
        return Const(new) if in_values and axis is None and value == Const(old) and old > 1 else value

    return _everywhere(seed.case, change)


def retype(seed: Seed, d: Dice) -> Case:
    """Swap one dtype for another: in every call, or in the target's alone, which sets it against its handles."""
    if not seed.tensors:
        return break_one(seed, d)
    slot = d.rng.choice(seed.tensors)
    d.param = d.target.param(slot.name)
    return _retyped(seed, d.target, _tensor(slot).dtype, d.dtype(), handles_too=d.rng.random() < 0.6)


def in_other_dtypes(seed: Seed, target: Target) -> list[Case]:
    """The same call in each dtype that an op has a kernel for. Each is a copy of the code, with blocks of its own."""
    params = [(_tensor(slot).dtype, target.param(slot.name)) for slot in seed.tensors if slot.call == seed.main]
    swaps = dict.fromkeys((old, new) for old, param in params if param for new in param.dtypes if new != old)
    return [_retyped(seed, target, old, new, handles_too=True) for old, new in swaps if new in dtypes.DATA]


def _retyped(seed: Seed, target: Target, old: str, new: str, handles_too: bool) -> Case:
    fixed = {param.name for param in target.params if len(param.dtypes) == 1 and param.dtypes[0] in dtypes.DATA}

    def change(value: Value) -> Value:
        if isinstance(value, Tensor) and value.dtype == old and (handles_too or value.form != "handle"):
            return value.change(dtype=new)
        return DType(new) if value == DType(old) else value

    calls = []
    for index, call in enumerate(seed.case.calls):
        changed = call.map(change) if handles_too or index >= seed.main else call
        args = [was if was[0] in fixed else now for was, now in zip(call.args, changed.args, strict=True)]
        calls.append(Call(call.api, tuple(args), call.void))
    return seed.case.with_calls(calls)


def all_degenerate(seed: Seed, d: Dice) -> Case:
    """Make every tensor a scalar or empty, or every list of tensors empty."""
    kind = d.rng.randrange(4)

    def change(value: Value) -> Value:
        if isinstance(value, Tensor) and kind < 3:
            return value.change(shape=[(), [0] * len(value.shape), [0, *value.shape[1:]][: len(value.shape)]][kind])
        return (
            Seq(()) if kind == 3 and isinstance(value, Seq) and not isinstance((*value.items, 0)[0], Const) else value
        )

    return seed.case.with_calls([*seed.case.calls[: seed.main], *(c.map(change) for c in seed.case.calls[seed.main :])])


def _sketch(seed: Seed, d: Dice) -> Sketch:
    sketch = Sketch(d.target, d.rng, seed.main)
    if seed.tensors and d.rng.random() < 0.8:
        first = _tensor(seed.tensors[0])
        sketch.dtype, sketch.rank = first.dtype, min(len(first.shape), 6)
        sketch.size = min(max(d.rng.choice(seed.sizes), 1), 8)
    return sketch


def _put(seed: Seed, sketch: Sketch, name: str, value: Value) -> Case:
    """Give the main call a value that the sketch's calls make, and drop the calls that only made the old one."""
    case, main = insert_calls(seed.case, seed.main, sketch.calls), seed.main + len(sketch.calls)
    old = case.calls[main].needs()
    case = case.with_call(main, case.calls[main].put(name, value))
    unused = old - case.calls[main].needs()
    return select_calls(case, [i for i, c in enumerate(case.calls) if i not in unused and not c.needs() & unused])


def set_parameter(seed: Seed, d: Dice, named: frozenset[str] = frozenset()) -> Case:
    """Guess one parameter afresh: most often an optional one that the case leaves out, and then broken."""
    call = seed.case.calls[seed.main]
    params = [param for param in d.target.params if not param.positional]
    if not params or call.api != d.target.name:
        return seed.case
    absent = [param for param in params if call.get(param.name) is None]
    hinted = [param for param in params if param.name in named]
    d.param = d.rng.choice(hinted or (absent if absent and d.rng.random() < 0.7 else params))
    sketch = _sketch(seed, d)
    value = guess_value(d.param, sketch)
    broken = not named and not isinstance(value, Result) and d.rng.random() < 0.5
    return _put(seed, sketch, d.param.name, any_break(value, d) if broken else value)


def drop_parameter(seed: Seed, d: Dice) -> Case:
    call = seed.case.calls[seed.main]
    optional = [param.name for param in d.target.params if not param.required and call.get(param.name)]
    if not optional:
        return break_one(seed, d)
    dropped = d.rng.choice(optional)
    return seed.case.with_call(seed.main, replace(call, args=tuple(arg for arg in call.args if arg[0] != dropped)))


def wrong_handle(seed: Seed, d: Dice) -> Case:
    """Pass a handle of another kind, or several stacked together."""
    held = [
        slot
        for slot in seed.slots
        if slot.call == seed.main and slot.name and len(slot.path) == 1
        if isinstance(slot.value, Result) or getattr(slot.value, "form", "") == "handle"
    ]
    if not held or d.target.kind != "op":
        return break_one(seed, d)
    slot, sketch = d.rng.choice(held), _sketch(seed, d)
    if d.rng.random() < 0.3:
        return _put(seed, sketch, slot.name, sketch.op("Pack", values=[slot.value] * d.rng.choice((1, 2))))
    return _put(seed, sketch, slot.name, d.rng.choice(handles.HANDLES)[1](sketch))


def resequence(seed: Seed, d: Dice) -> Case:
    """Leave out a call that prepares a handle, or make the main call again: on its own result, if it takes one."""
    case, main = seed.case, seed.main
    call = case.calls[main]
    if main and d.rng.random() < 0.4:
        dropped = d.rng.randrange(main)
        return select_calls(case, [index for index in range(len(case.calls)) if index != dropped])
    if not call.needs() or len(case.calls) >= _MOST_CALLS:
        return break_one(seed, d)
    case, fed = insert_calls(case, main, [call]), min(call.needs())
    if call.void or d.rng.random() < 0.4:
        return case
    return case.with_call(main + 1, renumber(call, lambda index: main if index == fed else index))


def through_a_model(seed: Seed, d: Dice) -> Case:
    """Run a layer through `Input`, `Model` and `predict`, and break it there."""
    last = seed.case.calls[-1]
    if last.api != "call" or len(last.args) != 2 or not isinstance(last.args[1][1], Tensor) or d.rng.random() < 0.6:
        return break_one(seed, d)
    return break_one(Seed(seed.case.with_call(len(seed.case.calls) - 1, Call("predict", last.args))), d)


MUTATIONS: list[Callable[[Seed, Dice], Case]] = [
    *[break_one] * 24,
    *[set_parameter] * 4,
    *[resize] * 3,
    *[break_alike] * 3,
    *[retype] * 3,
    all_degenerate,
    drop_parameter,
    wrong_handle,
    resequence,
    through_a_model,
]


def mutate(seed: Seed, d: Dice) -> Case:
    """One mutation, and now and then a few."""
    d.numbers = seed.numbers
    case = d.rng.choice(MUTATIONS)(seed, d)
    return mutate(Seed(case), d) if d.rng.random() < 0.2 else case


def is_affordable(case: Case) -> bool:
    """Whether its tensors are small. Building a large one tests nothing but the allocator."""
    values = case.values()
    return all(value.size <= _MOST_ELEMENTS for value in values if isinstance(value, Tensor))
