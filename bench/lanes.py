"""How a campaign scales: two lanes against one, the coordinator's cost for a slice, and `list` on a large folder."""

import argparse
import os
import statistics
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from common import command, fresh_campaign

from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.campaign.state import Campaign
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.store import finding_file
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.confirm.confirm import open_examiner
from fuzzcrash.triage.finding.identity import Signature

MANY_LANES, MANY_FINDINGS = 256, 5000


def scaling(seconds: float) -> None:
    """Each lane gets one core, because a lone lane would use a second one for its child.

    One lane has as long again, so that both runs plan the same slices.
    """
    speeds: dict[int, list[float]] = {1: [], 2: []}
    cores = sorted(os.sched_getaffinity(0))
    for jobs in speeds:
        os.sched_setaffinity(0, cores[:jobs])
        with open_examiner(probe()) as (examiner, catalog):
            examiner.sandbox.ready()
            for seed in 1, 2:
                budget = {"seconds": seconds * 2 / jobs, "jobs": jobs, "seed": seed, "minimize": False}
                with fresh_campaign(examiner, catalog, ["tf.raw_ops.[E-L]*"], **budget) as run:
                    run_campaign(run)
                speeds[jobs].append(run.calls / run.elapsed)
    os.sched_setaffinity(0, cores)
    one, two = (statistics.mean(speeds[jobs]) for jobs in speeds)
    print(f"calls a second: {one:,.0f} on one lane, {two:,.0f} on two, ratio {two / one:.2f}", speeds, flush=True)


def coordinator(run: Campaign, catalog: Catalog) -> None:
    """All of the controller's processor time counts, that for storing findings and saving too."""
    before = time.process_time()
    run_campaign(run)
    cost = (time.process_time() - before) / run.standing.slices
    night = replace(run.schedule.plan, lanes=MANY_LANES, seconds=36000.0)
    schedule = type(run.schedule)(list(run.schedule.targets.values()), {}, catalog, night)
    length = [schedule.next() for _ in range(len(schedule.targets) + 1)][-1].seconds or 0
    print(f"coordinator: {cost * 1000:.2f} ms for each of {run.standing.slices:,} slices")
    print(f"with the {length:.1f} s slices of a ten-hour run, one core feeds {length / cost:,.0f} lanes", flush=True)


def listing(folder: Path) -> None:
    """The findings are copies of a real campaign's."""
    store = Store(folder / "crashes").refresh()
    real = list(store.findings.values())
    for number in range(len(real) + 1, MANY_FINDINGS + 1):
        copy = real[number % len(real)].copy()
        copy.identity = replace(copy.identity, signature=Signature("copy", place=str(number)))
        store.path(f"crash_{number:04d}").write_bytes(finding_file.dumps(copy))
        for suffix in ".py", ".log":
            store.path(f"crash_{number:04d}").with_suffix(suffix).touch()
    for words in ["list"], ["list"], ["list", "--json"], ["status"], ["status", "--json"]:
        started = time.monotonic()
        subprocess.run(command(*words), cwd=folder, capture_output=True, check=True)
        print(f"{' '.join(words)} with {MANY_FINDINGS:,} findings: {time.monotonic() - started:.2f} s")
    print("the first `list` builds the index, which a campaign keeps up as it runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=25, help="for each run on two lanes")
    parser.add_argument("--only", choices=["scaling", "coordinator"])
    arguments = parser.parse_args()
    if arguments.only != "coordinator":
        scaling(arguments.seconds)
    if arguments.only != "scaling":
        with (
            open_examiner(probe()) as (examiner, catalog),
            fresh_campaign(examiner, catalog, seconds=2 * arguments.seconds, seed=1) as run,
        ):
            coordinator(run, catalog)
            listing(run.settings.out.parent)


if __name__ == "__main__":
    main()
