"""Fit a valid call from the corpus to a tensor at hand.

The tensor takes the place of one argument. What was tied to that argument in the valid call follows it: equal sizes and
dtypes, a list with one item for each axis, a permutation of the axes, and a shape with as many elements. The rules only
guess, and eager mode decides.
"""

import math
import re
from collections.abc import Sequence
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Call, Case, Const, DType, Seq, Tensor, Value, lift, tensor
from fuzzcrash.case.slots import Slot
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.mutate.mutate_case import NAME_OF_AN_AXIS
from fuzzcrash.generate.programs.vocabulary import is_robust
from fuzzcrash.generate.weights import WEIGHTS, chance

_NAME_OF_A_SHAPE = re.compile("shape|dims")
_NAME_OF_INDICES = re.compile("ind(ices|ex)|ids|labels|targets")
_NAME_OF_INTEGERS = re.compile(
    r"ind(ices|ex)|ids|shape|size|dims?$|axis|axes|perm|pad|begin|^end|strides|multiples|num_|^k$|splits|depth|crops|len"
)
_HOUSEKEEPING = re.compile("name|format|use_|dtype|policy|grad_")


def is_data(slot: Slot, first: Tensor) -> bool:
    """Whether an argument is a tensor to compute with, and not one of sizes or indices."""
    if not isinstance(value := slot.value, Tensor):
        return False
    return value.dtype not in dtypes.INTEGERS or (
        value.dtype == first.dtype and not _NAME_OF_INTEGERS.search(slot.name)
    )


def factors(rng: Random, size: int, rank: int) -> list[int]:
    """A shape of this rank with `size` elements."""
    shape, left = [1] * rank, size
    for prime in range(2, size + 1) if rank else ():
        while left % prime == 0:
            shape[rng.randrange(rank)] *= prime
            left //= prime
    return [0, *shape[1:]] if rank and not size else shape


def _integers(value: Value) -> Tensor | None:
    """An argument as a tensor, if it is an integer, a list of them, or a list of such lists."""
    if isinstance(value, Tensor):
        return value if value.dtype in dtypes.INTEGERS else None
    if isinstance(value, Const):
        return Tensor("int32", (), (value.value,)) if type(value.value) is int else None
    rows = list(map(_integers, value.items)) if isinstance(value, Seq) else []
    if not rows or any(isinstance(item, Tensor) for item in getattr(value, "items", ())):
        return None
    if not all(row and rows[0] and row.shape == rows[0].shape for row in rows):
        return None
    numbers = [number for row in filter(None, rows) for number in row.listed()]
    return Tensor("int32", (len(rows), *(rows[0].shape if rows[0] else ())), tuple(numbers))


def _in_the_form_of(old: Value, shape: Sequence[int], numbers: Sequence[int]) -> Value:
    if isinstance(old, Tensor):
        return tensor(old.dtype, shape, numbers, old.form)
    if not shape:
        return Const(numbers[0])
    step = len(numbers) // shape[0] if shape[0] else 0
    return lift([_in_the_form_of(old, shape[1:], numbers[row * step : (row + 1) * step]) for row in range(shape[0])])


class Fitting:
    """One attempt to carry a call over from the tensor `old` to the tensor `new`."""

    def __init__(self, old: Tensor, new: Tensor, rng: Random, is_bold: bool = True) -> None:
        """Unless it `is_bold`, it makes no number zero or negative."""
        self._old, self._new, self._rng, self._is_bold = old, new, rng, is_bold
        self._pairs = list(zip(old.shape[::-1], new.shape[::-1], strict=False))
        """The old and the new size of each axis, last first."""
        self._varies = chance(rng, 0.6)
        self._others: dict[int, int] = {}

    def _size(self, size: int) -> int:
        """The new value of a size. One that is not tied to the tensor may change too, alike in all its places."""
        if tied := [new for old, new in self._pairs if old == size]:
            return self._rng.choice(tied if size > 1 else [1, *tied])
        if size not in self._others:
            is_changed = self._varies and chance(
                self._rng, WEIGHTS.free_size if self._is_bold else WEIGHTS.nudged_argument
            )
            self._others[size] = self._rng.choice([1, 2, 3]) if is_changed else size
        return self._others[size]

    def _shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        old, new, rank = self._old.shape, self._new.shape, len(shape)
        if shape == old and not (len(set(old)) == 1 < rank and chance(self._rng, 0.25)):
            return new
        ends = [new[-rank:]] if rank and shape == old[-rank:] else []
        ends += [new[:rank]] if shape == old[:rank] else []
        if ends and shape != old:
            return self._rng.choice(ends)
        if rank == len(old) == len(new) and chance(self._rng, 0.5):
            return [
                mine if size == theirs else self._size(size) for size, theirs, mine in zip(shape, old, new, strict=True)
            ]
        return list(map(self._size, shape))

    def _nudged(self, number: int, size: int) -> int:
        if not (self._varies and chance(self._rng, 2 * WEIGHTS.nudged_argument)):
            return number
        new = self._rng.choice([0, 1, 1, 2, -1, number + 1, number - 1, size, size - 1])
        return new if self._is_bold or new > 0 else number

    def _axes(self, shape: tuple[int, ...]) -> tuple[Sequence[int], list[int]]:
        rng, rank = self._rng, len(self._new.shape)
        if not shape:
            return (), [rng.randrange(rank + 1) if chance(rng, 0.15) or not rank else rng.randrange(-rank, rank)]
        axes = rng.sample(range(rank), rng.randint(min(1, rank) if chance(rng, 0.9) else 0, rank))
        return (len(axes),), [axis - rank * chance(rng, 0.2) for axis in axes]

    def _for_each_axis(self, shape: tuple[int, ...], numbers: list[int]) -> tuple[Sequence[int], list[int]]:
        old, new, width, fitted = self._old.shape, self._new.shape, math.prod(shape[1:]), []
        for axis, size in enumerate(new):
            source = axis if len(old) == len(new) else self._rng.randrange(len(old))
            for number in numbers[source * width : (source + 1) * width]:
                is_tied = number == old[source] and (number > 1 or chance(self._rng, 0.3))
                fitted.append(self._nudged(size if is_tied else min(number, size), size))
        return (len(new), *shape[1:]), fitted

    def _numbers(self, name: str, shape: tuple[int, ...], numbers: list[int]) -> tuple[Sequence[int], list[int]]:
        rng, old, new, rank = self._rng, self._old, self._new, len(self._new.shape)
        is_identity = chance(rng, WEIGHTS.identity_argument)
        if NAME_OF_AN_AXIS.fullmatch(name) and len(shape) < 2 and name != "squeeze_dims":
            return self._axes(shape)
        if shape == (len(old.shape),) and sorted(numbers) == list(range(len(numbers))) and "perm" in name:
            return (rank,), list(range(rank)) if is_identity else rng.sample(range(rank), rank)
        if len(shape) == 1 and _NAME_OF_A_SHAPE.search(name) and (math.prod(numbers) == old.size or -1 in numbers):
            sizes = list(new.shape) if is_identity else factors(rng, new.size, rng.randint(1, 4))
            if sizes and chance(rng, 0.5):
                sizes[rng.randrange(len(sizes))] = -1
            return (len(sizes),), sizes
        if len(shape) == 1 and _NAME_OF_A_SHAPE.search(name) and chance(rng, 0.5):
            sizes = [*rng.choice([[], [1], [2]]), *(rng.choice([1, 3]) if size == 1 else size for size in new.shape)]
            return (len(sizes),), sizes
        if (
            _NAME_OF_INDICES.search(name)
            and old.shape
            and new.size
            and 0 <= min(numbers) <= max(numbers) < max(old.shape)
        ):
            sizes = list(self._shape(shape))
            drawn = [rng.randrange(min(new.shape or [1]) if chance(rng, 0.7) else 3) for _ in range(math.prod(sizes))]
            return sizes, sorted(drawn) if numbers == sorted(numbers) and len(shape) == 1 else drawn
        if shape[:1] == (len(old.shape),) and old.shape:
            return self._for_each_axis(shape, numbers)
        largest = max(new.shape, default=1)
        return shape, [self._nudged(self._size(n) if n > 1 and n in old.shape else n, largest) for n in numbers]

    def argument(self, name: str, value: Value) -> Value:
        """What an argument other than the tensor itself becomes."""
        old, new = self._old, self._new
        if isinstance(value, Tensor) and is_data(Slot(0, (), name, value), old):
            return value.change(new.dtype if value.dtype == old.dtype else None, self._shape(value.shape))
        if (integers := _integers(value)) and integers.size:
            numbers = [number for number in integers.listed() if isinstance(number, int)]
            return _in_the_form_of(value, *self._numbers(name, integers.shape, numbers))
        if isinstance(value, Seq):
            return Seq(tuple(self.argument(name, item) for item in value.items), value.is_tuple)
        return DType(new.dtype) if value == DType(old.dtype) else value

    def calls(self, template: Case) -> Case:
        return template.with_calls(
            Call(call.api, tuple((name, self.argument(name, value)) for name, value in call.args), call.void)
            for call in template.calls
        )


def with_another_setting(case: Case, target: Target, rng: Random) -> Case:
    """The case with a flag, a choice or a small number of its target's call set anew."""
    call, options = case.calls[case.main], list[tuple[str, Sequence[Value]]]()
    numbers = (0, 1, 2, -1, 0.5) if is_robust(target) else (1, 2)
    for param in (one for one in target.params if not (one.positional or _HOUSEKEEPING.search(one.name))):
        now = call.get(param.name) or param.default
        if param.kind == "type" and param.dtypes:
            options.append((param.name, [DType(name) for name in param.dtypes[:8]]))
        elif isinstance(now, Const) and isinstance(now.value, bool):
            options.append((param.name, [Const(not now.value)]))
        elif isinstance(now, Const) and isinstance(now.value, str) and param.choices:
            options.append((param.name, [Const(choice) for choice in param.choices if choice != "EXPLICIT"]))
        elif isinstance(now, Const) and isinstance(now.value, int | float):
            options.append((param.name, [Const(type(now.value)(number)) for number in numbers]))
        elif now is None and NAME_OF_AN_AXIS.fullmatch(param.name):
            options.append((param.name, [Const(0), Const(-1), Const(1)]))
    if not options:
        return case
    name, values = rng.choice(options)
    return case.with_call(case.main, call.put(name, rng.choice(values)))
