"""Findings by family, in the order in which to deal with them."""

from collections.abc import Iterable
from typing import NamedTuple

from fuzzcrash.report.index import Summary


class Family(NamedTuple):
    name: str
    members: list[Summary]
    """The most serious first."""

    @property
    def places(self) -> list[str]:
        return list(dict.fromkeys(one.place for one in self.members))

    @property
    def title(self) -> str:
        first, places = self.members[0], self.places
        if len(self.members) == 1:
            return first.title
        where = " and ".join(places) if len(places) < 3 else f"{places[0]} and {len(places) - 1:,} more"
        faults = list(dict.fromkeys(one.fault for one in self.members))
        return f"{len(self.members):,} findings in {where}: {', '.join(faults[:3])}"

    @property
    def cause(self) -> str:
        return self.members[0].mistake if self.members[1:] else self.members[0].cause


def grouped(summaries: Iterable[Summary]) -> list[Family]:
    """The families of these findings. The most serious comes first, and among equals the largest."""
    members: dict[str, list[Summary]] = {}
    for one in sorted(summaries, key=lambda one: one.rank):
        members.setdefault(one.family, []).append(one)
    return sorted(map(Family._make, members.items()), key=lambda one: (one.members[0].rank[:3], -len(one.members)))
