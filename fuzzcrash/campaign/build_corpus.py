"""Make the shipped corpus again from the installed wheel: `make corpus`.

It harvests docstring examples and gradients, learns the rest by repair, and keeps a few ordinary calls for each
target that return under guard pages at either end, with oneDNN on and off.
"""

import argparse
import contextlib
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from fuzzcrash.campaign.schedule import Plan, Schedule
from fuzzcrash.case import render
from fuzzcrash.case.model import Case, Mode, Seq, Tensor, walk
from fuzzcrash.case.safe_strings import strings_are_harmless
from fuzzcrash.case.traits import is_ordinary, scalars, traits
from fuzzcrash.catalog.load import Catalog, load_catalog
from fuzzcrash.catalog.skips import skip_reason, unsafe_reason
from fuzzcrash.catalog.targets import Target
from fuzzcrash.files import write_atomically
from fuzzcrash.generate import doc_examples, seeds
from fuzzcrash.generate.seeds import Corpus
from fuzzcrash.generate.target_state import unpack
from fuzzcrash.harness.protocol import STATEFUL
from fuzzcrash.lanes.slice import ChildConfig, Slice, SliceResult
from fuzzcrash.lanes.workers import LaneSlot, Workers, idle
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.resources import default_jobs
from fuzzcrash.sandbox.runner import Limits, Sandbox, open_sandbox
from fuzzcrash.triage.confirm import Examiner

_KEPT = 3
_BATCH = 150
_CONFIGS = ((True, "exact"), (False, "underflow"), (False, "exact"), (True, "underflow"))


def _substance(case: Case) -> float:
    """How much there is to break. A call on scalars or empty lists is valid, but leaves most of a kernel unrun."""
    parts = [part for _, value in case.calls[case.main].args + case.calls[-1].args for part in walk(value)]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    filled = [min(sum(size > 1 for size in part.shape), 3) for part in tensors]
    return sum(filled) / (len(filled) or 1) - sum(part == Seq(()) for part in parts) / 2 - len(case.calls) / 10


def _asks_for_nothing(case: Case) -> bool:
    """Whether it asks for an empty result. A kernel returns that at once, whatever the other arguments are."""
    wanted = case.calls[case.main].get("output_shape")
    return wanted is not None and 0 in scalars(wanted)


def _choose(cases: Sequence[Case], count: int) -> list[Case]:
    """The call with most substance, and then those that differ most from the ones chosen."""
    cases = [case for case in cases if is_ordinary(case) and not _asks_for_nothing(case)]
    left = sorted({repr(case): case for case in cases}.values(), key=_substance, reverse=True)
    chosen, seen = left[:1], traits(left.pop(0)) if left else set()
    while left and len(chosen) < count:
        best = max(left, key=lambda case: len(traits(case) - seen) + 2 * _substance(case))
        left = [case for case in left if case is not best]
        chosen += [best] if traits(best) - seen else []
        seen |= traits(best)
    return chosen


def returning(sandbox: Sandbox, cases: Sequence[Case], onednn: bool, guard: str, may_raise: bool = False) -> list[Case]:
    """Those cases that return."""
    kept, left = [], list(cases)
    while left:
        outcomes = sandbox.fork(
            [render.body(case) + STATEFUL * (len(case.calls) > 1) for case in left[:_BATCH]], onednn, guard
        )
        fine = (Ending.RETURNED, Ending.RAISED) if may_raise else (Ending.RETURNED,)
        kept += [case for case, outcome in zip(left, outcomes, strict=False) if outcome.ending in fine]
        # A queue or a reader that an earlier case left behind can block a good one, so a failure is tried alone.
        if outcomes[-1].failed and len(outcomes) > 1:
            outcomes.pop()
        elif outcomes[-1].failed:
            print(
                f"dropped: {left[len(outcomes) - 1].apis()[-1]} fails with guard={guard!r}, oneDNN={onednn}", flush=True
            )
        del left[: len(outcomes)]
    return kept


class _Builder:
    def __init__(self, sandbox: Sandbox, catalog: Catalog, start: Corpus, seed: int) -> None:
        self.targets = [target for target in catalog.match([]) if not skip_reason(target, sandbox.layers)]
        self.sandbox, self.catalog, self.corpus, self.seed = sandbox.for_lanes(), catalog, start, seed
        self.threads = ThreadPoolExecutor(default_jobs())

    def _batches(self, cases: Sequence[Case], size: int = _BATCH) -> list[Sequence[Case]]:
        return [cases[start : start + size] for start in range(0, len(cases), size)]

    def _proven(self, cases: Sequence[Case], onednn: bool, guard: str, may_raise: bool = False) -> list[Case]:
        batches = self.threads.map(
            lambda batch: returning(self.sandbox, batch, onednn, guard, may_raise), self._batches(cases)
        )
        return [case for batch in batches for case in batch]

    def add(self, found: Iterable[list[Case]]) -> None:
        grouped = seeds.group(case for cases in found for case in cases if self.catalog.allows(case))
        fresh = [case for cases in grouped.values() for case in _choose(cases, _KEPT)]
        for name, cases in seeds.group(self._proven(fresh, True, "")).items():
            self.corpus[name] = cases + self.corpus.get(name, [])

    def read_documentation(self) -> None:
        docs = dict.fromkeys(self.catalog.docs[t.name] for t in self.catalog.targets if not unsafe_reason(t))
        self.add(self.threads.map(lambda doc: doc_examples.from_documentation(self.sandbox, doc), docs))

    def take_gradients(self) -> None:
        firsts = [cases[0] for cases in self.corpus.values() if cases and cases[0].mode == Mode.EAGER]
        firsts = [case for case in firsts if len(case.calls) == 1 or case.calls[-1].api == "call"]
        self.add(
            self.threads.map(lambda batch: doc_examples.from_gradients(self.sandbox, batch), self._batches(firsts, 40))
        )

    def _learn_once(self, targets: list[Target], workers: Workers, deadline: float) -> None:
        self.seed += 1
        plan = Plan(self.seed, self.catalog.modes, len(workers.slots), None, None, isolate=False, guards=False)
        schedule = Schedule(targets, self.corpus, self.catalog, plan)
        for _ in range(4 * len(targets)):
            work = schedule.next()
            if time.monotonic() < deadline and not work.known.proven:
                workers.submit(
                    replace(work, mode=work.target.modes[0], config=ChildConfig(), doc="", learn_only=True),
                    idle(workers)[0],
                )
            while not idle(workers):
                self._collect(workers, schedule)
        while workers.busy:
            self._collect(workers, schedule)

    def _collect(self, workers: Workers, schedule: Schedule) -> None:
        for work, result in workers.collect(1):
            if isinstance(work, Slice) and isinstance(result, SliceResult):
                schedule.record(work, result, 0)
                known = unpack(result.known, self.catalog.admits)
                self.corpus[work.target.name] = _choose(known.valid, _KEPT) if known.proven else []

    def learn(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        examiner = Examiner(self.sandbox, self.catalog.ops, self.catalog.versions)
        with contextlib.closing(Workers(examiner, [LaneSlot(str(n)) for n in range(default_jobs())])) as workers:
            while time.monotonic() < deadline and (left := [t for t in self.targets if not self.corpus.get(t.name)]):
                self._learn_once(left, workers, deadline)

    def prove(self) -> None:
        cases = [case for target in self.targets for case in _choose(self.corpus.get(target.name, ()), _KEPT)]
        cases = list(filter(strings_are_harmless, cases))
        for onednn, guard in _CONFIGS:
            cases = self._proven(cases, onednn, guard, may_raise=not onednn)
        self.corpus = seeds.group(cases)

    def write(self, folder: Path) -> None:
        files: dict[str, list[Case]] = {}
        for target in self.targets:
            name = "raw_ops" if target.op else "keras" if target.name.startswith("tf.keras") else "python"
            files.setdefault(name, []).extend(self.corpus.get(target.name, ()))
        for name, cases in files.items():
            write_atomically(folder / f"{name}.jsonl", seeds.dump(cases))
            (folder / f"{name}.jsonl").chmod(0o644)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=900, help="time for learning by repair")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--extend", action="store_true", help="keep the folder's calls, and only learn what it lacks")
    arguments = parser.parse_args()
    with open_sandbox(probe(), Limits(timeout=3.0)) as sandbox:
        sandbox.start()
        catalog = load_catalog(sandbox)
        builder = _Builder(sandbox, catalog, seeds.load([arguments.folder] * arguments.extend, catalog), arguments.seed)

        def learn() -> None:
            builder.learn(arguments.seconds / 2)

        steps = [builder.read_documentation, learn, builder.take_gradients, learn, builder.prove]
        for step in steps[arguments.extend :]:
            step()
            covered = sum(bool(builder.corpus.get(target.name)) for target in builder.targets)
            print(f"{step.__name__}: {covered} of {len(builder.targets)} targets have a valid call", flush=True)
        builder.write(arguments.folder)


if __name__ == "__main__":
    main()
