"""Run the shipped corpus's valid calls of the ops with a GPU kernel on the dry driver. None should give a finding."""

import argparse
import contextlib
import re
from collections import Counter
from dataclasses import replace

from fuzzcrash.case import render
from fuzzcrash.case.config import ON_A_GPU, Device, Guard, Mode
from fuzzcrash.catalog.skips import skip_reason
from fuzzcrash.sandbox.child import Options
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.gpu.dry import open_dry
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage.confirm.confirm import open_examiner
from fuzzcrash.triage.confirm.dry_rules import likely_objection
from fuzzcrash.triage.diagnose.diagnosis import diagnose

_CASES_OF_A_CHILD = 400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["tf.raw_ops.*"])
    parser.add_argument("--python")
    parser.add_argument("--errors", action="store_true", help="print the last error of each op that accepts no call")
    arguments = parser.parse_args()
    with open_examiner(probe(arguments.python)) as (examiner, catalog), open_dry(examiner.sandbox, 2 << 30) as sandbox:
        examiner = replace(examiner, sandbox=sandbox)
        ops = [
            one.name for one in catalog.match(arguments.patterns) if not skip_reason(one, sandbox.layers, [Device.GPU])
        ]
        cases = [
            (op, case) for op in ops for case in examiner.controls.valid_calls(op) if case.config.mode is Mode.EAGER
        ]
        done, counts, accepted, errors = 0, Counter[str](), set(), {}
        while batch := cases[done : done + _CASES_OF_A_CHILD]:
            with contextlib.closing(
                sandbox.child(replace(ON_A_GPU, guard=Guard.OVERFLOW), Options(4 << 30, placed=True))
            ) as child:
                outcomes = child.run([render.for_the_search(case) for _, case in batch], 10, cpu_clock=True)
            done += len(outcomes)
            for (op, _), outcome in zip(batch, outcomes, strict=False):
                accepted |= {op} if outcome.ending is Ending.RETURNED else set()
                errors[op] = re.sub(r"\s+", " ", outcome.text)[:200]
            if outcomes[-1].failed and not outcomes[-1].blocked:
                case = cases[done - 1][1].configured(device=Device.GPU, guard=Guard.OVERFLOW)
                found = examiner.examine(case)
                counts["findings" if found else "crashes that do not count"] += 1
                seen = diagnose(outcomes[-1], case, examiner.ops)
                print(f"{seen.title}: {'A FINDING' if found else likely_objection(seen.log)}", flush=True)
        for op in (op for op in ops if arguments.errors and op not in accepted):
            print(op, errors.get(op, "has no valid call"))
        print(f"{done:,} calls, {counts['findings']} findings, {counts['crashes that do not count']} other crashes")
        print(f"{len(accepted)} of {len(ops)} ops with a GPU kernel accept a call ({len(accepted) / len(ops):.1%})")


if __name__ == "__main__":
    main()
