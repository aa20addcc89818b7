"""Where a model fails: its op and its node, the inputs that steer that, and the op's own call."""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuzzcrash.case import render
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case, Tensor
from fuzzcrash.generate.valid.recording import read_notes
from fuzzcrash.sandbox.child import Options
from fuzzcrash.sandbox.models.model import Entry, Format, Model
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.sandbox.runtime import RUNTIMES
from fuzzcrash.triage.diagnose.crash_log import parse
from fuzzcrash.triage.diagnose.diagnosis import Observation, diagnose, fails_alike
from fuzzcrash.triage.finding import titles
from fuzzcrash.triage.finding.finding import Diagnosis, Finding, Reproduction
from fuzzcrash.triage.finding.identity import Category, Kind

_MOST_SKIPPED, _MOST_EXPERIMENTS = 3, 6
_MODES = (Mode.EAGER, Mode.GRAPH, Mode.SESSION)


class Step(NamedTuple):
    """One node of a model that is run a node at a time."""

    number: int
    node: str
    op: str


def prepared_to_step(model: Model, entry: Entry) -> str:
    """An expression for a signature as `harness/tf/models/model_steps.py` takes it."""
    return f"model_steps.prepare(loaded, {model.path!r}, {entry.key!r})"


def inputs_to_step(case: Case, entry: Entry) -> str:
    """An expression for the list of a case's inputs, in the order of its signature."""
    given = dict(case.calls[case.main].args)
    return f"[{', '.join(render.expression(given[one.name]) for one in entry.inputs)}]"


@dataclass(frozen=True)
class Investigation:
    sandbox: Sandbox
    """A sandbox whose children load the model."""
    ops: Mapping[str, str]
    observe: Callable[[Case], Observation | None]
    case: Case
    seen: Observation

    def _step_through(self, skipped: list[int], recorded: int = 0) -> tuple[Outcome, list[bytes]]:
        case, environment = self.case, self.sandbox.environment
        libraries = ", ".join(f"{name!r}: {name}" for name in environment.libraries)
        entry = environment.model and environment.model.entry(case.calls[case.main].api)
        assert environment.model and entry
        prepared, inputs = prepared_to_step(environment.model, entry), inputs_to_step(case, entry)
        recorder = f"record.Recorder(note, [], {{{libraries}}})" if recorded else "None"
        source = "from fuzzcrash_harness.tf.models import model_steps\nfrom fuzzcrash_harness.tf import record\n"
        source += f"model_steps.step_through({prepared}, {inputs}, note, {skipped}, {recorded}, {recorder})"
        with contextlib.closing(self.sandbox.child(case.process, Options(self.sandbox.limits.memory))) as child:
            return child.run([source], self.sandbox.limits.timeout)[0], child.notes

    def _is_alike(self, seen: Observation | None) -> bool:
        # In eager mode, what a kernel throws kills the process in the binding, and the kernel is off the stack by then.
        categories = {self.seen.identity.category, seen and seen.identity.category}
        return categories == {Category.UNCAUGHT_EXCEPTION} or fails_alike(self.seen, seen)

    def _alone(self, skipped: list[int], step: Step) -> Case | None:
        """The call of a step's op as a case of its own, if that fails as the model does."""
        recording = read_notes(*self._step_through(skipped, step.number))
        recorded = recording.case(max(recording.calls)) if recording.calls else None
        forms = [replace(self.case, calls=recorded.calls).configured(mode=mode) for mode in _MODES] if recorded else []
        # What a kernel throws ends in another signal on the caller's thread than on one of a graph's.
        signals = ((form, seen.signal) for form in forms if (seen := self.observe(form)) and self._is_alike(seen))
        first = next(signals, None)
        if first and first[1] != self.seen.signal and not self.seen.identity.signature.is_bad_access:
            first = next((pair for pair in signals if pair[1] == self.seen.signal), first)
        return first[0] if first else None

    def find_the_step(self) -> tuple[Step, Case | None] | None:
        """The step that fails as the model does, with its call. A node that fails in another way is passed over."""
        skipped: list[int] = []
        for _ in range(1 + _MOST_SKIPPED):
            outcome, notes = self._step_through(skipped)
            if outcome.ending is Ending.RETURNED or not notes:
                break
            step = Step(*json.loads(notes[-1]))
            alone = self._alone(skipped, step)
            if alone or (outcome.failed and self._is_alike(diagnose(outcome, self.case, self.ops))):
                return step, alone
            skipped.append(step.number)
        return None

    def find_in_the_stack(self, entry: Entry) -> Step | None:
        """The op of the model that a kernel on the stack is named after. Its node is known if it is the only one."""
        names = (runtime.op_of(frame.function) for frame in self.seen.fault.frames for runtime in RUNTIMES)
        name = next(filter(None, names), "")
        nodes = [node for node in entry.nodes if node.op == name]
        return Step(0, "" if nodes[1:] else nodes[0].name, nodes[0].op) if nodes else None

    def _steers(self, name: str) -> bool:
        """Whether the failure goes once the input holds only zeros, and only ones."""
        call, value = self.case.calls[0], self.case.calls[0].get(name)
        assert isinstance(value, Tensor)
        # Another string would fail to decode, which says nothing of the failure.
        tamed = {value.change(values=[number]) for number in (0, 1) if value.dtype != "string"} - {value}
        runs = (self.observe(self.case.with_call(0, call.put(name, one))) for one in tamed)
        return bool(tamed) and not any(seen and self.seen.identity.is_same(seen.identity) for seen in runs)

    def steering(self, reaching: list[str]) -> list[str]:
        """The inputs in `reaching` whose values decide the failure. There are none if their shapes decide it."""
        return list(filter(self._steers, reaching)) if 1 < len(reaching) <= _MOST_EXPERIMENTS else []

    def explain(self, finding: Finding) -> Finding | None:
        """Fill in the finding's op, node and steering inputs, as far as they can be told.

        Returns the op's own finding, if it has one. That holds all that the op was given, the model's weights included.
        """
        model = self.sandbox.environment.model
        entry = model and model.entry(self.case.calls[0].api)
        if not (model and entry) or self.case.before or len(self.case.calls) > 1 or self.case.config.repeats > 1:
            return None
        found = None if model.format is Format.LITE else self.find_the_step()
        step, alone = found or (self.find_in_the_stack(entry), None)
        diagnosis, reaching = finding.diagnosis, entry.inputs_of(step.node) if step else []
        if finding.identity.kind is Kind.CRASH:
            # With the node unknown, an input is named only by experiment, or as the only one.
            names = reaching or [one.name for one in entry.inputs]
            diagnosis.steered_by = self.steering(names) or (names if reaching or len(names) == 1 else [])
        if step:
            finding.identity, diagnosis.node = replace(finding.identity, op=step.op), step.node
            finding.retitle(titles.of_a_death(finding.identity, diagnosis.signal, diagnosis.evidence))
        if not (alone and (seen := self.observe(alone))):
            return None
        own = Diagnosis(seen.signal, seen.title, seen.evidence, seen.log, seen.fault.site, reach=diagnosis.reach)
        return Finding(seen.identity, own, Reproduction(alone), replace(finding.environment, model=""))


def locate(
    finding: Finding, sandbox: Sandbox, ops: Mapping[str, str], observe: Callable[[Case], Observation | None]
) -> Finding | None:
    """The `Locator` of a model's findings."""
    assert finding.case
    diagnosis = finding.diagnosis
    seen = Observation(finding.identity, diagnosis.signal, diagnosis.evidence, parse(diagnosis.log), "")
    return Investigation(sandbox, ops, observe, finding.case, seen).explain(finding)
