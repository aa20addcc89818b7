"""The ways to run somebody's script: in a new interpreter, which decides, and in forks, which are quick."""

import re
from dataclasses import replace

from fuzzcrash.case.config import Guard, RunConfig
from fuzzcrash.generate.valid.recording import Recording, read_notes
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Finding

ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
CALLS_OF_TIME = 6
"""How many times the limit for one call a whole script gets."""


def wants_onednn(source: str) -> bool:
    """A fork has imported TensorFlow already, so a script's own setting must choose the server."""
    return not re.search(rf"^[^#\n]*{ONEDNN}\W+0", source, re.MULTILINE)


def for_a_script(examiner: Examiner) -> Sandbox:
    limits = examiner.sandbox.limits
    return replace(examiner.sandbox_for(None), limits=replace(limits, timeout=CALLS_OF_TIME * limits.timeout))


def kept_script(finding: Finding, source: str) -> Script:
    """A source of a finding, with the folders that its relative paths lead to.

    Modules load from those, so only a kept script gets them, which runs only when the user asks for it.
    """
    return Script(source, folders=() if finding.case else tuple(finding.environment.folders))


def in_fork(sandbox: Sandbox, script: Script, guard: Guard = Guard.NONE) -> Outcome:
    return sandbox.script_in_fork(script, RunConfig(onednn=wants_onednn(script.source), guard=guard))[0]


def recorded(sandbox: Sandbox, script: Script, guard: Guard = Guard.NONE) -> Recording:
    return read_notes(
        *sandbox.script_in_fork(script, RunConfig(onednn=wants_onednn(script.source), guard=guard), record=True)
    )
