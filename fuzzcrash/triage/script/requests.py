"""A model's finding as its server sees it: whether it keeps to the declared shapes, and the request that sends it."""

import base64
import contextlib
import json
import math
from dataclasses import replace
from typing import Any

from fuzzcrash.case.dtypes import Scalar
from fuzzcrash.case.model import Tensor
from fuzzcrash.sandbox.models.model import Entry, Format, Model, fits
from fuzzcrash.triage.finding.finding import Finding, Setup
from fuzzcrash.triage.script import privacy

# TensorFlow Serving's json_tensor.cc reads these dtypes, and takes a shape from the nesting of lists.
_DTYPES = "float32 float64 int8 int16 int32 int64 uint8 uint32 uint64 bool string".split()
_MOST_ROWS = 1 << 20


def with_the_signature(setup: Setup, model: Model, entry: Entry) -> Setup:
    # Predict feeds each input by one tensor's name, which a sparse or a ragged one lacks.
    is_served = model.format is Format.SAVED_MODEL and not any(one.part for one in entry.inputs)
    return replace(
        setup,
        declared_shapes={one.name: json.dumps(one.shape) for one in entry.inputs},
        served_as=entry.key if is_served else "",
        input_keys={one.name: one.key for one in entry.inputs if is_served},
    )


def _inputs(finding: Finding) -> dict[str, Tensor]:
    case = finding.repro.script_case
    given = case.calls[case.main].args if case and finding.environment.declared_shapes else ()
    return {name: value for name, value in given if isinstance(value, Tensor)}


def _outside(finding: Finding) -> list[str]:
    """A clause for each input that is outside its declared shape."""
    clauses = []
    for name, value in _inputs(finding).items():
        with contextlib.suppress(ValueError, TypeError, RecursionError):  # The stored text may be a stranger's.
            declared = json.loads(finding.environment.declared_shapes.get(name, "null"))
            if not fits(value.shape, declared):
                given = f"shape {list(value.shape)}" if len(value.shape) < 9 else f"rank {len(value.shape)}"
                clauses.append(f"`{name}` has {given}, and is declared {declared}")
    return clauses


def is_in_the_declared_shapes(finding: Finding) -> bool | None:
    """None for a finding that is not a model's, or that was stored without its signature."""
    return not _outside(finding) if _inputs(finding) else None


def shapes_in_words(finding: Finding) -> str:
    if clauses := _outside(finding):
        return f"Its input is outside the declared shape: {'; '.join(clauses)}."
    return "Its input is inside the declared shape." if _inputs(finding) else ""


def why_no_request(finding: Finding) -> str:
    """Why no REST request can send the input of a model's finding, or "" if one can."""
    case, inputs = finding.repro.script_case, _inputs(finding)
    if not (case and finding.environment.served_as):
        return "TensorFlow Serving takes only the dense inputs of a SavedModel"
    if case.before:
        return "it takes several requests, which its script has"
    for name, value in inputs.items():
        if value.dtype not in _DTYPES or 0 in value.shape[:-1]:
            return f"only gRPC can send `{name}`, as JSON has no form for its dtype or its shape"
    rows = (math.prod(filter(None, value.shape)) for value in inputs.values())
    return "it would be too large" if max(rows, default=0) > _MOST_ROWS else ""


def _element(value: Scalar) -> Any:
    if not isinstance(value, bytes):
        return value
    return (
        value.decode()
        if value.isascii() and value.decode().isprintable()
        else {"b64": base64.b64encode(value).decode()}
    )


def _nested(value: Tensor) -> Any:
    rows: list[Any] = list(map(_element, value.listed()))
    for axis in reversed(range(len(value.shape))):
        size = value.shape[axis]
        rows = [rows[row * size : (row + 1) * size] for row in range(math.prod(value.shape[:axis]))]
    return rows[0]


def rest_request(finding: Finding) -> str:
    """The body of a POST to TensorFlow Serving's `/v1/models/NAME:predict`, or "" if there can be none."""
    if why_no_request(finding):
        return ""
    setup = finding.environment
    notice = privacy.notice(privacy.of_its_script(finding))
    body: dict[str, Any] = {"notice": notice} if notice else {}
    inputs = {setup.input_keys.get(name, name): _nested(value) for name, value in _inputs(finding).items()}
    return json.dumps(body | {"signature_name": setup.served_as, "inputs": inputs}) + "\n"
