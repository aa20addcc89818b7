"""Ways to break one value. Each is a function, and each kind of value has a weighted list of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import FUNCTIONS, Const, DType, Function, Ref, Seq, Tensor, Value, lift, tensor
from fuzzcrash.catalog.targets import Param, Target
from fuzzcrash.generate import file_formats
from fuzzcrash.generate.guess import as_tensor, edge_values
from fuzzcrash.generate.strategies import Pool


@dataclass(slots=True)
class MutationContext:
    """What a break may draw on."""

    rng: Random
    pool: Pool
    target: Target
    numbers: Sequence[int] = (1,)
    """The sizes and integers of the case, which is where its bounds are."""
    param: Param | None = None

    def integer(self, near: int = 0) -> int:
        rng, roll = self.rng, self.rng.random()
        if roll < 0.3:
            return rng.choice((0, 0, -1, -1, -2, 1, 2, 3))
        if roll < 0.5:
            bound = rng.choice(self.numbers)
            return rng.choice((bound, bound + 1, bound - 1, -bound, -bound - 1, 2 * bound, 64 * bound))
        return near + rng.choice((-1, 1)) if roll < 0.58 else rng.choice(self.pool.integers)

    def scalar(self, like: dtypes.Scalar) -> dtypes.Scalar:
        if isinstance(like, bytes):
            return self.text(like)
        if isinstance(like, bool):
            return not like
        return self.integer(like) if isinstance(like, int) else self.rng.choice(self.pool.floats)

    def text(self, like: bytes) -> bytes:
        rng, roll = self.rng, self.rng.random()
        if roll < 0.35:
            return file_formats.content(
                self.target.name, rng, lambda right: self.integer() if rng.random() < 0.25 else right
            )
        return file_formats.corrupt(like, rng) if roll < 0.7 else rng.choice(self.pool.strings)

    def dtype(self) -> str:
        allowed = self.param.dtypes if self.param else ()
        if len(allowed) > 1 and self.rng.random() < 0.7:
            return self.rng.choice(allowed)
        return self.rng.choice(dtypes.DATA if self.rng.random() < 0.6 else dtypes.DATA[:6])


def _with_size(t: Tensor, ctx: MutationContext, size: Callable[[int], int]) -> Tensor:
    shape = list(t.shape or (1,))
    axis = ctx.rng.randrange(len(shape))
    shape[axis] = size(shape[axis])
    return t.change(shape=shape)


def zero_dimension(t: Tensor, ctx: MutationContext) -> Value:
    return _with_size(t, ctx, lambda _: 0)


def smaller_dimension(t: Tensor, ctx: MutationContext) -> Value:
    return _with_size(t, ctx, lambda size: ctx.rng.choice((1, max(size - 1, 0))))


def larger_dimension(t: Tensor, ctx: MutationContext) -> Value:
    """An overrun must clear the 64 bytes of alignment before anything can see it."""
    return _with_size(
        t, ctx, lambda size: ctx.rng.choice((size + 1, 2 * size, 17, 64, 300, 4097 if t.size < 64 else 33))
    )


def huge_beside_zero(t: Tensor, ctx: MutationContext) -> Value:
    shape = list(t.shape) + [1] * max(0, ctx.rng.choice((2, 2, 3)) - len(t.shape))
    for _ in range(ctx.rng.choice((1, 2, 2))):
        shape[ctx.rng.randrange(len(shape))] = 2 ** ctx.rng.choice((31, 31, 32, 40, 60, 61, 62)) - ctx.rng.randrange(2)
    shape[ctx.rng.choice((0, ctx.rng.randrange(len(shape))))] = 0
    return t.change(shape=shape)


def drop_axis(t: Tensor, ctx: MutationContext) -> Value:
    axis = ctx.rng.randrange(len(t.shape) or 1)
    return t.change(shape=t.shape[:axis] + t.shape[axis + 1 :])


def add_axis(t: Tensor, ctx: MutationContext) -> Value:
    axis = ctx.rng.randrange(len(t.shape) + 1)
    return t.change(shape=(*t.shape[:axis], ctx.rng.choice((1, 1, 2, 0)), *t.shape[axis:])[:300])


def lowest_rank(t: Tensor, ctx: MutationContext) -> Value:
    return t.change(shape=ctx.rng.choice(((), (), (0,), (1,), t.shape[:1])))


def drawn_shape(t: Tensor, ctx: MutationContext) -> Value:
    return t.change(shape=ctx.rng.choice(ctx.pool.shapes))


def one_element(t: Tensor, ctx: MutationContext) -> Value:
    values = t.listed() if 0 < t.size <= 64 else list(t.values)
    index = ctx.rng.choice((-1, 0, ctx.rng.randrange(len(values)), ctx.rng.randrange(len(values))))
    values[index] = ctx.scalar(values[index])
    return t.change(values=values)


def every_element(t: Tensor, ctx: MutationContext) -> Value:
    return t.change(
        values=[ctx.scalar(t.values[0])] if ctx.rng.random() < 0.6 else edge_values(t.dtype, ctx.rng, ctx.pool)
    )


def other_dtype(t: Tensor, ctx: MutationContext) -> Value:
    """A wider integer is of use only with a value that needs it."""
    changed = t.change(dtype=ctx.dtype())
    return one_element(changed, ctx) if changed.dtype == "int64" and ctx.rng.random() < 0.5 else changed


def other_form(t: Tensor, ctx: MutationContext) -> Value:
    if ctx.target.kind == "op" and t.form in ("handle", "ref"):
        return other_dtype(t, ctx)
    forms = (
        ("list", "numpy") if ctx.target.kind == "op" else ("list", "numpy", "tensor", "variable", "sparse", "ragged")
    )
    return t.change(form=ctx.rng.choice(forms))


def other_constant(c: Const, ctx: MutationContext) -> Value:
    value, rng = c.value, ctx.rng
    if isinstance(value, str):
        if ctx.param and ctx.param.choices and rng.random() < 0.85:
            return Const(rng.choice(ctx.param.choices))
        return Const(ctx.text(value.encode(errors="replace")).decode("latin-1"))
    if isinstance(value, bool) and rng.random() < 0.1:
        return Const(-1)
    return Const(ctx.integer() if value is None else ctx.scalar(value))


def other_type(value: Value, ctx: MutationContext) -> Value:
    """Python takes anything, and passes much of it on. An op's attributes take None for an unknown size."""
    if ctx.target.kind == "op":
        return Const(None) if ctx.param and "shape" in ctx.param.kind else any_break(value, ctx)
    number = ctx.integer()
    drawn = tensor(ctx.dtype(), ctx.rng.choice(ctx.pool.shapes), [number])
    options: list[object] = [
        None,
        number,
        -1,
        ctx.rng.choice(ctx.pool.floats),
        [],
        [value],
        [value] * 2,
        drawn,
        [number] * 2,
    ]
    return (
        as_tensor(value) if isinstance(value, Const | Seq) and ctx.rng.random() < 0.2 else lift(ctx.rng.choice(options))
    )


def empty_list(s: Seq, ctx: MutationContext) -> Value:
    return Seq((), s.is_tuple)


def shorter_list(s: Seq, ctx: MutationContext) -> Value:
    index = ctx.rng.randrange(len(s.items) or 1)
    return Seq(s.items[:index] + s.items[index + 1 :], s.is_tuple)


def longer_list(s: Seq, ctx: MutationContext) -> Value:
    takes_tensors = ctx.param and ctx.param.kind == "input"
    extra = (
        ctx.rng.choice(
            s.items or [tensor(ctx.dtype(), [2] * ctx.rng.randrange(3)) if takes_tensors else Const(ctx.integer())]
        ),
    )
    return Seq((s.items + extra * ctx.rng.choice((1, 1, 1, 2, 6)))[:300], s.is_tuple)


def every_item(s: Seq, ctx: MutationContext) -> Value:
    """The same break in each item, or in all but the ends, which is where a window keeps its spatial sizes."""
    if not s.items or not isinstance(s.items[0], Const):
        return Seq(tuple(any_break(item, ctx) for item in s.items), s.is_tuple)
    if ctx.rng.random() < 0.3 and isinstance(s.items[0].value, int):
        return lift(ctx.rng.choice(ctx.pool.integer_lists))
    broken, keep = other_constant(s.items[0], ctx), len(s.items) > 2 and ctx.rng.random() < 0.5
    items = (s.items[0], *[broken] * (len(s.items) - 2), s.items[-1]) if keep else (broken,) * len(s.items)
    return Seq(items, s.is_tuple)


def other_function(f: Function, ctx: MutationContext) -> Value:
    if f.traced is None or ctx.rng.random() < 0.5:
        return Function(ctx.rng.choice(list(FUNCTIONS)), f.traced)
    return Function(f.body, ctx.rng.choice((f.traced[1:], (*f.traced, ctx.dtype()), (ctx.dtype(), *f.traced[1:]))))


def not_a_handle(r: Ref, ctx: MutationContext) -> Value:
    return tensor(ctx.dtype(), ctx.rng.choice(ctx.pool.shapes), form=ctx.rng.choice(("tensor", "handle")))


_WEIGHTED: dict[type, list[tuple[int, Callable[[Any, MutationContext], Value]]]] = {
    Tensor: [
        (4, zero_dimension),
        (3, smaller_dimension),
        (4, larger_dimension),
        (2, huge_beside_zero),
        (3, drop_axis),
        (3, add_axis),
        (2, lowest_rank),
        (2, drawn_shape),
        (2, one_element),
        (2, every_element),
        (2, other_dtype),
        (1, other_form),
    ],
    Const: [(8, other_constant), (1, other_type)],
    Seq: [(2, empty_list), (2, shorter_list), (2, longer_list), (4, every_item), (1, other_type)],
    DType: [(1, lambda _, ctx: DType(ctx.dtype() if ctx.rng.random() < 0.95 else ctx.rng.choice(dtypes.HANDLES)))],
    Function: [(1, other_function)],
    Ref: [(1, not_a_handle)],
}
BREAKS = {kind: [step for weight, step in steps for _ in range(weight)] for kind, steps in _WEIGHTED.items()}


def any_break(value: Value, ctx: MutationContext) -> Value:
    """The value, broken in one way. Integers and strings steer a kernel, so their values matter as much as shape."""
    if isinstance(value, Tensor):
        steers = value.dtype in dtypes.INTEGERS or value.dtype == "string"
        if ctx.rng.random() < (0.45 if steers else 0.3 if value.size == 1 else 0):
            return ctx.rng.choice((one_element, one_element, every_element))(value, ctx)
        if value.form == "handle" and ctx.rng.random() < 0.2:
            return other_dtype(value, ctx)
    return ctx.rng.choice(BREAKS[type(value)])(value, ctx)
