"""Ops that crash, and those with a memory error, without one part of the search at a time. Nothing is minimized."""

import argparse
from random import Random

from common import fresh_campaign, ops_of

from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.case.config import Mode
from fuzzcrash.generate.weights import WEIGHTS, Weights
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.triage.confirm.confirm import open_examiner
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Kind

WEIGHTS_WITHOUT = {
    "nothing": {},
    "probes": {"probe_comparisons": 0.0},
    "later-stages": {"stages_of_a_sweep": 1},
    "steering": {"deaths_in_steering": 0},
    "fruitful-moves": {"fruitful_moves_first": 0},
    "exact-bounds": {"exact_bounds": 0},
}
MODES_WITHOUT = {"graph-and-xla": [Mode.EAGER, Mode.SESSION], "session": [Mode.EAGER, Mode.GRAPH, Mode.XLA]}


def main() -> None:
    parts = [*WEIGHTS_WITHOUT, *MODES_WITHOUT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python")
    parser.add_argument("--without", choices=parts, nargs="+", default=parts)
    parser.add_argument("--ops", type=int, default=200, help="a fixed random sample of tf.raw_ops")
    parser.add_argument("--seconds", type=float, default=90, help="for each run")
    parser.add_argument("--seed", type=int, default=2)
    arguments = parser.parse_args()
    with open_examiner(probe(arguments.python)) as (examiner, catalog):
        ops = sorted(target.name for target in catalog.targets if target.op and target.has_cpu_kernel)
        ops = Random(0).sample(ops, arguments.ops)
        for part in arguments.without:
            vars(WEIGHTS).update(vars(Weights()) | WEIGHTS_WITHOUT.get(part, {}))
            settings = {"seconds": arguments.seconds, "jobs": 1, "seed": arguments.seed, "minimize": False}
            settings |= {"modes": MODES_WITHOUT[part]} if part in MODES_WITHOUT else {}
            with fresh_campaign(examiner, catalog, ops, **settings) as run:
                run_campaign(run)
            crashes = [one for one in run.findings() if one.identity.kind is Kind.CRASH and one.repro.confirmed]
            memory = [one for one in crashes if one.identity.category in MEMORY_ERRORS]
            counts = f"{len(ops_of(crashes, catalog))} ops crash, {len(ops_of(memory, catalog))} with a memory error"
            print(f"without {part}: {counts}; {len(crashes)} findings, {run.calls:,} calls", flush=True)


if __name__ == "__main__":
    main()
