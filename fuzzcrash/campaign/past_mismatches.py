"""Notice when a stored `abi-mismatch` is unfounded, because its op library now passes the same trial."""

from collections.abc import Iterable

from fuzzcrash.campaign.state import Campaign
from fuzzcrash.report.index import summarize
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.triage.confirm import abi
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Category


def unfounded(
    stored: Iterable[Finding], shown: Iterable[Finding], environment: Environment, tensorflow: str
) -> list[Finding]:
    """The stored mismatches whose libraries have all been tried again, and are in none of those `shown` now."""
    cleared = {path for _, paths in abi.libraries(environment) for path in paths}
    cleared -= {path for found in shown for path in found.environment.libraries}
    return [
        found
        for found in stored
        if found.identity.category is Category.ABI_MISMATCH
        and found.tensorflow == tensorflow
        and cleared.issuperset(found.environment.libraries)
    ]


def warnings(findings: Iterable[Finding]) -> list[str]:
    """What to tell of unfounded mismatches. Only the user marks a finding."""
    return [
        f"{found.id} says that {found.identity.api} was built against a different TensorFlow, and nothing shows that "
        f"now. Close it with `fuzzcrash triage {found.id} --mark fixed`."
        for found in findings
        if summarize(found).is_open
    ]


def reconsider(campaign: Campaign, environment: Environment) -> None:
    """Leave the unfounded mismatches out of a campaign, and have it examine the crashes that it took for a mismatch."""
    stored = campaign.store.findings
    mismatches = {id for id, found in stored.items() if found.identity.category is Category.ABI_MISMATCH}
    if not mismatches:
        return
    for name, progress in campaign.schedule.progress.items():
        for key in [key for key, id in progress.findings.items() if id in mismatches]:
            del progress.findings[key]
            progress.sightings.pop(key, None)
            campaign.schedule.changed.add(name)
    past = unfounded(stored.values(), campaign.foreign, environment, campaign.versions["tensorflow"])
    for ids in campaign.standing.hit, campaign.new:
        ids[:] = [id for id in ids if id not in {found.id for found in past}]
    campaign.warnings += warnings(past)
