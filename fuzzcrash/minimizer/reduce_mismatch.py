"""Shrink a wrong answer while it stays in its class and on its side."""

import contextlib
import time

from fuzzcrash.case.model import Case
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch, identity_of
from fuzzcrash.compare.judge import Judge
from fuzzcrash.compare.side_runner import Died
from fuzzcrash.compare.variations import can_be_compared
from fuzzcrash.minimizer.reduce_case import OnProgress, smallest
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import Category


def minimize_mismatch(
    examiner: Examiner, finding: Finding, seconds: float = float("inf"), progress: OnProgress = lambda *_: None
) -> Finding | None:
    """The smallest case that differs in the same class on the same side. None if it no longer differs."""
    assert finding.case

    judge, may_be_blank = Judge(examiner), finding.identity.category is not Category.WRONG_VALUES

    def is_blank(case: Case, output: int) -> bool:
        answer = judge.runner.ask(case)
        return isinstance(answer, list) and output < len(answer) and not any(answer[output].values.tolist())

    def holds(case: Case) -> bool:
        with contextlib.suppress(Died):
            verdict = judge.verdict(case) if case.side and can_be_compared(case) else None
            if verdict and identity_of(case, verdict, examiner) == finding.identity:
                # A side that leaves its output unwritten often holds zeros, and would then agree by chance.
                return may_be_blank or not is_blank(case, verdict.output)
        return False

    with contextlib.closing(judge):
        with contextlib.suppress(Died):
            verdict = None if may_be_blank else judge.verdict(finding.case)
            may_be_blank = not verdict or is_blank(finding.case, verdict.output)
        case, finished = smallest(finding.case, holds, time.monotonic() + seconds, progress)
    for option in case, finding.case:
        with contextlib.suppress(Died):
            if (found := confirm_mismatch(option, examiner)) and finding.identity.is_same(found.identity):
                found.id, found.repro.original = finding.id, finding.repro.original or finding.case
                found.repro.minimized = finished and option is case
                return found
    return None
