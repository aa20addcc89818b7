"""What an optimizer has made of a program: the ops that it has left, and the passes that have changed it."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
from typing import Any, Callable, Dict, Iterable, Iterator, Tuple

from tensorflow.python.eager import context

Reader = Callable[[Dict[str, Any]], Iterable[Tuple[str, str]]]
"""Takes the scope in which a side's code has run. Gives the name of each optimized node, and what that node is."""
_DUMPS = "xla_dumps"
_INSTRUCTION = re.compile(r'= (?:\S+|\(.*?\)) ([a-z-]+)\(.*op_type="(\w+)" op_name="([^"]*)"')
_OPTIMIZER = re.compile(r"(?:ArithmeticOptimizer|ConstantFolding|LoopOptimizer|LayoutOptimizer)/?[A-Za-z]*")
_DUMP_OF_A_PASS = re.compile(r"\.\d{4}\.([^.]+)\.after_([^.]+)\.before_")
_NEEDED = re.compile(
    "pipeline-start|layout|cop(ies|y)|dce|padder|expander|decomposer|rewriter|wrapper|flatten|inliner|normaliz"
    "|(scatter|gather)_simplifier",
    re.IGNORECASE,
)
"""Matches the passes without which XLA cannot compile."""


def _dump_xla(flag: str) -> None:
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={_DUMPS} {flag}"


def of_grappler() -> Reader:
    def read(_: dict[str, Any]) -> Iterator[tuple[str, str]]:
        for function in context.export_run_metadata().function_graphs:
            for node in function.post_optimization_graph.node:
                fused = [op.decode() for op in node.attr["fused_ops"].list.s] if "fused_ops" in node.attr else []
                yield node.name, " ".join([node.op, *fused, *_OPTIMIZER.findall(node.name)])

    context.enable_run_metadata()
    return read


def of_xla() -> Reader:
    def read(_: dict[str, Any]) -> Iterator[tuple[str, str]]:
        for path in sorted(glob.glob(f"{_DUMPS}/*after_optimizations.txt")):
            with open(path, encoding="latin-1") as file:
                yield from ((name, f"{op} {opcode}") for opcode, op, name in _INSTRUCTION.findall(file.read()))
        shutil.rmtree(_DUMPS, ignore_errors=True)

    _dump_xla("--xla_dump_hlo_as_text")
    return read


def of_tflite() -> Reader:
    def read(scope: dict[str, Any]) -> Iterator[tuple[str, str]]:
        # The converter names a tensor after all the nodes that it has fused into it.
        for op in scope["model"]._get_ops_details() if "model" in scope else ():
            name = scope["model"]._interpreter.TensorName(int(op["outputs"][0]), 0) if len(op["outputs"]) else ""
            yield name, " ".join([op["op_name"], *sorted(set(re.findall(r"/([A-Za-z]+)\w*(?:;|$)", name)))])

    return read


def passes_of_xla(function: Any, inputs: list[Any]) -> list[str]:
    """The optional passes that change a function as XLA compiles it, last first. Nothing may have been compiled yet."""
    _dump_xla("--xla_dump_hlo_pass_re=.*")
    with contextlib.suppress(Exception):
        function(*inputs)
    steps = [found for name in sorted(glob.glob(f"{_DUMPS}/*")) for found in _DUMP_OF_A_PASS.findall(name)]
    pipelines = {pipeline for pipeline, _ in steps}
    return [
        name for name in dict.fromkeys(name for _, name in steps) if not (name in pipelines or _NEEDED.search(name))
    ][::-1]
