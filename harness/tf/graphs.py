"""Turn a traced function into a program, in the JSON form of a case. Each node becomes a call of its raw op."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from . import inventory, packages, record

_MOST_ELEMENTS = 100_000
_LOOPS, _BRANCHES, _SWITCHES = ("While", "StatelessWhile"), ("If", "StatelessIf"), ("Case", "StatelessCase")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


class NotAProgram(Exception):
    """The function holds something that a case cannot."""


def _constant(value: Any) -> Any:
    array, dtype = np.asarray(value), tf.as_dtype(value.dtype).name
    if array.size > _MOST_ELEMENTS:
        raise NotAProgram("a tensor is too large")
    return record.encode_array("tensor", dtype, list(array.shape), array, _MOST_ELEMENTS)


def _local(number: int, part: int | str | None = None) -> Any:
    return {"local": [number, part]}


def _dimensions(shape: Any) -> list[int | None] | None:
    return None if shape.rank is None else shape.as_list()


def _attribute(kind: str, value: Any) -> Any:
    one: dict[str, tuple[str, Callable[[Any], Any]]] = {
        "int": ("i", int),
        "float": ("f", float),
        "bool": ("b", bool),
        "string": ("s", lambda text: text.decode("latin-1")),
        "type": ("type", lambda number: {"dtype": tf.as_dtype(number).name}),
        "shape": ("shape", lambda shape: _dimensions(tf.TensorShape(shape))),
    }
    item = kind[5:-1] if kind.startswith("list(") else kind
    if item not in one:
        raise NotAProgram(f"an op has an attribute of the type {kind}")
    field, read = one[item]
    return read(getattr(value, field)) if item == kind else [read(each) for each in getattr(value.list, field)]


def _as_a_list(value: Any) -> Any:
    """A constant of int32 reads best as a list, which an op takes for the same."""
    dtype, shape, _ = value.get("tensor", ("", (), ()))
    return {"list": value["tensor"]} if dtype == "int32" and all(shape) else value


class _Graph:
    """The nodes of one graph or function. Each is written once all that it needs has been."""

    def __init__(self, converter: _Converter, nodes: Sequence[Any], bound: dict[str, Any]) -> None:
        self._converter, self._nodes = converter, {node.name: node for node in nodes}
        self._outputs = {name: [value] for name, value in bound.items()}
        self.statements: list[Any] = []

    def add(self, api: str, args: list[tuple[str, Any]], void: bool = False) -> int:
        number = next(self._converter.numbers)
        self.statements.append({"number": number, "api": api, "args": [list(one) for one in args], "void": void})
        return number

    def value(self, reference: str) -> Any:
        """The value of "node", "node:1", or in a function "node:output:1"."""
        name, *rest = reference.split(":")
        outputs, index = self._of_a_node(name), int(rest[-1]) if rest else 0
        if len(rest) == 2:
            declared = (
                op_def_registry.get(self._nodes[name].op) or self._converter.library[self._nodes[name].op].signature
            )
            index += [output.name for output in declared.output_arg].index(rest[0])
        return outputs[index]

    def results(self, references: Sequence[str]) -> list[Any]:
        """Write every node, and give these values. Tracing puts an Identity before each, which is left out."""
        for name in self._nodes:
            self._of_a_node(name)
        return [self.value(_before_identities(self._nodes, one)) for one in references]

    def _of_a_node(self, name: str) -> list[Any]:
        if name not in self._outputs:
            node = self._nodes[name]
            for control in (one[1:] for one in node.input if one.startswith("^")):
                self._of_a_node(control)
            self._outputs[name] = self._write(node, [self.value(one) for one in node.input if not one.startswith("^")])
        return self._outputs[name]

    def _write(self, node: Any, inputs: list[Any]) -> list[Any]:
        converter, attr = self._converter, node.attr
        if node.op == "Const":
            return [_constant(tf.constant(tf.make_ndarray(attr["value"].tensor), attr["dtype"].type))]
        if node.op == "NoOp":
            return []
        if node.op in _LOOPS:
            return self._loop(node, inputs)
        if node.op in _BRANCHES:
            names = attr["then_branch"].func.name, attr["else_branch"].func.name
            true_fn, false_fn = (converter.block(name, inputs[1:]) for name in names)
            number = self.add("tf.cond", [("pred", inputs[0]), ("true_fn", true_fn), ("false_fn", false_fn)])
        elif node.op in _SWITCHES:
            blocks = [converter.block(branch.name, inputs[1:]) for branch in attr["branches"].list.func]
            number = self.add("tf.switch_case", [("branch_index", inputs[0]), ("branch_fns", blocks)])
        elif node.op in _CALLS:
            number = self.add("nested", [("", converter.block(attr["f"].func.name, inputs))])
        else:
            return self._op(node, inputs)
        return [_local(number, part) for part in range(len(attr["Tout"].list.type))]

    def _op(self, node: Any, inputs: list[Any]) -> list[Any]:
        if node.op not in self._converter.ops:
            raise NotAProgram(f"the op {node.op} cannot be called")
        api, wrapper, op = self._converter.ops[node.op]
        words, args = inventory.keywords(wrapper, op), []

        def length(arg: Any) -> int | None:
            if arg.number_attr:
                return int(node.attr[arg.number_attr].i)
            return len(node.attr[arg.type_list_attr].list.type) if arg.type_list_attr else None

        for arg in op.input_arg:
            count = length(arg)
            taken = _as_a_list(inputs.pop(0)) if count is None else [inputs.pop(0) for _ in range(count)]
            args.append((words[arg.name], taken))
        for attr in op.attr:
            if attr.name in words and attr.name in node.attr and node.attr[attr.name] != attr.default_value:
                args.append((words[attr.name], _attribute(attr.type, node.attr[attr.name])))
        number, lengths = self.add(api, args, void=not op.output_arg), list(map(length, op.output_arg))
        if lengths == [None]:
            return [_local(number)]
        if len(lengths) > 1 and set(lengths) != {None}:
            raise NotAProgram(f"the op {node.op} returns lists inside a list")
        return [_local(number, part) for part in range(sum(1 if count is None else count for count in lengths))]

    def _carried(self, node: Any) -> list[int]:
        """The inputs of a loop that change. Tracing adds those that it captures, and a counter that few loops use."""
        cond, body = (self._converter.library[node.attr[name].func.name] for name in ("cond", "body"))
        nodes, params = {one.name: one for one in body.node_def}, [arg.name for arg in body.signature.input_arg]
        results = [_before_identities(nodes, body.ret[arg.name]) for arg in body.signature.output_arg]
        readers = [one for one in body.node_def if params[0] in one.input]
        readers += [one for one in cond.node_def if cond.signature.input_arg[0].name in one.input]
        count = {node.name, f"{node.name}:0", f"{node.name}:output:0"}
        readers += [one for one in self._nodes.values() if count & set(one.input)]
        is_idle = "loop_counter" in params[0] and len(readers) <= 1
        return [at for at, param in enumerate(params) if results[at] != param and (at or not is_idle)]

    def _loop(self, node: Any, inputs: list[Any]) -> list[Any]:
        carried, converter = self._carried(node), self._converter
        args = [
            ("cond", converter.block(node.attr["cond"].func.name, inputs, carried, lambda results: results[0])),
            (
                "body",
                converter.block(node.attr["body"].func.name, inputs, carried, lambda r: [r[at] for at in carried]),
            ),
            ("loop_vars", [inputs[at] for at in carried]),
        ]
        shapes = [tf.TensorShape(node.attr["output_shapes"].list.shape[at]) for at in carried]
        if not all(shape.is_fully_defined() for shape in shapes):
            invariants = [_local(self.add("tf.TensorShape", [("dims", _dimensions(shape))])) for shape in shapes]
            args.append(("shape_invariants", invariants))
        number = self.add("tf.while_loop", args)
        return [_local(number, carried.index(at)) if at in carried else value for at, value in enumerate(inputs)]


def _before_identities(nodes: dict[str, Any], reference: str) -> str:
    while getattr(nodes.get(reference.partition(":")[0]), "op", "") == "Identity":
        reference = nodes[reference.partition(":")[0]].input[0]
    return reference


class _Converter:
    def __init__(self, library: Any, ops: dict[str, Any]) -> None:
        self.library, self.ops = {one.signature.name: one for one in library.function}, ops
        self.numbers = itertools.count()

    def block(
        self, name: str, inputs: list[Any], params: Sequence[int] = (), pick: Callable[[list[Any]], Any] = list
    ) -> Any:
        """A function as a block. The inputs at the positions `params` are its parameters, and it captures the rest."""
        function, numbers = self.library[name], {at: next(self.numbers) for at in params}
        values = [_local(numbers[at]) if at in numbers else value for at, value in enumerate(inputs)]
        graph = _Graph(
            self, function.node_def, {arg.name: one for arg, one in zip(function.signature.input_arg, values)}
        )
        results = graph.results([function.ret[arg.name] for arg in function.signature.output_arg])
        return {"block": [list(numbers.values()), graph.statements, pick(results)]}


def callable_ops(libraries: dict[str, Any]) -> dict[str, Any]:
    """The API name, the wrapper and the definition of each op, by the name that a node has for it."""
    return {
        one[2].name: one for one in inventory.op_wrappers({"tf.raw_ops": tf.raw_ops, **libraries, **packages.owners()})
    }


def as_a_program(concrete: Any, inputs: Sequence[Any], ops: dict[str, Any], hides_shapes: bool) -> dict[str, Any]:
    """The case that feeds these tensors to a traced function. Raises NotAProgram.

    With `hides_shapes`, the program hides what the function does not know of each input's shape.
    """
    definition = concrete.graph.as_graph_def()
    converter = _Converter(definition.library, ops)
    params, start, bound = [next(converter.numbers) for _ in inputs], _Graph(converter, [], {}), {}
    for place, number in zip(concrete.inputs, params):
        if hides_shapes and not place.shape.is_fully_defined():
            args = [("input", _local(number)), ("shape", _dimensions(place.shape))]
            number = start.add("tf.raw_ops.PlaceholderWithDefault", args)
        bound[place.op.name] = _local(number)
    variables = {id(one.handle): one for one in concrete.variables}
    for place, captured in zip(concrete.inputs[len(inputs) :], concrete.captured_inputs):
        if id(captured) in variables:
            made = start.add("tf.Variable", [("initial_value", _constant(variables[id(captured)].value()))])
            bound[place.op.name] = _local(made, "handle")
        elif captured.dtype in (tf.resource, tf.variant):
            raise NotAProgram("it uses a resource that is no variable")
        else:
            params, inputs = [*params, next(converter.numbers)], [*inputs, captured]
            bound[place.op.name] = _local(params[-1])
    graph = _Graph(converter, definition.node, bound)
    results = graph.results([output.name for output in concrete.outputs])
    body = {"block": [params, start.statements + graph.statements, results]}
    return {"calls": [{"api": "program", "args": [["body", body], ["inputs", list(map(_constant, inputs))]]}]}
