"""A lane: one generator and its child. It takes a job and gives back a result, and shares nothing meanwhile."""

import re
import time
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple

from fuzzcrash.case import render, wire
from fuzzcrash.case.model import Call, Case, Function
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate import doc_examples, strategies
from fuzzcrash.generate.search import Explorer, asks_for_much, in_mode
from fuzzcrash.generate.target_state import Packed, pack, unpack
from fuzzcrash.native.coverage import Coverage
from fuzzcrash.sandbox.child import Child, Options
from fuzzcrash.sandbox.outcome import Kind, Outcome
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.diagnosis import diagnose
from fuzzcrash.triage.finding import Finding

COSTS = {"eager": 1, "session": 12, "graph": 30, "xla": 100}
"""What a call costs in each mode, in eager calls. A budget in these units needs no clock."""
_COST_OF_A_CHILD = 250
_BATCHES = {"eager": 32, "session": 12, "graph": 6, "xla": 2}
# Processor seconds after which the search gives a call up. Only a call that should be quick is then tried in full.
_PATIENCE = {"eager": 0.25, "session": 0.5, "graph": 0.8, "xla": 1.5}
_SEARCH_MEMORY, _SEARCH_TENSOR = 768 << 20, 8 << 20
_RECENT = 96
_CALLS_IN_A_LIFE, _LEAK_OF_A_LIFE = 20_000, 256 << 20
# cuDNN tunes itself for each new shape, and the time is the clock's.
_GPU_PATIENCE = 3.0
MOST_DOUBTS = 2
_WAITS_BY_DESIGN = re.compile(
    r"Queue|Stage|stage|MapPeek|Barrier|Accumulator|Mutex|Reader|RecordInput|Dataset|Iterator|\.data\.|BatchFunction|batch$"
)


class Setting(NamedTuple):
    """What is fixed for the life of a searching child."""

    onednn: bool = True
    guard: str = ""
    direct: bool = True
    gpu: bool = False


@dataclass(frozen=True)
class Slice:
    target: Target
    known: Packed
    donors: list[Call]
    seed: str
    pool: str
    mode: str
    setting: Setting
    cost: int
    calls: int
    seconds: float | None
    """None when calls are counted: then no clock has a say, and the slice starts in a fresh child."""
    isolate: bool
    sightings: dict[str, int]
    """How often each kind of death of this target has been examined. A confirmed one is at the limit."""
    doc: str = ""
    """Documentation whose examples are to be tried, for a target that has no valid call."""
    learning: bool = True
    """Whether this is the simplest mode of the run. Tracing accepts calls that eager code refuses."""
    side: str = ""
    """A side to compare answers with, in place of looking for crashes."""
    learn_only: bool = False
    """Stop at a few valid calls, and pass over crashes."""
    feedback: str = "errors"
    owner: int = 1
    """The target's number in the record of coverage."""


@dataclass
class Result:
    known: Packed
    calls: int = 0
    accepted: int = 0
    cost: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    findings: list[tuple[str, Finding]] = field(default_factory=list)
    """Each with the sighting that led to it."""
    sightings: Counter[str] = field(default_factory=Counter)
    examined: Counter[str] = field(default_factory=Counter)
    slow: list[Case] = field(default_factory=list)
    compared: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)
    """By side, the compared cases that it could not compile or convert."""

    def sight(self, sighting: str, work: Slice) -> bool:
        """Count a sighting, and say whether it is still worth examining."""
        self.sightings[sighting] += 1
        return work.sightings.get(sighting, 0) + self.examined[sighting] < MOST_DOUBTS


def could_be_a_hang(case: Case) -> bool:
    """Whether a slow case had no reason to be: it asks for little, runs no function of ours, and waits for nobody."""
    by_design = any(map(_WAITS_BY_DESIGN.search, case.apis())) or any(
        isinstance(part, Function) for part in case.values()
    )
    return not by_design and not asks_for_much(case)


class Lane:
    def __init__(self, examiner: Examiner, coverage: Coverage | None = None) -> None:
        self._examiner, self._coverage = examiner, coverage
        self._child: Child | None = None
        self._setting = Setting()
        self._recent: deque[Case] = deque(maxlen=_RECENT)
        self._age = 0
        self._confirmed: set[tuple[str, str]] = set()
        """Crashes in a call that only makes an argument. Every target that needs such a one meets them again."""

    def close(self) -> None:
        if self._child:
            self._child.close()

    def _live_child(self, work: Slice) -> Child:
        if not (self._child and self._child.alive):
            sandbox = self._examiner.sandbox
            onednn, guard, direct, gpu = self._setting = work.setting
            options = Options(min(sandbox.limits.memory, _SEARCH_MEMORY), guard, largest=_SEARCH_TENSOR, direct=direct)
            options = replace(options, cover=self._coverage.cover) if self._coverage and not gpu else options
            self._child, self._age = sandbox.child(onednn, options, gpu), 0
            self._recent.clear()
        self._child.owner = work.owner
        return self._child

    def _run(self, work: Slice, cases: list[Case], result: Result) -> list[Outcome]:
        """Run cases up to the first that fails."""
        if work.isolate:
            self.close()
            cases = cases[:1]
        child = self._live_child(work)
        # A new child starts the runtime in its first call, and Keras does much work in Python.
        patience = _PATIENCE[work.mode] * (2 if work.target.kind == "layer" else 1) + (0 if self._age else 0.5)
        patience = min(patience + _GPU_PATIENCE * work.setting.gpu, self._examiner.sandbox.limits.timeout)
        gpu = work.setting.gpu
        sources = [(None if gpu else wire.plain_call(case)) or render.fast_body(case, gpu) for case in cases]
        outcomes = child.run(sources, patience, hasty=True, forget=not result.calls)
        self._age += len(outcomes) * COSTS[work.mode]
        self._recent.extend(cases[: len(outcomes)])
        result.calls += len(outcomes)
        result.cost += len(outcomes) * COSTS[work.mode] + _COST_OF_A_CHILD * (work.isolate or not child.alive)
        return outcomes

    def _follow_up(self, work: Slice, outcome: Outcome, result: Result) -> None:
        onednn, guard, _, gpu = work.setting
        device = "gpu" if gpu else "cpu"
        *recent, case = (replace(case, onednn=onednn, guard=guard, device=device) for case in self._recent)
        if outcome.kind is Kind.HUNG:
            result.slow += [replace(case, guard="")] if could_be_a_hang(case) else []
            return
        seen = diagnose(outcome, case, self._examiner.ops)
        # A worse class, or a crash that needs no guard pages, makes a better finding of the same bug.
        sighting = f"{seen.signature}, {seen.category}, {seen.severity}"
        sighting += ", guarded" * bool(guard and seen.fault.block) + ", on a GPU" * gpu
        if result.sight(sighting, work) and (seen.api, sighting) not in self._confirmed:
            found = self._examiner.confirm(case, recent if outcome.kind is Kind.CRASHED else ())
            result.examined[sighting] += MOST_DOUBTS if found or outcome.kind is not Kind.CRASHED else 1
            result.findings += [(sighting, finding) for finding in found]
            self._confirmed |= {(seen.api, sighting)} if found and seen.api != work.target.name else set()

    def fuzz(self, work: Slice) -> Result:
        pool, result = strategies.pool(work.pool), Result(work.known)
        started, known = time.monotonic(), unpack(work.known, self._examiner.admits)
        if ">>>" in work.doc:
            examples = doc_examples.from_documentation(self._examiner.sandbox, work.doc)
            known.valid += [case for case in examples if case.calls[case.main].api == work.target.name][:4]
        learning, covering = work.learning and work.feedback != "none", work.feedback == "coverage"
        if self._coverage and covering:
            pool = pool.with_bounds(self._coverage.constants(work.owner), Random(work.seed))
        explorer = Explorer(work.target, known, work.donors, work.mode, Random(work.seed), pool, learning, covering)
        worn = self._age > _CALLS_IN_A_LIFE or (self._child and self._child.is_bloated(_LEAK_OF_A_LIFE))
        if work.seconds is None or self._setting != work.setting or worn:
            self.close()
        # A call from the corpus may be another version's. It must be accepted here before it is trusted.
        unproven = [] if known.proven or not work.learning else list(known.valid)
        waiting = [in_mode(case, work.mode) for case in unproven]
        while result.calls < work.calls and result.cost < work.cost:
            if result.calls and work.seconds is not None and time.monotonic() - started > work.seconds:
                break
            waiting = waiting or explorer.batch(_BATCHES[work.mode] // (1 if work.target.kind == "op" else 2))
            outcomes = self._run(work, waiting[: work.calls - result.calls], result)
            for case, outcome in zip(waiting, outcomes, strict=False):
                result.accepted += outcome.kind is Kind.RETURNED
                if unproven:
                    explorer.prove(unproven.pop(0), outcome)
                else:
                    explorer.learn(case, outcome)
            del waiting[: len(outcomes)]
            if work.learn_only and (len(known.valid) > 3 or (known.valid and outcomes[-1].failed)):
                break
            if outcomes[-1].failed and not work.learn_only:
                self._follow_up(work, outcomes[-1], result)
        result.known, result.progress = pack(known), explorer.progress
        result.seconds = time.monotonic() - started
        return result
