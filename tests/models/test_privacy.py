"""Examples and a model's own data stay out of all that is stored or sent, and a model reads only itself."""

import json
import sqlite3
import zlib
from pathlib import Path

import pytest
from builders import call, finding, tensors
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case import render
from fuzzcrash.case.model import Case, tensor
from fuzzcrash.case.private_data import PrivateData, is_plain
from fuzzcrash.harness import installation
from fuzzcrash.harness.fix_rule import doubt
from fuzzcrash.minimizer.cases.scrub_case import scrubbed
from fuzzcrash.minimizer.finish import Finisher
from fuzzcrash.minimizer.scripts.carry_files import carrying_its_files
from fuzzcrash.minimizer.verify import minimize_and_verify
from fuzzcrash.report import markdown
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage.script import privacy, repro

pytestmark = pytest.mark.xdist_group("models")
SERVING = "served.serving_default"
SEEDED = ["--seed", 1, "--jobs", 1, "--json"]
FORMATS = ["md", "html", "sarif", "test"]


def reading(user=b"PRIVATE-EXAMPLE", splits=(0, 1, 3)):
    return Case((call(SERVING, splits=tensor("int64", [len(splits)], splits), user=tensor("string", [], [user])),))


def all_that_is_stored(folder):
    seeds = sqlite3.connect(folder / ".campaign.sqlite").execute("SELECT known FROM progress").fetchall()
    files = [path.read_bytes() for path in folder.iterdir() if path.is_file()]
    return b"".join([*files, *(zlib.decompress(data) for (data,) in seeds)]).decode("latin-1")


@pytest.mark.slow
def test_neither_an_example_nor_a_file_that_the_model_read_is_stored_or_reported(cli, models, tmp_path):
    (tmp_path / "user.json").write_text(json.dumps({"inputs": {"user": "PRIVATE-EXAMPLE", "splits": [0, 1, 3]}}))
    model = ["--model", models / "reads", "--allow-read", models / "private.txt"]
    texts = [(ran := cli("run", *model, "--example", "user.json", "--calls", 400, *SEEDED)).stdout]
    found = next(one["id"] for one in ran.json["findings"] if one["signal"] == "SIGABRT")
    texts += [all_that_is_stored(tmp_path / "crashes"), cli("minimize", found, *model).stdout]
    texts += [all_that_is_stored(tmp_path / "crashes"), cli("list", "--json").stdout]
    texts += [cli("report", found, "--format", name).stdout for name in FORMATS]
    assert (tmp_path / "crashes" / f"{found}.op.py").exists() and all(texts)
    assert not [text for text in texts if any(piece in text for piece in ("PRIV", "VATE", "E-EX", "MPLE", "-FIL"))]
    # Without its file the model raises, which is no fix.
    cli("minimize", found, *model[:2]).refused(3, "--allow-read")
    assert cli("replay", found, *model[:2], "--json").json[0]["results"][0]["verdict"] == "cannot run"


@pytest.mark.slow
def test_bytes_that_the_fault_needs_stay_and_each_text_says_so_at_its_top(cli, models, tmp_path):
    inputs = {"key": ["open sesame"], "ids": [918273645, 2, 3], "splits": [0, 1, 3]}
    (tmp_path / "key.json").write_text(json.dumps({"inputs": inputs}))
    ran = cli("run", "--model", models / "batch", "--example", "key.json", "--calls", 400, *SEEDED)
    found = next(one for one in ran.json["findings"] if one["signal"] == "SIGABRT")
    script = (tmp_path / found["repro"]).read_text()
    assert script.startswith(f"# {found['private']}\n") and "open sesame" in script
    assert (tmp_path / found["request"]).read_text().startswith('{"notice": "PRIVATE')
    assert "918273645" not in all_that_is_stored(tmp_path / "crashes")
    for name in FORMATS:
        text = cli("report", found["id"], "--format", name).stdout
        assert "PRIVATE: " in text.rpartition("<body>")[2][:400], name


@pytest.mark.slow
def test_a_finding_that_was_stored_unchecked_says_so_until_it_is_minimized(with_model, models, tmp_path):
    examiner = with_model("reads", readable=(str(models / "private.txt"),))
    (old,) = examiner.examine(reading(splits=(0, 1, -1)))
    old.repro.minimized = old.repro.studied = True
    assert markdown.render([View(tmp_path / "old.pkl", old)]).startswith("> **PRIVATE: this may hold")
    new = minimize_and_verify(old, Finisher(examiner))
    assert new.repro.op_script and "PRIVATE" not in repr(new) + repro.script(new, examiner.sandbox.environment)


def test_a_weight_in_an_error_is_neither_printed_nor_stored(cli, models, tmp_path):
    ran = cli("run", "--model", models / "asserts", "--declared-shapes", "--calls", 20, *SEEDED)
    assert "assertion failed: [*]" in ran.stderr
    assert "5625" not in ran.stdout + all_that_is_stored(tmp_path / "crashes")
    assert PrivateData([tensor("int64", [], [918273])]).redacted("918273 is not in [0, 100)") == "* is not in [0, 100)"


def test_a_script_that_carries_a_data_file_says_so(tmp_path):
    for name in "app.py", "small.tflite":
        (tmp_path / name).write_text("x = 'y'")
    sources = [carrying_its_files(text, [str(tmp_path)]) for text in ("import app", "import app\nopen('small.tflite')")]
    assert [repro.header(finding(case=None, statements=one))[0][:7] for one in sources] == ["SIGABRT", "PRIVATE"]


def test_a_crash_that_was_never_confirmed_is_stored_without_the_example_too():
    private = PrivateData([tensor("string", [], [b"PRIVATE-EXAMPLE"]), tensor("int64", [], [918273645])])
    words = "Check failed: cannot parse 'xRIVATE-EXAMP'"
    texts = {"log": f"F0000 a.cc:1] {words}\n", "evidence": words, "title": f"SIGABRT in Op: {words}"}
    found = finding(case=reading(b"xRIVATE-EXAMP", (0, -918273646, -7)), model="m", confirmed=False, **texts)
    cleared = privacy.cleared(found, private)
    assert cleared.case == reading(b"a" * 13, (0, 1, -7)) and "VATE" not in repr(cleared)
    assert "cannot parse 'x************'" in cleared.diagnosis.title


@given(st.lists(tensors(["tensor"]), min_size=1, max_size=3), st.binary(min_size=1, max_size=8), st.binary(max_size=30))
def test_scrubbing_keeps_each_shape_and_only_the_bytes_that_are_needed(others, needed, rest):
    arguments = {f"x{at}": one for at, one in enumerate(others)}
    case = Case((call("served.main", key=tensor("string", [], [needed + rest]), **arguments),))
    clean = scrubbed(case, lambda one: one.calls[0].get("key").values[0].startswith(needed), {})
    (key,), *tail = (value.values for value in clean.values() if value.size)
    assert [value.shape for value in clean.values()] == [value.shape for value in case.values()]
    assert key.startswith(needed) and len(key) == len(needed + rest) and is_plain(key[len(needed) :])
    assert all(is_plain(value) for values in tail for value in values)


def test_a_file_that_a_model_can_no_longer_find_or_read_is_no_fix(with_model, models):
    examiner, secret = with_model("reads", readable=(str(models / "private.txt"),)), models / "private.txt"
    script = repro.standalone(reading(), examiner.sandbox.environment)
    secret.rename(moved := secret.with_suffix(".moved"))
    try:
        missing = examiner.run(reading(), script, is_script=True).text
    finally:
        moved.rename(secret)
    assert missing.startswith("NotFoundError") and doubt(f"\nfaulting call: raised {missing}\n", False)


def test_packages_that_are_links_count_as_the_installation(tmp_path, monkeypatch):
    for name in "tensorflow", "numpy":
        (tmp_path / "cache" / name).mkdir(parents=True)
        (tmp_path / "cache" / name / "__init__.py").touch()
    (packages := tmp_path / "site-packages").joinpath("tensorflow").mkdir(parents=True)
    (packages / "tensorflow" / "__init__.py").symlink_to(tmp_path / "cache" / "tensorflow" / "__init__.py")
    (packages / "numpy").symlink_to(tmp_path / "cache" / "numpy")
    monkeypatch.setattr("sys.path", [str(packages)])
    readable = {Path(place).resolve() for place in installation.readable()}
    assert {tmp_path / "cache" / "tensorflow", tmp_path / "cache" / "numpy"} <= readable and tmp_path not in readable


def test_a_model_reads_only_itself_and_what_the_user_allows(with_model, models):
    allowed, held = with_model("reads", readable=(str(models / "private.txt"),)), with_model("reads")
    assert allowed.run(reading(), render.body(reading())).ending is Ending.RETURNED
    script = repro.standalone(reading(), held.sandbox.environment)
    for outcome in held.run(reading(), render.body(reading())), held.sandbox_for(reading()).interpreter(script):
        assert outcome.text.startswith("PermissionDeniedError")
    assert held.sandbox.fork([f"open({str(models / 'private.txt')!r})"])[0].ending is Ending.RETURNED


@pytest.mark.slow
def test_a_folder_on_the_search_path_gives_a_model_its_code_and_not_its_data(cli, models):
    ran = cli("run", "--model", models / "reads", "--calls", 40, "--fail-on", "any", env={"PYTHONPATH": str(models)})
    ran.refused(3, "PermissionDeniedError", "--allow-read")
