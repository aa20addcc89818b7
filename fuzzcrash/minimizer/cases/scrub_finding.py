"""Take out of a finding the private data that its fault does not need, and mark it if some must stay."""

from random import Random

from fuzzcrash.case.dtypes import Scalar
from fuzzcrash.case.model import Tensor
from fuzzcrash.case.private_data import PrivateData, is_plain, tensors_of
from fuzzcrash.catalog import signatures
from fuzzcrash.generate.models import model_inputs
from fuzzcrash.minimizer.cases.reduce_case import Reduction
from fuzzcrash.minimizer.cases.scrub_case import scrubbed
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.sandbox.models.model import Entry
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Finding, Privacy


def _stand_ins(entry: Entry) -> dict[str, list[Tensor]]:
    """Strings of our own for each input of a signature, in the format that it takes."""
    target, strings = signatures.as_target(entry), [one for one in entry.inputs if one.dtype == "string"]
    return {one.name: [model_inputs.guess_input(one, target, n, Random(n)) for n in (1, 2, 3)] for one in strings}


def scrub(examiner: Examiner, finding: Finding, private: PrivateData | None = None) -> Finding:
    """The finding with only the data that its fault needs. It is marked if some of that is `private`.

    With None, nobody knows where its data came from, so all of it counts.
    """
    assert finding.case
    private = PrivateData(tensors_of(finding.case)) if private is None else private
    with examiner.reusing() as quick:
        reduction, case, seen = Reduction(finding, quick, ()), finding.case, None
        stand_ins = _stand_ins(reduction.entry) if reduction.entry else {}
        # With a deadline, no candidate is tried in a new interpreter.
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
    """A finding that the search has confirmed, less what it does not need of the model's examples."""
    model = examiner.sandbox.environment.model
    if not (model and finding.environment.model and finding.case and finding.repro.confirmed):
        return finding
    private = PrivateData(model.private)
    return scrub(examiner, finding, private) if private.is_in(finding.case) else finding


def privacy_of_the_op(of_the_op: Finding, of_the_model: Finding) -> Privacy:
    """Whatever the op's call has beside plain values and the model's own clean inputs, the model has given it."""
    assert of_the_op.case and of_the_model.case
    inputs = tensors_of(of_the_model.case) if of_the_model.repro.privacy is Privacy.CLEAN else []
    known = {value for tensor in inputs for value in tensor.values}

    def is_known(value: Scalar) -> bool:
        strings = (one for one in known if isinstance(one, bytes))
        return any(value in one for one in strings) if isinstance(value, bytes) else value in known

    values = (value for tensor in tensors_of(of_the_op.case) for value in tensor.values)
    return Privacy.CLEAN if all(is_plain(value) or is_known(value) for value in values) else Privacy.NEEDED
