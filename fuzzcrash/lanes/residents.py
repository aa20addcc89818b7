"""The states of the targets that a lane has had, kept as objects. Unpacking one takes as long as a hundred calls."""

from fuzzcrash.generate.target_state import Packed, TargetState
from fuzzcrash.lanes.slice import Slice

_ROOM = 1 << 20
"""In packed bytes, each of which is about thirty as objects."""


class Residents:
    def __init__(self) -> None:
        self._states: dict[str, tuple[Packed, TargetState]] = {}
        self._size = 0

    def take(self, work: Slice) -> TargetState | None:
        """The state of a slice's target, unless another lane or a comparison has changed it since."""
        if work.target.name not in self._states:
            return None
        packed, known = self._states.pop(work.target.name)
        self._size -= len(packed.data)
        is_same = (packed.data, packed.new_seeds) == (work.known.data, work.known.new_seeds)
        return known if is_same else None

    def keep(self, work: Slice, packed: Packed, known: TargetState) -> None:
        """Keep a state if there is room. Targets come in turn, so one that made way would be gone before its next.

        A counted slice keeps none, because its cases must not depend on the lane that gets it.
        """
        if work.seconds is not None and self._size + len(packed.data) <= _ROOM:
            known.new_seeds.clear()
            self._states[work.target.name] = packed, known
            self._size += len(packed.data)
