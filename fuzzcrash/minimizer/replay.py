"""Run a stored finding again, in a new interpreter, and say whether it is still there."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from fuzzcrash.case import render
from fuzzcrash.case.model import STEPS, Case
from fuzzcrash.case.sides import SIDES
from fuzzcrash.case.traits import could_be_a_hang
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.catalog.skips import uncontained_reason
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch, fails_its_assertion
from fuzzcrash.compare.side_runner import Died, check_sides
from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.generate.models import model_inputs
from fuzzcrash.minimizer.fix_evidence import weigh
from fuzzcrash.minimizer.recurrence import attempt, tries_to_show_a_fix
from fuzzcrash.minimizer.scripts.run_script import for_a_script
from fuzzcrash.sandbox.environment import library_name
from fuzzcrash.sandbox.gpu import dry, sanitizer
from fuzzcrash.sandbox.models.model import Model
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.triage.confirm import dry_rules
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.finding import Finding, Way
from fuzzcrash.triage.finding.identity import Category, Identity, Kind
from fuzzcrash.triage.finding.replay_verdicts import Replay, ReplayVerdict
from fuzzcrash.triage.script import repro

# These are how a library call that the dry driver lacks comes back.
_OF_THE_DRY_DRIVER = re.compile(r"(Internal|Unknown|Unimplemented|NotFound)Error")


class Rechecked(NamedTuple):
    verdict: ReplayVerdict
    shown: list[Finding]
    """What the case shows on this version: the same bug if it fails, or else the others."""


def _check_keywords(case: Case, catalog: Catalog) -> None:
    """A call that an older version has no parameter for says nothing about whether the bug is there."""
    for call in (call for part in (*case.before, case) for call in part.calls if call.api not in STEPS):
        target = catalog.get(call.api)
        for name, _ in call.args if target and target.op else ():
            if name and target and not target.param(name):
                raise CannotRun(f"{call.api} has no parameter {name} in this version. Give another --python.")


def _check_device(finding: Finding, sandbox: Sandbox) -> None:
    if not sandbox.gpu:
        advice = "See `fuzzcrash doctor --device dry`." if finding.diagnosis.dry else "See `fuzzcrash doctor`."
        raise CannotRun(f"{finding.id} needs a GPU, and none is available: {sandbox.no_gpu}. {advice}")
    if sandbox.is_dry and finding.identity.kind is Kind.MISMATCH:
        raise CannotRun(f"{finding.id} is a wrong answer, and the dry driver computes none. Give --device gpu.")


def _check_model(finding: Finding, case: Case, model: Model | None) -> None:
    """The model may have moved, or have been saved again in its place. Any other says nothing of the finding."""
    stored = finding.environment
    if not model or (model.path != stored.model and model.digest != stored.model_hash):
        raise CannotRun(f"{finding.id} needs the model {stored.model}. If you trust it, give it with --model.")
    entry = model.entry(case.calls[case.main].api)
    if entry and model.checks_shapes and model_inputs.outside(case, entry):
        raise CannotRun(f"the input of {finding.id} is outside the declared shape. Give --no-declared-shapes.")
    if not entry or model_inputs.misfit(case, entry):
        raise CannotRun(f"{model.path} no longer takes the inputs of {finding.id}. Give the --model that it was.")


def check_runnable(finding: Finding, sandbox: Sandbox, catalog: Catalog, scripts: bool, here: bool = True) -> None:
    """Refuse a finding that needs what the command line does not name, or that calls what the catalog lacks.

    Unless it is to run `here`, its device is for the caller to find.
    """
    environment, layers = sandbox.environment, sandbox.layers
    if here and finding.needs_gpu:
        _check_device(finding, sandbox)
    if finding.case is None:
        if not scripts:
            raise FuzzcrashError(
                f"{finding.id} holds a script, which could do anything. Read it, then give --run-script."
            )
        layers.require_both()
        return
    roots = {api.partition(".")[0] for api in finding.case.apis()}
    if finding.environment.model:
        _check_model(finding, finding.case, environment.model)
    for module in finding.environment.modules:
        if module.partition(".")[0] in roots - set(environment.places):
            raise CannotRun(f"{finding.id} needs the module {module}. If you trust it, give --module {module}.")
    for path in finding.environment.libraries:
        if library_name(path) in roots - set(environment.libraries):
            raise CannotRun(
                f"{finding.id} needs the op library {os.path.basename(path)}. If you trust it, give --op-library."
            )
    proof = finding.repro.proof
    if finding.repro.silent and not (environment.shim() or (proof and proof.way is not Way.GUARD_ALLOCATOR)):
        raise CannotRun(f"{finding.id} needs guard pages. Install fuzzcrash again with a C compiler at hand.")
    if finding.case.side == "python" and not environment.other_python:
        raise CannotRun(f"{finding.id} compares with another version. Name it with --compare python:PATH.")
    for case in finding.cases:
        catalog.check(case)
        for api in case.apis():
            target = catalog.get(api)
            if reason := target and uncontained_reason(target, layers):
                raise CannotRun(f"{finding.id} calls {api}, which {reason}. Use another machine.")
    _check_keywords(finding.case, catalog)


def replay(finding: Finding, examiner: Examiner, catalog: Catalog, scripts: bool = False) -> Replay:
    examiner = replace(examiner, scripts_on_gpu=finding.needs_gpu)
    try:
        check_runnable(finding, examiner.sandbox, catalog, scripts)
        check_sides([finding.case.side] if finding.case and finding.case.side else [], examiner)
    except CannotRun as error:
        return Replay(ReplayVerdict.CANNOT_RUN, str(error))
    outcome, by_its_proof = attempt(finding, examiner)
    if by_its_proof:
        ending = outcome.text if outcome.ending is Ending.RAISED else outcome.signal or "an exit"
        return Replay(ReplayVerdict.FAILS, f"its proof ends in {ending}")
    if examiner.is_dry(finding.case) and (reason := _beyond_the_dry_driver(finding, outcome, examiner)):
        return Replay(ReplayVerdict.CANNOT_RUN, f"{reason}. Try it on a real GPU.")
    verdict, detail = _verdict(finding, outcome, examiner)
    if examiner.is_dry(finding.case):
        return Replay(verdict, f"{detail} (on the dry driver)")
    if (model := examiner.sandbox.environment.model) and finding.environment.model_hash not in ("", model.digest):
        return Replay(verdict, f"{detail} (the model has changed since)")
    script = repro.script(finding, examiner.sandbox.environment)
    # The tool needs Unix sockets, which somebody's script must not have.
    if finding.needs_gpu and finding.case and (access := sanitizer.first_bad_access(examiner.sandbox, script)):
        # An overrun that no longer faults is still there.
        is_it = verdict is ReplayVerdict.FAILS or finding.identity.category is Category.GPU_FAULT
        return Replay(ReplayVerdict.FAILS if is_it else ReplayVerdict.DIFFERS, f"{detail}; {access}")
    if verdict is ReplayVerdict.GONE and finding.diagnosis.dry and finding.repro.silent:
        return Replay(ReplayVerdict.CANNOT_RUN, "only the dry driver's bounds show it. Give --device dry.")
    return Replay(verdict, detail)


def _beyond_the_dry_driver(finding: Finding, outcome: Outcome, examiner: Examiner) -> str:
    """Why a run on the dry driver says nothing of a finding, or ""."""

    def rerun(sandbox: Sandbox) -> Outcome:
        return attempt(finding, replace(examiner, sandbox=sandbox)).outcome

    if outcome.failed:
        objection = dry_rules.objection(outcome, finding.case, examiner.ops, examiner.sandbox, rerun)
        return objection and f"it crashes, but {objection}"
    if not finding.diagnosis.dry:
        return "it does not fail on the dry driver, which runs no device code"
    if _OF_THE_DRY_DRIVER.match(outcome.text):
        return f"it raises {outcome.text} on the dry driver"
    others = (rerun(examiner.sandbox.with_pin(fill=fill)) for fill in dry.OTHER_FILLS)
    return dry_rules.DEPENDS_ON_MEMORY if any(other.failed for other in others) else ""


def _verdict(finding: Finding, outcome: Outcome, examiner: Examiner) -> Replay:
    if outcome.failed:
        seen = diagnose(outcome, finding.case, examiner.ops)
        if _says_nothing(finding, seen.identity):
            want, flag = ("memory", "--memory") if seen.identity.kind is Kind.OOM else ("time", "--timeout")
            return Replay(ReplayVerdict.CANNOT_RUN, f"it ran out of {want}. Give it more with {flag}.")
        is_it = finding.is_shown_by(seen.identity) and not seen.identity.is_worse_than(finding.identity)
        is_it |= finding.identity.category is Category.ABI_MISMATCH
        return Replay(ReplayVerdict.FAILS if is_it else ReplayVerdict.DIFFERS, seen.title)
    if finding.identity.kind is Kind.MISMATCH and fails_its_assertion(outcome):
        # The title holds the figures of another run.
        figures = outcome.text.partition(":")[2].strip()
        return Replay(ReplayVerdict.FAILS, f"the answers differ: {figures}" if figures else "the answers differ")
    if finding.identity.category is Category.ABI_MISMATCH and "undefined symbol" in outcome.text:
        return Replay(ReplayVerdict.FAILS, outcome.text)
    weighed = weigh(finding, outcome, examiner)
    return weighed if isinstance(weighed, Replay) else _verdict(finding, weighed, examiner)


def _is_gone(finding: Finding, examiner: Examiner) -> bool:
    """Whether a case in which an examination has found nothing shows a fix, and not only nothing."""
    assert finding.case
    if finding.identity.kind is not Kind.MISMATCH:
        outcome = examiner.run(finding.case, render.body(finding.case))
    elif SIDES[finding.case.side].apart:
        outcome = for_a_script(examiner).interpreter(repro.script(finding, examiner.sandbox.environment))
    else:
        outcome = examiner.run(finding.case, repro.script(finding, examiner.sandbox.environment), is_script=True)
    return _verdict(finding, outcome, examiner).verdict is ReplayVerdict.GONE


def recheck(finding: Finding, examiner: Examiner) -> Rechecked:
    """A quick replay in forks, for a campaign on a new version."""
    assert finding.case
    if finding.identity.kind is Kind.MISMATCH:
        try:
            shown = list(filter(None, [confirm_mismatch(finding.case, examiner)]))
        except Died as death:
            shown = death.confirm()
    else:
        tries = (examiner.examine(finding.case) for _ in range(tries_to_show_a_fix(finding)))
        shown = next(filter(None, tries), [])
    if not shown:
        # Only `replay` can tell a fix from a gap in the dry driver.
        is_gone = not examiner.is_dry(finding.case) and _is_gone(finding, examiner)
        return Rechecked(ReplayVerdict.GONE if is_gone else ReplayVerdict.CANNOT_RUN, [])
    if any(_says_nothing(finding, found.identity) for found in shown):
        return Rechecked(ReplayVerdict.CANNOT_RUN, [])
    alike = [
        found
        for found in shown
        if finding.identity.is_alike(found.identity) or found.identity.signature in finding.own_signatures
    ]
    return Rechecked(ReplayVerdict.FAILS, alike[:1]) if alike else Rechecked(ReplayVerdict.DIFFERS, shown)


def _says_nothing(finding: Finding, seen: Identity) -> bool:
    """Whether a run ended for want of memory or time, before it could show the finding's own fault."""
    if seen.kind is finding.identity.kind:
        return False
    return seen.kind is Kind.OOM or (seen.kind is Kind.HANG and not (finding.case and could_be_a_hang(finding.case)))
