"""Eager mode against eager mode, in two processes with differently filled heaps, over the whole shipped corpus."""

import argparse
import contextlib
from collections import Counter
from dataclasses import replace

from fuzzcrash.compare import differences, preconditions
from fuzzcrash.compare.judge import Judge
from fuzzcrash.compare.variations import can_be_compared
from fuzzcrash.generate.valid import seeds
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.triage.confirm.confirm import open_examiner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python")
    with open_examiner(probe(parser.parse_args().python)) as (examiner, catalog):
        cases = [case for cases in seeds.load([seeds.shipped_folder()], catalog).values() for case in cases]
        counts = Counter[str]()
        with contextlib.closing(Judge(examiner)) as one, contextlib.closing(Judge(examiner)) as other:
            for case in cases:
                pure = can_be_compared(case) and all(
                    preconditions.is_comparable(catalog.get(api)) for api in case.apis()
                )
                expected = one.runner.ask(case) if pure else None
                if not isinstance(expected, list):
                    counts["random, stateful or not made of tensors"] += 1
                    continue
                actual = other.runner.ask(case, "heap")
                if isinstance(actual, list) and not differences.differences(expected, actual, "float64"):
                    counts["agree"] += 1
                    continue
                verdict = one.verdict(replace(case, side="heap"))
                counts[category := verdict.category if verdict else "differ, and the oracle lets them pass"] += 1
                print(f"{case.apis()[-1]}: {category}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
