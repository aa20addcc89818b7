"""Choose the next case for one target, and learn from how each case ended."""

from collections.abc import Sequence
from random import Random

from fuzzcrash.case.model import TRACED, Call, Case, Mode
from fuzzcrash.case.traits import EXTREME, Trait, in_form, in_mode, is_affordable, is_ordinary, traits
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.guess import guess, wild
from fuzzcrash.generate.mutate_case import Seed, in_other_dtypes, mutate
from fuzzcrash.generate.mutate_value import MutationContext
from fuzzcrash.generate.repair import repair, template
from fuzzcrash.generate.strategies import Pool
from fuzzcrash.generate.target_state import MOST_COVERAGE_SEEDS, ErrorSeed, TargetState
from fuzzcrash.sandbox.outcome import Ending, Outcome

MOST_VALID, MOST_ERRORS = 24, 48
_WORTH_OF_A_BLOCK = 0.05
"""In new error messages."""
# Echoes reach many blocks and few bugs, and there are always enough of them to fill a slice.
_SHARE_OF_ECHOES = 0.15


class Explorer:
    """Learns a valid call by repair, and then breaks it one thing at a time."""

    def __init__(
        self,
        target: Target,
        known: TargetState,
        donors: Sequence[Call],
        mode: Mode,
        rng: Random,
        pool: Pool,
        learning: bool,
        covering: bool = False,
    ) -> None:
        self.known, self.progress = known, 0.0
        self._donors, self._mode, self._rng = donors, mode, rng
        self._ctx = MutationContext(rng, pool, target)
        self._learning, self._covering = learning, covering
        self._seeds: dict[int, Seed] = {}
        self._seen: set[Trait] | None = None
        # What is looked up by a case's id holds the case too, or a later one could be given the same id.
        self._parents: dict[int, tuple[Case, ErrorSeed]] = {}
        self._echoes: list[Case] = []
        """Cases that reached new blocks, in other dtypes. The latest batch had those in `_echoed`."""
        self._echoed: dict[int, Case] = {}
        self._deadly: dict[Trait, float] = {}
        self._rate_traits()

    def _seed(self, case: Case) -> Seed:
        if id(case) not in self._seeds:
            self._seeds[id(case)] = Seed(case)
        return self._seeds[id(case)]

    def _from_a_check(self) -> Case:
        """Go on from a check that few cases reach: it lies behind the others."""
        checks = list(self.known.error_seeds.values())
        check = self._rng.choices(checks, [check.hits**-0.8 for check in checks])[0]
        seed = self._seed(check.case)
        if self._rng.random() < 0.15:
            return mutate(seed, self._ctx)
        case = repair(seed, check.error, self._ctx)
        while self._rng.random() < 0.2:
            case = repair(Seed(case), check.error, self._ctx)
        self._parents[id(case)] = case, check
        return case

    def _propose(self) -> Case:
        known, rng, roll = self.known, self._rng, self._rng.random()
        if self._echoes and rng.random() < _SHARE_OF_ECHOES:
            self._echoed[id(self._echoes[-1])] = self._echoes[-1]
            return self._echoes.pop()
        if known.valid and roll < 0.82:
            source = known.accepted_broken if known.accepted_broken and roll < 0.2 else known.valid
            # The first ones come from the corpus, and are the most natural.
            start = source[min(rng.randrange(len(source)), rng.randrange(len(source)))]
            if known.coverage_seeds and rng.random() < 0.5:
                start = known.coverage_seeds[
                    max(rng.randrange(len(known.coverage_seeds)), rng.randrange(len(known.coverage_seeds)))
                ]
            case = mutate(self._seed(start), self._ctx)
            # A compile costs as much as a hundred eager calls, too much to spend on one that is all but ordinary.
            timid = self._mode in TRACED and rng.random() < 0.75 and is_ordinary(case)
            if self._mode in TRACED and roll < 0.4:
                # Unknown shapes get past shape inference, and constants are folded.
                case = in_form(case, "unshaped" if roll < 0.28 else "numpy")
            return self._propose() if timid else case
        roll = rng.random()
        if known.error_seeds and roll < (0.45 if known.valid else 0.7):
            return self._from_a_check()
        if roll > (0.55 if known.valid else 0.94):
            return wild(self._ctx.target, rng, self._ctx.pool)
        return guess(self._ctx.target, rng, self._donors)

    def batch(self, size: int) -> list[Case]:
        """The next cases. Most of those that look like ones that have cost a child before are passed over."""
        self._parents.clear()
        self._echoed.clear()
        cases: list[Case] = []
        for _ in range(size * 8):
            case = self._propose()
            risk = max(self._deadly.get(trait, 0.0) for trait in traits(case)) if self._deadly else 0
            if is_affordable(case) and not (risk and self._rng.random() < risk):
                cases.append(case if case.mode == self._mode else in_mode(case, self._mode))
            if len(cases) == size:
                break
        return cases or [in_mode(guess(self._ctx.target, self._rng), self._mode)]

    def _rate_traits(self) -> None:
        runs, deaths = self.known.runs, self.known.deaths
        self._deadly = {
            trait: 1 - 0.5 ** min(count, 7) for trait, count in deaths.items() if count > 0.12 * runs[trait] + 0.8
        }

    def learn(self, case: Case, outcome: Outcome) -> None:
        known = self.known
        if known.deaths or outcome.failed:
            described = traits(case)
            known.runs.update(described)
            if outcome.failed:
                known.deaths.update(described)
                self._rate_traits()
                return
        self._note_blocks(case, outcome)
        if not self._learning:
            return
        if outcome.ending is Ending.RETURNED:
            if len(known.valid) < 4 or self._rng.random() < 0.15:
                self._accepted(case)
        elif (check := known.error_seeds.get(key := template(outcome.text))) is not None:
            check.hits += 1
            # One message may guard several arguments, so a repair that seems to change nothing is often kept.
            repaired = id(case) in self._parents and self._parents[id(case)][1] is check
            if self._rng.random() < (0.4 if repaired else 0.03) and is_ordinary(case):
                check.case, check.error = case, outcome.text
        else:
            if len(known.error_seeds) >= MOST_ERRORS:
                del known.error_seeds[self._rng.choice(list(known.error_seeds))]
            self.progress += 1 if len(known.error_seeds) < MOST_ERRORS - 1 else 0.1
            known.error_seeds[key] = ErrorSeed(case, outcome.text)

    def _note_blocks(self, case: Case, outcome: Outcome) -> None:
        known = self.known
        if not (outcome.fresh and self._covering) or id(case) in self._echoed:
            return
        self.progress += outcome.fresh * _WORTH_OF_A_BLOCK
        if not self._learning:
            return
        if self._ctx.target.op:
            self._echoes += in_other_dtypes(Seed(case), self._ctx.target)
        if outcome.ending is Ending.RAISED:
            # It got further than the others that end in this error.
            if check := known.error_seeds.get(template(outcome.text)):
                check.case, check.error, check.hits = case, outcome.text, (check.hits + 1) // 2
        elif case.calls[case.main].api == self._ctx.target.name:
            if len(known.coverage_seeds) >= MOST_COVERAGE_SEEDS:
                del known.coverage_seeds[self._rng.randrange(MOST_COVERAGE_SEEDS // 2)]
            known.coverage_seeds.append(case)
            known.new_seeds.append(case)

    def _accepted(self, case: Case) -> None:
        known = self.known
        if case.calls[case.main].api != self._ctx.target.name or case.calls[-1].api == "predict":
            return
        if self._seen is None:
            self._seen = set().union(*map(traits, known.valid + known.accepted_broken))
        described = traits(case)
        ordinary = not any(trait.aspect in EXTREME for trait in described)
        if described <= self._seen and (known.valid or not ordinary):
            return
        self._seen |= described
        self.progress += 10 if ordinary and not known.valid else 0.05
        kept = (
            known.valid if ordinary or (not known.valid and len(known.accepted_broken) > 8) else known.accepted_broken
        )
        if len(kept) >= MOST_VALID:
            del kept[self._rng.randrange(MOST_VALID // 3, MOST_VALID)]
        kept.append(case)
        known.proven = bool(known.valid)

    def prove(self, case: Case, outcome: Outcome) -> None:
        """Keep a call from the corpus that this version accepts. The error of one that it refuses starts a repair."""
        if outcome.ending is Ending.RETURNED:
            self.known.proven = True
            self._note_blocks(case, outcome)
        else:
            self.known.valid[:] = [other for other in self.known.valid if other is not case]
            self.learn(case, outcome)
