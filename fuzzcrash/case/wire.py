"""Send a tensor or a plain call to a child as data, because compiling its source would cost more than most kernels.

`harness/tf/shorthand.py` reads this form, and keeps each value that it has built in a memo, under a key. Only the
search uses it. A case that fails is run again as the text of its script.
"""

import json

from fuzzcrash.case import dtypes, expressions
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case, Const, DType, Seq, Tensor, Value
from fuzzcrash.harness.protocol import LARGEST_REMEMBERED, RECIPE

Argument = str | list["Argument"]
"""A key of the child's memo, or a list of arguments."""
PlainCall = tuple[str, dict[str, Argument]]
_NUMERIC = frozenset([*dtypes.INTEGERS, "float16", "float32", "float64", "bool"])
_REUSABLE = ("tensor", "unshaped", "numpy", "sparse", "ragged")
_MOST_KEYS = 20_000
_keys: dict[int, tuple[Tensor, str | None]] = {}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _key(tensor: Tensor) -> str | None:
    if tensor.form not in _REUSABLE or tensor.size > LARGEST_REMEMBERED:
        return None
    fits_numpy = len(tensor.shape) <= 8 and max(tensor.shape, default=0) <= 128
    if tensor.form in _REUSABLE[:2] and tensor.dtype in _NUMERIC and (fits_numpy or tensor.shape == (tensor.size,)):
        return RECIPE + _encode((tensor.dtype, tensor.shape, tensor.values))
    return expressions.tensor_expression(tensor)


def key(tensor: Tensor) -> str | None:
    """The key of a tensor in the child's memo. None for a tensor that is large, or that a call may change."""
    # A mutated case shares most of its tensors with its seed, so their keys are cached by identity.
    if (known := _keys.get(id(tensor))) is None:
        if len(_keys) > _MOST_KEYS:
            _keys.clear()
        known = _keys[id(tensor)] = tensor, _key(tensor)
    return known[1]


def _argument(value: Value) -> Argument | None:
    if type(value) is Tensor:
        return key(value)
    if type(value) is Const:
        return expressions.constant(value.value)
    if type(value) is Seq and not value.is_tuple:
        items = [found for item in value.items if (found := _argument(item)) is not None]
        return items if len(items) == len(value.items) else None
    return f"tf.{value.name}" if type(value) is DType else None


def plain_call(case: Case) -> PlainCall | None:
    """The case as a function and its keyword arguments, if it is no more than that."""
    if len(case.calls) > 1 or case.config.mode != Mode.EAGER:
        return None
    arguments = {}
    for name, value in case.calls[0].args:
        if not name or (argument := _argument(value)) is None:
            return None
        arguments[name] = argument
    return case.calls[0].api, arguments
