"""Finding: one confirmed bug, and its file format.

People receive these files from strangers. The pickle holds built-in types only, is checked before it is read, and
is read by an unpickler that refuses every global.
"""

import dataclasses
import io
import pickle
import pickletools
import re
import types
import typing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NoReturn

from fuzzcrash.case import codec
from fuzzcrash.case.codec import Malformed
from fuzzcrash.case.model import GUARDS, Case
from fuzzcrash.triage.severity import SEVERITIES, rank

FORMAT = 1
LARGEST_FILE = 8 << 20
KINDS = ("crash", "hang", "oom", "mismatch")
STATUSES = ("new", "reported", "ignored", "fixed", "regressed")
# No tuples or sets: hashing a deeply nested one overflows the C stack, and a widely shared one takes for ever.
_PLAIN_OPCODES = frozenset(
    "PROTO FRAME STOP MARK MEMOIZE BINPUT LONG_BINPUT BINGET LONG_BINGET EMPTY_DICT EMPTY_LIST APPEND APPENDS SETITEM"
    " SETITEMS NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 BINFLOAT SHORT_BINUNICODE BINUNICODE".split()
)
_MOST_OPCODES = 1_000_000


class NewerFormat(Malformed):
    """A later release wrote the file."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def version_key(version: str) -> list[int]:
    """Sorts a nightly before a release candidate, and both before their release."""
    numbers = [int(part) for part in re.findall(r"\d+", version[:40], re.ASCII)] + [0] * 3
    return [
        *numbers[:3],
        0 if "dev" in version else 1 if re.search("rc|a|b", version) else 2,
        numbers[3 % len(numbers)],
    ]


def family(signature: str) -> str:
    """The kind of fault that a signature stands for, which outlasts line numbers and inlining."""
    return signature.partition(" ")[0]


@dataclass
class Finding:
    kind: str
    api: str
    op: str | None
    signal: str | None
    title: str
    signature: str
    category: str
    severity: str
    evidence: str
    log: str
    case: Case | None
    """None where no single case is at fault, and `statements` holds an imported script."""
    original: Case | None = None
    """The case as it was found, once it has been minimized."""
    statements: str = ""
    original_statements: str = ""
    statements_guard: str = ""
    id: str = ""
    site: str = ""
    also: list[str] = field(default_factory=list)
    count: int = 1
    hits: int = 0
    """How many of `tries` runs of the script, without guard pages, died of `signal`."""
    tries: int = 0
    flaky: bool = False
    minimized: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    device: str = "cpu"
    modules: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    first_seen: str = field(default_factory=now)
    last_seen: str = field(default_factory=now)
    run: str = ""
    """The campaign that first saw it."""
    status: str = "new"
    link: str = ""
    reach: dict[str, str] = field(default_factory=dict)
    comparison: dict[str, str] = field(default_factory=dict)
    """Of a mismatch: the output that differs, the tolerance, and what the API's documentation promises."""
    replays: dict[str, str] = field(default_factory=dict)
    """The verdict of the latest replay on each version of TensorFlow."""
    gpu_only: bool = False
    """The same case does not fail on the CPU."""
    other_signatures: list[str] = field(default_factory=list)
    """What it is recognised by on other versions, where its line or its function differs."""
    rechecked: list[str] = field(default_factory=list)
    """The versions on which a campaign has looked for such a signature."""

    @property
    def needs_gpu(self) -> bool:
        return self.device != "cpu" or bool(self.case and self.case.needs_gpu)

    @property
    def guard(self) -> str:
        """The guard pages under which it has its signature."""
        return self.case.guard if self.case else self.statements_guard

    @property
    def silent(self) -> bool:
        """Whether only guard pages show it."""
        return bool(self.guard and not self.hits)

    @property
    def tensorflow(self) -> str:
        return self.versions.get("tensorflow", "")

    def mark(self, status: str, link: str | None = None) -> None:
        self.status, self.link = status, self.link if link is None else link

    def note_replays(self, verdicts: dict[str, str]) -> None:
        """Record how it ran on some versions. A fixed bug that fails on the latest known one has come back."""
        self.replays |= verdicts
        latest = max([self.tensorflow, *self.replays], key=version_key)
        if self.status == "fixed" and verdicts.get(latest) == "fails":
            self.status = "regressed"

    def rank(self) -> tuple[int, int, bool, bool]:
        """Sorts the most serious first, and of those the surest."""
        return (*rank(self.severity, self.category), self.silent, self.flaky)


_TYPES = typing.get_type_hints(Finding)


def dumps(finding: Finding) -> bytes:
    record = {name: codec.encode(value) if isinstance(value, Case) else value for name, value in vars(finding).items()}
    return pickle.dumps({"format": FORMAT, **record}, protocol=4)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise Malformed("it asks for code to be loaded")


def _check_opcodes(data: bytes) -> None:
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if "GLOBAL" in opcode.name or opcode.name in ("INST", "REDUCE"):
            raise Malformed("it asks for code to be loaded")
        # The unpickler would allocate whatever a frame or a memo index claims.
        oversized = opcode.name in ("FRAME", "LONG_BINPUT") and isinstance(argument, int) and argument > len(data)
        if opcode.name not in _PLAIN_OPCODES or oversized or count > _MOST_OPCODES:
            raise Malformed("it is cut short, or holds more than plain data")


def _checked(value: object, kind: Any, name: str) -> Any:
    if isinstance(kind, types.UnionType):
        return None if value is None else _checked(value, typing.get_args(kind)[0], name)
    if kind is Case:
        return codec.decode(value)
    codec.expect(value, typing.get_origin(kind) or kind, f"its field {name!r}")
    texts = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    if sum(len(codec.expect(text, str, f"an item of {name!r}")) for text in texts) > LARGEST_FILE:
        raise Malformed(f"its field {name!r} is too large")
    return value


def loads(data: bytes) -> Finding:
    """Raises Malformed, with the reason, for anything that `dumps` could not have made."""
    if not data:
        raise Malformed("it is empty")
    try:
        _check_opcodes(data)
        record = _Unpickler(io.BytesIO(data)).load()
    except Malformed:
        raise
    except Exception:
        raise Malformed("it is cut short, or is not a pickle") from None
    if not isinstance(record, dict) or type(record.get("format")) is not int or record["format"] < 1:
        raise Malformed("it has no format version")
    if record["format"] > FORMAT:
        raise NewerFormat(f"it is in format {min(record['format'], 10**9)}, and this release reads up to {FORMAT}")
    for entry in dataclasses.fields(Finding):
        if entry.name not in record and entry.default is entry.default_factory is dataclasses.MISSING:
            raise Malformed(f"it has no field {entry.name!r}")
    finding = Finding(**{name: _checked(record[name], kind, name) for name, kind in _TYPES.items() if name in record})
    codec.one_of(finding.kind, KINDS, "the kind")
    codec.one_of(finding.severity, SEVERITIES, "the severity")
    codec.one_of(finding.status, STATUSES, "the status")
    codec.one_of(finding.statements_guard, GUARDS, "the guard")
    return finding
