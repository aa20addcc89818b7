"""Other releases: bisection, baselines and regression tests."""

import ast
import json
import re
import subprocess
import sys

import pytest
from builders import finding, planted
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.campaign.followups import baseline
from fuzzcrash.case.config import Guard
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.minimizer import bisection
from fuzzcrash.report import regression_test
from fuzzcrash.report.views import View
from fuzzcrash.triage.finding.history import Releases
from fuzzcrash.triage.finding.replay_verdicts import ReplayVerdict

RELEASES = [f"2.{series}.{patch}" for series in range(2, 23) for patch in range(1 + series % 4)]
MISMATCH = """import tensorflow as tf
variable = tf.Variable([0.0, 1.0])
tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=[0], updates=tf.zeros([1], tf.float64))
"""


def bisected(*bugs):
    """Each bug is its own version, and what a replay says on any. Returns their results, and the releases tried."""
    known, tried = [{start: ReplayVerdict.FAILS} for start, _ in bugs], []
    while release := bisection.next_release([(bug[0], v) for bug, v in zip(bugs, known, strict=True)], RELEASES, []):
        tried.append(release)
        for (start, verdict), verdicts in zip(bugs, known, strict=True):
            if bisection.wants(start, RELEASES, verdicts, release):
                verdicts[release] = verdict(release)
    return [bisection.result(bug[0], RELEASES, v) for bug, v in zip(bugs, known, strict=True)], tried


def between(first, last, lacking=()):
    def verdict(release):
        has_it = RELEASES.index(first) <= RELEASES.index(release) <= RELEASES.index(last)
        return ReplayVerdict.CANNOT_RUN if release in lacking else ReplayVerdict.FAILS if has_it else ReplayVerdict.GONE

    return verdict


@given(st.data())
def test_bisection_finds_both_ends_with_few_environments(data):
    first = data.draw(st.sampled_from([one for one in RELEASES if one.endswith(".0")]))
    last = data.draw(st.sampled_from(RELEASES[RELEASES.index(first) :]))
    start = data.draw(st.sampled_from(RELEASES[RELEASES.index(first) : RELEASES.index(last) + 1]))
    (found,), tried = bisected((start, between(first, last)))
    assert (found.first, found.fixed, found.unknown) == (first, [*RELEASES, ""][RELEASES.index(last) + 1], "")
    assert len(tried) == len(set(tried)) <= 13


@given(st.sets(st.sampled_from(RELEASES)))
def test_a_release_that_cannot_tell_is_never_taken_for_clean(lacking):
    verdict = between("2.6.0", "2.15.1", lacking - {"2.9.0"})
    (found,), _ = bisected(("2.9.0", verdict))
    assert {verdict(end) for end in (found.clean_before, found.fixed) if end} <= {ReplayVerdict.GONE}
    assert {verdict(found.first), verdict(found.last)} == {ReplayVerdict.FAILS}


def test_a_bug_that_came_in_a_patch_is_traced_to_it():
    (found,), _ = bisected(("2.15.3", between("2.15.2", "2.17.0")))
    assert found == Releases("2.15.2", "2.17.0", "2.15.1", "2.17.1")


def test_findings_share_their_environments_and_an_api_that_was_added_has_no_clean_release():
    old = RELEASES[: RELEASES.index("2.12.0")]
    bug = "2.22.0", between("2.12.0", RELEASES[-1], old)
    (one, other), tried = bisected(bug, bug)
    assert one == other == Releases("2.12.0", "2.22.2", "", "", one.unknown) and "2.11.0" in one.unknown
    assert tried == bisected(bug)[1] and len(tried) < 10


def test_flags_that_do_not_go_together_are_refused(cli):
    cli("run", "--python", "python3", "--tensorflow", "2.11.0").refused(2, "--python and --tensorflow")
    cli("run", "--fail-on", "regression").refused(2, "--baseline")


def test_a_baseline_that_has_the_bug_makes_it_old_and_one_that_lacks_the_op_says_nothing(examiner, catalog):
    (found,) = examiner.examine(planted("FailedCheck", -1))
    assert baseline.against(found, examiner, catalog).label == "old"
    assert baseline.against(finding(case=planted("NoSuchOp", 1)), examiner, catalog).label == "unknown"


def test_an_exported_test_holds_any_script_as_text_and_skips_where_it_could_not_see_the_error(tmp_path):
    def exported(script, **fields):
        (tmp_path / "crash_0001.py").write_text(script)
        return regression_test.render([View(tmp_path / "crash_0001.pkl", finding(**fields))])

    for script in "x = '\\\\'\n", "x = '''a'''  # \\\n":
        tree = ast.parse(exported(script))
        assert f"\n{script}" in [getattr(node, "value", None) for node in ast.walk(tree)]
    silent = exported("pass", case=planted("ReadPast", 9, guard=Guard.EXACT), hits=0)
    assert "    self.skipWithoutAddressSanitizer()" in silent and "    self.skipWithoutAddress" not in exported("pass")
    with pytest.raises(FuzzcrashError, match="without its script"):
        exported("# nothing")
    assert "a stranger's" not in exported("pass", minimized=True, op_script='print("a stranger\'s")')


@pytest.mark.slow
def test_an_exported_test_passes_only_where_the_call_has_returned_or_has_been_refused(tmp_path):
    scripts = {
        "print(__file__)": "ok",
        "int('a fix')": "ok",
        "int('before the call')\nprint()": "FAIL",
        "import os; os.abort()": "FAIL",
        "import os; os._exit(0)": "FAIL",
        "assert 1 == 2": "FAIL",
        "int('No OpKernel was registered')": "FAIL",
    }
    for at, script in enumerate(scripts):
        (tmp_path / f"crash_000{at}.py").write_text(script)
    text = regression_test.render([View(tmp_path / f"crash_000{at}.pkl", finding()) for at in range(len(scripts))])
    (tmp_path / "exported.py").write_text(text)
    ran = subprocess.run([sys.executable, "exported.py"], cwd=tmp_path, capture_output=True, text=True)
    endings = re.findall(r"\[ +(OK|FAILED) +\] RegressionTest.testAdd", ran.stderr)
    assert endings == ["OK" if ending == "ok" else "FAILED" for ending in scripts.values()], ran.stderr


@pytest.mark.old
@pytest.mark.slow
def test_an_exported_test_fails_until_the_fix_and_a_downgrade_is_a_regression(cli, tmp_path, old_python):
    old = old_python("tf211")
    (tmp_path / "mismatch.py").write_text(MISMATCH)
    cli("import", "mismatch.py", "--python", old)
    cli("report", 1, "--format", "test", "-o", "regression_test.py")
    ran = [
        subprocess.run([one, "regression_test.py"], cwd=tmp_path, capture_output=True) for one in (old, sys.executable)
    ]
    assert [one.returncode for one in ran] == [1, 0] and b"FAILED (failures=1" in ran[0].stderr
    words = ["tf.raw_ops.ResourceScatterUpdate", "--calls", 1500, "--mode", "eager", "--seed", 1, "--json"]
    run = cli("run", *words, "--python", old, "--baseline", sys.executable, "--fail-on", "regression")
    labels = {one["id"]: one["baseline"] for one in json.loads(run.stdout)["findings"]}
    assert (run.returncode, labels["crash_0001"]["label"]) == (1, "regression")
