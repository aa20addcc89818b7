"""The search's short cuts must save work and change no verdict. How much they save is for `bench/speed.py`."""

import contextlib
import time
from dataclasses import replace

import pytest
from builders import call, planted

from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.case import render
from fuzzcrash.case.config import Guard, Mode, RunConfig
from fuzzcrash.case.model import Case, DType, Ref, tensor
from fuzzcrash.generate.target_state import TargetState, pack
from fuzzcrash.lanes.residents import Residents
from fuzzcrash.lanes.search_child import SearchChild
from fuzzcrash.lanes.slice import SliceResult
from fuzzcrash.sandbox.child import Child
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.store.status import Activity
from fuzzcrash.triage.confirm.reproduce import in_one_fork
from fuzzcrash.triage.confirm.reused_children import ReusedChildren

EXACT = RunConfig(onednn=False, guard=Guard.EXACT)


@pytest.fixture
def forks(monkeypatch):
    """The options of each child that this process has asked for."""
    asked, fork = [], Child._fork
    monkeypatch.setattr(Child, "_fork", lambda self, address: (asked.append(self.options), fork(self, address)))
    return asked


@pytest.fixture
def slice_of(prepare):
    def make(name):
        with contextlib.closing(prepare(name, seconds=600)) as campaign:
            return replace(campaign.schedule.next(), config=EXACT, direct=True)

    return make


@pytest.fixture
def child(sandbox):
    with contextlib.closing(SearchChild(sandbox, None)) as one:
        yield one


def run(child, work, *cases):
    child.start_slice(work)
    return child.run(work, list(cases), SliceResult(work.known))


def test_a_fault_ends_its_batch_and_costs_no_fork(child, slice_of, forks):
    work, good = slice_of("planted.FailedCheck"), planted("FailedCheck", 1)
    forks.clear()
    for bad, signal in [(planted("FailedCheck", -1), "SIGABRT"), (planted("OffByOne", 4), "SIGSEGV")] * 20:
        assert [one.signal for one in run(child, work, good, bad, good)] == [None, signal]
    assert len(forks) == 1
    # A replay of the history must get as far as the last case.
    assert list(child.recent) == [good] * 40 + [planted("OffByOne", 4)]


def test_a_child_goes_after_a_fault_that_may_have_left_a_shared_resource_locked(child, slice_of, forks):
    work = slice_of("planted.FailedCheck")
    queue = call("tf.raw_ops.FIFOQueueV2", component_types=[DType("float32")])
    forks.clear()
    for _ in range(2):
        assert run(child, work, Case((queue, *planted("FailedCheck", -1).calls)))[0].signal == "SIGABRT"
    assert len(forks) == 2


def test_a_case_that_waits_for_a_stopped_thread_runs_again_and_is_no_hang(child, slice_of, monkeypatch):
    work = slice_of("planted.FailedCheck")
    locked = "import threading\nshare(lock=globals().get('lock', threading.Lock()))\nwith once['lock']: {}"
    monkeypatch.setattr(render, "for_the_search", lambda case: locked.format(render.body(case)))
    assert run(child, work, planted("FailedCheck", -1))[0].signal == "SIGABRT"
    assert [one.ending for one in run(child, work, planted("FailedCheck", 1))] == [Ending.RETURNED]


@pytest.mark.parametrize(
    "source",
    [
        "for _ in range(200): threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
        "threading.Thread(target=lambda: all(iter(lambda: hashlib.sha1(bytes(1 << 16)), 0)), daemon=True).start()",
    ],
)
def test_a_child_goes_once_cases_have_left_threads_at_work(child, slice_of, source):
    work, pid = slice_of("planted.Correct"), "import os\n__answer__ = os.getpid()"
    run(child, work, planted("Correct", 1))
    first = child.ask(work, pid).text
    child.ask(work, f"import hashlib, threading, time\nthreading.stack_size(1 << 18)\n{source}\ntime.sleep(0.3)")
    child.start_slice(work)
    assert child.ask(work, pid).text != first


def test_calls_that_are_sent_as_data_end_as_their_scripts_do(child, slice_of, examiner):
    ones, handle = tensor("float32", [2]), tensor("float32", [2], [1, 2], "handle")
    pushed = call("tf.raw_ops.TensorListFromTensor", tensor=ones, element_shape=tensor("int32", [0]))
    cases = [
        (call("tf.raw_ops.AssignAddVariableOp", resource=handle, value=ones),),
        (call("tf.raw_ops.AssignAddVariableOp", resource=handle, value=tensor("float32", [3])),),
        (
            pushed,
            call("tf.raw_ops.TensorListStack", input_handle=Ref(0), element_shape=[], element_dtype=DType("int8")),
        ),
        (call("tf.raw_ops.Unique", x=ones), call("tf.raw_ops.Sqrt", x=Ref(0, 0))),
        (call("tf.raw_ops.Unique", x=ones), call("tf.raw_ops.LogicalNot", x=Ref(0, 1))),
        (call("tf.Variable", initial_value=ones), call("tf.Variable.assign_add", self=Ref(0), delta=ones)),
    ]
    cases = list(map(Case, cases))
    assert not any(isinstance(render.for_the_search(case), str) for case in cases)
    endings = [one.ending for one in run(child, slice_of("planted.Correct"), *cases)]
    assert endings == [examiner.run(case, render.body(case)).ending for case in cases]
    assert set(endings) == {Ending.RETURNED, Ending.RAISED}


def test_the_tensor_of_a_variable_has_exact_bounds(child, slice_of):
    read = call("tf.raw_ops.ReadVariableOp", resource=tensor("float32", [3], [1, 2], "handle"), dtype=DType("float32"))
    cases = [Case((read, call("planted.OffByOne", data=Ref(0), index=index))) for index in (2, 3)]
    assert [one.signal for one in run(child, slice_of("planted.OffByOne"), *cases)] == [None, "SIGSEGV"]


def test_an_abort_is_confirmed_in_one_fork_unless_an_overrun_comes_before_it(examiner, forks):
    with contextlib.closing(ReusedChildren()) as spare:

        def confirmed(case, seen_in=None):
            crash = examiner.observe(seen_in or case).identity
            forks.clear()
            return in_one_fork(examiner, spare, case, crash)

        confirmed(planted("FailedCheck", -2))
        found = confirmed(planted("FailedCheck", -1))
        assert [one.survives for one in forks] == [0]
        (usual,) = examiner.examine(planted("FailedCheck", -1))
        assert (found.identity, found.repro.hits, found.repro.tries) == (usual.identity, 2, 2)
        assert confirmed(planted("FailedCheck", 1), seen_in=planted("FailedCheck", -1)) is None
        assert examiner.observe(planted("ReadThenCheck", 40)).signal == "SIGABRT"
        assert confirmed(planted("ReadThenCheck", 40)) is None


def test_a_lane_keeps_a_state_only_while_nobody_else_has_changed_it(slice_of):
    work, residents = slice_of("planted.Correct"), Residents()
    known, other = TargetState([planted("Correct", 1)]), TargetState([planted("Correct", 2)])
    for seconds, comes_back, is_kept in (1, known, True), (1, other, False), (None, known, False):
        residents.keep(replace(work, seconds=seconds), pack(known), known)
        assert (residents.take(replace(work, known=pack(comes_back))) is known) == is_kept


def test_every_second_of_each_lane_is_counted_once(prepare, cli):
    campaign = prepare("planted.FailedCheck", calls=1500, jobs=2, modes=[Mode.EAGER, Mode.GRAPH], minimize=True)
    run_campaign(campaign)
    lanes = cli("status", "--json").json["time"]
    assert len(lanes) == 2
    for spent in lanes.values():
        assert list(spent) == list(Activity)
        assert sum(spent.values()) == pytest.approx(campaign.elapsed, abs=1)
    used = {what for spent in lanes.values() for what, seconds in spent.items() if seconds}
    assert {"generating", "waiting", "eager", "graph", "starting children", "confirming", "minimizing"} <= used
    assert not used & {"xla", "session", "comparing", "proving"}
    assert "confirming " in cli("status").stdout.partition("Time of each lane")[2]


@pytest.mark.parametrize("guard", [Guard.EXACT, Guard.UNDERFLOW])
def test_a_use_after_free_shows_although_pages_are_reused(child, slice_of, guard):
    work = replace(slice_of("planted.UseAfterFree"), config=replace(EXACT, guard=guard))
    outcomes = run(child, work, *[planted("UseAfterFree", 1)] * 200, planted("UseAfterFree", -1))
    assert [one.signal for one in outcomes] == [None] * 200 + ["SIGSEGV"]


def test_a_read_just_past_a_tensor_of_any_size_is_seen(child, slice_of):
    work = slice_of("planted.OffByOne")
    assert {run(child, work, planted("OffByOne", size, size))[0].signal for size in range(49, 64)} == {"SIGSEGV"}


def test_a_child_goes_after_a_fault_in_a_graph_whose_other_nodes_may_run_on(child, slice_of, forks):
    work = replace(slice_of("planted.FailedCheck"), config=RunConfig(Mode.GRAPH, onednn=False))
    forks.clear()
    for _ in range(2):
        assert run(child, work, planted("FailedCheck", -1, mode=Mode.GRAPH))[0].signal == "SIGABRT"
    assert len(forks) == 2


def test_a_fault_between_two_batches_keeps_its_log(child, slice_of):
    work, late = slice_of("planted.Correct"), render.body(planted("FailedCheck", -1))
    child.start_slice(work)
    child.ask(work, f"import threading\nthreading.Timer(0.1, exec, [{late!r}, dict(globals())]).start()")
    time.sleep(1)
    (outcome,) = child.run(work, [planted("Correct", 1)] * 2, SliceResult(work.known))
    assert outcome.signal == "SIGABRT" and "Check failed" in outcome.text


def test_a_script_that_dies_of_another_abort_confirms_nothing(examiner):
    (found,) = examiner.examine(planted("FailedCheck", -1))
    key = found.identity.crash_key()
    assert not examiner.measure(found.copy(), key).repro.flaky
    assert examiner.measure(
        found.copy(), examiner.observe(planted("ReadThenCheck", 40)).identity.crash_key()
    ).repro.flaky
