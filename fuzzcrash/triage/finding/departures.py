"""The ways in which a failing call departs from a valid one. Each argument departs in steps, the mildest first."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuzzcrash.case import dtypes, expressions, render
from fuzzcrash.case.model import Call, Case, Const, DeepList, DType, Ref, Seq, Tensor, Value, tensor, walk
from fuzzcrash.triage.finding.causes import CauseKind

_LARGE_NUMBER, _LARGE_SIZE, _MOST_SHOWN = 1 << 12, 1 << 8, 6
_LONGEST_NUMBER = 10**32
_ODD_NUMBERS = (CauseKind.VALUE, CauseKind.ZERO, CauseKind.NEGATIVE, CauseKind.HUGE, CauseKind.NON_FINITE)
_PLAIN_FORMS = {"list", "tensor", "unshaped", "numpy", "variable"}
Place = tuple[int, int, int | None]
"""The position of a call, of its argument, and of a tensor in a list of them."""


class Step(NamedTuple):
    kind: CauseKind
    state: object
    words: str
    """Describes the argument after this step."""


@dataclass(frozen=True)
class Departure:
    """One part of one argument: its "dtype", its "shape", its "values", or else the "whole" of it."""

    place: Place
    name: str
    part: str
    valid: object
    steps: tuple[Step, ...]
    """The last step leads to what the failing call has."""

    def state(self, taken: int) -> object:
        return self.steps[taken - 1].state if taken else self.valid


def _listed(items: Sequence[object]) -> str:
    rest = ", ..." if len(items) > _MOST_SHOWN else ""
    return f"[{', '.join(map(_shown, items[:_MOST_SHOWN]))}{rest}]"


def _shown(value: object) -> str:
    match value:
        case Seq():
            return _listed(value.items)
        case Const():
            return _shown(value.value)
        case DType():
            return value.name
        case Tensor():
            form = "" if value.form in _PLAIN_FORMS else f" as a {value.form}"
            return f"{value.dtype}{_listed(value.shape)}{form}" if value.shape else _shown(value.values[0])
        case float():
            return repr(value)
        case int() if abs(value) < _LONGEST_NUMBER:
            return expressions.constant(value)
        case None | int() | complex() | str() | bytes():
            return f"{value!r:.32}{'...' if len(repr(value)) > 32 else ''}"
    return f"a {type(value).__name__.lower().replace('deeplist', 'deeply nested list')}"


def _oddness(number: object) -> CauseKind:
    if isinstance(number, bool) or not isinstance(number, int | float):
        return CauseKind.VALUE
    if isinstance(number, float) and not math.isfinite(number):
        return CauseKind.NON_FINITE
    if number <= 0:
        return CauseKind.NEGATIVE if number else CauseKind.ZERO
    return CauseKind.HUGE if number >= _LARGE_NUMBER else CauseKind.VALUE


def _number_steps(valid: Sequence[object], failing: Sequence[object], verb: str) -> Iterator[Step]:
    """From the valid numbers to the failing ones, one kind of odd number at a time."""
    now = list(itertools.islice(itertools.cycle(valid or [1]), len(failing)))
    for kind in _ODD_NUMBERS:
        changed = [at for at, new in enumerate(failing) if _oddness(new) is kind and repr(new) != repr(now[at])]
        if changed:
            now = [failing[at] if at in changed else old for at, old in enumerate(now)]
            new = list(dict.fromkeys(_shown(failing[at]) for at in changed))[:3]
            usual = f", and a valid call has {_listed(valid) if valid[1:] else _shown(valid[0])}" if valid else ""
            yield Step(kind, tuple(now), f"{verb} {', '.join(new)}{usual if kind is CauseKind.VALUE else ''}")


def _shape_steps(valid: tuple[int, ...], failing: tuple[int, ...]) -> Iterator[Step]:
    usual = valid if len(valid) == len(failing) else (2 if len(failing) < 8 else 1,) * len(failing)
    small = tuple(size if size < _LARGE_SIZE else other for size, other in zip(failing, usual, strict=True))
    plain = tuple(size or other for size, other in zip(small, usual, strict=True))
    if len(valid) != len(failing):
        yield Step(CauseKind.RANK, plain, f"has rank {len(failing)}, and a valid call has {len(valid)}")
    elif plain != valid:
        yield Step(CauseKind.SIZE, plain, f"has the shape {_listed(failing)}, and a valid call has {_listed(valid)}")
    if small != plain:
        yield Step(CauseKind.EMPTY, small, f"is empty, with the shape {_listed(failing)}")
    if failing != small:
        yield Step(CauseKind.HUGE, failing, f"has the huge shape {_listed(failing)}")


def _whole_steps(valid: Value | None, failing: Value | None) -> Iterator[Step]:
    if isinstance(valid, Const) and isinstance(failing, Const):
        for step in _number_steps([valid.value], [failing.value], "is"):
            yield step._replace(state=failing)
    elif isinstance(valid, Seq) and isinstance(failing, Seq):
        items = tuple(itertools.islice(itertools.cycle(valid.items or failing.items), len(failing.items)))
        if len(items) != len(valid.items):
            words = f"has {len(items)} item{'' if len(items) == 1 else 's'}, and a valid call has {len(valid.items)}"
            yield Step(CauseKind.SIZE if items else CauseKind.EMPTY, replace(failing, items=items), words)
        old, new = ([one.value for one in side if isinstance(one, Const)] for side in (items, failing.items))
        if len(old) == len(new) == len(items):
            for step in _number_steps(old, new, "holds"):
                yield step._replace(state=replace(failing, items=tuple(map(Const, step.state))))  # type: ignore[call-overload]
        elif repr(items) != repr(failing.items):
            numbers = [n for part in walk(failing) for n in getattr(part, "values", [getattr(part, "value", None)])]
            numbers += [size for part in walk(failing) for size in getattr(part, "shape", ()) if size >= _LARGE_NUMBER]
            kind = max(map(_oddness, numbers), key=lambda kind: (kind is CauseKind.HUGE, _ODD_NUMBERS.index(kind)))
            kind = CauseKind.NESTING if DeepList in map(type, walk(failing)) else kind
            yield Step(kind, failing, f"is {_shown(failing)}, and a valid call has {_shown(valid)}")
    elif repr(valid) != repr(failing):
        kind = CauseKind.DTYPE if isinstance(failing, DType) else _oddness(getattr(failing, "value", None))
        kind = CauseKind.NESTING if isinstance(failing, DeepList) else kind
        has = "leaves it out" if valid is None else f"has {_shown(valid)}"
        yield Step(kind, failing, f"is {'left out' if failing is None else _shown(failing)}, and a valid call {has}")


def _as_tensor(value: Value | None, like: Value | None) -> Value | None:
    """A number or a flat list as a tensor, if `like` is one. A tensor gets the values that its script shows."""
    if isinstance(value, Tensor):
        return expressions.as_written(value)
    items = value.items if isinstance(value, Seq) else [value]
    numbers = [one.value for one in items if isinstance(one, Const) and isinstance(one.value, int | float | bytes)]
    if isinstance(like, Tensor) and len(numbers) == len(items):
        return tensor(like.dtype, [len(items)] if isinstance(value, Seq) else [], numbers or [0], "list")
    return value


def _with_handles(value: Value | None) -> bool:
    return value is not None and any(isinstance(part, Ref) for part in walk(value))


def _keyed(call: Call) -> dict[str, Value]:
    return {name or f"argument {at + 1}": value for at, (name, value) in enumerate(call.args)}


def argument_name(case: Case, at: int, keyword: str) -> str:
    """What a cause calls an argument of the call at a position. A variable goes by the argument that takes it."""
    takers = [name for name, value in case.calls[case.main].args if isinstance(value, Ref) and value.call == at]
    if takers and keyword == "initial_value":
        return takers[0]
    return keyword if at >= case.main else f"{case.calls[at].api.rpartition('.')[2]}({keyword})"


def changed_arguments(case: Case, other: Case) -> dict[str, Value | None]:
    """What another case of the same calls has in place of this one's arguments. None stands for one that it lacks."""
    changes: dict[str, Value | None] = {}
    for at, (call, twin) in enumerate(zip(case.calls, other.calls, strict=False)):
        old, new = _keyed(call), _keyed(twin)
        for name in {**old, **new}:
            if _text(old.get(name)) != _text(new.get(name)):
                changes[argument_name(case, at, name)] = new.get(name)
    return changes


def _text(value: Value | None) -> str:
    return "" if value is None or _with_handles(value) else render.expression(value)


class Contrast:
    """A failing case beside a valid one. It builds each case between the two, in the failing one's calls and mode."""

    def __init__(self, failing: Case, valid: Case) -> None:
        self._failing, self.departures = failing, list[Departure]()
        self._pairs: dict[Place, tuple[str, Value | None, Value | None]] = {}
        self._names: dict[int, list[str]] = {}
        unused = list(valid.calls)
        for at, call in enumerate(failing.calls):
            if twin := next((one for one in unused if one.api == call.api), None):
                unused.remove(twin)
                self._pair(at, call, twin)
        for place, (name, old, new) in self._pairs.items():
            for part, state, steps in self._parts(place, old, new):
                if taken := tuple(steps):
                    self.departures.append(Departure(place, name, part, state, taken))

    def _pair(self, at: int, call: Call, twin: Call) -> None:
        given, usual = _keyed(call), _keyed(twin)
        names = self._names[at] = [*given, *(name for name, _ in twin.args if name and name not in given)]
        for index, name in enumerate(names):
            old, new = usual.get(name), given.get(name)
            name = argument_name(self._failing, at, name)
            if _with_handles(old) or _with_handles(new):
                continue
            both = [one.items for one in (old, new) if isinstance(one, Seq) and Tensor in map(type, one.items)]
            if len(both) == 2 and len(both[0]) == len(both[1]):
                for item, (one, other) in enumerate(zip(*both, strict=True)):
                    self._pairs[at, index, item] = f"{name}[{item}]", _as_tensor(one, other), _as_tensor(other, one)
            else:
                self._pairs[at, index, None] = name, _as_tensor(old, new), _as_tensor(new, old)

    def _dtype_words(self, place: Place, old: Tensor, new: Tensor) -> str:
        """Describes a changed dtype. It names any argument that shared the valid dtype, and now differs from this."""
        for other, (name, valid, failing) in self._pairs.items():
            had, has = (getattr(one, "dtype", None) or getattr(one, "name", None) for one in (valid, failing))
            if other != place and "(" not in name and had == old.dtype and has not in (None, new.dtype):
                return f"is {new.dtype}, and `{name}` is {has}"
        return f"is {new.dtype}, and a valid call has {old.dtype}"

    def _parts(
        self, place: Place, old: Value | None, new: Value | None
    ) -> Iterator[tuple[str, object, Iterator[Step]]]:
        if not (isinstance(old, Tensor) and isinstance(new, Tensor)) or len({old.form, new.form} - _PLAIN_FORMS) > (
            old.form == new.form
        ):
            yield "whole", old, _whole_steps(old, new)
            return
        if old.dtype != new.dtype:
            yield "dtype", old.dtype, iter([Step(CauseKind.DTYPE, new.dtype, self._dtype_words(place, old, new))])
        yield "shape", old.shape, _shape_steps(old.shape, new.shape)
        length = max(len(old.values), len(new.values)) if new.size else 0
        values = list(itertools.islice(itertools.cycle(new.values), min(length, new.size)))
        yield "values", old.values, _number_steps(old.values, values, "holds" if new.shape else "is")

    def case(self, taken: Mapping[int, int]) -> Case:
        """The case in which each departure, by its position, has taken so many steps. The others have taken none."""
        values = {place: new for place, (_, _, new) in self._pairs.items()}
        parts: dict[Place, dict[str, object]] = {}
        for at, one in enumerate(self.departures):
            parts.setdefault(one.place, {})[one.part] = one.state(taken.get(at, 0))
        for place, states in parts.items():
            old, new = self._pairs[place][1:]
            if "whole" in states:
                values[place] = states["whole"]  # type: ignore[assignment]
            elif isinstance(old, Tensor) and isinstance(new, Tensor):
                values[place] = new.change(**{"values": old.values, **states})  # type: ignore[arg-type]
        calls = list(self._failing.calls)
        for at, names in self._names.items():
            args, given = [], list(calls[at].args)
            for index, name in enumerate(names):
                keyword, value = given[index] if index < len(given) else (name, None)
                if isinstance(value, Seq) and (at, index, 0) in values:
                    items = tuple(values[at, index, item] or one for item, one in enumerate(value.items))
                    value = replace(value, items=items)
                args.append((keyword, values.get((at, index, None), value)))
            calls[at] = replace(calls[at], args=tuple((name, value) for name, value in args if value is not None))
        return self._failing.with_calls(calls)

    def retyping(self) -> dict[str, str]:
        """For each dtype of the valid call, the one that most of its arguments have in the failing call."""
        pairs = [(old, new) for _, old, new in self._pairs.values() if isinstance(old, Tensor)]
        counts = Counter((old.dtype, new.dtype) for old, new in pairs if isinstance(new, Tensor))
        return {old: new for (old, new), _ in reversed(counts.most_common()) if new in dtypes.DATA}

    def resizing(self) -> dict[int, int]:
        """For each size in the valid call, the one that the failing call most often has in its place."""
        shapes = [(getattr(old, "shape", ()), getattr(new, "shape", ())) for _, old, new in self._pairs.values()]
        counts = Counter(pair for old, new in shapes if len(old) == len(new) for pair in zip(old, new, strict=True))
        return {old: new for (old, new), _ in reversed(counts.most_common()) if 0 < new < _LARGE_SIZE}


def retyped(case: Case, mapping: Mapping[str, str], sizes: Mapping[int, int]) -> Case:
    def resized(value: Value) -> Value:
        return (
            value.change(shape=[sizes.get(size, size) for size in value.shape]) if isinstance(value, Tensor) else value
        )

    return case.with_calls(call.map(resized) for call in case.retyped(mapping).calls)
