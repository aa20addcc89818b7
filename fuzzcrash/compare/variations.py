"""Cases for comparing: valid calls with varied values, alone or in the short chains that optimizers rewrite."""

import math
from collections.abc import Sequence
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import (
    STEPS,
    Call,
    Case,
    Const,
    DType,
    Function,
    Ref,
    Seq,
    Tensor,
    Value,
    insert_calls,
    tensor,
)
from fuzzcrash.case.sides import side_named
from fuzzcrash.case.slots import fill, slots
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed, break_one, mutate, resize, retype, set_parameter
from fuzzcrash.generate.mutate.mutate_value import any_break
from fuzzcrash.generate.weights import WEIGHTS, chance

_UNARY = {"Relu": "features"} | dict.fromkeys("Exp Log Sqrt Square Neg Abs Tanh Sigmoid Reciprocal".split(), "x")
_BINARY = "Mul Mul AddV2 Sub RealDiv Pow Maximum".split()
_MOST_ELEMENTS = 1024


def _other_setting(seed: Seed, ctx: MutationContext) -> Case:
    settings = [slot for slot in seed.slots if isinstance(slot.value, DType | Const) and len(slot.path) == 1]
    if not settings:
        return retype(seed, ctx)
    slot = ctx.rng.choice(settings)
    ctx.param = ctx.target.param(slot.name)
    return fill(seed.case, slot, any_break(slot.value, ctx))


def _lower_rank(seed: Seed, ctx: MutationContext) -> Case:
    """Take axes off the deepest tensors, and as many items off each list of axes or sizes."""
    rank = max((len(slot.value.shape) for slot in seed.tensors if isinstance(slot.value, Tensor)), default=0)
    fewer = ctx.rng.randint(1, max(rank - 1, 1))

    def lower(value: Value) -> Value:
        if isinstance(value, Tensor) and len(value.shape) == rank:
            return value.change(shape=value.shape[:-fewer])
        if isinstance(value, Seq) and all(isinstance(item, Const) for item in value.items):
            return Seq(value.items[:-fewer], value.is_tuple)
        return value

    return seed.case.with_calls(call.map(lower) for call in seed.case.calls)


_GENTLE = (*[retype, _other_setting, set_parameter] * 2, resize, _lower_rank, break_one, mutate)


def _values(t: Tensor, rng: Random, special: bool) -> Sequence[dtypes.Scalar]:
    """Many different values. One compile then tests them all."""
    count = min(t.size, 67)
    if t.dtype in dtypes.INTEGERS:
        low, high = dtypes.INTEGER_RANGES[t.dtype]
        low, high = rng.choice([(0, 3), (-9, 9), (-100, 100), (low, high)])
        return [rng.choice([rng.randint(low, high)] * 4 + [low, high]) for _ in range(count)]
    low, high = rng.choice([(0, 1), (-1, 1), (-4, 4), (0, 12), (-40, 40), (-150, 150)])
    numbers = [round(rng.uniform(low, high), 2) for _ in range(2 * count)]
    for _ in range(1 + count // 6 if special and count else 0):
        numbers[rng.randrange(count)] = rng.choice([math.nan, math.nan, math.inf, -math.inf, 0.0, 3e38, 1e200])
    return list(map(complex, numbers, numbers[count:])) if t.dtype in dtypes.COMPLEX else numbers[:count]


def _refilled(case: Case, rng: Random) -> Case:
    """Floats are data. An integer tensor may be an index or a size, so it changes less often unless it comes first."""
    special, tensors = (
        chance(rng, WEIGHTS.special_values),
        [slot for slot in slots(case) if isinstance(slot.value, Tensor)],
    )
    for slot in tensors:
        t, first = slot.value, tensors[0].value
        assert isinstance(t, Tensor) and isinstance(first, Tensor)
        is_data = t.dtype == first.dtype or t.dtype not in dtypes.INTEGERS
        if t.dtype not in ("string", "bool", *dtypes.QUANTIZED) and chance(
            rng, WEIGHTS.refill_data if is_data else WEIGHTS.refill_indices
        ):
            values = _values(t, rng, special)
            ordered = slot.name.startswith("sorted_") and t.dtype not in dtypes.COMPLEX
            case = fill(case, slot, t.change(values=sorted(values) if ordered else values))  # type: ignore[type-var]
    return case


def _glue(source: Value, like: Tensor, rng: Random) -> Call:
    """One elementwise op on `source`. Its other input is `source` again, a constant, or more data."""
    if chance(rng, WEIGHTS.unary_glue):
        op = rng.choice(list(_UNARY))
        return Call(f"tf.raw_ops.{op}", ((_UNARY[op], source),))
    constant = tensor(like.dtype, [], [rng.choice([0, 1, -1, 2, 0.5])], "numpy")
    pair = [source, rng.choice([source, constant, constant, like])]
    return Call(f"tf.raw_ops.{rng.choice(_BINARY)}", tuple(zip("xy", pair[:: rng.choice([1, -1])], strict=True)))


def _chained(case: Case, rng: Random) -> Case:
    """Put an op before the call or after it, or combine the call with a twin of itself."""
    fed = [slot for slot in slots(case) if isinstance(slot.value, Tensor) and len(slot.path) == 1]
    if not fed or case.calls[-1].api == "call":
        return case
    slot, last = fed[0], len(case.calls) - 1
    assert isinstance(slot.value, Tensor)
    if chance(rng, WEIGHTS.glue_before):
        longer = insert_calls(case, slot.call, [_glue(slot.value, slot.value, rng)])
        return fill(longer, slot._replace(call=slot.call + 1), Ref(slot.call))
    if chance(rng, WEIGHTS.glue_after):
        return case.with_calls([*case.calls, _glue(Ref(last), slot.value, rng)])
    combine = Call(f"tf.raw_ops.{rng.choice(_BINARY)}", (("x", Ref(last)), ("y", Ref(last + 1))))
    return case.with_calls([*case.calls, case.calls[last], combine])


def _with_a_constant(case: Case, rng: Random) -> Case:
    """An array is a constant in a traced function, where it can be folded away."""
    slot = rng.choice([slot for slot in slots(case) if isinstance(slot.value, Tensor)][1:] or [None])
    if slot is None or not isinstance(slot.value, Tensor):
        return case
    return fill(case, slot, slot.value.change(form="numpy", values=rng.choice([None, [0], [0], [1], [-1], [2]])))


def can_be_compared(case: Case) -> bool:
    """Whether it is small, and can run twice with the same result."""
    values = [slot.value for slot in slots(case)]
    tensors = [value for value in values if isinstance(value, Tensor)]
    plain = all(t.size <= _MOST_ELEMENTS and t.form not in ("variable", "handle", "ref") for t in tensors)
    steps = any(call.api in STEPS and call.api != "call" for call in case.calls)
    return (
        plain
        and not steps
        and case.config.mode == Mode.EAGER
        and not any(isinstance(value, Function) for value in values)
    )


def vary(case: Case, ctx: MutationContext, side: str = "") -> Case:
    """A variation on a valid call. Eager mode then shows, at little cost, whether it is valid too."""
    rng = ctx.rng
    for _ in range(rng.choice([0, 1, 1, 2, 2, 3])):
        seed = Seed(case)
        ctx.numbers = seed.numbers
        case = rng.choice(_GENTLE)(seed, ctx)
    # Only an optimizer has a fault that takes two ops.
    for _ in range(0 if side_named(side).by_values else rng.choice([0, 0, 0, 0, 1, 1, 2])):
        case = _chained(case, rng) if len(case.calls) < 3 else case
    case = _refilled(case, rng) if can_be_compared(case) else case
    return _with_a_constant(case, rng) if chance(rng, WEIGHTS.constant_argument) else case
