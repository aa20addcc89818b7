"""What a case returned, as JSON that any version of Python and NumPy can read."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import tensorflow as tf

_MOST_ELEMENTS = 1 << 14


def encode(output: Any) -> dict[str, Any] | None:
    if not (tf.is_tensor(output) or isinstance(output, (np.ndarray, np.generic))):
        return None  # Tracing turns a Python value into a tensor, by design.
    if tf.is_tensor(output) and (output.dtype in (tf.resource, tf.variant) or output.dtype.is_quantized):
        return None
    if np.prod([float(size) for size in output.shape]) > _MOST_ELEMENTS or len(output.shape) > 16:
        return None
    array = np.asarray(output)
    flat, dtype = array.reshape(-1), "string" if array.dtype.kind in "OSU" else array.dtype.name
    values: list[Any]
    if dtype == "string":
        values = [item.decode("latin-1") if isinstance(item, bytes) else str(item) for item in flat]
    elif dtype.startswith("complex"):
        values = np.stack([flat.real, flat.imag], -1).reshape(-1).tolist()
    else:
        values = (flat.astype(np.float64) if "float" in dtype else flat).tolist()
    return {"dtype": dtype, "shape": list(array.shape), "values": values}


def pack(result: Any) -> str:
    """Return as JSON the dtype, shape and values of each output, or null if one of them cannot be compared."""
    outputs = [encode(output) for output in tf.nest.flatten(result, expand_composites=True)]
    return json.dumps(outputs if outputs and all(outputs) else None)


def inside(function: Any) -> str:
    """Return as JSON a traced function's ops, the dtypes that it casts to, and whether it rounds a float."""
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    casts = [[tf.as_dtype(node.attr[end].type) for end in ("SrcT", "DstT")] for node in nodes if node.op == "Cast"]
    return json.dumps(
        {
            "ops": sorted({node.op for node in nodes}),
            "dtypes": sorted({target.name for _, target in casts}),
            "rounds": any(source.is_floating and target.is_integer for source, target in casts),
        }
    )
