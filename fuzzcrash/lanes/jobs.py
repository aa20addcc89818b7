"""What a lane can be asked to do. A job and its answer are plain data, so the lane may be on another machine."""

from dataclasses import dataclass

from fuzzcrash.case.model import Case
from fuzzcrash.compare.judge import Judge
from fuzzcrash.lanes.compare_slice import compare_slice
from fuzzcrash.lanes.fuzz_slice import Lane
from fuzzcrash.lanes.slice import Slice, SliceResult
from fuzzcrash.minimizer.reduce_case import minimize
from fuzzcrash.minimizer.reduce_mismatch import minimize_mismatch
from fuzzcrash.minimizer.replay import Rechecked, recheck
from fuzzcrash.triage import reachability
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import MEMORY_ERRORS, Kind


@dataclass(frozen=True)
class Shrink:
    finding: Finding
    seconds: float
    valid: list[Case]
    """Accepted calls of the same API, to find out what it takes to reach a memory error."""


@dataclass(frozen=True)
class Wait:
    """Give a slow case its full time, to see whether it hangs."""

    case: Case


@dataclass(frozen=True)
class Recheck:
    """Run a finding of another version on this one."""

    finding: Finding


Job = Slice | Shrink | Wait | Recheck
Answer = SliceResult | list[Finding] | Rechecked | None
"""None when the job was lost with its lane, its server or its machine."""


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
    return "shrink" if isinstance(job, Shrink) else "replay", job.finding.id


def perform(lane: Lane, judge: Judge, examiner: Examiner, job: Job) -> Answer:
    if isinstance(job, Slice) and not job.side:
        judge.runner.rest()
        return lane.fuzz(job)
    if needs_gpu(job):
        lane.close()  # Each child holds a share of the GPU's memory.
    if isinstance(job, Slice):
        return compare_slice(job, judge, examiner)
    judge.runner.rest()
    if isinstance(job, Wait):
        return examiner.examine(job.case)
    if isinstance(job, Recheck):
        return recheck(job.finding, examiner)
    smaller = (minimize_mismatch if job.finding.identity.kind is Kind.MISMATCH else minimize)(
        examiner, job.finding, job.seconds
    )
    if smaller and smaller.identity.category in MEMORY_ERRORS:
        smaller.diagnosis.reach = reachability.assess(smaller, examiner, job.valid)
    return [smaller] if smaller else []
