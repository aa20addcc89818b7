"""What a GPU and the dry driver change about replaying, minimizing and importing. On a CPU no rule here applies.

The dry driver answers CUDA's calls with no device behind it. It may invent a crash or hide one, so a run on it needs
more evidence than a run on real hardware.
"""

import re
from collections.abc import Callable

from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case
from fuzzcrash.errors import CannotRun
from fuzzcrash.sandbox.gpu import dry, sanitizer
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.triage.confirm import dry_rules
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Category, Kind
from fuzzcrash.triage.finding.replay_verdicts import Replay, ReplayVerdict
from fuzzcrash.triage.script import repro

RunIn = Callable[[Sandbox], Outcome]
"""Runs one finding in the given sandbox."""
# TensorFlow raises these when it calls a library function that the dry driver lacks.
_ERRORS_OF_A_MISSING_FUNCTION = re.compile(r"(Internal|Unknown|Unimplemented|NotFound)Error")


def _is_dry(examiner: Examiner, case: Case | None) -> bool:
    return not examiner.hardware(case).computes


def check_can_run(finding: Finding, sandbox: Sandbox) -> None:
    """Raise CannotRun unless the sandbox has the hardware that a finding needs."""
    if not finding.needs_gpu:
        return
    if not sandbox.gpu:
        advice = f"See `{finding.hardware.doctor}`."
        raise CannotRun(f"{finding.id} needs a GPU, and none is available: {sandbox.no_gpu}. {advice}")
    if not sandbox.hardware().computes and finding.identity.kind is Kind.MISMATCH:
        raise CannotRun(f"{finding.id} is a wrong answer, and the dry driver computes none. Give --device gpu.")


def check_can_minimize(finding: Finding, examiner: Examiner) -> None:
    """Raise CannotRun if minimizing here would replace the evidence of real hardware with the dry driver's."""
    if _is_dry(examiner, finding.case) and finding.hardware.computes:
        raise CannotRun(f"{finding.id} is from a real GPU, and the dry driver would weaken it. Give --device gpu.")


def objection_to_a_replay(finding: Finding, outcome: Outcome, examiner: Examiner, run_in: RunIn) -> str:
    """Why the outcome of a replay says nothing about the finding, or "" if it can be trusted."""
    if not _is_dry(examiner, finding.case):
        return ""
    if outcome.failed:
        objection = dry_rules.objection(outcome, finding.case, examiner.ops, examiner.sandbox, run_in)
        return objection and f"it crashes, but {objection}"
    if finding.hardware.computes:
        return "it does not fail on the dry driver, which runs no device code"
    if _ERRORS_OF_A_MISSING_FUNCTION.match(outcome.text):
        return f"it raises {outcome.text} on the dry driver"
    others = (run_in(examiner.sandbox.with_pin(fill=fill)) for fill in dry.OTHER_FILLS)
    return dry_rules.DEPENDS_ON_MEMORY if any(other.failed for other in others) else ""


def remark_on_a_replay(finding: Finding, examiner: Examiner) -> str:
    """The words that must qualify the verdict of a replay on this hardware, or ""."""
    return "on the dry driver" if _is_dry(examiner, finding.case) else ""


def double_checked(replay: Replay, finding: Finding, sandbox: Sandbox) -> Replay:
    """The verdict of a replay on real hardware, corrected for the overruns that a GPU lets pass in silence."""
    # NVIDIA's sanitizer needs Unix sockets, which somebody else's script must not have. So only a case gets it.
    if finding.needs_gpu and finding.case:
        script = repro.script(finding, sandbox.environment)
        if access := sanitizer.first_bad_access(sandbox, script):
            is_it = replay.verdict is ReplayVerdict.FAILS or finding.identity.category is Category.GPU_FAULT
            return Replay(ReplayVerdict.FAILS if is_it else ReplayVerdict.DIFFERS, f"{replay.detail}; {access}")
    if replay.verdict is ReplayVerdict.GONE and not finding.hardware.computes and finding.repro.silent:
        return Replay(ReplayVerdict.CANNOT_RUN, "only the dry driver's bounds show it. Give --device dry.")
    return replay


def is_first_real_confirmation(finding: Finding, replay: Replay, sandbox: Sandbox) -> bool:
    """Whether a real GPU has just shown a finding that only the dry driver had shown before."""
    is_on_a_real_gpu = bool(sandbox.gpu) and sandbox.hardware().computes
    return is_on_a_real_gpu and not finding.hardware.computes and replay.verdict is ReplayVerdict.FAILS


def note_confirmation(finding: Finding, examiner: Examiner) -> None:
    """Clear the dry mark of a finding whose script has now failed on a real GPU."""
    if not finding.hardware.computes and finding.repro.hits:
        finding.mark_dry(_is_dry(examiner, finding.case))


def is_as_trustworthy(outcome: Outcome, finding: Finding) -> bool:
    """Whether the run of a reduced script depends on the dry driver no more than the finding's own run did."""
    if finding.hardware.computes:
        return True
    log = outcome.text
    return not dry.doubt(log) and dry.read_unknown_memory(log) <= dry.read_unknown_memory(finding.diagnosis.log)


def objection_to_a_script(finding: Finding, examiner: Examiner, sandbox: Sandbox, run_in: RunIn) -> str:
    """Why the crash of a whole imported script does not count, or "". `sandbox` is the one that scripts run in."""
    if finding.hardware.computes:
        return ""
    if not finding.repro.confirmed or not (outcome := run_in(sandbox)).failed:
        return "it did not happen again"
    if not finding.identity.op:
        return "no op was running, so no valid call can show that the dry driver is not the cause"
    if not examiner.controls.survive(finding.identity, Mode.EAGER, examiner.sandbox):
        return dry_rules.NO_VALID_CALL
    return dry_rules.objection(outcome, None, examiner.ops, sandbox, run_in)


def where_scripts_run(examiner: Examiner) -> str:
    """The target in words, for the message that a script does not crash on it."""
    version = f"TensorFlow {examiner.versions['tensorflow']}"
    return f"{version} on the dry driver, which runs no device code" if _is_dry(examiner, None) else version
