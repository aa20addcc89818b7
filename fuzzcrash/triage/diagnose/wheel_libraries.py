"""Which libraries of a stack belong to a runtime's own wheel. A stored log has the names of files, and no paths."""

import os
import re

from fuzzcrash.sandbox.runtime import RUNTIMES

_RAW_FRAME = re.compile(r"^fuzzcrash: frame 0x[0-9a-f]+ (/.*)", re.MULTILINE)
_NOTE = "fuzzcrash: TensorFlow's wheel holds "


def _is_known_by_name(library: str) -> bool:
    return any(runtime.library_names.match(library) for runtime in RUNTIMES)


def notes(raw_log: str) -> str:
    """A line for each library in a child's stack that only its path shows to be the wheel's."""
    paths = dict.fromkeys(map(os.path.normpath, _RAW_FRAME.findall(raw_log)))
    names = (os.path.basename(path) for path in paths if any(runtime.folders.search(path) for runtime in RUNTIMES))
    return "".join(f"\n{_NOTE}{name}\n" for name in names if not _is_known_by_name(name))


def is_in_the_wheel(library: str, log: str) -> bool:
    """Whether a library of a stored log is a runtime's, by its name or by one of the log's `notes`."""
    return _is_known_by_name(library) or f"\n{_NOTE}{library}\n" in log
