"""Type `fuzzcrash run` on one core, and watch it from outside. So it may be that of any install."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from common import ops_of, tree_cpu

from fuzzcrash.catalog.load import Catalog
from fuzzcrash.store import findings
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Kind

_WITH_WEIGHTS = """import sys
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.__main__ import main
vars(WEIGHTS).update({})
sys.exit(main())"""


@dataclass(frozen=True)
class Run:
    seed: int
    seconds: int
    fuzzcrash: str = sys.executable
    """The interpreter of the install."""
    words: Sequence[str] = ()
    """More of the command line."""
    weights: Sequence[tuple[str, float]] = ()
    keep: Path | None = None
    """A folder for the findings."""


@dataclass
class Measured:
    seed: int
    cpu: float = 0.0
    calls: int = 0
    accepted: int = 0
    crashes: dict[str, float] = field(default_factory=dict)
    memory_errors: dict[str, float] = field(default_factory=dict)
    """These two give the processor time at which each op was first hit."""
    serious: int = 0
    minimized: int = 0
    to_prove: int = 0
    proved: int = 0
    """The memory errors whose proof has failed in a new interpreter, of those `to_prove`."""
    time: dict[str, dict[str, float]] = field(default_factory=dict)
    lane_megabytes: list[int] = field(default_factory=list)
    """The resident memory of the lane's own process, every few seconds."""

    def totals(self) -> str:
        return (
            f"{self.calls / self.cpu:,.0f} calls per CPU-second, {self.accepted / self.calls:.0%} accepted; "
            f"{len(self.crashes)} ops crash, {len(self.memory_errors)} with a memory error; "
            f"{self.minimized} of {self.serious} serious findings minimized, {self.proved} of {self.to_prove} proved"
        )


def _lane_megabytes(run: psutil.Process) -> list[int]:
    """A lane is a fork of the command, and the oldest of them."""
    with contextlib.suppress(psutil.Error):
        forks = sorted(
            (one for one in run.children() if one.cmdline() == run.cmdline()), key=psutil.Process.create_time
        )
        return [one.memory_info().rss >> 20 for one in forks[:1]]
    return []


def _note_findings(folder: Path, read: dict[Path, int], row: Measured, catalog: Catalog) -> None:
    for path in folder.glob("crashes/*.pkl"):
        if read.get(path) != (changed := path.stat().st_mtime_ns):
            read[path], found = changed, findings.load(path)
            is_crash = found.identity.kind is Kind.CRASH and found.repro.confirmed
            for op in ops_of([found], catalog) if is_crash else ():
                row.crashes.setdefault(op, row.cpu)
                if found.identity.category in MEMORY_ERRORS:
                    row.memory_errors.setdefault(op, row.cpu)


def _count_the_serious(folder: Path, row: Measured) -> None:
    for found in map(findings.load, folder.glob("crashes/*.pkl")):
        if found.is_serious and found.repro.confirmed and not found.history.joined_to:
            row.serious += 1
            row.minimized += found.repro.minimized
            row.to_prove += found.is_memory_error
            row.proved += bool(found.repro.proof and found.repro.proof.hits)


def measure(run: Run, core: int, catalog: Catalog) -> Measured:
    row, read = Measured(run.seed), {}
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        folder = Path(run.keep or scratch, f"seed-{run.seed}")
        folder.mkdir(parents=True)
        start = ["-c", _WITH_WEIGHTS.format(dict(run.weights))] if run.weights else ["-m", "fuzzcrash"]
        words = ["run", *run.words, "--time", f"{run.seconds}s", "--seed", str(run.seed), "--jobs", "1", "--json"]
        command = ["taskset", "-c", str(core), run.fuzzcrash, *start, *words]
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.DEVNULL)
        try:
            while process.poll() is None:
                with contextlib.suppress(psutil.TimeoutExpired):
                    process.wait(2)
                row.cpu = max(row.cpu, tree_cpu(process))
                row.lane_megabytes += _lane_megabytes(process)
                _note_findings(folder, read, row, catalog)
        finally:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGTERM)
        _note_findings(folder, read, row, catalog)
        _count_the_serious(folder, row)
        output.seek(0)
        summary = json.load(output)
    row.calls, row.accepted, row.time = summary["calls"], summary["accepted"], summary.get("time", {})
    return row


def print_time_and_memory(row: Measured) -> None:
    for lane, spent in row.time.items():
        parts = sorted(spent.items(), key=lambda part: -part[1])
        print(f"  lane {lane}:", ", ".join(f"{what} {seconds:.0f} s" for what, seconds in parts if seconds >= 0.5))
    sizes = row.lane_megabytes
    print(
        f"  the lane's megabytes, at each tenth of the run: {[sizes[len(sizes) * n // 10 - 1] for n in range(1, 11)]}"
    )
