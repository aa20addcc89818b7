"""Whole programs: the distinct faults of a run, those of a blind baseline, and the known bugs that each way finds.

programs.py run [--seconds 600] [--sides eager] [--programs 10000]    one campaign, and what it has found
programs.py baseline ROWS.jsonl                                       the baseline's failures, grouped by `import`
programs.py recall KNOWN.jsonl [--python PATH]                        known bugs, by `run --programs` and `import`
"""

import argparse
import json
import re
import signal
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from common import add_weight_option, fresh_campaign, set_weights

from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.campaign.state import Campaign
from fuzzcrash.case import programs
from fuzzcrash.case.model import Case
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.minimizer.scripts.import_script import import_script
from fuzzcrash.minimizer.scripts.traced_programs import worst_program
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.confirm.confirm import Examiner, open_examiner
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Severity
from fuzzcrash.triage.script import repro

IMPORTS = "import numpy as np\nimport tensorflow as tf\n"


def size(case: Case) -> int:
    """The calls of a case, with those inside its blocks."""
    return len(programs.statements_of(case)) if case.is_program else len(case.calls)


def describe(found: list[Finding]) -> None:
    shown = [one for one in found if one.identity.severity is not Severity.NONE and one.repro.confirmed and one.case]
    on_a_side = [one for one in shown if one.case.side]
    for one in found:
        print(one.id, one.history.count, one.diagnosis.title[:150])
    print(f"{len(shown)} confirmed findings in the default view, {len(on_a_side)} of them on a side")
    print(f"by class: {dict(Counter(str(one.identity.category) for one in on_a_side))}")
    print(f"median calls: {statistics.median([size(one.case) for one in shown] or [0])}")


def run(examiner: Examiner, catalog: Catalog, arguments: argparse.Namespace) -> None:
    def watch(campaign: Campaign) -> None:
        if campaign.standing.programs >= arguments.programs:
            campaign.stopped_by = signal.SIGTERM

    options = {"sides": arguments.sides, "seconds": arguments.seconds, "seed": arguments.seed, "jobs": 1}
    settings = Settings(
        arguments.patterns, programs=True, out=arguments.out, corpus=arguments.out / "corpus", **options
    )
    run_campaign(campaign := Campaign(settings, examiner, catalog), watch)
    standing = campaign.standing
    describe(campaign.findings())
    ops = [name for name in standing.used_in_programs if catalog.get(name).op]
    print(f"{standing.programs:,} programs called {len(standing.used_in_programs)} targets, {len(ops)} of them raw ops")
    print(standing.tallies, campaign.status().time, sep="\n")


def scripts_of_the_baseline(path: Path) -> Iterator[tuple[str, Script]]:
    """Each program of a row that fails, with its side. A program that cannot be traced is no fault."""
    for row in map(json.loads, path.read_text().splitlines()):
        for program in row.get("programs", []) if row["kind"] != "totals" else ():
            if not row["message"].startswith(("ValueError", "TypeError")):
                steps = "".join(f"    {name} = {code}\n" for name, code in program["steps"].items())
                source = IMPORTS + "C = lambda values, dtype: tf.constant(np.array(values, dtype))\n"
                source += (
                    f"def f({', '.join(program['inputs'])}):\n{steps}    return [{', '.join(program['outputs'])}]\n"
                )
                source += (
                    f"tf.function(f, autograph=False).get_concrete_function({', '.join(program['inputs'].values())})"
                )
                yield row["mode"], Script(source)


def baseline(examiner: Examiner, catalog: Catalog, arguments: argparse.Namespace) -> None:
    (store := Store(arguments.out)).create()
    for side, script in scripts_of_the_baseline(arguments.file):
        if found := worst_program(script, [side], examiner, catalog):
            store.add(found, repro.script(found, examiner.sandbox.environment))
    describe(list(store.findings.values()))


def is_the_fault_of(imported: Finding, found: Finding) -> bool:
    """Whether a campaign's finding is the bug that importing a row gives."""
    own, other = imported.identity, found.identity
    passes = [one.diagnosis.cause and one.diagnosis.cause.argument for one in (imported, found)]
    ops = [set(one.case.apis()) - {programs.MASK} if one.case else set() for one in (imported, found)]
    is_alike = own.fault == other.fault == "mismatch" and passes[0] == passes[1] and own.api == other.api
    return own.signature == other.signature or (is_alike and other.severity is own.severity and ops[1] <= ops[0])


def hunt(row: dict, imported: Finding | None, examiner: Examiner, catalog: Catalog, arguments) -> bool:
    def watch(campaign: Campaign) -> None:
        if imported and any(is_the_fault_of(imported, one) for one in campaign.findings()):
            campaign.stopped_by = signal.SIGTERM

    options = {"sides": [row["mode"]], "seconds": arguments.seconds, "seed": arguments.seed, "jobs": 1}
    with fresh_campaign(examiner, catalog, [row["api"]], programs=True, **options) as campaign:
        run_campaign(campaign, watch)
    is_found = campaign.stopped_by is not None
    verdict = "found" if is_found else "MISSED"
    print(f"  run: {verdict} after {campaign.elapsed:.0f} s, {campaign.standing.programs} programs")
    for one in campaign.findings():
        print(f"    {one.history.count} x {one.diagnosis.title[:150]}")
    print(f"    { ({name: round(seconds) for name, seconds in campaign.status().time['1'].items() if seconds >= 1}) }")
    return is_found


def recall(examiner: Examiner, catalog: Catalog, arguments: argparse.Namespace) -> None:
    rows = map(json.loads, arguments.file.read_text().splitlines())
    for row in (row for row in rows if re.match(arguments.rows, row["id"])):
        outcome = row["results"].get(catalog.versions["tensorflow"], {}).get("outcome", "")
        if outcome == "mismatch" or outcome.startswith("SIG"):
            try:
                imported = import_script(Script(IMPORTS + row["code"]), row["id"], examiner, catalog, [row["mode"]])
            except FuzzcrashError:
                imported = None
            print(f"{row['id']} {row['api']}\n  import: {imported.diagnosis.title[:150] if imported else 'MISSED'}")
            hunt(row, imported, examiner, catalog, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["run", "baseline", "recall"])
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--python")
    parser.add_argument("--out", type=Path, help="where to keep the findings (default: nowhere)")
    parser.add_argument("--seconds", type=float, help="default: 600 for a run, and 120 for each known bug")
    parser.add_argument("--programs", type=int, default=10**9, help="end a run after so many programs")
    parser.add_argument("--patterns", nargs="+", default=[])
    parser.add_argument("--sides", nargs="+", default=[])
    parser.add_argument("--rows", default="p|c113", metavar="REGEX", help="only the rows whose id starts so")
    parser.add_argument("--seed", type=int, default=1)
    add_weight_option(parser)
    arguments = parser.parse_args()
    set_weights(arguments)
    arguments.seconds = arguments.seconds or (600 if arguments.part == "run" else 120)
    with tempfile.TemporaryDirectory() as folder, open_examiner(probe(arguments.python)) as (examiner, catalog):
        arguments.out = arguments.out or Path(folder, "crashes")
        {"run": run, "baseline": baseline, "recall": recall}[arguments.part](examiner, catalog, arguments)


if __name__ == "__main__":
    main()
