"""Dicts, deep lists and the steps that wrap calls: their scripts, their files and their shrinking."""

import json
from dataclasses import replace

import pytest
from builders import call, step

from fuzzcrash.case import codec, render
from fuzzcrash.case.config import MODES, Mode
from fuzzcrash.case.model import Call, Case, DeepList, Ref, tensor
from fuzzcrash.case.safe_strings import strings_are_harmless
from fuzzcrash.case.wrappers import WRAPPERS
from fuzzcrash.minimizer.cases import passes
from fuzzcrash.sandbox.outcome import Ending

SQUARE = call("tf.math.square", x=tensor("float32", [2], [1, 3]))
SETTINGS = {"cond": {"pred": tensor("bool", [])}, "loop": {"maximum_iterations": 2}}


def test_a_jacobian_reads_as_a_person_would_write_it():
    assert render.body(Case((SQUARE, step("jacobian", 0)))) == (
        "x = tf.constant([1.0, 3.0])\n"
        "with tf.GradientTape() as tape:\n"
        "    tape.watch(x)\n"
        "    square = tf.math.square(x=x)\n"
        "tape.jacobian(square, x)"
    )


@pytest.mark.parametrize(
    ("steps", "answer"),
    [
        ("gradient", [2, 6]),
        ("gradient gradient", [2, 2]),
        ("jacobian", [[2, 0], [0, 6]]),
        ("jvp", [2, 6]),
        ("cond gradient", [2, 6]),
        ("loop", [[1, 9]]),
        ("map_fn", [[1, 9], [1, 9]]),
        ("vectorized_map gradient", [4, 12]),
    ],
)
def test_each_wrapper_computes_what_it_says_in_every_mode(sandbox, steps, answer):
    calls = [step(name, at, **SETTINGS.get(name, {})) for at, name in enumerate(steps.split())]
    case = Case((SQUARE, *calls))
    *start, last = render.body(case).split("\n")
    sources = ["\n".join([*start, f"assert np.array({last}).tolist() == {answer}"]), render.fast_body(case)]
    sources += [render.body(case.configured(mode=mode)) for mode in MODES[1:]]
    assert [one.text for one in sandbox.fork(sources) if one.ending is not Ending.RETURNED] == []


def test_a_summary_is_written_under_its_writer(sandbox):
    writer = call("tf.summary.create_file_writer", logdir="logs")
    write = call("tf.summary.write", tag="a", tensor=tensor("float32", []), step=1)
    case = Case((writer, write, replace(step("as_default", 1, writer=Ref(0)), void=True)))
    sources = [f"{render.body(case)}\nassert write", render.body(case.configured(mode=Mode.GRAPH))]
    assert [one.text for one in sandbox.fork(sources) if one.ending is not Ending.RETURNED] == []


def test_a_deep_list_has_its_depth():
    scope = {"tf": type("tf", (), {"abs": staticmethod(lambda x: None)})}
    exec(render.body(Case((call("tf.abs", x=DeepList(3)),))), scope)
    assert scope["nested"] == [[[1]]]


@pytest.mark.parametrize(
    "value",
    [
        {"dict": [["module", "os"], ["config", "system"]]},
        {"dict": [["a", 1], ["a", 2]]},
        {"dict": [[1, 1]]},
        {"dict": [["a", {"result": [0, None]}]]},
        {"dict": {"a": 1}},
        {"deep": "1):print(1"},
        {"deep": -1},
        {"deep": codec.DEEPEST_LIST + 1},
        {"deep": [40, "gs://bucket"]},
        [{"deep": codec.DEEPEST_LIST}] * 300,
        json.loads('{"dict": [["a", ' * 20 + "1" + "]]}" * 20),
    ],
)
def test_a_stranger_cannot_abuse_a_dict_or_a_deep_list(value):
    with pytest.raises(codec.Malformed):
        codec.decode({"calls": [{"api": "tf.abs", "args": [["x", value]]}]})


@pytest.mark.parametrize("name", WRAPPERS)
def test_text_in_a_wrapper_stays_text(name):
    hostile = "{name}\n{x.__class__}"
    assert (
        render.body(Case((SQUARE, step(name, 0, writer=hostile, other=hostile)))).count("{name}\\n{x.__class__}") >= 1
    )


def test_a_key_is_no_way_to_a_path():
    assert not strings_are_harmless(Case((call("tf.abs", x={"/etc": 1}),)))


def shrunk(case, holds):
    while smaller := next(filter(holds, passes.candidates(case)), None):
        case = smaller
    return case


def test_wrappers_and_structures_that_do_not_matter_are_dropped():
    held = call("tf.abs", x={"a": 1, "b": {"c": tensor("float32", [0])}}, y=DeepList(2000))
    case = Case((held, step("loop", 0, maximum_iterations=3), step("jacobian", 1)))
    small = shrunk(case, lambda one: one.calls[-1].api == "jacobian" and "tf.zeros([0])" in render.body(one))
    assert small.calls == (Call("tf.abs", (("x", tensor("float32", [0])),)), step("jacobian", 0))
    deep = shrunk(case, lambda one: any(getattr(value, "depth", 0) > 254 for value in one.values()))
    assert deep.calls == (call("tf.abs", y=DeepList(255)),)
