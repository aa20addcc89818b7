"""A finding's reach in words, and what TensorFlow's security policy makes of it."""

import re

from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.severity import MEMORY_ERRORS

TRIGGERS = {
    "values": "the values of an input: the same call on other values does not fail",
    "dtype": "the shape of an input, or its dtype: with a valid call's dtypes, this shape does not fail",
    "shape": "the shape of an input: it fails with a valid call's values too",
    "attribute": "only an attribute: it fails on the inputs of a valid call too",
    "unknown": "not known",
}
GRAPHS = {
    "both": "in eager mode, and inside a graph too",
    "eager": "in eager mode only",
    "graph": "inside a graph only",
    "xla": "under XLA only",
    "unknown": "in eager mode; not known inside a graph",
}
_SAFE_PARSERS = re.compile(r"Decode(Png|Bmp|Gif|Wav|Raw|PaddedRaw|CSV|ProtoV2)$")


def describe_reach(finding: Finding) -> str:
    if not finding.reach:
        return "not assessed yet (run `fuzzcrash triage` on it)"
    trigger, graph = (finding.reach.get(key, "unknown") for key in ("trigger", "graph"))
    return f"{TRIGGERS.get(trigger, 'not known')}; {GRAPHS.get(graph, 'not known')}"


def policy(finding: Finding) -> str:
    """A reading of TensorFlow's SECURITY.md. It says nothing of exploitability, which fuzzcrash does not test."""
    trigger, graph = finding.reach.get("trigger"), finding.reach.get("graph")
    if finding.kind in ("hang", "oom"):
        return "not a vulnerability: resource exhaustion is out of scope"
    if finding.kind == "mismatch":
        leak = "a leak if a benign production model shows this output to someone it does not trust"
        return leak if finding.category == "uninitialised" else "an ordinary bug: a wrong answer"
    if _SAFE_PARSERS.search(finding.op or "") and trigger in ("values", None):
        return "likely a vulnerability: this parser is promised to be safe on untrusted data"
    if finding.category not in MEMORY_ERRORS:
        return "an ordinary bug: no memory error was seen"
    if not finding.reach or trigger == "unknown":
        return "a vulnerability if a benign production model can reach it, which is not known"
    if trigger == "attribute":
        return "likely out of scope: it needs a crafted model, and models count as code"
    if graph == "eager":
        return "likely out of scope: it was reached only from eager code, and not inside a model's graph"
    return "a vulnerability if a benign production model passes untrusted data to this input"
