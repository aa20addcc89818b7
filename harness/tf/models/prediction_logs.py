"""The requests in a PredictionLog, which is what a SavedModel's warm-up file holds.

TensorFlow lacks the definitions of TensorFlow Serving's messages, so their fields are read by number.
"""

from __future__ import annotations

from typing import Any, Iterator

import tensorflow as tf
from google.protobuf import descriptor_pb2
from google.protobuf.message import DecodeError
from tensorflow.core.framework import tensor_pb2

_CLASSIFY, _REGRESS, _MULTI_INFERENCE, _SESSION_RUN, _PREDICT, _STREAMED = range(2, 8)
_REQUEST = _SPEC = _TASKS = _KEY = _EXAMPLES = _PLAIN_LIST = 1
_INPUT = _VALUE = _CONTEXT = _LIST_WITH_CONTEXT = 2
_SIGNATURE, _FIELDS_OF_A_SPEC = 3, range(1, 5)


def _fields(message: bytes, number: int) -> list[bytes]:
    """The values of one field of a serialized message, as bytes."""
    files = descriptor_pb2.FileDescriptorSet()
    field = files.file.add(name="a.proto").message_type.add(name="Message").field.add(name="field", number=number)
    field.type, field.label = field.TYPE_BYTES, field.LABEL_REPEATED
    source = b"bytes://" + files.SerializeToString()
    sizes, (values,) = tf.io.decode_proto(message, "Message", ["field"], [tf.string], descriptor_source=source)
    return list(values.numpy()[: int(sizes[0])])


def _at(message: bytes, *path: int) -> list[bytes]:
    found = [message]
    for number in path:
        found = [value for one in found for value in _fields(one, number)]
    return found


def _values(kind: int, request: bytes) -> dict[str, Any]:
    if kind in (_CLASSIFY, _REGRESS, _MULTI_INFERENCE):
        # Two messages in a row are one, with the features of both.
        context = b"".join(_at(request, _INPUT, _LIST_WITH_CONTEXT, _CONTEXT))
        lists = (_at(request, _INPUT, field, _EXAMPLES) for field in (_PLAIN_LIST, _LIST_WITH_CONTEXT))
        return {"": [context + example for examples in lists for example in examples]}
    pairs = [(b"".join(_at(entry, _KEY)), b"".join(_at(entry, _VALUE))) for entry in _at(request, _INPUT)]
    return {key.decode(): tf.make_ndarray(tensor_pb2.TensorProto.FromString(value)) for key, value in pairs}


def _requests(log: bytes) -> Iterator[tuple[str, dict[str, Any]]]:
    for kind in range(_CLASSIFY, _STREAMED + 1):
        for request in _at(log, kind, _REQUEST):
            specs = _at(request, _TASKS, _SPEC) if kind == _MULTI_INFERENCE else _at(request, _SPEC)
            for spec in specs or [b""]:
                signature = b"".join(_at(spec, _SIGNATURE)).decode()
                # A SequenceExample has the same outline, with the name of a feature in the place of the spec.
                if not spec or any(_at(spec, field) for field in _FIELDS_OF_A_SPEC):
                    yield signature, _values(kind, request)


def requests(record: bytes) -> list[tuple[str, dict[str, Any]]]:
    """The requests in a record, each as its signature's key or "" and its values. Only a PredictionLog has any."""
    try:
        return list(_requests(record))
    except (tf.errors.OpError, DecodeError, UnicodeError, TypeError):
        return []
