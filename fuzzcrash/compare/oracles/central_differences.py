"""Whether a case's derivatives are right: by central differences in the target, and by mpmath in the far tails."""

import json
import math
import re
import zlib

from fuzzcrash.case import render
from fuzzcrash.case.model import Case, Tensor
from fuzzcrash.case.sides import gradient
from fuzzcrash.case.traits import scalars
from fuzzcrash.catalog.targets import Target
from fuzzcrash.compare import perturb, preconditions, references
from fuzzcrash.compare.comparison import Agrees, Comparison, Reason, Skipped
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.side_runner import Answer, SideRunner
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.triage.finding.comparisons import Differs, Expected
from fuzzcrash.triage.finding.identity import Category

_TOLERANCE, _TAIL = 0.01, 15
_LARGEST = 1e5
"""As in the harness: beside a larger input, the step of a difference quotient would be lost."""
_DOUBLES = ("float64", "complex128")
_IMPORT = "from fuzzcrash_harness.tf import gradients"
_ON_PURPOSE = (
    (r"quant(?!ile)|stop_?gradient|pass_through", "its gradient is on purpose not the function's own"),
    (
        r"cholesky|\.(eigh|eigvalsh|logdet)$|self_?adjoint",
        "a change of one element leaves the matrix not symmetric",
    ),
)
_REVERSE_TWICE, _FORWARD_TWICE = ("reverse", "reverse"), ("forward", "forward")
_DEFINITIONS = "\n".join([*gradient.MODES.values(), gradient.ALONG])


def _excuse(case: Case) -> str:
    for pattern, words in _ON_PURPOSE:
        if any(re.search(pattern, api, re.IGNORECASE) for api in case.apis()):
            return words
    for call in (call for call in case.calls if re.search("(softmax|categorical)_?(focal_)?cross", call.api, re.I)):
        labels = call.get("labels") or call.get("target") or call.get("y_true") or call.get("onehot_labels")
        given = labels.listed() if isinstance(labels, Tensor) else scalars(labels) if labels else []
        numbers = [min(abs(n), 2) for n in given if isinstance(n, int | float)]
        length = labels.shape[-1] if isinstance(labels, Tensor) and labels.shape else len(numbers)
        sums = (sum(numbers[at : at + length]) for at in range(0, len(numbers), length or 1))
        if "sparse" not in call.api.lower() and not all(math.isclose(one, 1, rel_tol=1e-6) for one in sums):
            return "its labels are not a probability distribution"
    return ""


def _mismatch(case: Case, expected: Expected, actual: float, output: int, error: float) -> Mismatch:
    order, value = expected.order, expected.values[0]
    mode = "reverse" if order == _REVERSE_TWICE else " over ".join(order)
    which = f"{'second' if order[1:] else 'first'} derivative in {mode} mode"
    words = f"the {which} is {actual:.7g}, and {expected.origin} gives {value:.7g}"
    way = f"{which}{'' if math.isfinite(actual) else ', not finite'}{'' if error else ', in a tail'}"
    category = Category.UNDEFINED if (excuse := _excuse(case)) else Category.WRONG_VALUES
    category = Category.NON_FINITE if perturb.is_extreme(case, False) else category
    found = Mismatch(category, Differs.VALUES, words, case.side, output, (_TOLERANCE, error), expected, way, excuse)
    # All the other derivatives are right then, so the fault is in no rule of this op.
    return found._replace(way="", place="nested forward mode") if order == _FORWARD_TWICE else found


def _in_a_tail(case: Case, runner: SideRunner, name: str) -> Mismatch | None:
    """Check by mpmath a slope so far below the function's own rounding that a difference quotient loses it."""
    values = case.tensors()
    if len(case.calls) > 1 or len(case.calls[0].args) > 1 or [one.dtype for one in values] != ["float64"]:
        return None
    sizes = [abs(number) for number in values[0].listed()[:64]]  # type: ignore[arg-type]
    if not sizes or not _TAIL <= max(sizes) < math.inf:
        return None
    element = sizes.index(max(sizes))
    slope = references.ask("slope", name, values[0].listed()[element])
    if not isinstance(slope, float) or not 1e-290 < abs(slope) < 1e290:
        return None
    expected = Expected((slope * (1 + element % 3),), "mpmath", ("reverse",), ((0, element, False),))
    answer = runner.evaluate(
        case, f"{_DEFINITIONS}\n__answer__ = float({gradient.derivative(expected.order, expected.moves, 0)})"
    )
    if answer is None or math.isclose(float(answer), expected.values[0].real, rel_tol=_TOLERANCE):
        return None
    return _mismatch(case, expected, float(answer), 0, 0.0)


def takes(case: Case, _: SideRunner) -> bool:
    """Whether a case has an element to move, and no input that is too large or is not finite."""
    dense = (one for one in render.inputs(case).values() if one.form not in ("sparse", "ragged"))
    moved = [one for one in dense if one.dtype in _DOUBLES and one.size]
    numbers = (complex(item) for one in moved for item in one.values if not isinstance(item, bytes))
    return bool(moved) and all(math.hypot(number.real, number.imag) < _LARGEST for number in numbers)


def rules_out(target: Target, runner: SideRunner) -> Reason | None:
    """An op has a gradient only if one is registered, and its output can be float64. A function must be tried."""
    if target.op and target.outputs and target.outputs[0] not in ("", *_DOUBLES):
        return Reason.NOT_DIFFERENTIABLE
    is_missing = (
        target.op and runner.look_up(f"{_IMPORT}\n__answer__ = gradients.is_registered({target.op!r})") == "false"
    )
    return Reason.NO_GRADIENT if is_missing else None


def _most_forward(case: Case, is_searching: bool) -> int:
    """How often forward mode may stand in one derivative."""
    if not case.calls[0].api.startswith("tf."):
        return 1  # A fault in the nesting of forward mode is TensorFlow's, and not that of the user's function.
    # Forward mode is slow, and is derived from the reverse rules, so a search leaves it out of most cases.
    return 2 if not is_searching or zlib.crc32(repr(case).encode()) < WEIGHTS.forward_mode * 2**32 else 0


def _check(case: Case, runner: SideRunner) -> Comparison:
    code = f"{_DEFINITIONS}\n{_IMPORT}\n"
    code += f"__answer__ = gradients.check(globals(), {_most_forward(case, runner.is_searching)})"
    if (text := runner.evaluate(case, code)) is None:
        return Skipped(Reason.NO_ANSWER)
    found = json.loads(text)
    if isinstance(found, str):
        return Skipped(Reason(found))
    if found is None:
        name = references.precise_name(case.calls[0].api)
        return (_in_a_tail(case, runner, name) if name else None) or Agrees()
    if runner.evaluate(case, code) != text:
        return Skipped(Reason.UNSTEADY)
    expected = Expected(
        (found["expected"],), "a central difference", tuple(found["order"]), tuple(map(tuple, found["moves"]))
    )
    return _mismatch(case, expected, found["actual"], found["output"], 30 * found["error"] + 1e-7)


def compare(case: Case, answer: Answer, runner: SideRunner) -> Comparison:
    if isinstance(answer, str):
        return Skipped(Reason.RAISES)
    found = _check(case, runner)
    return preconditions.excused(case, found, runner.examiner.docs) if isinstance(found, Mismatch) else found
