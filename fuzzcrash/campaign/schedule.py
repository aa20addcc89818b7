"""Which target gets the next slice, and in which mode. One pass goes over everything, then time follows progress."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from fuzzcrash.case.model import Case, Mode
from fuzzcrash.case.sides import SIDES
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.catalog.skips import runs_on
from fuzzcrash.catalog.targets import Target
from fuzzcrash.compare.preconditions import is_comparable
from fuzzcrash.generate.seeds import Corpus, Donors
from fuzzcrash.lanes.slice import ChildConfig, Slice, SliceResult
from fuzzcrash.native.coverage import NO_TARGET
from fuzzcrash.store.campaign_state import SETTLED, Progress, Standing

MODE_SHARES = {Mode.EAGER: 0.70, Mode.GRAPH: 0.12, Mode.XLA: 0.12, Mode.SESSION: 0.06}
# oneDNN and guard pages are fixed for the life of a child, so each setting stays for a few slices.
_CONFIGS = (
    ChildConfig(guard="overflow"),
    ChildConfig(direct=False),
    ChildConfig(onednn=False, guard="overflow"),
    ChildConfig(),
    ChildConfig(guard="overflow", direct=False),
    ChildConfig(onednn=False),
    ChildConfig(guard="underflow"),
    ChildConfig(),
)
_SLICES_OF_A_CONFIG = 4
_SLICES_OF_A_POOL = 400
_SLICE_SECONDS, _SHORTEST_SLICE = 0.3, 0.02
# A long campaign has longer slices, as long as each target still gets this many.
_LONGEST_SLICE, _SLICES_OF_A_TARGET = 2.0, 12
_FIRST_PASS = 0.5
_SLICE_COST = 1200
_COST_OF_A_SECOND = 4000
_WORTH_OF_A_FINDING = 25


@dataclass(frozen=True)
class Plan:
    seed: int
    modes: tuple[Mode, ...]
    lanes: int
    seconds: float | None
    calls: int | None
    isolate: bool
    guards: bool
    sides: tuple[str, ...] = ()
    comparing: float = 0.0
    """The time for all sides together, where that for all modes together is 1."""
    devices: tuple[str, ...] = ("cpu",)
    feedback: str = "errors"


def _worth(target: Target) -> float:
    """Most of the Python API only passes its arguments on to an op."""
    return 1.0 if target.kind == "op" else 0.25


class Schedule:
    """Stride scheduling: on each device, each target has a clock that runs slower the more it has lately yielded."""

    def __init__(
        self,
        targets: Sequence[Target],
        corpus: Corpus,
        catalog: Catalog,
        plan: Plan,
        standing: Standing | None = None,
        stored: dict[str, Progress] | None = None,
    ) -> None:
        self.targets = {target.name: target for target in targets}
        self.progress = {name: (stored or {}).get(name) or Progress() for name in self.targets}
        for name, progress in self.progress.items():
            progress.known = progress.known._replace(valid=tuple(corpus.get(name, ())))
        self.numbers = {name: min(number, NO_TARGET) for number, name in enumerate(self.targets, 1)}
        """What stands for each target in the record of coverage."""
        self.changed: set[str] = set()
        """The targets whose progress is not saved yet."""
        self._standing = standing or Standing()
        self._shares = {(mode, ""): MODE_SHARES[mode] for mode in plan.modes}
        # A side that compiles each case needs more time to try as many.
        weights = {side: 3 if SIDES[side].converts else 1 for side in plan.sides}
        self._shares |= {(Mode.EAGER, side): plan.comparing * weights[side] / sum(weights.values()) for side in weights}
        self._valid: dict[str, Sequence[Case]] = dict(corpus)
        self._donors, self._docs, self._plan = Donors(catalog.targets), catalog.docs, plan
        self._comparable = {target.name for target in targets if is_comparable(target)}
        order = sorted(self.targets)
        Random(plan.seed).shuffle(order)
        # Ops go first: a short run should spend its time where the kernels are.
        order.sort(key=lambda name: self.targets[name].kind != "op")
        self._queues = {
            device: sorted(
                (self.progress[name].clocks.get(device, 0.0), position, name)
                for position, name in enumerate(order)
                if self._modes(self.targets[name], device)
            )
            for device in plan.devices
        }
        self._unvisited = sum(_worth(self.targets[n]) for q in self._queues.values() for at, _, n in q if not at)
        whole = (plan.seconds or float("inf")) * plan.lanes / max(len(targets), 1)
        self._stretch = max(1.0, min(_LONGEST_SLICE, whole / _SLICES_OF_A_TARGET) / _SLICE_SECONDS)

    def valid_calls(self, name: str) -> list[Case]:
        return list(self._valid.get(name, ())[:3])

    def has_work_for(self, device: str) -> bool:
        return bool(self._queues.get(device))

    def _modes(self, target: Target, device: str) -> list[Mode]:
        modes = [mode for mode in target.modes if mode in self._plan.modes and (mode, device) != (Mode.SESSION, "gpu")]
        return modes if runs_on(target, device) else []

    def _spent(self, device: str, way: tuple[Mode, str], more: float = 0.0) -> float:
        seconds, key = self._standing.seconds, f"{device} {way[0]} {way[1]}"
        seconds[key] = seconds.get(key, 0.0) + more
        return seconds[key]

    def _way(self, target: Target, progress: Progress, device: str) -> tuple[Mode, str]:
        """The mode, and the side if any, furthest behind its share. A valid call is first learnt where it is cheap."""
        ways, known = [(mode, "") for mode in self._modes(target, device)], progress.known
        sides = [side for side in self._plan.sides if side != "xla" or Mode.XLA in target.modes]
        sides = [side for side in sides if (side == "gpu") == (device == "gpu") or len(self._plan.devices) == 1]
        comparisons = [(Mode.EAGER, side) for side in sides if known.valid and target.name in self._comparable]
        if self._plan.comparing > 1 and comparisons and not progress.slices:
            ways = []  # Comparing is what the run is for, and it must not wait for a second pass.
        elif not known.proven and (not progress.slices or progress.slices % 4):
            return ways[0]
        return min(ways + comparisons, key=lambda way: self._spent(device, way) / self._shares[way])

    def _budget(self, target: Target, first: bool, calls_left: int | None) -> tuple[int, float | None]:
        """The calls and the seconds of a slice. Those of the first pass share what is left of its part of the run."""
        plan = self._plan
        if calls_left is not None and plan.calls is not None:
            fair_calls = max(1, int(plan.calls * _FIRST_PASS / len(self.targets)))
            return min(calls_left, _SLICE_COST // 4, fair_calls if first else calls_left), None
        if not first:
            return int(_SLICE_COST * self._stretch), _SLICE_SECONDS * self._stretch
        if plan.seconds is None:
            return _SLICE_COST, _SLICE_SECONDS
        left = _FIRST_PASS * plan.seconds * plan.lanes - sum(self._standing.seconds.values())
        fair = left * _worth(target) / self._unvisited
        self._unvisited -= _worth(target)
        return _SLICE_COST, max(_SHORTEST_SLICE, min(_SLICE_SECONDS, fair))

    def next(self, calls_left: int | None = None, device: str = "cpu") -> Slice:
        clock, position, name = self._queues[device][0]
        target, progress, plan, number = self.targets[name], self.progress[name], self._plan, self._standing.slices
        calls, seconds = self._budget(target, not clock, calls_left)
        mode, side = self._way(target, progress, device)
        # Both are charged now, so that the next lane to ask gets something else.
        progress.clocks[device] = clock + 1 / (_worth(target) * (1 + min(progress.rate / 10, 5)))
        heapq.heapreplace(self._queues[device], (progress.clocks[device], position, name))
        self._spent(device, (mode, side), seconds or _SLICE_SECONDS)
        # A counted slice starts a child anyway. A timed one saves that, and keeps its kernels cached, for longer.
        streak = number // (_SLICES_OF_A_CONFIG * (1 if seconds is None else 2 * plan.lanes))
        config = ChildConfig(direct=False, gpu=True) if device == "gpu" else _CONFIGS[streak % len(_CONFIGS)]
        self._standing.slices += 1
        # A GPU refuses dtypes that the CPU takes, so it must not unlearn the CPU's calls.
        teacher = next(one for one in plan.devices if self._modes(target, one))
        return Slice(
            target=target,
            known=progress.known,
            donors=[] if progress.known.proven else self._donors.of(target, self._valid),
            seed=f"{plan.seed} {name} {number}",
            pool=f"{plan.seed} {number // (_SLICES_OF_A_POOL * (1 if seconds is None else plan.lanes))}",
            mode=mode,
            learning=device == teacher and mode == self._modes(target, device)[0],
            side=side,
            config=config if plan.guards else config._replace(guard=""),
            cost=max(calls, _SLICE_COST) * (8 if plan.isolate else 1),
            calls=calls,
            seconds=seconds,
            isolate=plan.isolate,
            settled=frozenset(key for key, count in progress.sightings.items() if count >= SETTLED),
            unsettled=dict(progress.unsettled),
            doc="" if clock or progress.known.valid else self._docs[name],
            feedback=plan.feedback,
            owner=self.numbers[name],
        )

    def record(self, work: Slice, result: SliceResult, new_findings: int) -> None:
        name, timed = work.target.name, work.seconds is not None
        progress = self.progress[name]
        seconds = result.seconds if timed else result.cost / _COST_OF_A_SECOND
        device = "gpu" if work.config.gpu else "cpu"
        self._spent(device, (work.mode, work.side), seconds - (work.seconds or _SLICE_SECONDS))
        # What counts as a new finding depends on the folder, and counted runs must not.
        gain = result.progress + _WORTH_OF_A_FINDING * (new_findings if timed and work.feedback != "none" else 0)
        progress.rate = (progress.rate + gain / max(seconds, _SLICE_SECONDS)) / 2
        progress.slices += 1
        # Two lanes may have had the same target. The later result stands, unless it has learnt less.
        alone = work.known is progress.known
        if alone or (work.learning and not work.side and result.known.proven >= progress.known.proven):
            progress.known = result.known if alone else result.known.after(progress.known)
            self._valid[name] = result.known.valid
        progress.calls += result.calls
        progress.accepted += result.accepted
        progress.sightings |= dict.fromkeys(map(str, result.settled), SETTLED)
        for key, hits in result.hits.items():
            before = progress.unsettled.pop(str(key), 0)
            if progress.sightings.get(str(key), 0) < SETTLED:
                progress.unsettled[str(key)] = before + hits
        self.changed.add(name)
