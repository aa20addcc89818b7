"""Lanes as local processes: hand a job to an idle one, collect what is done, and replace one that dies."""

import contextlib
import gc
import multiprocessing
import os
import selectors
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple, Protocol

from fuzzcrash.compare.judge import Judge
from fuzzcrash.errors import CannotRun, FuzzcrashError, GpuLost, SandboxLost
from fuzzcrash.generate.mutate.pool import keep_files_in_cache
from fuzzcrash.harness import contain
from fuzzcrash.lanes.fuzz_slice import Lane
from fuzzcrash.lanes.jobs import Answer, Job, Wait, device_of, perform
from fuzzcrash.lanes.slots import LANES_OF_A_SERVER, LaneSlot, Roster, lane_of
from fuzzcrash.native.coverage import Coverage
from fuzzcrash.sandbox import resources
from fuzzcrash.sandbox.runner import open_sandbox
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Finding

_MOST_FAULTS_IN_A_ROW = 100
_TEND_EVERY = 0.5
_FILES_OF_A_LANE = 16
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""A case has no cycle, so Python's collector finds little in a lane."""


class Interim(NamedTuple):
    """What a lane has found in a job that is still going on."""

    findings: list[Finding]


class Lanes(Protocol):
    """Lanes here or on a cluster."""

    busy: dict[str, Job]
    """The job of each busy lane, by the name of its slot."""
    notices: list[str]
    coverage: Coverage | None

    @property
    def slots(self) -> Sequence[LaneSlot]:
        """The slots that may be given work now."""

    def submit(self, job: Job, slot: LaneSlot) -> None: ...

    def collect(self, seconds: float) -> Iterator[tuple[Job, Answer]]: ...

    def unfinished(self) -> list[Finding]:
        """What the busy lanes have found so far, for a campaign that ends without waiting for them."""

    def close(self) -> None: ...


def idle(lanes: Lanes) -> list[LaneSlot]:
    return [slot for slot in lanes.slots if slot.name not in lanes.busy]


def _serve(connection: Connection, examiner: Examiner, coverage: Coverage | None, parent: int) -> None:
    # The terminal signals the whole group, and it is for the controller to decide what happens then.
    for number in signal.SIGINT, signal.SIGHUP, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    contain.step_back()
    contain.die_with_parent(parent)
    keep_files_in_cache()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    lane, judge = Lane(examiner, coverage), Judge(examiner, direct=True)
    while True:
        job = connection.recv()
        try:
            connection.send(perform(lane, judge, examiner, job, lambda found: connection.send(Interim(found))))
        except (FuzzcrashError, OSError, SandboxLost) as error:
            lane.close()
            judge.close()
            connection.send(None if isinstance(error, SandboxLost) else error)


class Workers:
    def __init__(
        self, examiner: Examiner, slots: Sequence[LaneSlot], gpu_only: bool = False, coverage: Coverage | None = None
    ) -> None:
        """`examiner` owns its servers. Without `gpu_only`, the lanes of a GPU that is retired move to the CPU."""
        self.busy: dict[str, Job] = {}
        self.notices: list[str] = []
        self.coverage = coverage
        self._roster, self._awake = Roster(slots, gpu_only), len(slots)
        self._processes: dict[str, tuple[BaseProcess, Connection]] = {}
        self._found: dict[str, list[Finding]] = {}
        self._since: dict[str, float] = {}
        self._selector, self._open = selectors.DefaultSelector(), contextlib.ExitStack()
        self._faults, self._tended = 0, 0.0
        self._owners = [examiner]
        resources.allow_open_files(256 + _FILES_OF_A_LANE * len(slots))
        for _ in range((len(slots) - 1) // LANES_OF_A_SERVER):
            own, sandbox = self._open.enter_context(open_sandbox(examiner.sandbox.environment)), examiner.sandbox
            sandbox = replace(sandbox, servers=own.servers, addresses={**sandbox.addresses, **own.addresses})
            self._owners.append(replace(examiner, sandbox=sandbox))
        self._group = {slot.name: position % len(self._owners) for position, slot in enumerate(slots)}
        # No job takes this long unless its lane is stopped, or is stuck in a driver.
        self._longest_job = 600 + 100 * examiner.sandbox.limits.timeout

    @property
    def slots(self) -> Sequence[LaneSlot]:
        return self._roster.slots[: self._awake]

    def wake_on(self, connection: Connection) -> None:
        """Have `collect` return as soon as this can be read."""
        self._selector.register(connection, selectors.EVENT_READ)

    def _start(self, slot: LaneSlot) -> None:
        owner = self._owners[self._group[lane_of(slot.name)]]
        owner.start()
        examiner = replace(owner, sandbox=replace(owner.sandbox, gpu=slot.pin)).for_lanes()
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = theirs, examiner, self.coverage, os.getpid()
            process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
            process.start()
        self._processes[slot.name] = process, ours
        self._selector.register(ours, selectors.EVENT_READ, slot.name)

    def submit(self, job: Job, slot: LaneSlot) -> None:
        if slot.name not in self._processes:
            self._start(slot)
        self.busy[slot.name], self._since[slot.name] = job, time.monotonic()
        with contextlib.suppress(OSError):  # It has died, as `collect` will find.
            self._processes[slot.name][1].send(job)

    def _tend(self) -> None:
        """Keep the servers up, end a lane that is stuck, and give way to other jobs when memory is short."""
        self._tended = time.monotonic()
        for owner in self._owners:
            owner.start()
        for name in self.busy:
            if self._tended - self._since[name] > self._longest_job:
                self._processes[name][0].kill()
        awake = [slot.name for slot in self.slots]
        resting = [name for name in self._processes if lane_of(name) not in awake]
        for name in [name for name in self._processes if name not in awake and name not in self.busy]:
            self._end(name)
        # One lane at a time, and only once the last one has come or gone.
        spare = resources.free_memory() / resources.MEMORY_OF_A_LANE
        if spare < 1 and len(awake) > 1 and not resting:
            self._awake = len(awake) - 1
            self._notice("memory is short, so some lanes rest until there is more")
        elif spare > 3 and self._awake < len(self._roster.slots):
            self._awake += 1

    def _notice(self, text: str) -> None:
        self.notices += [] if not text or text in self.notices else [text]

    def _receive(self, name: str, job: Job | None) -> Answer | Interim:
        try:
            answer: Answer | Interim | Exception = self._processes[name][1].recv()
        except (EOFError, OSError):
            # A lane may end on a fault of our own. One must not end a night's run.
            self._faults += self._end(name) > 0
            if self._faults > _MOST_FAULTS_IN_A_ROW:
                raise CannotRun("lanes keep failing. Please report the tracebacks above to fuzzcrash.") from None
            return None
        if isinstance(answer, GpuLost):
            self._notice(self._roster.note_loss(name, answer))
            return None
        if isinstance(answer, OSError) and resources.is_for_want_of_space(answer):
            return None
        if isinstance(answer, OSError) and resources.is_a_passing_want(answer) and self._faults < _MOST_FAULTS_IN_A_ROW:
            self._faults += 1
            self._notice(f"a lane lost its job: {answer.strerror}")
            time.sleep(_TEND_EVERY)
            return None
        if isinstance(answer, Exception):
            raise answer
        if isinstance(answer, Interim):
            return answer
        self._faults = 0
        if job:
            self._roster.note_success(name, device_of(job))
        return answer

    def collect(self, seconds: float) -> Iterator[tuple[Job, Answer]]:
        if time.monotonic() - self._tended > _TEND_EVERY:
            self._tend()
        for key, _ in self._selector.select(seconds):
            if key.data:
                answer = self._receive(key.data, self.busy.get(key.data))
                if isinstance(answer, Interim):
                    self._found[key.data] = answer.findings
                    continue
                found = self._found.pop(key.data, None)
                if job := self.busy.pop(key.data, None):
                    yield job, found if answer is None else answer

    def unfinished(self) -> list[Finding]:
        for name in self.busy:
            with contextlib.suppress(EOFError, OSError, KeyError):
                connection = self._processes[name][1]
                while connection.poll():
                    if isinstance(answer := connection.recv(), Interim):
                        self._found[name] = answer.findings
                    elif isinstance(answer, list) and isinstance(self.busy[name], Wait):
                        self._found[name] = answer
        return [finding for found in self._found.values() for finding in found]

    def _end(self, name: str) -> int:
        process, connection = self._processes.pop(name)
        self._selector.unregister(connection)
        process.join(0.5 if connection.poll() else 0)
        process.kill()
        process.join()
        connection.close()
        status = process.exitcode or 0
        process.close()
        return status

    def close(self) -> None:
        for process, _ in self._processes.values():
            process.kill()
        for name in list(self._processes):
            self._end(name)
        self._selector.close()
        self._open.close()
