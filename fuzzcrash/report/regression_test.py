"""Findings as a test file in the style of TensorFlow's own, which needs no fuzzcrash."""

import ast
import re
from collections.abc import Sequence

from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.report.views import View
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import MEMORY_ERRORS, Kind
from fuzzcrash.triage.replay_verdicts import LACKING

_HEAD = '''"""Regression tests. Each call runs in a process of its own, so a crash fails only its test."""

import ctypes
import os
import re
import subprocess
import sys

import tensorflow as tf

# An exception of the call is a fix. These say that the answer is wrong, or that the call could not be made here.
_NO_FIX = re.compile(
    r"^(Assertion|Syntax|FileNotFound|OS|subprocess.CalledProcess)Error"
LACKING    , re.MULTILINE)


class RegressionTest(tf.test.TestCase):

  def assertEndsWell(self, script, seconds=300, times=1):
    path = os.path.join(self.get_temp_dir(), "repro.py")
    with open(path, "w", encoding="utf-8") as file:
      file.write(script + "print('The call has returned.')")
    for _ in range(times):
      try:
        ran = subprocess.run([sys.executable, path], cwd=self.get_temp_dir(), timeout=seconds,
                             stdout=subprocess.PIPE, stderr=subprocess.PIPE, check=False)
      except subprocess.TimeoutExpired:
        ran = None
      self.assertIsNotNone(ran, "It did not end in %d seconds." % seconds)
      log = ran.stderr.decode(errors="replace")
      _, raised, error = log.rpartition("Traceback (most recent call last):")
      if ran.returncode == 1 and raised:
        self.assertIsNone(_NO_FIX.search(error), log[-3000:])
      else:
        self.assertEqual(ran.returncode, 0, log[-3000:])
        self.assertIn(b"The call has returned.", ran.stdout, log[-3000:])
'''
_SKIP = """
  def skipWithoutAddressSanitizer(self):
    if not hasattr(ctypes.CDLL(None), "__asan_init"):
      self.skipTest("This memory error need not crash. To see it, build TensorFlow with --config=asan, "
                    "or give the script to `fuzzcrash import`.")
"""
_NEEDS_A_GPU = """    if not tf.config.list_physical_devices("GPU"):
      self.skipTest("It needs a GPU.")
"""
_END = '\n\nif __name__ == "__main__":\n  tf.test.main()\n'
_SECONDS_OF_A_HANG, _RUNS_IF_FLAKY, _RUNS_WITHOUT_GUARDS = 60, 10, 3


def _literal(script: str) -> str:
    script = f"\n{script.strip()}\n"
    return ascii(script) if "'''" in script else f"r'''{script}'''"


def _calls_something(script: str) -> bool:
    try:
        return bool(ast.parse(script).body)
    except (SyntaxError, ValueError, RecursionError):
        return False


def objection(finding: Finding) -> str:
    """Why its test could pass with the bug there, or ""."""
    if finding.identity.kind is Kind.OOM:
        return f"{finding.id} runs out of memory, which a test would see only on a small machine"
    return "" if finding.repro.confirmed else f"{finding.id} is unconfirmed, so a test of it would prove nothing"


def _test(view: View, number: int) -> str:
    finding = view.finding
    script = view.script_to_send()
    if not _calls_something(script):
        raise FuzzcrashError(f"{finding.id} came without its script. Run `fuzzcrash minimize` on it first.")
    if reason := objection(finding):
        raise FuzzcrashError(f"{reason}. Name another finding.")
    words = re.findall("[A-Za-z0-9]+", f"{finding.identity.op or finding.identity.api} {finding.identity.category}")
    name = "".join(word[0].upper() + word[1:] for word in words)[:80] + (str(number) if number else "")
    seconds = f", seconds={_SECONDS_OF_A_HANG}" * (finding.identity.kind is Kind.HANG)
    proof = finding.repro.proof
    may_run_on = not proof and (finding.identity.category in MEMORY_ERRORS or finding.repro.silent)
    if finding.repro.flaky and not may_run_on:
        seconds += f", times={_RUNS_IF_FLAKY}"
    elif proof and not proof.needs_guards:  # Another machine's heap may let it survive a run.
        seconds += f", times={_RUNS_WITHOUT_GUARDS}"
    body = _NEEDS_A_GPU * finding.needs_gpu + f"    self.assertEndsWell({_literal(script)}{seconds})\n"
    return f"\n  def test{name}(self):\n{body}{'    self.skipWithoutAddressSanitizer()' * may_run_on}".rstrip() + "\n"


def render(views: Sequence[View]) -> str:
    numbers = range(1, len(views) + 1) if views[1:] else [0]
    lacking = "".join(f"    {'|' + part!r}\n" for part in re.split(r"\|(?![^()]*\))", LACKING.pattern))
    tests = "".join(map(_test, views, numbers))
    return (
        _HEAD.replace("LACKING", lacking)
        + (_SKIP if "self.skipWithoutAddressSanitizer()" in tests else "")
        + tests
        + _END
    )
