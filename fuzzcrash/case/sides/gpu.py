"""Eager mode on a GPU. A case that has no kernel there is counted, and never moved to the CPU."""

import textwrap

from fuzzcrash.case.sides.side import Side
from fuzzcrash.harness.tf.gpu import WAIT


def on_the_gpu(statements: str) -> str:
    return f"""tf.config.set_soft_device_placement(False)
with tf.device("/GPU:0"):
{textwrap.indent(statements, "    ")}
    {WAIT}  # A fault on the GPU shows only once it is waited for."""


SIDE = Side(
    "tf.config.experimental.enable_tensor_float_32_execution(False)\n" + on_the_gpu("actual = run(*inputs)"),
    reference='with tf.device("/CPU:0"):\n    expected = run(*inputs)',
    converts=True,
    share=3,
    needs="tf.config.experimental.enable_tensor_float_32_execution",
    advice="It needs TensorFlow 2.4 or newer.",
    timeout=10.0,
)
