"""A crash-isolating API fuzzer for TensorFlow."""

from fuzzcrash.api import Bug, Run, fuzz, load, minimize, replay
from fuzzcrash.errors import CannotRun, DoesNotFail, FuzzcrashError
from fuzzcrash.version import __version__ as __version__

__all__ = ["Bug", "CannotRun", "DoesNotFail", "FuzzcrashError", "Run", "fuzz", "load", "minimize", "replay"]
