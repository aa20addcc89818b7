"""Shrink a finding while its signature stays the same, until no single step helps."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from fuzzcrash.case import render
from fuzzcrash.case.model import Case, Const, Mode, Tensor, Value
from fuzzcrash.case.slots import fill, slots
from fuzzcrash.case.traits import is_affordable
from fuzzcrash.generate import model_inputs
from fuzzcrash.minimizer import passes
from fuzzcrash.sandbox.child import Child
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.diagnosis import Observation
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import Category, Kind

OnProgress = Callable[[int, Case], None]
"""Hears the number of tries so far, and the smallest case."""
# A candidate that is this slow is given up, or taken for the hang that is being shrunk.
_TIMEOUT = 1.0
_MOST_ENLARGEMENTS = 12


def smallest(case: Case, holds: Callable[[Case], bool], deadline: float, progress: OnProgress) -> tuple[Case, bool]:
    """The smallest case that holds, and whether there was time to make sure.

    It goes round the candidates. After a success it carries on from the same place: the earlier ones just failed.
    """
    options, position, failures, tries = passes.candidates(case), 0, 0, 0
    while failures < len(options):
        if time.monotonic() > deadline:
            return case, False
        position, tries = position % len(options), tries + 1
        if holds(options[position]):
            case, failures = options[position], 0
            options = passes.candidates(case)
        else:
            position, failures = position + 1, failures + 1
        progress(tries, case)
    return case, True


class _Search:
    """Tries candidates in a live child, so that only those that crash cost a fork."""

    def __init__(self, examiner: Examiner, finding: Finding, deadline: float) -> None:
        self.examiner, self.finding, self.deadline = examiner, finding, deadline
        self.finished, self.fresh = True, False
        self._child: Child | None = None

    def keeps_the_bug(self, seen: Observation | None) -> bool:
        return seen is not None and self.finding.identity.is_kept_by(seen.identity)

    def _observe(self, case: Case) -> Observation | None:
        sandbox = self.examiner.sandbox
        if self.fresh or case.before or case.pooled or self.finding.identity.category is Category.HEAP_CORRUPTION:
            return self.examiner.observe(case)
        if not (self._child and self._child.alive):
            self._child = self.examiner.child_for(case)
        timeout = min(
            sandbox.limits.timeout,
            _TIMEOUT * (1 if case.mode == Mode.EAGER and not (case.side or case.needs_gpu) else 5),
        )
        timeout = sandbox.limits.timeout if case.runs_a_model else timeout
        outcome = self._child.run([render.body(case)], timeout, cpu_clock=True)[0]
        return self.examiner.explain(outcome, case) if outcome.failed else None

    def holds(self, case: Case) -> bool:
        model = self.examiner.sandbox.environment.model
        entry = model and model.entry(case.calls[case.main].api)
        if entry and model_inputs.misfit(case, entry):
            return False
        if not is_affordable(case) and is_affordable(self.finding.case or case):
            return False
        if not self.keeps_the_bug(self._observe(case)):
            return False
        # A script that kills plain TensorFlow is worth more than a shorter one that needs guard pages.
        if case.guard and self.finding.repro.hits:
            plain = self.examiner.observe(replace(case, guard=""))
            return bool(plain and plain.signal == self.finding.diagnosis.signal)
        return True

    def close(self) -> None:
        if self._child:
            self._child.close()


def _enlarged(value: Value, factor: int) -> Iterator[Value]:
    if isinstance(value, Const) and type(value.value) is int and abs(value.value) > 1:
        yield Const(value.value * factor)
    elif isinstance(value, Tensor):
        for axis in sorted(range(len(value.shape)), key=lambda axis: -value.shape[axis])[:2]:
            yield value.change(shape=(*value.shape[:axis], value.shape[axis] * factor, *value.shape[axis + 1 :]))
        if value.dtype in ("int32", "int64"):
            largest = max(value.values, key=abs)  # type: ignore[arg-type]
            yield value.change(values=[item * factor if item == largest else item for item in value.values])


def _make_loud(search: _Search, case: Case) -> Case:
    """Enlarge an overrun until it runs off the heap and plain TensorFlow faults, if one step does that."""
    larger = [fill(case, slot, value) for slot in slots(case) for value in _enlarged(slot.value, 1 << 18)]
    for candidate in list(filter(is_affordable, larger))[:_MOST_ENLARGEMENTS]:
        if time.monotonic() < search.deadline and search.holds(candidate):
            plain = search.examiner.observe(replace(candidate, guard=""))
            if plain and plain.signal == "SIGSEGV" and search.finding.identity.is_same(plain.identity):
                return candidate
    return case


def _restated(search: _Search, case: Case) -> Finding | None:
    """The finding with another case, measured afresh. None if that case does not show the bug in a fresh fork."""
    examiner, finding = search.examiner, search.finding
    seen = examiner.observe_patiently(case)
    if seen is None or not search.keeps_the_bug(seen):
        return None
    plain = examiner.observe(replace(case, guard="")) if case.guard else seen
    plain = plain if plain and plain.identity.fault == seen.identity.fault else None
    if case.onednn is not None and seen.identity.kind is Kind.CRASH and not case.before:
        other = examiner.observe(replace(case, onednn=not case.onednn))
        case = replace(case, onednn=None) if search.keeps_the_bug(other) else case
    restated = examiner.finding(seen, case, plain)
    restated.id, restated.history, restated.diagnosis.reach = finding.id, finding.history, finding.diagnosis.reach
    restated.repro.original, restated.repro.minimized = finding.repro.original or finding.case, search.finished
    return examiner.measure(restated, lambda alone, fails: smallest(alone, fails, search.deadline, lambda *_: None)[0])


def minimize(
    examiner: Examiner, finding: Finding, seconds: float = float("inf"), progress: OnProgress = lambda *_: None
) -> Finding | None:
    """The smallest form of a finding, marked as minimized if there was time to finish. None if it no longer fails."""
    assert finding.case
    with contextlib.closing(_Search(examiner, finding, time.monotonic() + seconds)) as search:
        # One candidate can leave state behind that makes the next one fail. Then each needs a fork of its own.
        for search.fresh in (False,) if finding.identity.kind is Kind.HANG else (False, True):
            case, search.finished = smallest(finding.case, search.holds, search.deadline, progress)
            overruns = (
                finding.identity.category in (Category.OUT_OF_BOUNDS_READ, Category.OUT_OF_BOUNDS_WRITE)
                and finding.diagnosis.signal == "SIGSEGV"
            )
            if restated := _restated(search, _make_loud(search, case) if overruns else case):
                return restated
        return _restated(search, finding.case)
