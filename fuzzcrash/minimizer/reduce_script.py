"""Shrink a kept script by dropping statements. A script is kept whole when no single call of it is at fault."""

import ast
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from fuzzcrash.case.config import RunConfig
from fuzzcrash.minimizer import hardware_rules
from fuzzcrash.minimizer.reading.syntax import editable, tidy
from fuzzcrash.minimizer.recurrence import tries_to_show_a_fix
from fuzzcrash.minimizer.scripts.carry_files import UNPACKER
from fuzzcrash.minimizer.scripts.lift import is_in_a_child
from fuzzcrash.minimizer.scripts.locate_fault import with_its_fault_located
from fuzzcrash.minimizer.scripts.run_script import ONEDNN, for_a_script, in_fork, kept_script
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Category, Kind

# Each new interpreter costs an import of TensorFlow.
_MOST_INTERPRETERS = 12
_MOST_FORKS = 12


def _smaller(source: str) -> Iterator[str]:
    """The script without half of a block, without one statement, or with a statement replaced by its body."""
    try:
        tree = editable(source)
    except SyntaxError:
        return  # The target's Python is newer than ours.
    whole = {node for one in tree.body if getattr(one, "name", "") == UNPACKER for node in ast.walk(one)}
    for node in [node for node in ast.walk(tree) if node not in whole]:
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


def _still_stands_alone(old: str, new: str) -> bool:
    """Whether a step keeps the imports of `tf` and `np` and the oneDNN setting, whose loss a fork would not notice."""
    lost = [name for name in ("tf", "np") if f" as {name}" in old and f" as {name}" not in new]
    return (ONEDNN in old) == (ONEDNN in new) and not any(re.search(rf"\b{name}\b", new) for name in lost)


def _reduced(source: str, holds: Callable[[str], bool], most_tries: float = math.inf) -> str:
    tried: set[str] = set()
    while True:
        for candidate in _smaller(source):
            if len(candidate) < len(source) and candidate not in tried and _still_stands_alone(source, candidate):
                if len(tried) >= most_tries:
                    return source
                tried.add(candidate)
                if holds(candidate):
                    source = candidate
                    break
        else:
            return source


def reduce_script(finding: Finding, examiner: Examiner) -> Finding | None:
    """The finding with its smallest script, or None if that fails too seldom to be reduced."""
    if finding.identity.category is Category.ABI_MISMATCH:
        return replace(finding, repro=replace(finding.repro, minimized=True))
    sandbox = examiner.sandbox if finding.identity.kind is Kind.HANG else for_a_script(examiner)
    source, guard = tidy(finding.repro.statements), finding.repro.guard
    # The crash may be in a process that the script starts, if `import` did not move it into the script's own.
    may_be_in_a_child = is_in_a_child(in_fork(sandbox, kept_script(finding, source), guard))

    def shows(outcome: Outcome) -> bool:
        if is_in_a_child(outcome) and not may_be_in_a_child:
            return False  # Such a script would exit with 0.
        if not hardware_rules.is_as_trustworthy(outcome, finding):
            return False
        return outcome.failed and finding.identity.is_same(diagnose(outcome, None, examiner.ops).identity)

    def holds_in_a_fork(candidate: str) -> bool:
        tries = min(tries_to_show_a_fix(finding), _MOST_FORKS)
        return any(shows(in_fork(sandbox, kept_script(finding, candidate), guard)) for _ in range(tries))

    def holds_in_an_interpreter(candidate: str) -> bool:
        return shows(sandbox.interpreter(kept_script(finding, candidate), RunConfig(guard=guard)))

    if holds_in_a_fork(source):
        source = _reduced(source, holds_in_a_fork)
    elif holds_in_an_interpreter(source):
        source = _reduced(source, holds_in_an_interpreter, _MOST_INTERPRETERS)
    else:
        return None
    original = finding.repro.original_statements or finding.repro.statements
    smaller = replace(finding.repro, statements=source, original_statements=original, minimized=True)
    return with_its_fault_located(replace(finding, repro=smaller), examiner)
