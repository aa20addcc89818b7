"""How a fault is reached, found by experiment."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fuzzcrash.case import render
from fuzzcrash.case.config import Device, Mode
from fuzzcrash.case.model import Call, Case, Ref, Tensor, Value, walk
from fuzzcrash.case.sides import runs_under_xla, side_named
from fuzzcrash.case.slots import fill, slots
from fuzzcrash.case.traits import in_form, in_mode
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding import subjects
from fuzzcrash.triage.finding.causes import FailsIn, Reach, Trigger
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Kind


def _is_input(value: Value) -> bool:
    return any(isinstance(part, Tensor | Ref) for part in walk(value))


def _with_attributes_of(case: Case, valid: Case) -> Case:
    """A valid call's inputs, with the failing call's other arguments."""
    call, failing = valid.calls[valid.main], case.calls[case.main]
    args = [arg for arg in call.args if _is_input(arg[1])]
    args += [arg for arg in failing.args if not _is_input(arg[1]) and arg[0] not in dict(args)]
    grafted = valid.with_call(valid.main, Call(call.api, tuple(args), call.void))
    return replace(in_mode(grafted, case.config.mode), side=case.side).configured(
        onednn=case.config.onednn, guard=case.config.guard, device=case.config.device
    )


def _each_tensor(case: Case, change: Callable[[str, Tensor], Tensor]) -> Case:
    for slot in slots(case):
        if isinstance(slot.value, Tensor):
            case = fill(case, slot, change(slot.name, slot.value))
    return case


def _trigger(case: Case, valid: Sequence[Case], fails: Callable[[Case], bool]) -> Trigger:
    if not any(isinstance(slot.value, Tensor) for slot in slots(case)):
        return Trigger.ATTRIBUTE
    if any(fails(_with_attributes_of(case, example)) for example in valid[:3]):
        return Trigger.ATTRIBUTE
    usual = {
        slot.name: slot.value for example in valid[:1] for slot in slots(example) if isinstance(slot.value, Tensor)
    }
    tamed = _each_tensor(case, lambda name, t: t.change(values=usual[name].values if name in usual else [1]))
    if not fails(tamed):
        return Trigger.VALUES
    mixed = _each_tensor(case, lambda name, t: t.change(dtype=usual.get(name, t).dtype))
    if not fails(mixed):
        return Trigger.DTYPE
    return Trigger.SHAPE if valid else Trigger.UNKNOWN


def _in_a_graph(case: Case, examiner: Examiner, fails: Callable[[Case], bool]) -> FailsIn:
    """Whether an eager failure shows in a graph too. Shape inference may refuse it, so unknown shapes are tried too."""
    unshaped = in_form(case, "unshaped", ("tensor", "numpy"))
    ways = [case, unshaped, in_form(unshaped, "unshaped", ("list",))]
    if any(map(fails, ways)):
        return FailsIn.BOTH
    outcome = examiner.run(case, render.body(ways[-1]))
    return FailsIn.UNKNOWN if outcome.text.startswith(("ValueError", "TypeError")) or outcome.failed else FailsIn.EAGER


def assess(finding: Finding, examiner: Examiner, valid: Sequence[Case]) -> Reach:
    """What triggers a crash, and in which modes. `valid` holds accepted calls of the finding's API."""
    case = finding.case
    if case is None or finding.identity.kind is not Kind.CRASH:
        return Reach()

    def fails(other: Case) -> bool:
        seen = None if other == case else examiner.observe(other)
        return other == case or bool(seen and finding.identity.is_same(seen.identity))

    if known := subjects.of_case(case).fails_in(finding):
        graph = known
    elif case.side and side_named(case.side).device is Device.CPU:
        graph = FailsIn.XLA if runs_under_xla(case) else FailsIn.GRAPH
    elif case.is_program:
        graph = FailsIn.UNKNOWN
    elif case.config.mode != Mode.EAGER:
        graph = (
            FailsIn.XLA
            if case.config.mode == Mode.XLA
            else FailsIn.BOTH
            if fails(case.configured(mode=Mode.EAGER))
            else FailsIn.GRAPH
        )
    elif case.calls[-1].api in ("iterate", "predict"):
        graph = FailsIn.UNKNOWN if case.calls[-1].api == "iterate" else FailsIn.GRAPH
    else:
        graph = _in_a_graph(
            replace(in_mode(case, Mode.GRAPH), side="").configured(device=finding.environment.device), examiner, fails
        )
    return Reach(_trigger(case, valid, fails), graph)
