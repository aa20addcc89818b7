"""A folder that release 1c7f370 wrote, with what its `list --all --json` printed. It must never be made again.

It holds a mismatch, a reported and an ignored crash, a learnt corpus, and the stopped campaign of `COMMAND`.
"""

import contextlib
import json
import pickle
import shutil
import sqlite3
import zlib
from dataclasses import replace

import pytest
from conftest import FIXTURES

import fuzzcrash
from fuzzcrash.case.config import Mode
from fuzzcrash.generate.target_state import Origin, Packed, pack, unpack
from fuzzcrash.generate.valid import seeds
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.store import finding_file, findings
from fuzzcrash.triage.script import repro

TARGETS = ["tf.raw_ops.LRNGrad", "tf.raw_ops.RFFT", "tf.raw_ops.Cholesky"]
COMMAND = ["run", *TARGETS, "--calls", "4000", "--seed", "1", "--jobs", "1", "--mode", "eager"]
ITS_PYTHON = "/srv/venv/bin/python"


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(FIXTURES / "release_1c7f370", tmp_path, dirs_exist_ok=True)
    return tmp_path / "crashes"


def test_its_findings_open_whole_and_give_the_same_json_and_scripts(folder, cli, sandbox):
    listed = json.loads((folder.parent / "list.json").read_text())
    now = cli("list", "--all", "--json").json
    assert [{name: new[name] for name in old} for old, new in zip(listed, now, strict=True)] == listed
    for path in folder.glob("*.pkl"):
        found, record = findings.load(path), pickle.loads(path.read_bytes())
        again = pickle.loads(finding_file.dumps(found))
        assert all(again[name] == record[name] for name in record if name != "format")
        assert repro.script(found, sandbox.environment) == path.with_suffix(".py").read_text()


def test_its_corpus_and_all_that_its_campaign_learnt_open_whole(folder, catalog):
    assert list(seeds.load([folder.parent / "corpus/learned"], catalog)) == ["tf.raw_ops.Cholesky"]
    with contextlib.closing(sqlite3.connect(folder / ".campaign.sqlite")) as database:
        states = [data for (data,) in database.execute("SELECT known FROM progress")]
    assert len(states) == 4
    for data in states:
        again = pack(unpack(Packed(data=data, origin=Origin.STOPPED_RUN), catalog.admits)).data
        now, then = (json.loads(zlib.decompress(one)) for one in (again, data))
        assert {name: now[name] for name in then} == then


def test_its_campaign_resumes_and_stores_no_bug_twice(folder, cli):
    # A campaign belongs to the folder of its interpreter, so it is first handed to ours.
    settings, environment = Settings(TARGETS, calls=4000, seed=1, modes=[Mode.EAGER]), probe()
    ours, its = (f"{settings.command(one)} 1" for one in (environment, replace(environment, python=ITS_PYTHON)))
    with contextlib.closing(sqlite3.connect(folder / ".campaign.sqlite")) as database, database:
        for table in "campaigns", "progress":
            assert database.execute(f"UPDATE {table} SET command = ? WHERE command = ?", (ours, its)).rowcount
    before = cli("status", "--json").json
    assert (before["state"], before["calls"]) == ("stopped", 2627)
    resumed = cli(*COMMAND, "--json").json
    assert (resumed["resumed"], resumed["state"], resumed["calls"]) == (True, "finished", 4000)
    # A new campaign knows no crash key, so the store alone must recognise the bugs.
    again = cli(*COMMAND, "--json").json
    marks = {one["id"]: (one["status"], one["link"], one["count"] > 8) for one in again["findings"]}
    assert marks["crash_0002"] == ("reported", "https://example.org/issues/1", True)
    assert marks["crash_0003"] == ("ignored", "", True)
    signatures = [one["signature"] for one in cli("list", "--all", "--json").json]
    assert len(signatures) == len(set(signatures))


def test_its_python_names_are_all_there(folder):
    names = ["Bug", "CannotRun", "DoesNotFail", "FuzzcrashError", "Run", "fuzz", "load", "minimize", "replay"]
    assert set(names) <= set(fuzzcrash.__all__) and all(callable(getattr(fuzzcrash, name)) for name in names)
    bug = fuzzcrash.load(2, out=folder)
    assert (bug.id, bug.kind, bug.api, bug.op, bug.signal) == ("crash_0002", "crash", TARGETS[0], "LRNGrad", "SIGABRT")
    assert (bug.severity, bug.category, bug.status, bug.minimized) == ("low", "failed-check", "reported", True)
    assert bug.title == bug.details["title"] and bug.script == bug.file.with_suffix(".py").read_text()
