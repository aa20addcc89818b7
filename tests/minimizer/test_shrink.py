"""The minimizer takes big steps, spends few forks and tries, and goes on where it stopped."""

import math

import pytest
from builders import call, cases, planted
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzcrash.case import render
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case, tensor
from fuzzcrash.minimizer.cases import passes
from fuzzcrash.minimizer.cases.reduce_case import minimize
from fuzzcrash.minimizer.cases.shrink import Failures, smallest
from fuzzcrash.minimizer.replay import replay
from fuzzcrash.sandbox import clock
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.runner import Sandbox

WIDE = Case(
    (call("tf.raw_ops.Wide", **{f"x{n}": tensor("float64", [6, 6, 7 + (n == 3)], [0.5, n]) for n in range(12)}),)
)


def is_out_of_step(case):
    """A kernel that wants twelve tensors of rank 3, and fails where the fourth is longer than the rest."""
    shapes = [getattr(value, "shape", ()) for _, value in case.calls[0].args]
    rest = set(shapes[:3] + shapes[4:])
    return len(shapes) == 12 and len(rest) == 1 and len(shapes[0]) == len(shapes[3]) == 3 and shapes[3] > shapes[0]


class Counted:
    """A budget of so many tries."""

    def __init__(self, tries, holds):
        self.tried, self._tries, self._holds = [], tries, holds

    @property
    def is_spent(self):
        return len(self.tried) >= self._tries

    def holds(self, case):
        self.tried.append(repr(case))
        return self._holds(case)


def test_sizes_that_must_agree_shrink_in_a_few_big_steps_and_no_whole_round_is_needed_to_stop():
    counted, successes = Counted(10**6, is_out_of_step), []
    small, is_done = smallest(WIDE, counted.holds, counted, progress=lambda _, case: successes.append(repr(case)))
    assert is_done and sorted({value.shape for _, value in small.calls[0].args}) == [(1, 1, 1), (1, 1, 2)]
    assert len(set(successes)) < 10 and len(set(counted.tried)) == len(counted.tried)
    after_the_last_success = successes.count(repr(small)) - 1
    assert after_the_last_success < len(set(map(repr, passes.candidates(small))))


def test_a_job_that_is_resumed_repeats_no_try():
    case, is_done, failures, tried = WIDE, False, Failures(), []
    while not is_done:
        counted = Counted(7, is_out_of_step)
        case, is_done = smallest(case, counted.holds, counted, failures)
        tried += counted.tried
    assert len(set(tried)) == len(tried) and {value.size for _, value in case.calls[0].args} == {1, 2}


@settings(max_examples=25)
@given(cases(), st.integers(2, 5))
def test_any_case_ends_no_larger_and_still_holding(case, chance):
    def holds(one):
        return len(render.body(one)) % chance == len(render.body(case)) % chance

    counted = Counted(150, holds)
    small, _ = smallest(case, counted.holds, counted)
    assert holds(small) and passes.size(small) <= passes.size(case)


@pytest.fixture
def forks(monkeypatch):
    made, child = [], Sandbox.child
    monkeypatch.setattr(Sandbox, "child", lambda *given: made.append(given) or child(*given))
    return made


@pytest.mark.parametrize(
    ("op", "index", "way"),
    [
        ("ReadPast", 16, {"guard": "exact"}),
        ("WritePast", 5, {"guard": "overflow"}),
        ("UseAfterFree", -1, {"guard": "underflow"}),
        ("FailedCheck", -1, {}),
        ("FailedCheck", -1, {"mode": "graph"}),
        ("DivideByZero", 0, {"mode": "session"}),
        ("Recurse", -1, {}),
    ],
)
def test_a_reused_child_outlives_a_fault_and_sees_what_a_fresh_fork_does(examiner, forks, op, index, way):
    fresh = examiner.observe(planted(op, index, **way))
    forks.clear()
    with examiner.reusing() as quick:
        for size in 4, 3, 2:
            assert quick.observe(planted(op, index, size, **way)).identity == fresh.identity
            assert quick.observe(planted(op, 1, size, **way)) is None
    # A use after free is seen under both layouts, and a write at the end of the stack may have done harm.
    assert len(forks) == {"UseAfterFree": 2, "Recurse": 4}.get(op, 1)


def test_a_child_is_not_reused_after_a_wild_write_or_a_fault_that_holds_the_gil(examiner, forks):
    case = planted("WritePast", -(2**31))
    with examiner.reusing() as quick:
        for source in render.body(case), "import ctypes; ctypes.string_at(8)":
            assert quick.run(case, source).signal == "SIGSEGV"
        assert quick.run(case, "pass").ending is Ending.RETURNED
    assert len(forks) == 3


def test_a_lock_that_a_stopped_thread_holds_makes_no_hang(examiner):
    case = planted("FailedCheck", -1)
    with examiner.hurried().reusing() as quick:
        assert quick.run(
            case, f"import threading\ntf.lock = threading.Lock()\ntf.lock.acquire()\n{render.body(case)}"
        ).failed
        assert quick.run(case, "hasattr(tf, 'lock') and tf.lock.acquire()").ending is Ending.RETURNED


def test_a_budget_counts_the_processor_time_of_sandboxed_children_that_live_or_die(examiner):
    work = "import os, time\nwhile time.process_time() < 0.4: pass\n"
    for ending in "", "os.abort()":
        budget = Budget(10)
        examiner.sandbox.fork([work + ending])
        assert budget.left <= 9.6


def test_a_memory_error_gains_no_second_flaw(examiner):
    shapes = {"x": [1, 5], "state": [1, 2], "w": [11, 24], "b": [24]}

    def cell(**changed):
        return Case(
            (call("planted.Cell", **{name: tensor("float32", shape) for name, shape in (shapes | changed).items()}),)
        )

    (found,) = examiner.examine(cell().configured(mode=Mode.GRAPH))
    small = minimize(examiner, found, [cell(state=[1, 6])]).case
    assert small.config.mode == "eager" and all(value.values == (1.0,) for _, value in small.calls[0].args)


def test_a_huge_number_does_not_creep_down_to_the_edge_of_its_overflow():
    def overflows(case):
        return math.prod(getattr(value, "value", 1) for value in case.values()) > 2**47

    case = Case((call("tf.raw_ops.Product", shape=[2**21 - 1, 2**31 - 1]),))
    assert smallest(case, overflows, Budget()) == (case, True)


def test_a_job_tries_something_although_its_first_runs_have_used_up_its_budget(examiner):
    (found,), budget, tries = examiner.examine(planted("FailedCheck", -77, size=9)), Budget(5), []
    clock.charge(5)
    minimize(examiner, found, budget=budget, progress=lambda count, _: tries.append(count))
    assert tries


def test_a_bug_is_not_gone_while_its_case_as_it_was_found_still_shows_it(examiner, catalog):
    (found,) = examiner.examine(planted("FailedCheck", -77))
    found.repro.case = planted("FailedCheck", 0)
    verdicts = []
    for found.repro.original in planted("FailedCheck", -77), planted("NullRead", -77):
        verdicts.append(replay(found, examiner, catalog).verdict)
    assert verdicts == ["fails", "gone"]
