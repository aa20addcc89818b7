"""Gradients against differences, values against NumPy, and a tensor against its own elements."""

import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from builders import call
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case.codec import Malformed
from fuzzcrash.case.model import Case, DType, tensor
from fuzzcrash.compare import references
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch, finding_of
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.minimizer.cases.reduce_mismatch import minimize_mismatch
from fuzzcrash.minimizer.scripts.import_script import import_script
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.store import finding_file
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.finding.comparisons import Differs, Expected
from fuzzcrash.triage.finding.identity import Category, Signature
from fuzzcrash.triage.script import repro

pytestmark = pytest.mark.xdist_group("oracles")


def data(*values, dtype="float64"):
    return tensor(dtype, [len(values)], values)


@pytest.mark.slow
def test_a_gradient_that_is_lost_in_a_tail_is_imported_minimized_and_asserted_against_a_literal(examiner, catalog):
    source = "import tensorflow as tf\ntf.math.sigmoid(tf.constant([1.0, 45.0, 3.0]))"
    found = import_script(Script(source), "report.py", examiner, catalog, ["gradient"])
    assert found.diagnosis.evidence == "the first derivative in reverse mode is 0, and mpmath gives 5.725037e-20"
    smaller = finding_file.loads(finding_file.dumps(minimize_mismatch(examiner, found)))
    script = repro.script(smaller, examiner.sandbox.environment)
    assert smaller.case.calls[0].get("x").size == 1 and "  # By mpmath." in script and "import mpmath" not in script


def test_a_name_that_only_looks_like_eigh_excuses_nothing_and_the_script_imports_all_that_it_uses(examiner):
    loss = call("tf.nn.weighted_cross_entropy_with_logits", labels=data(0.5), logits=data(0), pos_weight=data(2))
    found = confirm_mismatch(Case((loss,), side="gradient"), examiner)
    assert found.identity.category == "wrong-values"
    assert "import numpy as np\n" in repro.script(found, examiner.sandbox.environment)


def test_mpmath_confirms_a_wrong_value_and_the_script_holds_the_right_one(examiner):
    found = confirm_mismatch(
        Case((call("tf.math.zeta", x=data(5, dtype="float32"), q=data(-9.4, dtype="float32")),), side="numpy"), examiner
    )
    assert (found.identity.category, found.diagnosis.comparison.expected.origin) == (
        "wrong-values",
        "scipy.special.zeta and mpmath",
    )
    assert "expected = -84.89" in repro.script(found, examiner.sandbox.environment)


def test_numpy_can_write_no_file_and_a_call_that_ends_its_process_costs_only_that_answer(tmp_path):
    assert references.ask("call", "numpy.save", [str(tmp_path / "x.npy"), [1]], {}) is None
    assert references.ask("call", "os.abort", [], {}) is None
    assert references.ask("call", "numpy.add", [1, 2], {})[0] == 3 and not list(tmp_path.iterdir())


def wrong(examiner, dtype="float32", to=None, **fields):
    arguments = {"x": data(1, dtype=dtype)} | ({"DstT": DType(to)} if to else {})
    mismatch = Mismatch(Category.WRONG_VALUES, Differs.VALUES, "1 in eager mode, and 2", "xla", **fields)
    return finding_of(Case((call("tf.raw_ops.Cast", **arguments),)), mismatch, examiner)


def test_two_wrong_answers_of_one_op_are_two_findings_and_a_stored_one_is_still_known(examiner, tmp_path):
    store, stored = Store(tmp_path), wrong(examiner, to="uint32")
    stored.identity = replace(stored.identity, signature=Signature.parse("mismatch xla wrong-values Cast"))
    later = [
        wrong(examiner, "float64", "uint64"),
        wrong(examiner, "float16", "int32"),
        wrong(examiner, "bfloat16", "int8"),
    ]
    assert [store.add(one, "")[1] for one in [stored, *later]] == [True, False, True, False]


@given(
    st.integers() | st.floats() | st.complex_numbers(), st.lists(st.sampled_from(["reverse", "forward"]), max_size=2)
)
def test_an_expected_value_is_stored_whole(examiner, value, order):
    expected = Expected((value,), "numpy.add", tuple(order), ((0, None, False), (1, 3, True)), 7)
    found = finding_file.loads(finding_file.dumps(wrong(examiner, expected=expected)))
    assert str(found.diagnosis.comparison.expected) == str(expected)


@pytest.mark.parametrize("field", ["expected", "order"])
def test_a_strangers_text_cannot_stand_for_a_number_or_a_mode(examiner, field):
    record = pickle.loads(finding_file.dumps(wrong(examiner, expected=Expected((1.0,), "x", ("reverse",)))))
    record["comparison"][field] = "exec(1)"
    with pytest.raises(Malformed):
        finding_file.loads(pickle.dumps(record, 4))


@pytest.mark.slow
def test_each_planted_wrong_gradient_is_found_once_and_the_right_ones_give_nothing(cli, tmp_path):
    shutil.copy(Path(__file__).with_name("planted_gradients.py"), tmp_path)
    words = ["planted_gradients.*", "--module", "planted_gradients", "--compare", "gradient", "--mode", "eager"]
    run = cli("run", *words, "--calls", 9000, "--seed", 1, "--json", env={"PYTHONPATH": str(tmp_path)}).json
    shown = [one for one in run["findings"] if one["kind"] == "mismatch" and one["severity"] != "none"]
    assert sorted((one["api"].partition(".")[2], one["evidence"].partition(" is ")[0]) for one in shown) == [
        ("wrong_first", "the first derivative in reverse mode"),
        ("wrong_forward", "the first derivative in forward mode"),
        ("wrong_second", "the second derivative in reverse mode"),
    ]
