"""Draw from Hypothesis outside a test, and keep a pool of drawn edge cases.

A draw costs more than a call, so each is used many times, in many arguments of many targets. A pool is named by a key,
which seeds its draws. The schedule changes the key every few hundred slices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from fuzzcrash.files import cache_folder
from fuzzcrash.generate.mutate.edges import EdgeCase

T = TypeVar("T")


def keep_files_in_cache() -> None:
    """Keep `.hypothesis/` out of the user's folder. This holds for the whole process, which must be our own."""
    set_hypothesis_home_dir(cache_folder() / "hypothesis")


def draw(strategy: st.SearchStrategy[T], count: int, key: str) -> list[T]:
    """Up to `count` values. The same key gives the same ones."""
    values: list[T] = []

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
        values.append(value)

    collect()
    return values


@functools.lru_cache(maxsize=256)
def drawn(edge: EdgeCase[T], key: str) -> Sequence[Callable[..., T]]:
    """The draws of one edge case in the pool that `key` names."""
    return draw(edge.strategy, edge.draws, f"{key} {edge.__name__}")
