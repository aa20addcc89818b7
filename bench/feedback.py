"""The blind baseline, and fuzzcrash with each kind of feedback, for equal processor time."""

import argparse
import itertools
import multiprocessing
import signal
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from common import BLIND_SECONDS, add_weight_option, blind, fresh_campaign, ops_of, set_weights, simple_ops, tree_cpu

from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.campaign.state import Campaign
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.native.coverage import open_coverage
from fuzzcrash.report import plot
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.outcome import of_death
from fuzzcrash.triage.confirm.confirm import Examiner, open_examiner
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Kind

WAYS = {"blind": "Blind baseline", "none": "No feedback", "errors": "Error messages", "coverage": "Coverage"}
_LOG = "os.pread(2, 1 << 16, max(0, os.fstat(2).st_size - (1 << 16))).decode(errors='replace')"


@dataclass
class Score:
    cpu: float = 0.0
    calls: int = 0
    accepted: int = 0
    blocks: list[tuple[float, int]] = field(default_factory=lambda: [(0.0, 0)])
    crashing: set[str] = field(default_factory=set)
    memory_errors: set[str] = field(default_factory=set)
    shared: set[str] = field(default_factory=set)
    """The crashing ops that the baseline is given too."""


def run_blind(ops: list[str], seconds: float, seed: int, examiner: Examiner) -> Score:
    """Only its own forks are charged, and each death counts unconfirmed. Both are in its favour."""
    score, each = Score(), min(BLIND_SECONDS, seconds / len(ops))
    with open_coverage(examiner.sandbox) as (coverage, _):
        for turn, op in itertools.takewhile(lambda _: score.cpu < seconds, enumerate(itertools.cycle(ops))):
            work = f"dict(fuzz({op!r}, {each}, '{seed} {turn}'), log={_LOG})"
            if row := blind(examiner.sandbox, work, coverage.cover):
                score.cpu, score.calls = score.cpu + row["cpu"], score.calls + row["calls"]
                score.accepted += row["accepted"]
                score.blocks.append((score.cpu, coverage.reached()))
                if row["died"] not in (None, signal.SIGALRM):
                    seen = diagnose(of_death(-row["died"], row["log"]), None, examiner.ops)
                    score.crashing |= {op} if seen.identity.kind is Kind.CRASH else set()
                    score.memory_errors |= {op} if seen.identity.category in MEMORY_ERRORS else set()
    return score


def run_guided(names: list[str], seconds: float, seed: int, way: str, examiner: Examiner, catalog: Catalog) -> Score:
    """A default campaign on one lane. Its whole process tree is charged, for confirming and minimizing too."""
    score, looked = Score(), 0.0

    def watch(run: Campaign) -> None:
        nonlocal looked
        if time.monotonic() - looked > 1:
            looked, score.cpu = time.monotonic(), tree_cpu() - before
            score.blocks.append((score.cpu, run.coverage.reached()))
            run.stopped_by = signal.SIGTERM if score.cpu >= seconds else None

    with fresh_campaign(
        examiner, catalog, names, seconds=1.5 * seconds, jobs=1, seed=seed, feedback=way, count_blocks=True
    ) as run:
        before = tree_cpu()
        run_campaign(run, watch)
    crashes = [finding for finding in run.findings() if finding.identity.kind == Kind.CRASH]
    score.calls, score.accepted, score.crashing = run.calls, run.accepted, ops_of(crashes, catalog)
    score.memory_errors = ops_of(
        [finding for finding in crashes if finding.identity.category in MEMORY_ERRORS], catalog
    )
    return score


def measure(way: str, seed: int, arguments: argparse.Namespace) -> Score:
    set_weights(arguments)
    with open_examiner(probe(arguments.python)) as (examiner, catalog):
        examiner.sandbox.ready()
        ops = simple_ops(examiner.sandbox, catalog)
        ops = Random(0).sample(ops, arguments.ops or len(ops))
        names = [f"tf.raw_ops.{op}" for op in ops] if arguments.ops else ["tf.raw_ops.*"]
        if way == "blind":
            score = run_blind(ops, arguments.seconds, seed, examiner)
        else:
            score = run_guided(names, arguments.seconds, seed, way, examiner, catalog)
    score.shared = score.crashing & set(ops)
    shared = f"{len(score.shared)} among the baseline's {len(ops)}"
    print(f"{way}, seed {seed}: {score.cpu:.0f} CPU-s, {score.blocks[-1][1]:,} blocks, ", end="")
    print(f"{len(score.crashing)} crashing ops, {shared}", flush=True)
    return score


def _cell(values: list[float], form: str) -> str:
    spread = f" ({min(values):{form}} to {max(values):{form}})" * (len(values) > 1)
    return f"{statistics.mean(values):{form}}{spread}"


def table(scores: dict[str, list[Score]]) -> str:
    lines = ["| | CPU-s | Calls/CPU-s | Accepted | Blocks | Ops that crash | Of the baseline's | With a memory error |"]
    for way, runs in scores.items():
        cells = [
            f"{min(run.cpu for run in runs):.0f}",
            _cell([run.calls / run.cpu for run in runs], ",.0f"),
            f"{statistics.mean(run.accepted / run.calls for run in runs):.0%}",
            _cell([run.blocks[-1][1] for run in runs], ",.0f"),
            *(
                _cell([len(getattr(run, name)) for run in runs], ".3g")
                for name in ("crashing", "shared", "memory_errors")
            ),
        ]
        lines.append(f"| {WAYS[way]} | {' | '.join(cells)} |")
    return "\n".join([lines[0], "|---" * 8 + "|", *lines[1:]])


def picture(scores: dict[str, list[Score]], seconds: float) -> str:
    def mean(runs: list[Score], at: float) -> float:
        return statistics.mean(max(blocks for cpu, blocks in run.blocks if cpu <= at) for run in runs)

    times = [seconds * step / 30 for step in range(31)]
    lines = {WAYS[way]: [(at, mean(runs, at)) for at in times] for way, runs in scores.items()}
    head = '<svg xmlns="http://www.w3.org/2000/svg" style="background: #fff; color: #000"'
    return plot.chart("Blocks by processor time", lines).replace("<svg", head) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python")
    parser.add_argument("--seconds", type=float, default=120, help="processor time for each run")
    parser.add_argument("--ops", type=int, default=100, help="a fixed sample; with 0, each gets all that it can call")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--ways", choices=WAYS, nargs="+", default=list(WAYS))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--plot", type=Path)
    add_weight_option(parser)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = [(way, pool.submit(measure, way, seed, arguments)) for seed in arguments.seeds for way in arguments.ways]
        scores = {way: [run.result() for name, run in runs if name == way] for way in arguments.ways}
    print(table(scores))
    if any(run.cpu < 0.97 * arguments.seconds for runs in scores.values() for run in runs):
        print("a run got less than its processor time, because the machine was busy")
    if arguments.plot:
        arguments.plot.write_text(picture(scores, arguments.seconds))


if __name__ == "__main__":
    main()
