"""Automatic differentiation, against central differences."""

from collections.abc import Sequence

from fuzzcrash.case import dtypes
from fuzzcrash.case.model import Case, Const
from fuzzcrash.case.sides.preparing import widened, with_data_as_tensors
from fuzzcrash.case.sides.side import Included, Oracle, Side

MODES = {
    "reverse": """def reverse(f):
    def slope(t):
        with tf.GradientTape() as tape:
            tape.watch(t)
            y = f(t)
        return tape.gradient(y, t, unconnected_gradients="zero")
    return slope
""",
    "forward": """def forward(f):
    def slope(t):
        with tf.autodiff.ForwardAccumulator(t, tf.ones_like(t)) as accumulator:
            y = f(t)
        return accumulator.jvp(y, unconnected_gradients="zero")
    return slope
""",
}
ALONG = """def along(t, moves, output=0):
    \"""A weighted sum of the output, as each (input, element or None for all, direction) moves by t.\"""
    moved = list(inputs)
    for at, element, direction in moves:
        x = moved[at]
        is_moved = tf.reshape(tf.range(tf.size(x)), x.shape) == element if element is not None else True
        moved[at] = tf.where(is_moved, x + tf.cast(t, x.dtype) * direction, x)
    y = tf.reshape(tf.nest.flatten(run(*moved), expand_composites=True)[output], [-1])
    weights = tf.cast(1 + tf.range(tf.size(y)) % 3, y.dtype) * (1 + 0.5j if y.dtype.is_complex else 1)
    return tf.math.real(tf.reduce_sum(y * weights))
"""
"""The function of one real number that is differentiated. Complex inputs then need no convention."""


def _in_double_precision(case: Case) -> Case:
    """A difference quotient needs float64. A Keras layer or loss computes in the dtype that it was made with."""
    case = with_data_as_tensors(case)
    if case.calls[-1].api == "call" and (".layers." in case.calls[0].api or ".losses." in case.calls[0].api):
        case = case.with_call(0, case.calls[0].put("dtype", Const("float64")))
    return widened(case)


def _has_numbers(valid: Case) -> bool:
    return any(one.dtype not in ("string", *dtypes.QUANTIZED) for one in with_data_as_tensors(valid).tensors())


SIDE = Side(
    "\n".join([*MODES.values(), ALONG])
    + """
moves = [(at, None, 1) for at, x in enumerate(inputs) if x.dtype in (tf.float64, tf.complex128)]
for derivative in reverse, forward, lambda f: reverse(reverse(f)), lambda f: forward(reverse(f)):
    try:
        actual = derivative(lambda t: along(t, moves))(tf.constant(0.0, tf.float64))
    except (LookupError, TypeError, ValueError, tf.errors.OpError):
        pass""",
    needs="tf.autodiff.ForwardAccumulator",
    timeout=10.0,
    suits=_has_numbers,
    prepare=_in_double_precision,
    by_values=True,
    far_points=False,
    needs_floats=True,
    usual_float="float64",
    oracle=Oracle.CENTRAL_DIFFERENCES,
    included=Included.BY_DEFAULT,
    rechecks_unasked=True,
    share=3,
    cost=30,
    position=9,
)


def derivative(order: Sequence[str], moves: Sequence[tuple[int, int | None, bool]], output: int) -> str:
    """The expression for one derivative. A move is an input, its element, and whether the direction is imaginary."""
    listed = [(at, element, 1j if is_imaginary else 1) for at, element, is_imaginary in moves]
    function = f"lambda t: along(t, {listed}, output={output})" if output else f"lambda t: along(t, {listed})"
    return f"{'('.join(order)}({function}{')' * len(order)}(tf.constant(0.0, tf.float64))"
