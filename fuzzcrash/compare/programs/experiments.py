"""Experiments on a failing program that each need a new process, because a compiler reads its flags only once."""

import json
import re
from collections.abc import Sequence

from fuzzcrash.case import program_source, render
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import side_named
from fuzzcrash.compare.comparison import Agrees, Comparison
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.programs import verdicts
from fuzzcrash.compare.programs.runner import ProgramRunner, Report
from fuzzcrash.sandbox.outcome import Ending

_MOST_PASSES = 16


def _answer(case: Case, runner: ProgramRunner, *statements: str) -> str | None:
    outcome = runner.examiner.run(case, "\n".join([runner.preamble, *statements]))
    return outcome.text if outcome.ending is Ending.RETURNED else None


def _without(names: Sequence[str], case: Case, runner: ProgramRunner) -> Comparison | None:
    """How a side runs a program without some passes. None if it dies, or takes too long."""
    side, source = side_named(case.side), program_source.for_the_harness(case)
    check = f"__answer__ = Workbench(dict(globals())).check([{source!a}], {side.code!a}, '')"
    imports = "from fuzzcrash_harness.tf.programs import Workbench"
    answer = _answer(case, runner, runner.compiler.without(names), imports, check)
    return None if answer is None else verdicts.first_look(case, Report(**json.loads(answer)[0]))[0]


def pass_at_fault(case: Case, runner: ProgramRunner) -> str:
    """A pass without which the side runs a program rightly, or "" if none is found."""
    if not runner.compiler.switch:
        return ""
    listed = _answer(case, runner, *render.as_function(case), runner.compiler.passes, "__answer__ = ' '.join(passes)")
    names = [name for name in (listed or "").split() if re.fullmatch(r"[\w-]+", name, re.ASCII)][:_MOST_PASSES]
    # Most faults are in no optional pass, which one try shows.
    bare = _without(names, case, runner) if names[1:] else None
    if isinstance(bare, Mismatch) and bare.category in verdicts.WRONG:
        return ""
    return next((name for name in names if isinstance(_without([name], case, runner), Agrees)), "")
