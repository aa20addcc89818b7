"""All that a campaign saves so that it can be resumed. The names of the fields are part of the database's format."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field

from fuzzcrash.generate.target_state import Packed

SETTLED = 2
_MOST_SAMPLES = 400


@dataclass
class Progress:
    """What a campaign has done with one target."""

    known: Packed = field(default_factory=Packed)
    calls: int = 0
    accepted: int = 0
    non_empty: int = 0
    """The accepted calls of a model in which no input was empty."""
    slices: int = 0
    rate: float = 0.0
    """Recent progress for each second."""
    turns: int = 0
    """Its slices in its simplest mode, each of which has the next setting."""
    untried: int = 0
    """The cases that its sweep of ties has left."""
    clocks: dict[str, float] = field(default_factory=dict)
    sightings: dict[str, int] = field(default_factory=dict)
    """The text of each crash key that needs no more examining, with the number SETTLED."""
    unsettled: dict[str, int] = field(default_factory=dict)
    """How often each of the other crash keys has been hit."""
    findings: dict[str, str] = field(default_factory=dict)
    """The id of the finding that each crash key led to."""
    judged: list[str] = field(default_factory=list)
    """The sides that have given a verdict on one of its cases."""
    in_vain: dict[str, int] = field(default_factory=dict)
    """For each other side, the slices that it has had."""
    hopeless: dict[str, str] = field(default_factory=dict)
    """The sides that have given it up, each with the last reason for which it was skipped."""
    points: dict[str, dict[str, bool]] = field(default_factory=dict)
    """For each side, the kinds of input that it has met, such as "zero", and whether any has had a verdict."""

    def retry(self, sides: Iterable[str]) -> None:
        """Give these sides a fresh start on the target."""
        for side in list(sides):
            self.in_vain.pop(side, None)
            self.hopeless.pop(side, None)


@dataclass
class Tally:
    """What has come of the cases of one side. Each is counted once."""

    agreed: int = 0
    differed: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    """The cases that gave no verdict, by reason."""
    invalid: int = 0
    """The generated calls that eager mode refused, and that the side therefore never got."""

    def skip(self, reason: str, cases: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + cases

    def add(self, other: "Tally") -> None:
        self.agreed += other.agreed
        self.differed += other.differed
        self.invalid += other.invalid
        for reason, cases in other.skipped.items():
            self.skip(reason, cases)


@dataclass
class Sample:
    """One point of the charts of a campaign."""

    elapsed: float
    calls: int
    reached: int
    findings: int
    blocks: int = 0


@dataclass
class Standing:
    """What a campaign has done as a whole."""

    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    seed: int = 0
    elapsed: float = 0.0
    calls: int = 0
    accepted: int = 0
    accepted_by_mode: dict[str, int] = field(default_factory=dict)
    slices: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """The lanes' time on each device, in each mode and on each side."""
    yields: dict[str, int] = field(default_factory=dict)
    """The new findings of each of those."""
    time: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each lane, its seconds by activity."""
    compared: dict[str, int] = field(default_factory=dict)
    refused: dict[str, int] = field(default_factory=dict)
    unanswered: dict[str, int] = field(default_factory=dict)
    tallies: dict[str, Tally] = field(default_factory=dict)
    """By side. The three counts above are coarser: they tell only whether the side has answered."""
    programs: int = 0
    used_in_programs: list[str] = field(default_factory=list)
    """How many whole programs eager mode has accepted, and the APIs that they have called."""
    dismissed: dict[str, str] = field(default_factory=dict)
    """The title of each crash on the dry driver that did not count, with the reason."""
    hit: list[str] = field(default_factory=list)
    """The ids of the findings that it has hit, in order."""
    untested: list[str] = field(default_factory=list)
    """The ids of the findings that were stored as unconfirmed without having been tried again."""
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
