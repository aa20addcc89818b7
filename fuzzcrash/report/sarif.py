"""Findings as SARIF 2.1.0, with all that GitHub's code scanning requires of it."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from fuzzcrash.report.classes import DESCRIPTIONS
from fuzzcrash.report.views import View, notice_for, one_line
from fuzzcrash.store.findings import beside
from fuzzcrash.triage.finding.history import FindingStatus
from fuzzcrash.triage.finding.identity import Category, Identity, Kind, Severity
from fuzzcrash.version import __version__

_LEVELS = {"high": "error", "medium": "warning", "low": "note", "none": "none"}
# GitHub turns each of these back into the same word. They are not CVSS scores.
_SCORES = {Severity.HIGH: "8.0", Severity.MEDIUM: "5.5", Severity.LOW: "2.0"}
_HELP = (
    "The alert points at the finding's script. Run `fuzzcrash show` on that file for the stack and the reach, "
    "`fuzzcrash replay` to see whether it still fails, and `fuzzcrash triage --mark fixed` or `--mark ignored` "
    "to close the alert with the next upload."
)


def _message(text: str) -> dict[str, str]:
    """A SARIF message with its brackets and braces escaped, which would otherwise make links and placeholders."""
    return {"text": re.sub(r"([\[\]\\])", r"\\\1", one_line(text)).replace("{", "{{").replace("}", "}}")}


def _rule(worst: Identity) -> dict[str, Any]:
    """The rule of a class. GitHub keeps a security severity only here, so it is that of the class's worst finding."""
    category = worst.category
    is_wrong_answer = worst.kind is Kind.MISMATCH and category is not Category.UNINITIALISED
    score = None if is_wrong_answer or category is Category.ABI_MISMATCH else _SCORES.get(worst.severity)
    return {
        "id": category,
        "shortDescription": _message(category.replace("-", " ")),
        "fullDescription": _message(DESCRIPTIONS[category]),
        "help": _message(f"{DESCRIPTIONS[category]} {_HELP}"),
        "properties": {"tags": ["security"], "security-severity": score} if score else {},
    }


def _result(view: View) -> dict[str, Any]:
    finding, script = view.finding, beside(view.path, ".py")
    uri = script.as_uri() if script.is_absolute() else quote(str(script), errors="surrogateescape")
    facts, source, signature = view.facts(), view.script(), one_line(str(finding.identity.signature))
    region = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": len(source.partition("\n")[0]) + 1}
    location = {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": region},
        "logicalLocations": [{"fullyQualifiedName": one_line(finding.identity.api), "kind": "function"}],
    }
    frames = [{"location": {"logicalLocations": [{"fullyQualifiedName": frame}]}} for frame in view.stack()]
    return {
        "ruleId": one_line(finding.identity.category),
        "level": _LEVELS[finding.identity.severity],
        # GitHub shows no properties, so the message says how sure the finding is.
        "message": _message(
            f"{finding.diagnosis.title}. Reproduces: {facts['Reproduces']}. {facts.get('Dry', '')}".rstrip()
        ),
        "locations": [location],
        "stacks": [{"frames": frames}] if frames else [],
        "partialFingerprints": {
            "fuzzcrash/v1": signature,
            # GitHub reads only this one. Left to itself it hashes the script's text, which minimizing changes.
            "primaryLocationLineHash": f"{hashlib.sha256(signature.encode()).hexdigest()[:16]}:1",
        },
        "occurrenceCount": max(finding.history.count, 1),
        "suppressions": [],
        "properties": {"id": one_line(finding.id), **facts, "Script": source},
    }


def render(views: Sequence[View]) -> str:
    # GitHub ignores `suppressions`, and closes an alert only when an upload no longer has it.
    views = [view for view in views if view.finding.history.status not in (FindingStatus.IGNORED, FindingStatus.FIXED)]
    worst: dict[Category, Identity] = {}
    for identity in sorted((view.finding.identity for view in views), key=lambda identity: identity.rank):
        worst.setdefault(identity.category, identity)
    rules = [_rule(worst[category]) for category in sorted(worst)]
    notice = notice_for(views)
    run = {
        **({"properties": {"notice": notice}} if notice else {}),
        "tool": {"driver": {"name": "fuzzcrash", "version": __version__, "rules": rules}},
        "results": list(map(_result, views)),
    }
    document = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(document, indent=2) + "\n"
