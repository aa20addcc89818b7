"""Shrink a wrong answer while it stays wrong in the same way."""

import contextlib
from collections.abc import Callable

from fuzzcrash.case.model import Case
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch, identity_of
from fuzzcrash.compare.judge import Judge
from fuzzcrash.compare.side_runner import Died
from fuzzcrash.compare.variations import can_be_compared
from fuzzcrash.minimizer.cases.shrink import Failures, OnProgress, smallest
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Category, Severity, Signature

OnFinding = Callable[[Finding], None]
_MOST_OTHER_BUGS = 3


def minimize_mismatch(
    examiner: Examiner,
    finding: Finding,
    budget: Budget | None = None,
    failures: Failures | None = None,
    progress: OnProgress = lambda *_: None,
    met: OnFinding = lambda _: None,
) -> Finding | None:
    """The smallest case that is wrong in the same way, or None if it no longer is. `met` gets other bugs."""
    assert finding.case

    judge, may_be_zeros = Judge(examiner), finding.identity.category is not Category.WRONG_VALUES

    own, others = finding.own_signatures, dict[Signature, Case]()

    def is_all_zeros(case: Case, output: int) -> bool:
        answer = judge.runner.ask(case)
        return isinstance(answer, list) and output < len(answer) and not any(answer[output].values.tolist())

    def holds(case: Case) -> bool:
        with contextlib.suppress(Died):
            verdict = judge.verdict(case) if case.side and can_be_compared(case) else None
            seen = verdict and identity_of(case, verdict, examiner)
            if seen and seen.signature not in own and seen.severity is not Severity.NONE:
                others.setdefault(seen.signature, case)
            if verdict and seen and seen.signature == own[-1] and seen.api == finding.identity.api:
                # A side that leaves its output unwritten often holds zeros, and would then agree by chance.
                return may_be_zeros or not is_all_zeros(case, verdict.output)
        return False

    with contextlib.closing(judge):
        with contextlib.suppress(Died):
            verdict = None if may_be_zeros else judge.verdict(finding.case)
            may_be_zeros = not verdict or is_all_zeros(finding.case, verdict.output)
        case, finished = smallest(finding.case, holds, (budget or Budget()).afresh(), failures, progress)
    for other in list(others.values())[:_MOST_OTHER_BUGS]:
        with contextlib.suppress(Died):
            if (found := confirm_mismatch(other, examiner, as_it_is=False)) and found.identity.signature not in own:
                met(found)
    for option in case, finding.case:
        with contextlib.suppress(Died):
            if (found := confirm_mismatch(option, examiner)) and found.identity.signature in own:
                found.id, found.repro.original = finding.id, finding.repro.original or finding.case
                # Where the smaller case agrees in a new process, the case as it stands is the smallest that is sure.
                found.repro.minimized = finished
                return found
    return None
