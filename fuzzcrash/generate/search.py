"""Choose the next case for one target, and learn from how each case ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from fuzzcrash.case.model import TRACED, Call, Case, Mode
from fuzzcrash.case.traits import EXTREME, Aspect, Trait, in_form, in_mode, is_affordable, is_ordinary, traits
from fuzzcrash.generate.formats.havoc import havoc, is_parser
from fuzzcrash.generate.models import model_inputs, model_mutations
from fuzzcrash.generate.mutate import extensions, pool
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed, break_many, grown_to_shard, in_other_dtypes, mutate
from fuzzcrash.generate.mutate.repair import repair, template
from fuzzcrash.generate.mutate.strategies import whole_calls
from fuzzcrash.generate.sweep.sweep import Step, Sweep
from fuzzcrash.generate.target_state import MOST_COVERAGE_SEEDS, ErrorSeed, TargetState
from fuzzcrash.generate.valid.guess import guess
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.sandbox.models.model import Entry
from fuzzcrash.sandbox.outcome import Ending, Outcome

MOST_VALID, MOST_ERRORS = 24, 48
_WORTH_OF_A_BLOCK = 0.05
"""In new error messages."""
_TRIES_FOR_A_CASE = 16
_FIRST_BASES = 3


class Source(Enum):
    """How a case was made."""

    DRAWN_CALL = auto()
    GUESS = auto()
    MUTATION = auto()
    REPAIR = auto()
    DTYPE_VARIANT = auto()
    SWEEP = auto()
    OPERANDS = auto()
    HAVOC = auto()
    EXTENSION = auto()
    SHARDED = auto()
    NEIGHBOUR = auto()


@dataclass(slots=True)
class Proposal:
    case: Case
    source: Source
    parent: Case | None = None
    """The case that it was made from."""
    edges: int = 0
    """How many drawn edge cases went into it since then."""
    error_seed: ErrorSeed | None = None
    """The error that it is to get past."""
    step: Step | None = None
    _traits: set[Trait] | None = None

    @property
    def traits(self) -> set[Trait]:
        if self._traits is None:
            self._traits = traits(self.case)
        return self._traits

    @property
    def is_ordinary(self) -> bool:
        return not any(trait.aspect in EXTREME for trait in self.traits)


class Explorer:
    """Learns a valid call by repair, and then breaks it one thing at a time."""

    def __init__(
        self,
        ctx: MutationContext,
        known: TargetState,
        donors: Sequence[Call] = (),
        mode: Mode = Mode.EAGER,
        learning: bool = True,
        covering: bool = False,
        sweep: Sweep | None = None,
        threaded: bool = False,
    ) -> None:
        """Without `learning`, no case becomes a seed. With `covering`, new blocks count as progress.

        Where kernels are `threaded`, some cases are large enough to be split into shards.
        """
        self.known, self.progress = known, 0.0
        self.suggested: list[Case] = []
        """Cases that may turn a comparison, which run next."""
        self._parses = covering and is_parser(ctx.target)
        self._ctx, self._rng, self._donors, self._mode = ctx, ctx.rng, donors, mode
        self._learning, self._covering, self._sweep, self._threaded = learning, covering, sweep, threaded
        self._seeds: dict[int, Seed] = {}
        """By the id of the case, which the seed keeps alive."""
        self._seen: set[Trait] | None = None
        self._dtype_variants: list[Proposal] = []
        self._drawn: list[tuple[Case, int]] = []
        """Drawn calls that are waiting, each with its uses so far. It runs first as it is, and then mutated."""
        self._deadly: dict[Trait, float] = {}
        self._rate_traits()

    def _seed(self, case: Case) -> Seed:
        if id(case) not in self._seeds:
            self._seeds[id(case)] = Seed(case)
        return self._seeds[id(case)]

    def _mutated(self, case: Case) -> Proposal:
        change = model_mutations.mutate if self._ctx.target.entry else mutate
        return Proposal(change(self._seed(case), self._ctx), Source.MUTATION, case)

    def _draw_calls(self) -> None:
        strategy = whole_calls(self._ctx.target, tuple(self.known.valid), self._donors)
        # Hypothesis always starts with the simplest example, which is a call that is known already.
        calls = pool.draw(strategy, WEIGHTS.calls_in_a_draw + 1, str(self._rng.random()))[1:]
        self._drawn = [(case, use) for use in range(WEIGHTS.uses_of_a_drawn_call) for case in calls][::-1]

    def _from_an_accepted_seed(self) -> Proposal:
        known, ctx, rng = self.known, self._ctx, self._rng
        if known.coverage_seeds and ctx.chance(WEIGHTS.coverage_seed):
            # The latest ones have been mutated least.
            seeds, pick = known.coverage_seeds, max
        else:
            # The first ones come from the corpus, and are the most natural.
            broken = known.accepted_broken and ctx.chance(WEIGHTS.broken_seed)
            seeds, pick = known.accepted_broken if broken else known.valid, min
        proposal = self._mutated(seeds[pick(rng.randrange(len(seeds)), rng.randrange(len(seeds)))])
        if self._mode in TRACED:
            if ctx.chance(WEIGHTS.skip_ordinary) and is_ordinary(proposal.case):
                return self._propose()
            if ctx.chance(WEIGHTS.unknown_shapes):
                proposal.case = in_form(proposal.case, "unshaped")
            elif ctx.chance(WEIGHTS.constants):
                proposal.case = in_form(proposal.case, "numpy")
        return proposal

    def _from_an_error_seed(self) -> Proposal:
        """Go on from an error that few cases reach, because its check lies behind the others."""
        ctx, seeds = self._ctx, list(self.known.error_seeds.values())
        start = self._rng.choices(seeds, [seed.hits**-WEIGHTS.rarity_of_an_error for seed in seeds])[0]
        if ctx.chance(WEIGHTS.mutate_error_seed):
            return self._mutated(start.case)
        mend = model_mutations.repaired if ctx.target.entry else repair
        case = mend(self._seed(start.case), start.error, ctx)
        while ctx.chance(WEIGHTS.repair_again):
            case = mend(Seed(case), start.error, ctx)
        return Proposal(case, Source.REPAIR, start.case, error_seed=start)

    def _propose_inputs(self, entry: Entry) -> Proposal:
        """The next case for a model's signature."""
        known, ctx, rng = self.known, self._ctx, self._rng
        if known.valid and self.suggested:
            return Proposal(model_inputs.conformed(self.suggested.pop(), entry, known.valid[0]), Source.OPERANDS)
        has_strings = any(one.dtype == "string" for one in entry.inputs)
        if has_strings and ctx.chance(WEIGHTS.havoc_in_an_input) and (case := havoc(known, ctx.target, rng)):
            return Proposal(case, Source.HAVOC)
        if known.valid and ctx.chance(WEIGHTS.accepted_seed):
            return self._from_an_accepted_seed()
        if known.accepted_broken and not known.valid and ctx.chance(WEIGHTS.broken_seed):
            return self._mutated(rng.choice(known.accepted_broken))
        if known.error_seeds and ctx.chance(WEIGHTS.error_seed_at_first):
            return self._from_an_error_seed()
        return Proposal(model_inputs.guess(ctx.target, rng), Source.GUESS)

    def _propose(self) -> Proposal:
        known, ctx = self.known, self._ctx
        ctx.edges = 0
        if ctx.target.entry:
            return self._propose_inputs(ctx.target.entry)
        if self.suggested:
            return Proposal(self.suggested.pop(), Source.OPERANDS)
        if self._parses and ctx.chance(WEIGHTS.havoc) and (case := havoc(known, ctx.target, self._rng)):
            return Proposal(case, Source.HAVOC)
        if extended := extensions.extended(known, ctx, self._mode):
            return Proposal(extended, Source.EXTENSION)
        if self._threaded and known.valid and ctx.chance(WEIGHTS.large_enough_to_shard):
            case = self._rng.choice(known.valid)
            return Proposal(mutate(Seed(grown_to_shard(self._seed(case), ctx)), ctx), Source.SHARDED, case)
        if self._dtype_variants and ctx.chance(WEIGHTS.dtype_variant):
            return self._dtype_variants.pop()
        if not self._drawn and ctx.chance(WEIGHTS.draw_calls):
            self._draw_calls()
        if self._drawn and ctx.chance(WEIGHTS.drawn_call):
            case, uses = self._drawn.pop()
            return self._mutated(case) if uses else Proposal(case, Source.DRAWN_CALL)
        if known.valid and ctx.chance(WEIGHTS.accepted_seed):
            return self._from_an_accepted_seed()
        if known.error_seeds and ctx.chance(WEIGHTS.error_seed if known.valid else WEIGHTS.error_seed_at_first):
            return self._from_an_error_seed()
        if ctx.chance(WEIGHTS.broken_guess if known.valid else WEIGHTS.broken_guess_at_first):
            case = guess(ctx.target, self._rng)
            return Proposal(break_many(case, ctx), Source.MUTATION, case)
        return Proposal(guess(ctx.target, self._rng, self._donors), Source.GUESS)

    def _swept(self, sweep: Sweep, size: int) -> list[Proposal]:
        known = self.known
        sweep.offer([*known.valid[:_FIRST_BASES], *known.coverage_seeds, *known.valid[_FIRST_BASES:]])
        steps = sweep.take(size, [trait for trait, risk in self._deadly.items() if risk > 0.5])
        if entry := self._ctx.target.entry:
            steps = [step for step in steps if not model_inputs.misfit(step.case, entry) and is_affordable(step.case)]
        return [Proposal(in_mode(step.case, self._mode), Source.SWEEP, step.base.case, step=step) for step in steps]

    def finish(self, unrun: Sequence[Proposal]) -> None:
        if self._sweep:
            self._sweep.finish(proposal.step for proposal in unrun if proposal.step)

    def batch(self, size: int) -> list[Proposal]:
        """The next cases. Most of those that look like ones that have cost a child before are passed over."""
        proposals: list[Proposal] = []
        is_due = self.known.proven and self._ctx.chance(WEIGHTS.sweep)
        if self._sweep and is_due and (proposals := self._swept(self._sweep, size)):
            return proposals
        for _ in range(size * _TRIES_FOR_A_CASE):
            proposal = self._propose()
            proposal.edges = self._ctx.edges
            if proposal.case.mode != self._mode:
                proposal.case = in_mode(proposal.case, self._mode)
            risk = max(self._deadly.get(trait, 0.0) for trait in proposal.traits) if self._deadly else 0
            # A model's fixed shapes may be of any size, and its own mutations bound the open ones.
            if (self._ctx.target.entry or is_affordable(proposal.case)) and not (risk and self._ctx.chance(risk)):
                proposals.append(proposal)
            if len(proposals) == size:
                break
        fresh = model_inputs.guess if self._ctx.target.entry else guess
        return proposals or [Proposal(in_mode(fresh(self._ctx.target, self._rng), self._mode), Source.GUESS)]

    def _rate_traits(self) -> None:
        """Once a trait is deadly, each further death halves the share of its cases that run."""
        runs, deaths = self.known.runs, self.known.deaths
        self._deadly = {
            trait: 1 - 0.5 ** min(count, 7)
            for trait, count in deaths.items()
            if count > WEIGHTS.deadly_share * runs[trait] + 0.8
        }

    def learn(self, proposal: Proposal, outcome: Outcome) -> None:
        known, ctx = self.known, self._ctx
        if self._sweep and proposal.step:
            self._sweep.learn(proposal.step, outcome)
        if known.deaths or outcome.failed:
            known.runs.update(proposal.traits)
            if outcome.failed:
                known.deaths.update(proposal.traits)
                self._rate_traits()
                return
        if proposal.source in (Source.EXTENSION, Source.SHARDED):  # They would make slow seeds.
            return
        if proposal.source is not Source.DTYPE_VARIANT:
            self._note_blocks(proposal.case, outcome)
        if not self._learning:
            return
        if outcome.ending is Ending.RETURNED:
            if len(known.valid) < 4 or ctx.chance(WEIGHTS.keep_accepted):
                self._accepted(proposal)
        elif (seed := known.error_seeds.get(key := template(outcome.text))) is not None:
            seed.hits += 1
            keep = WEIGHTS.keep_repair if proposal.error_seed is seed else WEIGHTS.keep_raising
            if ctx.chance(keep) and self._is_ordinary(proposal):
                seed.case, seed.error = proposal.case, outcome.text
        else:
            if len(known.error_seeds) >= MOST_ERRORS:
                del known.error_seeds[self._rng.choice(list(known.error_seeds))]
            self.progress += 1 if len(known.error_seeds) < MOST_ERRORS - 1 else 0.1
            known.error_seeds[key] = ErrorSeed(proposal.case, outcome.text)

    def _note_blocks(self, case: Case, outcome: Outcome) -> None:
        known = self.known
        if not (outcome.fresh and self._covering):
            return
        self.progress += outcome.fresh * _WORTH_OF_A_BLOCK
        if not self._learning:
            return
        if self._ctx.target.op:
            variants = in_other_dtypes(Seed(case), self._ctx.target)
            self._dtype_variants += [Proposal(variant, Source.DTYPE_VARIANT, case) for variant in variants]
        if outcome.ending is Ending.RAISED and (seed := known.error_seeds.get(template(outcome.text))):
            # It got further than the others that end in this error.
            seed.case, seed.error, seed.hits = case, outcome.text, (seed.hits + 1) // 2
        # A decoder gives one message for all that it refuses, so only blocks tell such cases apart.
        kept = outcome.ending is Ending.RETURNED or (self._parses and WEIGHTS.havoc)
        if kept and case.calls[case.main].api == self._ctx.target.name:
            if len(known.coverage_seeds) >= MOST_COVERAGE_SEEDS:
                del known.coverage_seeds[self._rng.randrange(MOST_COVERAGE_SEEDS // 2)]
            known.coverage_seeds.append(case)
            known.new_seeds.append(case)

    def _is_ordinary(self, proposal: Proposal) -> bool:
        """The valid inputs of a model are often large, which those of an op need never be."""
        entry = self._ctx.target.entry
        if entry and model_inputs.outside(proposal.case, entry):
            return False
        if entry and proposal.source in (Source.GUESS, Source.REPAIR):
            return {trait.aspect for trait in proposal.traits} & EXTREME <= {Aspect.LARGE_AXIS}
        return proposal.is_ordinary

    def _accepted(self, proposal: Proposal) -> None:
        """Keep an accepted call that has a trait which no seed has."""
        known, case = self.known, proposal.case
        if case.calls[case.main].api != self._ctx.target.name or case.calls[-1].api == "predict":
            return
        if self._seen is None:
            self._seen = set().union(*map(traits, known.valid + known.accepted_broken))
        described, ordinary = proposal.traits, self._is_ordinary(proposal)
        if described <= self._seen and (known.valid or not ordinary):
            return
        self._seen |= described
        self.progress += 10 if ordinary and not known.valid else 0.05
        # A model that accepts only empty inputs has not been reached, so the search for a valid call goes on.
        entry = self._ctx.target.entry
        will_do = not known.valid and len(known.accepted_broken) > 8
        will_do = will_do and not (entry and model_inputs.empty_inputs(case, entry))
        kept = known.valid if ordinary or will_do else known.accepted_broken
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
            self.learn(Proposal(case, Source.GUESS), outcome)
