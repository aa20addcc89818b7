"""A slice is a short turn of one lane on one target. This is what the lane is given, and what it gives back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuzzcrash.case.model import Call, Case, Mode
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.target_state import Packed
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import CrashKey

COSTS = {Mode.EAGER: 1, Mode.SESSION: 12, Mode.GRAPH: 30, Mode.XLA: 100}
"""What a call costs in each mode, in eager calls. A budget in these units needs no clock."""
CONFIRM_ATTEMPTS = 2
"""How many failures with one crash key are examined before the rest are only counted."""


class ChildConfig(NamedTuple):
    """What is fixed for the life of a searching child."""

    onednn: bool = True
    guard: str = ""
    direct: bool = True
    gpu: bool = False


@dataclass(frozen=True)
class Slice:
    target: Target
    known: Packed
    donors: list[Call]
    seed: str
    pool: str
    mode: Mode
    config: ChildConfig
    cost: int
    calls: int
    seconds: float | None
    """None when calls are counted: then no clock has a say, and the slice starts in a fresh child."""
    isolate: bool
    attempts: dict[str, int]
    """How often each crash key of this target has been examined, by its text. A confirmed one is at the limit."""
    doc: str = ""
    """Documentation whose examples are to be tried, for a target that has no valid call."""
    learning: bool = True
    """Whether this is the simplest mode of the run. Tracing accepts calls that eager code refuses."""
    side: str = ""
    """A side to compare answers with, in place of looking for crashes."""
    learn_only: bool = False
    """Stop at a few valid calls, and pass over crashes."""
    feedback: str = "errors"
    owner: int = 1
    """The target's number in the record of coverage."""


@dataclass
class SliceResult:
    known: Packed
    calls: int = 0
    accepted: int = 0
    cost: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    findings: list[tuple[CrashKey, Finding]] = field(default_factory=list)
    """Each with the crash key that led to it."""
    hits: Counter[CrashKey] = field(default_factory=Counter)
    attempts: Counter[CrashKey] = field(default_factory=Counter)
    slow: list[Case] = field(default_factory=list)
    compared: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)
    """By side, the compared cases that it could not compile or convert."""

    def count_hit(self, key: CrashKey, work: Slice) -> bool:
        """Count a failure, and say whether it is still worth examining."""
        self.hits[key] += 1
        return work.attempts.get(str(key), 0) + self.attempts[key] < CONFIRM_ATTEMPTS

    def note_attempt(self, key: CrashKey, found: Sequence[Finding], last: bool = False) -> None:
        """Record what came of examining a failure. After a finding, or the `last` attempt, its key is only counted."""
        self.attempts[key] += CONFIRM_ATTEMPTS if found or last else 1
        self.findings += [(key, finding) for finding in found]
