"""Which releases to try, so that few environments find where each of several bugs begins and ends.

A fix is often taken into the patches of older series too, so the releases are not in one order. The search is over
each series' first release, and then over the patches of the last series that has the bug.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from fuzzcrash.sandbox.install.package_index import numbers
from fuzzcrash.triage.finding.finding import Releases
from fuzzcrash.triage.finding.replay_verdicts import ReplayVerdict, version_key

Verdicts = Mapping[str, ReplayVerdict]
_MOST_UNKNOWN = 3
"""After so many releases in a row that cannot tell, the search gives that side up. Most lack the API."""


class _Side(NamedTuple):
    having: str
    """The furthest release that has the bug."""
    clean: str
    """The next one that does not, or ""."""
    between: list[str]

    def untried(self, verdicts: Verdicts) -> list[str]:
        """A release that cannot tell is taken for the far end, until the nearer ones are known."""
        unknown = [at for at, one in enumerate(self.between) if one in verdicts]
        if unknown[:_MOST_UNKNOWN] == list(range(_MOST_UNKNOWN)):
            return []
        if unknown and unknown[0]:
            return self.between[: unknown[0]]
        return [one for one in self.between if one not in verdicts][: 1 if unknown else None]


def _side(start: str, outward: Sequence[str], verdicts: Verdicts) -> _Side:
    having, between = start, list[str]()
    for release in outward:
        if verdicts.get(release) is ReplayVerdict.GONE:
            return _Side(having, release, between)
        having, between = (
            (release, []) if verdicts.get(release) is ReplayVerdict.FAILS else (having, [*between, release])
        )
    return _Side(having, "", between)


def _sides(start: str, releases: Sequence[str], verdicts: Verdicts) -> tuple[_Side, _Side]:
    firsts = list({numbers(one)[:2]: one for one in reversed(releases)}.values())[::-1]
    own_series = [one for one in releases if one in firsts or numbers(one)[:2] == numbers(start)[:2]]
    earlier = _side(start, [one for one in own_series if version_key(one) < version_key(start)][::-1], verdicts)
    later = _side(start, [one for one in firsts if version_key(one) > version_key(start)], verdicts)
    if later.untried(verdicts):
        return earlier, later
    last = later.having
    patches = [one for one in releases if numbers(one)[:2] == numbers(last)[:2] and numbers(one) > numbers(last)]
    within = _side(last, patches, verdicts)
    if within.clean or within.untried(verdicts):
        return earlier, within
    return earlier, _Side(within.having, later.clean, within.between + later.between)


def _open(start: str, releases: Sequence[str], verdicts: Verdicts) -> list[list[str]]:
    """For each side, the releases that would tell something. The far end goes alone: most bugs are old and unfixed."""
    sides = [(side, side.untried(verdicts)) for side in _sides(start, releases, verdicts)]
    return [left[-1:] if left == side.between and not side.clean else left for side, left in sides if left]


def wants(start: str, releases: Sequence[str], verdicts: Verdicts, release: str) -> bool:
    return any(release in side.between and release not in verdicts for side in _sides(start, releases, verdicts))


def next_release(bugs: Iterable[tuple[str, Verdicts]], releases: Sequence[str], at_hand: Collection[str]) -> str | None:
    """The release that halves most searches, or one at hand that tells anything. Each bug is in its own version."""
    worth: dict[str, float] = {}
    for left in (left for start, verdicts in bugs for left in _open(start, releases, verdicts)):
        for at, release in enumerate(left):
            worth[release] = worth.get(release, 0) + min(at + 1, len(left) - at) / (len(left) + 1)
    return max(worth, key=lambda release: (release in at_hand, worth[release]), default=None)


def result(start: str, releases: Sequence[str], verdicts: Verdicts) -> Releases:
    earlier, later = _sides(start, releases, verdicts)
    unknown = sorted([*earlier.between, *later.between], key=version_key)
    return Releases(earlier.having, later.having, earlier.clean, later.clean, " ".join(unknown))
