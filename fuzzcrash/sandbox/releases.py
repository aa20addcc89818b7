"""`--tensorflow`: a cached environment for a release or a wheel, built with uv."""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import uv

from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.files import cache_folder, locked
from fuzzcrash.sandbox import package_index
from fuzzcrash.sandbox.package_index import OLDEST, numbers

Tell = Callable[[str], None]
_READY = "fuzzcrash-ready-1"
"""This file is written last. Its number is the format of the folder."""
_WHEEL = re.compile(r"(?:tensorflow|tf_nightly)\w*-(\d[^-]*)-(?:\d[^-]*-)?cp3(\d+)-[^-]+-[^-]+\.whl")
# Each row holds for the releases before its own. Old releases do not bound what came after them.
_PYTHONS = {(2, 5): ">=3.7,<3.9", (2, 8): ">=3.7,<3.10", (2, 12): ">=3.8,<3.11", (2, 16): ">=3.9,<3.12"}
_LATER_PYTHONS = ">=3.11,<3.13"
_BOUNDS = {(2, 4): "numpy<1.19", (2, 10): "protobuf<3.21", (2, 12): "numpy<1.24", (2, 18): "numpy<2"}


class Recipe(NamedTuple):
    name: str
    """That of its folder."""
    requirement: str
    version: str
    python: str = ""

    def pythons(self) -> str:
        return self.python or next(
            (one for end, one in _PYTHONS.items() if numbers(self.version) < end), _LATER_PYTHONS
        )

    def requirements(self) -> list[str]:
        release = numbers(self.version)
        # These two are released together with TensorFlow, and 2.6 takes any later one.
        twins = ["keras<2.7", "tensorflow-estimator<2.7"] * (release[:2] == (2, 6))
        return [self.requirement, *(bound for end, bound in _BOUNDS.items() if release < end), *twins]


def folder() -> Path:
    return cache_folder() / "environments"


def size() -> int:
    """The bytes of all environments. They share files by hard links."""
    files = {}
    for parent, _, names in os.walk(folder()):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.lstat(os.path.join(parent, name))
                files[status.st_ino] = status.st_size
    return sum(files.values())


def built() -> list[str]:
    return sorted(mark.parent.name for mark in folder().glob(f"*/{_READY}"))


def _of_a_wheel(path: Path) -> Recipe:
    if not path.is_file():
        raise FuzzcrashError(f"there is no wheel at {path}. Check --tensorflow.")
    if not (named := _WHEEL.fullmatch(path.name)):
        example = "tensorflow-2.22.0-cp311-cp311-linux_x86_64.whl"
        raise FuzzcrashError(f"{path.name} does not tell its version and its Python. Keep a name such as {example}.")
    if not zipfile.is_zipfile(path):
        raise FuzzcrashError(f"{path} is cut short, or is not a wheel. Build it again.")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    return Recipe(f"wheel-{digest}", str(path.resolve()), named[1], f"3.{named[2]}")


def _release(distribution: str, version: str) -> Recipe:
    # From 2.14 an extra brings CUDA, which is of use only with a GPU.
    has_cuda = distribution != "tensorflow-cpu" and numbers(version) >= (2, 14) and shutil.which("nvidia-smi")
    return Recipe(f"{distribution}-{version}", f"{distribution}{'[and-cuda]' * bool(has_cuda)}=={version}", version)


def recipe(wanted: str, gpu: bool) -> Recipe:
    """For a version, a series such as "2.11", "latest", "nightly" or a wheel. Without `gpu`, a CPU build will do."""
    if wanted.endswith(".whl"):
        return _of_a_wheel(Path(wanted))
    wanted = wanted.strip().lower().removeprefix("v")
    if not re.fullmatch(r"latest|nightly|\d{1,3}(\.\d{1,3}){1,2}(rc\d{1,3}|\.dev\d{1,9})?", wanted, re.ASCII):
        raise FuzzcrashError(
            f"{wanted[:60]!r} is not a version. Give --tensorflow 2.11.0, latest, nightly or FILE.whl."
        )
    if numbers(wanted) and numbers(wanted) < OLDEST:
        raise CannotRun(f"TensorFlow {wanted} is older than any target. Give --tensorflow 2.2.0 or newer.")
    if wanted == "nightly" or "dev" in wanted:
        nightlies = [one for one in package_index.releases("tf-nightly") if wanted in ("nightly", one)]
        if not nightlies:
            raise CannotRun("the package index has no such nightly build. Give --tensorflow latest, or FILE.whl.")
        return _release("tf-nightly", nightlies[-1])
    distributions = ["tensorflow-cpu"] * (not gpu) + ["tensorflow"]
    if at_hand := [one for one in distributions if f"{one}-{wanted}" in built()]:
        return _release(at_hand[0], wanted)
    known = package_index.releases("tensorflow")
    fitting = (
        [wanted] if "rc" in wanted else [v for v in known if wanted == "latest" or f"{v}.".startswith(f"{wanted}.")]
    )
    if not fitting:
        has = f"{known[0]} to {known[-1]}" if known else "no release"
        raise CannotRun(f"the package index has no TensorFlow {wanted}: it has {has}. Give another --tensorflow.")
    has_it = (one for one in distributions if fitting[-1] in package_index.releases(one))
    return _release(next(has_it, "tensorflow"), fitting[-1])


def _uv(words: Sequence[str], what: Recipe, tell: Tell) -> None:
    variables = package_index.variables_of_uv()
    # uv looks for a Python on PATH, where pyenv shows only the active one. Without any, it downloads one.
    of_pyenv = Path(variables.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")).glob("versions/3.*/bin")
    variables["PATH"] = os.pathsep.join([*map(str, sorted(of_pyenv)), variables.get("PATH", "")])
    command, said = [uv.find_uv_bin(), "--color=never", f"--cache-dir={folder() / '.downloads'}", *words], []
    with subprocess.Popen(
        command, cwd=folder(), env=variables, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace"
    ) as process:
        try:
            for line in process.stderr or ():
                said.append(line.strip())
                tell(line.strip())
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        cause = re.split("error: |\N{MULTIPLICATION SIGN} ", " ".join(said), maxsplit=1)[-1][:400].rstrip(".")
        advice = f"Install a Python {what.pythons()}" if words[0] == "venv" else "Give another --tensorflow"
        raise CannotRun(f"cannot build an environment for TensorFlow {what.version} ({cause}). {advice}, or --python.")


def interpreter(what: Recipe, tell: Tell = lambda _: None) -> str:
    """The Python of its environment. One that an earlier command did not finish is built again."""
    home, lock = folder() / what.name, folder() / ".locks" / what.name
    python = home / "bin" / "python"
    lock.mkdir(parents=True, exist_ok=True)
    with locked(lock):
        if not ((home / _READY).exists() and python.exists()):
            shutil.rmtree(home, ignore_errors=True)
            _uv(["venv", "--no-project", f"--python={what.pythons()}", str(home)], what, tell)
            # The sandbox cannot write bytecode, so each import would compile all of TensorFlow again.
            flags = ["--compile-bytecode", f"--python={python}", *package_index.flags_of_uv()]
            _uv(["pip", "install", *flags, *what.requirements()], what, tell)
            (home / _READY).touch()
    return str(python)


def is_built(what: Recipe) -> bool:
    return what.name in built()
