"""The findings that a campaign has yet to finish, in the order in which it takes them up."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import IntEnum

from fuzzcrash.case.model import Case
from fuzzcrash.lanes.jobs import Finish
from fuzzcrash.minimizer.cases.shrink import Failures
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Kind
from fuzzcrash.triage.finding.steps import Step, next_step

_FIRST_SECONDS, _MOST_SECONDS = 4.0, 16.0
_MOST_FRUITLESS = 3
_FIRST_GUESSES = {Step.SHRINK: 3.0, Step.STUDY: 3.0, Step.TRY: 5.0}
_WEIGHT_OF_THE_LATEST = 0.2


class Urgency(IntEnum):
    SERIOUS = 1
    """All that a high or medium finding needs, up to the first trial of its proof."""
    LOW = 2
    LATER_TRIAL = 3


def urgency(finding: Finding) -> Urgency:
    if not finding.is_serious:
        return Urgency.LOW
    is_later = next_step(finding) is Step.TRY and finding.repro.proof and finding.repro.proof.tries
    return Urgency.LATER_TRIAL if is_later else Urgency.SERIOUS


def _order(job: Finish) -> tuple[object, ...]:
    """The order of jobs. Serious findings advance side by side. Low ones are finished one by one, and hangs last."""
    finding, step = job.finding, next_step(job.finding) or 0
    tries = finding.repro.proof.tries if finding.repro.proof else 0
    if finding.is_serious:
        return step, tries, job.seconds, finding.rank()
    return finding.identity.kind is Kind.HANG, job.seconds, -step, finding.rank()


class Backlog:
    def __init__(self) -> None:
        self._waiting: dict[str, Finish] = {}
        self._running: set[str] = set()
        self._fruitless: dict[str, int] = {}
        self._seconds = dict(_FIRST_GUESSES)
        """How long each step of a serious finding has lately taken."""

    def add(self, finding: Finding, valid: list[Case]) -> None:
        """Queue a finding's next step, in place of any that waits for an earlier form of it."""
        self._waiting.pop(finding.id, None)
        if next_step(finding):
            self._waiting[finding.id] = Finish(finding, valid, _FIRST_SECONDS)

    def drop(self, id: str) -> None:
        self._waiting.pop(id, None)

    def seconds_for(self, job: Finish) -> float:
        return self._seconds[next_step(job.finding) or Step.SHRINK]

    def _steps_left(self) -> Iterator[Step]:
        for finding in (job.finding for job in self._waiting.values() if urgency(job.finding) is Urgency.SERIOUS):
            steps = Step if finding.is_memory_error else [Step.SHRINK]
            yield from (step for step in steps if step >= (next_step(finding) or step))

    def seconds_for_the_serious(self) -> float:
        """About how long the serious work that waits will take."""
        return sum(self._seconds[step] for step in self._steps_left())

    @property
    def seconds_for_one_more(self) -> float:
        """About how long one more memory error would take."""
        return sum(self._seconds.values())

    def take(self, wanted: Urgency, fits: Callable[[Finish], bool]) -> Finish | None:
        waiting = (job for id, job in self._waiting.items() if id not in self._running)
        best = min((job for job in waiting if urgency(job.finding) is wanted and fits(job)), key=_order, default=None)
        if best:
            self._running.add(best.finding.id)
            del self._waiting[best.finding.id]
        return best

    def note_time(self, job: Finish, seconds: float) -> None:
        self._running.discard(job.finding.id)
        if job.finding.is_serious and (step := next_step(job.finding)):
            self._seconds[step] += _WEIGHT_OF_THE_LATEST * (seconds - self._seconds[step])

    def go_on(self, job: Finish, finding: Finding | None, failures: Failures) -> None:
        """Queue what follows a job. An unfinished step gets twice the time. `finding` is None if it did not recur."""
        id = job.finding.id
        is_stuck = finding is None or (
            job.seconds == _MOST_SECONDS
            and finding.repro.progress == job.finding.repro.progress
            and len(failures.cases) <= len(job.failures.cases)
        )
        self._fruitless[id] = self._fruitless.get(id, 0) + 1 if is_stuck else 0
        finding = finding or job.finding
        if id in self._waiting or self._fruitless[id] >= _MOST_FRUITLESS:
            return  # A worse case has come meanwhile, or the rest is left to `triage` and `minimize`.
        if next_step(finding) is next_step(job.finding) is not Step.TRY:
            seconds = min(2 * job.seconds, _MOST_SECONDS)
            self._waiting[id] = replace(job, finding=finding, seconds=seconds, failures=failures)
        else:
            self.add(finding, job.valid)
