"""The standalone script of a finding: a header that says what happens, and the rendered case."""

import math
import re
from collections.abc import Iterable

from fuzzcrash.case import expressions, render
from fuzzcrash.case.model import Case
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.triage.finding import Finding

VALGRIND = "TF_ONEDNN_USE_SYSTEM_ALLOCATOR=1 valgrind --undef-value-errors=no python THIS_FILE"


def header(finding: Finding) -> list[str]:
    other = f" against {finding.comparison['other']}" if "other" in finding.comparison else ""
    lines = [finding.title, f"TensorFlow {finding.tensorflow}{other}, {finding.device.upper()}"]
    if finding.guard:
        lines += ["Seen under guard pages. Plain TensorFlow may run on, so see the fault with:", f"  {VALGRIND}"]
    return lines


def _number(finding: Finding, name: str) -> float:
    """A stored number is text from a stranger until it has been read as one."""
    try:
        number = float(finding.comparison.get(name, 0))
    except ValueError:
        return 0.0
    return number if math.isfinite(number) else 0.0


def _assertions(finding: Finding, side: str) -> list[str]:
    show = f'print("eager:", repr(expected), "{side}:", repr(actual), sep="\\n")'
    if finding.category == "one-raises":
        return [show, "assert isinstance(expected, Exception) == isinstance(actual, Exception)"]
    if " outputs in eager mode" in finding.evidence:
        return [show, "assert len(tf.nest.flatten(expected)) == len(tf.nest.flatten(actual))"]
    output = f"tf.nest.flatten(x, expand_composites=True)[{int(_number(finding, 'output'))}]"
    lines = [f"expected, actual = (np.asarray({output}) for x in (expected, actual))", show]
    if re.match(r"\w+\[", finding.evidence):
        return [*lines, "assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)"]
    if "rtol" not in finding.comparison:
        return [*lines, "assert actual.tolist() == expected.tolist()"]
    limits = f"rtol={_number(finding, 'rtol')}, atol={_number(finding, 'atol')}"
    return [*lines, f"np.testing.assert_allclose(actual.tolist(), expected.tolist(), {limits})"]


def script(finding: Finding, environment: Environment) -> str:
    case = finding.case
    if case is None:
        return "\n".join([*map(render.comment, header(finding)), finding.statements.rstrip(), ""])
    if finding.kind != "mismatch" or not case.side:
        return standalone(case, environment, header(finding))
    statements = [*render.both_sides(case, catching=finding.category == "one-raises"), *_assertions(finding, case.side)]
    return standalone(case, environment, header(finding), "\n".join(statements))


def standalone(case: Case, environment: Environment, header: Iterable[str] = (), statements: str = "") -> str:
    """A standalone script. It loads only those modules and libraries that it uses and that `environment` has."""
    statements = statements or render.body(case)
    roots = {api.partition(".")[0] for api in case.apis()}
    lines = [render.comment(line) for line in header]
    if case.side == "onednn":
        lines += ["import os", "", 'os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0" if "OTHER_SIDE" in os.environ else "1"']
    elif case.onednn is not None:
        lines += ["import os", "", f'os.environ["TF_ENABLE_ONEDNN_OPTS"] = "{int(case.onednn)}"']
    lines += ["import numpy as np"] if re.search(r"\bnp\.\w+\(", statements) else []
    lines += ["import tensorflow as tf"]
    lines += [f"import {module}" for module in environment.modules if module.partition(".")[0] in roots]
    lines += [""]
    lines += [f"OTHER_PYTHON = {expressions.constant(environment.other_python)}"] if case.side == "python" else []
    for name, path in environment.libraries.items():
        lines += [f"{name} = tf.load_op_library({expressions.constant(path)})"] if name in roots else []
    return "\n".join([*lines, statements, ""])
