"""The search of an op, a function, a method or a layer: a target whose arguments may all change."""

from fuzzcrash.case.model import Case
from fuzzcrash.generate.explorer import Explorer
from fuzzcrash.generate.formats.havoc import havoc
from fuzzcrash.generate.mutate import extensions, pool
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed, break_many, grown_to_shard, mutate
from fuzzcrash.generate.mutate.repair import repair
from fuzzcrash.generate.mutate.strategies import whole_calls
from fuzzcrash.generate.search import Brief, Proposal, Source
from fuzzcrash.generate.target_state import TargetState
from fuzzcrash.generate.valid.guess import guess
from fuzzcrash.generate.weights import WEIGHTS


class CallSearch(Explorer):
    def __init__(self, ctx: MutationContext, known: TargetState, brief: Brief) -> None:
        super().__init__(ctx, known, brief)
        self._drawn: list[tuple[Case, int]] = []
        """Whole calls that Hypothesis has drawn, each with the number of its use. Use 0 runs it as it is."""

    def _guess(self) -> Case:
        return guess(self._ctx.target, self._rng)

    def _mutate(self, seed: Seed) -> Case:
        return mutate(seed, self._ctx)

    def _repair(self, seed: Seed, error: str) -> Case:
        return repair(seed, error, self._ctx)

    def _draw_calls(self) -> None:
        strategy = whole_calls(self._ctx.target, tuple(self.known.valid), self._brief.donors)
        # Hypothesis always starts with the simplest example, which is a call that is known already.
        calls = pool.draw(strategy, WEIGHTS.calls_in_a_draw + 1, str(self._rng.random()))[1:]
        self._drawn = [(case, use) for use in range(WEIGHTS.uses_of_a_drawn_call) for case in calls][::-1]

    def _propose(self) -> Proposal:
        known, ctx = self.known, self._ctx
        if self._suggested:
            return Proposal(self._suggested.pop(), Source.OPERANDS)
        if self._parses and ctx.chance(WEIGHTS.havoc) and (case := havoc(known, ctx.target, self._rng)):
            return Proposal(case, Source.HAVOC)
        if extended := extensions.extended(known, ctx, self._mode):
            return Proposal(extended, Source.EXTENSION)
        if self._brief.config.threads > 1 and known.valid and ctx.chance(WEIGHTS.large_enough_to_shard):
            case = self._rng.choice(known.valid)
            return Proposal(mutate(Seed(grown_to_shard(self._seed(case), ctx)), ctx), Source.SHARDED, case)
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
            case = self._guess()
            return Proposal(break_many(case, ctx), Source.MUTATION, case)
        return Proposal(guess(ctx.target, self._rng, self._brief.donors), Source.GUESS)
