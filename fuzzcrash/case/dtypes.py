"""TensorFlow's element types, as far as fuzzcrash needs to know them without importing it."""

import math
import string

Scalar = bool | int | float | complex | bytes

QUANTIZED = {"qint8": "int8", "quint8": "uint8", "qint16": "int16", "quint16": "uint16", "qint32": "int32"}
"""Each quantized type, and the integer type that it is stored as."""
INTEGER_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
INTEGERS = tuple(INTEGER_RANGES)
INTEGER_RANGES |= {name: INTEGER_RANGES[stored] for name, stored in QUANTIZED.items()}
FLOATS = ("float32", "float64", "float16", "bfloat16")
COMPLEX = ("complex64", "complex128")
HANDLES = ("resource", "variant")

DATA: tuple[str, ...] = ("float32", "int32", "int64", "float64", "bool", "string")
DATA += tuple(name for name in (*INTEGERS, *FLOATS, *COMPLEX, *QUANTIZED) if name not in DATA)
"""The types that a tensor recipe can have, simplest first."""
ALL = DATA + HANDLES


def width(dtype: str) -> int:
    """The size of one element in bytes. For a string it is the size of the header, without the text."""
    return {"bool": 1, "string": 24}.get(dtype) or int(dtype.lstrip(string.ascii_lowercase)) // 8


def coerce(value: Scalar, dtype: str) -> Scalar:
    """The nearest value that a tensor of this type can hold."""
    if dtype == "string":
        return value if isinstance(value, bytes) else str(value).encode()
    if isinstance(value, bytes):
        value = len(value)
    if dtype in COMPLEX:
        return complex(value)
    if isinstance(value, complex):
        value = value.real
    if dtype in INTEGER_RANGES:
        low, high = INTEGER_RANGES[dtype]
        return 0 if isinstance(value, float) and math.isnan(value) else int(max(low, min(high, value)))
    return bool(value) if dtype == "bool" else float(value)
