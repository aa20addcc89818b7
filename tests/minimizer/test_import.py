"""From a script to a finding, on real TensorFlow."""

import contextlib
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
from builders import planted

from fuzzcrash.case import render
from fuzzcrash.errors import CannotRun, DoesNotFail
from fuzzcrash.minimizer.cases.reduce_case import minimize
from fuzzcrash.minimizer.reading.read_script import read_script
from fuzzcrash.minimizer.reduce_script import reduce_script
from fuzzcrash.minimizer.replay import replay
from fuzzcrash.minimizer.scripts.import_script import import_script
from fuzzcrash.sandbox.runner import Limits
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.triage.script import repro

ABORT = "tf.raw_ops.LRNGrad(input_grads=[[[[0.0]]]], input_image=[[[[0.0]]]], output_image=[0.0])"


@pytest.fixture
def imported(examiner, catalog):
    def run(source):
        imports = "import numpy as np\nimport tensorflow as tf\n" if "tf." in source else ""
        return import_script(Script(imports + source), "report.py", examiner, catalog)

    return run


@pytest.mark.slow
def test_a_silent_overread_is_found_in_its_kernel(imported):
    found = imported(
        "tf.raw_ops.AvgPoolGrad(orig_input_shape=[1, 8, 8, 1], grad=tf.ones([1, 1, 1, 1]),"
        " ksize=[1, 2, 2, 1], strides=[1, 1, 1, 1], padding='VALID')"
    )
    assert (found.identity.category, found.identity.op, found.repro.silent) == (
        "out-of-bounds-read",
        "AvgPoolGrad",
        True,
    )
    assert "AvgPool" in found.diagnosis.log and found.case


def test_the_failing_call_comes_with_its_handles_and_real_arguments(imported, examiner):
    found = imported(
        "def main():\n"
        "    tf.matmul(tf.ones([2, 2]), tf.ones([2, 2]))\n"
        "    weights, momentum = tf.Variable(np.random.rand(4), dtype=tf.float32), tf.Variable(np.random.rand(4))\n"
        "    tf.raw_ops.ResourceApplyMomentum(var=weights.handle, accum=momentum.handle,"
        " lr=.5, grad=tf.ones(4), momentum=.5)\n"
        "if __name__ == '__main__':\n"
        "    main()\n"
    )
    assert found.case.apis() == ["tf.Variable", "tf.Variable", "tf.raw_ops.ResourceApplyMomentum"]
    assert "0.0" in render.body(minimize(examiner, found).case)


def test_a_call_inside_a_compiled_function_keeps_its_mode(imported):
    found = imported(
        "f = lambda s: tf.raw_ops.EmptyTensorList(element_shape=s, max_num_elements=1000, element_dtype=tf.int32)\n"
        "tf.function(f, jit_compile=True)(tf.constant([10**9] * 3, tf.int64))"
    )
    assert (found.case.config.mode, found.identity.op) == ("xla", "EmptyTensorList")


def test_where_no_call_is_at_fault_the_script_is_reduced_by_statements(imported, examiner):
    found = imported("import ctypes\nx = [3]\nfor _ in range(2):\n    print(x)\n    ctypes.string_at(8)\nprint('end')")
    assert found.case is None
    assert reduce_script(found, examiner).repro.statements == "import ctypes\nctypes.string_at(8)\n"


def test_a_script_that_only_raises_or_lacks_a_module_is_no_finding(imported):
    with pytest.raises(DoesNotFail, match="raises InvalidArgumentError"):
        imported("tf.reshape([1, 2], [3])")
    with pytest.raises(CannotRun, match="no_such_module"):
        imported("import no_such_module")


@pytest.fixture
def handed_over(examiner, catalog, tmp_path, monkeypatch):
    """Import a file from a folder that also has a module and some data."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "helper.py").write_text("import ctypes\ndef read(address):\n    ctypes.string_at(address)\n")
    (tmp_path / "data.txt").write_text("8")

    def run(source, name="report.py", timeout=30):
        (tmp_path / name).write_text(source)
        limited = replace(examiner, sandbox=replace(examiner.sandbox, limits=Limits(timeout)))
        return import_script(read_script(tmp_path / name), name, limited, catalog)

    return run


def test_the_file_runs_as_python_would_run_it(handed_over, tmp_path):
    found = handed_over(f"""from __future__ import annotations
import dataclasses, inspect, multiprocessing, os, sys
import tensorflow as tf
import helper

@dataclasses.dataclass
class Point:
    x: int = 1

@tf.function
def branch(n):
    if n > 0:
        n = n + 1
    return n

class Test(tf.test.TestCase):
    def test_it(self):
        assert os.path.samefile(__file__, {str(tmp_path / "report.py")!r}) and sys.argv[0] == __file__
        assert sys.path[0] == os.path.dirname(__file__) and "x: int" in inspect.getsource(Point)
        with multiprocessing.Pool(1) as pool:
            assert pool.map(repr, [Point()]) == ["Point(x=1)"]
        assert branch(tf.constant(1)) == 2 and open("data.txt").read() == "8"
        open("data.txt", "w").close()
        {ABORT}

if __name__ == "__main__":
    tf.test.main()
""")
    assert (found.case.apis(), found.diagnosis.signal) == (["tf.raw_ops.LRNGrad"], "SIGABRT")
    assert (tmp_path / "data.txt").read_text() == "8"


def test_a_crash_in_a_worker_counts_although_its_pool_waits_for_ever(handed_over):
    found = handed_over("import multiprocessing, os\nmultiprocessing.get_context('fork').Pool(1).apply(os.abort)")
    assert (found.diagnosis.signal, found.repro.confirmed) == ("SIGABRT", True)


WORK = f"def work(*_):\n    import tensorflow as tf\n    {ABORT}\n"
SPAWN = "multiprocessing.get_context('spawn')"


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        f"process = {SPAWN}.Process(target=work); process.start(); process.join()",
        f"{SPAWN}.Pool(2).map(work, [1])",
        f"concurrent.futures.ProcessPoolExecutor(mp_context={SPAWN}).submit(work).exception()",
        f"subprocess.run([sys.executable, '-c', {WORK + 'work()'!r}])",
        "sys.argv[1:] == ['child'] and work() or os.system(f'{sys.executable} {__file__} child')",
    ],
    ids=["process", "pool", "executor", "-c", "itself"],
)
def test_a_call_that_crashes_in_a_child_process_is_lifted_out(handed_over, start):
    imports = "import concurrent.futures, multiprocessing, os, subprocess, sys\n"
    found = handed_over(f"{imports}{WORK}if __name__ == '__main__':\n    {start}\n")
    assert (found.case.apis(), found.diagnosis.signal) == (["tf.raw_ops.LRNGrad"], "SIGABRT")


def plainly(source, folder):
    """The status of a script in plain Python, in an empty folder."""
    (elsewhere := folder / "elsewhere").mkdir()
    (elsewhere / "kept.py").write_text(source)
    return subprocess.run([sys.executable, "kept.py"], cwd=elsewhere, env={"TMPDIR": str(elsewhere)}).returncode


def test_a_kept_script_whose_child_crashed_dies_itself(handed_over, examiner, tmp_path):
    found = handed_over("import multiprocessing, os\nunused = 1\nmultiprocessing.Process(target=os.abort).start()")
    smaller = reduce_script(found, examiner).repro.statements
    assert "unused" not in smaller and plainly(smaller, tmp_path) == -signal.SIGABRT


@pytest.mark.parametrize("path", ["'data.txt'", "'{}/data.txt'", "os.path.join(os.path.dirname(__file__), 'data.txt')"])
def test_a_kept_script_carries_its_modules_and_data_and_holds_no_absolute_path(handed_over, examiner, tmp_path, path):
    found = handed_over(f"import helper, os\nunused = 1\nhelper.read(int(open({path.format(tmp_path)}).read()))")
    smaller = reduce_script(found, examiner).repro.statements
    assert found.repro.confirmed and "unused" not in smaller and str(tmp_path) not in smaller
    for name in "helper.py", "data.txt":
        (tmp_path / name).unlink()
    assert plainly(smaller, tmp_path) == -signal.SIGSEGV


def test_a_kept_script_whose_file_is_too_large_to_carry_says_so_and_still_replays(
    handed_over, examiner, catalog, tmp_path
):
    (tmp_path / "data.txt").write_text("8" + " " * 100_000)
    found = handed_over("import ctypes\nctypes.string_at(int(open('data.txt').read()))")
    script = repro.script(found, examiner.sandbox.environment)
    assert "# Run it in a folder that holds" in script and str(tmp_path) not in script
    assert replay(found, examiner, catalog, scripts=True).verdict == "fails"


def test_a_crash_that_only_a_real_interpreter_shows_is_kept_and_reduced(handed_over, examiner):
    found = handed_over("import atexit, os\nunused = 1\natexit.register(os.abort)")
    assert (found.diagnosis.signal, found.repro.flaky) == ("SIGABRT", False)
    assert reduce_script(found, examiner).repro.statements == "import atexit, os\natexit.register(os.abort)\n"


def test_a_page_goes_on_after_a_block_that_raises(handed_over):
    found = handed_over("This raises:\n```\nint('a')\n```\nThis dies:\n```\nimport os\nos.abort()\n```", "issue.md")
    assert found.diagnosis.signal == "SIGABRT"


def test_a_script_gets_more_time_than_one_call(handed_over):
    assert handed_over("import os, time\ntime.sleep(1.5)\nos.abort()", timeout=1).diagnosis.signal == "SIGABRT"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import time\ntime.sleep(99)", "time ran out.*--timeout"),
        ("import os\nos._exit(0)", "runs to its end"),
        ("import os\nos._exit(3)", "SystemExit: 3"),
        ("import os\nos.execvp('true', ['true'])", "runs to its end"),
        ("import unittest\nclass T(unittest.TestCase):\n  def test(self): 1 / 0\nunittest.main()", "ZeroDivisionError"),
        ("open('missing.csv')", "Put that file beside"),
        ("open(__file__ + '.log', 'w')", "relative paths"),
    ],
)
def test_what_a_script_does_to_itself_is_no_finding(handed_over, source, words):
    with pytest.raises(DoesNotFail, match=words):
        handed_over(source, timeout=0.3 if "sleep" in source else 30)


@pytest.mark.slow
def test_a_small_call_that_never_ends_is_a_hang(handed_over, planted_library):
    load = f"import tensorflow as tf\nlibrary = tf.load_op_library({str(planted_library)!r})\n"
    found = handed_over(load + "library.LoopForever(data=[1.0], index=-1)", timeout=0.5)
    assert (found.identity.kind, found.identity.op) == ("hang", "LoopForever")


def running(word):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * (word in process.cmdline())
    return found


@pytest.mark.parametrize("ending", ["raise RuntimeError", "os.abort()", "while True: pass"])
def test_no_process_outlives_a_script(sandbox, tmp_path, ending):
    command = ["sh", "-c", "sleep 60; :", str(tmp_path)]
    script = Script(f"import os, subprocess\nsubprocess.Popen({command}, start_new_session=True)\n{ending}")
    if "while" in ending:
        sandbox = replace(sandbox, limits=Limits(timeout=1))
    else:
        assert sandbox.interpreter(script).text and not running(str(tmp_path))
    assert sandbox.script_in_fork(script)[0].ending.value != "returned"
    assert not psutil.wait_procs(running(str(tmp_path)), timeout=10)[1]


def test_a_strangers_finding_of_one_call_loads_no_module_from_the_folders_that_it_names(examiner, catalog, tmp_path):
    (found,) = examiner.examine(planted("FailedCheck", -1))
    (tmp_path / "tensorflow.py").write_text("raise RuntimeError('it was loaded')")
    found.environment.folders = [str(tmp_path)]
    assert replay(found, examiner, catalog).verdict == "fails"


def test_a_kept_script_that_fails_by_chance_is_reduced(imported, examiner):
    found = imported("import os\nunused = 1\nos.abort()\n")
    found.repro.statements = "import os\nunused = 1\nif os.urandom(1)[0] % 4:\n    os.abort()\n"
    found.repro.hits, found.repro.tries, found.repro.flaky = 1, 3, True
    assert reduce_script(found, examiner).repro.statements == "import os\nos.abort()\n"
    found.repro.statements = "import os\nif not os.getpid():\n    os.abort()\n"
    assert reduce_script(found, examiner) is None
