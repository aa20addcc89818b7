"""`--baseline`: whether an older TensorFlow has a finding's bug too."""

from fuzzcrash.catalog.load import Catalog
from fuzzcrash.compare.side_runner import check_sides
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.minimizer.replay import replay
from fuzzcrash.minimizer.runnable import check_runnable
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.history import Baseline, Novelty
from fuzzcrash.triage.finding.replay_verdicts import ReplayVerdict

_LABELS = {ReplayVerdict.FAILS: Novelty.OLD, ReplayVerdict.GONE: Novelty.REGRESSION}


def against(finding: Finding, examiner: Examiner, catalog: Catalog) -> Baseline:
    """Forks are enough to show that a bug is old. Only its script in a new interpreter makes it a regression."""
    version = catalog.versions["tensorflow"]
    try:
        check_runnable(finding, examiner.sandbox, catalog, scripts=False)
        check_sides([finding.case.side] if finding.case and finding.case.side else [], examiner)
    except FuzzcrashError as error:
        return Baseline(version, Novelty.UNKNOWN, str(error))
    seen = finding.case and examiner.observe(finding.case)
    if seen and finding.identity.is_alike(seen.identity):
        return Baseline(version, Novelty.OLD)
    verdict, detail = replay(finding, examiner, catalog)
    return Baseline(version, _LABELS.get(verdict, Novelty.UNKNOWN), f"{verdict}: {detail}")
