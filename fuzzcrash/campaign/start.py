"""Check what a campaign is given, and open it."""

import contextlib
from collections.abc import Iterator

from fuzzcrash.campaign import doctor, past_mismatches, planning
from fuzzcrash.campaign.models import served
from fuzzcrash.campaign.state import Campaign
from fuzzcrash.errors import CannotLoad, CannotRun, FuzzcrashError
from fuzzcrash.lanes.local import Tell
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.sandbox import resources
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.sandbox.gpu import gpus
from fuzzcrash.store import findings
from fuzzcrash.store.database import Database
from fuzzcrash.triage.confirm import abi
from fuzzcrash.triage.confirm.confirm import open_examiner
from fuzzcrash.triage.diagnose.load_errors import Cause


@contextlib.contextmanager
def open_campaign(environment: Environment, settings: Settings, tell: Tell = lambda _: None) -> Iterator[Campaign]:
    """A campaign that is ready to run. Bad input is refused before anything on disk has changed."""
    settings.gpus.check_sides(settings.sides)
    planning.check_programs(settings, environment)
    served.check(settings, environment)
    findings.check_writable(settings.out, "--out")
    findings.check_writable(settings.corpus, "--corpus")
    if full := resources.full_disk(settings.folders()):
        raise FuzzcrashError(
            f"the disk of {full} has less than {resources.DISK_RESERVE >> 20} MB or no inode free. Make room."
        )
    Database(settings.out).last_run()  # It refuses a newer format.
    with contextlib.ExitStack() as stack:
        try:
            examiner, catalog = stack.enter_context(open_examiner(environment, settings.limits))
            campaign = Campaign(settings, examiner, catalog, tell)
        except CannotLoad as error:
            checkup = doctor.check(environment, settings.limits, gpus.GpuOptions("cpu"))
            if stored := doctor.keep(checkup, settings.out):
                raise CannotRun(f"{stored[0].diagnosis.title} ({stored[0].id}). Build it against this one.") from None
            for trial in checkup.trials:
                # A module may hold a library for GPUs that it never loads, and fail for another reason.
                if trial.fault is Cause.NO_CUDA and (trial.path == error.what or trial.path in error.cause):
                    raise CannotRun(f"{trial.path} {trial.verdict}. {abi.CUDA_ADVICE}") from None
            raise
        stack.enter_context(contextlib.closing(campaign))
        past_mismatches.reconsider(campaign, environment)
        yield campaign
