"""A campaign's jobs other than fuzzing, each kind held to its share of the lanes' time."""

import time
from dataclasses import replace

from fuzzcrash.campaign.slow_cases import SlowCases
from fuzzcrash.case.model import Case
from fuzzcrash.lanes.jobs import SECONDS_OF_A_BUSY_CASE, Answer, Explain, Job, Shrink, Wait
from fuzzcrash.triage.confirm import HANG_FACTOR
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import Kind, Severity

Followup = Shrink | Wait | Explain
SHARES = {Shrink: 0.25, Wait: 0.05, Explain: 0.12}
_LONGEST_SHRINK, _USUAL_SHRINK = 15.0, 2.0
_EARLY_SHARE, _EARLY_SHARE_OF_LOW_FINDINGS, _LAST_PART = 0.08, 0.02, 0.05
"""What minimizing may take until the last part of a run."""


def _early_share(finding: Finding) -> float:
    if finding.case and finding.case.pooled:
        return 0  # Each try needs a fork, and many fill gigabytes.
    return _EARLY_SHARE_OF_LOW_FINDINGS if finding.identity.severity is Severity.LOW else _EARLY_SHARE


class Followups:
    def __init__(self, lanes: int, timeout: float, seconds: float | None) -> None:
        """`timeout` is the limit of one call, and `seconds` the budget of the campaign."""
        self.slow = SlowCases()
        self._lanes, self._seconds_of_a_hang = lanes, (1 + HANG_FACTOR) * timeout
        # A short campaign could never confirm a hang if it had to end on time.
        self.may_overrun = seconds is not None and seconds < 2 * self._seconds_of_a_hang
        self._shrinks: dict[str, Shrink] = {}
        self._explains: dict[str, Explain] = {}
        self._spent = dict.fromkeys(SHARES, 0.0)
        self._began: dict[int, float] = {}

    def shrink(self, finding: Finding, valid: list[Case]) -> None:
        self._shrinks[finding.id] = Shrink(finding, _LONGEST_SHRINK, valid)
        if finding.identity.kind is Kind.CRASH and not finding.diagnosis.cause:
            self._explains[finding.id] = Explain(finding, valid)

    def is_worth_an_overrun(self, job: Job) -> bool:
        return self.may_overrun and isinstance(job, Wait) and (job.may_hang or job.blocked)

    def next(self, elapsed: float, left: float, gpu: bool, at_the_end: bool = False) -> Followup | None:
        """The most pressing job whose kind has had less than its share so far, and that fits the time and the lane.

        `at_the_end` of a counted or a short run, slow cases get the time of two hangs beyond their share.
        """
        room = {kind: share * elapsed * self._lanes - self._spent[kind] for kind, share in SHARES.items()}
        extra = 2 * self._seconds_of_a_hang if at_the_end else 0

        def fits(wait: Wait) -> bool:
            needs = self._seconds_of_a_hang if wait.may_hang else SECONDS_OF_A_BUSY_CASE
            has_time = left > needs or self.is_worth_an_overrun(wait)
            return (
                has_time
                and room[Wait] + extra * (wait.may_hang or wait.blocked) > 0
                and (gpu or not wait.case.needs_gpu)
            )

        job: Followup | None = self.slow.take(fits) if room[Wait] + extra > 0 else None
        shrinks = [one for one in self._shrinks.values() if gpu or not one.finding.needs_gpu]
        if not (at_the_end or left < min(_LAST_PART * elapsed, len(shrinks) * _USUAL_SHRINK / self._lanes)):
            share = self._spent[Shrink] / (elapsed * self._lanes)
            shrinks = [one for one in shrinks if share < _early_share(one.finding)]
        if job is None and shrinks and room[Shrink] > 0 and left > 1:
            shrink = self._shrinks.pop(min(shrinks, key=lambda one: one.finding.rank()).finding.id)
            job = replace(shrink, seconds=min(shrink.seconds, left))
        explains = [one for one in self._explains.values() if gpu or not one.finding.needs_gpu]
        if job is None and explains and (room[Explain] > 0 or at_the_end) and left > 1:
            job = min(explains, key=lambda one: one.finding.rank())
        if isinstance(job, Shrink | Explain):  # Shrinking finds a cause too.
            self._explains.pop(job.finding.id, None)
        if job:
            # A second is charged at once, so that many idle lanes do not all take one.
            self._spent[type(job)] += 1
            self._began[id(job)] = time.monotonic()
        return job

    def done(self, job: Followup, answer: Answer) -> None:
        self._spent[type(job)] += time.monotonic() - self._began.pop(id(job)) - 1
        if isinstance(job, Wait):
            self.slow.done(job, answer if isinstance(answer, list) else [])
