"""Calls into native code: the preloaded shim, and TensorFlow's own libraries."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import re

_process = ctypes.CDLL(None)
_GUARDS = {"overflow": 1, "underflow": 2, "exact": 3}


def has_shim() -> bool:
    return hasattr(_process, "fuzzcrash_arm")


def report_faults() -> None:
    """Have a fatal signal print the native stack, if the shim is there, and then the Python one."""
    faulthandler.enable(2)
    if has_shim():
        _process.fuzzcrash_arm()


def guard_pages(side: str, watch: int, steps: int, reuse: bool) -> None:
    """Guard every later tensor, and single-step `steps` reads, or writes to those of `watch` bytes."""
    if side and _process.fuzzcrash_guard(_GUARDS[side], ctypes.c_size_t(watch), steps, reuse):
        raise MemoryError("no address space for guard pages")


def refuse_blocks_above(size: int) -> None:
    if size and has_shim():
        _process.fuzzcrash_refuse_above(ctypes.c_size_t(size))


def _call_if_exported(symbol: str, *arguments: int) -> None:
    with open("/proc/self/maps") as maps:
        libraries = sorted(set(re.findall(r"/.*(?:libtensorflow_|_pywrap_tensorflow_internal).*", maps.read())))
    for path in libraries:
        with contextlib.suppress(OSError, AttributeError):
            getattr(ctypes.CDLL(path, os.RTLD_NOLOAD), symbol)(*arguments)
            return


def prepare_for_forks(tensorflow_folder: str) -> None:
    """Do once the slow work that every child would repeat. None of it starts a thread, and all of it is optional."""
    _call_if_exported("_ZN10tensorflow13XlaOpRegistry26RegisterCompilationKernelsEv")
    # Abseil takes half a second to name the frames of a failed CHECK. The shim's frames are named from a cache.
    with contextlib.suppress(OSError), open(os.path.join(tensorflow_folder, "include/absl/base/options.h")) as header:
        for name in re.findall(r"#define ABSL_OPTION_INLINE_NAMESPACE_NAME (\w+)", header.read()):
            _call_if_exported(f"_ZN4absl{len(name)}{name}12log_internal27SetMaxFramesInLogStackTraceEi", 0)


def tidy_heap() -> None:
    """Merge the free blocks now. A child that did it would copy every page that they are on."""
    with contextlib.suppress(AttributeError):
        _process.malloc_trim(0)
