"""The one fault that forks hide. They use the system's allocator, where plain TensorFlow pools blocks under oneDNN.

The pool rounds each size up, so one just below 2**64 becomes a tiny block where the system would refuse it.
"""

import math
import re

from fuzzcrash.case import dtypes
from fuzzcrash.case.config import Allocator, Device, RunConfig
from fuzzcrash.case.model import Case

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
    if would_wrap(error) and config.device == Device.CPU:
        return case.configured(onednn=True, allocator=Allocator.POOLED)
    return None
