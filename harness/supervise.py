"""Watch over a script's processes. A crash in any of them counts as the script's, and none of them outlives it."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import signal
import time
from typing import NoReturn

from . import contain

_SIGNALS = {signal.SIGCHLD, signal.SIGTERM}
_TICK = 0.2
IN_A_CHILD = b"\nfuzzcrash: the process that died is one that the script started\n"
_SECONDS_TO_REPORT = 2.0
_LONGEST_READ = 1 << 20
_FAULTS = {
    b"Segmentation fault": signal.SIGSEGV,
    b"Bus error": signal.SIGBUS,
    b"Aborted": signal.SIGABRT,
    b"Floating point exception": signal.SIGFPE,
    b"Floating-point exception": signal.SIGFPE,
    b"Illegal instruction": signal.SIGILL,
}
# What the shim or faulthandler writes, from any process that shares the log.
_DEATH = re.compile(rb"^fuzzcrash: signal (\d+) code|Fatal Python error: (%s)\n\n" % b"|".join(_FAULTS), re.MULTILINE)


def _children() -> list[int]:
    found = []
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError), open(path, "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.split("/")[2]))
    return found


def _end_descendants() -> None:
    """Kill every descendant. This process adopts the children of each one that dies, so it repeats until none is left.

    Only its own children are killed, and their ids cannot be reused until it has reaped them.
    """
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)
            for pid in _children():
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _signal_in_the_log() -> int:
    size = os.fstat(2).st_size
    death = _DEATH.search(os.pread(2, _LONGEST_READ, max(0, size - _LONGEST_READ)))
    return 0 if death is None else int(death[1] or _FAULTS[death[2]])


def _status(script: int) -> int:
    """Wait for the script's exit status. A negative one is the signal that killed it, or a process that it started."""
    death, deadline = 0, float("inf")
    # A pool whose worker has died waits for ever, so the script gets only the time to finish the report.
    while time.monotonic() < deadline:
        woken = signal.sigtimedwait(_SIGNALS, _TICK)
        if woken and woken.si_signo == signal.SIGTERM:
            return -signal.SIGKILL
        pid, status = os.waitpid(script, os.WNOHANG)
        death = death or _signal_in_the_log()
        if pid:
            if death and not os.WTERMSIG(status):
                os.write(2, IN_A_CHILD)
            return -(death or os.WTERMSIG(status)) or os.WEXITSTATUS(status)
        if death:
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_REPORT)
    os.write(2, IN_A_CHILD)
    return -death


def _end_with(status: int) -> NoReturn:
    """Exit with this status, or die of the signal if it is negative."""
    if status < 0:
        contain.default_action(-status)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.kill(os.getpid(), -status)
    os._exit(status & 0xFF)


def fork_supervised(parent: int) -> int:
    """Fork, and return only in the new process, with the id of the old one.

    The old process stays behind as the supervisor, and ends in the same way as the new one does. SIGTERM, or the end of
    `parent`, ends them all.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    contain.adopt_orphans()
    contain.die_with_parent(parent, signal.SIGTERM)
    supervisor, script = os.getpid(), os.fork()
    if not script:
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        contain.die_with_parent(supervisor)
        return supervisor
    try:
        status = _status(script)
    finally:
        _end_descendants()
    _end_with(status)
