"""A traced function, which Grappler optimizes."""

from fuzzcrash.case.config import Mode
from fuzzcrash.case.sides.side import Compiler, Side

# The remapper comes first, because it often breaks what another pass has rightly made.
_OPTIONS = """remapping arithmetic_optimization layout_optimizer loop_optimization shape_optimization
dependency_optimization constant_folding function_optimization""".split()

SIDE = Side(
    "actual = tf.function(run, autograph=False)(*inputs)",
    first="function = tf.function(run, autograph=False)\nactual = function(*inputs)",
    again="actual = function(*inputs)",
    programs=Compiler(
        passes=f"passes = {_OPTIONS}",
        without=lambda names: f"tf.config.optimizer.set_experimental_options({dict.fromkeys(names, False)!a})",
        switch='tf.config.optimizer.set_experimental_options({{"{}": False}})',
        depends_on_onednn=True,
        rewrites="of_grappler",
    ),
    mode=Mode.GRAPH,
    rechecks_unasked=True,
    cost=30,
    position=2,
)
