"""Producers of the objects that the Python API takes: datasets, arrays, tables, and sparse and ragged tensors."""

from fuzzcrash.case.model import DType, Value, tensor
from fuzzcrash.generate.builder import CallBuilder, Producer
from fuzzcrash.generate.weights import WEIGHTS


def python_dataset(b: CallBuilder) -> Value:
    kind = b.rng.randrange(4)
    made = b.call("tf.data.Dataset.from_tensor_slices", b.rows(4)) if kind < 2 else b.call("tf.data.Dataset.range", 4)
    return b.call("tf.data.Dataset.repeat", self=made) if kind == 3 else made


def python_tensor_array(b: CallBuilder) -> Value:
    size = b.rng.choice([b.size, b.size, 0])
    made = b.call("tf.TensorArray", b.type, size=size, dynamic_size=b.rng.choice([False, True]), clear_after_read=False)
    return (
        b.call("tf.TensorArray.unstack", self=made, value=b.rows()) if b.rng.random() < WEIGHTS.filled_handle else made
    )


def python_table(b: CallBuilder) -> Value:
    b.dtype = "int64"
    kind, keys = b.target.name.rpartition(".")[0], tensor("int64", [2], [1, 2])
    if kind.endswith("MutableHashTable"):
        return b.call(kind, DType("int64"), DType("int64"), default_value=-1)
    if kind.endswith("DenseHashTable"):
        return b.call(
            kind, DType("int64"), DType("int64"), default_value=-1, empty_key=-1, deleted_key=-2, initial_num_buckets=8
        )
    initializer = b.call("tf.lookup.KeyValueTensorInitializer", keys, keys)
    return b.call(kind if "Vocabulary" in kind else "tf.lookup.StaticHashTable", initializer, 1)


def sparse_tensor(b: CallBuilder) -> Value:
    """From its three parts, each of which a mutation can then break."""
    rank, size = max(b.rank, 1), max(b.size, 2)
    indices = tensor("int64", [2, rank], [0] * rank + [1] * rank)
    return b.call("tf.SparseTensor", indices=indices, values=b.data([2]), dense_shape=[size] * rank)


def ragged_tensor(b: CallBuilder) -> Value:
    splits = tensor("int64", [3], [0, 1, 3])
    return b.call("tf.RaggedTensor.from_row_splits", values=b.data([3]), row_splits=splits, validate=False)


def indexed_slices(b: CallBuilder) -> Value:
    return b.call("tf.IndexedSlices", b.data([1, *b.shape[1:]]), tensor("int32", [1], [0]))


OWNERS: tuple[tuple[str, Producer], ...] = (
    (r"Dataset", python_dataset),
    (r"TensorArray", python_tensor_array),
    (r"lookup", python_table),
    (r"Ragged", ragged_tensor),
    (r"", lambda b: b.call("tf.Variable", b.data())),
)
"""The producer of the object that a method is called on, by the method's name."""
