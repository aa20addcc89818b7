"""A slice is a short turn of one lane on one target. This is what the lane is given, and what it gives back."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuzzcrash.case.model import Call, Case, Mode
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.target_state import Packed
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import CrashKey
from fuzzcrash.triage.reproduce import explains, with_the_crash

COSTS = {Mode.EAGER: 1, Mode.SESSION: 12, Mode.GRAPH: 30, Mode.XLA: 100}
"""What a call costs in each mode, in eager calls. A budget in these units needs no clock."""


ReportFindings = Callable[[list[Finding]], None]
"""Hears all that a slice has found so far, which must not be lost if the slice never ends."""


class SlowCase(NamedTuple):
    """A case that the search gave up."""

    case: Case
    blocked: bool = False
    """It was asleep, and not at work."""


class ChildConfig(NamedTuple):
    """What is fixed for the life of a searching child."""

    onednn: bool = True
    guard: str = ""
    direct: bool = True
    gpu: bool = False
    threaded: bool = False
    unpooled: bool = False


CONFIGS_OF_A_MODEL = (
    ChildConfig(direct=False),
    ChildConfig(onednn=False, guard="exact", direct=False),
    ChildConfig(guard="overflow", direct=False),
    ChildConfig(onednn=False, guard="underflow", direct=False),
)
"""Loading a model is slow, so a lane keeps a child for each of these."""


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
    settled: frozenset[str] = frozenset()
    """The texts of this target's crash keys that need no more examining."""
    unsettled: Mapping[str, int] = field(default_factory=dict)
    """How often each of its other crash keys has been hit."""
    doc: str = ""
    """Documentation whose examples are to be tried, for a target that has no valid call."""
    learning: bool = True
    """Whether this is the simplest mode of the run. Tracing accepts calls that eager code refuses."""
    side: str = ""
    """A side to compare answers with, in place of looking for crashes."""
    is_charged: bool = True
    """Its time counts towards the share of its mode."""
    sweeps: bool = False
    """It spends part of its time on the sweep of ties."""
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
    untried: int | None = None
    """The cases that the target's sweep has left, if the slice looked."""
    findings: list[tuple[CrashKey, Finding]] = field(default_factory=list)
    """Each with the crash key that led to it."""
    hits: Counter[CrashKey] = field(default_factory=Counter)
    settled: set[CrashKey] = field(default_factory=set)
    stored: Counter[CrashKey] = field(default_factory=Counter)
    """The hits that the campaign has stored as findings so far."""
    slow: list[SlowCase] = field(default_factory=list)
    compared: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)
    """By side, the compared cases that it could not compile or convert."""

    unanswered: Counter[str] = field(default_factory=Counter)
    """By side, the cases that it was too slow for or gave no tensors for. They do not count as compared."""

    def count_hit(self, key: CrashKey, work: Slice) -> bool:
        """Count a failure, and say whether to examine it. An unsettled one is examined at hits 1, 2, 4 and so on."""
        self.hits[key] += 1
        hits = work.unsettled.get(str(key), 0) + self.hits[key]
        return key not in self.settled and str(key) not in work.settled and hits.bit_count() == 1

    def add(self, key: CrashKey, found: Sequence[Finding], report: ReportFindings) -> None:
        self.findings += [(key, finding) for finding in found]
        report([finding for _, finding in self.findings])

    def confirm_crash(
        self, key: CrashKey, crash: Finding, confirm: Callable[[], list[Finding]], report: ReportFindings
    ) -> None:
        """Add what `confirm` makes of an unconfirmed crash, and the crash itself unless that explains it."""
        report([*(finding for _, finding in self.findings), crash])
        found = confirm()
        if explains(found, crash.identity):
            self.settled.add(key)
        self.add(key, with_the_crash(found, crash), report)
