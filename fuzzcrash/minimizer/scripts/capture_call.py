"""Find the one call of a recorded script that fails as the whole script does."""

import re
from collections.abc import Iterator
from dataclasses import replace

from fuzzcrash.case import render
from fuzzcrash.case.config import Device, Guard, Mode
from fuzzcrash.case.model import Case
from fuzzcrash.case.traits import could_be_a_hang, in_mode
from fuzzcrash.catalog.load import Catalog
from fuzzcrash.generate.valid.recording import Recording
from fuzzcrash.minimizer.reading.syntax import with_prologue
from fuzzcrash.minimizer.scripts.locate_fault import needed_files
from fuzzcrash.minimizer.scripts.run_script import for_a_script, recorded, wants_onednn
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.diagnosis import Observation, fails_alike
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Kind

_LAST_CALLS = 3
_MOST_EARLIER = 4
_EAGERLY = "(getattr(tf.config, 'run_functions_eagerly', 0) or tf.config.experimental_run_functions_eagerly)(True)"


def eagerly(script: Script) -> Script:
    """The script with its traced functions run eagerly, so that their arguments have values to record."""
    return script.with_source(with_prologue(script.source, [_EAGERLY]))


def _suspects(recording: Recording, modes: list[Mode]) -> Iterator[Case]:
    """Yield the last calls: alone, after the calls that used their handles, and after the calls that raised."""
    last = [number for number, call in recording.calls.items() if not call.get("implied")][::-1][:_LAST_CALLS]
    for number in last:
        for case in filter(None, (recording.case(number, with_users) for with_users in (False, True))):
            yield from (in_mode(case, mode) for mode in modes)
    for number in last[:1]:
        raised = [other for other in sorted(recording.raised) if other < number][-_MOST_EARLIER:]
        before = tuple(filter(None, map(recording.case, raised)))
        if before and (alone := recording.case(number)):
            yield replace(alone, before=before)


def capture_call(
    script: Script, first: Recording, seen: Observation, guard: Guard, examiner: Examiner, catalog: Catalog
) -> Finding | None:
    """The finding for one call of the script, if one shows the failure `seen`."""
    is_hang = seen.identity.kind is Kind.HANG
    traced = not is_hang and re.search(r"function|jit_|Graph|Session|predict|disable_", script.source)
    modes = [mode for mode in catalog.modes if traced or mode == Mode.EAGER]

    def recordings() -> Iterator[Recording]:
        yield first
        if traced:
            yield recorded(for_a_script(examiner), eagerly(script), guard)

    tried = set()
    # A script's op that has no kernel on the GPU runs on the CPU.
    devices = dict.fromkeys([examiner.hardware(None).device, Device.CPU])
    suspects = (case for recording in recordings() for case in _suspects(recording, modes))
    for case, device in ((case, device) for case in suspects for device in devices):
        case = case.configured(onednn=wants_onednn(script.source), guard=guard, device=device)
        if repr(case) in tried or not catalog.allows(case) or (is_hang and not could_be_a_hang(case)):
            continue
        tried.add(repr(case))
        if fails_alike(seen, examiner.observe(case)):
            found = examiner.examine(case)
            # What looked like a want of memory in the script may be a crash, once the call's arguments are known.
            if alike := [
                one for one in found if seen.identity.kind is Kind.OOM or one.identity.fault == seen.identity.fault
            ]:
                alike[0].repro.needed_files = needed_files(render.body(case), ())
                return alike[0]
    return None
