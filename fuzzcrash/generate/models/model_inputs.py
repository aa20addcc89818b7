"""Guess a model's inputs from the ops that take them, and fit any case to what a server would pass to the model.

An *open* size is one that the model declares as None, such as that of the batch.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from random import Random

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Call, Case, Const, Seq, Tensor, lift, tensor
from fuzzcrash.case.safe_strings import defuse
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.formats.file_formats import Field
from fuzzcrash.generate.models.model_strings import SIDES, Writer, wanted_shape
from fuzzcrash.generate.producers.builder import CallBuilder
from fuzzcrash.generate.valid.guess import as_tensor
from fuzzcrash.generate.valid.priors import prior
from fuzzcrash.generate.weights import WEIGHTS, chance
from fuzzcrash.sandbox.models.model import Entry, Input, Part, Role, fits

_MOST_ELEMENTS, _LARGEST_BATCH = 1 << 20, 4
_SMALL = 16


def fitted(value: Tensor, declared: Input) -> Tensor:
    """The tensor in the input's dtype, and with each size that the input's declared shape fixes."""
    shape: Sequence[int] = value.shape
    if declared.shape is not None:
        given = [*shape, *[1] * len(declared.shape)]
        shape = [size if fixed is None else fixed for fixed, size in zip(declared.shape, given, strict=False)]
    return value.change(declared.dtype, shape, form="tensor")


def _is_parsable(sizes: Sequence[int]) -> bool:
    """Whether a server can parse the shape: no product of its first sizes may overflow, even before a zero."""
    return max(itertools.accumulate(sizes, operator.mul), default=1) < 2**63


def _can_be_sent(value: Tensor, declared: Input) -> bool:
    is_small = value.size <= max(_MOST_ELEMENTS, _LARGEST_BATCH * math.prod(filter(None, declared.shape or ())))
    return is_small and _is_parsable(value.shape)


def conformed(case: Case, entry: Entry, parent: Case, any_shape: bool = False) -> Case:
    """The case with each changed input fitted to the signature. One that cannot fit keeps its value in `parent`.

    An input may leave its declared shape only with `any_shape`, or if it was outside that shape in `parent` already.
    """
    args = []
    for declared in entry.inputs:
        old, new = parent.calls[0].get(declared.name), case.calls[case.main].get(declared.name)
        is_free = any_shape or (isinstance(old, Tensor) and not fits(old.shape, declared.shape))
        wanted = declared._replace(shape=None) if is_free and not entry.checks_shapes else declared
        value = fitted(new, wanted) if new is not old and isinstance(new, Tensor) else None
        args.append((declared.name, value if value and _can_be_sent(value, declared) else old or Const(None)))
    return Case((Call(entry.api, tuple(args)),))


def outside(case: Case, entry: Entry) -> list[Input]:
    """The inputs that are outside their declared shapes in this case."""
    given = ((one, case.calls[case.main].get(one.name)) for one in entry.inputs)
    return [one for one, value in given if isinstance(value, Tensor) and not fits(value.shape, one.shape)]


def misfit(case: Case, entry: Entry) -> str:
    """The name of an input that would be refused before it reached the model, or ""."""
    given = dict(case.calls[case.main].args)
    for declared in entry.inputs:
        value = given.pop(declared.name, None)
        if not (isinstance(value, Tensor) and (value.form, value.dtype) == ("tensor", declared.dtype)):
            return declared.name
        if (entry.checks_shapes and not fits(value.shape, declared.shape)) or not _is_parsable(value.shape):
            return declared.name
    return next(iter(given), "")


def empty_inputs(case: Case, entry: Entry) -> set[str]:
    """The names of the inputs that hold no element, though their declared shapes have room for some."""
    given = ((one, case.calls[case.main].get(one.name)) for one in entry.inputs if 0 not in (one.shape or ()))
    return {one.name for one, value in given if isinstance(value, Tensor) and not value.size}


def _suggestions(declared: Input, b: CallBuilder) -> Iterator[Tensor]:
    """Yield likely values for an input: from the name of each op argument that it feeds, then from its own name."""
    for op, argument in [*((use.op, use.argument) for use in declared.uses), ("sparse", declared.key)]:
        if (rule := prior(op, "op", argument)) and isinstance(value := lift(rule(b)), Const | Seq | Tensor):
            yield as_tensor(value, declared.dtype)


def _guess_shape(declared: Input, size: int, rng: Random) -> list[int]:
    """A shape for the input. Most open sizes become `size`, so that most checks that two sizes agree pass."""
    wanted, fixed = wanted_shape(declared.uses), declared.shape
    if fixed is None:
        return [size if one < 0 else one for one in wanted] if wanted else [size] * rng.randrange(5)
    side = rng.choice([size, *SIDES]) if len(fixed) > 2 else size
    shape = [(side if axis else size) if one is None else one for axis, one in enumerate(fixed)]
    if len(fixed) > 3 and fixed[-1] is None:
        shape[-1] = rng.choice((3, 1))
    if wanted and None in fixed and rng.getrandbits(1):
        last = max(axis for axis, one in enumerate(fixed) if one is None)
        whole = math.prod(size if one < 0 else one for one in wanted)
        shape[last] = max(whole // max(math.prod(shape[:last] + shape[last + 1 :]), 1), 1)
    return shape


def _partition(declared: Input, size: int) -> Tensor | None:
    """Row splits that end at `size`, if the input is used as row splits and has a fixed length. Otherwise None."""
    is_splits = any("splits" in use.argument or "partition" in use.argument for use in declared.uses)
    if is_splits and declared.shape and len(declared.shape) == 1 and (length := declared.shape[0]):
        return tensor(declared.dtype, [length], [size * at // max(length - 1, 1) for at in range(length)])
    return None


def _structure(part: Part, dtype: str, size: int) -> Tensor:
    """The indices, the shape or the row splits for `size` values, one in each row."""
    whole = [size if one is None else one for one in part.shape or (None, None)]
    if part.role is Role.DENSE_SHAPE:
        return tensor(dtype, [len(whole)], whole)
    if part.role is Role.ROW_SPLITS:
        return tensor(dtype, [size + 1], range(size + 1))
    rows = [[row % max(whole[0], 1), *[0] * (len(whole) - 1)] for row in range(size)]
    return tensor(dtype, [size, len(whole)], itertools.chain(*rows))


def guess_input(declared: Input, target: Target, size: int, rng: Random, field: Field = int) -> Tensor:
    """A likely value for one input. `size` stands for each open size, and `field` may corrupt a string's header."""
    if declared.part and declared.part.role is not Role.VALUES:
        return fitted(_structure(declared.part, declared.dtype, size), declared)
    shape, b = _guess_shape(declared, size, rng), CallBuilder(target, rng)
    if declared.dtype == "string":
        writer = Writer(rng, size, field)
        return tensor("string", shape, [defuse(writer.content(declared.uses)) for _ in range(rng.choice((1, 1, 2)))])
    # The last size of sparse indices, or of a shape, is the rank of what they describe.
    b.size, b.dtype, b.rank = size, declared.dtype, min(shape[-1], 6) if shape else 0
    plain = b.data(shape)
    steers = declared.dtype in dtypes.INTEGERS or (declared.dtype in dtypes.FLOATS and plain.size <= _SMALL)
    options = list(_suggestions(declared, b)) if steers and chance(rng, WEIGHTS.follow_the_graph) else []
    if not options:
        return plain
    alike = [one for one in options if len(one.shape) == len(shape) or declared.shape is None]
    suggested = _partition(declared, size) or rng.choice(alike or options)
    return fitted(suggested if suggested in alike else suggested.change(shape=shape), declared)


def guess_size(entry: Entry, rng: Random) -> int:
    """A value for the open sizes: a small number, or a first size that another input fixes."""
    shapes = [one.part.shape if one.part else one.shape for one in entry.inputs]
    fixed = [size for shape in shapes for size in (shape or ())[:1] if size and size <= _SMALL]
    return rng.choice([1, 2, 2, 3, *fixed])


def guess(target: Target, rng: Random, given: Case | None = None) -> Case:
    """A call that may well be valid. It keeps the inputs that an example gives."""
    assert target.entry
    size, known = guess_size(target.entry, rng), dict(given.calls[0].args) if given else {}
    args = [(one.name, known.get(one.name) or guess_input(one, target, size, rng)) for one in target.entry.inputs]
    return Case((Call(target.name, tuple(args)),))
