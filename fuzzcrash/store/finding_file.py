"""A finding as the bytes of its `.pkl`, which holds one flat dict.

People receive these files from strangers. The pickle holds built-in types only, is checked before it is read, and
is read by an unpickler that refuses every global.
"""

import io
import math
import pickle
import pickletools
import re
import types
import typing
from typing import Any, NoReturn

from fuzzcrash.case import codec
from fuzzcrash.case.codec import Malformed
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import gradient
from fuzzcrash.enums import TextEnum
from fuzzcrash.triage.finding.finding import (
    Baseline,
    Cause,
    Comparison,
    Diagnosis,
    Differs,
    Expected,
    Finding,
    History,
    Proof,
    Reach,
    Releases,
    Reproduction,
    Setup,
)
from fuzzcrash.triage.finding.identity import Category, Identity, Kind, Signature

FORMAT = 3
"""Format 3 added proofs, joined findings, and the guard pages that let reads pass."""
LARGEST_FILE = 8 << 20
# No tuples or sets: hashing a deeply nested one overflows the C stack, and a widely shared one takes for ever.
_PLAIN_OPCODES = frozenset(
    "PROTO FRAME STOP MARK MEMOIZE BINPUT LONG_BINPUT BINGET LONG_BINGET EMPTY_DICT EMPTY_LIST APPEND APPENDS SETITEM"
    " SETITEMS NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 BINFLOAT SHORT_BINUNICODE BINUNICODE".split()
)
_MOST_OPCODES = 1_000_000


class NewerFormat(Malformed):
    """A later release wrote the file."""


_PARTS = {"identity": Identity, "diagnosis": Diagnosis, "repro": Reproduction, "environment": Setup, "history": History}
_HINTS = {name: typing.get_type_hints(kind) for name, kind in _PARTS.items()}
_REQUIRED = "kind api op signal title signature category severity evidence log case".split()


def _plain(value: object) -> object:
    match value:
        case Case():
            return codec.encode(value)
        case TextEnum() | Signature():
            return str(value)
        case Cause() | Releases() | Baseline() | Proof():
            return _plain(vars(value))
        case list():
            return list(map(_plain, value))
        case dict():
            return {key: _plain(item) for key, item in value.items()}
    return value


def _comparison_fields(comparison: Comparison | None) -> dict[str, Any]:
    if comparison is None:
        return {"comparison": {}}
    texts = {"output": str(comparison.output), "promise": comparison.promise}
    if comparison.tolerance:
        texts["rtol"], texts["atol"] = (f"{limit:.2g}" for limit in comparison.tolerance)
    if comparison.other:
        texts["other"] = comparison.other
    if right := comparison.expected:
        texts |= {"expected": str(right.values[0]), "origin": right.origin, "element": str(right.element)}
        moves = (
            f"{at}:{'' if element is None else element}{'j' * imaginary}" for at, element, imaginary in right.moves
        )
        texts |= {"order": " ".join(right.order), "moves": " ".join(moves)}
    return {"comparison": texts, "differs": comparison.differs}


def flatten(finding: Finding) -> dict[str, Any]:
    """The fields of all its parts side by side, in built-in types, as the file and the JSON have them."""
    record: dict[str, Any] = {"id": finding.id}
    for part in _PARTS:
        record |= vars(getattr(finding, part))
    reach = finding.diagnosis.reach
    fields = record | {"reach": vars(reach) if reach else {}} | _comparison_fields(finding.diagnosis.comparison)
    return {name: _plain(value) for name, value in fields.items()}


def dumps(finding: Finding) -> bytes:
    return pickle.dumps({"format": FORMAT, **flatten(finding)}, protocol=4)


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


def _number(text: str) -> float:
    """A stored number is text from a stranger until it has been read as one."""
    try:
        number = float(text)
    except ValueError:
        return 0.0
    return number if math.isfinite(number) else 0.0


def _with_later_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that the first release did not write. It kept their facts only in the words of the evidence."""
    evidence = codec.expect(record["evidence"], str, "its field 'evidence'")
    if record["category"] == Category.ONE_RAISES:
        differs = Differs.ENDING
    elif " outputs in eager mode" in evidence:
        differs = Differs.OUTPUTS
    else:
        differs = Differs.SHAPE if re.match(r"\w+\[", evidence) else Differs.VALUES
    condition = re.sub(r" \(under \w+\)$", "", evidence) if record["category"] == Category.FAILED_CHECK else ""
    return {"differs": str(differs), "condition": condition} | record


def _expected(texts: dict[str, str]) -> Expected:
    """All of it but the origin goes into a script as code, so nothing is taken but numbers and known words."""
    text, order = texts["expected"][:100], tuple(texts.get("order", "").split())
    try:
        value = int(text) if re.fullmatch(r"-?\d+", text) else complex(text) if "j" in text else float(text)
    except ValueError:
        raise Malformed("its expected value is not a number") from None
    if len(order) > 2 or not set(order) <= set(gradient.MODES):
        raise Malformed("its derivative is of no known kind")
    listed = re.findall(r"(\d{1,4}):(\d{0,6})(j?)", texts.get("moves", "")[:1000], re.ASCII)
    moves = tuple((int(at), int(element) if element else None, bool(j)) for at, element, j in listed)
    return Expected((value,), texts.get("origin", ""), order, moves, int(_number(texts.get("element", ""))))


def _comparison(record: dict[str, Any]) -> Comparison | None:
    texts = _checked(record.get("comparison", {}), dict[str, str], "comparison")
    if record["kind"] != Kind.MISMATCH:
        return None
    return Comparison(
        _checked(record["differs"], Differs, "differs"),
        int(_number(texts.get("output", ""))),
        (_number(texts["rtol"]), _number(texts.get("atol", ""))) if "rtol" in texts else None,
        texts.get("promise", ""),
        texts.get("other", ""),
        _expected(texts) if "expected" in texts else None,
    )


def _proof(fields: dict[str, Any]) -> Proof:
    hints = typing.get_type_hints(Proof)
    if missing := hints.keys() - fields.keys():
        raise Malformed(f"its proof has no field {min(missing)!r}")
    return Proof(**{name: _checked(fields[name], hint, name) for name, hint in hints.items()})


def _checked(value: Any, kind: Any, name: str) -> Any:
    origin, parts, what = typing.get_origin(kind), typing.get_args(kind), f"its field {name!r}"
    if origin is types.UnionType:
        return None if value is None else _checked(value, parts[0], name)
    if kind is Case:
        return codec.decode(value)
    if kind in (Reach, Cause, Releases, Baseline):
        return codec.record(kind, value) if codec.expect(value, dict, what) else None
    if kind is Proof:
        return _proof(codec.expect(value, dict, what))
    if kind is Signature:
        return Signature.parse(codec.expect(value, str, what))
    if origin is None:
        return (
            codec.member(value, kind, f"the {name}") if issubclass(kind, TextEnum) else codec.expect(value, kind, what)
        )
    texts = [*codec.expect(value, origin, what), *(value.values() if origin is dict else ())]
    # A small pickle can refer to one long text a million times.
    if sum(len(codec.expect(text, str, f"an item of {name!r}")) for text in texts) > LARGEST_FILE:
        raise Malformed(f"{what} is too large")
    if origin is dict:
        return {key: _checked(item, parts[1], name) for key, item in value.items()}
    return [_checked(item, parts[0], name) for item in value]


def unflatten(record: dict[str, Any]) -> Finding:
    """The finding that `flatten` gave this for. Raises Malformed if a field is missing or is not of its type."""
    for name in _REQUIRED:
        if name not in record:
            raise Malformed(f"it has no field {name!r}")
    record = _with_later_fields(record)
    parts = {}
    for part, kind in _PARTS.items():
        hints = {name: hint for name, hint in _HINTS[part].items() if name in record and name != "comparison"}
        parts[part] = kind(**{name: _checked(record[name], hint, name) for name, hint in hints.items()})
    finding = Finding(**parts, id=_checked(record.get("id", ""), str, "id"))
    finding.diagnosis.comparison = _comparison(record)
    return finding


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
    return unflatten(record)
