"""A campaign: hand jobs to lanes until the budget is spent, and save all along so that it can be taken up again."""

import contextlib
import math
import secrets
import signal
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from fuzzcrash.campaign import coverage_summary, doctor
from fuzzcrash.campaign.followups import Chores
from fuzzcrash.campaign.planning import Tell, make_plan, may_run, open_lanes
from fuzzcrash.campaign.results import Keeper
from fuzzcrash.campaign.schedule import Plan, Schedule
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.catalog.targets import Target
from fuzzcrash.errors import CannotLoad, CannotRun, FuzzcrashError
from fuzzcrash.generate import seeds
from fuzzcrash.lanes.fuzz_slice import Slice
from fuzzcrash.lanes.jobs import Answer, Job, Recheck, Shrink, Wait, describe, needs_gpu
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.lanes.workers import Seat, idle
from fuzzcrash.report.index import Index, count_findings
from fuzzcrash.sandbox import gpus, resources
from fuzzcrash.sandbox.environment import Environment, library_name
from fuzzcrash.store import findings
from fuzzcrash.store.campaign_state import LaneStatus, Sample, Status
from fuzzcrash.store.database import Ledger
from fuzzcrash.store.findings import Store
from fuzzcrash.triage import abi
from fuzzcrash.triage.confirm import Examiner, open_examiner
from fuzzcrash.triage.finding import Finding, now

__all__ = ["Campaign", "Settings", "open_campaign"]

# A counted run hands out slices in rounds of this many, so that its cases do not depend on the number of lanes.
_ROUND = 16
_GRACE = 2.0
_SAVE_EVERY, _TIDY_EVERY = 3.0, 60.0
_MOST_COUNTS_AT_ONCE = 10
_SAVES_IN_A_SPEED = 10
_MOST_LOSSES_OF_A_JOB = 3


class Campaign:
    def __init__(self, settings: Settings, examiner: Examiner, catalog: Catalog, tell: Tell = lambda _: None) -> None:
        """`close` it, if it is not run. `tell` hears of a step that takes a while."""
        self.settings, self.versions = settings, catalog.versions
        chosen = catalog.match(settings.patterns, settings.exclude)
        self._open = contextlib.ExitStack()
        try:
            examiner.start()
            self._corpus = seeds.load([settings.corpus, *[seeds.shipped_folder()] * settings.shipped], catalog)
            lanes = open_lanes(settings, examiner, catalog, tell)
            examiner, self._lanes, wanted, problems = self._open.enter_context(lanes)
            self._prepare(examiner, catalog, *make_plan(settings, chosen, examiner, catalog, wanted))
        except BaseException:
            self._open.close()
            raise
        self.warnings = examiner.sandbox.layers.warnings() + problems
        self.lanes = len(wanted)
        self.stopped_by: int | None = None
        self._state, self.pause, self.was_paused = "running", "", False
        self._answers: deque[tuple[Job, Answer]] = deque()
        self._speeds = deque([(self.standing.elapsed, self.standing.calls)], _SAVES_IN_A_SPEED)
        self._started = self._began = self._saved = self._tidied = time.monotonic()

    def _prepare(self, examiner: Examiner, catalog: Catalog, plan: Plan, targets: list[Target]) -> None:
        settings, environment, version = self.settings, examiner.sandbox.environment, self.versions["tensorflow"]
        examiner.sandbox.ready()
        self._foreign = [found for found, _ in abi.try_all(environment, examiner) if found]
        foreign = tuple(f"{library_name(path)}." for found in self._foreign for path in found.libraries)
        targets = [one for one in targets if not one.name.startswith(foreign)]
        self.store = Store(settings.out)
        self.store.create()
        self.store.refresh()
        self._ledger, seed = Ledger(settings.out), secrets.randbelow(10**6) if settings.seed is None else settings.seed
        self._claim = self._ledger.claim(
            settings.command(environment), ascii([version, environment.builds()]), version, seed
        )
        self.standing, self.resumed = self._claim.standing, self._claim.resumed
        plan = replace(plan, seed=self.standing.seed)
        self.schedule = Schedule(targets, self._corpus, catalog, plan, self.standing, self._claim.progress)
        self.coverage = self._lanes.coverage
        if self.coverage:
            self.coverage.restore(*self._ledger.coverage(self._claim, self.coverage.build), self.schedule.numbers)
        self._chores = Chores(plan.lanes, settings.limits.timeout)
        self._keeper = Keeper(
            self.store,
            environment,
            version,
            self.standing,
            self.schedule,
            self._chores,
            self._foreign,
            settings.minimize,
        )
        self._rechecks: list[Job] = []
        for found in self.store.findings.values():
            ours = found.run == self.standing.run and not found.minimized
            # The code of a library or a module changes without a version, and its lines move.
            is_add_on = bool(found.libraries or found.modules) and found.run != self.standing.run
            stale = is_add_on or version not in (found.tensorflow, *found.rechecked)
            stale &= bool(self.schedule.targets.keys() & {found.api, *found.also})
            if (ours or stale) and may_run(found, examiner, catalog, plan):
                self._rechecks += [Recheck(found)] if stale else []
                if ours:
                    self._keeper.shrink_later(found)

    @property
    def new(self) -> list[str]:
        """The ids of the findings that this campaign was the first to find."""
        return self._keeper.new

    @property
    def calls(self) -> int:
        return self.standing.calls

    @property
    def accepted(self) -> int:
        return self.standing.accepted

    @property
    def elapsed(self) -> float:
        return self.standing.elapsed

    @property
    def notices(self) -> list[str]:
        """What has happened on the way that the user should know."""
        return self._lanes.notices

    @property
    def _left(self) -> float:
        return math.inf if self.settings.seconds is None else self.settings.seconds - self.elapsed

    @property
    def _on_a_plateau(self) -> bool:
        return self.elapsed - self.standing.last_news > (self.settings.plateau or math.inf)

    def findings(self) -> list[Finding]:
        return [self.store.findings[id] for id in self.standing.hit if id in self.store.findings]

    def status(self) -> Status:
        standing, settings, (then, calls) = self.standing, self.settings, self._speeds[0]
        running = self._state == "running"
        status = Status(
            state="paused" if self.pause and running else self._state,
            message=self.pause or "".join(self.notices[-1:]),
            tensorflow=self.versions["tensorflow"],
            seed=standing.seed,
            updated=now(),
            elapsed=round(self.elapsed, 1),
            time_left=settings.seconds and round(max(self._left, 0.0), 1),
            calls=self.calls,
            calls_left=settings.calls and settings.calls - self.calls,
            calls_per_second=round((self.calls - calls * running) / max(self.elapsed - then * running, 1), 1),
            accepted=self.accepted,
            targets=len(self.schedule.targets),
            reached=sum(one.accepted > 0 for one in self.schedule.progress.values()),
            blocks=self.coverage.reached() if self.coverage else 0,
            indexed_blocks=self.coverage.total if self.coverage else 0,
            since_last_finding=None
            if standing.last_finding is None
            else round(self.elapsed - standing.last_finding, 1),
        )
        count_findings(status, self.findings(), filter(None, map(self.store.findings.get, self.new)))
        for seat in self._lanes.seats if running else ():
            job = self._lanes.busy.get(seat.name)
            status.lanes.append(LaneStatus(seat.name, seat.device, *(describe(job) if job else ("idle", ""))))
        return status

    def _save(self) -> None:
        self._saved, over, status = time.monotonic(), self._state != "running", self.status()
        self._speeds.append((self.elapsed, self.calls))
        self.standing.note(
            Sample(status.elapsed, self.calls, status.reached, sum(status.findings.values()), status.blocks)
        )
        changed = {name: self.schedule.progress[name] for name in self.schedule.changed}
        if not self._ledger.save(self._claim, status, changed, running=not over):
            self._ledger.save(self._claim, status, self.schedule.progress, running=not over)
        self.schedule.changed.clear()
        self._keeper.save_counts(None if over else _MOST_COUNTS_AT_ONCE)
        if over or self._saved - self._tidied > min(_TIDY_EVERY, self._tidied - self._began):
            self._tidied = self._saved
            if coverage := self.coverage:
                counted = coverage_summary.take(coverage, self.schedule)
                self._ledger.save_coverage(self._claim, coverage.build, self.schedule.numbers, coverage.dump(), counted)
            self._keeper.save_corpus(self.settings.corpus, self._corpus)
            Index(self.settings.out)

    def _take_answers(self) -> None:
        while self._answers:
            self._keeper.take(*self._answers[0])
            self._answers.popleft()

    def _step(self, jobs: Callable[[Seat], Job | None], answered: Callable[[Job, Answer], None]) -> bool:
        """Take what is done, and give each idle lane a job. Returns whether there is more to wait for."""
        waiting = self._lanes.busy or self.pause or not self._lanes.seats
        for job, answer in self._lanes.collect(0.2 if waiting else 0):
            if isinstance(job, Shrink | Wait):
                self._chores.done(job)
            answered(job, answer)
        self.standing.elapsed = time.monotonic() - self._started
        due = time.monotonic() - self._saved > _SAVE_EVERY
        if due or not self.pause:
            self._take_answers()
        for seat in idle(self._lanes) if self._left > 0 and not self.pause else ():
            if job_for_it := jobs(seat):
                self._lanes.submit(job_for_it, seat)
        more = bool(self._lanes.busy) or (self._left > 0 and (bool(self.pause) or not self._lanes.seats))
        if due:
            self._save()
            full = resources.full_disk(_folders(self.settings))
            self.pause = f"paused until there is room on the disk of {full}" if full else ""
        return more

    def _pump(self, jobs: Callable[[Seat], Job | None], answered: Callable[[Job, Answer], None] | None = None) -> None:
        """Keep the lanes busy until `jobs` has no more and they are done, or the campaign must end."""
        while self.stopped_by is None and self._left > -_GRACE:
            try:
                if not self._step(jobs, answered or (lambda *pair: self._answers.append(pair))):
                    return
            except OSError as error:
                if not resources.is_for_want_of_space(error):
                    raise
                self._saved, self.pause = time.monotonic(), "paused until there is room on the disk"
                self.standing.elapsed = self._saved - self._started
                time.sleep(0.1)
            if self.pause:
                self.standing.last_news, self.was_paused = self.elapsed, True
            self._watcher(self)

    def _recheck(self) -> None:
        """Replay the findings that may look different here, so that none is stored again as a new one."""
        waiting, losses = list(self._rechecks), Counter[int]()

        def answered(job: Job, answer: Answer) -> None:
            losses[id(job)] += answer is None
            waiting.extend([job] * (answer is None and losses[id(job)] < _MOST_LOSSES_OF_A_JOB))
            self._answers.append((job, answer))

        self._pump(_fitting(waiting), answered)

    def _device(self, seat: Seat) -> str | None:
        order = ["gpu", "cpu"] if seat.pin else ["cpu"]
        # With no lane on the CPU, those of the GPUs take turns there: ever longer ones, as CUDA is slow to start.
        if seat.pin and math.isqrt(self.standing.slices) % 2 and all(other.pin for other in self._lanes.seats):
            order.reverse()
        return next(filter(self.schedule.has_work_for, order), None)

    def _run_timed(self) -> None:
        def jobs(seat: Seat) -> Job | None:
            device = None if self._on_a_plateau else self._device(seat)
            # With nothing left to fuzz, what was found still gets minimized.
            whole = time.monotonic() - self._began + 10 if device else math.inf
            return self._chores.next(whole, self._left, bool(seat.pin)) or (
                self.schedule.next(device=device) if device else None
            )

        self._pump(jobs)

    def _run_round(self, calls: int) -> None:
        seats = list(filter(self._device, self._lanes.seats))
        slices: list[Slice] = []
        while seats and len(slices) < min(_ROUND, 2 * len(self.schedule.targets)) and calls:
            slices.append(self.schedule.next(calls, self._device(seats[self.standing.slices % len(seats)]) or "cpu"))
            calls -= slices[-1].calls
        answers: dict[int, Answer] = {}
        self._pump(_fitting(list(slices)), lambda job, answer: answers.update({id(job): answer}))
        self._answers += [(work, answers.get(id(work))) for work in slices]
        with contextlib.suppress(OSError):  # The next step meets it again, and pauses.
            self._take_answers()

    def _run_counted(self, calls: int) -> None:
        while self.calls < calls and self.stopped_by is None and self._left > 0 and not self._on_a_plateau:
            if self._answers:
                self.pause = "paused until there is room on the disk"
                self._pump(lambda _: None)
            elif self._lanes.seats and not any(map(self._device, self._lanes.seats)):
                break
            else:
                self._run_round(calls - self.calls)
        whole = self.elapsed + 60
        self._pump(lambda seat: self._chores.next(whole, self._left, bool(seat.pin)))

    def run(self, watcher: Callable[["Campaign"], None] = lambda _: None) -> None:
        """Fuzz until the budget is spent or a signal comes. `watcher` is called a few times a second."""

        def stop(number: int) -> None:
            self.stopped_by = number

        self._watcher, self._began = watcher, time.monotonic()
        self._started = self._began - self.elapsed
        watcher(self)
        with _stopping_on_signals(stop):
            try:
                for found in self._foreign:
                    self._keeper.keep(found)
                self._recheck()
                if self.schedule.targets and self.settings.calls is None:
                    self._run_timed()
                elif self.schedule.targets and self.settings.calls:
                    self._run_counted(self.settings.calls)
                spent = self._left <= 0 or self.stopped_by is None
                self._state = (
                    "stopped" if not spent else "plateau" if self._on_a_plateau and self._left > 0 else "finished"
                )
            finally:
                self.close()
                self._state = "stopped" if self._state == "running" else self._state
                self._take_answers()
                self._save()
        watcher(self)

    def close(self) -> None:
        self._open.close()


def _fitting(jobs: list[Job]) -> Callable[[Seat], Job | None]:
    """Hands out a list of jobs, each to the first lane that has the device for it."""

    def take(seat: Seat) -> Job | None:
        index = next((index for index, job in enumerate(jobs) if seat.pin or not needs_gpu(job)), None)
        return None if index is None else jobs.pop(index)

    return take


def _folders(settings: Settings) -> list[Path]:
    return [settings.out, settings.corpus, Path(tempfile.gettempdir())]


@contextlib.contextmanager
def _stopping_on_signals(stop: Callable[[int], None]) -> Iterator[None]:
    # A signal that is ignored, as nohup ignores SIGHUP, stays ignored. Only the main thread may set a handler.
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP] * (threading.current_thread() is threading.main_thread())
    before = {
        n: signal.signal(n, lambda number, _: stop(number)) for n in numbers if signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def open_campaign(environment: Environment, settings: Settings, tell: Tell = lambda _: None) -> Iterator[Campaign]:
    """A campaign that is ready to run. Bad input is refused before anything on disk has changed."""
    findings.check_writable(settings.out, "--out")
    findings.check_writable(settings.corpus, "--corpus")
    if full := resources.full_disk(_folders(settings)):
        raise FuzzcrashError(
            f"the disk of {full} has less than {resources.DISK_RESERVE >> 20} MB or no inode free. Make room."
        )
    Ledger(settings.out).last_run()  # It refuses a newer format.
    with contextlib.ExitStack() as stack:
        try:
            examiner, catalog = stack.enter_context(open_examiner(environment, settings.limits))
            campaign = Campaign(settings, examiner, catalog, tell)
        except CannotLoad:
            if stored := doctor.keep(doctor.check(environment, settings.limits, gpus.Wishes("cpu")), settings.out):
                raise CannotRun(f"{stored[0].title} ({stored[0].id}). Build it against this one.") from None
            raise
        yield stack.enter_context(contextlib.closing(campaign))
