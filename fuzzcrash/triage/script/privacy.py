"""What a model's finding may show of a user's examples and of the model's own data, and the notice that says so."""

import re
from dataclasses import replace

from fuzzcrash.case.private_data import PrivateData
from fuzzcrash.triage.diagnose.crash_log import OF_THE_SHIM
from fuzzcrash.triage.finding import subjects
from fuzzcrash.triage.finding.finding import Finding, Privacy

NOTICES = {
    Privacy.NEEDED: "PRIVATE: this holds data from an example or from the model, and does not fail without it.",
    Privacy.CARRIED: "PRIVATE: this carries whole files that it needs, which may be a model with its weights.",
    Privacy.UNCHECKED: "PRIVATE: this may hold data from an example or the model. `fuzzcrash minimize` takes it out.",
}
# No stored field lists the files that an imported script carries, so they are read from its call to `unpack_files`.
_CARRIED_FILE = re.compile(r"""(?:^unpack_files\(\{|['"], )['"]([^'"\n]+)['"]: b['"]""", re.MULTILINE)


def of_its_script(finding: Finding) -> Privacy:
    if not finding.case and any(not name.endswith(".py") for name in _CARRIED_FILE.findall(finding.repro.statements)):
        return Privacy.CARRIED
    may_hold_some = subjects.of_finding(finding).has_private_data or finding.repro.privacy is Privacy.NEEDED
    return finding.repro.privacy if may_hold_some else Privacy.CLEAN


def of_its_ops_script(finding: Finding) -> Privacy:
    return finding.repro.op_privacy if finding.repro.op_script else Privacy.CLEAN


def notice(*states: Privacy) -> str:
    """The sentence that must stand at the top of a text that holds scripts in these states, or ""."""
    return next((text for state, text in NOTICES.items() if state in states), "")


def cleared(finding: Finding, private: PrivateData) -> Finding:
    """A finding as it may be stored. If no experiment has shown which private values it needs, all are blanked."""
    if not finding.case or of_its_script(finding) is not Privacy.UNCHECKED:
        return finding
    finding = finding.copy()
    known, diagnosis = finding.repro, finding.diagnosis
    known.privacy = Privacy.CLEAN
    if known.case and private.is_in(known.case):
        known.case = private.blanked(known.case)
        said, mark, stack = diagnosis.log.partition(OF_THE_SHIM)
        # The time and the place of a failed CHECK stay, or the log could no longer be read.
        place, bracket, words = said.partition("] ") if said.startswith(("F", "20")) else ("", "", said)
        diagnosis.log = place + bracket + private.redacted(words) + mark + stack
        evidence = private.redacted(diagnosis.evidence)
        diagnosis.title, diagnosis.evidence = diagnosis.title.replace(diagnosis.evidence, evidence), evidence
        finding.identity = replace(finding.identity, condition=private.redacted(finding.identity.condition))
    return finding
