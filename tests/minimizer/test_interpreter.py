"""What a new interpreter needs as proof, and when its clock runs."""

from dataclasses import replace

import pytest
from builders import finding

from fuzzcrash.minimizer.replay import replay
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.runner import Limits

QUITS = "import ctypes\nctypes.CDLL(None)._exit(0)\n"


@pytest.mark.parametrize(
    ("script", "ending", "words"),
    [
        (QUITS, Ending.CRASHED, "exit status 0"),
        (f"import os\nif os.fork():\n    os.wait()\n    exec({QUITS!r})", Ending.CRASHED, "exit status 0"),
        ("import os\nos.closerange(3, 999)\nos.dup2(1, 2)", Ending.RETURNED, ""),
        ("import sys\nsys.exit()", Ending.RETURNED, ""),
        ("import sys\nsys.exit('no data')", Ending.RAISED, "SystemExit: no data"),
        ("x = (", Ending.RAISED, "SyntaxError"),
    ],
)
def test_only_a_script_that_reaches_its_end_has_not_crashed(sandbox, script, ending, words):
    outcome = sandbox.interpreter(script)
    assert outcome.ending is ending and words in outcome.text


def test_native_code_that_exits_with_status_0_replays_as_failing(examiner, catalog):
    stored = finding(case=None, statements=QUITS, signal=None, category="exit", signature="exit script", op=None)
    assert replay(stored, examiner, catalog, scripts=True).verdict == "fails"


def test_the_clock_starts_after_the_import(sandbox, tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("import time\ntime.sleep(1.5)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    quick = replace(sandbox, limits=Limits(timeout=0.5))
    assert quick.interpreter("import tensorflow").ending is Ending.RETURNED
    assert quick.interpreter("import tensorflow, time\ntime.sleep(9)").ending is Ending.HUNG
