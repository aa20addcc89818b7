"""Listing and installing with pip, which reads its own settings."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet

from fuzzcrash.sandbox.install.installers import Failed, Tell, run

SETTINGS = "`pip config list`"
_OWN_PIP = (sys.executable, "-P", "-m", "pip")
# The settings that say where the user's own packages go, and which versions those may have, are not for a target.
_INSTALL = ("install", "--no-input", "--no-cache-dir", "--progress-bar=off", "--no-user", "--root=/")
_OVERRIDES = {
    "PIP_CONSTRAINT": os.devnull,
    "PIP_REQUIRE_VIRTUALENV": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "NO_COLOR": "1",
}


@functools.cache
def _listed(distribution: str, python: str) -> list[str]:
    """`pip index` passes over the settings of `install`, so ask that for a version which cannot exist."""
    flags = ["--dry-run", "--prefix=", f"--target={os.devnull}/none", f"--python-version={python}"]
    flags += ["--only-binary=:all:", "--retries=1", "--timeout=60"]
    said = ""
    try:
        run([*_OWN_PIP, *_INSTALL, *flags, f"{distribution}<0"], os.environ | _OVERRIDES)
    except Failed as failure:
        said = str(failure)
    if not (listed := re.search(r"\(from versions: (.*)\)", said)):
        raise Failed(said)
    versions = re.findall(r"\d[^, ]*", listed[1])
    if not versions and (broken := re.search(r"(?:connection broken by|Could not fetch URL) .*", said)):
        raise Failed(broken[0])
    return versions


def versions(distribution: str, python: str, wanted: SpecifierSet) -> Iterator[str]:
    """The versions that are wanted and have a wheel for a Python, newest first."""
    return (one for one in _listed(distribution, python)[::-1] if wanted.contains(one, bool(wanted.prereleases)))


def install(python: Path, requirements: Sequence[str], tell: Tell) -> None:
    home = python.parent.parent
    # A package on PYTHONPATH would count as installed.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | _OVERRIDES
    # pip reads the `pip.conf` of the environment that it works on.
    (home / "pip.conf").symlink_to(Path(sys.prefix) / "pip.conf")
    pip = [*_OWN_PIP, f"--python={python}"]
    try:
        run([*pip, "--version"], variables)
    except Failed:  # Our pip is too new for that Python, which brings an older one.
        run([str(python), "-I", "-m", "ensurepip"], variables, tell)
        pip = [str(python), "-I", "-m", "pip"]
    # An isolated build starts another pip, with the index's password on its command line.
    command = [*pip, *_INSTALL, "--target=", f"--prefix={home}", "--compile", "--prefer-binary", "--no-build-isolation"]
    with contextlib.suppress(Failed):  # Only a dependency that has no wheel needs these.
        run([*command, "--retries=1", "--only-binary=:all:", "setuptools", "wheel"], variables)
    run([*command, "--no-warn-script-location", *requirements], variables, tell)
