"""Run a long campaign as a user would. Say whether it ends on time, holds its memory, and leaves nothing behind."""

import argparse
import contextlib
import json
import os
import statistics
import time
from pathlib import Path

import psutil
from common import command

from fuzzcrash import units


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--time", default="2h")
    arguments = parser.parse_args()
    folder, seconds = arguments.folder.absolute(), units.duration(arguments.time)
    (folder / "scratch").mkdir(parents=True)
    words = command("run", "--time", arguments.time, "--seed", "1", "--json")
    family, sizes, started = set(), [], time.monotonic()
    with (folder / "run.json").open("w") as output, (folder / "run.log").open("w") as log:
        variables = os.environ | {"TMPDIR": str(folder / "scratch")}
        run = psutil.Popen(words, cwd=folder, env=variables, stdout=output, stderr=log)
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = {member for member in family if member.is_running()} | set(run.children(recursive=True))
                sizes.append((time.monotonic() - started, run.memory_info().rss))
                run.wait(5)
    wall, result = time.monotonic() - started, json.loads((folder / "run.json").read_text())
    print(f"exit status {run.returncode} after {wall:,.0f} s, of which {result['elapsed']:,.0f} s from the first case")
    print(f"{result['calls']:,} calls, {len(result['findings'])} findings")
    cpu = sum(os.times()[2:4])
    print(f"{cpu:,.0f} CPU-seconds, and {result['calls'] / cpu:,.0f} calls for each")
    quarters = [statistics.mean(size for at, size in sizes if 4 * at // seconds == part) for part in range(4)]
    print("the controller's mean memory by quarter:", ", ".join(f"{size / 2**20:.1f} MB" for size in quarters))
    print(f"the last quarter against the second: {quarters[3] / quarters[1]:.3f}")
    time.sleep(1)
    left = [member for member in family if member.is_running() and member.status() != psutil.STATUS_ZOMBIE]
    print(f"left behind: {len(left)} processes, {len(list((folder / 'scratch').rglob('*')))} scratch files")
    print(f"the database has {(folder / 'crashes/.campaign.sqlite').stat().st_size / 2**20:.1f} MB")


if __name__ == "__main__":
    main()
