"""A program as it grows. Each statement is run in eager mode as it is added, and stays only if it is accepted."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple, Protocol

from fuzzcrash.case import dtypes, programs
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Block, Call, Case, Local, Statement, Tensor, Type, Value, lift, tensor, walk
from fuzzcrash.generate.mutate.context import DrawEdge
from fuzzcrash.generate.programs.steering import Feature, Steering
from fuzzcrash.generate.programs.vocabulary import LARGEST_VALUE, Vocabulary
from fuzzcrash.generate.weights import WEIGHTS, chance

_LARGEST_NUMBER, _HIGHEST_RANK = 4096, 6
_NARROW = {"int8": (-128, 127), "uint8": (0, 255)}
"""Arithmetic on these wraps around, and is still exact."""


class Machine(Protocol):
    """Where the statements of a draft are run."""

    def begin(self) -> None:
        """Forget the results of the last draft."""

    def evaluate(self, statements: Sequence[Statement], so_far: Callable[[], Case]) -> programs.Values | None:
        """The tensors that some statements make, or None if one raises. `so_far` is for the report of a fault."""

    def is_defined(self, call: Call) -> bool:
        """Whether a call, with tensors for all its operands, has only one right answer."""


class Workshop(NamedTuple):
    """All that growing a program needs."""

    machine: Machine
    vocabulary: Vocabulary
    steering: Steering
    mode: Mode
    rng: Random
    draw: DrawEdge


@dataclass(slots=True)
class Held:
    """A tensor at hand."""

    local: Local
    value: Tensor
    is_dynamic: bool = False
    """Whether a compiler may not know its shape."""
    is_used: bool = False

    @property
    def type(self) -> Type:
        return Type(self.value.dtype, self.value.shape)


@dataclass
class Scope:
    """A block that is still growing."""

    params: list[int] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)

    def closed(self, result: object) -> Block:
        return Block(tuple(self.params), tuple(self.statements), lift(result))


class _Mark(NamedTuple):
    statements: int
    held: int
    used: list[bool]


def call_of(api: str, *positional: object, **named: object) -> Call:
    """A call whose arguments are values, tensors at hand, or plain Python values."""

    def value(argument: object) -> Value:
        if isinstance(argument, list):
            return lift(list(map(value, argument)))
        return argument.local if isinstance(argument, Held) else lift(argument)

    return Call(api, (*(("", value(one)) for one in positional), *((key, value(one)) for key, one in named.items())))


def _is_tame(value: Tensor) -> bool:
    """Whether a tensor is small, and has no number that is large, infinite or NaN."""
    is_small = value.size <= LARGEST_VALUE and len(value.shape) <= _HIGHEST_RANK
    return is_small and (value.dtype == "string" or all(abs(item) <= _LARGEST_NUMBER for item in value.values))  # type: ignore[arg-type]


def small_numbers(rng: Random, dtype: str, shape: Sequence[int], uniform: bool = False) -> Tensor:
    """A tensor of numbers on which most arithmetic is exact. A `uniform` one is often an identity, such as all ones."""
    if uniform:
        return tensor(dtype, shape, [rng.choice([0, 0, 1, 1, 1, -1, 2, 0.5, 3])])
    # One draw seeds them all, so that Hypothesis need not draw each.
    own, count = Random(rng.getrandbits(16)), min(math.prod(shape), 23)
    low, high = (0, 1) if dtype == "bool" else own.choice([(-3, 4), (-3, 4), (1, 5), (0, 2), (-9, 9)])
    if dtype in _NARROW and own.random() < WEIGHTS.wrapping_numbers:
        low, high = _NARROW[dtype]
    unit = own.choice([1, 1, 0.5]) if dtype in dtypes.FLOATS else 1
    numbers = [own.randint(low, high) * unit for _ in range(2 * count)]
    return tensor(dtype, shape, map(complex, numbers, numbers[count:]) if dtype in dtypes.COMPLEX else numbers[:count])


class Draft:
    def __init__(self, shop: Workshop, keeps_to_common_ops: bool = False) -> None:
        self.shop, self.rng, self.keeps_to_common_ops = shop, shop.rng, keeps_to_common_ops
        self.inputs: dict[int, Tensor] = {}
        self.data: set[int] = set()
        """The inputs that may as well have other values."""
        self.features: dict[int, Feature] = {}
        self.scopes = [Scope()]
        self.is_steered = True
        self.folds = False
        """Whether new operands are all constants, which an optimizer can fold."""
        self.padding = shop.rng.choice([1, 1, 1, 1, 2, 2, 3, 0])
        """How many rows each mask takes away. Operands must agree in that, for XLA sizes them by their bounds."""
        self.hidden_axes: dict[tuple[int, ...], int] = {}
        """For the shape of each result of a mask, the axis that it has hidden."""
        self.last_call: Call | None = None
        self._numbers = itertools.count()
        self._bound: dict[Local, Value] = {}
        """What each parameter stands for while its block grows."""
        self._values: dict[Local, Value] = {}
        self._dynamic: set[int] = set()
        shop.machine.begin()

    def chance(self, probability: float) -> bool:
        return chance(self.rng, probability)

    def number(self) -> int:
        return next(self._numbers)

    @property
    def is_at_the_top(self) -> bool:
        return len(self.scopes) == 1

    @property
    def held(self) -> list[Held]:
        return [one for scope in self.scopes for one in scope.held]

    def pick(self, suits: Callable[[Held], object] = lambda _: True) -> Held | None:
        """A tensor at hand, most often the latest, since optimizers rewrite chains."""
        options = [one for one in self.held if suits(one)]
        if not options:
            return None
        return options[-1] if self.chance(WEIGHTS.latest_operand) else self.rng.choice(options)

    def feed(self, value: Tensor, is_data: bool = True) -> Held:
        """A new input of the program. It is not at hand unless the caller puts it there."""
        local, value = Local(self.number()), value.change(form="tensor")
        self.inputs[local.number] = self._bound[local] = self._values[local] = value
        self.data.update([local.number] if is_data else [])
        return Held(local, value)

    def mark(self) -> _Mark:
        return _Mark(len(self.scopes[-1].statements), len(self.scopes[-1].held), [one.is_used for one in self.held])

    def go_back(self, mark: _Mark) -> None:
        """Take out all that the current block has gained since a mark."""
        if self.scopes[-1].statements[mark.statements :]:
            self.last_call = None
        del self.scopes[-1].statements[mark.statements :], self.scopes[-1].held[mark.held :]
        for one, was_used in zip(self.held, mark.used, strict=True):
            one.is_used = was_used

    def _so_far(self, statements: Sequence[Statement]) -> Case:
        """A case that runs these statements on the same tensors. It is a program only if they hold a block."""
        flat = [*(one for scope in self.scopes for one in scope.statements), *statements]
        fed = {local: value for local, value in self._values.items() if isinstance(value, Tensor)}
        params = dict(zip(fed, map(Local, self._numbers), strict=False))
        flat = [Statement(one.number, programs.substituted(one.call, {**self._bound, **params})) for one in flat]
        inputs = {params[local].number: value for local, value in fed.items()}
        case = programs.pruned(programs.program(inputs, flat, [Local(flat[-1].number)]))
        return programs.as_plain_calls(case, constants="tensor") or case

    def _first_dtype(self, call: Call) -> str:
        parts = (part for _, value in call.args if not isinstance(value, Block) for part in walk(value))
        known = (self._values.get(part) if isinstance(part, Local) else part for part in parts)
        return next((one.dtype for one in known if isinstance(one, Tensor) and one.shape), "")

    def _is_allowed(self, call: Call, feature: Feature) -> bool:
        is_known = call.api not in self.shop.vocabulary.excluded
        return is_known and (not self.is_steered or self.shop.steering.allows(feature, self.rng))

    def add_all(
        self, calls: Mapping[int, Call], detail: str = "", hides: bool = False, excuses: bool = False
    ) -> list[Held] | None:
        """Add calls under their numbers, if all are accepted. Returns the tensors of the last.

        `hides` says that the shape of that result depends on data. `excuses` allows an answer that is not defined.
        """
        dynamic, features = set(self._dynamic), {}
        for number, call in calls.items():
            used = [part.number for block in programs.blocks_in(call) for part in block.statements]
            is_dynamic = not dynamic.isdisjoint([*used, *(one.number for one in programs.operands(call))])
            dynamic.update([number] if is_dynamic or hides else [])
            features[number] = Feature(call.api, is_dynamic, detail, self._first_dtype(call))
            if not self._is_allowed(call, features[number]):
                return None
        statements = [Statement(number, call) for number, call in calls.items()]
        runnable = [Statement(number, programs.substituted(call, self._bound)) for number, call in calls.items()]
        values = self.shop.machine.evaluate(runnable, lambda: self._so_far(statements))
        if values is None:
            return None
        made = {local: value for local, value in values.items() if local.number in calls}
        has_nothing = any(not value.size for value in made.values()) and not self.chance(WEIGHTS.empty_result)
        if has_nothing or not all(map(_is_tame, made.values())):
            return None
        known = self._values | made
        if not (
            excuses or all(self.shop.machine.is_defined(programs.substituted(one, known)) for one in calls.values())
        ):
            return None
        self._values, self._dynamic = known, dynamic
        self.features |= features
        return self._keep(statements, made, hides)

    def _keep(self, statements: Sequence[Statement], made: programs.Values, hides: bool) -> list[Held]:
        scope, last = self.scopes[-1], statements[-1]
        used = {local for one in statements for local in programs.operands(one.call)}
        for held in self.held:
            held.is_used |= held.local in used
        for one in statements:
            types = tuple(Type(value.dtype, value.shape) for local, value in made.items() if local.number == one.number)
            scope.statements.append(Statement(one.number, one.call, types))
        results = [
            Held(local, value, last.number in self._dynamic)
            for local, value in made.items()
            if local.number == last.number
        ]
        # A scalar has no size to hide.
        if results and not (hides or any(one.value.shape for one in results)):
            self._dynamic.discard(last.number)
            results = [Held(one.local, one.value) for one in results]
        scope.held += results
        return results

    def add(self, call: Call, detail: str = "", hides: bool = False) -> Held | None:
        """Add a call that returns tensors, and give the first."""
        number = self.number()
        results = self.add_all({number: call}, detail, hides)
        if results and not programs.blocks_in(call):
            self.last_call = call
        return results[0] if results else None

    def aside(self, call: Call, hides: bool = False) -> Held | None:
        """Add a call whose result is only an argument of a later one, and so is not at hand."""
        count, last_call = len(self.scopes[-1].held), self.last_call
        result = self.add(call, hides=hides)
        del self.scopes[-1].held[count:]
        self.last_call = last_call
        return result

    def add_object(self, call: Call) -> Local | None:
        """Add a call that returns no tensor, such as one that makes a variable."""
        number = self.number()
        return None if self.add_all({number: call}) is None else Local(number)

    @contextlib.contextmanager
    def block(self, *arguments: Held | Local) -> Iterator[Scope]:
        """Grow a block whose parameters first have these values. Those that are tensors are at hand in it."""
        scope = Scope()
        for argument in arguments:
            param, given = Local(self.number()), argument.local if isinstance(argument, Held) else argument
            scope.params.append(param.number)
            self._bound[param] = self._bound.get(given, given)
            self._dynamic.update([param.number] if given.number in self._dynamic else [])
            if isinstance(argument, Held):
                self._values[param] = argument.value
                scope.held.append(Held(param, argument.value, argument.is_dynamic))
        self.scopes.append(scope)
        try:
            yield scope
        finally:
            for number in self.scopes.pop().params:
                del self._bound[Local(number)]
            self.last_call = None

    def program(self, side: str) -> Case | None:
        """The finished program. Its outputs are the results that nothing uses, and a few others."""
        top = self.scopes[0]
        results = [one for one in top.held if one.local.number not in self.inputs]
        outputs = [one.local for one in results if not one.is_used or self.chance(WEIGHTS.extra_output)]
        outputs = outputs or [one.local for one in results[-1:]]
        return programs.pruned(programs.program(self.inputs, top.statements, outputs, side)) if outputs else None
