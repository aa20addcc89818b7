"""Hardware: what a child runs on, and what follows from that. Other code asks these records for what it may assume."""

from dataclasses import dataclass

from fuzzcrash.case.config import MODES, Device, Mode

_WITHOUT_A_SESSION = tuple(mode for mode in MODES if mode is not Mode.SESSION)


@dataclass(frozen=True)
class Hardware:
    name: str
    """As `--device` has it."""
    device: Device
    """What TensorFlow takes it for."""
    modes: tuple[Mode, ...] = MODES
    all_on_the_host: bool = True
    """Whether all of its work is host code. Coverage and guard pages then see it, and a child that sleeps is idle."""
    computes: bool = True
    """Whether its kernels run. If not, its answers mean nothing, and it may invent a crash or hide one."""
    memory: int = 0
    """The bytes that a child needs beyond the user's limit."""
    allowance: float = 0.0
    """The seconds that a call needs beyond the user's limit."""
    search_allowance: float = 0.0
    """The seconds that a call needs beyond the search's own, much shorter limit."""


CPU = Hardware("cpu", Device.CPU)
GPU = Hardware(
    "gpu",
    Device.GPU,
    _WITHOUT_A_SESSION,
    all_on_the_host=False,
    memory=6 << 30,
    # TensorFlow waits 10 s before it refuses an allocation on a GPU, which must not pass for a hang.
    allowance=15.0,
    # cuDNN tunes itself for each new shape.
    search_allowance=3.0,
)
DRY = Hardware("dry", Device.GPU, _WITHOUT_A_SESSION, computes=False)
"""The dry driver: it answers CUDA's calls with no device behind it, so the host code of GPU kernels runs."""
