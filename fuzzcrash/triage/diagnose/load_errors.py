"""Say why an op library does not load, from the loader's error and the symbols that TensorFlow has."""

import contextlib
import re
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from fuzzcrash.native.symbols import demangle, simplify

UNDEFINED = re.compile(r"(/[^:]*?\.so[\d.]*): undefined symbol: (\w+)")
_MISSING_FILE = re.compile(r"([\w.+-]+): cannot open shared object file")
_CUDA_PART = r"(cu(da|dart|blas|dnn|fft|rand|solver|sparse|tensor|pti)|nccl|nvrtc)"
_CUDA_SYMBOL = re.compile(rf"_*({_CUDA_PART}|cu)[A-Z]")
_CUDA_FILE = re.compile(rf"lib{_CUDA_PART}[A-Z._-]")
_GPU_PART_OF_TENSORFLOW = re.compile(r"GpuDevice|Get(Gpu|Cuda)Stream|stream_executor::(gpu|cuda)::")
# TensorFlow's guide has authors put their own kernels in `tensorflow::functor`.
_TENSORFLOW_SYMBOL = re.compile(r"TFE?_|_Z(T[VIS])?NK?(10tensorflow(?!7functor)|3tsl|3xla|15stream_executor)")
_ABSEIL_RELEASE = re.compile(r"_Z(?:T[VIS])?NK?4absl12(lts_\d{8})")


class Cause(Enum):
    OTHER_TENSORFLOW = auto()
    NO_CUDA = auto()
    UNKNOWN = auto()


class LoadError(NamedTuple):
    cause: Cause
    words: str


def _symbol_names(tensorflow: Path) -> bytes:
    """The names in the library that op libraries link to, each ended by a zero. Empty if it cannot be read."""
    for path in tensorflow.glob("libtensorflow_framework.so*"):
        with contextlib.suppress(OSError, ELFError), path.open("rb") as file:
            if section := ELFFile(file).get_section_by_name(".dynstr"):
                return bytes(section.data())
    return b""


def explain(error: str, tensorflow: Path, cuda_build: bool) -> LoadError:
    """The cause of a loader's error. `tensorflow` is the folder of that package.

    The ABI is blamed only for a missing symbol that another TensorFlow would have.
    """
    if (missing := _MISSING_FILE.search(error)) and _CUDA_FILE.match(missing[1]):
        return LoadError(Cause.NO_CUDA, f"needs CUDA: {missing[1]} is not found")
    if not (undefined := UNDEFINED.search(error)):
        return LoadError(Cause.UNKNOWN, f"does not load: {error}")
    symbol, names = undefined[2], _symbol_names(tensorflow)
    spelled = demangle(symbol.encode())
    words = f"undefined symbol {simplify(spelled)}"
    if _CUDA_SYMBOL.match(symbol):
        return LoadError(Cause.NO_CUDA, f"needs CUDA: {words}")
    if symbol.encode() + b"\0" in names and _TENSORFLOW_SYMBOL.match(symbol):
        return LoadError(Cause.UNKNOWN, f"is not linked with tf.sysconfig.get_link_flags(): {words}")
    if _TENSORFLOW_SYMBOL.match(symbol) and _GPU_PART_OF_TENSORFLOW.search(spelled) and not cuda_build:
        return LoadError(Cause.NO_CUDA, f"needs CUDA, and this TensorFlow is built without it: {words}")
    abseil = _ABSEIL_RELEASE.match(symbol)
    if names and (_TENSORFLOW_SYMBOL.match(symbol) or (abseil and abseil[1].encode() not in names)):
        return LoadError(Cause.OTHER_TENSORFLOW, words)
    return LoadError(Cause.UNKNOWN, f"does not load: {words}")
