"""A summary of a campaign's coverage: the blocks of each target, and the kernels that are reached least."""

from collections.abc import Mapping

from fuzzcrash.campaign.schedule import Schedule
from fuzzcrash.generate.mutate.repair import without_boilerplate
from fuzzcrash.native.coverage import Coverage
from fuzzcrash.store.status import CoverageSummary, Kernel

_MOST_KERNELS = 40


def take(coverage: Coverage, schedule: Schedule) -> CoverageSummary:
    numbers: Mapping[str, int] = schedule.numbers
    counts, kernels, rows = coverage.by_owner(), coverage.kernels(), []
    for name, progress in schedule.progress.items():
        # An op that accepts calls and was first in no kernel shares another op's.
        if schedule.targets[name].op and progress.known.error and (numbers[name] in kernels or not progress.accepted):
            error = without_boilerplate(progress.known.error).partition(": ")[2]
            rows.append(Kernel(name, *kernels.get(numbers[name], (0, 0)), error[:300]))
    rows.sort(key=lambda row: (not row.total, row.reached / (row.total or 1), row.target))
    blocks = {name: int(counts[number]) for name, number in numbers.items() if counts[number]}
    return CoverageSummary(dict(sorted(blocks.items(), key=lambda item: -item[1])), rows[:_MOST_KERNELS])
