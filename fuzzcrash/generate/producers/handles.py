"""Producers of the resources and variants that ops take. Each is filled, so that using it does not block."""

import re

from fuzzcrash.case.model import Const, DType, Ref, Value, tensor
from fuzzcrash.generate.formats.file_formats import content
from fuzzcrash.generate.producers import data_files
from fuzzcrash.generate.producers.builder import CallBuilder, Producer, output
from fuzzcrash.generate.weights import WEIGHTS

_INT64 = DType("int64")


def _takes_refs(b: CallBuilder) -> bool:
    """Whether the target takes the string refs of TensorFlow 1, and not resources."""
    return any(param.ref and param.dtypes == ("string",) for param in b.target.params)


def variable(b: CallBuilder) -> Value:
    return b.data(form="handle")


def generator_state(b: CallBuilder) -> Value:
    return tensor("int64", [3], [1, 2, 3], "handle")


def tensor_list(b: CallBuilder) -> Value:
    shape = b.rng.choice([tensor("int32", [b.rank], b.shape), -1])
    kind = b.rng.randrange(5)
    if kind == 0:
        return b.op("TensorListReserve", element_shape=shape, num_elements=b.size, element_dtype=b.type)
    if kind == 1:
        return b.op("EmptyTensorList", element_shape=shape, max_num_elements=-1, element_dtype=b.type)
    return b.op("TensorListFromTensor", tensor=b.rows(), element_shape=shape)


def tensor_lists(b: CallBuilder) -> Value:
    return b.op("Pack", values=[tensor_list(b)] * b.size)


def tensor_map(b: CallBuilder) -> Value:
    return b.op("TensorMapInsert", input_handle=b.op("EmptyTensorMap"), key=tensor(b.dtype, []), value=b.data())


def tensor_array(b: CallBuilder) -> Value:
    made = b.op("TensorArrayV3", size=b.size, dtype=b.type, element_shape=b.shape, clear_after_read=False)
    if b.rng.random() < WEIGHTS.filled_handle:
        indices = list(range(b.size))
        b.op("TensorArrayScatterV3", handle=output(made, 0), indices=indices, value=b.rows(), flow_in=output(made, 1))
    return output(made, 0)


def stack(b: CallBuilder) -> Value:
    made = b.op("Stack", elem_type=b.type) if _takes_refs(b) else b.op("StackV2", max_size=4, elem_type=b.type)
    b.op("StackPush" if _takes_refs(b) else "StackPushV2", handle=made, elem=b.data())
    return made


def queue(b: CallBuilder) -> Value:
    suffix = "" if _takes_refs(b) else "V2"
    kind = b.rng.choice(["FIFOQueue", "FIFOQueue", "PaddingFIFOQueue", "RandomShuffleQueue"])
    made = b.op(kind + suffix, component_types=[b.type], shapes=[b.shape])
    b.op(f"QueueEnqueueMany{suffix}", handle=made, components=[b.rows(4)])
    return made


def file_queue(b: CallBuilder) -> Value:
    suffix = "" if _takes_refs(b) else "V2"
    name, made = data_files.file(b), b.op(f"FIFOQueue{suffix}", component_types=[DType("string")], shapes=[[]])
    b.op(f"QueueEnqueue{suffix}", handle=made, components=[name])
    return made


def reader(b: CallBuilder) -> Value:
    kinds = ["WholeFileReaderV2", "IdentityReaderV2", "TextLineReaderV2"]
    return b.op("WholeFileReader" if _takes_refs(b) else b.rng.choice(kinds))


def barrier(b: CallBuilder) -> Value:
    made = b.op("Barrier", component_types=[b.type], shapes=[b.shape])
    b.op("BarrierInsertMany", handle=made, keys=["x", "y", "z", "w"], values=b.rows(4), component_index=0)
    return made


def accumulator(b: CallBuilder) -> Value:
    if "Sparse" in b.target.name:
        made = b.op("SparseConditionalAccumulator", dtype=b.type, shape=[b.size, *b.shape])
        rows = {"gradient_indices": list(range(b.size)), "gradient_values": b.rows(), "has_known_shape": True}
        b.op("SparseAccumulatorApplyGradient", handle=made, local_step=1, gradient_shape=[b.size, *b.shape], **rows)
        return made
    prefix = "" if _takes_refs(b) else "Resource"
    made = b.op(f"{prefix}ConditionalAccumulator", dtype=b.type, shape=b.shape)
    b.op(f"{prefix}AccumulatorApplyGradient", handle=made, local_step=1, gradient=b.data())
    return made


def table(b: CallBuilder) -> Value:
    b.dtype = b.dtype if b.dtype in ("int64", "string") else "int64"
    suffix, types = "" if _takes_refs(b) else "V2", {"key_dtype": b.type, "value_dtype": b.type}
    if "Initialize" in b.target.name:
        return b.op(f"HashTable{suffix}", **types)
    kind = b.rng.choice(["HashTable", "MutableHashTable", "MutableDenseHashTable", "MutableHashTableOfTensors"])
    extra: dict[str, object] = {"value_shape": [1]} if kind.endswith("Tensors") else {}
    if "Dense" in kind:
        extra = {"empty_key": tensor(b.dtype, [], [-1]), "initial_num_buckets": 8}
        extra |= {} if _takes_refs(b) else {"deleted_key": tensor(b.dtype, [], [-2])}
    made = b.op(kind + suffix, **types, **extra)
    keys = tensor(b.dtype, [2], [1, 2])
    values = keys.change(shape=[2, 1]) if kind.endswith("Tensors") else keys
    fill = "InitializeTable" if kind == "HashTable" else "LookupTableInsert"
    b.op(fill + suffix, table_handle=made, keys=keys, values=values)
    return made


def sparse_matrix(b: CallBuilder) -> Value:
    size = b.size
    diagonal = tensor("int64", [size, 2], [index // 2 for index in range(2 * size)])
    return b.op("DenseToCSRSparseMatrix", dense_input=b.data([size, size], "float32"), indices=diagonal)


def optional(b: CallBuilder) -> Value:
    return (
        b.op("OptionalFromValue", components=[b.data()])
        if b.rng.random() < WEIGHTS.filled_handle
        else b.op("OptionalNone")
    )


def ragged_variant(b: CallBuilder) -> Value:
    splits = tensor("int64", [3], [0, 1, 2])
    return b.op("RaggedTensorToVariant", rt_nested_splits=[splits], rt_dense_values=b.data([2]), batched_input=True)


def compressed(b: CallBuilder) -> Value:
    return b.op("CompressElement", components=[b.data()])


def dataset(b: CallBuilder) -> Value:
    if "Example" in b.target.name:
        examples = tensor("string", [2, 2], [content("example", b.rng)])
        return b.op("TensorSliceDataset", components=[examples], output_shapes=[[2]])
    if b.rank == 0 and b.dtype == "int64":
        return b.op("RangeDataset", start=0, stop=4, step=1, output_types=[_INT64], output_shapes=[[]])
    rows = 1 if "SingleElement" in b.target.name else 4
    return b.op("TensorSliceDataset", components=[b.rows(rows)], output_shapes=[b.shape])


def selector_dataset(b: CallBuilder) -> Value:
    return b.op("RangeDataset", start=0, stop=1, step=1, output_types=[_INT64], output_shapes=[[]])


def iterator(b: CallBuilder) -> Value:
    source = dataset(b)
    made = output(b.op("AnonymousIteratorV2", output_types=[b.type], output_shapes=[b.shape]), 0)
    b.op("MakeIterator", dataset=source, iterator=made)
    return made


def iterator_state(b: CallBuilder) -> Value:
    return b.op("SerializeIterator", resource_handle=iterator(b))


def _multi_device_iterator(b: CallBuilder) -> Ref:
    return b.op("AnonymousMultiDeviceIterator", devices=["CPU"], output_types=[b.type], output_shapes=[b.shape])


def _made_by(name: str, part: int | None = None, **keywords: object) -> Producer:
    return lambda b: Ref(b.op(name, **keywords).call, part)


def mutex_lock(b: CallBuilder) -> Value:
    return b.op("MutexLock", mutex=b.op("MutexV2"))


def summary_writer(b: CallBuilder) -> Value:
    made = b.op("SummaryWriter", shared_name="writer")
    settings = {"logdir": "fuzzcrash_logs", "max_queue": 1, "flush_millis": 1, "filename_suffix": ""}
    b.op("CreateSummaryFileWriter", writer=made, **settings)
    return made


def staged(b: CallBuilder) -> Value | None:
    """The `shared_name` for an op that takes from a staging area, after a call that fills it. None for other ops."""
    name, op = Const(f"{b.dtype}_{b.rank}"), b.target.op or ""
    if re.fullmatch(r"Unstage|StagePeek", op):
        b.op("Stage", values=[b.data()], shared_name=name)
    elif found := re.fullmatch(r"((?:Ordered)?Map)(Peek|Unstage\w*)", op):
        b.op(
            f"{found[1]}Stage",
            key=tensor("int64", [], [0]),
            indices=[0],
            values=[b.data()],
            dtypes=[b.type],
            shared_name=name,
        )
    else:
        return None
    return name


def serialized_sparse(b: CallBuilder) -> Value:
    parts = {
        "sparse_indices": tensor("int64", [2, 2], [0, 0, 1, 1]),
        "sparse_values": b.data([2]),
        "sparse_shape": [2, 2],
    }
    return b.op("SerializeManySparse", **parts)


def session_handle(b: CallBuilder) -> Value:
    """The handle of a tensor in a session. The session stores the tensor when the run that makes the handle ends."""
    return output(b.call("evaluate", self=b.call("tf.compat.v1.get_session_handle", b.data())), "handle")


def string_handle(b: CallBuilder) -> Value:
    if "MultiDevice" in b.target.name:
        return b.op("MultiDeviceIteratorToStringHandle", multi_device_iterator=output(_multi_device_iterator(b), 0))
    return b.op("IteratorToStringHandle", resource_handle=iterator(b))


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
    (r"UnwrapDataset", lambda b: b.op("WrapDatasetVariant", input_handle=dataset(b))),
    (r":\w*datasets?$|Dataset\w*:input", dataset),
    (r":deleter$", _made_by("AnonymousMemoryCache", 1)),
    (r":serialized$", iterator_state),
    (r":multi_device_iterator$", lambda b: output(_multi_device_iterator(b), 0)),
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
