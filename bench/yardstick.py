"""Ops with a memory error, and with any crash, against processor time. Each run is a default campaign on one core.

It types the command, so `--fuzzcrash` can name the interpreter of any other install to compare with.
"""

import argparse
import json
import os
import queue
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import add_weight_option
from default_run import Measured, Run, measure, print_time_and_memory

from fuzzcrash.sandbox.environment import probe
from fuzzcrash.triage.confirm.confirm import open_examiner

_COLUMNS = 6


def report(rows: list[Measured], names: bool) -> None:
    for row in rows:
        print(f"seed {row.seed}: {row.cpu:.0f} CPU-s, {row.totals()}")
        print_time_and_memory(row)
    times = [max(row.cpu for row in rows) * (step + 1) / _COLUMNS for step in range(_COLUMNS)]
    hits = {"memory errors": [row.memory_errors for row in rows], "crashes": [row.crashes for row in rows]}
    for what, firsts in hits.items():
        union = set().union(*firsts)
        print(f"\nOps with {what}, after {', '.join(f'{at:.0f}' for at in times)} CPU-s. The union is {len(union)}.")
        for row, own in zip(rows, firsts, strict=True):
            counts = [sum(first <= at for first in own.values()) for at in times]
            print(f"seed {row.seed}: {counts}, {len(own) / (len(union) or 1):.0%} of the union")
        print(f"mean: {statistics.mean(map(len, firsts)):.1f}")
    if names:
        print("\nCPU-s to the first memory error")
        for op in sorted(set().union(*hits["memory errors"])):
            print(op, *(f"{own[op]:.0f}" if op in own else "-" for own in hits["memory errors"]))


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

    def on_an_idle_core(seed: int) -> Measured:
        words = [*arguments.patterns, *(["--python", arguments.python] if arguments.python else [])]
        run = Run(seed, arguments.seconds, arguments.fuzzcrash, words, arguments.weight, arguments.keep)
        row = measure(run, core := idle.get(), catalog)
        idle.put(core)
        if arguments.keep:
            (arguments.keep / f"seed-{seed}.json").write_text(json.dumps(vars(row)))
        return row

    with ThreadPoolExecutor(len(arguments.cores)) as pool:
        report(list(pool.map(on_an_idle_core, arguments.seeds)), arguments.names)


if __name__ == "__main__":
    main()
