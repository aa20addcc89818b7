"""From parsed arguments to the target that they name."""

import contextlib
import functools
import shutil
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.catalog.signatures import read_graphs
from fuzzcrash.cli import display
from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.generate.valid import seeds
from fuzzcrash.report import model_fit
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.sandbox.environment import Environment, probe
from fuzzcrash.sandbox.gpu import gpus
from fuzzcrash.sandbox.gpu.dry import open_dry
from fuzzcrash.sandbox.install import releases
from fuzzcrash.sandbox.models.model import find_model
from fuzzcrash.sandbox.runner import Limits
from fuzzcrash.store import findings
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.confirm.confirm import Examiner, open_examiner
from fuzzcrash.triage.diagnose.source_file import add_source
from fuzzcrash.triage.explain.cause import SECONDS_FOR_A_CAUSE, find_cause
from fuzzcrash.triage.finding.finding import Finding


def built_python(wanted: str, arguments: Namespace, gpu: bool = False) -> str:
    """The interpreter for what `--tensorflow` takes."""
    may_use_one = arguments.device in ("gpu", "dry") or (arguments.device == "auto" and shutil.which("nvidia-smi"))
    recipe = releases.recipe(wanted, gpu or bool(may_use_one))
    if releases.is_built(recipe):
        return releases.interpreter(recipe)
    with display.activity(f"building an environment for TensorFlow {recipe.version}, once") as tell:
        return releases.interpreter(recipe, tell)


def named_environment(arguments: Namespace, python: str | None = None, gpu: bool = False) -> Environment:
    other = getattr(arguments, "compare", {}).get("python", "")
    examples = getattr(arguments, "example", [])
    if examples and not arguments.model:
        raise FuzzcrashError("--example gives the inputs of a model. Name that with --model.")
    options = arguments.unsafe_lambdas, arguments.declared_shapes, arguments.allow_read
    model = find_model(arguments.model, examples, *options) if arguments.model else None
    if arguments.tensorflow and not python:
        python = built_python(arguments.tensorflow, arguments, gpu)
    return replace(probe(python or arguments.python, arguments.module, arguments.op_library, other), model=model)


def named_gpu_options(arguments: Namespace) -> gpus.GpuOptions:
    return gpus.GpuOptions(arguments.device, arguments.gpu_memory, arguments.share_gpus)


def named_limits(arguments: Namespace) -> Limits:
    return Limits(arguments.timeout, arguments.memory)


@contextlib.contextmanager
def open_target(
    arguments: Namespace, environment: Environment | None = None, views: Iterable[View] = ()
) -> Iterator[tuple[Examiner, Catalog]]:
    """The target, with a GPU if the command line or one of the findings needs it and the machine has one.

    Where it has none, findings of the dry driver get that.
    """
    options, sides = named_gpu_options(arguments), getattr(arguments, "compare", {})
    options.check_sides([side for side in sides if side == "gpu"])
    needed = options.without_the_cpu or "gpu" in sides
    on_a_gpu = [view.finding for view in views if view.finding.needs_gpu]
    with contextlib.ExitStack() as stack:
        target = open_examiner(environment or named_environment(arguments, gpu=bool(on_a_gpu)), named_limits(arguments))
        examiner, catalog = stack.enter_context(target)
        sandbox = examiner.sandbox
        if needed or on_a_gpu:
            sandbox, _ = stack.enter_context(gpus.open_gpus(sandbox, options, Mode.XLA in catalog.modes, 1))
        if needed:
            sandbox.require_gpu()
        elif on_a_gpu and not sandbox.gpu and options.device == "auto" and all(one.diagnosis.dry for one in on_a_gpu):
            try:
                sandbox = stack.enter_context(open_dry(sandbox, options.memory))
            except CannotRun as error:
                sandbox = replace(sandbox, no_gpu=f"{sandbox.no_gpu}, and {error}".rstrip("."))
        yield replace(examiner, sandbox=sandbox, scripts_on_gpu=options.without_the_cpu), catalog


def fits_in_the_model(arguments: Namespace, ids: Iterable[str]) -> dict[str, model_fit.Fit]:
    """For each of these findings that is in an op of the model, whether the model uses the op as it needs."""
    environment = named_environment(arguments)
    assert environment.model
    with open_examiner(replace(environment, model=None), named_limits(arguments)) as (examiner, catalog):
        graphs = read_graphs(examiner.sandbox, environment.model, load=False)
    nodes, folder = model_fit.nodes_by_op(graphs), Store(arguments.out)
    fits = {id: model_fit.fit(findings.load(folder.path(id)), environment.model, nodes, catalog) for id in ids}
    return {id: fit for id, fit in fits.items() if fit}


@functools.lru_cache(1)
def valid_calls(corpus: Path, catalog: Catalog) -> seeds.Corpus:
    return seeds.load([corpus, seeds.shipped_folder()], catalog)


def valid_calls_of(finding: Finding, arguments: Namespace, catalog: Catalog) -> list[Case]:
    case = finding.case
    return list(valid_calls(arguments.corpus, catalog).get(case.calls[case.main].api, [])) if case else []


def explain(finding: Finding, examiner: Examiner, catalog: Catalog, arguments: Namespace) -> None:
    """Give a finding of this target its source, and its cause if it has none."""
    add_source(finding, examiner.sandbox.environment)
    if not finding.diagnosis.cause:
        found = find_cause(finding, examiner, valid_calls_of(finding, arguments, catalog), Budget(SECONDS_FOR_A_CAUSE))
        finding.diagnosis.cause, finding.diagnosis.mended = found[:2] if found else (None, None)
