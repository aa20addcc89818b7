"""What a lane does about a case that has ended its child: count it, confirm it if it is new, and try its neighbours."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from random import Random

from fuzzcrash.case import render
from fuzzcrash.case.config import Device
from fuzzcrash.case.model import Case
from fuzzcrash.case.traits import in_mode, waits_by_design
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.search import Proposal, Source
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.lanes.confirming import confirm_in_a_slice
from fuzzcrash.lanes.kinds import kind_of
from fuzzcrash.lanes.slice import Confirm, ReportFindings, Slice, SliceResult, SlowCase
from fuzzcrash.minimizer.cases.scrub_finding import without_examples
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.confirm.reproduce import MOST_RECENT
from fuzzcrash.triage.confirm.reused_children import ReusedChildren
from fuzzcrash.triage.diagnose import pooled
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.identity import CrashKey


class Failures:
    """What one lane remembers of its failures from slice to slice."""

    def __init__(self, examiner: Examiner) -> None:
        self._examiner = examiner
        self._spare = ReusedChildren()
        self._confirmed: set[tuple[str, CrashKey]] = set()
        """Crashes in a call that only makes an argument. Every target that needs such an argument meets them again."""
        self._refusals_tried: Counter[str] = Counter()
        self._neighbours: dict[tuple[str, Device], deque[Iterator[Case]]] = defaultdict(deque)
        """For each target on each device, the untried neighbours of each of its crashes."""

    def close(self) -> None:
        self._spare.close()

    def follow_up(
        self,
        work: Slice,
        outcome: Outcome,
        history: Sequence[Case],
        valid: Sequence[Case],
        result: SliceResult,
        report: ReportFindings,
    ) -> None:
        """Deal with the failure of the last case of `history`, which is what the child has run."""
        examiner, kind, case = self._examiner, kind_of(work.target), work.as_it_ran(history[-1])
        if outcome.ending is Ending.HUNG:
            if not (outcome.blocked and waits_by_design(case)):
                result.slow.append(SlowCase(case, outcome.blocked))
            return
        seen = diagnose(outcome, case, examiner.ops)
        api, key = (
            seen.identity.api,
            seen.identity.crash_key(bool(case.config.guard and seen.fault.block), case.needs_gpu),
        )
        key = key._replace(outside=kind.is_undeclared(case, work.target))
        if not result.count_hit(key, work) or (api, key) in self._confirmed:
            return
        failure, earlier = examiner.unconfirmed(seen, case), list(history)[:-1]
        recent = [work.as_it_ran(one) for one in (earlier if failure.is_memory_error else earlier[-MOST_RECENT:])]
        job = Confirm(work.target.name, key, case, failure, recent, valid)
        confirm_in_a_slice(job, work, examiner, result, report, self._spare)
        if key not in result.settled:
            return
        # Which lane meets a crash first depends on the clock, and the cases of a counted run must not.
        if outcome.ending is Ending.CRASHED and work.seconds is not None:
            ctx = MutationContext.on_pool(work.target, Random(work.seed), work.pool)
            self._neighbours[work.target.name, work.config.device].append(kind.neighbours(history[-1], ctx))
        if api != work.target.name:
            self._confirmed.add((api, key))

    def next_neighbours(self, work: Slice) -> list[Proposal]:
        """A few neighbours of the target's crashes, from each crash in turn."""
        crashes, taken = self._neighbours.get((work.target.name, work.config.device)), list[Proposal]()
        while crashes and work.learning and len(taken) < WEIGHTS.neighbours_of_a_slice:
            if case := next(first := crashes.popleft(), None):
                taken.append(Proposal(in_mode(case, work.mode), Source.NEIGHBOUR))
                crashes.append(first)
        return taken

    def try_refused(self, work: Slice, case: Case, error: str, result: SliceResult, report: ReportFindings) -> None:
        """If a case has raised only because forks use the system's allocator, run it with that of plain TensorFlow."""
        retry, name = pooled.retry_of(case, work.config, error), work.target.name
        if not retry or self._refusals_tried[name] >= WEIGHTS.pooled_tries:
            return
        self._refusals_tried[name] += 1
        # The pool waits ten seconds before it refuses a block, where a size that wraps faults at once.
        crashes = self._examiner.hurried().run(retry, render.body(retry)).ending is Ending.CRASHED
        for found in self._examiner.examine(retry) if crashes else ():
            self._refusals_tried[name] = WEIGHTS.pooled_tries
            if result.count_hit(key := found.identity.crash_key(), work):
                result.settled.add(key)
                result.add(key, [without_examples(self._examiner, found)], report)
