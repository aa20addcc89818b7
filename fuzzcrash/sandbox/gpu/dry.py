"""The dry driver as a sandbox's GPU: how it is opened, and what it says in a log. Its code is in `harness/dry`."""

import contextlib
import os
import re
from collections.abc import Iterator

from fuzzcrash.case.config import ON_A_GPU
from fuzzcrash.case.sides.gpu import on_the_gpu
from fuzzcrash.errors import CannotRun, GpuLost
from fuzzcrash.sandbox.pin import Pin
from fuzzcrash.sandbox.runner import Sandbox

OTHER_FILLS = (1, -1)
"""What device memory is filled with in place of zeros, to see whether a crash depends on it: a plausible count or
index, and one that is not.
"""
_READS_THE_FILL = on_the_gpu("__answer__ = (tf.constant([5], tf.int64) * 2).numpy()[0]")
_LONGEST_PROOF = 60.0


def pin(memory: int) -> Pin:
    return Pin("0", memory, "", dry=True, fault=os.environ.get("FUZZCRASH_DRY_FAULT", ""))


@contextlib.contextmanager
def open_dry(sandbox: Sandbox, memory: int) -> Iterator[Sandbox]:
    """The sandbox on the dry driver. Raises CannotRun unless TensorFlow starts a GPU on it."""
    if not sandbox.environment.dry_driver():
        raise CannotRun("--device dry needs the dry driver. Install fuzzcrash again with a C compiler at hand.")
    with sandbox.with_gpu(pin(memory)) as able:
        try:
            (outcome,) = able.with_pin(fill=1).with_timeout(_LONGEST_PROOF).fork([_READS_THE_FILL], ON_A_GPU)
            failure = "" if outcome.text == "1" else "it does not take its device memory from the dry driver"
        except GpuLost as error:
            failure = str(error).removeprefix("RuntimeError: ")
        if failure:
            raise CannotRun(
                f"{sandbox.environment.python} cannot use --device dry ({failure}). "
                "It needs a `tensorflow` wheel for CUDA 11 or 12, which is 2.5 or newer, and not `tensorflow-cpu`."
            )
        yield able


def doubt(log: str) -> str:
    """Why the driver may have taken the process where a real one would not have, or ""."""
    found = re.search(r"^fuzzcrash: dry doubt: (.*)", log, re.MULTILINE)
    return found[1] if found else ""


def read_unknown_memory(log: str) -> bool:
    """Whether the host has read device memory that a kernel should have written. If not, no fill can matter."""
    return "\nfuzzcrash: dry read\n" in log
