"""Which libraries of a stack belong to TensorFlow's own wheel. A stored log has the names of files, and no paths."""

import os
import re

# These must match from the start, or `my_tf_ops.so` would pass for TensorFlow.
_KNOWN_BY_NAME = re.compile(
    r"libtensorflow(_cc|_framework)?\.so|libtfkernel_|(lib)?_pywrap_|_tensorflow_(lite_)?wrap_"
    r"|(_tf_stack|libpywrap_tflite_common|_xla_ops|_audio_microfrontend_op)\.so"
)
_IN_THE_WHEEL = re.compile(r"/(site|dist)-packages/(tensorflow(_core)?|(tensorflow|tf_nightly)(_[cg]pu)?\.libs)/")
_RAW_FRAME = re.compile(r"^fuzzcrash: frame 0x[0-9a-f]+ (/.*)", re.MULTILINE)
_NOTE = "fuzzcrash: TensorFlow's wheel holds "


def notes(raw_log: str) -> str:
    """A line for each library in a child's stack that only its path shows to be the wheel's."""
    paths = dict.fromkeys(map(os.path.normpath, _RAW_FRAME.findall(raw_log)))
    names = (os.path.basename(path) for path in paths if _IN_THE_WHEEL.search(path))
    return "".join(f"\n{_NOTE}{name}\n" for name in names if not _KNOWN_BY_NAME.match(name))


def is_tensorflows(library: str, log: str) -> bool:
    return bool(_KNOWN_BY_NAME.match(library)) or f"\n{_NOTE}{library}\n" in log
