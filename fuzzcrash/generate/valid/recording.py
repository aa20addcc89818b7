"""Run code under the harness's recorder, and turn the calls that it noted into cases."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuzzcrash.case import codec
from fuzzcrash.case.config import PLAIN
from fuzzcrash.case.model import Call, Case, Ref
from fuzzcrash.case.traits import returns_dataset
from fuzzcrash.sandbox.child import Options
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.sandbox.runner import Sandbox


def _needs(data: Any) -> Iterator[int]:
    if isinstance(data, dict) and "result" in data:
        yield data["result"][0]
    elif isinstance(data, list | dict):
        for item in data if isinstance(data, list) else data.get("tuple", ()):
            yield from _needs(item)


def _renumbered(data: Any, order: list[int]) -> Any:
    if isinstance(data, list):
        return [_renumbered(item, order) for item in data]
    if isinstance(data, dict) and "result" in data:
        return {"result": [order.index(data["result"][0]), data["result"][1]]}
    return {"tuple": _renumbered(data["tuple"], order)} if isinstance(data, dict) and "tuple" in data else data


@dataclass
class Recording:
    """The calls that a recorded process has made, by their numbers, and how that process ended."""

    outcome: Outcome
    calls: dict[int, dict[str, Any]] = field(default_factory=dict)
    raised: set[int] = field(default_factory=set)
    unknown_ops: set[str] = field(default_factory=set)
    """The ops that ran and are not targets."""
    tests: list[str] = field(default_factory=list)
    """The tests that have started, if the recorded code is a test suite."""
    running: str = ""
    """The test that had not finished when the process ended."""
    out_of_time: bool = False
    is_full: bool = False
    """Whether later calls were too many to note."""

    def _closure(self, numbers: set[int]) -> set[int]:
        """These calls, and all whose results they need."""
        waiting = list(numbers)
        while waiting:
            needed = set(_needs(self.calls.get(waiting.pop(), {}).get("args"))) - numbers
            numbers |= needed
            waiting += needed
        return numbers

    def case(self, number: int, with_users: bool = False) -> Case | None:
        """One call, with the calls that made its handles. None if it has an argument that a case cannot hold.

        `with_users` adds the earlier calls that used those handles, and so may have changed them.
        """
        wanted = self._closure({number})
        if with_users and len(wanted) > 1:
            earlier = (other for other in self.calls if other < number and other not in self.raised)
            wanted = self._closure(wanted | {n for n in earlier if wanted & set(_needs(self.calls[n]["args"]))})
        order = sorted(wanted)
        try:
            case = codec.decode(
                {"calls": [self.calls[n] | {"args": _renumbered(self.calls[n]["args"], order)} for n in order]}
            )
        except (KeyError, ValueError):
            return None
        if returns_dataset(case.calls[-1]):
            return case.with_calls([*case.calls, Call("iterate", (("self", Ref(len(case.calls) - 1)),))])
        return case


def record(sandbox: Sandbox, sources: Sequence[str], examples: bool = False, gradients: bool = False) -> Recording:
    """Run sources in one fresh fork."""
    environment = sandbox.environment
    libraries = ", ".join(f"{name!r}: {name}" for name in environment.libraries)
    program = f"""from fuzzcrash_harness.tf.record import Recorder
recorder = Recorder(note, {list(environment.modules)!r}, {{{libraries}}})
recorder.gradients = {gradients}
recorder.run({list(sources)!r}, globals(), {examples})"""
    options = Options(sandbox.limits.memory, direct=examples)
    with contextlib.closing(sandbox.child(PLAIN, options)) as child:
        outcome = child.run([program], sandbox.limits.timeout, cpu_clock=examples)[0]
    return read_notes(outcome, child.notes)


def read_notes(outcome: Outcome, notes: Sequence[bytes]) -> Recording:
    recording = Recording(outcome)
    for note in notes:
        with contextlib.suppress(ValueError):  # Two processes of one script may have written at once.
            entry = json.loads(note)
            if "raised" in entry:
                recording.raised.add(entry["raised"])
            elif "unknown" in entry:
                recording.unknown_ops.add(entry["unknown"])
            elif "test" in entry:
                recording.running = entry["test"]
                recording.tests += filter(None, [entry["test"]])
            elif "out_of_time" in entry:
                recording.out_of_time = True
            elif "full" in entry:
                recording.is_full = True
            else:
                recording.calls[entry["id"]] = entry
    return recording
