"""A campaign's jobs other than fuzzing, each kind held to its share of the lanes' time."""

import time
from dataclasses import replace

from fuzzcrash.case.model import Case
from fuzzcrash.lanes.jobs import Shrink, Wait
from fuzzcrash.triage.finding import Finding

SHARES = {Shrink: 0.25, Wait: 0.05}
_LONGEST_SHRINK = 15.0


class Followups:
    def __init__(self, lanes: int, timeout: float) -> None:
        self._lanes, self._timeout = lanes, timeout
        self._shrinks: dict[str, Shrink] = {}
        self._waits: list[Wait] = []
        self._waited: set[str] = set()
        self._spent = dict.fromkeys(SHARES, 0.0)
        self._began: dict[int, float] = {}

    def shrink(self, finding: Finding, valid: list[Case]) -> None:
        self._shrinks[finding.id] = Shrink(finding, _LONGEST_SHRINK, valid)

    def wait_for(self, target: str, case: Case) -> None:
        """Give one slow case of each target its full time."""
        if target not in self._waited:
            self._waited.add(target)
            self._waits.append(Wait(case))

    def next(self, elapsed: float, left: float, gpu: bool) -> Shrink | Wait | None:
        """The most pressing job whose kind has had less than its share so far, and that fits the time and the lane."""
        job: Shrink | Wait
        due = {kind for kind, share in SHARES.items() if self._spent[kind] < share * elapsed * self._lanes}
        waits = [job for job in self._waits if gpu or not job.case.needs_gpu] if Wait in due else []
        shrinks = [job for job in self._shrinks.values() if gpu or not job.finding.needs_gpu] if Shrink in due else []
        if waits and left > self._timeout:
            self._waits.remove(job := waits[0])
        elif shrinks and left > 1:
            job = self._shrinks.pop(min(shrinks, key=lambda job: job.finding.rank()).finding.id)
            job = replace(job, seconds=min(job.seconds, left))
        else:
            return None
        # A second is charged at once, so that many idle lanes do not all take one.
        self._spent[type(job)] += 1
        self._began[id(job)] = time.monotonic()
        return job

    def done(self, job: Shrink | Wait) -> None:
        self._spent[type(job)] += time.monotonic() - self._began.pop(id(job)) - 1
