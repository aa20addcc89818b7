"""The steps that make a case smaller. A pass is a function that yields candidates, boldest first."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fuzzcrash.case import dtypes, expressions
from fuzzcrash.case.config import MODES
from fuzzcrash.case.model import FORMS, Case, Const, DeepList, Dict, DType, Seq, Tensor, Value, renumber, select_calls
from fuzzcrash.case.slots import fill, slots

Size = tuple[int, ...]
_BITS_OF_A_PLAIN_NUMBER = 17
_LONG_HISTORY, _LONGEST_SHAPE, _LONGEST_UNIFORM_LIST = 16, 5, 8


def _weight(value: object) -> int:
    """How far a value is from the simplest, which is 0. Round numbers weigh less than their neighbours."""
    if isinstance(value, bytes | str):
        return len(value)
    if isinstance(value, complex):
        return _weight(value.real) + _weight(value.imag)
    if isinstance(value, float):
        return 9000 if not math.isfinite(value) else _weight(int(value)) + 3 * (value != int(value))
    if isinstance(value, int):
        return 4 * abs(value).bit_length() + min(abs(value).bit_count(), 3) + (value < 0)
    return 0


def size(case: Case) -> Size:
    """The measure that each step of shrinking must lower. Its earlier parts count for more."""
    cases = [*case.before, case]
    values = [part for one in cases for part in one.values()]
    tensors = [value for value in values if isinstance(value, Tensor)]
    scalars = [value.value for value in values if isinstance(value, Const)] + [v for t in tensors for v in t.values]
    scalars += [value.depth for value in values if isinstance(value, DeepList)]
    types = [t.dtype for t in tensors] + [value.name for value in values if isinstance(value, DType)]
    return (
        sum(len(one.calls) + sum(call.api == "predict" for call in one.calls) for one in cases),
        sum(MODES.index(one.config.mode) + len(MODES) * bool(one.side) for one in cases),
        len(values) + sum(1 + (type(value.item.value) is not int) for value in values if isinstance(value, DeepList)),
        sum(len(t.shape) for t in tensors),
        sum(_weight(extent) if extent else 6 for t in tensors for extent in t.shape),
        sum(map(dtypes.ALL.index, types)),
        len(scalars),
        sum(map(_weight, scalars)),
        sum(FORMS.index(t.form) for t in tensors),
    )


def _simpler_scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, bytes | str):
        yield from (value[:0], value[:1], value[: len(value) // 2], value[len(value) // 2 :], value[:-1], value[1:])
    elif isinstance(value, bool):
        yield False
    elif isinstance(value, int) and value:
        sign, bits = (1 if value > 0 else -1), abs(value).bit_length()
        yield from (0, 1, sign, 2 * sign, *(sign * 2**power for power in (8, 16, 31, 32, bits // 2)))
        # Only small numbers go down by little. A huge one would end at a limit that another process may not share.
        if bits <= _BITS_OF_A_PLAIN_NUMBER:
            yield from (sign * 2 ** (bits - 1), sign * (abs(value) // 2), value - sign)
        elif abs(value).bit_count() < bits:
            yield sign * 2 ** (bits - 1)
    elif isinstance(value, float | complex):
        yield from map(type(value), (0, 1, -1))


def drop_axes(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the tensor with half of its axes removed, then with each one, leading axes first."""
    shape = tensor.shape
    for kept in (), shape[: len(shape) // 2], shape[: len(shape) * 7 // 8]:
        yield tensor.change(shape=kept)
    for axis in range(min(len(shape), 8)):
        yield tensor.change(shape=shape[:axis] + shape[axis + 1 :])


def lower_sizes(tensor: Tensor) -> Iterator[Tensor]:
    shape = tensor.shape
    yield tensor.change(shape=[min(extent, 1) for extent in shape])
    for axis in range(min(len(shape), 8)):
        for extent in dict.fromkeys([1, *filter(None, _simpler_scalars(shape[axis]))]):
            yield tensor.change(shape=(*shape[:axis], extent, *shape[axis + 1 :]))


def simplify_values(tensor: Tensor) -> Iterator[Tensor]:
    values = tensor.values
    for fewer in [0], [1], values[:1], values[-1:], values[: len(values) // 2]:
        yield tensor.change(values=fewer)
    for index, value in enumerate(values[:16]):
        for simpler in _simpler_scalars(value):
            yield tensor.change(values=(*values[:index], simpler, *values[index + 1 :]))


def simplify_dtype(tensor: Tensor) -> Iterator[Tensor]:
    for dtype in dtypes.DATA[:4]:
        yield tensor.change(dtype=dtype)


def simplify_form(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.form not in ("handle", "ref"):
        yield tensor.change(form="tensor")
    # A list has no dtype of its own, and one that held another dtype would not say what it was.
    if (
        expressions.fits_a_list(tensor)
        and 0 < tensor.size <= (_LONGEST_UNIFORM_LIST if len(tensor.values) == 1 else tensor.size)
        and tensor.dtype in ("float32", "int32", "int64", "bool", "string")
    ):
        yield tensor.change(form="list")


def simplify_other_values(value: Value) -> Iterator[Value]:
    if isinstance(value, Const):
        yield from map(Const, _simpler_scalars(value.value))
    elif isinstance(value, DType):
        yield from map(DType, dtypes.DATA[:3])
    elif isinstance(value, Seq):
        items = value.items
        fewer = [(), items[: len(items) // 2], *(items[:at] + items[at + 1 :] for at in range(min(len(items), 8)))]
        yield from (Seq(kept, value.is_tuple) for kept in fewer)
    elif isinstance(value, Dict):
        yield from map(value.without, range(min(len(value.items), 8)))
    elif isinstance(value, DeepList):
        yield value.item
        yield DeepList(value.depth)
        yield from (DeepList(depth, value.item) for depth in _simpler_scalars(value.depth))


def drop_earlier_cases(case: Case) -> Iterator[Case]:
    """Drop or shrink the cases that run first. Many are only dropped, as shrinking each would take hours."""
    half = len(case.before) // 2
    yield from (replace(case, before=kept) for kept in (case.before[:half], case.before[half:]))
    for index, earlier in enumerate(case.before):
        yield replace(case, before=case.before[:index] + case.before[index + 1 :])
        for smaller in candidates(earlier) if len(case.before) <= _LONG_HISTORY else ():
            yield replace(case, before=(*case.before[:index], smaller, *case.before[index + 1 :]))


def drop_calls(case: Case) -> Iterator[Case]:
    """Keep one call and what it needs; drop one call; or let the users of a call have its input instead."""
    positions = range(len(case.calls))
    for index in positions:
        yield select_calls(case, [index])
    for index, call in enumerate(case.calls):
        others = [other for other in positions if other != index]
        if others:
            yield select_calls(case, others)
        for needed in call.needs():
            moved = {index: needed}
            bypassed = [renumber(other, lambda at, moved=moved: moved.get(at, at)) for other in case.calls]  # type: ignore[misc]
            yield select_calls(case.with_calls(bypassed), others)
        if call.api == "predict":
            yield case.with_call(index, replace(call, api="call"))


def simplify_mode(case: Case) -> Iterator[Case]:
    for mode in MODES:
        yield replace(case, config=replace(case.process, mode=mode), side="")


def drop_arguments(case: Case) -> Iterator[Case]:
    for position, call in enumerate(case.calls):
        for index, (name, _) in enumerate(call.args):
            if name != "self" and (call.api, name) != ("loop", "maximum_iterations"):  # Without it, any loop hangs.
                yield case.with_call(position, replace(call, args=call.args[:index] + call.args[index + 1 :]))


def unwrap(case: Case) -> Iterator[Case]:
    """Put an item of a dict or a tuple in the place of the whole."""
    for slot in slots(case):
        if isinstance(slot.value, Dict) or (isinstance(slot.value, Seq) and slot.value.is_tuple):
            yield from (fill(case, slot, item) for item in slot.value.items[:4] if not isinstance(item, Const))


def _changed(case: Case, change: Callable[[Tensor], Tensor]) -> Case:
    """The case with a change made to each tensor of its own calls."""
    return case.with_calls(call.map(lambda one: change(one) if isinstance(one, Tensor) else one) for call in case.calls)


def _halved(size: int) -> int:
    """Half of a size, rounded up. A huge one loses half of its digits, for the reason in `_simpler_scalars`."""
    return -(-size // 2) if size.bit_length() <= _BITS_OF_A_PLAIN_NUMBER else 2 ** (size.bit_length() // 2)


Resize = Callable[[int, int], int]
"""Gives the new size for an old one and its axis, where the last axis is 1."""


def _resized(case: Case, resize: Resize, with_shapes: bool) -> Case:
    """The case with other sizes. `with_shapes` also changes short lists of integers, which often hold a shape."""

    def each(sizes: Sequence[Any]) -> list[int]:
        return [resize(size, len(sizes) - at) for at, size in enumerate(sizes)]

    def visit(value: Value) -> Value:
        if isinstance(value, Seq) and with_shapes and len(value.items) <= _LONGEST_SHAPE:
            numbers = [item.value for item in value.items if isinstance(item, Const) and type(item.value) is int]
            is_a_shape = len(numbers) == len(value.items) and all(numbers)
            return Seq(tuple(map(Const, each(numbers))), value.is_tuple) if is_a_shape else value
        if not isinstance(value, Tensor):
            return value
        is_a_vector = value.dtype in dtypes.INTEGERS and len(value.shape) == 1 and value.size <= _LONGEST_SHAPE
        if with_shapes and is_a_vector and all(value.values):
            return value.change(values=each(value.listed()))
        return value.change(shape=each(value.shape))

    return case.with_calls(call.map(visit) for call in case.calls)


def _replacing(old: int, new: int, axis: int) -> Resize:
    """A Resize that replaces one size on one axis, or on every axis if `axis` is 0."""
    return lambda size, at: new if size == old and axis in (0, at) else size


def _reshaped(case: Case, old: tuple[int, ...], new: tuple[int, ...]) -> Case:
    return _changed(case, lambda t: t.change(shape=new) if t.shape == old else t)


def shrink_all_at_once(case: Case) -> Iterator[Case]:
    """Simplify the values or the sizes of all tensors in one step, which saves a try for each of them."""
    for number in 0, 1:
        yield _changed(case, lambda t, fill=number: t.change(values=[fill]) if t.dtype in dtypes.FLOATS else t)  # type: ignore[misc]
    resizes: list[Resize] = [lambda size, _: min(size, 1), lambda size, _: min(size, 2), lambda size, _: _halved(size)]
    # Sizes that differ may be the bug, so one step keeps their order and makes each as small as that allows.
    sizes = sorted({size for value in case.values() if isinstance(value, Tensor) for size in value.shape if size})
    resizes.insert(1, lambda size, _: sizes.index(size) + 1 if size in sizes else size)
    yield from (_resized(case, resize, with_shapes) for resize in resizes for with_shapes in (True, False))


def simplify_all_forms(case: Case) -> Iterator[Case]:
    yield _changed(case, lambda tensor: [tensor, *simplify_form(tensor)][-1])


def shrink_together(case: Case) -> Iterator[Case]:
    """Change a dtype, a shape or a size wherever it occurs, since tensors that must agree can only shrink together."""
    tensors = [slot.value for slot in slots(case) if isinstance(slot.value, Tensor)]
    for dtype in dict.fromkeys(t.dtype for t in tensors):
        yield from (case.retyped({dtype: simpler}) for simpler in dtypes.DATA[:4])
    shapes = [t.shape for t in tensors]
    for shape in dict.fromkeys(shape for shape in shapes if shapes.count(shape) > 1):
        example = Tensor("float32", shape, (1.0,))
        yield from (_reshaped(case, shape, t.shape) for t in (*drop_axes(example), *lower_sizes(example)))
    on_an_axis = {(size, at) for shape in shapes for at, size in enumerate(shape[::-1][:_LONGEST_SHAPE], 1)}
    everywhere = sorted({(size, 0) for shape in shapes for size in shape}, reverse=True)
    for size, axis in [*everywhere, *sorted(on_an_axis, reverse=True)]:
        for lower, with_shapes in itertools.product(dict.fromkeys([1, 2, _halved(size - 1)]), (True, False)):
            if 0 < lower < size:
                yield _resized(case, _replacing(size, lower, axis), with_shapes)


def _each(shrink: Callable[[Value], Iterable[Value]]) -> Callable[[Case], Iterator[Case]]:
    return lambda case: (fill(case, slot, value) for slot in slots(case) for value in shrink(slot.value))


def _each_tensor(*steps: Callable[[Tensor], Iterator[Tensor]]) -> Callable[[Case], Iterator[Case]]:
    return _each(lambda value: (one for step in steps for one in step(value)) if isinstance(value, Tensor) else ())


shrink_shapes = _each_tensor(drop_axes, lower_sizes)
PASSES = (
    drop_earlier_cases,
    drop_calls,
    simplify_mode,
    shrink_all_at_once,
    drop_arguments,
    unwrap,
    shrink_together,
    shrink_shapes,
    _each(simplify_other_values),
    _each_tensor(simplify_values),
    simplify_all_forms,
    _each_tensor(simplify_form, simplify_dtype),
)
"""The passes that can remove the most come first."""


def candidates(case: Case) -> Iterator[Case]:
    """Every case that is one step smaller. One may come twice."""
    limit = size(case)
    return (smaller for step in PASSES for smaller in step(case) if size(smaller) < limit)
