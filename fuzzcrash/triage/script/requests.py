"""The REST request that sends the input of a model's finding to TensorFlow Serving."""

import base64
import json
import math
from typing import Any

from fuzzcrash.case.dtypes import Scalar
from fuzzcrash.case.model import Tensor
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.models import inputs_of, why_no_request
from fuzzcrash.triage.script import privacy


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
    inputs = {setup.input_keys.get(name, name): _nested(value) for name, value in inputs_of(finding).items()}
    return json.dumps(body | {"signature_name": setup.served_as, "inputs": inputs}) + "\n"
