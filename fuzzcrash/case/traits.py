"""What can be told of a case without running it, and the same case in another form or mode.

A *trait* is one rough fact about a case, such as "`grad` has rank 1" or "axis 0 of `input` is empty". The search keeps
a seed for each new trait, and avoids the traits of cases that keep crashing. A case is *ordinary* if none of its traits
is extreme, so that a real program might make it.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fuzzcrash.case import dtypes
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import (
    Call,
    Case,
    Const,
    Container,
    DeepList,
    DType,
    Function,
    Tensor,
    Value,
    select_calls,
    walk,
)
from fuzzcrash.case.wrappers import WRAPPERS
from fuzzcrash.enums import TextEnum

_SMALL_NUMBER, _LARGE_NUMBER, _LARGE_SIZE, _HIGH_RANK = 16, 1 << 12, 32, 6
STATEFUL_OBJECT = re.compile(
    r"tf\.(Variable$|(lookup|queue|keras\.layers)(\.\w+)*\.[A-Z]\w*$|random\.Generator\.from_|summary\.create_)"
)
"""Matches the APIs that make an object with state, which cannot be made while a function is traced."""


class Aspect(TextEnum):
    """What a trait says of its argument. The value is the form in which a campaign stores the trait."""

    DTYPES = "{argument}dtypes {detail}"
    VALUE = "{argument} is {detail}"
    LENGTH = "{argument} has {detail}"
    RANK = "{argument} rank {detail}"
    HIGH_RANK = "{argument} deep!{detail}"
    EMPTY_AXIS = "{argument} {detail} empty!"
    LARGE_AXIS = "{argument} {detail} vast!"
    ZERO = "{argument} {detail} zero"
    NEGATIVE = "{argument} {detail} negative"
    LARGE = "{argument} {detail} huge!"
    VERY_NEGATIVE = "{argument} {detail} far!"
    NAN = "{argument} {detail} nan!"


EXTREME = frozenset(
    [Aspect.HIGH_RANK, Aspect.EMPTY_AXIS, Aspect.LARGE_AXIS, Aspect.LARGE, Aspect.VERY_NEGATIVE, Aspect.NAN]
)
"""The aspects that no ordinary call has."""


def _stored_form(aspect: Aspect) -> re.Pattern[str]:
    argument = "()" if aspect is Aspect.DTYPES else r"(\d\w*)"
    return re.compile(aspect.format(argument=argument, detail="(.*)"), re.DOTALL)


_STORED_FORMS = {aspect: _stored_form(aspect) for aspect in Aspect}


class Trait(NamedTuple):
    """One rough fact about one argument of a case. Cases that share a trait often end in the same way."""

    argument: str
    """The position of the argument's call and then its keyword, as in "0grad"."""
    aspect: Aspect
    detail: str = ""
    """The value, the rank, the length, or the position of the axis or the element."""

    def __str__(self) -> str:
        return self.aspect.format(argument=self.argument, detail=self.detail)

    @staticmethod
    def parse(text: str) -> "Trait | None":
        for aspect, form in _STORED_FORMS.items():
            if found := form.fullmatch(text):
                return Trait(found[1], aspect, found[2])
        return None


def _number_aspect(number: float) -> Aspect:
    if math.isnan(number):
        return Aspect.NAN
    if -4 < number <= 0:
        return Aspect.NEGATIVE if number else Aspect.ZERO
    return Aspect.LARGE if number > 0 else Aspect.VERY_NEGATIVE


def _value_traits(name: str, value: Value) -> list[Trait]:
    if isinstance(value, Container):
        inner = [trait for item in value.items[:5] for trait in _value_traits(name, item)]
        return [Trait(name, Aspect.LENGTH, str(len(value.items))), *inner]
    if isinstance(value, DeepList):
        return [Trait(name, Aspect.HIGH_RANK, "list")]
    if isinstance(value, DType):
        return [Trait(name, Aspect.VALUE, value.name)]
    numbers: Sequence[object] = ()
    found = []
    if isinstance(value, Const):
        numbers = [value.value]
        if isinstance(value.value, str | bool | None):
            found.append(Trait(name, Aspect.VALUE, f"{value.value!r:.16}"))
    elif isinstance(value, Tensor):
        numbers = value.values[:8]
        found = [
            Trait(name, Aspect.RANK, str(len(value.shape))),
            Trait(name, Aspect.VALUE, f"{value.dtype} {value.form}"),
        ]
        # Each axis is a trait of its own, so that steering clear of one check does not hide the check on the next.
        for axis, size in enumerate(value.shape[:_HIGH_RANK]):
            if not 0 < size <= _LARGE_SIZE:
                found.append(Trait(name, Aspect.LARGE_AXIS if size else Aspect.EMPTY_AXIS, str(axis)))
        if len(value.shape) > _HIGH_RANK:
            found.append(Trait(name, Aspect.HIGH_RANK))
    for position, number in enumerate(numbers):
        if isinstance(number, int | float) and not 0 < number < _LARGE_NUMBER:
            found.append(Trait(name, _number_aspect(number), str(position)))
    return found


_Described = tuple[Value, list[Trait], list[str]]
_described: dict[tuple[int, str, int], _Described] = {}
_MOST_DESCRIBED = 4096


def _describe(position: int, name: str, value: Value) -> _Described:
    """An argument's traits and dtypes. A mutated case shares most arguments with its seed, so they are cached."""
    if (known := _described.get(key := (position, name, id(value)))) is None:
        if len(_described) > _MOST_DESCRIBED:
            _described.clear()
        types = [getattr(part, "dtype", None) or getattr(part, "name", "") for part in walk(value)]
        known = _described[key] = value, _value_traits(f"{position}{name}", value), types
    return known


def traits(case: Case) -> set[Trait]:
    found, types = set[Trait](), list[str]()
    for position, call in enumerate(case.calls):
        for name, value in call.args:
            _, own, own_types = _describe(position, name, value)
            found.update(own)
            types += own_types
        if call.api in WRAPPERS:
            found.add(Trait(str(position), Aspect.VALUE, call.api))
    # A crash on dtypes that disagree shows in no single argument.
    found.add(Trait("", Aspect.DTYPES, " ".join(dict.fromkeys(types))))
    return found


def is_ordinary(case: Case) -> bool:
    """Whether it has nothing empty, huge or not a number."""
    return not any(trait.aspect in EXTREME for trait in traits(case))


def asks_for_much(case: Case) -> bool:
    """Whether a case has a number large enough to explain why it is slow. A few sizes multiply to any amount."""
    parts = list(case.values())
    numbers = [part.value for part in parts if isinstance(part, Const)]
    numbers += [part.depth for part in parts if isinstance(part, DeepList)]
    numbers += [n for part in parts if isinstance(part, Tensor) for n in (*part.values, *part.shape, len(part.shape))]
    return any(isinstance(number, int | float) and abs(number) > _SMALL_NUMBER for number in numbers)


def in_form(case: Case, form: str, instead_of: Sequence[str] = ("tensor",)) -> Case:
    """The case with its tensors passed in another form, for example as NumPy arrays. See `model.FORMS`."""

    def change(value: Value) -> Value:
        return replace(value, form=form) if isinstance(value, Tensor) and value.form in instead_of else value

    return case.with_calls(call.map(change) for call in case.calls)


def in_mode(case: Case, mode: Mode) -> Case:
    """The case as a mode can run it. Only eager code can iterate a dataset or call `predict`."""
    if mode != Mode.EAGER and case.calls[-1].api == "iterate":
        case = select_calls(case, range(len(case.calls) - 1))
    elif mode != Mode.EAGER and case.calls[-1].api == "predict":
        case = case.with_call(len(case.calls) - 1, Call("call", case.calls[-1].args))
    return case if case.config.mode == mode else case.configured(mode=mode)


_RETURNS_DATASET = re.compile(
    r"(?<!From)Dataset(V\d|FromGraph)?$|^tf\.data\.Dataset\.(?!as_numpy|cardinality|get_single|options|reduce|save|fingerprint)"
)


def returns_dataset(call: Call) -> bool:
    """Whether a call returns a dataset, which does nothing until it is iterated."""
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


def _is_small(value: Value) -> bool:
    if type(value) is Tensor:
        return math.prod(value.shape) <= _MOST_ELEMENTS
    return not isinstance(value, Container) or all(map(_is_small, value.items))


def is_affordable(case: Case) -> bool:
    """Whether its tensors are small. Building a large one tests nothing but the allocator."""
    return all(_is_small(value) for call in case.calls for _, value in call.args)


_WAITS_BY_DESIGN = re.compile(
    r"Queue|Stage|stage|MapPeek|Barrier|Accumulator|Mutex|Reader|RecordInput|Dataset|Iterator|\.data\.|BatchFunction|batch$"
)


def waits_by_design(case: Case) -> bool:
    """Whether a case may rightly never end: it uses a queue, a dataset or the like, or passes a function."""
    return any(map(_WAITS_BY_DESIGN.search, case.apis())) or any(isinstance(part, Function) for part in case.values())


def traces_eagerly(case: Case) -> bool:
    """Whether it ends in a step that builds a graph in any mode."""
    return case.calls[-1].api in ("jacobian", "jvp")


def could_be_a_hang(case: Case) -> bool:
    """Whether a slow case had no reason to be: it asks for little, and waits for nobody."""
    return not (waits_by_design(case) or asks_for_much(case) or traces_eagerly(case) or case.config.repeats > 1)


def _family_of(dtype: str) -> str:
    halves = {"float16": "half", "bfloat16": "half"}
    return halves.get(dtype) or re.sub(r"\d", "", dtype)


def kinds_of_data(case: Case) -> str:
    """The kinds of dtype that choose its kernel, such as "half to uint". It is "" for plain floats."""
    given = next((_family_of(value.dtype) for value in case.values() if isinstance(value, Tensor)), "float")
    asked = sorted({_family_of(value.name) for value in case.values() if isinstance(value, DType)} - {given})
    return " to ".join([given, *asked]) if asked or given != "float" else ""
