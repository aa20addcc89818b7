"""The command line, as a user meets it."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
from builders import call, finding, planted, step

from fuzzcrash import __version__
from fuzzcrash.case.model import Case
from fuzzcrash.errors import CannotRun
from fuzzcrash.minimizer.runnable import check_runnable
from fuzzcrash.store import findings
from fuzzcrash.store.findings import Store

FINDING_FIELDS = (
    "id kind api op signal title file repro also severity status device tensorflow first_seen minimized".split()
)


def put(tmp_path, *findings):
    folder = Store(tmp_path / "crashes")
    folder.create()
    for one in findings:
        folder.add(one, "print('script')\n")
    return folder


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_whole_loop(cli, tmp_path, planted_library, sandbox):
    library = ["--op-library", planted_library]
    run = cli(
        "run",
        "planted.DivideByZero",
        "planted.Correct",
        "--calls",
        300,
        "--seed",
        1,
        "--mode",
        "eager",
        "--json",
        "--fail-on",
        "new",
        *library,
    )
    assert run.returncode == 1, run.stderr
    assert run.json["calls"] == sum(one["calls"] for one in run.json["targets"].values()) == 300
    (found,) = run.json["findings"]
    assert set(FINDING_FIELDS) <= set(found)
    assert (found["id"], found["signal"], found["op"], found["minimized"]) == (
        "crash_0001",
        "SIGFPE",
        "DivideByZero",
        True,
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corpus", "crashes"]
    assert sandbox.interpreter((tmp_path / found["repro"]).read_text()).signal == "SIGFPE"
    assert cli("list", "--new", "--json").json == run.json["findings"]
    assert "planted.DivideByZero(data=[0.0], index=0)" in cli("show", 1).stdout

    again = cli(
        "run", "planted.DivideByZero", "--calls", 150, "--mode", "eager", "--seed", 1, "--fail-on", "new", *library
    )
    assert (again.returncode, "0 new" in again.stdout, "\x1b" in again.stdout + again.stderr) == (0, True, False)
    assert cli("list", "--new", "--json").json == []
    assert cli("list", "--json").json[0]["count"] > found["count"]

    replay = cli("replay", "crash_0001.pkl", "--json", *library)
    assert (replay.returncode, replay.json[0]["results"][0]["verdict"]) == (1, "fails")
    unnamed = cli("replay", 1)
    assert (unnamed.returncode, "cannot run" in unnamed.stdout, "--op-library" in unnamed.stdout) == (3, True, True)


@pytest.mark.slow
def test_minimize_prints_the_script_keeps_the_original_and_is_idempotent(cli, tmp_path, examiner, planted_library):
    (found,) = examiner.examine(planted("NullRead", -12345, size=20))
    folder = put(tmp_path, found)
    first = cli("minimize", "crash_0001.pkl", "-o", "repro.py", "--op-library", planted_library)
    script = (tmp_path / "repro.py").read_text()
    assert first.returncode == 0 and script.rstrip() in first.stdout and "characters ->" in first.stdout
    assert script.startswith("# SIGSEGV in NullRead: read at address 0x0\n") and script.endswith("index=-1)\n")
    assert findings.load(folder.path("crash_0001")).repro.original == found.case
    before = snapshot(tmp_path)
    assert cli("minimize", 1, "--op-library", planted_library).returncode == 0
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_what_does_not_fail_is_gone_and_is_not_minimized(cli, tmp_path):
    put(tmp_path, finding())
    before = snapshot(tmp_path)
    cli("minimize", 1).refused(1, "does not fail")
    assert snapshot(tmp_path) == before
    gone = cli("replay", 1)
    assert (gone.returncode, "gone: returns" in gone.stdout) == (0, True)


@pytest.mark.slow
def test_minimize_imports_a_pasted_script(cli, tmp_path):
    (tmp_path / "report.py").write_bytes(b"\xef\xbb\xbf```python\r\n>>> tf.signal.rfft(tf.ones([2]), [0])\r\n```\r\n")
    done = cli("minimize", "report.py", "--json")
    assert "executing report.py" in done.stderr
    assert (done.json[0]["api"], done.json[0]["op"], done.json[0]["minimized"]) == ("tf.signal.rfft", "RFFT", True)


@pytest.mark.parametrize(
    ("stored", "status", "words"),
    [
        (finding(case=Case((call("os.mkdir", path="made"),))), 3, "no target os.mkdir"),
        (finding(case=Case((call("tf.load_op_library", library_filename="x.so"),))), 2, "outside code"),
        (finding(case=Case((call("evil.run"),)), modules=["evil"]), 3, "--module evil"),
        (finding(original=Case((call("os.mkdir", path="made"),))), 3, "no target os.mkdir"),
        (finding(case=None, statements="open('made', 'w')"), 2, "--run-script"),
        (finding(case=Case((call("tf.abs"), step("tf.keras.backend.update", 0)))), 2, "as a method"),
    ],
    ids=["foreign", "unsafe", "module", "original", "script", "method"],
)
def test_a_strangers_finding_runs_nothing_of_its_own_choice(cli, tmp_path, stored, status, words):
    put(tmp_path, stored)
    before = snapshot(tmp_path)
    cli("minimize", 1).refused(status, words)
    replay = cli("replay", 1)
    assert (replay.returncode, words in replay.stdout + replay.stderr) == (status, True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run", "tf.raw_ops.conv2d"], 2, "Did you mean tf.raw_ops.Conv2D?"),
        (["run", "--time", "soon"], 2, "not a duration"),
        (["run", "--jobs", "0"], 2, "not a count"),
        (["run", "--mode", "lazy"], 2, "not a mode"),
        (["run", "--compare", "abacus"], 2, "not a side"),
        (["run", "--compare", "gpu"], 3, "not available"),
        (["run", "--compare", "python:missing"], 3, "cannot start"),
        (["run", "--out", "file/crashes"], 2, "--out"),
        (["run", "--out", "/proc/crashes"], 2, "--out"),
        (["run", "--python", "missing"], 3, "cannot start"),
        (["run", "--python", "/bin/true"], 3, "Python"),
        (["run", "--module", "missing"], 3, "no module missing"),
        (["run", "--op-library", "missing.so"], 3, "no op library"),
        (["minimize", "missing.pkl"], 2, "no finding"),
        (["show", "file"], 2, "not a finding"),
        (["replay", "file"], 2, "not a finding"),
        (["import", "missing.py"], 2, "cannot read"),
        (["triage", "--mark", "fixed"], 2, "need a finding"),
        (["frobnicate"], 2, "--help"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_gets_one_line_and_changes_nothing(cli, tmp_path, catalog, arguments, status, words):
    (tmp_path / "file").write_text("text")
    done = cli(*arguments)
    done.refused(status, words)
    assert (done.stdout, len(done.stderr.splitlines()), os.listdir(tmp_path)) == ("", 1, ["file"])


@pytest.mark.parametrize(
    ("module", "words"),
    [(None, "has no TensorFlow"), ("import os; os.abort()", "SIGABRT"), ("__version__ = '2.1.0'", "too old")],
    ids=["absent", "crashes", "old"],
)
def test_a_python_with_no_usable_tensorflow_cannot_run(cli, tmp_path, module, words):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    if module:
        (next((tmp_path / "env").glob("lib/*/site-packages")) / "tensorflow.py").write_text(module)
    before = snapshot(tmp_path)
    cli("run", "--python", "env/bin/python").refused(3, words)
    assert snapshot(tmp_path) == before


def test_nothing_in_the_working_folder_is_imported(tmp_path):
    (tmp_path / "json.py").write_text("open('made', 'w')")
    ask = "from fuzzcrash.sandbox.environment import probe; probe()"
    subprocess.run([sys.executable, "-P", "-c", ask], cwd=tmp_path, check=True)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("broken", ["raise RuntimeError", "import os; os.abort()"])
def test_an_import_that_fails_is_no_verdict(tmp_path, sandbox, monkeypatch, broken):
    (tmp_path / "absl.py").write_text(broken)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(CannotRun, match="cannot import TensorFlow"):
        sandbox.interpreter("import tensorflow")


def test_a_script_that_uses_a_missing_op_cannot_run(cli, tmp_path):
    put(tmp_path, finding(case=None, statements="import tensorflow as tf\ntf.raw_ops.NoSuchOp()"))
    done = cli("replay", 1, "--run-script")
    assert (done.returncode, "cannot run" in done.stdout) == (3, True)


def test_a_file_op_is_not_replayed_where_nothing_holds_it_in(sandbox, catalog):
    bare = replace(sandbox, environment=replace(sandbox.environment, without=("landlock", "mounts")))
    with pytest.raises(CannotRun, match="no file sandbox"):
        check_runnable(finding(case=Case((call("tf.raw_ops.WriteFile"),))), bare, catalog, scripts=False)


@pytest.mark.slow
def test_a_module_adds_targets_and_its_script_imports_it(cli, tmp_path):
    source = "import tensorflow as tf\ndef spectrum(x, length):\n    return tf.signal.rfft(x, [length])\n"
    (tmp_path / "mine.py").write_text(source)
    done = cli(
        "run",
        "mine.*",
        "--module",
        "mine",
        "--calls",
        600,
        "--seed",
        1,
        "--mode",
        "eager",
        "--json",
        env={"PYTHONPATH": "."},
    )
    found = next(one for one in done.json["findings"] if one["op"] == "RFFT")
    assert "\nimport mine\n" in (tmp_path / found["repro"]).read_text()


def test_targets_gives_reasons_and_the_commonest_error(cli, fuzz):
    fuzz("tf.raw_ops.CheckPinned", calls=50)
    rows = {row["name"]: row for row in cli("targets", "tf.raw_ops.*", "--json").json}
    assert len(rows) > 1400 and rows["tf.raw_ops.Add"]["skipped"] is None
    assert "by design" in rows["tf.raw_ops.Abort"]["skipped"]
    assert "not pinned" in rows["tf.raw_ops.CheckPinned"]["error"]


def test_marks_hide_findings_from_the_list_but_not_from_json(cli, tmp_path):
    put(tmp_path, finding(), finding(signature="other", severity="high"))
    assert cli("triage", 2, "--mark", "reported", "--link", "https://example.org/7").returncode == 0
    assert cli("triage", 1, "--mark", "ignored").returncode == 0
    assert "crash_0001" not in cli("list").stdout and "crash_0001" in cli("list", "--all").stdout
    rows = [(one["id"], one["status"], one["link"]) for one in cli("list", "--json").json]
    assert rows == [("crash_0002", "reported", "https://example.org/7"), ("crash_0001", "ignored", "")]
    assert [one["id"] for one in cli("list", "--severity", "low", "--json").json] == ["crash_0001"]


@pytest.mark.slow
def test_doctor_reports_the_sandbox_and_a_working_library(cli, tmp_path, planted_library):
    done = cli("doctor", "--op-library", planted_library, "--json")
    assert (done.returncode, done.json["problems"], done.json["sandbox"]["shim"]) == (0, [], True)
    assert "of its 22 ops accepted" in done.json["libraries"][str(planted_library)]
    assert done.json["devices"] == ["/device:CPU:0"] and os.listdir(tmp_path) == []


@pytest.mark.slow
def test_a_library_with_an_undefined_symbol_is_one_finding(cli, tmp_path):
    (tmp_path / "old.c").write_text("extern int _ZN10tensorflow4GoneE; int *use = &_ZN10tensorflow4GoneE;")
    subprocess.run(["gcc", "-shared", "-fPIC", "old.c", "-o", "old.so"], cwd=tmp_path, check=True)
    cli("run", "--op-library", "old.so").refused(
        3, "old.so was built against a different TensorFlow", "tensorflow::Gone"
    )
    assert cli("doctor", "--op-library", "old.so").returncode == 1
    assert [one["category"] for one in cli("list", "--json").json] == ["abi-mismatch"]


@pytest.mark.slow
def test_ctrl_c_keeps_every_finding_and_leaves_nothing_behind(tmp_path, planted_library):
    (tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "fuzzcrash", "run", "planted.NullRead", "--json", "--op-library", planted_library]
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path / "scratch")}, "start_new_session": True}
    # A shell's background job ignores SIGINT, and so would a run that it starts.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as run:
        assert any("crash_0001" in line for line in run.stderr)
        family = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)
        output, errors = run.communicate(timeout=120)
    assert (run.returncode, "Traceback" in errors) == (0, False)
    assert findings.load(tmp_path / json.loads(output)["findings"][0]["file"]).identity.op == "NullRead"
    time.sleep(0.5)
    assert [member for member in family if member.is_running() and member.status() != psutil.STATUS_ZOMBIE] == []
    assert os.listdir(tmp_path / "scratch") == []


def test_version_and_the_controller_never_imports_tensorflow(cli):
    assert cli("--version").stdout == f"fuzzcrash {__version__}\n"
    ask = "import sys, fuzzcrash.cli.parser, fuzzcrash.campaign.learning.build_corpus\n"
    ask += "sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", ask]).returncode == 0
