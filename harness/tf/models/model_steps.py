"""Run a model's graph one node at a time, which shows what each node was given, and which one crashes."""

from __future__ import annotations

import json
import os
from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.saved_model import loader_impl

from . import graph_defs, model_signatures
from .model_signatures import Signature

_MOST_STEPS = 100_000
Run = Callable[[], Any]
Visit = Callable[[str, Any, "list[Any]", "tuple[Any, ...]", Run], Any]
"""Gets a node's path, the node, its inputs, its attributes and a function that runs it. Returns its outputs."""


class Stepper:
    """Runs the nodes of a graph eagerly, each through `visit`.

    A tensor is None if the node that makes it has not run. The nodes that do not need that tensor still run.
    """

    def __init__(self, graph: Any, visit: Visit = lambda *step: step[-1]()) -> None:
        self._functions = {function.signature.name: function for function in graph.library.function}
        self._graph, self._visit, self._steps = graph, visit, 0

    def _call(self, name: str, arguments: list[Any], path: str) -> list[Any]:
        function = self._functions[name]
        tensors = {arg.name: value for arg, value in zip(function.signature.input_arg, arguments)}
        self._run(graph_defs.needed(function), tensors, f"{path}/{name}/")
        return [tensors.get(function.ret[arg.name]) for arg in function.signature.output_arg]

    def _outputs(self, node: Any, attrs: dict[str, Any], given: list[Any], path: str) -> list[Any]:
        if node.op in graph_defs.CALLS or node.op in self._functions:
            return self._call(node.op if node.op in self._functions else attrs["f"].name, given, path)
        if node.op in graph_defs.BRANCHES and given[0] is not None:
            ways, choice = graph_defs.branches(attrs), int(given[0]) if "Case" in node.op else bool(given[0])
            return self._call(ways[choice if 0 <= choice < len(ways) else -1], given[1:], path)
        if node.op in graph_defs.LOOPS:
            while self._steps < _MOST_STEPS and self._call(attrs["cond"].name, given, path)[0]:
                given = self._call(attrs["body"].name, given, path)
            return given
        if node.op == "Const":
            return [tf.constant(tf.make_ndarray(attrs["value"]), attrs["dtype"])]
        if node.op == "Merge":
            return [next((one for one in given if one is not None), None)]
        if any(value is None for value in given):
            return [None]
        if node.op in ("Switch", "RefSwitch"):
            return [None, given[0]] if given[1] else [given[0], None]
        if attrs.get("shared_name") == b"":
            attrs["shared_name"] = path  # In eager mode, all tables that have no name would be one.
        self._steps += 1
        flat = tuple(part for pair in attrs.items() for part in pair)
        return list(self._visit(path, node, given, flat, lambda: _execute(node, given, flat, attrs)) or ())

    def _run(self, nodes: list[Any], tensors: dict[str, Any], path: str = "") -> None:
        done = set(tensors)
        for node in nodes:
            # What waits for a failed assertion, or for a branch that was not taken, must not run.
            waits = [name[1:] for name in node.input if name.startswith("^")]
            if node.name in done or not done.issuperset(waits):
                continue
            attrs, given = graph_defs.attributes(node), [tensors.get(name) for name in graph_defs.data_inputs(node)]
            if node.op == "Assign":  # Eager mode has no variables of this kind, so each is just its value.
                tensors.update(graph_defs.by_every_name({f"{graph_defs.node_name(node.input[0])}:0": given[1]}))
                done.add(node.name)
                continue
            try:
                outputs = self._outputs(node, attrs, given, path + node.name)
            except (tf.errors.OpError, TypeError, ValueError):
                continue
            for names, value in zip(graph_defs.output_names(node, len(outputs), attrs), outputs):
                tensors.update(dict.fromkeys(names, value))
            if all(value is not None for value in outputs):
                done.add(node.name)

    def run(self, fed: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
        """Run what the wanted tensors need, and return each tensor of the graph's top level."""
        tensors = graph_defs.by_every_name(fed)
        self._run(graph_defs.in_order([node for node in self._graph.node if node.name not in tensors], wanted), tensors)
        return tensors


def _execute(node: Any, given: list[Any], flat: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
    count = len(graph_defs.argument_names(node, "output_arg", attrs))
    try:
        return execute.execute(node.op.encode(), count, given, flat, context.context())
    except tf.errors.OpError:
        raise
    except Exception as error:
        # The Python binding has caught a C++ exception from the kernel. In a real model nothing would, so it counts as
        # a crash.
        raise SystemExit(str(error)) from None


def _restored(folder: str) -> dict[str, Any]:
    """The variables and tables of a SavedModel, which its own graph fills here as it does in a session."""
    meta = model_signatures.served_graph(folder)
    tensors = {name: tf.constant(path) for name, path in loader_impl.get_asset_tensors(folder, meta).items()}
    tensors[meta.saver_def.filename_tensor_name] = tf.constant(os.path.join(folder, "variables", "variables"))
    starts = [info.name for info in meta.signature_def["__saved_model_init_op"].outputs.values()]
    for key in "saved_model_main_op", "legacy_init_op":
        starts += meta.collection_def[key].node_list.value
    for wanted in [meta.saver_def.restore_op_name], starts:
        tensors = Stepper(meta.graph_def).run(tensors, wanted)
    return {name: value for name, value in tensors.items() if value is not None}


def prepare(loaded: dict[str, Any], path: str, key: str) -> tuple[Signature, dict[str, Any]]:
    """A signature of the model that a child has loaded, and the tensors that it needs beside its inputs."""
    traced = "model" in loaded and model_signatures.of_a_keras_model(loaded["model"])
    return traced or (next(one for one in model_signatures.of_a_saved_model(path) if one.key == key), _restored(path))


def _run_on(prepared: tuple[Signature, dict[str, Any]], inputs: list[Any], visit: Visit) -> list[Any]:
    """The outputs of a signature for these inputs. One that was not reached is None."""
    signature, state = prepared
    fed = {feed.tensor: value for feed, value in zip(signature.feeds, inputs)}
    tensors = Stepper(signature.graph, visit).run({**state, **fed}, signature.outputs)
    return [tensors.get(name) for name in signature.outputs]


def step_through(
    prepared: tuple[Signature, dict[str, Any]],
    inputs: list[Any],
    note: Callable[[str], None],
    skipped: list[int],
    recorded: int = 0,
    recorder: Any = None,
) -> None:
    """Run a signature node by node, and note each step before it runs. The steps in `skipped` are left out.

    If `recorded` is a step's number, the recorder notes only that step's arguments, and the run ends there.
    """
    step = 0

    def visit(_: str, node: Any, given: list[Any], attrs: tuple[Any, ...], run: Run) -> Any:
        nonlocal step
        step += 1
        if step == recorded:
            recorder.note_op(node.op, given, attrs)
            raise SystemExit
        if not recorded:
            note(json.dumps([step, node.name, node.op]))
        return [None] if step in skipped else run()

    _run_on(prepared, inputs, visit)


def nodes_passed(prepared: tuple[Signature, dict[str, Any]], inputs: list[Any]) -> str:
    """Return as JSON whether the outputs were reached, the nodes that raised, and the nodes that returned.

    Each node that returned comes with the positions of its inputs that were not empty.
    """
    raised: list[str] = []
    passed: dict[str, list[int]] = {}

    def visit(path: str, _: Any, given: list[Any], __: tuple[Any, ...], run: Run) -> Any:
        raised.append(path)
        outputs = run()
        raised.pop()
        filled = [at for at, tensor in enumerate(given) if 0 not in tensor.shape.as_list()]
        passed[path] = sorted({*filled, *passed.get(path, ())})
        return outputs

    outputs = _run_on(prepared, inputs, visit)
    return json.dumps([all(one is not None for one in outputs), raised, passed])
