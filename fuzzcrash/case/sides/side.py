"""Side: another place to run a case, whose answer is set against that of eager mode on the CPU."""

from collections.abc import Callable
from typing import NamedTuple

from fuzzcrash.case.dtypes import Scalar


class Side(NamedTuple):
    code: str
    """Statements that set `actual` from the function `run` and the list `inputs`."""
    reference: str = "expected = run(*inputs)"
    """Statements that set `expected`, in a script that runs both."""
    converts: bool = False
    """It compiles or converts a case, and its refusal to is no finding."""
    needs: str = "pass"
    """A statement that raises where the side is not available."""
    advice: str = ""
    first_output_only: bool = False
    finest_float: str = "float64"
    """The widest float that it computes in."""
    holds: Callable[[Scalar], bool] = lambda _: True
    """Whether it can represent an element. One that it narrows by design would differ in every op."""
    timeout: float = 3.0
    """Processor seconds for one case."""
    share: float = 1.0
    """Its part of the time for comparing. One that compiles each case needs more, to try as many."""
    has_an_oracle: bool = False
    """Its answer is set against a value from outside TensorFlow, and `code` only does what may crash."""
    apart: bool = False
    """It is eager mode in another process. Only a standalone script runs `code`, to start that process."""


def in_another_process(python: str) -> str:
    """Code for a script that runs itself again. The answer comes back as built-in types, which any version reads."""
    return f"""import os, pickle, subprocess, sys
if "OTHER_SIDE" in os.environ:
    outputs = tf.nest.flatten(expected, expand_composites=True)
    plain = [(tf.reshape(x, [-1]).numpy().tolist(), x.dtype.name, x.shape.as_list()) for x in outputs]
    sys.stdout.buffer.write(pickle.dumps(plain, 4))
    sys.exit()
answer = subprocess.check_output([{python}, __file__], env=dict(os.environ, OTHER_SIDE="1"))
actual = [tf.constant(*output) for output in pickle.loads(answer)]"""
