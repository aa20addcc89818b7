"""The search of a model's signature: a target of which only the inputs may change."""

from collections.abc import Iterator

from fuzzcrash.case.model import Case
from fuzzcrash.case.traits import EXTREME, Aspect, is_affordable
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.explorer import Explorer
from fuzzcrash.generate.formats.havoc import havoc
from fuzzcrash.generate.models import model_inputs, model_mutations
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed
from fuzzcrash.generate.search import Brief, Proposal, Source
from fuzzcrash.generate.sweep.neighbours import MOST_MUTATIONS
from fuzzcrash.generate.target_state import TargetState
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.sandbox.models.model import Entry


def _entry_of(target: Target) -> Entry:
    assert target.entry
    return target.entry


def neighbours_of_a_crash(case: Case, ctx: MutationContext) -> Iterator[Case]:
    return (model_mutations.mutate(Seed(case), ctx) for _ in range(MOST_MUTATIONS))


def is_outside_the_declared_shapes(case: Case, target: Target) -> bool:
    return bool(model_inputs.outside(case, _entry_of(target)))


def has_no_empty_input(case: Case, target: Target) -> bool:
    return not model_inputs.empty_inputs(case, _entry_of(target))


class SignatureSearch(Explorer):
    def __init__(self, ctx: MutationContext, known: TargetState, brief: Brief) -> None:
        super().__init__(ctx, known, brief)
        self._entry = _entry_of(ctx.target)

    def _guess(self) -> Case:
        return model_inputs.guess(self._ctx.target, self._rng)

    def _mutate(self, seed: Seed) -> Case:
        return model_mutations.mutate(seed, self._ctx)

    def _repair(self, seed: Seed, error: str) -> Case:
        return model_mutations.repaired(seed, error, self._ctx)

    def _may_run(self, case: Case) -> bool:
        """Always: a model's fixed shapes may be of any size, and its mutations already bound the open ones."""
        return True

    def _may_sweep(self, case: Case) -> bool:
        return not model_inputs.misfit(case, self._entry) and is_affordable(case)

    def _is_ordinary(self, proposal: Proposal) -> bool:
        """A model's valid inputs are often large, so a large axis is ordinary in a guess or a repair."""
        if model_inputs.outside(proposal.case, self._entry):
            return False
        if proposal.source in (Source.GUESS, Source.REPAIR):
            return {trait.aspect for trait in proposal.traits} & EXTREME <= {Aspect.LARGE_AXIS}
        return proposal.is_ordinary

    def _does_work(self, case: Case) -> bool:
        """A model that accepts only empty inputs has not been reached, so the search for a valid call goes on."""
        return has_no_empty_input(case, self._ctx.target)

    def _propose(self) -> Proposal:
        known, ctx, rng, entry = self.known, self._ctx, self._rng, self._entry
        if known.valid and self._suggested:
            return Proposal(model_inputs.conformed(self._suggested.pop(), entry, known.valid[0]), Source.OPERANDS)
        has_strings = any(one.dtype == "string" for one in entry.inputs)
        if has_strings and ctx.chance(WEIGHTS.havoc_in_an_input) and (case := havoc(known, ctx.target, rng)):
            return Proposal(case, Source.HAVOC)
        if known.valid and ctx.chance(WEIGHTS.accepted_seed):
            return self._from_an_accepted_seed()
        if known.accepted_broken and not known.valid and ctx.chance(WEIGHTS.broken_seed):
            return self._mutated(rng.choice(known.accepted_broken))
        if known.error_seeds and ctx.chance(WEIGHTS.error_seed_at_first):
            return self._from_an_error_seed()
        return Proposal(self._guess(), Source.GUESS)
