"""How much time and memory the search gives a call. Tight limits keep a huge size or a slow case from costing much."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.runner import Sandbox

_SEARCH_MEMORY, _SEARCH_TENSOR = 768 << 20, 4 << 20
_MODEL_TENSOR = 32 << 20
_SLOWER_THAN_USUAL = 10


class Caps(NamedTuple):
    """In bytes: all that a child may allocate, and its largest tensor."""

    memory: int
    tensor: int


class ChildLimits(Protocol):
    """The limits of one kind of target in one lane. A child is replaced when its caps change."""

    sandbox: Sandbox
    """Where the children come from."""

    def caps(self) -> Caps: ...

    def extra_seconds(self, pace: float | None) -> float:
        """The time that a call gets beyond that of its mode. `pace` is what an accepted one last took in this child."""

    def adapt(self, outcomes: Sequence[Outcome]) -> None:
        """Take note of how a batch has ended."""


class CallLimits:
    """The limits for an op or a function, which never change: its valid calls are all small."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    def caps(self) -> Caps:
        return Caps(min(self.sandbox.limits.memory, _SEARCH_MEMORY), _SEARCH_TENSOR)

    def extra_seconds(self, pace: float | None) -> float:
        return 0.0

    def adapt(self, outcomes: Sequence[Outcome]) -> None:
        pass


class SignatureLimits:
    """The limits for a model, which follow what its ordinary calls need. Each of its children loads it first."""

    def __init__(self, sandbox: Sandbox) -> None:
        assert sandbox.environment.model
        self.sandbox = sandbox.serving()
        self._weights, self._tensor = sandbox.environment.model.size, _MODEL_TENSOR

    def caps(self) -> Caps:
        return Caps(self.sandbox.limits.memory, self._tensor + self._weights)

    def extra_seconds(self, pace: float | None) -> float:
        # Only its own calls tell how slow a model is, and the first one also optimizes its graph.
        return math.inf if pace is None else _SLOWER_THAN_USUAL * pace

    def adapt(self, outcomes: Sequence[Outcome]) -> None:
        refused = sum(one.text.startswith("ResourceExhaustedError") for one in outcomes)
        needs_more = 2 * refused > len(outcomes) and not any(one.ending is Ending.RETURNED for one in outcomes)
        if needs_more and self._tensor < self.sandbox.limits.memory:
            self._tensor *= 4
