"""How many known bugs the fuzzer finds again, given only the name of each one's API and a little time."""

import argparse
import itertools
import re
import signal
from pathlib import Path

import known
from common import add_weight_option, fresh_campaign, set_weights

from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.campaign.state import Campaign
from fuzzcrash.case import render
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.gpu.gpus import GpuOptions
from fuzzcrash.triage.confirm.confirm import Examiner, open_examiner
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Kind


def matches(bug: known.Bug, finding: Finding, catalog: Catalog) -> bool:
    target = catalog.get(bug.api)
    same_place = finding.identity.op == bug.op or (
        target is not None and target.name in (finding.identity.api, *finding.history.also)
    )
    if bug.side:
        return finding.identity.kind is Kind.MISMATCH and same_place and finding.case.side == bug.side
    # A row may name the API whose result kills a later call. The row's code must then make that call too.
    later = finding.identity.api.rpartition(".")[2]
    same_place |= f".{later}(" in bug.code and target is not None and target.name in finding.case.apis()
    same_line = not (bug.site and finding.diagnosis.site) or bug.site == finding.diagnosis.site
    return finding.identity.kind is Kind.CRASH and same_place and finding.diagnosis.signal == bug.signal and same_line


def hunt(bugs: list[known.Bug], examiner: Examiner, catalog: Catalog, arguments: argparse.Namespace) -> int:
    """Fuzz one API in a fresh folder. The run ends early once all of its rows are found."""
    found: dict[known.Bug, tuple[float, Finding]] = {}

    def watch(campaign: Campaign) -> None:
        for bug, finding in itertools.product(bugs, campaign.findings()):
            if matches(bug, finding, catalog):
                found.setdefault(bug, (campaign.elapsed, finding))
        if len(found) == len(set(bugs)):
            campaign.stopped_by = signal.SIGTERM

    side, findings = bugs[0].side, []
    budget = {"sides": [side], "seconds": 2 * arguments.seconds} if side else {"seconds": arguments.seconds}
    budget["gpus"] = GpuOptions(arguments.device)
    try:
        with fresh_campaign(
            examiner, catalog, [bugs[0].api], jobs=arguments.jobs, seed=arguments.seed, **budget
        ) as run:
            run_campaign(run, watch)
        findings = run.findings()
        others = "; ".join(f"{one.diagnosis.signal} {one.diagnosis.site or one.identity.category}" for one in findings)
        others = f"{run.accepted} of {run.calls} calls accepted; found instead: {others or 'nothing'}"
    except FuzzcrashError as error:
        others = str(error)
    for bug in bugs:
        verdict = f"found after {found[bug][0]:.0f} s" if bug in found else f"MISSED ({others})"
        print(f"{bug.id} {bug.api} {bug.signal or bug.side} {bug.site}: {verdict}", flush=True)
        for finding in ([found[bug][1]] if bug in found else findings) if arguments.show else ():
            print(finding.diagnosis.title, render.body(finding.case), "", sep="\n", flush=True)
    return sum(bug in found for bug in bugs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--python")
    parser.add_argument("--seconds", type=float, default=30, help="for a crash; a wrong result gets twice that")
    parser.add_argument("--kind", choices=["crash", "wrong-result"], action="append", help="default: both")
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the rows whose id starts so")
    parser.add_argument("--show", action="store_true", help="print the finding that counts, or all if none does")
    parser.add_argument(
        "--device", choices=["cpu", "gpu", "dry"], default="cpu", help="the last two take the GPU's rows"
    )
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    add_weight_option(parser)
    arguments = parser.parse_args()
    set_weights(arguments)
    with open_examiner(probe(arguments.python)) as (examiner, catalog):
        version = catalog.versions["tensorflow"]
        for kind in arguments.kind or ["crash", "wrong-result"]:
            crashes = known.crashes(arguments.file, version, gpu=arguments.device != "cpu")
            bugs = crashes if kind == "crash" else known.mismatches(arguments.file, version)
            bugs = [bug for bug in bugs if re.match(arguments.rows, bug.id)]
            runs = dict.fromkeys((bug.api, bug.side) for bug in bugs)
            found = sum(hunt([b for b in bugs if (b.api, b.side) == run], examiner, catalog, arguments) for run in runs)
            print(f"TensorFlow {version}, {kind}: {found} of {len(bugs)} found ({found / (len(bugs) or 1):.0%})")


if __name__ == "__main__":
    main()
