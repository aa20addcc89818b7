"""Let a child survive a fault, by running cases on a thread that the fault stops for good. A new thread goes on.

A guard page or a failed CHECK stops a kernel before it has done harm, so an experiment that crashes needs no new fork.
The stopped thread may still hold a lock. So no verdict rests on this alone: a fresh fork confirms each result.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
import traceback
from typing import Any, Callable, Dict

from . import native_calls, protocol

Run = Callable[[Any, Dict[str, Any]], bytes]
"""Runs one source with some global names, and returns its line for the board."""
_NO_FAULT = 0


class Survivor:
    def __init__(self, run: Run, faults: int) -> None:
        """The child survives this many `faults`. It dies of the next, and of any on a thread that holds the GIL."""
        self._run = run
        self._start_thread(faults)

    def _start_thread(self, faults: int) -> None:
        # Each thread has its own pipe and queue, because one that was only waiting for the faulting thread may wake.
        self._faults, (self._endings, ending) = faults, os.pipe()
        self._cases: queue.SimpleQueue[tuple[Any, dict[str, Any]]] = queue.SimpleQueue()
        self._lines: list[bytes] = []
        native_calls.survive_faults(faults, ending)
        self._thread = threading.Thread(target=self._serve, args=(self._cases, self._lines, ending), daemon=True)
        self._thread.start()

    def _serve(self, cases: queue.SimpleQueue[tuple[Any, dict[str, Any]]], lines: list[bytes], ending: int) -> None:
        while True:
            lines.append(self._run(*cases.get()))
            os.write(ending, bytes([_NO_FAULT]))

    def _log_the_stack(self) -> None:
        """Write the case's Python frames as faulthandler would, since they name the op that was running."""
        frames = traceback.walk_stack(sys._current_frames()[self._thread.ident or 0])
        lines = [f'  File "{one.f_code.co_filename}", line {line} in {one.f_code.co_name}\n' for one, line in frames]
        os.write(2, "".join(["Current thread (most recent call first):\n", *lines]).encode(errors="replace"))

    def run(self, source: Any, names: dict[str, Any]) -> bytes:
        self._cases.put((source, names))
        (signal,) = os.read(self._endings, 1)
        if signal == _NO_FAULT:
            return self._lines.pop()
        self._log_the_stack()
        self._start_thread(self._faults - 1)
        return b"%s%d" % (protocol.FAULTED, signal)
