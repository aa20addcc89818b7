"""Build tensors and make plain calls from the data that `fuzzcrash/case/wire.py` sends in place of source text."""

from __future__ import annotations

import marshal
import sys
from typing import Any, Dict, Sequence

from .. import native_calls, protocol

_MOST_REMEMBERED = 512
_ALIGNMENT, _WIDEST = 64, 16


class Memo(Dict[Any, Any]):
    """The value of each key, computed when first asked for. Building a tensor costs more than most calls."""

    def __init__(self, names: dict[str, Any], context: Any, is_direct: bool) -> None:
        """With `is_direct`, datasets and sessions run without the optimizers, which take most of their time."""
        self._is_direct = is_direct
        self._names, self._context, self._array = names, context, names["np"].ndarray
        self._tensor = sys.modules["tensorflow.python.framework.ops"].EagerTensor
        self._string = names["tf"].string.as_datatype_enum
        self._room = names["np"].empty(protocol.LARGEST_REMEMBERED * _WIDEST + _ALIGNMENT, "uint8")
        # TensorFlow would share an aligned array. It copies any other into its own memory, which has guard pages.
        self._start = (_WIDEST - self._room.ctypes.data) % _ALIGNMENT
        # Where a handle does not count its references, only a `tf.Variable` frees it.
        self._anonymous = getattr(sys.modules["tensorflow.python.eager.context"], "anonymous_name", None)
        self._variables: list[Any] = []

    def _build(self, dtype: str, shape: Sequence[int], values: Sequence[Any]) -> Any:
        array = self._array(shape, object) if dtype == "string" else self._array(shape, dtype, self._room, self._start)
        array.flat = values
        self._context.ensure_initialized()
        # TensorFlow runs an op to put a constant on a device that is named, even if that is the CPU.
        return self._tensor(array, self._context.device_name or None, self._string if dtype == "string" else None)

    def _make(self, key: str | bytes) -> Any:
        if isinstance(key, str):
            return eval(key, self._names)
        (dtype, shape, values, is_filled, wanted), tf = marshal.loads(key), self._names["tf"]
        made = self._build(dtype, [] if is_filled else shape, values)
        if is_filled:
            made = tf.raw_ops.Fill(dims=self._build("int64", [len(shape)], shape), value=made)
        if wanted == "bfloat16":
            return tf.raw_ops.Cast(x=made, DstT=tf.bfloat16)
        return made if wanted == dtype else tf.raw_ops.Bitcast(input=made, type=getattr(tf, wanted))

    def __missing__(self, key: str | bytes) -> Any:
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        value = self[key] = self._make(key)
        return value

    def _handle(self, key: str | bytes) -> Any:
        """The handle of a new variable, in a tenth of the time of `tf.Variable`.

        Its tensor is not the memo's. A kernel would copy one that is shared, and the copy would lack exact bounds.
        """
        value, tf = self._make(key), self._names["tf"]
        if not self._anonymous:
            self._variables.append(tf.Variable(value))
            return self._variables[-1].handle
        native_calls.spare_new_tensors(True)  # Each use of a handle would take dozens of checks.
        try:
            handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=self._anonymous())
        finally:
            native_calls.spare_new_tensors(False)
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        return handle

    def warm_up(self) -> None:
        """Start the runtime, so that no case is timed for that."""
        tf = self._names["tf"]
        tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="fuzzcrash_warm_up")

    def dataset(self, dataset: Any) -> Any:
        if not self._is_direct:
            return dataset
        options = self._names["tf"].data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        if hasattr(options, "autotune"):  # It came with TensorFlow 2.7.
            options.autotune.enabled = False
        return dataset.with_options(options)

    def session(self) -> Any:
        v1 = self._names["tf"].compat.v1
        if not self._is_direct:
            return v1.Session()
        config = v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
        return v1.Session(config=config)

    def _value(self, argument: Any, results: list[Any]) -> Any:
        if type(argument) in (str, bytes):
            return self[argument]
        if type(argument) is list:
            return [self._value(item, results) for item in argument]
        if protocol.HANDLE in argument:
            return self._handle(argument[protocol.HANDLE])
        call, part = argument[protocol.RESULT]
        if isinstance(part, str):
            return getattr(results[call], part)
        return results[call] if part is None else results[call][part]

    def call(self, calls: list[Any]) -> None:
        results: list[Any] = []
        try:
            for api, positional, keywords in calls:
                given = [self._value(argument, results) for argument in positional]
                named = {name: self._value(argument, results) for name, argument in keywords.items()}
                function = getattr(named.pop("self"), api.rpartition(".")[2]) if "self" in named else self[api]
                results.append(function(*given, **named))
        finally:
            self._variables.clear()
