"""Call a model's signature only with what a server passes on: its own inputs, as tensors of their declared dtypes."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

import tensorflow as tf

_NODE = re.compile(r"\{\{node (.*?)\}\}\]\]|Detected at node '?(\S+?)'? defined at")


def _refuse_misfits(inputs: dict[str, Any], specs: dict[str, tuple[str, Any]]) -> None:
    if inputs.keys() != specs.keys():
        raise TypeError(f"the signature takes {', '.join(specs)}")
    for name, (dtype, shape) in specs.items():
        value = inputs[name]
        is_dense = isinstance(value, tf.Tensor) and value.dtype.name == dtype
        if not (is_dense and value.shape.is_compatible_with(shape)):
            raise TypeError(f"{name} is not of the signature's dtype and shape")


def _with_its_node(error: Any) -> Any:
    """The error with its message cut down to "at node NAME: ...", if it names a node."""
    node = isinstance(error, tf.errors.OpError) and _NODE.search(error.message)
    if not node:
        return error
    said = re.split(r"\n *\t|\s+\[\[\{", error.message.strip().rpartition("\n\n")[2])[0]
    said = said.rpartition("<stack traces unavailable>")[2]
    return type(error)(None, None, f"at node {node[1] or node[2]}: {said}")


def guarded(
    make: Callable[[], Callable[..., Any]],
    specs: dict[str, tuple[str, Any]],
    after_an_error: Callable[[], None] = lambda: None,
) -> Callable[..., Any]:
    """The function that `make` gives, behind a check of each input's dtype and, unless that is None, its shape.

    It is made at its first call, so a signature that cannot run spoils no other. An error begins with its node.
    """
    function = functools.lru_cache(1)(make)

    def call(**inputs: Any) -> Any:
        _refuse_misfits(inputs, specs)
        try:
            return function()(**inputs)
        except Exception as error:
            after_an_error()
            raise _with_its_node(error) from None

    return call
