"""Priors: what a parameter's name suggests for its value. A guess only has to be close, since repair does the rest.

A rule is a pattern for "target:parameter" in lower case, and a function that makes the value. The first match wins.
"""

import functools
import re
from collections.abc import Callable

from fuzzcrash.case.model import DType, tensor
from fuzzcrash.generate.formats.file_formats import content
from fuzzcrash.generate.producers import data_files, functions, handles, objects, structures
from fuzzcrash.generate.producers.builder import CallBuilder

Prior = Callable[[CallBuilder], object]
"""Returns a Value or a plain Python value, which is then fitted to the parameter's type."""


def _any(*options: object) -> Prior:
    return lambda b: b.rng.choice(options)


def _rank(*ranks: int) -> Prior:
    return lambda b: b.data([b.size] * b.rng.choice(ranks))


def _sparse_indices(b: CallBuilder) -> object:
    rank = max(b.rank, 1)
    return tensor("int64", [b.size, rank], [index // rank for index in range(b.size * rank)])


def _indices(b: CallBuilder) -> object:
    counting = list(range(b.size))
    return b.rng.choice([counting, counting, [[index] for index in counting], _sparse_indices(b)])


def _window(b: CallBuilder) -> object:
    size = b.rng.choice([1, 1, 2])
    whole = [1, *[size] * max(b.rank - 2, 0), 1]
    return whole if b.target.kind == "op" else b.rng.choice([size, size, whole, whole[1:-1]])


def _zero_pairs(b: CallBuilder) -> object:
    return tensor("int32", [b.rng.choice([b.rank, b.rank, 1, 2]), 2], [0])


def _identity(b: CallBuilder) -> object:
    return tensor(b.dtype, [b.size, b.size], [2, *[0] * b.size])


def _gates(b: CallBuilder) -> object:
    """The weights or the bias of a recurrent cell, which holds several gates side by side."""
    width = b.size * (4 if "LSTM" in b.target.name else b.rng.choice([1, 2]))
    return b.data(b.rng.choice([[2 * b.size, width], [width]]))


def _contents(b: CallBuilder) -> object:
    return tensor("string", b.rng.choice([[], [1]]), [content(b.target.name, b.rng)])


def _keras(name: str, *arguments: object) -> Prior:
    return lambda b: b.call(f"tf.keras.layers.{name}", *arguments)


def _enqueued(b: CallBuilder) -> object:
    many = b.target.name.endswith("many")
    return objects.components(b, b.rows(2) if many else b.data(), [2] if many else [])


PYTHON: tuple[tuple[str, Prior], ...] = (
    (r"example\w*:sequence_features$", structures.sequence_features),
    (r"(example|features_dataset)\w*:(context_)?features$", structures.features),
    (r"single_\w*example:serialized$", lambda b: tensor("string", [], [content(b.target.name, b.rng)])),
    (r"from_tensor(s|_slices):tensors$|optional\.from_value:value$", objects.elements),
    (r"nest\.\w+:(structure|nest\d)$", lambda b: structures.nested(b, b.data())),
    (r"structuredtensor\.\w+:fields$", lambda b: {"a": b.data(), "b": b.data()}),
    (r"structuredtensor\.\w+:pyval$", _any({"a": 1}, [{"a": [1, 2]}, {"a": [3]}])),
    (r"\.sparsetensor:indices$", lambda b: tensor("int64", [b.size, 1], range(b.size))),
    (r"\.sparsetensor:dense_shape$", lambda b: [b.size]),
    (r"\.sparsetensor:values$", _rank(1)),
    (r"queue\.\w+:vals$", _enqueued),
    (r"queue:capacity$", _any(16)),
    (r"queue:min_after_dequeue$", _any(0)),
    (r"queue:shapes$", lambda b: [b.shape]),
    (r"generator[.\w]*:(state|counter)$", _any([1, 2, 3], [1, 2])),
    (r"generator[.\w]*:(seed|key)$", _any(1)),
    (r"generator\.\w+:(counts|probs)$", _any([1.0], [0.5])),
    (r"summary\.\w*(histogram|scalar|text|image|audio|write|tensor_summary):(name|tag)$", _any("a")),
    (r"summary\.\w*scalar:(data|tensor)$", _rank(0)),
    (r"summary\.\w*(image):(data|tensor)$", lambda b: b.data([1, 2, 2, 3])),
    (r"summary\.\w*(audio):(data|tensor)$", lambda b: b.data([1, 4, 1])),
    (r"summary\.\w+:sample_rate$", _any(8000)),
    (r"summary\.\w+:writer$", objects.summary_writer),
    (r"writer\.write:record$", _any(b"a")),
    (r"writer:options$|options:compression_type$", _any("", "GZIP", "ZLIB")),
    (r":dlcapsule$", lambda b: b.call("tf.experimental.dlpack.to_dlpack", b.data())),
    (r":ckpt_dir_or_file$", lambda b: data_files.checkpoint(b) and data_files.FILE),
    (r"load_variable:name$", _any("a")),
    (r"mlir[.\w]+:(graph_def|mlir_txt)$", _any("", "module {}", 'node { name: "a" op: "NoOp" }')),
    (r"mlir[.\w]+:pass_pipeline$", _any("canonicalize", "tf-standard-pipeline")),
    (r"linearoperator[.\w]*:(base_)?operator$", objects.linear_operator),
    (r"blocklowertriangular:operators$", lambda b: [[objects.linear_operator(b)]]),
    (r"linearoperator\w+:operators$", lambda b: [objects.linear_operator(b)] * 2),
    (r"linearoperator\w+:(diag|col|row|reflection_axis)$", _rank(1)),
    (r"linearoperatortridiag:diagonals$", lambda b: b.data([3, b.size])),
    (r"raggedshape[.\w]*:row_partitions$", lambda b: [objects.row_partition(b)]),
    (r"raggedshape:inner_shape$", _any([3])),
    (r"table:initializer$", lambda b: b.call("tf.lookup.KeyValueTensorInitializer", *[b.data([1], "int64")] * 2)),
    (r"(table|initializer):(key|value)_dtype$", _any(DType("int64"), DType("string"))),
    (r"table:(default_value|empty_key)$", _any(-1)),
    (r"table:deleted_key$|textfileinitializer:key_index$", _any(-2)),
    (r"textfileinitializer:value_index$", _any(-1)),
    (r"tensorinitializer:(keys|values)$", lambda b: tensor("int64", [2], [1, 2])),
    (r"compute_gradient:x$", lambda b: [b.data()]),
    (r":(input_|choice_|other_)?dataset$", objects.python_dataset),
    (r":datasets$|zip:args", lambda b: [objects.python_dataset(b)] * 2),
    (r":(sp_inputs|sp_list)$", lambda b: [objects.sparse_tensor(b)] * 2),
    (r":sp_|:sparse_(tensor|input)$|:st_input|edit_distance:(hyp|truth)", objects.sparse_tensor),
    (r"sparse\w*[.\w]*:(a|b|x|logits)$|sets\.\w+:[ab]$", objects.sparse_tensor),
    (r":rt_input|ragged\.\w+:data", objects.ragged_tensor),
    (r":sparse_delta", objects.indexed_slices),
    (r":(ref|variable)$|update\w*:x$|_value:x$", lambda b: b.data(form="variable")),
    (
        r"(_fn|_func|_function|:fn|:func?|:f|:op|predicate|:body|loop:cond|:function)$",
        lambda b: functions.function(b, ""),
    ),
    (r":cell$", _keras("LSTMCell", 2)),
    (r":cells$", lambda b: [_keras("SimpleRNNCell", 2)(b)]),
    (r"bidirectional:layer$", _keras("LSTM", 2)),
    (r":layers$", lambda b: [_keras("Dense", 2)(b)]),
    (r":layer$", _keras("Dense", 2)),
    (r":states$", lambda b: [b.data([b.size, b.size])] * b.rng.choice([1, 2])),
    (r":activation$", _any("relu", "tanh", None)),
    (
        r":(tensors|arrays|inputs|values|xs|t_list|tup|operands|loop_vars)$",
        lambda b: b.rng.choice([[b.data()] * 2, b.data()]),
    ),
    (r":(kernel_size|pool_size|dilation_rate|cropping)$", _any(1, 1, 2)),
    (r"layers\.\w+:(size|padding)$", _any(1, 2, "same", "valid")),
    (r":(units|filters|input_dim|output_dim|key_dim|head_dim)$", lambda b: b.size),
    (r"layers\.\w+:(dims|target_shape)$", lambda b: b.rng.choice([list(range(1, b.rank)), [-1]])),
    (r":(\w*dtype|\w*_type|tout)$", lambda b: b.type),
    (r":value_range$", _any([0.0, 1.0])),
    (r":padding$", _any("SAME", "VALID", "same", "valid")),
)
"""The rules for the Python API only. They are tried before those of `COMMON`."""

COMMON: tuple[tuple[str, Prior], ...] = (
    (r"(restore|merge|load)\w*:(prefix|checkpoint_prefixes|ckpt_path)$", data_files.checkpoint),
    (r"restore\w*:file_pattern$", data_files.old_checkpoint),
    (r":serialized_sparse$", handles.serialized_sparse),
    (r":string_handle$", handles.string_handle),
    (r"session_?tensor:handle$", handles.session_handle),
    (r"fromgraph:graph_def$", lambda b: b.op("DatasetToGraphV2", input_dataset=handles.dataset(b))),
    (r"accumulator[.\w]*:num_required$", _any(1)),
    (r"map(peek|unstage)\w*:(key|indices)$", _any(0, [0])),
    (r"(window|sparsebatch|sparsetensorslice)dataset:output_types$", _any([DType("variant")])),
    (r":transformations$", _any([])),
    (r":(deterministic)$", _any("default", "true", "false")),
    (r":record_defaults$", lambda b: [b.data([1])]),
    (r"(lstm|gru)\w*:(wc[ifo])$", _rank(1)),
    (r"(lstm|gru)\w*:(w|b|w_ru|b_ru|w_c|b_c)$", _gates),
    (r"(lstm|gru)\w*:(\w+_prev)$", _rank(2)),
    (r"blocklstm\w*:seq_len_max$", _any(1)),
    (r"blocklstm\w*:(x|i|cs|f|o|ci|co|h|cs_grad|h_grad)$", _rank(3)),
    (r"(lstm|gru)block\w*:(x|i|cs|f|o|ci|co|r|u|c|d_h|cs_grad|h_grad)$", _rank(2)),
    (r"(save|write)\w*:(filename|prefix|path)$|:(path|logdir|destination_prefix)$", _any("fuzzcrash_output")),
    (r":(\w*file_?names?|\w*_file|file_pattern|patterns?|filepath)$(?<!regex)", data_files.file),
    (
        r":(tensor_names?|old_tensor_name|dense_keys|sparse_keys|ragged_keys|tags?|feature_list_\w+_keys)$",
        _any("a", ["a"]),
    ),
    (r":(compression\w*|container|shared_name|metadata|debug_name|na_value)$", _any("")),
    (r":(shapes?_and_slices?|names?)$", _any("", [""])),
    (r":(contents|serialized\w*|records|bytes|input_bytes|json_examples|string_tensor)$|decode\w+:input$", _contents),
    (r":\w*encoding$", _any("UTF-8", "UTF-16-BE", "latin1")),
    (r":(equation|subscripts)$", _any("ij,jk->ik", "ij->ji", "i,i->", "ii->i", "ab,bc->ac")),
    (r":(field_delim|sep|separator|delimiter)$", _any(",", " ")),
    (r":message_type$", _any("tensorflow.TensorShapeProto", "tensorflow.Example")),
    (r":(field_names|debug_urls|debug_ops_spec|select_cols|exclude_cols)$", _any([])),
    (r":template$", _any("%s", "{}")),
    (r":input_order$", _any("R", "D", "S", "RD", "RSD")),
    (r":row_partition_types$", _any(["ROW_SPLITS"], ["FIRST_DIM_SIZE", "VALUE_ROWIDS"])),
    (r":set_operation$", _any("union", "a-b", "intersection")),
    (r":method$", _any("farmhash64", "bilinear", "nearest")),
    (r":interpolation$", _any("NEAREST", "BILINEAR")),
    (r":data_format$", _any("NHWC", "channels_last")),
    (r":devices$", _any(["CPU"])),
    (r":(output_shapes|shapes|padded_shapes|dense_shapes)$", lambda b: b.rng.choice([[b.shape], [None], [None], [[]]])),
    (r":(tout|\w*types|dtypes)$", lambda b: [b.type]),
    (r":(tsplits|\w*splits_type)$", _any(DType("int64"))),
    (r":(ksizes?|strides|dilations|rates|pooling_ratio|window_shape)$|patches:sizes$", _window),
    (r":(paddings|crops|pad_width)$", _zero_pairs),
    (r":block_shape$", _any([1], [2], [1, 1], [2, 2])),
    (r":(perm|permutation|axes)$", lambda b: b.rng.sample(range(b.rank), b.rank)),
    (r":(\w*axis\w*|\w*_dim|dim|dimension|reduction_indices|reduction_axes)$", _any(0, 0, 0, 1, -1, [0])),
    (r"stateless\w+:key$|:key$(?<=shuffle:key)", _any(tensor("uint64", [1]))),
    (r":counter$", _any(tensor("uint64", [2]))),
    (r":(alg|algorithm)$", _any(1)),
    (r"(stateless|random\.(split|fold))\w*:seed$", _any([1, 2])),
    (r":\w*zero_points?$", _any(0)),
    (r":\w*quantization_min_val$", _any(-127)),
    (r":\w*quantization_max_val$", _any(127)),
    (r":(\w+_min|min_\w+|mins?|minvals?|lower|low|\w*_lower|start|starts|\w*freezed_min)$", _any(0.0, 0.0, -1.0)),
    (r":(\w+_max|max_(?!\w*size)\w+|maxs?|maxvals?|upper|high|\w*_upper|stop|limits?)$", _any(1.0, 2.0, 4.0)),
    (
        r":(\w*splits|row_partition_tensors|\w*row_ptrs)$",
        lambda b: b.rng.choice([list(range(b.size + 1)), [0, b.size]]),
    ),
    (r":(segment_ids|value_rowids|partitions|box_ind\w*|labels|targets|\w*_ids|row_starts)$", lambda b: [0] * b.size),
    (r":(\w*lengths?|seq_len|row_limits|repeats)$", lambda b: b.rng.choice([[1] * b.size, b.size])),
    (
        r"(sparse|set|edit|ctc|fill_?empty)[\w.]*:\w*indices\w*$",
        lambda b: b.rng.choice([_sparse_indices] * 3 + [_indices])(b),
    ),
    (r"(sparse|set|edit|ctc|ragged)[\w.]*:\w*values\w*$", _rank(1)),
    (r":\w*indices$", _indices),
    (r":(index|i|\w*_index|offset\w*|\w*batch_dims|header_bytes|footer_bytes|pos|\w*_offset|\w*_mask)$", _any(0)),
    (r":(begin|begins)$", lambda b: [0] * b.rank),
    (r"(resize|crop|glimpse)\w*:(size|crop_size)$", _any([2, 2])),
    (r":(crop_window)$", _any([0, 0, 1, 1])),
    (r":fft_length$", lambda b: [b.size] * b.rng.choice([1, 2, 3])),
    (r":(\w*shape\w*|dims|\w*_sizes|sizes|multiples|end|reps|image_size)$|slice\w*:size$", lambda b: b.shape),
    (
        r":(\w*boxes)$",
        lambda b: tensor("float32", b.rng.choice([[b.size, 4], [b.size, 1, 4], [b.size, b.size, 1, 4]]), [0, 0, 1, 1]),
    ),
    (r":transforms$", _any(tensor("float32", [1, 8], [1, 0, 0, 0]))),
    (r":images?$", lambda b: b.data(b.rng.choice([b.shape, [*b.shape[1:], 3], [2, 2, 3], [1, 12, 12, 3]]))),
    (r"combined\w+:scores$", _rank(3)),
    (r":(scores|bias|scale|mean|variance|gamma|beta|reserve_space_\d)$", _rank(1, 1, 0)),
    (r":(matrix|chol|l)$|(cholesky|inv|solve|sqrtm|lu|logm)\w*:(input|x|a)$", _identity),
    (r":(boundaries|bin_boundaries|bucket_boundaries|\w*_widths|unigrams)$", _any([1], [1, 2])),
    (
        r":(\w*rate|\w*prob\w*|\w*factor|\w*threshold|\w*fraction|momentum|epsilon|rho|alpha|stddev|decay\w*)$",
        _any(0.5),
    ),
    (
        r":(lr\w*|l[12]\w*|beta\d\w*|\w*scales|logbase|sign_decay|\w*sigma|delta|flow_in|default_value|\w+_value)$",
        _any(0.5, 0.0, 1.0),
    ),
    (
        r":(num\w*|n|k|m|\w*size|\w*count|depth|\w*height|\w*width|\w*step|\w*length|stride|shift|record_bytes|capacity|\w*bins)$",
        lambda b: b.rng.choice([1, 2, b.size]),
    ),
    (r":(condition|mask|cond|pred)$", lambda b: b.data(b.rng.choice([b.shape, []]), "bool")),
)


_NEEDED = re.compile(
    r"tf\.summary\..*:step$|sequence_example:sequence_features$|Variable:initial_value$|Queue:shapes$|TensorArray:size$|Generator:(state|alg)$"
)


@functools.cache
def is_needed(target: str, parameter: str) -> bool:
    """Whether a call does little or nothing without a parameter that its signature makes optional."""
    return bool(_NEEDED.search(f"{target}:{parameter}"))


@functools.cache
def prior(target: str, kind: str, parameter: str) -> Prior | None:
    """The first rule that matches "target:parameter", in lower case."""
    key, rules = f"{target}:{parameter}".lower(), COMMON if kind == "op" else PYTHON + COMMON
    return next((guess for pattern, guess in rules if re.search(pattern, key)), None)
