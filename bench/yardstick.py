"""Ops with a memory error, and with any crash, against processor time. Each run is a default campaign on one core.

It types the command, so `--fuzzcrash` can name the interpreter of any other install to compare with.
"""

import argparse
import contextlib
import json
import os
import queue
import signal
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from common import add_weight_option, ops_of, tree_cpu

from fuzzcrash.catalog.load import Catalog
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.store import findings
from fuzzcrash.triage.confirm.confirm import open_examiner
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Kind

_WITH_WEIGHTS = """import sys
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.__main__ import main
vars(WEIGHTS).update({})
sys.exit(main())"""
_COLUMNS = 6


def measure(seed: int, core: int, catalog: Catalog, arguments: argparse.Namespace) -> dict:
    """One run: its calls, its processor time, and the processor time at which each op was first hit."""
    row, read = {"seed": seed, "crashes": {}, "memory errors": {}}, {}
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        folder = Path(arguments.keep or scratch, f"seed-{seed}")
        folder.mkdir(parents=True)
        start = ["-c", _WITH_WEIGHTS.format(dict(arguments.weight))] if arguments.weight else ["-m", "fuzzcrash"]
        words = ["run", *arguments.patterns, "--time", f"{arguments.seconds}s", "--seed", str(seed), "--jobs", "1"]
        words += ["--json", *(["--python", arguments.python] if arguments.python else [])]
        command = ["taskset", "-c", str(core), arguments.fuzzcrash, *start, *words]
        run = psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.DEVNULL)
        try:
            while True:
                with contextlib.suppress(psutil.TimeoutExpired):
                    run.wait(2)
                row["cpu"] = max(row.get("cpu", 0), tree_cpu(run))
                for path in folder.glob("crashes/*.pkl"):
                    if read.get(path) != (changed := path.stat().st_mtime_ns):
                        read[path], found = changed, findings.load(path)
                        is_crash = found.identity.kind is Kind.CRASH and found.repro.confirmed
                        for op in ops_of([found], catalog) if is_crash else ():
                            row["crashes"].setdefault(op, row["cpu"])
                            if found.identity.category in MEMORY_ERRORS:
                                row["memory errors"].setdefault(op, row["cpu"])
                if run.poll() is not None:
                    break
        finally:
            with contextlib.suppress(psutil.Error):
                run.send_signal(signal.SIGTERM)
        output.seek(0)
        return row | {"calls": json.load(output)["calls"]}


def report(rows: list[dict], names: bool) -> None:
    for row in rows:
        print(f"seed {row['seed']}: {row['cpu']:.0f} CPU-s, {row['calls'] / row['cpu']:,.0f} calls for each")
    times = [max(row["cpu"] for row in rows) * (step + 1) / _COLUMNS for step in range(_COLUMNS)]
    for what in "memory errors", "crashes":
        union = set().union(*(row[what] for row in rows))
        print(f"\nOps with {what}, after {', '.join(f'{at:.0f}' for at in times)} CPU-s. The union is {len(union)}.")
        for row in rows:
            counts = [sum(first <= at for first in row[what].values()) for at in times]
            print(f"seed {row['seed']}: {counts}, {len(row[what]) / (len(union) or 1):.0%} of the union")
        print(f"mean: {statistics.mean(len(row[what]) for row in rows):.1f}")
    if names:
        print("\nCPU-s to the first memory error")
        for op in sorted(set().union(*(row["memory errors"] for row in rows))):
            print(op, *(f"{row['memory errors'][op]:.0f}" if op in row["memory errors"] else "-" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--python", help="the target")
    parser.add_argument("--fuzzcrash", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--seconds", type=int, default=1800)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0)))
    parser.add_argument("--keep", type=Path, help="a folder for the findings, which may be unfixed vulnerabilities")
    parser.add_argument("--names", action="store_true", help="list each op with a memory error, and its first hit")
    add_weight_option(parser)
    arguments = parser.parse_args()
    with open_examiner(probe(arguments.python)) as (_, catalog):
        idle = queue.SimpleQueue()
    for core in arguments.cores:
        idle.put(core)

    def on_an_idle_core(seed: int) -> dict:
        row = measure(seed, core := idle.get(), catalog, arguments)
        idle.put(core)
        if arguments.keep:
            (arguments.keep / f"seed-{seed}.json").write_text(json.dumps(row))
        return row

    with ThreadPoolExecutor(len(arguments.cores)) as pool:
        report(list(pool.map(on_an_idle_core, arguments.seeds)), arguments.names)


if __name__ == "__main__":
    main()
