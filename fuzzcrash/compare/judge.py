"""Run a case in eager mode and on its side, and decide whether the two disagree, and how."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np

from fuzzcrash.case import render
from fuzzcrash.case.dtypes import INTEGERS
from fuzzcrash.case.model import Case, Const, Tensor, select_calls
from fuzzcrash.case.sides import SIDES
from fuzzcrash.case.slots import fill, slots
from fuzzcrash.compare import differences, perturb, preconditions
from fuzzcrash.compare.differences import EPSILON, Array, Difference
from fuzzcrash.errors import CannotRun
from fuzzcrash.generate.search import in_form
from fuzzcrash.sandbox.child import Child, Options
from fuzzcrash.sandbox.outcome import Kind, Outcome
from fuzzcrash.triage import repro
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.finding import Finding

_EAGER_PATIENCE = 1.0
_MEMORY, _LARGEST_TENSOR = 2 << 30, 8 << 20
_CASES_IN_A_LIFE, _LEAK_OF_A_LIFE = 3000, 256 << 20


class Died(Exception):
    """A case crashed the child that was to answer it."""

    def __init__(self, examiner: Examiner, case: Case, outcome: Outcome, place: str) -> None:
        self.examiner, self.case, self.outcome, self._place = examiner, case, outcome, place

    def confirm(self) -> list[Finding]:
        """A side that is another process has a plain crash of its own, and only the title tells of the side."""
        named = f" (under {self._place})" * bool(self._place)
        return [replace(found, title=found.title + named) for found in self.examiner.confirm(self.case)]


class Verdict(NamedTuple):
    category: str
    words: str
    side: str
    output: int = 0
    tolerance: tuple[float, float] | None = None


class Inside(NamedTuple):
    """What tracing shows of a case."""

    ops: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    rounds: bool = False


def check_sides(names: Sequence[str], examiner: Examiner) -> None:
    """Refuse a side that this target cannot run."""
    for name in names:
        if name == "python" and not examiner.other:
            raise CannotRun("the other version is not named. Give --compare python:PATH.")
        side = SIDES[name]
        outcome = side.needs != "pass" and examiner.sandbox.patient(120).fork([side.needs])[0]
        if outcome and outcome.kind is not Kind.RETURNED:
            raise CannotRun(f"the side {name} is not available ({outcome.signal or outcome.text[:200]}). {side.advice}")


class Judge:
    """Keeps a live child in each place that it asks, until it is closed."""

    def __init__(self, examiner: Examiner, direct: bool = False) -> None:
        """`direct` is the quicker way to run an eager op, for a search whose verdicts are confirmed without it."""
        self._examiner, self._direct = examiner, direct
        self._children: dict[str, Child] = {}
        self._asked = 0
        self.refusals = 0
        """How many cases a side could not compile or convert."""

    def close(self) -> None:
        while self._children:
            self._children.popitem()[1].close()

    def rest(self) -> None:
        """While the lane does other work, keep no child that holds a GPU or has leaked."""
        for key, child in list(self._children.items()):
            if key == "gpu" or child.is_bloated(_LEAK_OF_A_LIFE):
                self._children.pop(key).close()

    def _run(self, case: Case, source: str, side: str = "") -> Outcome:
        place = side if side and SIDES[side].apart else ""
        examiner = self._examiner.other if place == "python" else self._examiner
        assert examiner
        self._asked += 1
        if self._asked % _CASES_IN_A_LIFE == 0:
            self.close()
        key = "gpu" if case.needs_gpu else place
        if not (key in self._children and self._children[key].alive):
            options = Options(
                min(examiner.sandbox.limits.memory, _MEMORY),
                largest=_LARGEST_TENSOR,
                direct=self._direct and not case.needs_gpu,
            )
            self._children[key] = examiner.sandbox.child(bool(case.onednn), options, case.needs_gpu)
        patience = min(examiner.sandbox.limits.timeout, SIDES[side].patience if side else _EAGER_PATIENCE)
        outcome = self._children[key].run([source], patience, hasty=True)[0]
        if outcome.kind is Kind.CRASHED:
            raise Died(examiner, case, outcome, place)
        return outcome

    def ask(self, case: Case, side: str = "") -> list[Array] | str | None:
        """A side's answer, or eager mode's: arrays, an exception, or None for what cannot be compared."""
        case = replace(case, side="" if side and SIDES[side].apart else side, onednn=side != "onednn")
        outcome = self._run(case, render.answer(case), side)
        return (
            differences.unpack(outcome.text)
            if outcome.kind is Kind.RETURNED
            else None
            if outcome.failed
            else outcome.text
        )

    def _inside(self, case: Case) -> Inside:
        """A raw op is made of itself alone."""
        if all(api.startswith("tf.raw_ops.") for api in case.apis()):
            return Inside()
        case = replace(case, side="graph", onednn=True)
        outcome = self._run(case, render.trace(case), "graph")
        return Inside(**json.loads(outcome.text)) if outcome.kind is Kind.RETURNED else Inside()

    def _rerun(self, case: Case, output: int) -> Array | None:
        answer = self.ask(case)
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
    ) -> tuple[str, Difference] | None:
        # No input can be nudged where an API turns integers into floats and back.
        rounded = inside.rounds and not any(perturb.floats(case))
        if not (steady := self._beyond_noise(case, found, expected, actual)) or (
            rounded and differences.is_off_by_one(steady, expected, actual)
        ):
            return None
        finite = differences.on_finite_values(steady, expected, actual)
        extreme = perturb.is_extreme(case, expected.dtype not in EPSILON)
        if not finite or extreme or self._passes_through_non_finite(case) or self._has_no_value(case, found.output):
            return "non-finite", steady
        return "undefined" if self._may_differ(case, inside, found.output) else "wrong-values", finite

    def _is_off_contract(self, case: Case, output: int) -> bool:
        return any(
            preconditions.is_off_contract(call, output, self._examiner.docs.get(call.api, "")) for call in case.calls
        )

    def _may_differ(self, case: Case, inside: Inside, output: int) -> bool:
        free = any(preconditions.leeway(api, self._examiner.docs.get(api, "")) for api in case.apis())
        return (
            free
            or preconditions.inherited_leeway(inside.ops, self._examiner.docs)
            or self._is_off_contract(case, output)
        )

    def verdict(self, case: Case, asked: list[Array] | str | None = None) -> Verdict | None:
        """None if the two agree, or may differ, or cannot be compared. Raises Died if either crashes.

        `asked` is eager mode's answer, if the caller has it.
        """
        side, expected = SIDES[case.side], asked or self.ask(case)
        tensors = [slot.value for slot in slots(case) if isinstance(slot.value, Tensor)]
        fits = all(side.holds(item) for tensor in tensors for item in tensor.values)
        actual = None if expected is None else self.ask(case, case.side) if fits else "it cannot hold the input"
        if isinstance(actual, str) and isinstance(expected, list) and side.converts:
            self.refusals += 1
            return None
        if expected is None or actual is None or (isinstance(expected, str) and isinstance(actual, str)):
            return None
        if isinstance(expected, str) or isinstance(actual, str):
            ends = (
                f"raises {end.partition(':')[0]}" if isinstance(end, str) else "returns" for end in (expected, actual)
            )
            return Verdict("one-raises", "{} in eager mode, and {}".format(*ends), case.side)
        expected = expected[:1] if side.first_output_only else expected
        if not all(side.holds(item) for array in expected for item in array.values.tolist()):
            self.refusals += 1
            return None
        coarsest = perturb.coarsest(case)
        if not differences.differences(expected, actual, coarsest):
            return None
        filled, again = self.ask(case, "heap"), self.ask(case, "heap")
        if (
            not isinstance(filled, list)
            or not isinstance(again, list)
            or differences.differences(filled, again, coarsest)
        ):
            return None  # It is random.
        leaks = differences.differences(expected, filled[: len(expected)], coarsest)
        verdicts = [self._leak(case, leak, expected[leak.output]) for leak in leaks]
        inside = Inside() if leaks else self._inside(case)
        coarsest = max([coarsest, *(name for name in inside.dtypes if name in EPSILON)], key=EPSILON.__getitem__)
        for one in (
            [] if leaks or preconditions.is_random(inside.ops) else differences.differences(expected, actual, coarsest)
        ):
            verdicts += filter(None, [self._mismatch(case, inside, one, expected[one.output], actual[one.output])])
        return min(verdicts, key=lambda verdict: list(differences.CLASSES).index(verdict.category), default=None)

    def _hangs_on_a_list(self, case: Case, expected: Array, actual: Array) -> bool:
        """Whether a dtype differs only because a Python list or number has none, and each side picks its own."""
        if expected.shape != actual.shape or expected.dtype == actual.dtype:
            return False
        typed = in_form(case, "tensor", ("list",))
        if not any(isinstance(value, Tensor) for value in case.values()):
            return True
        answers = [self.ask(typed), self.ask(typed, case.side)] if typed != case else []
        kinds = [[array.dtype for array in answer] for answer in answers if isinstance(answer, list)]
        return bool(answers) and (len(kinds) < 2 or kinds[0] == kinds[1])

    def _leak(self, case: Case, leak: Difference, expected: Array) -> Verdict:
        category = "undefined" if self._is_off_contract(case, leak.output) else "uninitialised"
        return Verdict(category, leak.words, "heap", leak.output, (0.0, 0.0) if expected.dtype in EPSILON else None)

    def _mismatch(
        self, case: Case, inside: Inside, found: Difference, expected: Array, actual: Array
    ) -> Verdict | None:
        limits = differences.tolerance(expected, perturb.coarsest(case)) if expected.dtype in EPSILON else None
        if found.where is not None:
            classified = self._classify(case, inside, found, expected, actual)
            return classified and Verdict(classified[0], classified[1].words, case.side, found.output, limits)
        # A shape can hang on a float too, as that of a range does.
        nearby = self._nearby(case, found.output)
        if any(rerun is None or rerun.shape != expected.shape for rerun in nearby):
            return None
        free = self._may_differ(case, inside, found.output) or preconditions.leaves_a_shape_open(case)
        category = "undefined" if free or self._hangs_on_a_list(case, expected, actual) else "wrong-shape"
        return Verdict(
            "non-finite" if perturb.is_extreme(case, False) else category,
            found.words,
            case.side,
            found.output,
            limits,
        )


def finding_of(case: Case, verdict: Verdict, examiner: Examiner) -> Finding:
    """Mismatches are grouped by side, class and op. A chain counts as its last call."""
    api = case.calls[case.main].api
    op = api.rpartition(".")[2] if api.rpartition(".")[2] in examiner.ops.values() and ".layers." not in api else None
    where = "on a filled heap" if verdict.side == "heap" else f"under {verdict.side}"
    details = {"output": str(verdict.output), "promise": preconditions.promise(api, examiner.docs.get(api, ""))}
    details |= dict(zip(("rtol", "atol"), (f"{limit:.2g}" for limit in verdict.tolerance or ()), strict=False))
    details |= {"other": examiner.other.versions["tensorflow"]} if verdict.side == "python" and examiner.other else {}
    case = replace(case, side=verdict.side, onednn=True)
    return Finding(
        kind="mismatch",
        api=api,
        op=op,
        signal=None,
        title=f"{verdict.category.replace('-', ' ').capitalize()} in {op or api}: {verdict.words} {where}",
        signature=f"mismatch {verdict.side} {verdict.category} {op or api}",
        category=verdict.category,
        severity=differences.CLASSES[verdict.category],
        evidence=f"{verdict.words} {where}",
        log="",
        case=case,
        also=sorted(set(case.apis()) - {api}),
        hits=1,
        tries=1,
        versions=examiner.versions,
        comparison=details,
        **examiner.needs(case),
    )


def fails_its_assertion(outcome: Outcome) -> bool:
    return outcome.kind is Kind.RAISED and outcome.text.startswith("AssertionError")


def confirm_mismatch(case: Case, examiner: Examiner) -> Finding | None:
    """The finding, if the mismatch repeats in fresh processes and its script fails. Raises Died on a crash."""
    with contextlib.closing(Judge(examiner)) as judge:
        verdict = judge.verdict(case)
        if verdict is None:
            return None
        # The start of a chain may be at fault all by itself.
        for index in range(len(case.calls) - 1) if case.calls[-1].api != "call" else ():
            start = select_calls(case, [index])
            if (alone := judge.verdict(start)) and alone.category == verdict.category:
                case, verdict = start, alone
                break
    finding = finding_of(case, verdict, examiner)
    if SIDES[verdict.side].apart:
        return finding  # Its script starts a second interpreter, which `minimize` and `replay` have the time for.
    outcome = examiner.run(
        replace(case, side=verdict.side, onednn=True), repro.script(finding, examiner.sandbox.environment)
    )
    return replace(finding, hits=2, tries=2, log=outcome.text + "\n") if fails_its_assertion(outcome) else None
