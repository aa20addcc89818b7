"""Making an environment with uv, and listing and installing with it, by its own settings."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import uv
from packaging.specifiers import SpecifierSet

from fuzzcrash.files import cache_folder
from fuzzcrash.sandbox.install.installers import Failed, Tell, run

SETTINGS = "uv's settings"


def _uv(*words: str) -> list[str]:
    downloads = cache_folder() / "environments" / ".downloads"
    return [uv.find_uv_bin(), "--color=never", f"--cache-dir={downloads}", *words]


def _compiled(requirement: str, flags: Sequence[str], variables: Mapping[str, str] = os.environ) -> str:
    # Without an output file of ours, uv would overwrite one that a project's settings name.
    with tempfile.TemporaryDirectory() as folder:
        asked, answer = Path(folder, "asked.in"), Path(folder, "answer.txt")
        asked.write_text(requirement)
        common = ["--quiet", "--no-header", "--no-annotate", f"--python={sys.executable}", f"--output-file={answer}"]
        run(_uv("pip", "compile", *common, *flags, str(asked)), variables)
        return answer.read_text()


def has_its_own_index() -> bool:
    """Whether uv's settings change where packages come from. Those that it cannot read may be meant to."""
    flags = ["--offline", "--emit-index-url", "--emit-find-links"]
    others = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    try:
        return _compiled("", flags) != _compiled("", [*flags, "--no-config"], others)
    except Failed:
        return True


def versions(distribution: str, python: str, wanted: SpecifierSet) -> Iterator[str]:
    """The wanted versions that have a wheel for a Python, newest first. uv cannot list them, so each is resolved."""
    flags = ["--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    flags.append("--prerelease=allow" if wanted.prereleases else "--prerelease=disallow")
    while True:
        try:
            pinned = re.search(rf"^{distribution}==(\S+)", _compiled(f"{distribution}{wanted}", flags), re.MULTILINE)
        except Failed as failure:
            if "No solution found" in str(failure):
                return
            raise
        if not (pinned and wanted.contains(pinned[1], prereleases=True)):
            raise Failed(f"a setting overrides the version of {distribution}")
        yield pinned[1]
        wanted &= f"!={pinned[1]}"


def make_environment(home: Path, pythons: str, tell: Tell) -> None:
    # uv looks for a Python on PATH, where pyenv shows only the active one. Without any, it downloads one.
    of_pyenv = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")).glob("versions/3.*/bin")
    path = os.pathsep.join([*map(str, sorted(of_pyenv)), os.environ.get("PATH", "")])
    run(_uv("venv", "--no-project", f"--python={pythons}", str(home)), os.environ | {"PATH": path}, tell)


def install(python: Path, requirements: Sequence[str], tell: Tell) -> None:
    run(_uv("pip", "install", "--compile-bytecode", f"--python={python}", *requirements), os.environ, tell)
