"""A child on a GPU: what CUDA needs of the sandbox, how it starts, and how its faults are noticed."""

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
"""Returns once all earlier kernels have run, because TensorFlow has one compute stream."""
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
_wait: Callable[[], None] | None = None
"""Set once this process has started its GPU."""


def fault_in(text: str) -> str:
    """The name of the CUDA fault that a log or an exception tells of, or ""."""
    for name, words in FAULTS.items():
        # TensorFlow 2.18 to 2.20 print the status of a failed launch on a line of its own.
        if re.search(rf"{name}|(?i:cuda|gpu).*(\nStatus: .*)?{words}", text):
            return name
    return UNNAMED_FAULT if _POLLER_FAILED in text else ""


def writable(gpu: dict[str, Any], forks: bool) -> list[str]:
    """What the driver writes to. It names its threads under /proc, and a server cannot know its children's ids."""
    if gpu["dry"]:
        return []
    places = [*glob.glob("/dev/nvidia*"), *glob.glob("/dev/dxg"), gpu["cache"]]
    places += filter(os.path.isdir, [mps_folder()] * gpu["mps"])
    return [*places, "/proc" if forks else f"/proc/{os.getpid()}/task"]


def mps_folder() -> str:
    return os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")


def load_real_cudnn() -> None:
    """In a server on the dry driver: load what makes the descriptors once, and not in each child."""
    for path in glob.glob(os.path.join(glob.escape(os.environ["FUZZCRASH_DRY_CUDNN"]), "libcudnn.so.?")):
        cudnn = ctypes.CDLL(os.path.basename(path))
        for create in cudnn.cudnnCreateTensorDescriptor, cudnn.cudnnCreateConvolutionDescriptor:
            create(ctypes.byref(ctypes.c_void_p()))


def _variables(gpu: dict[str, Any], guarded: bool) -> dict[str, str]:
    variables = {"CUDA_VISIBLE_DEVICES": gpu["uuid"]}
    if gpu["dry"]:
        # Each tensor is then a block that the dry driver can bound and fill. Some releases fail with "cuda_malloc".
        variables["TF_GPU_ALLOCATOR"] = "cuda_malloc_async"
        # Tuning a convolution would check megabytes around each buffer, for overruns of kernels that have not run.
        variables["TF_DISABLE_RZ_CHECK"] = "1"
        variables["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
    if gpu["for_scripts"]:
        variables["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    if not gpu["dry"]:
        return dict(variables, CUDA_CACHE_PATH=gpu["cache"], CUDA_CACHE_MAXSIZE=str(1 << 30))
    settings = {"MEMORY": gpu["memory"], "FILL": gpu["fill"], "GUARD": guarded, "FAULT": gpu["fault"]}
    return dict(variables, **{f"FUZZCRASH_DRY_{name}": str(value) for name, value in settings.items() if value})


def pin(gpu: dict[str, Any], guarded: bool) -> None:
    """Show TensorFlow one GPU, and cap what it takes there. This starts CUDA, so the process may never fork again.

    Somebody's script is only shown the GPU. It may have settings to make before TensorFlow starts.
    """
    os.environ.update(_variables(gpu, guarded))
    if gpu["for_scripts"]:
        return
    tf = importlib.import_module("tensorflow")
    config, found = tf.config.experimental, tf.config.list_physical_devices("GPU")
    if not found:
        built = tf.test.is_built_with_cuda()
        raise RuntimeError("TensorFlow finds no GPU" if built else "this TensorFlow is built without CUDA")
    config.set_virtual_device_configuration(found[0], [config.VirtualDeviceConfiguration(gpu["memory"] >> 20)])
    tf.config.set_soft_device_placement(False)
    _wait_in_tensorflow()
    global _wait
    _wait = _wait_in_tensorflow
    with contextlib.suppress(OSError):  # A GPU that a plug-in provides has no CUDA driver.
        cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        if not (cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context)):
            _wait = functools.partial(_wait_in_the_driver, cuda)


def _wait_in_tensorflow() -> None:
    tf = sys.modules["tensorflow"]
    with tf.device("/GPU:0"):
        eval(WAIT, {"tf": tf})


def _wait_in_the_driver(cuda: ctypes.CDLL) -> None:
    """This names the error, and `WAIT` costs more than most cases do."""
    number, name = cuda.cuCtxSynchronize(), ctypes.c_char_p()
    if number:
        cuda.cuGetErrorName(number, ctypes.byref(name))
        raise RuntimeError((name.value or b"an unknown error").decode())


def end_on_a_fault(error: str) -> None:
    """Wait for the device after a case. A fault poisons the process, and must not be blamed on the next case."""
    try:
        if _wait:
            return _wait()
        if not fault_in(error):
            return None
    except Exception as late:
        error += f"\nwaiting for the GPU fails: {late}"
    with contextlib.suppress(OSError):
        os.write(2, f"\n{error}\n".encode(errors="replace"))
    os._exit(1)
