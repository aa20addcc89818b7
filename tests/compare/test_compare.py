"""The oracle: what it accuses, and what it lets pass."""

import json

import pytest
from builders import call
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case.model import Case, Const, DType, Ref, tensor
from fuzzcrash.compare import differences, preconditions
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch, fails_its_assertion, finding_of
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.minimizer.cases.reduce_mismatch import minimize_mismatch
from fuzzcrash.minimizer.replay import replay
from fuzzcrash.minimizer.scripts.import_script import import_script
from fuzzcrash.report import markdown
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.triage.finding.comparisons import Differs
from fuzzcrash.triage.finding.identity import Category
from fuzzcrash.triage.script import repro


def answer(values, dtype="float32"):
    return differences.unpack(json.dumps([{"dtype": dtype, "shape": [len(values)], "values": values}]))


def floats(*values, dtype="float32"):
    return tensor(dtype, [len(values)], values)


@given(st.lists(st.floats(width=32), min_size=1, max_size=5), st.floats(-1e-4, 1e-4))
def test_rounding_is_never_a_difference(values, error):
    assert differences.differences(answer(values), answer([value * (1 + error) for value in values]), "float32") == []


@given(st.integers(-(2**63), 2**64 - 2))
def test_integers_must_be_equal_however_large(value):
    assert differences.differences(answer([value], "uint64"), answer([value + 1], "uint64"), "float32")[0].where.all()


def test_structure_shape_and_dtype_are_compared():
    one = answer([1.0])
    for other in one * 2, answer([1.0, 1.0]), answer([1.0], "float64"):
        assert differences.differences(one, other, "float32")[0].where is None


def test_a_difference_that_a_nudge_explains_is_noise():
    expected, actual = answer([1.0, 1.0]), answer([2.0, 2.0])
    (found,) = differences.differences(expected, actual, "float32")
    assert differences.beyond_noise(found, expected[0], actual[0], answer([1.5, 1.0])).where.tolist() == [False, True]
    assert differences.beyond_noise(found, expected[0], actual[0], answer([1.5, 0.5])) is None


def test_a_crash_on_a_side_is_a_crash_that_names_it(examiner):
    (found,) = examiner.examine(Case((call("planted.FailedCheck", data=floats(1.0), index=Const(-1)),), side="graph"))
    assert (found.identity.kind, found.diagnosis.title.endswith("(under graph)")) == ("crash", True)


def test_a_chain_minimizes_to_a_script_that_prints_both_and_fails(examiner, tmp_path):
    cast = call("tf.raw_ops.Cast", x=Ref(0), DstT=DType("int8"), Truncate=False)
    found = confirm_mismatch(Case((call("tf.raw_ops.Square", x=floats(1.5, 2.5, 17.5)), cast), side="xla"), examiner)
    smaller = minimize_mismatch(examiner, found)
    script = repro.script(smaller, examiner.sandbox.environment)
    assert smaller.repro.minimized and "Truncate" not in script and 'print("eager:"' in script
    assert fails_its_assertion(examiner.sandbox.interpreter(script))
    assert "The docs say: `Cast x of type SrcT" in markdown.render([View(tmp_path / "x.pkl", smaller)])


def test_a_campaign_finds_and_groups_mismatches(fuzz):
    campaign = fuzz("tf.raw_ops.RightShift", calls=250, sides=["xla"])
    assert "mismatch xla undefined RightShift" in [str(one.identity.signature) for one in campaign.findings()]
    assert campaign.standing.compared["xla"] > 10


@pytest.mark.slow
def test_import_checks_the_calls_of_a_script(examiner, catalog):
    source = "import tensorflow as tf\ntf.abs([1.0])\ntf.math.argmax(tf.constant([1.0, 2.0, float('nan')]))\n"
    found = import_script(Script(source), "report.py", examiner, catalog, ["xla"])
    assert (found.identity.kind, found.identity.api) == ("mismatch", "tf.math.argmax")


def test_only_a_case_that_breaks_a_precondition_is_excused_and_the_excuse_names_it(catalog):
    def excuse(api, **arguments):
        return preconditions.broken(call(api, **arguments), 0, catalog.docs[api])

    def ints(*values):
        return floats(*values, dtype="int8")

    assert excuse("tf.raw_ops.RightShift", x=ints(50), y=ints(8)) == "a shift is negative, or as wide as its dtype"
    assert excuse("tf.raw_ops.RightShift", x=ints(-50), y=ints(7)) == ""
    assert excuse("tf.raw_ops.ArgMax", input=ints(3, 1, 3), dimension=0) == "equal elements may come in any order"
    assert excuse("tf.raw_ops.ArgMax", input=ints(3, 1, 2), dimension=0) == ""
    assert "positive definite" in excuse("tf.raw_ops.Cholesky", input=tensor("float32", [2, 2], [1, 2, 2, 1]))
    assert excuse("tf.raw_ops.Cholesky", input=tensor("float32", [2, 2], [2, 1, 1, 2])) == ""
    for api in "tf.raw_ops.Sum", "tf.raw_ops.ConcatV2", "tf.nn.conv2d", "tf.nn.weighted_moments":
        assert excuse(api, input=floats(1.0, 2.0), axis=-1) == ""


@pytest.mark.slow
def test_a_script_with_a_second_process_passes_when_the_answers_agree(examiner):
    case = Case((call("tf.raw_ops.Identity", input=floats(1.5, dtype="bfloat16")),), side="onednn")
    found = finding_of(
        case,
        Mismatch(Category.WRONG_SHAPE, Differs.SHAPE, "bfloat16[1] in eager mode, and float32[1]", "onednn"),
        examiner,
    )
    assert examiner.sandbox.interpreter(repro.script(found, examiner.sandbox.environment)).ending is Ending.RETURNED


def test_a_side_that_gives_no_answer_is_not_a_fix(examiner, catalog):
    case = Case((call("tf.raw_ops.StringLength", input=tensor("string", [1], [b"a"])),), side="xla")
    found = finding_of(case, Mismatch(Category.WRONG_VALUES, Differs.VALUES, "1 in eager mode, and 2", "xla"), examiner)
    assert replay(found, examiner, catalog).verdict == "cannot run"


@pytest.mark.parametrize(
    ("arguments", "void"),
    [
        ({"sorted_inputs": tensor("float32", [2, 2], [1, 5, 2, 3])}, False),
        ({"sorted_inputs": tensor("float32", [2, 2], [1, 5, 3, 2])}, True),
        ({"boundaries": [2.0, 1.0]}, True),
        ({"min": 0.0, "max": 1.0}, False),
        ({"min": 1.0, "max": 1.0}, True),
        ({"sorted": False}, True),
        ({"predictions": tensor("float32", [1, 3]), "targets": [2]}, False),
        ({"predictions": tensor("float32", [1, 3]), "targets": [3]}, True),
        ({"fill_mode": "WRAP"}, False),
        ({"fill_mode": "SIDEWAYS"}, True),
        ({"orig_output": floats(1.0)}, True),
    ],
)
def test_a_broken_precondition_voids_the_answer(arguments, void):
    assert bool(preconditions.broken(call("tf.raw_ops.AnyGrad", **arguments), 0, 'fill_mode: "wrap"')) == void
