"""The commands. Each takes its parsed arguments, calls into the pipeline, prints, and returns the exit status."""

import importlib
from argparse import Namespace
from typing import NamedTuple


class Command(NamedTuple):
    place: str
    """Its module and function. The fuzzer takes a second to import, which `list` and `status` must not wait for."""
    about: str

    def run(self, arguments: Namespace) -> int:
        module, function = self.place.split(".")
        return int(getattr(importlib.import_module(f"{__name__}.{module}"), function)(arguments))


COMMANDS = {
    "run": Command("fuzzing.run", "Fuzz the matching targets."),
    "targets": Command("fuzzing.targets", "List what can be fuzzed here, and why the rest is skipped."),
    "list": Command("findings.list_findings", "List the findings by family, most serious first."),
    "status": Command("findings.status", "Show how the campaign in a folder is doing, or how it ended."),
    "show": Command("findings.show", "Show one finding in full."),
    "minimize": Command(
        "minimizing.minimize",
        "Shrink findings to short scripts, and prove the memory errors. Without names, it finishes what a run left. "
        "A SCRIPT.py is first imported, which executes it inside the sandbox.",
    ),
    "replay": Command(
        "replaying.replay", "Run findings again, and say of each: fails, fails differently, gone, or cannot run."
    ),
    "import": Command(
        "importing.import_command",
        "Turn a failing script into a finding. This executes the script, inside the sandbox.",
    ),
    "bisect": Command(
        "bisecting.bisect", "Find the first release that has a bug, and the first that does not. It installs them."
    ),
    "learn": Command(
        "learning.learn",
        "Add the valid calls of working scripts and tests to the corpus. This executes them, inside the sandbox.",
    ),
    "triage": Command("triage.triage", "Find and show the cause, source, class and reach of findings, or mark them."),
    "report": Command("findings.report", "Write a report to send or to read. Nothing is ever sent."),
    "doctor": Command(
        "fuzzing.doctor_command", "Report the target's versions, devices and sandbox, and try each op library."
    ),
}
