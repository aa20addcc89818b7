"""Exact bounds see the first bad access, and raise no alarm on correct code. A vague fault gets its true class."""

import pytest
from builders import planted

from fuzzcrash.case import render
from fuzzcrash.case.config import SEVERAL_THREADS, Guard, RunConfig
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage.confirm.steer import steer
from fuzzcrash.triage.diagnose.crash_log import parse
from fuzzcrash.triage.script import repro


def under_exact_bounds(examiner, source, threads=1):
    return examiner.sandbox.fork([source], RunConfig(guard=Guard.EXACT, threads=threads))[0]


def test_a_whole_aligned_packet_is_no_overrun(examiner):
    source = "\n".join(render.body(planted("WholePackets", 0, size)) for size in range(1, 18))
    assert under_exact_bounds(examiner, source).ending is Ending.RETURNED


def test_plain_guard_pages_miss_what_exact_bounds_see(examiner):
    assert examiner.observe(planted("OffByOne", 4, guard=Guard.OVERFLOW)) is None
    assert examiner.observe(planted("OffByOne", 4, guard=Guard.EXACT)).fault.block == (16, 16, False)


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize(("op", "index"), [("OffByOne", 4), ("WritePast", 20)])
def test_inputs_and_outputs_are_guarded_under_either_allocator(examiner, op, index, onednn):
    assert examiner.observe(planted(op, index, guard=Guard.EXACT).configured(onednn=onednn)).fault.block == (
        16,
        4 * index,
        False,
    )


def test_stepping_changes_no_answer_on_several_threads(examiner):
    source = """for size in 3, 37, 301:
    x = np.arange(size * size, dtype=np.float64).reshape(size, size) % 7
    assert (tf.matmul(x, x).numpy() == x @ x).all() and tf.reduce_sum(x) == x.sum()"""
    assert under_exact_bounds(examiner, source, threads=4).ending is Ending.RETURNED


def test_a_handler_of_the_script_does_not_hear_the_steps(examiner):
    source = f"import os, signal\nsignal.signal(signal.SIGSEGV, signal.SIG_DFL)\n{render.body(planted('Correct', 1))}"
    assert under_exact_bounds(examiner, source).ending is Ending.RETURNED


@pytest.mark.parametrize(("op", "category"), [("ReadPast", "out-of-bounds-read"), ("NullRead", None)])
def test_a_vague_fault_is_steered_to_an_overrun_if_it_is_one(examiner, op, category):
    (found,) = examiner.examine(planted(op, -(2**31)))
    assert found.identity.category in ("wild-address", "null-dereference")
    assert [one.identity.category for one in steer(examiner, found)] == ([category] if category else [])


def test_a_case_keeps_its_threads_only_if_its_crash_needs_them(examiner):
    (found,) = examiner.examine(planted("Sharded", 0, 16_000).configured(threads=SEVERAL_THREADS))
    assert found.identity.category == "out-of-bounds-write" and found.case.config.threads == SEVERAL_THREADS
    assert 'os.environ["TF_NUM_INTRAOP_THREADS"] = "4"' in repro.script(found, examiner.sandbox.environment)
    assert examiner.examine(planted("Sharded", 0, 16_000)) == []
    assert examiner.examine(planted("FailedCheck", -1).configured(threads=SEVERAL_THREADS))[0].case.config.threads == 1


@pytest.mark.parametrize("times", [2, 3])
def test_an_overrun_of_a_few_times_a_large_block_belongs_to_that_block(examiner, times):
    """Any shard may be the first to fault, so the farthest must give the class that the nearest gives."""
    seen = examiner.observe(planted("WritePast", times * 100_000, 100_000, guard=Guard.EXACT))
    assert (seen.identity.category, seen.fault.block) == ("out-of-bounds-write", (400_000, times * 400_000, False))


@pytest.mark.parametrize(("offset", "block"), [(-4816, None), (42, None), (0, (42, 0, True)), (41, (42, 41, True))])
def test_a_freed_block_is_evidence_only_of_an_access_inside_it(offset, block):
    assert parse(f"fuzzcrash: block size 42 offset {offset} freed").block == block


def test_an_overrun_that_needs_shards_is_found_unaided(fuzz):
    (found,) = fuzz("planted.Sharded", calls=4000, until=lambda campaign: campaign.findings()).findings()
    assert (found.identity.category, found.case.config.threads) == ("out-of-bounds-write", SEVERAL_THREADS)


def test_a_step_on_another_thread_does_not_pass_for_the_cause_of_an_abort(examiner):
    source = """import threading
x = tf.constant([1.0] * 3)
def read():
    while True:
        tf.raw_ops.AddN(inputs=[x] * 100)
threading.Thread(target=read, daemon=True).start()
tf.raw_ops.AddN(inputs=[x] * 100)
planted.FailedCheck(data=x, index=-1)"""
    assert {under_exact_bounds(examiner, source).signal for _ in range(8)} == {"SIGABRT"}
