"""Grow one program from an outline that Hypothesis has drawn."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hypothesis import strategies as st

from fuzzcrash.case import programs
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case, Tensor, Type
from fuzzcrash.generate.programs import calls, control, idioms, operands, rearranging
from fuzzcrash.generate.programs.draft import Draft, Workshop, small_numbers
from fuzzcrash.generate.programs.steering import Feature
from fuzzcrash.generate.weights import WEIGHTS, Weighted

Move = Callable[[Draft], bool]
"""Adds a few statements to a draft, and says whether it could."""
MOVES: Weighted[Move] = Weighted(
    idioms.arithmetic,
    calls.favoured_call,
    calls.any_call,
    calls.promising_call,
    idioms.cast,
    idioms.elementwise,
    idioms.select,
    idioms.normalize,
    rearranging.rearrange,
    rearranging.regroup,
    idioms.layer,
    idioms.repeat,
    idioms.twin,
    idioms.hide_a_size,
    idioms.hide_the_rank,
    control.loop,
    control.branch,
    control.over_rows,
    control.nested_function,
    control.gradient,
    control.tensor_array,
    control.variable,
)
_STRUCTURES: Sequence[tuple[str, Callable[[Draft, str], bool]]] = (
    (r"while_loop|raw_ops\.(Stateless)?While", lambda draft, _: control.loop(draft)),
    (r"cond|raw_ops\.(Stateless)?If", lambda draft, _: control.branch(draft, is_a_switch=False)),
    (r"(switch_)?case|raw_ops\.(Stateless)?Case", lambda draft, _: control.branch(draft, is_a_switch=True)),
    (r"map_fn|scan|fold[lr]|vectorized_map", lambda draft, api: control.over_rows(draft, api=api)),
    (r"function|raw_ops\.(Stateful)?PartitionedCall", lambda draft, _: control.nested_function(draft)),
    (r"gradients", lambda draft, _: control.gradient(draft)),
    (r"TensorArray(\.(write|unstack|stack|concat|read|gather|size))?", lambda draft, api: _with_an_array(draft, api)),
    (r"Variable(\.(assign\w*|read_value))?", lambda draft, api: _until_it_holds(draft, api, control.variable)),
)
"""The targets that take blocks or hold state, each with the move that makes a real use of it."""
_AROUND_A_CALL = (control.loop, control.branch, control.gradient, control.nested_function, control.over_rows)
_JOINING = ("tf.concat", "tf.stack")
_HIDING = (idioms.hide_a_size, idioms.hide_the_rank)
_BEFORE_A_CALL = (idioms.arithmetic, idioms.elementwise, rearranging.rearrange)
"""An optimizer moves these across a call, or folds them into it."""
_TRIES_FOR_THE_TARGET, _FEEDS = 8, 3


class Outline(NamedTuple):
    """The structure of a program: its first input, and the moves that grow it."""

    first: Type
    moves: list[Move]
    place_of_the_target: int


class Grown(NamedTuple):
    case: Case
    more_inputs: list[list[Tensor]]
    """Other values for its inputs. One compile then tests them all."""
    features: dict[int, Feature]
    """What kind of statement each of its own is."""


@functools.cache
def outlines() -> st.SearchStrategy[Outline]:
    # Hypothesis favours the ends of a list, and repeats its draws. A rare move must not become common by that.
    weighted = [move for move in MOVES.options for _ in range(getattr(WEIGHTS, move.__name__))]
    moves = st.integers(0, 2**16).map(lambda number: weighted[number * 7919 % len(weighted)])
    sizes = st.sampled_from([2, 3, 1, 4, 2, 3, 5])
    shapes = st.sampled_from([2, 1, 2, 3, 4, 0, 2, 1]).flatmap(lambda rank: st.tuples(*[sizes] * rank))
    first = st.builds(Type, st.sampled_from(idioms.USUAL_DTYPES), shapes)
    return st.builds(Outline, first, st.lists(moves, min_size=2, max_size=6), st.sampled_from([0, 0, 1, 1, 2]))


def _structure_of(name: str) -> Callable[[Draft, str], bool] | None:
    return next((move for pattern, move in _STRUCTURES if re.fullmatch(rf"tf\.(?:{pattern})", name)), None)


def is_structural(name: str) -> bool:
    """Whether programs use a target with blocks or state of their own making, and need no valid call of it."""
    return _structure_of(name) is not None


def _until_it_holds(draft: Draft, api: str, move: Move) -> bool:
    for _ in range(_TRIES_FOR_THE_TARGET):
        before, known = draft.mark(), set(draft.features)
        if move(draft) and any(one.api == api for number, one in draft.features.items() if number not in known):
            return True
        draft.go_back(before)
    return False


def _with_an_array(draft: Draft, api: str) -> bool:
    method = api.rpartition(".")[2]
    if method != "unstack" and draft.chance(0.4):
        return _until_it_holds(draft, api, lambda _: control.loop(draft, method=method))
    return _until_it_holds(draft, api, lambda _: control.tensor_array(draft, method))


def _among_constants(draft: Draft, name: str) -> bool:
    """Add a call as a trained model has it: with constant weights, and with shifts and scales before and after it."""
    draft.folds = True
    is_added = calls.call(draft, name, is_the_target=True, step=idioms.affine if draft.chance(0.6) else None)
    draft.folds = False
    if is_added:
        idioms.tail(draft, draft.held[-1])
    return is_added


def _add_the_target(draft: Draft, name: str) -> bool:
    """Add a use of one target: after a hidden size, inside a block, or before what fuses with it."""
    is_under_xla, structure = draft.shop.mode is Mode.XLA, _structure_of(name)
    hides = draft.chance(WEIGHTS.hidden_size_under_xla if is_under_xla else WEIGHTS.hidden_size_elsewhere)
    step = operands.with_a_hidden_size if hides else None
    if not (hides or structure) and draft.chance(WEIGHTS.among_constants):
        return _among_constants(draft, name)
    # A size is most often hidden once the operand has been fitted to the call, since a reshape may lose it.
    if hides and (structure or draft.chance(0.3)):
        (idioms.hide_the_rank if draft.chance(0.4) else idioms.hide_a_size)(draft)
    elif not hides and draft.chance(WEIGHTS.step_before_the_target):
        draft.rng.choice(_BEFORE_A_CALL)(draft)
    if structure:
        return structure(draft, name)
    if name in _JOINING and draft.chance(0.3) and _until_it_holds(draft, name, rearranging.regroup):
        return True
    if draft.chance(0.15):
        around = draft.rng.choice(_AROUND_A_CALL)
        return _until_it_holds(draft, name, lambda _: around(draft, lambda _: calls.call(draft, name, step=step)))
    if not calls.call(draft, name, is_the_target=True, step=step):
        return False
    way = draft.rng.randrange(10)
    if draft.held[-1].is_dynamic and way:
        return True
    if draft.chance(0.6):
        rearranging.join(draft)
    if way < 4:
        idioms.tail(draft, draft.held[-1])
    elif way < 6:
        (idioms.repeat if way == 4 else idioms.twin)(draft)
    elif way < 8:
        rearranging.restore(draft)
    return True


def _first_input(draft: Draft, outline: Outline, target: str) -> Tensor:
    """The first input. For a target, it often has the dtype and the rank that one of its valid calls takes."""
    dtype, shape = outline.first
    examples = [one for case in draft.shop.vocabulary.templates.get(target, ()) for one in case.tensors()[:1]]
    if examples and draft.chance(0.6) and (like := draft.rng.choice(examples)).dtype != "string":
        dtype = like.dtype if draft.chance(0.5) else dtype
        shape = like.shape if draft.chance(0.4) else tuple(draft.rng.randint(1, 4) for _ in like.shape)
    return small_numbers(draft.rng, dtype, shape)


def grow(shop: Workshop, outline: Outline, side: str, target: str = "", is_about_it: bool = False) -> Grown | None:
    """A program that eager mode accepts, or None. With a `target`, it holds a use of that.

    If it `is_about_it`, the target's neighbours are common ops, whose own faults do not distract from it.
    """
    draft = Draft(shop, keeps_to_common_ops=is_about_it)
    draft.scopes[0].held.append(draft.feed(_first_input(draft, outline, target)))
    # The neighbours of a target are what makes its program worth a compile, so there are few others.
    moves = outline.moves[: outline.place_of_the_target + 1 + len(outline.moves) % 2] if target else outline.moves
    place, own = min(outline.place_of_the_target, len(moves)), set[int]()
    for position in range(len(moves) + 1):
        if target and position == place:
            known = set(draft.features)
            for turn in range(3):
                draft.is_steered = turn < 2 or shop.rng.random() < 0.05
                if _add_the_target(draft, target):
                    own = set(draft.features) - known
                    break
            draft.is_steered = True
        for move in moves[position : position + 1]:
            # Many ops go wrong on a hidden size, so only the target is to meet one.
            is_distracting = move in _HIDING or (position >= place and draft.held[-1].is_dynamic and draft.chance(0.7))
            if not (is_about_it and is_distracting):
                move(draft)
    case = draft.program(side)
    kept = {one.number for one in programs.statements_of(case)} if case else set()
    holds_it = any(is_structural(target) or draft.features[number].api == target for number in own & kept)
    if not case or (target and not holds_it):
        return None
    inputs = programs.inputs_of(case)
    more = [
        [small_numbers(shop.rng, one.dtype, one.shape) if at in draft.data else one for at, one in inputs.items()]
        for _ in range(_FEEDS - 1)
    ]
    return Grown(case, more, {number: draft.features[number] for number in kept})
