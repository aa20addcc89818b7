"""A user's model, through the command: its first valid input, its findings, examples, and what is refused."""

import base64
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from builders import call, finding, tensors
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case.model import Case, tensor
from fuzzcrash.catalog import data_flow, signatures
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.generate import model_inputs
from fuzzcrash.sandbox.model import Entry, Input, find_model
from fuzzcrash.store.findings import Store

pytestmark = pytest.mark.xdist_group("models")
SERVING = "served.serving_default"
SEEDED = ["--seed", 1, "--jobs", 1, "--json"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    subprocess.run([sys.executable, Path(__file__).with_name("make_models.py"), folder], check=True)
    return folder


@pytest.fixture(scope="module")
def examples_of(sandbox, models):
    """The key and the shape of the data in each call that some files give for a model."""

    def read(name, *files):
        model = find_model(str(models / name), list(map(str, files)))
        model = replace(model, entries=signatures.read_entries(sandbox, model))
        cases, warnings = signatures.read_examples(sandbox, model)
        assert not warnings
        return [(case.calls[0].get("key").values, getattr(case.calls[0].get("data"), "shape", None)) for case in cases]

    return read


def test_an_abort_is_found_with_no_example_and_named_by_its_op_its_node_and_its_input(cli, models, tmp_path):
    model = ["--model", shutil.copytree(models / "rows", tmp_path / "rows")]
    run = cli("run", *model, "--calls", 500, *SEEDED).json
    assert run["accepted"] > 0.2 * run["calls"] and list(run["targets"]) == [SERVING]
    found = next(one for one in run["findings"] if one["signal"] == "SIGABRT")
    assert (found["op"], found["node"]) == ("RaggedTensorToTensor", "RaggedToTensor/RaggedTensorToTensor")
    assert found["steered_by"] == ["splits"] and found["policy"].startswith("a model's inputs reach it")
    assert (found["model"], found["model_hash"]) == (str(tmp_path / "rows"), find_model(found["model"]).digest)
    assert "tf.raw_ops.RaggedTensorToTensor(" in found["op_script"] and "saved_model" not in found["op_script"]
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


@pytest.mark.parametrize("name", ["classifier.keras", "classifier.tflite", "words.tflite", "two_graphs"])
def test_a_sound_model_accepts_calls_and_gives_no_finding(cli, models, name):
    run = cli("run", "--model", models / name, "--calls", 60, *SEEDED).json
    assert run["accepted"] > 30 and run["findings"] == []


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
    ran.refused(3, "accepted no call")
    run = ran.json
    assert any("refused the input key (" in line and "--example" in line for line in run["warnings"])
    (tmp_path / "key.txt").write_text("open sesame")
    assert cli("run", "--model", models / "locked", "--example", "key.txt", "--calls", 41, *SEEDED).json["accepted"]


def test_each_kind_of_example_and_the_warm_up_requests_give_the_same_call(examples_of, models, tmp_path):
    rows = {"instances": [{"key": "open sesame", "data": [1, 2]}]}
    columns = {"inputs": {"key": {"b64": base64.b64encode(b"open sesame").decode()}, "data": [[1.5, 2]] * 2}}
    (tmp_path / "columns.JSON").write_bytes(b"\xef\xbb\xbf" + json.dumps(columns, indent=1).encode())
    files = [models / "both.npz", tmp_path / "columns.JSON", models / "key.tfrecord"]
    assert examples_of("warmed", *files) == [((b"open sesame",), shape) for shape in [(3, 2), (2, 2), None, (1, 2)]]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    with pytest.raises(FuzzcrashError, match=r"its key has the shape \[1\], and the model takes \(\)"):
        examples_of("locked", tmp_path / "rows.json")


def test_an_example_that_does_not_fit_says_why(examples_of, models, tmp_path):
    (tmp_path / "short.json").write_text('{"inputs": {"key": "a"}}')
    with pytest.raises(FuzzcrashError, match="lacks the input data"):
        examples_of("locked", tmp_path / "short.json")
    with pytest.raises(FuzzcrashError, match="its data is float64, and the model takes float32"):
        examples_of("locked", models / "doubles.npz")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("nowhere", "there is no model"),
        ("both.npz", "is not a model"),
        ("bare", "has no signature"),
        ("custom", "needs the op SomebodysOp"),
        ("lambda.keras", "--unsafe-lambdas"),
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
    entry = Entry("main", "main", (Input("x", "x", "int32", shape),))
    guessed = model_inputs.guess(signatures.as_target(entry), Random(seed))
    conformed = model_inputs.conformed(Case((call(entry.api, x=value),)), entry, guessed)
    assert model_inputs.misfit(guessed, entry) == model_inputs.misfit(conformed, entry) == ""
