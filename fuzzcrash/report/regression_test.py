"""Findings as a test file in the style of TensorFlow's own, which needs no fuzzcrash."""

import ast
import re
from collections.abc import Sequence

from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.report.views import View
from fuzzcrash.triage.identity import Kind

_HEAD = '''"""Regression tests. Each call runs in a process of its own, so a crash fails only its test."""

import ctypes
import subprocess
import sys

import tensorflow as tf

# An exception of the call is a fix. One that says that the script could not make the call is not.
_RUNNER = """
import sys
try:
  exec(compile(sys.stdin.buffer.read(), "<repro>", "exec"), {"__name__": "__main__"})
except (AssertionError, AttributeError, ImportError, NameError, OSError, SyntaxError):
  raise
except Exception as error:
  if "unexpected keyword argument" in str(error) or "undefined symbol" in str(error):
    raise
print("The call has ended.")
"""


class RegressionTest(tf.test.TestCase):

  def assertEndsWell(self, script, seconds=300):
    try:
      ran = subprocess.run([sys.executable, "-c", _RUNNER], input=script.encode(), timeout=seconds,
                           stdout=subprocess.PIPE, stderr=subprocess.PIPE, check=False)
    except subprocess.TimeoutExpired:
      ran = None
    self.assertIsNotNone(ran, "It did not end in %d seconds." % seconds)
    log = ran.stderr.decode(errors="replace")[-3000:]
    self.assertEqual(ran.returncode, 0, log)
    self.assertIn(b"The call has ended.", ran.stdout, log)

  def skipWithoutAddressSanitizer(self):
    if not hasattr(ctypes.CDLL(None), "__asan_init"):
      self.skipTest("This memory error need not crash. To see it, build TensorFlow with --config=asan, "
                    "or give the script to `fuzzcrash import`.")
'''
_NEEDS_A_GPU = """    if not tf.config.list_physical_devices("GPU"):
      self.skipTest("It needs a GPU.")
"""
_END = '\n\nif __name__ == "__main__":\n  tf.test.main()\n'
_SECONDS_OF_A_HANG = 60


def _literal(script: str) -> str:
    script = f"\n{script.strip()}\n"
    return ascii(script) if "'''" in script else f"r'''{script}'''"


def _calls_something(script: str) -> bool:
    try:
        return bool(ast.parse(script).body)
    except (SyntaxError, ValueError, RecursionError):
        return False


def _test(view: View, number: int) -> str:
    finding = view.finding
    script = view.script_to_send()
    if not _calls_something(script):
        raise FuzzcrashError(f"{finding.id} came without its script. Run `fuzzcrash minimize` on it first.")
    if not finding.repro.confirmed:
        raise FuzzcrashError(f"{finding.id} is unconfirmed, so its test would pass with the bug there. Name others.")
    words = re.findall("[A-Za-z0-9]+", f"{finding.identity.op or finding.identity.api} {finding.identity.category}")
    name = "".join(word[0].upper() + word[1:] for word in words)[:80] + (str(number) if number else "")
    seconds = f", seconds={_SECONDS_OF_A_HANG}" * (finding.identity.kind is Kind.HANG)
    may_run_on = finding.identity.kind is Kind.CRASH and (finding.repro.silent or bool(finding.repro.guard))
    body = _NEEDS_A_GPU * finding.needs_gpu + f"    self.assertEndsWell({_literal(script)}{seconds})\n"
    return f"\n  def test{name}(self):\n{body}{'    self.skipWithoutAddressSanitizer()' * may_run_on}".rstrip() + "\n"


def render(views: Sequence[View]) -> str:
    numbers = range(1, len(views) + 1) if views[1:] else [0]
    return _HEAD + "".join(map(_test, views, numbers)) + _END
