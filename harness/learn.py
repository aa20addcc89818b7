"""Record the valid calls of a working script or of a test suite, however deep in its own modules they are made."""

from __future__ import annotations

import builtins
import collections
import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import unittest
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from . import record

_MOST_OF_AN_API = 16


class Learner(record.Recorder):
    """A suite calls a few ops thousands of times, so only the first calls of each are noted."""

    most_calls = 60_000

    def start(self, folder: str) -> None:
        """From now on, note each op that runs, and each call that the modules in a folder make."""
        self._noted: collections.Counter[str] = collections.Counter()
        vars(builtins)["__record__"] = self.wrap
        loader: Any = importlib.machinery.SourceFileLoader
        get_code = loader.get_code

        def get_rerouted_code(own: Any, name: str) -> Any:
            if not own.path.startswith(folder + os.sep) or "-packages/" in own.path[len(folder) :]:
                return get_code(own, name)
            return compile(record.rerouted(own.get_data(own.path)), own.path, "exec", dont_inherit=True)

        loader.get_code = get_rerouted_code
        # An op inside a traced function has no values to note.
        (getattr(tf.config, "run_functions_eagerly", None) or tf.config.experimental_run_functions_eagerly)(True)
        op_callbacks.add_op_callback(self._on_op)

    def wrap(self, function: Any) -> Any:
        api, owner = self._identify(function)
        if owner is None and api:
            self._noted[api] += 1
            if self._noted[api] > _MOST_OF_AN_API:
                return function
        return super().wrap(function)

    def _value(self, value: Any) -> Any:
        is_symbolic = isinstance(value, tf.Tensor) and not hasattr(value, "numpy")
        constant = tf.get_static_value(value) if is_symbolic else None
        if constant is None:
            return super()._value(value)
        return record.encode_array("tensor", value.dtype.name, value.shape.as_list(), constant)

    def _on_op(self, name: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, graph: Any = None, **__: Any) -> None:
        handles = [(at, one) for at, one in enumerate(outputs or ()) if one.dtype in (tf.resource, tf.variant)]
        # In a graph, only an op whose inputs are constants can be said as a call.
        is_known = graph is None or all(id(one) in self._made or one.op.type == "Const" for one in inputs)
        if self._busy or not is_known:
            return
        self._noted[name] += 1
        if name not in self._ops:
            if self._noted[name] == 1 and graph is None and not name.startswith("_"):
                self._write({"unknown": name})
        elif self._noted[name] <= _MOST_OF_AN_API * (8 if handles else 1):
            with contextlib.suppress(Exception):
                number = self.note_op(name, inputs, attrs)
                # A variable is noted by its value, where it is used.
                for at, handle in handles if name != "VarHandleOp" else ():
                    self._made.setdefault(id(handle), (handle, number, at if outputs[1:] else None))


def run_tests(path: str) -> None:
    """Run a file that has tests and no main block, with pytest if the target has that. It exits as its runner does."""
    if importlib.util.find_spec("pytest"):
        # With plain assertions, pytest leaves the import to Python's own loader.
        flags = ["-q", "--assert=plain", "-p", "no:cacheprovider", "-p", "no:faulthandler", "-o", "addopts="]
        sys.exit(int(importlib.import_module("pytest").main([*flags, path])))
    folder, name = os.path.split(path[:-3])
    while os.path.exists(os.path.join(folder, "__init__.py")):
        folder, name = os.path.dirname(folder), f"{os.path.basename(folder)}.{name}"
    sys.path.insert(0, folder)
    result = unittest.main(name, argv=[path], exit=False).result
    if not result.testsRun:
        raise RuntimeError("its tests need pytest, which the target lacks")
    sys.exit(int(not result.wasSuccessful()))
