"""Where each lane's time has gone. Every second of a lane is counted once, under one activity."""

import time
from collections.abc import Iterable, Mapping

from fuzzcrash.lanes.jobs import Answer, Job, activity_of
from fuzzcrash.lanes.slice import SliceResult
from fuzzcrash.lanes.slots import LaneSlot, lane_of
from fuzzcrash.store.status import Activity


class TimeSheet:
    def __init__(self, seconds: dict[str, dict[str, float]], slots: Iterable[LaneSlot]) -> None:
        """`seconds` holds them by lane and by activity, and is changed in place.

        A lane that is not among the `slots` yet, such as one on a node that joins later, counts from its first job.
        """
        self._seconds = seconds
        self._running: dict[int, tuple[Job, str, float]] = {}
        self._idle_since = dict.fromkeys((slot.name for slot in slots), time.monotonic())

    def _add(self, name: str, spent: Mapping[Activity, float]) -> None:
        # A process beside a lane works while the lane does, so its seconds get a row of their own.
        row = self._seconds.setdefault(name if name == lane_of(name) else f"beside {lane_of(name)}", {})
        for activity, seconds in spent.items():
            row[activity] = row.get(activity, 0.0) + seconds

    def _end_a_wait(self, name: str, now: float) -> None:
        if name == lane_of(name):
            self._add(name, {Activity.WAITING: now - self._idle_since.pop(name, now)})

    def start(self, job: Job, slot: LaneSlot) -> None:
        self._running[id(job)] = job, slot.name, (now := time.monotonic())
        self._end_a_wait(slot.name, now)

    def end(self, job: Job, answer: Answer) -> None:
        """A slice has timed its own parts. The rest of it is the time that its messages took, so the lane waited."""
        _, name, started = self._running.pop(id(job))
        self._idle_since[name] = now = time.monotonic()
        if isinstance(answer, SliceResult):
            self._add(name, {**answer.spent, Activity.WAITING: max(now - started - sum(answer.spent.values()), 0)})
        else:
            self._add(name, {activity_of(job): now - started})

    def close(self, slots: Iterable[LaneSlot]) -> None:
        """Count the jobs that the end of the run has cut short, and the last wait of each lane that is left."""
        for job, *_ in list(self._running.values()):
            self.end(job, None)
        for slot in slots:
            self._end_a_wait(slot.name, time.monotonic())
