"""Shrink a failing program to its core, which is the few ops that its fault needs, and then shrink their tensors."""

import contextlib
from collections.abc import Callable, Hashable, Sequence

from fuzzcrash.case import codec, programs
from fuzzcrash.case.model import Case
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.programs import verdicts
from fuzzcrash.compare.programs.runner import ProgramRunner, Watched
from fuzzcrash.compare.side_runner import Died
from fuzzcrash.harness.protocol import TOO_SLOW
from fuzzcrash.minimizer.cases import passes
from fuzzcrash.minimizer.cases.shrink import smallest
from fuzzcrash.minimizer.programs import lowering, steps
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.triage.diagnose.diagnosis import Observation, diagnose, fails_alike
from fuzzcrash.triage.finding.identity import Category, Kind

Symptom = Mismatch | Observation
"""How a program fails: with a wrong answer or an internal error, or with a crash."""
_NOTHING = Watched("it crashed", {}, {}, [], {})
_SHAPES_AND_DTYPES = (passes.shrink_all_at_once, passes.shrink_together, passes.shrink_shapes)


def _can_be_stored(case: Case) -> bool:
    try:
        codec.decode(codec.encode(case))
    except codec.Malformed:
        return False
    return bool(programs.body_of(case).statements)


class Reduction:
    def __init__(self, symptom: Symptom, runner: ProgramRunner, budget: Budget, met: Callable[[Died], None]) -> None:
        """`met` is told of each crash on the way that is not the symptom."""
        self._symptom, self._runner, self._budget, self._met = symptom, runner, budget, met
        self._failed: set[Case] = set()
        self.is_done = True
        """Whether the budget has allowed every step."""

    def _watch(self, case: Case, traced: bool = False) -> Watched:
        try:
            return self._runner.watch(case, traced)
        except Died as death:
            if isinstance(self._symptom, Mismatch):
                self._met(death)
            return _NOTHING

    def _is_wrong_alike(self, case: Case, symptom: Mismatch) -> bool:
        if (watched := self._runner.watch(case)).error:
            return False
        if symptom.category in verdicts.WRONG and verdicts.objection(case, watched, self._runner):
            return False
        found = verdicts.look(case, self._runner)
        if symptom.category is Category.INTERNAL_ERROR:
            return isinstance(found, Mismatch) and found.place == symptom.place
        allowed = verdicts.WRONG if symptom.category in verdicts.WRONG else (*verdicts.WRONG, Category.NON_FINITE)
        return isinstance(found, Mismatch) and found.category in allowed

    def _shows(self, case: Case) -> bool:
        try:
            if isinstance(self._symptom, Mismatch):
                return self._is_wrong_alike(case, self._symptom)
            if programs.LOOP in case.apis() and self._watch(case).error == TOO_SLOW:
                return False
            outcome = self._runner.run_alone(case)
            if outcome.failed and self._symptom.identity.kind is not Kind.CRASH:
                return fails_alike(self._symptom, diagnose(outcome, case, self._runner.examiner.ops))
        except Died as death:
            seen = diagnose(death.outcome, case, self._runner.examiner.ops)
            if isinstance(self._symptom, Observation) and fails_alike(self._symptom, seen):
                return not self._symptom.identity.is_worse_than(seen.identity)
            self._met(death)
        return False

    def holds(self, case: Case) -> bool:
        """Whether a program has the symptom."""
        if self._budget.is_spent:
            self.is_done = False
        elif case not in self._failed and _can_be_stored(case) and self._shows(case):
            return True
        self._failed.add(case)
        return False

    def _first_wrong_result(self, case: Case) -> Case:
        """One compile with every result as an output tells where a program first goes wrong, unless that cures it."""
        results = verdicts.results_of(case, self._watch(case))
        if results[1:] and isinstance(self._symptom, Mismatch) and self._symptom.category in verdicts.WRONG:
            with contextlib.suppress(Died):  # A crash that the fault leads to is met again with fewer outputs.
                found = verdicts.look(programs.changed(case, outputs=results), self._runner)
                if isinstance(found, Mismatch) and found.category in verdicts.WRONG:
                    smaller = programs.pruned(programs.changed(case, outputs=[results[found.output]]))
                    return smaller if smaller == case or self.holds(smaller) else case
        return case

    def _by_passes(self, case: Case, passes: Sequence[steps.Pass]) -> Case:
        """Take each step that holds. No step is tried twice."""
        tried: set[Hashable] = set()
        while not self._budget.is_spent:
            watched = self._watch(case, traced=True)
            for name, candidate in (((one, step), made) for one in passes for step, made in one(case, watched)):
                if name not in tried:
                    tried.add(name)
                    if (candidate := programs.pruned(candidate)) != case and self.holds(candidate):
                        case = candidate
                        break
            else:
                return case
        self.is_done = False
        return case

    def trimmed(self, case: Case) -> Case:
        """The program with as few of its own statements as will do."""
        return self._by_passes(self._first_wrong_result(case), steps.STRUCTURE)

    def _lowered(self, case: Case) -> Case:
        """The program in raw ops, as far as it still fails so."""
        watched, whole = self._watch(case, traced=True), case
        numbers = [one.number for one in programs.statements_of(case) if lowering.can_be_lowered(one)]
        with contextlib.suppress(Died):
            for number in sorted(numbers, reverse=True):
                whole = lowering.lowered(whole, number, watched, self._runner) or whole
        return whole if whole is case or self.holds(whole := programs.pruned(whole)) else case

    def core(self, trimmed: Case) -> Case:
        """A `trimmed` program in the form that the other programs with its fault come to as well."""
        case = self._lowered(trimmed)
        case = case if case is trimmed else self.trimmed(case)
        plain = self._by_passes(case, steps.DETAILS)
        return case if plain is case else self._by_passes(plain, (steps.bypass,))

    def with_small_tensors(self, case: Case) -> Case:
        """The program with smaller tensors. None becomes empty, which would be an edge case of its own."""

        def outline(program: Case) -> tuple[bool, int]:
            has_an_empty = any(one and not one.size for one in self._watch(program).every)
            return has_an_empty, sum(one.dtype == "bool" for one in program.tensors())

        # A search leaves out all but the boldest steps. Those take as long as all the rest, and gain little.
        own, ways = outline(case), _SHAPES_AND_DTYPES[: 1 if self._runner.manner.is_hurried else None]
        case, is_done = smallest(
            case,
            lambda smaller: outline(smaller) == own and self.holds(smaller),
            self._budget,
            steps=ways,
        )
        self.is_done &= is_done
        return case
