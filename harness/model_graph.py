"""A model's signatures as plain data: their inputs, and their nodes in one list with every function inlined."""

from __future__ import annotations

import os
from typing import Any, List, Tuple

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from . import graph_defs

Sources = List[Tuple[int, int]]
"""The nodes that a tensor may come from, each with the number of its output. Branches give several."""
_MOST_NODES, _DEEPEST_CALL, _LARGEST_CONSTANT = 200_000, 64, 512


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, tf.TensorShape):
        return None if value.rank is None else value.as_list()
    if isinstance(value, tf.DType):
        return value.name
    if isinstance(value, bytes):
        return value.decode("latin-1")
    return value if isinstance(value, (bool, int, float)) else None


def _constant(proto: Any) -> list[Any] | None:
    """The elements of a small constant of integers or strings. Those are the keys and the sizes."""
    is_small = tf.TensorShape(proto.tensor_shape).num_elements() <= _LARGEST_CONSTANT
    if is_small and tf.as_dtype(proto.dtype) in (tf.int32, tf.int64, tf.string):
        return list(map(_plain, tf.make_ndarray(proto).reshape(-1).tolist()))
    return None


class _Inliner:
    def __init__(self, graph: Any) -> None:
        self.nodes: list[dict[str, Any]] = []
        self._functions = {function.signature.name: function for function in graph.library.function}

    def add(self, name: str, op: str, inputs: list[tuple[str, Sources]], **more: Any) -> int:
        if len(self.nodes) >= _MOST_NODES:
            raise ValueError(f"it has more than {_MOST_NODES:,} nodes")
        self.nodes.append({"name": name, "op": op, "inputs": inputs, "attrs": {}, **more})
        return len(self.nodes) - 1

    def _call(self, name: str, arguments: list[Sources], stack: tuple[str, ...]) -> list[Sources]:
        function = self._functions[name]
        if name in stack or len(stack) > _DEEPEST_CALL:
            return [[] for _ in function.signature.output_arg]
        tensors = {arg.name: sources for arg, sources in zip(function.signature.input_arg, arguments)}
        self.inline(graph_defs.in_order(function.node_def), tensors, (*stack, name))
        return [tensors.get(function.ret[arg.name], []) for arg in function.signature.output_arg]

    def _outputs(self, node: Any, attrs: dict[str, Any], given: list[Sources], stack: tuple[str, ...]) -> list[Sources]:
        if node.op in graph_defs.CALLS or node.op in self._functions:
            return self._call(node.op if node.op in self._functions else attrs["f"].name, given, stack)
        if node.op in graph_defs.BRANCHES:
            ways = [self._call(name, given[1:], stack) for name in graph_defs.branches(attrs)]
            return [sorted({source for way in sources for source in way}) for sources in zip(*ways)]
        if node.op in graph_defs.LOOPS:
            self._call(attrs["cond"].name, given, stack)
            return self._call(attrs["body"].name, given, stack)
        for attribute in node.attr.values():
            for function in [attribute.func, *attribute.list.func]:
                if function.name in self._functions:
                    self._call(function.name, [], stack)
        inputs = list(zip(graph_defs.argument_names(node, "input_arg", attrs), given))
        value = _constant(attrs["value"]) if node.op == "Const" else None
        number = self.add(node.name, node.op, inputs, attrs={k: _plain(v) for k, v in attrs.items()}, value=value)
        return [[(number, at)] for at in range(len(graph_defs.argument_names(node, "output_arg", attrs)))]

    def inline(self, nodes: list[Any], tensors: dict[str, Sources], stack: tuple[str, ...] = ()) -> None:
        """Add nodes, and put their outputs among the `tensors`. Those that are there already are fed."""
        for node in nodes:
            attrs = graph_defs.attributes(node)
            outputs = self._outputs(node, attrs, [tensors.get(n, []) for n in graph_defs.data_inputs(node)], stack)
            for names, sources in zip(graph_defs.output_names(node, len(outputs), attrs), outputs):
                for name in names:
                    tensors.setdefault(name, sources)


def _signature(key: str, graph: Any, inputs: list[tuple[str, Any, str]], outputs: list[str] | None) -> dict[str, Any]:
    """Each of the `inputs` is its name, its spec, and its tensor in the graph. The first nodes stand for them."""
    inliner, tensors = _Inliner(graph), {}
    for name, _, tensor in inputs:
        fed = [(inliner.add(name, "Placeholder", []), 0)]
        tensors.update({tensor: fed, tensor[:-2] if tensor.endswith(":0") else tensor: fed})
    unfed = [node for node in graph.node if node.name not in tensors]
    inliner.inline(graph_defs.in_order(unfed, outputs), tensors)
    specs = [{"key": name, "dtype": spec.dtype.name, "shape": _plain(spec.shape)} for name, spec, _ in inputs]
    return {"key": key, "inputs": specs, "nodes": inliner.nodes}


def _served_graph(folder: str) -> tuple[Any, list[str] | None]:
    """The graph that a server would take, with its tags if there are others."""
    with open(os.path.join(folder, "saved_model.pb"), "rb") as file:
        graphs = saved_model_pb2.SavedModel.FromString(file.read()).meta_graphs
    meta = min(graphs, key=lambda one: ("serve" not in one.meta_info_def.tags, len(one.meta_info_def.tags)))
    return meta, list(meta.meta_info_def.tags) if len(graphs) > 1 else None


def tags_of(folder: str) -> list[str] | None:
    return _served_graph(folder)[1]


def of_a_saved_model(folder: str) -> list[dict[str, Any]]:
    """This only reads the graph. A signature with a sparse or ragged input, which Python cannot call, is left out."""
    (meta, tags), found = _served_graph(folder), []
    for key, signature in sorted(meta.signature_def.items()):
        if not key.startswith("__") and all(info.name for info in signature.inputs.values()):
            inputs = [
                (name, tf.TensorSpec(tf.TensorShape(info.tensor_shape), info.dtype), info.name)
                for name, info in sorted(signature.inputs.items())
            ]
            found.append(_signature(key, meta.graph_def, inputs, [info.name for info in signature.outputs.values()]))
    return [dict(one, tags=tags) for one in found]


def of_a_keras_model(model: Any) -> list[dict[str, Any]]:
    """The model is traced, and not run. One that was not built from inputs does not say what it takes."""
    if not getattr(model, "inputs", None):
        return []
    declared = getattr(model, "input", model.inputs[0])  # A Sequential has no `input` until it is called.
    flat = tf.nest.flatten(declared)
    specs = [tf.TensorSpec(one.shape, one.dtype) for one in flat]
    function = tf.function(lambda *x: model(tf.nest.pack_sequence_as(declared, x), training=False), autograph=False)
    traced = function.get_concrete_function(*specs)
    names = sorted(declared) if isinstance(declared, dict) and len(declared) == len(flat) else [x.name for x in flat]
    inputs = list(zip(names, specs, [tensor.name for tensor in traced.inputs]))
    return [_signature("serving_default", traced.graph.as_graph_def(), inputs, None)]


def _lite_nodes(flatbuffer: Any, subgraph: Any, fed: list[int]) -> list[dict[str, Any]]:
    from tensorflow.lite.python import schema_py_generated as schema

    builtins = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
    nodes: list[dict[str, Any]] = [{"name": "", "op": "Placeholder", "inputs": [], "attrs": {}} for _ in fed]
    made = {tensor: [(number, 0)] for number, tensor in enumerate(fed)}
    for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
        code = flatbuffer.OperatorCodes(operator.OpcodeIndex())
        custom = (code.CustomCode() or b"").decode(errors="replace")
        op = custom or builtins.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "")
        outputs = [operator.Outputs(at) for at in range(operator.OutputsLength())]
        inputs = [("", made.get(operator.Inputs(at), [])) for at in range(operator.InputsLength())]
        name = ((subgraph.Tensors(outputs[0]).Name() if outputs else None) or b"").decode(errors="replace")
        made.update({tensor: [(len(nodes), at)] for at, tensor in enumerate(outputs)})
        nodes.append({"name": name, "op": op[4:] if op.startswith("Flex") else op, "inputs": inputs, "attrs": {}})
    return nodes


def _lite_signature(key: str, details: dict[str, Any], flatbuffer: Any, subgraph: int) -> dict[str, Any]:
    inputs = [
        {
            "key": name,
            "dtype": tf.as_dtype(one["dtype"]).name,
            "shape": [None if size < 0 else size for size in one["shape_signature"].tolist()],
        }
        for name, one in details.items()
    ]
    nodes = _lite_nodes(flatbuffer, flatbuffer.Subgraphs(subgraph), [one["index"] for one in details.values()])
    return {"key": key, "inputs": inputs, "nodes": nodes}


def of_a_lite_model(interpreter: Any, path: str) -> list[dict[str, Any]]:
    """A file without signatures has one with the key "", which is its main graph."""
    from tensorflow.lite.python import schema_py_generated as schema

    with open(path, "rb") as file:
        flatbuffer = schema.Model.GetRootAsModel(file.read(), 0)
    runners = {key: interpreter.get_signature_runner(key) for key in sorted(interpreter.get_signature_list())}
    found = [_lite_signature(k, r.get_input_details(), flatbuffer, r._subgraph_index) for k, r in runners.items()]
    return found or [_lite_signature("", {one["name"]: one for one in interpreter.get_input_details()}, flatbuffer, 0)]
