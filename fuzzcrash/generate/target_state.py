"""What is known of one target, and the packed form in which it travels to a lane and is stored."""

import json
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fuzzcrash.case import codec
from fuzzcrash.case.model import Case

MOST_COVERAGE_SEEDS = 40
_MOST_TRAITS = 600
_MOST_SHOWN = 4
_LARGEST = 8 << 20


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
    odd: list[Case] = field(default_factory=list)
    """Accepted calls with something already broken. They are the way to bugs that need two things wrong."""
    novel: list[Case] = field(default_factory=list)
    """Accepted calls that were the first to reach a block."""
    checks: dict[str, ErrorSeed] = field(default_factory=dict)
    compared: set[int] = field(default_factory=set)
    """A checksum of each kind of case whose answers have been compared."""
    runs: Counter[str] = field(default_factory=Counter)
    deaths: Counter[str] = field(default_factory=Counter)
    """How often a case with some trait cost a child, out of `runs`."""
    news: list[Case] = field(default_factory=list)
    """The novel cases of this slice."""


class Packed(NamedTuple):
    """The controller never opens `data`, so its cost for a slice does not grow with what is known."""

    valid: tuple[Case, ...] = ()
    """The first few valid calls. Until there is `data`, all those of the corpus."""
    proven: bool = False
    error: str = ""
    """The error that stops the most calls."""
    data: bytes = b""
    origin: str = ""
    """"resumed" or "inherited" while `data` is as it was read from disk, where it may be a stranger's."""
    news: tuple[str, ...] = ()
    """The latest novel cases as JSON, which `data` may lack."""

    def after(self, rival: "Packed") -> "Packed":
        """This, in place of what another lane learnt meanwhile. No case can be the first to its blocks again."""
        return self._replace(news=(*rival.news, *self.news)[-MOST_COVERAGE_SEEDS:])


@dataclass
class _Stored:
    valid: list[object]
    odd: list[object]
    checks: dict[str, tuple[object, str, int]]
    compared: list[int]
    deaths: dict[str, tuple[int, int]]
    novel: list[object] = field(default_factory=list)


def pack(known: TargetState) -> Packed:
    stored = _Stored(
        [codec.encode(case) for case in known.valid],
        [codec.encode(case) for case in known.odd],
        {key: (codec.encode(check.case), check.error, check.hits) for key, check in known.checks.items()},
        sorted(known.compared),
        {trait: (count, known.runs[trait]) for trait, count in sorted(known.deaths.most_common(_MOST_TRAITS))},
        [codec.encode(case) for case in known.novel],
    )
    data = zlib.compress(json.dumps(vars(stored), separators=(",", ":")).encode(), 1)
    commonest = max(known.checks.values(), key=lambda check: check.hits, default=None)
    news = tuple(json.dumps(codec.encode(case)) for case in known.news[-MOST_COVERAGE_SEEDS:])
    return Packed(tuple(known.valid[:_MOST_SHOWN]), known.proven, commonest.error if commonest else "", data, "", news)


def unpack(packed: Packed, admits: Callable[[Case], bool]) -> TargetState:
    """What cannot be read is learnt again. `admits` says which cases from disk may run."""
    try:
        stored = codec.record(_Stored, json.loads(zlib.decompressobj().decompress(packed.data, _LARGEST)))
        if packed.news:
            novel = dict.fromkeys([*map(json.dumps, stored.novel), *packed.news])
            stored.novel = list(map(json.loads, list(novel)[-MOST_COVERAGE_SEEDS:]))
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
    except (ValueError, RecursionError, zlib.error):
        return TargetState(list(packed.valid))
    if packed.origin:
        for cases in known.valid, known.odd, known.novel:
            cases[:] = filter(admits, cases)
        known.checks = {key: check for key, check in known.checks.items() if admits(check.case)}
        known.proven &= bool(known.valid)
    if packed.origin == "inherited":
        # A new campaign must hit the known crashes again, so it does not yet steer clear of them.
        known.valid = [*packed.valid, *(case for case in known.valid if case not in packed.valid)]
    else:
        for trait, (deaths, runs) in stored.deaths.items():
            known.deaths[trait], known.runs[trait] = deaths, runs
    return known
