"""Which setting a slice gets. Each shows bugs that the others hide, so a target's slices take them in turn."""

from dataclasses import replace

from fuzzcrash.campaign.plan import Plan
from fuzzcrash.case.config import SEVERAL_THREADS, Allocator, Device, Guard, Mode, RunConfig
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.lanes.kinds import TargetKind, kind_of
from fuzzcrash.lanes.slice import Setting
from fuzzcrash.sandbox.hardware import CPU, DRY, GPU, Hardware

_ON, _OFF, _GPU = RunConfig(onednn=True), RunConfig(onednn=False), RunConfig(device=Device.GPU, onednn=True)
_SETTINGS = {
    CPU: (
        Setting(replace(_OFF, guard=Guard.EXACT)),
        Setting(replace(_ON, guard=Guard.OVERFLOW)),
        Setting(replace(_OFF, guard=Guard.EXACT)),
        Setting(replace(_ON, guard=Guard.EXACT), direct=False, length=0.5),
        Setting(_OFF),
        Setting(replace(_ON, guard=Guard.UNDERFLOW)),
        Setting(replace(_ON, guard=Guard.OVERFLOW)),
        Setting(replace(_ON, guard=Guard.OVERFLOW, threads=SEVERAL_THREADS), direct=False, length=0.5),
    ),
    DRY: (
        Setting(replace(_GPU, guard=Guard.EXACT)),
        Setting(_GPU),
        Setting(replace(_GPU, guard=Guard.EXACT)),
        Setting(replace(_GPU, guard=Guard.OVERFLOW), direct=False),
    ),
    GPU: (
        Setting(_GPU),
        Setting(replace(_GPU, allocator=Allocator.UNPOOLED)),
        Setting(_GPU),
        Setting(_GPU, direct=False),
    ),
}
_TURNS_WITH_A_ONEDNN_KERNEL = (0, 3, 1, 2, 4, 5, 6, 7)
"""Such an op has a second kernel to sweep, and the pass that puts it in runs only in the function wrapper."""
_STREAKS_OF_A_SLOW_START = 32


def next_setting(target: Target, hardware: Hardware, turn: int, streak: int, own_turn: bool) -> Setting:
    """The setting for a target's `turn`, or else for the campaign's `streak`, which is a run of a few slices.

    A target takes its own turns in its simplest mode. Other slices follow the streak, so that they share children.
    """
    if (kind := kind_of(target)).settings:
        return kind.settings[turn % len(kind.settings)]
    settings = _SETTINGS[hardware]
    if not hardware.all_on_the_host:  # CUDA is slow to start, so a child stays for many slices.
        return settings[streak // _STREAKS_OF_A_SLOW_START % len(settings)]
    if own_turn and hardware is CPU and target.has_onednn_kernel:
        return settings[_TURNS_WITH_A_ONEDNN_KERNEL[turn % len(settings)]]._replace(length=1.0)
    return settings[(turn if own_turn else streak) % len(settings)]


def fitted(config: RunConfig, mode: Mode, kind: TargetKind, plan: Plan) -> RunConfig:
    """A setting's configuration in a mode, less what this kind of target, this mode or this machine does without."""
    guard = config.guard if plan.guards else Guard.NONE
    if guard is Guard.EXACT and not (WEIGHTS.exact_bounds and kind.exact_bounds and mode is Mode.EAGER):
        guard = Guard.OVERFLOW
    allocator = config.allocator if config.allocator in plan.allocators else Allocator.USUAL
    return replace(config, mode=mode, guard=guard, allocator=allocator)
