"""What a campaign does only for `--model`: read the examples, keep them private, and count the nodes that ran."""

from collections.abc import Mapping
from dataclasses import replace
from random import Random

from fuzzcrash.campaign.models import exercised
from fuzzcrash.case.private_data import PrivateData, tensors_of
from fuzzcrash.catalog import signatures
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.generate import target_state
from fuzzcrash.generate.models import model_inputs
from fuzzcrash.generate.valid import seeds
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.sandbox.hardware import CPU
from fuzzcrash.store.campaign_state import Progress
from fuzzcrash.triage.confirm.confirm import Examiner


def check(settings: Settings, environment: Environment) -> None:
    is_here = not settings.ray and CPU in settings.gpus.hardware(has_a_gpu=True)
    if environment.model and not is_here:
        raise FuzzcrashError("--model runs on this machine's CPU only. Leave --ray and --device out.")


class Served:
    """The model of a campaign. Without one it has no signature and no example, and its methods change nothing."""

    def __init__(self, examiner: Examiner, catalog: Catalog) -> None:
        sandbox, model = examiner.sandbox, examiner.sandbox.environment.model
        examples, self.warnings = signatures.read_examples(sandbox, model) if model else ([], [])
        private = tuple(tensor for case in examples for tensor in tensors_of(case))
        self.private, self.has_examples = PrivateData(private), bool(examples)
        self.entries = {entry.api: entry for entry in catalog.entries}
        self.corpus: seeds.Corpus = {
            name: [model_inputs.guess(target, Random(0), case) for case in cases]
            for name, cases in seeds.group(examples).items()
            if (target := catalog.get(name))
        }
        """The examples as valid calls, with a guess for each input that one lacks."""
        self.exercised: dict[str, exercised.Exercised] = {}
        """For each signature, once the campaign has ended."""
        self.examiner = examiner
        """The examiner that was given, which now knows the examples' data to be private."""
        if model:
            environment = replace(sandbox.environment, model=replace(model, private=private))
            self.examiner = replace(examiner, sandbox=replace(sandbox, environment=environment))
            if "landlock" not in sandbox.layers.files:
                self.warnings.append("this kernel offers no Landlock, so the model can read any file that you can")

    def count_nodes(self, progress: Mapping[str, Progress]) -> None:
        """Measure how much of each signature the campaign has exercised. It needs the servers."""
        for name, entry in self.entries.items():
            if name in progress:
                known = target_state.unpack(progress[name].known, self.examiner.admits)
                self.exercised[name] = exercised.measure(self.examiner.sandbox, entry, known)

    def to_store(self, name: str, progress: Progress) -> Progress:
        """A target's progress as it may be written to disk, with no piece of an example and no message of the model."""
        if name not in self.entries:
            return progress
        return replace(progress, known=target_state.without(progress.known, self.private))
