"""Read a GraphDef: the order of its nodes, their attributes, and which argument each tensor is."""

from __future__ import annotations

from typing import Any, Iterable

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")


def node_name(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def in_order(nodes: Iterable[Any], wanted: Iterable[str] | None = None) -> list[Any]:
    """The nodes that the wanted tensors need, or all of them, each after its inputs. A loop's way back is ignored."""
    left, ordered = {node.name: node for node in nodes}, []
    stack: list[Any] = [*map(node_name, left if wanted is None else wanted)][::-1]
    while stack:
        top = stack.pop()
        if not isinstance(top, str):
            ordered.append(top)
        elif top in left:
            node = left.pop(top)
            stack += [node, *map(node_name, reversed(node.input))]
    return ordered


def needed(function: Any) -> list[Any]:
    """The nodes of a function that its results and its side effects need, in order."""
    return in_order(function.node_def, [*sorted(function.ret.values()), *sorted(function.control_ret.values())])


def _value(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    if kind == "list":
        return [_item(field.name, item) for field, items in attribute.list.ListFields() for item in items]
    return _item(kind, getattr(attribute, kind)) if kind else None


def _item(kind: str, value: Any) -> Any:
    return tf.as_dtype(value) if kind == "type" else tf.TensorShape(value) if kind == "shape" else value


def attributes(node: Any) -> dict[str, Any]:
    """A node's attributes as eager execution takes them. A saved graph leaves the defaults out."""
    op = op_def_registry.get(node.op)
    defaults = {attr.name: attr.default_value for attr in (op.attr if op else ()) if attr.HasField("default_value")}
    return {name: _value(value) for name, value in {**defaults, **node.attr}.items() if not name.startswith("_")}


def argument_names(node: Any, side: str, attrs: dict[str, Any]) -> list[str]:
    """The argument that each tensor belongs to. `side` is "input_arg" or "output_arg"."""
    names = []
    for arg in getattr(op_def_registry.get(node.op), side, ()):
        count = attrs[arg.number_attr] if arg.number_attr else len(attrs.get(arg.type_list_attr, [0]))
        names += [arg.name] * count
    return names


def output_names(node: Any, count: int, attrs: dict[str, Any]) -> list[list[str]]:
    """For each output, the names that it goes by in a graph and in a function."""
    args = argument_names(node, "output_arg", attrs) or ["output"] * count
    places = [f"{node.name}:{arg}:{position - args.index(arg)}" for position, arg in enumerate(args)]
    names = [[place, f"{node.name}:{at}"] for at, place in enumerate(places)]
    if names:
        names[0].append(node.name)
    return names


def by_every_name(tensors: dict[str, Any]) -> dict[str, Any]:
    """The tensors, with each first output also under its node's bare name. A graph may leave out the ":0"."""
    return {**tensors, **{name[:-2]: value for name, value in tensors.items() if name.endswith(":0")}}


def data_inputs(node: Any) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def branches(attrs: dict[str, Any]) -> list[str]:
    """The functions of an If or a Case, by the number that chooses them."""
    return [one.name for one in attrs.get("branches") or [attrs["else_branch"], attrs["then_branch"]]]
