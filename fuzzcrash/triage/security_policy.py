"""A finding's reach in words, and what TensorFlow's security policy makes of it."""

import re

from fuzzcrash.triage.finding import FailsIn, Finding, Trigger
from fuzzcrash.triage.identity import MEMORY_ERRORS, Category, Kind

TRIGGERS = {
    Trigger.VALUES: "the values of an input: the same call on other values does not fail",
    Trigger.DTYPE: "the shape of an input, or its dtype: with a valid call's dtypes, this shape does not fail",
    Trigger.SHAPE: "the shape of an input: it fails with a valid call's values too",
    Trigger.ATTRIBUTE: "only an attribute: it fails on the inputs of a valid call too",
    Trigger.UNKNOWN: "not known",
}
GRAPHS = {
    FailsIn.BOTH: "in eager mode, and inside a graph too",
    FailsIn.EAGER: "in eager mode only",
    FailsIn.GRAPH: "inside a graph only",
    FailsIn.XLA: "under XLA only",
    FailsIn.UNKNOWN: "in eager mode; not known inside a graph",
}
_SAFE_PARSERS = re.compile(r"Decode(Png|Bmp|Gif|Wav|Raw|PaddedRaw|CSV|ProtoV2)$")


def describe_reach(finding: Finding) -> str:
    reach = finding.diagnosis.reach
    if not reach:
        return "not assessed yet (run `fuzzcrash triage` on it)"
    return f"{TRIGGERS[reach.trigger]}; {GRAPHS[reach.graph]}"


def policy(finding: Finding) -> str:
    """A reading of TensorFlow's SECURITY.md. It says nothing of exploitability, which fuzzcrash does not test."""
    reach = finding.diagnosis.reach
    if finding.identity.kind in (Kind.HANG, Kind.OOM):
        return "not a vulnerability: resource exhaustion is out of scope"
    if finding.identity.kind is Kind.MISMATCH:
        leak = "a leak if a benign production model shows this output to someone it does not trust"
        return leak if finding.identity.category is Category.UNINITIALISED else "an ordinary bug: a wrong answer"
    if _SAFE_PARSERS.search(finding.identity.op or "") and (not reach or reach.trigger is Trigger.VALUES):
        return "likely a vulnerability: this parser is promised to be safe on untrusted data"
    if finding.identity.category not in MEMORY_ERRORS:
        return "an ordinary bug: no memory error was seen"
    if not reach or reach.trigger is Trigger.UNKNOWN:
        return "a vulnerability if a benign production model can reach it, which is not known"
    if reach.trigger is Trigger.ATTRIBUTE:
        return "likely out of scope: it needs a crafted model, and models count as code"
    if reach.graph is FailsIn.EAGER:
        return "likely out of scope: it was reached only from eager code, and not inside a model's graph"
    return "a vulnerability if a benign production model passes untrusted data to this input"
