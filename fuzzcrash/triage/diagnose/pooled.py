"""What triage does about TensorFlow's pooling allocators.

Forks use the system's allocator, where plain TensorFlow pools blocks under oneDNN. That hides one fault: the pool
rounds each size up, so a size just below 2**64 becomes a tiny block where the system would refuse it.
"""

import math
import re

from fuzzcrash.case import dtypes
from fuzzcrash.case.config import Allocator, Device, RunConfig
from fuzzcrash.case.model import Case
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Category

_NOT_USED_BY_FORKS = {Device.CPU: Allocator.POOLED}
"""For each device where they differ, the allocator that plain TensorFlow uses and a fork does not."""
_ROUNDING = 256
_REFUSAL = re.compile(r"OOM when allocating tensor with shape\[([\d,]+)\] and type (\w+)")
_DTYPE_WORDS = {"float": "float32", "double": "float64", "half": "float16"}


def would_wrap(error: str) -> bool:
    """Whether an error refuses a tensor whose size the pool would round up to zero."""
    if not (found := _REFUSAL.search(error)) or (dtype := _DTYPE_WORDS.get(found[2], found[2])) not in dtypes.DATA:
        return False
    size = dtypes.width(dtype) * math.prod(map(int, filter(None, found[1].split(","))))
    return 2**64 - _ROUNDING < size < 2**64


def retry_of(case: Case, config: RunConfig, error: str) -> Case | None:
    """The case under the pool, if it has raised this error in a fork with `config` and the pool might crash instead."""
    allocator = _NOT_USED_BY_FORKS.get(config.device)
    return case.configured(onednn=True, allocator=allocator) if allocator and would_wrap(error) else None


def needs_the_pool(case: Case) -> bool:
    return case.config.allocator is Allocator.POOLED


def place_at_fault(case: Case | None, category: Category, place: str) -> str:
    """The place for a fault's signature, given the one that its stack shows.

    Each kernel that fills the pool's tiny block faults in its own code, and one fix to the pool mends them all.
    """
    return "the pooling allocator" if case and needs_the_pool(case) and category in MEMORY_ERRORS else place


def in_the_usual_allocator(case: Case) -> Case:
    """The case without the allocator that the search uses on a GPU to expose overruns. Other cases are unchanged."""
    return case.configured(allocator=Allocator.USUAL) if case.config.allocator is Allocator.UNPOOLED else case
