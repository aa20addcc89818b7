"""The bytes for a model's string input. The op that decodes it, and what follows that, tell what it must hold."""

import base64
import gzip
import math
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.generate.formats import file_formats, png_chunks
from fuzzcrash.generate.formats.file_formats import Field, proto, varint
from fuzzcrash.sandbox.models.model import Use

SIDES = (8, 32, 96, 224)
"""The heights and widths to try where the model leaves them open. Unpadded convolutions need larger ones."""
_MOST_ELEMENTS = 1 << 18
_PNG_COLOURS = {1: 0, 2: 4, 3: 2, 4: 6}
_DATA_TYPES = "float32 float64 int32 uint8 int16 int8 string complex64 int64 bool".split()
"""In the order of their numbers in a TensorProto."""


def wanted_shape(uses: Sequence[Use]) -> list[int] | None:
    """The shape that the graph gives a tensor next, or asserts that it has. A size that is left open is -1."""
    for use in uses:
        if use.op == "EnsureShape" and use.attrs.get("shape") is not None:
            return [-1 if size is None else size for size in use.attrs["shape"]]
        if (use.op, use.argument) == ("Reshape", "tensor") and use.constants.get("shape"):
            return use.constants["shape"]
    return None


@dataclass(frozen=True)
class Writer:
    """Writes a string that the op which uses it can decode. Each method below is for one kind of op.

    `size` stands for each count that the model leaves open, and `field` may replace any number by a wrong one.
    """

    rng: Random
    size: int
    field: Field = int

    def _sizes(self, shape: Sequence[int | None] | None) -> list[int]:
        return [self.size] if shape is None else [self.size if n is None or n < 0 else n for n in shape]

    def _count(self, shape: Sequence[int | None] | None) -> int:
        right = math.prod(self._sizes(shape))
        return min(self.field(right) % (2 * right + 8), _MOST_ELEMENTS)

    def image(self, use: Use) -> bytes:
        """An image of the shape that the graph expects. It is a PNG, which most image ops take whatever their name."""
        shape = [size for size in wanted_shape(use.then.get(0, ())) or () if size > 0]
        if re.search("Bmp|WebP|Crop|Extract", use.op) or (not shape[1:] and self.rng.getrandbits(1)):
            return file_formats.content(use.op, self.rng, self.field)
        channels = use.attrs.get("channels") or (shape[-1] if shape and shape[-1] in _PNG_COLOURS else 3)
        sides = shape[:-1] if shape[-1:] == [channels] else shape
        height, width = sides[-2:] if sides[1:] else [self.rng.choice(SIDES)] * 2
        numbers = [self.field(number) % 2**32 for number in (width, height)]
        header = struct.pack(">IIBBBBB", *numbers, 8, _PNG_COLOURS.get(channels, 2), 0, 0, 0)
        pixels = zlib.compress(bytes(min((width * channels + 1) * height, 16 * _MOST_ELEMENTS)))
        return png_chunks.join([(b"IHDR", header), (b"IDAT", pixels), (b"IEND", b"")])

    def raw(self, use: Use) -> bytes:
        return bytes(dtypes.width(use.attrs["out_type"]) * self._count(wanted_shape(use.then.get(0, ()))))

    def in_base64(self, use: Use) -> bytes:
        return base64.urlsafe_b64encode(self.content(use.then.get(0, ())))

    def compressed(self, use: Use) -> bytes:
        data, kind = self.content(use.then.get(0, ())), use.attrs["compression_type"]
        return gzip.compress(data, mtime=0) if kind == "GZIP" else zlib.compress(data) if kind else data

    def csv(self, use: Use) -> bytes:
        cells = [
            self.content(use.then.get(column, ())) if dtype == "string" else b"%d" % self.field(1)
            for column, dtype in enumerate(use.attrs["OUT_TYPE"])
        ]
        return bytes(use.attrs["field_delim"], "latin-1").join(cells)

    def tensor(self, use: Use) -> bytes:
        dtype, sizes = use.attrs["out_type"], self._sizes(wanted_shape(use.then.get(0, ())))
        shape = proto(*((2, proto((1, self.field(size)))) for size in sizes))
        return proto((1, _DATA_TYPES.index(dtype) + 1 if dtype in _DATA_TYPES else 0), (2, shape))

    def _feature(self, dtype: str, shape: Sequence[int | None] | None, uses: Sequence[Use]) -> bytes:
        count = self._count(shape)
        if dtype == "string":
            return proto((1, proto(*[(1, self.content(uses))] * count)))
        if dtype == "float32":
            return proto((2, proto((1, struct.pack("<f", 0.5) * count))))
        first, usual = varint(self.field(self.rng.randrange(2))), varint(self.field(self.rng.randrange(2)))
        return proto((3, proto((1, (first + usual * (count - 1)) if count else b""))))

    def _features(self, use: Use, prefix: str) -> Iterator[tuple[bytes, bytes]]:
        """Each key with its Feature. The outputs come as sparse indices, values and shapes, then dense, then ragged."""
        attrs = use.attrs
        dense_types = attrs.get(f"T{prefix}dense") or attrs.get(f"{prefix}dense_types", [])
        types = {"sparse": attrs.get(f"{prefix}sparse_types", []), "dense": dense_types}
        types["ragged"] = attrs.get(f"{prefix}ragged_value_types", [])
        sparse = len(types["sparse"])
        firsts = {"sparse": sparse, "dense": 3 * sparse, "ragged": 3 * sparse + len(dense_types)}
        for kind, first in firsts.items():
            keys = use.constants.get(f"{prefix}{kind}_keys") or attrs.get(f"{prefix}{kind}_keys", [])
            for at, (key, dtype) in enumerate(zip(keys, types[kind], strict=False)):
                shape = attrs[f"{prefix}dense_shapes"][at] if kind == "dense" else None
                uses = () if prefix == "feature_list_" else use.then.get(first + at, ())
                yield key.encode("latin-1"), self._feature(dtype, shape, uses)

    def example(self, use: Use, prefix: str = "") -> bytes:
        return proto((1, proto(*((1, proto((1, key), (2, value))) for key, value in self._features(use, prefix)))))

    def sequence_example(self, use: Use) -> bytes:
        lists = [(key, proto(*[(1, value)] * self.size)) for key, value in self._features(use, "feature_list_")]
        return self.example(use, "context_") + proto((2, proto(*((1, proto((1, k), (2, v))) for k, v in lists))))

    def by_name(self, use: Use) -> bytes:
        return file_formats.content(use.op, self.rng, self.field)

    def content(self, uses: Sequence[Use]) -> bytes:
        fits = [(write, use) for use in uses for pattern, write in _WRITERS if re.fullmatch(pattern, use.op)]
        if not fits:
            return self.rng.choice([b"a b", b"ab cd e", b"a", b"1"])
        write, use = self.rng.choice(fits)
        return write(self, use)


_WRITERS: tuple[tuple[str, Callable[[Writer, Use], bytes]], ...] = (
    (r"Decode(Image|Png|(AndCrop)?Jpeg|Gif|Bmp|WebP)|ExtractJpegShape", Writer.image),
    (r"Decode(Padded)?Raw", Writer.raw),
    (r"DecodeBase64", Writer.in_base64),
    (r"DecodeCompressed", Writer.compressed),
    (r"DecodeCSV", Writer.csv),
    (r"ParseTensor", Writer.tensor),
    (r"Parse(Single)?Example(V2)?", Writer.example),
    (r"Parse(Single)?SequenceExample(V2)?", Writer.sequence_example),
    (r"Decode(Wav|JSONExample|ProtoV2)|StringToNumber", Writer.by_name),
)
