"""Producers of dicts and nested structures: the elements of a dataset, and the features to parse from an Example."""

from fuzzcrash.case.model import DType, Seq, Value, lift, tensor
from fuzzcrash.generate.producers.builder import CallBuilder

_FEATURES = {"a": "float32", "i": "int64", "s": "string"}
"""The key and dtype of each feature that `file_formats.example` holds."""


def nested(b: CallBuilder, leaf: Value) -> Value:
    """A dict, a tuple, or one inside the other, with `leaf` in each place."""
    pair = Seq((leaf, leaf), is_tuple=True)
    options = [{"a": leaf}, {"a": leaf, "b": leaf}, pair, {"a": pair}, Seq((lift({"a": leaf}), leaf), is_tuple=True)]
    return lift(b.rng.choice(options))


def _fixed(b: CallBuilder, key: str, dtype: str) -> Value:
    default = b.rng.choice([{}, {"default_value": tensor(dtype, [1], form="list")}])
    return b.call("tf.io.FixedLenFeature", shape=[1], dtype=DType(dtype), **default)


def _varying(b: CallBuilder, key: str, dtype: str) -> Value:
    return b.call("tf.io.VarLenFeature", dtype=DType(dtype))


def _sequence(b: CallBuilder, key: str, dtype: str) -> Value:
    return b.call(
        "tf.io.FixedLenSequenceFeature", shape=b.rng.choice([[], [1]]), dtype=DType(dtype), allow_missing=True
    )


def _sparse(b: CallBuilder, key: str, dtype: str) -> Value:
    return b.call("tf.io.SparseFeature", index_key="i", value_key=key, dtype=DType(dtype), size=2)


def _ragged(b: CallBuilder, key: str, dtype: str) -> Value:
    kind = b.rng.choice(["", "RowLengths", "RowSplits", "ValueRowIds", "UniformRowLength"])
    partitions = [b.call(f"tf.io.RaggedFeature.{kind}", 1 if kind.startswith("Uniform") else "i")] if kind else []
    return b.call("tf.io.RaggedFeature", dtype=DType(dtype), value_key=key, partitions=partitions)


def features(b: CallBuilder) -> Value:
    keys = b.rng.sample(list(_FEATURES), b.rng.choice([1, 1, 2]))
    kinds = (_fixed, _fixed, _varying, _sequence, _sparse, _ragged)
    return lift({key: b.rng.choice(kinds)(b, key, _FEATURES[key]) for key in keys})


def sequence_features(b: CallBuilder) -> Value:
    return lift({"b": b.rng.choice((_varying, _sequence, _ragged))(b, "b", "float32")})
