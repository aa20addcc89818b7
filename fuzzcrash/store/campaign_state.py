"""Where a campaign stands: all that is saved so that it can go on, and all that its screen shows."""

import uuid
from dataclasses import dataclass, field

from fuzzcrash.generate.target_state import Packed

OVER = ("finished", "plateau")
"""The states after which the same command starts a new budget."""
_MOST_SAMPLES = 400


@dataclass
class Progress:
    """What a campaign has done with one target."""

    known: Packed = field(default_factory=Packed)
    calls: int = 0
    accepted: int = 0
    slices: int = 0
    rate: float = 0.0
    """Recent progress for each second."""
    clocks: dict[str, float] = field(default_factory=dict)
    sightings: dict[str, int] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict)
    """The id of the finding that each confirmed sighting led to."""


@dataclass
class Sample:
    elapsed: float
    calls: int
    reached: int
    findings: int
    blocks: int = 0


@dataclass
class Standing:
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    seed: int = 0
    elapsed: float = 0.0
    calls: int = 0
    accepted: int = 0
    slices: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """The lanes' time on each device, in each mode and on each side."""
    compared: dict[str, int] = field(default_factory=dict)
    refused: dict[str, int] = field(default_factory=dict)
    hit: list[str] = field(default_factory=list)
    """The ids of the findings that it has hit, in order."""
    last_finding: float | None = None
    last_news: float = 0.0
    """When it last found a bug, or had a first call of a target accepted."""
    history: list[Sample] = field(default_factory=list)

    def note(self, sample: Sample) -> None:
        """Keep the newest sample, and a bounded number of evenly spaced ones before it."""
        step = sample.elapsed / _MOST_SAMPLES * 2
        if len(self.history) > 1 and self.history[-1].elapsed - self.history[-2].elapsed < step:
            self.history.pop()
        self.history.append(sample)
        if len(self.history) > _MOST_SAMPLES:
            del self.history[1:-1:2]


@dataclass
class Latest:
    id: str
    severity: str
    title: str


@dataclass
class LaneStatus:
    name: str
    device: str
    doing: str
    target: str


@dataclass
class Kernel:
    """The entry functions that an op was the first to run. With no blocks at all, none of its calls got that far."""

    target: str
    reached: int
    total: int
    error: str
    """What stops the most calls."""


@dataclass
class Census:
    by_target: dict[str, int] = field(default_factory=dict)
    """The blocks that each target was the first to reach, most first."""
    least_covered: list[Kernel] = field(default_factory=list)


@dataclass
class Status:
    """The screen, as data."""

    state: str = "none"
    """"running", "paused", "stopped", "killed", "finished", "plateau", or "none" without a record of a campaign."""
    message: str = ""
    tensorflow: str = ""
    seed: int = 0
    updated: str = ""
    elapsed: float = 0.0
    time_left: float | None = None
    calls: int = 0
    calls_left: int | None = None
    calls_per_second: float = 0.0
    accepted: int = 0
    targets: int = 0
    reached: int = 0
    blocks: int = 0
    indexed_blocks: int = 0
    """0 without coverage."""
    since_last_finding: float | None = None
    findings: dict[str, int] = field(default_factory=dict)
    latest: list[Latest] = field(default_factory=list)
    lanes: list[LaneStatus] = field(default_factory=list)
