"""When a child may outlive a fault, and when it must go although it has. See `harness/survive.py`."""

from fuzzcrash.case.config import RunConfig
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.triage.diagnose.crash_log import FoundLate, Speaker, parse


def can_survive(sandbox: Sandbox, config: RunConfig) -> bool:
    """Several threads may fault at once, and a pool or a GPU keeps the damage."""
    config = config.of_its_child()
    return bool(sandbox.environment.shim()) and config == RunConfig(onednn=config.onednn, guard=config.guard)


def may_have_done_harm(failure: Outcome) -> bool:
    """Whether a fault may have come after a write to memory that later cases use."""
    fault = parse(failure.text)
    is_in_the_allocator = fault.source is Speaker.HEAP or fault.found_late is FoundLate.BAD_FREE
    is_wild = failure.signal in ("SIGSEGV", "SIGBUS") and fault.access != "read" and not fault.block
    return failure.ending is not Ending.CRASHED or is_in_the_allocator or is_wild
