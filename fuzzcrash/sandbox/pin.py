"""Pin: the one GPU that a process may use, and what its start needs for that. A process on the CPU has no pin."""

import signal
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fuzzcrash.errors import GpuLost
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.sandbox.hardware import CPU, DRY, GPU, Hardware
from fuzzcrash.sandbox.outcome import of_death


@dataclass(frozen=True)
class Pin:
    uuid: str
    memory: int
    """The bytes that a child may take on it."""
    cache: str
    """Where the driver keeps the kernels that it has compiled."""
    mps: bool = False
    start: float = 120.0
    """Seconds for a child to start CUDA and run its first op."""
    may_unpool: bool = False
    """Whether the search may use `Allocator.UNPOOLED` on it."""
    for_scripts: bool = False
    """Every script is shown this GPU, and starts TensorFlow itself."""
    sanitized: bool = False
    """The script starts compute-sanitizer, which talks to its target over a Unix socket."""
    dry: bool = False
    """It is the dry driver, which has no device behind it."""
    fill: int = 0
    """On the dry driver, the 64-bit word that device memory holds where a kernel should have written."""
    fault: str = ""
    """On the dry driver, a fault to inject, in the form that docs/development.md gives."""

    @property
    def hardware(self) -> Hardware:
        return DRY if self.dry else GPU


def hardware_of(pin: Pin | None) -> Hardware:
    return pin.hardware if pin else CPU


def for_the_harness(pin: Pin | None) -> dict[str, Any] | None:
    return asdict(pin) if pin else None


def preloads(pin: Pin | None, environment: Environment) -> tuple[dict[str, Path | None], dict[str, str]]:
    """The libraries that a new interpreter must preload, by their file names, and the variables that they read."""
    if pin and pin.dry:
        libraries = {"shim.so": environment.shim(), "dry_driver.so": environment.dry_driver()}
        return libraries, {"FUZZCRASH_DRY_CUDNN": str(environment.cudnn_folder())}
    return {"shim.so": environment.shim()}, {}


def seconds_to_start(pin: Pin | None) -> float | None:
    """How long a child may take to start. Only a driver can stop answering, so one on the CPU has no limit."""
    return pin.start if pin else None


def blame_for_a_failed_start(pin: Pin | None, status: int, log: str, cause: str) -> None:
    """Raise GpuLost if a child that has ended with `status` while it started has the GPU to blame."""
    if pin and status != -signal.SIGKILL:
        raise GpuLost(f"TensorFlow dies of {of_death(status, log).signal} as it starts" if status < 0 else cause)
