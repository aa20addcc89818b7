"""What has become of a finding since it was stored: its hits, its status, and the versions that have it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from fuzzcrash.enums import TextEnum
from fuzzcrash.triage.finding.identity import Signature
from fuzzcrash.triage.finding.replay_verdicts import ReplayVerdict


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class FindingStatus(TextEnum):
    """What the user has done about a finding. A fixed one that fails again has regressed."""

    NEW = "new"
    REPORTED = "reported"
    IGNORED = "ignored"
    FIXED = "fixed"
    REGRESSED = "regressed"


@dataclass(frozen=True)
class Releases:
    """What bisection has found. Each is a version, or "" where none is known."""

    first: str = ""
    last: str = ""
    """These two are the ends of the releases that have the bug."""
    clean_before: str = ""
    fixed: str = ""
    """These two are the nearest releases on each side that do not have it."""
    unknown: str = ""
    """The neighbouring releases that gave no verdict, with spaces between them."""

    def __str__(self) -> str:
        having = f"in {self.first} to {self.last}" if self.first != self.last else f"in {self.first}"
        before = f"not in {self.clean_before}" if self.clean_before else "no earlier release is known to be clean"
        after = f"fixed in {self.fixed}" if self.fixed else "no later release is known to be clean"
        unknown = [f"unknown: {self.unknown}"] if self.unknown else []
        return "; ".join([having, before, after, *unknown])


class Novelty(TextEnum):
    """Whether a baseline has a finding's bug too."""

    REGRESSION = "regression"
    OLD = "old"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Baseline:
    tensorflow: str
    label: Novelty
    detail: str = ""


@dataclass
class History:
    """What has become of a finding. This part stays when a better case replaces the rest."""

    count: int = 1
    also: list[str] = field(default_factory=list)
    """The other APIs that have hit it."""
    first_seen: str = field(default_factory=now)
    last_seen: str = field(default_factory=now)
    run: str = ""
    """The campaign that first saw it."""
    status: FindingStatus = FindingStatus.NEW
    link: str = ""
    replays: dict[str, ReplayVerdict] = field(default_factory=dict)
    """The verdict of the latest replay on each version of TensorFlow."""
    other_signatures: list[Signature] = field(default_factory=list)
    """Its signatures on other versions, and those of the other bad accesses that one of its inputs makes."""
    other_faults: list[str] = field(default_factory=list)
    """The titles of the other ways in which one of its inputs has failed."""
    joined: list[str] = field(default_factory=list)
    """The ids of the findings that had the same input, and now lead here."""
    joined_to: str = ""
    """The id of the finding that has taken this one's place."""
    script_digest: str = ""
    """The digest of its script as it was last written, to tell whether the user has edited it since."""
    rechecked: list[str] = field(default_factory=list)
    """The versions on which a campaign has replayed it to learn its signature there."""
    releases: Releases | None = None
    baseline: Baseline | None = None
