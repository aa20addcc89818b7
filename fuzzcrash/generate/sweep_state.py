"""How far the sweep of one target has got. A campaign stores this with the rest of the target's state.

`sweep/sweep.py` explains bases, leads and stages.
"""

import math
from dataclasses import dataclass, field
from enum import IntEnum

from fuzzcrash.case.model import Case
from fuzzcrash.generate.weights import WEIGHTS

ORDER_OF_MOVES = 2
"""The version of the order of `ties.moves`. A base that was stored under another one starts again."""
MOST_LEADS = 32
GROWN_FROM_A_BASE = 2
"""How many larger copies of a base may become bases themselves."""


class Stage(IntEnum):
    ALONE, RETYPED, PAIRED = range(3)


@dataclass
class Base:
    """A valid call, and how far its sweep has got. The numbers count in the order of `ties.moves`."""

    case: Case
    onednn: bool
    may_grow: int = GROWN_FROM_A_BASE
    """How many more of its larger copies may become bases."""
    tried: list[int] = field(default_factory=lambda: [0] * len(Stage))
    """For each stage, how many of its cases have been taken."""
    leads: list[int] = field(default_factory=list)
    """The positions of the moves that the kernel has accepted, one for each kind of move."""
    total: int = -1
    """The number of its moves, or -1 until they have been listed."""
    dtypes: int = 0
    """The number of other dtypes that it can be run in."""

    def is_sound(self) -> bool:
        """Whether the numbers that were read from a file make sense."""
        has_its_leads = len(self.leads) <= MOST_LEADS and all(0 <= lead < self.total for lead in self.leads)
        return has_its_leads and len(self.tried) == len(Stage) and min(self.tried) >= 0

    def untried(self) -> list[int]:
        """The number of cases left in each stage. oneDNN replaces few kernels, so it gets only the first stage."""
        leads = 0 if self.onednn else len(self.leads)
        totals = abs(self.total), leads * self.dtypes, math.comb(leads, 2)
        return [max(total - tried, 0) for total, tried in zip(totals, self.tried, strict=False)]


@dataclass
class SweepState:
    bases: list[Base] = field(default_factory=list)
    """The bases that have cases left."""
    outlines: list[int] = field(default_factory=list)
    """A checksum of every base so far, so that none is adopted twice. The lowest bit says whether oneDNN was on."""
    deaths: dict[str, int] = field(default_factory=dict)
    """How often each kind of move has killed a child."""
    order: int = ORDER_OF_MOVES
    """The order of moves in which the numbers of its bases count."""

    def untried(self) -> int:
        return sum(sum(base.untried()[: WEIGHTS.stages_of_a_sweep]) for base in self.bases)
