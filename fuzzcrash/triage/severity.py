"""The class and severity of a failure. The rules are data, the first match wins, and each gives its evidence."""

from collections.abc import Callable
from typing import NamedTuple

from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage.crash_log import Fault

SEVERITIES = ("high", "medium", "low", "none")
_NULL_PAGES_END = 1 << 16
_STACK_REACH = 1 << 16
_ALLOCATOR = (
    "malloc",
    "free",
    "cfree",
    "realloc",
    "calloc",
    "memalign",
    "aligned_alloc",
    "__libc_malloc",
    "__libc_free",
)


class Failure(NamedTuple):
    ending: Ending
    signal: str | None
    fault: Fault


class ClassRule(NamedTuple):
    category: str
    severity: str
    applies: Callable[[Failure], object]
    evidence: Callable[[Fault], str]


def _verb(fault: Fault) -> str:
    return {"unknown": "access", "execute": "jump"}.get(fault.access, fault.access)


def _in_freed_block(failure: Failure) -> bool:
    block = failure.fault.block
    return bool(block and block.freed and 0 <= block.offset < block.size)


def _beside_block(failure: Failure) -> bool:
    return bool(failure.fault.block and not failure.fault.block.freed and failure.fault.found_late != "bad free")


def _block_evidence(fault: Fault) -> str:
    assert fault.block
    size, offset, freed = fault.block
    if freed:
        return f"{'second free' if fault.found_late else _verb(fault)} {offset} bytes into a freed {size}-byte block"
    where = f"{-offset} bytes before" if offset < 0 else f"{offset - size} bytes past"
    spoken = f"{size:,}".partition(",")[0]
    return f"{_verb(fault)} {where} {'an' if spoken[0] == '8' or spoken in ('11', '18') else 'a'} {size}-byte block"


def _heap_is_damaged(failure: Failure) -> bool:
    fault = failure.fault
    inside = [frame.function for frame in fault.frames[:4] if frame.library.startswith("libc.")]
    died_there = failure.signal == "SIGSEGV" and not fault.guessed and any(name in _ALLOCATOR for name in inside)
    return fault.source == "heap" or fault.found_late == "bad free" or died_there


def _address_evidence(fault: Fault) -> str:
    if fault.address is None:
        return "access to an address that cannot exist" if fault.stack else "no address was recorded"
    return (
        f"{_verb(fault)} at address {fault.address:#x}"
        if fault.address < _NULL_PAGES_END
        else f"{_verb(fault)} at a wild address"
    )


def _segfault(failure: Failure) -> bool:
    return failure.signal in ("SIGSEGV", "SIGBUS")


def _near(failure: Failure, place: int, reach: int) -> bool:
    return _segfault(failure) and failure.fault.address is not None and abs(failure.fault.address - place) < reach


def _escaped_to_python(failure: Failure) -> bool:
    """pybind11 faults as it turns a kernel's exception into a Python one, because it does not hold the GIL."""
    return any("translate_exception" in frame.function for frame in failure.fault.frames[:5])


def _words(fault: Fault) -> str:
    return fault.words


RULES = (
    ClassRule("hang", "low", lambda f: f.ending is Ending.HUNG, lambda _: "a small input ran past the time limit"),
    ClassRule("out-of-memory", "none", lambda f: f.ending is Ending.OUT_OF_MEMORY, lambda _: "died for want of memory"),
    ClassRule("gpu-fault", "medium", lambda f: f.fault.source == "cuda", _words),
    ClassRule("use-after-free", "high", _in_freed_block, _block_evidence),
    ClassRule("out-of-bounds-write", "high", lambda f: _beside_block(f) and f.fault.access == "write", _block_evidence),
    ClassRule("out-of-bounds-read", "medium", _beside_block, _block_evidence),
    ClassRule(
        "stack-overflow",
        "low",
        lambda f: _near(f, f.fault.stack, _STACK_REACH) and f.fault.stack,
        lambda _: "fault at the end of the stack",
    ),
    ClassRule("heap-corruption", "high", _heap_is_damaged, lambda fault: fault.words or "fault inside the allocator"),
    ClassRule("uncaught-exception", "low", _escaped_to_python, lambda _: "a C++ exception escaped from the kernel"),
    ClassRule("null-dereference", "low", lambda f: _near(f, 0, _NULL_PAGES_END), _address_evidence),
    ClassRule(
        "wild-address", "high", lambda f: _segfault(f) and f.fault.access in ("write", "execute"), _address_evidence
    ),
    ClassRule("wild-address", "medium", _segfault, _address_evidence),
    ClassRule(
        "division-fault", "low", lambda f: f.signal == "SIGFPE", lambda _: "integer division by zero, or overflow"
    ),
    ClassRule("failed-check", "low", lambda f: f.fault.source == "check", _words),
    ClassRule("uncaught-exception", "low", lambda f: f.fault.source == "exception", _words),
    ClassRule("exit", "low", lambda f: f.fault.exit_status is not None, lambda f: f"exits with status {f.exit_status}"),
    ClassRule("abort", "low", lambda _: True, lambda fault: fault.words or "no message"),
)

LAYOUT_DEPENDENT = ("out-of-bounds-write", "use-after-free", "heap-corruption", "out-of-bounds-read")
"""Whether these kill plain TensorFlow depends on what lies next to the block."""
MEMORY_ERRORS = (*LAYOUT_DEPENDENT, "wild-address", "gpu-fault")
_MISMATCHES = ("wrong-shape", "wrong-values", "uninitialised")


def classify(failure: Failure) -> ClassRule:
    return next(rule for rule in RULES if rule.applies(failure))


def rank(severity: str, category: str) -> tuple[int, int]:
    """Sorts the most serious first. Within a severity, the class that says more comes first."""
    return SEVERITIES.index(severity), (*MEMORY_ERRORS, *_MISMATCHES, category).index(category)
