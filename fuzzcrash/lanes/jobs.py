"""What a lane can be asked to do. A job and its answer are plain data, so the lane may be on another machine."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from fuzzcrash.case import render
from fuzzcrash.case.config import Device, Guard
from fuzzcrash.case.model import Case
from fuzzcrash.compare.judge import Judge
from fuzzcrash.errors import OutOfTime
from fuzzcrash.lanes.compare_slice import compare_slice
from fuzzcrash.lanes.confirming import confirm
from fuzzcrash.lanes.fuzz_slice import Lane
from fuzzcrash.lanes.slice import Confirm, Confirmed, ReportFindings, Slice, SliceResult, SlowCase
from fuzzcrash.minimizer.cases.scrub_finding import without_examples
from fuzzcrash.minimizer.cases.shrink import Failures
from fuzzcrash.minimizer.finish import Finisher
from fuzzcrash.minimizer.replay import Rechecked, recheck
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.store.status import Activity
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.confirm.reproduce import with_the_crash
from fuzzcrash.triage.diagnose.diagnosis import diagnose, only_ran_out_of_memory
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Kind
from fuzzcrash.triage.finding.steps import Step, next_step

SECONDS_OF_A_BUSY_CASE = 3.0
"""The time for a slow case that asks for much work."""
_DOING = {Step.SHRINK: "shrink", Step.STUDY: "explain", Step.TRY: "prove", None: ""}
_ACTIVITIES = {Step.SHRINK: Activity.MINIMIZING, Step.STUDY: Activity.CAUSES, Step.TRY: Activity.PROVING}


@dataclass(frozen=True)
class Finish:
    """Take a finding's next step, or as much of it as the budget allows."""

    finding: Finding
    valid: list[Case]
    """Accepted calls of the same API, to find its cause, and what it takes to reach a memory error."""
    seconds: float
    """The budget, in processor time."""
    left: float = 0.0
    """The seconds after which the run ends."""
    failures: Failures = field(default_factory=Failures)


class Finished(NamedTuple):
    finding: Finding | None
    """The finding after the step, or None if its case did not fail this time."""
    failures: Failures
    met: list[Finding]
    """The other bugs that were met on the way."""


@dataclass(frozen=True)
class Wait:
    """Give a slow case more time, to see whether it crashes or hangs."""

    case: Case
    may_hang: bool
    """Whether the case has no reason to be slow, and so gets the whole time limit. Any other can only crash."""
    blocked: bool = False
    """Whether the case was asleep, and not at work."""


@dataclass(frozen=True)
class Recheck:
    """Run a finding of another version on this one."""

    finding: Finding


Job = Slice | Confirm | Finish | Wait | Recheck
Answer = SliceResult | Confirmed | Finished | SlowCase | list[Finding] | Rechecked | None
"""A job that is lost with its lane, its server or its machine gives the findings that it had reported, or None."""


def device_of(job: Job) -> Device:
    """The device that a lane must have to run a job."""
    if isinstance(job, Slice):
        return job.config.device
    return (job.case.process if isinstance(job, Wait | Confirm) else job.finding.config()).device


def runs_aside(job: Job) -> bool:
    """Whether a job may wait out the whole time limit, and so gets a process beside its lane, which searches on."""
    is_a_hang = isinstance(job, Finish) and job.finding.identity.kind is Kind.HANG
    may_wait = is_a_hang or isinstance(job, Confirm) or (isinstance(job, Wait) and job.blocked)
    return may_wait and not device_of(job).is_scarce


def describe(job: Job) -> tuple[str, str]:
    """What a lane is doing, and to what."""
    match job:
        case Slice():
            return f"vs {job.side}" if job.side else job.mode, job.target.name
        case Wait() | Confirm():
            return "timing" if isinstance(job, Wait) else "confirm", job.case.api
        case Finish():
            return _DOING[next_step(job.finding)], job.finding.id
    return "replay", job.finding.id


def activity_of(job: Job) -> Activity:
    """What the time of a job counts as, unless its answer gives the parts."""
    match job:
        case Slice():
            return Activity.COMPARING if job.side else Activity(job.mode)
        case Finish():
            return _ACTIVITIES[next_step(job.finding) or Step.SHRINK]
        case Wait():
            return Activity.SLOW_CASES
    return Activity.CONFIRMING if isinstance(job, Confirm) else Activity.REPLAYING


def _wait(job: Wait, examiner: Examiner, report: ReportFindings) -> list[Finding]:
    # Guard pages make a call slower, which must not pass for a hang.
    case = job.case.configured(guard=Guard.NONE)
    patient = examiner if job.may_hang else examiner.with_limit_of(SECONDS_OF_A_BUSY_CASE)
    outcome = patient.run(case, render.body(case))
    if outcome.ending is Ending.HUNG and job.may_hang:
        outcome = examiner.with_longer_limit().run(case, render.body(case))
        if outcome.ending is Ending.HUNG:
            if not examiner.hardware(case).computes:
                return examiner.examine(case)  # A loop may wait for what a kernel should have written.
            seen = diagnose(outcome, case, examiner.ops)
            return [examiner.measure(examiner.finding(seen, case, seen))]
    if outcome.ending is Ending.OUT_OF_MEMORY and not only_ran_out_of_memory(outcome, case, examiner.ops):
        return examiner.examine(case)
    if outcome.ending is not Ending.CRASHED:
        return []
    crash = examiner.unconfirmed(diagnose(outcome, case, examiner.ops), case)
    report([crash])
    return with_the_crash(examiner.examine(case), crash)


def _wait_while_it_works(job: Wait, examiner: Examiner, report: ReportFindings) -> list[Finding] | SlowCase:
    """A case that falls asleep is handed back, to wait beside the lane."""
    try:
        found = _wait(job, examiner if job.blocked or device_of(job).is_scarce else examiner.within(Budget()), report)
    except OutOfTime:
        return SlowCase(job.case, blocked=True)
    return [without_examples(examiner, one) for one in found]


def _finish(job: Finish, examiner: Examiner) -> Finished:
    met: list[Finding] = []
    finisher = Finisher(examiner, job.valid, job.failures, met=met.append)
    advanced = finisher.advance(job.finding, Budget(job.seconds, time.monotonic() + job.left))
    return Finished(advanced, finisher.failures, met)


def perform(lane: Lane, judge: Judge, examiner: Examiner, job: Job, report: ReportFindings) -> Answer:
    if isinstance(job, Slice) and not job.side:
        judge.runner.rest()
        return lane.fuzz(job, report)
    if device_of(job).is_scarce:
        lane.close()
    if isinstance(job, Slice) and job.programs:
        judge.runner.rest()
        return lane.programs.search(job, report)
    if isinstance(job, Slice):
        return compare_slice(job, judge, examiner, report)
    judge.runner.rest()
    match job:
        case Wait():
            return _wait_while_it_works(job, examiner, report)
        case Confirm():
            return confirm(job, examiner)
        case Recheck():
            return recheck(job.finding, examiner)
    return _finish(job, examiner)
