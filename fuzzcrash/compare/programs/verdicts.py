"""Decide whether a side has run a program rightly."""

import cmath
import contextlib
from collections.abc import Sequence

from fuzzcrash.case import programs
from fuzzcrash.case.model import Case, Local, Tensor
from fuzzcrash.case.sides import SIDES
from fuzzcrash.compare import differences, perturb
from fuzzcrash.compare.comparison import Agrees, Comparison, Reason, Skipped
from fuzzcrash.compare.differences import EPSILON, Array
from fuzzcrash.compare.judge import Judge
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.programs import defined
from fuzzcrash.compare.programs.runner import ProgramRunner, Report, Watched
from fuzzcrash.triage.finding import compiler_errors
from fuzzcrash.triage.finding.comparisons import Differs
from fuzzcrash.triage.finding.identity import Category

WRONG = (Category.WRONG_SHAPE, Category.WRONG_VALUES)
_FINEST_FRACTION = 64


def _coarsest(case: Case) -> str:
    made = [one.dtype for statement in programs.statements_of(case) for one in statement.types if one.dtype in EPSILON]
    return max([perturb.coarsest(case), *made], key=EPSILON.__getitem__)


def _of_an_error(case: Case, report: Report) -> Comparison:
    """Grappler must run whatever was traced, so each of its errors is a suspect. `confirm` asks for the pass."""
    is_a_suspect = report.is_traced and not SIDES[case.side].converts and SIDES[case.side].mode.is_traced
    if not (compiler_errors.is_internal(report.error) or is_a_suspect):
        return Skipped(Reason.REFUSED)
    return Mismatch(
        Category.INTERNAL_ERROR, Differs.ENDING, report.error, case.side, place=compiler_errors.gist(report.error)
    )


def _of_answers(case: Case, expected: list[Array] | None, actual: list[Array] | None) -> Comparison:
    if expected is None or actual is None:
        return Skipped(Reason.NO_TENSORS if expected is None else Reason.NO_ANSWER)
    if not all(SIDES[case.side].holds(item) for array in expected for item in array.values.tolist()):
        return Skipped(Reason.REFUSED)
    found = []
    for one in differences.differences(expected, actual, coarsest := _coarsest(case)):
        want, category = expected[one.output], Category.WRONG_SHAPE
        if one.where is not None:
            finite = differences.on_finite_values(one, want, actual[one.output])
            category, one = Category.WRONG_VALUES if finite else Category.NON_FINITE, finite or one
        limits = differences.tolerance(want, coarsest) if want.dtype in EPSILON else None
        found.append(Mismatch(category, one.differs, one.words, case.side, one.output, limits))
    return min(found, key=lambda one: one.category not in WRONG) if found else Agrees()


def _rank(found: Comparison) -> int:
    """The lower, the more it matters."""
    if isinstance(found, Mismatch):
        return 0 if found.category in WRONG else 1 if found.category is Category.INTERNAL_ERROR else 2
    return 4 if isinstance(found, Agrees) else 3


def first_look(case: Case, report: Report) -> tuple[Comparison, int]:
    """What a report says, before any experiment, and the number of the feed that it is about."""
    if report.invalid:
        return Skipped(Reason.RAISES), 0
    has_answers = SIDES[case.side].has_answers
    found = [
        (_of_answers(case, *map(differences.unpack, answers)), feed) for feed, *answers in report.unequal if has_answers
    ]
    found += [(_of_an_error(case, report), report.feed)] if report.error else []
    return min(
        found, key=lambda one: _rank(one[0]), default=(Agrees() if has_answers else Skipped(Reason.NOT_COMPARED), 0)
    )


def _floats(values: Sequence[Tensor | None]) -> list[tuple[str, complex]]:
    inexact = [one for one in values if one and one.dtype in EPSILON]
    return [(one.dtype, complex(item)) for one in inexact for item in one.values if not isinstance(item, bytes)]


def objection(case: Case, watched: Watched, runner: ProgramRunner) -> tuple[Category, str] | None:
    """The milder class that a wrong answer of a program has, with its excuse, if eager mode's values call for one."""
    if excuse := defined.excuse(case, [watched.first, watched.last], runner.examiner.docs):
        return Category.UNDEFINED, excuse
    is_finite = all(cmath.isfinite(number) for _, number in _floats([*watched.every, *case.tensors()]))
    return None if is_finite else (Category.NON_FINITE, "")


def look(case: Case, runner: ProgramRunner) -> Comparison:
    """Run one program on its side. A mismatch that this gives may yet be rounding. Raises Died on a crash."""
    reports = runner.check([(case, ())])
    return first_look(case, reports[0])[0] if reports else Skipped(Reason.NO_ANSWER)


def _is_exact(case: Case, watched: Watched) -> bool:
    """Whether each float of a run has so few digits that no order of operations would round it."""
    return (
        None not in watched.every
        and not any("quant" in api.lower() for api in case.apis())  # These round inside, by a scale that is not round.
        and all(
            (part * _FINEST_FRACTION).is_integer() and (part * 4).is_integer() >= (dtype in ("float16", "bfloat16"))
            for dtype, number in _floats([*watched.every, *case.tensors()])
            for part in (number.real, number.imag)
        )
        and all(abs(number) * EPSILON[dtype] < 1 / 8 for dtype, number in _floats(watched.every))
    )


def results_of(case: Case, watched: Watched) -> list[Local]:
    """The tensors that the statements of a program's outer block make, in order."""
    order = {one.number: position for position, one in enumerate(programs.body_of(case).statements)}
    return sorted(
        (one for one in watched.first if one.number in order), key=lambda one: (order[one.number], str(one.part))
    )


def _drifts(case: Case, watched: Watched, runner: ProgramRunner) -> bool:
    """Whether the side rounds some result otherwise than eager mode. A later op, such as a floor, may magnify that."""
    outputs = programs.outputs_of(case)
    inner = [one for one in results_of(case, watched) if watched.first[one].dtype in EPSILON and one not in outputs]
    exposed = programs.changed(case, outputs=inner)
    reports = runner.check([(exposed, ())]) if inner else None
    return bool(reports and reports[0].unequal and isinstance(first_look(exposed, reports[0])[0], Agrees))


def verdict(case: Case, runner: ProgramRunner) -> Comparison:
    """The verdict on a program, with the oracle of single calls wherever its values are not exact."""
    found, watched = look(case, runner), runner.watch(case)
    if not isinstance(found, Mismatch) or found.category is Category.INTERNAL_ERROR:
        return found
    if watched.error:
        return Skipped(Reason.NO_TENSORS)
    with contextlib.closing(Judge(runner.examiner)) as judge:
        checked = judge.compare(case)
    if not (isinstance(checked, Mismatch) or checked == Skipped(Reason.ROUNDING)):
        return Skipped(Reason.UNSTEADY) if isinstance(checked, Agrees) else checked
    milder = objection(case, watched, runner)
    # Uninitialised memory may well look like a NaN.
    if isinstance(checked, Mismatch) and checked.category is Category.UNINITIALISED and not (milder and milder[1]):
        return checked
    if milder:
        return found._replace(category=milder[0], excuse=milder[1])
    # Round numbers and saturated ones sit right on the steps of a floor or a comparison, where a drift tips them over.
    if _drifts(case, watched, runner):
        return Skipped(Reason.ROUNDING)
    if _is_exact(case, watched):
        return checked if isinstance(checked, Mismatch) else found
    # The oracle nudges the floats that go in. That says nothing of those that are made from integers, or are narrower.
    is_unchecked = not any(perturb.floats(case)) or EPSILON[_coarsest(case)] > EPSILON[perturb.coarsest(case)]
    return Skipped(Reason.ROUNDING) if is_unchecked and found.category is Category.WRONG_VALUES else checked
