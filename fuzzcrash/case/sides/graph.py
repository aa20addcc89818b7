"""A traced function, which Grappler optimizes."""

from fuzzcrash.case.config import Mode
from fuzzcrash.case.sides.side import Side

SIDE = Side(
    "actual = tf.function(run, autograph=False)(*inputs)",
    mode=Mode.GRAPH,
    rechecks_unasked=True,
    cost=30,
    position=2,
)
