"""Valid calls from the installed wheel itself: the examples in its docstrings, and the gradients of its ops."""

import contextlib
import doctest
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from fuzzcrash.case import dtypes, render
from fuzzcrash.case.model import Case, Tensor, Value
from fuzzcrash.case.safe_strings import strings_are_harmless
from fuzzcrash.generate.valid.recording import Recording, record
from fuzzcrash.sandbox.runner import Limits, Sandbox

_LIMITS = Limits(timeout=3.0, memory=1 << 30)
_MOST_PARTS, _MOST_ELEMENTS, _MOST_CALLS = 80, 4096, 5
_MOST_OF_ONE_API = 6


def _statements(doc: str) -> list[str]:
    blocks = [textwrap.dedent(block) for block in re.findall(r"```(?:python)?\n(.*?)```", doc, re.DOTALL)]
    with contextlib.suppress(ValueError):
        blocks += [example.source for example in doctest.DocTestParser().get_examples(doc)]
    # Training is slow, and reaches no op that a gradient does not.
    return [block for block in blocks if not re.search(r">>>|\.fit\(", block)]


def _fewer_values(value: Value) -> Value:
    """The tensor with only its first values, and floats cut short. Examples use random data, and a little will do."""
    if isinstance(value, Tensor) and value.dtype in dtypes.FLOATS:
        return value.change(
            values=[float(f"{item!s:.6}") if "e" not in str(item) else item for item in value.values[:16]]
        )
    return value.change(values=value.values[:64]) if isinstance(value, Tensor) else value


def _is_small(case: Case) -> bool:
    parts = list(case.values())
    small = all(part.size <= _MOST_ELEMENTS for part in parts if isinstance(part, Tensor))
    return small and len(parts) <= _MOST_PARTS and len(case.calls) <= _MOST_CALLS


def runs_something(case: Case) -> bool:
    """Whether a case runs a kernel. A layer that is only built does not, nor does a dataset that is never read."""
    last = case.calls[-1].api
    return "tf.keras.Input" not in case.apis() and not re.search(r"\.layers\.[A-Z]|\.data\.experimental\.", last)


def _cases(recording: Recording) -> list[Case]:
    found: dict[str, dict[str, Case]] = {}
    for number, call in recording.calls.items():
        alike = found.setdefault(call["api"], {})
        if number in recording.raised or call.get("implied") or len(alike) >= _MOST_OF_ONE_API:
            continue
        if (case := recording.case(number)) and _is_small(case) and strings_are_harmless(case):
            case = case.with_calls(one.map(_fewer_values) for one in case.calls)
            if runs_something(case):
                alike[repr(case)] = case
    return [case for alike in found.values() for case in alike.values()]


def from_documentation(sandbox: Sandbox, doc: str) -> list[Case]:
    """The calls that a docstring's examples make, and the ops that those reach. None has been run as a case yet."""
    statements = _statements(doc)
    return _cases(record(replace(sandbox, limits=_LIMITS), statements, examples=True)) if statements else []


def from_gradients(sandbox: Sandbox, cases: Sequence[Case]) -> list[Case]:
    """The ops that these calls and their gradients reach."""
    sources = [render.body(case) for case in cases]
    return _cases(record(replace(sandbox, limits=_LIMITS), sources, examples=True, gradients=True))
