"""What a replay can say, and what its verdicts on several versions come to."""

from itertools import pairwise

from fuzzcrash.triage.finding import version_key

FAILS, DIFFERS, GONE, CANNOT_RUN = "fails", "fails differently", "gone", "cannot run"


def history(verdicts: dict[str, str]) -> str:
    """Where a bug appears and where it is fixed, among the versions that could run it."""
    known = sorted((version for version in verdicts if verdicts[version] != CANNOT_RUN), key=version_key)
    changes = [
        f"{'fixed' if verdicts[later] == GONE else 'appears'} after {earlier}, by {later}"
        for earlier, later in pairwise(known)
        if (verdicts[earlier] == GONE) != (verdicts[later] == GONE)
    ]
    if changes or len(known) < 2:
        return "; ".join(changes)
    return "in none of these versions" if verdicts[known[0]] == GONE else "in all of these versions"
