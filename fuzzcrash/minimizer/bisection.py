"""Choose the releases to try, so that few environments find where each of several bugs begins and ends.

A fix is often taken into the patches of older series too, so the releases are not in one order. The search is over
each series' first release, and then over the patches of the last series that has the bug.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from fuzzcrash.sandbox.install.package_index import numbers
from fuzzcrash.triage.finding.history import Releases
from fuzzcrash.triage.finding.replay_verdicts import ReplayVerdict, version_key

Verdicts = Mapping[str, ReplayVerdict]
_MOST_UNKNOWN = 3
"""After this many releases in a row that cannot run a finding, its search gives up in that direction."""


class _Direction(NamedTuple):
    """The state of the search in one direction from the release that a bug was found on."""

    having: str
    """The furthest release that has the bug."""
    clean: str
    """The nearest release beyond it that does not have the bug, or ""."""
    between: list[str]
    """The releases between those two, nearest first. Each is untried, or could not tell."""

    def untried(self, verdicts: Verdicts) -> list[str]:
        """The releases still to try. One that could not tell ends the range, until the nearer ones are known."""
        unknown = [at for at, one in enumerate(self.between) if one in verdicts]
        if unknown[:_MOST_UNKNOWN] == list(range(_MOST_UNKNOWN)):
            return []
        if unknown and unknown[0]:
            return self.between[: unknown[0]]
        return [one for one in self.between if one not in verdicts][: 1 if unknown else None]


def _direction(start: str, outward: Sequence[str], verdicts: Verdicts) -> _Direction:
    having, between = start, list[str]()
    for release in outward:
        if verdicts.get(release) is ReplayVerdict.GONE:
            return _Direction(having, release, between)
        having, between = (
            (release, []) if verdicts.get(release) is ReplayVerdict.FAILS else (having, [*between, release])
        )
    return _Direction(having, "", between)


def _directions(start: str, releases: Sequence[str], verdicts: Verdicts) -> tuple[_Direction, _Direction]:
    """The searches towards earlier and towards later releases."""
    firsts = list({numbers(one)[:2]: one for one in reversed(releases)}.values())[::-1]
    own_series = [one for one in releases if one in firsts or numbers(one)[:2] == numbers(start)[:2]]
    earlier = _direction(start, [one for one in own_series if version_key(one) < version_key(start)][::-1], verdicts)
    later = _direction(start, [one for one in firsts if version_key(one) > version_key(start)], verdicts)
    if later.untried(verdicts):
        return earlier, later
    last = later.having
    patches = [one for one in releases if numbers(one)[:2] == numbers(last)[:2] and numbers(one) > numbers(last)]
    within = _direction(last, patches, verdicts)
    if within.clean or within.untried(verdicts):
        return earlier, within
    return earlier, _Direction(within.having, later.clean, within.between + later.between)


def _worth_trying(start: str, releases: Sequence[str], verdicts: Verdicts) -> list[list[str]]:
    """For each direction, the releases to choose from. The furthest goes first, as most bugs are old and unfixed."""
    directions = [(direction, direction.untried(verdicts)) for direction in _directions(start, releases, verdicts)]
    return [
        left[-1:] if left == direction.between and not direction.clean else left
        for direction, left in directions
        if left
    ]


def wants(start: str, releases: Sequence[str], verdicts: Verdicts, release: str) -> bool:
    """Whether a release could narrow the search for one bug."""
    return any(
        release in direction.between and release not in verdicts for direction in _directions(start, releases, verdicts)
    )


def next_release(bugs: Iterable[tuple[str, Verdicts]], releases: Sequence[str], at_hand: Collection[str]) -> str | None:
    """The release to try next: one that is already built and tells anything, or else the one that halves most searches.

    Each bug is given as the version that it was found on, with its verdicts so far.
    """
    worth: dict[str, float] = {}
    for left in (left for start, verdicts in bugs for left in _worth_trying(start, releases, verdicts)):
        for at, release in enumerate(left):
            worth[release] = worth.get(release, 0) + min(at + 1, len(left) - at) / (len(left) + 1)
    return max(worth, key=lambda release: (release in at_hand, worth[release]), default=None)


def result(start: str, releases: Sequence[str], verdicts: Verdicts) -> Releases:
    earlier, later = _directions(start, releases, verdicts)
    unknown = sorted([*earlier.between, *later.between], key=version_key)
    return Releases(earlier.having, later.having, earlier.clean, later.clean, " ".join(unknown))
