"""Guess a valid call from a target's signature.

A value comes from the first of these that has one:

- A *donor*, which is a valid call of a similar target. `Conv2D` can lend its `strides` to `Conv2DBackpropInput`.
- A *prior*, which is a rule about the parameter's name (see `priors.py`).
- The parameter's type, default and documentation.
"""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.case.config import RunConfig
from fuzzcrash.case.model import (
    Argument,
    Call,
    Case,
    Const,
    DType,
    Function,
    Ref,
    Seq,
    Tensor,
    Value,
    lift,
    tensor,
    walk,
)
from fuzzcrash.case.traits import returns_dataset, scalars
from fuzzcrash.catalog.targets import Param, Target
from fuzzcrash.generate.producers import functions, handles, objects
from fuzzcrash.generate.producers.builder import CallBuilder, producer
from fuzzcrash.generate.valid.priors import is_needed, prior
from fuzzcrash.generate.weights import WEIGHTS, chance

_NEEDS_A_WRITER = re.compile(r"tf\.summary\.(audio|graph|histogram|image|scalar|text|write|experimental\.write)")
_PLAIN_DTYPES = {bool: "bool", int: "int32", float: "float32", str: "string", bytes: "string"}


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


def _attribute(kind: str, param: Param, b: CallBuilder, hint: Value | None) -> Value:
    """An attribute of one type, from the hint where that can be made to fit."""
    pick, given = b.rng.choice, scalars(hint) if hint else []
    if kind.startswith("list("):
        count = b.count(param.name, param.minimum)
        items: Sequence[Value | None] = hint.items if isinstance(hint, Seq) else [hint] * count
        return Seq(tuple(_attribute(kind[5:-1], param, b, item) for item in items))
    if kind == "type":
        fits = isinstance(hint, DType) and hint.name in (*param.dtypes, "variant")
        return hint if hint and fits else DType(b.dtype_among(param.dtypes))
    if kind == "shape":
        return hint if isinstance(hint, Seq) or hint == Const(None) else lift(b.shape)
    if kind == "func":
        return functions.function(b, param.name)
    if kind == "string":
        word = given[0].decode(errors="replace") if given and isinstance(given[0], bytes) else pick(["", "a"])
        return Const(pick(param.choices) if param.choices and word not in param.choices else word)
    if kind == "int":
        number = int(dtypes.coerce(given[0], "int64")) if given else pick([0, 1, 1, 2, b.size])  # type: ignore[arg-type]
        return Const(number if param.minimum is None or "list" in param.kind else max(number, param.minimum))
    if kind == "float":
        return Const(dtypes.coerce(given[0], "float32") if given else pick([0.5, 1.0, 0.0, 2.0]))
    if kind == "tensor":
        return b.call("tf.make_tensor_proto", b.data(form="numpy"))
    return Const(pick([False, True]))


def _handle_from_the_package(param: Param, b: CallBuilder) -> Value | None:
    """A handle from another op of the same package, most likely from one whose name is like the target's."""
    makers = [one for one in b.target.makers if param.dtypes[0] in one.outputs]
    if not makers or not chance(b.rng, WEIGHTS.handle_of_the_package):
        return None
    own = b.target.op or ""
    likeness = [SequenceMatcher(None, own, one.op or "").find_longest_match().size ** 2 + 1 for one in makers]
    maker = b.rng.choices(makers, likeness)[0]
    inner = CallBuilder(maker, b.rng, b.first + len(b.calls))
    inner.dtype, inner.size = b.dtype, b.size
    made = Call(maker.name, tuple(arguments(maker.params, inner)))
    b.calls += [*inner.calls, made]
    return Ref(b.first + len(b.calls) - 1, maker.outputs.index(param.dtypes[0]) if maker.outputs[1:] else None)


def _input(param: Param, b: CallBuilder, hint: Value | None) -> Value:
    if param.dtypes[0] in dtypes.HANDLES or (param.ref and param.dtypes == ("string",)):
        return _handle_from_the_package(param, b) or producer(handles.HANDLES, f"{b.target.op}:{param.name}")(b)
    if isinstance(hint, Ref):
        return hint
    dtype, form = b.dtype_among(param.dtypes, param.group), "ref" if param.ref else "tensor"
    if isinstance(hint, Const | Seq | Tensor):
        return as_tensor(hint, dtype, form)
    # An input of one fixed type, other than float, is most often a setting and not the data.
    setting = not param.group and dtype != "float32" and b.rng.random() < WEIGHTS.scalar_setting
    return b.data(
        [] if setting else None if b.rng.random() < WEIGHTS.usual_shape else [b.size] * b.rng.randrange(4), dtype, form
    )


def _python_value(param: Param, b: CallBuilder) -> Value:
    about, default, pick = param.about.lower(), param.default, b.rng.choice
    if (
        param.choices
        and (not isinstance(default, Const) or isinstance(default.value, str))
        and b.rng.random() < WEIGHTS.documented_choice
    ):
        return Const(pick(param.choices))
    if isinstance(default, Const) and isinstance(default.value, bool):
        return Const(not default.value)
    if default is not None:
        return default
    for pattern, make in (
        ("sparsetensor", objects.sparse_tensor),
        ("raggedtensor", objects.ragged_tensor),
        (r"^\W*(a |an |optional |python )*bool", lambda _: Const(pick([True, False]))),
        (r"^\W*(a |an |optional |python |positive )*int", lambda _: Const(pick([1, 2]))),
        (r"^\W*(a |an |optional |python |positive )*float", lambda _: Const(0.5)),
        ("callable|function", lambda _: functions.function(b, param.name)),
        ("list of", lambda _: lift(pick([[b.data()] * 2, b.shape]))),
    ):
        if re.search(pattern, about) and b.rng.random() < WEIGHTS.follow_documentation:
            return make(b)
    named = [name for name in dtypes.DATA if re.search(rf"\b{name}\b", about)]
    options = [b.data(dtype=b.dtype_among(named, " ".join(named)))] * 6 + [b.data([]), lift(1), lift(b.shape)]
    return pick(options)


def guess_value(param: Param, b: CallBuilder, hint: Value | None = None) -> Value:
    """A likely value for one parameter. `hint` is what a similar target accepts under the same name."""
    is_handle = param.kind == "input" and param.dtypes[0] in dtypes.HANDLES
    rule = None if is_handle else prior(b.target.name, b.target.kind, param.name)
    if hint is None and rule and not param.choices and b.rng.random() < WEIGHTS.use_prior:
        hint = lift(rule(b))
    if param.kind == "any":
        value = hint or _python_value(param, b)
        return functions.function(b, param.name) if isinstance(value, Function) else value
    if param.kind != "input":
        return _attribute(
            param.kind, param, b, hint or (param.default if b.rng.random() < WEIGHTS.default_attribute else None)
        )
    if not param.count:
        return _input(param, b, hint)
    if isinstance(hint, Seq) and hint.items and isinstance(hint.items[0], Tensor | Seq):
        hint = hint.items[0]
    captured = (
        re.search(r"other_arg|_args$|captured|arguments$", param.name) and b.rng.random() < WEIGHTS.nothing_captured
    )
    return Seq(tuple(_input(param, b, hint) for _ in range(0 if captured else b.count(param.count, param.minimum))))


def arguments(params: Sequence[Param], b: CallBuilder, donor: Call | None = None) -> list[Argument]:
    """Likely values for the required parameters, and now and then for others."""
    args: list[Argument] = []
    for param in params:
        hint = donor.get(param.name) if donor and b.rng.random() < WEIGHTS.donor_argument else None
        if hint and any(isinstance(part, Ref) for part in walk(hint)):
            hint = None
        if param.name == "shared_name" and (shared := handles.staged(b)):
            args.append((param.name, shared))
        elif (
            param.required
            or hint
            or is_needed(b.target.name, param.name)
            or chance(b.rng, WEIGHTS.optional_dtype if "type" in param.kind else WEIGHTS.optional_parameter)
        ):
            value = guess_value(param, b, hint)
            spread = value.items if param.positional and isinstance(value, Seq) else [value]
            args += [("" if param.positional else param.name, item) for item in spread]
    return args


def _layer_use(b: CallBuilder, layer: Ref) -> Call:
    """The call that applies a layer, or another callable object, to some data."""
    first, *others = b.target.inputs or [Param("inputs", "any")]
    b.dtype = "int32" if re.search("Embedding|Encoding|Integer|Hash", b.target.name) else b.dtype
    data = b.rng.choice([b.data()] * 4 + [guess_value(first, b), b.data([*b.shape[1:], 3])])
    data = guess_value(first, b) if first.name == "shape" else data
    args = arguments([param for param in others if param.required and not param.positional], b)
    return Call("call", (("self", layer), ("", data), *args))


def guess(target: Target, rng: Random, donors: Sequence[Call] = ()) -> Case:
    """A call that may well be valid, with the calls that make its handles and the step that makes it run."""
    b = CallBuilder(target, rng)
    donor = rng.choice(donors) if donors and rng.random() < WEIGHTS.use_donor else None
    writer = objects.summary_writer(b) if _NEEDS_A_WRITER.match(target.name) else None
    args = [("self", producer(objects.OWNERS, target.name)(b))] if target.kind == "method" else []
    source = objects.python_dataset(b) if target.makes == "transformation" else None
    args += arguments(target.params, b, donor)
    b.calls.append(Call(target.name, tuple(args), void=target.kind == "op" and not target.outputs))
    made = Ref(len(b.calls) - 1)
    if target.kind == "layer" or target.makes == "callable":
        b.calls.append(_layer_use(b, made))
    elif target.makes == "transformation":
        b.call("iterate", self=b.call("call", source, self=made))
    elif target.makes or (returns_dataset(b.calls[-1]) and target.outputs in (("variant",), ())):
        b.calls.append(Call("iterate", (("self", made),)))
    elif writer:
        b.calls.append(Call("as_default", (("self", made), ("writer", writer)), void=True))
    return Case(tuple(b.calls), RunConfig(mode=target.modes[0]))
