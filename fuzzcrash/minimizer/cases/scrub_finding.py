"""Take out of a finding the private data that its fault does not need, and mark it if some must stay."""

from fuzzcrash.case.private_data import PrivateData, tensors_of
from fuzzcrash.minimizer.cases.reduce_case import Reduction
from fuzzcrash.minimizer.cases.scrub_case import scrubbed
from fuzzcrash.minimizer.subjects import subject_of
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Finding, Privacy


def scrub(examiner: Examiner, finding: Finding, private: PrivateData | None = None) -> Finding:
    """The finding with only the data that its fault needs. It is marked if some of that data is `private`.

    If `private` is None, the origin of the data is unknown, so all of it counts as private.
    """
    assert finding.case
    private = PrivateData(tensors_of(finding.case)) if private is None else private
    with examiner.reusing() as quick:
        reduction, case, seen = Reduction(finding, quick, ()), finding.case, None
        stand_ins = subject_of(finding).stand_ins(case, examiner.sandbox.environment)
        # A budget with a deadline leaves out the observer that starts a new interpreter for each candidate.
        for observe in reduction.observers(Budget(deadline=0)):
            if observe(reduction.start):
                case = scrubbed(reduction.start, observe, stand_ins)
                if seen := reduction.confirmed(case):
                    break
        result = reduction.restated(case, seen, False) if seen else finding.copy()
    known = result.repro
    known.original, known.proof, known.op_script, known.minimized, known.studied = None, None, "", False, False
    result.diagnosis.cause = result.diagnosis.mended = None
    # What a stand-in shares with an example, such as the header of its format, is no secret.
    ours = {value for options in stand_ins.values() for one in options for value in one.values}
    left = (value for tensor in tensors_of(known.case or case) for value in tensor.values if value not in ours)
    known.privacy = Privacy.NEEDED if any(map(private.has, left)) else Privacy.CLEAN
    return result


def without_examples(examiner: Examiner, finding: Finding) -> Finding:
    """A finding that the search has confirmed, scrubbed if its case holds data of the user's examples."""
    if not (finding.case and finding.repro.confirmed):
        return finding
    private = subject_of(finding).private_data(examiner.sandbox.environment)
    return scrub(examiner, finding, private) if private and private.is_in(finding.case) else finding
