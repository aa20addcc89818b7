"""Confirm a failure in fresh forks, and measure how surely its script reproduces."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from fuzzcrash.case import render
from fuzzcrash.case.model import Case, Mode, select_calls
from fuzzcrash.case.traits import could_be_a_hang
from fuzzcrash.catalog.load import Catalog, load_catalog
from fuzzcrash.generate import seeds
from fuzzcrash.sandbox.child import Child, Options
from fuzzcrash.sandbox.environment import Environment, probe
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.sandbox.runner import Limits, Sandbox, open_sandbox
from fuzzcrash.triage import dry_rules, repro
from fuzzcrash.triage.crash_log import FoundLate, parse
from fuzzcrash.triage.diagnosis import Observation, diagnose
from fuzzcrash.triage.finding import UNCONFIRMED, Diagnosis, Finding, Reproduction, Setup
from fuzzcrash.triage.identity import LAYOUT_DEPENDENT, Category, Kind, Severity, Signature
from fuzzcrash.triage.model_fault import Investigation, Shrinker

HANG_FACTOR = 2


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
        return Setup(
            self.versions,
            "gpu" if (case.needs_gpu if case else self.scripts_on_gpu) else "cpu",
            [name for name in environment.modules if roots is None or name.partition(".")[0] in roots],
            [path for name, path in environment.libraries.items() if roots is None or name in roots],
            *([model.path, model.digest] if model else []),
        )

    @property
    def guards(self) -> tuple[str, ...]:
        return ("exact", "underflow") if self.sandbox.environment.shim() else ()

    def is_dry(self, case: Case | None) -> bool:
        """Whether a case, or else a script, runs on the dry driver."""
        return self.sandbox.is_dry and (case.needs_gpu if case else self.scripts_on_gpu)

    def sandbox_for(self, case: Case | None) -> Sandbox:
        """The sandbox with its GPU and its model set up for a case, or else for a script."""
        if case is None:
            return self.sandbox.with_pin(for_scripts=self.scripts_on_gpu)
        return replace(self.sandbox.with_pin(unpooled=case.unpooled), serves=case.runs_a_model)

    def run(self, case: Case, source: str, watch: int = 0, is_script: bool = False) -> Outcome:
        """Run a source in a fresh fork that is set up for a case."""
        sandbox = self.sandbox_for(case).for_a_script_that_loads() if is_script else self.sandbox_for(case)
        for _ in range(2):
            (outcome,) = sandbox.fork(
                [source], case.onednn is not False, case.guard, watch, case.threads, case.needs_gpu, case.pooled
            )
            if outcome.signal != "SIGKILL":  # That may be the doing of another job, or of an administrator.
                break
        return outcome

    def child_for(self, case: Case) -> Child:
        """A child that is set up for a case, and lives on until a variant of it fails."""
        options = Options(self.sandbox.limits.memory, case.guard, threads=case.threads, pooled=case.pooled)
        return self.sandbox_for(case).child(case.onednn is not False, options, case.needs_gpu)

    def explain(self, outcome: Outcome, case: Case) -> Observation | None:
        """Diagnose a failure, with one more run where guard pages leave a doubt. None if it may be the dry driver's."""

        def rerun(sandbox: Sandbox) -> Outcome:
            return replace(self, sandbox=sandbox).run(case, render.body(case))

        if self.is_dry(case) and dry_rules.objection(outcome, case, self.ops, self.sandbox, rerun):
            return None
        seen = diagnose(outcome, case, self.ops)
        block = seen.fault.block
        if block and seen.fault.found_late is FoundLate.CANARY:
            watched = self.run(case, render.body(case), watch=block.size)
            return diagnose(watched, case, self.ops) if watched.failed else seen
        if block and seen.identity.category is Category.USE_AFTER_FREE:
            # A wild index can land in a freed block by chance, but not in the same place under both layouts.
            other = replace(case, guard="exact" if case.guard == "underflow" else "underflow")
            again = diagnose(self.run(other, render.body(other)), case, self.ops).fault.block
            return seen if again == block else diagnose(outcome, case, self.ops, trust_block=False)
        return seen

    def observe(self, case: Case) -> Observation | None:
        """How a case fails in a fresh fork, if it does."""
        outcome = self.run(case, render.body(case))
        return self.explain(outcome, case) if outcome.failed else None

    def with_limit_of(self, seconds: float) -> "Examiner":
        """An examiner that gives a case no more than this time."""
        limits = replace(self.sandbox.limits, timeout=min(self.sandbox.limits.timeout, seconds))
        return replace(self, sandbox=replace(self.sandbox, limits=limits))

    def with_longer_limit(self) -> "Examiner":
        """The examiner that confirms a hang."""
        limits = replace(self.sandbox.limits, timeout=HANG_FACTOR * self.sandbox.limits.timeout)
        return replace(self, sandbox=replace(self.sandbox, limits=limits))

    def observe_patiently(self, case: Case) -> Observation | None:
        """The same as `observe`, but a case hangs only if it also outlasts a longer limit in a second fork."""
        seen = self.observe(case)
        return self.with_longer_limit().observe(case) if seen and seen.identity.kind is Kind.HANG else seen

    def unconfirmed(self, seen: Observation, case: Case) -> Finding:
        """The finding for a crash that has happened only once."""
        found = self.finding(seen, case if seen.fault.block else replace(case, guard=""), None)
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

    def locate(self, finding: Finding, shrink: Shrinker | None = None) -> None:
        """Name the op, the node and the inputs of a model's finding. `shrink` makes the op's own call smaller."""
        case, diagnosis = finding.case, finding.diagnosis
        if case and case.runs_a_model and finding.identity.kind is not Kind.OOM:
            seen = Observation(finding.identity, diagnosis.signal, diagnosis.evidence, parse(diagnosis.log), "")
            Investigation(self.sandbox_for(case), self.ops, self.observe, case, seen).explain(finding, shrink)

    def measure(self, finding: Finding, shrink: Shrinker | None = None) -> Finding:
        """Run the very text of the script without guard pages, and record how often it dies of the finding's signal."""
        if finding.repro.hits and finding.identity.kind is Kind.CRASH:
            script = repro.script(finding, self.sandbox.environment)
            plain = replace(finding.case or Case(()), guard="")
            # A user's TensorFlow has many threads. A finding of low severity gets one more try only if in doubt.
            outcomes = [self.run(replace(plain, threaded=True), script, is_script=True)]
            if finding.identity.severity is not Severity.LOW or outcomes[0].signal != finding.diagnosis.signal:
                outcomes.append(self.run(plain, script, is_script=True))
            finding.repro.hits += sum(
                outcome.ending is Ending.CRASHED and outcome.signal == finding.diagnosis.signal for outcome in outcomes
            )
            finding.repro.tries += len(outcomes)
        if finding.case and finding.needs_gpu and not self.observe(finding.case.on_the_cpu()):
            finding.mark_gpu_only()
        self.locate(finding, shrink)
        # Forks share one heap layout, so they cannot show that such a fault is sure. A new interpreter can.
        finding.repro.flaky = (
            finding.repro.hits < finding.repro.tries
            or finding.identity.category in LAYOUT_DEPENDENT
            or finding.identity.kind is Kind.OOM
        )
        return finding

    def examine(self, case: Case) -> list[Finding]:
        """The bugs that a case shows alone, with and without guard pages. An overrun can come before a CHECK."""
        if case.threaded and (on_one_thread := self.examine(replace(case, threaded=False))):
            return on_one_thread
        if case.unpooled and (in_a_pool := self.examine(replace(case, unpooled=False))):
            return in_a_pool
        if case.main and case.mode != Mode.EAGER and not case.before:
            # In a graph nothing shows which call was running. It may be one that only makes a handle.
            prefix = select_calls(case, range(case.main))
            if (alone := self.observe(prefix)) and alone.identity.kind is not Kind.HANG:
                return self.examine(prefix)
        found = self._failures(case)
        # A bug that the CPU shows too is better reported there, where anybody can run it.
        on_the_cpu = self.examine(case.on_the_cpu()) if found and case.needs_gpu else []
        found = [one for one in found if not any(other.identity.is_same(one.identity) for other in on_the_cpu)]
        if self.is_dry(case):
            found = [one for one in found if self.controls.survive(one.identity, case.mode, self.sandbox)]
        return [*map(self.measure, found), *on_the_cpu]

    def _failures(self, case: Case) -> list[Finding]:
        bare = replace(case, guard="")
        plain = self.observe_patiently(bare) if could_be_a_hang(case) else self.observe(bare)
        if plain and plain.identity.kind is Kind.HANG and not could_be_a_hang(case):
            return []
        if plain and plain.identity.kind is not Kind.CRASH:
            return [self.finding(plain, bare, plain)]
        has_guards = not case.needs_gpu or self.is_dry(case)
        found, guarded = [], self._bad_accesses(case) if has_guards else []
        # Guard pages stop at the first bad access, and a later one may be worse.
        if plain and not any(_is_access(plain) and not plain.identity.is_worse_than(s.identity) for s, _ in guarded):
            found.append(self.finding(plain, bare, plain))
        for seen, case in guarded:
            alike = plain and plain.identity.crash_key() == seen.identity.crash_key()
            found.append(self.finding(seen, bare if alike else case, plain if plain and _is_access(plain) else None))
        return found

    def _bad_accesses(self, case: Case) -> list[tuple[Observation, Case]]:
        """The worst bad access that guard pages show, and an earlier one in another function."""
        guards = list(dict.fromkeys([*sorted(self.guards, key=lambda guard: guard != case.guard), case.guard]))
        worst: dict[Signature, tuple[Observation, Case]] = {}
        while guards and guards[0]:
            guarded = replace(case, guard=guards.pop(0))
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
            if guarded.guard == "exact" and identity.category is Category.OUT_OF_BOUNDS_READ:
                guards = ["overflow"]  # A read of the slack is harmless there, and a write may follow it.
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
