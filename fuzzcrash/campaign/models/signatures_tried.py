"""How far a campaign has got with each signature of a model, in the words that the gate and the summary use."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fuzzcrash.campaign.models.exercised import Exercised
from fuzzcrash.case.private_data import PrivateData
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.models import model_mutations
from fuzzcrash.sandbox.models.model import Entry
from fuzzcrash.store.campaign_state import Progress

_SHARE_OF_A_FEW_NODES = 0.1
"""A large model may have a rare branch. More of its nodes than this are a part of it that was not tried."""


def among(targets: Iterable[Target]) -> dict[str, Entry]:
    """The targets that are signatures of a model, by name."""
    return {one.name: one.entry for one in targets if one.entry}


def opening_notes(targets: Iterable[Target]) -> list[str]:
    """What the user is told before a campaign on these targets begins."""
    return ["a model is a program, so it is loaded and run only inside the sandbox"] if among(targets) else []


@dataclass(frozen=True)
class SignaturesTried:
    entries: Mapping[str, Entry]
    progress: Mapping[str, Progress]
    exercised: Mapping[str, Exercised]
    private: PrivateData
    has_examples: bool

    def _advice(self, error: str) -> str:
        if error.startswith("PermissionDeniedError"):
            return "A model may read only itself: give --allow-read PATH for any other file that it needs"
        if "ResourceExhausted" in error:
            return "Raise --memory"
        advice = "Give it a valid request with --example"
        return f"No example got past that either. {advice}" if self.has_examples else advice

    def shortfall(self, name: str) -> str:
        """Why a signature does not count as tried, with what to do about it. It is "" if it does count."""
        progress, exercised = self.progress[name], self.exercised.get(name)
        error = self.private.redacted(progress.known.error)
        if not progress.calls:
            return f"{name} was never called. Give the run more time"
        if not progress.accepted:
            inputs = " or ".join(model_mutations.refused_inputs(self.entries[name], progress.known.error))
            return f"{name} refused the input {inputs} ({error or 'no call ended in time'}). {self._advice(error)}"
        if not progress.non_empty:
            return f"{name} accepted only calls with an empty input ({exercised or error}). {self._advice(error)}"
        if exercised and exercised.ran is not None and exercised.ran < (1 - _SHARE_OF_A_FEW_NODES) * exercised.total:
            return f"{name} was tried only in part ({exercised}). Give an --example that reaches the rest"
        return ""

    def gaps(self) -> list[str]:
        """A warning for each signature of which a few nodes never ran, or whose nodes could not be counted."""
        return [
            f"{name} may have a part that was not tried: {exercised}"
            for name, exercised in self.exercised.items()
            if exercised.ran != exercised.total and not self.shortfall(name)
        ]
