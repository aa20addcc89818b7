"""A user's model, through the command: its first valid input, its findings, examples, and what is refused."""

import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from random import Random

import pytest
from builders import call, finding, tensors
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case.model import Case, tensor
from fuzzcrash.catalog import data_flow, signatures
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.generate.models import model_inputs
from fuzzcrash.sandbox.models.model import Entry, Input, find_model
from fuzzcrash.store.findings import Store

pytestmark = pytest.mark.xdist_group("models")
SERVING = "served.serving_default"
SEEDED = ["--seed", 1, "--jobs", 1, "--json"]


def test_an_abort_is_found_with_no_example_and_named_by_its_op_its_node_and_its_input(cli, models, tmp_path):
    model = ["--model", shutil.copytree(models / "rows", tmp_path / "rows")]
    run = cli("run", *model, "--calls", 500, *SEEDED).json
    assert run["accepted"] > 0.2 * run["calls"] and list(run["targets"]) == [SERVING]
    found = next(one for one in run["findings"] if one["signal"] == "SIGABRT")
    assert (found["op"], found["node"]) == ("RaggedTensorToTensor", "RaggedToTensor/RaggedTensorToTensor")
    assert found["in_declared_shape"] and "Its input is inside the declared shape" in cli("show", found["id"]).stdout
    assert found["steered_by"] == ["splits"] and found["policy"].startswith("a model's inputs reach it")
    assert (found["model"], found["model_hash"]) == (str(tmp_path / "rows"), find_model(found["model"]).digest)
    (found,) = cli("minimize", found["id"], "--json", *model).json
    assert (
        found["in_declared_shape"]
        and "tf.raw_ops.RaggedTensorToTensor(" in found["op_script"]
        and "saved_model" not in found["op_script"]
    )
    assert (tmp_path / found["repro"]).with_suffix(".op.py").read_text() == found["op_script"]
    # Alone, the op dies of another signal. A report's title is that of the script which it holds.
    header, report = found["op_script"].partition("\n")[0], cli("report", found["id"]).stdout
    assert report.startswith(f"# `{header.removeprefix('# ')}`\n") and header in report
    alone = subprocess.run([sys.executable, (tmp_path / found["repro"]).with_suffix(".op.py")], cwd=tmp_path)
    assert header.startswith(f"# {signal.Signals(-alone.returncode).name} in ")
    cli("minimize", found["id"]).refused(3, "needs the model", "--model")
    cli("minimize", found["id"], "--model", models / "locked").refused(3, "needs the model")
    assert subprocess.run([sys.executable, tmp_path / found["repro"]], cwd=tmp_path).returncode == -signal.SIGABRT


@pytest.mark.slow
def test_a_finding_is_minimized_within_the_signature_and_replayed_on_a_model_that_has_moved(cli, models, tmp_path):
    run = cli("run", "--model", models / "rows", "--calls", 500, *SEEDED).json
    found = next(one for one in run["findings"] if one["signal"] == "SIGABRT")
    moved = ["--model", shutil.copytree(models / "rows", tmp_path / "moved")]
    (small,) = cli("minimize", found["id"], "--json", *moved).json
    assert small["minimized"] and "splits=tf.constant([" in small["script"] and small["op"] == "RaggedTensorToTensor"
    assert cli("replay", found["id"], "--json", *moved).json[0]["results"][0]["verdict"] == "fails"


@pytest.mark.parametrize(
    "name", ["classifier.keras", "classifier.h5", "classifier.tflite", "words.tflite", "two_graphs", "guarded"]
)
def test_a_sound_model_accepts_calls_and_gives_no_finding(cli, models, name):
    ran = cli("run", "--model", models / name, "--declared-shapes", "--calls", 60, "--fail-on", "any", *SEEDED)
    assert ran.json["accepted"] > 20 and ran.json["findings"] == [] and ran.returncode == 0
    (nodes,) = ran.json["targets"].values()
    assert nodes["nodes_ran"] == nodes["nodes"] > 0 and nodes["first_not_passed"] is None


@pytest.mark.slow
def test_a_model_with_a_large_activation_gets_room_for_it(cli, models):
    assert cli("run", "--model", models / "wide", "--calls", 40, *SEEDED).json["accepted"]


def test_the_same_bug_in_another_model_is_another_finding_and_in_a_retrained_one_it_is_not(tmp_path):
    store = Store(tmp_path)
    added = [store.add(finding(model=path, model_hash=digest), "")[1] for path, digest in ["a1", "b2", "a3", "c2"]]
    assert added == [True, True, False, False]


@pytest.mark.slow
def test_a_run_that_gets_nowhere_names_the_input_and_an_example_mends_that(cli, models, tmp_path):
    ran = cli("run", "--model", models / "locked", "--calls", 40, "--fail-on", "new", *SEEDED)
    ran.refused(3, "cannot vouch", "refused the input key")
    run = ran.json
    assert any("refused the input key (" in line and "--example" in line for line in run["warnings"])
    (tmp_path / "key.txt").write_text("open sesame")
    assert cli("run", "--model", models / "locked", "--example", "key.txt", "--calls", 41, *SEEDED).json["accepted"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("nowhere", "there is no model"),
        ("both.npz", "is not a model"),
        ("bare", "has no signature"),
        ("custom", "needs the op SomebodysOp"),
        ("lambda.keras", "--unsafe-lambdas"),
        ("lambda.h5", "--unsafe-lambdas"),
        ("disguised.keras", "--unsafe-lambdas"),
        ("only.weights.h5", "holds weights, and no model"),
    ],
)
def test_a_model_that_cannot_be_fuzzed_gets_one_line(sandbox, models, name, words):
    with pytest.raises(FuzzcrashError, match=words) as refusal:
        signatures.read_entries(sandbox, find_model(str(models / name)))
    assert "\n" not in str(refusal.value)


@pytest.mark.slow
def test_a_model_that_is_larger_than_the_memory_is_refused(cli, tmp_path):
    with (tmp_path / "large.tflite").open("wb") as file:
        file.truncate(257 << 20)
    cli("run", "--model", "large.tflite", "--memory", "256M").refused(3, "257 MB", "--memory")
    assert not (tmp_path / "crashes").exists()


def test_list_keeps_the_findings_in_ops_of_the_model_and_compares_their_attributes(cli, models, tmp_path):
    def decode(channels):
        return Case((call("tf.raw_ops.DecodePng", contents=tensor("string", [], [b""]), channels=channels),))

    store = Store(tmp_path / "crashes")
    store.create()
    for at, (op, case) in enumerate([("DecodePng", decode(1)), ("DecodePng", decode(3)), ("Qr", None)]):
        store.add(finding(op=op, case=case, signature=f"failed-check a.cc:{at} {op}"), "")
    listed = {one["id"]: one["in_model"] for one in cli("list", "--model", models / "rows", "--json").json}
    assert listed == {
        "crash_0001": {"node": "DecodePng", "matches": True, "differences": []},
        "crash_0002": {"node": "DecodePng", "matches": False, "differences": ["it has channels=3, the model 1"]},
    }


@given(st.lists(st.text(max_size=6), max_size=5))
def test_any_keys_become_distinct_keyword_arguments(keys):
    names = data_flow.python_names(keys, "input")
    compile(f"lambda {', '.join(names)}: 0", "", "eval")
    assert len(names) == len(keys)


@given(tensors(), st.none() | st.lists(st.none() | st.integers(0, 3), max_size=3).map(tuple), st.integers())
def test_any_tensor_is_brought_within_the_declared_dtype_and_shape(value, shape, seed):
    entry = Entry("main", "main", (Input("x", "x", "int32", shape),), checks_shapes=True)
    guessed, case = model_inputs.guess(signatures.as_target(entry), Random(seed)), Case((call(entry.api, x=value),))
    conformed = model_inputs.conformed(case, entry, guessed, any_shape=True)
    assert model_inputs.misfit(guessed, entry) == model_inputs.misfit(conformed, entry) == ""
    unchecked = model_inputs.conformed(case, replace(entry, checks_shapes=False), guessed, any_shape=True)
    assert unchecked.calls[0].get("x") == value.change("int32", form="tensor")
