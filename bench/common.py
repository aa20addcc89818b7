"""What several benchmarks need."""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from fuzzcrash.campaign.state import Campaign
from fuzzcrash.case.config import PLAIN, Allocator
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.catalog.skips import skip_reason
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.sandbox.child import Cover, Options
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.crash_log import parse
from fuzzcrash.triage.diagnose.diagnosis import culprit
from fuzzcrash.triage.finding.finding import Finding

BASELINE = Path(__file__).with_name("blind_baseline.py").read_text()
BLIND_SECONDS = 0.45
"""How long the blind baseline stays on one op."""


def tree_cpu(root: psutil.Process | None = None) -> float:
    """Processor seconds of a process, or this one, and all below it, those that have ended included."""
    root, total = root or psutil.Process(), 0.0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
    return total


def blind(sandbox: Sandbox, expression: str, cover: Cover | None = None):
    """Evaluate an expression over the baseline's functions, in a child that has not started the runtime."""
    with contextlib.closing(sandbox.child(PLAIN, Options(sandbox.limits.memory, cover=cover))) as child:
        outcome = child.run([f"{BASELINE}\nimport json\n__answer__ = json.dumps({expression})"], 3600)[0]
    return None if outcome.failed else json.loads(outcome.text)


def simple_ops(sandbox: Sandbox, catalog: Catalog) -> list[str]:
    """The ops that both can call."""
    ops = blind(sandbox, "list(simple_ops())")
    return [op for op in ops if not skip_reason(catalog.get(f"tf.raw_ops.{op}"), sandbox.layers)]


def _place_in_the_binding(finding: Finding) -> str:
    """The function of the Python binding in which a finding's fault lies, or "" if it lies elsewhere."""
    fault = parse(finding.diagnosis.log)
    suspects = culprit(fault), "tensorflow::ConvertToEagerTensorUncached"
    return next((one.function for one in fault.frames if one.function in suspects and "pywrap" in one.library), "")


def ops_of(findings: list[Finding], catalog: Catalog) -> set[str]:
    """The op that was running, and each raw op that hits the same bug.

    A bug in the Python binding of all ops counts once, under its function's name, however many findings it has.
    A size that wraps in the pooling allocator is no op's fault, and does not count.
    """
    ops = set()
    for finding in findings:
        if finding.case and finding.case.config.allocator is Allocator.POOLED:
            continue
        if place := _place_in_the_binding(finding):
            ops.add(place)
        else:
            ops |= {one.op for one in [finding.identity, *map(catalog.get, finding.history.also)] if one and one.op}
    return ops


@contextlib.contextmanager
def fresh_campaign(
    examiner: Examiner, catalog: Catalog, patterns: Sequence[str] = (), **settings
) -> Iterator[Campaign]:
    """A campaign that is ready to run, with no finding and no learnt call. Its folder goes when the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        places = {"out": Path(folder, "crashes"), "corpus": Path(folder, "corpus")}
        with contextlib.closing(Campaign(Settings(patterns, **places, **settings), examiner, catalog)) as campaign:
            yield campaign


def command(*words: str) -> list[str]:
    """The command line of this interpreter's fuzzcrash."""
    return [sys.executable, "-m", "fuzzcrash", *words]


def add_weight_option(parser: argparse.ArgumentParser) -> None:
    def weight(text: str) -> tuple[str, float]:
        name, _, value = text.partition("=")
        if name not in vars(WEIGHTS):
            raise argparse.ArgumentTypeError(f"fuzzcrash/generate/weights.py has no weight {name!r}")
        return name, type(getattr(WEIGHTS, name))(value)

    parser.add_argument("--weight", type=weight, action="append", default=[], metavar="NAME=VALUE")


def set_weights(arguments: argparse.Namespace) -> None:
    """Call this before any lane starts. Lanes are forks, and so inherit the weights."""
    vars(WEIGHTS).update(arguments.weight)
