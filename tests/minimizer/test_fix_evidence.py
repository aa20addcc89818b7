"""An exception is a fix only if the faulting call raised it: in a replay, a recheck and an exported test alike."""

import ast
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from builders import call, cases, finding, planted, step
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.campaign.followups import baseline
from fuzzcrash.case.config import Mode, RunConfig
from fuzzcrash.case.model import Case, DType, Ref, tensor
from fuzzcrash.case.sides import SIDES
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch, fails_its_assertion, finding_of
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.harness.fix_rule import doubt
from fuzzcrash.minimizer.reading.read_script import read_script
from fuzzcrash.minimizer.reduce_script import reduce_script
from fuzzcrash.minimizer.replay import recheck, replay
from fuzzcrash.minimizer.scripts.import_script import import_script
from fuzzcrash.minimizer.scripts.marking import marked
from fuzzcrash.report import regression_test
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.store import finding_file
from fuzzcrash.triage.confirm.confirm import open_examiner
from fuzzcrash.triage.finding.comparisons import Differs
from fuzzcrash.triage.finding.identity import Category
from fuzzcrash.triage.script import repro

# It stands for TensorFlow, and its file `release` says how it behaves. That is too large for a script to carry.
ENGINE = """import os, pathlib
RELEASE = (pathlib.Path(__file__).parent / "release").read_text().strip()
class Model:
    def __call__(self, x):
        if x == 0 and RELEASE == "buggy":
            os.abort()
        if RELEASE == ("refuses" if x == 0 else "refuses the valid call"):
            raise ValueError("bad x")
    __truediv__ = __call__
def load(name):
    if RELEASE == "cannot load" or not os.path.exists(name):
        raise ValueError("could not open " + name)
    return Model()
def load_and_run(x):
    load("model.bin")(x)
"""
WORK = "def work():\n    engine.load('model.bin')(0)\n"
SCRIPTS = {
    "plain": "model = engine.load('model.bin')\nmodel(0)\nprint('after')",
    "one line": "print(engine.load('model.bin')(0))",
    "caught": "try:\n    model = engine.load('model.bin')\n    model(0)\nexcept ValueError:\n    pass",
    "operator": "model = engine.load('model.bin')\nif not model:\n    pass\nelif model / 0:\n    pass",
    "second pass": "model = engine.load('model.bin')\nfor x in 1, 0:\n    model(x)",
    # The child's stand-in would have the wrong process id, so this crash cannot be lifted.
    "child": f"import multiprocessing, os\n{WORK}def only_there(first):\n    os.getpid() == first or work()\n"
    "if __name__ == '__main__':\n"
    "    child = multiprocessing.get_context('spawn').Process(target=only_there, args=[os.getpid()])\n"
    "    child.start()\n    child.join()",
}
VERDICTS = {"buggy": "fails", "refuses": "gone", "returns": "gone", "cannot load": "cannot run"}


def install(folder, release):
    (folder / "release").write_text(release + " " * 100_000)


@pytest.fixture
def kept(examiner, catalog, tmp_path, monkeypatch):
    """Import a script that the engine crashes."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "engine.py").write_text(ENGINE)
    (tmp_path / "model.bin").write_text("weights")

    def run(source):
        install(tmp_path, "buggy")
        (tmp_path / "report.py").write_text(f"import engine\n{source}\n")
        found = import_script(read_script(tmp_path / "report.py"), "report.py", examiner, catalog)
        return finding_file.loads(finding_file.dumps(found))

    return run


def export(findings, environment, folder):
    views = [View(folder / f"crash_{number:04d}.pkl", one) for number, one in enumerate(findings)]
    for view in views:
        view.path.with_suffix(".py").write_text(repro.script(view.finding, environment))
    (folder / "exported.py").write_text(regression_test.render(views))


def passes(folder, python=sys.executable):
    """Whether each exported test passes, in the order of their findings."""
    log = subprocess.run([python, "exported.py"], cwd=folder, capture_output=True, text=True).stderr
    endings = re.findall(r"\[ +(OK|FAILED) +\] RegressionTest.test(?!_session)\w+?(\d*)$", log, re.MULTILINE)
    assert endings and "ERROR: " not in log, log
    return [word == "OK" for word, _ in sorted(endings, key=lambda ending: ending[1])]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_kept_script_is_gone_only_where_its_faulting_call_was_made(kept, examiner, catalog, tmp_path, name):
    found, verdicts = kept(SCRIPTS[name]), {}
    for release in VERDICTS:
        install(tmp_path, release)
        verdicts[release] = replay(found, examiner, catalog, scripts=True).verdict
    assert verdicts == VERDICTS


def test_an_exception_of_an_earlier_pass_is_no_fix(kept, examiner, catalog, tmp_path):
    found = kept(SCRIPTS["second pass"])
    install(tmp_path, "refuses the valid call")
    assert replay(found, examiner, catalog, scripts=True).verdict == "cannot run"


def test_an_exception_of_a_helper_before_its_faulting_call_is_no_fix(
    kept, examiner, catalog, tmp_path_factory, tmp_path
):
    (size := tmp_path_factory.mktemp("elsewhere") / "size").write_text("0")
    lines = ["import numpy, engine", "def predict():", f"    x = int(open({str(size)!r}).read())"]
    (tmp_path / "app.py").write_text("\n".join([*lines, "    numpy.vectorize(engine.load('model.bin'))(x)"]))
    found = kept("import app\napp.predict()")
    install(tmp_path, "refuses")
    assert replay(found, examiner, catalog, scripts=True).verdict == "gone"
    size.write_text("not a number")
    verdict, detail = replay(found, examiner, catalog, scripts=True)
    assert verdict == "cannot run" and "app.py:4" in detail


@pytest.mark.parametrize(
    "error", ["Could not open '/a.tflite'.", "Select TensorFlow op(s) is not supported by this interpreter"]
)
def test_a_lite_model_that_cannot_be_loaded_or_run_here_is_not_fixed(error):
    assert doubt(f"\nfaulting call: raised RuntimeError: {error}\n", False)


def test_a_call_that_raises_for_want_of_its_file_is_not_fixed(kept, examiner, catalog, tmp_path):
    found = reduce_script(kept("unused = 1\nengine.load_and_run(0)"), examiner)
    install(tmp_path, "refuses")
    assert replay(found, examiner, catalog, scripts=True) == ("gone", "raises ValueError: bad x")
    (tmp_path / "model.bin").unlink()
    verdict, detail = replay(found, examiner, catalog, scripts=True)
    assert verdict == "cannot run" and "needs model.bin" in detail


@pytest.mark.parametrize(
    ("source", "verdicts"),
    [
        ("def main():\n    engine.load('model.bin')(0)\nif __name__ == '__main__':\n    main()", VERDICTS),
        (SCRIPTS["caught"], VERDICTS | {"refuses": "cannot run"}),
        (SCRIPTS["child"], VERDICTS | {"refuses": "cannot run"}),
    ],
    ids=["last call", "caught", "child"],
)
def test_of_a_script_that_an_earlier_release_kept_only_the_last_call_counts(
    kept, examiner, catalog, tmp_path, source, verdicts
):
    found, seen = kept(source), {}
    found.repro.fault_code = ""
    for release in verdicts:
        install(tmp_path, release)
        seen[release] = replay(found, examiner, catalog, scripts=True).verdict
    assert seen == verdicts


@pytest.mark.slow
def test_the_exported_test_of_a_kept_script_passes_only_where_a_replay_says_gone(kept, sandbox, tmp_path):
    export(map(kept, SCRIPTS.values()), sandbox.environment, tmp_path)
    for release, verdict in VERDICTS.items():
        install(tmp_path, release)
        assert passes(tmp_path) == [verdict == "gone"] * len(SCRIPTS), release


@pytest.mark.old
@pytest.mark.slow
def test_an_exported_test_runs_on_the_oldest_python(kept, sandbox, tmp_path, old_python):
    export(map(kept, [SCRIPTS["plain"], SCRIPTS["child"]]), sandbox.environment, tmp_path)
    assert passes(tmp_path, old_python("tf22")) == [False, False]
    install(tmp_path, "refuses")
    assert passes(tmp_path, old_python("tf22")) == [True, True]


PAIR, BAD = tensor("float32", [2]), call("tf.reshape", tensor=tensor("float32", [2]), shape=[3])
REFUSED = call("tf.raw_ops.AddV2", x=PAIR, y=tensor("float32", [3]))
AFTER = call("tf.raw_ops.AddV2", x=Ref(0), y=PAIR)
DATASET = call("tf.data.TextLineDataset", filenames="none"), step("iterate", 0)
CASES = {
    "refused": (Case((REFUSED,)), "gone"),
    "refused in a graph": (Case((REFUSED,), RunConfig(mode=Mode.GRAPH)), "gone"),
    "refused in a session": (Case((REFUSED,), RunConfig(mode=Mode.SESSION)), "gone"),
    "refused once it is iterated": (Case(DATASET), "gone"),
    "refused under a tape": (Case((REFUSED, step("gradient", 0))), "gone"),
    "an earlier call": (Case((BAD, AFTER)), "cannot run"),
    "an earlier call in a graph": (Case((BAD, AFTER), RunConfig(mode=Mode.GRAPH)), "cannot run"),
    "an earlier call on a side that catches": (Case((BAD, AFTER), side="gradient"), "cannot run"),
    "an argument": (Case((call("tf.raw_ops.AddV2", x=tensor("float32", [1] * 300), y=PAIR),)), "cannot run"),
}


def of_a_case(case):
    return finding(case=case, api=case.calls[case.main].api, op=None)


@pytest.mark.parametrize("name", CASES)
def test_a_recheck_is_gone_only_if_the_faulting_call_or_what_runs_it_raises(examiner, name):
    case, verdict = CASES[name]
    assert recheck(of_a_case(case), examiner).verdict == verdict


@pytest.mark.slow
def test_a_baseline_and_an_exported_test_judge_a_case_as_a_recheck_does(examiner, catalog, tmp_path):
    found = [of_a_case(CASES[name][0]) for name in ("refused in a graph", "an earlier call")]
    assert [baseline.against(one, examiner, catalog).label for one in found] == ["regression", "unknown"]
    export(found, examiner.sandbox.environment, tmp_path)
    assert passes(tmp_path) == [True, False]


@pytest.mark.slow
def test_an_exported_test_fails_if_its_model_is_not_there(tmp_path):
    served = of_a_case(Case((call("served.main", x=1),)))
    loading = "import types\nmodel = int({!r})\nserved = types.SimpleNamespace(main=lambda x: int('refused'))\n"
    for number, path in enumerate(["1", "/moved/model"]):
        (tmp_path / f"crash_000{number}.py").write_text(loading.format(path) + "served.main(x=1)\n")
    views = [View(tmp_path / f"crash_000{number}.pkl", served) for number in range(2)]
    (tmp_path / "exported.py").write_text(regression_test.render(views))
    assert passes(tmp_path) == [True, False]


CUBE = """import pathlib
import tensorflow as tf
def cube(x):
    release = (pathlib.Path(__file__).parent / "release").read_text().strip()
    assert release != "refuses", "no cubes"
    def slope(upstream):
        assert release != "asserts", "no gradient"
        return upstream * int(release) * x * x
    x = tf.convert_to_tensor(x)
    return tf.custom_gradient(lambda x: (tf.stop_gradient(x) ** 3, slope))(x)
"""


@pytest.mark.slow
def test_a_wrong_gradient_fails_by_its_own_assertion_and_is_not_fixed_by_raising(tmp_path, monkeypatch):
    (tmp_path / "cubes.py").write_text(CUBE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    install(tmp_path, "2")
    with open_examiner(probe(modules=["cubes"])) as (examiner, catalog):
        found = confirm_mismatch(
            Case((call("cubes.cube", x=tensor("float64", [1], [2.0])),), side="gradient"), examiner
        )
        export([found], examiner.sandbox.environment, tmp_path)
        install(tmp_path, "7")
        verdict, detail = replay(found, examiner, catalog)
        assert verdict == "fails" and "28." in detail and "28" not in found.diagnosis.title
        for release, verdict in {"asserts": "cannot run", "raises": "cannot run", "refuses": "gone"}.items():
            install(tmp_path, release)
            assert recheck(found, examiner).verdict == verdict, release
            assert release == "asserts" or passes(tmp_path) == [verdict == "gone"], release
        install(tmp_path, "3")
        assert recheck(found, examiner).verdict == "gone"


@pytest.mark.parametrize(
    ("source", "is_its_own"),
    [
        ("assert 1 == 2", True),
        ("np.testing.assert_allclose([1.0], [2.0])", True),
        ("def called():\n    assert 1 == 2\ncalled()", False),
        ("tf.function(lambda: np.testing.assert_allclose([1.0], [2.0]), autograph=False)()", False),
    ],
)
def test_an_assertion_in_the_code_under_test_is_not_the_scripts_own(sandbox, source, is_its_own):
    outcomes = sandbox.fork([source])[0], sandbox.script_in_fork(Script(source))[0]
    assert [fails_its_assertion(outcome) for outcome in outcomes] == [is_its_own] * 2


def test_two_sides_that_both_lack_the_op_do_not_agree(examiner):
    case = Case((call("tf.raw_ops.Cast", x=PAIR, DstT=DType("int32"), from_the_future=1),), side="graph")
    found = finding_of(case, Mismatch(Category.ONE_RAISES, Differs.ENDING, "raises", "graph"), examiner)
    assert recheck(found, examiner).verdict == "cannot run"


class Unmark(ast.NodeTransformer):
    def visit_Call(self, node):
        self.generic_visit(node)
        return node.args[0] if getattr(node.func, "id", "") in ("faulting_call", "later_step") else node


@given(cases(), st.sampled_from(["", *SIDES]))
def test_marks_change_nothing_else_in_the_script_of_any_case(sandbox, case, side):
    found = of_a_case(replace(case, side=side))
    script = repro.script(found, sandbox.environment)
    form = marked(script, found)
    assert form.located and form.source.count("faulting_call(") == 1
    assert ast.dump(Unmark().visit(ast.parse(form.source))) == ast.dump(ast.parse(script))


def test_text_of_a_finding_stays_text_in_its_marks():
    stored = finding(case=None, fault_code="f()", needed_files=["'])\nINJECTED("])
    names = [node.id for node in ast.walk(ast.parse(marked("f()", stored).source)) if isinstance(node, ast.Name)]
    assert sorted(names) == ["f", "faulting_call"]


def test_the_faulting_call_is_the_one_that_was_running_and_need_not_be_the_last(sandbox):
    case = Case((*planted("FailedCheck", -1).calls, AFTER))
    found = finding(case=case, api="planted.FailedCheck")
    assert "faulting_call(planted.FailedCheck)(" in marked(repro.script(found, sandbox.environment), found).source
