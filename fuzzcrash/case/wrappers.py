"""Wrappers: steps that put a block around all the calls before them, such as a gradient tape or a loop."""

from typing import NamedTuple


class Wrapper(NamedTuple):
    """The source templates of one wrapper: the line that opens its block, and the expression that follows the block.

    `{name}` is the tape or the function, `{result}` what the step is applied to, and `{keywords}` its other arguments.
    `{x}` is the first tensor that the block uses, `{floats}` all those that have a gradient, and `{writer}` the
    argument of that name.
    """

    name: str
    opening: str
    expression: str
    first_line: str = ""
    last_line: str = ""

    def mentions(self, field: str) -> bool:
        return any(f"{{{field}}}" in text for text in self)


def _taped(method: str) -> Wrapper:
    expression = "{name}." + method + "({result}, {floats}{keywords})"
    return Wrapper("tape", "with tf.GradientTape() as {name}:", expression, first_line="{name}.watch({floats})")


def _function(parameters: str, expression: str) -> Wrapper:
    return Wrapper("body", "def {name}(" + parameters + "):", expression, last_line="return {result}")


WRAPPERS = {
    "gradient": _taped("gradient"),
    "jacobian": _taped("jacobian"),
    "jvp": Wrapper(
        "accumulator",
        "with tf.autodiff.ForwardAccumulator({x}, tf.ones_like({x})) as {name}:",
        "{name}.jvp({result}{keywords})",
    ),
    "cond": _function("", "tf.cond(true_fn={name}, false_fn={name}{keywords})"),
    "loop": _function("", "tf.while_loop(lambda _: True, lambda _: [{name}()], [{name}()]{keywords})"),
    "map_fn": _function("{x}", "tf.map_fn({name}, tf.stack([{x}, {x}]){keywords})"),
    "vectorized_map": _function("{x}", "tf.vectorized_map({name}, tf.stack([{x}, {x}]){keywords})"),
    "as_default": Wrapper("", "with {writer}.as_default():", "{writer}.flush()"),
}
