"""Run a slice that looks for crashes: generate cases, run them in a child, and examine each death."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random

from fuzzcrash.case import render
from fuzzcrash.case.model import Case, Mode
from fuzzcrash.case.traits import in_mode, waits_by_design
from fuzzcrash.generate.models import model_inputs
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.search import Explorer, Proposal, Source
from fuzzcrash.generate.sweep import neighbours
from fuzzcrash.generate.sweep.sweep import Sweep
from fuzzcrash.generate.target_state import pack, unpack
from fuzzcrash.generate.valid import doc_examples
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.lanes.confirming import confirm_in_a_slice
from fuzzcrash.lanes.probe import Prober
from fuzzcrash.lanes.search_child import SearchChild
from fuzzcrash.lanes.slice import COSTS, Confirm, ReportFindings, Slice, SliceResult, SlowCase
from fuzzcrash.minimizer.cases.scrub_finding import without_examples
from fuzzcrash.native.coverage import Coverage
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.confirm.reproduce import MOST_RECENT
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.diagnose.pooled import would_wrap
from fuzzcrash.triage.finding.identity import CrashKey

_BATCHES = {Mode.EAGER: 32, Mode.SESSION: 12, Mode.GRAPH: 6, Mode.XLA: 2}


class Lane:
    def __init__(self, examiner: Examiner, coverage: Coverage | None = None) -> None:
        self._examiner, self._coverage = examiner, coverage
        self._child = SearchChild(examiner.sandbox, coverage)
        self._prober = Prober(self._child, coverage) if coverage else None
        self._confirmed: set[tuple[str, CrashKey]] = set()
        """Crashes in a call that only makes an argument. Every target that needs such a one meets them again."""
        self._pooled_tries: Counter[str] = Counter()
        self._neighbours: dict[tuple[str, bool], deque[Iterator[Case]]] = defaultdict(deque)
        """For each target on the CPU and on the GPU, the untried neighbours of each of its crashes."""

    def close(self) -> None:
        self._child.close()

    def _follow_up(
        self, work: Slice, valid: Sequence[Case], outcome: Outcome, result: SliceResult, report: ReportFindings
    ) -> None:
        onednn, guard, _, gpu, threaded, unpooled = work.config
        examiner, device = self._examiner, "gpu" if gpu else "cpu"

        def as_it_ran(case: Case) -> Case:
            return replace(case, onednn=onednn, guard=guard, device=device, threaded=threaded, unpooled=unpooled)

        case = as_it_ran(self._child.recent[-1])
        if outcome.ending is Ending.HUNG:
            if not (outcome.blocked and waits_by_design(case)):
                result.slow.append(SlowCase(case, outcome.blocked))
            return
        seen = diagnose(outcome, case, examiner.ops)
        api, key = seen.identity.api, seen.identity.crash_key(bool(guard and seen.fault.block), gpu)
        if entry := work.target.entry:
            key = key._replace(outside=bool(model_inputs.outside(case, entry)))
        if not result.count_hit(key, work) or (api, key) in self._confirmed:
            return
        failure, earlier = examiner.unconfirmed(seen, case), list(self._child.recent)[:-1]
        recent = [as_it_ran(one) for one in (earlier if failure.is_memory_error else earlier[-MOST_RECENT:])]
        job = Confirm(work.target.name, key, case, failure, recent, valid)
        confirm_in_a_slice(job, work, examiner, result, report)
        # Which lane meets a crash first depends on the clock, and the cases of a counted run must not.
        if key in result.settled and outcome.ending is Ending.CRASHED and work.seconds is not None:
            ctx = MutationContext.on_pool(work.target, Random(work.seed), work.pool)
            self._neighbours[work.target.name, gpu].append(neighbours.of_a_crash(self._child.recent[-1], ctx))
        if key in result.settled and api != work.target.name:
            self._confirmed.add((api, key))

    def _next_neighbours(self, work: Slice) -> list[Proposal]:
        """A few of them, from each of the target's crashes in turn."""
        crashes, taken = self._neighbours.get((work.target.name, work.config.gpu)), list[Proposal]()
        while crashes and work.learning and len(taken) < WEIGHTS.neighbours_of_a_slice:
            if case := next(first := crashes.popleft(), None):
                taken.append(Proposal(in_mode(case, work.mode), Source.NEIGHBOUR))
                crashes.append(first)
        return taken

    def _try_pooled(self, work: Slice, case: Case, result: SliceResult, report: ReportFindings) -> None:
        if self._pooled_tries[work.target.name] < WEIGHTS.pooled_tries and not work.config.gpu:
            self._pooled_tries[work.target.name] += 1
            # The pool waits ten seconds before it refuses a block, where one that wraps faults at once.
            pooled = replace(case, onednn=True, pooled=True)
            crashes = self._examiner.hurried().run(pooled, render.body(pooled)).ending is Ending.CRASHED
            for found in self._examiner.examine(pooled) if crashes else ():
                self._pooled_tries[work.target.name] = WEIGHTS.pooled_tries
                if result.count_hit(key := found.identity.crash_key(), work):
                    result.settled.add(key)
                    result.add(key, [without_examples(self._examiner, found)], report)

    def fuzz(self, work: Slice, report: ReportFindings = lambda _: None) -> SliceResult:
        result = SliceResult(work.known)
        started, known = time.monotonic(), unpack(work.known, self._examiner.admits)
        if ">>>" in work.doc:
            examples = doc_examples.from_documentation(self._examiner.sandbox, work.doc)
            known.valid += [case for case in examples if case.calls[case.main].api == work.target.name][:4]
        learning, covering = work.learning and work.feedback != "none", work.feedback == "coverage"
        constants = self._coverage.constants(work.owner) if self._coverage and covering else ()
        ctx = MutationContext.on_pool(work.target, Random(work.seed), work.pool, constants)
        sweep = Sweep(work.target, known.sweep, work.config.onednn, ctx.rng) if learning and work.sweeps else None
        explorer = Explorer(ctx, known, work.donors, work.mode, learning, covering, sweep, work.config.threaded)
        self._child.start_slice(work)
        if self._prober and (failure := self._prober.probe(work, explorer, result)):
            self._follow_up(work, known.valid, failure, result, report)
        # A call from the corpus may be another version's. It must be accepted here before it is trusted.
        unproven = [] if known.proven or not work.learning else list(known.valid)
        waiting = [Proposal(in_mode(case, work.mode), Source.GUESS) for case in unproven] or self._next_neighbours(work)
        size, entry = _BATCHES[work.mode] // (1 if work.target.kind == "op" else 2), work.target.entry

        def has_room(ahead: int = 0) -> bool:
            """Whether the budget allows another batch, after `ahead` more calls."""
            calls, spent = result.calls + ahead, time.monotonic() - started
            is_late = work.seconds is not None and calls and spent * calls / max(result.calls, 1) > work.seconds
            return calls < work.calls and result.cost + ahead * COSTS[work.mode] < work.cost and not is_late

        def generate_ahead() -> None:
            # Until a call has been accepted, each batch must build on the errors of the one before.
            if known.proven and len(waiting) <= size and has_room(len(waiting)):
                waiting.extend(explorer.batch(size))

        while has_room():
            waiting += [] if waiting else explorer.batch(size)
            cases = [one.case for one in waiting[: min(max(size, len(unproven)), work.calls - result.calls)]]
            outcomes = self._child.run(work, cases, result, generate_ahead)
            for proposal, outcome in zip(waiting, outcomes, strict=False):
                if outcome.ending is Ending.RETURNED:
                    result.accepted += 1
                    result.non_empty += bool(entry and not model_inputs.empty_inputs(proposal.case, entry))
                if would_wrap(outcome.text) and not work.learn_only:
                    self._try_pooled(work, proposal.case, result, report)
                if unproven:
                    explorer.prove(unproven.pop(0), outcome)
                else:
                    explorer.learn(proposal, outcome)
            del waiting[: len(outcomes)]
            if work.learn_only and (len(known.valid) > 3 or (known.valid and outcomes[-1].failed)):
                break
            if outcomes[-1].failed and not work.learn_only:
                self._follow_up(work, known.valid, outcomes[-1], result, report)
        explorer.finish(waiting)
        result.known, result.progress, result.untried = pack(known), explorer.progress, known.sweep.untried()
        result.seconds = time.monotonic() - started
        return result
