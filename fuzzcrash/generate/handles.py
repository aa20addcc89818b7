"""Producers: the calls that make each kind of handle or object, filled so that using it does not block."""

import re
from collections.abc import Callable

from fuzzcrash.case.model import Const, DType, Function, Result, Value, tensor
from fuzzcrash.generate.builder import Sketch, output
from fuzzcrash.generate.file_formats import content

Producer = Callable[[Sketch], Value]
FILE = "fuzzcrash_data"
_INT64 = DType("int64")


def _old(s: Sketch) -> bool:
    """Whether the target takes the string refs of TensorFlow 1, and not resources."""
    return any(param.ref and param.dtypes == ("string",) for param in s.target.params)


def _rows(s: Sketch, count: int | None = None) -> Value:
    return s.data([count or s.size, *s.shape])


def variable(s: Sketch) -> Value:
    return s.data(form="handle")


def generator_state(s: Sketch) -> Value:
    return tensor("int64", [3], [1, 2, 3], "handle")


def tensor_list(s: Sketch) -> Value:
    shape = s.rng.choice([tensor("int32", [s.rank], s.shape), -1])
    kind = s.rng.randrange(5)
    if kind == 0:
        return s.op("TensorListReserve", element_shape=shape, num_elements=s.size, element_dtype=s.type)
    if kind == 1:
        return s.op("EmptyTensorList", element_shape=shape, max_num_elements=-1, element_dtype=s.type)
    return s.op("TensorListFromTensor", tensor=_rows(s), element_shape=shape)


def tensor_lists(s: Sketch) -> Value:
    return s.op("Pack", values=[tensor_list(s)] * s.size)


def tensor_map(s: Sketch) -> Value:
    return s.op("TensorMapInsert", input_handle=s.op("EmptyTensorMap"), key=tensor(s.dtype, []), value=s.data())


def tensor_array(s: Sketch) -> Value:
    made = s.op("TensorArrayV3", size=s.size, dtype=s.type, element_shape=s.shape, clear_after_read=False)
    if s.rng.random() < 0.7:
        indices = list(range(s.size))
        s.op("TensorArrayScatterV3", handle=output(made, 0), indices=indices, value=_rows(s), flow_in=output(made, 1))
    return output(made, 0)


def stack(s: Sketch) -> Value:
    made = s.op("Stack", elem_type=s.type) if _old(s) else s.op("StackV2", max_size=4, elem_type=s.type)
    s.op("StackPush" if _old(s) else "StackPushV2", handle=made, elem=s.data())
    return made


def queue(s: Sketch) -> Value:
    suffix = "" if _old(s) else "V2"
    kind = s.rng.choice(["FIFOQueue", "FIFOQueue", "PaddingFIFOQueue", "RandomShuffleQueue"])
    made = s.op(kind + suffix, component_types=[s.type], shapes=[s.shape])
    s.op(f"QueueEnqueueMany{suffix}", handle=made, components=[_rows(s, 4)])
    return made


def file(s: Sketch) -> Value:
    name = tensor("string", [], [FILE.encode()])
    s.op("WriteFile", filename=name, contents=tensor("string", [], [content(s.target.name, s.rng)]))
    return name


def checkpoint(s: Sketch) -> Value:
    s.op("SaveV2", prefix=FILE, tensor_names=["a"], shape_and_slices=[""], tensors=[s.data()])
    return tensor("string", [], [FILE.encode()])


def file_queue(s: Sketch) -> Value:
    suffix = "" if _old(s) else "V2"
    name, made = file(s), s.op(f"FIFOQueue{suffix}", component_types=[DType("string")], shapes=[[]])
    s.op(f"QueueEnqueue{suffix}", handle=made, components=[name])
    return made


def reader(s: Sketch) -> Value:
    kinds = ["WholeFileReaderV2", "IdentityReaderV2", "TextLineReaderV2"]
    return s.op("WholeFileReader" if _old(s) else s.rng.choice(kinds))


def barrier(s: Sketch) -> Value:
    made = s.op("Barrier", component_types=[s.type], shapes=[s.shape])
    s.op("BarrierInsertMany", handle=made, keys=["x", "y", "z", "w"], values=_rows(s, 4), component_index=0)
    return made


def accumulator(s: Sketch) -> Value:
    if "Sparse" in s.target.name:
        made = s.op("SparseConditionalAccumulator", dtype=s.type, shape=[s.size, *s.shape])
        rows = {"gradient_indices": list(range(s.size)), "gradient_values": _rows(s), "has_known_shape": True}
        s.op("SparseAccumulatorApplyGradient", handle=made, local_step=1, gradient_shape=[s.size, *s.shape], **rows)
        return made
    prefix = "" if _old(s) else "Resource"
    made = s.op(f"{prefix}ConditionalAccumulator", dtype=s.type, shape=s.shape)
    s.op(f"{prefix}AccumulatorApplyGradient", handle=made, local_step=1, gradient=s.data())
    return made


def table(s: Sketch) -> Value:
    s.dtype = s.dtype if s.dtype in ("int64", "string") else "int64"
    suffix, types = "" if _old(s) else "V2", {"key_dtype": s.type, "value_dtype": s.type}
    if "Initialize" in s.target.name:
        return s.op(f"HashTable{suffix}", **types)
    kind = s.rng.choice(["HashTable", "MutableHashTable", "MutableDenseHashTable", "MutableHashTableOfTensors"])
    extra: dict[str, object] = {"value_shape": [1]} if kind.endswith("Tensors") else {}
    if "Dense" in kind:
        extra = {"empty_key": tensor(s.dtype, [], [-1]), "initial_num_buckets": 8}
        extra |= {} if _old(s) else {"deleted_key": tensor(s.dtype, [], [-2])}
    made = s.op(kind + suffix, **types, **extra)
    keys = tensor(s.dtype, [2], [1, 2])
    values = keys.change(shape=[2, 1]) if kind.endswith("Tensors") else keys
    fill = "InitializeTable" if kind == "HashTable" else "LookupTableInsert"
    s.op(fill + suffix, table_handle=made, keys=keys, values=values)
    return made


def sparse_matrix(s: Sketch) -> Value:
    size = s.size
    diagonal = tensor("int64", [size, 2], [index // 2 for index in range(2 * size)])
    return s.op("DenseToCSRSparseMatrix", dense_input=s.data([size, size], "float32"), indices=diagonal)


def optional(s: Sketch) -> Value:
    return s.op("OptionalFromValue", components=[s.data()]) if s.rng.random() < 0.8 else s.op("OptionalNone")


def ragged_variant(s: Sketch) -> Value:
    splits = tensor("int64", [3], [0, 1, 2])
    return s.op("RaggedTensorToVariant", rt_nested_splits=[splits], rt_dense_values=s.data([2]), batched_input=True)


def compressed(s: Sketch) -> Value:
    return s.op("CompressElement", components=[s.data()])


def dataset(s: Sketch) -> Value:
    if "Example" in s.target.name:
        examples = tensor("string", [2, 2], [content("example", s.rng)])
        return s.op("TensorSliceDataset", components=[examples], output_shapes=[[2]])
    if s.rank == 0 and s.dtype == "int64":
        return s.op("RangeDataset", start=0, stop=4, step=1, output_types=[_INT64], output_shapes=[[]])
    rows = 1 if "SingleElement" in s.target.name else 4
    return s.op("TensorSliceDataset", components=[_rows(s, rows)], output_shapes=[s.shape])


def selector_dataset(s: Sketch) -> Value:
    return s.op("RangeDataset", start=0, stop=1, step=1, output_types=[_INT64], output_shapes=[[]])


def iterator(s: Sketch) -> Value:
    source = dataset(s)
    made = output(s.op("AnonymousIteratorV2", output_types=[s.type], output_shapes=[s.shape]), 0)
    s.op("MakeIterator", dataset=source, iterator=made)
    return made


def iterator_state(s: Sketch) -> Value:
    return s.op("SerializeIterator", resource_handle=iterator(s))


def _multi_device_iterator(s: Sketch) -> Result:
    return s.op("AnonymousMultiDeviceIterator", devices=["CPU"], output_types=[s.type], output_shapes=[s.shape])


def _made_by(name: str, part: int | None = None, **keywords: object) -> Producer:
    return lambda s: Result(s.op(name, **keywords).call, part)


def mutex_lock(s: Sketch) -> Value:
    return s.op("MutexLock", mutex=s.op("MutexV2"))


def summary_writer(s: Sketch) -> Value:
    made = s.op("SummaryWriter", shared_name="writer")
    settings = {"logdir": "fuzzcrash_logs", "max_queue": 1, "flush_millis": 1, "filename_suffix": ""}
    s.op("CreateSummaryFileWriter", writer=made, **settings)
    return made


def staged(s: Sketch) -> Value | None:
    """For an op that takes from a store which it finds by name: the name, after a call that puts something there."""
    name, op = Const(f"{s.dtype}_{s.rank}"), s.target.op or ""
    if re.fullmatch(r"Unstage|StagePeek", op):
        s.op("Stage", values=[s.data()], shared_name=name)
    elif found := re.fullmatch(r"((?:Ordered)?Map)(Peek|Unstage\w*)", op):
        s.op(
            f"{found[1]}Stage",
            key=tensor("int64", [], [0]),
            indices=[0],
            values=[s.data()],
            dtypes=[s.type],
            shared_name=name,
        )
    else:
        return None
    return name


def serialized_sparse(s: Sketch) -> Value:
    parts = {
        "sparse_indices": tensor("int64", [2, 2], [0, 0, 1, 1]),
        "sparse_values": s.data([2]),
        "sparse_shape": [2, 2],
    }
    return s.op("SerializeManySparse", **parts)


def string_handle(s: Sketch) -> Value:
    if "MultiDevice" in s.target.name:
        return s.op("MultiDeviceIteratorToStringHandle", multi_device_iterator=output(_multi_device_iterator(s), 0))
    return s.op("IteratorToStringHandle", resource_handle=iterator(s))


def old_checkpoint(s: Sketch) -> Value:
    s.op("Save", filename=FILE, tensor_names=["a"], data=[s.data()])
    return tensor("string", [], [FILE.encode()])


HANDLES: tuple[tuple[str, Producer], ...] = (
    (r":input_handles$", tensor_lists),
    (r"TensorList", tensor_list),
    (r"TensorMap", tensor_map),
    (r"TensorArray", tensor_array),
    (r"^Stack", stack),
    (r":queue_handle$", file_queue),
    (r":reader_handle$", reader),
    (r"Queue", queue),
    (r"Barrier", barrier),
    (r"Accumulator\w*:handle", accumulator),
    (r":table_handle$", table),
    (r"SparseMatrix", sparse_matrix),
    (r":optional$", optional),
    (r":encoded", ragged_variant),
    (r":compressed$", compressed),
    (r":selector", selector_dataset),
    (r"UnwrapDataset", lambda s: s.op("WrapDatasetVariant", input_handle=dataset(s))),
    (r":\w*datasets?$|Dataset\w*:input", dataset),
    (r":deleter$", _made_by("AnonymousMemoryCache", 1)),
    (r":serialized$", iterator_state),
    (r":multi_device_iterator$", lambda s: output(_multi_device_iterator(s), 0)),
    (r":(writer|summary)$", summary_writer),
    (r"StatsAggregatorSummary", _made_by("StatsAggregatorHandle")),
    (r"Stats", _made_by("StatsAggregatorHandleV2")),
    (r"Iterator", iterator),
    (r"MemoryCache|:cache$", _made_by("AnonymousMemoryCache", 0)),
    (r"SeedGenerator|:seed_generator$", _made_by("AnonymousSeedGenerator", 0, seed=1, seed2=2, reshuffle=True)),
    (r":thread_pool$", _made_by("ThreadPoolHandle", num_threads=1, display_name="pool")),
    (r":mutex$", _made_by("MutexV2")),
    (r":mutex_lock$", mutex_lock),
    (r"^Stateful|^Rng", generator_state),
    (r"", variable),
)
"""The producer for a resource or a variant, by "Op:parameter". The first match wins."""


def python_dataset(s: Sketch) -> Value:
    kind = s.rng.randrange(4)
    made = s.call("tf.data.Dataset.from_tensor_slices", _rows(s, 4)) if kind < 2 else s.call("tf.data.Dataset.range", 4)
    return s.call("tf.data.Dataset.repeat", self=made) if kind == 3 else made


def python_tensor_array(s: Sketch) -> Value:
    size = s.rng.choice([s.size, s.size, 0])
    made = s.call("tf.TensorArray", s.type, size=size, dynamic_size=s.rng.random() < 0.5, clear_after_read=False)
    return s.call("tf.TensorArray.unstack", self=made, value=_rows(s)) if s.rng.random() < 0.6 else made


def python_table(s: Sketch) -> Value:
    s.dtype = "int64"
    kind, keys = s.target.name.rpartition(".")[0], tensor("int64", [2], [1, 2])
    if kind.endswith("MutableHashTable"):
        return s.call(kind, _INT64, _INT64, default_value=-1)
    if kind.endswith("DenseHashTable"):
        return s.call(kind, _INT64, _INT64, default_value=-1, empty_key=-1, deleted_key=-2, initial_num_buckets=8)
    initializer = s.call("tf.lookup.KeyValueTensorInitializer", keys, keys)
    return s.call(kind if "Vocabulary" in kind else "tf.lookup.StaticHashTable", initializer, 1)


def sparse_tensor(s: Sketch) -> Value:
    """From its three parts, each of which a mutation can then break."""
    rank, size = max(s.rank, 1), max(s.size, 2)
    indices = tensor("int64", [2, rank], [0] * rank + [1] * rank)
    return s.call("tf.SparseTensor", indices=indices, values=s.data([2]), dense_shape=[size] * rank)


def ragged_tensor(s: Sketch) -> Value:
    splits = tensor("int64", [3], [0, 1, 3])
    return s.call("tf.RaggedTensor.from_row_splits", values=s.data([3]), row_splits=splits, validate=False)


def indexed_slices(s: Sketch) -> Value:
    return s.call("tf.IndexedSlices", s.data([1, *s.shape[1:]]), tensor("int32", [1], [0]))


OWNERS: tuple[tuple[str, Producer], ...] = (
    (r"Dataset", python_dataset),
    (r"TensorArray", python_tensor_array),
    (r"lookup", python_table),
    (r"Ragged", ragged_tensor),
    (r"", lambda s: s.call("tf.Variable", s.data())),
)
"""The producer of the object that a method is called on, by the method's name."""


def producer(rules: tuple[tuple[str, Producer], ...], key: str) -> Producer:
    return next(make for pattern, make in rules if re.search(pattern, key))


def function(s: Sketch, name: str) -> Function:
    """A function that suits a parameter's name, more often than not."""
    key, pick = f"{s.target.name}:{name}".lower(), s.rng.choice
    body = pick(["first", "all", "all", "sum", "next", "pair", "last", "one", "dataset"])
    if re.search(r"predicate|:cond|:pred", key):
        body = pick(["true", "false", "small"])
    elif re.search(r"key_func|size_func|length_func|class_func|shard_func", key) and s.rng.random() < 0.9:
        body = "one"
    elif re.search(r"flat_?map|interleave|window\w*:reduce_func", key) and s.rng.random() < 0.9:
        body = "dataset"
    if s.target.kind != "op":
        return Function(body)
    traced = [[s.dtype]] * 4 + [[s.dtype] * 2, [], ["int64"], ["int64", "variant"], ["int32", s.dtype]]
    return Function(body, tuple(pick(traced)))
