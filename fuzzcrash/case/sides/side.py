"""Side: another way to run a case, whose answer is checked. Other code asks this record, and never a side's name."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from random import Random
from typing import NamedTuple

from fuzzcrash.case.config import Device, Mode
from fuzzcrash.case.dtypes import Scalar
from fuzzcrash.case.model import Case, Tensor


class Oracle(Enum):
    """Where the right answer comes from. Each of these is a module of `fuzzcrash.compare.oracles`."""

    EAGER_MODE = auto()
    CENTRAL_DIFFERENCES = auto()
    NUMPY_AND_SCIPY = auto()


class Included(Enum):
    """Which runs compare with a side although `--compare` does not name it."""

    NEVER = auto()
    BY_DEFAULT = auto()
    """A run with neither `--compare` nor `--mode`."""
    ALWAYS = auto()
    """Every run that compares at all."""


class Compiler(NamedTuple):
    """What can be asked of a side that optimizes a program. Each text may use `run`, `inputs` and `os`."""

    passes: str = "passes = []"
    """Statements that set `passes` to those that may be at fault, likeliest first. They run in a fresh fork."""
    without: Callable[[Sequence[str]], str] = lambda _: ""
    """The statements that switch some passes off, before anything is compiled."""
    switch: str = ""
    """What a user sets to do the same. `{}` stands for the pass."""
    quickly: tuple[str, ...] = ()
    """Statements that make compiling quicker, before anything is compiled. The search takes the first that works."""
    rewrites: str = ""
    """The function of `harness/tf/rewrites.py` that tells what it has made of a program."""
    depends_on_onednn: bool = False
    """Whether it rewrites a program otherwise with oneDNN off."""
    listing: str = ""
    """An expression for the program in the compiler's own language, which its owner asks for."""


class Side(NamedTuple):
    # How it runs.
    code: str
    """Statements that set `actual` from the function `run` and the list `inputs`."""
    first: str = ""
    """What a search of programs runs in place of `code`, where that does not keep what it has compiled."""
    again: str = ""
    """Statements that then set `actual` for other `inputs`. Without them, `code` runs again."""
    reference: str = "expected = run(*inputs)"
    """Statements that set `expected`, in a script that runs both."""
    mode: Mode = Mode.EAGER
    """How `code` has TensorFlow execute the calls. A target must support that mode."""
    device: Device = Device.CPU
    """Where it runs. A side on another device has that device's name, which is how a stored case asks for one."""
    apart: bool = False
    """It is eager mode in another process. Only a standalone script runs `code`, to start that process."""
    onednn: bool = True
    """Whether its process has oneDNN on."""
    other_python: bool = False
    """Its process is another interpreter, which the command line names as `SIDE:PATH`."""
    variables: Mapping[str, str] = {}
    """The environment variables that its script sets, each with the source of its value."""
    needs: str = ""
    """Statements that raise where the side is not available."""
    advice: str = ""
    """What the user should do then."""
    timeout: float = 3.0
    """Processor seconds for one case."""

    # Which cases it gets.
    suits: Callable[[Case], bool] = lambda _: True
    """Whether it has anything to say of the target of a valid call."""
    takes: Callable[[Case], bool] = lambda _: True
    """False for a prepared case of which it is plain, without running it, that it would be refused."""
    prepare: Callable[[Case], Case] = lambda case: case
    """Puts a case into the form that it needs. That holds for the search and for an imported script."""
    by_values: bool = False
    """It looks for a wrong formula, which shows at certain values, so it gets single calls at many special points.

    Any other side looks for a compiler's fault, and gets chains of calls in ever new dtypes, ranks and settings.
    """
    far_points: bool = True
    """Whether those points include numbers such as 3e25."""
    needs_floats: bool = False
    """Whether the search turns the data of a case that has no floats into floats."""
    usual_float: str = "float32"
    """The dtype that data gets then, and in which a mismatch is stored if it shows there too."""
    cut: Callable[[Tensor, Random], Tensor] = lambda tensor, _: tensor
    """The search's last change to each tensor, for a side that goes `by_values`."""

    # How it is judged.
    oracle: Oracle = Oracle.EAGER_MODE
    """With any but eager mode, the oracle gets the answer itself, and `code` only does what may crash."""
    converts: bool = False
    """It compiles or converts a case, and its refusal to is no finding."""
    first_output_only: bool = False
    finest_float: str = "float64"
    """The widest float that it computes in."""
    holds: Callable[[Scalar], bool] = lambda _: True
    """Whether it can represent an element. One that it narrows by design would differ in every op."""
    may_not_apply: bool = False
    """It suits only some ops, which an experiment tells: a difference counts if ordinary values show none."""
    where: str = ""
    """How a title ends, if not with "under" and the side's name."""

    # Whole programs.
    programs: Compiler | None = None
    """None if it takes no programs."""
    has_answers: bool = True
    """False if it changes the answers on purpose, so that only its crashes and internal errors count."""
    companions: tuple[str, ...] = ()
    """The sides that join a run of programs which names this one."""

    # Its place in a campaign.
    included: Included = Included.NEVER
    rechecks_unasked: bool = False
    """Whether a campaign that does not name it may run its stored findings, which may be a stranger's."""
    share: float = 1.0
    """Its part of the time for comparing. One that compiles each case needs more, to try as many."""
    cost: int = 3
    """What one case costs, in eager calls. A counted run measures its time in these."""
    position: int = 100
    """Its place in a list of sides, lowest first."""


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
