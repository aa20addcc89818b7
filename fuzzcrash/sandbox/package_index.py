"""The user's own package index: the releases that it has, and the flags that lead uv to it."""

import ast
import functools
import os
import re
import subprocess
import sys

from fuzzcrash.errors import CannotRun

OLDEST = (2, 2)
_PYTHONS = ("3.8", "3.11", "3.13")
"""Each release since the oldest has a wheel for one of these."""
_INDEX_OF_UV = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_FLAGS = {"index-url": "--default-index", "extra-index-url": "--index", "find-links": "--find-links"}
_SECONDS = 120


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version[:40], re.ASCII)[:3]))


def _pip(*words: str) -> subprocess.CompletedProcess[str]:
    of_uv = {"PIP_INDEX_URL": url} if (url := next(filter(None, map(os.environ.get, _INDEX_OF_UV)), "")) else {}
    command = [sys.executable, "-P", "-m", "pip", "--disable-pip-version-check", "--no-input", *words]
    try:
        return subprocess.run(command, capture_output=True, errors="replace", env=os.environ | of_uv, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise CannotRun("the package index does not answer. Check `pip config list`, or give --python.") from None


@functools.cache
def _settings_of_pip() -> dict[str, str]:
    pairs = [line.partition("=") for line in _pip("config", "list").stdout.splitlines()]
    sections = ("global.", "install.", ":env:.")
    return {key[len(s) :]: ast.literal_eval(text) for s in sections for key, _, text in pairs if key.startswith(s)}


def flags_of_uv() -> list[str]:
    """uv does not read pip's settings. Like pip, it is to take the best version from any of the indexes."""
    settings = _settings_of_pip()
    pairs = [(flag, place) for key, flag in _FLAGS.items() for place in settings.get(key, "").split()]
    # pip passes over a local folder that is missing, and uv does not.
    there = [
        f"{flag}={place}" for flag, place in pairs if "http" in place or os.path.exists(place.removeprefix("file://"))
    ]
    return [*there, "--index-strategy=unsafe-best-match"]


def variables_of_uv() -> dict[str, str]:
    return ({"SSL_CERT_FILE": cert} if (cert := _settings_of_pip().get("cert")) else {}) | dict(os.environ)


@functools.cache
def releases(distribution: str) -> list[str]:
    """Its versions that can be a target, oldest first. It is empty where the index lacks the distribution."""
    found: set[str] = set()
    for python in _PYTHONS:
        flags = [f"--python-version={python}", "--only-binary=:all:", *["--pre"] * ("nightly" in distribution)]
        listed = _pip("index", "versions", distribution, "--retries=1", *flags)
        if re.search(r"Retrying|ConnectionError|SSLError", listed.stderr) and listed.returncode:
            raise CannotRun("the package index cannot be reached. Check `pip config list`, or give --python.")
        found.update(re.findall(r"\d[\w.]*", listed.stdout.partition("Available versions:")[2].partition("\n")[0]))
    return sorted((one for one in found if numbers(one) >= OLDEST), key=lambda one: (numbers(one), one))
