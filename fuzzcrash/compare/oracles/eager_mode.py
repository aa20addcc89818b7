"""Whether a side gives the answer of eager mode. Before a difference counts, experiments rule out other causes."""

from collections.abc import Callable
from functools import partial
from random import Random

import numpy as np

from fuzzcrash.case.dtypes import INTEGERS
from fuzzcrash.case.model import Case, Const, Tensor, select_calls
from fuzzcrash.case.sides import SIDES
from fuzzcrash.case.sides.preparing import widened
from fuzzcrash.case.slots import fill, slots
from fuzzcrash.case.traits import in_form
from fuzzcrash.compare import differences, perturb, preconditions
from fuzzcrash.compare.comparison import Agrees, Comparison, Reason, Skipped
from fuzzcrash.compare.differences import EPSILON, Array, Difference
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.side_runner import Answer, Inside, SideRunner
from fuzzcrash.triage.finding.comparisons import Differs
from fuzzcrash.triage.finding.identity import Category

ON_A_FILLED_HEAP = "heap"
"""The side that shows whether an answer holds uninitialised memory."""


def _rerun(runner: SideRunner, case: Case, output: int) -> Array | None:
    answer = runner.ask(case)
    return answer[output] if isinstance(answer, list) and output < len(answer) else None


def _nearby(runner: SideRunner, case: Case, output: int) -> list[Array | None]:
    """Eager mode's answers to inputs that are a few units in the last place away: all up, all down, and at random."""
    at_random = partial(Random(0).uniform, -4, 4)
    moves: list[Callable[[], float]] = [lambda: 3.0, lambda: -3.0, at_random, at_random, at_random]
    return [_rerun(runner, perturb.nudged(case, places), output) for places in moves if any(perturb.floats(case))]


def _beyond_noise(
    runner: SideRunner, case: Case, found: Difference, expected: Array, actual: Array
) -> Difference | None:
    nearby = _nearby(runner, case, found.output)
    if any(rerun is None for rerun in nearby):
        return None
    # A setting may be at the edge of what the op takes, so a refusal of these says nothing.
    if any(isinstance(value, Const) and isinstance(value.value, float) for value in case.values()):
        nearby += [_rerun(runner, perturb.with_nudged_settings(case, n), found.output) for n in (-3, 3)]
    # A half-precision sum can lose most of its value to rounding. In float32, that much is eager mode's own bug.
    if expected.dtype in EPSILON and perturb.coarsest(case) in ("float16", "bfloat16"):
        nearby.append(_rerun(runner, widened(case), found.output))
    return differences.beyond_noise(found, expected, actual, [rerun for rerun in nearby if rerun])


def _passes_through_non_finite(runner: SideRunner, case: Case) -> bool:
    steps = (_rerun(runner, select_calls(case, [index]), 0) for index in range(len(case.calls) - 1))
    return any(step and step.dtype in EPSILON and not np.isfinite(step.values).all() for step in steps)


def _has_no_value(runner: SideRunner, case: Case, output: int) -> bool:
    """Whether integers stand in for a NaN, as the mean of none does. The same call on floats shows that."""
    data = next((slot for slot in slots(case) if isinstance(slot.value, Tensor)), None)
    if not (data and isinstance(data.value, Tensor) and data.value.dtype in INTEGERS) or data.value.size:
        return False
    rerun = _rerun(runner, fill(case, data, data.value.change(dtype="float32")), output)
    return bool(rerun and rerun.dtype in EPSILON and np.isnan(rerun.values).any())


def _wrong_values(
    runner: SideRunner, case: Case, inside: Inside, found: Difference, expected: Array, actual: Array
) -> Mismatch | None:
    """None if rounding explains the difference."""
    # No input can be nudged where an API turns integers into floats and back.
    rounded = inside.rounds and not any(one.dtype in EPSILON for one in case.tensors())
    steady = _beyond_noise(runner, case, found, expected, actual)
    if not steady or (rounded and differences.is_off_by_one(steady, expected, actual)):
        return None
    finite = differences.on_finite_values(steady, expected, actual)
    extreme = perturb.is_extreme(case, expected.dtype not in EPSILON)
    if not finite or extreme or _passes_through_non_finite(runner, case) or _has_no_value(runner, case, found.output):
        return _mismatch(case, Category.NON_FINITE, steady, expected)
    return _mismatch(case, Category.WRONG_VALUES, finite, expected)


def _depends_on_a_list(runner: SideRunner, case: Case, expected: Array, actual: Array) -> bool:
    """Whether a dtype differs only because a Python list or number has none, and each side picks its own."""
    if expected.shape != actual.shape or expected.dtype == actual.dtype:
        return False
    if not case.tensors():
        return True
    typed = in_form(case, "tensor", ("list",))
    answers = [runner.ask(typed), runner.ask(typed, case.side)] if typed != case else []
    kinds = [[array.dtype for array in answer] for answer in answers if isinstance(answer, list)]
    return bool(answers) and (len(kinds) < 2 or kinds[0] == kinds[1])


def _wrong_shape(runner: SideRunner, case: Case, found: Difference, expected: Array, actual: Array) -> Mismatch | None:
    """None if rounding explains the difference. A shape can depend on a float too, as that of a range does."""
    if any(rerun is None or rerun.shape != expected.shape for rerun in _nearby(runner, case, found.output)):
        return None
    if perturb.is_extreme(case, False):
        return _mismatch(case, Category.NON_FINITE, found, expected)
    mismatch = _mismatch(case, Category.WRONG_SHAPE, found, expected)
    if preconditions.leaves_a_shape_open(case) or _depends_on_a_list(runner, case, expected, actual):
        return mismatch._replace(excuse="it leaves a shape or a dtype open")
    return mismatch


def _mismatch(case: Case, category: Category, found: Difference, expected: Array) -> Mismatch:
    limits = differences.tolerance(expected, perturb.coarsest(case)) if expected.dtype in EPSILON else None
    return Mismatch(category, found.differs, found.words, case.side, found.output, limits)


def _leak(leak: Difference, expected: Array) -> Mismatch:
    limits = (0.0, 0.0) if expected.dtype in EPSILON else None
    return Mismatch(Category.UNINITIALISED, leak.differs, leak.words, ON_A_FILLED_HEAP, leak.output, limits)


def _agrees_when_ordinary(runner: SideRunner, case: Case) -> bool:
    for ordinary in (perturb.with_ordinary_values(case, turn) for turn in range(3)):
        expected, actual = runner.ask(ordinary), runner.ask(ordinary, case.side)
        if not (isinstance(expected, list) and isinstance(actual, list)):
            return False
        if differences.differences(expected[:1], actual, perturb.coarsest(case)):
            return False
    return True


def _most_serious(runner: SideRunner, case: Case, found: list[Mismatch]) -> Mismatch:
    excused = [preconditions.excused(case, one, runner.examiner.docs) for one in found]
    return min(excused, key=lambda one: list(differences.CLASSES).index(one.category))


def _of_a_steady_case(runner: SideRunner, case: Case, expected: list[Array], actual: list[Array]) -> Comparison:
    """Judge a difference, once eager mode is known to give the same answer each time."""
    inside = runner.inside(case)
    if preconditions.is_random(inside.ops):
        return Skipped(Reason.RANDOM)
    floats = [perturb.coarsest(case), *(name for name in inside.dtypes if name in EPSILON)]
    found = []
    for one in differences.differences(expected, actual, max(floats, key=EPSILON.__getitem__)):
        want, got = expected[one.output], actual[one.output]
        if one.where is None:
            found.append(_wrong_shape(runner, case, one, want, got))
        else:
            found.append(_wrong_values(runner, case, inside, one, want, got))
    return _most_serious(runner, case, list(filter(None, found))) if any(found) else Skipped(Reason.ROUNDING)


def _of_a_difference(runner: SideRunner, case: Case, expected: list[Array], actual: list[Array]) -> Comparison:
    if SIDES[case.side].may_not_apply and not _agrees_when_ordinary(runner, case):
        return Skipped(Reason.NOT_APPLICABLE)
    coarsest = perturb.coarsest(case)
    filled, again = runner.ask(case, ON_A_FILLED_HEAP), runner.ask(case, ON_A_FILLED_HEAP)
    if not (isinstance(filled, list) and isinstance(again, list)) or differences.differences(filled, again, coarsest):
        return Skipped(Reason.RANDOM)
    if leaks := differences.differences(expected, filled[: len(expected)], coarsest):
        return _most_serious(runner, case, [_leak(leak, expected[leak.output]) for leak in leaks])
    return _of_a_steady_case(runner, case, expected, actual)


def _of_an_exception(case: Case, expected: Answer, actual: Answer) -> Comparison:
    if isinstance(expected, str) and isinstance(actual, str):
        return Skipped(Reason.BOTH_RAISE)
    if isinstance(actual, str) and SIDES[case.side].converts:
        return Skipped(Reason.REFUSED)
    ends = (f"raises {end.partition(':')[0]}" if isinstance(end, str) else "returns" for end in (expected, actual))
    return Mismatch(Category.ONE_RAISES, Differs.ENDING, "{} in eager mode, and {}".format(*ends), case.side)


def compare(case: Case, expected: Answer, runner: SideRunner) -> Comparison:
    side = SIDES[case.side]
    fits = all(side.holds(item) for slot in slots(case) if isinstance(slot.value, Tensor) for item in slot.value.values)
    actual = runner.ask(case, case.side) if fits else "it cannot hold the input"
    if actual is None:
        return Skipped(Reason.NO_ANSWER)
    if isinstance(expected, str) or isinstance(actual, str):
        return _of_an_exception(case, expected, actual)
    if not side.has_answers:
        return Skipped(Reason.NOT_COMPARED)
    expected = expected[:1] if side.first_output_only else expected
    if not all(side.holds(item) for array in expected for item in array.values.tolist()):
        return Skipped(Reason.REFUSED)
    if not differences.differences(expected, actual, perturb.coarsest(case)):
        return Agrees()
    return _of_a_difference(runner, case, expected, actual)
