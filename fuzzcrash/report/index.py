"""What `list` and `status` need of each finding, cached in the database and read again when its file changes."""

import contextlib
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuzzcrash.case import codec
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.report.views import FIELDS, View
from fuzzcrash.store import findings
from fuzzcrash.store.campaign_state import Sample
from fuzzcrash.store.database import Database
from fuzzcrash.store.status import CoverageSummary, Latest, Status
from fuzzcrash.triage.finding import families
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.history import FindingStatus
from fuzzcrash.triage.finding.identity import Severity
from fuzzcrash.triage.finding.proofs import TRIALS
from fuzzcrash.version import __version__

_LATEST = 8
_MAKER = f"{__version__} {zlib.crc32(FIELDS.encode())}"
"""What a cached summary depends on, besides its file."""


@dataclass
class Summary:
    """One row of `list`."""

    id: str
    severity: Severity
    status: FindingStatus
    hits: int
    notes: str
    title: str
    run: str
    first_seen: str
    confirmed: bool
    rank: list[int]
    """Sorts as the finding's own rank does."""
    family: str
    place: str
    fault: str
    cause: str
    mistake: str
    """The cause in the words that its family shares."""

    @property
    def is_open(self) -> bool:
        """Whether it is in the default view, and can fail a run."""
        return self.status not in (FindingStatus.IGNORED, FindingStatus.FIXED) and self.severity is not Severity.NONE


def summarize(finding: Finding) -> Summary:
    history, repro = finding.history, finding.repro
    notes: dict[str, bool] = {
        history.status: history.status is not FindingStatus.NEW,
        history.baseline.label if history.baseline else "": bool(history.baseline),
        "unconfirmed": not repro.confirmed,
        "unminimized": repro.confirmed and not repro.minimized,
        "unproved": finding.is_memory_error and repro.minimized and not (repro.proof and repro.proof.hits >= TRIALS),
        "dry": finding.diagnosis.dry,
        "silent": repro.silent,
        "flaky": repro.flaky and repro.confirmed and not repro.silent,
    }
    return Summary(
        finding.id,
        finding.identity.severity,
        history.status,
        history.count,
        ",".join(filter(notes.get, notes)),
        finding.diagnosis.title,
        history.run,
        history.first_seen,
        repro.confirmed,
        list(map(int, finding.rank())),
        families.family(finding),
        finding.identity.op or finding.identity.api,
        finding.identity.condition or finding.identity.category,
        finding.diagnosis.cause.text if finding.diagnosis.cause else "",
        families.mistake(finding),
    )


def _cached(text: Any) -> Summary | None:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return codec.record(Summary, json.loads(text))
    return None


class Index:
    def __init__(self, folder: Path) -> None:
        self._folder, self._documents = folder, dict[str, str]()
        self.summaries: list[Summary] = []
        """Most serious first."""
        self.unreadable: list[str] = []
        database, fresh = Database(folder), []
        cached = {row[0]: row[1:] for row in database.summaries()}
        for id in findings.Store(folder).ids():
            try:
                stat = os.stat(f"{folder}/{id}.pkl")
                stamp = f"{_MAKER} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            except OSError:
                stamp = ""
            known, text, document = cached.pop(id, (None, "", ""))
            if not (summary := _cached(text) if known == stamp else None):
                try:
                    view = View(Path(f"{id}.pkl"), findings.load(folder / f"{id}.pkl"))
                except FuzzcrashError as error:
                    self.unreadable.append(str(error))
                    continue
                if findings.successor(folder / f"{id}.pkl", view.finding):
                    continue
                summary, document = summarize(view.finding), json.dumps(view.document())
                fresh.append((id, stamp, json.dumps(vars(summary)), document))
            self.summaries.append(summary)
            self._documents[id] = document
        self.summaries.sort(key=lambda summary: summary.rank)
        if fresh or cached:
            with contextlib.suppress(OSError):  # A folder that cannot be written is only slower to list.
                database.update_summaries(fresh, cached)

    def document(self, id: str) -> dict[str, Any]:
        """A finding's JSON, as `View.document` gives it, from the cache if it is there."""
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            document = dict(json.loads(self._documents[id]))
            prefix = "" if self._folder == Path() else f"{self._folder}/"
            return document | {name: prefix + document[name] for name in ("file", "repro", "log")}
        return View(self._folder / f"{id}.pkl", findings.load(self._folder / f"{id}.pkl")).document()

    def last_run(self) -> str | None:
        """The id of the last run. Where the database has none, it is the run of the newest finding."""
        newest = max((one for one in self.summaries if one.run), key=lambda one: one.first_seen, default=None)
        return Database(self._folder).last_run() or (newest and newest.run) or None


def count_findings(status: Status, found: Iterable[Summary], new: Iterable[Summary]) -> None:
    """Fill in the findings of a status. `new` is in the order in which they were found."""
    found = list(found)
    counts, status.unconfirmed = Counter(one.severity for one in found), sum(not one.confirmed for one in found)
    status.findings = {severity: counts[severity] for severity in Severity}
    status.latest = [Latest(one.id, one.severity, one.title) for one in list(new)[: -_LATEST - 1 : -1]]


def read_status(folder: Path) -> tuple[Status, list[Sample], CoverageSummary]:
    """The latest campaign's status, its history and its coverage. Where none is recorded, the findings still count."""
    if latest := Database(folder).latest():
        return latest[1], latest[0].history, Database(folder).coverage_summary(latest[0].run)
    status, found = Status(), sorted(Index(folder).summaries, key=lambda one: (one.first_seen, one.id))
    count_findings(status, found, found)
    return status, [], CoverageSummary()
