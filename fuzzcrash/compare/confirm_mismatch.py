"""Turn a mismatch into a finding, once it has repeated in fresh processes."""

import contextlib
from dataclasses import replace

from fuzzcrash.case.model import Case, select_calls
from fuzzcrash.case.sides import SIDES, with_onednn_for
from fuzzcrash.case.traits import kinds_of_data
from fuzzcrash.compare import differences, perturb, preconditions
from fuzzcrash.compare.judge import Judge
from fuzzcrash.compare.listing import listing
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.harness.protocol import IN_CALLED_CODE
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.comparisons import Comparison
from fuzzcrash.triage.finding.finding import Diagnosis, Finding, Reproduction
from fuzzcrash.triage.finding.history import History
from fuzzcrash.triage.finding.identity import Identity, Kind, Signature
from fuzzcrash.triage.script import repro


def identity_of(case: Case, mismatch: Mismatch, examiner: Examiner) -> Identity:
    """Mismatches are grouped by side, class, op and the way of being wrong. A chain counts as its last call."""
    api, category = case.api, mismatch.category
    op = api.rpartition(".")[2] if api.rpartition(".")[2] in examiner.ops.values() and ".layers." not in api else None
    signature = Signature.of_mismatch(mismatch.side, category, mismatch.place or op or api).told_apart_by(
        mismatch.way, "" if mismatch.place else kinds_of_data(case)
    )
    return Identity(Kind.MISMATCH, api, op, signature, category, differences.CLASSES[category])


def finding_of(case: Case, mismatch: Mismatch, examiner: Examiner) -> Finding:
    identity, limits, side = identity_of(case, mismatch, examiner), mismatch.tolerance, SIDES[mismatch.side]
    comparison = Comparison(
        mismatch.differs,
        mismatch.output,
        limits and (float(f"{limits[0]:.2g}"), float(f"{limits[1]:.2g}")),
        preconditions.promise(examiner.docs.get(identity.api, "")),
        examiner.other.versions["tensorflow"] if side.other_python and examiner.other else "",
        mismatch.expected,
    )
    evidence = mismatch.words
    if not mismatch.expected:
        evidence += f" {side.where or f'under {mismatch.side}'}"
    if mismatch.excuse:
        evidence += f", but {mismatch.excuse}"
    title = f"{identity.category.replace('-', ' ').capitalize()} in {identity.op or identity.api}: {evidence}"
    case = with_onednn_for("", replace(case, side=mismatch.side))
    return Finding(
        identity,
        Diagnosis(None, title, evidence, "", comparison=comparison),
        Reproduction(case, hits=1, tries=1),
        examiner.needs(case),
        History(also=sorted(set(case.apis()) - {identity.api})),
    )


def fails_its_assertion(outcome: Outcome) -> bool:
    """Whether a script has failed the assertion that it was written with, and not one in the code that it calls."""
    is_an_assertion = outcome.ending is Ending.RAISED and outcome.text.startswith("AssertionError")
    return is_an_assertion and not outcome.text.endswith(IN_CALLED_CODE)


def confirm_mismatch(case: Case, examiner: Examiner, as_it_is: bool = True) -> Finding | None:
    """The finding, if the mismatch repeats in fresh processes and its script fails. Raises Died on a crash.

    Unless it is to stay `as_it_is`, one that is wrong in plain floats too is stored in those, and so only once.
    """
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
        if not as_it_is and kinds_of_data(case) != kinds_of_data(plain := perturb.in_the_usual_float(case)):
            for usual in plain, perturb.with_ordinary_values(plain, 1):
                again = judge.verdict(usual)
                if again and (again.category, again.way) == (verdict.category, verdict.way):
                    case, verdict = usual, again
                    break
    finding = finding_of(case, verdict, examiner)
    if SIDES[verdict.side].apart:
        return finding  # Its script starts a second interpreter, which `minimize` and `replay` have the time for.
    outcome = examiner.run(
        replace(case, side=verdict.side).configured(onednn=True), repro.script(finding, examiner.sandbox.environment)
    )
    finding.repro.hits = finding.repro.tries = 2
    finding.diagnosis.log = outcome.text + "\n"
    if not fails_its_assertion(outcome):
        return None
    finding.diagnosis.hlo = listing(replace(case, side=verdict.side), examiner) if finding.is_serious else ""
    return finding
