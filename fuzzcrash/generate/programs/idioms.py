"""The moves that add what optimizers look for: arithmetic with identities, layers that fuse, and repeated work."""

from collections.abc import Sequence

from fuzzcrash.case import dtypes, programs
from fuzzcrash.case.model import DType, Local, Tensor, Value, tensor
from fuzzcrash.generate.programs import calls, fit, operands
from fuzzcrash.generate.programs.draft import Draft, Held, call_of, small_numbers

USUAL_DTYPES = (*["float32"] * 8, "int32", "int32", "int32", "int64", "float64", "bool", "int8")
_CASTS = (*USUAL_DTYPES, "bool", "int8", "uint8", "int16", "uint32", "float16", "bfloat16", "complex64")
_ARITHMETIC = "AddV2 AddV2 AddV2 Mul Mul Mul Sub Sub RealDiv Maximum Minimum Pow".split()
_AFFINE = "AddV2 AddV2 AddV2 AddV2 Mul Mul Mul Sub Sub RealDiv".split()
_ACTIVATIONS = "relu relu relu6 elu leaky_relu tanh sigmoid".split()
_ELEMENTWISE = [
    *(f"tf.math.{name}" for name in "negative abs square sign floor round exp log sqrt rsqrt reciprocal".split()),
    *(f"tf.nn.{name}" for name in _ACTIVATIONS),
]
_ALSO_FOR_INTEGERS = 4
_COMPARISONS = "less less_equal greater greater_equal equal".split()


def is_a_number(held: Held) -> bool:
    return held.value.dtype not in ("bool", "string")


def _broadcasting(draft: Draft, shape: Sequence[int]) -> Sequence[int]:
    """A shape that broadcasts against this one."""
    rng = draft.rng
    some_ones = [rng.choice([1, size]) for size in shape]
    wider = [*rng.choice([[], [1], [2]]), *(rng.choice([1, 2, 3]) if size == 1 else size for size in some_ones)]
    column = [*shape[:-1], 1]
    return rng.choice([[], [], [1], [1], [1] * len(shape), shape, shape[-1:], shape[-1:], column, some_ones, wider])


def _combine(draft: Draft, held: Held, other: Value | Held, ops: Sequence[str] = _ARITHMETIC) -> Held | None:
    op = draft.rng.choice(ops) if is_a_number(held) else draft.rng.choice(["LogicalAnd", "LogicalOr"])
    op = "FloorDiv" if op == "RealDiv" and held.value.dtype in dtypes.INTEGERS else op
    x, y = (other, held) if draft.chance(0.4) else (held, other)
    return draft.add(call_of(f"tf.raw_ops.{op}", x=x, y=y))


def arithmetic(draft: Draft) -> bool:
    """Combine a tensor with a constant that broadcasts, with another at hand, or with itself."""
    if not (held := draft.pick(lambda one: one.value.dtype != "string")):
        return False
    others = [one for one in draft.held if one.value.dtype == held.value.dtype]
    if draft.chance(0.25) and _combine(draft, held, draft.rng.choice(others)):
        return True
    shape = (
        draft.rng.choice([[], [1]]) if held.is_dynamic and draft.chance(0.6) else _broadcasting(draft, held.value.shape)
    )
    return bool(_combine(draft, held, operands.data(draft, held.value.dtype, shape)))


def cast(draft: Draft) -> bool:
    """Cast a tensor, and sometimes back again."""
    if not (held := draft.pick(lambda one: one.value.dtype != "string")):
        return False
    there = draft.add(call_of("tf.cast", held, DType(draft.rng.choice(_CASTS))))
    return bool(there and (draft.chance(0.5) or draft.add(call_of("tf.cast", there, DType(held.value.dtype)))))


def elementwise(draft: Draft) -> bool:
    """Apply a function to each element. An optimizer knows which are monotonic, and which undo each other."""
    held = draft.pick(is_a_number)
    names = _ELEMENTWISE if held and held.value.dtype in dtypes.FLOATS else _ELEMENTWISE[:_ALSO_FOR_INTEGERS]
    return bool(held and draft.add(call_of(draft.rng.choice(names), held)))


def select(draft: Draft) -> bool:
    """Compare a tensor, and choose by the answer between it and something else."""
    if not (held := draft.pick(is_a_number)):
        return False
    rng, dtype = draft.rng, held.value.dtype
    bound, other = (operands.data(draft, dtype, rng.choice([[], [], held.value.shape])) for _ in range(2))
    test = draft.aside(call_of(f"tf.math.{rng.choice(_COMPARISONS)}", held, bound))
    choices = rng.sample([held, rng.choice([bound, other, draft.aside(call_of("tf.math.negative", held)) or other])], 2)
    return bool(test and draft.add(call_of("tf.where", test, *choices)))


def normalize(draft: Draft) -> bool:
    """Combine a tensor with a reduction of itself, as a softmax or a normalization does."""
    if not (held := draft.pick(lambda one: is_a_number(one) and one.value.shape and one.value.size)):
        return False
    rng, rank = draft.rng, len(held.value.shape)
    source = draft.aside(call_of(rng.choice(["tf.math.square", "tf.math.exp"]), held)) if draft.chance(0.5) else None
    api = f"tf.math.reduce_{rng.choice(['sum', 'sum', 'mean', 'max'])}"
    total = draft.add(call_of(api, source or held, rng.choice([None, -1, rng.randrange(rank)]), draft.chance(0.7)))
    if total and draft.chance(0.3):
        total = draft.add(call_of(rng.choice(["tf.math.sqrt", "tf.math.rsqrt"]), total)) or total
    return bool(total and _combine(draft, rng.choice([held, source or held]), total))


def _weights(draft: Draft, shape: Sequence[int]) -> Value:
    value = small_numbers(draft.rng, "float32", shape)
    variable = operands.new_variable(draft, value) if draft.is_at_the_top and draft.chance(0.4) else None
    return variable or operands.operand(draft, value)


def affine(draft: Draft, held: Held) -> Held | None:
    """Shift or scale a tensor by a constant, which an optimizer may fold into the weights of a neighbour."""
    if not is_a_number(held):
        return None
    return _combine(
        draft, held, small_numbers(draft.rng, held.value.dtype, _broadcasting(draft, held.value.shape)), _AFFINE
    )


def tail(draft: Draft, held: Held) -> None:
    """Follow a tensor with what a compiler would fuse into the op that made it: a bias, a scale, an activation."""
    result: Held | None = held
    if held.value.dtype == "float32" and len(held.value.shape) > 1 and draft.chance(0.45):
        result = draft.add(call_of("tf.nn.bias_add", held, _weights(draft, held.value.shape[-1:])))
    for _ in range(draft.rng.choice([0, 1, 1, 1, 2, 2])):
        result = result and affine(draft, result)
    if result and result.value.dtype == "float32" and draft.chance(0.4):
        draft.add(call_of(f"tf.nn.{draft.rng.choice(_ACTIVATIONS)}", result))


def layer(draft: Draft) -> bool:
    """Add a dense or a convolutional layer, as a model has them."""
    held, rng = draft.pick(lambda one: one.value.dtype == "float32" and one.value.size), draft.rng
    if held and len(held.value.shape) < 2:
        held = draft.add(call_of("tf.reshape", held, fit.factors(rng, held.value.size, rng.choice([2, 2, 4]))))
    if not held:
        return False
    ends = [held.value.shape[-1], rng.randint(1, 3)]
    if len(held.value.shape) == 4:
        filters, strides = _weights(draft, [rng.randint(1, 2), rng.randint(1, 2), *ends]), rng.choice([1, 1, 2])
        api = rng.choice(["tf.nn.conv2d", "tf.nn.conv2d", "tf.nn.depthwise_conv2d"])
        result = draft.add(call_of(api, held, filters, [1, strides, strides, 1], rng.choice(["SAME", "VALID"])))
    else:
        result = draft.add(call_of("tf.linalg.matmul", held, _weights(draft, ends)))
    if result:
        tail(draft, result)
    return bool(result)


def _first_operand(draft: Draft) -> Local | None:
    at_hand = {one.local for one in draft.held}
    return (
        next((one for one in programs.operands(draft.last_call) if one in at_hand), None) if draft.last_call else None
    )


def repeat(draft: Draft) -> bool:
    """Apply the last call, or another of its API, to its own result. Such pairs cancel or merge."""
    last, old = draft.last_call, _first_operand(draft)
    if not (last and old and draft.held):
        return False
    if draft.chance(0.5) and calls.call(draft, last.api):
        return True
    return bool(draft.add(calls.with_operand(last, old, draft.held[-1])))


def twin(draft: Draft) -> bool:
    """Make the last call on another operand too, and join the two results. An optimizer hoists what they share."""
    last, old = draft.last_call, _first_operand(draft)
    if not (last and old):
        return False
    first, like = draft.held[-1], next(one for one in draft.held if one.local == old)
    other = like if draft.chance(0.3) else draft.feed(small_numbers(draft.rng, *like.type))
    if like.value.dtype == "string" or not (second := draft.add(calls.with_operand(last, old, other))):
        return False
    if draft.chance(0.6):
        return bool(_combine(draft, first, second))
    joint = draft.rng.choice(["tf.concat", "tf.stack"])
    return bool(draft.add(call_of(joint, [first, second], draft.rng.choice([0, -1]))))


def hide_a_size(draft: Draft) -> bool:
    """Add a result whose size depends on data."""
    held, rng = draft.pick(lambda one: one.value.shape and one.value.size), draft.rng
    if not held:
        return False
    shape, way = held.value.shape, rng.randrange(10)
    axis = rng.randrange(len(shape))
    if way == 0:
        made = call_of("tf.where", held)
    elif way == 1 and len(shape) == 1:
        made = call_of("tf.unique", held)
    elif way == 2 and (rows := operands.count(draft, rng.randint(1, shape[0]), "int32")):
        made = call_of("tf.repeat", held, rows, axis) if draft.chance(0.5) else call_of("tf.range", rows)
    elif way == 3:
        ends = [rng.choice([size, size, rng.randint(0, size), 2**31, -1]) for size in shape]
        end = draft.feed(Tensor("int64", (len(shape),), tuple(ends)), is_data=False)
        made = call_of("tf.strided_slice", held, tensor("int64", end.value.shape, [0]), end)
    else:
        return bool(operands.with_a_hidden_size(draft, held))
    if result := draft.add(made, hides=True):
        draft.hidden_axes[result.value.shape] = axis
    return bool(result)


def hide_the_rank(draft: Draft) -> bool:
    """Pass a tensor on in such a way that tracing knows nothing of its shape, or only its rank."""
    if not (held := draft.pick()):
        return False
    shape = None if draft.chance(0.5) else [None] * len(held.value.shape)
    return bool(draft.add(call_of("tf.raw_ops.PlaceholderWithDefault", input=held, shape=shape), hides=True))
