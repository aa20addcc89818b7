"""From parsed arguments to the target that they name."""

import contextlib
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fuzzcrash.case.model import Mode
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.report.views import View
from fuzzcrash.sandbox import gpus
from fuzzcrash.sandbox.environment import Environment, probe
from fuzzcrash.sandbox.runner import Limits
from fuzzcrash.triage.confirm import Examiner, open_examiner


def named_environment(arguments: Namespace, python: str | None = None) -> Environment:
    other = getattr(arguments, "compare", {}).get("python", "")
    return probe(python or arguments.python, arguments.module, arguments.op_library, other)


def named_gpu_options(arguments: Namespace) -> gpus.GpuOptions:
    return gpus.GpuOptions(arguments.device, arguments.gpu_memory, arguments.share_gpus)


def named_limits(arguments: Namespace) -> Limits:
    return Limits(arguments.timeout, arguments.memory)


@contextlib.contextmanager
def open_target(
    arguments: Namespace, environment: Environment | None = None, views: Iterable[View] = ()
) -> Iterator[tuple[Examiner, Catalog]]:
    """The target, with a GPU if the command line or one of the findings needs it and the machine has one."""
    needed = arguments.device == "gpu" or "gpu" in getattr(arguments, "compare", {})
    with open_examiner(environment or named_environment(arguments), named_limits(arguments)) as (examiner, catalog):
        if not (needed or any(view.finding.needs_gpu for view in views)):
            yield examiner, catalog
            return
        with gpus.open_gpus(examiner.sandbox, named_gpu_options(arguments), Mode.XLA in catalog.modes, 1) as (
            sandbox,
            _,
        ):
            if needed:
                sandbox.require_gpu()
            yield replace(examiner, sandbox=sandbox), catalog
