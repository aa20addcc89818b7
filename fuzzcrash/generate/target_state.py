"""What a campaign has learnt of one target, and the compressed form in which that is sent to a lane and stored.

A lane is a worker process, and a slice is one turn of a lane on one target. The controller is the process that
hands out the slices.
"""

import json
import re
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, NamedTuple

import msgspec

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
"""The start of a model's error: the exception's class and the node that raised it. It quotes no data."""
_Int = Annotated[int, msgspec.Meta(gt=-(2**63), le=2**63 - 1)]


@dataclass
class ErrorSeed:
    """An error that the target has raised, with a case that raises it. Mutating that case may get past the check."""

    case: Case
    error: str
    hits: int = 1


@dataclass
class TargetState:
    """The cases that the search of one target starts from, and the counts that steer it."""

    valid: list[Case] = field(default_factory=list)
    """Ordinary calls that were accepted, or that the corpus says will be."""
    proven: bool = False
    """Whether this version of TensorFlow has accepted one of them."""
    accepted_broken: list[Case] = field(default_factory=list)
    """Calls that were accepted in spite of a bad argument. Mutating them finds bugs that need two things wrong."""
    coverage_seeds: list[Case] = field(default_factory=list)
    """Calls that were the first to reach a block of native code. One that raised is kept only for a parser."""
    error_seeds: dict[str, ErrorSeed] = field(default_factory=dict)
    compared: set[int] = field(default_factory=set)
    """A checksum of each kind of case whose answers have been compared."""
    runs: Counter[Trait] = field(default_factory=Counter)
    deaths: Counter[Trait] = field(default_factory=Counter)
    """For each trait, `runs` counts the cases that had it, and `deaths` those of them that ended their process."""
    new_seeds: list[Case] = field(default_factory=list)
    """The coverage seeds that this slice has found."""
    sweep: SweepState = field(default_factory=SweepState)


class Origin(Enum):
    """Where a packed state comes from. That of an earlier run is read from disk, so a stranger may have written it."""

    THIS_RUN = auto()
    STOPPED_RUN = auto()
    FINISHED_RUN = auto()


class Packed(NamedTuple):
    """A `TargetState` compressed into `data`, with the few facts that the controller needs beside it.

    The controller passes `data` between lanes and the database without opening it, so the cost of scheduling does not
    grow with what has been learnt.
    """

    valid: tuple[Case, ...] = ()
    """The first few valid calls. Before the target's first slice of a run, all the calls that the corpus has for it."""
    proven: bool = False
    error: str = ""
    """The error that stops the most calls."""
    data: bytes = b""
    origin: Origin = Origin.THIS_RUN
    new_seeds: tuple[str, ...] = ()
    """The latest coverage seeds as JSON, which `data` may lack."""

    def after(self, rival: "Packed") -> "Packed":
        """This state, with the new coverage seeds of the one that it replaces, which another lane made meanwhile.

        Their blocks already count as reached, so no later case would be kept in their place.
        """
        return self._replace(new_seeds=(*rival.new_seeds, *self.new_seeds)[-MOST_COVERAGE_SEEDS:])


@dataclass
class _Stored:
    """A `TargetState` as JSON. The names of these fields are part of the database's format."""

    valid: list[Any]
    odd: list[Any]
    """`accepted_broken`."""
    checks: dict[str, tuple[Any, str, _Int]]
    """`error_seeds`."""
    compared: list[_Int]
    deaths: dict[str, tuple[_Int, _Int]]
    """The deaths and the runs of each trait."""
    novel: list[Any] = field(default_factory=list)
    """`coverage_seeds`. The fields after it are those of the sweep."""
    bases: list[tuple[Any, bool, _Int, list[_Int], list[_Int], _Int, _Int]] = field(default_factory=list)
    outlines: list[_Int] = field(default_factory=list)
    deadly_moves: dict[str, _Int] = field(default_factory=dict)
    order: _Int = 1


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
        known.sweep.order,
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
    """The state that was packed, or a new one if that is damaged. `admits` says which cases from disk may run."""
    try:
        # JSON cannot refer to a list twice, so `_LARGEST` bounds it. msgspec's own parser would refuse a NaN.
        stored = msgspec.convert(json.loads(zlib.decompressobj().decompress(packed.data, _LARGEST)), _Stored)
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
        known.sweep = SweepState(bases, stored.outlines, stored.deadly_moves, stored.order)
    except (ValueError, msgspec.ValidationError, RecursionError, zlib.error):
        return TargetState(list(packed.valid))
    if packed.origin is not Origin.THIS_RUN:
        for cases in known.valid, known.accepted_broken, known.coverage_seeds:
            cases[:] = filter(admits, cases)
        known.error_seeds = {key: seed for key, seed in known.error_seeds.items() if admits(seed.case)}
        known.sweep.bases = [base for base in bases if base.is_sound() and admits(base.case)]
        known.proven &= bool(known.valid)
        if any(case.runs_a_model and case not in known.valid for case in packed.valid):
            # A model's examples are never stored, and each run must see whether it accepts them. A corpus call that
            # the state lacks is different: an earlier run has already tried it and dropped it.
            known.valid, known.proven = list(dict.fromkeys([*packed.valid, *known.valid])), False
    if packed.origin is Origin.FINISHED_RUN:
        # A new campaign must hit the known crashes again, so it is not given `deaths`, which would steer it away.
        known.valid = [*packed.valid, *(case for case in known.valid if case not in packed.valid)]
        # The sweep goes on where it stopped, unless one of its cases crashed: then it starts again.
        known.sweep = SweepState() if stored.deadly_moves else known.sweep
    else:
        for text, (deaths, runs) in stored.deaths.items():
            if trait := Trait.parse(text):
                known.deaths[trait], known.runs[trait] = deaths, runs
    return known


def without(packed: Packed, private: PrivateData) -> Packed:
    """A model's state without the cases that hold private data, and without its errors, which may quote weights."""
    if packed.origin is not Origin.THIS_RUN or not packed.data:
        return packed
    known = unpack(packed, lambda _: True)
    for cases in known.valid, known.accepted_broken, known.coverage_seeds:
        cases[:] = [case for case in cases if not private.is_in(case)]
    known.error_seeds = {}
    known.sweep.bases = [base for base in known.sweep.bases if not private.is_in(base.case)]
    return pack(known)._replace(error="".join(_KIND_AND_NODE.findall(packed.error)))
