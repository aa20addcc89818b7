"""Record the valid calls of a working script or of a test suite, however deep in its own modules they are made."""

from __future__ import annotations

import builtins
import collections
import contextlib
import doctest
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import unittest
from typing import Any, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from . import record

_MOST_OF_AN_API = 16


class Learner(record.Recorder):
    """A recorder for a whole program.

    A suite calls a few ops thousands of times, so it notes only the first of each.
    """

    most_calls, most_values = 60_000, 1 << 14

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
        name = tf.compat.as_str(name)  # It is bytes where an argument had to be converted in Python.
        handles = [(at, one) for at, one in enumerate(outputs or ()) if one.dtype in (tf.resource, tf.variant)]
        # In a graph, an op can be written as a call only if its inputs are constants or known handles.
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
        flags = "-q --tb=native --assert=plain -p no:cacheprovider -p no:faulthandler -o addopts=".split()
        sys.stdout = sys.stderr  # That is where the reason for a failure is looked for.
        sys.exit(int(importlib.import_module("pytest").main([*flags, path])))
    folder, name = os.path.split(path[:-3])
    while os.path.exists(os.path.join(folder, "__init__.py")):
        folder, name = os.path.dirname(folder), f"{os.path.basename(folder)}.{name}"
    sys.path.insert(0, folder)
    result = unittest.main(name, argv=[path], exit=False).result
    if not result.testsRun:
        raise RuntimeError("unittest finds no test in it, and the target lacks pytest")
    sys.exit(int(not result.wasSuccessful()))


def _docstrings(module: Any) -> Iterator[str]:
    for value in list(vars(module).values()):
        if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == module.__name__:
            members = vars(value).values() if inspect.isclass(value) else ()
            yield from (one.__doc__ for one in (value, *members) if isinstance(one.__doc__, str))


def run_examples(name: str) -> None:
    """Run the `>>>` examples of a package, which see the names of their own module and of the package."""
    package = sys.modules[name]
    aliases = dict.fromkeys([name, name.rpartition("_")[2], name.replace("tensorflow", "tf")], package)
    for module in [module for key, module in sorted(sys.modules.items()) if f"{key}.".startswith(f"{name}.")]:
        for doc in dict.fromkeys(_docstrings(module)):
            scope = {"tf": tf, "np": np, **aliases, **vars(package), **vars(module)}
            with contextlib.suppress(ValueError):
                for example in doctest.DocTestParser().get_examples(doc):
                    # Training is slow, and reaches no op that a plain call does not.
                    with contextlib.suppress(Exception, SystemExit):
                        exec("" if ".fit(" in example.source else example.source, scope)
