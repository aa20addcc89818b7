"""Calls for each CPU-second beside the blind baseline and another install, and where a default run's time goes.

It takes about ten minutes, on two cores that have nothing else to do.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import psutil
from common import BLIND_SECONDS, blind, command, fresh_campaign, simple_ops, tree_cpu
from default_run import Run, measure, print_time_and_memory

from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.case.config import PLAIN, Mode
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.sandbox.child import Options
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.triage.confirm.confirm import Examiner, open_examiner


def _proportional(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0


def short_run(folder: Path, python: str) -> tuple[float, float]:
    """Seconds from typing `fuzzcrash run` to its first finding, and the peak proportional memory of its processes."""
    words = command("run", "--time", "25s", "--seed", "1", "--jobs", folder.name, "--python", python)
    folder.mkdir()
    started, first, peak = time.monotonic(), float("inf"), 0
    run = psutil.Popen(words, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while run.poll() is None:
        first = min(first, time.monotonic() - started) if any(folder.glob("crashes/*.pkl")) else first
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(map(_proportional, [run, *run.children(recursive=True)])))
        time.sleep(0.5)
    assert run.returncode == 0
    return first, peak / 2**20


def replacement_seconds(sandbox: Sandbox) -> float:
    """From sending a call that aborts until the next child has finished a call of its own."""
    child, times = sandbox.child(PLAIN, Options(1 << 30)), []
    child.run(["tf.constant(1) + 1"], 10)
    for _ in range(20):
        started = time.monotonic()
        assert child.run(["import os; os.abort()"], 10)[0].signal == "SIGABRT"
        child = sandbox.child(PLAIN, Options(1 << 30))
        assert not child.run(["tf.constant(1) + 1"], 10)[0].failed
        times.append(time.monotonic() - started)
    child.close()
    return statistics.median(times)


def beside_the_blind_loop(examiner: Examiner, catalog: Catalog, arguments: argparse.Namespace) -> None:
    """Eager calls to random ops that crash neither."""
    sandbox, seed = examiner.sandbox, arguments.seed
    ops = Random(seed).sample(simple_ops(sandbox, catalog), arguments.ops)
    rows = blind(sandbox, f"[fuzz(op, {BLIND_SECONDS}, {seed}) for op in {ops}]")
    rows = {f"tf.raw_ops.{row['op']}": row for row in rows if not row["died"]}
    # A first run finds the ops that only fuzzcrash crashes, and a second is timed on the rest.
    for run, seconds in ("first", arguments.seconds / 3), ("second", arguments.seconds):
        budget = {"seconds": seconds * len(rows), "jobs": 1, "seed": seed}
        with fresh_campaign(examiner, catalog, list(rows), modes=[Mode.EAGER], minimize=False, **budget) as campaign:
            before = tree_cpu()
            run_campaign(campaign)
            ours = campaign.calls / (tree_cpu() - before)
        for finding in campaign.findings() if run == "first" else ():
            rows = {
                name: row for name, row in rows.items() if name not in (finding.identity.api, *finding.history.also)
            }
    calls, accepted, cpu = (sum(row[key] for row in rows.values()) for key in ("calls", "accepted", "cpu"))
    print(f"TensorFlow {catalog.versions['tensorflow']}, {len(rows)} ops that crash neither")
    print(f"blind baseline: {calls / cpu:,.0f} calls per CPU-second, {accepted / calls:.0%} accepted")
    print(f"fuzzcrash:      {ours:,.0f} calls per CPU-second, {campaign.accepted / campaign.calls:.0%} accepted")
    print(f"ratio: {ours / (calls / cpu):.2f}")
    # The blind loop gives each op equal time, so an op with no arguments makes a large part of its calls.
    alike = sum(campaign.schedule.progress[name].calls * row["cpu"] / row["calls"] for name, row in rows.items())
    print(f"ratio, if the blind loop called each op as often as fuzzcrash has: {ours * alike / campaign.calls:.2f}")
    for spent in campaign.status().time.values():
        print("  " + ", ".join(f"{what} {seconds:.1f} s" for what, seconds in spent.items() if seconds))
    print(f"a child is replaced in {replacement_seconds(sandbox):.3f} s (median of 20)", flush=True)


def default_runs(catalog: Catalog, arguments: argparse.Namespace, cores: list[int]) -> None:
    """This install on one core, and the other one at the same time on the next."""
    installs = {"this install": sys.executable} | ({"the other": arguments.against} if arguments.against else {})
    words = ["--python", arguments.python] if arguments.python else []
    runs = [Run(arguments.seed, arguments.run, python, words) for python in installs.values()]
    with ThreadPoolExecutor() as pool:
        rows = list(pool.map(lambda run, core: measure(run, core, catalog), runs, itertools.cycle(cores)))
    for name, row in zip(installs, rows, strict=True):
        print(f"a default run of {name}: {row.totals()}")
        print_time_and_memory(row)
    if rows[1:]:
        print(f"ratio: {rows[0].calls / rows[0].cpu / (rows[1].calls / rows[1].cpu):.2f}", flush=True)


def start_and_size(python: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (alone, one), (first, two), (_, four) = (short_run(Path(folder, str(jobs)), python) for jobs in (1, 2, 4))
    print(f"the first finding of a default run: after {alone:.0f} s on one lane, and {first:.0f} s on two")
    print(f"peak proportional memory: {one:,.0f} MB on one lane, {two:,.0f} on two and {four:,.0f} on four")
    print(f"a lane adds {(four - one) / 3:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python")
    parser.add_argument("--against", metavar="PYTHON", help="the interpreter of another install of fuzzcrash")
    parser.add_argument("--ops", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each op")
    parser.add_argument("--run", type=int, default=300, help="the seconds of the default run")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=["eager", "default", "size"])
    arguments, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])
    with open_examiner(probe(arguments.python)) as (examiner, catalog):
        if arguments.only in (None, "eager"):
            beside_the_blind_loop(examiner, catalog, arguments)
    os.sched_setaffinity(0, cores)
    if arguments.only in (None, "default"):
        default_runs(catalog, arguments, cores)
    if arguments.only in (None, "size"):
        start_and_size(examiner.sandbox.environment.python)


if __name__ == "__main__":
    main()
