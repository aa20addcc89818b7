"""Hardware: what a child runs on, and what follows from that. Other code asks these records for what it may assume."""

from dataclasses import dataclass

from fuzzcrash.case.config import MODES, Device, Mode

_WITHOUT_A_SESSION = tuple(mode for mode in MODES if mode is not Mode.SESSION)


@dataclass(frozen=True)
class Hardware:
    name: str
    """The value of `--device` that chooses it."""
    device: Device
    """The device that TensorFlow believes it is running on."""
    modes: tuple[Mode, ...] = MODES
    all_on_the_host: bool = True
    """Whether all of its work is host code. Coverage and guard pages then see it, and a child that sleeps is idle."""
    uses_the_hosts_heap: bool = True
    """Whether its tensors lie in the host's heap, whose layout and allocator then decide what an overrun hits."""
    computes: bool = True
    """Whether its kernels run. If not, its answers mean nothing, and it may invent a crash or hide one."""
    memory: int = 0
    """The bytes that a child needs beyond the user's limit."""
    allowance: float = 0.0
    """The seconds that a call needs beyond the user's limit."""
    search_allowance: float = 0.0
    """The seconds that a call needs beyond the search's own, much shorter limit."""
    doctor: str = "fuzzcrash doctor"
    """The command that tells a user why it is not available."""


CPU = Hardware("cpu", Device.CPU)
GPU = Hardware(
    "gpu",
    Device.GPU,
    _WITHOUT_A_SESSION,
    all_on_the_host=False,
    uses_the_hosts_heap=False,
    memory=6 << 30,
    # TensorFlow waits 10 s before it refuses an allocation on a GPU, which must not pass for a hang.
    allowance=15.0,
    # cuDNN tunes itself for each new shape.
    search_allowance=3.0,
)
DRY = Hardware(
    "dry",
    Device.GPU,
    _WITHOUT_A_SESSION,
    uses_the_hosts_heap=False,
    computes=False,
    doctor="fuzzcrash doctor --device dry",
)
"""The dry driver: it answers CUDA's calls with no device behind it, so the host code of GPU kernels runs."""
