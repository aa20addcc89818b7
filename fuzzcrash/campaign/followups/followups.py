"""Follow-ups: a campaign's jobs other than fuzzing, each kind held to its share of the lanes' time.

There are three kinds: confirming a crash, finishing a finding (shrinking, explaining and proving it), and waiting to
see whether a slow case hangs.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from fuzzcrash.campaign.followups.backlog import Backlog, Urgency, urgency
from fuzzcrash.campaign.followups.slow_cases import SlowCases
from fuzzcrash.lanes.jobs import SECONDS_OF_A_BUSY_CASE, Answer, Finish, Job, Wait, runs_aside
from fuzzcrash.lanes.slice import Confirm, Confirmed, SlowCase
from fuzzcrash.triage.confirm.confirm import HANG_FACTOR
from fuzzcrash.triage.finding.steps import Step, next_step

Followup = Confirm | Finish | Wait
CanRun = Callable[[Followup], bool]
"""Whether the lane that asks has the device for a job, and a place for it."""
FLOOR_OF_THE_SEARCH = 0.5
"""The share of any minute or so that the search keeps, until the end of the run draws near."""
_CONFIRMING, _WAITING = 0.35, 0.05
_FINISHING = 0.25
"""Once finishing has had this share of the whole run, only high and medium findings get more."""
_LULL = 20.0
"""The seconds of all lanes without a new finding, after which the search shares its time with work that can wait."""
_WAITING_BEFORE_A_LULL = 0.015
_LOW_BEFORE_LATER_TRIALS = 0.02
"""Until low findings have had this share, they go before a second or third trial of a proof."""
_SECONDS_IN_HAND = 8.0
_LONGEST_END, _LONGEST_QUIET_END, _MARGIN = 0.2, 0.05, 1.5
_SECONDS_OF_A_SLEEPER = 0.5


class _Allowance:
    """A share of the time that cannot be saved up for long, so that no burst of work fills a minute."""

    def __init__(self, share: float, lanes: int) -> None:
        self._rate, self._most = share * lanes, _SECONDS_IN_HAND * lanes
        self._seconds, self._then = self._most, time.monotonic()

    def spend(self, seconds: float) -> None:
        now = time.monotonic()
        # What a job has earned while it ran pays for it first.
        self._seconds = min(self._seconds - seconds + self._rate * (now - self._then), self._most)
        self._then = now

    @property
    def has_room(self) -> bool:
        self.spend(0)
        return self._seconds > 0


class Followups:
    def __init__(self, lanes: int, timeout: float, seconds: float | None) -> None:
        """`timeout` is the limit of one call, and `seconds` the budget of the campaign."""
        self.slow, self.backlog = SlowCases(), Backlog()
        self._lanes, self._seconds, self._seconds_of_a_hang = lanes, seconds or math.inf, (1 + HANG_FACTOR) * timeout
        # A short campaign could never confirm a hang if it had to end on time.
        self.may_overrun = self._seconds < 2 * self._seconds_of_a_hang
        self._put_off: list[Confirm] = []
        self._off_the_search, self._confirming = (
            _Allowance(1 - FLOOR_OF_THE_SEARCH, lanes),
            _Allowance(_CONFIRMING, lanes),
        )
        self._waited, self._finished = 0.0, dict.fromkeys(Urgency, 0.0)
        self._last_news = -math.inf
        self._running: dict[int, tuple[Followup, float]] = {}

    @property
    def may_confirm(self) -> bool:
        return self._confirming.has_room

    def note_confirming(self, seconds: float, put_off: list[Confirm]) -> None:
        """Charge the time that a slice has spent on confirming, and queue the crashes that it has put off."""
        for allowance in self._confirming, self._off_the_search:
            allowance.spend(seconds)
        self._put_off += put_off

    def note_a_finding(self) -> None:
        self._last_news = time.monotonic()

    @property
    def _is_in_a_lull(self) -> bool:
        """Whether the search has stopped yielding for now. A short run waits for a twentieth of its budget."""
        return time.monotonic() - self._last_news > min(_LULL / self._lanes, self._seconds / 20)

    def unconfirmed(self) -> list[Confirm]:
        """The jobs of the crashes that still wait to be confirmed."""
        return [*(job for job, _ in self._running.values() if isinstance(job, Confirm)), *self._put_off]

    def confirmation(self, can_run: CanRun) -> Followup | None:
        """The next crash that waits to be confirmed, whatever share of the time that has had."""
        return self._started(self._confirm(can_run))

    def is_worth_an_overrun(self, job: Job) -> bool:
        return self.may_overrun and isinstance(job, Wait) and (job.may_hang or job.blocked)

    def _confirm(self, can_run: CanRun) -> Confirm | None:
        job = min(filter(can_run, self._put_off), key=lambda job: job.failure.rank(), default=None)
        self._put_off = [other for other in self._put_off if other is not job]
        return job

    def _wait(self, room: float, left: float, can_run: CanRun, at_the_end: bool, on_credit: bool) -> Wait | None:
        """`on_credit` lets a case start whose time may exceed the `room` that is left of the slow cases' share."""
        extra = 2 * self._seconds_of_a_hang if at_the_end else 0

        def fits(wait: Wait) -> bool:
            needs = self._seconds_of_a_hang if wait.may_hang else SECONDS_OF_A_BUSY_CASE
            has_time = left > needs or self.is_worth_an_overrun(wait)
            upfront = 0 if on_credit or runs_aside(wait) else needs
            return has_time and room + extra * (wait.may_hang or wait.blocked) > upfront and can_run(wait)

        return self.slow.take(fits) if room + extra > 0 else None

    def _finish(self, wanted: Urgency, left: float, can_run: CanRun) -> Finish | None:
        def fits(job: Finish) -> bool:
            # Shrinking keeps what it has gained when it is cut short. A trial and a hang's confirmation do not.
            needs = self.backlog.seconds_for(job) if next_step(job.finding) is Step.TRY else 0
            return left > (self._seconds_of_a_hang if runs_aside(job) else needs) and can_run(job)

        job = self.backlog.take(wanted, fits)
        return job and replace(job, left=left)

    def _choose(
        self, elapsed: float, left: float, can_run: CanRun, searching: bool, at_the_end: bool
    ) -> Followup | None:
        time_so_far, backlog = elapsed * self._lanes, self.backlog
        # The search stops early enough to finish the serious findings that wait, and one more memory error.
        is_quiet = left < min(_MARGIN * backlog.seconds_for_one_more, _LONGEST_QUIET_END * self._seconds)
        needed = _MARGIN * (backlog.seconds_for_the_serious() / self._lanes + backlog.seconds_for_one_more)
        is_closing = not searching or left < min(needed, _LONGEST_END * self._seconds)
        can_spare_time = not searching or self._is_in_a_lull

        def is_due(job: Followup) -> bool:
            """A case that has run out of the search's memory fills all of the user's, which takes many seconds."""
            can_wait = isinstance(job, Confirm) and job.ran_out_of_memory
            return can_run(job) and (can_spare_time or not can_wait)

        if (is_closing or self.may_confirm) and (confirm := self._confirm(is_due)):
            return confirm
        has_room = not searching or self._off_the_search.has_room
        if (is_closing or has_room) and (serious := self._finish(Urgency.SERIOUS, left, can_run)):
            return serious
        if not (has_room or is_quiet):
            return None
        room = (_WAITING if can_spare_time else _WAITING_BEFORE_A_LULL) * time_so_far - self._waited
        if wait := self._wait(room, left, can_run, at_the_end, on_credit=can_spare_time):
            return wait
        is_lows_turn = self._finished[Urgency.LOW] < _LOW_BEFORE_LATER_TRIALS * time_so_far
        may_finish = is_quiet or (can_spare_time and sum(self._finished.values()) < _FINISHING * time_so_far)
        turns = [
            (Urgency.LOW, is_lows_turn),
            (Urgency.LATER_TRIAL, may_finish or not searching),
            (Urgency.LOW, may_finish or (not searching and self._finished[Urgency.LOW] < _FINISHING * time_so_far)),
        ]
        return next(
            filter(None, (self._finish(wanted, left, can_run) for wanted, has_a_turn in turns if has_a_turn)), None
        )

    def next(
        self, elapsed: float, left: float, can_run: CanRun, searching: bool = True, at_the_end: bool = False
    ) -> Followup | None:
        """The most pressing job whose kind has had less than its share so far, and that fits the time and the lane.

        `at_the_end` of a counted or a short run, slow cases get the time of two hangs beyond their share.
        """
        return self._started(self._choose(elapsed, left, can_run, searching and not at_the_end, at_the_end))

    def _started(self, job: Followup | None) -> Followup | None:
        if job:
            # A second is charged at once, so that many idle lanes do not all take one.
            self._charge(job, 1)
            self._running[id(job)] = job, time.monotonic()
        return job

    def _charge(self, job: Followup, seconds: float) -> None:
        if isinstance(job, Confirm):
            self._confirming.spend(seconds)
        elif isinstance(job, Wait):
            self._waited += seconds
        else:
            self._finished[urgency(job.finding)] += seconds
        if not runs_aside(job):
            self._off_the_search.spend(seconds)

    def done(self, job: Followup, answer: Answer) -> None:
        seconds = time.monotonic() - self._running.pop(id(job))[1]
        seconds = min(seconds, answer.seconds) if isinstance(answer, Confirmed) else seconds
        is_asleep = isinstance(job, Wait) and runs_aside(job)
        self._charge(job, (min(seconds, _SECONDS_OF_A_SLEEPER) if is_asleep else seconds) - 1)
        if isinstance(job, Finish):
            self.backlog.note_time(job, seconds)
        elif isinstance(job, Wait) and isinstance(answer, SlowCase):
            self.slow.fell_asleep(job)
        elif isinstance(job, Wait):
            self.slow.done(job, answer if isinstance(answer, list) else [])
