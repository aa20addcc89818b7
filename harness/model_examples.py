"""Read valid inputs of a model: from the user's files, and from a SavedModel's warm-up requests."""

from __future__ import annotations

import base64
import importlib
import itertools
import json
import os
from typing import Any, Dict, Iterator, Tuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import tensor_pb2

from . import record

MOST_OF_A_FILE, LARGEST_FILE, MOST_TEXT, MOST_INTEGERS = 8, 64 << 20, 1 << 20, 20_000
_ENOUGH_DATA = 1024
Request = Tuple[str, Dict[str, Any]]
"""The key of a signature or "", and the values by the key of their input. A lone value has the key ""."""


def _records(path: str) -> list[bytes]:
    return list(itertools.islice(tf.compat.v1.io.tf_record_iterator(path), MOST_OF_A_FILE))


def _from_json(data: bytes) -> Request:
    body = json.loads(data, object_hook=lambda one: base64.b64decode(one["b64"]) if set(one) == {"b64"} else one)
    if not isinstance(body, dict) or not {"instances", "inputs"} & set(body):
        raise ValueError('it has neither "instances" nor "inputs"')
    given = body.get("instances", body.get("inputs"))
    if "instances" in body and given and isinstance(given[0], dict):
        given = {key: [row[key] for row in given] for key in given[0]}
    return body.get("signature_name", ""), given if isinstance(given, dict) else {"": given}


def _fields(message: bytes, number: int) -> list[bytes]:
    """The values of one field of a proto. TensorFlow lacks the definitions of TensorFlow Serving's messages."""
    files = importlib.import_module("google.protobuf.descriptor_pb2").FileDescriptorSet()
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


def _from_a_log(log: bytes) -> Iterator[Request]:
    """The numbers are those of the fields of PredictionLog, and of the messages inside it."""
    classify, regress, predict = 2, 3, 6
    for kind in classify, regress, predict:
        for request in _at(log, kind, 1):
            signature = b"".join(_at(request, 1, 3)).decode()
            if kind == predict:
                pairs = [(_at(entry, 1)[0].decode(), _at(entry, 2)[0]) for entry in _at(request, 2)]
                yield signature, {key: tf.make_ndarray(tensor_pb2.TensorProto.FromString(v)) for key, v in pairs}
            else:
                yield signature, {"": _at(request, 2, 1, 1)}


def _requests(path: str) -> list[Request]:
    name = os.path.basename(path).lower()
    if os.path.getsize(path) > LARGEST_FILE and "tfrec" not in name:
        raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MB")
    if name == "tf_serving_warmup_requests":
        return [request for log in _records(path) for request in _from_a_log(log)]
    if "tfrec" in name:
        return [("", {"": one}) for one in _records(path)]
    if name.endswith((".npy", ".npz")):
        loaded = np.load(path, allow_pickle=False)
        named = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        return [("", {"": named["arr_0"]} if list(named) == ["arr_0"] else named)]
    with open(path, "rb") as file:
        data = file.read()
    return [_from_json(data) if name.endswith(".json") else ("", {"": data})]


def _array(value: Any, spec: dict[str, Any]) -> Any:
    """An array keeps its dtype. A value from JSON takes that of the input, unless it would change."""
    key, dtype, shape = spec["key"], tf.as_dtype(spec["dtype"]), tf.TensorShape(spec["shape"])
    if isinstance(value, np.ndarray):
        given = "string" if value.dtype.kind in "OSU" else value.dtype.name
        if given != dtype.name:
            raise ValueError(f"its {key} is {given}, and the model takes {dtype.name}")
    try:
        tensor = tf.constant(value, dtype)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"its {key} is not a tensor of {dtype.name}, which the model takes") from None
    # One sample is a batch of one.
    tensor = tensor[None] if shape.rank == tensor.shape.rank + 1 and shape.as_list()[0] in (None, 1) else tensor
    if not shape.is_compatible_with(tensor.shape):
        raise ValueError(f"its {key} has the shape {tensor.shape.as_list()}, and the model takes {spec['shape']}")
    return tensor


def _recipe(tensor: Any, key: str) -> Any:
    """Pixels and other data keep only their first values, which repeat. Indices and strings must stay whole."""
    is_data = tensor.dtype.name not in ("int32", "int64", "string")
    flat = tf.reshape(tensor, [-1]).numpy()[: _ENOUGH_DATA if is_data else None]
    if len(flat) > MOST_INTEGERS or (tensor.dtype == tf.string and sum(map(len, flat)) > MOST_TEXT):
        raise ValueError(f"its {key} has more than {MOST_INTEGERS:,} elements or {MOST_TEXT >> 20} MB")
    return record.encode_array("tensor", tensor.dtype.name, tensor.shape.as_list(), flat, MOST_INTEGERS)


def _fitted(values: dict[str, Any], signature: dict[str, Any]) -> dict[str, Any]:
    specs = {spec["key"]: spec for spec in signature["inputs"]}
    if set(values) == {""}:
        strings = [key for key, spec in specs.items() if spec["dtype"] == "string"]
        fit = strings if isinstance(values[""], bytes) else list(specs)
        if len(fit) != 1:
            raise ValueError(f"it holds one value, and the model takes {', '.join(specs) or 'none'}")
        values = {fit[0]: values[""]}
    elif set(values) - set(specs):
        raise ValueError(f"it has {min(set(values) - set(specs))}, and the model takes only {', '.join(specs)}")
    elif set(specs) - set(values):
        raise ValueError(f"it lacks the input {min(set(specs) - set(values))}")
    return {key: _recipe(_array(value, specs[key]), key) for key, value in values.items()}


def read(path: str, signatures: list[dict[str, Any]]) -> str:
    """Return as JSON each request with each signature that it fits. A lone string leaves the other inputs out."""
    found = []
    for key, values in _requests(path):
        meant = [one for one in signatures if key in ("", one["key"])]
        fits, errors = [], [ValueError(f"the model has no signature {key}")]
        for signature in sorted(meant, key=lambda one: one["key"] == "serving_default"):
            try:
                fits.append([signature["key"], _fitted(values, signature)])
            except ValueError as error:
                errors.append(error)
        if not fits:
            raise errors[-1]
        found += fits
    if not found:
        raise ValueError("it holds no request")
    return json.dumps(found)
