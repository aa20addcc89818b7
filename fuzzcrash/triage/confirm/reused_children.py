"""Run many variants of one case without a fork for each, and never run the same one twice."""

from dataclasses import dataclass

from fuzzcrash.case.config import RunConfig
from fuzzcrash.case.model import Case
from fuzzcrash.harness.protocol import STATEFUL
from fuzzcrash.sandbox.child import Child, Options
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.triage.confirm.survival import can_survive, may_have_done_harm

# Each fault leaves a thread behind, with whatever it held.
_FAULTS_OF_A_CHILD = 24
Setting = tuple[RunConfig, bool, Options]
"""What is fixed for a child: its configuration, whether it has loaded the model, and its options."""


@dataclass
class _Life:
    child: Child
    has_faulted: bool = False


class ReusedChildren:
    """Keeps a live child for each setting. An earlier case can sway a later one, so results need a fresh fork."""

    def __init__(self) -> None:
        self._lives: dict[Setting, _Life] = {}
        self._outcomes: dict[tuple[Setting, str, int], Outcome] = {}

    def close(self) -> None:
        while self._lives:
            self._lives.popitem()[1].child.close()

    def forget(self) -> None:
        """Drop the outcomes so far. Whoever keeps the children for long must do this now and then."""
        self._outcomes.clear()

    @staticmethod
    def suits(case: Case) -> bool:
        """Whether a case can share a child. One that needs earlier cases, or many runs of itself, needs a fresh one."""
        return not case.before and case.config.repeats == 1

    def run(self, sandbox: Sandbox, case: Case, source: str, watch: int) -> Outcome:
        config = case.process.of_its_child()
        survives = _FAULTS_OF_A_CHILD if can_survive(sandbox, config) else 0
        options = Options(sandbox.limits.memory, watch=0 if survives else watch, survives=survives)
        setting = config, sandbox.serves, options
        if (setting, source, watch) not in self._outcomes:
            text = source + STATEFUL if case.calls[1:] else source
            self._outcomes[setting, source, watch] = self._run(sandbox, setting, text, watch)
        return self._outcomes[setting, source, watch]

    def _run(self, sandbox: Sandbox, setting: Setting, source: str, watch: int) -> Outcome:
        config, _, options = setting
        if not (setting in self._lives and self._lives[setting].child.alive):
            if config.device.is_scarce:
                self.close()  # Each child holds a share of the GPU's memory.
            self._lives[setting] = _Life(sandbox.child(config, options))
        life = self._lives[setting]
        life.child.watch = watch
        (outcome,) = life.child.run([source], sandbox.limits.timeout, sandbox.impatient)
        if outcome.blocked and life.has_faulted:
            return self._run(sandbox, setting, source, watch)  # It may have waited for the lock of a stopped thread.
        life.has_faulted |= outcome.failed
        if outcome.failed and may_have_done_harm(outcome):
            life.child.close()
        return outcome
