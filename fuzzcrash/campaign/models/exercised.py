"""Which nodes of each of a model's signatures a campaign has run on something, and which one it never got past."""

import contextlib
import json
import re
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fuzzcrash.case.config import RunConfig
from fuzzcrash.case.model import Case
from fuzzcrash.errors import SandboxLost
from fuzzcrash.generate.models import model_inputs
from fuzzcrash.generate.target_state import TargetState
from fuzzcrash.sandbox.child import Options
from fuzzcrash.sandbox.models.model import Entry, Format, Node
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.sandbox.server import LONGEST_IMPORT
from fuzzcrash.triage.confirm.model_fault import inputs_to_step, prepared_to_step

_SECONDS_OF_A_SIGNATURE = 20.0
_MOST_DEATHS = 3
_LITE_ERROR = re.compile(r"Node number (\d+) \(.*?\) failed to (prepare|invoke)")


@dataclass(frozen=True)
class Exercised:
    total: int
    """The nodes that carry the values of an input towards an output."""
    ran: int | None
    """Those of them that returned on a non-empty input. None where that could not be told."""
    blocker: Node | None = None
    """The first of the others. One that has raised goes before one that was only never reached."""

    def document(self) -> dict[str, Any]:
        first = self.blocker and {"node": self.blocker.name, "op": self.blocker.op}
        return {"nodes": self.total, "nodes_ran": self.ran, "first_not_passed": first}

    def __str__(self) -> str:
        if self.ran is None:
            return f"which of its {self.total:,} nodes ran is not known"
        words = f"{self.ran:,} of {self.total:,} nodes ran on a non-empty input"
        return f"{words}; {self.blocker.name} ({self.blocker.op}) was never passed" if self.blocker else words


class _Trace(NamedTuple):
    """What one case does in a graph. Nodes go by their paths."""

    case: Case
    has_ended: bool
    raised: list[str]
    passed: dict[str, list[int]]
    """The nodes that returned, with the positions of their inputs that were not empty."""


def _stepped(sandbox: Sandbox, entry: Entry, cases: list[Case]) -> Generator[_Trace, None, None]:
    """Run the cases one node at a time. The time is bounded, so some may be left."""
    assert sandbox.environment.model
    source = "from fuzzcrash_harness.tf.models import model_steps\n"
    source += f"share(model_steps=model_steps, prepared={prepared_to_step(sandbox.environment.model, entry)})"
    waiting, deadline = cases[::-1], None
    for _ in range(_MOST_DEATHS):
        with contextlib.closing(sandbox.child(RunConfig(onednn=False), Options(2 * sandbox.limits.memory))) as child:
            child.run([source], LONGEST_IMPORT)
            deadline = deadline or time.monotonic() + _SECONDS_OF_A_SIGNATURE
            while waiting and child.alive and time.monotonic() < deadline:
                inputs = inputs_to_step(case := waiting.pop(), entry)
                (outcome,) = child.run(
                    [f"__answer__ = model_steps.nodes_passed(prepared, {inputs})"], _SECONDS_OF_A_SIGNATURE
                )
                if outcome.ending is Ending.RETURNED:
                    yield _Trace(case, *json.loads(outcome.text))
        if not waiting or time.monotonic() > deadline:
            return


def _of_a_lite_model(entry: Entry, accepted: list[Case], known: TargetState) -> Iterator[_Trace]:
    """Its nodes run in the order of their numbers, once all have been prepared, and an error names its node."""
    for case in accepted:
        yield _Trace(case, True, [], {node.path: list(node.data) for node in entry.nodes})
    for seed in known.error_seeds.values():
        if failed := _LITE_ERROR.search(seed.error):
            earlier = [node for node in entry.nodes if int(node.path) < int(failed[1]) and failed[2] == "invoke"]
            yield _Trace(seed.case, False, [failed[1]], {node.path: list(node.data) for node in earlier})


def _count(entry: Entry, traces: Iterator[_Trace], is_accepted: bool) -> Exercised:
    left, ran = [node for node in entry.nodes if node.data], 0
    raised, has_ended = set[str](), False
    for trace in traces:
        empty, before = model_inputs.empty_inputs(trace.case, entry), len(left)
        filled = {path: set(positions) for path, positions in trace.passed.items()}
        left = [x for x in left if empty.intersection(x.inputs) or not filled.get(x.path, set()).intersection(x.data)]
        ran, has_ended = ran + before - len(left), has_ended or trace.has_ended
        raised.update(trace.raised)
        if all(node.is_optional for node in left):
            break
    left = [node for node in left if not node.is_optional]
    # The runtime may take a call that cannot be followed node by node, as none through a loop of TensorFlow 1 can.
    if is_accepted and ((left and not has_ended) or any(node.op == "Enter" for node in entry.nodes)):
        return Exercised(ran + len(left), None)
    # An assertion is not counted, but it may be what stops every call.
    stoppers = (node for node in entry.nodes if node.path in raised and (node in left or node.op == "Assert"))
    return Exercised(ran + len(left), ran, next(stoppers, left[0]) if left else None)


def measure(sandbox: Sandbox, entry: Entry, known: TargetState) -> Exercised:
    """Follow the calls that the search has kept: those that were accepted, and one for each kind of error."""
    accepted = [*(known.valid if known.proven else ()), *known.accepted_broken]
    model = sandbox.environment.model
    if model and model.format is Format.LITE:
        return _count(entry, _of_a_lite_model(entry, accepted, known), bool(accepted))
    refused = (seed.case for seed in known.error_seeds.values())
    cases = list(dict.fromkeys([*accepted[:2], *known.coverage_seeds, *accepted, *refused]))
    traces = _stepped(sandbox.serving(), entry, cases)
    with contextlib.suppress(SandboxLost), contextlib.closing(traces):
        return _count(entry, traces if cases else iter(()), bool(accepted))
    return Exercised(sum(bool(node.data) for node in entry.nodes), None)
