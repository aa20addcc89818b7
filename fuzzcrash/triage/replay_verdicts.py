"""What a replay can say, and what its verdicts on several versions come to."""

import re
from collections.abc import Mapping
from itertools import pairwise

from fuzzcrash.enums import TextEnum

NO_MEMORY = r"^(ResourceExhausted|Memory)Error|OOM when allocating|std::bad_alloc|Unable to allocate"
# What this version or this machine lacks says nothing about whether the bug is there.
LACKING = re.compile(
    r"^(ModuleNotFound|Import|Attribute|Name)Error|undefined symbol|cannot open shared object|Op type not registered"
    r"|unexpected keyword argument|required (positional|keyword-only) argument|NodeDef mentions attr|No attr named"
    r"|Could not find (valid )?device for node|No OpKernel was registered|No registered '\w+' OpKernel"
    r"|not in (the )?list of allowed values"
    r"|Detected unsupported operations|must be a compile-time constant|XLA compilation requires"
    rf"|[Cc]ould not find compiler|{NO_MEMORY}"
)


class ReplayVerdict(TextEnum):
    FAILS = "fails"
    DIFFERS = "fails differently"
    GONE = "gone"
    CANNOT_RUN = "cannot run"


def version_key(version: str) -> list[int]:
    """Sorts a nightly before a release candidate, and both before their release."""
    numbers = [int(part) for part in re.findall(r"\d+", version[:40], re.ASCII)] + [0] * 3
    return [
        *numbers[:3],
        0 if "dev" in version else 1 if re.search("rc|a|b", version) else 2,
        numbers[3 % len(numbers)],
    ]


def history(verdicts: Mapping[str, ReplayVerdict]) -> str:
    """Where a bug appears and where it is fixed, among the versions that could run it."""
    known = sorted((version for version in verdicts if verdicts[version] != ReplayVerdict.CANNOT_RUN), key=version_key)
    changes = [
        f"{'fixed' if verdicts[later] == ReplayVerdict.GONE else 'appears'} after {earlier}, by {later}"
        for earlier, later in pairwise(known)
        if (verdicts[earlier] == ReplayVerdict.GONE) != (verdicts[later] == ReplayVerdict.GONE)
    ]
    if changes or len(known) < 2:
        return "; ".join(changes)
    return "in none of these versions" if verdicts[known[0]] == ReplayVerdict.GONE else "in all of these versions"
