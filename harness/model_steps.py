"""Run a model's graph one node at a time, so that a crash shows which node it was in and what that was given."""

from __future__ import annotations

import json
from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.eager import context, execute

from . import graph_defs

_MOST_STEPS = 100_000


class _Stepper:
    """A tensor is None where the node that makes it has raised. The nodes that do not need it still run."""

    def __init__(self, graph: Any, before: Callable[[int, Any, list[Any], tuple[Any, ...]], bool]) -> None:
        self._functions = {function.signature.name: function for function in graph.library.function}
        self._before, self._steps = before, 0

    def _call(self, name: str, arguments: list[Any]) -> list[Any]:
        function = self._functions[name]
        tensors = {arg.name: value for arg, value in zip(function.signature.input_arg, arguments)}
        self.run(function.node_def, tensors)
        return [tensors.get(function.ret[arg.name]) for arg in function.signature.output_arg]

    def _outputs(self, node: Any, attrs: dict[str, Any], given: list[Any]) -> list[Any]:
        if node.op in graph_defs.CALLS or node.op in self._functions:
            return self._call(node.op if node.op in self._functions else attrs["f"].name, given)
        if node.op in graph_defs.BRANCHES:
            ways, choice = graph_defs.branches(attrs), int(given[0]) if "Case" in node.op else bool(given[0])
            return self._call(ways[choice if 0 <= choice < len(ways) else -1], given[1:])
        if node.op in graph_defs.LOOPS:
            while self._steps < _MOST_STEPS and self._call(attrs["cond"].name, given)[0]:
                given = self._call(attrs["body"].name, given)
            return given
        if node.op == "Const":
            return [tf.constant(tf.make_ndarray(attrs["value"]), attrs["dtype"])]
        flat = tuple(part for pair in attrs.items() for part in pair)
        self._steps += 1
        if any(value is None for value in given) or not self._before(self._steps, node, given, flat):
            return []
        count = len(graph_defs.argument_names(node, "output_arg", attrs))
        try:
            return list(execute.execute(node.op.encode(), count, given, flat, context.context()) or ())
        except tf.errors.OpError:
            raise
        except Exception as error:
            # The binding has caught what the kernel threw. In a model, nothing does.
            raise SystemExit(str(error)) from None

    def run(self, nodes: Any, tensors: dict[str, Any]) -> None:
        done = set(tensors)
        for node in graph_defs.in_order(nodes):
            # What waits for a failed assertion must not run.
            waits = [name[1:] for name in node.input if name.startswith("^")]
            if node.name in done or not done.issuperset(waits):
                continue
            attrs = graph_defs.attributes(node)
            try:
                outputs = self._outputs(node, attrs, [tensors.get(name) for name in graph_defs.data_inputs(node)])
            except (tf.errors.OpError, TypeError, ValueError):
                continue
            for names, value in zip(graph_defs.output_names(node, len(outputs), attrs), outputs):
                tensors.update(dict.fromkeys(names, value))
            done.update([node.name] * all(value is not None for value in outputs))


def step_through(
    signature: Callable[..., Any],
    inputs: dict[str, Any],
    note: Callable[[str], None],
    skipped: list[int],
    recorded: int = 0,
    recorder: Any = None,
) -> None:
    """Note each step before it runs. The recorder notes the arguments of the step `recorded`, which ends the run."""

    def before(step: int, node: Any, given: list[Any], attrs: tuple[Any, ...]) -> bool:
        if step == recorded:
            recorder.note_op(node.op, given, attrs)
            raise SystemExit
        if not recorded:
            note(json.dumps([step, node.name, node.op]))
        return step not in skipped

    values = list(inputs.values())
    function = tf.function(lambda *x: signature(**dict(zip(inputs, x))), autograph=False)
    traced = function.get_concrete_function(*values)
    graph, names = traced.graph.as_graph_def(), [tensor.op.name for tensor in traced.inputs]
    _Stepper(graph, before).run(graph.node, dict(zip(names, [*values, *traced.captured_inputs])))
