"""Whether each call of a program has only one right answer."""

import re
from collections.abc import Mapping

from fuzzcrash.case import dtypes, programs
from fuzzcrash.case.model import GRADIENT_OF, STEPS, Call, Case, DType, Local, Statement, Tensor
from fuzzcrash.compare import preconditions


def _overflows_a_cast(call: Call) -> bool:
    """C++ leaves it open what a float becomes in an integer that cannot hold it."""
    ranges = [dtypes.INTEGER_RANGES.get(value.name) for _, value in call.args if isinstance(value, DType)]
    tensors = [value for _, value in call.args if isinstance(value, Tensor)] if "cast" in call.api.lower() else []
    floats = [item.real for one in tensors for item in one.values if isinstance(item, float | complex)]
    return any(not low <= number <= high for low, high in filter(None, ranges) for number in floats)


def _pools_a_tie(statement: Statement) -> bool:
    """Whether a statement takes the largest element of each window, from a tensor that is not known to have no ties."""
    first = next((value for _, value in statement.call.args if isinstance(value, Tensor | Local)), None)
    is_distinct = isinstance(first, Tensor) and len(set(first.listed())) == first.size
    return bool(re.search(r"(?i)max_?pool|dilation|erosion", statement.call.api)) and not is_distinct


def _is_on_a_branch_cut(call: Call) -> bool:
    """Whether a call takes the angle of a number whose imaginary part is a zero, which an optimizer may negate."""
    tensors = [value for _, value in call.args if isinstance(value, Tensor)] if "angle" in call.api.lower() else []
    return any(isinstance(z, complex) and z.real <= 0 and not z.imag for one in tensors for z in one.values)


def why_not(call: Call, docs: Mapping[str, str]) -> str:
    """The precondition that a call breaks, or "". Its operands must be tensors, and not names."""
    if isinstance(rows := call.get("elems"), Tensor) and not rows.size:
        return "eager mode cannot know the shape of no rows"
    if call.api == GRADIENT_OF and any(map(_pools_a_tie, programs.blocks_in(call)[0].statements)):
        return "any of several equal elements may get the gradient"
    if call.api in STEPS or programs.blocks_in(call):
        return ""
    if preconditions.is_random([call.api]):
        return "it draws random numbers"
    if call.api.endswith("ElementShape"):
        return "a compiler may know a list's shape better than eager mode"
    if _is_on_a_branch_cut(call):
        return "the sign of a zero decides its angle"
    if _overflows_a_cast(call):
        return "a float does not fit the integer dtype"
    return preconditions.broken(call, 0, docs.get(call.api, ""))


def _meaningless_output(case: Case, docs: Mapping[str, str]) -> str:
    """Why some result that a program uses may hold anything, or ""."""
    made = {one.number: one.call for one in programs.statements_of(case)}
    outputs = [one for one in programs.outputs_of(case) if isinstance(one, Local)]
    used = [*outputs, *(local for call in made.values() for local in programs.operands(call))]
    parts = [(made[one.number], one.part) for one in used if one.number in made and isinstance(one.part, int)]
    return next(
        filter(None, (preconditions.means_nothing(call, part, docs.get(call.api, "")) for call, part in parts)), ""
    )


def excuse(case: Case, runs: list[programs.Values], docs: Mapping[str, str]) -> str:
    """The precondition that some call of a program breaks with the values of one of these runs, or ""."""
    calls = {programs.substituted(one.call, values): None for values in runs for one in programs.statements_of(case)}
    return next(filter(None, (why_not(call, docs) for call in calls)), "") or _meaningless_output(case, docs)
