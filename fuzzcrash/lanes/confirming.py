"""Turn a failure of the search into findings: at once if that is quick, and else as a job of its own."""

from dataclasses import replace

from fuzzcrash.compare.side_runner import confirm_under, examiner_of
from fuzzcrash.errors import OutOfTime
from fuzzcrash.lanes.kinds import kind_of
from fuzzcrash.lanes.slice import Confirm, Confirmed, ReportFindings, Slice, SliceResult
from fuzzcrash.minimizer.cases.scrub_finding import without_examples
from fuzzcrash.sandbox import clock
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.store.status import Activity
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.confirm.reproduce import explains, find_damage, in_one_fork, reproduce, settles, with_the_crash
from fuzzcrash.triage.confirm.reused_children import ReusedChildren
from fuzzcrash.triage.confirm.steer import steer

_SHARE_FOR_A_WANT_OF_MEMORY = 0.25
"""Such a case is either refused at once, or takes many seconds to fill the memory."""


def _findings(job: Confirm, examiner: Examiner, budget: Budget | None) -> Confirmed:
    """Raises OutOfTime if the failure has not been confirmed or ruled out within the budget."""
    examiner = examiner_of(job.place, examiner)
    examiner = replace(examiner, controls=examiner.controls.with_calls_of(job.target, job.valid))
    examiner = examiner.within(budget) if budget else examiner
    if job.ran_out_of_memory:
        # The search has less memory than the user allows, so only a second death is a finding.
        return Confirmed([(job.key, found) for found in examiner.examine(job.case)], settled=True)
    shown = confirm_under(job.place, examiner, job.case) if job.place else reproduce(examiner, job.case, job.recent)
    is_settled = settles(shown, job.failure.identity)
    # Damage to the heap cannot explain an access just beside a block that has pages of its own.
    if job.failure.is_memory_error and not job.key.needs_guard and not explains(shown, job.failure.identity):
        shown = [*shown, *find_damage(examiner, job.recent)]
    keyed = [(job.key, found) for found in with_the_crash(shown, job.failure)]
    for found in shown:
        for beside in steer(examiner, found):
            keyed.append((job.key if beside.identity.is_same(found.identity) else beside.identity.crash_key(), beside))
    return Confirmed(keyed, is_settled)


def _to_store(job: Confirm, examiner: Examiner, budget: Budget | None = None) -> Confirmed:
    confirmed, examiner = _findings(job, examiner, budget), examiner.within(budget) if budget else examiner
    return confirmed._replace(findings=[(key, without_examples(examiner, one)) for key, one in confirmed.findings])


def confirm(job: Confirm, examiner: Examiner) -> Confirmed:
    """Do a job that was put off, with all the time that the user's limits allow."""
    start = clock.processor_time()
    return _to_store(job, examiner)._replace(seconds=clock.processor_time() - start)


def _in_time(job: Confirm, work: Slice, examiner: Examiner, spare: ReusedChildren | None) -> Confirmed:
    """Raises OutOfTime for a job that must be put off."""
    if work.seconds is None:  # Neither a clock nor the lane's earlier slices may decide what a counted run finds.
        return _to_store(job, examiner)
    share = _SHARE_FOR_A_WANT_OF_MEMORY if job.ran_out_of_memory else 1
    budget = Budget(share * kind_of(work.target).seconds_to_confirm)
    if spare and (found := in_one_fork(examiner.within(budget), spare, job.case, job.failure.identity)):
        return Confirmed([(job.key, found)], settled=True)
    if not work.may_confirm:
        raise OutOfTime
    return _to_store(job, examiner, budget)


def confirm_in_a_slice(
    job: Confirm,
    work: Slice,
    examiner: Examiner,
    result: SliceResult,
    report: ReportFindings,
    spare: ReusedChildren | None = None,
) -> None:
    """Add a failure's findings to a slice's result, or else the job, if it would hold the search up.

    With `spare` children, an abort takes only one fork.
    """
    report([*result.found(), *job.unconfirmed()])
    try:
        with result.spending(Activity.CONFIRMING):
            confirmed = _in_time(job, work, examiner, spare)
        result.settled |= {job.key} if confirmed.settled else set()
        result.findings += confirmed.findings
    except OutOfTime:
        result.settled.add(job.key)
        result.put_off.append(job)
    report(result.found())
