"""What the screen, `status` and the HTML report show of a campaign."""

from dataclasses import dataclass, field

from fuzzcrash.enums import TextEnum
from fuzzcrash.triage.finding.identity import Severity


class State(TextEnum):
    """Where a campaign stands. It is NONE where the folder has no record of one."""

    RUNNING = "running"
    PAUSED = "paused"
    STOPPED = "stopped"
    KILLED = "killed"
    FINISHED = "finished"
    PLATEAU = "plateau"
    NONE = "none"


OVER = (State.FINISHED, State.PLATEAU)
"""The states after which the same command starts a new budget."""


class Activity(TextEnum):
    """What a lane spends time on. The name of a mode stands for the child's work in that mode."""

    GENERATING = "generating"
    WAITING = "waiting"
    EAGER = "eager"
    GRAPH = "graph"
    XLA = "xla"
    SESSION = "session"
    STARTING = "starting children"
    CONFIRMING = "confirming"
    SLOW_CASES = "slow cases"
    MINIMIZING = "minimizing"
    CAUSES = "causes"
    PROVING = "proving"
    COMPARING = "comparing"
    REPLAYING = "replaying"


@dataclass
class Latest:
    id: str
    severity: Severity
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
class CoverageSummary:
    by_target: dict[str, int] = field(default_factory=dict)
    """The blocks that each target was the first to reach, most first."""
    least_covered: list[Kernel] = field(default_factory=list)


@dataclass
class Status:
    """All that the screen shows of a campaign, as data."""

    state: State = State.NONE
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
    unconfirmed: int = 0
    """How many of the findings have not happened again."""
    latest: list[Latest] = field(default_factory=list)
    lanes: list[LaneStatus] = field(default_factory=list)
    time: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each lane, its seconds by `Activity`."""
