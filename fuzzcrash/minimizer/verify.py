"""What `fuzzcrash minimize` does to one finding: shrink it, and prove the script in a new interpreter."""

from collections.abc import Iterator
from dataclasses import replace

from fuzzcrash.compare.confirm_mismatch import fails_its_assertion
from fuzzcrash.compare.side_runner import check_sides
from fuzzcrash.errors import CannotRun, DoesNotFail
from fuzzcrash.minimizer.reduce_case import OnProgress, minimize
from fuzzcrash.minimizer.reduce_mismatch import OnFinding, minimize_mismatch
from fuzzcrash.minimizer.reduce_script import reduce_script
from fuzzcrash.minimizer.run_script import for_a_script
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.triage import repro
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.diagnosis import diagnose, title
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import LAYOUT_DEPENDENT, Kind

_RUNS_IF_LAYOUT_MATTERS = 2


def _as_it_is_here(finding: Finding, examiner: Examiner) -> Finding:
    """The finding as this version shows it, which may be at another line than where it was found."""
    assert finding.case
    where = f"on TensorFlow {examiner.versions['tensorflow']}"
    tries = filter(None, (examiner.observe(finding.case) for _ in range(3 if finding.repro.flaky else 1)))
    seen = min(tries, key=lambda one: one.identity.rank, default=None)
    if seen is None:
        raise DoesNotFail(f"{finding.id} does not fail {where}. Give the --python that it was found with.")
    if not finding.identity.is_alike(seen.identity) or finding.identity.is_worse_than(seen.identity):
        raise DoesNotFail(
            f"{finding.id} fails differently {where} ({seen.title}). Give the --python that it was found with."
        )
    return replace(finding, identity=replace(seen.identity, api=finding.identity.api, op=finding.identity.op))


def _shows(finding: Finding, outcome: Outcome, examiner: Examiner) -> bool:
    """Whether a run without guard pages shows a finding. An overrun can end in any fault, so its signal must do."""
    if not outcome.failed or outcome.signal != finding.diagnosis.signal:
        return False
    seen = diagnose(outcome, finding.case, examiner.ops).identity
    is_overrun = finding.repro.guard or finding.identity.category in LAYOUT_DEPENDENT
    return seen.kind is finding.identity.kind and bool(is_overrun or finding.identity.is_alike(seen))


def _proven(finding: Finding, examiner: Examiner) -> Finding:
    """Count how often the script's exact text fails in a new interpreter."""
    is_one_call = finding.case or finding.identity.kind is Kind.HANG
    sandbox = examiner.sandbox_for(finding.case) if is_one_call else for_a_script(examiner)
    runs = _RUNS_IF_LAYOUT_MATTERS if finding.identity.category in LAYOUT_DEPENDENT else 1
    script = repro.script(finding, sandbox.environment)
    outcomes = [sandbox.interpreter(script, gpu=finding.needs_gpu) for _ in range(runs if finding.repro.hits else 0)]
    hits = sum(_shows(finding, outcome, examiner) for outcome in outcomes)
    sure = hits == runs and finding.repro.hits == finding.repro.tries and finding.identity.kind is not Kind.OOM
    if hits and finding.repro.hits < finding.repro.tries and finding.identity.category not in LAYOUT_DEPENDENT:
        # The earlier misses stay in its rate, from which a replay takes its number of tries.
        hits, runs = hits + finding.repro.hits, runs + finding.repro.tries
    return replace(finding, repro=replace(finding.repro, hits=hits, tries=runs, flaky=not sure))


def _smaller_mismatches(
    finding: Finding, examiner: Examiner, done: bool, progress: OnProgress, met: OnFinding
) -> Iterator[Finding | None]:
    """Smallest first. A side that answers with whatever the heap held may agree on a small case in a new process."""
    yield finding if done else minimize_mismatch(examiner, finding, progress=progress, met=met)
    as_found = replace(finding, repro=replace(finding.repro, case=finding.repro.original or finding.case))
    if unshrunk := minimize_mismatch(examiner, as_found, seconds=-1):
        unshrunk.repro.minimized = True
        yield unshrunk


def minimize_and_verify(
    finding: Finding, examiner: Examiner, progress: OnProgress = lambda *_: None, met: OnFinding = lambda _: None
) -> Finding:
    """Raises DoesNotFail unless the result's script has failed in a new interpreter."""
    examiner = replace(examiner, scripts_on_gpu=finding.needs_gpu)
    if examiner.is_dry(finding.case) and not finding.diagnosis.dry:
        raise CannotRun(f"{finding.id} is from a real GPU, and the dry driver would weaken it. Give --device gpu.")
    done = finding.repro.minimized and finding.tensorflow == examiner.versions["tensorflow"]
    done &= not finding.environment.model  # The script of its op is text, which may be a stranger's.
    check_sides([finding.case.side] if finding.case and finding.case.side else [], examiner)
    if finding.case and finding.identity.kind is Kind.MISMATCH:
        for smaller in filter(None, _smaller_mismatches(finding, examiner, done, progress, met)):
            script = repro.script(smaller, examiner.sandbox.environment)
            if fails_its_assertion(examiner.sandbox.interpreter(script, gpu=smaller.needs_gpu)):
                return smaller
        raise DoesNotFail(f"{finding.id} shows no mismatch here. Give the --python that it was found with.")
    if finding.case is None:
        options = [finding if done else reduce_script(finding, examiner), finding]
    else:
        finding = replace(finding, repro=replace(finding.repro, op_script=""))
        here = _as_it_is_here(finding, examiner)
        options = [finding if done else minimize(examiner, here, progress=progress) or here]
        # The smallest overrun that kills a fork may not kill a new interpreter, whose heap is laid out otherwise.
        options += [
            replace(
                finding,
                repro=replace(finding.repro, case=case, original=finding.repro.original or case, minimized=True),
            )
            for case in {finding.case, finding.repro.original}
            if case and finding.repro.hits
        ]
    results = []
    for option in options:
        results.append(_proven(option, examiner))
        if results[-1].repro.hits:
            proven = results[-1].copy()
            proven.mark_dry(examiner.is_dry(proven.case))  # A real GPU clears the mark.
            return proven
    best = results[0]
    if best.repro.guard:
        best = best.copy()
        best.diagnosis.signal, best.diagnosis.title = (
            "SIGSEGV",
            title(best.identity, "SIGSEGV", best.diagnosis.evidence),
        )
        if best.diagnosis.gpu_only:
            best.mark_gpu_only()
        best.mark_dry(best.diagnosis.dry)
        sandbox = examiner.sandbox_for(best.case)
        if sandbox.interpreter(repro.script(best, sandbox.environment), best.repro.guard, gpu=best.needs_gpu).failed:
            return best
    raise DoesNotFail(
        f"{finding.id} does not fail in a new interpreter, so it stays as it was. Try `fuzzcrash replay`."
    )
