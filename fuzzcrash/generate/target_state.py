"""What is known of one target, and the packed form in which it travels to a lane and is stored."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from fuzzcrash.case import codec
from fuzzcrash.case.model import Case
from fuzzcrash.case.private_data import PrivateData
from fuzzcrash.case.traits import Trait
from fuzzcrash.generate.sweep_state import Base, SweepState

MOST_COVERAGE_SEEDS = 40
_MOST_TRAITS = 600
_MOST_SHOWN = 4
_LARGEST = 8 << 20
_KIND_AND_NODE = re.compile(r"^\w+(?:: at node [^\s:]+)?")


@dataclass
class ErrorSeed:
    """An error template, with a case that reaches it."""

    case: Case
    error: str
    hits: int = 1


@dataclass
class TargetState:
    valid: list[Case] = field(default_factory=list)
    """Ordinary calls that were accepted, or that the corpus says will be."""
    proven: bool = False
    """Whether this version has accepted one of them."""
    accepted_broken: list[Case] = field(default_factory=list)
    """Accepted calls with something already broken. They are the way to bugs that need two things wrong."""
    coverage_seeds: list[Case] = field(default_factory=list)
    """Calls that were the first to reach a block. Only a parser keeps those that raised."""
    error_seeds: dict[str, ErrorSeed] = field(default_factory=dict)
    compared: set[int] = field(default_factory=set)
    """A checksum of each kind of case whose answers have been compared."""
    runs: Counter[Trait] = field(default_factory=Counter)
    deaths: Counter[Trait] = field(default_factory=Counter)
    """How often a case with some trait cost a child, out of `runs`."""
    new_seeds: list[Case] = field(default_factory=list)
    """The coverage seeds that this slice has found."""
    sweep: SweepState = field(default_factory=SweepState)


class Origin(Enum):
    """Where a packed state comes from. One from disk may be a stranger's."""

    THIS_RUN = auto()
    STOPPED_RUN = auto()
    FINISHED_RUN = auto()


class Packed(NamedTuple):
    """A `TargetState` on its way. The controller never opens `data`, so its cost does not grow with what is known."""

    valid: tuple[Case, ...] = ()
    """The first few valid calls. Until there is `data`, all those of the corpus."""
    proven: bool = False
    error: str = ""
    """The error that stops the most calls."""
    data: bytes = b""
    origin: Origin = Origin.THIS_RUN
    new_seeds: tuple[str, ...] = ()
    """The latest coverage seeds as JSON, which `data` may lack."""

    def after(self, rival: "Packed") -> "Packed":
        """This state, with the coverage seeds of the one that it replaces. No later case can find their blocks anew."""
        return self._replace(new_seeds=(*rival.new_seeds, *self.new_seeds)[-MOST_COVERAGE_SEEDS:])


@dataclass
class _Stored:
    """A `TargetState` as JSON. The names of these fields are part of the database's format."""

    valid: list[object]
    odd: list[object]
    checks: dict[str, tuple[object, str, int]]
    compared: list[int]
    deaths: dict[str, tuple[int, int]]
    novel: list[object] = field(default_factory=list)
    bases: list[tuple[object, bool, int, list[int], list[int], int, int]] = field(default_factory=list)
    outlines: list[int] = field(default_factory=list)
    deadly_moves: dict[str, int] = field(default_factory=dict)


def pack(known: TargetState) -> Packed:
    stored = _Stored(
        [codec.encode(case) for case in known.valid],
        [codec.encode(case) for case in known.accepted_broken],
        {key: (codec.encode(seed.case), seed.error, seed.hits) for key, seed in known.error_seeds.items()},
        sorted(known.compared),
        {str(trait): (count, known.runs[trait]) for trait, count in sorted(known.deaths.most_common(_MOST_TRAITS))},
        [codec.encode(case) for case in known.coverage_seeds],
        [
            (codec.encode(base.case), base.onednn, base.may_grow, base.tried, base.leads, base.total, base.dtypes)
            for base in known.sweep.bases
        ],
        known.sweep.outlines,
        known.sweep.deaths,
    )
    data = zlib.compress(json.dumps(vars(stored), separators=(",", ":")).encode(), 1)
    commonest = max(known.error_seeds.values(), key=lambda seed: seed.hits, default=None)
    new_seeds = tuple(json.dumps(codec.encode(case)) for case in known.new_seeds[-MOST_COVERAGE_SEEDS:])
    return Packed(
        tuple(known.valid[:_MOST_SHOWN]),
        known.proven,
        commonest.error if commonest else "",
        data,
        Origin.THIS_RUN,
        new_seeds,
    )


def unpack(packed: Packed, admits: Callable[[Case], bool]) -> TargetState:
    """The state that was packed. What cannot be read is learnt again. `admits` says which cases from disk may run."""
    try:
        stored = codec.record(_Stored, json.loads(zlib.decompressobj().decompress(packed.data, _LARGEST)))
        if packed.new_seeds:
            merged = dict.fromkeys([*map(json.dumps, stored.novel), *packed.new_seeds])
            stored.novel = list(map(json.loads, list(merged)[-MOST_COVERAGE_SEEDS:]))
        known = TargetState(
            list(map(codec.decode, stored.valid)),
            packed.proven,
            list(map(codec.decode, stored.odd)),
            list(map(codec.decode, stored.novel)),
            {
                key: ErrorSeed(codec.decode(case), error, max(hits, 1))
                for key, (case, error, hits) in stored.checks.items()
            },
            set(stored.compared),
        )
        bases = [Base(codec.decode(case), *rest) for case, *rest in stored.bases]  # type: ignore[arg-type]
        known.sweep = SweepState(bases, stored.outlines, stored.deadly_moves)
    except (ValueError, RecursionError, zlib.error):
        return TargetState(list(packed.valid))
    if packed.origin is not Origin.THIS_RUN:
        for cases in known.valid, known.accepted_broken, known.coverage_seeds:
            cases[:] = filter(admits, cases)
        known.error_seeds = {key: seed for key, seed in known.error_seeds.items() if admits(seed.case)}
        known.sweep.bases = [base for base in bases if base.is_sound() and admits(base.case)]
        known.proven &= bool(known.valid)
        if any(case.runs_a_model and case not in known.valid for case in packed.valid):
            # A model's examples are never stored, and each run must see whether it accepts them.
            known.valid, known.proven = list(dict.fromkeys([*packed.valid, *known.valid])), False
    if packed.origin is Origin.FINISHED_RUN:
        # A new campaign must hit the known crashes again, so it does not yet steer clear of them.
        known.valid = [*packed.valid, *(case for case in known.valid if case not in packed.valid)]
        # The sweep goes on where it stopped. Only that of a target which has crashed starts again.
        known.sweep = SweepState() if stored.deadly_moves else known.sweep
    else:
        for text, (deaths, runs) in stored.deaths.items():
            if trait := Trait.parse(text):
                known.deaths[trait], known.runs[trait] = deaths, runs
    return known


def without(packed: Packed, private: PrivateData) -> Packed:
    """A model's state less each case that holds private data. Its errors go too: they may quote its weights."""
    if packed.origin is not Origin.THIS_RUN or not packed.data:
        return packed
    known = unpack(packed, lambda _: True)
    for cases in known.valid, known.accepted_broken, known.coverage_seeds:
        cases[:] = [case for case in cases if not private.is_in(case)]
    known.error_seeds = {}
    known.sweep.bases = [base for base in known.sweep.bases if not private.is_in(base.case)]
    return pack(known)._replace(error="".join(_KIND_AND_NODE.findall(packed.error)))
