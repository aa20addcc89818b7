"""A traced function, which Grappler optimizes."""

from fuzzcrash.case.sides.side import Side

SIDE = Side("actual = tf.function(run, autograph=False)(*inputs)")
