"""An element inside a tensor that is long enough to be vectorised, against the same element alone."""

from fuzzcrash.case.sides.side import Side

SIDE = Side(
    """long = tf.nest.flatten(run(*[tf.tile(x, [259]) if x.shape == [1] else x for x in inputs]))[0]
actual = tf.ensure_shape(long, [259])[:1]""",
    converts=True,
    first_output_only=True,
    share=0.3,
)
