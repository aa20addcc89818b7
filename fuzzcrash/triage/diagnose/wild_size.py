"""Tell a refused allocation that the arguments asked for from one that is the symptom of another fault."""

import math
from collections.abc import Iterator

from fuzzcrash.case.model import Case, Const, Container, DeepList, Ref, Tensor, Value
from fuzzcrash.case.traits import waits_by_design
from fuzzcrash.sandbox.out_of_memory import died_of_a_refusal, largest_refusal, refused_an_address
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.triage.finding import subjects

# A smaller request may be an ordinary buffer that met a tight cap.
_SMALLEST_WILD = 1 << 30
# Bits for the size of an element, and for a factor that a kernel or a default adds.
_BITS_OF_AN_ELEMENT = 16
_BITS_OF_MUCH = 24
_WIDEST_SHIFT = 64


def _bits(number: complex) -> float:
    """The logarithm of the factor that a number may add to a size. A small step makes as much as a large limit."""
    size = max(abs(number.real), abs(number.imag))
    if number != number:
        return math.inf
    return abs(math.log2(size)) if size else 0.0


def _bits_of_a_value(value: Value) -> float:
    if isinstance(value, Tensor):
        numbers = [_bits(one) for one in value.values if not isinstance(one, bytes)]
        repeats = max(value.size, 1) / len(value.values)
        return sum(map(_bits, value.shape)) + (sum(numbers) * repeats if any(numbers) else 0)
    if isinstance(value, Const):
        return _bits(value.value) if isinstance(value.value, int | float | complex) else 0.0
    if isinstance(value, DeepList):
        return _bits(value.depth)
    return _bits(len(value.items)) if isinstance(value, Container) else 0.0


def _values(case: Case) -> Iterator[Value]:
    return (value for part in (*case.before, case) for value in part.values())


def _lone(value: Value) -> tuple[object, ...]:
    """The one element of a scalar, or nothing."""
    if isinstance(value, Const):
        return (value.value,)
    return value.values if isinstance(value, Tensor) and value.size == 1 else ()


def _elements(value: Value) -> tuple[object, ...]:
    return value.values if isinstance(value, Tensor) else _lone(value)


def _hides_its_numbers(value: Value) -> bool:
    """Whether a value may hold any size, as encoded data, text with digits and the result of an earlier call may."""
    items = _elements(value)
    has_data = any(isinstance(item, bytes) and len(item) > 1 for item in items)
    has_digits = any(isinstance(item, str) and any(map(str.isdigit, item)) for item in items)
    return has_data or has_digits or isinstance(value, Ref)


def most_bits_asked(case: Case) -> float:
    """The logarithm of the most bytes that a case could be asking for. It errs upwards, and may be infinite."""
    values = list(_values(case))
    if not subjects.of_case(case).names_its_ops or waits_by_design(case) or any(map(_hides_its_numbers, values)):
        return math.inf
    shifts = [one for value in values for one in _lone(value) if isinstance(one, int) and 0 < one <= _WIDEST_SHIFT]
    # Each number may count twice, as the side of a square does, and one may be a number of bits.
    return _BITS_OF_AN_ELEMENT + 2 * sum(map(_bits_of_a_value, values)) + max(shifts, default=0)


def numbers_ask_for_much(case: Case) -> bool:
    """Whether one of its numbers could exhaust memory, whatever its strings hold."""
    numbers = (one for value in _values(case) for one in _elements(value))
    return any(isinstance(one, int) and one.bit_length() > _BITS_OF_MUCH for one in numbers)


def evidence(outcome: Outcome, case: Case | None) -> str:
    """What shows that no argument asked for the size that a process died of, or "". `case` is None for a script."""
    if not died_of_a_refusal(outcome.signal, outcome.text):
        return ""
    if refused_an_address(outcome.text):
        return "a memory address was taken for the size of a block"
    size = largest_refusal(outcome.text)
    if case and size >= _SMALLEST_WILD and math.log2(size) > most_bits_asked(case):
        return f"a request for {size:,} bytes failed, and no argument asks for so much"
    return ""
