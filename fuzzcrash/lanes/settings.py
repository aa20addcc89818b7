"""What a campaign is asked to do."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fuzzcrash.case.config import Mode
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.sandbox.gpu.gpus import GpuOptions
from fuzzcrash.sandbox.models.model import words_for_a_campaign
from fuzzcrash.sandbox.runner import Limits


@dataclass(frozen=True)
class Settings:
    patterns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    seconds: float | None = None
    calls: int | None = None
    jobs: int | None = None
    seed: int | None = 0
    """None for a random one, or that of the campaign that is resumed."""
    isolate: bool = False
    modes: Sequence[Mode] = ()
    sides: Sequence[str] = ()
    programs: bool = False
    """Whether it runs only whole programs."""
    limits: Limits = field(default_factory=Limits)
    out: Path = Path("crashes")
    corpus: Path = Path("corpus/learned")
    shipped: bool = True
    minimize: bool = True
    plateau: float | None = None
    gpus: GpuOptions = field(default_factory=GpuOptions)
    ray: str = ""
    feedback: str = "auto"
    is_a_gate: bool = False
    """Whether the run's verdict is acted on, so that it goes past its time to confirm each crash."""
    count_blocks: bool = False
    """Record coverage even where it does not guide the search, to compare the kinds of feedback."""

    @property
    def guide(self) -> str:
        """Which lane is first to a block depends on the clock, and the cases of a counted run must not."""
        return self.feedback if self.feedback != "auto" else "errors" if self.calls else "coverage"

    def command(self, environment: Environment) -> str:
        """What makes two runs the same campaign. Where it runs, and with which limits, may change."""
        what = [sorted(self.patterns), sorted(self.exclude), sorted(self.modes), sorted(self.sides), self.gpus.device]
        budget = [self.seconds, self.calls, self.plateau, self.seed, self.isolate, self.guide]
        target = [os.path.dirname(environment.python), sorted(environment.modules), sorted(environment.libraries)]
        what += ["programs"] if self.programs else []
        what += words_for_a_campaign(environment.model)
        return hashlib.sha256(ascii([what, budget, target, environment.other_python]).encode()).hexdigest()[:24]

    def folders(self) -> list[Path]:
        """The folders that a campaign writes in."""
        return [self.out, self.corpus, Path(tempfile.gettempdir())]
