"""The title of a finding: a plain part that says what happens, and then marks that say how far to trust it."""

from fuzzcrash.triage.finding.identity import Category, Identity

GPU_ONLY, DRY, UNCONFIRMED = " (GPU only)", " (dry)", " (unconfirmed)"
_OPENINGS = {Category.HANG: "Hang", Category.OUT_OF_MEMORY: "Out of memory", Category.GPU_FAULT: "CUDA fault"}


def opening(identity: Identity, signal: str | None) -> str:
    """The first words of the title of a crash, a hang or a want of memory."""
    return _OPENINGS.get(identity.category, signal or "Exit")


def of_a_death(identity: Identity, signal: str | None, evidence: str) -> str:
    """The plain title of a crash, a hang or a want of memory."""
    return f"{opening(identity, signal)} in {identity.op or identity.api}: {evidence}"


def marks(*, gpu_only: bool, dry: bool, confirmed: bool) -> list[str]:
    """What follows the plain title of a finding that has these fields, in order."""
    applying = {GPU_ONLY: gpu_only, DRY: dry, UNCONFIRMED: not confirmed}
    return [mark for mark, applies in applying.items() if applies]
