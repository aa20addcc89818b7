"""Each memory error gets a script that fails without fuzzcrash, and correct code never does."""

import ast
import subprocess
import sys
from dataclasses import replace

import pytest
from builders import call, cases, finding, planted
from conftest import ROOT, op_library
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case import codec
from fuzzcrash.case.codec import Malformed
from fuzzcrash.case.config import SEVERAL_THREADS, Guard, RunConfig
from fuzzcrash.case.model import Case, DType, tensor
from fuzzcrash.minimizer import prove
from fuzzcrash.minimizer.finish import Finisher
from fuzzcrash.minimizer.proof_ways import Lead, larger, proofs
from fuzzcrash.minimizer.replay import replay
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.store import finding_file
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.diagnose.crash_log import Block
from fuzzcrash.triage.finding.proofs import TRIALS, Proof, Way
from fuzzcrash.triage.finding.steps import Step, next_step
from fuzzcrash.triage.script import repro

ERRORS = {
    "ReadPast": planted("ReadPast", 16),
    "WritePast": planted("WritePast", 20),
    "SharedLeft": planted("SharedLeft", -3),
    "OffByOne": planted("OffByOne", 4),
    "CopyOneMore": planted("CopyOneMore", -1),
    "VectorPast": planted("VectorPast", 5),
    "UseAfterFree": planted("UseAfterFree", -1),
    "Sharded": planted("Sharded", 0, 16_000).configured(threads=SEVERAL_THREADS),
}


def screened(examiner, op):
    """The finding of a planted error, up to its first trial in a new interpreter."""
    (found,) = examiner.examine(ERRORS[op])
    finisher = Finisher(examiner, [planted(op, 1)])
    found = finisher.advance(found, Budget())
    return finisher.advance(found, Budget()), finisher


@pytest.mark.parametrize(
    ("op", "way", "guard", "heap"),
    [
        ("ReadPast", Way.LARGER, "", False),
        ("OffByOne", Way.KNOWN_VALUES, "", False),
        ("CopyOneMore", Way.GUARD_ALLOCATOR, "exact", False),
        ("VectorPast", Way.GUARD_ALLOCATOR, "overflow", True),
        ("UseAfterFree", Way.GUARD_ALLOCATOR, "overflow", False),
    ],
)
def test_the_plainest_way_that_works_is_kept(examiner, op, way, guard, heap):
    found, _ = screened(examiner, op)
    proof = found.repro.proof
    assert (proof.way, proof.guard, proof.heap, next_step(found)) == (way, guard, heap, Step.TRY)
    assert (found.repro.silent, found.repro.flaky) == (way is not Way.LARGER, False)
    script = repro.script(found, examiner.sandbox.environment)
    assert "fuzzcrash" not in script.replace(str(ROOT), "")
    assert repr(finding_file.loads(finding_file.dumps(found)).repro) == repr(found.repro)


def test_the_cause_of_a_larger_case_has_the_numbers_of_its_script(examiner):
    found, _ = screened(examiner, "ReadPast")
    script = repro.script(found, examiner.sandbox.environment)
    assert "# Cause: `index` is 2**30 - 1, and `data` has 1 element: nothing checks" in script
    assert "# It returns with index=0\n" in script and script.endswith("index=2**30 - 1)\n")


@pytest.mark.parametrize(("index", "end"), [(-3, "underflow"), (16, "overflow")])
def test_an_input_is_fenced_where_a_larger_index_will_not_do(examiner, index, end):
    (found,) = examiner.examine(planted("SharedLeft", index, size=16))
    found.repro.refuted = [one.name for one in larger(Lead(found.case, None, None, None))]
    with examiner.reusing() as quick:
        proof = prove.find_proof(found, None, quick.paced_for(found.case), [planted("SharedLeft", 1, size=16)]).proof
    assert (proof.way, proof.argument, proof.guard) == (Way.FENCED, "data", end)


@pytest.mark.parametrize("op", ["Correct", "WholePackets", "Unwritten"])
@pytest.mark.parametrize("offset", [12, -4])
def test_no_way_makes_code_without_a_bad_access_fail(examiner, op, offset):
    """`Unwritten` answers with whatever the heap held, which is no bad access."""
    case = planted(op, 3, size=3, guard=Guard.EXACT)
    log = f"fuzzcrash: block size 12 offset {offset} live"
    claimed = finding(
        case=case, api=f"planted.{op}", op=op, log=log, category="out-of-bounds-read", signature="memory x"
    )
    assert {one.way for one in proofs(Lead(case, Block(12, offset, False), None, None))} == set(Way)
    with examiner.reusing() as quick:
        assert prove.find_proof(claimed, None, quick.paced_for(case), [planted(op, 1, size=3)]) is None


def test_a_treatment_that_a_valid_call_does_not_pass_is_no_proof(examiner):
    (found,) = examiner.examine(planted("OffByOne", 4))
    proof = Proof(Way.KNOWN_VALUES, found.case.configured(onednn=False), argument="data")
    with examiner.reusing() as quick:
        passes = [prove._lets_it_pass(proof, planted("OffByOne", index), quick.hurried()) for index in (3, 4)]
    assert passes == [True, False]


def test_an_answer_that_varies_anyway_does_not_depend_on_known_values(examiner):
    random = call("tf.raw_ops.RandomUniform", shape=tensor("int32", [1], [4]), dtype=DType("float32"))
    proof = Proof(Way.KNOWN_VALUES, Case((random,), RunConfig(onednn=False)), argument="shape")
    assert prove._in_a_fork(proof, examiner.hurried(), 0).ending is Ending.RETURNED


def test_a_proof_that_an_interpreter_refutes_gives_way_to_the_next(examiner, monkeypatch):
    found, finisher = screened(examiner, "ReadPast")
    monkeypatch.setattr(prove, "in_an_interpreter", lambda *_: Outcome(Ending.RETURNED))
    missed = finisher.advance(found, Budget())
    assert (missed.repro.hits, missed.repro.tries, missed.repro.flaky, next_step(missed)) == (0, 1, True, Step.STUDY)
    again = finisher.advance(missed, Budget())
    assert again.repro.proof.needs_guards and again.repro.proof.tries == 0
    assert "2**30" not in repro.script(again, examiner.sandbox.environment)


def test_a_proof_that_fails_by_chance_comes_back_if_no_later_one_ever_fails(examiner, monkeypatch):
    found, finisher = screened(examiner, "OffByOne")
    first, runs = found.repro.proof.name, []

    def in_an_interpreter(tried, _):
        runs.append(tried.repro.proof.name)
        is_hit = runs[-1] == first and runs.count(first) % 2
        return Outcome(Ending.RAISED, text="AssertionError") if is_hit else Outcome(Ending.RETURNED)

    monkeypatch.setattr(prove, "in_an_interpreter", in_an_interpreter)
    while next_step(found):
        found = finisher.advance(found, Budget())
    assert len(set(runs)) > 1
    assert (found.repro.proof.name, found.repro.hits, found.repro.tries, found.repro.flaky) == (first, 3, TRIALS, True)


def test_a_miss_refutes_only_the_proof_that_was_tried():
    names = [one.name for one in proofs(Lead(planted("ReadPast", 9, size=3), None, None, None))]
    assert len(names) == len(set(names))


def test_a_small_budget_does_not_end_the_search_for_a_cause(examiner):
    for case, is_put_off in (planted("ReadPast", -2), False), (planted("FailedCheck", -2), True):
        (found,) = examiner.examine(case)
        found.repro.minimized = True
        found = Finisher(examiner, [planted(found.identity.op, 1)]).advance(found, Budget(1e-6))
        assert (found.diagnosis.cause is None, next_step(found) is Step.STUDY) == (is_put_off, is_put_off)


def test_a_proof_that_needs_a_compiler_is_not_gone_on_a_machine_with_none(examiner, catalog):
    found, _ = screened(examiner, "UseAfterFree")
    verdict, detail = replay(found, replace(examiner, sandbox=examiner.sandbox.as_a_user_has_it()), catalog)
    assert verdict == "cannot run" and "C compiler" in detail


@given(cases(nested=False), st.sampled_from(Way), st.text(max_size=8), st.sampled_from(Guard), st.booleans())
def test_the_script_of_any_stored_proof_is_python_and_holds_no_text_of_the_file_as_code(
    sandbox, case, way, text, guard, heap
):
    proof = Proof(way, case, argument=f"{text}\nINJECTED", guard=guard, heap=heap)
    tree = ast.parse(repro.script(replace(finding(), repro=replace(finding().repro, proof=proof)), sandbox.environment))
    assert "INJECTED" not in ast.unparse(tree)


@pytest.mark.parametrize("damage", [{"way": "exploit"}, {"guard": "sideways"}, {"hits": "5"}, {"case": {"calls": 1}}])
def test_a_damaged_proof_is_refused(damage):
    fields = vars(Proof(Way.AS_IT_IS, None)) | {"way": "as-it-is", "case": codec.encode(planted("ReadPast", 1))}
    assert finding(proof=fields).repro.proof.case == planted("ReadPast", 1)
    with pytest.raises(Malformed):
        finding(proof=fields | damage)


@pytest.mark.slow
@pytest.mark.parametrize("op", ERRORS)
def test_each_planted_error_is_proved_and_its_exported_test_fails_until_it_is_mended(
    cli, examiner, tmp_path, planted_library, op
):
    (found,), store = examiner.examine(ERRORS[op]), Store(tmp_path / "crashes")
    store.create()
    store.add(found, repro.script(found, examiner.sandbox.environment))
    done = cli("triage", "--json", "--op-library", planted_library)
    assert "1 finding is unfinished: 1 high or medium to minimize" in done.stderr
    (proved,) = done.json
    assert (proved["minimized"], proved["flaky"], proved["reproduces"]) == (
        True,
        False,
        {"hits": TRIALS, "tries": TRIALS},
    )
    assert (proved["proof"]["hits"], cli("list", "--flat").stdout.count("unproved")) == (TRIALS, 0)
    test, mended = (
        cli("report", 1, "--format", "test").stdout,
        op_library(ROOT / "tests" / "planted_ops.cc", "planted", 2),
    )
    endings = []
    for library in planted_library, mended:
        (tmp_path / "exported.py").write_text(test.replace(str(planted_library), str(library)))
        ran = subprocess.run([sys.executable, "exported.py"], cwd=tmp_path, capture_output=True, text=True)
        endings.append(ran.stderr.strip().splitlines()[-1].partition(", skipped")[0].partition(" (skipped")[0])
    assert endings == ["FAILED (failures=1", "OK"] and "skipTest" not in test, ran.stderr


@pytest.mark.slow
def test_a_proof_replays_where_fuzzcrash_has_no_guard_pages(examiner, catalog):
    found, _ = screened(examiner, "OffByOne")
    assert "no new interpreter has tried it yet" in View(ROOT / "none.pkl", found).reproduces()
    assert replay(found, replace(examiner, sandbox=examiner.sandbox.as_a_user_has_it()), catalog).verdict == "fails"
