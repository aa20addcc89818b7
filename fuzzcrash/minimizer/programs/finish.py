"""From a failing program to its findings. A program's signature needs its core, so it is shrunk before it is stored."""

import re
from collections.abc import Callable
from dataclasses import replace

from fuzzcrash.case import programs
from fuzzcrash.case.model import Case
from fuzzcrash.compare.comparison import Comparison, Reason, Skipped
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.programs import verdicts
from fuzzcrash.compare.programs.findings import confirm_program, explain, ops_of, with_its_types
from fuzzcrash.compare.programs.runner import Manner, ProgramRunner
from fuzzcrash.compare.side_runner import Died
from fuzzcrash.minimizer.programs.reduction import Reduction, Symptom
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.confirm.reproduce import reproduce
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Category, Kind


def _as_one_call(core: Case) -> Case | None:
    """A program that has come down to one call is a plain case, and may be a bug that is stored already."""
    return programs.as_plain_calls(core) if len(programs.body_of(core).statements) == 1 else None


def of_a_mismatch(found_as: Case, core: Case, reduction: Reduction, runner: ProgramRunner) -> Finding | Comparison:
    """The finding for the core of a wrong answer or an internal error, or else why there is none. Raises Died."""
    plain = _as_one_call(core)
    is_excused = plain and verdicts.objection(core, runner.watch(core), runner)
    if plain and not is_excused and (alone := confirm_mismatch(plain, runner.examiner, as_it_is=False)):
        return alone
    # Smaller tensors can turn a fault into a matter of rounding.
    for case in dict.fromkeys([reduction.with_small_tensors(core), core]):
        if isinstance(found := confirm_program(case, runner), Finding):
            found.repro.original, found.repro.minimized = found_as, reduction.is_done
            break
    return found


def of_a_crash(found_as: Case, core: Case, reduction: Reduction, runner: ProgramRunner) -> list[Finding]:
    """The findings for the core of a crash. There are none if it does not crash in a fresh fork."""
    plain = _as_one_call(core) if core.side else programs.as_plain_calls(core)
    if plain and (alone := reproduce(runner.examiner, plain)):
        return alone
    for case in dict.fromkeys([reduction.with_small_tensors(core), core, found_as]):
        try:
            case = with_its_types(case, runner)
        except Died:
            case = programs.numbered(case)
        for found in (shown := runner.examiner.examine(case)):
            found.repro.original, found.repro.minimized = found_as, reduction.is_done
            explain(found, runner)
            if case.side:  # A compiler has no one op that is running.
                own = found.identity.op or found.identity.api
                found.diagnosis.title = found.diagnosis.title.replace(
                    f" in {own}:", f" in {', '.join(ops_of(case))}:", 1
                )
        if shown:
            return shown
    return []


def symptom_of(case: Case, runner: ProgramRunner, is_a_death: bool) -> Symptom | Comparison:
    """How a program fails on its side, or else why it does not. One that `is_a_death` is run as its script runs it."""
    try:
        if is_a_death and (outcome := runner.run_alone(case)).failed:
            return diagnose(outcome, case, runner.examiner.ops)
        found = verdicts.look(case, runner) if case.side else Skipped(Reason.RAISES)
        if found == Skipped(Reason.RAISES):
            runner.run_alone(case)
        elif (
            isinstance(found, Mismatch)
            and not found.place
            and (milder := verdicts.objection(case, runner.watch(case), runner))
        ):
            return found._replace(category=milder[0])
    except Died as death:
        return diagnose(death.outcome, case, runner.examiner.ops)
    return found


def findings_of(
    case: Case, examiner: Examiner, budget: Budget, met: Callable[[Finding], None], is_a_death: bool = False
) -> list[Finding] | Comparison:
    """Run a program on its side, and shrink it if it fails. `met` gets the other crashes that shrinking finds."""
    deaths: dict[object, Died] = {}

    def note(death: Died) -> None:
        deaths.setdefault(diagnose(death.outcome, death.case, examiner.ops).identity.signature, death)

    runner = ProgramRunner(examiner, case.side, Manner(case.config.onednn is not False, guard=case.config.guard))
    try:
        symptom = symptom_of(case, runner, is_a_death)
        if not isinstance(symptom, Symptom):
            return symptom
        reduction = Reduction(symptom, runner, budget, note)
        core = reduction.core(reduction.trimmed(case))
        if not isinstance(symptom, Mismatch):
            return of_a_crash(case, core, reduction, runner)
        found = of_a_mismatch(case, core, reduction, runner)
        return [found] if isinstance(found, Finding) else found
    except Died as death:
        return death.confirm()
    finally:
        runner.close()
        for other in (one for crash in deaths.values() for one in crash.confirm()):
            met(other)


def _is_wrong_alike(finding: Finding, seen: Finding) -> bool:
    """Whether two mismatches of one program are one fault. Its core and a check's line vary by version."""
    pair = (finding, seen)
    if len({(one.identity.kind, one.identity.severity) for one in pair}) > 1 or seen.identity.kind is not Kind.MISMATCH:
        return False
    if finding.identity.category is Category.INTERNAL_ERROR:
        return len({re.sub(r":\d+$", "", one.identity.signature.place) for one in pair}) == 1
    return len({one.diagnosis.cause.argument for one in pair if one.diagnosis.cause} - {""}) < 2


def shown_by(finding: Finding, examiner: Examiner, budget: Budget, met: Callable[[Finding], None]) -> list[Finding]:
    """What the program of a stored finding shows now. One that fails in the same way keeps the finding's signature."""
    assert finding.case
    found = findings_of(finding.case, examiner, budget, met, is_a_death=finding.identity.kind is not Kind.MISMATCH)
    for one in found if isinstance(found, list) else ():
        if _is_wrong_alike(finding, one):
            one.history.other_signatures = [one.identity.signature]
            one.identity = replace(one.identity, signature=finding.identity.signature)
    return found if isinstance(found, list) else []


def minimize_program(
    examiner: Examiner, finding: Finding, budget: Budget, met: Callable[[Finding], None]
) -> Finding | None:
    """The smallest form of a program's finding, or None if it no longer fails."""
    for found in shown_by(finding, examiner, budget, met):
        if finding.is_shown_by(found.identity) or found.identity.fault == finding.identity.fault != Kind.MISMATCH:
            others = dict.fromkeys([*finding.history.other_signatures, *found.history.other_signatures])
            others.pop(found.identity.signature, None)
            found.id, found.history = finding.id, replace(finding.history, other_signatures=list(others))
            found.repro.original = finding.repro.original or finding.case
            return found
        met(found)
    return None
