"""Finding: one confirmed bug, with all that is known of it."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from fuzzcrash.case.config import PLAIN, Device, Guard, RunConfig
from fuzzcrash.case.model import Case
from fuzzcrash.case.traits import kinds_of_data
from fuzzcrash.enums import TextEnum
from fuzzcrash.sandbox import hardware
from fuzzcrash.sandbox.hardware import Hardware
from fuzzcrash.triage.finding.identity import (
    LAYOUT_DEPENDENT,
    MEMORY_ERRORS,
    Category,
    Identity,
    Kind,
    Severity,
    Signature,
)
from fuzzcrash.triage.finding.replay_verdicts import ReplayVerdict, version_key

UNCONFIRMED = " (unconfirmed)"
"""Ends the title of a finding that has not happened again."""
_MOST_OTHER_FAULTS = 4
GPU_ONLY, DRY = " (GPU only)", " (dry)"
NO_DEVICE_CODE = (
    "Found on the dry driver: TensorFlow's host code ran, and no device code. No real GPU has confirmed it."
)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class FindingStatus(TextEnum):
    """What the user has done about a finding. A fixed one that fails again has regressed."""

    NEW = "new"
    REPORTED = "reported"
    IGNORED = "ignored"
    FIXED = "fixed"
    REGRESSED = "regressed"


class Trigger(TextEnum):
    """What about a call makes it fail."""

    VALUES = "values"
    DTYPE = "dtype"
    SHAPE = "shape"
    ATTRIBUTE = "attribute"
    UNKNOWN = "unknown"


class FailsIn(TextEnum):
    """Whether a call fails in eager mode, inside a graph, or in both."""

    BOTH = "both"
    EAGER = "eager"
    GRAPH = "graph"
    XLA = "xla"
    UNKNOWN = "unknown"


class Differs(TextEnum):
    """What is not the same in the two answers of a mismatch. A shape counts with its dtype."""

    ENDING = "ending"
    OUTPUTS = "outputs"
    SHAPE = "shape"
    VALUES = "values"


@dataclass(frozen=True)
class Reach:
    trigger: Trigger = Trigger.UNKNOWN
    graph: FailsIn = FailsIn.UNKNOWN


@dataclass(frozen=True)
class Expected:
    """The right value of one element or of one derivative, and who says so."""

    values: tuple[int | float | complex, ...]
    origin: str
    order: tuple[str, ...] = ()
    """For a derivative, the mode of each differentiation."""
    moves: tuple[tuple[int, int | None, bool], ...] = ()
    """For a derivative: each input that moves, its element or None for all, and whether the direction is imaginary."""
    element: int = 0


@dataclass(frozen=True)
class Comparison:
    """How the answers of a mismatch differ, which is what its script asserts."""

    differs: Differs = Differs.VALUES
    output: int = 0
    tolerance: tuple[float, float] | None = None
    """Relative and absolute. None where the answers must be equal."""
    promise: str = ""
    """What the API's documentation says that it returns."""
    other: str = ""
    """The version of TensorFlow that it was compared with."""
    expected: Expected | None = None


class CauseKind(TextEnum):
    """What is wrong with an argument, against the nearest valid call."""

    DTYPE = "dtype"
    RANK = "rank"
    NESTING = "nesting"
    SIZE = "size"
    EMPTY = "empty"
    HUGE = "huge"
    NEGATIVE = "negative"
    ZERO = "zero"
    NON_FINITE = "non-finite"
    VALUE = "value"
    ORIGIN = "origin"
    """It is the result of a call that makes another kind of handle or tensor than the valid one."""
    NOTHING = "nothing"
    """A valid call fails too, in the finding's mode or among its other calls."""


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    argument: str
    text: str
    """One line for people, which also tells of any other argument that it takes."""

    @property
    def line(self) -> str:
        return f"Cause: {self.text}"


class Way(TextEnum):
    """How a proof makes a memory error show without fuzzcrash, plainest first."""

    AS_IT_IS = "as-it-is"
    LARGER = "larger"
    LOOP = "loop"
    PERTURBED = "perturbed"
    FENCED = "fenced"
    KNOWN_VALUES = "known-values"
    GUARD_ALLOCATOR = "guard-allocator"


TRIALS = 5
"""In how many new interpreters a proof must fail."""


@dataclass(frozen=True)
class Proof:
    """The form of a memory error's script that fails with only TensorFlow, NumPy and the standard library."""

    way: Way
    case: Case | None
    """The case of the script, which may be larger than the finding's. None for an imported script."""
    pinned: bool = True
    """Whether the script sets oneDNN, the allocator and the threads as the fork had them."""
    argument: str = ""
    """The input that it places in memory of its own."""
    guard: Guard = Guard.NONE
    """Which end of that input, or of each block, meets the closed page."""
    heap: bool = False
    """Whether its allocator guards every block of the heap, and not only tensors."""
    hits: int = 0
    """In how many of `tries` new interpreters it has failed. Before the first, only forks have shown it."""
    tries: int = 0

    @property
    def name(self) -> str:
        """What tells it from the other proofs that one case may have."""
        size = str(zlib.crc32(ascii(self.case.calls).encode())) if self.case and self.way is Way.LARGER else ""
        parts = [self.way, "pinned" * self.pinned, self.guard, self.argument, "heap" * self.heap, size]
        return " ".join(filter(None, parts))

    @property
    def needs_guards(self) -> bool:
        return self.way in (Way.FENCED, Way.KNOWN_VALUES, Way.GUARD_ALLOCATOR)


@dataclass(frozen=True)
class Releases:
    """What bisection has found. Each is a version, or "" where none is known."""

    first: str = ""
    last: str = ""
    """These two are the ends of the releases that have the bug."""
    clean_before: str = ""
    fixed: str = ""
    """These two are the nearest releases on each side that do not have it."""
    unknown: str = ""
    """The releases next to those, which could not tell, with spaces between them."""

    def __str__(self) -> str:
        having = f"in {self.first} to {self.last}" if self.first != self.last else f"in {self.first}"
        before = f"not in {self.clean_before}" if self.clean_before else "no earlier release is known to be clean"
        after = f"fixed in {self.fixed}" if self.fixed else "no later release is known to be clean"
        return "; ".join([having, before, after, *[f"unknown: {self.unknown}"] * bool(self.unknown)])


class Novelty(TextEnum):
    """Whether a baseline has a finding's bug too."""

    REGRESSION = "regression"
    OLD = "old"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Baseline:
    tensorflow: str
    label: Novelty
    detail: str = ""


@dataclass
class Diagnosis:
    """What happened. The title and the evidence are for people, and no code reads them."""

    signal: str | None
    title: str
    evidence: str
    log: str
    site: str = ""
    gpu_only: bool = False
    """The same case does not fail on the CPU."""
    dry: bool = False
    """It has been seen only on the dry driver, where no device code runs."""
    node: str = ""
    """The node of a model that was running, where that could be told."""
    steered_by: list[str] = field(default_factory=list)
    """The inputs of a model that decide whether it fails."""
    cause: Cause | None = None
    mended: Case | None = None
    """The case of the script with its cause mended, which returns."""
    source: str | None = None
    """The path of its kernel's file in TensorFlow's repository."""
    source_line: int | None = None
    reach: Reach | None = None
    comparison: Comparison | None = None


class Privacy(TextEnum):
    """Whether a script holds data of a user's examples, or of a model."""

    UNCHECKED = "unchecked"
    CLEAN = "clean"
    NEEDED = "needed"
    """It holds some, and the fault did not show without it."""
    CARRIED = "carried"
    """It is an imported script that holds the user's data files whole."""


@dataclass
class Reproduction:
    """What makes it happen, and how surely."""

    case: Case | None
    """None where no single case is at fault, and `statements` holds an imported script."""
    original: Case | None = None
    """The case as it was found, once it has been minimized."""
    statements: str = ""
    original_statements: str = ""
    statements_guard: Guard = Guard.NONE
    fault_code: str = ""
    """The call or the statement in `statements` that runs as it dies, or "" where that is not known."""
    fault_occurrence: int = 0
    """Which of the places with that code it is."""
    fault_passes: int = 0
    """How often that place is passed before the fault."""
    fault_within: str = ""
    """If that place calls a module of the user's, the file and the line there that an exception must come through."""
    needed_files: list[str] = field(default_factory=list)
    """The files that an imported script names and does not carry. An exception is no fix while one is missing."""
    op_script: str = ""
    """For a model's finding, a script in which its op fails alone in the same way."""
    privacy: Privacy = Privacy.UNCHECKED
    op_privacy: Privacy = Privacy.UNCHECKED
    """These two are for a model's finding: that of its cases, and that of its op's script."""
    hits: int = 0
    """How many of `tries` runs of the script, with none of fuzzcrash's guard pages, showed the fault."""
    tries: int = 0
    flaky: bool = False
    minimized: bool = False
    studied: bool = False
    """Whether the search for its cause, and for a memory error's reach and proof, has ended on this case."""
    proof: Proof | None = None
    refuted: list[str] = field(default_factory=list)
    """The names of the proofs that forks bore out, and a new interpreter did not."""
    runner_up: str = ""
    """The first of those that some interpreter has borne out too. It comes back if no later one ever fails."""
    confirmed: bool = True
    """Whether it has happened again in a fresh process. If not, its log is all the evidence."""

    @property
    def guard(self) -> Guard:
        """The guard pages under which it has its signature."""
        return self.case.config.guard if self.case else self.statements_guard

    @property
    def silent(self) -> bool:
        """Whether only guard pages or known values show it, be they fuzzcrash's or its proof's own."""
        return self.proof.needs_guards if self.proof else bool(self.guard and self.confirmed and not self.hits)

    @property
    def progress(self) -> tuple[object, ...]:
        """What each step of finishing it changes."""
        return ascii(self.case), self.minimized, self.studied, self.proof and self.proof.tries

    @property
    def script_case(self) -> Case | None:
        """The case that its script holds."""
        return self.proof.case if self.proof else self.case


@dataclass
class Setup:
    """The environment that it was found in, and what it needs of one."""

    versions: dict[str, str] = field(default_factory=dict)
    device: Device = Device.CPU
    modules: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    model: str = ""
    model_hash: str = ""
    declared_shapes: dict[str, str] = field(default_factory=dict)
    """For each input of the model's signature, its shape in JSON, where null stands for any size or rank."""
    served_as: str = ""
    """The key of that signature, if TensorFlow Serving can be sent a request for it."""
    input_keys: dict[str, str] = field(default_factory=dict)
    """What such a request calls each input."""
    folders: list[str] = field(default_factory=list)
    """Where the relative paths of a kept script lead, if it names files that it could not carry."""


@dataclass
class History:
    """What has become of it. This part stays when a better case replaces the rest."""

    count: int = 1
    also: list[str] = field(default_factory=list)
    """The other APIs that have hit it."""
    first_seen: str = field(default_factory=now)
    last_seen: str = field(default_factory=now)
    run: str = ""
    """The campaign that first saw it."""
    status: FindingStatus = FindingStatus.NEW
    link: str = ""
    replays: dict[str, ReplayVerdict] = field(default_factory=dict)
    """The verdict of the latest replay on each version of TensorFlow."""
    other_signatures: list[Signature] = field(default_factory=list)
    """What else it is recognised by: on other versions, and in the other bad accesses of one of its inputs."""
    other_faults: list[str] = field(default_factory=list)
    """The titles of the other ways in which one of its inputs has failed."""
    joined: list[str] = field(default_factory=list)
    """The ids of the findings that had the same input, and now lead here."""
    joined_to: str = ""
    """The id of the finding that has taken this one's place."""
    script_digest: str = ""
    """That of its script as it was last written, to tell whether the user has edited it since."""
    rechecked: list[str] = field(default_factory=list)
    """The versions on which a campaign has looked for such a signature."""
    releases: Releases | None = None
    baseline: Baseline | None = None


@dataclass
class Finding:
    identity: Identity
    diagnosis: Diagnosis
    repro: Reproduction
    environment: Setup
    history: History = field(default_factory=History)
    id: str = ""
    """The name of its files, once it is stored."""

    @property
    def case(self) -> Case | None:
        return self.repro.case

    @property
    def tensorflow(self) -> str:
        return self.environment.versions.get("tensorflow", "")

    @property
    def needs_gpu(self) -> bool:
        return self.environment.device != Device.CPU or bool(self.case and self.case.needs_gpu)

    @property
    def hardware(self) -> Hardware:
        """What it was last confirmed on."""
        return hardware.DRY if self.diagnosis.dry else hardware.GPU if self.needs_gpu else hardware.CPU

    def config(self, guard: Guard = Guard.NONE) -> RunConfig:
        """The configuration of a process that can run its script, under these guard pages."""
        device = Device.GPU if self.needs_gpu else Device.CPU
        return replace(self.case.config if self.case else PLAIN, device=device, guard=guard)

    @property
    def is_memory_error(self) -> bool:
        return self.identity.kind is Kind.CRASH and self.identity.category in MEMORY_ERRORS

    @property
    def is_serious(self) -> bool:
        return self.identity.severity in (Severity.HIGH, Severity.MEDIUM)

    @property
    def cases(self) -> list[Case]:
        """Each that it holds, and that a command may run."""
        return list(filter(None, [self.case, self.repro.original, self.repro.script_case, self.diagnosis.mended]))

    @property
    def own_signatures(self) -> list[Signature]:
        """The stored one, and then today's if that differs. Format 1 did not tell an op's wrong answers apart."""
        stored, comparison = self.identity.signature, self.diagnosis.comparison
        is_plain = not (comparison and comparison.expected)
        return list(
            dict.fromkeys([stored, stored.in_the_way(kinds_of_data(self.case) if self.case and is_plain else "")])
        )

    @property
    def signatures(self) -> list[Signature]:
        """All that it is recognised by, on any version."""
        return [*self.own_signatures, *self.history.other_signatures]

    def is_shown_by(self, seen: Identity) -> bool:
        """Whether a failure of its own case, on any version, is this bug."""
        own = self.identity
        is_another_face = seen.signature in self.history.other_signatures and not seen.is_worse_than(own)
        # On another heap, the same overrun may be noticed only as the damage that it has done.
        is_its_damage = own.category in LAYOUT_DEPENDENT and seen.category is Category.HEAP_CORRUPTION
        return own.is_alike(seen) or is_another_face or (is_its_damage and own.severity is Severity.HIGH)

    def is_kept_by(self, seen: Identity) -> bool:
        """Whether a failure is this bug and is no less serious, so that its case may stand for it."""
        return seen.signature in self.signatures and seen.rank <= self.identity.rank

    def place_in_the_model(self) -> str:
        node, inputs = self.diagnosis.node, self.diagnosis.steered_by
        named = f"inputs {', '.join(inputs[:-1])} and {inputs[-1]}" if inputs[1:] else f"input {''.join(inputs)}"
        return ", ".join([f"in the node {node}"] * bool(node) + [f"because of the {named}"] * bool(inputs))

    def copy(self) -> "Finding":
        """A finding whose fields can be set without changing this one."""
        return Finding(
            self.identity,
            replace(self.diagnosis),
            replace(self.repro),
            replace(self.environment),
            replace(self.history),
            self.id,
        )

    def mark(self, status: FindingStatus | None, link: str | None = None) -> None:
        """Set its status, its link or both. A link alone makes a new finding reported, and changes no other status."""
        history = self.history
        if link is not None:
            history.link = link
        if status or (link and history.status is FindingStatus.NEW):
            history.status = status or FindingStatus.REPORTED

    def note_replays(self, verdicts: Mapping[str, ReplayVerdict], bisecting: bool = False) -> None:
        """Record how it ran on some versions. A fixed bug that fails on the latest known one has come back.

        The fix of a module, a library or a model is the user's own, and must hold on any version. Bisection looks for
        the old releases that fail, so finding one is no regression.
        """
        history, setup = self.history, self.environment
        history.replays = {**history.replays, **verdicts}
        is_the_users = bool(setup.modules or setup.libraries or setup.model) and not bisecting
        telling = verdicts if is_the_users else [max([self.tensorflow, *history.replays], key=version_key)]
        if history.status is FindingStatus.FIXED and ReplayVerdict.FAILS in map(verdicts.get, telling):
            history.status = FindingStatus.REGRESSED

    def note_fault(self, other: Identity, title: str) -> None:
        """Record that its input has also failed in another way.

        An abort behind an overrun may well come without one for another input, and must then be a finding of its own.
        So the other signature becomes this finding's only if both or neither are bad accesses.
        """
        own, history = self.identity, self.history
        if own.is_same(other):
            return
        history.other_faults = list(dict.fromkeys([*history.other_faults, title]))[:_MOST_OTHER_FAULTS]
        if other.signature.is_bad_access == own.signature.is_bad_access and other.signature not in self.signatures:
            history.other_signatures = [*history.other_signatures, other.signature]

    def note_signal(self, signal: str) -> None:
        """Name in its title the signal that its script dies of."""
        diagnosis = self.diagnosis
        diagnosis.title, diagnosis.signal = diagnosis.title.replace(diagnosis.signal or "Exit", signal, 1), signal

    def confirm(self) -> None:
        """Note that its script has failed in a new interpreter."""
        if not self.repro.confirmed:
            self.repro.confirmed, self.diagnosis.title = True, self.diagnosis.title.removesuffix(UNCONFIRMED)

    def mark_dry(self, dry: bool) -> None:
        self.diagnosis.dry, self.diagnosis.title = dry, self.diagnosis.title.removesuffix(DRY) + DRY * dry

    def mark_gpu_only(self) -> None:
        self.diagnosis.gpu_only, self.diagnosis.title = True, self.diagnosis.title.removesuffix(DRY) + GPU_ONLY
        self.mark_dry(self.diagnosis.dry)

    def rank(self) -> tuple[int, int, bool, bool, bool, bool]:
        """Sorts the most serious first, and of those the surest."""
        return (*self.identity.rank, not self.repro.confirmed, self.diagnosis.dry, self.repro.silent, self.repro.flaky)
