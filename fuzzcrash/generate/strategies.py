"""Hypothesis strategies for edge-case recipes, and the pool of draws that a round of slices takes from.

A draw costs as much as ten calls, so each one is used many times, by many targets and under many mutations.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from fuzzcrash.case.safe_strings import defuse
from fuzzcrash.files import cache_folder

T = TypeVar("T")

LIMITS = tuple(
    sign * 2**bits + offset for bits in (7, 8, 15, 16, 31, 32, 62, 63) for sign in (1, -1) for offset in (-1, 0, 1)
)
"""Where each integer type ends, and its neighbours."""
_WIDEST_LIMITS = (2**31 - 1, -(2**31), 2**31, 2**32, 2**63 - 1, -(2**63))
SPECIAL_FLOATS = (math.nan, math.inf, -math.inf, 0.0, -0.0, -1.0, 1e-45, 1e-20, 1e10, -1e10, 3e38, -3e38, 1e300)

sizes = st.sampled_from([1, 2, 0, 3, 1, 2, 4, 5, 8])
huge_sizes = st.one_of(st.integers(31, 62).map(lambda bits: 2**bits), st.sampled_from([2**31 - 1, 2**63 - 1]))
small_shapes = st.integers(0, 5).flatmap(lambda rank: st.lists(sizes, min_size=rank, max_size=rank))
# A zero makes the tensor free to build, however large its other dimensions are.
empty_but_huge_shapes = st.lists(huge_sizes | sizes, min_size=1, max_size=4).flatmap(lambda s: st.permutations([0, *s]))
very_high_ranks = st.sampled_from([6, 7, 8, 9, 10, 16, 33, 65, 253, 254]).map(lambda rank: [1] * rank)

small_integers = st.integers(-3, 9)
edge_integers = st.one_of(
    st.sampled_from(LIMITS),
    st.integers(8, 62).map(lambda bits: 2**bits),
    st.integers(8, 62).map(lambda bits: -(2**bits)),
    st.integers(-(2**31), 2**31),
    st.integers(-300, 300),
    st.sampled_from([2**64, 10**30]),
)
permutations = st.integers(0, 5).flatmap(lambda rank: st.permutations(range(rank)))
integer_lists = st.one_of(st.lists(small_integers, max_size=5), st.lists(small_integers | edge_integers, max_size=5))
edge_floats = st.one_of(st.sampled_from(SPECIAL_FLOATS), st.floats(width=32), st.floats(-200, 200, width=16))
odd_strings = st.one_of(
    st.binary(max_size=12),
    st.text(max_size=6).map(str.encode),
    st.text("0123456789 ,:-", max_size=10).map(str.encode),
    st.text("ab%{}()[]*+?\\^$|,->", max_size=8).map(str.encode),
    st.sampled_from([b"", b"\x00", b"\xff\xfe", b"a" * 300]),
).map(defuse)


@dataclass(frozen=True)
class Pool:
    shapes: list[list[int]]
    integers: list[int]
    integer_lists: list[list[int]]
    floats: list[float]
    strings: list[bytes]

    def with_bounds(self, bounds: Sequence[int], rng: Random) -> "Pool":
        """The pool with a third of its integers at or beside these."""
        near = [bound + step for bound in bounds for step in (-1, 0, 1)]
        return replace(self, integers=self.integers + rng.choices(near, k=len(self.integers) // 2 if near else 0))


def draw(strategy: st.SearchStrategy[T], count: int, key: str) -> list[T]:
    """Up to `count` values. The same key gives the same ones."""
    set_hypothesis_home_dir(cache_folder() / "hypothesis")
    drawn: list[T] = []

    @seed(key)
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @given(strategy)
    def collect(value: T) -> None:
        drawn.append(value)

    collect()
    return drawn


@functools.lru_cache(maxsize=8)
def pool(key: str) -> Pool:
    return Pool(
        shapes=draw(small_shapes, 100, key) * 3 + draw(empty_but_huge_shapes, 30, key) + draw(very_high_ranks, 10, key),
        integers=[*_WIDEST_LIMITS * 3, *draw(edge_integers, 120, key)],
        integer_lists=draw(integer_lists, 60, key) + draw(permutations, 15, key),
        floats=[*SPECIAL_FLOATS, *draw(edge_floats, 40, key)],
        strings=draw(odd_strings, 60, key),
    )
