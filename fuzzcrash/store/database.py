"""The SQLite database, beside the findings, that records what campaigns have done. Findings do not depend on it.

A campaign is stored under its "command": a digest of the flags that make two runs the same campaign, and a number
that tells apart those which run at the same time. Its "install" names the builds of TensorFlow and of the user's
libraries. When that changes, what was stored for the command is dropped.
"""

import contextlib
import errno
import json
import os
import socket
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fuzzcrash.case import codec
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.files import locked
from fuzzcrash.generate.target_state import Origin, Packed
from fuzzcrash.store.campaign_state import Progress, Standing
from fuzzcrash.store.status import OVER, CoverageSummary, State, Status

FORMAT = 2
# Format 1 has the first two tables only, so making the others is all that its migration takes.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, tensorflow TEXT);
CREATE TABLE IF NOT EXISTS tallies (
    run TEXT, target TEXT, calls INTEGER, accepted INTEGER, error TEXT, PRIMARY KEY (run, target)
);
CREATE TABLE IF NOT EXISTS campaigns (
    command TEXT PRIMARY KEY, install TEXT, run TEXT, owner TEXT, saved REAL, standing TEXT, status TEXT
);
CREATE TABLE IF NOT EXISTS progress (command TEXT, target TEXT, state TEXT, known BLOB, PRIMARY KEY (command, target));
CREATE TABLE IF NOT EXISTS coverage (command TEXT PRIMARY KEY, build TEXT, targets TEXT, owners BLOB, census TEXT);
CREATE TABLE IF NOT EXISTS summaries (name TEXT PRIMARY KEY, stamp TEXT, summary TEXT, document TEXT);
"""
_MOST_CAMPAIGNS = 16
_LONGEST_SILENCE = 120.0
"""A campaign on another host that has not saved for this many seconds is taken to be dead."""
T = TypeVar("T")


class Tally(NamedTuple):
    """How many calls a target has had, and how many of them it accepted."""

    calls: int
    accepted: int
    error: str | None
    """The commonest error of a target that never accepted a call."""


class Claim(NamedTuple):
    """A campaign's place in the database, with what an earlier run of the same command left there."""

    command: str
    install: str
    standing: Standing
    progress: dict[str, Progress]
    resumed: bool


def _identity(pid: int) -> str:
    """A text that names this process and, unlike its pid, is never used again. It is "" once the process has ended."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return "" if fields[0] == "Z" else f"{pid} {fields[19]} {boot} {socket.gethostname()}"
    return ""


def _is_running(owner: object, saved: object) -> bool:
    """Whether a campaign is alive. `owner` is the identity of its process, and `saved` the time of its last save."""
    words = str(owner).split(" ", 3)
    if len(words) < 4 or not words[0].isdecimal():
        return False
    if words[3] != socket.gethostname():
        return isinstance(saved, float) and time.time() - saved < _LONGEST_SILENCE
    return owner == _identity(int(words[0][:9]))


def _read(kind: type[T], text: Any) -> T | None:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return codec.record(kind, json.loads(text))
    return None


def _dump_progress(progress: Progress) -> str:
    return json.dumps(vars(progress) | {"known": None, "proven": progress.known.proven, "error": progress.known.error})


def _load_progress(text: Any, data: Any, resumed: bool) -> Progress | None:
    """A target's progress, or None if its row is damaged. A new campaign takes what was learnt, and no counts."""
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if not resumed:
            return Progress(Packed(data=codec.expect(data, bytes, "knowledge"), origin=Origin.FINISHED_RUN))
        state = json.loads(text)
        known = Packed(
            (), bool(state["proven"]), str(state["error"]), codec.expect(data, bytes, "knowledge"), Origin.STOPPED_RUN
        )
        return codec.record(Progress, state, known=known)
    return None


def _forget(database: sqlite3.Connection, command: str) -> None:
    for table in "campaigns", "progress", "coverage":
        database.execute(f"DELETE FROM {table} WHERE command = ?", (command,))


class Database:
    def __init__(self, folder: Path) -> None:
        self._path = folder / ".campaign.sqlite"

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(sqlite3.connect(self._path, timeout=60)) as database, database:
            if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
                raise FuzzcrashError(f"{self._path} is in a newer format than this release reads. Upgrade fuzzcrash.")
            yield database

    def _query(self, statement: str, *values: object) -> list[tuple[Any, ...]]:
        with contextlib.suppress(sqlite3.Error):
            if self._path.exists():
                with self._open() as database:
                    return database.execute(statement, values).fetchall()
        return []

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """Open one transaction. Every failure raises OSError, and a damaged database is first renamed."""
        try:
            if not self._path.exists():
                self._path.touch(mode=0o600)
            with self._open() as database:
                if database.execute("PRAGMA user_version").fetchone()[0] < FORMAT:
                    database.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;")
                database.execute("BEGIN IMMEDIATE")
                yield database
        except sqlite3.Error as error:
            kind = getattr(error, "sqlite_errorcode", 0) & 255
            if kind in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                self._path.replace(self._path.with_suffix(".damaged"))
            # SQLite reports an exceeded quota as IOERR, and a disk with no inode left as CANTOPEN.
            full = kind in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
            raise OSError(errno.ENOSPC if full else errno.EIO, str(error), str(self._path)) from None

    def claim(self, command: str, install: str, tensorflow: str, seed: int) -> Claim:
        """Resume the campaign of a command, or start one. If another process is running it, start a second one."""
        with locked(self._path.parent):
            with contextlib.suppress(OSError), self._writing() as database:
                if database.execute("PRAGMA quick_check").fetchone() != ("ok",):
                    self._path.replace(self._path.with_suffix(".damaged"))
                database.execute("SELECT * FROM runs, tallies, campaigns, progress, coverage, summaries LIMIT 0")
            with self._writing() as database:
                rows = database.execute("SELECT command, owner, saved FROM campaigns ORDER BY saved DESC").fetchall()
                taken = {name for name, owner, saved in rows if _is_running(owner, saved)}
                command = next(name for number in count(1) if (name := f"{command} {number}") not in taken)
                for name, *_ in rows[_MOST_CAMPAIGNS - 1 :]:
                    if name not in taken and name != command:
                        _forget(database, name)
                claim = self._take_up(database, command, install, seed)
                self._note_campaign(database, claim, Status(State.RUNNING, tensorflow=tensorflow), running=True)
                self._fold_old_runs(database)
                database.execute("INSERT OR REPLACE INTO runs VALUES (?, ?)", (claim.standing.run, tensorflow))
        return claim

    @staticmethod
    def _take_up(database: sqlite3.Connection, command: str, install: str, seed: int) -> Claim:
        query = "SELECT standing, status FROM campaigns WHERE command = ? AND install = ?"
        row = database.execute(query, (command, install)).fetchone()
        if row is None:
            _forget(database, command)
        standing, status = (_read(Standing, row[0]), _read(Status, row[1])) if row else (None, None)
        resumed = bool(standing and status and status.state not in OVER)
        if not resumed:
            database.execute("UPDATE progress SET state = NULL WHERE command = ?", (command,))
        rows = database.execute("SELECT target, state, known FROM progress WHERE command = ?", (command,))
        loaded = {name: _load_progress(state, known, state is not None) for name, state, known in rows}
        progress = {name: one for name, one in loaded.items() if one}
        return Claim(command, install, standing if standing and resumed else Standing(seed=seed), progress, resumed)

    @staticmethod
    def _fold_old_runs(database: sqlite3.Connection) -> None:
        """Sum the tallies of runs that cannot go on into one set for each version, so that they do not pile up."""
        old = "SELECT id FROM runs WHERE id NOT IN (SELECT run FROM campaigns) AND id NOT LIKE 'earlier %'"
        database.execute(
            f"INSERT OR IGNORE INTO runs SELECT 'earlier ' || tensorflow, tensorflow FROM runs WHERE id IN ({old})"
        )
        database.execute(
            "INSERT INTO tallies SELECT 'earlier ' || tensorflow, target, calls, accepted, error"
            f" FROM tallies JOIN runs ON run = id WHERE id IN ({old}) ON CONFLICT (run, target) DO UPDATE"
            " SET calls = calls + excluded.calls, accepted = accepted + excluded.accepted, error = excluded.error"
        )
        database.execute(f"DELETE FROM tallies WHERE run IN ({old})")
        database.execute(f"DELETE FROM runs WHERE id IN ({old})")

    @staticmethod
    def _note_campaign(database: sqlite3.Connection, claim: Claim, status: Status, running: bool) -> None:
        owner = _identity(os.getpid()) if running else ""
        texts = (json.dumps(asdict(one)) for one in (claim.standing, status))
        row = claim.command, claim.install, claim.standing.run, owner, time.time(), *texts
        database.execute("INSERT OR REPLACE INTO campaigns VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def save(self, claim: Claim, status: Status, changed: Mapping[str, Progress], running: bool) -> bool:
        """Save a campaign and its changed targets. Returns False if the database was lost: save all targets then."""
        try:
            return self._save(claim, status, changed, running)
        except OSError:
            if self._path.exists():
                raise
            return False

    def _save(self, claim: Claim, status: Status, changed: Mapping[str, Progress], running: bool) -> bool:
        run = claim.standing.run
        with self._writing() as database:
            lost = database.execute("INSERT OR IGNORE INTO runs VALUES (?, ?)", (run, status.tensorflow)).rowcount
            self._note_campaign(database, claim, status, running)
            for name, done in changed.items():
                row = claim.command, name, _dump_progress(done), done.known.data
                database.execute("INSERT OR REPLACE INTO progress VALUES (?, ?, ?, ?)", row)
                tally = run, name, done.calls, done.accepted, done.known.error or None
                database.execute("INSERT OR REPLACE INTO tallies VALUES (?, ?, ?, ?, ?)", tally)
        return not lost

    def save_coverage(
        self, claim: Claim, build: str, targets: Iterable[str], owners: bytes, coverage_summary: CoverageSummary
    ) -> None:
        row = claim.command, build, "\n".join(targets), owners, json.dumps(asdict(coverage_summary))
        with self._writing() as database:
            database.execute("INSERT OR REPLACE INTO coverage VALUES (?, ?, ?, ?, ?)", row)

    def coverage(self, claim: Claim, build: str) -> tuple[bytes, list[str]]:
        """Which target first reached each block, and the targets' names, as last saved for this build of the code."""
        rows = self._query("SELECT owners, targets FROM coverage WHERE command = ? AND build = ?", claim.command, build)
        return next(((data, str(names).split("\n")) for data, names in rows if isinstance(data, bytes)), (b"", []))

    def coverage_summary(self, run: str) -> CoverageSummary:
        rows = self._query("SELECT census FROM coverage JOIN campaigns USING (command) WHERE run = ?", run)
        return (_read(CoverageSummary, rows[0][0]) if rows else None) or CoverageSummary()

    def latest(self) -> tuple[Standing, Status] | None:
        """The campaign that is running, or else the last one."""
        rows = self._query("SELECT owner, saved, standing, status FROM campaigns ORDER BY saved DESC")
        for owner, saved, *texts in sorted(rows, key=lambda row: not _is_running(*row[:2])):
            standing, status = _read(Standing, texts[0]), _read(Status, texts[1])
            if standing and status:
                killed = status.state in (State.RUNNING, State.PAUSED) and not _is_running(owner, saved)
                return standing, replace(status, state=State.KILLED, lanes=[]) if killed else status
        return None

    def last_run(self) -> str | None:
        return next((row[0] for row in self._query("SELECT id FROM runs ORDER BY rowid DESC LIMIT 1")), None)

    def tallies(self, tensorflow: str) -> dict[str, Tally]:
        """The calls of each target, summed over all runs on one version of TensorFlow."""
        rows = self._query(
            "SELECT target, total(calls), total(accepted), max(error) FROM tallies JOIN runs ON run = id"
            " WHERE tensorflow = ? GROUP BY target",
            tensorflow,
        )
        return {name: Tally(int(calls), int(ok), None if ok else error) for name, calls, ok, error in rows}

    def summaries(self) -> list[tuple[Any, ...]]:
        """The rows that `list` has cached: a finding's id, a stamp of its file, its summary and its JSON document."""
        return self._query("SELECT name, stamp, summary, document FROM summaries")

    def update_summaries(self, rows: Iterable[tuple[str, str, str, str]], gone: Iterable[str]) -> None:
        with self._writing() as database:
            database.executemany("INSERT OR REPLACE INTO summaries VALUES (?, ?, ?, ?)", rows)
            database.executemany("DELETE FROM summaries WHERE name = ?", [(name,) for name in gone])
