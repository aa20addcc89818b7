"""The sweep breaks each tie, follows what is accepted, steers clear of what crashes, and goes on where it stopped."""

import json
import math
import zlib
from random import Random

import pytest
from builders import call, cases
from hypothesis import given

from fuzzcrash.case import codec
from fuzzcrash.case.model import Case, Const, tensor
from fuzzcrash.case.traits import scalars
from fuzzcrash.catalog.targets import Param, Target
from fuzzcrash.generate.sweep import ties
from fuzzcrash.generate.sweep.sweep import Sweep
from fuzzcrash.generate.sweep_state import Stage
from fuzzcrash.generate.target_state import Origin, TargetState, pack, unpack
from fuzzcrash.sandbox.outcome import Ending, Outcome

NAMES = ("a", "b", "c", "d")
TARGET = Target("lab.Op", "op", tuple(Param(name, "input", dtypes=("float32", "int64")) for name in NAMES), op="Op")
VALID = Case((call("lab.Op", **{name: tensor("float32", [2]) for name in NAMES}),))


def shapes(case):
    return [value.shape for _, value in case.calls[0].args]


def kernel(case):
    """It checks `a` against `b` and `c` against `d`, and not one pair against the other. An empty `a` aborts it."""
    a, b, c, d = shapes(case)
    return Outcome(Ending.CRASHED if a == (0,) else Ending.RETURNED if a == b and c == d else Ending.RAISED)


def swept(known, batches):
    sweep, ran = Sweep(TARGET, known.sweep, False, Random(0)), []
    for _ in range(batches):
        sweep.offer([VALID])
        for step in sweep.take(8, []):
            sweep.learn(step, kernel(step.case))
            ran.append(step)
    sweep.finish([])
    return ran


def test_a_tie_that_is_not_enforced_is_broken_both_ways_in_each_dtype_and_in_pairs():
    known = TargetState()
    accepted = [step for step in swept(known, 600) if kernel(step.case).ending is Ending.RETURNED]
    broken = [step for step in accepted if shapes(step.case)[0] != shapes(step.case)[2]]
    assert {((1,), (2,)), ((16,), (2,)), ((15,), (16,))} <= {tuple(shapes(step.case)[1:3]) for step in broken}
    assert {step.case.calls[0].get("a").dtype for step in broken} == {"float32", "int64"}
    assert {step.stage for step in broken} == set(Stage) and known.sweep.untried() == 0


def test_a_move_that_keeps_crashing_is_given_up():
    alone = [step for step in swept(TargetState(), 600) if kernel(step.case).failed and len(step.moves[0].places) == 1]
    assert len([step for step in alone if step.stage is Stage.ALONE]) == 2


def test_a_stopped_sweep_goes_on_with_no_case_twice():
    known = TargetState()
    before = swept(known, 5)
    resumed = unpack(pack(known)._replace(origin=Origin.STOPPED_RUN), lambda _: True)
    assert resumed.sweep == known.sweep
    places = [(step.base.case, step.stage, step.number) for step in before + swept(resumed, 600)]
    assert len(set(places)) == len(places) > len(before)


def test_steps_that_did_not_run_come_again():
    sweep = Sweep(TARGET, TargetState().sweep, False, Random(0))
    sweep.offer([VALID])
    steps = sweep.take(8, [])
    sweep.finish(steps[3:])
    assert [step.case for step in sweep.take(5, [])] == [step.case for step in steps[3:]]


@given(cases(nested=False))
def test_any_two_moves_give_a_case_that_can_be_stored(case):
    moves = ties.moves(case, TARGET)[::7]
    for one, other in zip(moves, reversed(moves), strict=True):
        moved = codec.encode(ties.apply(ties.apply(case, one), other))
        assert repr(codec.encode(codec.decode(moved))) == repr(moved)


@pytest.mark.parametrize("damage", [{"tried": []}, {"leads": [10**9]}, {"dtypes": 2**62}, {"total": 10**9}])
def test_a_damaged_sweep_starts_again_or_is_dropped(damage):
    known = TargetState()
    swept(known, 5)
    vars(known.sweep.bases[0]).update(damage)
    resumed = unpack(pack(known)._replace(origin=Origin.STOPPED_RUN), lambda _: True)
    swept(resumed, 1200)
    assert resumed.sweep.untried() == 0


def test_one_move_of_each_kind_comes_before_the_second_of_any():
    kinds = [move.kind for move in ties.moves(VALID, TARGET) if move.way is not ties.Way.EMPTY_BUT_HUGE]
    assert set(kinds[: len(set(kinds))]) == set(kinds)


def test_the_moves_set_a_handle_against_its_call_and_a_python_number_against_its_dtype():
    arguments = {"a": tensor("float32", [2], form="handle"), "b": tensor("float32", [2]), "c": tensor("float32", [])}
    case = Case((call("lab.Op", **arguments),))
    moved = [dict(ties.apply(case, move).calls[0].args) for move in ties.moves(case, TARGET)]
    assert any((one["a"].dtype, one["b"].dtype) == ("float64", "float32") for one in moved)
    assert any(one["b"].dtype == "uint8" and one["c"] == Const(-1) for one in moved)
    assert any(one["b"].size == 0 and max(one["b"].shape) > 2**32 for one in moved)


def test_the_moves_that_crashed_another_target_are_tried_out_of_turn():
    known = TargetState()
    sweep = Sweep(TARGET, known.sweep, False, Random(0))
    sweep.offer([VALID])
    moves = ties.moves(VALID, TARGET)
    wanted = [move for move in moves if move.way is ties.Way.EMPTY_BUT_HUGE][-1]
    known.sweep.deaths[moves[1].kind] = 1
    (step,) = sweep.ahead({wanted.name, moves[1].name, "a move that it lacks"})
    assert step.moves == (wanted,) and step.case == ties.apply(VALID, wanted)
    sweep.finish([step])
    assert [one.number for one in sweep.take(2, [])] == [0, 1]


def test_a_sweep_that_was_stored_under_another_order_of_moves_starts_again():
    known = TargetState()
    swept(known, 5)
    packed = pack(known)._replace(origin=Origin.STOPPED_RUN)
    stored = json.loads(zlib.decompress(packed.data))
    del stored["order"]
    resumed = unpack(packed._replace(data=zlib.compress(json.dumps(stored).encode())), lambda _: True)
    assert resumed.sweep.bases == known.sweep.bases
    assert [step.number for step in swept(resumed, 1)] == list(range(8))


@pytest.mark.parametrize("axis", [1, [1, 0], tensor("int32", [], [1]), tensor("int64", [2], [1, 0])])
def test_a_move_takes_away_the_empty_axis_of_sizes_that_overflow(axis):
    case = Case((call("lab.Op", a=tensor("float32", [2, 2]), axis=axis),))
    moved = [ties.apply(case, move).calls[0] for move in ties.moves(case, TARGET)]
    wanted = [one for one in moved if scalars(one.get("axis")) == [0] and one.get("a").shape[:1] == (0,)]
    assert any(math.prod(one.get("a").shape[1:]) >= 2**63 for one in wanted)
