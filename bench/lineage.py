"""The share of a campaign's cases that descend from a draw of Hypothesis: of a whole call, or of an edge case.

A case counts if it is a drawn call, if it differs from its seed and took a drawn edge case, or if it was made from a
case that counts. A case of the corpus, a guess, and whatever only repairs or cheap choices made of those do not.
The sweep of ties lists its cases in full and draws nothing, so those are counted apart.
"""

import argparse
import hashlib
import json
import tempfile
from collections import Counter
from pathlib import Path

from common import fresh_campaign

from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.case.model import FORMS, Case
from fuzzcrash.case.traits import in_form
from fuzzcrash.generate.explorer import Explorer
from fuzzcrash.generate.search import Proposal, Source
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.triage.confirm.confirm import open_examiner

CALL, OWN_EDGE, EARLIER_EDGE, NEITHER = KINDS = (
    "a drawn call, or made from one",
    "a drawn edge case of its own",
    "made from a case with a drawn edge case",
    "no draw",
)
SWEPT = "the sweep of ties"


def _key(case: Case | None) -> str:
    """A change of form alone, as a traced mode makes, is no change."""
    return case and hashlib.sha1(repr(in_form(case, "tensor", FORMS).calls).encode()).hexdigest()


def watch_the_search(path: Path) -> None:
    """Have each lane note the cases that it runs. Lanes are forks, so they write to a file."""
    learn, start = Explorer.learn, Explorer.__init__

    def note(*row: object) -> None:
        with path.open("a") as file:
            print(json.dumps(row), file=file)

    def starting(self: Explorer, *arguments: object) -> None:
        start(self, *arguments)
        for case in self.known.valid:
            note(_key(case), None, "", False, False)

    def noting(self: Explorer, proposal: Proposal, outcome: Outcome) -> None:
        note(_key(proposal.case), _key(proposal.parent), proposal.source.name, proposal.edges > 0, True)
        learn(self, proposal, outcome)

    Explorer.learn, Explorer.__init__ = noting, starting


def count(path: Path) -> Counter[str]:
    """A case keeps the lineage that it had when it was first seen, so a call of the corpus never becomes a draw."""
    lineage, counts = dict[str, str](), Counter[str]()
    for case, parent, source, has_edge, has_run in map(json.loads, path.read_text().splitlines()):
        inherited = lineage.get(parent, NEITHER)
        if source == Source.DRAWN_CALL.name:
            kind = lineage.get(case, CALL)
        elif inherited == CALL:
            kind = CALL
        elif has_edge and case != parent:
            kind = OWN_EDGE
        else:
            kind = NEITHER if inherited == NEITHER else EARLIER_EDGE
        lineage.setdefault(case, kind)
        counts[SWEPT if source == Source.SWEEP.name else kind] += has_run
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with open_examiner(probe()) as (examiner, catalog), tempfile.TemporaryDirectory() as folder:
        watch_the_search(Path(folder, "cases"))
        budget = {"seconds": arguments.seconds, "seed": arguments.seed, "jobs": 1}
        with fresh_campaign(examiner, catalog, arguments.patterns, **budget) as run:
            run_campaign(run)
        counts = count(Path(folder, "cases"))
    # The search does not see the corpus's calls as they are tried, nor the cases that are compared.
    counts[NEITHER] += max(run.calls - counts.total(), 0)
    print(f"{counts.pop(SWEPT, 0):,} cases come from {SWEPT}. Of the others:")
    for kind in KINDS:
        print(f"{counts[kind] / counts.total():6.1%}  {kind}")
    print(f"{1 - counts[NEITHER] / counts.total():6.1%}  of {counts.total():,} cases descend from a draw")


if __name__ == "__main__":
    main()
