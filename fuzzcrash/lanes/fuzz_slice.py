"""Run a slice that looks for crashes: generate cases, run them in a child, and examine each death."""

import time
from dataclasses import replace
from random import Random

from fuzzcrash.case.model import Mode
from fuzzcrash.case.traits import in_mode, waits_by_design
from fuzzcrash.generate import doc_examples
from fuzzcrash.generate.context import MutationContext
from fuzzcrash.generate.search import Explorer, Proposal, Source
from fuzzcrash.generate.target_state import pack, unpack
from fuzzcrash.lanes.search_child import SearchChild
from fuzzcrash.lanes.slice import ReportFindings, Slice, SliceResult, SlowCase
from fuzzcrash.native.coverage import Coverage
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.diagnosis import diagnose
from fuzzcrash.triage.identity import CrashKey
from fuzzcrash.triage.reproduce import reproduce

_BATCHES = {Mode.EAGER: 32, Mode.SESSION: 12, Mode.GRAPH: 6, Mode.XLA: 2}


class Lane:
    def __init__(self, examiner: Examiner, coverage: Coverage | None = None) -> None:
        self._examiner, self._coverage = examiner, coverage
        self._child = SearchChild(examiner.sandbox, coverage)
        self._confirmed: set[tuple[str, CrashKey]] = set()
        """Crashes in a call that only makes an argument. Every target that needs such a one meets them again."""

    def close(self) -> None:
        self._child.close()

    def _follow_up(self, work: Slice, outcome: Outcome, result: SliceResult, report: ReportFindings) -> None:
        (onednn, guard, _, gpu), examiner = work.config, self._examiner
        device = "gpu" if gpu else "cpu"
        *recent, case = (replace(case, onednn=onednn, guard=guard, device=device) for case in self._child.recent)
        if outcome.ending is Ending.HUNG:
            if not (outcome.blocked and waits_by_design(case)):
                result.slow.append(SlowCase(case, outcome.blocked))
            return
        seen = diagnose(outcome, case, examiner.ops)
        api, key = seen.identity.api, seen.identity.crash_key(bool(guard and seen.fault.block), gpu)
        if not result.count_hit(key, work) or (api, key) in self._confirmed:
            return
        if outcome.ending is Ending.CRASHED:
            result.confirm_crash(
                key, examiner.unconfirmed(seen, case), lambda: reproduce(examiner, case, recent), report
            )
        else:
            # The search has less memory than the user allows, so only a second death is a finding.
            result.settled.add(key)
            result.add(key, examiner.examine(case), report)
        if key in result.settled and api != work.target.name:
            self._confirmed.add((api, key))

    def fuzz(self, work: Slice, report: ReportFindings = lambda _: None) -> SliceResult:
        result = SliceResult(work.known)
        started, known = time.monotonic(), unpack(work.known, self._examiner.admits)
        if ">>>" in work.doc:
            examples = doc_examples.from_documentation(self._examiner.sandbox, work.doc)
            known.valid += [case for case in examples if case.calls[case.main].api == work.target.name][:4]
        learning, covering = work.learning and work.feedback != "none", work.feedback == "coverage"
        constants = self._coverage.constants(work.owner) if self._coverage and covering else ()
        ctx = MutationContext.on_pool(work.target, Random(work.seed), work.pool, constants)
        explorer = Explorer(ctx, known, work.donors, work.mode, learning, covering)
        self._child.start_slice(work)
        # A call from the corpus may be another version's. It must be accepted here before it is trusted.
        unproven = [] if known.proven or not work.learning else list(known.valid)
        waiting = [Proposal(in_mode(case, work.mode), Source.GUESS) for case in unproven]
        while result.calls < work.calls and result.cost < work.cost:
            if result.calls and work.seconds is not None and time.monotonic() - started > work.seconds:
                break
            waiting = waiting or explorer.batch(_BATCHES[work.mode] // (1 if work.target.kind == "op" else 2))
            outcomes = self._child.run(work, [one.case for one in waiting[: work.calls - result.calls]], result)
            for proposal, outcome in zip(waiting, outcomes, strict=False):
                result.accepted += outcome.ending is Ending.RETURNED
                if unproven:
                    explorer.prove(unproven.pop(0), outcome)
                else:
                    explorer.learn(proposal, outcome)
            del waiting[: len(outcomes)]
            if work.learn_only and (len(known.valid) > 3 or (known.valid and outcomes[-1].failed)):
                break
            if outcomes[-1].failed and not work.learn_only:
                self._follow_up(work, outcomes[-1], result, report)
        result.known, result.progress = pack(known), explorer.progress
        result.seconds = time.monotonic() - started
        return result
