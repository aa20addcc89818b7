"""The device that a sandboxed process runs on: the CPU alone, a real GPU, or the dry driver.

The dry driver (`harness/dry`) answers CUDA's calls with no GPU behind it. This module holds all that differs between
the three: what each needs of the sandbox, how it is started, and how its faults are noticed.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import glob
import importlib
import os
import re
import sys
from typing import Any, Callable

WAIT = "(tf.zeros([]) + 1).numpy()"
"""An expression that returns once all earlier kernels have run, because TensorFlow has one compute stream."""
ILLEGAL_ADDRESS = "CUDA_ERROR_ILLEGAL_ADDRESS"
FAULTS = {
    ILLEGAL_ADDRESS: "an illegal memory access",
    "CUDA_ERROR_MISALIGNED_ADDRESS": "misaligned address",
    "CUDA_ERROR_LAUNCH_FAILED": "unspecified launch failure",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": "an illegal instruction was",
    "CUDA_ERROR_INVALID_ADDRESS_SPACE": "not supported on global/shared address space",
    "CUDA_ERROR_INVALID_PC": "invalid program counter",
    "CUDA_ERROR_HARDWARE_STACK_ERROR": "hardware stack error",
    "CUDA_ERROR_ASSERT": "device-side assert",
}
"""The errors after which a CUDA context is lost: the driver's name for each, and the runtime's words."""
UNNAMED_FAULT = "an error that TensorFlow does not name"
# From TensorFlow 2.18, this is all that the thread which polls for events says of a fault.
_POLLER_FAILED = "Unexpected Event status"


def fault_in(text: str) -> str:
    """The name of the CUDA fault that a log or an exception tells of, or ""."""
    for name, words in FAULTS.items():
        # TensorFlow 2.18 to 2.20 print the status of a failed launch on a line of its own.
        if name in text or (words in text and re.search(rf"(?i:cuda|gpu).*(\nStatus: .*)?{words}", text)):
            return name
    return UNNAMED_FAULT if _POLLER_FAILED in text else ""


def mps_folder() -> str:
    """The folder in which a client finds NVIDIA's Multi-Process Service (MPS), which shares out one GPU."""
    return os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")


class Device:
    """The CPU alone, which needs nothing. Each kind of GPU overrides what it needs."""

    unix_sockets = ""
    """What the process may do with Unix sockets, in the words of `contain.cut_network`."""
    needs_shared_memory = False
    """Whether the process must see the machine's own /dev/shm."""

    def writable(self, forks: bool) -> list[str]:
        """The paths that the driver writes to, in a server that `forks` or in one of its children."""
        return []

    def preload(self) -> None:
        """In a fork server, load what each child would otherwise load for itself."""

    def start(self, guarded: bool) -> None:
        """Make the device usable by this process, which may never fork again. `guarded` asks for guard pages."""

    def place_ops(self) -> None:
        """Put every later op of this thread on the device, although its source text names no device."""

    def end_on_a_fault(self, error: str) -> None:
        """End the process if the last case has faulted on the device. `error` is what that case raised, or ""."""


class _Gpu(Device):
    """What a real GPU and the dry driver have in common. `pin` holds the fields of the controller's `Pin`."""

    def __init__(self, pin: dict[str, Any]) -> None:
        self._pin = pin
        self._wait: Callable[[], None] | None = None
        """Waits for the kernels that have been launched. It is set once this process has started CUDA."""

    def start(self, guarded: bool) -> None:
        """Show TensorFlow one GPU, start CUDA, and cap the memory that TensorFlow takes there.

        A user's script is only shown the GPU, because it may have settings to make before TensorFlow starts.
        """
        os.environ["CUDA_VISIBLE_DEVICES"] = self._pin["uuid"]
        if self._pin["for_scripts"]:
            os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
            return
        tf = importlib.import_module("tensorflow")
        config, found = tf.config.experimental, tf.config.list_physical_devices("GPU")
        if not found:
            built = tf.test.is_built_with_cuda()
            raise RuntimeError("TensorFlow finds no GPU" if built else "this TensorFlow is built without CUDA")
        megabytes = self._pin["memory"] >> 20
        config.set_virtual_device_configuration(found[0], [config.VirtualDeviceConfiguration(megabytes)])
        tf.config.set_soft_device_placement(False)
        _wait_in_tensorflow()
        self._wait = _wait_in_tensorflow
        with contextlib.suppress(OSError):  # A GPU that a plug-in provides has no CUDA driver.
            cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            if not (cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context)):
                self._wait = functools.partial(_wait_in_the_driver, cuda)

    def place_ops(self) -> None:
        # The scope is never left. It is kept, because one that is garbage-collected may undo itself.
        self._placement = sys.modules["tensorflow"].device("/GPU:0")
        self._placement.__enter__()

    def end_on_a_fault(self, error: str) -> None:
        """Kernels run asynchronously, so wait for them first. A fault must not be blamed on the next case."""
        try:
            if self._wait:
                return self._wait()
            if not fault_in(error):
                return None
        except Exception as late:
            error += f"\nwaiting for the GPU fails: {late}"
        with contextlib.suppress(OSError):
            os.write(2, f"\n{error}\n".encode(errors="replace"))
        os._exit(1)


class _RealGpu(_Gpu):
    def __init__(self, pin: dict[str, Any]) -> None:
        super().__init__(pin)
        # The driver makes a socket of its own. A client of MPS or of compute-sanitizer connects to another's.
        self.unix_sockets = "connect" if pin["mps"] or pin["sanitized"] else "make"
        self.needs_shared_memory = pin["mps"]

    def writable(self, forks: bool) -> list[str]:
        places = [*glob.glob("/dev/nvidia*"), *glob.glob("/dev/dxg"), self._pin["cache"]]
        if self._pin["mps"] and os.path.isdir(mps_folder()):
            places.append(mps_folder())
        # The driver names its threads by writing under /proc, and a server cannot know the ids of its children.
        return [*places, "/proc" if forks else f"/proc/{os.getpid()}/task"]

    def start(self, guarded: bool) -> None:
        os.environ.update(CUDA_CACHE_PATH=self._pin["cache"], CUDA_CACHE_MAXSIZE=str(1 << 30))
        super().start(guarded)


class _DryGpu(_Gpu):
    def preload(self) -> None:
        """The dry driver leaves cuDNN's descriptors to the real library, which is slow to load."""
        for path in glob.glob(os.path.join(glob.escape(os.environ["FUZZCRASH_DRY_CUDNN"]), "libcudnn.so.?")):
            cudnn = ctypes.CDLL(os.path.basename(path))
            for create in cudnn.cudnnCreateTensorDescriptor, cudnn.cudnnCreateConvolutionDescriptor:
                create(ctypes.byref(ctypes.c_void_p()))

    def start(self, guarded: bool) -> None:
        # Each tensor is then a block that the dry driver can bound and fill. Some releases fail with "cuda_malloc".
        os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc_async"
        # Tuning a convolution would check megabytes around each buffer, for overruns of kernels that have not run.
        os.environ["TF_DISABLE_RZ_CHECK"] = "1"
        os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
        pin = self._pin
        settings = {"MEMORY": pin["memory"], "FILL": pin["fill"], "GUARD": guarded, "FAULT": pin["fault"]}
        os.environ.update({f"FUZZCRASH_DRY_{name}": str(value) for name, value in settings.items() if value})
        super().start(guarded)


def device_of(message: dict[str, Any]) -> Device:
    """The device that a server's configuration, or a child's options, ask for."""
    pin = message["gpu"]
    if not pin:
        return Device()
    return _DryGpu(pin) if pin["dry"] else _RealGpu(pin)


def _wait_in_tensorflow() -> None:
    tf = sys.modules["tensorflow"]
    with tf.device("/GPU:0"):
        eval(WAIT, {"tf": tf})


def _wait_in_the_driver(cuda: ctypes.CDLL) -> None:
    """Wait through the driver itself. It names the error, and is quicker than `WAIT`, which outlasts most cases."""
    number, name = cuda.cuCtxSynchronize(), ctypes.c_char_p()
    if number:
        cuda.cuGetErrorName(number, ctypes.byref(name))
        raise RuntimeError((name.value or b"an unknown error").decode())
