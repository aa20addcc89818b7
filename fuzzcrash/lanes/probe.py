"""The probe: log the operands of a kernel's comparisons while a seed runs, and suggest cases that may flip them.

A probe runs at the start of a slice. It watches only the *one-way* comparisons, which are those whose branch has always
gone the same way so far. `generate/sweep/operands.py` works out the cases.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from random import Random

from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case
from fuzzcrash.case.traits import is_affordable
from fuzzcrash.generate.formats import havoc
from fuzzcrash.generate.search import Proposal, Search, Source
from fuzzcrash.generate.sweep import operands
from fuzzcrash.generate.sweep.operands import Log
from fuzzcrash.generate.weights import WEIGHTS, chance
from fuzzcrash.lanes.search_child import SearchChild
from fuzzcrash.lanes.slice import Slice, SliceResult
from fuzzcrash.native.comparisons import Site, Watch
from fuzzcrash.native.coverage import Coverage
from fuzzcrash.sandbox.outcome import Ending, Outcome

_FEWEST_CALLS = 100
"""A shorter slice would leave no room for the cases that a probe proposes."""
_MOST_CASES_PER_COMPARISON = 4
_STOP_WATCHING = Watch([])
"""Setting a watch returns the log of the one before, so an empty watch is how a log is read."""
_Candidates = dict[Site, list[Callable[[], Case]]]
"""For each comparison, functions that make a case which may flip it."""


class _Died(Exception):
    """The child has ended during a probe."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Prober:
    def __init__(self, child: SearchChild, coverage: Coverage) -> None:
        self._child, self._coverage = child, coverage
        self._tries: Counter[Site] = Counter()
        """How many probes have suggested cases for each comparison.

        Many can never flip, so the least tried go first.
        """

    def probe(self, work: Slice, search: Search, result: SliceResult) -> Outcome | None:
        """Give the search cases that may flip a comparison. Returns the failure, if a case ended the child."""
        rng, known = Random(f"{work.seed} probe"), search.known
        seeds = known.coverage_seeds or known.valid
        suited = work.feedback == "coverage" and work.mode is Mode.EAGER and work.calls >= _FEWEST_CALLS
        if not (suited and known.proven and seeds) or work.isolate or work.sweeps:
            return None
        if not (chance(rng, WEIGHTS.probe_comparisons) and (sites := self._coverage.one_way(work.owner))):
            return None

        def run(case: Case, watch: Watch) -> Log[Site]:
            if (outcome := self._child.ask(work, watch.source)).failed:
                # An earlier case may have left a thread running, or the heap damaged.
                if self._child.recent:
                    raise _Died(outcome)
                return {}
            (outcome,) = self._child.run(work, [case], result)
            result.accepted += outcome.ending is Ending.RETURNED
            search.learn(Proposal(case, Source.OPERANDS), outcome)
            if outcome.failed or (outcome := self._child.ask(work, _STOP_WATCHING.source)).failed:
                raise _Died(outcome)
            return watch.read(outcome.text)

        seed = rng.choice(seeds)
        try:
            log = run(seed, Watch(sites))
            candidates = _from_numbers(seed, log, run, rng) if log else {}
        except _Died as death:
            self._child.end(work)  # One that has survived would go on watching.
            return death.outcome
        if havoc.is_parser(work.target) and chance(rng, WEIGHTS.operands_in_bytes):
            for (site, _), compared in log.items():
                candidates.setdefault(site, []).extend(operands.replacements(seed, compared))
        search.suggest(self._choose(candidates, rng))
        return None

    def _choose(self, candidates: _Candidates, rng: Random) -> list[Case]:
        chosen: dict[Case, None] = {}
        for site in sorted(candidates, key=self._tries.__getitem__):
            if len(chosen) < WEIGHTS.cases_of_a_probe and candidates[site]:
                self._tries[site] += 1
                rng.shuffle(candidates[site])
                chosen |= dict.fromkeys(make() for make in candidates[site][:_MOST_CASES_PER_COMPARISON])
        return list(chosen)


def _from_numbers(seed: Case, log: Log[Site], run: Callable[[Case, Watch], Log[Site]], rng: Random) -> _Candidates:
    """Move a few of the seed's integers by one, each in a run of its own, and solve for what that changes."""
    candidates: _Candidates = defaultdict(list)
    reached, variables = Watch(list({site for site, _ in log})), operands.variables(seed)
    for variable in rng.sample(variables, min(len(variables), WEIGHTS.numbers_of_a_probe)):
        # A number may stand at either end of what is valid. A size of zero would take another way through the kernel.
        step = rng.choice((-1, 1)) if variable.value > 1 else 1
        if is_affordable(moved := variable.set_to(variable.value + step)):
            for site, make in operands.solutions(variable, step, log, run(moved, reached)):
                candidates[site].append(make)
    return candidates
