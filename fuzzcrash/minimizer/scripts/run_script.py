"""The ways to run somebody's script: in a new interpreter, whose result counts, and in forks, which are quick."""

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
    """Whether a script leaves oneDNN on. A fork has imported TensorFlow already, so this must choose its server."""
    return not re.search(rf"^[^#\n]*{ONEDNN}\W+0", source, re.MULTILINE)


def for_a_script(examiner: Examiner) -> Sandbox:
    """The sandbox for a whole script, which gets more time than one call."""
    limits = examiner.sandbox.limits
    return replace(examiner.sandbox_for(None), limits=replace(limits, timeout=CALLS_OF_TIME * limits.timeout))


def kept_script(finding: Finding, source: str) -> Script:
    """A script of a finding, with the folders that its relative paths lead to.

    Modules can load from those folders. So only a finding that holds a whole imported script gets them, as that runs
    only when the user asks for it.
    """
    return Script(source, folders=() if finding.case else tuple(finding.environment.folders))


def in_fork(sandbox: Sandbox, script: Script, guard: Guard = Guard.NONE) -> Outcome:
    return sandbox.script_in_fork(script, RunConfig(onednn=wants_onednn(script.source), guard=guard))[0]


def recorded(sandbox: Sandbox, script: Script, guard: Guard = Guard.NONE) -> Recording:
    return read_notes(
        *sandbox.script_in_fork(script, RunConfig(onednn=wants_onednn(script.source), guard=guard), record=True)
    )
