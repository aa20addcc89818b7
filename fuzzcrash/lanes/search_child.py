"""The long-lived child in which a lane runs its cases. It is replaced when it dies, or has grown old."""

from collections import deque
from dataclasses import replace

from fuzzcrash.case import render, wire
from fuzzcrash.case.model import Case, Mode
from fuzzcrash.lanes.slice import COSTS, ChildConfig, Slice, SliceResult
from fuzzcrash.native.coverage import Coverage
from fuzzcrash.sandbox.child import Child, Options
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.sandbox.runner import Sandbox

_COST_OF_A_CHILD = 250
# Processor seconds after which the search gives a call up. Only a call that should be quick is then tried in full.
_TIMEOUT = {Mode.EAGER: 0.25, Mode.SESSION: 0.5, Mode.GRAPH: 0.8, Mode.XLA: 1.5}
_SEARCH_MEMORY, _SEARCH_TENSOR = 768 << 20, 8 << 20
_RECENT = 96
_CALLS_IN_A_LIFE, _LEAK_OF_A_LIFE = 20_000, 256 << 20
# cuDNN tunes itself for each new shape, and the time is the clock's.
_GPU_TIMEOUT = 3.0


class SearchChild:
    def __init__(self, sandbox: Sandbox, coverage: Coverage | None) -> None:
        self._sandbox, self._coverage = sandbox, coverage
        self._child: Child | None = None
        self._config = ChildConfig()
        self._age = 0
        self.recent: deque[Case] = deque(maxlen=_RECENT)
        """The last cases of the latest child. Any of them may have caused its death."""

    def close(self) -> None:
        if self._child:
            self._child.close()

    def start_slice(self, work: Slice) -> None:
        """End the child unless the slice can use it. A counted slice must not depend on what ran before it."""
        worn = self._age > _CALLS_IN_A_LIFE or (self._child and self._child.is_bloated(_LEAK_OF_A_LIFE))
        if work.seconds is None or self._config != work.config or worn:
            self.close()

    def _live_child(self, work: Slice) -> Child:
        if not (self._child and self._child.alive):
            sandbox = self._sandbox
            onednn, guard, direct, gpu = self._config = work.config
            options = Options(min(sandbox.limits.memory, _SEARCH_MEMORY), guard, largest=_SEARCH_TENSOR, direct=direct)
            options = replace(options, cover=self._coverage.cover) if self._coverage and not gpu else options
            self._child, self._age = sandbox.child(onednn, options, gpu), 0
            self.recent.clear()
        self._child.owner = work.owner
        return self._child

    def run(self, work: Slice, cases: list[Case], result: SliceResult) -> list[Outcome]:
        """Run cases up to the first that fails."""
        if work.isolate:
            self.close()
            cases = cases[:1]
        child = self._live_child(work)
        # A new child starts the runtime in its first call, and Keras does much work in Python.
        timeout = _TIMEOUT[work.mode] * (2 if work.target.kind == "layer" else 1) + (0 if self._age else 0.5)
        timeout = min(timeout + _GPU_TIMEOUT * work.config.gpu, self._sandbox.limits.timeout)
        gpu = work.config.gpu
        sources = [(None if gpu else wire.plain_call(case)) or render.fast_body(case, gpu) for case in cases]
        outcomes = child.run(sources, timeout, cpu_clock=True, forget=not result.calls)
        self._age += len(outcomes) * COSTS[work.mode]
        self.recent.extend(cases[: len(outcomes)])
        result.calls += len(outcomes)
        result.cost += len(outcomes) * COSTS[work.mode] + _COST_OF_A_CHILD * (work.isolate or not child.alive)
        return outcomes
