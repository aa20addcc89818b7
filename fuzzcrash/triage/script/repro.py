"""The standalone script of a finding: a header that says what happens, and the rendered case."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from fuzzcrash.case import expressions, render
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import gradient
from fuzzcrash.harness.supervise import IN_A_CHILD
from fuzzcrash.harness.tf.packages import WRAPPER_MAKER
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.sandbox.models import model_source
from fuzzcrash.triage.finding.departures import changed_arguments
from fuzzcrash.triage.finding.finding import NO_DEVICE_CODE, Comparison, Differs, Expected, Finding, Proof
from fuzzcrash.triage.script import privacy, requests
from fuzzcrash.triage.script.proof_script import Treatment, treatment

# Unlike `replay`, this needs only the script, which is all that a report carries.
_UNDER_GUARD_PAGES = "fuzzcrash import THIS_FILE"
_LONGEST_MEND = 200
_NO_TREATMENT = Treatment()


def mend(finding: Finding) -> dict[str, str | None]:
    """The arguments with which its script returns, as expressions. None stands for one that is to be left out."""
    case, mended = finding.repro.script_case, finding.diagnosis.mended
    changes = changed_arguments(case, mended) if case and mended and finding.diagnosis.cause else {}
    return {name: None if value is None else render.expression(value) for name, value in changes.items()}


def mend_in_words(finding: Finding) -> str:
    return ", ".join(f"{name}={text}" if text else f"no {name}" for name, text in mend(finding).items())


def cause_lines(finding: Finding) -> list[str]:
    cause, words = finding.diagnosis.cause, mend_in_words(finding)
    is_short = 0 < len(words) <= _LONGEST_MEND
    return [cause.line, *([f"It returns with {words}"] if is_short else [])] if cause else []


def header(finding: Finding) -> list[str]:
    comparison, proof = finding.diagnosis.comparison, finding.repro.proof
    other = f" against {comparison.other}" if comparison and comparison.other else ""
    lines = list(filter(None, [privacy.notice(privacy.of_its_script(finding))]))
    lines += [finding.diagnosis.title, f"TensorFlow {finding.tensorflow}{other}, {finding.environment.device.upper()}"]
    lines += cause_lines(finding)
    lines += [NO_DEVICE_CODE] if finding.diagnosis.dry else []
    lines += [f"It fails {where}."] if (where := finding.place_in_the_model()) else []
    lines += filter(None, [requests.shapes_in_words(finding)])
    lines += (
        ["Run it in a folder that holds the files and modules which it names."] if finding.environment.folders else []
    )
    lines += (
        ["What dies is a process that it starts, so it may itself exit with 0."]
        if IN_A_CHILD.decode().strip() in finding.diagnosis.log
        else []
    )
    if proof and proof.case:
        lines += filter(None, [treatment(proof).note])
    elif finding.repro.guard and not proof:
        lines += ["Seen under guard pages. Plain TensorFlow may run on, so see the fault with:"]
        lines += [f"  {_UNDER_GUARD_PAGES}{' --device dry' if finding.needs_gpu else ''}"]
    return lines


def _assertions(comparison: Comparison, side: str) -> list[str]:
    show = f'print("eager:", repr(expected), "{side}:", repr(actual), sep="\\n")'
    if comparison.differs is Differs.ENDING:
        return [show, "assert isinstance(expected, Exception) == isinstance(actual, Exception)"]
    if comparison.differs is Differs.OUTPUTS:
        return [show, "assert len(tf.nest.flatten(expected)) == len(tf.nest.flatten(actual))"]
    output = f"tf.nest.flatten(x, expand_composites=True)[{comparison.output}]"
    lines = [f"expected, actual = (np.asarray({output}) for x in (expected, actual))", show]
    if comparison.differs is Differs.SHAPE:
        return [*lines, "assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)"]
    if comparison.tolerance is None:
        return [*lines, "assert actual.tolist() == expected.tolist()"]
    limits = "rtol={}, atol={}".format(*comparison.tolerance)
    return [*lines, f"np.testing.assert_allclose(actual.tolist(), expected.tolist(), {limits})"]


def _against_a_literal(case: Case, comparison: Comparison, right: Expected) -> str:
    if right.order:
        lines = ["", *(gradient.MODES[mode] for mode in dict.fromkeys(right.order)), gradient.ALONG]
        lines += [f"actual = float({gradient.derivative(right.order, right.moves, comparison.output)})"]
    else:
        lines = [f"actual = np.asarray(tf.nest.flatten(run(*inputs))[0]).reshape(-1).tolist()[{right.element}]"]
    lines += [f"expected = {expressions.constant(right.values[0])}  {render.comment(f'By {right.origin}.')}"]
    limits = "rtol={}, atol={}".format(*(comparison.tolerance or (0, 0)))
    is_exact = type(right.values[0]) is int
    check = "assert actual == expected" if is_exact else f"np.testing.assert_allclose(actual, expected, {limits})"
    return "\n".join([*render.as_function(case), *lines, 'print("expected:", expected, "actual:", actual)', check])


def script(finding: Finding, environment: Environment) -> str:
    case, comparison = finding.case, finding.diagnosis.comparison
    if case is None:
        return "\n".join([*map(render.comment, header(finding)), finding.repro.statements.rstrip(), ""])
    if finding.repro.proof and finding.repro.proof.case:
        return of_a_proof(finding.repro.proof, environment, header(finding))
    if comparison is None or not case.side:
        return standalone(case, environment, header(finding))
    if comparison.expected:
        return standalone(case, environment, header(finding), _against_a_literal(case, comparison, comparison.expected))
    statements = [
        *render.both_sides(case, catching=comparison.differs is Differs.ENDING),
        *_assertions(comparison, case.side),
    ]
    return standalone(case, environment, header(finding), "\n".join(statements))


def without_its_proof(finding: Finding, environment: Environment) -> str:
    """The script of the finding's own case, for a run under fuzzcrash's guard pages."""
    return script(replace(finding, repro=replace(finding.repro, proof=None)), environment)


def of_a_proof(proof: Proof, environment: Environment, header: Iterable[str] = ()) -> str:
    case = proof.case
    assert case
    # On a machine with a GPU, plain TensorFlow would run the op there.
    variables = {} if case.needs_gpu else {"CUDA_VISIBLE_DEVICES": '"-1"'}
    if proof.pinned:
        variables["TF_NUM_INTRAOP_THREADS"] = f'"{case.config.threads}"'
        variables |= {"TF_ONEDNN_USE_SYSTEM_ALLOCATOR": '"1"'} if case.config.onednn else {}
    added = treatment(proof)
    return standalone(case, environment, header, added.statements, added, variables)


def _variables(case: Case) -> dict[str, str]:
    """The environment that a case depends on, with the source of each value."""
    variables = {name: f'"{value}"' for name, value in case.config.variables().items()}
    if case.side == "onednn":
        variables["TF_ENABLE_ONEDNN_OPTS"] = '"0" if "OTHER_SIDE" in os.environ else "1"'
    return variables


def _package_ops(case: Case, environment: Environment) -> Iterator[str]:
    """A package does not export its ops, so the script makes their wrappers."""
    used = {api: environment.package_ops[api] for api in case.apis() if api in environment.package_ops}
    yield from dict.fromkeys(statement for statement, _ in used.values() if statement)
    yield from [WRAPPER_MAKER] * any(wrapper.startswith("op_wrapper(") for _, wrapper in used.values())
    for owner in dict.fromkeys(api.rpartition(".")[0] for api in used):
        yield f"{owner} = types.SimpleNamespace("
        yield from (f"    {api[len(owner) + 1 :]}={text}," for api, (_, text) in used.items() if api.startswith(owner))
        yield ")"


def standalone(
    case: Case,
    environment: Environment,
    header: Iterable[str] = (),
    statements: str = "",
    added: Treatment = _NO_TREATMENT,
    variables: Mapping[str, str] | None = None,
) -> str:
    """A standalone script. It loads only those modules and libraries that it uses and that `environment` has."""
    statements = statements or render.body(case)
    roots = {api.partition(".")[0] for api in case.apis()}
    model = environment.model if case.runs_a_model else None
    roots |= {*environment.libraries, *(name.partition(".")[0] for name in environment.modules)} if model else set()
    setup = [*_package_ops(case, environment), *(model_source.of_a_script(model, case.apis()) if model else ())]
    variables = {**(variables or {}), **_variables(case)}
    imports = {*added.imports, *["os"] * bool(variables), *["types"] * bool(setup)}
    lines = [*map(render.comment, header), *(f"import {name}" for name in sorted(imports))]
    lines += filter(None, [added.before_import])
    if variables:
        lines += ["", *(f'os.environ["{name}"] = {value}' for name, value in variables.items())]
    lines += ["import numpy as np"] if re.search(r"\bnp\.[\w.]+\(", "".join([*setup, statements])) else []
    lines += ["import tensorflow as tf"]
    lines += [f"import {module}" for module in environment.modules if module.partition(".")[0] in roots]
    lines += [""]
    lines += [f"OTHER_PYTHON = {expressions.constant(environment.other_python)}"] if case.side == "python" else []
    for name, path in environment.libraries.items():
        lines += [f"{name} = tf.load_op_library({expressions.constant(path)})"] if name in roots else []
    return "\n".join([*lines, *setup, statements, ""])
