"""Run every valid call of the shipped corpus under exact bounds, with oneDNN on and off. None should crash."""

import argparse
import contextlib

from fuzzcrash.case import render
from fuzzcrash.case.config import Guard, RunConfig
from fuzzcrash.generate.valid import seeds
from fuzzcrash.sandbox.child import Options
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage.confirm.confirm import open_examiner
from fuzzcrash.triage.diagnose.diagnosis import diagnose

_CASES_OF_A_CHILD = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python")
    parser.add_argument("--guard", default="exact")
    arguments = parser.parse_args()
    with open_examiner(probe(arguments.python)) as (examiner, catalog):
        cases = [case for cases in seeds.load([seeds.shipped_folder()], catalog).values() for case in cases]
        for onednn in True, False:
            done = accepted = alarms = 0
            while batch := cases[done : done + _CASES_OF_A_CHILD]:
                with contextlib.closing(
                    examiner.sandbox.child(RunConfig(onednn=onednn, guard=Guard(arguments.guard)), Options(4 << 30))
                ) as child:
                    outcomes = child.run([render.for_the_search(case) for case in batch], 10)
                done += len(outcomes)
                accepted += sum(outcome.ending is Ending.RETURNED for outcome in outcomes)
                if outcomes[-1].failed:
                    alarms, seen = alarms + 1, diagnose(outcomes[-1], cases[done - 1], examiner.ops)
                    print(f"{seen.title}, in {seen.identity.signature.place}\n{render.body(cases[done - 1])}")
            print(f"oneDNN {'on' if onednn else 'off'}: {done:,} calls, {accepted:,} accepted, {alarms} alarms")


if __name__ == "__main__":
    main()
