"""Families: the findings that one fix would close, or the same fix in each of several kernels."""

import hashlib
import re

from fuzzcrash.triage.finding.causes import CauseKind
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Category, Kind, Severity

NAME = re.compile(r"family_[0-9a-f]{8}")
_OF_ANY_SORT = (Category.ABORT, Category.EXIT)
"""These classes say too little of the fault to relate two kernels."""
_SHAPES = "a shape that is not checked"
_MISTAKES = {
    CauseKind.DTYPE: "a dtype that is not checked",
    CauseKind.RANK: _SHAPES,
    CauseKind.SIZE: _SHAPES,
    CauseKind.EMPTY: _SHAPES,
    CauseKind.HUGE: "a huge size or number",
    CauseKind.NEGATIVE: "a negative number",
    CauseKind.ZERO: "a zero",
    CauseKind.NON_FINITE: "a NaN or an infinity",
    CauseKind.VALUE: "a value that is not checked",
    CauseKind.NESTING: "a deeply nested list",
    CauseKind.ORIGIN: "the result of another kind of op",
    CauseKind.NOTHING: "valid arguments",
    CauseKind.PASS: "a pass of the compiler",
    CauseKind.OPS: "several ops together",
}
# What follows the condition is a message, which may hold values.
_CONDITION = re.compile(r"(Check failed: .*? (?:[<>=!]=|[<>]) \S+|.* is OK)?")


def mistake(finding: Finding) -> str:
    """A finding's cause in the words that its whole family shares, or ""."""
    return _MISTAKES[finding.diagnosis.cause.kind] if finding.diagnosis.cause else ""


def _key(finding: Finding) -> tuple[str, ...]:
    """What the members of a family share: the fault, the mistake in the input, and what relates their kernels."""
    identity, diagnosis, cause = finding.identity, finding.diagnosis, mistake(finding)
    file = diagnosis.source or identity.op or identity.api
    if identity.category is Category.FAILED_CHECK:
        # Kernels that fail one CHECK call one helper in the same wrong way.
        found = _CONDITION.match(identity.condition)
        # A size that overflows fails whichever of a helper's checks comes first.
        overflows = diagnosis.cause and diagnosis.cause.kind is CauseKind.HUGE
        condition = "" if overflows else (found and found[0]) or identity.condition
        return identity.category, diagnosis.site.partition(":")[0], condition, cause
    if identity.kind is Kind.OOM and identity.severity is Severity.NONE:
        return (identity.category,)
    if identity.kind is Kind.MISMATCH:
        # An op and its Python names compute one answer, so their wrong answers on one side go together.
        name = re.sub(r"_|v\d$", "", (identity.op or identity.api).rpartition(".")[2].lower())
        if diagnosis.cause:  # Only a program's mismatch has one.
            return identity.signature.difference, identity.signature.side, diagnosis.cause.argument, name
        return identity.category, identity.signature.side, name
    if not cause:
        return str(identity.signature), "memory" if identity.category in MEMORY_ERRORS else ""
    if identity.category in MEMORY_ERRORS:
        return "memory", cause, file
    return identity.category, cause, file if identity.category in _OF_ANY_SORT else ""


def family(finding: Finding) -> str:
    """The name of a finding's family. It depends on that finding alone, and changes when its cause is found."""
    apart = finding.environment.model_hash, finding.needs_gpu, [*finding.environment.modules[:1]]
    return f"family_{hashlib.sha256(ascii((list(map(str, _key(finding))), apart)).encode()).hexdigest()[:8]}"
