"""Run a script under NVIDIA's compute-sanitizer, which sees an overrun on the device that does not fault."""

import shutil
from dataclasses import replace

from fuzzcrash.case.config import ON_A_GPU, Allocator
from fuzzcrash.errors import CannotRun
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.runner import Sandbox

_SECONDS = 600.0
_REPORT = "compute-sanitizer reports "
# The tool runs inside the sandbox, and starts a second interpreter there.
_WRAPPER = """import re, subprocess, sys
with open("under_the_sanitizer.py", "w", encoding="utf-8") as file:
    file.write({script!r})
command = [{tool!r}, "--tool=memcheck", "--padding=256", "--report-api-errors=no", "--show-backtrace=no"]
ran = subprocess.run([*command, sys.executable, file.name], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
said = ran.stdout.decode(errors="replace")
found = re.search(r"^=+ (Invalid .*)\\n=+ +(at .*)", said, re.MULTILINE)
sys.exit(found and {report!r} + " ".join(found.groups()))
"""


def first_bad_access(sandbox: Sandbox, script: str) -> str:
    """What the tool says of the first bad access on the device. It is "" if there is none, or no tool to tell."""
    tool = shutil.which("compute-sanitizer")
    if not tool or not sandbox.hardware().computes:
        return ""
    # A pool would be one allocation to the tool, so it goes even on a GPU that is shared.
    watched = sandbox.with_timeout(_SECONDS).with_pin(for_scripts=True, sanitized=True)
    try:
        wrapper = _WRAPPER.format(script=script, tool=tool, report=_REPORT)
        outcome = watched.interpreter(wrapper, replace(ON_A_GPU, allocator=Allocator.UNPOOLED))
    except CannotRun:
        return ""
    _, report, access = outcome.text.partition(_REPORT)
    return report + access if outcome.ending is Ending.RAISED else ""
