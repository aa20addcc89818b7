"""A case in its compiler's own language, which the compiler's owner asks for in a report."""

import json
import re

from fuzzcrash.case import render
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import side_named
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage.confirm.confirm import Examiner

_LONGEST = 64 << 10
_NAMES_OF_FILES = re.compile(
    r", metadata=\{[^}]*\}|^(FileNames|FunctionNames|FileLocations|StackFrames)\n(.+\n)*\n+", re.MULTILINE
)


def listing(case: Case, examiner: Examiner) -> str:
    """What the compiler of a case's side is given, such as XLA's HLO. It is "" if TensorFlow fails before that."""
    if not ((compiler := side_named(case.side).programs) and compiler.listing):
        return ""
    source = [*render.as_function(case), "import json", f"__answer__ = json.dumps({compiler.listing})"]
    outcome = examiner.run(case, "\n".join(source))
    return _NAMES_OF_FILES.sub("", json.loads(outcome.text))[:_LONGEST] if outcome.ending is Ending.RETURNED else ""
