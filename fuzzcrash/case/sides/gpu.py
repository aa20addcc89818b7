"""Eager mode on a GPU. A case that has no kernel there is counted, and never moved to the CPU."""

import textwrap
from collections.abc import Callable

from fuzzcrash.case.config import Device
from fuzzcrash.case.sides.side import Compiler, Included, Side
from fuzzcrash.harness.tf.gpu import WAIT


def on_the_gpu(statements: str) -> str:
    return f"""tf.config.set_soft_device_placement(False)
with tf.device("/GPU:0"):
{textwrap.indent(statements, "    ")}
    {WAIT}  # A fault on the GPU shows only once it is waited for."""


PLACED: dict[Device, Callable[[str], str]] = {Device.CPU: lambda statements: statements, Device.GPU: on_the_gpu}
"""For each device, what makes some statements run there."""

SIDE = Side(
    "tf.config.experimental.enable_tensor_float_32_execution(False)\n" + on_the_gpu("actual = run(*inputs)"),
    reference='with tf.device("/CPU:0"):\n    expected = run(*inputs)',
    programs=Compiler(),
    device=Device.GPU,
    needs="tf.config.experimental.enable_tensor_float_32_execution",
    advice="It needs TensorFlow 2.4 or newer.",
    timeout=10.0,
    converts=True,
    included=Included.BY_DEFAULT,
    rechecks_unasked=True,
    share=3,
    cost=100,
    position=1,
)
