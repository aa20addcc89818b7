"""Whole calls from nothing: a guess at a valid one, or a wild one that is only of the right types."""

import re
from collections.abc import Sequence
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import (
    Argument,
    Call,
    Case,
    Const,
    DType,
    Function,
    Result,
    Seq,
    Tensor,
    Value,
    lift,
    tensor,
    walk,
)
from fuzzcrash.catalog.targets import Param, Target
from fuzzcrash.generate import handles
from fuzzcrash.generate.builder import Sketch
from fuzzcrash.generate.priors import prior
from fuzzcrash.generate.strategies import Pool

_PLAIN_DTYPES = {bool: "bool", int: "int32", float: "float32", str: "string", bytes: "string"}
_RETURNS_DATASET = re.compile(
    r"(?<!From)Dataset(V\d|FromGraph)?$|^tf\.data\.Dataset\.(?!as_numpy|cardinality|get_single|options|reduce|save|fingerprint)"
)


def returns_dataset(call: Call) -> bool:
    """A dataset does nothing until it is iterated."""
    return bool(_RETURNS_DATASET.search(call.api)) and not call.void


def scalars(value: Value) -> list[dtypes.Scalar]:
    """The numbers and strings in a value, in order."""
    found: list[dtypes.Scalar] = []
    for part in walk(value):
        if isinstance(part, Tensor):
            found += part.listed() if part.size <= 64 else part.values
        elif isinstance(part, Const) and part.value is not None:
            found.append(part.value.encode(errors="replace") if isinstance(part.value, str) else part.value)
    return found


def as_tensor(value: Value, dtype: str = "", form: str = "tensor") -> Tensor:
    """Constants or nested lists as a tensor."""
    if isinstance(value, Tensor):
        return value.change(dtype=dtype or None, form=form)
    inner: Value = value
    shape, values = [], scalars(value)
    while isinstance(inner, Seq):
        shape.append(len(inner.items))
        inner = inner.items[0] if inner.items else Const(0)
    return tensor(dtype or _PLAIN_DTYPES.get(type(values[0]) if values else int, "float32"), shape, values, form)


def _attribute(kind: str, param: Param, s: Sketch, hint: Value | None) -> Value:
    """An attribute of one type, from the hint where that can be made to fit."""
    pick, given = s.rng.choice, scalars(hint) if hint else []
    if kind.startswith("list("):
        count = s.count(param.name, param.minimum)
        items: Sequence[Value | None] = hint.items if isinstance(hint, Seq) else [hint] * count
        return Seq(tuple(_attribute(kind[5:-1], param, s, item) for item in items))
    if kind == "type":
        fits = isinstance(hint, DType) and hint.name in (*param.dtypes, "variant")
        return hint if hint and fits else DType(s.dtype_among(param.dtypes))
    if kind == "shape":
        return hint if isinstance(hint, Seq) or hint == Const(None) else lift(s.shape)
    if kind == "func":
        return handles.function(s, param.name)
    if kind == "string":
        word = given[0].decode(errors="replace") if given and isinstance(given[0], bytes) else pick(["", "a"])
        return Const(pick(param.choices) if param.choices and word not in param.choices else word)
    if kind == "int":
        number = int(dtypes.coerce(given[0], "int64")) if given else pick([0, 1, 1, 2, s.size])  # type: ignore[arg-type]
        return Const(number if param.minimum is None or "list" in param.kind else max(number, param.minimum))
    if kind == "float":
        return Const(dtypes.coerce(given[0], "float32") if given else pick([0.5, 1.0, 0.0, 2.0]))
    if kind == "tensor":
        return s.call("tf.make_tensor_proto", s.data(form="numpy"))
    return Const(s.rng.random() < 0.5)


def _input(param: Param, s: Sketch, hint: Value | None) -> Value:
    if param.dtypes[0] in dtypes.HANDLES or (param.ref and param.dtypes == ("string",)):
        return handles.producer(handles.HANDLES, f"{s.target.op}:{param.name}")(s)
    if isinstance(hint, Result):
        return hint
    dtype, form = s.dtype_among(param.dtypes, param.group), "ref" if param.ref else "tensor"
    if isinstance(hint, Const | Seq | Tensor):
        return as_tensor(hint, dtype, form)
    # An input of one fixed type, other than float, is most often a setting and not the data.
    setting = not param.group and dtype != "float32" and s.rng.random() < 0.7
    return s.data([] if setting else None if s.rng.random() < 0.85 else [s.size] * s.rng.randrange(4), dtype, form)


def _python_value(param: Param, s: Sketch) -> Value:
    about, default, pick = param.about.lower(), param.default, s.rng.choice
    if param.choices and (not isinstance(default, Const) or isinstance(default.value, str)) and s.rng.random() < 0.8:
        return Const(pick(param.choices))
    if isinstance(default, Const) and isinstance(default.value, bool):
        return Const(not default.value)
    if default is not None:
        return default
    for pattern, make in (
        ("sparsetensor", handles.sparse_tensor),
        ("raggedtensor", handles.ragged_tensor),
        (r"^\W*(a |an |optional |python )*bool", lambda _: Const(pick([True, False]))),
        (r"^\W*(a |an |optional |python |positive )*int", lambda _: Const(pick([1, 2]))),
        (r"^\W*(a |an |optional |python |positive )*float", lambda _: Const(0.5)),
        ("callable|function", lambda _: handles.function(s, param.name)),
        ("list of", lambda _: lift(pick([[s.data()] * 2, s.shape]))),
    ):
        if re.search(pattern, about) and s.rng.random() < 0.7:
            return make(s)
    named = [name for name in dtypes.DATA if re.search(rf"\b{name}\b", about)]
    options = [s.data(dtype=s.dtype_among(named, " ".join(named)))] * 6 + [s.data([]), lift(1), lift(s.shape)]
    return pick(options)


def guess_value(param: Param, s: Sketch, hint: Value | None = None) -> Value:
    """A likely value for one parameter. `hint` is what a similar target accepts under the same name."""
    is_handle = param.kind == "input" and param.dtypes[0] in dtypes.HANDLES
    rule = None if is_handle else prior(s.target.name, s.target.kind, param.name)
    if hint is None and rule and not param.choices and s.rng.random() < 0.95:
        hint = lift(rule(s))
    if param.kind == "any":
        value = hint or _python_value(param, s)
        return handles.function(s, param.name) if isinstance(value, Function) else value
    if param.kind != "input":
        return _attribute(param.kind, param, s, hint or (param.default if s.rng.random() < 0.3 else None))
    if not param.count:
        return _input(param, s, hint)
    if isinstance(hint, Seq) and hint.items and isinstance(hint.items[0], Tensor | Seq):
        hint = hint.items[0]
    captured = re.search(r"other_arg|_args$|captured|arguments$", param.name) and s.rng.random() < 0.9
    return Seq(tuple(_input(param, s, hint) for _ in range(0 if captured else s.count(param.count, param.minimum))))


def _arguments(params: Sequence[Param], s: Sketch, donor: Call | None) -> list[Argument]:
    args: list[Argument] = []
    for param in params:
        hint = donor.get(param.name) if donor and s.rng.random() < 0.9 else None
        if hint and any(isinstance(part, Result) for part in walk(hint)):
            hint = None
        if param.name == "shared_name" and (shared := handles.staged(s)):
            args.append((param.name, shared))
        elif param.required or hint or s.rng.random() < (0.5 if "type" in param.kind else 0.08):
            value = guess_value(param, s, hint)
            spread = value.items if param.positional and isinstance(value, Seq) else [value]
            args += [("" if param.positional else param.name, item) for item in spread]
    return args


def _layer_use(s: Sketch, layer: Result) -> Call:
    first, *others = s.target.inputs or [Param("inputs", "any")]
    s.dtype = "int32" if re.search("Embedding|Encoding|Integer|Hash", s.target.name) else s.dtype
    data = s.rng.choice([s.data()] * 4 + [guess_value(first, s), s.data([*s.shape[1:], 3])])
    args = _arguments([param for param in others if param.required and not param.positional], s, None)
    return Call("call", (("self", layer), ("", data), *args))


def guess(target: Target, rng: Random, donors: Sequence[Call] = ()) -> Case:
    """A call that may well be valid, with the calls that make its handles and the step that makes it run."""
    s = Sketch(target, rng)
    donor = rng.choice(donors) if donors and rng.random() < 0.5 else None
    args = [("self", handles.producer(handles.OWNERS, target.name)(s))] if target.kind == "method" else []
    source = handles.python_dataset(s) if target.makes == "transformation" else None
    args += _arguments(target.params, s, donor)
    s.calls.append(Call(target.name, tuple(args), void=target.kind == "op" and not target.outputs))
    made = Result(len(s.calls) - 1)
    if target.kind == "layer":
        s.calls.append(_layer_use(s, made))
    elif target.makes == "transformation":
        s.call("iterate", self=s.call("call", source, self=made))
    elif target.makes or (returns_dataset(s.calls[-1]) and target.outputs in (("variant",), ())):
        s.calls.append(Call("iterate", (("self", made),)))
    return Case(tuple(s.calls), target.modes[0])


def edge_values(dtype: str, rng: Random, pool: Pool) -> Sequence[dtypes.Scalar]:
    """One value for every element, or a few."""
    if dtype == "string":
        return rng.choices(pool.strings, k=rng.choice([1, 1, 2]))
    if dtype in dtypes.FLOATS or dtype in dtypes.COMPLEX:
        return rng.choices(pool.floats, k=rng.choice([1, 1, 3]))
    return rng.choice([rng.choice(pool.integer_lists), [rng.randrange(-2, 4)], [rng.choice(pool.integers)]])


def wild(target: Target, rng: Random, pool: Pool) -> Case:
    """A call of drawn recipes. Its shapes often agree, or agree in all but one place."""
    case, shared = guess(target, rng), rng.choice(pool.shapes)
    chaos = rng.choice([0.2, 0.5, 1.0])

    def redraw(value: Value) -> Value:
        if rng.random() > chaos:
            return value
        if isinstance(value, Tensor):
            shape = shared if rng.random() < 0.4 else rng.choice(pool.shapes) if rng.random() < 0.7 else value.shape
            return value.change(shape=shape, values=edge_values(value.dtype, rng, pool) if rng.random() < 0.6 else None)
        if isinstance(value, Const) and type(value.value) in (int, float) and rng.random() < 0.4:
            return Const((edge_values("int64" if type(value.value) is int else "float32", rng, pool) or [0])[0])
        return value

    return case.with_calls([*case.calls[: case.main], *(call.map(redraw) for call in case.calls[case.main :])])
