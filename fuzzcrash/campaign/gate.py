"""What `--fail-on` decides: the findings that fail a run, and what the run was asked to try and could not."""

from collections.abc import Iterator, Sequence

from fuzzcrash.campaign.models import signatures_tried
from fuzzcrash.campaign.models.signatures_tried import SignaturesTried
from fuzzcrash.campaign.state import Campaign
from fuzzcrash.compare.comparison import Reason
from fuzzcrash.report.index import summarize
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.history import FindingStatus, Novelty
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Severity


def _counting(campaign: Campaign) -> list[Finding]:
    """The findings that may fail a run."""
    # An abort that has failed to come again may be an accident of the search's child. A memory error is never harmless.
    found = [one for one in campaign.findings() if one.repro.confirmed or one.identity.category in MEMORY_ERRORS]
    return [one for one in found if summarize(one).is_open]


def _novelty(finding: Finding) -> Novelty:
    return finding.history.baseline.label if finding.history.baseline else Novelty.UNKNOWN


def failing(campaign: Campaign, fail_on: str | None) -> list[Finding]:
    """The findings of a campaign that `--fail-on` asks about."""
    found = _counting(campaign)
    return {
        None: [],
        "any": found,
        "new": [one for one in found if one.id in campaign.new or one.history.status is FindingStatus.REGRESSED],
        "high": [one for one in found if one.identity.severity is Severity.HIGH],
        "regression": [one for one in found if _novelty(one) is Novelty.REGRESSION],
    }[fail_on]


def _signatures(campaign: Campaign) -> SignaturesTried:
    entries, progress = signatures_tried.among(campaign.schedule.targets.values()), campaign.schedule.progress
    return SignaturesTried(
        entries, progress, campaign.served.exercised, campaign.served.private, campaign.served.has_examples
    )


def _why_not(campaign: Campaign, names: Sequence[str]) -> str:
    """Why none of some targets has accepted a call, by the first that can tell."""
    progress = campaign.schedule.progress
    if called := [name for name in names if name in progress and progress[name].calls]:
        error = progress[called[0]].known.error
        return f"{f' ({called[0]}: {error})' if error else ''}. `fuzzcrash learn` takes valid calls from your tests"
    if any(name in progress for name in names):
        return ", as the run ended before its turn. Give the run more time"
    return f" ({names[0]}: {campaign.skipped[names[0]]})" if names else ", as it has no target"


def _of_the_targets(campaign: Campaign) -> Iterator[str]:
    signatures, progress = _signatures(campaign), campaign.schedule.progress
    for subject, names in campaign.asked.items():
        if len(names) == 1 and names[0] in signatures.entries:
            yield signatures.shortfall(names[0])
        elif not any(progress[name].accepted for name in names if name in progress):
            yield f"{subject} accepted no call{_why_not(campaign, names)}"


def _reasons_for_giving_up(campaign: Campaign, side: str) -> list[str]:
    stored = {progress.hopeless.get(side) for progress in campaign.schedule.progress.values()}
    return [reason.words for reason in Reason if reason in stored]


def _of_the_ways(campaign: Campaign) -> Iterator[str]:
    standing = campaign.standing
    for mode in campaign.settings.modes if campaign.accepted and not campaign.settings.sides else ():
        if not standing.accepted_by_mode.get(mode):
            yield f"--mode {mode} accepted no call"
    for side in campaign.settings.sides:
        refused, unanswered = standing.refused.get(side, 0), standing.unanswered.get(side, 0)
        if standing.compared.get(side, 0) <= refused:
            reason = "no known call suits it. `fuzzcrash learn` takes calls with tensors from your tests"
            if refused or unanswered:
                reason = f"it refused {refused:,} cases, and gave no answer to {unanswered:,}"
            elif given_up := _reasons_for_giving_up(campaign, side):
                reason = "; ".join(given_up)
            yield f"--compare {side} compared nothing: {reason}"


def gaps(campaign: Campaign) -> list[str]:
    """A warning for each signature of which a few nodes never ran, or whose nodes could not be counted."""
    return _signatures(campaign).gaps()


def untried(campaign: Campaign, fail_on: str | None) -> list[str]:
    """A sentence for each thing that a campaign which has ended was asked to try, and could not."""
    reasons = [*filter(None, _of_the_targets(campaign)), *_of_the_ways(campaign)]
    for found in campaign.findings():
        if found.id in campaign.standing.untested and not found.repro.confirmed and summarize(found).is_open:
            reasons.append(
                f"the run ended before it could confirm {found.id}. `fuzzcrash minimize {found.id}` tries it"
            )
    for found in _counting(campaign) if fail_on == "regression" else ():
        if _novelty(found) is Novelty.UNKNOWN:
            reasons.append(f"the baseline could not tell whether {found.id} is a regression")
    return reasons
