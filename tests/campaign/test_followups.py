"""Serious findings are finished first, in steps that resume, and the search keeps its floor."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from builders import finding

from fuzzcrash.campaign.followups import followups as module
from fuzzcrash.campaign.followups.backlog import Urgency
from fuzzcrash.campaign.followups.followups import FLOOR_OF_THE_SEARCH, Followups
from fuzzcrash.minimizer.cases.shrink import Failures
from fuzzcrash.store import findings
from fuzzcrash.triage.finding.proofs import Proof, Way
from fuzzcrash.triage.finding.steps import Step, next_step

SECONDS = 600


def serious(number, **fields):
    return finding(id=f"crash_{number:04d}", severity="high", category="out-of-bounds-write", **fields)


class Run:
    """One lane on a clock of its own. Each step takes five seconds, and a slice one."""

    def __init__(self, monkeypatch):
        self.now, self.doing = 0, []
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.followups = Followups(1, 10, SECONDS)

    def take_a_step(self, job):
        advanced = job.finding.copy()
        known = advanced.repro
        if known.proof:
            known.proof = replace(known.proof, tries=known.proof.tries + 1)
        elif known.minimized:
            known.studied, known.proof = True, Proof(Way.AS_IT_IS, known.case) if advanced.is_serious else None
        known.minimized = True
        self.followups.done(job, None)
        self.followups.backlog.go_on(job, advanced, job.failures)

    def until(self, end):
        while self.now < end:
            job = self.followups.next(self.now + 10, SECONDS - self.now, lambda _: True)
            self.doing += [(job.finding.id, next_step(job.finding))] * 5 if job else [None]
            self.now = len(self.doing)
            if job:
                self.take_a_step(job)

    def steps(self):
        return list(dict.fromkeys(filter(None, self.doing)))


@pytest.fixture
def run(monkeypatch):
    return Run(monkeypatch)


def test_each_serious_finding_takes_a_step_before_any_takes_the_next_and_before_a_low_one(run):
    for found in finding(id="crash_0001"), serious(2), serious(3):
        run.followups.backlog.add(found, [])
    run.until(200)
    assert run.steps()[:7] == [*((f"crash_000{n}", step) for step in Step for n in (2, 3)), ("crash_0001", Step.SHRINK)]


def test_the_search_keeps_its_floor_in_every_minute_until_the_end_draws_near(run):
    for number in range(200):
        run.followups.backlog.add(serious(number), [])
    run.until(SECONDS)
    minutes = [run.doing[start : start + 60].count(None) / 60 for start in range(0, 480, 60)]
    assert min(minutes) >= 0.25 and sum(minutes[1:]) / 7 == pytest.approx(FLOOR_OF_THE_SEARCH, abs=0.03)
    assert None not in run.doing[485:]


def test_the_end_of_a_run_is_kept_for_the_serious_findings_that_wait(run):
    run.until(520)
    for number in range(5):
        run.followups.backlog.add(serious(number), [])
    run.until(SECONDS)
    assert {(f"crash_000{number}", step) for number in range(5) for step in Step} <= set(run.steps())


def test_a_step_that_runs_out_of_time_goes_on_with_twice_as_much_and_with_what_it_has_learnt(run):
    followups, budgets, learnt = run.followups, [], Failures({1: [2]})
    followups.backlog.add(serious(1), [])
    for _ in range(5):
        job = followups.next(100, 500, lambda _: True)
        followups.done(job, None)
        followups.backlog.go_on(job, job.finding, learnt)
        budgets.append(job.seconds)
    assert budgets == [4, 8, 16, 16, 16] and job.failures is learnt


def test_a_step_that_gets_nowhere_in_its_longest_time_is_left_to_the_commands(run):
    run.followups.backlog.add(serious(1), [])
    budgets = []
    while (job := run.followups.backlog.take(Urgency.SERIOUS, lambda _: True)) and len(budgets) < 9:
        budgets.append(job.seconds)
        run.followups.backlog.note_time(job, job.seconds)
        run.followups.backlog.go_on(job, job.finding, Failures())
    assert budgets == [4, 8, 16, 16, 16]


def test_minimize_with_no_name_leaves_the_findings_of_another_version(cli, tmp_path):
    (store := findings.Store(tmp_path / "crashes")).create()
    store.add(finding(versions={"tensorflow": "2.11.0"}), "")
    before = store.path("crash_0001").read_bytes()
    done = cli("minimize")
    assert done.returncode == 3 and "crash_0001 is of TensorFlow 2.11.0" in done.stderr
    assert store.path("crash_0001").read_bytes() == before


def test_confirming_stops_at_its_share_and_starts_again(run):
    run.followups.note_confirming(15, [])
    assert not run.followups.may_confirm
    run.until(30)
    assert run.followups.may_confirm


@pytest.mark.slow
def test_a_run_proves_what_it_finds_and_a_later_command_has_nothing_left(fuzz, cli, planted_library):
    campaign = fuzz("planted.OffByOne", calls=1500, minimize=True)
    (found,) = (findings.load(campaign.store.path(id)) for id in campaign.new)
    assert (found.repro.proof.hits, found.repro.proof.tries, next_step(found)) == (5, 5, None)
    assert "no finding is unfinished" in cli("minimize", "--op-library", planted_library).stderr


@pytest.mark.slow
def test_minimize_with_no_name_finishes_what_a_run_left_and_says_how_much(cli, fuzz, planted_library):
    assert len(fuzz("planted.DivideByZero", "planted.FailedCheck", calls=400).new) == 2
    passed_over = cli("minimize")
    assert passed_over.returncode == 3 and "needs the op library" in passed_over.stderr
    one = cli("minimize", 1, "--op-library", planted_library)
    assert "1 finding is unfinished: 1 low to minimize" in one.stderr
    rest = cli("minimize", "--json", "--op-library", planted_library)
    assert [found["id"] for found in rest.json] == ["crash_0002"] and rest.returncode == 0
    assert all(found["minimized"] for found in cli("list", "--json").json)


def test_work_that_can_wait_gets_little_time_until_the_search_has_a_lull(run):
    for number in range(100):
        run.followups.backlog.add(finding(id=f"crash_{number:04d}", severity="low"), [])
    while run.now < 300:
        run.followups.note_a_finding()
        run.until(run.now + 10)
    assert 0 < sum(map(bool, run.doing)) <= 15
    run.until(500)
    assert sum(map(bool, run.doing[300:])) >= 70
