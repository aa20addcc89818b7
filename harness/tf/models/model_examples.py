"""Make valid calls of a model from the requests in a user's file, or in a SavedModel's warm-up file."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import tensorflow as tf

from .. import record
from . import example_files, model_signatures
from .example_files import Request

MOST_TEXT, MOST_INTEGERS = 1 << 20, 20_000
_ENOUGH_DATA = 1024


def _is_exact(item: Any, dtype: Any) -> bool:
    """Whether a dtype holds a Python value. A float may lose digits, and nothing else may change."""
    if dtype == tf.string or isinstance(item, (str, bytes)):
        return bool(dtype == tf.string) and isinstance(item, (str, bytes))
    if not isinstance(item, (int, float)):
        return bool(dtype.is_complex) and isinstance(item, complex)
    if dtype.is_floating or dtype.is_complex:
        return not float(dtype.real_dtype.max) < abs(item) < float("inf")
    low, high = (0, 1) if dtype.is_bool else (int(dtype.min), int(dtype.max))
    return low <= item <= high and item == int(item)


def _elements(value: Any, key: str, dtype: Any) -> tuple[list[int], Any]:
    """The shape of a value, and as many of its elements as a case keeps, in the input's dtype.

    Pixels and other data keep only their first values, which repeat. Indices and strings must stay whole.
    """
    array = value if isinstance(value, np.ndarray) else np.array(value, object)
    flat = array.reshape(-1)[: MOST_INTEGERS + 1 if dtype in (tf.int32, tf.int64, tf.string) else _ENOUGH_DATA]
    items = (flat.astype(np.float32) if flat.dtype.name == "bfloat16" else flat).tolist()
    if any(isinstance(item, list) for item in items):
        raise ValueError(f"the rows of its {key} differ in length")
    if not all(_is_exact(item, dtype) for item in items):
        raise ValueError(f"its {key} has a value that {dtype.name} cannot hold, and the model takes that dtype")
    if len(items) > MOST_INTEGERS or (dtype == tf.string and sum(map(len, items)) > MOST_TEXT):
        raise ValueError(f"its {key} has more than {MOST_INTEGERS:,} elements or {MOST_TEXT >> 20} MB")
    return list(array.shape), np.array(items, dtype.as_numpy_dtype)


def _recipe(value: Any, spec: dict[str, Any], any_shape: bool) -> Any:
    key, dtype, declared = spec["key"], tf.as_dtype(spec["dtype"]), tf.TensorShape(spec["shape"])
    shape, flat = _elements(value, key, dtype)
    if declared.is_compatible_with([1, *shape]) and declared.rank is not None:
        shape = [1, *shape]  # One sample is a batch of one.
    if not (any_shape or declared.is_compatible_with(shape)):
        raise ValueError(f"its {key} has the shape {shape}, and the model takes {spec['shape']}")
    return record.encode_array("tensor", dtype.name, shape, flat, MOST_INTEGERS)


def _is_text(value: Any) -> bool:
    return isinstance(value, bytes) or (isinstance(value, list) and bool(value) and isinstance(value[0], bytes))


def _fitted(values: dict[str, Any], signature: dict[str, Any], folder: str, any_shape: bool) -> dict[str, Any]:
    """A request's values as tensor recipes, by the key of their input.

    A lone string may leave the other inputs out. Keys that the signature lacks, such as labels, are passed over.
    """
    specs = {spec["key"]: spec for spec in signature["inputs"]}
    defaults = model_signatures.defaults(folder, signature["key"]) if folder else {}
    wanted = [key for key in specs if key not in defaults] or list(specs)
    if set(values) == {""}:
        fit = [key for key in wanted if specs[key]["dtype"] == "string"] if _is_text(values[""]) else wanted
        if len(fit) != 1:
            held = "strings, and no request or array" if not fit else "one value"
            raise ValueError(f"it holds {held}, and the model takes {', '.join(specs)}")
        given = {fit[0]: values[""]}
    else:
        # A logged run of a session names tensors, and not inputs.
        given = {key: values[name] for key, spec in specs.items() for name in (spec["tensor"], key) if name in values}
        lacking = [key for key in specs if key not in given and key not in defaults]
        if lacking or (values and not given):
            raise ValueError(f"it lacks the input {(lacking or wanted)[0]}, and has {', '.join(values) or 'none'}")
    given = {**defaults, **given}
    return {key: _recipe(given[key], spec, any_shape) for key, spec in specs.items() if key in given}


def _calls(request: Request, signatures: list[dict[str, Any]], folder: str) -> list[Any]:
    """The request as a call of each signature that it fits. A real server's request may break the declared shapes."""
    meant = [one for one in signatures if request.signature in ("", one["key"])]
    meant.sort(key=lambda one: one["key"] == "serving_default")
    fits, errors = [], [ValueError(f"the model has no signature {request.signature}")]
    for signature in meant:
        try:
            fits.append([signature["key"], _fitted(request.values, signature, folder, False)])
        except ValueError as error:
            errors.append(error)
    if not fits and meant and request.is_real and not meant[-1]["checks_shapes"]:
        return [[meant[-1]["key"], _fitted(request.values, meant[-1], folder, True)]]
    if not fits:
        raise errors[-1]
    return fits


def read(path: str, signatures: list[dict[str, Any]], folder: str) -> str:
    """Return as JSON each call, as the key of its signature and its inputs. `folder` is that of a SavedModel, or ""."""
    keys = [spec["key"] for one in signatures for spec in one["inputs"]]
    requests = example_files.requests(path, keys, any(one["takes_json"] for one in signatures))
    return json.dumps([call for request in requests for call in _calls(request, signatures, folder)])
