"""No crash vanishes, a worse bug is a new one, and "gone" and "hang" need proof."""

import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from builders import call, finding
from conftest import op_library

from fuzzcrash.campaign.followups.followups import Followups
from fuzzcrash.campaign.followups.slow_cases import SlowCases
from fuzzcrash.campaign.gate import failing
from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.campaign.state import Campaign
from fuzzcrash.case.config import Mode, RunConfig
from fuzzcrash.case.model import Case, tensor
from fuzzcrash.catalog.targets import Target
from fuzzcrash.compare.comparison import Reason, Skipped
from fuzzcrash.compare.judge import Judge
from fuzzcrash.errors import DoesNotFail
from fuzzcrash.lanes.confirming import confirm, confirm_in_a_slice
from fuzzcrash.lanes.jobs import Wait
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.lanes.slice import Confirm, SliceResult, SlowCase
from fuzzcrash.minimizer.finish import Finisher
from fuzzcrash.minimizer.recurrence import require_failure, tries_to_show_a_fix
from fuzzcrash.minimizer.replay import replay
from fuzzcrash.minimizer.scripts.import_script import import_script
from fuzzcrash.minimizer.verify import minimize_and_verify
from fuzzcrash.report import html, markdown, sarif
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.outcome import Ending, of_death
from fuzzcrash.sandbox.runner import Limits
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.store import findings
from fuzzcrash.store.status import Activity
from fuzzcrash.triage.confirm.confirm import open_examiner
from fuzzcrash.triage.confirm.reproduce import explains, reproduce
from fuzzcrash.triage.finding.history import FindingStatus
from fuzzcrash.triage.script import repro

pytestmark = pytest.mark.xdist_group("verdicts")


def library(build):
    return op_library(Path(__file__).with_name("verdict_ops.cc"), "lab", build)


@pytest.fixture(scope="module")
def builds():
    with contextlib.ExitStack() as stack:
        yield {n: stack.enter_context(open_examiner(probe(libraries=[str(library(n))]))) for n in (1, 2)}


@pytest.fixture
def lab(builds):
    return builds[1][0]


def limited(examiner, timeout):
    return replace(examiner, sandbox=replace(examiner.sandbox, limits=Limits(timeout)))


@pytest.fixture
def run(builds, tmp_path, quick_start):
    def campaign(op, build=1, timeout=10, watch=lambda _: None, **more):
        chosen = {"calls": 300, "jobs": 1, "modes": ["eager"], "minimize": False, "seed": 1} | more
        settings = Settings([f"lab.{op}"], out=tmp_path / "crashes", corpus=tmp_path / "corpus", **chosen)
        examiner, catalog = builds[build]
        made = Campaign(replace(settings, limits=Limits(timeout)), limited(examiner, timeout), catalog)
        run_campaign(made, watch)
        return made

    return campaign


def case(op, index, **config):
    return Case((call(f"lab.{op}", index=tensor("int32", [], [index])),), RunConfig(**config))


@pytest.mark.parametrize(("op", "calls"), [("Rare", 1500), ("Fortieth", 600), ("Nap", 300), ("Chatty", 300)])
def test_a_wild_write_is_found_however_it_hides(run, lab, op, calls):
    campaign = run(op, calls=calls)
    (found,) = campaign.findings()
    assert (found.identity.category, found.identity.severity, found.repro.confirmed) == ("wild-address", "high", True)
    assert lab.sandbox.fork([repro.script(found, lab.sandbox.environment)])[0].signal == "SIGSEGV"


def test_a_long_history_is_kept_as_a_script(lab):
    *recent, last = (case("Staircase", step) for step in range(40))
    (found,) = reproduce(lab, last, recent)
    assert (len(found.case.before), found.repro.hits) == (39, 3)


@pytest.mark.slow
def test_what_does_not_repeat_is_kept_and_counted_and_only_a_memory_error_fails_the_run(run, builds):
    aborts = run("AbortsOnce", calls=100)
    assert [one.repro.confirmed for one in aborts.findings()] == [False] and not failing(aborts, "any")
    writes = run("WritesOnce", calls=100)
    (found,) = failing(writes, "high")
    assert not found.repro.confirmed and "signal 11" in found.diagnosis.log and writes.status().unconfirmed == 1
    view = View(writes.store.path(found.id), found)
    assert view.document()["confirmed"] is False
    assert all("unconfirmed" in form.render([view]) for form in (html, markdown, sarif))
    assert replay(found, *builds[1], scripts=False).verdict == "cannot run"


@pytest.mark.parametrize("ending", ["stopped", "lane killed"])
def test_a_crash_outlives_the_slice_that_was_confirming_it(run, ending):
    interrupted = []

    def interrupt(campaign):
        if campaign.lanes._found and not interrupted:
            interrupted.append(campaign.findings())
            if ending == "lane killed":
                os.kill(next(iter(campaign.lanes._processes.values()))[0].pid, signal.SIGKILL)
        if interrupted and (ending == "stopped" or campaign.findings()):
            campaign.stopped_by = signal.SIGTERM

    assert [one.identity.category for one in run("Chatty", watch=interrupt).findings()] == ["wild-address"]
    assert interrupted == [[]]


@pytest.mark.slow
def test_a_short_run_goes_over_its_time_to_confirm_a_hang(run):
    campaign = run("Loop", timeout=1.5, calls=None, seconds=3)
    assert [one.identity.kind for one in campaign.findings()] == ["hang"] and not campaign.followups.slow.suspects()


def test_busy_cases_do_not_use_up_the_tries_of_one_that_may_hang():
    slow = SlowCases()
    for index in range(100, 130):
        slow.add("lab.Busy", SlowCase(case("Busy", index)))
        if job := slow.take(lambda _: True):
            slow.done(job, [])
    slow.add("lab.Busy", SlowCase(case("Busy", -1)))
    assert slow.suspects() == ["lab.Busy"] and slow.take(lambda _: True).may_hang


def test_another_or_a_milder_bug_explains_no_crash():
    read = finding(api="tf.add", op="Add", signature="memory Add", category="out-of-bounds-read", severity="medium")
    write = finding(signature="memory AddV2", category="wild-address", severity="high")
    other_check = finding(signature="failed-check b.cc:2 AddV2", evidence="Check failed: y", log="")
    assert not explains([read], write.identity) and not explains([read, other_check], finding().identity)
    assert explains([write], finding().identity) and explains([finding()], finding().identity)


@pytest.mark.slow
def test_a_hang_is_found_behind_calls_that_are_only_slow(run):
    (found,) = run("SlowThenLoop", timeout=1.2, calls=400).findings()
    assert (found.identity.kind, found.case.calls[0].get("index").values) == ("hang", (-1,))


def test_a_call_that_ends_within_the_longer_limit_is_no_hang(lab):
    assert limited(lab, 1).examine(case("Busy", 13)) == []


def test_waiting_for_a_core_is_no_hang(lab):
    # The child is niced, so it has about a tenth of the core that it shares with this loop.
    core = min(os.sched_getaffinity(0))
    loop = subprocess.Popen([sys.executable, "-c", f"import os; os.sched_setaffinity(0, [{core}])\nwhile True: pass"])
    try:
        source = f"import os; os.sched_setaffinity(0, [{core}]); lab.Busy(index=2)"
        assert limited(lab, 0.7).sandbox.fork([source])[0].ending is Ending.RETURNED
    finally:
        loop.kill()
        loop.wait()


def test_a_side_that_gives_no_answer_is_not_compared(lab):
    with contextlib.closing(Judge(limited(lab, 0.5))) as judge:
        expected = judge.runner.ask(case("Busy", 0))
        assert judge.compare(replace(case("SlowThenLoop", -1), side="graph"), expected) == Skipped(Reason.NO_ANSWER)
        assert len(judge.runner.slow) == 1


@pytest.mark.slow
def test_a_rise_in_severity_reopens_a_finding(run):
    first = run("Grows")
    with findings.editing(first.store.path(first.new[0])) as stored:
        assert stored.identity.category == "null-dereference"
        stored.history.status = FindingStatus.IGNORED
    second = run("Grows", build=2)
    assert [one.id for one in failing(second, "high")] == [one.id for one in failing(second, "new")] == first.new


@pytest.mark.slow
def test_a_new_write_elsewhere_is_a_new_finding_and_the_old_one_stays(run):
    run("Moves")
    second = run("Moves", build=2)
    assert [one.id for one in failing(second, "new")] == ["crash_0002"]
    assert [one.identity.category for one in second.store.findings.values()] == ["null-dereference", "wild-address"]


def test_evidence_is_not_replaced_by_less(run, builds):
    (found,) = run("Shrinks").findings()
    with pytest.raises(DoesNotFail, match="fails differently"):
        minimize_and_verify(found, Finisher(builds[2][0]))
    assert run("Shrinks", build=2).store.findings[found.id].identity.severity == "high"


@pytest.mark.slow
def test_replay_minimize_and_triage_agree_on_a_fault_that_comes_by_chance(lab, builds):
    chancy = case("Coin", -1000)
    found = next(filter(None, (lab.examine(chancy) for _ in range(40))))[0]
    # It fails every second run. At this rate, all the tries of one command miss it less than once in a billion.
    found.repro.hits, found.repro.tries, found.repro.flaky = 1, 6, True
    assert require_failure(found, lab).identity == found.identity
    assert replay(found, *builds[1], scripts=False).verdict == "fails"
    kept = []
    assert minimize_and_verify(found, Finisher(lab), kept.append).identity == found.identity
    assert all(one.case.calls[0].get("index").values[0] < 0 for one in kept)


def test_a_case_that_sleeps_is_timed_beside_its_lane_which_searches_on(run):
    calls_while_it_sleeps = []

    def watch(campaign):
        if any(isinstance(job, Wait) and job.blocked for job in campaign.lanes.busy.values()):
            assert len(campaign.lanes.busy) <= 2 and len(campaign.lanes.slots) == 1
            calls_while_it_sleeps.append(campaign.calls)
        if len(set(calls_while_it_sleeps)) > 3:
            campaign.stopped_by = signal.SIGTERM

    run("Sleeps", calls=None, seconds=3600, timeout=100, watch=watch)
    assert len(set(calls_while_it_sleeps)) > 3


def test_a_confirmation_that_would_sleep_is_put_off_and_its_crash_is_never_lost(lab):
    napping = case("Nap", 17)
    crash = lab.unconfirmed(lab.observe(napping), napping)
    job, result, reports = Confirm("lab.Nap", crash.identity.crash_key(), napping, crash), SliceResult(None), []
    work = SimpleNamespace(may_confirm=True, seconds=1, target=Target("lab.Nap", "op"))
    confirm_in_a_slice(job, work, lab, result, reports.append)
    assert (result.findings, result.put_off, reports[-1]) == ([], [job], [crash])
    followups = Followups(1, 10, 600)
    followups.note_confirming(result.spent[Activity.CONFIRMING], result.put_off)
    assert followups.unconfirmed() == [job] and followups.next(10, 590, lambda _: True) is job
    assert followups.unconfirmed() == [job]
    ((_, found),), settled, _ = confirm(job, lab)
    assert found.repro.confirmed and settled


@pytest.mark.slow
def test_a_script_that_quits_early_still_fails(lab, builds):
    (found,) = lab.examine(case("Quits", -1))
    assert (found.identity.category, replay(found, *builds[1], scripts=False).verdict) == ("exit", "fails")


ONE = tensor("float32", [1])


@pytest.mark.parametrize(
    "lacking",
    [
        Case((call("tf.raw_ops.Neg", x=ONE, from_the_future=1),)),
        Case((call("tf.raw_ops.Neg", x=tensor("string", [1])),)),
        Case((call("tf.raw_ops.AsString", input=ONE),), RunConfig(mode=Mode.XLA)),
        Case((call("tf.raw_ops.Fill", dims=[2**36], value=1.0),), RunConfig(onednn=False)),
    ],
    ids=["attribute", "kernel", "xla", "memory"],
)
@pytest.mark.slow
def test_what_cannot_run_is_not_gone(builds, lacking):
    found = finding(case=lacking, api=lacking.calls[0].api)
    assert replay(found, *builds[1], scripts=False).verdict == "cannot run"


@pytest.mark.parametrize(("hits", "tries"), [(1, 3), (2, 3), (1, 5)])
def test_a_flaky_crash_gets_enough_tries_for_its_rate(hits, tries):
    assert (1 - hits / tries) ** tries_to_show_a_fix(finding(hits=hits, tries=tries, flaky=True)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("op", "words"), [("Unsigned", "no argument asks"), ("StalePointer", "address")])
def test_a_size_that_no_argument_asks_for_is_a_crash_in_a_run_a_replay_and_an_import(run, builds, op, words):
    examiner, catalog = builds[1]
    (found,) = run(op, minimize=True).findings()
    assert (found.identity.kind, found.identity.severity) == ("crash", "low") and words in found.diagnosis.title
    assert found.repro.confirmed and found.repro.minimized and not found.repro.flaky
    assert replay(found, examiner, catalog).verdict == "fails"
    script = Script(repro.script(found, examiner.sandbox.environment))
    imported = import_script(script, "report.py", examiner, catalog)
    assert imported.case and imported.identity.is_same(found.identity)


def test_a_size_that_an_argument_asks_for_is_no_crash(run):
    (found,) = run("Greedy", calls=100).findings()
    assert (found.identity.kind, found.identity.severity) == ("oom", "none")


def died_at(address):
    return f"\nfuzzcrash: signal 11 code 1 address {address:#x} stack 0x7ff0 access write\n"


@pytest.mark.parametrize(
    ("number", "log", "ending"),
    [
        (11, "std::bad_alloc, so trying again" + died_at(2**45), Ending.CRASHED),
        (11, "fuzzcrash: refused 1000000" + died_at(2**45), Ending.CRASHED),
        (11, "fuzzcrash: refused 1000000" + died_at(999999), Ending.OUT_OF_MEMORY),
        (11, f"fuzzcrash: out of memory for {2**60}" + died_at(2**45), Ending.CRASHED),
        (6, "out of memory, so going slowly\nF0000 00:00 a.cc:1] Check failed: x", Ending.CRASHED),
        (6, "fuzzcrash: refused 1000000\nF0000 00:00 a.cc:1] Check failed: d < dims()", Ending.CRASHED),
        (6, "fuzzcrash: refused 1000000\nF0000 00:00 a.cc:1] Check failed: data != nullptr", Ending.OUT_OF_MEMORY),
        (6, "terminate called after throwing an instance of 'std::bad_alloc'", Ending.OUT_OF_MEMORY),
    ],
)
def test_only_the_cause_of_death_makes_it_a_want_of_memory(number, log, ending):
    assert of_death(-number, log).ending is ending


@pytest.mark.parametrize(("fail_on", "status"), [("any", 1), pytest.param("high", 0, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_closed_pipe_changes_no_status(tmp_path, planted_library, fail_on, status):
    words = ["run", "planted.DivideByZero", "--op-library", planted_library, "--calls", "100", "--seed", "1"]
    command = [sys.executable, "-m", "fuzzcrash", *words, "--mode", "eager", "--fail-on", fail_on]
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == status


def test_a_run_in_which_no_call_was_accepted_says_so(cli):
    done = cli("run", "tf.raw_ops.Placeholder", "--calls", 5, "--mode", "session", "--seed", 1, "--json")
    assert done.json["accepted"] == 0 and any("accepted no call" in one for one in done.json["warnings"])
