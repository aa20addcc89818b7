"""A model gets what a server would give it, and a gate passes only if its signatures were really tried."""

import json
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from builders import call, finding, tensors
from hypothesis import given

from fuzzcrash.case import render
from fuzzcrash.case.model import Case, tensor
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.finding import models
from fuzzcrash.triage.script import requests

pytestmark = pytest.mark.xdist_group("models")
SERVING = "served.serving_default"
GATE = ["--seed", 1, "--jobs", 1, "--json", "--fail-on", "any"]
_CONV = """
import tensorflow as tf
layers = [tf.keras.Input([8, 8, 3]), tf.keras.layers.Conv2D(2, 3, use_bias=False), tf.keras.layers.Flatten()]
tf.saved_model.save(tf.keras.Sequential(layers), "conv")
"""


def served(value, shape="[null]", **fields):
    signature = {"declared_shapes": {"x": shape}, "served_as": "main", "input_keys": {"x": "the x"}}
    return finding(case=Case((call("served.main", x=value),)), model="m", privacy="clean", **(signature | fields))


@pytest.mark.parametrize("shape", [(), (2, 3), (1,) * 254, (0, 2**31, 2**31)])
def test_a_saved_model_is_fed_any_shape_unless_a_front_end_checks_it(with_model, shape):
    def ending(case, **options):
        return with_model("half", **options).run(case, render.body(case)).ending

    case = Case((call("served.health", d=tensor("float32", shape)),))
    assert (ending(case), ending(case, checks_shapes=True)) == (Ending.RETURNED, Ending.RAISED)
    assert ending(Case((call("served.health", d=tensor("int32", shape)),))) is Ending.RAISED


@pytest.mark.slow
def test_a_crash_outside_the_declared_shape_says_so_and_comes_with_its_request(cli, models, tmp_path):
    run = ["run", "--model", models / "pair", "--calls", 600, *GATE]
    assert cli(*run, "--declared-shapes").returncode == 0
    found = next(one for one in cli(*run).json["findings"] if one["op"] == "RaggedTensorToTensor")
    assert found["in_declared_shape"] is False and "outside the declared shape" in cli("report", found["id"]).stdout
    request = json.loads((tmp_path / found["request"]).read_text())
    assert request["signature_name"] == "serving_default" and len(request["inputs"]["splits"]) > 2
    assert subprocess.run([sys.executable, found["repro"]], cwd=tmp_path).returncode == -signal.Signals[found["signal"]]
    replayed = cli("replay", found["id"], "--model", models / "pair", "--declared-shapes", "--json")
    assert replayed.json[0]["results"][0]["verdict"] == "cannot run"


@pytest.mark.old
def test_a_wrong_rank_aborts_a_convolution_on_an_old_release(cli, old_python, tmp_path):
    subprocess.run([old_python("tf211"), "-c", _CONV], cwd=tmp_path, check=True)
    ran = cli("run", "--model", "conv", "--python", old_python("tf211"), "--calls", 300, *GATE)
    assert ran.returncode == 1
    assert ("Conv2D", False) in [(one["op"], one["in_declared_shape"]) for one in ran.json["findings"]]


@pytest.mark.slow
def test_sparse_and_ragged_signatures_are_targets_and_one_that_cannot_be_fed_is_not_passed(cli, models):
    model = ["--model", models / "mixed"]
    ran = cli("run", *model, SERVING, "--calls", 1500, *GATE)
    assert ran.returncode == 1 and "SparseTensorDenseMatMul" in [one["op"] for one in ran.json["findings"]]
    assert ran.json["targets"][SERVING]["nodes_ran"] == 1 and ran.json["findings"][0]["request"] is None
    ran = cli("run", *model, "--exclude", SERVING, "--calls", 80, *GATE)
    ran.refused(3, "served.opaque accepted no call", "takes a resource or a variant")
    ragged = ran.json["targets"]["served.ragged"]
    assert ragged["nodes_ran"] == ragged["nodes"] > 1 and len(ran.json["untried"]) == 1


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("sparse.keras", ["x_indices", "x_values", "x_dense_shape"]), ("ragged.keras", ["ids_values", "ids_row_splits"])],
)
def test_a_keras_model_is_fed_its_sparse_or_ragged_input_as_one(with_model, cli, models, name, inputs):
    (entry,) = with_model(name).sandbox.environment.model.entries
    assert [one.name for one in entry.inputs] == inputs
    nodes = cli("run", "--model", models / name, "--calls", 16, *GATE).json["targets"][SERVING]
    assert nodes["accepted"] and nodes["nodes_ran"] == nodes["nodes"] > 0


@pytest.mark.parametrize(
    ("name", "words", "op"),
    [
        ("half", "refused the input key", "GatherV2"),
        ("batch", "accepted only calls with an empty input", "GatherV2"),
        ("branch", "was tried only in part", "Sin"),
    ],
)
def test_a_gate_does_not_pass_a_signature_that_was_not_exercised(cli, models, name, words, op):
    ran = cli("run", "--model", models / name, "--calls", 400, *GATE)
    ran.refused(3, SERVING, "--example")
    nodes = ran.json["targets"][SERVING]
    assert words in ran.stderr or (name == "half" and "empty input" in ran.stderr)
    assert 0 < nodes["nodes_ran"] < nodes["nodes"] and nodes["first_not_passed"]["op"] == op


def test_a_few_nodes_that_never_ran_are_a_warning(cli, models):
    ran = cli("run", "--model", models / "rare", "--declared-shapes", "--calls", 20, *GATE)
    (warning,) = ran.json["warnings"]
    assert ran.returncode == 0 and "a part that was not tried" in warning and "(Sin) was never passed" in warning


def test_the_summary_names_the_node_of_a_lite_model_that_stops_every_call(cli, models):
    ran = cli("run", "--model", models / "pick.tflite", "--declared-shapes", "--calls", 4, "--seed", 1, "--jobs", 1)
    assert ran.returncode == 0 and "warning: served.serving_default refused" in ran.stderr
    assert "1 of 2 nodes ran on a non-empty input" in ran.stdout and "(GATHER) was never passed" in ran.stdout


def test_a_lite_model_gets_a_new_interpreter_after_an_error(with_model):
    sandbox = replace(with_model("pick.tflite").sandbox, serves=True)
    calls = [f"{SERVING}(ids=tf.constant([{index}, {index}]))" for index in (-1000, 0)]
    is_the_first = "__answer__ = loaded.setdefault('first', loaded['model']) is loaded['model']"
    outcomes = sandbox.fork([is_the_first, calls[0], is_the_first, calls[1], is_the_first, calls[0]])
    assert [one.text[:12] for one in outcomes] == ["True", "", "True", "RuntimeError", "False", ""]


@given(tensors(forms=["tensor"]))
def test_a_request_has_the_shape_and_the_elements_of_its_input_or_there_is_none(value):
    found = served(value)
    if not (text := requests.rest_request(found)):
        assert "gRPC" in models.why_no_request(found)
        return
    sent = np.array(
        json.loads(text, object_hook=lambda one: "bytes" if "b64" in one else one)["inputs"]["the x"], object
    )
    assert sent.shape == value.shape
    assert value.dtype == "string" or repr(sent.reshape(-1).tolist()) == repr(value.listed())


def test_an_input_inside_the_declared_shape_replaces_one_outside_it_and_its_request(tmp_path):
    store, request = Store(tmp_path), tmp_path / "crash_0001.request.json"
    store.add(served(tensor("int32", [0, 2])), "")
    assert not request.exists()
    for shape in [2], [1, 1]:
        stored, _ = store.add(served(tensor("int32", shape)), "")
        assert models.is_in_the_declared_shapes(stored)
        assert json.loads(request.read_text()) == {"signature_name": "main", "inputs": {"the x": [1, 1]}}
