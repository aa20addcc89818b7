"""Run a user's code and note the calls that it makes, with their real arguments, in the JSON form of a case.

Each call is noted before it runs, so the last note names the one that crashed.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import json
import sys
from typing import Any, Callable

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from . import inventory, packages

_MOST_TEXT = 24 << 20
_MOST_VALUES = 4096
_OPAQUE = {"opaque": True}


class _Reroute(ast.NodeTransformer):
    """Turns `f(x)` into `__record__(f)(x)`. The call itself stays where it was, so `super()` and `locals()` work."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = ast.Call(ast.Name("__record__", ast.Load()), [node.func], [])
        return node


def rerouted(source: str | bytes) -> Any:
    """The syntax tree of a source, with each call going through the recorder."""
    return ast.fix_missing_locations(_Reroute().visit(ast.parse(source)))


def _scalar(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"bytes": value.decode("latin-1")}
    return {"complex": [value.real, value.imag]} if isinstance(value, complex) else value


def encode_array(form: str, dtype: str, shape: list[int], array: Any, most: int = _MOST_VALUES) -> Any:
    flat = np.asarray(array, object if dtype == "string" else None).reshape(-1)[:most]
    if dtype.startswith("q") or dtype == "bfloat16":
        flat = flat.astype(np.float32) if dtype == "bfloat16" else flat.view(dtype[1:])
    values = [item.encode() if isinstance(item, str) else item for item in flat.tolist()]
    return {form: [dtype, shape, [_scalar(item) for item in values]]}


def _is_eager(value: Any) -> bool:
    return type(value).__name__ == "EagerTensor"


def _is_data(value: Any) -> bool:
    return _is_eager(value) and value.dtype.name not in ("resource", "variant")


class Recorder:
    most_calls, most_values = 4000, _MOST_VALUES

    def __init__(self, note: Callable[[str], None], modules: list[str], libraries: dict[str, Any]) -> None:
        self._note, self._count, self._written, self._busy = note, 0, 0, False
        """Whether the recorder is running ops of its own, which must not be noted."""
        self._made: dict[int, tuple[Any, int, int | None]] = {}
        """The results that are not plain data, by id: each with the number of its call, and which output it is."""
        self._names: dict[int, str] = {}
        self._methods: dict[str, list[str]] = {"predict": ["tf.keras.Model.predict"]}
        wrappers = inventory.op_wrappers({"tf.raw_ops": tf.raw_ops, **libraries, **packages.owners()})
        self._ops = {name.rpartition(".")[2]: (name, wrapper, op) for name, wrapper, op in wrappers}
        self._ops.update({op.name: (name, wrapper, op) for name, wrapper, op in self._ops.values()})
        self._known = [*inventory.python_api(modules), *((name, "op", f) for name, f, _ in self._ops.values())]
        self._known += [
            (f"{name}.{op}", "op", getattr(library, inspect.unwrap(getattr(library, op)).__name__))
            for name, library in libraries.items()
            for op in dir(library)
            if op in self._ops
        ]
        for name, kind, value in self._known:
            if kind == "method":
                self._methods.setdefault(name.rpartition(".")[2], []).append(name)
            else:
                self._names.setdefault(id(getattr(value, "__func__", value)), name)
        self.gradients = self._is_full = False

    def _write(self, entry: dict[str, Any]) -> None:
        text = json.dumps(entry)
        self._written += len(text)
        if self._count <= self.most_calls and self._written < _MOST_TEXT:
            self._note(text)
        elif not self._is_full:
            self._is_full = True
            self._note(json.dumps({"full": True}))

    def _add(self, api: str, args: list[tuple[str, Any]], **more: Any) -> int:
        self._count += 1
        self._write({"id": self._count, "api": api, "args": args, **more})
        return self._count

    def _built(self, api: str, **parts: Any) -> Any:
        """Note a call that would build a sparse or ragged tensor from its parts, and return a reference to it."""
        args = [(name, self._value(part)) for name, part in parts.items()]
        return {"result": [self._add(api, args, implied=True), None]}

    def _handle(self, handle: Any) -> Any:
        for made, number, _ in self._made.values():
            for part in "handle", "resource_handle":
                if (isinstance(made, tf.Variable) or "Table" in type(made).__name__) and getattr(
                    made, part, 0
                ) is handle:
                    return {"result": [number, part]}
        # Any other variable is recorded by its value. This raises for a handle of another kind.
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=handle._handle_data.shape_and_type[0].dtype)
        return encode_array("handle", value.dtype.name, value.shape.as_list(), value.numpy())

    def _value(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str, bytes, complex):
            return _scalar(value)
        if _is_data(value):
            size = value.shape.num_elements()
            most = _MOST_VALUES if value.dtype.is_floating else self.most_values
            return encode_array("tensor", value.dtype.name, value.shape.as_list(), value.numpy() if size else [0], most)
        if isinstance(value, (np.ndarray, np.generic)):
            dtype = "string" if value.dtype.kind in "OSU" else value.dtype.name
            return encode_array("numpy", dtype, list(value.shape), value)
        if isinstance(value, tf.SparseTensor) and _is_eager(value.values):
            return self._built(
                "tf.SparseTensor", indices=value.indices, values=value.values, dense_shape=value.dense_shape
            )
        if isinstance(value, tf.RaggedTensor) and _is_eager(value.row_splits):
            parts = {"values": value.values, "row_splits": value.row_splits, "validate": False}
            return self._built("tf.RaggedTensor.from_row_splits", **parts)
        if isinstance(value, (list, tuple, range)) and len(value) <= _MOST_VALUES:
            items = [self._value(item) for item in value]
            return {"tuple": items} if isinstance(value, tuple) else items
        if isinstance(value, tf.TensorShape):
            return None if value.rank is None else value.as_list()
        if isinstance(value, (tf.DType, np.dtype)) or (inspect.isclass(value) and issubclass(value, np.generic)):
            return {"dtype": tf.as_dtype(value).name}
        if id(value) in self._made:
            return {"result": list(self._made[id(value)][1:])}
        if tf.is_tensor(value) and value.dtype == tf.resource:
            return self._handle(value)
        return {"function": ["first", None]} if inspect.isfunction(value) else _OPAQUE

    def _encode(self, value: Any) -> Any:
        self._busy = True
        try:
            return self._value(value)
        except Exception:
            return _OPAQUE
        finally:
            self._busy = False

    def _identify(self, function: Any) -> tuple[str | None, Any]:
        """The API name of what is being called, and the object if it is a method."""
        owner = getattr(function, "__self__", None)
        if id(function) in self._made:
            return "call", function
        if inspect.ismethod(function) and not inspect.isclass(owner):
            for name in self._methods.get(function.__name__, ()):
                if isinstance(owner, inventory.find(name[3:].rpartition(".")[0])):
                    return name, owner
            return None, None
        return self._names.get(id(getattr(function, "__func__", function))), None

    def _named(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        """Arguments by keyword wherever the signature allows it, because a name tells the generator what one is."""
        names = [""] * len(args)
        with contextlib.suppress(TypeError, ValueError):
            is_class = inspect.isclass(function)
            parameters = list(inspect.signature(function.__init__ if is_class else function).parameters.values())
            leading = parameters[is_class:][: len(args)]
            if len(leading) == len(args) and all(one.kind == one.POSITIONAL_OR_KEYWORD for one in leading):
                names = [one.name for one in leading]
        return [(name, value) for name, value in [*zip(names, args), *kwargs.items()] if name != "name"]

    def _differentiate(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sources = [item for item in tf.nest.flatten([args, kwargs]) if _is_eager(item) and item.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            result = function(*args, **kwargs)
        with contextlib.suppress(Exception):
            tape.gradient([item for item in tf.nest.flatten(result) if item.dtype.is_floating][:1], sources)
        return result

    def wrap(self, function: Any) -> Any:
        """A function that notes each call of `function`, if that is a known API. Any other is returned as it is."""
        api, owner = self._identify(function)
        if api is None or self._count > self.most_calls:
            return function

        def recorded(*args: Any, **kwargs: Any) -> Any:
            given = ([] if owner is None else [("self", owner)]) + self._named(function, args, kwargs)
            op = self._ops.get(api.rpartition(".")[2])
            void = bool(op and op[0] == api and not op[2].output_arg)
            number = self._add(api, [(name, self._encode(value)) for name, value in given], void=void)
            try:
                result = self._differentiate(function, args, kwargs) if self.gradients else function(*args, **kwargs)
            except Exception:
                self._write({"raised": number})
                raise
            parts = list(enumerate(result)) if isinstance(result, (list, tuple)) else []
            for part, made in [(None, result), *parts]:
                # Data is recorded by value. Holding on to it would stop TensorFlow from reusing its buffer.
                if not _is_data(made):
                    self._made.setdefault(id(made), (made, number, part))
            return result

        return recorded

    def _attribute(self, kind: str, value: Any) -> Any:
        if kind.startswith("list("):
            return [self._attribute(kind[5:-1], item) for item in value]
        if kind in ("type", "shape"):
            return self._encode(tf.as_dtype(value) if kind == "type" else tf.TensorShape(value))
        return value.decode() if isinstance(value, bytes) else self._encode(value)

    def note_op(self, name: str, inputs: Any, attrs: Any) -> int:
        """Note an op by the arguments of its execution, and return the number of the note."""
        api, wrapper, op = self._ops[name]
        words, given, left = inventory.keywords(wrapper, op), dict(zip(attrs[::2], attrs[1::2])), list(inputs)
        args = []
        for arg in op.input_arg:
            count = given[arg.number_attr] if arg.number_attr else len(given.get(arg.type_list_attr, [0]))
            taken, left = [self._encode(item) for item in left[:count]], left[count:]
            args.append((words[arg.name], taken if arg.number_attr or arg.type_list_attr else taken[0]))
        for attr in op.attr:
            if attr.name in words and given.get(attr.name) is not None:
                args.append((words[attr.name], self._attribute(attr.type, given[attr.name])))
        return self._add(api, args, void=not op.output_arg, inner=True)

    def _on_op(self, name: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, graph: Any = None, **__: Any) -> None:
        name = tf.compat.as_str(name)
        if graph is not None or self._busy or name not in self._ops:
            return
        with contextlib.suppress(Exception):
            self.note_op(name, inputs, attrs)

    def run(self, sources: list[str], names: dict[str, Any], examples: bool) -> None:
        """Run sources in one scope. In `examples`, ops are noted too, and an error ends only its own source."""
        scope = dict(names, __record__=self.wrap)
        if examples:
            op_callbacks.add_op_callback(self._on_op)
            scope.update(keras=tf.keras, layers=tf.keras.layers)
        sys.argv[:] = ["script.py"]
        ignored = (Exception,) if examples else ()
        for source in sources:
            with contextlib.suppress(*ignored):
                exec(compile(rerouted(source), "<case>", "exec"), scope)
