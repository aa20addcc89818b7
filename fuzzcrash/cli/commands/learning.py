"""The command that takes valid calls from the user's own code."""

from argparse import Namespace
from collections.abc import Sequence

from fuzzcrash.campaign.learning.learn import Lesson
from fuzzcrash.campaign.learning.learn import learn as learn_from
from fuzzcrash.cli import display
from fuzzcrash.cli.commands.target import open_target
from fuzzcrash.errors import CannotRun
from fuzzcrash.minimizer.reading import find_scripts
from fuzzcrash.store import findings

_MOST_NAMED = 12


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _tell(lesson: Lesson, arguments: Namespace) -> None:
    display.table(["file", "calls", "notes"], [[ran.file, f"{ran.calls:,}", ran.problem] for ran in lesson.files])
    display.say(f"Added to {arguments.corpus}: calls: {sum(lesson.added.values()):,}, targets: {len(lesson.added):,}")
    lists = {
        "Their first valid call": lesson.first_calls,
        "Still without one": lesson.lacking,
        "Called, but with what a case cannot hold, such as a file or an object": lesson.unusable,
        "Ops that ran and are no target, for want of --module or --op-library": lesson.unknown_ops,
    }
    for words, names in lists.items():
        if names:
            display.say(f"{words}: {_names(names)}")


def learn(arguments: Namespace) -> int:
    files = find_scripts.find(arguments.paths)
    findings.check_writable(arguments.corpus, "--corpus")
    with open_target(arguments) as (examiner, catalog), display.activity("learning") as tell:
        lesson = learn_from(files, arguments.corpus, examiner, catalog, tell)
    for warning in lesson.warnings:
        display.note(f"warning: {warning}")
    if arguments.json:
        display.document(vars(lesson) | {"files": [ran._asdict() for ran in lesson.files]})
    else:
        _tell(lesson, arguments)
    if not any(ran.has_run for ran in lesson.files):
        first = lesson.files[0]
        raise CannotRun(
            f"nothing could be learnt ({first.file}: {first.problem or 'none of its tests ran'}). "
            "Name files that run with this --python and that call TensorFlow or your ops."
        )
    return 0
