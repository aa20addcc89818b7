"""Confirm a failure in fresh forks, and measure how surely its script reproduces."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from fuzzcrash.case import render
from fuzzcrash.case.config import ON_A_GPU, PLAIN, SEVERAL_THREADS, WRITES_ONLY, Allocator, Device, Guard, Mode
from fuzzcrash.case.model import Case, select_calls
from fuzzcrash.case.traits import could_be_a_hang
from fuzzcrash.catalog.load import Catalog, load_catalog
from fuzzcrash.errors import OutOfTime
from fuzzcrash.generate.valid import seeds
from fuzzcrash.sandbox import clock
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.sandbox.environment import Environment, probe
from fuzzcrash.sandbox.hardware import Hardware
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.runner import Limits, Sandbox, open_sandbox
from fuzzcrash.triage.confirm import dry_rules
from fuzzcrash.triage.confirm.model_fault import Investigation
from fuzzcrash.triage.confirm.reused_children import ReusedChildren
from fuzzcrash.triage.diagnose import wild_size
from fuzzcrash.triage.diagnose.crash_log import FoundLate, parse
from fuzzcrash.triage.diagnose.diagnosis import Observation, diagnose
from fuzzcrash.triage.finding.finding import UNCONFIRMED, Diagnosis, Finding, Reproduction, Setup
from fuzzcrash.triage.finding.identity import LAYOUT_DEPENDENT, Category, Kind, Severity, Signature
from fuzzcrash.triage.script import repro, requests

HANG_FACTOR = 2
_SECONDS_OF_A_TRY = 0.6
_SLOWER_THAN_EAGER, _SLOWER_THAN_ITS_CASE = 5, 3


def _is_access(seen: Observation) -> bool:
    return seen.identity.signature.is_bad_access


@dataclass(frozen=True)
class Examiner:
    """Runs cases in fresh forks of one target environment, and turns their failures into findings."""

    sandbox: Sandbox
    ops: Mapping[str, str]
    versions: dict[str, str]
    docs: Mapping[str, str] = field(default_factory=dict)
    other: "Examiner | None" = None
    """For the version that `--compare python:PATH` names."""
    admits: Callable[[Case], bool] = lambda _: True
    """Whether a case from a file may be fuzzed."""
    controls: dry_rules.Controls = field(default_factory=dry_rules.Controls)
    scripts_on_gpu: bool = False
    """Whether a script that is no case is shown the GPU."""
    required: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The parameters that each target must be given, in order."""
    budget: Budget | None = None
    """With one, a run raises OutOfTime once that is spent, or if its case falls asleep."""
    haste: float | None = None
    """The seconds for an eager case, where a slow one is given up and is no hang. Other modes get more."""
    reused: ReusedChildren | None = None
    """Where cases run in place of fresh forks."""
    shuffle: int = 0
    """Forks share one layout of the heap. With a number here, each first shuffles it by that seed."""

    def for_lanes(self) -> "Examiner":
        return replace(self, sandbox=self.sandbox.for_lanes(), other=self.other and self.other.for_lanes())

    def start(self) -> None:
        """Start each server that is not running."""
        for examiner in filter(None, [self, self.other]):
            examiner.sandbox.start()

    def needs(self, case: Case | None) -> Setup:
        """A case's device, and what it calls of the modules and libraries. A script or a model may call any."""
        environment = self.sandbox.environment
        roots = {api.partition(".")[0] for api in case.apis()} if case else None
        model = environment.model if case and case.runs_a_model else None
        roots = None if model else roots
        setup = Setup(
            self.versions,
            Device.GPU if (case.needs_gpu if case else self.scripts_on_gpu) else Device.CPU,
            [name for name in environment.modules if roots is None or name.partition(".")[0] in roots],
            [path for name, path in environment.libraries.items() if roots is None or name in roots],
            model.path if model else "",
            model.digest if model else "",
        )
        entry = model and case and model.entry(case.calls[case.main].api)
        return requests.with_the_signature(setup, model, entry) if model and entry else setup

    @property
    def guards(self) -> tuple[Guard, ...]:
        return (Guard.EXACT, Guard.UNDERFLOW) if self.sandbox.environment.shim() else ()

    def hardware(self, case: Case | None) -> Hardware:
        """What a case, or else a script, runs on here."""
        return self.sandbox.hardware(case.process if case else ON_A_GPU if self.scripts_on_gpu else PLAIN)

    def is_dry(self, case: Case | None) -> bool:
        """Whether a case, or else a script, runs on the dry driver."""
        return self.sandbox.is_dry and (case.needs_gpu if case else self.scripts_on_gpu)

    def sandbox_for(self, case: Case | None) -> Sandbox:
        """The sandbox with its GPU and its model set up for a case, or else for a script."""
        if case is None:
            return self.sandbox.with_pin(for_scripts=self.scripts_on_gpu)
        return replace(self.sandbox, serves=case.runs_a_model)

    def _run(self, sandbox: Sandbox, case: Case, source: str, watch: int) -> Outcome:
        if self.reused and self.reused.suits(case):
            return self.reused.run(sandbox, case, source, watch)
        if self.shuffle:
            # Starting the runtime fills many holes, so some shuffles come after it.
            start = "tf.constant(0)\n" if self.shuffle % 3 == 1 else ""
            shuffle = f"native_calls.shuffle_heap({self.shuffle})"
            source = f"from fuzzcrash_harness import native_calls\n{start}{shuffle}\n{source}"
        for _ in range(2):
            (outcome,) = sandbox.fork([source], case.process, watch)
            if outcome.signal != "SIGKILL":  # That may be the doing of another job, or of an administrator.
                break
        return outcome

    def run(self, case: Case, source: str, watch: int = 0, is_script: bool = False) -> Outcome:
        """Run a source in a fork that is set up for a case. The fork is a fresh one, unless children are `reused`."""
        sandbox = self.sandbox_for(case)
        if self.haste and not case.runs_a_model:
            is_quick = case.config.mode is Mode.EAGER and not (case.side or case.needs_gpu)
            seconds = self.haste * (1 if is_quick else _SLOWER_THAN_EAGER)
            sandbox = sandbox.with_seconds(min(sandbox.limits.timeout, seconds))
        sandbox = sandbox.for_a_script_that_loads() if is_script else sandbox
        if self.budget is None:
            return self._run(sandbox, case, source, watch)
        if self.budget.is_spent:
            raise OutOfTime
        left = self.budget.left
        outcome = self._run(sandbox.with_seconds(min(sandbox.limits.timeout, left)), case, source, watch)
        # In a hurry, a slow case says nothing anyway. Otherwise one that was cut short must not pass for a hang.
        was_cut_short = left < sandbox.limits.timeout or (outcome.blocked and sandbox.impatient and not self.haste)
        if outcome.ending is Ending.HUNG and was_cut_short:
            raise OutOfTime
        return outcome

    def within(self, budget: Budget) -> "Examiner":
        """An examiner that raises OutOfTime before it would outlast a budget, or wait for a case that sleeps."""
        return replace(self, budget=budget, sandbox=replace(self.sandbox, impatient=True))

    def hurried(self, seconds: float = _SECONDS_OF_A_TRY) -> "Examiner":
        """An examiner for experiments, which gives up a case that is slow or asleep."""
        return replace(self, haste=seconds, sandbox=replace(self.sandbox, impatient=True))

    def paced_for(self, case: Case) -> "Examiner":
        """An examiner for experiments on a failing case. It is `hurried`, unless that case is itself slow or sleeps."""
        if self.haste or self.hurried().run(case, render.body(case)).ending is not Ending.HUNG:
            return self if self.haste else self.hurried()
        start = clock.processor_time()
        replace(self, reused=None).run(case, render.body(case))
        return replace(self, haste=_SECONDS_OF_A_TRY + _SLOWER_THAN_ITS_CASE * (clock.processor_time() - start))

    @contextlib.contextmanager
    def reusing(self) -> Iterator["Examiner"]:
        """An examiner whose children live on from case to case, until the block ends."""
        with contextlib.closing(ReusedChildren()) as children:
            yield replace(self, reused=self.reused or children)

    def explain(self, outcome: Outcome, case: Case) -> Observation | None:
        """Diagnose a failure, with one more run where guard pages leave a doubt. None if it may be the dry driver's."""

        def rerun(sandbox: Sandbox) -> Outcome:
            return replace(self, sandbox=sandbox, reused=None).run(case, render.body(case))

        if self.is_dry(case) and dry_rules.objection(outcome, case, self.ops, self.sandbox, rerun):
            return None
        seen = diagnose(outcome, case, self.ops)
        block = seen.fault.block
        if block and seen.fault.found_late is FoundLate.CANARY:
            watched = self.run(case, render.body(case), watch=block.size)
            return diagnose(watched, case, self.ops) if watched.failed else seen
        if block and seen.identity.category is Category.USE_AFTER_FREE:
            # A wild index can land in a freed block by chance, but not in the same place under both layouts.
            is_at_the_start = case.config.guard in (Guard.UNDERFLOW, Guard.UNDERFLOW_WRITES)
            other = case.configured(guard=Guard.EXACT if is_at_the_start else Guard.UNDERFLOW)
            again = diagnose(self.run(other, render.body(other)), case, self.ops).fault.block
            return seen if again == block else diagnose(outcome, case, self.ops, trust_block=False)
        return seen

    def observe(self, case: Case) -> Observation | None:
        """How a case fails in a fresh fork, if it does."""
        outcome = self.run(case, render.body(case))
        return self.explain(outcome, case) if outcome.failed else None

    def with_limit_of(self, seconds: float) -> "Examiner":
        """An examiner that gives a case no more than this time."""
        return replace(self, sandbox=self.sandbox.with_seconds(min(self.sandbox.limits.timeout, seconds)))

    def with_longer_limit(self) -> "Examiner":
        """The examiner that confirms a hang."""
        return replace(self, sandbox=self.sandbox.with_seconds(HANG_FACTOR * self.sandbox.limits.timeout))

    def observe_patiently(self, case: Case) -> Observation | None:
        """The same as `observe`, but a case hangs only if it also outlasts a longer limit in a second fork."""
        seen = self.observe(case)
        return self.with_longer_limit().observe(case) if seen and seen.identity.kind is Kind.HANG else seen

    def unconfirmed(self, seen: Observation, case: Case) -> Finding:
        """The finding for a crash that has happened only once."""
        case = case if seen.fault.block else case.configured(guard=Guard.NONE)
        if seen.identity.category is Category.USE_AFTER_FREE:  # That takes a second run, under the other layout.
            seen = diagnose(Outcome(Ending.CRASHED, signal=seen.signal, text=seen.log), case, self.ops, False)
        found = self.finding(seen, case, None)
        found.diagnosis.title += UNCONFIRMED
        found.repro.confirmed, found.repro.flaky = False, True
        return found

    def finding(self, seen: Observation, case: Case | None, plain: Observation | None) -> Finding:
        """`plain` is how it fails without guard pages, which is the signal that a user of the script will get."""
        seen = replace(seen, signal=plain.signal) if plain else seen
        diagnosis = Diagnosis(seen.signal, seen.title, seen.evidence, seen.log, seen.fault.site)
        known = Reproduction(case, hits=int(plain is not None), tries=1)
        found = Finding(seen.identity, diagnosis, known, self.needs(case))
        found.mark_dry(self.is_dry(case))
        return found

    def locate(self, finding: Finding) -> Finding | None:
        """Name the op, the node and the inputs of a model's finding. Returns that of its op, if that fails alone."""
        case, diagnosis = finding.case, finding.diagnosis
        if not (case and case.runs_a_model and finding.identity.kind is not Kind.OOM):
            return None
        seen = Observation(finding.identity, diagnosis.signal, diagnosis.evidence, parse(diagnosis.log), "")
        return Investigation(self.sandbox_for(case), self.ops, self.observe, case, seen).explain(finding)

    def measure(self, finding: Finding) -> Finding:
        """Run the very text of the script without guard pages, and record how often it dies of the finding's signal."""
        if finding.repro.hits and finding.identity.kind is Kind.CRASH:
            script = repro.script(finding, self.sandbox.environment)
            plain = (finding.case or Case(())).configured(guard=Guard.NONE)
            # A user's TensorFlow has many threads. A finding of low severity gets one more try only if in doubt.
            outcomes = [self.run(plain.configured(threads=SEVERAL_THREADS), script, is_script=True)]
            if finding.identity.severity is not Severity.LOW or outcomes[0].signal != finding.diagnosis.signal:
                outcomes.append(self.run(plain, script, is_script=True))
            deaths = [one for one in outcomes if one.ending is Ending.CRASHED or wild_size.evidence(one, finding.case)]
            finding.repro.hits += sum(death.signal == finding.diagnosis.signal for death in deaths)
            finding.repro.tries += len(outcomes)
        if finding.case and finding.needs_gpu and not self.observe(finding.case.on_the_cpu()):
            finding.mark_gpu_only()
        self.locate(finding)
        finding.repro.flaky = finding.repro.hits < finding.repro.tries
        return finding

    def examine(self, case: Case) -> list[Finding]:
        """The bug that a case shows alone, with or without guard pages. A GPU's case may show another on the CPU."""
        if case.config.threads > 1 and (on_one_thread := self.examine(case.configured(threads=1))):
            return on_one_thread
        is_unpooled = case.config.allocator is Allocator.UNPOOLED
        if is_unpooled and (in_a_pool := self.examine(case.configured(allocator=Allocator.USUAL))):
            return in_a_pool
        if case.main and case.config.mode != Mode.EAGER and not case.before:
            # In a graph nothing shows which call was running. It may be one that only makes a handle.
            prefix = select_calls(case, range(case.main))
            if (alone := self.observe(prefix)) and alone.identity.kind is not Kind.HANG:
                return self.examine(prefix)
        found = self._failures(case)
        # A bug that the CPU shows too is better reported there, where anybody can run it.
        on_the_cpu = self.examine(case.on_the_cpu()) if found and case.needs_gpu else []
        found = [one for one in found if not any(other.identity.is_same(one.identity) for other in on_the_cpu)]
        if self.is_dry(case):
            found = [one for one in found if self.controls.survive(one.identity, case.config.mode, self.sandbox)]
        return [*map(self.measure, found), *on_the_cpu]

    def _without_guards(self, case: Case) -> Observation | None:
        return self.observe_patiently(case) if could_be_a_hang(case) else self.observe(case)

    def _failures(self, case: Case) -> list[Finding]:
        """One finding for the worst of the ways in which a case fails, or none."""
        bare, has_guards = case.configured(guard=Guard.NONE), not case.needs_gpu or self.is_dry(case)
        guarded = self._bad_accesses(case) if case.config.guard and has_guards else []
        # A loop that has left its block may run for ever where no guard page stops it.
        plain = self.hurried().observe(bare) if guarded else self._without_guards(bare)
        if plain and plain.identity.kind is Kind.HANG and (guarded or not could_be_a_hang(case)):
            plain = None
        elif has_guards and not case.config.guard and (not plain or plain.identity.kind is Kind.CRASH):
            guarded = self._bad_accesses(case)
        shown = [*guarded, *([(plain, bare)] if plain else [])]
        if not shown:
            return []
        # Within a severity, guard pages say more than the damage that is noticed later, and they are sure.
        seen, case = min(shown, key=lambda pair: pair[0].identity.rank[0])
        is_sure = seen.identity.category not in LAYOUT_DEPENDENT
        is_plain = is_sure and plain and plain.identity.crash_key() == seen.identity.crash_key()
        dies = plain if plain and (plain is seen or _is_access(plain)) else None
        found = self.finding(seen, bare if is_plain else case, dies)
        for other, _ in shown:
            # After an overrun, plain TensorFlow may fault in any function, which must not become this bug's name.
            if other is not plain or not _is_access(plain) or plain.identity.category is Category.HEAP_CORRUPTION:
                found.note_fault(other.identity, other.title)
        return [found]

    def _bad_accesses(self, case: Case) -> list[tuple[Observation, Case]]:
        """The worst bad access that guard pages show, and then any earlier one in another function."""
        guards = list(
            dict.fromkeys([*sorted(self.guards, key=lambda guard: guard != case.config.guard), case.config.guard])
        )
        worst: dict[Signature, tuple[Observation, Case]] = {}
        while guards and guards[0]:
            guarded = case.configured(guard=guards.pop(0))
            if not (seen := self.observe(guarded)):
                continue
            identity = seen.identity
            if identity.kind is Kind.CRASH and _is_access(seen):
                if not seen.fault.block and any(other.fault.block for other, _ in worst.values()):
                    break
                if seen.fault.block:
                    worst = {signature: pair for signature, pair in worst.items() if pair[0].fault.block}
                if identity.signature not in worst or identity.rank < worst[identity.signature][0].identity.rank:
                    worst[identity.signature] = seen, guarded
            if identity.category is Category.OUT_OF_BOUNDS_READ and guarded.config.guard not in WRITES_ONLY:
                # A guard page stops at the first bad access, and a write may follow the read.
                is_dry = self.is_dry(case)  # Device memory knows only the layouts of a block's two ends.
                guards = [Guard.OVERFLOW] * (guarded.config.guard is Guard.EXACT) if is_dry else list(WRITES_ONLY)
            elif seen.fault.block or not _is_access(seen) or identity.category is Category.NULL_DEREFERENCE:
                break
        return sorted(worst.values(), key=lambda pair: pair[0].identity.rank)


@contextlib.contextmanager
def open_examiner(environment: Environment, limits: Limits | None = None) -> Iterator[tuple[Examiner, Catalog]]:
    """An examiner for a target, with its catalog. Its servers end with the block."""
    with contextlib.ExitStack() as stack:
        other = None
        if environment.other_python:
            second = probe(environment.other_python, environment.modules, list(environment.libraries.values()))
            other = stack.enter_context(open_examiner(second, limits))[0]
        sandbox = stack.enter_context(open_sandbox(environment, limits))
        catalog = load_catalog(sandbox)
        sandbox = replace(sandbox, environment=catalog.completed(environment))
        shipped = functools.cache(lambda: seeds.load([seeds.shipped_folder()], catalog))
        controls = dry_rules.Controls(lambda name: shipped().get(name, ()))
        yield (
            Examiner(
                sandbox,
                catalog.ops,
                catalog.versions,
                catalog.docs,
                other,
                catalog.admits,
                controls,
                required=catalog.required,
            ),
            catalog,
        )
