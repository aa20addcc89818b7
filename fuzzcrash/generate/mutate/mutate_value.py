"""Ways to break one value. Most put a drawn edge case somewhere in it."""

from collections.abc import Callable
from typing import Any

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import (
    FUNCTIONS,
    Const,
    DeepList,
    Dict,
    DType,
    Function,
    Ref,
    Seq,
    Tensor,
    Value,
    lift,
    tensor,
)
from fuzzcrash.case.traits import scalars
from fuzzcrash.generate.mutate import edges
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.python_values import PYTHON_VALUES
from fuzzcrash.generate.valid.guess import as_tensor
from fuzzcrash.generate.weights import WEIGHTS, Weighted

Break = Callable[[Any, MutationContext], Value]


def reshape(t: Tensor, ctx: MutationContext) -> Tensor:
    return t.change(shape=ctx.edge(edges.SHAPES)(t.shape))


def one_element(t: Tensor, ctx: MutationContext) -> Tensor:
    """Break one element. Half of the time it is the first or the last, where splits and offsets have their bounds."""
    values = t.listed() if 0 < t.size <= 64 else list(t.values)
    index = ctx.rng.choice((0, -1, *[ctx.rng.randrange(len(values))] * 2))
    values[index] = ctx.scalar(values[index])
    return t.change(values=values)


def every_element(t: Tensor, ctx: MutationContext) -> Tensor:
    return t.change(values=[ctx.scalar(t.values[0])])


def several_elements(t: Tensor, ctx: MutationContext) -> Tensor:
    """Break several elements. An integer vector may be a list of axes, so it may also change its length."""
    if t.dtype not in dtypes.INTEGER_RANGES:
        return t.change(values=[ctx.scalar(t.values[0]) for _ in range(ctx.rng.choice((1, 2, 3)))])
    numbers = ctx.edge(edges.INTEGER_LISTS)(t.listed() if t.size <= 64 else t.values)
    resized = len(t.shape) == 1 and ctx.chance(WEIGHTS.as_permutation)
    return t.change(shape=[len(numbers)] if resized else None, values=numbers)


_VALUE_BREAKS = Weighted(one_element, every_element, several_elements)


def change_values(t: Tensor, ctx: MutationContext) -> Tensor:
    return _VALUE_BREAKS.choose(ctx.rng)(t, ctx)


def other_dtype(t: Tensor, ctx: MutationContext) -> Value:
    """Change the dtype. An int64 often gets a broken element too, since only a large value makes use of its width."""
    changed = t.change(dtype=ctx.dtype())
    return one_element(changed, ctx) if changed.dtype == "int64" and ctx.chance(WEIGHTS.widen_value_too) else changed


def other_form(t: Tensor, ctx: MutationContext) -> Value:
    if ctx.target.kind != "op":
        return t.change(form=ctx.rng.choice(("list", "numpy", "tensor", "variable", "sparse", "ragged")))
    return other_dtype(t, ctx) if t.form in ("handle", "ref") else t.change(form=ctx.rng.choice(("list", "numpy")))


def other_constant(c: Const, ctx: MutationContext) -> Value:
    value = c.value
    if isinstance(value, str):
        if ctx.param and ctx.param.choices and ctx.chance(WEIGHTS.listed_choice):
            return Const(ctx.rng.choice(ctx.param.choices))
        return Const(ctx.text(value.encode(errors="replace")).decode("latin-1"))
    # Python's booleans are integers, so code that takes one may take any.
    if value is None or (isinstance(value, bool) and ctx.chance(WEIGHTS.integer_for_boolean)):
        return Const(ctx.integer())
    return Const(ctx.scalar(value))


_PYTHON_VALUES: tuple[Callable[[Value, MutationContext], object], ...] = (
    lambda old, ctx: None,
    lambda old, ctx: -1,  # Like None, it often stands for an unknown size.
    lambda old, ctx: ctx.integer(),
    lambda old, ctx: ctx.scalar(0.0),
    lambda old, ctx: [],
    lambda old, ctx: [old],
    lambda old, ctx: [old] * 2,
    lambda old, ctx: {"a": old},
    lambda old, ctx: [ctx.integer()] * 2,
    lambda old, ctx: tensor(ctx.dtype(), ctx.shape(), [ctx.integer()]),
)


def other_type(value: Value, ctx: MutationContext) -> Value:
    """Pass a value of another Python type.

    The Python API takes anything, and passes much of it on. An op's attribute only takes None for an unknown size.
    """
    if ctx.target.kind == "op":
        return Const(None) if ctx.param and "shape" in ctx.param.kind else any_break(value, ctx)
    return as_tensor(value) if ctx.chance(WEIGHTS.as_tensor) else lift(ctx.rng.choice(_PYTHON_VALUES)(value, ctx))


def change_length(s: Seq, ctx: MutationContext) -> Value:
    if s.items:
        extra = ctx.rng.choice(s.items)
    elif ctx.param and ctx.param.kind == "input":
        extra = tensor(ctx.dtype(), [2] * ctx.rng.randrange(3))
    else:
        extra = Const(ctx.integer())
    return Seq(ctx.edge(edges.LENGTHS)(s.items, extra), s.is_tuple)


def every_item(s: Seq, ctx: MutationContext) -> Value:
    """Break each item of a list, or all but the ends. The middle is where a window keeps its spatial sizes."""
    if not s.items or not isinstance(s.items[0], Const):
        return Seq(tuple(any_break(item, ctx) for item in s.items), s.is_tuple)
    if isinstance(s.items[0].value, int) and ctx.chance(WEIGHTS.as_permutation):
        return lift(ctx.edge(edges.INTEGER_LISTS)([number for number in scalars(s) if isinstance(number, int)]))
    broken, keep = other_constant(s.items[0], ctx), len(s.items) > 2 and ctx.chance(WEIGHTS.keep_ends)
    items = (s.items[0], *[broken] * (len(s.items) - 2), s.items[-1]) if keep else (broken,) * len(s.items)
    return Seq(items, s.is_tuple)


def other_keys(d: Dict, ctx: MutationContext) -> Value:
    """Drop one entry of a dict, or give it another key, which may be that of another entry."""
    if not d.keys:
        return lift({"a": 1})
    at, key = ctx.rng.randrange(len(d.keys)), ctx.rng.choice([*d.keys, "", "z", "a\0", None])
    rest = d.without(at)
    return rest if key is None else lift(dict(zip(rest.keys, rest.items, strict=True)) | {key: d.items[at]})


def python_value(value: Value, ctx: MutationContext) -> Value:
    return ctx.edge(PYTHON_VALUES)(value.dtype if isinstance(value, Tensor) else "int64")


def other_function(f: Function, ctx: MutationContext) -> Value:
    if f.traced is None or not ctx.chance(WEIGHTS.other_signature):
        return Function(ctx.rng.choice(list(FUNCTIONS)), f.traced)
    dtype = ctx.dtype()
    return Function(f.body, ctx.rng.choice((f.traced[1:], (*f.traced, dtype), (dtype, *f.traced[1:]))))


TENSOR_BREAKS = Weighted[Break](reshape, change_values, other_dtype, other_form)
CONSTANT_BREAKS = Weighted[Break](other_constant, other_type)
LIST_BREAKS = Weighted[Break](change_length, every_item, other_type)
DICT_BREAKS = Weighted[Break](other_keys, other_type)


def any_break(value: Value, ctx: MutationContext) -> Value:
    """The value, broken in one way."""
    match value:
        case Tensor():
            steers = value.dtype in dtypes.INTEGERS or value.dtype == "string"
            if ctx.chance(WEIGHTS.values_that_steer if steers else WEIGHTS.value_of_a_scalar if value.size == 1 else 0):
                return change_values(value, ctx)
            if value.form == "handle" and ctx.chance(WEIGHTS.retype_handle):
                return other_dtype(value, ctx)
            return TENSOR_BREAKS.choose(ctx.rng)(value, ctx)
        case Const():
            return CONSTANT_BREAKS.choose(ctx.rng)(value, ctx)
        case Seq():
            return LIST_BREAKS.choose(ctx.rng)(value, ctx)
        case Dict():
            return other_keys(value, ctx) if ctx.target.op else DICT_BREAKS.choose(ctx.rng)(value, ctx)
        case DeepList():
            return python_value(value, ctx)
        case DType() if not ctx.target.op and ctx.chance(WEIGHTS.python_dtype):
            return python_value(value, ctx)
        case DType():
            return DType(ctx.rng.choice(dtypes.HANDLES) if ctx.chance(WEIGHTS.handle_dtype) else ctx.dtype())
        case Function():
            return other_function(value, ctx)
        case Ref():
            return tensor(ctx.dtype(), ctx.shape(), form=ctx.rng.choice(("tensor", "handle")))
    raise AssertionError("a program is grown, and never mutated")
