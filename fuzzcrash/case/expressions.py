"""Python expressions for constants and tensors, written as a person would write them."""

import math
from collections.abc import Sequence

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Tensor

_INFERRED = ("float32", "int32", "bool", "string")
_MOST_NESTED = 24
_HIGHEST_NUMPY_RANK = 32


def _integer(number: int) -> str:
    """An integer as source text. One at or beside a large power of two is written that way, as in `2**31 - 1`."""
    size = abs(number)
    for offset in (0, 1, -1) if size >= 2**16 - 1 else ():
        if (size + offset).bit_count() == 1:
            power = f"2**{(size + offset).bit_length() - 1}"
            if number < 0:
                return f"-({power})" + ("", " + 1", " - 1")[offset]
            return power + ("", " - 1", " + 1")[offset]
    return str(number)


def constant(value: dtypes.Scalar | str | None) -> str:
    if isinstance(value, str | bytes):
        text = ascii(value)
        # Double quotes, where that changes nothing else.
        return text.replace("'", '"') if '"' not in text and "\\'" not in text else text
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({constant(value.real)}, {constant(value.imag)})"
    return _integer(value) if type(value) is int else repr(value)


def listing(items: Sequence[str]) -> str:
    if len(items) > 5 and items.count(items[0]) == len(items):
        return f"[{items[0]}] * {len(items)}"
    return f"[{', '.join(items)}]"


def _shape(shape: Sequence[int]) -> str:
    return listing([_integer(size) for size in shape])


def _nested(items: Sequence[str], shape: Sequence[int]) -> str:
    if not shape:
        return items[0]
    step = len(items) // shape[0] if shape[0] else 0
    return listing([_nested(items[row * step : (row + 1) * step], shape[1:]) for row in range(shape[0])])


def _literal(tensor: Tensor) -> str:
    return _nested([constant(value) for value in tensor.listed()], tensor.shape)


def fits_a_list(tensor: Tensor) -> bool:
    """Whether nested lists show the shape and are short enough to read."""
    return len(tensor.shape) <= 6 and (0 < tensor.size <= _MOST_NESTED or tensor.shape == (0,))


def fits_numpy(tensor: Tensor) -> bool:
    return len(tensor.shape) <= _HIGHEST_NUMPY_RANK and tensor.dtype not in (*dtypes.QUANTIZED, "bfloat16")


def _filler(tensor: Tensor) -> str | None:
    """The word "zeros" or "ones" if the tensor holds nothing else, and otherwise None."""
    if not tensor.size:
        return "zeros"
    if len(tensor.values) > 1 or not tensor.shape or tensor.dtype == "string":
        return None
    return "ones" if tensor.values[0] == 1 else "zeros" if repr(tensor.values[0]) in ("0", "0.0", "0j") else None


def _array(tensor: Tensor) -> str:
    # An array of bytes would drop trailing zero bytes, and an array of objects keeps them.
    dtype = {"string": "object", "bool": "bool"}.get(tensor.dtype, f"np.{tensor.dtype}")
    if filler := _filler(tensor):
        return f"np.{filler}({_shape(tensor.shape)}, {dtype})"
    if fits_a_list(tensor):
        return f"np.array({_literal(tensor)}, {dtype})"
    if len(tensor.values) == 1 and tensor.dtype != "string":
        return f"np.full({_shape(tensor.shape)}, {constant(tensor.values[0])}, {dtype})"
    return f"np.resize(np.array({listing(list(map(constant, tensor.values)))}, {dtype}), {_shape(tensor.shape)})"


def _overflows(value: dtypes.Scalar) -> bool:
    return isinstance(value, float) and abs(value) >= 2.0**128 - 2.0**103


def as_written(tensor: Tensor) -> Tensor:
    """The tensor with infinity for each value beyond float32, which `tf.constant` would refuse."""
    if tensor.dtype not in ("float32", "bfloat16") or is_plain(tensor) or not any(map(_overflows, tensor.values)):
        return tensor
    return tensor.change(values=[value * math.inf if _overflows(value) else value for value in tensor.values])  # type: ignore[operator]


def _dense(tensor: Tensor) -> str:
    dtype, shape = tensor.dtype, _shape(tensor.shape)
    if dtype in dtypes.QUANTIZED:
        return f"tf.bitcast({_dense(Tensor(dtypes.QUANTIZED[dtype], tensor.shape, tensor.values))}, tf.{dtype})"
    tensor = as_written(tensor)
    short = fits_a_list(tensor) and (len(tensor.values) > 1 or len(tensor.shape) <= 1 <= tensor.size <= 2)
    if (filler := _filler(tensor)) and not short:
        return f"tf.{filler}({shape})" if dtype == "float32" else f"tf.{filler}({shape}, tf.{dtype})"
    if dtype == "bfloat16":
        return f"tf.cast({_dense(Tensor('float32', tensor.shape, tensor.values))}, tf.bfloat16)"
    typed = "" if dtype in _INFERRED else f", tf.{dtype}"
    if short:
        return f"tf.constant({_literal(tensor)}{typed})"
    if len(tensor.values) == 1:
        return f"tf.constant({constant(tensor.values[0])}{typed}, shape={shape})"
    if len(tensor.shape) > _HIGHEST_NUMPY_RANK:
        return f"tf.reshape({_dense(Tensor(dtype, (tensor.size,), tensor.values))}, {shape})"
    return f"tf.constant({_array(tensor)})"


def is_plain(tensor: Tensor) -> bool:
    """Whether it is passed as a Python list or a NumPy array, which a traced function takes for a constant."""
    return (tensor.form == "list" and fits_a_list(tensor)) or (tensor.form == "numpy" and fits_numpy(tensor))


def tensor_expression(tensor: Tensor) -> str:
    """The expression that builds a tensor in its form. For a "handle" it builds the variable."""
    if is_plain(tensor):
        return _literal(tensor) if tensor.form == "list" else _array(tensor)
    dense = _dense(tensor)
    if tensor.form in ("variable", "handle"):
        inferred = dense.startswith("tf.constant(") and tensor.dtype in _INFERRED and fits_a_list(tensor)
        return f"tf.Variable({_literal(tensor) if inferred and 'shape=' not in dense else dense})"
    if tensor.form == "ref":
        variable = f"tf.raw_ops.VariableV2(shape={_shape(tensor.shape)}, dtype=tf.{tensor.dtype})"
        return f"tf.raw_ops.Assign(ref={variable}, value={dense})"
    wrapper = {"sparse": "tf.sparse.from_dense", "ragged": "tf.RaggedTensor.from_tensor"}.get(tensor.form)
    return f"{wrapper}({dense})" if wrapper else dense
