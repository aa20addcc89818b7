"""Turn a program that a side gets wrong into a finding, once its script has failed in a fresh process."""

import re
from dataclasses import replace

from fuzzcrash.case import programs
from fuzzcrash.case.model import Case, Const, Type
from fuzzcrash.case.sides import SIDES
from fuzzcrash.compare.comparison import Comparison, Reason, Skipped
from fuzzcrash.compare.confirm_mismatch import fails_its_assertion, finding_of
from fuzzcrash.compare.listing import listing
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.programs import experiments, verdicts
from fuzzcrash.compare.programs.runner import ProgramRunner
from fuzzcrash.triage.finding import compiler_errors
from fuzzcrash.triage.finding.causes import Cause, CauseKind
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Category, Kind, Signature
from fuzzcrash.triage.script import repro

_SAY_NOTHING = (
    "tf.Variable.read_value",
    "tf.raw_ops.ReadVariableOp",
    "tf.identity",
    "tf.raw_ops.Identity",
    programs.SHAPE,
    programs.VARIABLE,
    "call",
)
PLAINEST = {("x", "y"): "AddV2", ("x",): "Neg", ("features",): "Neg", ("input", "axis"): "Sum"}
"""For the parameters that many ops have, the one op that stands for them all in a minimized program."""
_BROADCASTING = (("x", "y"), ("a", "x"), ("x", "q"), ("condition", "t"))
"""The first two parameters of the ops that broadcast their operands."""
_WRONG_ANSWER = "wrong-answer"
"""In a program's signature this stands for wrong values and for a wrong shape, since one fault gives both."""


def _short(api: str) -> str:
    return api.removeprefix("tf.raw_ops.")


def ops_of(case: Case) -> list[str]:
    """The ops that make a program what it is, in the order in which they run. A loop's counter is part of the loop."""
    statements = sorted(programs.statements_of(programs.numbered(case)), key=lambda one: one.number)
    looping = {name for one in statements if one.call.api == programs.LOOP for name in programs.names_in(one.call)}
    counting = {one.number for one in statements if one.number in looping and not any(of.shape for of in one.types)}
    apis = [one.call.api for one in statements if one.number not in counting and one.call.api not in _SAY_NOTHING]
    return list(dict.fromkeys(map(_short, apis or [case.api])))


def telling_ops(case: Case, runner: ProgramRunner) -> list[str]:
    """The ops by which a program's fault is recognised.

    An op that goes wrong on a size that depends on data does so whichever ops that size has come through.
    """
    ops = ops_of(case)
    if any(one.call.get("dynamic_size") == Const(True) for one in programs.statements_of(case)):
        return ["tf.TensorArray", "that grows"]
    if programs.outputs_of(case)[1:] and programs.MASK in ops:
        return [programs.MASK, "in several outputs"]
    ops = [op for op in ops if op != "PlaceholderWithDefault" or programs.MASK not in ops]
    # One of the plainest ops at the end may only show what the op before it has got wrong.
    calls = [one.call for one in programs.body_of(case).statements if _short(one.call.api) in ops]
    last = next((call for call in reversed(calls) if _short(call.api) not in PLAINEST.values()), None)
    if ops[1:] and last and not (last.api == programs.MASK or programs.blocks_in(last)):
        is_sized_by_data = programs.MASK in ops or any(runner.watch(case, traced=True).open_shapes.values())
        operands = tuple(name for name, _ in last.args[:2])
        broadcasts = operands in _BROADCASTING and "MatMul" not in last.api
        ops = [programs.MASK, PLAINEST["x", "y"] if broadcasts else _short(last.api)] if is_sized_by_data else ops
    # The versions of an op share their kernel.
    return sorted({re.sub(r"([Vv]\d|ND)$", "", op) for op in ops})


def with_its_types(case: Case, runner: ProgramRunner) -> Case:
    """The program as it is stored: numbered in order, and with the types that its results now have."""
    case = programs.numbered(case)
    made = sorted(runner.watch(case).first.items(), key=lambda item: item[0].part or 0)

    def types(number: int) -> tuple[Type, ...]:
        return tuple(Type(value.dtype, value.shape) for local, value in made if local.number == number)

    return programs.rewritten(case, lambda one: [replace(one, types=types(one.number))])


def explain(found: Finding, runner: ProgramRunner) -> str:
    """Give a program's finding its cause and the compiler's listing. Returns the pass at fault, or ""."""
    case = found.case
    assert case
    name, needs = experiments.pass_at_fault(case, runner), ", ".join(ops_of(case))
    if name:
        text = f"the pass {name}, on {needs}. The program runs rightly with {runner.compiler.switch.format(name)}"
        found.diagnosis.cause = Cause(CauseKind.PASS, name, text)
    else:
        found.diagnosis.cause = Cause(CauseKind.OPS, "", f"it takes {needs}")
    found.diagnosis.hlo = listing(case, runner.examiner)
    return name


def unexplained(case: Case, mismatch: Mismatch, runner: ProgramRunner) -> Finding:
    """The finding for a mismatch of a program as it stands, which has neither its cause nor its own signature."""
    is_an_error = mismatch.category is Category.INTERNAL_ERROR
    found = finding_of(
        case,
        mismatch._replace(words=compiler_errors.message(mismatch.words)) if is_an_error else mismatch,
        runner.examiner,
    )
    if found.diagnosis.comparison:  # What the last op promises is only a part of what a program does.
        found.diagnosis.comparison = replace(found.diagnosis.comparison, promise="")
    opening = found.diagnosis.title.partition(" in ")[0]
    found.diagnosis.title = f"{opening} in {', '.join(ops_of(case))}: {found.diagnosis.evidence}"
    return found


def confirm_program(case: Case, runner: ProgramRunner) -> Finding | Comparison:
    """The finding of a program, or else why it has none. Raises Died on a crash."""
    case, examiner = with_its_types(case, runner), runner.examiner
    mismatch = verdicts.verdict(case, runner)
    if not isinstance(mismatch, Mismatch):
        return mismatch
    found = unexplained(case, mismatch, runner)
    outcome = examiner.run(case, repro.script(found, examiner.sandbox.environment))
    if not fails_its_assertion(outcome):
        return Skipped(Reason.UNSTEADY)
    found.repro.hits = found.repro.tries = 2
    found.diagnosis.log = f"{mismatch.words if mismatch.place else outcome.text}\n"
    name = explain(found, runner)
    if mismatch.category is Category.INTERNAL_ERROR and not (name or compiler_errors.is_internal(mismatch.words)):
        return Skipped(Reason.REFUSED)
    # One failed check is one fault, whichever ops lead to it.
    place = mismatch.place or " ".join([*telling_ops(case, runner), *([f"({name})"] if name else [])])
    difference = _WRONG_ANSWER if mismatch.category in verdicts.WRONG else mismatch.category
    # A side and its companions share a compiler, and so its errors.
    side = next((name for name, one in SIDES.items() if mismatch.side in one.companions), mismatch.side)
    found.identity = replace(
        found.identity, signature=Signature(Kind.MISMATCH, side=side, difference=difference, place=place)
    )
    return found
