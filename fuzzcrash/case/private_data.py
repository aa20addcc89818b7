"""Recognise pieces of private tensors, such as a user's examples, in a case or a text, so that none is stored."""

import math
import re
from collections.abc import Iterable

from fuzzcrash.case.dtypes import Scalar
from fuzzcrash.case.model import Case, Tensor, Value

FILLER = b"a"
_PIECE_OF_A_STRING, _PIECE_IN_A_TEXT = 4, 8
"""The fewest bytes in a row that count as copied: in a tensor, and in a message, where short runs match by chance."""
_LARGEST_PLAIN_NUMBER = 16
_NUMBER = re.compile(r"(?<![\w.])\d{1,40}(\.\d+)?")


def is_plain(value: Scalar) -> bool:
    """Whether a value reveals nothing: filler bytes, a small integer, 2**n or 2**n - 1, an infinity or NaN."""
    if isinstance(value, bytes):
        return not value.strip(FILLER + b"\0")
    if isinstance(value, complex):
        return is_plain(value.real) and is_plain(value.imag)
    if not math.isfinite(value) or value != int(value):
        return not math.isfinite(value)
    size = abs(int(value))
    return size <= _LARGEST_PLAIN_NUMBER or any((size + offset).bit_count() == 1 for offset in (0, 1))


def tensors_of(case: Case) -> list[Tensor]:
    return [value for one in (*case.before, case) for value in one.tensors()]


def _pieces(data: bytes, length: int) -> Iterable[bytes]:
    return (data[at : at + length] for at in range(max(len(data) - length, 0) + 1))


class PrivateData:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        values = {value for tensor in tensors for value in tensor.values if not is_plain(value)}
        self._strings = [value for value in values if isinstance(value, bytes)]
        self._pieces = {piece for data in self._strings for piece in _pieces(data, _PIECE_OF_A_STRING)}
        # A mutation may negate a number, or move it by one.
        sizes = (abs(value) for value in values if not isinstance(value, bytes))
        self._sizes = {size + offset for size in sizes for offset in (-1, 0, 1)}

    def __bool__(self) -> bool:
        return bool(self._strings or self._sizes)

    def has(self, value: Scalar) -> bool:
        """Whether one element of a tensor is, or holds a piece of, the private data."""
        if isinstance(value, bytes):
            return any(piece in self._pieces and not is_plain(piece) for piece in _pieces(value, _PIECE_OF_A_STRING))
        return abs(value) in self._sizes and not is_plain(value)

    def is_in(self, case: Case) -> bool:
        return bool(self) and any(self.has(value) for tensor in tensors_of(case) for value in tensor.values)

    def blanked(self, case: Case) -> Case:
        """The case with filler of the same length for each string that has a private piece, and 1 for each number."""

        def blank(value: Scalar) -> Scalar:
            return value if not self.has(value) else FILLER * len(value) if isinstance(value, bytes) else 1

        def change(value: Value) -> Value:
            return value.change(values=map(blank, value.values)) if isinstance(value, Tensor) else value

        return case.map(change) if self else case

    def redacted(self, text: str) -> str:
        """A message with stars for the strings and integers that it quotes, and for any fraction, such as a weight."""
        text = _NUMBER.sub(lambda found: "*" if found[1] or self.has(int(found[0])) else found[0], text)
        data = text.encode(errors="replace")
        hidden = bytearray(data)
        for string in self._strings:
            length = min(len(string), _PIECE_IN_A_TEXT)
            for at, piece in enumerate(_pieces(data, length) if length >= _PIECE_OF_A_STRING else ()):
                if piece[:_PIECE_OF_A_STRING] in self._pieces and piece in string:
                    hidden[at : at + length] = b"*" * length
        return hidden.decode(errors="replace")
