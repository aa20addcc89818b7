"""Scrub a case: put filler in the place of all data that its fault does not need. No shape and no length changes."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fuzzcrash.case.dtypes import Scalar
from fuzzcrash.case.model import Case, Tensor
from fuzzcrash.case.private_data import FILLER, is_plain
from fuzzcrash.case.slots import fill, slots

_MOST_RANGES_OF_A_TENSOR = 400


def _length(values: Sequence[Scalar]) -> int:
    """How many parts of a tensor can be replaced one by one: its numbers, or the bytes of its strings."""
    return sum(len(value) if isinstance(value, bytes) else 1 for value in values)


def _filled(tensor: Tensor, start: int, end: int, number: int) -> Tensor:
    """The tensor with filler in a range of its parts. A plain number stays."""
    values, at = list[Scalar](), 0
    for value in tensor.values:
        if isinstance(value, bytes):
            low, high = (min(max(edge - at, 0), len(value)) for edge in (start, end))
            values.append(value[:low] + (FILLER if number else b"\0") * (high - low) + value[high:])
        else:
            values.append(number if start <= at < end and not is_plain(value) else value)
        at += _length([value])
    return tensor.change(values=values)


def _scrubbed_tensor(tensor: Tensor, stand_ins: Sequence[Tensor], holds: Callable[[Tensor], object]) -> Tensor:
    """Try to replace all of it, and then each half of a range that would not go, the longest ranges first."""
    whole = [] if tensor.dtype == "string" else [tensor.change(values=[number]) for number in (1, 0)]
    if tensor in whole or all(isinstance(value, bytes) and is_plain(value) for value in tensor.values):
        return tensor
    whole += [_filled(tensor, 0, _length(tensor.values), 1), *(tensor.change(values=one.values) for one in stand_ins)]
    if cleaner := next((one for one in whole if one != tensor and holds(one)), None):
        return cleaner
    ranges, tries = deque([(0, _length(tensor.values))]), itertools.count()
    while ranges and next(tries) < _MOST_RANGES_OF_A_TENSOR:
        start, end = ranges.popleft()
        options = [one for number in (1, 0) if (one := _filled(tensor, start, end, number)) != tensor]
        if cleaner := next(filter(holds, options), None):
            tensor = cleaner
        elif options and end - start > 1:
            ranges += [(start, (start + end) // 2), ((start + end) // 2, end)]
    return tensor


def scrubbed(case: Case, holds: Callable[[Case], object], stand_ins: Mapping[str, Sequence[Tensor]]) -> Case:
    """The case with as much filler as `holds` accepts. `stand_ins` has harmless strings for arguments with a format."""
    # One step is enough for most faults, which lie in shapes and small integers.
    blank = case.map(lambda one: _filled(one, 0, _length(one.values), 1) if isinstance(one, Tensor) else one)
    if blank != case and holds(blank):
        case = blank
    elif blank.before != case.before and holds(replace(case, before=blank.before)):
        case = replace(case, before=blank.before)
    for slot in slots(case):
        if isinstance(slot.value, Tensor):
            options = stand_ins.get(slot.name, ())
            cleaner = _scrubbed_tensor(slot.value, options, lambda one: holds(fill(case, slot, one)))  # noqa: B023
            case = fill(case, slot, cleaner)
    return case
