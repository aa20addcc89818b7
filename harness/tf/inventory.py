"""List what can be called here, as plain data: the op registry, the Python API, and other people's modules."""

from __future__ import annotations

import contextlib
import inspect
import json
import platform
import re
import types
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

from . import packages

# Modules that compute on tensors. The rest of `tf` configures, distributes, saves or profiles.
_NAMESPACES = (
    "math nn image linalg sparse ragged strings signal io random data data.experimental experimental.numpy "
    "experimental.numpy.random audio bitwise sets quantization dtypes debugging math.special linalg.experimental "
    "random.experimental nn.experimental summary summary.experimental experimental.dlpack mlir.experimental"
).split()
_KERAS = "ops ops.image ops.linalg ops.nn ops.numpy random activations backend losses".split()
# Each of these is a target, and so is each of its methods.
_CLASSES = (
    "data.Dataset TensorArray Variable lookup.StaticHashTable lookup.StaticVocabularyTable "
    "lookup.experimental.DenseHashTable lookup.experimental.MutableHashTable RaggedTensor queue.FIFOQueue "
    "queue.PaddingFIFOQueue queue.PriorityQueue queue.RandomShuffleQueue random.Generator SparseTensor TensorShape "
    "experimental.Optional experimental.RowPartition experimental.DynamicRaggedShape linalg.LinearOperator "
    "io.TFRecordWriter summary.SummaryWriter compat.v1.ConditionalAccumulator compat.v1.SparseConditionalAccumulator"
).split()
# Single targets from modules that are not fuzzed whole, because most of their members download or configure things.
_SINGLES = (
    "data.TFRecordDataset data.TextLineDataset data.FixedLengthRecordDataset data.experimental.CsvDataset "
    "data.experimental.RandomDataset data.experimental.SqlDataset TensorSpec RaggedTensorSpec SparseTensorSpec "
    "IndexedSlices lookup.KeyValueTensorInitializer lookup.TextFileInitializer io.TFRecordOptions nest.flatten "
    "nest.assert_same_structure experimental.StructuredTensor.from_fields experimental.StructuredTensor.from_pyval "
    "train.list_variables train.load_variable train.load_checkpoint test.compute_gradient keras.remat "
    "keras.utils.normalize keras.utils.to_categorical keras.utils.pad_sequences "
    "keras.utils.timeseries_dataset_from_array compat.v1.train.sdca_fprint compat.v1.train.sdca_optimizer "
    "compat.v1.train.sdca_shrink_l1 compat.v1.train.piecewise_constant"
).split()
# These are not fuzzed, but a case may build its arguments with them. The methods of the first few are targets.
_CONSTRUCTORS = (
    "data.Dataset RaggedTensor experimental.Optional experimental.RowPartition linalg.LinearOperator "
    "summary.SummaryWriter io.FixedLenFeature io.VarLenFeature io.FixedLenSequenceFeature io.SparseFeature "
    "io.RaggedFeature io.RaggedFeature.RowSplits io.RaggedFeature.RowLengths io.RaggedFeature.ValueRowIds "
    "io.RaggedFeature.UniformRowLength keras.Input keras.Model keras.Sequential keras.Model.predict"
).split()
# Modules whose classes are built and then called, with the method whose parameters that call takes.
_CALLABLES = {
    "keras.initializers": "__call__",
    "keras.regularizers": "__call__",
    "keras.constraints": "__call__",
    "keras.losses": "__call__",
    "keras.metrics": "update_state",
}
_SPACES = [
    *_NAMESPACES,
    "",
    *(f"keras.{name}" for name in _KERAS),
    *(f"compat.v1.{name}".rstrip(".") for name in ["", *_NAMESPACES, "losses"]),
]
# A lazy module is imported when it is first looked into, so any lookup can raise whatever a broken import raises.
_BROKEN = (Exception, SystemExit)


def _look_up(name: str) -> Any:
    found = tf
    for part in name.split(".") if name else ():
        found = getattr(found, part, None)
    return found


def find(name: str) -> Any:
    """What `tf` holds under a dotted name, or None if that is missing or broken."""
    try:
        return _look_up(name)
    except _BROKEN:
        return None


def broken_spaces() -> str:
    """Return as JSON the error of each submodule of `tf` that should hold targets, and cannot be imported."""
    errors: dict[str, str] = {}
    for space in [*_SPACES, "keras.layers", "lookup"]:
        parts = space.split(".")
        for name in (".".join(parts[: end + 1]) for end in range(len(parts))):
            try:
                dir(_look_up(name))
            except _BROKEN as error:
                errors[f"tf.{name}"] = f"{type(error).__name__}: {error}"
                break
    return json.dumps(errors)


def _members(owner: Any, wanted: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    """The public members that are wanted. One that cannot be examined is left out."""
    found = []
    with contextlib.suppress(*_BROKEN):
        for name in dir(owner) if owner is not None else ():
            with contextlib.suppress(*_BROKEN):
                if not name.startswith("_") and wanted(getattr(owner, name)):
                    found.append((name, getattr(owner, name)))
    return found


def _is_layer(value: Any) -> bool:
    return inspect.isclass(value) and any(base.__name__ == "Layer" for base in value.__mro__)


def _is_function(value: Any) -> bool:
    return not inspect.ismodule(value) and (inspect.isroutine(value) or hasattr(value, "python_function"))


def _is_base(value: Any, space: str) -> bool:
    """Whether a class is the one that the others of its module derive from, as `Loss` is in `losses`."""
    return space.rpartition(".")[2].startswith(value.__name__.lower())


def _walk(name: str, module: types.ModuleType, depth: int = 3) -> Iterator[tuple[str, str, Any]]:
    """Yield the functions and layers that a user's module and its submodules define."""
    root = name.partition(".")[0]

    def is_own(value: Any) -> bool:
        if inspect.ismodule(value):
            return value.__name__.startswith(f"{name}.")
        return (_is_layer(value) or _is_function(value)) and str(value.__module__).partition(".")[0] == root

    for member, value in _members(module, is_own):
        if inspect.ismodule(value):
            if depth and value.__name__ == f"{name}.{member}":
                yield from _walk(value.__name__, value, depth - 1)
        else:
            yield f"{name}.{member}", "layer" if _is_layer(value) else "function", value


def python_api(modules: list[str]) -> Iterator[tuple[str, str, Any]]:
    """Yield each public name with its kind and its object. The best name for an object comes first."""
    for space in _SPACES:
        for member, value in _members(find(space), _is_function):
            yield f"tf.{space}.{member}".replace("..", "."), "function", value
    for member, value in _members(find("keras.layers"), _is_layer):
        yield f"tf.keras.layers.{member}", "layer", value
    for space in _CALLABLES:
        for member, value in _members(find(space), inspect.isclass):
            if not _is_base(value, space):
                yield f"tf.{space}.{member}", "function", value
    for member, value in _members(find("linalg"), inspect.isclass):
        if member != "LinearOperator":
            yield f"tf.linalg.{member}", "function", value
    for name in dict.fromkeys(_SINGLES + _CLASSES + _CONSTRUCTORS):
        if find(name) is not None:
            yield f"tf.{name}", "constructor" if name in _CONSTRUCTORS else "function", find(name)
    for name in _CLASSES:
        for member, value in _members(find(name), inspect.isroutine):
            static = isinstance(inspect.getattr_static(find(name), member), (staticmethod, classmethod))
            yield f"tf.{name}.{member}", "function" if static else "method", value
    for module in modules:
        yield from _walk(module, __import__(module, fromlist=["_"]))


def _plain(value: Any) -> Any:
    """A default value as JSON, or None."""
    if isinstance(value, tf.DType):
        return {"dtype": value.name}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value if type(value) in (bool, int, float, str) else None


def _parameters(function: Any, doc: str) -> list[dict[str, Any]]:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return []
    found = []
    for name, parameter in signature.parameters.items():
        # Most names only label an op. One without a default is data, such as the tag of a summary.
        is_label = name == "name" and parameter.default is not parameter.empty
        if name != "self" and not is_label and parameter.kind != parameter.VAR_KEYWORD:
            about = re.search(rf"^( +){name}: (.*(?:\n\1 +.*)*)", doc, re.MULTILINE)
            found.append(
                {
                    "name": name,
                    "required": parameter.default is parameter.empty,
                    "positional": parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY),
                    "default": _plain(parameter.default),
                    "about": " ".join(about[2].split())[:400] if about else "",
                }
            )
    return found


def _python_target(name: str, kind: str, value: Any) -> dict[str, Any]:
    doc = inspect.getdoc(value) or ""
    # A named tuple has no `__init__` of its own.
    is_class = inspect.isclass(value) and value.__init__ is not object.__init__
    called = "call" if kind == "layer" else _CALLABLES.get(name[3:].rpartition(".")[0], "")
    return {
        "name": name,
        "aliases": [],
        "kind": kind,
        "parameters": _parameters(value.__init__ if is_class else value, doc),
        "inputs": _parameters(getattr(value, called), doc) if inspect.isclass(value) and hasattr(value, called) else [],
        "doc": doc,
    }


def _python_targets(modules: list[str]) -> list[dict[str, Any]]:
    found: dict[Any, dict[str, Any]] = {}
    for name, kind, value in python_api(modules):
        # One inherited method is a target for each class that has it.
        key = name if kind == "method" else value
        with contextlib.suppress(*_BROKEN):
            if key in found:
                found[key]["aliases"].append(name)
            else:
                found[key] = _python_target(name, kind, value)
    return list(found.values())


def _dtype(number: int) -> str:
    try:
        return str(tf.as_dtype(number).name)
    except (TypeError, KeyError):
        return ""


def _default(attr: Any) -> Any:
    value = attr.default_value
    plain = {
        "int": value.i,
        "float": value.f,
        "bool": value.b,
        "string": value.s.decode(errors="replace"),
        "type": {"dtype": _dtype(value.type)},
        "list(int)": list(value.list.i),
        "list(float)": list(value.list.f),
    }
    return plain.get(attr.type) if attr.HasField("default_value") else None


def keywords(wrapper: Any, op: Any) -> dict[str, str]:
    """The keyword of each input, and of each attribute that is not inferred.

    The Python wrapper adds "_" to a reserved word, and gives a few inputs new names, in order.
    """
    spelled = [word for word in inspect.signature(wrapper).parameters if word != "name"]
    declared = [item.name for item in [*op.input_arg, *op.attr]]
    found = {name: word for word in spelled for name in declared if word in (name, name + "_")}
    renamed = [word for word in spelled if word not in found.values()]
    found.update(zip([arg.name for arg in op.input_arg if arg.name not in found], renamed))
    return found


def _op_target(name: str, wrapper: Any, op: Any, registered: list[Any]) -> dict[str, Any]:
    cpu_dtypes: dict[str, set[str]] = {}
    for kernel in registered:
        for constraint in kernel.constraint if kernel.device_type == "CPU" else ():
            cpu_dtypes.setdefault(constraint.name, set()).update(map(_dtype, constraint.allowed_values.list.type))

    def argument(arg: Any) -> dict[str, Any]:
        return {
            "name": arg.name,
            "dtype": _dtype(arg.type) if arg.type else "",
            "type_attr": arg.type_attr,
            "number_attr": arg.number_attr,
            "type_list_attr": arg.type_list_attr,
            "ref": arg.is_ref,
        }

    attrs = [
        {
            "name": attr.name,
            "type": attr.type,
            "required": not attr.HasField("default_value"),
            "default": _default(attr),
            "minimum": attr.minimum if attr.has_minimum else None,
            "strings": [text.decode() for text in attr.allowed_values.list.s],
            "dtypes": [_dtype(number) for number in attr.allowed_values.list.type],
            "kernel_dtypes": sorted(cpu_dtypes.get(attr.name, ())),
        }
        for attr in op.attr
    ]
    return {
        "name": name,
        "aliases": [],
        "kind": "op",
        "op": name.rpartition(".")[2],
        "function": inspect.unwrap(wrapper).__name__,
        "keywords": keywords(wrapper, op),
        "inputs": [argument(arg) for arg in op.input_arg],
        "outputs": [argument(arg) for arg in op.output_arg],
        "attrs": attrs,
        "stateful": op.is_stateful,
        "removed": 0 < op.deprecation.version <= tf.version.GRAPH_DEF_VERSION,
        "devices": sorted({kernel.device_type for kernel in registered if not kernel.label}),
        "doc": inspect.getdoc(inspect.unwrap(wrapper)) or "",
    }


def op_wrappers(owners: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the Python wrapper and the definition of each op."""
    # An op in a namespace, such as "Addons>Gelu", has a wrapper without the ">".
    spaced = {kernel.op for kernel in kernels.get_all_registered_kernels().kernel if ">" in kernel.op}
    registered = {name.replace(">", joint): name for name in spaced for joint in ("", "_")}
    for prefix, owner in owners.items():
        for member, wrapper in _members(owner, inspect.isfunction):
            op = op_def_registry.get(registered.get(member, member))
            if op is not None:
                yield f"{prefix}.{member}", wrapper, op


def _op_targets(owners: dict[str, Any]) -> list[dict[str, Any]]:
    by_op: dict[str, list[Any]] = {}
    for kernel in kernels.get_all_registered_kernels().kernel:
        by_op.setdefault(kernel.op, []).append(kernel)
    replaced = {re.sub("^_Mkl(Native|Eager)?", "", name) for name in by_op if name.startswith("_Mkl")}
    return [
        {**_op_target(name, wrapper, op, by_op.get(op.name, [])), "onednn": op.name in replaced}
        for name, wrapper, op in op_wrappers(owners)
    ]


def describe_library(name: str, library: Any) -> str:
    """Return the ops of one loaded library as one line of JSON."""
    return json.dumps(_op_targets({name: library}))


def describe(modules: list[str], libraries: dict[str, Any]) -> str:
    """Return the inventory as one line of JSON."""
    ops = _op_targets({"tf.raw_ops": tf.raw_ops, **libraries, **packages.owners()})
    build = dict(getattr(tf.sysconfig, "get_build_info", dict)())
    versions = {
        "tensorflow": tf.__version__,
        "git": tf.version.GIT_VERSION,
        "keras": str(find("keras.__version__") or ""),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "os": platform.platform(),
        "flags": " ".join(flag for flag in tf.sysconfig.get_compile_flags() if not flag.startswith("-I")),
        "cuda": str(build.get("cuda_version") or ("built in" if tf.test.is_built_with_cuda() else "")),
    }
    found = {"versions": versions, "targets": ops + _python_targets(modules)}
    return json.dumps({**found, "package_ops": packages.recipes, "package_libraries": packages.libraries})
