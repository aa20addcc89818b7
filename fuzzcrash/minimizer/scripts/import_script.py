"""Turn somebody's failing script into a finding. The script is executed, inside the sandbox."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from fuzzcrash.case.config import Guard, RunConfig
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch
from fuzzcrash.compare.judge import Judge
from fuzzcrash.compare.preconditions import is_comparable
from fuzzcrash.compare.side_cases import for_the_side
from fuzzcrash.compare.side_runner import Died, check_sides
from fuzzcrash.compare.variations import can_be_compared
from fuzzcrash.errors import CannotRun, DoesNotFail, FuzzcrashError
from fuzzcrash.minimizer import hardware_rules
from fuzzcrash.minimizer.reading.syntax import going_on_after_errors
from fuzzcrash.minimizer.scripts.capture_call import capture_call, eagerly
from fuzzcrash.minimizer.scripts.keep_script import keep_script
from fuzzcrash.minimizer.scripts.lift import in_one_process, is_in_a_child
from fuzzcrash.minimizer.scripts.run_script import CALLS_OF_TIME, for_a_script, in_fork, kept_script, recorded
from fuzzcrash.minimizer.scripts.traced_programs import Met, crash_of_a_program, worst_program
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.triage.confirm import abi
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Kind

_MOST_COMPARED = 200
_MORE_RUNS_IF_RANDOM = 2
_DEATHS = (Ending.CRASHED, Ending.OUT_OF_MEMORY)


def _of_a_crash(
    script: Script, real: Outcome, examiner: Examiner, catalog: Catalog, sides: Sequence[str], met: Met
) -> Finding:
    """The finding for a script that has died: one call of it, a function that it traces, or else the whole."""
    seen = diagnose(real, None, examiner.ops)
    for lifted in in_one_process(script, for_a_script(examiner)) if is_in_a_child(real) else ():
        outcome = in_fork(for_a_script(examiner), lifted)
        if outcome.ending in _DEATHS and not is_in_a_child(outcome) and outcome.signal == real.signal:
            return _of_a_crash(lifted, outcome, examiner, catalog, sides, met)
    for guard in [Guard.NONE, *examiner.guards]:
        recording = recorded(for_a_script(examiner), script, guard)
        # A fork has one thread, as the fork that tries a call will have, so their stacks are alike.
        again = diagnose(recording.outcome, None, examiner.ops) if recording.outcome.ending in _DEATHS else seen
        is_alike = again.identity.fault == seen.identity.fault
        if found := capture_call(script, recording, again if is_alike else seen, guard, examiner, catalog):
            return found
        if recording.outcome.failed or not seen.identity.signature.is_bad_access:
            break
    computes = examiner.hardware(None).computes
    whole = crash_of_a_program(script, seen, sides, examiner, catalog, met) if computes else None
    return whole or keep_script(script, seen, Guard.NONE, examiner)


def _of_a_hang(script: Script, real: Outcome, examiner: Examiner, catalog: Catalog) -> Finding | None:
    """The finding for a script that timed out, if one small call of it never ends. A slow script alone is no bug."""
    recording = recorded(examiner.sandbox, script)
    return capture_call(script, recording, diagnose(real, None, examiner.ops), Guard.NONE, examiner, catalog)


def _other_forms(script: Script, real: Outcome, examiner: Examiner) -> Iterator[tuple[Script, Guard]]:
    """Yield other ways to run a script that did not crash, each as a form of the script and its guard pages."""
    if real.ending is Ending.RAISED and not script.path:
        # A console or a notebook goes on after an error, and a page may show first what raises and then what crashes.
        with contextlib.suppress(SyntaxError):
            script = script.with_source(going_on_after_errors(script.source))
    if real.ending is Ending.RAISED:
        yield script, Guard.NONE  # A fork also knows the names of the command line's modules and libraries.
    if "rand" in script.source:
        yield from [(script, Guard.NONE)] * _MORE_RUNS_IF_RANDOM
    yield from ((script, guard) for guard in examiner.guards)


def _in_another_form(script: Script, real: Outcome, examiner: Examiner, catalog: Catalog) -> Finding | None:
    for form, guard in _other_forms(script, real, examiner):
        recording = recorded(for_a_script(examiner), form, guard)
        if recording.outcome.ending is Ending.HUNG:
            break
        if recording.outcome.ending is not Ending.CRASHED:
            continue
        seen = diagnose(recording.outcome, None, examiner.ops)
        if found := abi.behind(recording.outcome, examiner) or capture_call(
            form, recording, seen, guard, examiner, catalog
        ):
            return found
        # The script itself did not crash, so what happened only once, under the recorder, may be our doing.
        if (found := keep_script(form, seen, guard, examiner)).repro.confirmed:
            return found
    return None


def _worst_mismatch(
    script: Script, sides: Sequence[str], examiner: Examiner, catalog: Catalog, met: Met
) -> Finding | None:
    """The most serious difference that a traced function of the script, or one of its calls, shows on any side."""
    whole = worst_program(script, sides, examiner, catalog, met)
    if whole and whole.is_serious and whole.case and whole.case.is_program:
        return whole
    recording = recorded(for_a_script(examiner), eagerly(script))
    found: list[Finding] = []
    numbers = [n for n in recording.calls if n not in recording.raised and not recording.calls[n].get("implied")]
    cases = {repr(case): case for case in map(recording.case, numbers[-_MOST_COMPARED:]) if case}
    with contextlib.closing(Judge(examiner)) as judge:
        for case in (for_the_side(case, side) for case in cases.values() for side in sides):
            targets = [catalog.get(api) for api in case.apis()]
            if catalog.allows(case) and can_be_compared(case) and all(t and is_comparable(t) for t in targets):
                try:
                    found += filter(None, [judge.verdict(case) and confirm_mismatch(case, examiner)])
                except Died as death:
                    found += death.confirm()
    return min([*found, *filter(None, [whole])], key=Finding.rank, default=None)


def _why_not(name: str, real: Outcome, sides: Sequence[str], examiner: Examiner) -> FuzzcrashError:
    """The error that explains why a script gave no finding."""
    error, sandbox = real.text[:200] if real.ending is Ending.RAISED else "", examiner.sandbox
    if real.ending is Ending.HUNG:
        limit = for_a_script(examiner).limits.timeout
        return DoesNotFail(
            f"the time ran out for {name}: it neither crashed nor ended in {limit:g} s, "
            f"and no single call of it hangs. Raise --timeout: a script gets {CALLS_OF_TIME} times that."
        )
    if error.startswith(("ModuleNotFoundError", "ImportError")):
        return CannotRun(f"{name} raises {error}. Install that, or give the --python that has it.")
    if error.startswith(("SyntaxError", "IndentationError", "TabError")):
        return CannotRun(f"{sandbox.environment.python} refuses {name}: {error}. Mend it, or give a newer --python.")
    if re.search("ResourceExhausted|MemoryError", error):
        return DoesNotFail(f"{name} ran out of memory before it could crash. Give it more with --memory.")
    if re.search(r"FileNotFoundError|No such file or directory", error):
        return DoesNotFail(f"{name} raises {error}. Put that file beside the script, or in the working folder.")
    if re.search(r"Permission denied|Read-only file system|URLError|name resolution|URL fetch failure", error):
        return DoesNotFail(
            f"{name} raises {error}. The sandbox has no network, and allows writes only by relative paths "
            "and in the temporary folder. Change the script to do without."
        )
    ending = f"it raises {error}" if error else "it runs to its end"
    if sides:
        ending += f", and no function or call that could be compared differs under {', '.join(sides)}"
    where = hardware_rules.where_scripts_run(examiner)
    return DoesNotFail(f"{name} does not crash {where}: {ending}. Give the --python that it was reported for.")


def _check_whole_script(found: Finding, name: str, examiner: Examiner) -> None:
    """Raise CannotRun if the hardware may have invented a script's crash. For one call, the examiner checks that."""
    script, config = kept_script(found, found.repro.statements), RunConfig(guard=found.repro.guard)
    objection = hardware_rules.objection_to_a_script(
        found, examiner, for_a_script(examiner), lambda sandbox: sandbox.interpreter(script, config)
    )
    if objection:
        raise CannotRun(f"{name} crashes, but {objection} ({found.diagnosis.title}). Try it on a real GPU.")


def import_script(
    script: Script,
    name: str,
    examiner: Examiner,
    catalog: Catalog,
    sides: Sequence[str] = (),
    met: Met = lambda _: None,
) -> Finding:
    """Raises DoesNotFail if the script does not crash, and none of its calls hangs or differs on any of `sides`."""
    examiner.sandbox.layers.require_both()
    check_sides(sides, examiner)
    real = for_a_script(examiner).interpreter(script)
    if mismatch := abi.behind(real, examiner):
        return mismatch
    if real.ending in _DEATHS:
        found: Finding | None = _of_a_crash(script, real, examiner, catalog, sides, met)
    elif real.ending is Ending.HUNG:
        found = _of_a_hang(script, real, examiner, catalog)
    else:
        found = _in_another_form(script, real, examiner, catalog)
        if sides and not found:
            found = _worst_mismatch(script, sides, examiner, catalog, met)
    if not found:
        raise _why_not(name, real, sides, examiner)
    if not found.case and found.identity.kind is not Kind.MISMATCH:
        _check_whole_script(found, name, examiner)
    return found
