"""A campaign that is stopped, killed, upgraded or left alone for the night."""

import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import chaos
import pytest
from builders import finding, planted
from conftest import FIXTURES
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.report.index import read_status
from fuzzcrash.sandbox import resources
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.runner import open_sandbox
from fuzzcrash.store import finding_file
from fuzzcrash.store.campaign_state import Sample, Standing
from fuzzcrash.store.database import FORMAT, Database
from fuzzcrash.store.findings import Store

TARGETS = "planted.NullRead", "planted.Correct"


@pytest.mark.slow
def test_the_same_command_goes_on_and_a_finished_one_starts_a_new_budget(fuzz, prepare):
    first = fuzz(*TARGETS, calls=2500, seed=None, until=lambda run: run.new)
    assert (first.status().state, first.resumed, 0 < first.calls < 2500) == ("stopped", False, True)
    second = prepare(*TARGETS, calls=2500, seed=None)
    assert (second.resumed, second.calls, second.new) == (True, first.calls, ["crash_0001"])
    assert (second.standing.seed, second.elapsed) == (first.standing.seed, first.elapsed)
    assert second.schedule.progress["planted.Correct"].known.data == first.schedule.progress[TARGETS[1]].known.data
    run_campaign(second)
    assert (second.status().state, second.calls, second.store.ids()) == ("finished", 2500, ["crash_0001"])
    assert sum(one.calls for one in second.schedule.progress.values()) == 2500
    with contextlib.closing(prepare(*TARGETS, calls=2500, seed=None)) as third:
        assert (third.resumed, third.calls, third.new) == (False, 0, [])


def test_a_timed_campaign_goes_on_with_the_time_that_was_left(fuzz, prepare):
    timed = {"calls": None, "seconds": 3600, "feedback": "errors"}
    first = fuzz("planted.Correct", until=lambda run: run.calls, **timed)
    with contextlib.closing(prepare("planted.Correct", **timed)) as second:
        assert second.status().time_left == round(3600 - first.elapsed, 1) < 3600
    with contextlib.closing(prepare("planted.NullRead", **timed)) as other:
        assert not other.resumed


def test_a_command_that_is_still_running_is_not_taken_over(prepare):
    with contextlib.closing(prepare(*TARGETS, calls=9)) as one, contextlib.closing(prepare(*TARGETS, calls=9)) as two:
        assert (two.resumed, one.standing.run == two.standing.run) == (False, False)


@pytest.mark.parametrize("damage", [None, b"not a database" * 400], ids=["lost", "damaged"])
def test_the_database_is_rebuilt_from_the_findings(fuzz, cli, tmp_path, damage):
    fuzz(*TARGETS, calls=400)
    database = tmp_path / "crashes" / ".campaign.sqlite"
    database.write_bytes(damage) if damage else database.unlink()
    assert [one["id"] for one in cli("list", "--new", "--json").json] == ["crash_0001"]
    assert cli("status", "--json").json["findings"]["low"] == 1
    again = fuzz(*TARGETS, calls=400)
    assert (again.new, again.standing.hit, read_status(database.parent)[0].calls) == ([], ["crash_0001"], 400)


def test_a_database_that_is_deleted_during_a_run_is_written_again(fuzz, tmp_path):
    def delete(run):
        (tmp_path / "crashes" / ".campaign.sqlite").unlink(missing_ok=True) if run.calls < 600 else None

    fuzz(*TARGETS, calls=2000, until=delete)
    assert sum(tally.calls for tally in Database(tmp_path / "crashes").tallies("2.22.0").values()) == 2000


def test_format_1_of_the_database_opens_whole_and_a_newer_one_is_refused(fuzz, tmp_path):
    (folder := tmp_path / "crashes").mkdir()
    with contextlib.closing(sqlite3.connect(folder / ".campaign.sqlite")) as database:
        database.executescript((FIXTURES / "campaign_format_1.sql").read_text())
    assert Database(folder).last_run() == "second"
    fuzz("planted.Correct", calls=10)
    assert Database(folder).tallies("2.22.0")["tf.raw_ops.Neg"] == (30, 12, None)
    assert Database(folder).tallies("2.11.0") == {"tf.raw_ops.Abs": (5, 0, "TypeError: no")}
    with contextlib.closing(sqlite3.connect(folder / ".campaign.sqlite")) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(FuzzcrashError, match="newer format"):
        fuzz("planted.Correct", calls=10)


@pytest.mark.parametrize(
    "old",
    [
        {"versions": {"tensorflow": "2.11.0"}, "libraries": []},
        {"versions": {"tensorflow": "2.11.0"}, "libraries": [], "replays": {"2.22.0": "fails"}},
        {"libraries": ["planted.so"]},
    ],
    ids=["upgraded", "upgraded and replayed", "library rebuilt"],
)
def test_old_findings_are_replayed_first_and_keep_their_numbers_and_marks(fuzz, examiner, tmp_path, old):
    (alive,) = examiner.examine(planted("FailedCheck", -1))
    folder = Store(tmp_path / "crashes")
    folder.create()
    mended = finding(api="planted.Correct", case=planted("Correct", -1), **old)
    moved = {"signature": "failed-check planted_ops.cc:1 planted::FailedCheck", "status": "reported"}
    for one in mended, finding_file.unflatten(finding_file.flatten(alive) | moved | old):
        folder.add(one, "")
    run = fuzz("planted.FailedCheck", "planted.Correct", calls=400)
    stored = [
        (one.id, one.history.status, one.history.replays) for one in Store(folder.folder).refresh().findings.values()
    ]
    assert stored == [("crash_0001", "new", {"2.22.0": "gone"}), ("crash_0002", "reported", {"2.22.0": "fails"})]
    assert run.new == [] and run.store.findings["crash_0002"].history.count > 1


def test_a_plateau_ends_a_run_that_has_no_other_budget(fuzz):
    run = fuzz("planted.Correct", calls=None, plateau=0.5, feedback="errors", until=lambda run: run.calls > 10**6)
    assert run.status().state == "plateau" and run.elapsed - run.standing.last_news > 0.5


def test_lanes_rest_while_memory_is_short_and_then_return(fuzz, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda: 1 << 40)
    seen = [0]

    def until(run):
        if (lanes := len(multiprocessing.active_children())) != seen[-1]:
            seen.append(lanes)
            monkeypatch.setattr(resources, "free_memory", lambda: (1 << 40) * (lanes < 2))
        return seen[-3:] == [2, 1, 2]

    run = fuzz(*TARGETS, calls=10**6, jobs=2, until=until)
    assert run.calls < 10**6 and "memory is short" in run.notices[0]


def test_a_server_that_can_no_longer_start_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('it was removed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with open_sandbox(probe()) as sandbox, pytest.raises(CannotRun, match="it was removed"):
        chaos.wait_for(sandbox.start)


def test_a_finding_that_is_damaged_during_a_run_is_stored_anew(tmp_path):
    folder = Store(tmp_path)
    folder.path(folder.add(finding(), "")[0].id).write_bytes(b"cut")
    assert (folder.add(finding(), "")[0].id, folder.path("crash_0001").read_bytes()) == ("crash_0002", b"cut")


@pytest.mark.parametrize("nohup", [False, True])
@pytest.mark.slow
def test_a_hangup_stops_cleanly_unless_it_was_ignored(cli, tmp_path, planted_library, nohup):
    command = [sys.executable, "-m", "fuzzcrash", "run", TARGETS[0], "--feedback", "errors", "--jobs", "1", "--json"]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
    with subprocess.Popen([*command, "--op-library", planted_library], **options) as run:
        assert any("crash_0001" in line for line in run.stderr)
        run.send_signal(signal.SIGHUP)
        if nohup:
            before = read_status(tmp_path / "crashes")[0].calls
            chaos.wait_for(lambda: read_status(tmp_path / "crashes")[0].calls > before + 500 or run.poll() is not None)
            status = cli("status", "--json").json
            assert (status["state"], status["lanes"][0]["device"]) == ("running", "cpu")
            run.terminate()
        output = run.communicate(timeout=120)[0]
    assert (run.returncode, json.loads(output)["state"]) == (0, "stopped")
    assert "The same command goes on from here" in cli("status").stdout


@pytest.mark.slow
def test_kill_9_loses_and_doubles_no_finding(tmp_path, planted_library):
    ops = [f"planted.{op}" for op in ("NullRead", "DivideByZero", "FailedCheck", "WritePast", "Recurse")]
    tally = chaos.rampage(tmp_path, [*ops, "--op-library", str(planted_library), "--feedback", "errors"], 6, seed=1)
    assert set(tally.kills) == set(chaos.VICTIMS) and tally.announced and tally.problems == []


@pytest.mark.slow
def test_a_full_disk_pauses_the_run_and_damages_nothing(tmp_path, planted_library):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this kernel gives no mount namespace")
    (tmp_path / "disk").mkdir()
    script = f"import chaos; print(chaos.fill_the_disk({str(planted_library)!r}))"
    mounted = f'mount -t tmpfs -o size=40m tmpfs disk && cd disk && exec {sys.executable} -c "$0"'
    variables = os.environ | {"PYTHONPATH": str(Path(chaos.__file__).parent)}
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", mounted, script], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.stdout == "[]\n", done.stderr


@given(st.lists(st.floats(0.01, 500), min_size=1, max_size=6), st.integers(1, 400))
def test_the_history_is_bounded_ordered_and_ends_with_the_newest(steps, repeats):
    standing, elapsed = Standing(), 0.0
    for step in steps * repeats:
        standing.note(Sample(elapsed := elapsed + step, 0, 0, 0))
    times = [sample.elapsed for sample in standing.history]
    assert len(times) <= 400 and times == sorted(times) and (times[0], times[-1]) == (steps[0], elapsed)
