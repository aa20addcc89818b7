"""Send `kill -9` at random to the processes of a campaign, resume it, and check its findings after each kill."""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import psutil
from common import command

from fuzzcrash.report.index import read_status
from fuzzcrash.store.findings import Store

VICTIMS = ("controller", "generator", "server", "child")
_TIMEOUT = 300.0


@dataclass
class Tally:
    kills: Counter[str] = field(default_factory=Counter)
    announced: dict[str, str] = field(default_factory=dict)
    """The title of each finding that a run has printed."""
    problems: list[str] = field(default_factory=list)


def wait_for(condition: Callable[[], object]):
    deadline = time.monotonic() + _TIMEOUT
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the campaign does not go on")
        time.sleep(0.1)
    return found


class Run:
    """One process of the command. All processes in a folder add to one log."""

    def __init__(self, folder: Path, words: list[str], scratch: Path | None = None) -> None:
        self.folder, self.family = folder, set[psutil.Process]()
        line = command("run", *words, "--time", "1h", "--seed", "1", "--json")
        self._log = (scratch or folder) / "run.log"
        with self._log.open("a") as log:
            variables = os.environ | {"TMPDIR": str(scratch or folder / "scratch")}
            self.process = psutil.Popen(line, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=log)

    def said(self) -> str:
        return self._log.read_text()

    def members(self, victim: str) -> list[psutil.Process]:
        """A generator is a fork of the controller, and a child is a fork of a server."""
        found, own = [], self.process.cmdline()
        for member in self.process.children(recursive=True):
            self.family.add(member)
            with contextlib.suppress(psutil.Error):
                words, direct = member.cmdline(), member.ppid() == self.process.pid
                kind = "generator" if words == own else ("server" if direct else "child") if "serve" in words else ""
                found += [member] * (kind == victim)
        return [self.process] if victim == "controller" else found

    def goes_on(self) -> None:
        """Wait until it has made more calls."""
        before = read_status(self.folder / "crashes")[0].calls
        wait_for(lambda: self.process.poll() is not None or read_status(self.folder / "crashes")[0].calls > before)
        if self.process.poll() is not None:
            raise RuntimeError(f"the run ended with status {self.process.returncode}:\n{self.said()[-2000:]}")

    def finish(self) -> dict:
        self.members("child")
        self.process.terminate()
        return json.loads(self.process.communicate()[0])

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.stdout.close()
        self.process.wait()

    def is_gone(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in self.family)
        return False


def audit(run: Run, tally: Tally) -> None:
    for id, title in re.findall(r"^\d+:\d\d:\d\d (crash_\d+) (.*)$", run.said(), re.MULTILINE):
        tally.problems += [f"{id} was announced twice"] * (tally.announced.setdefault(id, title) != title)
    store = Store(run.folder / "crashes").refresh()
    tally.problems += [*store.unreadable.values(), *(f"{id} is lost" for id in tally.announced.keys() - store.ids())]
    signatures = Counter(finding.identity.signature for finding in store.findings.values())
    tally.problems += [f"{signature} is doubled" for signature, count in signatures.items() if count > 1]
    tally.problems += [f"{id} has no script" for id in store.ids() if not store.path(id).with_suffix(".py").exists()]
    tally.problems += ["a traceback was printed"] * ("Traceback" in run.said())


def rampage(folder: Path, words: list[str], kills: int, seed: int) -> Tally:
    """The first kills go to one process of each kind."""
    (folder / "scratch").mkdir(parents=True)
    rng, tally, run = Random(seed), Tally(), Run(folder, words)
    try:
        for victim in [*rng.sample(VICTIMS, 4), *rng.choices(VICTIMS, k=kills)][:kills]:
            run.goes_on()
            time.sleep(rng.random())
            chosen = rng.choice(wait_for(lambda run=run, victim=victim: run.members(victim)))
            with contextlib.suppress(psutil.NoSuchProcess):  # A child may have crashed by itself.
                chosen.kill()
            tally.kills[victim] += 1
            if victim == "controller":
                run.close()
                wait_for(run.is_gone)
                run = Run(folder, words)
            audit(run, tally)
        run.goes_on()
        result = run.finish()
        wait_for(run.is_gone)
    finally:
        run.close()
    audit(run, tally)
    tally.problems += ["it did not resume"] * (not result["resumed"])
    tally.problems += [f"{one['id']} is a kill of ours" for one in result["findings"] if one["signal"] == "SIGKILL"]
    tally.problems += [f"{path.name} is left behind" for path in (folder / "scratch").iterdir()]
    return tally


def fill_the_disk(library: str) -> list[str]:
    """In a working folder on a small disk of its own: fill that during a run, and then make room again."""
    words = ["planted.NullRead", "planted.FailedCheck", "--op-library", library, "--feedback", "errors"]
    tally, run = Tally(), Run(Path.cwd(), words, Path.cwd().parent)
    try:
        wait_for(lambda: "crash_0001" in run.said())
        with contextlib.suppress(OSError), open("ballast", "wb", buffering=0) as ballast:
            while True:
                ballast.write(bytes(4096))
        wait_for(lambda: "paused until there is room" in run.said() or run.process.poll() is not None)
        audit(run, tally)
        os.remove("ballast")
        wait_for(lambda: "crash_0002" in run.said() or run.process.poll() is not None)
        run.goes_on()
        run.finish()
    finally:
        run.close()
    audit(run, tally)
    return tally.problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    tally = rampage(arguments.folder.absolute(), ["tf.raw_ops.*"], arguments.kills, arguments.seed)
    print(f"kills: {dict(tally.kills)}; findings announced: {len(tally.announced)}")
    print(*dict.fromkeys(tally.problems) or ["no finding is lost, unreadable or doubled"], sep="\n")
    sys.exit(bool(tally.problems))


if __name__ == "__main__":
    main()
