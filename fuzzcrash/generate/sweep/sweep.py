"""Go through the moves of a target's valid calls: each alone, then the accepted ones in each dtype, then in pairs.

A move that the kernel accepts is a lead, because a tie is broken and no check has noticed. The sweep runs under exact
bounds, where a lead that reads or writes out of bounds is a crash.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from random import Random
from typing import NamedTuple

from fuzzcrash.case.model import Case, Const, Tensor
from fuzzcrash.case.slots import slots
from fuzzcrash.case.traits import Trait, is_ordinary, traits
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.mutate.mutate_case import Seed, in_other_dtypes
from fuzzcrash.generate.sweep import ties
from fuzzcrash.generate.sweep.ties import Move, Part, Way
from fuzzcrash.generate.sweep_state import GROWN_FROM_A_BASE, MOST_LEADS, Base, Stage, SweepState
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.sandbox.outcome import Ending, Outcome

_MOST_BASES, _MOST_ELEMENTS = 10, 4096
_MOST_EVER, _MOST_EVER_WITH_ONEDNN = 300, 5
_NO_LEAD = (Way.FLOAT, Way.LIMIT, Way.EMPTY_BUT_HUGE, Way.CONVERSION)
"""Most kernels rightly accept any value as data, and any empty tensor, so these moves are only tried alone."""


class Step(NamedTuple):
    """One case of a sweep."""

    case: Case
    base: Base
    moves: tuple[Move, ...]
    stage: Stage
    number: int
    """Its position in its stage."""


def _outline(case: Case) -> int:
    """The same for two calls that differ only in their dtypes and their data."""
    parts = [
        (slot.name, slot.value.shape if isinstance(slot.value, Tensor) else slot.value.value)
        for slot in slots(case)
        if isinstance(slot.value, Tensor | Const)
    ]
    return zlib.crc32(ascii([case.apis(), parts]).encode())


class _Listed:
    """What is worked out from a base once for each slice."""

    def __init__(self, base: Base, target: Target) -> None:
        self.moves, self._base, self._target = ties.moves(base.case, target), base, target
        self.traits = traits(base.case)

    @cached_property
    def retyped(self) -> list[Case]:
        return in_other_dtypes(Seed(self._base.case), self._target) if self._target.op else []


class Sweep:
    def __init__(self, target: Target, state: SweepState, onednn: bool, rng: Random) -> None:
        """`state` is changed in place."""
        self._target, self._state, self._onednn, self._rng = target, state, onednn, rng
        self._listed: dict[int, _Listed] = {}
        self._offered: dict[int, Case] = {}

    def _own(self) -> list[Base]:
        return [base for base in self._state.bases if base.onednn == self._onednn]

    def _adopt(self, case: Case, may_grow: int = GROWN_FROM_A_BASE) -> bool:
        """Take an accepted call as a base, if it is ordinary and unlike the others."""
        outlines = self._state.outlines
        so_far = sum(outline & 1 == self._onednn for outline in outlines)
        if so_far >= (_MOST_EVER_WITH_ONEDNN if self._onednn else _MOST_EVER):
            return False
        if (outline := _outline(case) << 1 | self._onednn) in outlines or not is_ordinary(case):
            return False
        if any(value.size > _MOST_ELEMENTS for value in case.values() if isinstance(value, Tensor)):
            return False
        outlines.append(outline)
        self._state.bases.append(Base(case, self._onednn, may_grow))
        return True

    def offer(self, accepted: Iterable[Case]) -> None:
        """Adopt the first new one of these calls, once every base has had its moves alone."""
        own = [base for base in self._own() if any(base.untried()[: WEIGHTS.stages_of_a_sweep])]
        if len(own) < _MOST_BASES and not any(base.untried()[Stage.ALONE] for base in own):
            for case in accepted:
                if id(case) not in self._offered and self._adopt(self._offered.setdefault(id(case), case)):
                    return

    def _list(self, base: Base) -> _Listed:
        if id(base) not in self._listed:
            listed = self._listed[id(base)] = _Listed(base, self._target)
            # A new base has no total, and a stored one may have been listed by another release.
            if (base.total, base.dtypes) != (len(listed.moves), len(listed.retyped)):
                base.tried, base.leads = [0] * len(Stage), []
                base.total, base.dtypes = len(listed.moves), len(listed.retyped)
        return self._listed[id(base)]

    def _step(self, base: Base, stage: Stage, number: int) -> Step:
        listed, case = self._list(base), base.case
        chosen = [number]
        if stage is Stage.RETYPED:
            lead, dtype = divmod(number, base.dtypes)
            case, chosen = (listed.retyped or [case])[dtype % (len(listed.retyped) or 1)], [base.leads[lead]]
        elif stage is Stage.PAIRED:
            # Pairs are counted by their later lead, so that a new lead adds to the end.
            later = (1 + math.isqrt(1 + 8 * number)) // 2
            chosen = [base.leads[number - math.comb(later, 2)], base.leads[later]]
        return Step(case, base, tuple(listed.moves[one] for one in chosen), stage, number)

    def take(self, most: int, deadly: Iterable[Trait]) -> list[Step]:
        """The next cases of one stage. A move that has often crashed is passed over, to reach what lies behind it."""
        stages = list(Stage)[: WEIGHTS.stages_of_a_sweep]
        waiting = {stage: [base for base in self._own() if base.untried()[stage]] for stage in stages}
        if not (stages := [stage for stage in stages if waiting[stage]]):
            return []
        shares = WEIGHTS.moves_alone, WEIGHTS.leads_retyped, WEIGHTS.leads_paired
        stage = self._rng.choices(stages, [shares[stage] for stage in stages])[0]
        base, deaths = waiting[stage][0], self._state.deaths
        avoided, steps = set(deadly) - self._list(base).traits, list[Step]()
        while len(steps) < most and base.untried()[stage]:
            step = self._step(base, stage, base.tried[stage])
            base.tried[stage] += 1
            if deaths and any(deaths.get(move.kind, 0) >= WEIGHTS.deaths_of_a_move for move in step.moves):
                continue
            case = reduce(ties.apply, step.moves, step.case)
            if not (avoided and avoided & traits(case)):
                steps.append(step._replace(case=case))
        return steps

    def finish(self, unrun: Iterable[Step]) -> None:
        """End a slice. The steps that were taken and not run come again in the next."""
        for step in unrun:
            step.base.tried[step.stage] = min(step.base.tried[step.stage], step.number)
        self._state.bases[:] = [base for base in self._state.bases if any(base.untried()[: WEIGHTS.stages_of_a_sweep])]

    def learn(self, step: Step, outcome: Outcome) -> None:
        deaths = self._state.deaths
        if outcome.failed:
            deaths.update({move.kind: deaths.get(move.kind, 0) + 1 for move in step.moves})
        elif outcome.ending is Ending.RETURNED and step.stage is Stage.ALONE:
            self._note_lead(step, self._list(step.base).moves)

    def _note_lead(self, step: Step, moves: Sequence[Move]) -> None:
        base, (move,) = step.base, step.moves
        # A size of 1 or 2 cannot shrink without becoming empty or a broadcast, so a tie that grew whole is a new base.
        grew = move.way is Way.LARGER and len(move.places) > 1 and move.places[0].part is Part.SIZE
        if grew and base.may_grow > 0 and self._adopt(step.case, 0):
            base.may_grow -= 1
        elif move.way not in _NO_LEAD and len(base.leads) < MOST_LEADS:
            base.leads += [] if any(moves[lead].kind == move.kind for lead in base.leads) else [step.number]
