"""Keep a whole script as a finding, where no single call is at fault. If possible, it needs no other file."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from fuzzcrash.case.config import Guard, RunConfig
from fuzzcrash.minimizer.reading.syntax import tidy
from fuzzcrash.minimizer.scripts.carry_files import carrying_its_files, with_relative_paths
from fuzzcrash.minimizer.scripts.locate_fault import with_its_fault_located
from fuzzcrash.minimizer.scripts.run_script import for_a_script, in_fork
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.diagnosis import Observation, diagnose
from fuzzcrash.triage.finding.finding import Finding


def _standalone_forms(script: Script) -> Iterator[Script]:
    """Yield the source alone, then with the files that it names embedded, and last with the folders that hold them."""
    typed = tidy(script.source)
    for source in dict.fromkeys([with_relative_paths(typed, script.folders), typed]):
        yield Script(source)
        if carrying := carrying_its_files(source, script.folders):
            yield Script(carrying)
        if script.folders:
            yield Script(source, folders=script.folders)


def keep_script(script: Script, seen: Observation, guard: Guard, examiner: Examiner) -> Finding:
    """The finding for a script that has failed once. It is unconfirmed unless a form that can be stored fails too."""
    sandbox, forms = for_a_script(examiner), list(_standalone_forms(script))

    def shows(outcome: Outcome) -> bool:
        return outcome.failed and diagnose(outcome, None, examiner.ops).identity.fault == seen.identity.fault

    # Some scripts need what a fork cannot give: a setting before the import, or the end of the interpreter.
    runs: list[Callable[[Script], Outcome]] = [
        lambda form: in_fork(sandbox, form, guard),
        lambda form: sandbox.interpreter(form, RunConfig(guard=guard)),
    ]
    shown = next((form for run in runs for form in forms if shows(run(form))), None)
    finding = examiner.finding(seen, None, None if guard else seen)
    known = finding.repro
    kept = shown or forms[-1]
    known.statements, known.statements_guard, finding.environment.folders = kept.source, guard, list(kept.folders)
    if not guard:
        known.hits, known.tries = known.hits + bool(shown), known.tries + 1
    known.flaky = known.hits < known.tries
    if shown and examiner.scripts_on_gpu:  # A bug that the CPU shows too is better reported there.
        on_the_cpu = replace(examiner, scripts_on_gpu=False)
        outcome = for_a_script(on_the_cpu).interpreter(shown, RunConfig(guard=guard))
        if shows(outcome):
            return keep_script(script, diagnose(outcome, None, examiner.ops), guard, on_the_cpu)
        if outcome.ending is Ending.RETURNED:
            finding.mark_gpu_only()
    if not shown:
        finding.mark_unconfirmed()
    return with_its_fault_located(finding, examiner) if shown else finding
