"""The vocabulary of programs for one environment: the targets whose answers can be compared, with their valid calls."""

from collections.abc import Sequence

from fuzzcrash.catalog.load import Catalog, load_catalog
from fuzzcrash.catalog.skips import opens_files, skip_reason
from fuzzcrash.compare.preconditions import is_comparable
from fuzzcrash.generate.programs.vocabulary import Vocabulary
from fuzzcrash.generate.valid import seeds
from fuzzcrash.sandbox.server import Layers
from fuzzcrash.triage.confirm.confirm import Examiner


def vocabulary_of(catalog: Catalog, layers: Layers, corpus: seeds.Corpus, exclude: Sequence[str] = ()) -> Vocabulary:
    """`exclude` holds the patterns of the targets that no program may call."""
    allowed = {target.name for target in catalog.match(["*"], exclude)}
    excluded = [name for one in catalog.match(["*"]) if one.name not in allowed for name in (one.name, *one.aliases)]
    usable = [target for target in catalog.targets if not (skip_reason(target, layers) or opens_files(target))]
    vocabulary = Vocabulary(usable, excluded, is_comparable)
    vocabulary.learn(corpus)
    return vocabulary


def load_vocabulary(examiner: Examiner, exclude: Sequence[str] = ()) -> Vocabulary:
    """The vocabulary of the shipped corpus, for a lane, which has no catalog of its own."""
    catalog = load_catalog(examiner.sandbox)
    return vocabulary_of(catalog, examiner.sandbox.layers, seeds.load([seeds.shipped_folder()], catalog), exclude)
