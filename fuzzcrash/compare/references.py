"""Which function of NumPy, SciPy or mpmath an API is paired with, and the way to ask it."""

import contextlib
import functools
import importlib.util
import os
import pickle
import re
import select
import subprocess
import sys
from typing import Any

from fuzzcrash.compare.reference_server import PRECISE
from fuzzcrash.errors import CannotRun
from fuzzcrash.files import scratch_folder

_PROMISED = re.compile(r"tf\.(?:experimental\.numpy|keras\.ops)\.(?:numpy\.|linalg\.)?(\w+)")
_ALIKE = re.compile(r"tf\.(?:math\.special\.|math\.|linalg\.|signal\.|nn\.|raw_ops\.)?(\w+)")
_IN_THE_DOCS = re.compile(r"[Ee]quivalent to\s+`?(np|numpy|scipy)\.([\w.]*\w)")
_MODULES = ("numpy", "numpy.linalg", "numpy.fft", "scipy.special", "scipy.linalg")
_OTHER_NAMES = {
    "sigmoid": "expit",
    "log_sigmoid": "log_expit",
    "lgamma": "gammaln",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "expint": "expi",
    "floormod": "mod",
    "floordiv": "floor_divide",
}
# These read files, run code or return what the heap held, or their answer is one of several.
_NO_PAIR = re.compile(r"load|save|file|memmap|empty|test|show|^set(?!diff)|vectorize|apply|svd|eig|qr|^lu|lstsq|pinv")
_SECONDS = 30
_MISSING = "SciPy and mpmath cannot be imported. Install fuzzcrash again."


def _plain_name(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def is_promised(api: str) -> bool:
    """Whether its name promises NumPy's answer, for all of its arguments."""
    return bool(_PROMISED.fullmatch(api))


@functools.cache
def pairs(api: str, doc: str) -> tuple[str, ...]:
    """The paths of the functions that it may be equivalent to. Only agreement on ordinary inputs shows which is."""
    named = _PROMISED.fullmatch(api) or _ALIKE.fullmatch(api)
    if not named or _NO_PAIR.search(name := _plain_name(named[1])):
        return ()
    name = _OTHER_NAMES.get(name) or re.sub(r"^(bessel|reduce)_|(?<=fft\d)d$", "", name)
    documented = [f"{'scipy' if root == 'scipy' else 'numpy'}.{path}" for root, path in _IN_THE_DOCS.findall(doc)]
    paths = [*(f"{module}.{name}" for module in _MODULES), *documented]
    return tuple(path for path in dict.fromkeys(paths) if _exists(path))


def _exists(path: str) -> bool:
    module, _, name = path.rpartition(".")
    if module not in _MODULES or _NO_PAIR.search(name):
        return False
    __import__(module)
    return callable(vars(sys.modules[module]).get(name)) and not isinstance(vars(sys.modules[module])[name], type)


def precise_name(api: str) -> str:
    """Its name among the functions on which mpmath has an opinion, or ""."""
    named = _PROMISED.fullmatch(api) or _ALIKE.fullmatch(api)
    name = re.sub("^arc", "a", _plain_name(named[1])).replace("power", "pow") if named else ""
    return name if name in PRECISE else ""


def check() -> None:
    if not all(map(importlib.util.find_spec, ("scipy", "mpmath"))):
        raise CannotRun(_MISSING)


def _start() -> subprocess.Popen[bytes]:
    """The one folder that it may write in is gone once it has started. It ends when its input does."""
    with scratch_folder() as folder:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fuzzcrash.compare.reference_server", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )
        if not (process.stdout and process.stdout.read(1)):
            raise CannotRun(_MISSING)
    return process


_servers: dict[int, subprocess.Popen[bytes]] = {}
"""By the id of the process that has started it. A lane is a fork, and needs its own."""


def close() -> None:
    if server := _servers.pop(os.getpid(), None):
        server.kill()
        with contextlib.suppress(OSError):
            server.communicate()


def ask(*question: object) -> Any:
    """The answer of a function of `reference_server`, or None if it has none."""
    process = _servers.get(os.getpid()) or _servers.setdefault(os.getpid(), _start())
    assert process.stdin and process.stdout
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        pickle.dump(question, process.stdin)
        process.stdin.flush()
        if select.select([process.stdout], [], [], _SECONDS)[0]:
            return pickle.load(process.stdout)
    close()
    return None
