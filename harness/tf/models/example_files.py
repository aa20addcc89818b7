"""Read the requests in a user's example file. Its format is told from its content, and never from its name."""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
import re
import struct
import zipfile
import zlib
from typing import Any, Collection, Iterator, NamedTuple

import numpy as np
import tensorflow as tf

from . import prediction_logs

MOST_OF_A_FILE, LARGEST_FILE, DEEPEST_JSON = 8, 64 << 20, 32
_OTHER_COMPRESSIONS = (*(b"BZh%d1AY" % level for level in range(1, 10)), b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_REQUEST_IN_A_TEXT = re.compile(r'[{,]\s*"(instances|inputs|examples)"\s*:')
_WINDOWS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}


class Request(NamedTuple):
    values: dict[str, Any]
    """The values, by the key of their input. A lone value has the key ""."""
    signature: str = ""
    is_real: bool = False
    """Whether it is in a form that a server takes, and so may have any shape."""


def _is_a_record_file(head: bytes) -> bool:
    """A TFRecord file begins with a length of eight bytes, and the masked CRC-32C of those."""
    crc = 0xFFFFFFFF
    for byte in head[:8]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return head[8:12] == struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _from_records(path: str, compression: str) -> Iterator[Request]:
    try:
        records = list(itertools.islice(tf.compat.v1.io.tf_record_iterator(path, compression), MOST_OF_A_FILE))
    except tf.errors.OpError:
        raise ValueError("one of its records is cut short or damaged") from None
    for record in records:
        logged = [Request(values, signature, True) for signature, values in prediction_logs.requests(record)]
        yield from logged or [Request({"": record})]


def _from_arrays(path: str, keys: Collection[str]) -> Request:
    """Of several arrays, only those with one of the `keys` are read."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray) or loaded.files == ["arr_0"]:
            return Request({"": loaded if isinstance(loaded, np.ndarray) else loaded["arr_0"]})
        return Request({key: loaded[key] if key in keys else None for key in loaded.files})
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"NumPy cannot read it ({error})") from None


def _holds_arrays(path: str, data: bytes) -> bool:
    if not data.startswith(b"PK\3\4"):
        return data.startswith(b"\x93NUMPY")
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
        return any(name.endswith(".npy") for name in archive.namelist())


def _decoded(value: Any, depth: int = 0) -> Any:
    """A JSON value with the bytes that its base64 stands for."""
    if depth > DEEPEST_JSON:
        raise RecursionError
    if isinstance(value, dict) and set(value) == {"b64"}:
        try:
            return base64.b64decode(value["b64"] + "==", "-_")
        except (TypeError, ValueError):
            raise ValueError('one of its "b64" values is not base64') from None
    if isinstance(value, dict):
        return {key: _decoded(item, depth + 1) for key, item in value.items()}
    if isinstance(value, str):
        value.encode()  # A lone surrogate raises.
    return [_decoded(item, depth + 1) for item in value] if isinstance(value, list) else value


def _objects(items: Any, what: str) -> list[dict[str, Any]]:
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        raise ValueError(f'its "{what}" is not a list of objects')
    return items


def _example(features: dict[str, Any]) -> bytes:
    """A serialized Example, as a server makes it of a request to classify or to regress."""
    example = tf.train.Example()
    for key, given in features.items():
        values, feature = given if isinstance(given, list) else [given], example.features.feature[key]
        if all(isinstance(value, (str, bytes)) for value in values):
            feature.bytes_list.value.extend(map(tf.compat.as_bytes, values))
        elif all(isinstance(value, int) and -(2**63) <= value < 2**63 for value in values):
            feature.int64_list.value.extend(map(int, values))
        elif all(isinstance(value, (int, float)) for value in values) and float in map(type, values):
            feature.float_list.value.extend(values)
        else:
            raise ValueError(f"its feature {key} is not a list of strings, of 64-bit integers or of floats")
    return bytes(example.SerializeToString())


def _columns(rows: Any) -> Any:
    """Turn a list of instances, each an object, into one list for each key. Anything else is returned as it is."""
    if not (isinstance(rows, list) and any(isinstance(row, dict) for row in rows)):
        return rows
    keys = dict.fromkeys(key for row in _objects(rows, "instances") for key in row)
    for (number, row), key in itertools.product(enumerate(rows, 1), keys):
        if key not in row:
            raise ValueError(f"its instance {number} lacks the key {key}, which another has")
    return {key: [row[key] for row in rows] for key in keys}


def _from_a_body(body: Any) -> Request:
    if not isinstance(body, dict) or len({"instances", "inputs", "examples"} & set(body)) != 1:
        raise ValueError('it is JSON, and a request has one of "instances", "inputs" and "examples"')
    if "examples" in body:
        (context,) = _objects([body.get("context", {})], "context")
        given = [_example({**context, **one}) for one in _objects(body["examples"], "examples")]
    else:
        given = _columns(body["instances"]) if "instances" in body else body["inputs"]
    return Request(given if isinstance(given, dict) else {"": given}, str(body.get("signature_name") or ""), True)


def _documents(text: str) -> Iterator[Any]:
    """The JSON values that follow each other in a text, such as one on each line."""
    at = 0
    while text[at:].strip():
        document, at = json.JSONDecoder().raw_decode(text, len(text) - len(text[at:].lstrip()))
        is_a_list_of_requests = isinstance(document, list) and document and isinstance(document[0], dict)
        yield from _decoded(document if is_a_list_of_requests else [document])


def _from_json(data: bytes) -> list[Request]:
    """The requests in JSON data, or none if it is not meant to be JSON. Plain text too may begin with a bracket."""
    encoding = json.detect_encoding(data)
    first = data[:4096].decode(encoding, "replace").lstrip()[:1]
    try:
        if first in ("{", "["):
            documents = list(itertools.islice(_documents(data.decode(encoding)), MOST_OF_A_FILE))
            return list(map(_from_a_body, documents))
    except RecursionError:
        raise ValueError(f"its JSON is nested more than {DEEPEST_JSON} deep") from None
    except UnicodeEncodeError:
        raise ValueError("one of its strings has a lone surrogate") from None
    except UnicodeError:
        if first == "{" and data[1:4096].lstrip().startswith(b'"'):
            raise ValueError("its JSON is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        if first == "{":
            raise ValueError(f"it is not valid JSON ({error})") from None
    if _REQUEST_IN_A_TEXT.search(data[:4096].decode(encoding, "replace")):
        raise ValueError("it holds a request, but is not valid JSON: it is cut short, or has other text around that")
    return []


def _check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MB")


def _unpacked(data: bytes) -> tuple[str, bytes]:
    """The name of the data's compression or "", and the decompressed data."""
    for name, window in _WINDOWS.items():
        with contextlib.suppress(zlib.error):
            plain = zlib.decompressobj(window).decompress(data, LARGEST_FILE + 1)
            if plain:
                return name, plain
    return "", data


def requests(path: str, keys: Collection[str], takes_json: bool) -> list[Request]:
    """The requests in a file. With `takes_json` the model decodes JSON itself, so other JSON is one string for it."""
    with open(path, "rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if not data:
        raise ValueError("it is empty")
    if data.startswith(_OTHER_COMPRESSIONS):
        raise ValueError("it is compressed, and not with gzip or zlib")
    compression, plain = ("", data) if _is_a_record_file(data) else _unpacked(data)
    if _is_a_record_file(plain):
        return list(_from_records(path, compression))
    _check_size(max(len(data), len(plain)))
    try:
        return [_from_arrays(path, keys)] if _holds_arrays(path, data) else _from_json(plain) or [Request({"": data})]
    except zipfile.BadZipFile:
        raise ValueError("it is a zip file that is cut short or damaged") from None
    except ValueError:
        if takes_json:
            return [Request({"": data})]
        raise
