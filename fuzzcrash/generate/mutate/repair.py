"""Repairs: change a case so that it gets past the check that refused it.

An error message says which argument is wrong, and often what it should be. For "grad must be 4-dimensional", the
likeliest repair gives `grad` four axes. A repair is only a guess, and a wrong one just raises again.
"""

import functools
import re
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Const, DType, Seq, Tensor, Value, lift
from fuzzcrash.case.safe_strings import is_harmless
from fuzzcrash.case.slots import Slot, fill
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed, drop_parameter, resize, retype, set_parameter
from fuzzcrash.generate.valid.guess import as_tensor
from fuzzcrash.generate.weights import WEIGHTS, chance

_BOILERPLATE = re.compile(r" ?(\[Op:|; NodeDef|; Op<|\[\[|Arguments received|Call arguments|Registered|All kernels).*")
_DTYPE_WORDS = {name: name for name in dtypes.DATA} | {"float": "float32", "double": "float64", "half": "float16"}
_DTYPES = re.compile(rf"(?:\b|DT_)({'|'.join(_DTYPE_WORDS)})\b", re.IGNORECASE)
_VARYING = re.compile(rf"\[[^\[\]]*\]|\([^()]*\)|'[^']*'|\"[^\"]*\"|0x\w+|-?\d[\d.e+]*|nan|inf\b|{_DTYPES.pattern}")
_RANK_WORDS = (("scalar|one element|1 element", 0), ("vector", 1), ("matri[xc]", 2))


def without_boilerplate(error: str) -> str:
    return _BOILERPLATE.sub("", error)


@functools.lru_cache(maxsize=4096)
def template(error: str) -> str:
    """An error message without its numbers, shapes and names. A new template is a check that was not reached before."""
    text = without_boilerplate(error)
    if found := re.match(r"\w+: at node (\S+): (.*)", text):
        return f"{found[1]} {template(found[2])}"  # A model may have one check in many nodes.
    text = re.sub(r"Exception encountered when calling.*?\)\. ", "", text)
    return " ".join(re.findall(r"[A-Za-z_]+", _VARYING.sub(" ", text[:300]))[:14])


class Hints(NamedTuple):
    """What can be read from an error message about the value that is wanted."""

    text: str
    """The message in lower case, with spaces for underscores."""
    numbers: list[int]
    ranks: list[int]
    shapes: list[list[int]]
    dtypes: list[str]
    words: list[str]
    inputs: list[int]
    """The positions of the inputs, where the message counts them and does not name them."""
    axis: int
    """The dimension that the message speaks of, or -1."""


@functools.lru_cache(maxsize=1024)
def read_hints(error: str) -> Hints:
    text = without_boilerplate(error).partition(": ")[2]
    ranks = re.findall(r"(\d)[- ]?(?:D\b|d\b|dim)|(?:rank|ndim|dims?)\D{0,24}?(\d)\b", text, re.IGNORECASE)
    shapes = re.findall(r"[\[(]((?:\d{1,3}[, ]*){1,6})[\])]", text)
    words = re.findall(r"""["'`]([A-Za-z][\w-]{0,24})["'`]|\b([A-Z][A-Z_\d]{2,24})\b""", text)
    sizes = [[int(size) for size in re.findall(r"\d+", shape)] for shape in shapes]
    if "[]" in text or "()" in text:
        sizes.append([])
    named_dtypes = [_DTYPE_WORDS[word.lower()] for word in _DTYPES.findall(text)]
    if "integer" in text:
        named_dtypes.append("int32")
    return Hints(
        text.lower().replace("_", " "),
        [int(number) for number in re.findall(r"(?<![\w.])-?\d{1,4}(?![\d.]\d|\d)", text)][:12],
        [int(a or b) for a, b in ranks] + [rank for words, rank in _RANK_WORDS if re.search(words, text, re.I)],
        sizes,
        named_dtypes,
        [a or b for a, b in words if is_harmless(a or b)],
        [int(position) for position in re.findall(r"(?:input #|In\[|[Ii]nput )(\d+)", text)],
        int([*re.findall(r"(?:dim_size\(|dims\(|shape\[|[Dd]imension |axis )(\d)\b", text), -1][0]),
    )


def _number(hints: Hints, rng: Random) -> int:
    if hints.numbers and chance(rng, WEIGHTS.follow_hint):
        return rng.choice(hints.numbers) + rng.choice((0, 0, 0, 0, 1, -1))
    return rng.choice((0, 1, 1, 2, 2, 3, 4))


def to_rank(value: Value, hints: Hints, seed: Seed, rng: Random) -> Value | None:
    rank = rng.choice(hints.ranks) if hints.ranks and chance(rng, WEIGHTS.follow_rank_hint) else rng.randrange(5)
    if not isinstance(value, Tensor):
        return lift([value] * rng.choice([*seed.sizes[:4], 1])) if rank == 1 and max(seed.sizes) < 9 else None
    filler = [rng.choice((1, min(rng.choice(seed.sizes), 8) or 1))] * rank
    return value.change(
        shape=[*value.shape, *filler][:rank] if rng.getrandbits(1) else [*filler, *value.shape][::-1][:rank][::-1]
    )


def to_shape(value: Value, hints: Hints, seed: Seed, rng: Random) -> Value | None:
    """A shape that the message names, or that of another tensor. A list of sizes becomes that shape."""
    others = [list(slot.value.shape) for slot in seed.tensors if isinstance(slot.value, Tensor)]
    shape = rng.choice(hints.shapes if hints.shapes and chance(rng, WEIGHTS.follow_hint) else others or [[]])
    if isinstance(value, Tensor):
        lists_sizes = value.dtype in ("int32", "int64") and len(value.shape) == 1 and rng.getrandbits(1)
        return value.change(shape=[len(shape)], values=shape) if lists_sizes else value.change(shape=shape)
    if isinstance(value, Seq):
        return lift([shape] if value.items and isinstance(value.items[0], Seq) else shape)
    return None


def to_size(value: Value, hints: Hints, seed: Seed, rng: Random) -> Value | None:
    """One dimension, or the length of a list, becomes a number from the message."""
    size = min(max(_number(hints, rng), 0), 64)
    if isinstance(value, Seq):
        return Seq(((value.items or (Const(1),)) * size)[:size], value.is_tuple)
    if not isinstance(value, Tensor) or not value.shape:
        return None
    axes = range(len(value.shape))
    axis = rng.choice(
        [axis for axis in axes if value.shape[axis] in hints.numbers and value.shape[axis] != size] or axes
    )
    if hints.axis in axes and chance(rng, WEIGHTS.follow_hint):
        axis, size = hints.axis, min(max(rng.choice(hints.numbers[-2:] or [size]), 0), 64)
    return value.change(shape=(*value.shape[:axis], size or 1, *value.shape[axis + 1 :]))


def to_value(value: Value, hints: Hints, seed: Seed, rng: Random) -> Value | None:
    number = _number(hints, rng)
    if isinstance(value, Const):
        if isinstance(value.value, str) or (value.value is None and hints.words):
            return Const(rng.choice(hints.words or ["", "a"]))
        if isinstance(value.value, bool):
            return Const(not value.value)
        return Const(rng.choice((float(number), 0.5)) if isinstance(value.value, float) else number)
    if not isinstance(value, Tensor):
        return None
    if value.dtype == "string":
        return value.change(values=[rng.choice([*hints.words, "", "a", "1"]).encode()])
    if 1 < value.size <= 16 and rng.getrandbits(1):
        values = value.listed()
        values[rng.randrange(len(values))] = number
        return value.change(values=values)
    return value.change(values=rng.choice(([number], [number], [0], [1], [0.5], range(min(value.size, 16)))))


def to_dtype(value: Value, hints: Hints, seed: Seed, rng: Random) -> Value | None:
    if not hints.dtypes:
        return None
    dtype = rng.choice(hints.dtypes)
    if isinstance(value, Tensor):
        return value.change(dtype=dtype)
    if isinstance(value, Const) and isinstance(value.value, int | float):
        return rng.choice((as_tensor(value, dtype), Const(dtypes.coerce(value.value, dtype))))
    return DType(dtype) if isinstance(value, DType) else None


def to_python_type(value: Value, hints: Hints, seed: Seed, rng: Random) -> Value | None:
    """Pass a number, a list or another kind of tensor. An error from Python is seldom about the value itself."""
    if not isinstance(value, Tensor):
        return (*value.items, None)[0] if isinstance(value, Seq) else None
    forms = [form for form in ("sparse", "ragged", "variable") if form in hints.text]
    if forms:
        return value.change(form=rng.choice(forms))
    options = [1, 2, 0.5, [1, 2], [value, value], [value], value.change(form="list"), value.change(form="variable")]
    return lift(rng.choice(options)) if re.search("type|list|tuple|int|iter|attr|len", hints.text) else None


REPAIRS: list[Callable[[Value, Hints, Seed, Random], Value | None]] = [
    to_rank,
    to_shape,
    to_size,
    to_value,
    to_dtype,
    to_python_type,
]


def _suspects(seed: Seed, hints: Hints, rng: Random) -> list[Slot]:
    """The slots that the message names, or counts, or whose shape it shows."""
    own = [slot for slot in seed.slots if slot.call >= seed.main] or seed.slots
    named = [s for s in own if s.name and re.search(rf"\b{s.name.lower().replace('_', ' ')}s?\b", hints.text)]
    named += [slot for slot in own if slot.path[0] in hints.inputs]
    shown = [slot for slot in own if isinstance(slot.value, Tensor) and list(slot.value.shape) in hints.shapes]
    roll = rng.random()
    if named and roll < WEIGHTS.suspect_named:
        return named
    if shown and roll < WEIGHTS.suspect_shown:
        return shown
    return own if roll < WEIGHTS.suspect_own else seed.slots


def repair(seed: Seed, error: str, ctx: MutationContext) -> Case:
    """A change that may get the case past the check that raised `error`."""
    hints, rng, names = read_hints(error), ctx.rng, frozenset(param.name for param in ctx.target.params)
    if ctx.chance(WEIGHTS.repair_named_parameter):
        named = frozenset(name for name in names if name.lower().replace("_", " ") in hints.text)
        return set_parameter(seed, ctx, named or names)
    if ctx.chance(WEIGHTS.repair_any_parameter) or not seed.slots:
        return set_parameter(seed, ctx, names)
    if ctx.chance(WEIGHTS.repair_whole_case):
        return (retype if hints.dtypes else rng.choice((resize, drop_parameter)))(seed, ctx)
    for _ in range(8):
        slot = rng.choice(_suspects(seed, hints, rng))
        likeliest = to_size if hints.axis >= 0 else to_rank if hints.ranks else None
        step = likeliest if likeliest and chance(rng, WEIGHTS.likeliest_repair) else rng.choice(REPAIRS)
        if step is to_python_type and ctx.target.kind == "op":
            continue
        value = step(slot.value, hints, seed, rng)
        if value is not None and value != slot.value:
            return fill(seed.case, slot, value)
    return resize(seed, ctx)
