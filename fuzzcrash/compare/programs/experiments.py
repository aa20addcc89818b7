"""Experiments on a failing program that each need a new process, because a compiler reads its flags only once."""

import ast
import json
import re

from fuzzcrash.case import program_source, render
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import side_named
from fuzzcrash.compare.comparison import Agrees
from fuzzcrash.compare.programs import verdicts
from fuzzcrash.compare.programs.runner import ProgramRunner, Report
from fuzzcrash.sandbox.outcome import Ending

_MOST_PASSES, _LONGEST_LISTING = 16, 64 << 10


def _answer(case: Case, runner: ProgramRunner, *statements: str) -> str | None:
    outcome = runner.examiner.run(case, "\n".join([runner.preamble, *statements]))
    return outcome.text if outcome.ending is Ending.RETURNED else None


def _is_cured_without(name: str, case: Case, runner: ProgramRunner) -> bool:
    side, source = side_named(case.side), program_source.for_the_harness(case)
    check = f"__answer__ = Workbench(dict(globals())).check([{source!a}], {side.code!a}, '')"
    answer = _answer(
        case, runner, runner.compiler.without(name), "from fuzzcrash_harness.tf.programs import Workbench", check
    )
    return answer is not None and isinstance(verdicts.first_look(case, Report(**json.loads(answer)[0]))[0], Agrees)


def pass_at_fault(case: Case, runner: ProgramRunner) -> str:
    """A pass without which the side runs a program rightly, or "" if none is found."""
    if not runner.compiler.switch:
        return ""
    listed = _answer(case, runner, *render.as_function(case), runner.compiler.passes, "__answer__ = ' '.join(passes)")
    names = [name for name in (listed or "").split() if re.fullmatch(r"[\w-]+", name, re.ASCII)]
    return next((name for name in names[:_MOST_PASSES] if _is_cured_without(name, case, runner)), "")


def listing(case: Case, runner: ProgramRunner) -> str:
    """The program as the compiler is given it, such as XLA's HLO. It is "" if TensorFlow fails before that."""
    if not runner.compiler.listing:
        return ""
    text = _answer(case, runner, *render.as_function(case), f"__answer__ = ascii({runner.compiler.listing})")
    # The metadata names the files of the machine that compiled it.
    plain = re.sub(r", metadata=\{[^}]*\}", "", ast.literal_eval(text)) if text else ""
    return re.sub(r"(?s)\nFileNames\n.*?\n(?=%|ENTRY|\S+ \()", "\n", plain)[:_LONGEST_LISTING]
