"""Where lanes run: how the cores and GPUs of a machine or of a cluster's node are divided among them."""

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fuzzcrash.case.config import Allocator, Device
from fuzzcrash.errors import CannotRun, GpuLost
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.sandbox.gpu import dry, gpus
from fuzzcrash.sandbox.pin import Pin

LANES_OF_A_GPU = 2
# A server forks one child at a time, in about 15 ms.
LANES_OF_A_SERVER = 8
MOST_ASIDE = 3
"""The processes beside one lane: one for each kind of job that may sleep."""
_ASIDE = "+"
_MOST_GPU_LOSSES_IN_A_ROW = 3


class LaneSlot(NamedTuple):
    """The place of one lane. A lane is one process that generates cases, with the children that run them."""

    name: str
    device: str = "cpu"
    """Where it runs, as `status` shows that: "cpu", "dry", or a GPU as `nvidia-smi` counts them, such as "gpu1"."""
    pin: Pin | None = None

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices that it can run a job on, with its own first."""
        return (Device.GPU, Device.CPU) if self.pin else (Device.CPU,)

    def aside(self, purpose: str) -> "LaneSlot":
        """The place of a process beside this lane, which lives for one job. It is not among the slots."""
        return LaneSlot(f"{self.name}{_ASIDE}{purpose}")


def lane_of(name: str) -> str:
    """The name of a slot, given its own or that of a process beside it."""
    return name.partition(_ASIDE)[0]


class Share(NamedTuple):
    """The part of a cluster's node that one actor gets."""

    cores: int
    gpus: int
    device: str
    """The `--device` of its lanes."""


def allocators(slots: Sequence[LaneSlot]) -> tuple[Allocator, ...]:
    """The allocators that the search may choose from. A cluster's GPUs have no pin here, and so keep their pool."""
    may_unpool = all(slot.pin and slot.pin.may_unpool for slot in slots if slot.device != "cpu")
    return (Allocator.USUAL, Allocator.UNPOOLED) if may_unpool else (Allocator.USUAL,)


def arrange(
    count: int, usable: Sequence[gpus.Gpu], gpu_options: gpus.GpuOptions, asked: bool = False
) -> list[LaneSlot]:
    """A few lanes for each GPU, and the rest on the CPU. With `--device gpu`, as many as were `asked` for and fit."""
    if gpu_options.is_dry:
        return [LaneSlot(str(number + 1), "dry", dry.pin(gpu_options.memory)) for number in range(count)]
    only = gpu_options.without_the_cpu
    turns = [
        gpu
        for turn in range(count if only and asked else LANES_OF_A_GPU)
        for gpu in usable
        if turn < gpu.room(gpu_options.memory)
    ]
    pinned = turns[: count if only else max(count // 2, 1)]
    slots = [
        LaneSlot(str(number), f"gpu{gpu.index}", gpus.pin(gpu, gpu_options)) for number, gpu in enumerate(pinned, 1)
    ]
    return slots if only else slots + [LaneSlot(str(number + 1)) for number in range(len(slots), count)]


def divide(resources: Mapping[str, float], settings: Settings) -> list[Share]:
    """The shares of a node that offers these resources: one for each GPU, and then one for each fork server."""
    cores, wanted = min(int(resources.get("CPU", 0)), settings.jobs or sys.maxsize), settings.gpus.device
    shares = []
    for _ in range(0 if wanted in ("cpu", "dry") else int(resources.get("GPU", 0))):
        shares += [Share(min(cores, LANES_OF_A_GPU), 1, "gpu")] if cores else []
        cores = max(0, cores - LANES_OF_A_GPU)
    count, device = 0 if wanted == "gpu" else math.ceil(cores / LANES_OF_A_SERVER), "dry" if wanted == "dry" else "cpu"
    return shares + [Share((cores + index) // count, 0, device) for index in range(count)]


def check_a_new_cluster(shares: Sequence[Share], settings: Settings) -> None:
    if not any(share.cores for share in shares):
        what = "a GPU" if settings.gpus.device == "gpu" else "a CPU"
        raise CannotRun(f"no node of the cluster offers {what}. See `ray status`.")


def check_after_a_refusal(left: Sequence[Share], settings: Settings, refusal: str) -> None:
    if Device.GPU in settings.sides and not any(share.gpus for share in left):
        raise CannotRun(f"no node has a GPU to compare with ({refusal}). See `fuzzcrash doctor` there.")


class Roster:
    """The slots of one machine. A GPU that keeps failing is retired, and its lanes move to the CPU or end."""

    def __init__(self, slots: Sequence[LaneSlot], gpu_only: bool) -> None:
        self.slots, self._gpu_only = list(slots), gpu_only
        self._losses: Counter[str] = Counter()

    def _place_of(self, name: str) -> str:
        return next((slot.device for slot in self.slots if slot.name == name), "cpu")

    def note_success(self, name: str, used: Device) -> None:
        """A lane has finished a job on a device. A job on its GPU makes up for one loss."""
        if used is Device.GPU:
            self._losses -= Counter([self._place_of(name)])

    def note_loss(self, name: str, error: GpuLost) -> str:
        """A lane has lost its GPU. Returns a notice for the user if that retires the GPU, or else ""."""
        self._losses[place := self._place_of(name)] += 1
        if place == "cpu" or self._losses[place] < _MOST_GPU_LOSSES_IN_A_ROW:
            return ""
        moved = [LaneSlot(slot.name) for slot in self.slots if slot.device == place and not self._gpu_only]
        self.slots = [slot for slot in self.slots if slot.device != place] + moved
        if not self.slots:
            raise CannotRun(f"no GPU is left ({error}). Run the command again once one works.")
        return f"GPU {place.removeprefix('gpu')} is retired: {error}"
