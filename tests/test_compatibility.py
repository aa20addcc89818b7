"""Folders that earlier releases wrote, each with what its `list --all --json` printed. They must never be made again.

tests/fixtures/README.md says what they hold. What a file holds is read here with plain pickle, json and sqlite3.
"""

import contextlib
import json
import pickle
import shutil
import sqlite3
import zlib
from dataclasses import asdict, is_dataclass, replace
from typing import NamedTuple

import pytest
from conftest import FIXTURES

import fuzzcrash
from fuzzcrash.case import codec
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case
from fuzzcrash.generate.target_state import Origin, Packed, pack, unpack
from fuzzcrash.generate.valid import seeds
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.store import finding_file, findings
from fuzzcrash.store.database import Database
from fuzzcrash.triage.finding.identity import Signature
from fuzzcrash.triage.script import repro


class Release(NamedTuple):
    commit: str
    python: str
    """The interpreter that its campaigns ran on."""
    targets: list[str]
    """Those of its stopped campaign."""
    calls: int
    """How many of its 4,000 calls that campaign had made."""
    states: int
    """How many targets have a learnt state, in all of its campaigns."""
    marks: dict[str, tuple[str, str]]
    """The status and the link of each finding."""
    hit_again: list[str]
    """The findings that the stopped campaign had hit."""


RELEASES = [
    Release(
        "1c7f370",
        "/srv/venv/bin/python",
        ["tf.raw_ops.LRNGrad", "tf.raw_ops.RFFT", "tf.raw_ops.Cholesky"],
        calls=2627,
        states=4,
        marks={
            "crash_0001": ("new", ""),
            "crash_0002": ("reported", "https://example.org/issues/1"),
            "crash_0003": ("ignored", ""),
        },
        hit_again=["crash_0002", "crash_0003"],
    ),
    Release(
        "ff85589",
        "/tmp/fixture/venv/bin/python",
        ["tf.raw_ops.LRNGrad", "tf.raw_ops.Cholesky"],
        calls=2097,
        states=5,
        marks={
            "crash_0001": ("fixed", "https://example.org/pull/1"),
            "crash_0002": ("new", ""),
            "crash_0003": ("ignored", ""),
            "crash_0004": ("new", ""),
            "crash_0005": ("reported", "https://example.org/issues/5"),
        },
        hit_again=["crash_0005"],
    ),
]


@pytest.fixture(params=RELEASES, ids=lambda release: release.commit)
def release(request):
    return request.param


@pytest.fixture
def folder(release, tmp_path):
    shutil.copytree(FIXTURES / f"release_{release.commit}", tmp_path, dirs_exist_ok=True)
    return tmp_path / "crashes"


def only(commit):
    return pytest.mark.parametrize("release", [one for one in RELEASES if one.commit == commit], ids=[commit])


def rows(folder, query, *values):
    with contextlib.closing(sqlite3.connect(folder / ".campaign.sqlite")) as database:
        return database.execute(query, values).fetchall()


def as_stored(value, stored):
    """A value that fuzzcrash has read, as plain data. A record keeps only the fields that `stored` has."""
    if isinstance(value, Case):
        return codec.encode(value)
    if isinstance(value, Signature):
        return str(value)
    if is_dataclass(value):
        return {name: as_stored(getattr(value, name), stored[name]) for name in stored}
    if isinstance(value, list):
        return [as_stored(*pair) for pair in zip(value, stored, strict=True)]
    return {} if value is None and stored == {} else value


def test_every_field_of_every_finding_is_read_and_is_written_again(folder, release):
    paths = sorted(folder.glob("*.pkl"))
    assert [path.stem for path in paths] == list(release.marks)
    for path in paths:
        found, record = findings.load(path), pickle.loads(path.read_bytes())
        del record["format"]
        again = pickle.loads(finding_file.dumps(found))
        assert {name: again[name] for name in record} == record
        parts = found, found.identity, found.diagnosis, found.repro, found.environment, found.history
        read = {name: value for part in parts for name, value in vars(part).items()}
        # A comparison is stored as texts, which the script and the lines above check.
        stored = {name: value for name, value in record.items() if name not in ("comparison", "differs")}
        assert {name: as_stored(read[name], value) for name, value in stored.items()} == stored
        assert (found.history.status, found.history.link) == release.marks[found.id]


@only("ff85589")
def test_the_folder_has_a_finding_of_each_sort(folder):
    model, dry, mismatch, wrong_answer = (findings.load(folder / f"crash_000{number}.pkl") for number in range(1, 5))
    assert (model.case.runs_a_model, model.diagnosis.node, model.diagnosis.steered_by) == (True, "RFFT", ["length"])
    assert model.repro.op_script == (folder / "crash_0001.op.py").read_text()
    assert (dry.diagnosis.dry, dry.diagnosis.gpu_only, dry.case.config.device) == (True, True, "gpu")
    assert (mismatch.identity.kind, mismatch.case.side) == ("mismatch", "xla")
    assert wrong_answer.diagnosis.comparison.expected.origin == "scipy.special.k0"


def test_its_findings_give_the_same_scripts(folder, sandbox):
    for path in folder.glob("*.pkl"):
        found = findings.load(path)
        if not found.environment.model:  # That script's first lines come from the model, which is not kept.
            assert repro.script(found, sandbox.environment) == path.with_suffix(".py").read_text()


def test_its_findings_are_listed_as_they_were_and_are_reported(folder, cli):
    listed = json.loads((folder.parent / "list.json").read_text())
    now = cli("list", "--all", "--json").json
    assert [{name: new[name] for name in old} for old, new in zip(listed, now, strict=True)] == listed
    report = cli("report", *(one["id"] for one in listed))
    assert report.returncode == 0, report.stderr
    for one in listed:
        # The report of a model's finding has the script of its op, so that the model need not be sent.
        script = one.get("op_script") or (folder / f"{one['id']}.py").read_text()
        assert script.splitlines()[-1] in report.stdout


def test_every_line_of_its_corpus_is_read(folder, catalog):
    learned = folder.parent / "corpus/learned"
    _, *lines = (learned / "learned.jsonl").read_text().splitlines()
    read = {target: list(map(codec.encode, cases)) for target, cases in seeds.load([learned], catalog).items()}
    assert read == {"tf.raw_ops.Cholesky": list(map(json.loads, lines))} and len(lines) == 4


def test_all_that_its_campaigns_learnt_of_each_target_is_read(folder, release, catalog):
    states = rows(folder, "SELECT target, known FROM progress")
    assert len(states) == release.states
    for target, data in states:
        admits = catalog.admits if target.startswith("tf.") else bool  # The catalog has no model's signatures.
        again = pack(unpack(Packed(data=data, origin=Origin.STOPPED_RUN), admits)).data
        now, then = (json.loads(zlib.decompress(one)) for one in (again, data))
        assert {name: now[name] for name in then} == then


def test_every_count_of_its_stopped_campaign_is_read(folder, release):
    query = "SELECT command, install, standing, status FROM campaigns ORDER BY saved DESC LIMIT 1"
    ((command, install, *texts),) = rows(folder, query)
    standing, status = map(json.loads, texts)
    assert as_stored(list(Database(folder).latest()), [standing, status]) == [standing, status]
    assert (status["state"], standing["calls"], standing["hit"]) == ("stopped", release.calls, release.hit_again)
    stored = rows(folder, "SELECT target, state, known FROM progress WHERE command = ?", command)
    claim = Database(folder).claim(command.removesuffix(" 1"), install, "2.22.0", seed=2)
    assert claim.resumed and as_stored(claim.standing, standing) == standing
    assert sorted(claim.progress) == sorted(release.targets)
    for target, text, data in stored:
        state, known = json.loads(text), claim.progress[target].known
        read = asdict(claim.progress[target]) | {"known": None, "proven": known.proven, "error": known.error}
        assert ({name: read[name] for name in state}, known.data) == (state, data)


def test_its_campaign_resumes_and_stores_no_bug_twice(folder, release, cli):
    # A campaign belongs to the folder of its interpreter, so it is first handed to ours.
    settings, environment = Settings(release.targets, calls=4000, seed=1, modes=[Mode.EAGER]), probe()
    ours, its = (f"{settings.command(one)} 1" for one in (environment, replace(environment, python=release.python)))
    with contextlib.closing(sqlite3.connect(folder / ".campaign.sqlite")) as database, database:
        for table in "campaigns", "progress":
            assert database.execute(f"UPDATE {table} SET command = ? WHERE command = ?", (ours, its)).rowcount
    before = cli("status", "--json").json
    assert (before["state"], before["calls"]) == ("stopped", release.calls)
    command = ["run", *release.targets, "--calls", 4000, "--seed", 1, "--jobs", 1, "--mode", "eager", "--json"]
    resumed = cli(*command).json
    assert (resumed["resumed"], resumed["state"], resumed["calls"]) == (True, "finished", 4000)
    counts = {one["id"]: one["count"] for one in resumed["findings"]}
    # A new campaign knows no crash key, so the store alone must recognise the bugs.
    again = {one["id"]: one["count"] for one in cli(*command).json["findings"]}
    assert all(again[id] > counts[id] for id in release.hit_again)
    listed = cli("list", "--all", "--json").json
    assert release.marks.items() <= {one["id"]: (one["status"], one["link"]) for one in listed}.items()
    assert len({one["signature"] for one in listed}) == len(listed)


@only("1c7f370")
def test_its_python_names_are_all_there(folder):
    names = ["Bug", "CannotRun", "DoesNotFail", "FuzzcrashError", "Run", "fuzz", "load", "minimize", "replay"]
    assert set(names) <= set(fuzzcrash.__all__) and all(callable(getattr(fuzzcrash, name)) for name in names)
    bug = fuzzcrash.load(2, out=folder)
    assert (bug.id, bug.kind, bug.op, bug.signal) == ("crash_0002", "crash", "LRNGrad", "SIGABRT")
    assert (bug.severity, bug.category, bug.status, bug.minimized) == ("low", "failed-check", "reported", True)
    assert bug.api == "tf.raw_ops.LRNGrad" and bug.title == bug.details["title"]
    assert bug.script == bug.file.with_suffix(".py").read_text()
