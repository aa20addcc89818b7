"""Mutations of a whole case: break one value, or change several together so that they still agree."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import (
    Call,
    Case,
    Const,
    DType,
    Ref,
    Seq,
    Tensor,
    Value,
    insert_calls,
    renumber,
    select_calls,
    with_dtypes,
)
from fuzzcrash.case.slots import Slot, fill, slots
from fuzzcrash.case.traits import scalars
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.mutate import edges, invariants, splice
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_value import (
    any_break,
    every_element,
    other_constant,
    python_value,
    several_elements,
)
from fuzzcrash.generate.producers import handles, objects
from fuzzcrash.generate.producers.builder import CallBuilder
from fuzzcrash.generate.valid.guess import guess_value
from fuzzcrash.generate.weights import WEIGHTS, Weighted

_MOST_CALLS = 12
# Eigen's pool adds a thread for each 100,000 cycles of work, and an element costs from a few cycles to hundreds.
_ELEMENTS_OF_SHARDS = (4_000, 16_000, 64_000)
NAME_OF_AN_AXIS = re.compile(r"(\w+_)?(axis|axes|dim|dimension)|reduction_indices")


class Seed:
    """A case to mutate, with what every mutation of it would otherwise work out again."""

    def __init__(self, case: Case) -> None:
        self.case, self.main = case, case.main
        self.slots = slots(case)
        self.tensors = [slot for slot in self.slots if isinstance(slot.value, Tensor)]
        # The target's own arguments count three times, and a long list counts about as much as one tensor.
        self.weighted = [
            slot
            for slot in self.slots
            for _ in range((3 if slot.call >= self.main else 1) * _weight(slot))
            if not isinstance(slot.value, Ref) or slot.call >= self.main
        ]
        """The slots that `break_one` picks from. Each is repeated as often as its weight says."""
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
    minor = isinstance(slot.value, Ref) or (isinstance(slot.value, Const) and isinstance(slot.value.value, bool | str))
    return 1 if minor or (len(slot.path) > 1 and isinstance(slot.value, Const)) else 3


def _everywhere(case: Case, change: Callable[[Value], Value]) -> Case:
    return case.with_calls([call.map(change) for call in case.calls])


def break_one(seed: Seed, ctx: MutationContext) -> Case:
    """Break one argument, or one item of a list. Each other mutation falls back on this where it does not apply."""
    if not seed.weighted:
        return set_parameter(seed, ctx)
    slot = ctx.rng.choice(seed.weighted)
    ctx.param = ctx.target.param(slot.name) if slot.call >= seed.main else None
    return fill(seed.case, slot, any_break(slot.value, ctx))


def reshape_alike(seed: Seed, ctx: MutationContext, kinds: Weighted[edges.EdgeCase[edges.Shape]]) -> Case:
    """Break one tensor's shape, and give the same shape to those that had its old one."""
    if not seed.tensors:
        return break_one(seed, ctx)
    old = _tensor(ctx.rng.choice(seed.tensors)).shape
    new = ctx.edge(kinds)(old)
    return _everywhere(seed.case, lambda v: v.change(shape=new) if isinstance(v, Tensor) and v.shape == old else v)


def break_alike(seed: Seed, ctx: MutationContext) -> Case:
    return reshape_alike(seed, ctx, edges.HUGE_SHAPES if ctx.chance(WEIGHTS.share_huge_shape) else edges.SHAPES)


def resize(seed: Seed, ctx: MutationContext) -> Case:
    """Change one size in all the arguments that have it. The call often stays valid."""
    return _everywhere(seed.case, partial(ctx.edge(edges.AGREEING_SIZES), old=ctx.rng.choice(seed.sizes)))


def grown_to_shard(seed: Seed, ctx: MutationContext) -> Case:
    """Grow one size in all the arguments that have it, until a thread pool would split the largest of them."""
    old = ctx.rng.choice(seed.sizes)
    axis = ctx.rng.choice([None, 0, -1])
    holders = [_tensor(slot) for slot in seed.tensors if old in _tensor(slot).shape and _tensor(slot).size]
    if not holders:
        return seed.case
    largest = max(holders, key=lambda one: (one.shape.count(old), one.size))
    axes = largest.shape.count(old) if axis is None else 1
    new = round(old * (ctx.rng.choice(_ELEMENTS_OF_SHARDS) / largest.size) ** (1 / axes))
    return _everywhere(seed.case, partial(edges.resized, old=old, new=new, axis=axis, in_values=True))


def retype(seed: Seed, ctx: MutationContext) -> Case:
    """Swap one dtype for another: in every call, or only in the target's, so that it disagrees with its handles."""
    if not seed.tensors:
        return break_one(seed, ctx)
    slot = ctx.rng.choice(seed.tensors)
    ctx.param = ctx.target.param(slot.name)
    return _retyped(
        seed, ctx.target, _tensor(slot).dtype, ctx.dtype(), handles_too=ctx.chance(WEIGHTS.retype_handles_too)
    )


def in_other_dtypes(seed: Seed, target: Target) -> list[Case]:
    """The same call in each other dtype that the op has a kernel for. Each kernel has machine code of its own."""
    params = [(_tensor(slot).dtype, target.param(slot.name)) for slot in seed.tensors if slot.call == seed.main]
    swaps = dict.fromkeys((old, new) for old, param in params if param for new in param.dtypes if new != old)
    return [_retyped(seed, target, old, new, handles_too=True) for old, new in swaps if new in dtypes.DATA]


def _retyped(seed: Seed, target: Target, old: str, new: str, handles_too: bool) -> Case:
    fixed = {param.name for param in target.params if len(param.dtypes) == 1 and param.dtypes[0] in dtypes.DATA}

    def change(value: Value) -> Value:
        is_spared = not handles_too and isinstance(value, Tensor) and value.form == "handle"
        return value if is_spared else with_dtypes(value, {old: new})

    calls = []
    for index, call in enumerate(seed.case.calls):
        changed = call.map(change) if handles_too or index >= seed.main else call
        args = [was if was[0] in fixed else now for was, now in zip(call.args, changed.args, strict=True)]
        calls.append(Call(call.api, tuple(args), call.void))
    return seed.case.with_calls(calls)


def _in_the_main_call(case: Case, change: Callable[[Value], Value]) -> Case:
    """Change every value but those that only make a handle."""
    return case.with_calls([*case.calls[: case.main], *(call.map(change) for call in case.calls[case.main :])])


def all_degenerate(seed: Seed, ctx: MutationContext) -> Case:
    return _in_the_main_call(seed.case, ctx.edge(edges.DEGENERATE_CALLS))


def _builder(seed: Seed, ctx: MutationContext) -> CallBuilder:
    builder = CallBuilder(ctx.target, ctx.rng, seed.main)
    if seed.tensors and ctx.chance(WEIGHTS.parameter_like_the_case):
        first = _tensor(seed.tensors[0])
        builder.dtype, builder.rank = first.dtype, min(len(first.shape), 6)
        builder.size = min(max(ctx.rng.choice(seed.sizes), 1), 8)
    return builder


def _put(seed: Seed, builder: CallBuilder, name: str, value: Value) -> Case:
    """Give the main call an argument that the builder's calls make, and drop the calls that only made the old one."""
    case, main = insert_calls(seed.case, seed.main, builder.calls), seed.main + len(builder.calls)
    old = case.calls[main].needs()
    case = case.with_call(main, case.calls[main].put(name, value))
    unused = old - case.calls[main].needs()
    return select_calls(case, [i for i, c in enumerate(case.calls) if i not in unused and not c.needs() & unused])


def set_parameter(seed: Seed, ctx: MutationContext, named: frozenset[str] = frozenset()) -> Case:
    """Guess one parameter afresh: most often an optional one that the case leaves out, and then broken."""
    call = seed.case.calls[seed.main]
    params = [param for param in ctx.target.params if not param.positional]
    if not params or call.api != ctx.target.name:
        return seed.case
    absent = [param for param in params if call.get(param.name) is None]
    hinted = [param for param in params if param.name in named]
    ctx.param = ctx.rng.choice(hinted or (absent if absent and ctx.chance(WEIGHTS.absent_parameter) else params))
    builder = _builder(seed, ctx)
    value = guess_value(ctx.param, builder)
    broken = not named and not isinstance(value, Ref) and ctx.chance(WEIGHTS.break_new_parameter)
    return _put(seed, builder, ctx.param.name, any_break(value, ctx) if broken else value)


def drop_parameter(seed: Seed, ctx: MutationContext) -> Case:
    call = seed.case.calls[seed.main]
    optional = [param.name for param in ctx.target.params if not param.required and call.get(param.name)]
    if not optional:
        return break_one(seed, ctx)
    dropped = ctx.rng.choice(optional)
    return seed.case.with_call(seed.main, replace(call, args=tuple(arg for arg in call.args if arg[0] != dropped)))


def wrong_handle(seed: Seed, ctx: MutationContext) -> Case:
    """Pass a handle of another kind, or several stacked together."""
    held = [
        slot
        for slot in seed.slots
        if slot.call == seed.main and slot.name and len(slot.path) == 1
        if isinstance(slot.value, Ref) or getattr(slot.value, "form", "") == "handle"
    ]
    if not held or ctx.target.kind != "op":
        return break_one(seed, ctx)
    slot, builder = ctx.rng.choice(held), _builder(seed, ctx)
    if ctx.chance(WEIGHTS.stack_handles):
        return _put(seed, builder, slot.name, builder.op("Pack", values=[slot.value] * ctx.rng.choice((1, 2))))
    return _put(seed, builder, slot.name, ctx.rng.choice(handles.HANDLES)[1](builder))


def resequence(seed: Seed, ctx: MutationContext) -> Case:
    """Leave out a call that prepares a handle, or make the main call again: on its own result, if it takes one."""
    case, main = seed.case, seed.main
    call = case.calls[main]
    if main and ctx.chance(WEIGHTS.drop_preparing_call):
        dropped = ctx.rng.randrange(main)
        return select_calls(case, [index for index in range(len(case.calls)) if index != dropped])
    if not call.needs() or len(case.calls) >= _MOST_CALLS:
        return break_one(seed, ctx)
    case, fed = insert_calls(case, main, [call]), min(call.needs())
    if call.void or not ctx.chance(WEIGHTS.repeat_on_own_result):
        return case
    return case.with_call(main + 1, renumber(call, lambda index: main if index == fed else index))


def through_a_model(seed: Seed, ctx: MutationContext) -> Case:
    """Run a layer through `Input`, `Model` and `predict`, and break it there."""
    last = seed.case.calls[-1]
    if (
        last.api != "call"
        or ctx.target.kind != "layer"
        or len(last.args) != 2
        or not isinstance(last.args[1][1], Tensor)
        or not ctx.chance(WEIGHTS.predict)
    ):
        return break_one(seed, ctx)
    return break_one(Seed(seed.case.with_call(len(seed.case.calls) - 1, Call("predict", last.args))), ctx)


def splice_operation(seed: Seed, ctx: MutationContext) -> Case:
    """Before the target's call, put another operation on the same handle."""
    fits = ctx.target.relatives and len(seed.case.calls) < _MOST_CALLS
    return (splice.before(seed.case, ctx) if fits else None) or break_one(seed, ctx)


def _as_composite(seed: Seed, ctx: MutationContext) -> Case | None:
    """Give a Python function a sparse or ragged tensor that is built from its parts, in place of a dense one."""
    own = [slot for slot in seed.tensors if slot.call >= seed.main]
    if ctx.target.op or not own or len(seed.case.calls) >= _MOST_CALLS or not ctx.chance(WEIGHTS.as_composite):
        return None
    slot, builder = ctx.rng.choice(own), _builder(seed, ctx)
    by_form = {"sparse": objects.sparse_tensor, "ragged": objects.ragged_tensor}
    value = (by_form.get(_tensor(slot).form) or ctx.rng.choice(list(by_form.values())))(builder)
    case = insert_calls(seed.case, seed.main, builder.calls)
    return fill(case, slot._replace(call=slot.call + len(builder.calls)), value)


def break_invariant(seed: Seed, ctx: MutationContext) -> Case:
    """Put the indices of a sparse tensor, or the partition of a ragged one, out of order or out of step."""
    held = [slot for slot in seed.tensors if invariants.holds_indices(slot.name, slot.value)]
    if not held:
        case = _as_composite(seed, ctx)
        return break_invariant(Seed(case), ctx) if case else break_one(seed, ctx)
    slot = ctx.rng.choice(held)
    return fill(seed.case, slot, invariants.broken(_tensor(slot), ctx))


def aim_axis(seed: Seed, ctx: MutationContext) -> Case:
    """Make a tensor empty, and pass its empty axis as the `axis` argument.

    A result without that axis is not empty, and may be huge.
    """
    names = [param.name for param in ctx.target.params if NAME_OF_AN_AXIS.fullmatch(param.name)]
    data = next((slot for slot in seed.tensors if slot.call >= seed.main and slot.name not in names), None)
    if not (names and data) or seed.case.calls[seed.main].api != ctx.target.name:
        return break_one(seed, ctx)
    shape = ctx.edge(edges.EMPTY_SHAPES)(_tensor(data).shape)
    case, name = fill(seed.case, data, _tensor(data).change(shape=shape)), ctx.rng.choice(names)
    old, axis = case.calls[seed.main].get(name), Const(shape.index(0))
    value = (
        old.change(values=[shape.index(0)])
        if isinstance(old, Tensor)
        else Seq((axis,))
        if isinstance(old, Seq)
        else axis
    )
    return case.with_call(seed.main, case.calls[seed.main].put(name, value))


def _with_dtype(case: Case, ctx: MutationContext, choices: tuple[str, ...]) -> Case:
    """Now and then, set the target's `dtype` parameter to one of these, if it has that parameter."""
    call = case.calls[case.main]
    if call.api != ctx.target.name or not ctx.target.param("dtype") or not ctx.chance(WEIGHTS.ask_for_a_dtype):
        return case
    return case.with_call(case.main, call.put("dtype", DType(ctx.rng.choice(choices))))


def _may_be_a_size(value: Value) -> bool:
    if isinstance(value, Tensor):
        return value.dtype in ("int32", "int64") and len(value.shape) <= 1 and 0 < value.size <= 6
    items = value.items if isinstance(value, Seq) else [value]
    return 0 < len(items) <= 6 and all(isinstance(item, Const) and type(item.value) is int for item in items)


def wrap_byte_count(seed: Seed, ctx: MutationContext) -> Case:
    """Make one size so large that the count of elements still fits 64 bits, and that of their bytes does not."""
    sizes = [
        slot for slot in seed.slots if slot.call >= seed.main and slot.name != "dtype" and _may_be_a_size(slot.value)
    ]
    if not sizes:
        return break_one(seed, ctx)
    slot, case = ctx.rng.choice(sizes), _with_dtype(seed.case, ctx, dtypes.DATA)
    numbers = [number for number in scalars(slot.value) if isinstance(number, int)]
    at, asked = ctx.rng.randrange(len(numbers)), case.calls[seed.main].get("dtype")
    others = [_tensor(one) for one in seed.tensors if one != slot]
    data = ctx.rng.choice(others) if others else Tensor("float32", (), (1.0,))
    dtype = asked.name if isinstance(asked, DType) and asked.name in dtypes.DATA else data.dtype
    # The size may stand alone, or multiply all of the data, or one row of it.
    rows = ctx.rng.choice([1, data.size, data.size, math.prod(data.shape[1:])])
    unit = dtypes.width(dtype) * rows * math.prod(numbers[:at] + numbers[at + 1 :])
    numbers[at] = ctx.edge(edges.WRAPPING_SIZES)(max(abs(unit), 1))
    if isinstance(slot.value, Tensor):
        return fill(case, slot, slot.value.change(dtype="int64", values=numbers))
    return fill(case, slot, Seq(tuple(map(Const, numbers))) if isinstance(slot.value, Seq) else Const(numbers[0]))


def plain_value(seed: Seed, ctx: MutationContext) -> Case:
    """Pass a Python value that the binding must convert, to the dtype that the call asks for if it names one."""
    own = [slot for slot in seed.slots if slot.call >= seed.main and (slot.name != "dtype" or len(slot.path) == 1)]
    # The binding is TensorFlow's, so its faults must not fail the run of somebody else's op.
    if not own or not ctx.target.name.startswith("tf.") or (ctx.target.op and not ctx.chance(WEIGHTS.plain_for_an_op)):
        return break_one(seed, ctx)
    slot, case = ctx.rng.choice(own), _with_dtype(seed.case, ctx, dtypes.INTEGERS)
    asked = case.calls[seed.main].get("dtype")
    like = Tensor(asked.name, (), (0,)) if isinstance(asked, DType) else slot.value
    return fill(case, slot, python_value(like, ctx))


MUTATIONS = Weighted(
    break_one,
    set_parameter,
    resize,
    break_alike,
    retype,
    all_degenerate,
    drop_parameter,
    wrong_handle,
    resequence,
    through_a_model,
    splice_operation,
    break_invariant,
    wrap_byte_count,
    plain_value,
    aim_axis,
)


def mutate_once(seed: Seed, ctx: MutationContext) -> Case:
    ctx.numbers = seed.numbers
    return MUTATIONS.choose(ctx.rng)(seed, ctx)


def mutate(seed: Seed, ctx: MutationContext) -> Case:
    """One mutation, and now and then a few."""
    case = mutate_once(seed, ctx)
    return mutate(Seed(case), ctx) if ctx.chance(WEIGHTS.mutate_again) else case


def break_many(case: Case, ctx: MutationContext) -> Case:
    """Put edge cases in some or all of the arguments at once. Their shapes often agree, or do in all but one place."""
    shared, share = ctx.shape(), ctx.rng.choice((WEIGHTS.few_arguments, WEIGHTS.many_arguments, 1.0))

    def change(value: Value) -> Value:
        if not ctx.chance(share):
            return value
        if isinstance(value, Tensor):
            if ctx.chance(WEIGHTS.share_shape):
                value = value.change(shape=shared)
            elif ctx.chance(WEIGHTS.own_shape):
                value = value.change(shape=ctx.shape())
            return (
                ctx.rng.choice((every_element, several_elements))(value, ctx)
                if ctx.chance(WEIGHTS.own_values)
                else value
            )
        if isinstance(value, Const) and type(value.value) in (int, float) and ctx.chance(WEIGHTS.own_number):
            return other_constant(value, ctx)
        return value

    return _in_the_main_call(case, change)
