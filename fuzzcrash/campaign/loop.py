"""The campaign's loop: hand jobs to lanes until the budget is spent, and save as it goes."""

import contextlib
import math
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from fuzzcrash.campaign.followups.followups import Followup
from fuzzcrash.campaign.state import Campaign
from fuzzcrash.campaign.time_sheet import TimeSheet
from fuzzcrash.case.config import Device
from fuzzcrash.lanes.jobs import Answer, Job, Wait, device_of, runs_aside
from fuzzcrash.lanes.slice import Slice
from fuzzcrash.lanes.slots import LaneSlot
from fuzzcrash.lanes.workers import idle
from fuzzcrash.sandbox import resources
from fuzzcrash.store.status import State

# A counted run hands out slices in rounds of this many, so that its cases do not depend on the number of lanes.
_ROUND = 16
_GRACE = 2.0
_SAVE_EVERY = 3.0
_MOST_LOSSES_OF_A_JOB = 3
Watcher = Callable[[Campaign], None]


class _Loop:
    def __init__(self, campaign: Campaign, watcher: Watcher) -> None:
        self._campaign, self._watcher = campaign, watcher
        self._answers: deque[tuple[Job, Answer]] = deque()
        """The answers that are not stored yet. They wait here while the disk is full."""
        self._began = self._saved = time.monotonic()
        self._started = self._began - campaign.elapsed
        """When the campaign would have begun, had it never been stopped."""
        self._is_in_overtime = False
        self._time = TimeSheet(campaign.standing.time, campaign.lanes.slots)

    def _submit(self, job: Job, slot: LaneSlot) -> None:
        self._time.start(job, slot)
        self._campaign.lanes.submit(job, slot)

    def _take_answers(self) -> None:
        while self._answers:
            self._campaign.results.take(*self._answers[0])
            self._answers.popleft()

    def _step(self, jobs: Callable[[LaneSlot], Job | None], answered: Callable[[Job, Answer], None]) -> bool:
        """Take what is done, and give each idle lane a job. Returns whether there is more to wait for."""
        campaign = self._campaign
        waiting = campaign.lanes.busy or campaign.pause or not campaign.lanes.slots
        for job, answer in campaign.lanes.collect(0.2 if waiting else 0):
            self._time.end(job, answer)
            if isinstance(job, Followup):
                campaign.followups.done(job, answer)
            answered(job, answer)
        campaign.standing.elapsed = time.monotonic() - self._started
        due = time.monotonic() - self._saved > _SAVE_EVERY
        if due or not campaign.pause:
            self._take_answers()
        has_time = campaign.left > 0 or self._is_in_overtime
        for slot in idle(campaign.lanes) if has_time and not campaign.pause else ():
            while (job_for_it := jobs(slot)) and runs_aside(job_for_it):
                self._submit(job_for_it, _beside(slot, job_for_it))
            if job_for_it:
                self._submit(job_for_it, slot)
        more = bool(campaign.lanes.busy) or (campaign.left > 0 and (bool(campaign.pause) or not campaign.lanes.slots))
        if due:
            self._saved = time.monotonic()
            campaign.save()
            full = resources.full_disk(campaign.settings.folders())
            campaign.pause = f"paused until there is room on the disk of {full}" if full else ""
        return more

    def _pump(
        self,
        jobs: Callable[[LaneSlot], Job | None],
        answered: Callable[[Job, Answer], None] | None = None,
        is_needed: Callable[[], bool] = lambda: True,
    ) -> None:
        """Keep the lanes busy until `jobs` has no more and they are done, or the campaign must end."""
        campaign = self._campaign
        while (
            campaign.stopped_by is None
            and is_needed()
            and (
                campaign.left > -_GRACE
                or self._is_in_overtime
                or any(map(campaign.followups.is_worth_an_overrun, campaign.lanes.busy.values()))
            )
        ):
            try:
                if not self._step(jobs, answered or (lambda *pair: self._answers.append(pair))):
                    return
            except OSError as error:
                if not resources.is_for_want_of_space(error):
                    raise
                self._saved, campaign.pause = time.monotonic(), "paused until there is room on the disk"
                campaign.standing.elapsed = self._saved - self._started
                time.sleep(0.1)
            if campaign.pause:
                campaign.standing.last_news, campaign.was_paused = campaign.elapsed, True
            self._watcher(campaign)

    def _recheck(self) -> None:
        """Replay the findings that may look different here, so that none is stored again as a new one."""
        waiting, losses = list(self._campaign.rechecks), Counter[int]()

        def answered(job: Job, answer: Answer) -> None:
            losses[id(job)] += answer is None
            if answer is None and losses[id(job)] < _MOST_LOSSES_OF_A_JOB:
                waiting.append(job)
            self._answers.append((job, answer))

        self._pump(_fitting(waiting), answered)

    def _device(self, slot: LaneSlot) -> Device | None:
        """The device of a lane's next slice, or None if there is no work that it can do."""
        campaign = self._campaign
        order = list(slot.devices)
        # With no lane on the CPU, those of the GPUs take turns there: ever longer ones, as CUDA is slow to start.
        if math.isqrt(campaign.standing.slices) % 2 and all(other.devices[1:] for other in campaign.lanes.slots):
            order.reverse()
        return next(filter(campaign.schedule.has_work_for, order), None)

    def _can_run(self, slot: LaneSlot, job: Followup) -> bool:
        has_a_place = not runs_aside(job) or _beside(slot, job).name not in self._campaign.lanes.busy
        return has_a_place and device_of(job) in slot.devices

    def _followup(self, slot: LaneSlot, elapsed: float, left: float, **when: bool) -> Job | None:
        return self._campaign.followups.next(elapsed, left, partial(self._can_run, slot), **when)

    def _confirm_the_last_crashes(self) -> None:
        """Go past the end of the budget, until the running slices have ended and each of their crashes is confirmed.

        Two kinds of run need this. `--fail-on` must not pass for want of time. And where a model has private examples,
        an unconfirmed crash is stored with their data blanked, so that its case may no longer fail.
        """
        campaign, self._is_in_overtime = self._campaign, True

        def is_needed() -> bool:
            is_searching = any(isinstance(job, Slice | Wait) for job in campaign.lanes.busy.values())
            return bool(is_searching or campaign.followups.unconfirmed()) and not campaign.pause

        self._pump(lambda slot: campaign.followups.confirmation(partial(self._can_run, slot)), is_needed=is_needed)

    def _slice(self, device: Device) -> Slice:
        campaign = self._campaign
        return replace(campaign.schedule.next(device=device), may_confirm=campaign.followups.may_confirm)

    def _run_timed(self) -> None:
        campaign = self._campaign

        def jobs(slot: LaneSlot) -> Job | None:
            device = None if campaign.on_a_plateau else self._device(slot)
            # With nothing left to fuzz, what was found still gets minimized.
            whole = time.monotonic() - self._began + 10 if device else math.inf
            followup = self._followup(slot, whole, campaign.left, searching=bool(device))
            return followup or (self._slice(device) if device else None)

        self._pump(jobs)
        if campaign.followups.may_overrun and campaign.followups.slow.suspects():
            self._is_in_overtime = True
            self._pump(lambda slot: self._followup(slot, campaign.elapsed, 0, at_the_end=True))

    def _run_round(self, calls: int) -> None:
        campaign = self._campaign
        devices = list(filter(None, map(self._device, campaign.lanes.slots)))
        slices: list[Slice] = []
        while devices and len(slices) < min(_ROUND, 2 * len(campaign.schedule.targets)) and calls:
            # A lane's choice of device may change from slice to slice.
            slices.append(campaign.schedule.next(calls, devices[campaign.standing.slices % len(devices)]))
            devices = list(filter(None, map(self._device, campaign.lanes.slots)))
            calls -= slices[-1].calls
        answers: dict[int, Answer] = {}
        self._pump(_fitting(list(slices)), lambda job, answer: answers.update({id(job): answer}))
        self._answers += [(work, answers.get(id(work))) for work in slices]
        with contextlib.suppress(OSError):  # The next step meets it again, and pauses.
            self._take_answers()

    def _run_counted(self, calls: int) -> None:
        campaign = self._campaign
        while (
            campaign.calls < calls and campaign.stopped_by is None and campaign.left > 0 and not campaign.on_a_plateau
        ):
            if self._answers:
                campaign.pause = "paused until there is room on the disk"
                self._pump(lambda _: None)
            elif campaign.lanes.slots and not any(map(self._device, campaign.lanes.slots)):
                break
            else:
                self._run_round(calls - campaign.calls)
        whole = campaign.elapsed + 60
        self._pump(lambda slot: self._followup(slot, whole, campaign.left, at_the_end=True))

    def _final_state(self) -> State:
        campaign = self._campaign
        if campaign.left <= 0:
            return State.FINISHED
        if campaign.stopped_by is not None:
            return State.STOPPED
        return State.PLATEAU if campaign.on_a_plateau else State.FINISHED

    def run(self) -> None:
        campaign = self._campaign

        def stop(number: int) -> None:
            campaign.stopped_by = number

        self._watcher(campaign)
        with _stopping_on_signals(stop):
            try:
                for found in campaign.foreign:
                    campaign.results.keep(found)
                self._recheck()
                if campaign.schedule.targets and campaign.settings.calls is None:
                    self._run_timed()
                elif campaign.schedule.targets and campaign.settings.calls:
                    self._run_counted(campaign.settings.calls)
                if campaign.settings.is_a_gate or campaign.served.private:
                    self._confirm_the_last_crashes()
                self._take_answers()
                campaign.served.count_nodes(campaign.schedule.progress)
                campaign.state = self._final_state()
            finally:
                unfinished = campaign.lanes.unfinished()
                self._time.close(campaign.lanes.slots)
                campaign.close()
                campaign.state = State.STOPPED if campaign.state is State.RUNNING else campaign.state
                self._take_answers()
                campaign.results.keep_untested(unfinished)
                for job in campaign.followups.unconfirmed():
                    campaign.results.take(job, None)
                campaign.save()
        self._watcher(campaign)


def _beside(slot: LaneSlot, job: Job) -> LaneSlot:
    return slot.aside(type(job).__name__)


def _fitting(jobs: list[Job]) -> Callable[[LaneSlot], Job | None]:
    """Hands out a list of jobs, each to the first lane that has the device for it."""

    def take(slot: LaneSlot) -> Job | None:
        index = next((index for index, job in enumerate(jobs) if device_of(job) in slot.devices), None)
        return None if index is None else jobs.pop(index)

    return take


@contextlib.contextmanager
def _stopping_on_signals(stop: Callable[[int], None]) -> Iterator[None]:
    # A signal that is ignored, as nohup ignores SIGHUP, stays ignored. Only the main thread may set a handler.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP] if is_main else []
    before = {
        n: signal.signal(n, lambda number, _: stop(number)) for n in numbers if signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_campaign(campaign: Campaign, watcher: Watcher = lambda _: None) -> None:
    """Fuzz until the budget is spent or a signal comes. `watcher` is called a few times a second."""
    _Loop(campaign, watcher).run()
