"""Budgets in processor time, so that a job gets as far on a busy machine as on an idle one."""

import math
import os
import time
from dataclasses import dataclass, field

_charged = 0.0


def charge(seconds: float) -> None:
    """Count the time of a sandboxed child as this process's. The child is the fork server's, so Linux does not."""
    global _charged
    _charged += seconds


def processor_time() -> float:
    """The seconds that this process has used, with its interpreters and its sandboxed children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system + _charged


def processor_time_of(pid: int) -> float:
    """The seconds that another process has used, or 0 if it is gone. The number is that of clock_getcpuclockid."""
    try:
        return time.clock_gettime(~pid << 3 | 2)
    except OSError:
        return 0.0


@dataclass(frozen=True)
class Budget:
    """Processor seconds, which count from when it is made."""

    seconds: float = math.inf
    deadline: float = math.inf
    """A time on the monotonic clock at which it ends anyway, as a run does."""
    _start: float = field(default_factory=processor_time, init=False)

    @property
    def left(self) -> float:
        return min(self.seconds - (processor_time() - self._start), self.deadline - time.monotonic())

    def afresh(self) -> "Budget":
        """The same seconds, counted from now."""
        return Budget(self.seconds, self.deadline)

    @property
    def is_spent(self) -> bool:
        return self.left <= 0
