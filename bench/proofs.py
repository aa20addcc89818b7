"""Whether a run leaves each serious finding as a script that fails without fuzzcrash, and what that costs the search.

It types `fuzzcrash run` on one core. `--against` names the interpreter of another install, which runs on a second core
at the same time. The scripts then run in `--plain`, an interpreter that has only TensorFlow, in a folder of their own
and with no network.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from common import command, ops_of

from fuzzcrash.catalog.load import Catalog
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.confirm.confirm import open_examiner
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.proofs import TRIALS
from fuzzcrash.triage.script import repro

_RUNS = 3


def fuzz(python: str, core: int, folder: Path, arguments: argparse.Namespace) -> None:
    folder.mkdir(parents=True)
    words = [*arguments.patterns, *(f"--exclude={one}" for one in arguments.exclude)]
    words += ["--time", f"{arguments.seconds}s", "--seed", str(arguments.seed), "--json"]
    for name, given in ("run", words), ("status", ["--json"]):
        with (folder / f"{name}.json").open("w") as output, (folder / f"{name}.log").open("w") as log:
            typed = ["taskset", "-c", str(core), python, "-m", "fuzzcrash", name, *given]
            subprocess.run(typed, cwd=folder, stdout=output, stderr=log, check=True)


def describe_the_search(folder: Path, catalog: Catalog) -> set[str]:
    status, found = json.loads((folder / "status.json").read_text()), Store(folder / "crashes").refresh().findings
    minutes = range(0, int(status["elapsed"]) + 1, 60)
    calls = [max((one["calls"] for one in status["history"] if one["elapsed"] <= at), default=0) for at in minutes]
    by_minute = [later - earlier for earlier, later in pairwise(calls)]
    confirmed = [one for one in found.values() if one.repro.confirmed and one.identity.kind == "crash"]
    ops = ops_of([one for one in confirmed if one.is_memory_error], catalog)
    serious = [one for one in found.values() if one.is_serious]
    print(f"{folder.name}: ended after {status['elapsed']:.0f} s, with {status['calls']:,} calls")
    print(f"  calls in each minute: {by_minute}")
    if by_minute[:-2]:
        print(
            f"  the slowest before the last two, in medians: {min(by_minute[:-2]) / statistics.median(by_minute):.2f}"
        )
    print(f"  ops with a memory error: {len(ops)}; that crash: {len(ops_of(confirmed, catalog))}")
    print(f"  high and medium ones minimized: {sum(one.repro.minimized for one in serious)} of {len(serious)}")
    return ops


def status_of(script: str, python: str) -> tuple[int, str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(script)
        typed = ["unshare", "--user", "--net", python, "script.py"]
        variables = {"PATH": os.environ["PATH"], "HOME": folder, "TMPDIR": folder}
        with contextlib.suppress(subprocess.TimeoutExpired):
            done = subprocess.run(typed, cwd=folder, env=variables, capture_output=True, timeout=900)
            return done.returncode, done.stderr.decode(errors="replace")
    return 0, ""


def check(finding: Finding, folder: Path, python: str) -> Counter[str]:
    """Run one finding's script, its exported test, and its script with the cause mended."""
    script, proof = (folder / "crashes" / f"{finding.id}.py").read_text(), finding.repro.proof
    endings = [status_of(script, python) for _ in range(_RUNS)]
    row = {"scripts": True, "fail each time": all(status < 0 or "AssertionError" in log for status, log in endings)}
    exported = subprocess.run(
        command("report", finding.id, "--format=test"), cwd=folder, capture_output=True, text=True
    )
    row["tests fail"] = not exported.returncode and "FAILED (failures=1" in status_of(exported.stdout, python)[1]
    if finding.is_memory_error and finding.diagnosis.cause:
        mended = finding.copy()
        mended.repro.case, mended.repro.proof = (
            finding.diagnosis.mended,
            proof and replace(proof, case=finding.diagnosis.mended),
        )
        row["causes"] = True
        row["pass once mended"] = bool(mended.case) and not status_of(repro.script(mended, probe(python)), python)[0]
    if missed := [name for name, holds in row.items() if not holds]:
        print(f"  {finding.id} ({proof and proof.name}) misses: {', '.join(missed)}", flush=True)
    row |= {"memory errors": finding.is_memory_error, "proofs": bool(proof), f"way {proof and proof.way}": bool(proof)}
    row |= {"tried in the run": bool(proof and proof.tries), "all trials": bool(proof and proof.hits == TRIALS)}
    return Counter(name for name, holds in row.items() if holds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the findings, which may be unfixed vulnerabilities")
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--exclude", action="append", default=[])
    parser.add_argument("--plain", metavar="PYTHON")
    parser.add_argument("--against", metavar="PYTHON")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    cores, new = sorted(os.sched_getaffinity(0)), arguments.folder / "new"
    runs = {new: sys.executable} | ({arguments.folder / "other": arguments.against} if arguments.against else {})
    with ThreadPoolExecutor(len(cores)) as pool:
        # A folder that is there already is only measured again.
        missing = [
            (runs[folder], core, folder) for folder, core in zip(runs, cores, strict=False) if not folder.exists()
        ]
        list(pool.map(lambda run: fuzz(*run, arguments), missing))
        with open_examiner(probe()) as (_, catalog):
            ours, *others = [describe_the_search(folder, catalog) for folder in runs]
        for theirs in others:
            print(f"only in the new run: {sorted(ours - theirs)}; only in the other: {sorted(theirs - ours)}")
        if arguments.plain:
            serious = [one for one in Store(new / "crashes").refresh().findings.values() if one.is_serious]
            totals = sum(pool.map(lambda one: check(one, new, arguments.plain), serious), Counter[str]())
            print(*(f"  {name}: {count}" for name, count in totals.items()), sep="\n")


if __name__ == "__main__":
    main()
