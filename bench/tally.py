"""Sum up a finished campaign: crashing ops, memory errors, reach, and whether its scripts kill plain Python."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

from common import ops_of

from fuzzcrash.catalog.load import load_catalog
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.runner import open_sandbox
from fuzzcrash.store.database import Database
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Kind

GROUPS = {
    "raw ops with a CPU kernel": lambda target: target.op and target.has_cpu_kernel,
    "tf.* functions": lambda target: target.kind == "function" and not target.name.startswith("tf.keras."),
    "Keras layers": lambda target: target.kind == "layer",
    "Keras functions": lambda target: target.kind == "function" and target.name.startswith("tf.keras."),
    "methods": lambda target: target.kind == "method",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--python")
    parser.add_argument("--scripts", action="store_true", help="run each script that is neither flaky nor silent")
    arguments = parser.parse_args()
    store = Store(arguments.out).refresh()
    crashes = [finding for finding in store.findings.values() if finding.identity.kind == Kind.CRASH]
    with open_sandbox(replace(probe(arguments.python), without=("shim",))) as sandbox:
        catalog = load_catalog(sandbox)
        tallies = Database(arguments.out).tallies(catalog.versions["tensorflow"])
        print(f"calls: {sum(tally.calls for tally in tallies.values()):,}")
        for name, belongs in GROUPS.items():
            group = [target.name for target in catalog.targets if belongs(target)]
            reached = sum(one in tallies and tallies[one].accepted > 0 for one in group)
            print(f"{name}: {reached} of {len(group)} accepted a call ({reached / len(group):.1%})")
        minimized = sum(finding.repro.minimized for finding in crashes)
        print(f"crashes: {len(crashes)} in {len(ops_of(crashes, catalog))} ops, {minimized} minimized")
        errors = [finding for finding in crashes if finding.identity.category in MEMORY_ERRORS]
        print(f"memory errors: {len(errors)} in {len(ops_of(errors, catalog))} ops")
        print(dict(Counter(finding.identity.category for finding in store.findings.values()).most_common()))
        if arguments.scripts:
            sure, died = [one for one in crashes if not (one.repro.flaky or one.repro.silent)], 0
            for finding in sure:
                outcome = sandbox.interpreter(store.path(finding.id).with_suffix(".py").read_text())
                died += outcome.failed and outcome.signal == finding.diagnosis.signal
                if outcome.signal != finding.diagnosis.signal:
                    got = outcome.signal or outcome.ending.value
                    print(f"{finding.id}: recorded {finding.diagnosis.signal}, got {got}", flush=True)
            print(f"scripts: {died} of {len(sure)} that are neither flaky nor silent died of their signal")


if __name__ == "__main__":
    main()
