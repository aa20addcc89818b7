"""A list of publicly reported bugs: one JSON object on each line, as docs/benchmarks.md describes."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from fuzzcrash.case.sides import SIDES


class Bug(NamedTuple):
    api: str
    op: str
    code: str
    signal: str
    site: str
    """The file and line that its message names, if any."""
    side: str = ""
    """Where a wrong result differs from eager mode."""
    id: str = ""


def _rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def mismatches(path: Path, version: str) -> list[Bug]:
    """The rows that give a wrong result on this version of TensorFlow, on a side that fuzzcrash has."""
    rows = [row for row in _rows(path) if row["results"].get(version, {}).get("outcome") == "mismatch"]
    rows = [row for row in rows if row["mode"] in SIDES]
    return [Bug(row["api"], row.get("op") or "", row["code"], "", "", row["mode"], row.get("id", "")) for row in rows]


def crashes(path: Path, version: str, gpu: bool = False) -> list[Bug]:
    """The rows that crash this version of TensorFlow on the CPU, or else those that need a GPU."""
    bugs = []
    for row in (row for row in _rows(path) if (row["mode"] == "gpu") == gpu):
        result = row["results"].get(version, {})
        if result.get("outcome", "").startswith("SIG"):
            site = re.search(r"([\w.-]+:\d+)\]", result.get("message") or "")
            fields = row["api"], row.get("op") or "", row["code"], result["outcome"], site[1] if site else ""
            bugs.append(Bug(*fields, id=row.get("id", "")))
    return bugs
