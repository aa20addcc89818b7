"""Findings as SARIF 2.1.0, for code-scanning tools."""

import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from fuzzcrash.report.views import View, one_line
from fuzzcrash.store.findings import beside
from fuzzcrash.triage.finding import FindingStatus
from fuzzcrash.version import __version__

_LEVELS = {"high": "error", "medium": "warning", "low": "note", "none": "none"}


def _message(text: str) -> dict[str, str]:
    """In a SARIF message, brackets make a link and braces a placeholder."""
    return {"text": re.sub(r"([\[\]\\])", r"\\\1", one_line(text)).replace("{", "{{").replace("}", "}}")}


def _result(view: View) -> dict[str, Any]:
    finding, script = view.finding, beside(view.path, ".py")
    uri = script.as_uri() if script.is_absolute() else quote(str(script), errors="surrogateescape")
    location = {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}},
        "logicalLocations": [{"fullyQualifiedName": one_line(finding.identity.api), "kind": "function"}],
    }
    frames = [{"location": {"logicalLocations": [{"fullyQualifiedName": frame}]}} for frame in view.stack()]
    return {
        "ruleId": one_line(finding.identity.category),
        "level": _LEVELS[finding.identity.severity],
        "message": _message(finding.diagnosis.title),
        "locations": [location],
        "stacks": [{"frames": frames}] if frames else [],
        "partialFingerprints": {"fuzzcrash/v1": one_line(str(finding.identity.signature))},
        "occurrenceCount": max(finding.history.count, 1),
        "suppressions": [{"kind": "external"}]
        if finding.history.status in (FindingStatus.IGNORED, FindingStatus.FIXED)
        else [],
        "properties": {"id": one_line(finding.id), **view.facts(), "Script": view.script()},
    }


def render(views: Sequence[View]) -> str:
    classes = sorted({one_line(view.finding.identity.category) for view in views})
    rules = [{"id": name, "shortDescription": _message(name.replace("-", " "))} for name in classes]
    run = {
        "tool": {"driver": {"name": "fuzzcrash", "version": __version__, "rules": rules}},
        "results": list(map(_result, views)),
    }
    document = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(document, indent=2) + "\n"
