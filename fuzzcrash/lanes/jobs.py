"""What a lane can be asked to do. A job and its answer are plain data, so the lane may be on another machine."""

from dataclasses import dataclass, replace

from fuzzcrash.case import render
from fuzzcrash.case.model import Case
from fuzzcrash.compare.judge import Judge
from fuzzcrash.lanes.compare_slice import compare_slice
from fuzzcrash.lanes.fuzz_slice import Lane
from fuzzcrash.lanes.slice import ReportFindings, Slice, SliceResult
from fuzzcrash.minimizer.reduce_case import minimize
from fuzzcrash.minimizer.reduce_mismatch import minimize_mismatch
from fuzzcrash.minimizer.replay import Rechecked, recheck
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage import reachability
from fuzzcrash.triage.cause import find_cause
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.diagnosis import diagnose
from fuzzcrash.triage.finding import Cause, Finding
from fuzzcrash.triage.identity import MEMORY_ERRORS, Kind
from fuzzcrash.triage.reproduce import with_the_crash

SECONDS_OF_A_BUSY_CASE = 3.0
"""The time for a slow case that asks for much work."""


@dataclass(frozen=True)
class Shrink:
    finding: Finding
    seconds: float
    valid: list[Case]
    """Accepted calls of the same API, to find its cause, and what it takes to reach a memory error."""


@dataclass(frozen=True)
class Explain:
    """Find a finding's cause."""

    finding: Finding
    valid: list[Case]


@dataclass(frozen=True)
class Wait:
    """Give a slow case more time, to see whether it crashes or hangs."""

    case: Case
    may_hang: bool
    """It has no reason to be slow, and gets the whole time limit. Any other case can only be found to crash."""
    blocked: bool = False
    """It was asleep, and not at work."""


@dataclass(frozen=True)
class Recheck:
    """Run a finding of another version on this one."""

    finding: Finding


Job = Slice | Shrink | Explain | Wait | Recheck
Answer = SliceResult | list[Finding] | Rechecked | Cause | None
"""A job that is lost with its lane, its server or its machine gives the findings that it had reported, or None."""


def needs_gpu(job: Job) -> bool:
    if isinstance(job, Slice):
        return job.config.gpu
    return job.case.needs_gpu if isinstance(job, Wait) else job.finding.needs_gpu


def describe(job: Job) -> tuple[str, str]:
    """What a lane is doing, and to what."""
    if isinstance(job, Slice):
        return f"vs {job.side}" if job.side else job.mode, job.target.name
    if isinstance(job, Wait):
        return "timing", job.case.calls[job.case.main].api
    return {Shrink: "shrink", Explain: "explain", Recheck: "replay"}[type(job)], job.finding.id


def _wait(job: Wait, examiner: Examiner, report: ReportFindings) -> list[Finding]:
    # Guard pages make a call slower, which must not pass for a hang.
    case = replace(job.case, guard="")
    patient = examiner if job.may_hang else examiner.with_limit_of(SECONDS_OF_A_BUSY_CASE)
    outcome = patient.run(case, render.body(case))
    if outcome.ending is Ending.HUNG and job.may_hang:
        outcome = examiner.with_longer_limit().run(case, render.body(case))
        if outcome.ending is Ending.HUNG:
            if examiner.is_dry(case):
                return examiner.examine(case)  # A loop may wait for what a kernel should have written.
            seen = diagnose(outcome, case, examiner.ops)
            return [examiner.measure(examiner.finding(seen, case, seen))]
    if outcome.ending is not Ending.CRASHED:
        return []
    crash = examiner.unconfirmed(diagnose(outcome, case, examiner.ops), case)
    report([crash])
    return with_the_crash(examiner.examine(case), crash)


def perform(lane: Lane, judge: Judge, examiner: Examiner, job: Job, report: ReportFindings) -> Answer:
    if isinstance(job, Slice) and not job.side:
        judge.runner.rest()
        return lane.fuzz(job, report)
    if needs_gpu(job):
        lane.close()  # Each child holds a share of the GPU's memory.
    if isinstance(job, Slice):
        return compare_slice(job, judge, examiner, report)
    judge.runner.rest()
    if isinstance(job, Wait):
        return _wait(job, examiner, report)
    if isinstance(job, Recheck):
        return recheck(job.finding, examiner)
    if isinstance(job, Explain):
        return find_cause(job.finding, examiner, job.valid)
    met: list[Finding] = []
    if job.finding.identity.kind is Kind.MISMATCH:
        smaller = minimize_mismatch(examiner, job.finding, job.seconds, met=met.append)
    else:
        smaller = minimize(examiner, job.finding, job.seconds)
    if smaller and smaller.identity.category in MEMORY_ERRORS:
        smaller.diagnosis.reach = reachability.assess(smaller, examiner, job.valid)
    if smaller:
        smaller.diagnosis.cause = find_cause(smaller, examiner, job.valid)
    return [smaller, *met] if smaller else met
