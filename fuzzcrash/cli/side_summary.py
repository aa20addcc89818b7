"""What the summary of a run says of each side: how many cases agreed, differed and were skipped, and why."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from fuzzcrash.compare.comparison import Reason
from fuzzcrash.store.campaign_state import Progress, Standing, Tally

_WORDS = {reason.value: reason.words for reason in Reason}


def document(standing: Standing, progress: Mapping[str, Progress]) -> dict[str, dict[str, Any]]:
    """The counts of each side, as `run --json` has them."""
    sides = {}
    for side in dict.fromkeys([*standing.compared, *standing.tallies]):
        tally = standing.tallies.get(side, Tally())
        sides[side] = {
            "cases": standing.compared.get(side, 0),
            "refused": standing.refused.get(side, 0),
            "unanswered": standing.unanswered.get(side, 0),
            "agreed": tally.agreed,
            "differed": tally.differed,
            "skipped": dict(Counter(tally.skipped).most_common()),
            "invalid": tally.invalid,
            "given_up": {name: one.hopeless[side] for name, one in progress.items() if side in one.hopeless},
        }
    return sides


def lines(standing: Standing, progress: Mapping[str, Progress]) -> Iterator[str]:
    for side, counts in document(standing, progress).items():
        agreed, differed, skipped = counts["agreed"], counts["differed"], sum(counts["skipped"].values())
        share = skipped / (agreed + differed + skipped or 1)
        yield f"Under {side}: {agreed:,} agreed, {differed:,} differed, {skipped:,} skipped ({share:.0%})"
        for reason, cases in counts["skipped"].items():
            yield f"  {cases:,} {reason}: {_WORDS.get(reason, 'this version does not know the reason')}"
        if counts["invalid"]:
            yield f"  Not counted: {counts['invalid']:,} generated calls that eager mode refused"
        if reasons := Counter(counts["given_up"].values()).most_common():
            yield f"  Targets given up: {', '.join(f'{targets:,} {reason}' for reason, targets in reasons)}"
