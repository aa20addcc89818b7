"""Real content for string inputs: small images, sound, text and serialized protos, whose headers can be made wrong."""

import base64
import gzip
import re
import struct
import zlib
from collections.abc import Callable
from random import Random

from fuzzcrash.case.safe_strings import defuse

Field = Callable[[int], int]
"""Takes the right number for a header's field, and returns the one to write. `int` keeps every field right."""


def _pack(layout: str, *numbers: int) -> bytes:
    """Like struct.pack for unsigned fields, but a number that does not fit wraps round."""
    widths = [8 * struct.calcsize(layout[0] + code) for code in layout[1:]]
    return struct.pack(layout, *(number % 2**width for number, width in zip(numbers, widths, strict=True)))


def png(field: Field) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return _pack(">I", len(data)) + kind + data + _pack(">I", zlib.crc32(kind + data))

    header = _pack(">IIBBBBB", field(2), field(2), field(8), field(2), 0, 0, field(0))
    pixels = zlib.compress(b"\x00abcdef" * 2)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def bmp(field: Field) -> bytes:
    header = _pack("<IIIIIIHH", field(70), 0, field(54), field(40), field(2), field(2), 1, field(24))
    return b"BM" + header + bytes(24) + b"abcdef\x00\x00" * 2


def gif(field: Field) -> bytes:
    screen = _pack("<HHBBB", field(1), field(1), field(0x80), field(0), 0) + b"\x00\x00\x00\xff\xff\xff"
    frame = b"," + _pack("<HHHHBB", field(0), field(0), field(1), field(1), field(0), field(2)) + b"\x02\x44\x01\x00"
    return b"GIF89a" + screen + frame * 2 + b";"


def jpeg(field: Field) -> bytes:
    """One grey block, with Huffman tables of one code each."""

    def segment(marker: int, data: bytes) -> bytes:
        return _pack(">BBH", 0xFF, marker, field(len(data) + 2)) + data

    frame = segment(0xC0, _pack(">BHHBBBB", field(8), field(8), field(8), field(1), 1, field(0x11), 0))
    tables = b"".join(segment(0xC4, bytes([kind, 1]) + bytes(16)) for kind in (0x00, 0x10))
    scan = segment(0xDA, b"\x01\x01\x00\x00\x3f\x00") + b"\x3f"
    return b"\xff\xd8" + segment(0xDB, b"\x00" + b"\x01" * 64) + frame + tables + scan + b"\xff\xd9"


def webp(field: Field) -> bytes:
    """One lossless pixel."""
    body = b"\x2f" + _pack("<I", field(0x10000000)) + b"\x07\x10\x11\x11\x88\x88\xfe\x07\x00"
    return b"RIFF" + _pack("<I", field(26)) + b"WEBPVP8L" + _pack("<I", field(13)) + body


def wav(field: Field) -> bytes:
    layout = _pack("<IHHIIHH", field(16), field(1), field(1), field(8000), field(16000), field(2), field(16))
    return b"RIFF" + _pack("<I", field(44)) + b"WAVEfmt " + layout + b"data" + _pack("<I", field(8)) + b"abcdefgh"


def varint(number: int) -> bytes:
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def proto(*fields: tuple[int, int | bytes]) -> bytes:
    return b"".join(
        varint(tag << 3) + varint(value)
        if isinstance(value, int)
        else varint(tag << 3 | 2) + varint(len(value)) + value
        for tag, value in fields
    )


def _feature(field: Field) -> bytes:
    return proto((field(2), proto((1, struct.pack("<f", 1.0) * (field(1) % 5)))))


def example(field: Field) -> bytes:
    """An Example with the float feature "a", the integer feature "i" and the string feature "s"."""
    integers = proto((field(3), proto((1, varint(field(1)) * (field(1) % 5)))))
    strings = proto((field(1), proto(*[(1, b"a")] * (field(1) % 5))))
    features = (b"a", _feature(field)), (b"i", integers), (b"s", strings)
    return proto((1, proto(*((1, proto((1, key), (2, feature))) for key, feature in features))))


def sequence_example(field: Field) -> bytes:
    return example(field) + proto((2, proto((1, proto((1, b"b"), (2, proto((1, _feature(field)))))))))


def tensor_proto(field: Field) -> bytes:
    """A float32 vector of two."""
    shape = proto(*[(2, proto((1, field(2))))] * (field(1) % 300))
    return proto((1, field(1)), (2, shape), (field(4), struct.pack("<ff", 1.0, 2.0)))


def _masked_crc32c(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return _pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8)


def tfrecord(field: Field) -> bytes:
    record = example(field)
    length = _pack("<Q", field(len(record)))
    return length + _masked_crc32c(length) + record + _masked_crc32c(record)


BUILDERS: tuple[tuple[str, Callable[[Field], bytes]], ...] = (
    ("png|image", png),
    ("bmp|image", bmp),
    ("gif|image", gif),
    ("jpe?g|image", jpeg),
    ("webp|image", webp),
    ("wav", wav),
    ("tfrecord|recordinput", tfrecord),
    ("json", lambda field: b'{"features": {"feature": {"a": {"int64List": {"value": [%d]}}}}}' % field(1)),
    ("sequence_?example", sequence_example),
    ("example|proto", example),
    ("parse_?tensor|deserialize|proto", tensor_proto),
    ("csv", lambda field: b"%d" % field(1)),
    ("csv", lambda field: b'%d,"2",%d' % (field(1), field(3))),
    ("base64", lambda field: base64.urlsafe_b64encode(b"abc" * (field(1) % 9))),
    ("compress", lambda field: zlib.compress(b"abc" * (field(1) % 9))),
    ("compress", lambda field: gzip.compress(b"abc" * (field(1) % 9), mtime=0)),
    ("raw", lambda field: b"abcdefgh" * (field(2) % 9)),
    ("number|file|reader", lambda field: b"%d" % field(1)),
    ("", lambda field: "ab c\u00e9\U0001f600".encode() * (field(1) % 9)),
)
"""Each kind of content, with a pattern for the names of the targets that read it."""


def content(target: str, rng: Random, field: Field = int) -> bytes:
    """Content of the kind that a target's name suggests."""
    suited = [build for pattern, build in BUILDERS[:-1] if re.search(pattern, target, re.IGNORECASE)]
    return defuse(rng.choice(suited or [BUILDERS[-1][1]])(field))
