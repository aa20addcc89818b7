"""A call under construction, with the rank, size and dtype that its arguments should agree on.

A *handle* is a resource or a variant, such as a queue or a dataset. No literal can give one, so a *producer* adds the
calls that make it to a `CallBuilder`, and returns a reference to their result.
"""

import re
from collections.abc import Callable, Sequence
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Call, DType, Ref, Tensor, Value, lift, tensor
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.weights import WEIGHTS

_RANKS = (
    (r"convlstm3d", 6),
    (r"3d|volume|convlstm2d", 5),
    (r"2d|conv(?!ert|lstm1d|1d)|pool(?!\w*1d)|image|resize|lrn|batch_?norm|depth|crop|patches|glimpse|lstm1d", 4),
    (r"1d|rnn|lstm|gru|attention|ctc|hsv|rgb|hue|saturation|contrast|jpeg|png|mfcc", 3),
    (r"mat|linalg|sparse|cholesky|svd|qr|eig|solve|softmax|dense|lu$", 2),
)
"""The rank that a target's data most likely has, by a pattern for the target's name. The first match wins."""


class CallBuilder:
    """Collects the calls that make a target's handles. The first of them will have position `first` in the case."""

    def __init__(self, target: Target, rng: Random, first: int = 0) -> None:
        self.target, self.rng, self.first = target, rng, first
        self.calls: list[Call] = []
        hinted = next((rank for pattern, rank in _RANKS if re.search(pattern, target.name, re.IGNORECASE)), None)
        self.rank = hinted if hinted and rng.random() < WEIGHTS.rank_from_name else rng.choice([0, 1, 1, 2, 2, 2, 3, 4])
        # With every size the same, most checks that two sizes agree pass by themselves.
        self.size = rng.choice([1, 2, 2, 2, 3, 3, 4])
        self.dtype = rng.choice(["float32"] * 6 + ["int64", "int32", "float64", "string"])
        if (
            re.search(r"string|unicode|regex|text", target.name, re.IGNORECASE)
            and rng.random() < WEIGHTS.strings_from_name
        ):
            self.dtype = "string"
        self._groups: dict[str, str] = {}
        self._counts: dict[str, int] = {}
        self._length = rng.choice([1, 1, 1, 2, 0])

    @property
    def shape(self) -> list[int]:
        return [self.size] * self.rank

    def dtype_among(self, allowed: Sequence[str], group: str = "") -> str:
        """Usually the builder's dtype, if that is allowed. Inputs that share a type attribute, the `group`, get one."""
        if group not in self._groups or not group:
            usual = self.dtype if self.dtype in allowed or not allowed else allowed[0]
            self._groups[group] = (
                usual if self.rng.random() < WEIGHTS.usual_dtype or not allowed else self.rng.choice(allowed)
            )
        return self._groups[group]

    def count(self, group: str, minimum: int | None) -> int:
        """The length for a list. Lists that share a length attribute, the `group`, get the same one."""
        length = self._length if self.rng.random() < WEIGHTS.usual_length else self.rng.choice([0, 0, 1, 2])
        return self._counts.setdefault(group, max(length, minimum or 0))

    def data(self, shape: Sequence[int] | None = None, dtype: str = "", form: str = "tensor") -> Tensor:
        """Ordinary values, of the builder's shape and dtype unless told otherwise."""
        dtype, pick = dtype or self.dtype, self.rng.choice
        values: Sequence[dtypes.Scalar]
        if dtype == "string":
            values = pick([[b"a", b"b", b"cd"], [b"a b"], [b"1", b"2"]])
        elif dtype in dtypes.INTEGER_RANGES or dtype == "bool":
            values = pick([[0], [1], [0, 1], [1, 2, 3], [1, 0, 1]])
        else:
            values = pick([[1.0], [0.5, 0.25, 0.75], [1.0, 2.0, 3.0, 5.0, 4.0], [0.5, -1.5, 2.0]])
        return tensor(dtype, self.shape if shape is None else shape, values, form)

    @property
    def type(self) -> DType:
        return DType(self.dtype)

    def call(self, api: str, /, *positional: object, **keywords: object) -> Ref:
        """Add a call, whose arguments may be plain Python values."""
        args = [("", lift(value)) for value in positional] + [(key, lift(value)) for key, value in keywords.items()]
        self.calls.append(Call(api, tuple(args)))
        return Ref(self.first + len(self.calls) - 1)

    def op(self, name: str, /, **keywords: object) -> Ref:
        return self.call(f"tf.raw_ops.{name}", **keywords)

    def rows(self, count: int | None = None) -> Tensor:
        """Ordinary values with one more axis in front, to fill a list, a queue or a dataset."""
        return self.data([count or self.size, *self.shape])


def output(result: Ref, part: int | str) -> Ref:
    return Ref(result.call, part)


Producer = Callable[[CallBuilder], Value]


def producer(rules: tuple[tuple[str, Producer], ...], key: str) -> Producer:
    """The producer of the first rule whose pattern matches `key`."""
    return next(make for pattern, make in rules if re.search(pattern, key))
