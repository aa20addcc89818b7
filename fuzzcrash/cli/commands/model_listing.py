"""What `list --model` adds to `list`. It reads the model with TensorFlow, so it is imported only when needed."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace

from fuzzcrash.catalog.signatures import read_graphs
from fuzzcrash.cli.commands.target import named_environment, named_limits
from fuzzcrash.report import model_fit
from fuzzcrash.store import findings
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.confirm.confirm import open_examiner


def fits_in_the_model(arguments: Namespace, ids: Iterable[str]) -> dict[str, model_fit.Fit]:
    """For each of these findings whose op the model runs, whether it runs it with the attributes that the bug needs."""
    environment = named_environment(arguments)
    assert environment.model
    with open_examiner(replace(environment, model=None), named_limits(arguments)) as (examiner, catalog):
        graphs = read_graphs(examiner.sandbox, environment.model, load=False)
    nodes, folder = model_fit.nodes_by_op(graphs), Store(arguments.out)
    fits = {id: model_fit.fit(findings.load(folder.path(id)), environment.model, nodes, catalog) for id in ids}
    return {id: fit for id, fit in fits.items() if fit}
