"""Note each function that a user's script traces, as a program with the inputs that the script gives it."""

from __future__ import annotations

import json
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from . import graphs

_MOST_FUNCTIONS = 24


def _is_an_input(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, tf.TensorSpec, np.ndarray, np.generic))


def _example(value: Any) -> Any:
    """The tensor that an argument is, or one that fits a signature. Its elements differ, so that a mix-up shows."""
    if not isinstance(value, tf.TensorSpec):
        return tf.convert_to_tensor(value)
    shape = [] if value.shape.rank is None else [1 if size is None else size for size in value.shape.as_list()]
    return tf.cast(np.resize([1, 2, 0, 3, -1, 4, -2], shape), value.dtype)


class Noter:
    """Stands in for the methods through which a `tf.function` is traced, and for those that feed LiteRT."""

    def __init__(self, note: Callable[[str], None], libraries: dict[str, Any]) -> None:
        self._note, self._ops, self._left, self._busy = note, graphs.callable_ops(libraries), _MOST_FUNCTIONS, False
        self._last: tuple[Any, list[Any]] | None = None
        self._fed: dict[int, Any] = {}

    def _write(self, concrete: Any, inputs: list[Any]) -> None:
        self._last, self._left = (concrete, inputs), self._left - 1
        self._note(json.dumps({"program": graphs.as_a_program(concrete, inputs, self._ops, hides_shapes=True)}))

    def _of_a_function(self, function: Any, *args: Any, **kwargs: Any) -> None:
        signature = tuple(function.input_signature or ())
        given = (args or (() if kwargs else signature), kwargs)
        if signature and len(args) == len(signature) and all(isinstance(one, tf.TensorSpec) for one in signature):
            given = (tuple(a if _is_an_input(a) else tf.constant(a, s.dtype) for a, s in zip(args, signature)), kwargs)
        leaves, declared = tf.nest.flatten(given), tf.nest.flatten(signature)
        places = [at for at, leaf in enumerate(leaves) if _is_an_input(leaf)]
        inputs = [_example(leaves[at]) for at in places]
        shapes = declared if len(declared) == len(places) else [leaves[at] for at in places]

        def run(*tensors: Any) -> Any:
            new = dict(zip(places, tensors))
            args, kwargs = tf.nest.pack_sequence_as(given, [new.get(at, leaf) for at, leaf in enumerate(leaves)])
            return function.python_function(*args, **kwargs)

        specs = [tf.TensorSpec(like.shape, one.dtype) for like, one in zip(shapes, inputs)]
        options = {"jit_compile": True} if getattr(function, "_jit_compile", False) else {}
        self._write(tf.function(run, autograph=function._autograph, **options).get_concrete_function(*specs), inputs)

    def _of_a_feed(self, _: Any, index: int, value: Any) -> None:
        self._fed[index] = tf.constant(np.array(value))

    def _of_an_invocation(self, _: Any) -> None:
        """A function that is converted has only a signature, and gets its inputs here."""
        fed, self._fed = [value for _, value in sorted(self._fed.items())], {}
        if self._last and [one.dtype for one in fed] == [one.dtype for one in self._last[1]]:
            self._write(self._last[0], fed)

    def _before(self, owner: Any, name: str, noting: Callable[..., None]) -> None:
        method = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if tf.executing_eagerly() and self._left > 0 and not self._busy:
                self._busy = True
                try:
                    noting(*args, **kwargs)
                except Exception as error:
                    self._note(json.dumps({"no program": f"{type(error).__name__}: {error}"[:200]}))
                finally:
                    self._busy = False
            return method(*args, **kwargs)

        setattr(owner, name, call)

    def start(self) -> None:
        for name in "__call__", "get_concrete_function":
            self._before(type(tf.function(lambda: None)), name, self._of_a_function)
        if hasattr(tf.lite, "Interpreter"):
            self._before(tf.lite.Interpreter, "set_tensor", self._of_a_feed)
            self._before(tf.lite.Interpreter, "invoke", self._of_an_invocation)
