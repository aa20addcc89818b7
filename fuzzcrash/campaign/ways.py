"""The ways to run a target: in a mode, to find crashes, or against a side. Each way has a share of the time."""

from collections.abc import Mapping
from typing import NamedTuple

from fuzzcrash.campaign.plan import Plan
from fuzzcrash.case.config import Device, Mode
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import SIDES
from fuzzcrash.catalog.targets import Target
from fuzzcrash.compare.judge import suits
from fuzzcrash.compare.preconditions import is_comparable
from fuzzcrash.generate.programs.grow import is_structural
from fuzzcrash.generate.programs.vocabulary import can_be_used
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.store.campaign_state import Progress, Standing

MODE_SHARES = {Mode.EAGER: 0.70, Mode.GRAPH: 0.12, Mode.XLA: 0.12, Mode.SESSION: 0.06}
_FEW_FINDINGS = 5


class Way(NamedTuple):
    mode: Mode
    side: str = ""
    """The side that the answers are compared with, if there is one."""
    programs: bool = False
    """Whether the side gets whole programs around the target, and not its single calls."""


def _key(device: Device, way: Way) -> str:
    return f"{device} {way.mode} {way.side}" + (" programs" if way.programs else "")


class Ways:
    """The account of the time and the findings of each way on each device."""

    def __init__(self, plan: Plan, standing: Standing, docs: Mapping[str, str]) -> None:
        self._plan, self._standing, self._docs = plan, standing, docs
        self._shares = {Way(mode): MODE_SHARES[mode] for mode in plan.modes}
        whole = sum(SIDES[side].share for side in plan.sides)
        self._shares |= {Way(Mode.EAGER, side): plan.comparing * SIDES[side].share / whole for side in plan.sides}
        whole = sum(SIDES[side].share for side in plan.program_sides) / min(plan.for_programs or 1, 1)
        self._shares |= {Way(Mode.EAGER, side, True): SIDES[side].share / whole for side in plan.program_sides}
        self._suited: dict[str, tuple[tuple[Case, ...], list[str]]] = {}
        """For each target, the valid calls that it last had, and the sides that suit them."""

    def modes(self, target: Target, device: Device) -> list[Mode]:
        """The modes of the plan in which a target runs on a device, simplest first."""
        usable = self._plan.hardware_of(device).modes if device in target.runs_on else ()
        return [mode for mode in target.modes if mode in self._plan.modes and mode in usable]

    def charge(self, device: Device, way: Way, seconds: float = 0.0) -> float:
        """Add to the time that a way has had, and return the sum."""
        spent, key = self._standing.seconds, _key(device, way)
        spent[key] = spent.get(key, 0.0) + seconds
        return spent[key]

    def credit(self, device: Device, way: Way, findings: int) -> None:
        yields, key = self._standing.yields, _key(device, way)
        yields[key] = yields.get(key, 0) + findings

    def _sides_that_suit(self, target: Target, valid: tuple[Case, ...]) -> list[str]:
        """The sides of the plan that suit a target. They are worked out again only when its valid calls change."""
        if target.name not in self._suited or self._suited[target.name][0] != valid:
            sides = self._plan.sides if is_comparable(target) else ()
            sides = tuple(side for side in sides if SIDES[side].mode in target.modes)
            self._suited[target.name] = valid, [s for s in sides if any(suits(s, one, self._docs) for one in valid)]
        return self._suited[target.name][1]

    def _comparisons(self, target: Target, progress: Progress, device: Device) -> list[Way]:
        """A side is left to the lanes of its own device, unless the plan has only one kind of lane."""
        sides = self._sides_that_suit(target, progress.known.valid) if self._plan.sides else []
        sides = [side for side in sides if side not in progress.hopeless]
        return [Way(Mode.EAGER, side) for side in sides if SIDES[side].device == device or len(self._plan.devices) == 1]

    def _programs(self, target: Target, progress: Progress, device: Device) -> list[Way]:
        if not (is_structural(target.name) or (progress.known.valid and can_be_used(target, is_comparable))):
            return []
        sides = [
            side for side in self._plan.program_sides if SIDES[side].device == device or len(self._plan.devices) == 1
        ]
        is_free = is_structural(target.name) or not self._plan.programs.always_hold_the_target
        return [Way(Mode.EAGER, side, True) for side in sides if is_free or SIDES[side].mode in target.modes]

    def choose(self, target: Target, progress: Progress, device: Device) -> Way:
        """The way that is furthest behind its share. A valid call is first learnt in the mode where that is cheap."""
        ways = [Way(mode) for mode in self.modes(target, device)]
        if self._plan.has_only_programs:
            return self._furthest_behind(self._programs(target, progress, device) or ways[:1], device)
        if self._plan.is_for_comparing and self._comparisons(target, progress, device):
            ways = ways if progress.slices else []  # Comparing must not wait for a second pass.
        elif not progress.known.proven and (not progress.slices or progress.slices % 4):
            return ways[0]
        ways += self._comparisons(target, progress, device) + self._programs(target, progress, device)
        return self._furthest_behind(ways, device)

    def _furthest_behind(self, ways: list[Way], device: Device) -> Way:
        return min(ways, key=lambda way: self.charge(device, way) / self._share(device, way))

    def _share(self, device: Device, way: Way) -> float:
        """A way's share of the time. That of a mode or of programs follows its findings for each second."""
        if way.side and not way.programs:
            return self._shares[way]
        seconds, yields = self._standing.seconds, self._standing.yields
        usual = (sum(yields.values()) + 1) / (sum(seconds.values()) + 1)
        # Until a way has had time for a few findings, it is taken to be as good as the others.
        ratio = (yields.get(_key(device, way), 0) + _FEW_FINDINGS) / (usual * self.charge(device, way) + _FEW_FINDINGS)
        return self._shares[way] * min(max(ratio, 1 / WEIGHTS.most_shift), WEIGHTS.most_shift)
