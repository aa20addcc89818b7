"""Run a slice of whole programs: grow a pack of them, run it on a side, and follow up those that fail."""

import functools
import time
from collections.abc import Iterator, Sequence
from random import Random

from fuzzcrash.case import programs
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import SIDES
from fuzzcrash.compare.comparison import Comparison, Reason, Skipped
from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.compare.programs import verdicts
from fuzzcrash.compare.programs.runner import Manner, ProgramRunner, Report
from fuzzcrash.compare.programs.vocabulary import load_vocabulary
from fuzzcrash.compare.side_runner import Died
from fuzzcrash.generate.mutate import pool
from fuzzcrash.generate.programs.breaking import broken
from fuzzcrash.generate.programs.draft import Workshop
from fuzzcrash.generate.programs.grow import Grown, Outline, grow, outlines
from fuzzcrash.generate.programs.steering import Feature, Steering
from fuzzcrash.generate.programs.vocabulary import Vocabulary
from fuzzcrash.generate.weights import WEIGHTS, chance
from fuzzcrash.lanes.compare_slice import count_comparison
from fuzzcrash.lanes.program_faults import Features, ProgramFaults
from fuzzcrash.lanes.slice import ReportFindings, Slice, SliceResult, SlowCase
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.store.status import Activity
from fuzzcrash.triage.confirm.confirm import Examiner

_OUTLINES_IN_A_DRAW = 200
_MOST_TRIES_FOR_A_PROGRAM = 3
_MOST_ROUNDS_OF_CRASHES = 3


@functools.lru_cache(maxsize=8)
def _outlines(key: str) -> list[Outline]:
    return pool.draw(outlines(), _OUTLINES_IN_A_DRAW, key)


class _Side:
    """What a lane keeps for one side from slice to slice."""

    def __init__(self, examiner: Examiner, name: str, with_rewrites: bool) -> None:
        quick = Manner(is_hurried=True, quickly=True, with_rewrites=with_rewrites)
        self.usual = self.other = ProgramRunner(examiner, name, quick)
        """The usual runner grows all programs. The other has a share of the packs, to show what that one hides."""
        self.share_of_the_other = 0.0
        if self.usual.compiler.depends_on_onednn:
            self.other = ProgramRunner(examiner, name, quick._replace(onednn=False))
            self.share_of_the_other = WEIGHTS.pack_without_onednn
        elif not self.usual.is_stock:
            self.other = ProgramRunner(examiner, name, Manner(is_hurried=True))
            self.share_of_the_other = WEIGHTS.stock_compiler
        self.steering = Steering()
        self.faults = ProgramFaults(self.steering)
        self.grown = 0

    def close(self) -> None:
        self.usual.close()
        self.other.close()


class _Programs:
    """One slice at work."""

    def __init__(self, work: Slice, side: _Side, vocabulary: Vocabulary, report: ReportFindings) -> None:
        assert work.programs
        self._work, self._side, self._report, self._rng = work, side, report, Random(work.seed)
        self._always_holds_it, self._reports_leaks = work.programs.always_hold_the_target, work.programs.report_leaks
        self.result, self._started = SliceResult(work.known), time.monotonic()
        rng, mode = self._rng, SIDES[work.side].mode
        self._shop = Workshop(
            side.usual, vocabulary, side.steering, mode, rng, lambda edge: rng.choice(pool.drawn(edge, work.pool))
        )

    def _has_budget(self) -> bool:
        work, result = self._work, self.result
        spent = time.monotonic() - self._started - result.spent[Activity.MINIMIZING]
        is_in_time = work.seconds is None or not result.calls or spent < work.seconds
        return is_in_time and result.calls < work.calls and result.cost < work.cost

    def _follow_up(
        self, failure: Died | tuple[Case, Mismatch], features: Features, runner: ProgramRunner
    ) -> Comparison | None:
        faults, is_timed = self._side.faults, self._work.seconds is not None
        skipped = faults.follow_up(failure, features, runner, self.result, self._report, is_timed)
        for _ in range(_MOST_ROUNDS_OF_CRASHES):
            for death in faults.crashes_on_the_way():
                faults.follow_up(death, {}, runner, self.result, self._report, is_timed)
        return skipped

    def _follow_up_leaks(self) -> None:
        """A function that leaks does so through an op, so only the run's own target is reported beside the ops."""
        runner = self._side.usual
        while runner.leaking:
            case = runner.leaking.popleft()
            is_named = self._always_holds_it and case.api == self._work.target.name
            is_an_op = getattr(self._shop.vocabulary.targets.get(case.api), "op", None)
            if not case.is_program and (is_named or (is_an_op and self._reports_leaks)):
                self._side.faults.follow_up_a_leak(case, runner.examiner, self.result, self._report)

    def _target(self) -> str:
        """What the next program is to hold, or "" for nothing in particular."""
        own, vocabulary = self._work.target, self._shop.vocabulary
        if self._always_holds_it or (self._shop.mode in own.modes and chance(self._rng, WEIGHTS.program_of_the_target)):
            return own.name
        # A compiler sees only ops, so a function most often leads to the fault of an op that it calls.
        names = vocabulary.ops(self._shop.mode)
        is_free = not (names and chance(self._rng, WEIGHTS.program_of_an_op))
        return "" if is_free else self._side.steering.least_tried(names, self._rng)

    def _grow(self, target: str) -> Grown | None:
        work, side = self._work, self._side
        for _ in range(_MOST_TRIES_FOR_A_PROGRAM if self._always_holds_it else 1):
            side.grown += 1
            outline = self._rng.choice(_outlines(f"{work.pool} {side.grown // (2 * _OUTLINES_IN_A_DRAW)}"))
            try:
                if grown := grow(self._shop, outline, work.side, target, self._always_holds_it):
                    return grown
            except Died as death:
                side.steering.note_fault(Feature(death.case.api, is_dynamic) for is_dynamic in (False, True))
                self._follow_up(death, {}, side.usual)
        return None

    def _pack(self) -> Iterator[Grown]:
        """Grow a few programs."""
        result = self.result
        for _ in range(min(WEIGHTS.programs_in_a_pack, self._work.calls - result.calls)):
            grown = self._grow(self._target())
            result.calls, result.cost = result.calls + 1, result.cost + SIDES[self._work.side].cost
            result.accepted += bool(grown)
            result.tally.invalid += not grown
            if grown:
                result.programs_used.update(grown.case.apis())
                yield grown

    def _count(self, found: Comparison) -> None:
        count_comparison(found, self._work.side, self.result)

    def _take(self, grown: Grown, report: Report, runner: ProgramRunner) -> None:
        found, feed = verdicts.first_look(grown.case, report)
        steering, features = self._side.steering, grown.features
        for rewrite, number in report.rewrites.items():
            if number in features:
                self.result.progress += steering.note_rewrite(rewrite, features[number])
        if isinstance(found, Mismatch):
            inputs = programs.inputs_of(grown.case)
            case = programs.changed(
                grown.case, dict(zip(inputs, [inputs.values(), *grown.more_inputs][feed], strict=True))
            )
            if found.place and runner.compiler.depends_on_onednn:
                self._try_with_the_other_kernels(case, features, runner)
            found = self._follow_up((case, found), features, runner) or found
        elif report.error:
            blamed = [features[report.statement]] if report.statement in features else features.values()
            steering.note_refusal(blamed)
        else:
            steering.note_agreement(features.values())
        self._count(found)

    def _try_with_the_other_kernels(self, case: Case, features: Features, runner: ProgramRunner) -> None:
        """A wrong rewrite that one kernel refuses may give another a wrong answer, which is the worse fault."""
        other = self._side.other if runner is self._side.usual else self._side.usual
        case = case.configured(onednn=other.manner.onednn)
        try:
            if isinstance(found := verdicts.look(case, other), Mismatch) and not found.place:
                self._follow_up((case, found), features, other)
        except Died as death:
            self._follow_up(death, features, other)

    def _check(self, pack: Sequence[Grown], runner: ProgramRunner) -> bool:
        """Run a pack, and halve it while it crashes or is too slow. Returns whether it has crashed."""
        death = None
        try:
            reports = runner.check([(one.case, one.more_inputs) for one in pack])
        except Died as error:
            reports, death = None, error
        if reports:
            for grown, report in zip(pack, reports, strict=True):
                self._take(grown, report, runner)
            return False
        if pack[1:]:
            halves = [self._check(half, runner) for half in (pack[: len(pack) // 2], pack[len(pack) // 2 :])]
            if death and not any(halves):
                self._follow_up(death, {}, runner)
        elif death:
            self._count(
                self._follow_up(self._with_its_feed(pack[0], death, runner), pack[0].features, runner)
                or Skipped(Reason.CRASHED)
            )
        else:
            self._side.steering.note_fault(pack[0].features.values())
            self.result.slow.append(SlowCase(pack[0].case))
            self._count(Skipped(Reason.NO_ANSWER))
        return death is not None

    @staticmethod
    def _with_its_feed(grown: Grown, death: Died, runner: ProgramRunner) -> Died:
        """The crash of one program, with the inputs that cause it, and with no side if eager mode crashes too."""
        names = programs.inputs_of(grown.case)
        try:
            for inputs in [list(names.values()), *grown.more_inputs]:
                runner.check([(case := programs.changed(grown.case, dict(zip(names, inputs, strict=True))), ())])
        except Died as again:
            try:
                runner.watch(case)
            except Died as in_eager_mode:
                return in_eager_mode
            return again
        return death

    def _break(self, grown: Grown, runner: ProgramRunner) -> None:
        """Run an invalid form of a program on the side. It is not counted, since it has no answer to compare."""
        target = self._work.target.name
        case = broken(grown.case, self._rng, self._shop.draw, target)
        feature = Feature(target if self._always_holds_it else "", detail="broken")
        if not (case and self._side.steering.allows(feature, self._rng)):
            return
        try:
            if runner.run_alone(case).ending in (Ending.RETURNED, Ending.RAISED):
                self._side.steering.note_agreement([feature])
        except Died as death:
            self._side.steering.note_refusal([feature])
            self._follow_up(death, {}, runner)

    def run(self) -> None:
        side = self._side
        while self._has_budget():
            side.usual.rest()
            with self.result.spending(Activity.GENERATING):
                pack = list(self._pack())
            self._follow_up_leaks()
            runner = side.other if chance(self._rng, side.share_of_the_other) else side.usual
            pack = [one._replace(case=one.case.configured(onednn=runner.manner.onednn)) for one in pack]
            if pack:
                self._check(pack, runner)
            for grown in pack if SIDES[self._work.side].mode.is_traced else ():
                if chance(self._rng, WEIGHTS.broken_target if self._always_holds_it else WEIGHTS.broken_program):
                    self._break(grown, runner)
            side.other.rest()


class ProgramLane:
    """A lane's search of programs. All its slices on a side share what it learns there, whatever their target."""

    def __init__(self, examiner: Examiner) -> None:
        self._examiner, self._sides = examiner, dict[str, _Side]()
        self._vocabulary: Vocabulary | None = None

    def close(self) -> None:
        for side in self._sides.values():
            side.close()

    def search(self, work: Slice, report: ReportFindings) -> SliceResult:
        assert work.programs
        vocabulary = self._vocabulary = self._vocabulary or load_vocabulary(self._examiner, work.programs.exclude)
        # The cases of a counted slice must not depend on what its lane has run before.
        if work.seconds is None:
            self.close()
            self._sides.clear()
            vocabulary = vocabulary.copy()
        vocabulary.learn({work.target.name: work.known.valid})
        if work.side not in self._sides:
            self._sides[work.side] = _Side(self._examiner, work.side, with_rewrites=work.feedback != "none")
        search = _Programs(work, self._sides[work.side], vocabulary, report)
        with search.result.spending(Activity.COMPARING):
            search.run()
        search.result.seconds = sum(search.result.spent.values())
        return search.result
