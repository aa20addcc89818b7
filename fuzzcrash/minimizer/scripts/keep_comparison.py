"""Keep a whole script as a wrong answer, where its traced function shows one and no case can.

That is so if the function holds what a case cannot, or if the Python API takes another path when it is traced.
"""

import hashlib
import re

from fuzzcrash.case.layout import indent
from fuzzcrash.case.sides import SIDES
from fuzzcrash.compare import differences
from fuzzcrash.compare.confirm_mismatch import fails_its_assertion
from fuzzcrash.minimizer.reading.syntax import going_on_after_errors, tidy, with_prologue
from fuzzcrash.minimizer.scripts.run_script import for_a_script, in_fork
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.comparisons import Comparison
from fuzzcrash.triage.finding.finding import Diagnosis, Finding, Reproduction
from fuzzcrash.triage.finding.identity import Category, Identity, Kind, Signature

_MARK = "a traced function differs"
_NOTING = """import numpy as np
import tensorflow as tf

traced_calls = []

def noting(method):
    def call(function, *args, **kwargs):
        if tf.executing_eagerly() and args and not kwargs and all(isinstance(x, (tf.Tensor, np.ndarray)) for x in args):
            traced_calls.append((function.python_function, [tf.convert_to_tensor(x) for x in args]))
        return method(function, *args, **kwargs)
    return call

Function = type(tf.function(lambda: None))
Function.__call__, Function.get_concrete_function = noting(Function.__call__), noting(Function.get_concrete_function)
"""
_COMPARING = f"""
def arrays(result):
    return [np.asarray(x) for x in tf.nest.flatten(result, expand_composites=True) if x is not None]

def agree(wanted, got, limit):
    if wanted.dtype.kind in "iu" and np.abs(wanted).max(initial=0) >= 2**31:
        return True  # Not every runtime holds such integers.
    if wanted.shape != got.shape or not (wanted.dtype.kind in "fc" or wanted.dtype.name == "bfloat16"):
        return np.array_equal(wanted, got)
    wanted, got = (x if x.dtype.kind == "c" else x.astype(float) for x in (wanted, got))
    finite = np.isfinite(wanted) & np.isfinite(got)
    return np.allclose(got[finite], wanted[finite], limit, limit * np.abs(wanted[finite]).max(initial=0.01))

for plain, inputs in traced_calls[::-1]:
    try:
        run, expected = tf.function(plain), arrays(plain(*inputs))
        nodes = run.get_concrete_function(*inputs).graph.as_graph_def()
        if "Random" in str(nodes) or not all(map(np.array_equal, expected, arrays(plain(*inputs)))):
            continue
SIDE
    except Exception:
        continue
    limit = 0.25 if "DT_HALF" in str(nodes) or "DT_BFLOAT16" in str(nodes) else 0.01
    for wanted, got in zip(expected, arrays(actual)):
        assert agree(wanted, got, limit), "{_MARK}: %s in eager mode, and %s" % (wanted.tolist(), got.tolist())
"""
_LONGEST_EVIDENCE = 160


def keep_comparison(script: Script, side: str, examiner: Examiner) -> Finding | None:
    """The finding for a script with a traced function whose answer differs on a side. Its script compares them."""
    if not (SIDES[side].programs and SIDES[side].has_answers):
        return None
    sandbox, source = for_a_script(examiner), tidy(script.source)
    try:
        if in_fork(sandbox, script).ending is not Ending.RETURNED:
            source = going_on_after_errors(source)
    except SyntaxError:
        return None
    comparing = _COMPARING.replace("SIDE", "\n".join(indent(indent([SIDES[side].code]))))
    kept = script.with_source(with_prologue(source, [_NOTING]) + comparing)
    if not fails_its_assertion(in_fork(sandbox, kept)) or _MARK not in (outcome := sandbox.interpreter(kept)).text:
        return None
    evidence = f"{re.sub(f'^.*?{_MARK}: ', '', outcome.text)[:_LONGEST_EVIDENCE]} under {side}"
    # Nothing tells which ops are at fault, so only the same script is the same bug.
    place, category = f"script {hashlib.sha256(source.encode()).hexdigest()[:12]}", Category.WRONG_VALUES
    signature = Signature.of_mismatch(side, category, place)
    found = Finding(
        Identity(Kind.MISMATCH, "script", None, signature, category, differences.CLASSES[category]),
        Diagnosis(
            None, f"Wrong values in a script: {evidence}", evidence, f"{outcome.text}\n", comparison=Comparison()
        ),
        Reproduction(None, statements=kept.source, hits=2, tries=2, minimized=True),
        examiner.needs(None),
    )
    found.environment.folders = list(script.folders)
    return found
