"""What makes two failures the same bug. Lanes, the store, the minimizer and replay all ask this module."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from fuzzcrash.enums import TextEnum
from fuzzcrash.triage.finding.check_wording import is_one_check


class Kind(TextEnum):
    """How a finding shows itself."""

    CRASH = "crash"
    HANG = "hang"
    OOM = "oom"
    MISMATCH = "mismatch"


class Severity(TextEnum):
    """What was observed, most serious first. It says nothing of exploitability."""

    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"
    NONE = "none"


class Category(TextEnum):
    """The class of a finding. `severity.RULES` gives that of a death, and `compare.judge` that of a mismatch."""

    HANG = "hang"
    OUT_OF_MEMORY = "out-of-memory"
    GPU_FAULT = "gpu-fault"
    USE_AFTER_FREE = "use-after-free"
    OUT_OF_BOUNDS_WRITE = "out-of-bounds-write"
    OUT_OF_BOUNDS_READ = "out-of-bounds-read"
    STACK_OVERFLOW = "stack-overflow"
    HEAP_CORRUPTION = "heap-corruption"
    NULL_DEREFERENCE = "null-dereference"
    WILD_ADDRESS = "wild-address"
    DIVISION_FAULT = "division-fault"
    FAILED_CHECK = "failed-check"
    UNCAUGHT_EXCEPTION = "uncaught-exception"
    EXIT = "exit"
    ABORT = "abort"
    ABI_MISMATCH = "abi-mismatch"
    WRONG_SHAPE = "wrong-shape"
    WRONG_VALUES = "wrong-values"
    UNINITIALISED = "uninitialised"
    NON_FINITE = "non-finite"
    UNDEFINED = "undefined"
    ONE_RAISES = "one-raises"
    INTERNAL_ERROR = "internal-error"


LAYOUT_DEPENDENT = (
    Category.OUT_OF_BOUNDS_WRITE,
    Category.USE_AFTER_FREE,
    Category.HEAP_CORRUPTION,
    Category.OUT_OF_BOUNDS_READ,
)
"""Whether a fault of these classes kills plain TensorFlow depends on what lies next to the block."""
MEMORY_ERRORS = (*LAYOUT_DEPENDENT, Category.WILD_ADDRESS, Category.GPU_FAULT)
_RANKED = (*MEMORY_ERRORS, Category.WRONG_SHAPE, Category.WRONG_VALUES, Category.UNINITIALISED)
# One missing bounds check gives a null, near or wild address as the index varies, so these share a signature.
_BAD_ACCESSES = (*LAYOUT_DEPENDENT, Category.WILD_ADDRESS, Category.NULL_DEREFERENCE)
_MEMORY = "memory"
_STORED_FORMS = (
    r"(?P<fault>failed-check) (?P<site>\S+:\d+) (?P<place>.+)",
    r"(?P<fault>gpu-fault) (?P<error>.+) (?P<place>\S+)",
    r"(?P<fault>mismatch) (?P<side>\S+) (?P<difference>\S+) (?P<place>.+)",
    r"(?P<fault>\S+) (?P<place>.+)",
)


class Signature(NamedTuple):
    """What a bug is recognised by on one version of TensorFlow. Its text is stored, and must never change."""

    fault: str
    """The class, with all bad accesses as "memory" and all wrong answers as "mismatch". It outlasts a new version."""
    site: str = ""
    """The file and line of a failed CHECK."""
    error: str = ""
    """The CUDA error of a fault on a GPU."""
    side: str = ""
    difference: str = ""
    """The class of a mismatch."""
    place: str = ""
    """The function at fault, or else the op, the API or the library."""

    def __str__(self) -> str:
        return " ".join(filter(None, self))

    @property
    def is_bad_access(self) -> bool:
        return self.fault == _MEMORY

    @staticmethod
    def parse(text: str) -> "Signature":
        """The signature whose text this is. A text of no known form is equal only to itself."""
        found = next(filter(None, (re.fullmatch(form, text) for form in _STORED_FORMS)), None)
        return Signature(**found.groupdict()) if found else Signature(text)

    @staticmethod
    def of_death(category: Category, place: str, site: str = "", error: str = "") -> "Signature":
        details = {Category.FAILED_CHECK: {"site": site}, Category.GPU_FAULT: {"error": error}}.get(category, {})
        return Signature(_MEMORY if category in _BAD_ACCESSES else category, place=place, **details)

    def told_apart_by(self, *words: str) -> "Signature":
        """The signature with `words` added, which tell one way of being wrong from an op's other wrong answers.

        Only wrong values and wrong shapes are told apart. The other classes are not in the default view.
        """
        way = ", ".join(filter(None, words))
        is_told_apart = self.difference in (Category.WRONG_VALUES, Category.WRONG_SHAPE) and "(" not in self.place
        return self._replace(place=f"{self.place} ({way})") if way and is_told_apart else self

    @staticmethod
    def of_mismatch(side: str, category: Category, place: str) -> "Signature":
        return Signature(Kind.MISMATCH, side=side, difference=category, place=place)


class CrashKey(NamedTuple):
    """A lane examines one crash of each key. A key is finer than a signature, as a repeat may make a better finding."""

    signature: Signature
    category: Category
    severity: Severity
    needs_guard: bool
    on_gpu: bool
    outside: bool = False
    """Whether a model's input was outside its declared shape."""

    def __str__(self) -> str:
        """The key as a campaign's progress stores it. A change costs one more examination, and no finding."""
        notes = {"guarded": self.needs_guard, "on a GPU": self.on_gpu, "outside the declared shape": self.outside}
        return ", ".join([str(self.signature), self.category, self.severity, *filter(notes.get, notes)])


@dataclass(frozen=True)
class Identity:
    """Which bug a failure is, and how serious. From fine to coarse: `crash_key`, `signature`, `is_alike`, `fault`."""

    kind: Kind
    api: str
    op: str | None
    signature: Signature
    category: Category
    severity: Severity
    condition: str = ""
    """The message of a failed CHECK, which stays when its line moves."""

    @property
    def fault(self) -> str:
        return self.signature.fault

    @property
    def rank(self) -> tuple[int, int]:
        """A sort key that puts the most serious first. Within a severity, the class that says more comes first."""
        return list(Severity).index(self.severity), (*_RANKED, self.category).index(self.category)

    def crash_key(self, needs_guard: bool = False, on_gpu: bool = False) -> CrashKey:
        return CrashKey(self.signature, self.category, self.severity, needs_guard, on_gpu)

    def is_same(self, seen: "Identity") -> bool:
        """Whether a failure on the same version of TensorFlow is this bug."""
        return seen.signature == self.signature

    def is_worse_than(self, other: "Identity") -> bool:
        return self.rank[0] < other.rank[0]

    def _is_another_access(self, seen: "Identity") -> bool:
        """Whether two bad accesses of one case differ by more than the layout of the heap can explain."""
        classes = {self.category, seen.category}
        if classes == {Category.WILD_ADDRESS}:
            return self.severity is not seen.severity
        return Category.NULL_DEREFERENCE in classes and len(classes) > 1

    def is_alike(self, seen: "Identity") -> bool:
        """Whether a failure of the same case on any version is this bug. Lines and inlining change between versions."""
        if self.category is Category.ABI_MISMATCH:
            return True
        if self._is_another_access(seen):
            return False
        if self.is_same(seen):
            return True
        if Kind.MISMATCH in (self.kind, seen.kind) or seen.is_worse_than(self):
            return False
        return seen.fault == self.fault and is_one_check(seen.condition, self.condition) and seen.op in (self.op, None)
