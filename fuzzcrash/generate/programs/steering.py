"""What the search of programs has learnt of one side: what it refuses, what it gets wrong, and what it rewrites."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from random import Random
from typing import NamedTuple

from fuzzcrash.generate.weights import WEIGHTS

_BENEFIT_OF_THE_DOUBT = 0.2
_WEIGHT_OF_A_FAULT = 6
"""A fault costs far more than a refusal, because its program is minimized before it is known to be a repeat."""
_MOST_PROMISING = 60


class Feature(NamedTuple):
    """A rough kind of statement. Those of one kind tend to fare alike on a side."""

    api: str
    is_dynamic: bool = False
    """Whether the shape of an operand is hidden from the compiler."""
    detail: str = ""
    dtype: str = ""
    """That of the first operand that is no scalar. A side often refuses an op in some dtypes only."""

    @property
    def in_any_dtype(self) -> "Feature":
        return self._replace(dtype="")


def _in_both_forms(features: Iterable[Feature]) -> set[Feature]:
    return {form for one in features for form in (one, one.in_any_dtype)}


class Steering:
    def __init__(self) -> None:
        self._good, self._refused, self._faults = Counter[Feature](), Counter[Feature](), Counter[Feature]()
        self._turns = Counter[str]()
        self._rewrites: set[str] = set()
        self.promising: deque[str] = deque(maxlen=_MOST_PROMISING)
        """The APIs whose calls have lately been rewritten in a new way."""

    def allows(self, feature: Feature, rng: Random) -> bool:
        """A kind of statement becomes rare in proportion to its failures, and never impossible."""
        general = feature.in_any_dtype
        tried = feature if self._good[feature] or self._refused[feature] else general
        share = self._share(tried, self._refused[tried]) * self._share(general, self._faults[general])
        return share == 1 or not WEIGHTS.steering_of_programs or rng.random() < share

    def _share(self, feature: Feature, failures: int) -> float:
        good = self._good[feature] + _BENEFIT_OF_THE_DOUBT
        return good / (good + failures)

    def least_tried(self, names: Sequence[str], rng: Random) -> str:
        """Of a few random APIs, the one around which the fewest programs have been grown."""
        name = min(rng.choices(names, k=WEIGHTS.rivals_for_a_program), key=self._turns.__getitem__)
        self._turns[name] += 1
        return name

    def note_agreement(self, features: Iterable[Feature]) -> None:
        self._good.update(_in_both_forms(features))

    def note_refusal(self, features: Iterable[Feature]) -> None:
        self._refused.update(_in_both_forms(features))

    def note_fault(self, features: Iterable[Feature]) -> None:
        self._faults.update({one.in_any_dtype: _WEIGHT_OF_A_FAULT for one in features})

    def note_rewrite(self, rewrite: str, feature: Feature) -> bool:
        """Take note of what the optimizer has made of a statement. Returns whether that is new."""
        is_new = rewrite not in self._rewrites
        self._rewrites.add(rewrite)
        if is_new and WEIGHTS.rewrites_guide_programs:
            self.promising.append(feature.api)
        return is_new
