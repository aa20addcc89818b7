"""Turn a mismatch into a finding, once it has repeated in fresh processes."""

import contextlib
from dataclasses import replace

from fuzzcrash.case.model import Case, select_calls
from fuzzcrash.case.sides import SIDES
from fuzzcrash.compare import differences, preconditions
from fuzzcrash.compare.judge import Judge, Mismatch
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.triage import repro
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.finding import Finding


def finding_of(case: Case, verdict: Mismatch, examiner: Examiner) -> Finding:
    """Mismatches are grouped by side, class and op. A chain counts as its last call."""
    api = case.calls[case.main].api
    op = api.rpartition(".")[2] if api.rpartition(".")[2] in examiner.ops.values() and ".layers." not in api else None
    where = "on a filled heap" if verdict.side == "heap" else f"under {verdict.side}"
    details = {"output": str(verdict.output), "promise": preconditions.promise(api, examiner.docs.get(api, ""))}
    details |= dict(zip(("rtol", "atol"), (f"{limit:.2g}" for limit in verdict.tolerance or ()), strict=False))
    details |= {"other": examiner.other.versions["tensorflow"]} if verdict.side == "python" and examiner.other else {}
    case = replace(case, side=verdict.side, onednn=True)
    return Finding(
        kind="mismatch",
        api=api,
        op=op,
        signal=None,
        title=f"{verdict.category.replace('-', ' ').capitalize()} in {op or api}: {verdict.words} {where}",
        signature=f"mismatch {verdict.side} {verdict.category} {op or api}",
        category=verdict.category,
        severity=differences.CLASSES[verdict.category],
        evidence=f"{verdict.words} {where}",
        log="",
        case=case,
        also=sorted(set(case.apis()) - {api}),
        hits=1,
        tries=1,
        versions=examiner.versions,
        comparison=details,
        **examiner.needs(case),
    )


def fails_its_assertion(outcome: Outcome) -> bool:
    return outcome.ending is Ending.RAISED and outcome.text.startswith("AssertionError")


def confirm_mismatch(case: Case, examiner: Examiner) -> Finding | None:
    """The finding, if the mismatch repeats in fresh processes and its script fails. Raises Died on a crash."""
    with contextlib.closing(Judge(examiner)) as judge:
        verdict = judge.verdict(case)
        if verdict is None:
            return None
        # The start of a chain may be at fault all by itself.
        for index in range(len(case.calls) - 1) if case.calls[-1].api != "call" else ():
            start = select_calls(case, [index])
            if (alone := judge.verdict(start)) and alone.category == verdict.category:
                case, verdict = start, alone
                break
    finding = finding_of(case, verdict, examiner)
    if SIDES[verdict.side].apart:
        return finding  # Its script starts a second interpreter, which `minimize` and `replay` have the time for.
    outcome = examiner.run(
        replace(case, side=verdict.side, onednn=True), repro.script(finding, examiner.sandbox.environment)
    )
    return replace(finding, hits=2, tries=2, log=outcome.text + "\n") if fails_its_assertion(outcome) else None
