"""Where the other operands of a call come from: the values at hand, constants, inputs, variables and masks."""

from collections.abc import Sequence

from fuzzcrash.case import programs
from fuzzcrash.case.model import DType, Local, Tensor, Value, tensor
from fuzzcrash.generate.programs.draft import Draft, Held, call_of, small_numbers
from fuzzcrash.generate.weights import WEIGHTS

_MOST_COUNTED = 12


def new_variable(draft: Draft, value: Tensor) -> Local | None:
    return draft.add_object(call_of(programs.VARIABLE, initial_value=value.change(form="tensor")))


def masked(draft: Draft, value: Tensor, axis: int) -> Held | None:
    """These values, in a tensor whose size on one axis a compiler cannot know."""
    padded, mask = programs.with_rows_to_mask(value, axis, draft.padding)
    fed = draft.feed(padded, is_data=False), draft.feed(mask, is_data=False)
    return draft.aside(call_of(programs.MASK, tensor=fed[0], mask=fed[1], axis=axis), hides=True)


def with_a_hidden_size(draft: Draft, held: Held) -> Held | None:
    """Mask some rows of a tensor at hand. Unless other operands are to match it, those kept are not only the first."""
    shape, rng = held.value.shape, draft.rng
    if not shape:
        return None
    axis = rng.choice([axis for axis, size in enumerate(shape) if size > 1] or range(len(shape)))
    kept, is_free = [row < max(shape[axis] - draft.padding, 1) for row in range(shape[axis])], draft.chance(0.4)
    mask = draft.feed(tensor("bool", [len(kept)], rng.sample(kept, len(kept)) if is_free else kept), is_free)
    if result := draft.add(call_of(programs.MASK, tensor=held, mask=mask, axis=axis), hides=True):
        draft.hidden_axes[result.value.shape] = axis
    return result


def operand(draft: Draft, value: Tensor, is_data: bool = True) -> Value:
    """An operand with these values: a constant, an input or a variable. One that `is_data` may be any of its type."""
    if draft.folds:
        return value
    alike = [one for one in draft.held if one.type == (value.dtype, value.shape)]
    if is_data and alike and draft.chance(WEIGHTS.operand_at_hand):
        return draft.rng.choice(alike).local
    if draft.chance(WEIGHTS.fed_operand):
        return draft.feed(value, is_data).local
    if draft.is_at_the_top and value.dtype == "float32" and draft.chance(WEIGHTS.variable_operand):
        return new_variable(draft, value) or value
    return value


def data(draft: Draft, dtype: str, shape: Sequence[int]) -> Value:
    """Any operand of a type."""
    return operand(draft, small_numbers(draft.rng, dtype, shape, draft.chance(WEIGHTS.uniform_constant)))


def beside(draft: Draft, first: Held, value: Tensor, is_data: bool) -> Value:
    """An operand to go with `first`. If a size of that is hidden, one that it shares with this is often hidden too."""
    shared = [axis for axis, size in enumerate(value.shape) if size in first.value.shape]
    if first.is_dynamic and shared and draft.chance(0.75):
        if is_data and first.type == (value.dtype, value.shape) and draft.chance(0.6):
            return draft.rng.choice(
                [one for one in draft.held if one.is_dynamic and one.type == first.type] or [first]
            ).local
        axis = draft.hidden_axes.get(value.shape, shared[0]) % len(value.shape)
        if hidden := masked(draft, value, axis):
            return hidden.local
    return operand(draft, value, is_data)


def count(draft: Draft, number: int, dtype: str) -> Held | None:
    """A small number, as the size of something that depends on data."""
    kept = masked(draft, tensor("int32", [number], [1]), 0) if 0 <= number <= _MOST_COUNTED else None
    return kept and draft.aside(call_of("tf.size", kept, out_type=DType(dtype)), hides=True)


def computed(draft: Draft, value: Tensor) -> Held | None:
    """A few integers, such as a shape or a size, of which one at least is known only as the program runs."""
    numbers = [int(item) for item in value.listed() if isinstance(item, int)]
    if value.dtype not in ("int32", "int64") or len(value.shape) > 1 or not numbers:
        return None
    if not value.shape:
        return count(draft, numbers[0], value.dtype)
    if like := draft.pick(lambda one: list(one.value.shape) == numbers):
        return draft.aside(call_of("tf.shape", like, out_type=DType(value.dtype)), hides=like.is_dynamic)
    at = draft.rng.randrange(len(numbers))
    counted = count(draft, numbers[at], value.dtype)
    items = [counted if index == at else tensor(value.dtype, [], [number]) for index, number in enumerate(numbers)]
    return counted and draft.aside(call_of("tf.stack", items), hides=True)
