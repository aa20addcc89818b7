"""A function that XLA compiles for the CPU."""

from fuzzcrash.case.sides.side import Side

SIDE = Side(
    "actual = tf.function(run, autograph=False, jit_compile=True)(*inputs)",
    converts=True,
    share=3,
    needs="tf.function(lambda x: x + 1, autograph=False, jit_compile=True)(tf.ones(1))",
    advice="It needs TensorFlow 2.5 or newer.",
)
