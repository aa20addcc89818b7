"""List every way to break the ties of one valid call.

A *tie* is a number that stands in several places of a call and should agree in all of them. In
`UnsortedSegmentSum(data=ones([3, 2]), segment_ids=[0, 0, 1], num_segments=2)`, the first size of `data` and the length
of `segment_ids` are tied at 3.

A *place* is one size, element or attribute of one argument. A *move* sets one or more places to a new value, for
example "`segment_ids` gets 4 elements, and `data` stays as it is". Whether the kernel then refuses the call tells
whether it enforces the tie. Some moves break no tie: they change a rank, a dtype, a float or a setting.

A stored sweep counts moves by their position in `moves`, so a change to that order needs a higher
`sweep_state.ORDER_OF_MOVES`.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Const, DType, Seq, Tensor, Value
from fuzzcrash.case.slots import Slot, fill, slots, value_at
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.mutate.mutate_case import NAME_OF_AN_AXIS

_MOST_AXES, _MOST_SLOTS, _MOST_PAIRS, _MOST_LISTED = 6, 48, 28, 64
# Exact bounds (see `harness/native/step.c`) check only the first byte of a vector load. Growing a size by this many
# four-byte elements puts the start of at least one load out of bounds.
_PAST_A_VECTOR_LOAD = 17
_FAR_OUT_OF_RANGE = 1000
_HUGE_SHAPES = 3
_LIMITS = (2**31 - 1, -(2**31), 2**32, 2**62)
# _HUGE overflows 32 bits, and its square 64 bits. _VAST overflows 64 bits once it is multiplied by a small size.
_HUGE, _VAST = 2**32 + 1, 2**62
_FLOATS = (math.nan, math.inf, -1e9, 1e9, 0.0, -2.5, 2.5)


class Part(Enum):
    """The part of an argument that a move sets."""

    SIZE = auto()
    ELEMENT = auto()
    EVERY_ELEMENT = auto()
    CONSTANT = auto()
    LENGTH = auto()
    SHAPE = auto()
    AXIS = auto()
    """The argument names the empty axis of the shape that the same move gives to a tensor."""
    DTYPE = auto()
    PYTHON_NUMBER = auto()
    """The argument becomes the first Python integer below a dtype's range."""


class Way(Enum):
    """The direction in which a move takes its value.

    One check in a kernel tends to stop all the moves of an argument that go the same way.
    """

    ZERO = auto()
    SMALLER = auto()
    LARGER = auto()
    NEGATIVE = auto()
    LIMIT = auto()
    LOWER_RANK = auto()
    HIGHER_RANK = auto()
    EMPTY_BUT_HUGE = auto()
    OTHER_DTYPE = auto()
    CONVERSION = auto()
    FLOAT = auto()
    SETTING = auto()


_FIRST_WAYS = (Way.SMALLER, Way.LARGER, Way.NEGATIVE)


class Place(NamedTuple):
    """One part of one argument, such as the size of axis 0 of `data`."""

    slot: Slot
    part: Part
    position: int = 0
    """The index of the axis or the element. For a shape, how many axes of size 1 are put in after the first."""


New = dtypes.Scalar | str | tuple[int, ...]


class Move(NamedTuple):
    """A change that sets all of its places to one new value."""

    places: tuple[Place, ...]
    way: Way
    new: New

    @property
    def kind(self) -> str:
        """A name that is shared by the moves which one check would stop, in any call of the target.

        An example is "LARGER data.SIZE0". Campaigns store these names.
        """
        places = (
            f"{one.slot.name}.{one.part.name}{one.position if one.part is Part.SIZE else ''}" for one in self.places
        )
        return f"{self.way.name} {' '.join(dict.fromkeys(places))}"

    @property
    def name(self) -> str:
        """A name that the same move has in another target. An extreme is part of it, but no size that fits one call."""
        return f"{self.kind} {self.new!r}" if self.way in (Way.LIMIT, Way.EMPTY_BUT_HUGE, Way.FLOAT) else self.kind


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """The tensor with another size on one axis."""
    shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    if math.prod(shape) >= 2**63:  # An earlier move has put huge sizes beside this one, which was zero.
        return tensor
    if len(shape) == 1 and tensor.dtype in dtypes.INTEGERS and 1 < tensor.size <= _MOST_LISTED and size > 1:
        *head, last = values = tensor.listed()
        # Row splits and offsets stay valid in themselves if they stay sorted and keep their ends.
        if len(tensor.values) > 1 and values == sorted(values):  # type: ignore[type-var]
            return tensor.change(shape=shape, values=[*head[: size - 1], *[last] * max(size - len(head), 1)])
    return tensor.change(shape=shape)


def _changed(value: Value | None, place: Place, new: New) -> Value | None:
    """The value with one part set to `new`, or None if the value has no such part."""
    match value, place.part, new:
        case Tensor(), Part.SHAPE, tuple():
            return value.change(shape=(*new[:1], *[1] * place.position, *new[1:]))
        case Tensor(), Part.AXIS, tuple():
            return value.change(shape=[1] * len(value.shape), values=[new.index(0)])
        case Const() | Seq(), Part.AXIS, tuple():
            return Seq((Const(new.index(0)),)) if isinstance(value, Seq) else Const(new.index(0))
        case Tensor(), Part.DTYPE, str():
            return value.change(dtype=new)
        case DType(), Part.DTYPE, str():
            return DType(new)
        case Tensor() | Const(), Part.PYTHON_NUMBER, str():
            return Const(dtypes.INTEGER_RANGES[new][0] - 1)
        case _, _, tuple():
            return None
        case Const(), Part.CONSTANT, _:
            return Const(new)
        case Tensor(), Part.SIZE, int() if place.position < len(value.shape):
            return _resized(value, place.position, new)
        case Tensor(), Part.EVERY_ELEMENT, int() | float():
            return value.change(values=[new])
        case Tensor(), Part.ELEMENT, int() | float() if (
            max(place.position, -place.position - 1) < value.size <= _MOST_LISTED
        ):
            values = value.listed()
            values[place.position] = new
            return value.change(values=values)
        case Seq(), Part.LENGTH, int() if value.items:
            return Seq((value.items + value.items[-1:] * new)[:new], value.is_tuple)
    return None


def apply(case: Case, move: Move) -> Case:
    """The case after a move. A place that an earlier move has taken away is left out."""
    for place in move.places:
        if (changed := _changed(value_at(case, place.slot), place, move.new)) is not None:
            case = fill(case, place.slot, changed)
    return case


def _movable_elements(tensor: Tensor) -> Sequence[int]:
    """The positions of the elements that get moves.

    A longer tensor gets them only at its ends, which is where splits, offsets and sorted indices have their bounds.
    """
    return range(tensor.size) if tensor.size <= 6 else (0, 1, -2, -1) if tensor.size <= _MOST_LISTED else ()


def numbers(case: Case) -> Iterator[tuple[Place, int]]:
    """Yield each size, list length, integer element and integer attribute of a case, with its place."""
    for slot in slots(case)[-_MOST_SLOTS:]:
        match value := slot.value:
            case Tensor():
                yield from ((Place(slot, Part.SIZE, axis), size) for axis, size in enumerate(value.shape[:_MOST_AXES]))
                for index in _movable_elements(value) if value.dtype in dtypes.INTEGERS else ():
                    if isinstance(number := value.values[index % value.size % len(value.values)], int):
                        yield Place(slot, Part.ELEMENT, index), number
            case Const() if type(value.value) is int:
                yield Place(slot, Part.CONSTANT), value.value
            case Seq() if value.items:
                yield Place(slot, Part.LENGTH), len(value.items)


def _way(old: int, new: int) -> Way:
    if abs(new) > _FAR_OUT_OF_RANGE:
        return Way.LIMIT
    return Way.ZERO if not new else Way.NEGATIVE if new < 0 else Way.SMALLER if new < old else Way.LARGER


def move_to(places: Iterable[Place], old: int, new: int) -> Move:
    """The move that sets an integer, which is `old` in all of these places, to `new`."""
    return Move(tuple(places), _way(old, new), new)


def _to_each(places: Sequence[Place], old: int, news: Iterable[int]) -> list[Move]:
    return [move_to(places, old, new) for new in dict.fromkeys(news) if new != old]


def parts_of_a_tie(tie: Sequence[Place]) -> Iterator[tuple[Place, ...]]:
    """Yield the subsets of a tie that a kernel may check against each other and not against the rest, largest first.

    These are the whole tie, its sizes, the sizes on one axis, each of those without one argument, and some pairs.
    """
    sizes = [place for place in tie if place.part is Part.SIZE]

    def from_the_end(place: Place) -> int:
        assert isinstance(place.slot.value, Tensor)
        return len(place.slot.value.shape) - place.position

    wholes = [list(tie), sizes]
    wholes += [[one for one in sizes if one.position == axis] for axis in range(_MOST_AXES)]
    wholes += [[one for one in sizes if from_the_end(one) == axis] for axis in (1, 2)]
    wholes = [whole for whole in wholes if len(whole) > 1]
    yield from map(tuple, wholes)
    for whole in wholes:
        for left_out in dict.fromkeys(place.slot[:2] for place in whole):
            yield tuple(place for place in whole if place.slot[:2] != left_out)
    pairs = [pair for pair in itertools.combinations(tie, 2) if pair[0].slot[:2] != pair[1].slot[:2]]
    yield from pairs[:: math.ceil(len(pairs) / _MOST_PAIRS) or 1]


def _larger_sizes(size: int, places: Sequence[Place]) -> list[int]:
    """The larger values to try for a tied size: 16, or 4 if it stands on several axes of a tensor, and one more.

    Sixteen elements of four bytes fill a tensor's alignment, so a plain guard page catches the first byte past it.
    """
    most_axes = max(Counter(place.slot[:2] for place in places if place.part is Part.SIZE).values(), default=1)
    return [max(16 if most_axes == 1 else 4, size + 1), size + 1]


def _of_ties(found: Sequence[tuple[Place, int]]) -> Iterator[Move]:
    """Yield the moves that change a tied size in several of its places at once."""
    for size in dict.fromkeys(number for place, number in found if place.part is Part.SIZE):
        tie = [place for place, number in found if number == size and place.part is not Part.LENGTH]
        # A stride or an index of 1 is rarely a size.
        tie = tie if size > 1 else [place for place in tie if place.part is Part.SIZE]
        for places in {ascii([(*p.slot[:2], *p[1:]) for p in part]): part for part in parts_of_a_tie(tie)}.values():
            if len(places) > 1:
                yield from _to_each(places, size, [*_larger_sizes(size, places), max(size - 1, 1)])
            if len(places) > 2:
                yield from _to_each(places, size, [0])


def _of_one_number(place: Place, old: int, largest: int, is_own: bool) -> list[Move]:
    """The moves of a single place, which has the value `old`. `largest` is the largest size in the case.

    `is_own` says that the place is in the target's call. An earlier call only makes a handle, and is fuzzed as a target
    of its own, so it gets no extreme number here.
    """
    if place.part is Part.SIZE:
        sizes = [old + 1, max(old - 1, 1), 1, old + _PAST_A_VECTOR_LOAD]
        return _to_each([place], old, [*sizes, 0] if is_own else sizes)
    if place.part is Part.LENGTH:
        return _to_each([place], old, [old + 1, old - 1, 0]) if is_own else []
    near = [old + 1, max(old - 1, 1), largest + 1]
    # Most attributes must fit 32 bits. In a tensor, a size that does is slow, where a larger one fails at once.
    limits = _LIMITS if place.part is Part.CONSTANT else _LIMITS[::-1]
    return _to_each([place], old, [*near, -1, 0, _FAR_OUT_OF_RANGE, -_FAR_OUT_OF_RANGE, *limits] if is_own else near)


def _of_ranks(tensors: Sequence[tuple[Slot, Tensor]]) -> Iterator[Move]:
    """Yield the moves that add or drop axes: in each tensor alone, and in all the tensors of one shape."""
    for shape in dict.fromkeys(tensor.shape for _, tensor in tensors):
        alike = [Place(slot, Part.SHAPE) for slot, tensor in tensors if tensor.shape == shape]
        others = [shape[1:], shape[:-1], (), (math.prod(shape),), (1, *shape), (*shape, 1), (*shape, 2)]
        if not shape:
            others.append((0,))
        groups: list[tuple[Place, ...]] = [(place,) for place in alike]
        if len(alike) > 1:
            groups.append(tuple(alike))
        for places in groups:
            for new in dict.fromkeys(others):
                if len(new) != len(shape):
                    yield Move(places, Way.LOWER_RANK if len(new) < len(shape) else Way.HIGHER_RANK, new)


def _empty_but_huge(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Shapes with a zero beside huge sizes. Such a tensor is free to build, and the kernel still multiplies them."""
    inner = (1,) * max(len(shape) - 2, 0)
    return [(0, *[_HUGE] * max(len(shape) - 1, 2)), (_VAST, *inner, 0), (0, *shape[1:-1], _VAST), (_HUGE, *inner, 0)]


def _of_sizes_that_overflow(tensors: Sequence[tuple[Slot, Tensor]]) -> Iterator[Move]:
    for (one, _), (other, _) in itertools.pairwise(tensors[:2]):
        yield Move((Place(one, Part.SHAPE), Place(other, Part.SHAPE, 1)), Way.EMPTY_BUT_HUGE, (_HUGE, 0))
    for shape in dict.fromkeys(tensor.shape for _, tensor in tensors if tensor.shape):
        alike = [Place(slot, Part.SHAPE) for slot, tensor in tensors if tensor.shape == shape]
        groups = [tuple(alike)]
        if len(alike) > 1:
            groups += [(place,) for place in alike[:2]]
        for places in groups:
            yield from (Move(places, Way.EMPTY_BUT_HUGE, new) for new in _empty_but_huge(shape))


def _of_an_axis(own: Sequence[Slot], tensors: Sequence[tuple[Slot, Tensor]]) -> Iterator[Move]:
    """Yield the moves that take away the one empty axis of a tensor, so that the sizes which are left overflow."""
    axis = next((slot for slot in own if NAME_OF_AN_AXIS.fullmatch(slot.name) and len(slot.path) == 1), None)
    if not (axis and tensors) or tensors[0][0] == axis:
        return
    data, tensor = tensors[0]
    for new in _empty_but_huge(tensor.shape)[:_HUGE_SHAPES]:
        yield Move((Place(data, Part.SHAPE), Place(axis, Part.AXIS)), Way.EMPTY_BUT_HUGE, new)


def _of_dtypes(case: Case) -> Iterator[Move]:
    """Yield the moves to another dtype.

    TensorFlow itself checks that the dtypes of an op's inputs agree, so only those in a list, in an attribute or behind
    a handle are moved.
    """
    for slot in slots(case)[-_MOST_SLOTS:]:
        value = slot.value
        is_untied = slot.call < case.main or len(slot.path) > 1 or getattr(value, "form", "") == "handle"
        old = value.name if isinstance(value, DType) else value.dtype if isinstance(value, Tensor) and is_untied else ""
        for new in ("float64", "int32", "float16") if old in dtypes.DATA else ():
            if new != old:
                yield Move((Place(slot, Part.DTYPE),), Way.OTHER_DTYPE, new)


def _of_conversions(own: Sequence[Slot]) -> Iterator[Move]:
    """Yield the moves that pass a Python integer which the dtype of the other arguments cannot hold.

    These test the Python binding, which converts such a number before any kernel runs.
    """
    floats = [slot for slot in own if isinstance(slot.value, Const) and isinstance(slot.value.value, float)]
    asked = [slot for slot in own if isinstance(slot.value, DType)]
    for dtype in dict.fromkeys(slot.value.dtype for slot in own if isinstance(slot.value, Tensor)) or [""]:
        alike = [slot for slot in own if isinstance(slot.value, Tensor) and slot.value.dtype == dtype]
        numbers = [slot for slot in alike[1:] if isinstance(slot.value, Tensor) and not slot.value.shape] + floats
        typed = [Place(slot, Part.DTYPE) for slot in [*alike, *asked] if slot not in numbers]
        for new in dtypes.INTEGERS if numbers and typed else ():
            yield Move((*typed, *(Place(slot, Part.PYTHON_NUMBER) for slot in numbers)), Way.CONVERSION, new)


def _of_other_values(slot: Slot, target: Target, largest: int) -> Iterator[Move]:
    """Yield the moves of floats, of all the elements of a tensor at once, and of booleans and named choices.

    A float can become an index, as the corner of a box does. A setting chooses another path through the kernel.
    """
    value, param = slot.value, target.param(slot.name)
    if isinstance(value, Tensor) and value.dtype in dtypes.FLOATS and value.size:
        yield from (Move((Place(slot, Part.EVERY_ELEMENT),), Way.FLOAT, new) for new in _FLOATS[:4])
        for index in (0, -1) if value.size > 1 else (0,):
            yield from (Move((Place(slot, Part.ELEMENT, index),), Way.FLOAT, new) for new in _FLOATS[4:])
    elif isinstance(value, Tensor) and value.dtype in dtypes.INTEGERS and value.size > 1:
        yield from _to_each([Place(slot, Part.EVERY_ELEMENT)], 1, [0, -1, largest, _FAR_OUT_OF_RANGE, _LIMITS[0]])
    elif isinstance(value, Const) and isinstance(value.value, float):
        yield from (Move((Place(slot, Part.CONSTANT),), Way.FLOAT, new) for new in _FLOATS)
    elif isinstance(value, Const) and isinstance(value.value, bool):
        yield Move((Place(slot, Part.CONSTANT),), Way.SETTING, not value.value)
    elif isinstance(value, Const) and param:
        yield from (
            Move((Place(slot, Part.CONSTANT),), Way.SETTING, new) for new in param.choices if new != value.value
        )


def moves(case: Case, target: Target) -> list[Move]:
    """All the moves of a call, always in one order.

    One of each kind comes before the second of any, so that a short visit meets every check. Within a round, those
    that most often reach memory come first.
    """
    found, main = list(numbers(case)), case.main
    own = [slot for slot in slots(case)[-_MOST_SLOTS:] if slot.call >= main]
    tensors = [(slot, slot.value) for slot in own if isinstance(slot.value, Tensor)]
    largest = max((number for place, number in found if place.part is Part.SIZE), default=1)
    alone = [move for place, old in found for move in _of_one_number(place, old, largest, place.slot.call >= main)]
    every = [
        *alone,
        *_of_ties(found),
        *_of_ranks(tensors),
        *_of_sizes_that_overflow(tensors),
        *_of_an_axis(own, tensors),
        *_of_dtypes(case),
        *(move for slot in own for move in _of_other_values(slot, target, largest)),
    ]
    so_far: Counter[str] = Counter()

    def priority(move: Move) -> tuple[bool, bool]:
        so_far[kind := move.kind] += 1
        is_repeat = so_far[kind] > (_HUGE_SHAPES if move.way is Way.EMPTY_BUT_HUGE else 1)
        return is_repeat, move.way not in _FIRST_WAYS

    # All ops share one binding, so its faults are left to long visits.
    return [*sorted(every, key=priority), *_of_conversions(own)]
