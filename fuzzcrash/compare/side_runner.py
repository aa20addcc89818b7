"""Get the answer to a case in eager mode or on a side, from a child that stays alive between cases."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fuzzcrash.case import render
from fuzzcrash.case.config import RunConfig
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import SIDES
from fuzzcrash.compare import differences, references
from fuzzcrash.compare.differences import Array
from fuzzcrash.errors import CannotRun
from fuzzcrash.sandbox.child import Child, Options
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.confirm.reproduce import reproduce
from fuzzcrash.triage.finding.finding import Finding

_EAGER_TIMEOUT = 1.0
_MEMORY, _LARGEST_TENSOR = 2 << 30, 8 << 20
_CASES_IN_A_LIFE, _LEAK_OF_A_LIFE = 3000, 256 << 20


def confirm_under(place: str, examiner: Examiner, case: Case) -> list[Finding]:
    """A side that is another process has a plain crash of its own, and only the title tells of the side."""
    crashes = reproduce(examiner, case)
    for found in crashes if place else ():
        found.diagnosis.title += f" (under {place})"
    return crashes


class Died(Exception):
    """A case crashed the child that was to answer it."""

    def __init__(self, examiner: Examiner, case: Case, outcome: Outcome, place: str) -> None:
        self.examiner, self.case, self.outcome, self.place = examiner, case, outcome, place

    def confirm(self) -> list[Finding]:
        return confirm_under(self.place, self.examiner, self.case)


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
        if side.has_an_oracle:
            references.check()
        outcome = side.needs != "pass" and examiner.sandbox.with_timeout(120).fork([side.needs])[0]
        if outcome and outcome.ending is not Ending.RETURNED:
            raise CannotRun(f"the side {name} is not available ({outcome.signal or outcome.text[:200]}). {side.advice}")


class SideRunner:
    """Keeps a live child in each place that it asks, until it is closed."""

    def __init__(self, examiner: Examiner, direct: bool = False) -> None:
        """`direct` is the quicker way to run an eager op, for a search whose verdicts are confirmed without it."""
        self._examiner, self._direct = examiner, direct
        self._children: dict[str, Child] = {}
        self._asked = 0
        self.slow: list[Case] = []
        """The cases that were given up, until somebody takes them."""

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
            config = RunConfig(device=case.process.device, onednn=bool(case.config.onednn))
            self._children[key] = examiner.sandbox.child(config, options)
        timeout = min(examiner.sandbox.limits.timeout, SIDES[side].timeout if side else _EAGER_TIMEOUT)
        outcome = self._children[key].run([source], timeout, cpu_clock=True)[0]
        if outcome.ending is Ending.HUNG and place != "python":
            self.slow.append(case)
        if outcome.ending is Ending.CRASHED:
            raise Died(examiner, case, outcome, place)
        return outcome

    def ask(self, case: Case, side: str = "") -> list[Array] | str | None:
        """A side's answer, or eager mode's: arrays, an exception, or None for what cannot be compared."""
        case = replace(case, side="" if side and SIDES[side].apart else side).configured(onednn=side != "onednn")
        outcome = self._run(case, render.answer(case), side)
        return (
            differences.unpack(outcome.text)
            if outcome.ending is Ending.RETURNED
            else None
            if outcome.failed
            else outcome.text
        )

    def evaluate(self, case: Case, code: str) -> str | None:
        """The answer of some code that uses the case's `run` and `inputs`, or None if it gives none."""
        case = case.configured(onednn=True)
        outcome = self._run(case, "\n".join([*render.as_function(case), code]), case.side)
        return outcome.text if outcome.ending is Ending.RETURNED else None

    def inside(self, case: Case) -> Inside:
        """A raw op is made of itself alone."""
        if all(api.startswith("tf.raw_ops.") for api in case.apis()):
            return Inside()
        case = replace(case, side="graph").configured(onednn=True)
        outcome = self._run(case, render.trace(case), "graph")
        return Inside(**json.loads(outcome.text)) if outcome.ending is Ending.RETURNED else Inside()
