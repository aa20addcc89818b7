"""Tell a crash of TensorFlow's from one that the dry driver may have invented. Only the first kind is a finding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fuzzcrash.case import render
from fuzzcrash.case.config import ON_A_GPU, Device, Mode
from fuzzcrash.case.model import Case
from fuzzcrash.case.traits import in_mode
from fuzzcrash.sandbox.gpu import dry
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Identity

_MOST_VALID_CALLS = 8
DEPENDS_ON_MEMORY = "it depends on device memory, which no kernel has written"
NO_VALID_CALL = "no valid call of the op survives on the dry driver"


def objection(
    outcome: Outcome, case: Case | None, ops: Mapping[str, str], sandbox: Sandbox, again: Callable[[Sandbox], Outcome]
) -> str:
    """Why a failure on the dry driver may be the driver's doing, or "". `again` makes the same run in a sandbox."""
    if doubt := dry.doubt(outcome.text):
        return f"the dry driver may have caused it, as {doubt}"
    seen = diagnose(outcome, case, ops).identity
    for fill in dry.OTHER_FILLS if dry.read_unknown_memory(outcome.text) else ():
        other = again(sandbox.with_pin(fill=fill))
        if not other.failed or dry.doubt(other.text) or not seen.is_same(diagnose(other, case, ops).identity):
            return DEPENDS_ON_MEMORY
    return ""


def likely_objection(log: str) -> str:
    """Why a crash of the search gave no finding, as far as its own log tells."""
    if doubt := dry.doubt(log):
        return f"the dry driver may have caused it, as {doubt}"
    return DEPENDS_ON_MEMORY if dry.read_unknown_memory(log) else f"it did not happen again, or {NO_VALID_CALL}"


def dismissal(finding: Finding) -> str:
    """Why a finding is not to be stored, or "". An unconfirmed crash on the dry driver may be the driver's doing."""
    return likely_objection(finding.diagnosis.log) if finding.diagnosis.dry and not finding.repro.confirmed else ""


@dataclass(frozen=True)
class Controls:
    """Valid calls, which show whether an op works on the dry driver at all."""

    valid_calls: Callable[[str], Sequence[Case]] = lambda _: ()
    """Gives the valid calls of a target, by its name."""
    passed: set[tuple[str, Mode]] = field(default_factory=set)

    def with_calls_of(self, target: str, calls: Sequence[Case]) -> "Controls":
        return replace(self, valid_calls=lambda name: [*(calls if name == target else ()), *self.valid_calls(name)])

    def survive(self, crash: Identity, mode: Mode, sandbox: Sandbox) -> bool:
        """Whether a valid call of the op that crashed returns, before any of them dies."""
        is_its_op = not crash.op or crash.api.endswith(f".{crash.op}")
        name = crash.api if is_its_op else f"tf.raw_ops.{crash.op}"
        if (name, mode) not in self.passed:
            calls = [
                in_mode(case, mode).configured(device=Device.GPU) for case in self.valid_calls(name)[:_MOST_VALID_CALLS]
            ]
            outcomes = sandbox.fork(list(map(render.body, calls)), ON_A_GPU) if calls else []
            if any(outcome.ending is Ending.RETURNED for outcome in outcomes):
                self.passed.add((name, mode))
        return (name, mode) in self.passed
