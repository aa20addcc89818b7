"""Programs grow from the corpus by being run."""

import contextlib
import re
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case import codec, programs
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Call, Case, Const, DType, Statement, lift, tensor
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.programs.runner import Manner, ProgramRunner
from fuzzcrash.compare.programs.verdicts import first_look, verdict
from fuzzcrash.compare.programs.vocabulary import vocabulary_of
from fuzzcrash.compare.side_runner import Died
from fuzzcrash.generate.mutate import pool
from fuzzcrash.generate.programs import control, fit
from fuzzcrash.generate.programs.breaking import broken
from fuzzcrash.generate.programs.draft import Workshop
from fuzzcrash.generate.programs.grow import grow, outlines
from fuzzcrash.generate.programs.steering import Feature, Steering
from fuzzcrash.generate.valid import seeds


@pytest.fixture(scope="module")
def corpus(catalog):
    return seeds.load([seeds.shipped_folder()], catalog)


@pytest.fixture
def runner(examiner):
    with contextlib.closing(ProgramRunner(examiner, "eager", Manner())) as made:
        yield made


@pytest.fixture
def grown(runner, catalog, corpus):
    def some(count, target="", exclude=(), steering=None):
        rng, made = Random(1), []
        vocabulary = vocabulary_of(catalog, runner.examiner.sandbox.layers, corpus, exclude)
        shop = Workshop(
            runner, vocabulary, steering or Steering(), Mode.XLA, rng, lambda e: rng.choice(pool.drawn(e, "1"))
        )
        for outline in pool.draw(outlines(), count, "1"):
            with contextlib.suppress(Died):
                made += filter(None, [grow(shop, outline, "eager", target)])
        return made

    return some


def test_programs_are_valid_varied_and_give_the_same_answers_each_time(grown, runner):
    made = grown(300)
    reports = [report for one in made for report in runner.check([(one.case, one.more_inputs)])]
    assert len(made) > 280 and sum(bool(report.invalid) for report in reports) <= 3
    # A Keras layer may draw its weights anew.
    looks = [first_look(one.case, report)[0] for one, report in zip(made, reports, strict=True)]
    unequal = [one.case for one, look in zip(made, looks, strict=True) if isinstance(look, Mismatch)]
    assert len(unequal) <= 3 and not any(isinstance(verdict(case, runner), Mismatch) for case in unequal)
    calls = {call.api for one in made for call in one.case.every_call()}
    assert len(calls) > 200
    assert {"tf.while_loop", "tf.cond", "tf.switch_case", "nested", "gradient_of", "tf.boolean_mask"} <= calls
    assert {"tf.Variable.read_value", "tf.TensorArray.write"} <= calls and calls & {"tf.map_fn", "tf.scan"}
    assert sum(len(programs.outputs_of(one.case)) > 1 for one in made) > 30
    assert all(codec.decode(codec.encode(one.case)).apis() == one.case.apis() for one in made)


def test_the_same_seed_grows_the_same_programs(grown):
    assert repr(grown(15)) == repr(grown(15))


@pytest.mark.parametrize(
    "target",
    ["tf.raw_ops.Conv2D", "tf.linalg.qr", "tf.scan", "tf.TensorArray.concat", "tf.raw_ops.ResourceScatterAdd"],
)
def test_each_program_of_a_target_holds_it(grown, target):
    made = grown(20, target)
    assert len(made) >= 12 and all(target in one.case.apis() for one in made)


def test_the_parts_of_a_tensor_are_joined_again_and_given_its_shape(grown):
    made = [[call.api for call in one.case.every_call()] for one in grown(150, "tf.unstack")]
    assert sum(bool({"tf.concat", "tf.stack"} & set(apis)) for apis in made) >= 10
    assert any(re.search(r"unstack tf\.(concat|stack) tf\.(reshape|transpose)", " ".join(apis)) for apis in made)


def test_each_op_gets_its_turn_sooner_than_by_chance():
    steering, rng, names = Steering(), Random(1), list(map(str, range(200)))
    assert len({steering.least_tried(names, rng) for _ in range(400)}) > 190 > len(set(rng.choices(names, k=400)))


def test_no_program_calls_what_is_excluded(grown):
    excluded = {"tf.cast", "tf.raw_ops.Mul"}
    assert excluded <= {api for one in grown(40) for api in one.case.apis()}
    assert not excluded & {api for one in grown(40, exclude=sorted(excluded)) for api in one.case.apis()}


def test_a_kind_of_statement_with_a_known_fault_becomes_rare(grown):
    def uses(steering):
        kinds = [[kind.in_any_dtype for kind in one.features.values()] for one in grown(80, steering=steering)]
        return sum(Feature("tf.raw_ops.Mul") in one for one in kinds)

    (steering := Steering()).note_fault([Feature("tf.raw_ops.Mul")])
    assert uses(None) >= 8 and uses(steering) <= 2


def test_a_refusal_in_one_dtype_does_not_count_against_another():
    steering, rng = Steering(), Random(1)
    refused, taken, untried = (Feature("op", dtype=dtype) for dtype in ("int32", "float32", "int8"))
    for _ in range(9):
        steering.note_refusal([refused])
        steering.note_agreement([taken])
    allowed = [sum(steering.allows(one, rng) for _ in range(200)) for one in (refused, untried, taken)]
    assert allowed[0] < 15 and 70 < allowed[1] < 130 and allowed[2] == 200


def test_a_call_that_returns_uninitialised_memory_is_kept_out_of_a_program(runner):
    def evaluate(**options):
        call = Call("tf.raw_ops.Empty", (("shape", lift([64])), ("dtype", DType("float32")), *options.items()))
        return runner.evaluate([Statement(0, call)], lambda: Case((call,)))

    assert evaluate(init=Const(True)) and not runner.leaking
    assert evaluate() is None and [case.api for case in runner.leaking] == ["tf.raw_ops.Empty"]


def test_a_broken_program_can_be_stored_and_is_often_invalid(grown, runner):
    rng = Random(1)
    cases = [
        broken(one.case, rng, lambda edge: rng.choice(pool.drawn(edge, "1"))) for one in grown(30, "tf.linalg.matmul")
    ]
    cases = [codec.decode(codec.encode(case)) for case in cases if case]
    assert sum(bool(runner.watch(case).error) for case in cases) >= 8


def fitted(shape, seed, /, **arguments):
    template = Case((Call("tf.raw_ops.Op", tuple((name, lift(value)) for name, value in arguments.items())),))
    new = tensor("int64", shape, [1, 2])
    return dict(fit.Fitting(arguments["x"], new, Random(seed)).calls(template).calls[0].args)


SHAPES = st.lists(st.integers(1, 5), min_size=1, max_size=4)
MATRIX = tensor("float32", [2, 3], [0.5, 2])


@given(SHAPES, st.integers(0, 999))
def test_what_is_tied_to_a_tensor_follows_it(shape, seed):
    arguments = fitted(shape, seed, x=MATRIX, y=MATRIX, perm=[1, 0], paddings=[[0, 1], [1, 1]], axis=1, shape=[3, 2])
    assert (arguments["y"].dtype, list(arguments["y"].shape)) == ("int64", shape)
    assert sorted(item.value for item in arguments["perm"].items) == list(range(len(shape)))
    assert [len(row.items) for row in arguments["paddings"].items] == [2] * len(shape)
    assert -len(shape) <= arguments["axis"].value <= len(shape)
    known = [item.value for item in arguments["shape"].items if item != Const(-1)]
    assert tensor("int64", shape).size % tensor("int64", known).size == 0


@given(control.counter.strategy)
def test_each_drawn_loop_ends_after_its_trips(drawn):
    counter = drawn()
    test = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "not_equal": "!="}[
        counter.comparison
    ]
    goes_on = [eval(f"{counter.start + n * counter.step} {test} {counter.bound}") for n in range(counter.trips + 1)]
    assert goes_on == [True] * counter.trips + [False] and counter.trips <= 6


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(0, 2), st.integers(0, 2))
def test_a_mask_takes_away_just_the_rows_that_were_added(shape, axis, rows):
    value, axis = tensor("int32", shape, range(99)), axis % len(shape)
    padded, mask = programs.with_rows_to_mask(value, axis, rows)
    kept = np.compress(mask.listed(), np.reshape(padded.listed(), padded.shape), axis)
    assert kept.reshape(-1).tolist() == value.listed() and padded.shape[axis] == shape[axis] + rows
