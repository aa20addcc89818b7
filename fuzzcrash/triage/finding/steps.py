"""What is left to do before a finding is ready to send."""

from enum import IntEnum

from fuzzcrash.triage.finding.finding import TRIALS, Finding, Privacy
from fuzzcrash.triage.finding.identity import Category, Kind


class Step(IntEnum):
    """In the order in which they are taken."""

    SHRINK = 1
    STUDY = 2
    """Find the cause, and for a memory error its reach and a proof that forks bear out."""
    TRY = 3
    """Run the proof in one more new interpreter."""


def next_step(finding: Finding) -> Step | None:
    known = finding.repro
    if not known.confirmed or finding.identity.category is Category.ABI_MISMATCH:
        return None
    if not known.minimized or (finding.environment.model and known.privacy is Privacy.UNCHECKED):
        return Step.SHRINK
    # An earlier release did not record its search for a cause. One that it found for an abort is kept.
    is_wanted = finding.is_memory_error or finding.environment.model or (finding.case and not finding.diagnosis.cause)
    if is_wanted and finding.identity.kind in (Kind.CRASH, Kind.OOM) and not known.studied:
        return Step.STUDY
    return Step.TRY if known.proof and known.proof.tries < TRIALS else None
