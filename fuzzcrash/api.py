"""The Python API. Each function runs its command in a process of its own.

The caller's process may have started TensorFlow or CUDA, after which it cannot fork. It also keeps its signal handlers.
"""

import dataclasses
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fuzzcrash.errors import CannotRun, DoesNotFail, FuzzcrashError

_COMMA_LISTS = ("mode", "compare")
Name = str | int | os.PathLike[str]


@dataclass(frozen=True)
class Bug:
    """A finding. Wherever a path is expected, it stands for its `.pkl` file."""

    id: str
    title: str
    kind: str = field(repr=False)
    api: str = field(repr=False)
    op: str | None = field(repr=False)
    signal: str | None = field(repr=False)
    severity: str = field(repr=False)
    category: str = field(repr=False)
    status: str = field(repr=False)
    minimized: bool = field(repr=False)
    file: Path = field(repr=False)
    script: str = field(repr=False)
    details: dict[str, Any] = field(repr=False, compare=False)
    """Every field of its JSON."""

    def __fspath__(self) -> str:
        return str(self.file)


@dataclass(frozen=True)
class Run:
    calls: int
    accepted: int
    findings: list[Bug]
    """The findings that the run hit, most serious first, without the ignored ones and those of severity none."""
    details: dict[str, Any] = field(repr=False, compare=False)
    """Every field of its JSON, with all findings."""


def as_flags(options: dict[str, Any]) -> list[str]:
    """Keyword options as the flags of a command."""
    flags = []
    for name, value in options.items():
        flag, values = name.replace("_", "-"), list(value) if isinstance(value, list | tuple) else [value]
        values = [",".join(values)] if name in _COMMA_LISTS and values and value is not None else values
        for one in (one for one in values if one is not None):
            flags.append(f"--{'' if one else 'no-'}{flag}" if isinstance(one, bool) else f"--{flag}={one}")
    return flags


def _command(name: str, words: list[Any], options: dict[str, Any]) -> Any:
    """Run a command and return its JSON. An error that it prints is raised as the exception for its exit status."""
    words = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in words]
    command = [sys.executable, "-P", "-m", "fuzzcrash", name, "--json", *as_flags(options)]
    if words:
        command += ["--", *words]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            output, said = process.communicate()
        except BaseException:
            process.terminate()
            process.communicate()
            raise
    lines = said.decode(errors="replace").splitlines()
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    if errors or not output:
        kind = {1: DoesNotFail, 3: CannotRun}.get(process.returncode, FuzzcrashError) if errors else FuzzcrashError
        raise kind(
            errors[0] if errors else "\n".join([f"fuzzcrash ended with status {process.returncode}", *lines[-20:]])
        )
    return json.loads(output)


def _bug(document: dict[str, Any]) -> Bug:
    repro = Path(document["repro"])
    script = document.get("script") or (repro.read_text(encoding="utf-8", errors="replace") if repro.exists() else "")
    values: dict[str, Any] = document | {
        "file": Path(document["file"]).absolute(),
        "script": script,
        "details": document,
    }
    return Bug(**{entry.name: values[entry.name] for entry in dataclasses.fields(Bug)})


def fuzz(*patterns: str, **options: Any) -> Run:
    """Fuzz the matching targets, as `fuzzcrash run` does. Each option is a flag, such as `op_library="my_ops.so"`."""
    if all(options.get(name) is None for name in ("time", "calls", "until_plateau")):
        raise FuzzcrashError("fuzz() would never return. Give it time, calls or until_plateau.")
    document = _command("run", list(patterns), options)
    found = [one for one in document["findings"] if one["severity"] != "none" and one["status"] != "ignored"]
    return Run(document["calls"], document["accepted"], list(map(_bug, found)), document)


def load(finding: Name, **options: Any) -> Bug:
    """Read a finding by its path, or by its id or number under `out`. Nothing of it is run."""
    return _bug(_command("show", [finding], options))


def minimize(finding: Name, **options: Any) -> Bug:
    """Shrink a finding, or import and shrink a failing script. Raises DoesNotFail if it does not fail here."""
    return _bug(_command("minimize", [finding], options)[0])


def replay(finding: Name, **options: Any) -> str:
    """Run a finding again: "fails", "fails differently" or "gone". Raises CannotRun if this target cannot run it."""
    if isinstance(options.get("python"), list | tuple):
        raise FuzzcrashError("replay() gives the verdict of one python. Call it for each.")
    (result,) = _command("replay", [finding], options)[0]["results"]
    if result["verdict"] == "cannot run":
        raise CannotRun(result["detail"])
    return str(result["verdict"])
