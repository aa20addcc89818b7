"""Find by experiment which call of a kept script is running when it dies, and which files it needs."""

import ast
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fuzzcrash.case.config import RunConfig
from fuzzcrash.harness.fix_rule import last_note
from fuzzcrash.harness.protocol import OWN_FILE
from fuzzcrash.minimizer.reading.syntax import error_in, parse, tidy
from fuzzcrash.minimizer.scripts.carry_files import named_entries
from fuzzcrash.minimizer.scripts.marking import Marked, Place, code_of, places_with, with_marks
from fuzzcrash.minimizer.scripts.run_script import for_a_script, in_fork, kept_script
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Finding

_FRAME = re.compile(rf'^  File "[^"\n]*{re.escape(OWN_FILE)}", line (\d{{1,9}}) in ', re.MULTILINE)
_ANY_FRAME = re.compile(r'^  File "([^"\n]*)", line (\d{1,9}) in ', re.MULTILINE)
_INSTALLED = re.compile(r"-packages/|/lib/python3|/__autograph_generated_")
_TRIES_IF_FLAKY = 4
# These look at the frame that calls them, which would be that of a mark.
_NOT_TO_MARK = ("super", "locals", "globals", "vars", "eval", "exec", "dir")


def _frame_of_death(log: str) -> re.Match[str] | None:
    """The script's innermost frame in the Python stack of the thread that died, or else in that of any."""
    stacks = log.partition("Fatal Python error")[2]
    return _FRAME.search(stacks.partition("Current thread")[2]) or _FRAME.search(stacks)


def _line_in_a_helper(frame: re.Match[str]) -> str:
    """The line at which a module of the user's called an installed package, such as "app.py:5", or "" if none did."""
    inner = _ANY_FRAME.findall(frame.string[: frame.start()].rpartition("most recent call first")[2])
    is_in_a_package = False
    for path, line in inner:
        if is_in_a_package and os.path.isabs(path) and not _INSTALLED.search(path):
            return f"{os.path.basename(path)}:{line}"
        is_in_a_package |= "-packages/" in path
    return ""


def _suspects(tree: ast.Module, line: int) -> Iterator[list[Place]]:
    """Yield the calls on a line of a tidy script, and then its statement, as an operator may fail with no call."""
    here = [node for node in ast.walk(tree) if isinstance(node, Place) and node.lineno == line]
    quoted = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in ast.walk(node)}
    calls: list[Place] = [
        node
        for node in here
        if isinstance(node, ast.Call) and node not in quoted and ast.unparse(node.func) not in _NOT_TO_MARK
    ]
    statements: list[Place] = [
        node for node in here if isinstance(node, ast.stmt) and not getattr(node, "decorator_list", None)
    ]
    yield from filter(None, [calls, statements[:1]])


def needed_files(source: str, folders: Sequence[str]) -> list[str]:
    """What a script names that exists now, outside the script: in its folders, or at an absolute path."""
    texts = [node.value for node in ast.walk(parse(source)) if isinstance(node, ast.Constant)]
    paths = {os.fsdecode(text) for text in texts if isinstance(text, str | bytes)}
    paths = {path for path in paths if path.strip("./")}
    found = {path for path in paths for folder in folders if os.path.exists(os.path.join(folder, path))}
    found |= {path for path in paths if os.path.isabs(path) and os.path.exists(path)}
    return sorted(found | named_entries(source, folders))


def _located(finding: Finding, run: Callable[[str], Outcome]) -> Finding | None:
    source = tidy(finding.repro.statements)

    def death_of(text: str) -> str:
        outcomes = (run(text) for _ in range(_TRIES_IF_FLAKY if finding.repro.flaky else 1))
        return next((outcome.text for outcome in outcomes if outcome.failed), "")

    if not (log := death_of(source)):
        return None
    if not (frame := _frame_of_death(log)):
        return finding
    tree = parse(source)
    for places in _suspects(tree, int(frame[1])):
        numbered = with_marks(source, {place: f"number={number}" for number, place in enumerate(places)})
        word, rest = last_note(death_of(Marked(numbered).runnable()))
        if word == "entered" and (counts := re.fullmatch(r"(\d{1,9}) (\d{1,9})", rest)) and places[int(counts[1]) :]:
            place, known = places[int(counts[1])], finding.repro
            # A loop around a memory error only waits for its damage to show, so a fix would refuse the first pass.
            passes = 0 if finding.is_memory_error or known.flaky else int(counts[2]) - 1
            known = replace(
                known,
                fault_code=code_of(place),
                fault_occurrence=places_with(code_of(place), tree).index(place),
                fault_passes=passes,
                fault_within=_line_in_a_helper(frame),
                needed_files=needed_files(source, finding.environment.folders),
            )
            return replace(finding, repro=known)
    return finding


def with_its_fault_located(finding: Finding, examiner: Examiner) -> Finding:
    """A kept script's finding with the place of its fault, where the script fails here and its stack shows one."""
    finding = replace(finding, repro=replace(finding.repro, fault_code=""))
    if error_in(finding.repro.statements):
        return finding
    sandbox, guard = for_a_script(examiner), finding.repro.guard
    return (
        _located(finding, lambda source: in_fork(sandbox, kept_script(finding, source), guard))
        or _located(finding, lambda source: sandbox.interpreter(kept_script(finding, source), RunConfig(guard=guard)))
        or finding
    )
