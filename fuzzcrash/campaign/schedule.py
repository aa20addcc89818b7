"""Which target gets the next slice, and in which mode. One pass goes over everything, then time follows progress."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from fuzzcrash.case.model import Case, Mode
from fuzzcrash.case.sides import SIDES
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.catalog.skips import runs_on
from fuzzcrash.catalog.targets import Target
from fuzzcrash.compare.preconditions import is_comparable
from fuzzcrash.compare.side_cases import suits
from fuzzcrash.generate.valid.seeds import Corpus, Donors
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.lanes.slice import CONFIGS_OF_A_MODEL, ChildConfig, Slice, SliceResult
from fuzzcrash.native.coverage import NO_TARGET
from fuzzcrash.store.campaign_state import SETTLED, Progress, Standing
from fuzzcrash.triage.finding.identity import CrashKey

MODE_SHARES = {Mode.EAGER: 0.70, Mode.GRAPH: 0.12, Mode.XLA: 0.12, Mode.SESSION: 0.06}
# In its simplest mode, a target takes these in turn. In another, one stays for a few slices, to spare children.
_CONFIGS = (
    ChildConfig(onednn=False, guard="exact"),
    ChildConfig(),
    ChildConfig(onednn=False, guard="exact"),
    ChildConfig(guard="underflow"),
    ChildConfig(guard="overflow", direct=False, threaded=True),
    ChildConfig(guard="exact", direct=False),
    ChildConfig(onednn=False),
    ChildConfig(direct=False),
)
_CONFIGS_OF_THE_DRY_DRIVER = (
    ChildConfig(gpu=True, guard="exact"),
    ChildConfig(gpu=True),
    ChildConfig(gpu=True, guard="exact"),
    ChildConfig(gpu=True, guard="overflow", direct=False),
)
# CUDA is slow to start, so a real GPU keeps each of these for many slices.
_CONFIGS_OF_A_GPU = (
    ChildConfig(gpu=True),
    ChildConfig(gpu=True, unpooled=True),
    ChildConfig(gpu=True),
    ChildConfig(gpu=True, direct=False),
)
_SLICES_OF_A_CONFIG, _STREAKS_OF_A_GPU = 4, 32
_SLICES_OF_A_POOL = 1000
_SLICE_SECONDS, _SHORTEST_SLICE = 0.3, 0.02
# A long campaign has longer slices, as long as each target still gets this many.
_LONGEST_SLICE, _SLICES_OF_A_TARGET = 2.0, 12
_FIRST_PASS = 0.5
_SLICE_COST = 1200
_COST_OF_A_SECOND = 4000
_WORTH_OF_A_FINDING, _FEW_FINDINGS = 25, 5
_HITS_AFTER_A_LONG_CONFIRMATION = 4
_UNTRIED_OF_A_SLICE, _UNSEEN_OF_A_SLICE = 300, 500
Way = tuple[Mode, str]
"""A mode, and the side that it is compared with if there is one."""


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
    dry: bool = False
    """The GPU is the dry driver."""
    unpools: bool = False
    """Its GPUs may do without a pool of memory."""

    @property
    def is_for_comparing(self) -> bool:
        return self.comparing > 1


def _worth(target: Target, plan: Plan) -> float:
    """Most of the Python API only passes its arguments on to an op, and an op with one argument has no tie to break."""
    if target.entry or plan.is_for_comparing:  # A wrong formula is as likely in Python.
        return 1.0
    if target.kind != "op":
        return WEIGHTS.worth_of_the_python_api
    return min(0.25 * (1 + sum(param.kind == "input" or "int" in param.kind for param in target.params)), 1.5)


def _key(device: str, way: Way) -> str:
    return f"{device} {way[0]} {way[1]}"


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
        self.unseen: Sequence[int] = ()
        """By that number, the blocks that no call has reached in a target's own functions."""
        self.changed: set[str] = set()
        """The targets whose progress is not saved yet."""
        self._standing = standing or Standing()
        self._charged_from: dict[tuple[str, str], float] = {}
        self._shares = {(mode, ""): MODE_SHARES[mode] for mode in plan.modes}
        weights = {side: SIDES[side].share for side in plan.sides}
        self._shares |= {(Mode.EAGER, side): plan.comparing * weights[side] / sum(weights.values()) for side in weights}
        self._valid: dict[str, Sequence[Case]] = dict(corpus)
        self._donors, self._docs, self.plan = Donors(catalog.targets), catalog.docs, plan
        self._comparable = {target.name for target in targets if is_comparable(target)}
        order = sorted(self.targets)
        Random(plan.seed).shuffle(order)
        # Ops go first: a short run should spend its time where the kernels are.
        order.sort(key=lambda name: self.targets[name].kind != "op" and not plan.is_for_comparing)
        self._queues = {
            device: sorted(
                (self.progress[name].clocks.get(device, 0.0), position, name)
                for position, name in enumerate(order)
                if self._modes(self.targets[name], device)
            )
            for device in plan.devices
        }
        self._unvisited = sum(
            _worth(self.targets[n], self.plan) for q in self._queues.values() for at, _, n in q if not at
        )
        whole = (plan.seconds or float("inf")) * plan.lanes / max(len(targets), 1)
        self._stretch = max(1.0, min(_LONGEST_SLICE, whole / _SLICES_OF_A_TARGET) / _SLICE_SECONDS)

    def valid_calls(self, name: str) -> list[Case]:
        return list(self._valid.get(name, ())[:3])

    def has_work_for(self, device: str) -> bool:
        return bool(self._queues.get(device))

    def _modes(self, target: Target, device: str) -> list[Mode]:
        modes = [mode for mode in target.modes if mode in self.plan.modes and (mode, device) != (Mode.SESSION, "gpu")]
        return modes if runs_on(target, device) else []

    def _spent(self, device: str, way: Way, more: float = 0.0) -> float:
        seconds, key = self._standing.seconds, _key(device, way)
        seconds[key] = seconds.get(key, 0.0) + more
        return seconds[key]

    def _way(self, target: Target, progress: Progress, device: str) -> Way:
        """The mode, and the side if any, furthest behind its share. A valid call is first learnt where it is cheap."""
        ways, known = [(mode, "") for mode in self._modes(target, device)], progress.known
        sides = [side for side in self.plan.sides if side != "xla" or Mode.XLA in target.modes]
        sides = [side for side in sides if (side == "gpu") == (device == "gpu") or len(self.plan.devices) == 1]
        sides = sides if known.valid and target.name in self._comparable else []
        comparisons = [(Mode.EAGER, side) for side in sides if any(suits(side, one, self._docs) for one in known.valid)]
        if self.plan.is_for_comparing and comparisons:
            ways = ways if progress.slices else []  # Comparing must not wait for a second pass.
        elif not known.proven and (not progress.slices or progress.slices % 4):
            return ways[0]
        return min(ways + comparisons, key=lambda way: self._spent(device, way) / self._share(device, way))

    def _share(self, device: str, way: Way) -> float:
        """A way's share of the time, which grows or shrinks with its findings for each second, beside the others'."""
        seconds, yields = self._standing.seconds, self._standing.yields
        usual = (sum(yields.values()) + 1) / (sum(seconds.values()) + 1)
        # Until a way has had time for a few findings, it is taken to be as good as the others.
        ratio = (yields.get(_key(device, way), 0) + _FEW_FINDINGS) / (usual * self._spent(device, way) + _FEW_FINDINGS)
        return self._shares[way] * (1 if way[1] else min(max(ratio, 1 / WEIGHTS.most_shift), WEIGHTS.most_shift))

    def _end_the_first_pass(self, device: str) -> None:
        """Its time is up. The ops that it has not reached stay first, and the other targets mix into the next pass."""
        if self.plan.is_for_comparing:
            return
        queue = self._queues[device]
        late = sorted(entry for entry in queue if not entry[0] and self.targets[entry[2]].kind != "op")
        clocks = {
            name: (1 + place / len(late)) / WEIGHTS.worth_of_the_python_api for place, (*_, name) in enumerate(late)
        }
        queue[:] = sorted((clocks.get(name, clock), position, name) for clock, position, name in queue)

    def _budget(self, target: Target, first: bool, calls_left: int | None) -> tuple[int, float | None]:
        """The calls and the seconds of a slice. Those of the first pass share what is left of its part of the run."""
        plan = self.plan
        if calls_left is not None and plan.calls is not None:
            fair_calls = max(1, int(plan.calls * _FIRST_PASS / len(self.targets)))
            return min(calls_left, _SLICE_COST // 4, fair_calls if first else calls_left), None
        if not first:
            return int(_SLICE_COST * self._stretch), _SLICE_SECONDS * self._stretch
        fair = self._left_of_the_first_pass() / max(self._unvisited, 1e-9)
        self._unvisited -= _worth(target, self.plan)
        return 2 * _SLICE_COST, max(_SHORTEST_SLICE, min(_SLICE_SECONDS, fair) * _worth(target, self.plan))

    def _left_of_the_first_pass(self) -> float:
        """By the clock, because confirming and minimizing take their time from it too."""
        return (_FIRST_PASS * (self.plan.seconds or math.inf) - self._standing.elapsed) * self.plan.lanes

    def _pace(self, name: str) -> float:
        """How many slices a target gets for each one of a plain op that has stopped yielding."""
        progress, number = self.progress[name], self.numbers[name]
        untried = min(progress.untried / _UNTRIED_OF_A_SLICE, WEIGHTS.most_for_untried_ties)
        unseen = min(self.unseen[number] / _UNSEEN_OF_A_SLICE, WEIGHTS.most_for_unseen_code) if self.unseen else 0
        return _worth(self.targets[name], self.plan) * (1 + min(progress.rate / 10, 5) + untried + unseen)

    def _config(self, device: str, turn: int, streak: int) -> ChildConfig:
        if device == "cpu" or self.plan.dry:
            configs = _CONFIGS if device == "cpu" else _CONFIGS_OF_THE_DRY_DRIVER
            return configs[turn % len(configs)]
        config = _CONFIGS_OF_A_GPU[streak // _STREAKS_OF_A_GPU % len(_CONFIGS_OF_A_GPU)]
        return config if self.plan.unpools else config._replace(unpooled=False)

    def next(self, calls_left: int | None = None, device: str = "cpu") -> Slice:
        clock, _, name = self._queues[device][0]
        if not clock and calls_left is None and self.targets[name].kind != "op" and self._left_of_the_first_pass() < 0:
            self._end_the_first_pass(device)
        clock, position, name = self._queues[device][0]
        target, progress, plan, number = self.targets[name], self.progress[name], self.plan, self._standing.slices
        calls, seconds = self._budget(target, not clock, calls_left)
        mode, side = self._way(target, progress, device)
        # Both are charged now, so that the next lane to ask gets something else.
        progress.clocks[device] = clock + 1 / self._pace(name)
        self._charged_from[device, name] = clock
        heapq.heapreplace(self._queues[device], (progress.clocks[device], position, name))
        # The first pass is nearly all eager. If it counted, the slow modes would collect their share at once after it.
        is_charged = bool(clock or side)
        self._spent(device, (mode, side), (seconds or _SLICE_SECONDS) * is_charged)
        # A counted slice starts a child anyway. A timed one saves that, and keeps its kernels cached, for longer.
        streak = number // (_SLICES_OF_A_CONFIG * (1 if seconds is None else 2 * plan.lanes))
        self._standing.slices += 1
        # A GPU refuses dtypes that the CPU takes, so it must not unlearn the CPU's calls.
        teacher = next(one for one in plan.devices if self._modes(target, one))
        learning = device == teacher and mode == self._modes(target, device)[0]
        config = self._config(device, progress.turns if learning and not side else streak, streak)
        config = CONFIGS_OF_A_MODEL[progress.turns % len(CONFIGS_OF_A_MODEL)] if target.entry else config
        progress.turns += learning and not side
        sweeps = config.guard == "exact" or (config.gpu and not plan.dry)
        # Exact bounds cost time in each kernel, and a graph or a Python function runs many that are swept as ops.
        is_exact = WEIGHTS.exact_bounds and mode is Mode.EAGER and target.kind in ("op", "signature")
        if config.guard == "exact" and not is_exact:
            config = config._replace(guard="overflow")
        return Slice(
            target=target,
            known=progress.known,
            donors=[] if progress.known.proven else self._donors.of(target, self._valid),
            seed=f"{plan.seed} {name} {number}",
            pool=f"{plan.seed} {number // (_SLICES_OF_A_POOL * (1 if seconds is None else plan.lanes))}",
            mode=mode,
            learning=learning,
            sweeps=sweeps,
            side=side,
            config=config if plan.guards else config._replace(guard=""),
            cost=max(calls, _SLICE_COST) * (8 if plan.isolate else 1),
            calls=calls,
            seconds=seconds,
            isolate=plan.isolate,
            settled=frozenset(key for key, count in progress.sightings.items() if count >= SETTLED),
            unsettled=dict(progress.unsettled),
            is_charged=is_charged,
            doc="" if progress.slices or progress.known.valid else self._docs[name],
            feedback="errors" if config.gpu and not plan.dry and plan.feedback == "coverage" else plan.feedback,
            owner=self.numbers[name],
        )

    def record(self, work: Slice, result: SliceResult, new_findings: int) -> None:
        name, timed = work.target.name, work.seconds is not None
        progress = self.progress[name]
        seconds = result.seconds if timed else result.cost / _COST_OF_A_SECOND
        device = "gpu" if work.config.gpu else "cpu"
        if work.is_charged:
            self._spent(device, way := (work.mode, work.side), seconds - (work.seconds or _SLICE_SECONDS))
            yields = self._standing.yields
            yields[_key(device, way)] = yields.get(_key(device, way), 0) + (new_findings if timed else 0)
        # What counts as a new finding depends on the folder, and counted runs must not.
        gain = result.progress + _WORTH_OF_A_FINDING * (new_findings if timed and work.feedback != "none" else 0)
        progress.rate = (progress.rate + gain / max(seconds, _SLICE_SECONDS)) / 2
        progress.slices += 1
        # Two lanes may have had the same target. The later result stands, unless it has learnt less.
        alone = work.known is progress.known
        if alone or (work.learning and not work.side and result.known.proven >= progress.known.proven):
            progress.known = result.known if alone else result.known.after(progress.known)
            self._valid[name] = result.known.valid
        progress.untried = progress.untried if result.untried is None else result.untried
        progress.calls += result.calls
        progress.accepted += result.accepted
        progress.non_empty += result.non_empty
        progress.sightings |= dict.fromkeys(map(str, result.settled), SETTLED)
        for key, hits in result.hits.items():
            before = progress.unsettled.pop(str(key), 0)
            if progress.sightings.get(str(key), 0) < SETTLED:
                progress.unsettled[str(key)] = before + hits
        self._reconsider(device, name)
        self.changed.add(name)

    def unsettle(self, name: str, key: CrashKey) -> None:
        """Have a crash key examined again, after a confirmation that was put off has not explained it."""
        progress = self.progress[name]
        progress.sightings.pop(str(key), None)
        # It is examined at each power of two, and a confirmation that takes this long is not worth many.
        progress.unsettled[str(key)] = max(progress.unsettled.get(str(key), 0), _HITS_AFTER_A_LONG_CONFIRMATION)
        self.changed.add(name)

    def _reconsider(self, device: str, name: str) -> None:
        """Move a target's next turn to where its last slice has earned it. It was set before that slice ran."""
        if (start := self._charged_from.pop((device, name), None)) is None:
            return
        progress, queue = self.progress[name], self._queues[device]
        progress.clocks[device] = start + 1 / self._pace(name)
        index = next(index for index, entry in enumerate(queue) if entry[2] == name)
        queue[index] = progress.clocks[device], *queue[index][1:]
        heapq.heapify(queue)
