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
from fuzzcrash.triage.finding import Comparison, Diagnosis, Finding, History, Reproduction
from fuzzcrash.triage.identity import Identity, Kind, Signature


def identity_of(case: Case, mismatch: Mismatch, examiner: Examiner) -> Identity:
    """Mismatches are grouped by side, class and op. A chain counts as its last call."""
    api, category = case.calls[case.main].api, mismatch.category
    op = api.rpartition(".")[2] if api.rpartition(".")[2] in examiner.ops.values() and ".layers." not in api else None
    signature = Signature.of_mismatch(mismatch.side, category, op or api)
    return Identity(Kind.MISMATCH, api, op, signature, category, differences.CLASSES[category])


def finding_of(case: Case, mismatch: Mismatch, examiner: Examiner) -> Finding:
    identity, limits = identity_of(case, mismatch, examiner), mismatch.tolerance
    comparison = Comparison(
        mismatch.differs,
        mismatch.output,
        limits and (float(f"{limits[0]:.2g}"), float(f"{limits[1]:.2g}")),
        preconditions.promise(identity.api, examiner.docs.get(identity.api, "")),
        examiner.other.versions["tensorflow"] if mismatch.side == "python" and examiner.other else "",
    )
    evidence = f"{mismatch.words} {'on a filled heap' if mismatch.side == 'heap' else f'under {mismatch.side}'}"
    title = f"{identity.category.replace('-', ' ').capitalize()} in {identity.op or identity.api}: {evidence}"
    case = replace(case, side=mismatch.side, onednn=True)
    return Finding(
        identity,
        Diagnosis(None, title, evidence, "", comparison=comparison),
        Reproduction(case, hits=1, tries=1),
        examiner.needs(case),
        History(also=sorted(set(case.apis()) - {identity.api})),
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
    finding.repro.hits = finding.repro.tries = 2
    finding.diagnosis.log = outcome.text + "\n"
    return finding if fails_its_assertion(outcome) else None
