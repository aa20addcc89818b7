"""The moves that add control flow and state: loops, branches, functions, gradients, TensorArrays and variables."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from hypothesis import strategies as st

from fuzzcrash.case import dtypes, programs
from fuzzcrash.case.model import GRADIENT_OF, NESTED, Block, DType, Local, Value, tensor
from fuzzcrash.generate.mutate.edges import edge_case
from fuzzcrash.generate.programs import calls, idioms, operands
from fuzzcrash.generate.programs.draft import Draft, Held, Scope, call_of, small_numbers
from fuzzcrash.generate.weights import Weighted

Body = Callable[[Draft], object]
"""Grows the statements of a block."""
_DEEPEST = 3
_READINGS = ("stack", "stack", "concat", "concat", "read", "read", "gather", "size")
_COMPARISONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "not_equal": operator.ne,
}


class Counter(NamedTuple):
    """How a loop counts."""

    dtype: str
    start: int
    step: int
    comparison: str
    bound: int
    trips: int


@edge_case(
    draws=300,
    dtype=st.sampled_from(["int32", "int32", "int64", "int64", "float32", "int8"]),
    start=st.sampled_from([0, 0, 1, -1, 2, -3, 5]),
    step=st.sampled_from([1, 1, 2, 3, -1, -2, 7]),
    distance=st.integers(-1, 5),
    way=st.sampled_from([0, 0, 0, 1, 1, 2]),
)
def counter(dtype: str, start: int, step: int, distance: int, way: int) -> Counter:
    """The counter of a loop that ends, after no trip or after a few."""
    comparison = [["greater", "greater_equal"], ["less", "less_equal"]][step > 0][way] if way < 2 else "not_equal"
    bound = start + (abs(distance) * step if way == 2 else distance * (1 if step > 0 else -1))
    trips = next(n for n in range(99) if not _COMPARISONS[comparison](start + n * step, bound))
    return Counter(dtype, start, step, comparison, bound, trips)


def _a_few_moves(draft: Draft) -> None:
    for _ in range(draft.rng.choice([1, 1, 1, 2, 2])):
        (_IN_A_BLOCK if len(draft.scopes) < _DEEPEST else _IN_THE_DEEPEST).choose(draft.rng)(draft)


def _of_the_type(draft: Draft, like: Held) -> Held:
    """A tensor with the type of `like`, which depends on what the block has computed if that can be arranged."""
    last = (draft.scopes[-1].held or [like])[-1]
    if last.type == like.type or "string" in (like.value.dtype, last.value.dtype):
        return last if last.type == like.type else like
    same = (
        last if last.value.dtype == like.value.dtype else draft.add(call_of("tf.cast", last, DType(like.value.dtype)))
    )
    if same and same.value.shape != like.value.shape and idioms.is_a_number(like):
        if same.value.size == like.value.size:
            same = draft.add(call_of("tf.reshape", same, list(like.value.shape)))
        elif total := draft.add(call_of("tf.math.reduce_sum", same)):
            same = draft.add(call_of("tf.math.add", like, total))
    return same if same and same.type == like.type else like


def _scalar(draft: Draft, dtype: str, number: int) -> Value:
    """A number that a compiler knows, or one that it learns only as the program runs."""
    value = tensor(dtype, [], [number])
    known = operands.computed(draft, value) if draft.chance(0.1) else None
    return known.local if known else draft.feed(value, is_data=False).local if draft.chance(0.2) else value


def _new_array(draft: Draft, like: Held, size: int) -> Local | None:
    options: dict[str, object] = {"clear_after_read": False}
    if like.is_dynamic or draft.chance(0.3):
        options["element_shape"] = [None if like.is_dynamic else size for size in like.value.shape]
    if draft.chance(0.3):
        options["infer_shape"] = False
    if draft.chance(0.1):
        options["dynamic_size"], size = True, draft.rng.randint(0, size)
    return draft.add_object(call_of("tf.TensorArray", DType(like.value.dtype), size=size, **options))


def _read_out(draft: Draft, array: Local, size: int, method: str) -> bool:
    rng = draft.rng
    way = method if method in _READINGS else rng.choice(_READINGS)
    rows = tensor("int32", [2], [rng.randrange(size), rng.randrange(size)])
    arguments = [_scalar(draft, "int32", rng.randrange(size))] if way == "read" else [rows] if way == "gather" else []
    return bool(draft.add(call_of(f"tf.TensorArray.{way}", *arguments, self=array)))


def _invariants(draft: Draft, carried: list[Held], is_open: bool, arrays: int) -> dict[str, object]:
    """What lets the shapes of a loop's state be unknown or change."""
    shapes: list[object] = [[], *([None] * len(one.value.shape) for one in carried), *[None] * arrays]
    made = [draft.add_object(call_of(programs.SHAPE, dims=shape)) for shape in shapes if is_open]
    return {"shape_invariants": made} if made and all(made) else {}


def loop(draft: Draft, body: Body = _a_few_moves, method: str = "") -> bool:
    """Add a `while_loop` that carries a tensor or two. It fills a TensorArray sometimes, or if a `method` is named."""
    counting: Counter = draft.shop.draw(counter)()
    carried = list({one.local: one for one in (draft.pick(), draft.pick()) if one}.values())[
        :: draft.rng.choice([1, 2])
    ]
    fills = bool(carried and (method or draft.chance(0.25)))
    if fills:
        counting = Counter("int32", 0, 1, "less", trips := max(counting.trips, 1), trips)
    first = draft.aside(call_of("tf.identity", _scalar(draft, counting.dtype, counting.start)))
    array = _new_array(draft, carried[0], counting.trips) if fills else None
    if not (first and carried):
        return False
    state: list[Held | Local] = [first, *carried, *filter(None, [array])]
    bound, step = _scalar(draft, counting.dtype, counting.bound), tensor(counting.dtype, [], [counting.step])
    with draft.block(*state) as test:
        goes_on = draft.add(call_of(f"tf.math.{counting.comparison}", test.held[0], bound))
    with draft.block(*state) as scope:
        index, *own = scope.held
        body(draft)
        results = [_of_the_type(draft, own[0]), *(draft.rng.choice([one, _of_the_type(draft, one)]) for one in own[1:])]
        grown = draft.add(call_of("tf.concat", [results[0], own[0]], 0), hides=True) if draft.chance(0.05) else None
        results[0] = grown or results[0]
        written = array and draft.add_object(
            call_of("tf.TensorArray.write", index, results[0], self=Local(scope.params[-1]))
        )
        following = draft.add(call_of("tf.math.add", index, step))
    if not (goes_on and following) or bool(array) != bool(written):
        return False
    options = _invariants(draft, carried, any(one.is_dynamic for one in (*carried, *results)), bool(array))
    options |= {"maximum_iterations": draft.rng.randint(0, 6)} if draft.chance(0.15) and not array else {}
    blocks = (
        test.closed(goes_on.local),
        scope.closed([*(one.local for one in (following, *results)), *filter(None, [written])]),
    )
    number, detail = draft.number(), f"{abs(counting.step) > 1} {min(counting.trips, 2)}"
    made = call_of(programs.LOOP, cond=blocks[0], body=blocks[1], loop_vars=state, **options)
    if (outputs := draft.add_all({number: made}, detail)) is None:
        return False
    outputs[0].is_used = draft.chance(0.8)
    return _read_out(draft, Local(number, len(state) - 1), counting.trips, method) if array else True


def _predicate(draft: Draft) -> Value:
    way, held = draft.rng.randrange(4), draft.pick(lambda one: one.value.dtype in ("float32", "int32"))
    total = draft.aside(call_of("tf.math.reduce_sum", held)) if held and way < 2 else None
    test = total and draft.aside(call_of("tf.math.greater", total, tensor(total.value.dtype, [], [0])))
    flag = tensor("bool", [], [draft.chance(0.5)])
    return test.local if test else flag if way == 3 else draft.feed(flag).local


def branch(draft: Draft, body: Body = _a_few_moves, is_a_switch: bool | None = None) -> bool:
    """Add a `cond` or a `switch_case`. Now and then its branches give different shapes."""
    if not (like := draft.pick()):
        return False
    is_a_switch = draft.chance(0.3) if is_a_switch is None else is_a_switch
    blocks, may_differ = list[Block](), draft.chance(0.2)
    for turn in range(draft.rng.choice([2, 3]) if is_a_switch else 2):
        with draft.block() as scope:
            (_a_few_moves if turn else body)(draft)
            last = (scope.held or [like])[-1]
            is_free = may_differ and last.value.dtype == like.value.dtype
            blocks.insert(
                draft.rng.randint(0, turn), scope.closed((last if is_free else _of_the_type(draft, like)).local)
            )
    if is_a_switch:
        index = tensor("int32", [], [draft.rng.randint(-1, len(blocks))])
        made = call_of("tf.switch_case", branch_index=operands.operand(draft, index), branch_fns=blocks)
    else:
        made = call_of("tf.cond", pred=_predicate(draft), true_fn=blocks[0], false_fn=blocks[1])
    return bool(draft.add(made, hides=may_differ))


def _last_of(scope: Scope) -> Held:
    return scope.held[-1]


def over_rows(draft: Draft, body: Body = _a_few_moves, api: str = "") -> bool:
    """Map a block over the rows of a tensor, or scan or fold them."""
    api = api or draft.rng.choice(["tf.map_fn", "tf.map_fn", "tf.scan", "tf.scan", "tf.foldl", "tf.foldr"])
    rows = draft.pick(lambda one: one.value.shape and one.value.size)
    if not (rows and (row := draft.aside(call_of("tf.gather", rows, 0)))):
        return False
    if "map" in api:
        with draft.block(row) as scope:
            body(draft)
        dtype = {"fn_output_signature": DType(_last_of(scope).value.dtype)} if api == "tf.map_fn" else {}
        return bool(draft.add(call_of(api, fn=scope.closed(_last_of(scope).local), elems=rows, **dtype)))
    with draft.block(row, row) as scope:
        so_far, item = scope.held
        draft.add(call_of(draft.rng.choice(["tf.math.add", "tf.math.subtract", "tf.math.maximum"]), so_far, item))
        body(draft)
        block = scope.closed(_of_the_type(draft, so_far).local)
    options: dict[str, object] = {"reverse": True} if api == "tf.scan" and draft.chance(0.3) else {}
    options |= {"initializer": small_numbers(draft.rng, *row.type)} if draft.chance(0.5) else {}
    return bool(draft.add(call_of(api, fn=block, elems=rows, **options)))


def nested_function(draft: Draft, body: Body = _a_few_moves) -> bool:
    if not (argument := draft.pick()):
        return False
    with draft.block(argument) as scope:
        body(draft)
    return bool(draft.add(call_of(NESTED, scope.closed(_last_of(scope).local), argument)))


def gradient(draft: Draft, body: Body = _a_few_moves) -> bool:
    if not (argument := draft.pick(lambda one: one.value.dtype in dtypes.FLOATS)):
        return False
    with draft.block(argument) as scope:
        body(draft)
    result = [one for one in scope.held if one.value.dtype in dtypes.FLOATS][-1]
    return bool(draft.add(call_of(GRADIENT_OF, scope.closed(result.local), argument)))


def tensor_array(draft: Draft, method: str = "") -> bool:
    """Put a tensor or its rows into a TensorArray, and take them out again, with this `method` if one is named."""
    if not (held := draft.pick(lambda one: one.value.size)):
        return False
    if held.value.shape and (method == "unstack" or (method != "write" and draft.chance(0.5))):
        size = held.value.shape[0]
        array = draft.add_object(call_of("tf.TensorArray", DType(held.value.dtype), size=size, clear_after_read=False))
        array = array and draft.add_object(call_of("tf.TensorArray.unstack", held, self=array))
    else:
        array = _new_array(draft, held, size := draft.rng.randint(1, 3))
        for index in draft.rng.sample(range(size), size):
            item = draft.rng.choice([one for one in draft.held if one.type == held.type])
            array = array and draft.add_object(call_of("tf.TensorArray.write", index, item, self=array))
    return bool(array and _read_out(draft, array, size, method))


def variable(draft: Draft) -> bool:
    """Read a variable before and after a write, which may be in a loop or a branch. Their order must be kept."""
    held = draft.pick(lambda one: idioms.is_a_number(one) and not one.is_dynamic) if draft.is_at_the_top else None
    if not (held and (made := operands.new_variable(draft, small_numbers(draft.rng, *held.type)))):
        return False
    before = draft.add(call_of("tf.Variable.read_value", self=made)) if draft.chance(0.5) else None

    def write(inner: Draft) -> None:
        value = inner.pick(lambda one: one.type == held.type and not one.is_dynamic)
        way = inner.rng.choice(["assign", "assign_add", "assign_sub"])
        inner.add_object(call_of(f"tf.Variable.{way}", value, self=made))

    if draft.chance(0.5):
        write(draft)
    else:
        (loop if draft.chance(0.5) else branch)(draft, write)
    after = draft.add(call_of("tf.Variable.read_value", self=made))
    return bool(after and (not before or draft.add(call_of("tf.math.subtract", after, before))))


_PLAIN = (calls.any_call, calls.favoured_call, idioms.arithmetic, idioms.cast, idioms.layer, idioms.hide_a_size)
_IN_THE_DEEPEST: Weighted[Callable[[Draft], bool]] = Weighted(*_PLAIN)
_IN_A_BLOCK: Weighted[Callable[[Draft], bool]] = Weighted(*_PLAIN, loop, branch, gradient)
