"""The Hypothesis strategy for a whole call of one target."""

import functools
from collections.abc import Sequence
from random import Random
from typing import Any

from hypothesis import strategies as st

from fuzzcrash.case.model import Call, Case
from fuzzcrash.case.traits import is_affordable
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed, mutate_once
from fuzzcrash.generate.valid.guess import guess
from fuzzcrash.generate.weights import WEIGHTS, chance

_STEPS = 256


class DrawnRandom(Random):
    """Lets Hypothesis make, and so shrink, the choices of code that is written for `random`.

    `st.randoms` draws its floats mostly at their extremes, which would turn every probability into a coin flip.
    """

    def __init__(self, draw: st.DrawFn) -> None:
        super().__init__(0)
        self._draw = draw

    def getrandbits(self, bits: int) -> int:
        return self._draw(_below(1 << bits))

    def random(self) -> float:
        return self._draw(_below(_STEPS)) / _STEPS

    def choice(self, options: Any) -> Any:
        return options[self._draw(_below(len(options)))]


@functools.cache
def _below(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


@st.composite
def _from_signature(draw: st.DrawFn, target: Target, donors: Sequence[Call]) -> Case:
    return guess(target, DrawnRandom(draw), donors)


@st.composite
def _with_an_edge_case(draw: st.DrawFn, target: Target, case: Case) -> Case:
    return mutate_once(Seed(case), MutationContext(target, DrawnRandom(draw), lambda edge: draw(edge.strategy)))


@st.composite
def whole_calls(draw: st.DrawFn, target: Target, valid: Sequence[Case], donors: Sequence[Call] = ()) -> Case:
    """A valid call, or one built from the signature, with a few edge cases. It shrinks towards fewer of them."""
    rng = DrawnRandom(draw)
    known = valid and not chance(rng, WEIGHTS.call_from_signature)
    case: Case = rng.choice(valid) if known else draw(_from_signature(target, donors))
    more = WEIGHTS.first_edge
    while chance(rng, more):
        broken = draw(_with_an_edge_case(target, case))
        case, more = broken if is_affordable(broken) else case, WEIGHTS.next_edge
    return case
