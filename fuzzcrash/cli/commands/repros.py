"""The commands that run one failure: `import`, `minimize` and `replay`."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from fuzzcrash.catalog.load import Catalog
from fuzzcrash.cli import display
from fuzzcrash.cli.commands import finishing
from fuzzcrash.cli.commands.finishing import size_of
from fuzzcrash.cli.commands.shared import check_output, named_views, write_output
from fuzzcrash.cli.commands.target import built_python, explain, named_environment, open_target
from fuzzcrash.errors import CannotRun, DoesNotFail, FuzzcrashError
from fuzzcrash.minimizer.reading.read_script import read_script
from fuzzcrash.minimizer.replay import check_runnable
from fuzzcrash.minimizer.replay import replay as replay_finding
from fuzzcrash.minimizer.scripts.import_script import import_script
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.store import findings
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.replay_verdicts import Replay, ReplayVerdict, history
from fuzzcrash.triage.script import repro

SCRIPT_SUFFIXES = (".py", ".ipynb", ".md", ".markdown", ".txt", ".sh")


def import_into_the_store(
    path: Path, script: Script, arguments: Namespace, examiner: Examiner, catalog: Catalog
) -> tuple[View, bool]:
    """The stored finding, and whether any script that it holds is this one, which the user has asked to run."""
    with display.activity(f"executing {path} inside the sandbox"):
        found = import_script(script, str(path), examiner, catalog, list(arguments.compare))
    explain(found, examiner, catalog, arguments)
    folder = Store(arguments.out)
    folder.create()
    stored, is_new = folder.add(found, repro.script(found, examiner.sandbox.environment))
    display.note(f"{'stored as' if is_new else 'the same bug as'} {stored.id}")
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


def _minimize(view: View, arguments: Namespace, examiner: Examiner, catalog: Catalog) -> View:
    view, script = finishing.finish(view, arguments, examiner, catalog)
    known = view.finding.repro
    if arguments.output:
        write_output(arguments.output, script)
    if not arguments.json:
        before = size_of(known.original or known.case, known.original_statements or known.statements)
        where = arguments.output or findings.beside(view.path, ".py")
        if arguments.names:
            display.script(script)
        display.say(f"# {before} -> {size_of(known.case, known.statements)}; written to {where}")
        if known.proof or known.flaky:
            display.say(f"# It fails {view.reproduces()}")
        if known.op_script:
            display.say(f"# Its op fails without the model too: {findings.beside(view.path, '.op.py')}")
    return view


def _unfinished(arguments: Namespace) -> list[Finding]:
    found = Store(arguments.out).refresh().findings.values()
    return sorted(filter(finishing.is_unfinished, found), key=Finding.rank)


def _paths_to_minimize(arguments: Namespace) -> list[Path]:
    store = Store(arguments.out)
    if arguments.names:
        return list(dict.fromkeys(path for name in arguments.names for path in store.locate_all(name)))
    if not store.ids():
        raise FuzzcrashError(f"there is no finding in {arguments.out}. Name a script or a .pkl, or give --out.")
    finishing.join_doubles(arguments)
    left = _unfinished(arguments)
    display.note(finishing.what_is_left(left) or "no finding is unfinished")
    return [store.path(finding.id) for finding in left]


def _runnable(views: dict[Path, View], arguments: Namespace, examiner: Examiner, catalog: Catalog) -> Iterator[Path]:
    """A finding that was named must be able to run. Any other that cannot is passed over, with a word."""
    for path, view in views.items():
        try:
            if not arguments.names and view.finding.tensorflow != examiner.versions["tensorflow"]:
                raise finishing.of_another_version(view.finding)
            check_runnable(view.finding, examiner.sandbox, catalog, arguments.run_script)
            yield path
        except FuzzcrashError as error:
            if arguments.names:
                raise
            display.note(f"warning: {error}")


def minimize(arguments: Namespace) -> int:
    paths = _paths_to_minimize(arguments)
    if arguments.output and (paths[1:] or not arguments.names):
        raise FuzzcrashError("-o takes the script of one finding. Name one, or leave -o out.")
    check_output(arguments.output)
    sources = {path: read_script(path, arguments.python) for path in paths if path.suffix.lower() in SCRIPT_SUFFIXES}
    views = {path: View(path, findings.load(path)) for path in paths if path not in sources}
    for folder in [arguments.out] * bool(sources) + [path.parent for path in views if not arguments.output]:
        findings.check_writable(folder, "--out" if sources else "place for the file, or -o")
    done, status = [], 0
    with open_target(arguments, views=views.values()) as (examiner, catalog):
        runnable = set(_runnable(views, arguments, examiner, catalog))
        examiner.sandbox.start()
        for path in (path for path in paths if path in runnable or path in sources):
            try:
                view, own = (
                    (views[path], False)
                    if path in views
                    else import_into_the_store(path, sources[path], arguments, examiner, catalog)
                )
                # An imported script may be the same bug as a stored one, whose own script is not for that any safer.
                check_runnable(view.finding, examiner.sandbox, catalog, arguments.run_script or own)
                done.append(_minimize(view, arguments, examiner, catalog))
            except DoesNotFail as error:
                display.note(f"error: {error}")
                status = error.status
    if done:
        finishing.join_doubles(arguments)
        if left := finishing.what_is_left(_unfinished(arguments)):
            display.note(f"{left}{'. `fuzzcrash minimize` with no name finishes them' if arguments.names else ''}")
    if arguments.json:
        display.document([view.document() | {"script": view.script()} for view in done])
    return status or (CannotRun.status if len(runnable) < len(views) else 0)


def _confirm_on_a_real_gpu(view: View, environment: Environment) -> None:
    if os.access(view.path.parent, os.W_OK):
        with findings.editing(view.path) as stored:
            stored.mark_dry(False)
            findings.save(view.path, stored, repro.script(stored, environment))
        display.note(f"a real GPU confirms {stored.id}, so it is no longer marked dry")


def replay(arguments: Namespace) -> int:
    views = named_views(arguments)
    gpu = any(view.finding.needs_gpu for view in views)
    pythons = [*(arguments.python or ()), *(built_python(one, arguments, gpu) for one in arguments.tensorflow or ())]
    environments = [named_environment(arguments, python) for python in pythons or [None]]
    columns: list[tuple[str, str, list[Replay]]] = []
    for environment in environments:
        with open_target(arguments, environment, views) as (examiner, catalog):
            for view in views:
                with contextlib.suppress(CannotRun):
                    check_runnable(view.finding, examiner.sandbox, catalog, arguments.run_script)
            version = catalog.versions["tensorflow"]
            with display.activity(f"replaying on TensorFlow {version}"):
                verdicts = [replay_finding(v.finding, examiner, catalog, arguments.run_script) for v in views]
            if examiner.sandbox.gpu and not examiner.sandbox.is_dry:
                for view, (verdict, _) in zip(views, verdicts, strict=True):
                    if view.finding.diagnosis.dry and verdict is ReplayVerdict.FAILS:
                        _confirm_on_a_real_gpu(view, examiner.sandbox.environment)
        columns.append((environment.python, version, verdicts))
    rows = []
    for index, view in enumerate(views):
        words = {version: verdicts[index].verdict for _, version, verdicts in columns}
        if os.access(view.path.parent, os.W_OK) and set(words.values()) != {ReplayVerdict.CANNOT_RUN}:
            with findings.editing(view.path) as stored:
                if ReplayVerdict.FAILS in words.values():
                    stored.confirm()
                stored.note_replays(
                    {version: word for version, word in words.items() if word != ReplayVerdict.CANNOT_RUN}
                )
        results = [
            {"python": python, "tensorflow": version, "verdict": each[index].verdict, "detail": each[index].detail}
            for python, version, each in columns
        ]
        rows.append({"id": view.finding.id, "file": str(view.path), "results": results, "history": history(words)})
        if not arguments.json and len(columns) == 1:
            display.say("{id} on TensorFlow {tensorflow}: {verdict}: {detail}".format(id=view.finding.id, **results[0]))
    if arguments.json:
        display.document(rows)
    elif len(columns) > 1:
        cells = [
            [view.finding.id, *(each[at].verdict for *_, each in columns), str(rows[at]["history"])]
            for at, view in enumerate(views)
        ]
        display.table(["finding", *(version for _, version, _ in columns), ""], cells)
    words_seen = {verdict.verdict for *_, verdicts in columns for verdict in verdicts}
    return (
        1
        if words_seen & {ReplayVerdict.FAILS, ReplayVerdict.DIFFERS}
        else 3
        if ReplayVerdict.CANNOT_RUN in words_seen
        else 0
    )
