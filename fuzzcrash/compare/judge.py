"""Decide whether the answer to a case is right, by the oracle that its side names."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import SIDES
from fuzzcrash.case.sides.side import Oracle
from fuzzcrash.catalog.targets import Target
from fuzzcrash.compare.comparison import Comparison, Reason, Skipped
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.oracles import central_differences, eager_mode, numpy_and_scipy
from fuzzcrash.compare.side_runner import Answer, SideRunner
from fuzzcrash.triage.confirm.confirm import Examiner


class _Rules(NamedTuple):
    compare: Callable[[Case, Answer, SideRunner], Comparison]
    """It is given eager mode's answer."""
    knows: Callable[[Case, Mapping[str, str]], bool] = lambda *_: True
    """Whether it has answers for the target of a valid call, given the documentation of each API."""
    takes: Callable[[Case, SideRunner], bool] = lambda *_: True
    """False for a case of which it is plain, without running it, that it would be skipped."""
    rules_out: Callable[[Target, SideRunner], Reason | None] = lambda *_: None
    """Why no case of a target can get a verdict, where TensorFlow can say so without running one."""


_ORACLES = {
    Oracle.EAGER_MODE: _Rules(eager_mode.compare),
    Oracle.CENTRAL_DIFFERENCES: _Rules(
        central_differences.compare, takes=central_differences.takes, rules_out=central_differences.rules_out
    ),
    Oracle.NUMPY_AND_SCIPY: _Rules(numpy_and_scipy.compare, numpy_and_scipy.has_a_pair, numpy_and_scipy.takes),
}


def suits(side: str, valid: Case, docs: Mapping[str, str]) -> bool:
    """Whether a side and its oracle have anything to say of the target of a valid call."""
    return SIDES[side].suits(valid) and _ORACLES[SIDES[side].oracle].knows(valid, docs)


class Judge:
    def __init__(self, examiner: Examiner, direct: bool = False) -> None:
        """`direct` is for a search, which takes short cuts. Its verdicts are confirmed by a judge that takes none."""
        self.runner = SideRunner(examiner, direct)

    def close(self) -> None:
        self.runner.close()

    def takes(self, case: Case) -> bool:
        """Whether a case is worth running on its side. It is not run to tell."""
        side = SIDES[case.side]
        return side.takes(case) and _ORACLES[side.oracle].takes(case, self.runner)

    def rules_out(self, target: Target, side: str) -> Reason | None:
        """Why a side can judge no case of a target, if that is known before any has run."""
        return _ORACLES[SIDES[side].oracle].rules_out(target, self.runner)

    def compare(self, case: Case, asked: Answer | None = None) -> Comparison:
        """Check a case on its side. Raises Died on a crash. `asked` is eager mode's answer, if the caller has it."""
        answer = asked or self.runner.ask(case)
        if answer is None:
            return Skipped(Reason.NO_TENSORS)
        return _ORACLES[SIDES[case.side].oracle].compare(case, answer, self.runner)

    def verdict(self, case: Case) -> Mismatch | None:
        """The mismatch that a case shows. None does not say that it agrees, for it may have been skipped."""
        found = self.compare(case)
        return found if isinstance(found, Mismatch) else None
