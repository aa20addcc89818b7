"""The `import` command, which `minimize` and `bisect` also run on a script that they are given."""

from argparse import Namespace
from pathlib import Path

from fuzzcrash.catalog.load import Catalog
from fuzzcrash.cli import display
from fuzzcrash.cli.commands.target import open_target, valid_calls_of
from fuzzcrash.minimizer.reading.read_script import read_script
from fuzzcrash.minimizer.scripts.import_script import import_script
from fuzzcrash.minimizer.study import add_cause
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.store import findings
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.diagnose.source_file import add_source
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.script import repro

SCRIPT_SUFFIXES = (".py", ".ipynb", ".md", ".markdown", ".txt", ".sh")


def import_into_the_store(
    path: Path, script: Script, arguments: Namespace, examiner: Examiner, catalog: Catalog
) -> tuple[View, bool]:
    """Import a script. Returns the stored finding, and whether any script that it holds is this very one.

    It may be an older finding of the same bug, with another script that the user has not asked to run.
    """
    others: list[Finding] = []
    with display.activity(f"executing {path} inside the sandbox"):
        found = import_script(script, str(path), examiner, catalog, list(arguments.compare), others.append)
    add_source(found, examiner.sandbox.environment)
    add_cause(found, examiner, valid_calls_of(found, arguments, catalog))
    folder = Store(arguments.out)
    folder.create()
    stored, is_new = folder.add(found, repro.script(found, examiner.sandbox.environment))
    display.note(f"{'stored as' if is_new else 'the same bug as'} {stored.id}")
    for other in others:
        kept, is_new = folder.add(other, repro.script(other, examiner.sandbox.environment))
        if is_new:
            display.note(f"shrinking met another crash, stored as {kept.id}")
    return View(folder.path(stored.id), stored), stored.repro.statements == found.repro.statements


def import_command(arguments: Namespace) -> int:
    script = read_script(arguments.script, arguments.python)
    findings.check_writable(arguments.out, "--out")
    with open_target(arguments) as (examiner, catalog):
        view, _ = import_into_the_store(arguments.script, script, arguments, examiner, catalog)
    if arguments.json:
        display.document(view.document())
    else:
        display.finding(view, with_script=True)
    return 0
