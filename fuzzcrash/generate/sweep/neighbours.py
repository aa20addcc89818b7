"""Cases next to one that has crashed, which may reach a second bug that the first one hides.

The search avoids all that resembles a known crash, and so it would never reach the code after the failing check. A size
of 1 or another setting often skips that check, while the rest of the case still breaks what follows.
"""

from collections.abc import Iterator

from fuzzcrash.case.model import Case
from fuzzcrash.case.traits import is_affordable
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed, mutate_once
from fuzzcrash.generate.sweep import ties
from fuzzcrash.generate.sweep.ties import Part, Way

MOST_MUTATIONS = 24


def of_a_crash(case: Case, ctx: MutationContext) -> Iterator[Case]:
    """Yield the cases one step from a crash: each size as 1, last axes first, each other setting, then mutations."""
    moves = [move for move in ties.moves(case, ctx.target) if len(move.places) == 1]
    to_one = [move for move in moves if move.new == 1 and move.places[0].part is Part.SIZE and move.way is Way.SMALLER]
    to_one.sort(key=lambda move: -move.places[0].position)
    yield from (ties.apply(case, move) for move in [*to_one, *(move for move in moves if move.way is Way.SETTING)])
    seed = Seed(case)
    yield from filter(is_affordable, (mutate_once(seed, ctx) for _ in range(MOST_MUTATIONS)))
