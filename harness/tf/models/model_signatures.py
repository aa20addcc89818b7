"""The signatures of a SavedModel or a Keras model: the graph of each, and which of its tensors are fed."""

from __future__ import annotations

import functools
import json
import os
from typing import Any, Iterator, NamedTuple

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.saved_model import nested_structure_coder


class Feed(NamedTuple):
    """One dense tensor that a signature takes."""

    key: str
    spec: Any
    tensor: str
    part: tuple[str, str, list[Any] | None] | None = None
    """For a part of a sparse or a ragged input: that input's key, the role of this part, and the whole shape."""


class Signature(NamedTuple):
    key: str
    graph: Any
    feeds: list[Feed]
    outputs: list[str]


def as_list(shape: Any) -> list[Any] | None:
    return None if shape.rank is None else list(shape.as_list())


def _feeds(key: str, spec: Any, tensors: Iterator[str]) -> list[Feed]:
    """The feeds of one input, which take their names from `tensors`."""
    if isinstance(spec, tf.TensorSpec):
        return [Feed(key, spec, next(tensors))]
    specs = tf.nest.flatten(spec, expand_composites=True)
    if isinstance(spec, tf.SparseTensorSpec):
        roles = ["indices", "values", "dense_shape"]
    elif isinstance(spec, tf.RaggedTensorSpec):
        roles = ["values", *["row_splits"] * (len(specs) - 1)]
    else:
        roles = ["values"] * len(specs)
    shape, feeds = as_list(getattr(spec, "_shape", tf.TensorShape(None))), []
    for at, (role, one) in enumerate(zip(roles, specs)):
        number = f"_{at}" if roles.count(role) > 1 else ""
        feeds.append(Feed(f"{key}_{role}{number}", one, next(tensors), (key, role, shape)))
    return feeds


def _tensors(info: Any) -> list[str]:
    if info.HasField("composite_tensor"):
        return [name for part in info.composite_tensor.components for name in _tensors(part)]
    sparse = info.coo_sparse
    parts = [sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name]
    return [name if ":" in name else f"{name}:0" for name in (parts if info.HasField("coo_sparse") else [info.name])]


def _spec(info: Any) -> Any:
    if not info.HasField("composite_tensor"):
        kind = tf.SparseTensorSpec if info.HasField("coo_sparse") else tf.TensorSpec
        return kind(tf.TensorShape(info.tensor_shape), tf.as_dtype(info.dtype).base_dtype)
    coder = getattr(nested_structure_coder, "StructureCoder", lambda: nested_structure_coder)()  # A class before 2.8.
    value = nested_structure_coder.struct_pb2.StructuredValue(type_spec_value=info.composite_tensor.type_spec)
    return coder.decode_proto(value)


@functools.lru_cache(1)
def served_graph(folder: str) -> Any:
    """The MetaGraphDef that a server would take."""
    with open(os.path.join(folder, "saved_model.pb"), "rb") as file:
        graphs = saved_model_pb2.SavedModel.FromString(file.read()).meta_graphs
    return min(graphs, key=lambda one: ("serve" not in one.meta_info_def.tags, len(one.meta_info_def.tags)))


def tags_of(folder: str) -> list[str]:
    return list(served_graph(folder).meta_info_def.tags)


def of_a_saved_model(folder: str) -> list[Signature]:
    """The signatures of a SavedModel. Its graph is only read, and nothing in it is run."""
    meta, found = served_graph(folder), []
    for key, signature in sorted(meta.signature_def.items()):
        if not key.startswith("__"):
            inputs, outputs = sorted(signature.inputs.items()), sorted(signature.outputs.items())
            feeds = [feed for name, info in inputs for feed in _feeds(name, _spec(info), iter(_tensors(info)))]
            found.append(Signature(key, meta.graph_def, feeds, [n for _, info in outputs for n in _tensors(info)]))
    return found


def defaults(folder: str, key: str) -> dict[str, Any]:
    """The arrays that stand for the inputs which a request leaves out."""
    signature = served_graph(folder).signature_def[key]
    return {name: tf.make_ndarray(proto) for name, proto in getattr(signature, "defaults", {}).items()}


def _keras_spec(declared: Any) -> Any:
    if isinstance(getattr(declared, "type_spec", None), (tf.SparseTensorSpec, tf.RaggedTensorSpec)):
        return declared.type_spec  # Keras 2 has this, and Keras 3 the two flags below.
    if getattr(declared, "sparse", False):
        return tf.SparseTensorSpec(declared.shape, declared.dtype)
    if getattr(declared, "ragged", False):
        rank = max(axis for axis, size in enumerate(declared.shape) if size is None or axis == 1)
        return tf.RaggedTensorSpec(declared.shape, declared.dtype, rank)
    return tf.TensorSpec(declared.shape, declared.dtype)


def of_a_keras_model(model: Any) -> tuple[Signature, dict[str, Any]] | None:
    """A Keras model's signature, and the tensors that its graph has captured. The model is traced, and not run.

    Returns None for a model that was not built from inputs, since that does not say what it takes.
    """
    if not getattr(model, "inputs", None):
        return None
    declared = getattr(model, "input", model.inputs[0])  # A Sequential has no `input` until it is called.
    flat = tf.nest.flatten(declared)
    specs = list(map(_keras_spec, flat))
    function = tf.function(lambda *x: model(tf.nest.pack_sequence_as(declared, x), training=False), autograph=False)
    traced = function.get_concrete_function(*specs)
    names = sorted(declared) if isinstance(declared, dict) and len(declared) == len(flat) else [x.name for x in flat]
    tensors = iter([tensor.name for tensor in traced.inputs])
    feeds = [feed for name, spec in zip(names, specs) for feed in _feeds(name, spec, tensors)]
    outputs = [tensor.name for tensor in traced.outputs]
    signature = Signature("serving_default", traced.graph.as_graph_def(), feeds, outputs)
    return signature, dict(zip(tensors, traced.captured_inputs))


def refuse_lambdas(path: str) -> None:
    """Raise if an HDF5 model holds a `Lambda`. Most releases of Keras would run its code, even in safe mode."""
    import h5py

    def check(fields: dict[str, Any]) -> dict[str, Any]:
        if str(fields.get("class_name")).replace(">", ".").rpartition(".")[2] in ("Lambda", "__lambda__"):
            raise ValueError("it holds a `Lambda` layer")
        return fields

    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if "model_config" not in file.attrs:
                raise ValueError("it holds weights, and no model")
            json.loads(file.attrs["model_config"], object_hook=check)
