"""Take a PNG apart and put it together, so that a changed one gets past its lengths and checksums."""

import struct
import zlib
from collections.abc import Iterable

SIGNATURE = b"\x89PNG\r\n\x1a\n"
KINDS = b"IHDR PLTE IDAT IEND tRNS bKGD cHRM gAMA hIST iCCP iTXt oFFs pCAL pHYs sBIT sCAL sPLT sRGB tEXt tIME zTXt eXIf"
"""The chunks of the format and of its registered extensions."""
_HEAD = struct.Struct(">I4s")
_CHECKSUM = 4
Chunk = tuple[bytes, bytes]
"""A kind and its data."""


def split(data: bytes) -> list[Chunk]:
    """The chunks of a PNG. The last may be cut short."""
    chunks, at = [], len(SIGNATURE)
    while at + _HEAD.size <= len(data):
        length, kind = _HEAD.unpack_from(data, at)
        at += _HEAD.size
        chunks.append((kind, data[at : at + length]))
        at += length + _CHECKSUM
    return chunks


def join(chunks: Iterable[Chunk]) -> bytes:
    return SIGNATURE + b"".join(
        _HEAD.pack(len(data), kind) + data + zlib.crc32(kind + data).to_bytes(_CHECKSUM, "big") for kind, data in chunks
    )


def mend(data: bytes) -> bytes:
    """A PNG with its checksums made right. Other data stays as it is."""
    return join(split(data)) if data.startswith(SIGNATURE) else data
