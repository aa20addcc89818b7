"""Causes by experiment, source files from the wheel, and the families that they make."""

from dataclasses import replace
from pathlib import Path

import pytest
from builders import call, cases, finding, planted
from hypothesis import given

from fuzzcrash.case import render
from fuzzcrash.case.config import RunConfig
from fuzzcrash.case.model import Case, tensor
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.store import finding_file
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.diagnose.source_file import add_source
from fuzzcrash.triage.explain.cause import find_cause
from fuzzcrash.triage.finding.causes import CauseKind
from fuzzcrash.triage.finding.departures import Contrast
from fuzzcrash.triage.finding.families import family
from fuzzcrash.triage.script import repro


def descent(op="ResourceApplyGradientDescent", var="float32", others="float32", shape=(2,)):
    """A variable of another dtype aborts the optimizers, as is publicly reported."""
    arguments = {"var": tensor(var, shape, form="handle"), "alpha": tensor(others, [])}
    arguments |= {"l1": tensor(others, []), "l2": tensor(others, [])} if "Proximal" in op else {}
    return Case((replace(call(f"tf.raw_ops.{op}", **arguments, delta=tensor(others, shape)), void=True),))


def cause(kind, text="`x` is odd"):
    return {"kind": kind, "argument": "x", "text": text}


@pytest.mark.parametrize(
    ("failing", "valid", "kind", "text"),
    [
        (planted("FailedCheck", -3, size=9), planted("FailedCheck", 1), "negative", "`index` is -3"),
        (planted("DivideByZero", 0, size=1), planted("DivideByZero", 2), "zero", "`index` is 0"),
        (planted("FailedCheck", -1), None, "negative", "`index` is -1"),
        (descent(others="float64", shape=(3, 1)), descent(), "dtype", "`var` is float32, and `alpha` is float64"),
    ],
)
def test_the_cause_is_the_one_difference_that_matters(examiner, failing, valid, kind, text):
    (found,) = examiner.examine(failing)
    found.diagnosis.cause = find_cause(found, examiner, [valid] if valid else [], Budget()).cause
    assert (found.diagnosis.cause.kind, found.diagnosis.cause.text) == (kind, text)
    assert f"# Cause: {text}\n" in repro.script(found, examiner.sandbox.environment)
    assert finding_file.loads(finding_file.dumps(found)).diagnosis.cause.kind is CauseKind(kind)


def test_without_a_valid_call_there_is_no_cause(examiner):
    (found,) = examiner.examine(descent(others="float64"))
    assert find_cause(found, examiner, [], Budget()) is None


def cell(columns, size, inputs=5):
    shapes = {"x": [1, inputs], "state": [1, columns], "w": [inputs + size, 4 * size], "b": [4 * size]}
    return Case((call("planted.Cell", **{name: tensor("float32", shape) for name, shape in shapes.items()}),))


@pytest.mark.parametrize(
    ("failing", "valid", "text", "mend"),
    [
        (
            cell(1, 3),
            cell(2, 2),
            "`state` has 1 column, and `w` has 12 columns (like `b`), which makes 3: nothing checks that they agree",
            "state=tf.ones([1, 3])",
        ),
        (
            cell(1, 3, inputs=3),
            cell(2, 2, inputs=2),
            "`state` has 1 column, and `w` has 12 columns (like `b`), which makes 3: nothing checks that they agree",
            "state=tf.ones([1, 3])",
        ),
        (
            planted("OffByOne", 6, size=6),
            planted("OffByOne", 1),
            "`index` is 6, and `data` has 6 elements: nothing checks that the first is below the second",
            "index=tf.constant(5)",
        ),
        (planted("ReadPast", -2), planted("ReadPast", 1), "`index` is -2", "index=tf.constant(1)"),
    ],
    ids=["a multiple and a sum", "beside a size that is equal by chance", "an index", "no tie"],
)
def test_a_memory_errors_cause_names_both_ends_of_its_tie_and_its_mend_returns(examiner, failing, valid, text, mend):
    (found,) = examiner.examine(failing)
    found.diagnosis.cause, found.diagnosis.mended, _ = find_cause(found, examiner, [valid], Budget())
    assert (found.diagnosis.cause.text, repro.mend_in_words(found)) == (text, mend)
    assert examiner.examine(found.diagnosis.mended) == []
    assert examiner.run(failing, render.body(found.diagnosis.mended)).ending is Ending.RETURNED


@pytest.mark.parametrize("shape", [(1, 1, 2, 1), tensor("int32", [4], [1, 1, 2, 1])], ids=["a list", "a tensor"])
def test_a_tensor_that_is_too_small_is_blamed_on_the_axis_of_the_other_end(examiner, shape):
    window = {"ksize": (1, 1, 1, 1), "strides": (1, 1, 1, 1), "padding": "VALID"}
    pooling = call("tf.raw_ops.AvgPoolGrad", orig_input_shape=shape, grad=tensor("float32", [1, 1, 1, 1]), **window)
    (found,) = examiner.examine(Case((pooling,), RunConfig(onednn=True)))
    text = find_cause(found, examiner, [], Budget()).cause.text
    assert text.startswith("`orig_input_shape[2]` is 2, and `grad` has the size 1 on axis 2:")


def test_a_memory_error_that_no_single_mend_makes_return_has_no_cause(examiner):
    failing = planted("ReadPast", -2)
    (found,) = examiner.examine(failing.with_calls([*failing.calls, *planted("Correct", 0, size=0).calls]))
    assert find_cause(found, examiner, [planted("ReadPast", 1)], Budget()) is None


def test_a_cause_gives_a_number_as_the_script_has_it():
    def boxes(number):
        return Case((call("tf.abs", x=tensor("float32", [2], [number])),))

    (departure,) = Contrast(boxes(1e300), boxes(0.5)).departures
    assert 'float("inf")' in render.body(boxes(1e300))
    assert [(step.kind, step.words) for step in departure.steps] == [("non-finite", "holds inf")]


@given(cases(nested=False), cases(nested=False))
def test_any_two_cases_have_cases_between_them_and_a_case_does_not_depart_from_itself(failing, valid):
    contrast = Contrast(failing, valid)
    for at, departure in enumerate(contrast.departures):
        for step in range(len(departure.steps) + 1):
            compile(render.body(contrast.case({at: step})), "", "exec")
    assert Contrast(failing, failing).departures == []


def test_the_source_is_the_kernels_file_at_the_wheels_commit_or_else_unknown(examiner):
    environment = examiner.sandbox.environment
    (found,), (foreign,) = examiner.examine(descent(others="float64")), examiner.examine(planted("FailedCheck", -1))
    unrun = finding(op="SparseCrossHashed", log="", site="sparse_cross_op.cc:12")
    for one in found, foreign, unrun:
        add_source(one, environment)
    commit = examiner.versions["git"].rpartition("-g")[2]
    link = f"https://github.com/tensorflow/tensorflow/blob/{commit}/tensorflow/core/kernels/training_ops.cc"
    assert View(Path("a.pkl"), found).source_link() == link
    assert (unrun.diagnosis.source, unrun.diagnosis.source_line) == ("tensorflow/core/kernels/sparse_cross_op.cc", 12)
    assert foreign.diagnosis.source is None


def test_a_family_has_one_fault_and_one_mistake_and_a_memory_error_is_never_among_aborts():
    def of(op, kind, **fields):
        fields = {"signature": f"failed-check tensor.cc:1 {op}", "site": "tensor.cc:1", **fields}
        return family(finding(op=op, cause=kind and cause(kind), **fields))

    overrun = {"category": "out-of-bounds-read", "site": "", "source": "kernels/a.cc"}
    assert of("A", "rank") == of("B", "size") == of("C", "empty", site="tensor.cc:99")
    assert of("A", "rank", **overrun) == of("B", "size", **overrun | {"category": "out-of-bounds-write"})
    others = [of("A", "dtype"), of("A", None), of("A", "rank", evidence="Check failed: y"), of("A", "rank", **overrun)]
    others += [of("A", "rank", **overrun | {"source": "kernels/b.cc"}), of("A", "rank", device="gpu")]
    assert len({of("A", "rank"), *others}) == 7


def test_stored_findings_gain_a_cause_a_source_and_a_family_which_is_marked_and_reported_as_one(
    cli, examiner, tmp_path
):
    ops, store = ["ResourceApplyGradientDescent", "ResourceApplyProximalGradientDescent"], Store(tmp_path / "crashes")
    store.create()
    for found in (examiner.examine(descent(op, others="float64"))[0] for op in ops):
        store.add(found, repro.script(found, examiner.sandbox.environment))
    assert [one["cause"] for one in cli("list", "--json").json] == [None, None]
    with (tmp_path / "crashes" / "crash_0002.py").open("a") as file:
        file.write("# The user's own line.\n")
    table = cli("triage").stdout
    first, second = cli("list", "--json").json
    assert first["family"] == second["family"] and first["family"] in table.splitlines()[1]
    assert (first["cause"]["kind"], first["source"]) == ("dtype", "tensorflow/core/kernels/training_ops.cc")
    lines = (tmp_path / second["repro"]).read_text().splitlines()
    assert lines[2].startswith("# Cause: `var` is float32") and lines[-1] == "# The user's own line."
    assert cli("list").stdout.splitlines()[1].startswith(first["family"])
    report = cli("report", first["family"]).stdout
    assert report.count("### Issue type") == 1 and all(f"tf.raw_ops.{op}(" in report for op in ops)
    cli("triage", first["family"], "--mark", "ignored")
    assert [one["status"] for one in cli("list", "--json").json] == ["ignored"] * 2
    cli("show", "family_00000000").refused(2, "family_00000000")
