"""Havoc, as in AFL: a few blind changes at once to the bytes that a parser reads. Coverage decides what is kept."""

import contextlib
import re
import zlib
from random import Random
from typing import NamedTuple

from fuzzcrash.case.model import Case, Tensor
from fuzzcrash.case.safe_strings import defuse
from fuzzcrash.case.slots import Slot, fill, slots
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.formats import png_chunks
from fuzzcrash.generate.formats.file_formats import content
from fuzzcrash.generate.target_state import TargetState
from fuzzcrash.generate.weights import WEIGHTS, Weighted, chance

_PARSER = re.compile(r"Decode(?!r)|Parse|(^|_)(decode|parse)_")
_LONGEST = 2048
_MOST_STRINGS = 4
_LIMITS = (0, 1, 2, 3, 4, 6, 8, 16, 24, 32, 64, 127, 128, 255, 256, 2**15 - 1, 2**15, 2**31 - 1, 2**31, -1, -2)


class String(NamedTuple):
    """One element of a string tensor."""

    slot: Slot
    position: int
    data: bytes


def is_parser(target: Target) -> bool:
    return bool(_PARSER.search(target.name.rpartition(".")[2]))


def strings(case: Case) -> list[String]:
    return [
        String(slot, position, data)
        for slot in slots(case)
        if isinstance(slot.value, Tensor) and slot.value.size
        for position, data in enumerate(slot.value.values[:_MOST_STRINGS])
        if isinstance(data, bytes)
    ]


def with_string(case: Case, string: String, data: bytes) -> Case:
    """The case with other bytes in one string. Paths and host names are taken out last, so that none can come back."""
    old = string.slot.value
    assert isinstance(old, Tensor)
    values = list(old.values)
    values[string.position] = defuse(png_chunks.mend(data[:_LONGEST]))
    return fill(case, string.slot, old.change(values=values))


def _overwrite(data: bytes, at: int, patch: bytes) -> bytes:
    return data[:at] + patch + data[at + len(patch) :]


def _length(rng: Random) -> int:
    return rng.randint(1, 1 << rng.randrange(7))


def flip_bit(data: bytes, at: int, rng: Random) -> bytes:
    return _overwrite(data, at, bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]))


def add_to_byte(data: bytes, at: int, rng: Random) -> bytes:
    return _overwrite(data, at, bytes((byte + rng.randint(-8, 8)) % 256 for byte in data[at : at + 1]))


def random_byte(data: bytes, at: int, rng: Random) -> bytes:
    return _overwrite(data, at, rng.randbytes(1))


def limit_in_bytes(data: bytes, at: int, rng: Random) -> bytes:
    width = rng.choice((1, 1, 2, 4))
    patch = (rng.choice(_LIMITS) % 256**width).to_bytes(width, "little")
    return _overwrite(data, at, rng.choice((patch, patch[::-1])))


def delete_bytes(data: bytes, at: int, rng: Random) -> bytes:
    return data[:at] + data[at + _length(rng) :]


def insert_bytes(data: bytes, at: int, rng: Random) -> bytes:
    length = _length(rng)
    return data[:at] + rng.choice((rng.randbytes(length), rng.randbytes(1) * length, bytes(4 * length))) + data[at:]


def copy_bytes(data: bytes, at: int, rng: Random) -> bytes:
    start = rng.randrange(len(data) or 1)
    piece = data[start : start + _length(rng)]
    return rng.choice((_overwrite(data, at, piece), data[:at] + piece + data[at:]))


_CHANGES = Weighted(flip_bit, add_to_byte, random_byte, limit_in_bytes, delete_bytes, insert_bytes, copy_bytes)


def _change_png(data: bytes, rng: Random) -> bytes:
    """Add a chunk, or change what one holds. Pixels are changed before they are compressed."""
    chunks = png_chunks.split(data)
    if not chunks or chance(rng, WEIGHTS.new_png_chunk):
        size = rng.choice((rng.randint(1, 9), 3 * _length(rng), 32))
        body = rng.choice((rng.randbytes(size), bytes(size), b"a\0\0" + zlib.compress(bytes(size))))
        chunks.insert(rng.randint(1, len(chunks) or 1), (rng.choice(png_chunks.KINDS.split()), body))
        return png_chunks.join(chunks)
    kind, body = chunks[index := rng.randrange(len(chunks))]
    chunks[index] = kind, _change(body, rng)
    if kind == b"IDAT" and chance(rng, WEIGHTS.png_pixels):
        with contextlib.suppress(zlib.error):
            chunks[index] = kind, zlib.compress(_change(zlib.decompressobj().decompress(body, 4 * _LONGEST), rng))
    return png_chunks.join(chunks)


def _change(data: bytes, rng: Random) -> bytes:
    if data.startswith(png_chunks.SIGNATURE) and chance(rng, WEIGHTS.inside_png_chunk):
        return _change_png(data, rng)
    return _CHANGES.choose(rng)(data, rng.randrange(len(data) or 1), rng)


def havoc(known: TargetState, target: Target, rng: Random) -> Case | None:
    """A seed with a few changes in one string, most often its longest. None if it has no string."""
    seeds = known.coverage_seeds or known.valid
    if not (seeds and (found := strings(case := rng.choice(seeds)))):
        return None
    string = rng.choices(found, [len(one.data) + 1 for one in found])[0]
    data = content(target.name, rng) if chance(rng, WEIGHTS.havoc_from_scratch) else string.data
    for _ in range(1 << rng.randrange(3)):
        data = _change(data, rng)
    return with_string(case, string, data)
