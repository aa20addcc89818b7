"""Properties of the one value that every part passes around."""

import ast
import json
import math

import pytest
from builders import call, cases, finding, planted, tensors
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzcrash.case import codec, dtypes, expressions, render, wire
from fuzzcrash.case.config import SEVERAL_THREADS, Allocator, Guard, Mode, RunConfig
from fuzzcrash.case.model import Call, Case, Ref, tensor
from fuzzcrash.generate.mutate import edges, pool
from fuzzcrash.minimizer.cases import passes
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.store import finding_file
from fuzzcrash.triage.script import repro

NO_EXTRAS = Environment("python", "", {})


@given(cases())
def test_a_case_survives_saving_and_loading(case):
    assert repr(finding_file.loads(finding_file.dumps(finding(case=case))).case) == repr(case)
    assert repr(codec.decode(json.loads(json.dumps(codec.encode(case))))) == repr(case)


@pytest.mark.parametrize(
    ("config", "stored"),
    [
        (RunConfig(), {}),
        (RunConfig(allocator=Allocator.POOLED, threads=SEVERAL_THREADS), {"pooled": True, "threaded": True}),
        (RunConfig(allocator=Allocator.UNPOOLED), {"unpooled": True}),
        (RunConfig(onednn=False, guard=Guard.EXACT, repeats=3), {"onednn": False, "guard": "exact", "repeats": 3}),
    ],
)
def test_a_configuration_is_stored_under_the_names_that_earlier_releases_used(config, stored):
    case, data = Case((call("tf.abs"),), config), {"calls": [{"api": "tf.abs", "args": []}]} | stored
    assert (codec.encode(case), codec.decode(data)) == (data, case)


@settings(max_examples=40)
@given(cases())
def test_each_shrink_step_is_smaller_and_still_a_case(case):
    for smaller in list(passes.candidates(case))[::7]:
        assert passes.size(smaller) < passes.size(case)
        assert repr(codec.decode(codec.encode(smaller))) == repr(smaller)


@settings(max_examples=15)
@given(tensors())
def test_shrinking_with_nothing_to_keep_ends_at_a_bare_call(value):
    case = Case((call("tf.raw_ops.Neg", x=value),), RunConfig(mode=Mode.XLA))
    while smaller := list(passes.candidates(case)):
        case = smaller[-1]
    assert case == Case((call("tf.raw_ops.Neg"),))


@given(cases(), st.lists(st.text(), max_size=2))
def test_a_script_parses_and_its_header_stays_a_comment(case, header):
    with_header = repro.standalone(case, NO_EXTRAS, [*header, "coding: utf-7"])
    assert ast.dump(ast.parse(with_header.encode())) == ast.dump(ast.parse(repro.standalone(case, NO_EXTRAS)))
    ast.parse(render.fast_body(case))


@given(
    st.integers(-(2**80), 2**80) | st.sampled_from(edges.LIMITS) | st.text() | st.binary() | st.floats(allow_nan=False)
)
def test_a_constant_evaluates_to_itself(value):
    assert repr(eval(expressions.constant(value))) == repr(value)


def test_rendered_tensors_have_the_dtype_shape_and_values_of_their_recipe(sandbox):
    drawn = pool.draw(tensors(["tensor", "numpy", "variable"]), 400, "render")
    # Only these floats are exact in every width.
    exact = [0.5, -2.0, math.inf, 0.0]
    drawn = [t.change(values=exact[: len(t.values)]) if t.dtype in dtypes.FLOATS + dtypes.COMPLEX else t for t in drawn]
    drawn = [t for t in drawn if not (t.form == "variable" and t.dtype in dtypes.QUANTIZED)]
    sources = []
    for t in drawn:
        stored = f"tf.bitcast(x, tf.{dtypes.QUANTIZED[t.dtype]})" if t.dtype in dtypes.QUANTIZED else "x"
        sources.append(
            f"x = tf.convert_to_tensor({expressions.tensor_expression(t)}, tf.{t.dtype})\n"
            f"flat = tf.reshape({stored}, [-1]).numpy()\n"
            f"values = flat.astype(float) if {t.dtype == 'bfloat16'} else flat\n"
            "__answer__ = ascii((x.dtype.name, x.shape.as_list(), values.tolist()))"
        )
    outcomes = sandbox.fork(sources)
    assert len(outcomes) == len(drawn) > 300
    for t, outcome in zip(drawn, outcomes, strict=True):
        assert (outcome.ending, outcome.text) == (Ending.RETURNED, ascii((t.dtype, list(t.shape), t.listed()))), t


def test_the_shorthand_of_the_search_builds_what_the_script_does(sandbox):
    drawn = pool.draw(tensors(["tensor"]), 400, "shorthand")
    drawn += [tensor(dtype, shape, [3]) for dtype in dtypes.DATA for shape in ([0, 2**62], [1] * 40, [2])]
    drawn += [tensor("string", [3], [b"a\0", b"\xff"]), tensor("complex64", [3], [1j, complex(math.inf, -0.0)])]
    drawn += [tensor("int64", [4096], range(4095)), tensor("float64", [64, 64], [0.5, -0.0, math.nan])]
    show = "__answer__ = [ascii((x.dtype, x.shape, tf.reshape(x, [-1]).numpy().tolist())) for x in ({}, {})]\n"
    show += "assert len(set(__answer__)) == 1, __answer__"
    sources = [show.format(f"once[{wire.key(t)!r}]", expressions.tensor_expression(t)) for t in drawn]
    assert sum(isinstance(wire.key(t), bytes) for t in drawn) > 100
    assert [one.text for one in sandbox.fork(sources) if one.ending is not Ending.RETURNED] == []


def test_a_plain_call_runs_on_tensors_that_have_guard_pages(sandbox):
    for size in range(16, 16 * 9, 16):
        calls = [wire.plain_calls(planted("ReadPast", index, size)) for index in (size - 1, size)]
        assert [one.signal for one in sandbox.fork(calls, RunConfig(guard=Guard.OVERFLOW))] == [None, "SIGSEGV"]


def test_a_script_reads_as_a_person_would_write_it():
    scatter = call(
        "tf.raw_ops.ResourceScatterUpdate",
        resource=tensor("float32", [1], [0], "handle"),
        indices=tensor("int32", [1], [0], "list"),
        updates=tensor("float64", [3], [0]),
    )
    assert repro.standalone(Case((scatter,)), NO_EXTRAS, ["TensorFlow 2.11.0, CPU"]) == (
        "# TensorFlow 2.11.0, CPU\nimport tensorflow as tf\n\nvariable = tf.Variable([0.0])\n"
        "tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=[0], updates=tf.zeros([3], tf.float64))\n"
    )


@pytest.mark.parametrize("mode", ["eager", "graph", "xla", "session"])
def test_every_mode_runs_the_kernel(sandbox, mode):
    def gather(index):
        arguments = {"a": tensor("float32", [2, 3], form="variable"), "b": tensor("float32", [index, 2])}
        return render.body(Case((call("tf.raw_ops.MatMul", **arguments),), RunConfig(mode=mode)))

    assert [outcome.ending for outcome in sandbox.fork([gather(3), gather(4)])] == [Ending.RETURNED, Ending.RAISED]


@pytest.mark.parametrize(
    "data",
    [
        {"api": "os.system('x');tf.abs", "args": []},
        {"api": "tf.__class__.__init__", "args": []},
        {"api": "tf.abs\n", "args": []},
        {"api": "tf.abs", "args": [["x=print(1),y", 1]]},
        {"api": "tf.abs", "args": [["x", {"dtype": "float32);print(1"}]]},
        {"api": "tf.abs", "args": [["x", {"tensor": ["float32", ["print(1)"], [1]]}]]},
        {"api": "tf.abs", "args": [["x", {"function": ["print(1)", None]}]]},
        {"api": "tf.abs", "args": [["x", {"function": ["all", ["int32);print(1"]]}]]},
        {"api": "tf.abs", "args": [["x", {"result": [0, "__class__"]}]]},
        {"api": "tf.abs", "args": [["x", {"result": [1, None]}]]},
        {"api": "tf.abs", "args": [["x", {"tensor": ["float32", [2**62] * 300, [1, 2]]}]]},
        {"api": "call", "args": [["self", "print"]]},
        {"api": "tf.abs", "args": [["x", 2**600]]},
    ],
)
def test_nothing_in_a_stored_call_can_become_code(data):
    first = {"api": "tf.abs", "args": []}
    codec.decode({"calls": [first, first]})
    with pytest.raises(codec.Malformed):
        codec.decode({"calls": [first, data]})


def test_calls_that_all_need_each_other_render_at_once():
    calls = [call("tf.Variable", x=[Ref(earlier) for earlier in range(index)]) for index in range(60)]
    assert render.body(Case(tuple(calls), RunConfig(mode=Mode.GRAPH))).count("tf.Variable") == 60


def test_a_wrapped_layer_is_built_outside_the_function(sandbox):
    layers = call("tf.keras.layers.SimpleRNNCell", units=2), call("tf.keras.layers.RNN", cell=Ref(0))
    use = Call("call", (("self", Ref(1)), ("", tensor("float32", [1, 2, 2]))))
    assert sandbox.fork([render.body(Case((*layers, use), RunConfig(mode=Mode.GRAPH)))])[0].ending is Ending.RETURNED


def test_deep_and_widely_shared_lists_are_refused():
    deep, wide = [], [0] * 10
    for _ in range(100):
        deep = [deep]
    for _ in range(12):
        wide = [wide] * 10
    for value, word in (deep, "nested"), (wide, "parts"):
        with pytest.raises(codec.Malformed, match=word):
            codec.decode({"calls": [{"api": "tf.abs", "args": [["x", value]]}]})
