"""Links to searches in which a finding may be reported already. Nothing is sent unless the user opens one."""

import re
from urllib.parse import urlencode

from fuzzcrash.report.owners import owner
from fuzzcrash.triage.diagnose.crash_log import parse
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Category

_ADVISORIES = "https://github.com/advisories"
_MOST_WORDS = 8
_WITH_A_MESSAGE = (Category.FAILED_CHECK, Category.UNCAUGHT_EXCEPTION, Category.ABORT)


def _words(text: str) -> list[str]:
    """The words to search for. Punctuation is search syntax, and numbers differ from report to report."""
    return re.findall(r"[A-Za-z_]\w{0,60}", text[:400], re.ASCII)


def searches(finding: Finding) -> dict[str, str]:
    """The links, under the keys `tracker` and `advisories`. There are none if the owner's tracker is not known."""
    identity, tracker = finding.identity, owner(finding).tracker
    name = _words(identity.op or identity.api)[-1:]
    if not (tracker and name):
        return {}
    # Only what the process itself said can stand in somebody else's report.
    said = parse(finding.diagnosis.log).words or identity.condition if identity.category in _WITH_A_MESSAGE else ""
    message = _words(re.sub(r"^(Check failed|uncaught)", "", said))[:_MOST_WORDS]
    project = tracker.split("/")[-2]
    return {
        "tracker": f"{tracker}?{urlencode({'q': ' '.join(['is:issue', *name, *message])})}",
        "advisories": f"{_ADVISORIES}?{urlencode({'query': ' '.join([project, *name])})}",
    }
