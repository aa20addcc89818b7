"""What is left to do before a finding is ready to send."""

from enum import IntEnum

from fuzzcrash.triage.finding import subjects
from fuzzcrash.triage.finding.finding import Finding, Privacy
from fuzzcrash.triage.finding.identity import Category, Kind
from fuzzcrash.triage.finding.proofs import TRIALS


class Step(IntEnum):
    """The steps of finishing a finding, in the order in which they are taken."""

    SHRINK = 1
    STUDY = 2
    """Find the cause, and for a memory error its reach and a proof that fails in forks."""
    TRY = 3
    """Run the proof in one more new interpreter."""


def next_step(finding: Finding) -> Step | None:
    known, subject = finding.repro, subjects.of_finding(finding)
    if not known.confirmed or finding.identity.category is Category.ABI_MISMATCH:
        return None
    if not known.minimized or (subject.has_private_data and known.privacy is Privacy.UNCHECKED):
        return Step.SHRINK
    # A finding of an earlier release may have a cause and not be marked as studied. For an abort, that cause is kept.
    is_wanted = finding.is_memory_error or not subject.names_its_ops or (finding.case and not finding.diagnosis.cause)
    if is_wanted and finding.identity.kind in (Kind.CRASH, Kind.OOM) and not known.studied:
        return Step.STUDY
    return Step.TRY if known.proof and known.proof.tries < TRIALS else None
