"""What a lane does about a program that fails: shrink it, tell whether its fault is known, and steer away from it."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fuzzcrash.case import programs
from fuzzcrash.case.model import Case
from fuzzcrash.compare.comparison import Comparison, Reason, Skipped
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.oracles.eager_mode import ON_A_FILLED_HEAP
from fuzzcrash.compare.programs import verdicts
from fuzzcrash.compare.programs.findings import telling_ops
from fuzzcrash.compare.programs.runner import ProgramRunner
from fuzzcrash.compare.side_runner import Died
from fuzzcrash.generate.programs.steering import Feature, Steering
from fuzzcrash.lanes.slice import ReportFindings, SliceResult
from fuzzcrash.minimizer.programs import finish
from fuzzcrash.minimizer.programs.reduction import Reduction, Symptom
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.store.status import Activity
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.confirm.reproduce import reproduce, with_the_crash
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Category

_SECONDS_TO_SHRINK = 8.0
Features = Mapping[int, Feature]


class _Known(NamedTuple):
    """What has come of an earlier program with the same fault."""

    findings: list[Finding]
    features: list[Feature]
    """Those of the statements that it needed."""
    skipped: Comparison | None = None
    """Why it has no finding, if it has none."""


def _features_of(trimmed: Case, features: Features) -> list[Feature]:
    """The features to blame. A mask is innocent if an op after it is needed too, and so is a loop's counter."""
    kept = [
        one
        for one in programs.body_of(trimmed).statements
        if getattr(features.get(one.number), "api", "") == one.call.api
    ]
    return [features[one.number] for one in [one for one in kept if one.call.api != programs.MASK] or kept]


def _hand_in(known: _Known, result: SliceResult, report: ReportFindings) -> None:
    result.findings += [(one.identity.crash_key(), one) for one in known.findings]
    report(result.found())


class ProgramFaults:
    """The faults that one lane has met on one side."""

    def __init__(self, steering: Steering) -> None:
        self._steering, self._known = steering, dict[Hashable, _Known]()
        self._deaths: list[Died] = []

    def _trimmed(self, case: Case, features: Features, reduction: Reduction) -> tuple[Case, list[Feature]]:
        trimmed = reduction.trimmed(case)
        self._steering.note_fault(blamed := _features_of(trimmed, features))
        return trimmed, blamed

    def _reduction(self, symptom: Symptom, runner: ProgramRunner, is_timed: bool) -> Reduction:
        return Reduction(symptom, runner, Budget(_SECONDS_TO_SHRINK) if is_timed else Budget(), self._deaths.append)

    def _recall(self, key: Hashable, features: Features) -> _Known | None:
        """The fault of this key, if that is known. Its features are blamed again, or else all of the program's."""
        if known := self._known.get(key):
            if shared := {one.in_any_dtype for one in known.features} & {one.in_any_dtype for one in features.values()}:
                self._steering.note_fault(shared)
            else:
                self._steering.note_refusal(one for one in features.values() if one.api != programs.MASK)
        return known

    def _of_a_mismatch(
        self, case: Case, features: Features, seen: Mismatch, runner: ProgramRunner, is_timed: bool
    ) -> _Known:
        if seen.place and (known := self._recall(seen.place, features)):
            return known
        if not seen.place:
            milder = verdicts.objection(case, runner.watch(case), runner) or (seen.category, "")
            if milder[0] not in verdicts.WRONG:
                return _Known([], [], Skipped(Reason.EXCUSED if milder[0] is Category.UNDEFINED else Reason.NOT_FINITE))
        reduction = self._reduction(seen, runner, is_timed)
        trimmed, blamed = self._trimmed(case, features, reduction)
        if trimmed is case and not reduction.holds(case):
            return _Known([], [], Skipped(Reason.UNSTEADY))
        core = reduction.core(trimmed)
        key = seen.place or tuple(telling_ops(core, runner))
        if key in self._known:
            return self._known[key]
        found = finish.of_a_mismatch(case, core, reduction, runner)
        known = _Known([found], blamed) if isinstance(found, Finding) else _Known([], blamed, found)
        # Rounding depends on the values, and the same ops may be wrong with others.
        if known.findings or (seen.place and found == Skipped(Reason.REFUSED)):
            self._known[key] = known
        return known

    def _of_a_crash(self, death: Died, features: Features, runner: ProgramRunner, is_timed: bool) -> _Known:
        examiner, case = runner.examiner, death.case
        seen = diagnose(death.outcome, case, examiner.ops)
        # A crash whose stack names no function is told only by its last op, which is not known before it is shrunk.
        is_unnamed = case.is_program and seen.identity.signature.place in (seen.identity.op, seen.identity.api)
        key = seen.identity.crash_key()
        if not is_unnamed and (known := self._recall(key, features)):
            return known
        reduction, crash = self._reduction(seen, runner, is_timed), examiner.unconfirmed(seen, case)
        if not case.is_program:  # One call has crashed as it was added, which is no fault of a whole program.
            self._known[key] = _Known(with_the_crash(reproduce(examiner, case), crash), [])
            return self._known[key]
        if reduction.holds(case):
            trimmed, blamed = self._trimmed(case, features, reduction)
            found = finish.of_a_crash(case, reduction.core(trimmed), reduction, runner)
            if not (found or runner.is_stock):
                return _Known([], blamed, Skipped(Reason.NOT_STOCK))
            self._known[key] = _Known(found or [crash], blamed)
            return self._known[key]
        return _Known(with_the_crash(examiner.examine(case), crash), [])

    def follow_up(
        self,
        failure: Died | tuple[Case, Mismatch],
        features: Features,
        runner: ProgramRunner,
        result: SliceResult,
        report: ReportFindings,
        is_timed: bool,
    ) -> Comparison | None:
        """Add the findings of a failure to a slice's result. Returns why a mismatch or a crash is none after all."""
        with result.spending(Activity.MINIMIZING):
            try:
                if isinstance(failure, Died):
                    crash = diagnose(failure.outcome, failure.case, runner.examiner.ops)
                    report([*result.found(), runner.examiner.unconfirmed(crash, failure.case)])
                    known = self._of_a_crash(failure, features, runner, is_timed)
                else:
                    known = self._of_a_mismatch(failure[0], features, failure[1], runner, is_timed)
            except Died as death:
                self._deaths.append(death)
                known = _Known([], [], Skipped(Reason.CRASHED))
        _hand_in(known, result, report)
        return known.skipped

    def follow_up_a_leak(self, case: Case, examiner: Examiner, result: SliceResult, report: ReportFindings) -> None:
        """Add the finding of a call that has returned uninitialised memory as it was added to a program."""
        if (key := (ON_A_FILLED_HEAP, case.api)) not in self._known:
            with result.spending(Activity.CONFIRMING):
                try:
                    found = confirm_mismatch(replace(case, side=ON_A_FILLED_HEAP), examiner, as_it_is=False)
                    findings = [found] if found and found.identity.category is Category.UNINITIALISED else []
                except Died as death:
                    findings = death.confirm()
            self._known[key] = _Known(findings, [])
        _hand_in(self._known[key], result, report)

    def crashes_on_the_way(self) -> list[Died]:
        """Take the crashes that shrinking has come across."""
        deaths, self._deaths[:] = list(self._deaths), []
        return deaths
