"""Build tensors and make plain calls from the data that `fuzzcrash/case/wire.py` sends in place of source text."""

from __future__ import annotations

import json
import sys
from typing import Any, Dict

from .. import protocol

_MOST_REMEMBERED = 4096
_ALIGNMENT, _WIDEST = 64, 8


class Memo(Dict[str, Any]):
    """The value of each key, computed when first asked for. Building a tensor costs more than most calls."""

    def __init__(self, names: dict[str, Any], context: Any) -> None:
        self._names, self._context, self._array = names, context, names["np"].ndarray
        self._tensor = sys.modules["tensorflow.python.framework.ops"].EagerTensor
        self._room = names["np"].empty(2 * protocol.LARGEST_REMEMBERED * _WIDEST + _ALIGNMENT, "uint8")
        # TensorFlow would share an aligned array. It copies any other into its own memory, which has guard pages.
        self._start = (_WIDEST - self._room.ctypes.data) % _ALIGNMENT

    def _build(self, dtype: str, shape: list[int], values: list[Any]) -> Any:
        array = self._array(shape, dtype, self._room, self._start)
        self._array((array.size // len(values) + 1, len(values)), dtype, self._room, self._start)[:] = values
        self._context.ensure_initialized()
        return self._tensor(array, self._context.device_name, None)

    def __missing__(self, key: str) -> Any:
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        value = self._build(*json.loads(key[1:])) if key[0] == protocol.RECIPE else eval(key, self._names)
        self[key] = value
        return value

    def _value(self, argument: Any) -> Any:
        return self[argument] if type(argument) is str else [self._value(item) for item in argument]

    def call(self, api: str, arguments: dict[str, Any]) -> None:
        self[api](**{name: self._value(argument) for name, argument in arguments.items()})
