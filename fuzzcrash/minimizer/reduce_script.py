"""Findings that stay scripts, because no single call is at fault: run one, and reduce it by statements."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from fuzzcrash.errors import DoesNotFail, FuzzcrashError
from fuzzcrash.minimizer.read_script import parse
from fuzzcrash.triage.confirm import Examiner
from fuzzcrash.triage.diagnosis import Observation, diagnose
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import Category

_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"


def wants_onednn(source: str) -> bool:
    """A fork has imported TensorFlow already, so a script's own setting must choose the server."""
    return not re.search(rf"{_ONEDNN}\W+0", source)


def observe_script(examiner: Examiner, source: str, guard: str) -> Observation | None:
    outcome = examiner.sandbox.fork([source], wants_onednn(source), guard)[0]
    return diagnose(outcome, None, examiner.ops) if outcome.failed else None


def _smaller(source: str) -> Iterator[str]:
    """The script without half of a block, without one statement, or with a statement replaced by its body."""
    tree = parse(source)
    for node in list(ast.walk(tree)):
        for name in "body", "orelse", "finalbody":
            block = getattr(node, name, None)
            if not isinstance(block, list) or not block:
                continue
            options = [block[len(block) // 2 :], block[: len(block) // 2]] if len(block) > 3 else []
            for at in reversed(range(len(block))):
                options += [block[:at] + inner + block[at + 1 :] for inner in ([], getattr(block[at], "body", []))]
            for option in options:
                setattr(node, name, option or ([ast.Pass()] if name == "body" else []))
                yield ast.unparse(tree) + "\n"
            setattr(node, name, block)


def _keeps_what_a_fork_has(old: str, new: str) -> bool:
    """A fork needs neither the imports of `tf` and `np` nor the oneDNN setting, and a new interpreter does."""
    lost = [name for name in ("tf", "np") if f" as {name}" in old and f" as {name}" not in new]
    return (_ONEDNN in old) == (_ONEDNN in new) and not any(re.search(rf"\b{name}\b", new) for name in lost)


def reduce_script(finding: Finding, examiner: Examiner) -> Finding:
    def holds(candidate: str) -> bool:
        seen = observe_script(examiner, candidate, finding.repro.guard)
        return bool(seen and finding.identity.is_same(seen.identity))

    try:
        source = ast.unparse(parse(finding.repro.statements)) + "\n"
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise FuzzcrashError(f"the script in {finding.id} is not Python. Import the script again.") from None
    if finding.identity.category is Category.ABI_MISMATCH:
        return replace(finding, repro=replace(finding.repro, minimized=True))
    if not holds(source):
        raise DoesNotFail(f"{finding.id} does not fail here in the same way. Give the --python that it was found with.")
    tried: set[str] = set()
    while True:
        for candidate in _smaller(source):
            if len(candidate) < len(source) and candidate not in tried and _keeps_what_a_fork_has(source, candidate):
                tried.add(candidate)
                if holds(candidate):
                    source = candidate
                    break
        else:
            original = finding.repro.original_statements or finding.repro.statements
            smaller = replace(finding.repro, statements=source, original_statements=original, minimized=True)
            return replace(finding, repro=smaller)
