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
    if _overflows_a_cast(call):
        return "a float does not fit the integer dtype"
    return preconditions.broken(call, 0, docs.get(call.api, ""))


def excuse(case: Case, runs: list[programs.Values], docs: Mapping[str, str]) -> str:
    """The precondition that some call of a program breaks with the values of one of these runs, or ""."""
    calls = {programs.substituted(one.call, values): None for values in runs for one in programs.statements_of(case)}
    return next(filter(None, (why_not(call, docs) for call in calls)), "")
