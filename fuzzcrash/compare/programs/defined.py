"""Whether each call of a program has only one right answer."""

from collections.abc import Mapping

from fuzzcrash.case import dtypes, programs
from fuzzcrash.case.model import STEPS, Call, Case, DType, Tensor
from fuzzcrash.compare import preconditions


def _overflows_a_cast(call: Call) -> bool:
    """C++ leaves it open what a float becomes in an integer that cannot hold it."""
    ranges = [dtypes.INTEGER_RANGES.get(value.name) for _, value in call.args if isinstance(value, DType)]
    tensors = [value for _, value in call.args if isinstance(value, Tensor)] if "cast" in call.api.lower() else []
    floats = [item.real for one in tensors for item in one.values if isinstance(item, float | complex)]
    return any(not low <= number <= high for low, high in filter(None, ranges) for number in floats)


def why_not(call: Call, docs: Mapping[str, str]) -> str:
    """The precondition that a call breaks, or "". Its operands must be tensors, and not names."""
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
