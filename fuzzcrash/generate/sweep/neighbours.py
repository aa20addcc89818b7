"""Look behind an abort. The search steers clear of all that resembles a crash, and so of the next check too.

A size of 1 or another setting often skips the code that aborts, while the rest of the case still breaks what follows.
"""

from collections.abc import Iterator

from fuzzcrash.case.model import Case
from fuzzcrash.case.traits import is_affordable
from fuzzcrash.generate.models import model_mutations
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed, mutate_once
from fuzzcrash.generate.sweep import ties
from fuzzcrash.generate.sweep.ties import Part, Way

_MOST_MUTATIONS = 24


def of_a_crash(case: Case, ctx: MutationContext) -> Iterator[Case]:
    """Cases one step from one that has crashed: each size as 1, last axes first, each other setting, and mutations."""
    if ctx.target.entry:
        yield from (model_mutations.mutate(Seed(case), ctx) for _ in range(_MOST_MUTATIONS))
        return
    moves = [move for move in ties.moves(case, ctx.target) if len(move.places) == 1]
    to_one = [move for move in moves if move.new == 1 and move.places[0].part is Part.SIZE and move.way is Way.SMALLER]
    to_one.sort(key=lambda move: -move.places[0].position)
    yield from (ties.apply(case, move) for move in [*to_one, *(move for move in moves if move.way is Way.SETTING)])
    seed = Seed(case)
    yield from filter(is_affordable, (mutate_once(seed, ctx) for _ in range(_MOST_MUTATIONS)))
