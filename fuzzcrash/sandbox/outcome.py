"""How a case ended."""

import re
import signal
from enum import Enum
from typing import NamedTuple

# No machine has this much memory, so a refusal of more is not the doing of our own cap.
_IMPOSSIBLE_ALLOCATION = 1 << 42
_OUT_OF_MEMORY = re.compile(
    r"std::bad_alloc|out of memory|Cannot allocate memory|cannot allocate memory|Allocation failed"
    r"|creation via pthread_create\(\) failed|Unable to allocate section memory"
)


class Ending(Enum):
    RETURNED = "returned"
    RAISED = "raised"
    CRASHED = "crash"
    HUNG = "hang"
    OUT_OF_MEMORY = "oom"


class Outcome(NamedTuple):
    ending: Ending
    text: str = ""
    """The answer, the exception, or what the process wrote to standard error during the case."""
    signal: str | None = None
    blocked: bool = False
    """A hang in which every thread was asleep."""
    fresh: int = 0
    """The blocks that it was the first to reach."""

    @property
    def failed(self) -> bool:
        """An ordinary exception is not a failure."""
        return self.ending not in (Ending.RETURNED, Ending.RAISED)


def of_death(status: int, log: str) -> Outcome:
    """The outcome of a process that ended during a case. A negative status is a signal."""
    if status >= 0:
        return Outcome(Ending.CRASHED, f"{log}\nfuzzcrash: exit status {status}\n")
    name = signal.Signals(-status).name if -status in signal.valid_signals() and -status < signal.SIGRTMIN else None
    refused = [int(size) for size in re.findall(r"^fuzzcrash: refused (\d+)", log, re.MULTILINE)]
    refused += [0] if "fuzzcrash: signal" not in log and "OOM when allocating" in log else []
    capped = any(size < _IMPOSSIBLE_ALLOCATION for size in refused)
    # An access beside a guarded block is a memory error, whatever was refused before it.
    starved = (capped or _OUT_OF_MEMORY.search(log)) and "\nfuzzcrash: block size" not in log
    if name == "SIGKILL" or starved:
        return Outcome(Ending.OUT_OF_MEMORY, log, name)
    return Outcome(Ending.CRASHED, log, name)
