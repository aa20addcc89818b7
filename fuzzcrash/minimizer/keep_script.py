"""Make a finding of a whole script, where no single call is at fault. What is stored must fail from any folder."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from fuzzcrash.case.model import Mode
from fuzzcrash.minimizer.run_script import for_a_script, in_fork
from fuzzcrash.minimizer.syntax import tidy, with_prologue
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.triage import dry_rules
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.diagnosis import Observation, diagnose
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import LAYOUT_DEPENDENT, Kind


def _holds_any(folder: str, names: set[str]) -> bool:
    return any(entry.name in names for entry in Path(folder).glob("*"))


def _standalone_forms(script: Script) -> Iterator[str]:
    """The source alone, and then with the lines that lead to the modules and the files that it names."""
    source = tidy(script.source)
    yield source
    words, lines = set(re.findall(r"[\w-]+", source)), []
    if script.folders and _holds_any(script.folders[-1], words | {f"{word}.py" for word in words}):
        lines = ["import sys", f"sys.path.insert(0, {script.folders[-1]!r})"]
        yield with_prologue(source, lines)
    names = set(re.findall(r"[^'\"/\n]+", source))
    for folder in (folder for folder in script.folders if ".." in names or _holds_any(folder, names)):
        if "__file__" in words:
            lines = [*lines, f"__file__ = {script.path or str(Path(folder, 'script.py'))!r}"]
        yield with_prologue(source, [*lines, "import os", f"os.chdir({folder!r})"])


def dry_objection(finding: Finding, examiner: Examiner) -> str:
    """Why a script's crash on the dry driver does not count, or ""."""
    sandbox, script, guard = for_a_script(examiner), finding.repro.statements, finding.repro.guard
    if not finding.repro.confirmed or not (outcome := sandbox.interpreter(script, guard)).failed:
        return "it did not happen again"
    if not finding.identity.op:
        return "no op was running, so no valid call can show that the dry driver is not the cause"
    if not examiner.controls.survive(finding.identity, Mode.EAGER, examiner.sandbox):
        return dry_rules.NO_VALID_CALL
    return dry_rules.objection(outcome, None, examiner.ops, sandbox, lambda other: other.interpreter(script, guard))


def keep_script(script: Script, seen: Observation, guard: str, examiner: Examiner) -> Finding:
    """The finding for a script that has failed once. It is unconfirmed unless a form that can be stored fails too."""
    sandbox, forms = for_a_script(examiner), list(_standalone_forms(script))

    def shows(outcome: Outcome) -> bool:
        return outcome.failed and diagnose(outcome, None, examiner.ops).identity.fault == seen.identity.fault

    # Some scripts need what a fork cannot give: a setting before the import, or the end of the interpreter.
    runs: list[Callable[[str], Outcome]] = [
        lambda form: in_fork(sandbox, Script(form), guard),
        lambda form: sandbox.interpreter(form, guard),
    ]
    shown = next((form for run in runs for form in forms if shows(run(form))), None)
    finding = examiner.finding(seen, None, None if guard else seen)
    known = finding.repro
    known.statements, known.statements_guard = shown or forms[-1], guard
    if not guard:
        known.hits, known.tries = known.hits + bool(shown), known.tries + 1
    known.confirmed = bool(shown)
    is_unsure = finding.identity.category in LAYOUT_DEPENDENT or finding.identity.kind is Kind.OOM
    known.flaky = known.hits < known.tries or is_unsure
    if shown and examiner.scripts_on_gpu:
        on_the_cpu = replace(examiner, scripts_on_gpu=False)
        outcome = for_a_script(on_the_cpu).interpreter(shown, guard)
        if shows(outcome):
            return keep_script(script, diagnose(outcome, None, examiner.ops), guard, on_the_cpu)
        if outcome.ending is Ending.RETURNED:
            finding.mark_gpu_only()
    if not shown:
        finding.diagnosis.title += " (unconfirmed)"
    return finding
