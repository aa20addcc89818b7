"""Producers of the objects that the Python API takes, such as datasets, tables, queues and sparse tensors."""

from fuzzcrash.case.model import DType, Ref, Value, tensor
from fuzzcrash.generate.formats.file_formats import content
from fuzzcrash.generate.producers import structures
from fuzzcrash.generate.producers.builder import CallBuilder, Producer
from fuzzcrash.generate.weights import WEIGHTS, chance


def elements(b: CallBuilder) -> Value:
    """Rows to slice into a dataset: a tensor, or a structure of dense, sparse or ragged ones."""
    if not chance(b.rng, WEIGHTS.structured_elements):
        return b.rows(4)
    return structures.nested(b, b.rng.choice([CallBuilder.rows] * 3 + [sparse_tensor, ragged_tensor])(b))


def python_dataset(b: CallBuilder) -> Value:
    if "example" in b.target.name:
        return b.call("tf.data.Dataset.from_tensors", tensor("string", [2], [content("example", b.rng)]))
    kind = b.rng.randrange(4)
    made = b.call("tf.data.Dataset.from_tensor_slices", elements(b)) if kind < 2 else b.call("tf.data.Dataset.range", 4)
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
    """A sparse tensor that is built from its three parts, each of which a mutation can then break."""
    rank, size = max(b.rank, 1), max(b.size, 2)
    indices = tensor("int64", [2, rank], [0] * rank + [1] * rank)
    return b.call("tf.SparseTensor", indices=indices, values=b.data([2]), dense_shape=[size] * rank)


_PARTITIONS = {"row_splits": [0, 1, 3], "row_lengths": [1, 2], "value_rowids": [0, 1, 1], "row_limits": [1, 3]}
"""Each way to say that three values make two rows."""


def ragged_tensor(b: CallBuilder) -> Value:
    """A ragged tensor that is built without validation, as in a graph whose assertions are stripped."""
    way = b.rng.choice(["row_splits", *_PARTITIONS])
    partition = {way: tensor("int64", [len(_PARTITIONS[way])], _PARTITIONS[way])}
    return b.call(f"tf.RaggedTensor.from_{way}", values=b.data([3]), **partition, validate=False)


def row_partition(b: CallBuilder) -> Value:
    splits = tensor("int64", [3], _PARTITIONS["row_splits"])
    return b.call("tf.experimental.RowPartition.from_row_splits", row_splits=splits, validate=False)


def components(b: CallBuilder, data: Value, count: list[int]) -> list[Value]:
    """The components to enqueue. A priority queue takes a priority before the data."""
    return [tensor("int64", count), data] if "Priority" in b.target.name else [data]


def python_queue(b: CallBuilder) -> Value:
    kind = b.target.name.rpartition(".")[0]
    least = [0] if "Shuffle" in kind else []
    made = b.call(kind, 16, *least, [b.type], shapes=[b.shape])
    if chance(b.rng, WEIGHTS.filled_handle) or "dequeue" in b.target.name:
        b.call(f"{kind}.enqueue_many", self=made, vals=components(b, b.rows(4), [4]))
    return made


def python_accumulator(b: CallBuilder) -> Value:
    kind = b.target.name.rpartition(".")[0]
    made = b.call(kind, b.type)
    if "Sparse" in kind:
        b.call(f"{kind}.apply_grad", self=made, grad_indices=[0], grad_values=b.rows(1))
    else:
        b.call(f"{kind}.apply_grad", self=made, grad=b.data())
    return made


def linear_operator(b: CallBuilder) -> Value:
    b.dtype, b.rank = b.dtype if b.dtype.startswith("float") else "float32", 2
    kind = b.rng.choice(["FullMatrix", "LowerTriangular", "Diag", "Householder", "Circulant"])
    is_matrix = kind in ("FullMatrix", "LowerTriangular")
    data = tensor(b.dtype, b.shape, [2, *[0] * b.size]) if is_matrix else b.data([b.size])
    return b.call(f"tf.linalg.LinearOperator{kind}", data)


def summary_writer(b: CallBuilder) -> Ref:
    return b.call("tf.summary.create_file_writer", "fuzzcrash_logs")


def indexed_slices(b: CallBuilder) -> Value:
    return b.call("tf.IndexedSlices", b.data([1, *b.shape[1:]]), tensor("int32", [1], [0]))


OWNERS: tuple[tuple[str, Producer], ...] = (
    (r"Dataset", python_dataset),
    (r"TensorArray", python_tensor_array),
    (r"lookup", python_table),
    (r"DynamicRaggedShape", lambda b: b.call("tf.experimental.DynamicRaggedShape.from_tensor", ragged_tensor(b))),
    (r"Ragged", ragged_tensor),
    (r"RowPartition", row_partition),
    (r"SparseTensor", sparse_tensor),
    (r"Queue", python_queue),
    (r"Accumulator", python_accumulator),
    (r"LinearOperator", linear_operator),
    (r"SummaryWriter", summary_writer),
    (r"TFRecordWriter", lambda b: b.call("tf.io.TFRecordWriter", "fuzzcrash_output")),
    (r"Generator", lambda b: b.call("tf.random.Generator.from_seed", 1)),
    (r"Optional", lambda b: b.call("tf.experimental.Optional.from_value", elements(b))),
    (r"TensorShape", lambda b: b.call("tf.TensorShape", b.shape)),
    (r"", lambda b: b.call("tf.Variable", b.data())),
)
"""The producer of the object that a method is called on, by the method's name."""
