"""Give each test of a suite its own time limit, and note which one is running.

This module is also a pytest plugin that is imported early, and so needs this marker: PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

import json
import os
import time
import unittest
from typing import Any, Callable, Collection

_PLUGINS = "PYTEST_PLUGINS"


class Clock:
    """Passes on a script's notes until the time is up, and then ends it. Each test that starts gets the time anew."""

    def __init__(self, note: Callable[[str], None], seconds: float, done: Collection[str]) -> None:
        self._note, self._seconds, self._first = note, seconds, os.getpid()
        self._deadline = time.monotonic() + seconds
        self.done = set(done)
        """The tests that an earlier process has started, which are left out."""
        self.under_pytest = False

    def note(self, text: str) -> None:
        # Each note restarts the controller's clock, so a test that calls for ever would never be stopped.
        if time.monotonic() < self._deadline:
            self._note(text)
        elif os.getpid() == self._first:
            self._note(json.dumps({"out_of_time": True}))
            os._exit(0)

    def begin(self, test: str) -> None:
        """Restart the time for a test, or with "" for the code that runs between tests."""
        self._deadline = time.monotonic() + self._seconds
        self._note(json.dumps({"test": test}))


_clock: Clock


def start(clock: Clock) -> None:
    """Make unittest and pytest tell this clock when each test starts and ends, however they are run."""
    global _clock
    _clock, run = clock, unittest.TestCase.run

    def run_on_the_clock(test: unittest.TestCase, result: Any = None) -> Any:
        if clock.under_pytest:
            return run(test, result)
        if test.id() in clock.done:
            return result
        clock.begin(test.id())
        try:
            return run(test, result)
        finally:
            clock.begin("")

    setattr(unittest.TestCase, "run", run_on_the_clock)  # noqa: B010
    os.environ[_PLUGINS] = ",".join(filter(None, [os.environ.get(_PLUGINS), __name__]))


def pytest_configure() -> None:
    _clock.under_pytest = True
    # A pytest that a test starts could not import this module.
    os.environ[_PLUGINS] = ",".join(name for name in os.environ.get(_PLUGINS, "").split(",") if name != __name__)


def _name(node: str) -> str:
    """A test's id without its folders, which pytest counts from a root of its own choice."""
    file, separator, test = node.partition("::")
    return os.path.basename(file) + separator + test


def pytest_collection_modifyitems(items: list[Any]) -> None:
    items[:] = [item for item in items if _name(item.nodeid) not in _clock.done]


def pytest_runtest_logstart(nodeid: str) -> None:
    _clock.begin(_name(nodeid))


def pytest_runtest_logfinish() -> None:
    _clock.begin("")
