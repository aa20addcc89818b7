"""A finding's script is written anew as work on it goes on. One that its user has edited is first copied."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from fuzzcrash.case import render
from fuzzcrash.triage.finding.finding import Finding

# What formats 1 and 2, which hold no digest, wrote around the calls.
_FRAME = re.compile(
    r"$|# (TensorFlow |Cause: |Seen under guard pages|  fuzzcrash |It fails )"
    r"|import |os\.environ\[|\w+ = tf\.load_op_library"
)


def digest(script: bytes) -> str:
    return hashlib.sha256(script).hexdigest()


def _names(script: Path) -> Iterator[Path]:
    return (script.with_name(f"{script.name}.edited{number if number > 1 else ''}") for number in itertools.count(1))


def copies(script: Path) -> list[Path]:
    return list(itertools.takewhile(Path.exists, _names(script)))


def _is_edited(present: bytes, stored: Finding, new: str) -> bool:
    if stored.history.script_digest:
        return digest(present) != stored.history.script_digest
    calls = render.body(stored.case) if stored.case else stored.repro.statements
    ours = {f"# {stored.diagnosis.title}", *calls.splitlines(), *new.splitlines()}
    return any(line not in ours and not _FRAME.match(line) for line in present.decode(errors="replace").splitlines())


def copy_if_edited(script: Path, stored: Finding, new: str) -> dict[Path, bytes]:
    """The copy to write before `new` replaces the script of a finding as it is `stored`, if one is needed."""
    present = script.read_bytes() if script.is_file() else b""
    if not present or present == new.encode(errors="replace") or not _is_edited(present, stored, new):
        return {}
    return {next(name for name in _names(script) if not name.exists()): present}
