"""A function that XLA compiles for the CPU."""

from fuzzcrash.case.config import Mode
from fuzzcrash.case.sides.side import Included, Side

SIDE = Side(
    "actual = tf.function(run, autograph=False, jit_compile=True)(*inputs)",
    mode=Mode.XLA,
    needs="tf.function(lambda x: x + 1, autograph=False, jit_compile=True)(tf.ones(1))",
    advice="It needs TensorFlow 2.5 or newer.",
    converts=True,
    included=Included.BY_DEFAULT,
    rechecks_unasked=True,
    share=3,
    cost=100,
    position=3,
)
