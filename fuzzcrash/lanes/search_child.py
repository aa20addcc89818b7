"""The long-lived children in which a lane runs its cases. One is replaced when it dies, or has grown old."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fuzzcrash.case import render, wire
from fuzzcrash.case.model import SEVERAL_THREADS, Case, Mode
from fuzzcrash.case.traits import traces_eagerly
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.lanes.slice import CONFIGS_OF_A_MODEL, COSTS, ChildConfig, Slice, SliceResult
from fuzzcrash.native.coverage import Coverage
from fuzzcrash.sandbox.child import Child, Options
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.runner import Sandbox

_COST_OF_A_CHILD = 250
# Processor seconds after which the search gives a call up. Only a call that should be quick is then tried in full.
_TIMEOUT = {Mode.EAGER: 0.25, Mode.SESSION: 0.5, Mode.GRAPH: 0.8, Mode.XLA: 1.5}
_SEARCH_MEMORY, _SEARCH_TENSOR = 768 << 20, 8 << 20
_MODEL_TENSOR = 32 << 20
_SLOWER_THAN_USUAL = 10
_RECENT = 2048
# Each setting needs a child of its own. A few are kept, so that a change of setting seldom costs a fork.
_MOST_KEPT = 3
_CALLS_IN_A_LIFE, _LEAK_OF_A_LIFE = 20_000, 256 << 20
# cuDNN tunes itself for each new shape, and the time is the clock's.
_GPU_TIMEOUT = 3.0


@dataclass
class _Life:
    child: Child
    serves: bool
    """Whether it has loaded the model."""
    paces: dict[str, float] = field(default_factory=dict)
    """For each signature, the seconds for an accepted call in the last batch that had one."""
    age: int = 0
    recent: deque[Case] = field(default_factory=lambda: deque(maxlen=_RECENT))


class SearchChild:
    def __init__(self, sandbox: Sandbox, coverage: Coverage | None) -> None:
        self._sandbox, self._coverage = sandbox, coverage
        self._is_real = not sandbox.is_dry
        """Whether a GPU, if the lane has one, is a real one."""
        self._model_tensor = _MODEL_TENSOR
        self._lives: dict[ChildConfig, _Life] = {}
        """The one that was used last comes last."""
        self.recent: deque[Case] = deque()
        """The last cases of the latest child. Any of them may have caused its death."""

    def close(self) -> None:
        while self._lives:
            self._lives.popitem()[1].child.close()

    def start_slice(self, work: Slice) -> None:
        """End the children that are of no more use. A counted slice must not depend on what ran before it."""
        life = self._lives.pop(work.config, None)
        kept = len(CONFIGS_OF_A_MODEL) if work.target.entry else _MOST_KEPT
        # An idle child of a GPU would hold its share of the memory there.
        for config in list(self._lives):
            if work.seconds is None or (config.gpu and self._is_real) or len(self._lives) >= kept:
                self._lives.pop(config).child.close()
        if life:
            self._lives[work.config] = life
            if work.seconds is None or life.age > _CALLS_IN_A_LIFE or life.child.is_bloated(_LEAK_OF_A_LIFE):
                life.child.close()

    def _make_room(self, outcomes: list[Outcome]) -> None:
        """Tensors are capped so that a huge size costs no time. A model whose ordinary calls need more gets more."""
        refused = sum(one.text.startswith("ResourceExhaustedError") for one in outcomes)
        needs_more = 2 * refused > len(outcomes) and not any(one.ending is Ending.RETURNED for one in outcomes)
        if needs_more and self._model_tensor < self._sandbox.limits.memory:
            self._model_tensor *= 4
            for life in self._lives.values():
                life.child.close()

    def _live(self, work: Slice) -> _Life:
        life = self._lives.get(work.config)
        if life and work.target.entry and not life.serves:
            life.child.close()
        if not (life and life.child.alive):
            onednn, guard, direct, gpu, threaded, unpooled = work.config
            sandbox = self._sandbox.with_pin(unpooled=unpooled)
            options = Options(min(sandbox.limits.memory, _SEARCH_MEMORY), guard, largest=_SEARCH_TENSOR, direct=direct)
            cover = self._coverage.cover if self._coverage and not (gpu and self._is_real) else None
            threads = SEVERAL_THREADS if threaded else 1
            options = replace(options, cover=cover, steps=WEIGHTS.exact_reads, reuse=True, threads=threads, placed=gpu)
            if model := work.target.entry and sandbox.environment.model:
                options = replace(options, memory=sandbox.limits.memory, largest=self._model_tensor + model.size)
                sandbox = replace(sandbox, serves=True)
            life = self._lives[work.config] = _Life(sandbox.child(onednn, options, gpu), sandbox.serves)
        life.child.owner, self.recent = work.owner, life.recent
        return life

    def ask(self, work: Slice, source: str) -> Outcome:
        """Run a source of our own, which is not a case."""
        return self._live(work).child.run([source], self._sandbox.limits.timeout)[0]

    def run(
        self, work: Slice, cases: list[Case], result: SliceResult, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        """Run cases up to the first that fails. `meanwhile` is called while the child is at work."""
        if work.isolate:
            self.close()
            cases = cases[:1]
        life, gpu = self._live(work), work.config.gpu and self._is_real
        # A new child starts the runtime in its first call, and Keras does much work in Python.
        timeout = _TIMEOUT[work.mode] * (2 if work.target.kind == "layer" else 1) + (0 if life.age else 0.5)
        timeout += _TIMEOUT[Mode.GRAPH] * any(map(traces_eagerly, cases))
        if work.target.entry:
            # Only its own calls tell how slow a model is, and the first one also optimizes its graph.
            timeout += _SLOWER_THAN_USUAL * life.paces.get(work.target.name, math.inf)
        timeout = min(timeout + _GPU_TIMEOUT * gpu, self._sandbox.limits.timeout)
        sources = [wire.plain_call(case) or render.fast_body(case) for case in cases]
        began = time.monotonic()
        life.child.send(sources, forget=not result.calls)
        meanwhile()
        outcomes = life.child.collect(timeout, cpu_clock=True)
        if work.target.entry and (accepted := sum(one.ending is Ending.RETURNED for one in outcomes)):
            life.paces[work.target.name] = (time.monotonic() - began) / accepted
        if work.target.entry and not work.learn_only:
            self._make_room(outcomes)
        life.age += len(outcomes) * COSTS[work.mode]
        life.recent.extend(cases[: len(outcomes)])
        result.calls += len(outcomes)
        result.cost += len(outcomes) * COSTS[work.mode] + _COST_OF_A_CHILD * (work.isolate or not life.child.alive)
        return outcomes
