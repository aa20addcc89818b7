"""Which parsers TensorFlow promises to be safe on untrusted data, and which it does not."""

import re
from collections.abc import Iterable

from fuzzcrash.sandbox.runtime import TENSORFLOW
from fuzzcrash.triage.diagnose.crash_log import Fault

# These match the last part of a name without its underscores, so one pattern serves an op and its Python function.
_SAFE = re.compile(
    r"(Decode(Png|Bmp|Gif|Image|Wav|Raw|PaddedRaw|CSV|Proto)|(Experimental|Make)?CSVDataset"
    r"|(Experimental)?Parse(Tensor|(Single)?(Sequence)?Example(Dataset)?))(V\d)?",
    re.IGNORECASE,
)
_UNSAFE_FORMATS = re.compile(r"jpeg|webp|jxl", re.IGNORECASE)
_UNSAFE = re.compile(rf"Decode(AndCrop)?({_UNSAFE_FORMATS.pattern})", re.IGNORECASE)
# The kernels that parse Examples hand their work to these functions, which may run on other threads.
_EXAMPLE_PARSER = re.compile(r"tensorflow::(?:\w+::)*Fast(Parse\w*Example)\b")


def _has(pattern: re.Pattern[str], callers: Iterable[str]) -> bool:
    return any(pattern.fullmatch(name.rpartition(".")[2].replace("_", "")) for name in callers)


def _shows_an_unsafe_format(fault: Fault) -> bool:
    """Whether an unsafe format's decoder is on the stack. DecodeImage picks one by the first bytes of its data."""
    return any(_UNSAFE_FORMATS.search(frame.function) for frame in fault.frames)


def _shows_a_safe_kernel(fault: Fault) -> bool:
    """Whether a safe parser's kernel is on the stack. In a graph, only the stack tells which op was running."""
    functions = [] if fault.guessed else [frame.function for frame in fault.frames]
    parsers = (found[1] for function in functions if (found := _EXAMPLE_PARSER.match(function)))
    return _has(_SAFE, [*parsers, *map(TENSORFLOW.op_of, functions)])


def in_a_safe_parser(callers: list[str], fault: Fault) -> bool:
    """Whether a fault is in a safe parser. `callers` are the names of the ops and APIs that have met it."""
    is_safe = _has(_SAFE, callers) or (_shows_a_safe_kernel(fault) and not _has(_UNSAFE, callers))
    return is_safe and not _shows_an_unsafe_format(fault)


def in_an_unsafe_parser(callers: list[str], fault: Fault) -> bool:
    return _has(_UNSAFE, callers) or (_has(_SAFE, callers) and _shows_an_unsafe_format(fault))
