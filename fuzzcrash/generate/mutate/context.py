"""What a mutation works with: the target, a source of cheap choices, and a source of drawn edge cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

from fuzzcrash.case import dtypes
from fuzzcrash.catalog.targets import Param, Target
from fuzzcrash.generate.formats.file_formats import content
from fuzzcrash.generate.mutate import edges, pool
from fuzzcrash.generate.mutate.edges import EdgeCase, Shape
from fuzzcrash.generate.weights import WEIGHTS, Weighted

T = TypeVar("T")
DrawEdge = Callable[[EdgeCase[Any]], Callable[..., Any]]


@dataclass(slots=True)
class MutationContext:
    """The state that mutations share. `draw` gives an edge case, which is what goes wrong, and `rng` chooses where."""

    target: Target
    rng: Random
    draw: DrawEdge
    constants: Sequence[int] = ()
    """The constants in those comparisons of the target's kernel that have only gone one way so far."""
    numbers: Sequence[int] = (1,)
    """The sizes and integers of the case. An index is most likely to be out of bounds next to one of them."""
    param: Param | None = None
    """The parameter whose value is being changed."""
    edges: int = 0
    """How many edge cases have been taken."""

    @staticmethod
    def on_pool(target: Target, rng: Random, key: str, constants: Sequence[int] = ()) -> "MutationContext":
        """A context for the search, which takes its edge cases from the pool that `key` names."""
        return MutationContext(target, rng, lambda edge: rng.choice(pool.drawn(edge, key)), constants)

    def chance(self, probability: float) -> bool:
        return self.rng.random() >= 1 - probability  # As `weights.chance`, which would cost a call more.

    def edge(self, kinds: Weighted[EdgeCase[T]]) -> Callable[..., T]:
        """Choose one of these edge cases by weight, and return it as a function that breaks a value."""
        self.edges += 1
        return self.draw(kinds.choose(self.rng))

    def integer(self, old: int = 0) -> int:
        if self.constants and self.chance(WEIGHTS.kernel_constant):
            return self.rng.choice(self.constants) + self.rng.choice((0, -1, 1))
        return self.edge(edges.INTEGERS)(old, self.rng.choice(self.numbers))

    def text(self, old: bytes) -> bytes:
        if self.chance(WEIGHTS.file_content):
            return content(self.target.name, self.rng, self.header_field)
        return self.edge(edges.STRINGS)(old, self.rng.randrange(len(old) + 1))

    def header_field(self, right: int) -> int:
        """The number to write into a file's header: usually the right one, and now and then an edge case."""
        return self.integer() if self.chance(WEIGHTS.lying_field) else right

    def scalar(self, old: dtypes.Scalar) -> dtypes.Scalar:
        if isinstance(old, bytes):
            return self.text(old)
        if isinstance(old, bool):
            return not old
        return self.integer(old) if isinstance(old, int) else self.edge(edges.FLOATS)()

    def dtype(self) -> str:
        return self.edge(edges.DTYPES)(self.param.dtypes if self.param else ())

    def shape(self) -> Shape:
        return self.edge(edges.WHOLE_SHAPES)(())
