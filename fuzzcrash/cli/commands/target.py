"""From parsed arguments to the target that they name."""

import contextlib
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fuzzcrash.case.model import Mode
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.catalog.signatures import read_graphs
from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.report.views import View
from fuzzcrash.sandbox import gpus
from fuzzcrash.sandbox.dry import open_dry
from fuzzcrash.sandbox.environment import Environment, probe
from fuzzcrash.sandbox.model import find_model
from fuzzcrash.sandbox.runner import Limits
from fuzzcrash.store import findings
from fuzzcrash.store.findings import Store
from fuzzcrash.triage import model_fit
from fuzzcrash.triage.confirm import Examiner, open_examiner


def named_environment(arguments: Namespace, python: str | None = None) -> Environment:
    other = getattr(arguments, "compare", {}).get("python", "")
    examples = getattr(arguments, "example", [])
    if examples and not arguments.model:
        raise FuzzcrashError("--example gives the inputs of a model. Name that with --model.")
    model = find_model(arguments.model, examples, arguments.unsafe_lambdas) if arguments.model else None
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
        target = open_examiner(environment or named_environment(arguments), named_limits(arguments))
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
