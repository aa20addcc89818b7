"""What a replay can say, and what its verdicts on several versions come to."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from fuzzcrash.enums import TextEnum


class ReplayVerdict(TextEnum):
    FAILS = "fails"
    DIFFERS = "fails differently"
    GONE = "gone"
    CANNOT_RUN = "cannot run"


class Replay(NamedTuple):
    verdict: ReplayVerdict
    detail: str


def version_key(version: str) -> list[int]:
    """A sort key that puts a nightly before a release candidate, and both before their release."""
    numbers = [int(part) for part in re.findall(r"\d+", version[:40], re.ASCII)] + [0] * 3
    return [
        *numbers[:3],
        0 if "dev" in version else 1 if re.search("rc|a|b", version) else 2,
        numbers[3 % len(numbers)],
    ]


def history(verdicts: Mapping[str, ReplayVerdict]) -> str:
    """Where a bug appears and where it is fixed, among the versions that could run it."""
    known = sorted((version for version in verdicts if verdicts[version] != ReplayVerdict.CANNOT_RUN), key=version_key)
    changes = [
        f"{'fixed' if verdicts[later] == ReplayVerdict.GONE else 'appears'} after {earlier}, by {later}"
        for earlier, later in pairwise(known)
        if (verdicts[earlier] == ReplayVerdict.GONE) != (verdicts[later] == ReplayVerdict.GONE)
    ]
    if changes or len(known) < 2:
        return "; ".join(changes)
    return "in none of these versions" if verdicts[known[0]] == ReplayVerdict.GONE else "in all of these versions"
