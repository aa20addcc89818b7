"""Decide whether eager mode and a side disagree on a case, and class the mismatch."""

from collections.abc import Callable
from functools import partial
from random import Random

import numpy as np

from fuzzcrash.case.dtypes import INTEGERS
from fuzzcrash.case.model import Case, Const, Tensor, select_calls
from fuzzcrash.case.sides import SIDES
from fuzzcrash.case.slots import fill, slots
from fuzzcrash.case.traits import in_form
from fuzzcrash.compare import differences, gradient_oracle, perturb, preconditions
from fuzzcrash.compare.differences import EPSILON, Array, Difference
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.numpy_oracle import NumpyOracle
from fuzzcrash.compare.side_runner import Inside, SideRunner
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Differs
from fuzzcrash.triage.finding.identity import Category, Severity


class Judge:
    def __init__(self, examiner: Examiner, direct: bool = False) -> None:
        self.runner, self._docs = SideRunner(examiner, direct), examiner.docs
        self._numpy = NumpyOracle(self.runner, examiner.docs, examiner.required)
        self._is_searching = direct
        self.refusals = 0
        """How many cases a side could not compile or convert."""
        self.unanswered = 0
        """How many cases a side was too slow for, or gave no tensors for."""

    def close(self) -> None:
        self.runner.close()

    def _rerun(self, case: Case, output: int) -> Array | None:
        answer = self.runner.ask(case)
        return answer[output] if isinstance(answer, list) and output < len(answer) else None

    def _nearby(self, case: Case, output: int) -> list[Array | None]:
        """Eager mode's answers to inputs a few places away: all up, all down, and at random."""
        at_random = partial(Random(0).uniform, -4, 4)
        moves: list[Callable[[], float]] = [lambda: 3.0, lambda: -3.0, at_random, at_random, at_random]
        return [self._rerun(perturb.nudged(case, places), output) for places in moves if any(perturb.floats(case))]

    def _beyond_noise(self, case: Case, found: Difference, expected: Array, actual: Array) -> Difference | None:
        nearby = self._nearby(case, found.output)
        if any(rerun is None for rerun in nearby):
            return None
        # A setting may be at the edge of what the op takes, so a refusal of these says nothing.
        if any(isinstance(value, Const) and isinstance(value.value, float) for value in case.values()):
            nearby += [self._rerun(perturb.with_nudged_settings(case, n), found.output) for n in (-3, 3)]
        # A half-precision sum can lose most of its value to rounding. In float32, that much is eager mode's own bug.
        if expected.dtype in EPSILON and perturb.coarsest(case) in ("float16", "bfloat16"):
            nearby.append(self._rerun(perturb.widened(case), found.output))
        return differences.beyond_noise(found, expected, actual, [rerun for rerun in nearby if rerun])

    def _passes_through_non_finite(self, case: Case) -> bool:
        steps = (self._rerun(select_calls(case, [index]), 0) for index in range(len(case.calls) - 1))
        return any(step and step.dtype in EPSILON and not np.isfinite(step.values).all() for step in steps)

    def _has_no_value(self, case: Case, output: int) -> bool:
        """Whether integers stand in for a NaN, as the mean of none does. The same call on floats shows that."""
        data = next((slot for slot in slots(case) if isinstance(slot.value, Tensor)), None)
        if not (data and isinstance(data.value, Tensor) and data.value.dtype in INTEGERS) or data.value.size:
            return False
        rerun = self._rerun(fill(case, data, data.value.change(dtype="float32")), output)
        return bool(rerun and rerun.dtype in EPSILON and np.isnan(rerun.values).any())

    def _classify(
        self, case: Case, inside: Inside, found: Difference, expected: Array, actual: Array
    ) -> tuple[Category, Difference] | None:
        # No input can be nudged where an API turns integers into floats and back.
        rounded = inside.rounds and not any(isinstance(one, Tensor) and one.dtype in EPSILON for one in case.values())
        if not (steady := self._beyond_noise(case, found, expected, actual)) or (
            rounded and differences.is_off_by_one(steady, expected, actual)
        ):
            return None
        finite = differences.on_finite_values(steady, expected, actual)
        extreme = perturb.is_extreme(case, expected.dtype not in EPSILON)
        if not finite or extreme or self._passes_through_non_finite(case) or self._has_no_value(case, found.output):
            return Category.NON_FINITE, steady
        return Category.WRONG_VALUES, finite

    def _excuse(self, case: Case, verdict: Mismatch) -> str:
        ask = preconditions.means_nothing if verdict.category is Category.UNINITIALISED else preconditions.broken
        reasons = (ask(call, verdict.output, self._docs.get(call.api, "")) for call in case.calls)
        return next(filter(None, reasons), "")

    def _by_an_oracle(self, case: Case, answer: list[Array] | str | None) -> Mismatch | None:
        if not isinstance(answer, list):
            found: Mismatch | bool = False
        else:
            found = (
                self._numpy.verdict(case, answer)
                if case.side == "numpy"
                else gradient_oracle.verdict(case, self.runner, self._is_searching)
            )
        self.unanswered += not found
        return self._excused(case, found) if isinstance(found, Mismatch) else None

    def _is_elementwise(self, case: Case) -> bool:
        """Only an experiment tells. A softmax of one element is not that of many."""
        for ordinary in (perturb.with_ordinary_values(case, seed) for seed in range(3)):
            alone, inside = self.runner.ask(ordinary), self.runner.ask(ordinary, case.side)
            if not (isinstance(alone, list) and isinstance(inside, list)):
                return False
            if differences.differences(alone[:1], inside, perturb.coarsest(case)):
                return False
        return True

    def verdict(self, case: Case, asked: list[Array] | str | None = None) -> Mismatch | None:
        """None if the two agree, or may differ, or cannot be compared. Raises Died if either crashes.

        `asked` is eager mode's answer, if the caller has it.
        """
        side, expected = SIDES[case.side], asked or self.runner.ask(case)
        if side.has_an_oracle:
            return self._by_an_oracle(case, expected)
        tensors = [slot.value for slot in slots(case) if isinstance(slot.value, Tensor)]
        fits = all(side.holds(item) for tensor in tensors for item in tensor.values)
        actual = None if expected is None else self.runner.ask(case, case.side) if fits else "it cannot hold the input"
        if actual is None and expected is not None:
            self.unanswered += 1
        if isinstance(actual, str) and isinstance(expected, list) and side.converts:
            self.refusals += 1
            return None
        if expected is None or actual is None or (isinstance(expected, str) and isinstance(actual, str)):
            return None
        if isinstance(expected, str) or isinstance(actual, str):
            ends = (
                f"raises {end.partition(':')[0]}" if isinstance(end, str) else "returns" for end in (expected, actual)
            )
            return Mismatch(Category.ONE_RAISES, Differs.ENDING, "{} in eager mode, and {}".format(*ends), case.side)
        expected = expected[:1] if side.first_output_only else expected
        if not all(side.holds(item) for array in expected for item in array.values.tolist()):
            self.refusals += 1
            return None
        coarsest = perturb.coarsest(case)
        if not differences.differences(expected, actual, coarsest):
            return None
        if case.side == "elements" and not self._is_elementwise(case):
            self.refusals += 1
            return None
        filled, again = self.runner.ask(case, "heap"), self.runner.ask(case, "heap")
        if (
            not isinstance(filled, list)
            or not isinstance(again, list)
            or differences.differences(filled, again, coarsest)
        ):
            return None  # It is random.
        leaks = differences.differences(expected, filled[: len(expected)], coarsest)
        verdicts = [self._leak(leak, expected[leak.output]) for leak in leaks]
        inside = Inside() if leaks else self.runner.inside(case)
        coarsest = max([coarsest, *(name for name in inside.dtypes if name in EPSILON)], key=EPSILON.__getitem__)
        for one in (
            [] if leaks or preconditions.is_random(inside.ops) else differences.differences(expected, actual, coarsest)
        ):
            verdicts += filter(None, [self._mismatch(case, inside, one, expected[one.output], actual[one.output])])
        verdicts = [self._excused(case, verdict) for verdict in verdicts]
        return min(verdicts, key=lambda verdict: list(differences.CLASSES).index(verdict.category), default=None)

    def _excused(self, case: Case, verdict: Mismatch) -> Mismatch:
        is_shown = differences.CLASSES[verdict.category] is not Severity.NONE
        excuse = verdict.excuse or (self._excuse(case, verdict) if is_shown else "")
        return verdict._replace(category=Category.UNDEFINED, excuse=excuse) if excuse else verdict

    def _hangs_on_a_list(self, case: Case, expected: Array, actual: Array) -> bool:
        """Whether a dtype differs only because a Python list or number has none, and each side picks its own."""
        if expected.shape != actual.shape or expected.dtype == actual.dtype:
            return False
        typed = in_form(case, "tensor", ("list",))
        if not any(isinstance(value, Tensor) for value in case.values()):
            return True
        answers = [self.runner.ask(typed), self.runner.ask(typed, case.side)] if typed != case else []
        kinds = [[array.dtype for array in answer] for answer in answers if isinstance(answer, list)]
        return bool(answers) and (len(kinds) < 2 or kinds[0] == kinds[1])

    def _leak(self, leak: Difference, expected: Array) -> Mismatch:
        limits = (0.0, 0.0) if expected.dtype in EPSILON else None
        return Mismatch(Category.UNINITIALISED, leak.differs, leak.words, "heap", leak.output, limits)

    def _mismatch(
        self, case: Case, inside: Inside, found: Difference, expected: Array, actual: Array
    ) -> Mismatch | None:
        limits = differences.tolerance(expected, perturb.coarsest(case)) if expected.dtype in EPSILON else None
        if found.where is not None:
            classified = self._classify(case, inside, found, expected, actual)
            return classified and Mismatch(
                classified[0], found.differs, classified[1].words, case.side, found.output, limits
            )
        # A shape can hang on a float too, as that of a range does.
        nearby = self._nearby(case, found.output)
        if any(rerun is None or rerun.shape != expected.shape for rerun in nearby):
            return None
        if perturb.is_extreme(case, False):
            return Mismatch(Category.NON_FINITE, found.differs, found.words, case.side, found.output, limits)
        is_open = preconditions.leaves_a_shape_open(case) or self._hangs_on_a_list(case, expected, actual)
        excuse = "it leaves a shape or a dtype open" * is_open
        return Mismatch(
            Category.WRONG_SHAPE, found.differs, found.words, case.side, found.output, limits, excuse=excuse
        )
