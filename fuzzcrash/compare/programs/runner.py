"""Run programs in a child that stays alive: statement by statement, watched in eager mode, or in packs on a side."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fuzzcrash.case import codec, dtypes, program_source, programs, render
from fuzzcrash.case.config import Guard, RunConfig
from fuzzcrash.case.model import Call, Case, Local, Statement, Tensor
from fuzzcrash.case.sides import side_named
from fuzzcrash.case.sides.side import Compiler
from fuzzcrash.compare.programs import defined
from fuzzcrash.compare.side_runner import Died
from fuzzcrash.errors import SandboxLost
from fuzzcrash.harness.protocol import TOO_SLOW
from fuzzcrash.sandbox.child import Child, Options
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.server import LONGEST_IMPORT
from fuzzcrash.triage.confirm.confirm import Examiner

_MEMORY, _LARGEST_TENSOR, _LEAK_OF_A_LIFE = 2 << 30, 8 << 20, 256 << 20
_EAGER_TIMEOUT = 2.0
_MOST_LEAKS = 64
OpenShapes = dict[Local, list[int | None] | None]


class Watched(NamedTuple):
    """What a program has computed in eager mode."""

    error: str
    """Why it has not run to its end, or "". It is `TOO_SLOW` for a loop that may never end."""
    first: dict[Local, Tensor]
    last: dict[Local, Tensor]
    """The first and the last value of each name. They differ in a loop."""
    every: list[Tensor | None]
    """All values. None stands for one that is too large to send."""
    open_shapes: OpenShapes
    """The shapes that tracing does not fully know, with None for a size or for the rank."""


class Report(NamedTuple):
    """How one program of a pack has fared on a side. It agrees if it has no error and nothing is unequal."""

    invalid: str = ""
    """The error with which eager mode refuses it."""
    error: str = ""
    feed: int = 0
    statement: int | None = None
    is_traced: bool = False
    """The error came for these inputs, from this statement if that is known, and after tracing or during it."""
    unequal: Sequence[tuple[int, str, str]] = ()
    """The number of a feed, with the packed answers of eager mode and of the side."""
    rewrites: dict[str, int] = {}  # noqa: RUF012 (it is never changed)
    """What the optimizer has made of the program, each with the statement that it came from."""


def _tensor(encoded: dict[str, Any] | None) -> Tensor | None:
    if encoded is None or encoded["dtype"] not in dtypes.DATA:
        return None
    dtype, values = encoded["dtype"], encoded["values"]
    if dtype == "string":
        values = [item.encode("latin-1") for item in values]
    elif dtype in dtypes.COMPLEX:
        values = list(map(complex, values[::2], values[1::2]))
    is_uniform = len(set(values)) <= 1
    return Tensor(
        dtype, tuple(encoded["shape"]), tuple(values[:1] if is_uniform else values) or (dtypes.coerce(0, dtype),)
    )


class Manner(NamedTuple):
    """How a runner's child is set up."""

    onednn: bool = True
    is_hurried: bool = False
    """It is for a search, whose programs are small and so are soon given up."""
    quickly: bool = False
    """The side compiles in a way that takes less time, so what it shows must be confirmed."""
    with_rewrites: bool = False
    guard: Guard = Guard.NONE


class ProgramRunner:
    def __init__(self, examiner: Examiner, side: str, manner: Manner) -> None:
        self.examiner, self.side, self.manner = examiner, side, manner
        self.compiler = side_named(side).programs or Compiler()
        self._speedups = list(self.compiler.quickly if manner.quickly else ())
        self._reader = self.compiler.rewrites if manner.with_rewrites else ""
        self._child: Child | None = None
        self._is_new_draft, self._is_speedup_sure = True, False
        self.leaking: deque[Case] = deque(maxlen=_MOST_LEAKS)
        """The latest calls that were kept out of a growing program, because their results looked uninitialised."""

    def close(self) -> None:
        if self._child:
            self._child.close()

    def rest(self) -> None:
        """Between two packs, end a child that holds a GPU or has leaked."""
        if self._child and (self._child.config.device.is_scarce or self._child.is_bloated(_LEAK_OF_A_LIFE)):
            self.close()

    @property
    def is_stock(self) -> bool:
        """Whether the side compiles as it does for a user."""
        return not self._speedups

    @property
    def preamble(self) -> str:
        """The statements that set the compiler up in a new process."""
        return "\n".join(["import os", *self._speedups[:1]])

    def _new_child(self) -> Child:
        sandbox = self.examiner.sandbox
        config = RunConfig(device=side_named(self.side).device, onednn=self.manner.onednn, guard=self.manner.guard)
        is_direct = sandbox.hardware(config).all_on_the_host
        options = Options(min(sandbox.limits.memory, _MEMORY), largest=_LARGEST_TENSOR, direct=is_direct)
        self._child = child = sandbox.child(config, options)
        imports = "from fuzzcrash_harness.tf.programs import Workbench"
        bench = f"share(bench=Workbench(dict(globals()), {self._reader!r}))"
        # A compiler aborts on a flag that its version does not know, so a speedup is tried once before it is trusted.
        trial = side_named(self.side).needs if self._speedups and not self._is_speedup_sure else ""
        start = "\n".join([self.preamble, imports, "once.warm_up()", bench, trial])
        if child.run([start], LONGEST_IMPORT)[0].ending is Ending.RETURNED:
            self._is_speedup_sure = True
            return child
        self.close()
        if not trial:
            raise SandboxLost
        del self._speedups[0]
        return self._new_child()

    def _live(self) -> Child:
        return self._child if self._child and self._child.alive else self._new_child()

    def _run(self, source: str, seconds: float, case: Callable[[], Case]) -> Outcome:
        """Raises Died, with the `case` that was running, on a crash."""
        (outcome,) = self._live().run([source], min(seconds, self.examiner.sandbox.limits.timeout), cpu_clock=True)
        if outcome.ending is Ending.CRASHED:
            raise Died(self.examiner, case().configured(onednn=self.manner.onednn), outcome, "")
        return outcome

    def _seconds(self, programs: int) -> float:
        return side_named(self.side).timeout * (0.25 + 0.05 * programs) if self.manner.is_hurried else math.inf

    def _ask(self, request: str, seconds: float, case: Callable[[], Case]) -> Any:
        outcome = self._run(f"__answer__ = bench.{request}", seconds, case)
        return json.loads(outcome.text) if outcome.ending is Ending.RETURNED else None

    # These three make it the machine of a draft.

    def begin(self) -> None:
        self._is_new_draft = True

    def evaluate(self, statements: Sequence[Statement], so_far: Callable[[], Case]) -> programs.Values | None:
        source, afresh, self._is_new_draft = program_source.steps_for_the_harness(statements), self._is_new_draft, False
        if (answer := self._ask(f"grow({source!a}, {afresh})", _EAGER_TIMEOUT, so_far)) is None:
            return None
        notes, leaks = answer
        if leaks:
            self.leaking.append(so_far())
            return None
        values = {Local(number, part): _tensor(encoded) for number, part, encoded in notes}
        return {local: value for local, value in values.items() if value}

    def is_defined(self, call: Call) -> bool:
        return not defined.why_not(call, self.examiner.docs)

    def watch(self, case: Case, traced: bool = False) -> Watched:
        """Run a program in eager mode, as far as it goes. With `traced`, also trace it."""
        request = f"watch({program_source.for_the_harness(case)!a}, {traced})"
        answer = self._ask(request, 2 * _EAGER_TIMEOUT, lambda: replace(case, side=""))
        error, notes, shapes = answer or (TOO_SLOW, [], [])
        made = [(Local(number, part), _tensor(encoded)) for number, part, encoded in notes]
        known = [(local, value) for local, value in made if value]
        open_shapes = {Local(number, part): shape for number, part, shape in shapes}
        return Watched(error, dict(reversed(known)), dict(known), [value for _, value in made], open_shapes)

    def check(self, pack: Sequence[tuple[Case, Iterable[Sequence[Tensor]]]]) -> list[Report] | None:
        """A report on each program, given with its other inputs. None if the side runs out of time or memory."""
        side, sources = side_named(self.side), [program_source.for_the_harness(*one) for one in pack]
        request = f"check({sources!a}, {side.first or side.code!a}, {side.again or side.code!a})"
        reports = self._ask(request, self._seconds(len(pack)), lambda: programs.merged([case for case, _ in pack]))
        return reports and [Report(**one) for one in reports]

    def run_alone(self, case: Case) -> Outcome:
        """Run a program on its side only, whether or not eager mode would accept it."""
        return self._run(render.body(case), self._seconds(1), lambda: case)

    def lowered(self, case: Case, open_shapes: OpenShapes) -> Case | None:
        """The raw ops that a program is traced to, if its inputs have these shapes. None if a case cannot hold them."""
        shapes = [open_shapes.get(Local(number), list(one.shape)) for number, one in programs.inputs_of(case).items()]
        request = f"lower({program_source.for_the_harness(case)!a}, {shapes})"
        try:
            return codec.decode(self._ask(request, _EAGER_TIMEOUT, lambda: replace(case, side="graph")))
        except codec.Malformed:
            return None
