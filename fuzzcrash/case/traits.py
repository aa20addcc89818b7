"""What can be told of a case without running it, and the same case in another form or mode."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Call, Case, Const, DType, Seq, Tensor, Value, select_calls, walk

_LITTLE, _LARGE = 16, 1 << 12


def _value_traits(name: str, value: Value) -> list[str]:
    if isinstance(value, Seq):
        return [f"{name} has {len(value.items)}", *(t for item in value.items[:5] for t in _value_traits(name, item))]
    if isinstance(value, DType):
        return [f"{name} is {value.name}"]
    numbers: Sequence[object] = ()
    traits = []
    if isinstance(value, Const):
        numbers = [value.value]
        traits = [f"{name} is {value.value!r:.16}"] if isinstance(value.value, str | bool | None) else []
    elif isinstance(value, Tensor):
        numbers = value.values[:8]
        traits = [f"{name} rank {len(value.shape)}", f"{name} is {value.dtype} {value.form}"]
        # Each axis is a trait of its own, so that steering clear of one check does not hide the check on the next.
        odd = [(axis, size) for axis, size in enumerate(value.shape[:6]) if not 0 < size <= 32]
        traits += [f"{name} {axis} {'vast!' if size else 'empty!'}" for axis, size in odd]
        traits += [f"{name} deep!"] * (len(value.shape) > 6)
    for position, number in enumerate(numbers):
        if isinstance(number, int | float) and not 0 < number < _LARGE:
            kind = "zero" if number == 0 else "negative" if -4 < number < 0 else "huge!" if number > 0 else "far!"
            traits.append(f"{name} {position} {kind if number == number else 'nan!'}")
    return traits


def traits(case: Case) -> set[str]:
    """A rough description of each argument. Those that end in "!" are not ordinary."""
    args = [(f"{position}{name}", value) for position, call in enumerate(case.calls) for name, value in call.args]
    found = {trait for name, value in args for trait in _value_traits(name, value)}
    # A crash on dtypes that disagree shows in no single argument.
    types = [getattr(part, "dtype", None) or getattr(part, "name", "") for _, value in args for part in walk(value)]
    return found | {"dtypes " + " ".join(dict.fromkeys(types))}


def is_ordinary(case: Case) -> bool:
    return not any(trait.endswith("!") for trait in traits(case))


def asks_for_much(case: Case) -> bool:
    """Whether a case that is slow may simply have been told to do a lot. A few sizes multiply to any amount."""
    parts = list(case.values())
    numbers = [part.value for part in parts if isinstance(part, Const)]
    numbers += [n for part in parts if isinstance(part, Tensor) for n in (*part.values, *part.shape, len(part.shape))]
    return any(isinstance(number, int | float) and abs(number) > _LITTLE for number in numbers)


def in_form(case: Case, form: str, instead_of: Sequence[str] = ("tensor",)) -> Case:
    def change(value: Value) -> Value:
        return replace(value, form=form) if isinstance(value, Tensor) and value.form in instead_of else value

    return case.with_calls(call.map(change) for call in case.calls)


def in_mode(case: Case, mode: str) -> Case:
    """The case as a mode can run it. Only eager code can iterate a dataset or call `predict`."""
    if mode != "eager" and case.calls[-1].api == "iterate":
        case = select_calls(case, range(len(case.calls) - 1))
    elif mode != "eager" and case.calls[-1].api == "predict":
        case = case.with_call(len(case.calls) - 1, Call("call", case.calls[-1].args))
    return case if case.mode == mode else replace(case, mode=mode)


_RETURNS_DATASET = re.compile(
    r"(?<!From)Dataset(V\d|FromGraph)?$|^tf\.data\.Dataset\.(?!as_numpy|cardinality|get_single|options|reduce|save|fingerprint)"
)


def returns_dataset(call: Call) -> bool:
    """A dataset does nothing until it is iterated."""
    return bool(_RETURNS_DATASET.search(call.api)) and not call.void


def scalars(value: Value) -> list[dtypes.Scalar]:
    """The numbers and strings in a value, in order."""
    found: list[dtypes.Scalar] = []
    for part in walk(value):
        if isinstance(part, Tensor):
            found += part.listed() if part.size <= 64 else part.values
        elif isinstance(part, Const) and part.value is not None:
            found.append(part.value.encode(errors="replace") if isinstance(part.value, str) else part.value)
    return found


_MOST_ELEMENTS = 1 << 20


def is_affordable(case: Case) -> bool:
    """Whether its tensors are small. Building a large one tests nothing but the allocator."""
    values = case.values()
    return all(value.size <= _MOST_ELEMENTS for value in values if isinstance(value, Tensor))
