"""Mutations and repairs of a model's inputs. Nothing else of a model's case can change."""

import re
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Tensor
from fuzzcrash.case.slots import fill
from fuzzcrash.generate.models import model_inputs
from fuzzcrash.generate.mutate import invariants, repair
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed, break_alike, resize
from fuzzcrash.generate.mutate.mutate_value import change_values, reshape
from fuzzcrash.generate.weights import WEIGHTS, Weighted
from fuzzcrash.sandbox.models.model import Entry, Input

_MOST_TRIES = 8
_MOST_REORDERED = 64
_LONGEST_SHAPE = 6


def failed_node(error: str) -> str:
    """The node that an error of `harness/tf/models/serving.py` names, or ""."""
    found = re.match(r"\w+: at node (\S+): ", error)
    return found[1] if found else ""


def refused_inputs(entry: Entry, error: str) -> list[str]:
    """The names of the inputs that flow into the node which raised `error`, or all of them if that is unknown."""
    return entry.inputs_of(failed_node(error)) or [one.name for one in entry.inputs]


def _entry(ctx: MutationContext) -> Entry:
    assert ctx.target.entry
    return ctx.target.entry


def _any_input(seed: Seed, ctx: MutationContext, kinds: tuple[str, ...] = dtypes.DATA) -> tuple[Input, Tensor]:
    """Choose an input, of one of these dtypes if there is one.

    Integers and strings steer kernels, and so are chosen twice as often as floats.
    """
    inputs = [one for one in _entry(ctx).inputs if one.dtype in kinds] or list(_entry(ctx).inputs)
    declared = ctx.rng.choices(inputs, [1 if one.dtype in dtypes.FLOATS else 2 for one in inputs])[0]
    value = seed.case.calls[0].get(declared.name)
    assert isinstance(value, Tensor)
    return declared, value


def _with(seed: Seed, declared: Input, value: Tensor) -> Case:
    return seed.case.with_call(0, seed.case.calls[0].put(declared.name, value))


def _size(seed: Seed, ctx: MutationContext) -> int:
    """A size that the case has where the model leaves one open."""
    given = [(one.shape, seed.case.calls[0].get(one.name)) for one in _entry(ctx).inputs]
    sizes = [v.shape[0] for shape, v in given if shape and shape[0] is None and isinstance(v, Tensor) and v.shape]
    return min(max(ctx.rng.choice(sizes or [2]), 1), 8)


def values_of_an_input(seed: Seed, ctx: MutationContext) -> Case:
    declared, value = _any_input(seed, ctx)
    return _with(seed, declared, change_values(value, ctx))


def shape_of_an_input(seed: Seed, ctx: MutationContext) -> Case:
    declared, value = _any_input(seed, ctx)
    return _with(seed, declared, reshape(value, ctx))


def order_of_an_input(seed: Seed, ctx: MutationContext) -> Case:
    """Put an integer input out of order, as if it held the indices of a sparse or a ragged tensor."""
    declared, value = _any_input(seed, ctx, dtypes.INTEGERS)
    fits = value.dtype in dtypes.INTEGERS and value.shape and 0 < value.size <= _MOST_REORDERED
    return _with(seed, declared, invariants.broken(value, ctx) if fits else value)


def lies_in_an_input(seed: Seed, ctx: MutationContext) -> Case:
    """A string in its right format, in which a count, a size or a feature's value is an edge case."""
    declared, value = _any_input(seed, ctx, ("string",))
    new = model_inputs.guess_input(declared, ctx.target, _size(seed, ctx), ctx.rng, ctx.header_field)
    return _with(seed, declared, value.change(values=new.values))


_MUTATIONS = Weighted(values_of_an_input, shape_of_an_input, order_of_an_input, lies_in_an_input, resize, break_alike)


def mutate(seed: Seed, ctx: MutationContext) -> Case:
    """One mutation, and now and then a few. One that fitting to the declared shapes undoes is tried again."""
    case, ctx.numbers, any_shape = seed.case, seed.numbers, ctx.chance(WEIGHTS.outside_the_declared_shape)
    for _ in range(_MOST_TRIES):
        case = model_inputs.conformed(_MUTATIONS.choose(ctx.rng)(seed, ctx), _entry(ctx), seed.case, any_shape)
        if case != seed.case:
            break
    return mutate(Seed(case), ctx) if ctx.chance(WEIGHTS.mutate_again) else case


def _with_a_named_size(seed: Seed, names: list[str], numbers: list[int], rng: Random) -> Case | None:
    """Where an input holds a shape, replace a size that the error names by another number from the error."""
    options = []
    for slot in seed.slots:
        value = slot.value
        if slot.name in names and isinstance(value, Tensor) and value.dtype in dtypes.INTEGERS:
            sizes = value.listed() if len(value.shape) == 1 and value.size <= _LONGEST_SHAPE else []
            pairs = [(at, new) for at, old in enumerate(sizes) if old in numbers for new in numbers if new != old]
            options += [(slot, value.change(values=[*sizes[:at], new, *sizes[at + 1 :]])) for at, new in pairs]
    return fill(seed.case, *rng.choice(options)) if options else None


def repaired(seed: Seed, error: str, ctx: MutationContext) -> Case:
    """The case with one input changed, of those that reach the node which raised `error`."""
    entry, rng = _entry(ctx), ctx.rng
    name = rng.choice(names := refused_inputs(entry, error))
    declared, slot = next(pair for pair in zip(entry.inputs, seed.slots, strict=True) if pair[0].name == name)
    hints = repair.read_hints(error.replace(f"at node {failed_node(error)}: ", ""))
    if ctx.chance(WEIGHTS.size_in_a_shape) and (case := _with_a_named_size(seed, names, hints.numbers, rng)):
        return case
    step = rng.choice((repair.to_size, repair.to_size, repair.to_shape, repair.to_value, repair.to_rank))
    value = None if ctx.chance(WEIGHTS.guess_an_input_again) else step(slot.value, hints, seed, rng)
    if isinstance(value, Tensor) and hints.numbers and value.shape and ctx.chance(WEIGHTS.size_of_a_model):
        # The sizes of a model are far larger than those that a repair of an op would try.
        axis = rng.randrange(len(value.shape))
        value = value.change(shape=[*value.shape[:axis], abs(rng.choice(hints.numbers)) or 1, *value.shape[axis + 1 :]])
    value = value or model_inputs.guess_input(declared, ctx.target, _size(seed, ctx), rng)
    return model_inputs.conformed(fill(seed.case, slot, value), entry, seed.case)
