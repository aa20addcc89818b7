"""The moves that add a call from the corpus to a program."""

from collections.abc import Callable, Sequence

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Call, Case, DType, Local, Ref, Tensor, Value
from fuzzcrash.case.slots import Slot, fill, slots, value_at
from fuzzcrash.case.traits import STATEFUL_OBJECT
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.mutate import edges
from fuzzcrash.generate.mutate.mutate_case import NAME_OF_AN_AXIS
from fuzzcrash.generate.programs import fit, operands
from fuzzcrash.generate.programs.draft import Draft, Held, call_of, small_numbers
from fuzzcrash.generate.programs.vocabulary import LARGEST_VALUE, is_robust
from fuzzcrash.generate.weights import WEIGHTS

_TRIES, _TRIES_FOR_THE_TARGET = 3, 8
_MOST_OPERANDS = 3
Step = Callable[[Draft, Held], Held | None]
"""What is done to an operand just before a call takes it."""


def _data_slots(case: Case) -> list[Slot]:
    """The tensors that a value at hand may replace. What makes a variable or a layer must stay a constant."""
    tensors = [
        slot
        for slot in slots(case)
        if isinstance(slot.value, Tensor) and slot.value.form == "tensor"
        if not STATEFUL_OBJECT.match(case.calls[slot.call].api)
    ]
    tensors.sort(key=lambda slot: not fit.is_data(slot, _tensor(slot)))
    return [slot for slot in tensors if fit.is_data(slot, _tensor(tensors[0]))]


def _tensor(slot: Slot) -> Tensor:
    assert isinstance(slot.value, Tensor)
    return slot.value


def _dtypes_of(target: Target, slot: Slot) -> Sequence[str]:
    """The dtypes that an argument may have. A function does not say, and is taken to allow those of the same kind."""
    param, own = target.param(slot.name), _tensor(slot).dtype
    if param and param.dtypes:
        return param.dtypes
    return ("float32", "float64", own) if own in dtypes.FLOATS else ("float32", "int32", "int64", own)


def _operand_for(draft: Draft, target: Target, slot: Slot, is_strict: bool) -> Held | None:
    """A tensor at hand for an argument, cast if it must be. If `is_strict`, it is also given the argument's rank."""
    old, allowed = _tensor(slot), _dtypes_of(target, slot)
    if draft.folds and "float32" in allowed:  # Most rules for folding match only this dtype.
        old, allowed = old.change("float32"), ["float32"]
    held = draft.pick(lambda one: one.value.dtype in allowed and one.value.size)
    held = held or draft.pick(lambda one: one.value.dtype != "string" and one.value.size)
    if (
        is_robust(target)
        and not is_strict
        and draft.held
        and draft.held[-1].value.dtype in allowed
        and not draft.held[-1].value.size
    ):
        held = draft.held[-1]
    if held and held.value.dtype not in allowed:
        held = draft.add(call_of("tf.cast", held, DType(old.dtype))) if old.dtype != "string" else None
    if held and is_strict and len(held.value.shape) != len(old.shape):
        shape = fit.factors(draft.rng, held.value.size, len(old.shape))
        held = draft.add(call_of("tf.reshape", held, shape)) if old.shape or held.value.size == 1 else None
    return held


def _argument(draft: Draft, slot: Slot, first: Held, keeps_values: bool, is_bold: bool) -> Value:
    """What a tensor of a fitted call becomes in the program."""
    value, rng = _tensor(slot), draft.rng
    if value.form in ("variable", "handle"):
        variable = operands.new_variable(draft, value) if draft.is_at_the_top else None
        return Local(variable.number, "handle" if value.form == "handle" else None) if variable else value
    if fit.is_data(slot, first.value):
        if not (keeps_values or value.dtype == "string"):
            value = small_numbers(
                rng, value.dtype, value.shape, not draft.folds and draft.chance(WEIGHTS.uniform_constant)
            )
        return operands.beside(draft, first, value, not keeps_values)
    if draft.folds:
        return value
    may_vary = not NAME_OF_AN_AXIS.fullmatch(slot.name) and slot.name != "perm"
    is_computed = may_vary and draft.chance(WEIGHTS.computed_argument * (3 if first.is_dynamic else 1))
    if is_computed and (made := operands.computed(draft, value)):
        return made.local
    if first.is_dynamic and value.shape[:1] == first.value.shape[:1] and "ids" in slot.name:
        return operands.beside(draft, first, value, is_data=False)
    if value.size and draft.chance(WEIGHTS.fed_argument):
        if is_bold and draft.chance(WEIGHTS.edge_in_an_argument):
            numbers, at = value.listed(), rng.randrange(value.size)
            numbers[at] = draft.shop.draw(edges.INTEGERS.choose(rng))(numbers[at], rng.choice(first.value.shape or [1]))
            value = value.change(values=numbers)
        return draft.feed(value, is_data=False).local
    return value


def _add_case(draft: Draft, case: Case, excuses: bool) -> bool:
    """Add the calls of a case. What they have done to a variable is then read, for that is their result."""
    numbers = [draft.number() for _ in case.calls]

    def local(value: Value) -> Value:
        return Local(numbers[value.call], value.part) if isinstance(value, Ref) else value

    calls = {number: call.map(local) for number, call in zip(numbers, case.calls, strict=True)}
    if (results := draft.add_all(calls, excuses=excuses)) is None:
        return False
    last = calls[numbers[-1]]
    draft.last_call = last if results and len(calls) == 1 else None
    if last.void or last.api.startswith("tf.Variable"):
        handles = [value for _, value in last.args if isinstance(value, Local) and value.part == "handle"]
        variables: list[Value] = [Local(one.number) for one in handles] or [last.get("self") or Local(numbers[-1])]
        return all(draft.add(call_of("tf.Variable.read_value", self=variable)) for variable in variables[:2])
    if not results and last.api.startswith("tf.TensorArray"):
        return bool(draft.add(call_of("tf.TensorArray.stack", self=Local(numbers[-1]))))
    return bool(results)


def _around(draft: Draft, case: Case, slot: Slot, held: Held, keeps_values: bool) -> Case:
    """A fitted case with the tensor at hand in one slot, and with an operand of the program for each other tensor."""
    has_settings = len(case.tensors()) > _MOST_OPERANDS  # Such as a rate of learning, which has a range of its own.
    is_bold = all(is_robust(draft.shop.vocabulary.targets[api]) for api in case.apis())
    for other in slots(case):
        is_free = isinstance(other.value, Tensor) and not STATEFUL_OBJECT.match(case.calls[other.call].api)
        if is_free and other[:2] != slot[:2]:
            keeps = keeps_values or (has_settings and _tensor(other).size == 1)
            case = fill(case, other, _argument(draft, other, held, keeps, is_bold))
    return fill(case, slot, held.local)


def _fitted(draft: Draft, target: Target, template: Case, turn: int, step: Step | None) -> Case | None:
    places = _data_slots(template)
    if not places:
        return template
    if len({_tensor(one).shape for one in places}) > _MOST_OPERANDS:  # Ties are too many to guess.
        return _as_it_is(draft, template, step)
    slot = draft.rng.choice([places[0], *(one for one in places[:3] if _tensor(one).shape)])
    is_strict = turn % 3 == 2 or not draft.shop.vocabulary.takes_any_rank(target.name, slot.name)
    if draft.folds and draft.chance(WEIGHTS.plainest_form):
        slot, is_strict = places[0], True
    if not (held := _operand_for(draft, target, slot, is_strict)):
        return None
    if step and held.value.size and not held.is_dynamic:
        held = step(draft, held) or held
    case = fit.Fitting(_tensor(slot), held.value, draft.rng, is_robust(target)).calls(template)
    if any(one.size > LARGEST_VALUE for one in case.tensors()):
        return None
    if draft.chance(WEIGHTS.other_setting):
        case = fit.with_another_setting(case, target, draft.rng)
    return _around(draft, case, slot, held, draft.chance(0.3)) if value_at(case, slot) else None


def _as_it_is(draft: Draft, template: Case, step: Step | None) -> Case:
    """The valid call itself, with its first tensor as an input of the program, or with one of its sizes hidden."""
    for slot in _data_slots(template)[:1]:
        value = _tensor(slot)
        hides = step is operands.with_a_hidden_size or any(one.is_dynamic for one in draft.held)
        hidden = operands.masked(draft, value, draft.rng.randrange(len(value.shape))) if hides and value.shape else None
        return _around(draft, template, slot, hidden or draft.feed(value, is_data=False), keeps_values=True)
    return template


def call(draft: Draft, name: str, is_the_target: bool = False, step: Step | None = None) -> bool:
    """Add a call of one target. A program's own target gets more tries, and may have an answer that is not defined."""
    vocabulary, tries = draft.shop.vocabulary, _TRIES_FOR_THE_TARGET if is_the_target else _TRIES
    templates = [one for one in vocabulary.templates.get(name, ()) if draft.is_at_the_top or not _has_state(one)]
    for turn in range(tries + 1) if templates else ():
        template, before = min(draft.rng.choices(templates, k=3 if draft.folds else 1), key=_oddness), draft.mark()
        target = vocabulary.targets[name]
        case = _fitted(draft, target, template, turn, step) if turn < tries else _as_it_is(draft, template, step)
        if case and _add_case(draft, case, excuses=is_the_target and turn >= tries // 2):
            return True
        draft.go_back(before)
    return False


def _oddness(case: Case) -> tuple[bool, int]:
    """A model computes in floats, and rules for folding are written for the lowest rank first."""
    tensors = case.tensors()
    return not any(one.dtype in dtypes.FLOATS for one in tensors), max((len(one.shape) for one in tensors), default=0)


def _has_state(case: Case) -> bool:
    has_a_variable = any(one.form in ("variable", "handle") for one in case.tensors())
    return has_a_variable or any(map(STATEFUL_OBJECT.match, case.apis()))


def _one_of(draft: Draft, names: Sequence[str]) -> bool:
    return bool(names) and call(draft, draft.rng.choice(names))


def any_call(draft: Draft) -> bool:
    return _one_of(draft, draft.shop.vocabulary.names(draft.shop.mode, favoured=draft.keeps_to_common_ops))


def favoured_call(draft: Draft) -> bool:
    """Add one of the ops that optimizers have rules for."""
    return _one_of(draft, draft.shop.vocabulary.names(draft.shop.mode, favoured=True))


def promising_call(draft: Draft) -> bool:
    """Add a call of an API that the optimizer has lately rewritten in a new way."""
    return _one_of(draft, draft.shop.steering.promising) or favoured_call(draft)


def with_operand(made: Call, old: Local, new: Held) -> Call:
    return made.map(lambda value: new.local if value == old else value)
