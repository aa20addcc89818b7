"""Comparison: what comes of checking one case on one side. It agrees, is a mismatch, or is skipped for a reason."""

from dataclasses import dataclass

from fuzzcrash.compare.mismatch import Mismatch
from fuzzcrash.enums import TextEnum


class Reason(TextEnum):
    """Why a case has given no verdict. The values are stored in a campaign's database, and printed as JSON."""

    NO_ANSWER = "no-answer"
    RAISES = "raises"
    BOTH_RAISE = "both-raise"
    REFUSED = "refused"
    NOT_APPLICABLE = "not-applicable"
    RANDOM = "random"
    ROUNDING = "rounding"
    NO_GRADIENT = "no-gradient"
    NOT_DIFFERENTIABLE = "not-differentiable"
    OUT_OF_RANGE = "out-of-range"
    NOT_SMOOTH = "not-smooth"
    UNSTEADY = "unsteady"
    NO_COUNTERPART = "no-counterpart"
    NO_REFERENCE = "no-reference"
    PROMOTION = "promotion"
    OTHER_FUNCTION = "other-function"
    TOO_LARGE = "too-large"

    @property
    def is_a_refusal(self) -> bool:
        """Whether the side has declined the case."""
        return self in (Reason.REFUSED, Reason.NOT_APPLICABLE)

    @property
    def is_unanswered(self) -> bool:
        """Whether there was neither a refusal nor a pair of answers to set against each other."""
        return not self.is_a_refusal and self not in (Reason.BOTH_RAISE, Reason.RANDOM, Reason.ROUNDING)


@dataclass(frozen=True)
class Agrees:
    """The answer was checked, and is right within the tolerance."""


@dataclass(frozen=True)
class Skipped:
    reason: Reason


Comparison = Agrees | Mismatch | Skipped
