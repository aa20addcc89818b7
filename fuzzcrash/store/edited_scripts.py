"""Keeps a user's edits. Commands such as `minimize` rewrite a finding's script, so an edited one is first copied."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from fuzzcrash.case import render
from fuzzcrash.triage.finding.finding import Finding

# Formats 1 and 2 store no digest of the script. These are the lines that their scripts had around the calls.
_BOILERPLATE = re.compile(
    r"$|# (TensorFlow |Cause: |Seen under guard pages|  fuzzcrash |It fails )"
    r"|import |os\.environ\[|\w+ = tf\.load_op_library"
)


def digest(script: bytes) -> str:
    return hashlib.sha256(script).hexdigest()


def _names(script: Path) -> Iterator[Path]:
    return (script.with_name(f"{script.name}.edited{number if number > 1 else ''}") for number in itertools.count(1))


def copies(script: Path) -> list[Path]:
    """The copies that have been made of a script, oldest first."""
    return list(itertools.takewhile(Path.exists, _names(script)))


def _is_edited(present: bytes, stored: Finding, new: str) -> bool:
    if stored.history.script_digest:
        return digest(present) != stored.history.script_digest
    calls = render.body(stored.case) if stored.case else stored.repro.statements
    ours = {f"# {stored.diagnosis.title}", *calls.splitlines(), *new.splitlines()}
    lines = present.decode(errors="replace").splitlines()
    return any(line not in ours and not _BOILERPLATE.match(line) for line in lines)


def copy_if_edited(script: Path, stored: Finding, new: str) -> dict[Path, bytes]:
    """The path and content of the copy to write before `new` replaces a script, or nothing if it was not edited."""
    present = script.read_bytes() if script.is_file() else b""
    if not present or present == new.encode(errors="replace") or not _is_edited(present, stored, new):
        return {}
    return {next(name for name in _names(script) if not name.exists()): present}
