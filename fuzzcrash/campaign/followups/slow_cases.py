"""The cases that the search gave up as slow, which wait for more time. One may be a hang, or a late crash."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fuzzcrash.case.traits import Aspect, Trait, could_be_a_hang, traits
from fuzzcrash.lanes.jobs import Wait
from fuzzcrash.lanes.slice import SlowCase
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Kind

_MOST_WAITING, _MOST_TRIED = 32, 16
"""Both count for each target. Cases that may hang have their own tries, which merely busy ones cannot use up."""


@dataclass(frozen=True)
class _Waiting:
    target: str
    job: Wait
    traits: set[Trait]


class SlowCases:
    def __init__(self) -> None:
        self._waiting: dict[str, list[_Waiting]] = {}
        self._tried: Counter[tuple[str, bool]] = Counter()
        self._traits: dict[str, set[Trait]] = {}
        """For each target, the traits of the slow cases that have been tried."""
        self._running: dict[int, _Waiting] = {}

    def _promise(self, one: _Waiting) -> tuple[bool, bool, int, bool, int]:
        """A key that is highest for a case that is likely to hang, and that is unlike those already tried."""
        new = one.traits - self._traits.get(one.target, set())
        has_new_number = any(trait.aspect in (Aspect.ZERO, Aspect.NEGATIVE) for trait in new)
        return one.job.may_hang, one.job.blocked, -self._tried[one.target, one.job.may_hang], has_new_number, len(new)

    def add(self, target: str, slow: SlowCase) -> None:
        job = Wait(slow.case, could_be_a_hang(slow.case), slow.blocked)
        waiting = self._waiting.setdefault(target, [])
        if self._tried[target, job.may_hang] < _MOST_TRIED and all(one.job != job for one in waiting):
            waiting.append(_Waiting(target, job, traits(slow.case)))
            if len(waiting) > _MOST_WAITING:
                waiting.remove(min(waiting, key=self._promise))

    def take(self, fits: Callable[[Wait], bool]) -> Wait | None:
        """The most promising job that fits. A target has one at a time, because a hang makes its others needless."""
        busy = {one.target for one in self._running.values()}
        options = [one for target, some in self._waiting.items() if target not in busy for one in some if fits(one.job)]
        if (best := max(options, key=self._promise, default=None)) is None:
            return None
        self._waiting[best.target].remove(best)
        self._running[id(best.job)] = best
        return best.job

    def fell_asleep(self, job: Wait) -> None:
        """Have a case that was thought to be at work wait again, as one that sleeps."""
        self.add(self._running.pop(id(job)).target, SlowCase(job.case, blocked=True))

    def done(self, job: Wait, found: Sequence[Finding]) -> None:
        one = self._running.pop(id(job))
        self._traits.setdefault(one.target, set()).update(one.traits)
        self._tried[one.target, job.may_hang] += 1
        if any(finding.identity.kind is Kind.HANG for finding in found):
            self._tried[one.target, True] = self._tried[one.target, False] = _MOST_TRIED
        elif found:
            # A crash is worth a few more tries, as most of the other slow cases end in the same one.
            self._tried[one.target, job.may_hang] += _MOST_TRIED // 4
        waiting = self._waiting[one.target]
        waiting[:] = [other for other in waiting if self._tried[one.target, other.job.may_hang] < _MOST_TRIED]

    def suspects(self) -> list[str]:
        """The targets with a case that may hang or that was asleep, and that has not had its time."""
        untried = [*self._running.values(), *(one for some in self._waiting.values() for one in some)]
        return sorted({one.target for one in untried if one.job.may_hang or one.job.blocked})
