"""The lanes of one Ray actor. It is a process of its own, because a Ray worker has threads and must not fork."""

import contextlib
import sys
from multiprocessing.connection import Connection
from typing import NamedTuple

from fuzzcrash.compare.side_runner import check_sides
from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.lanes.jobs import Answer
from fuzzcrash.lanes.local import open_local_lanes
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.lanes.slots import LaneSlot, lane_of
from fuzzcrash.lanes.workers import Workers
from fuzzcrash.native.coverage import Exchange
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.triage.confirm.confirm import Examiner, open_examiner
from fuzzcrash.version import __version__


class NodeConfig(NamedTuple):
    """What a node is to start, and what it must have in common with the controller."""

    settings: Settings
    python: str | None
    other_python: str
    modules: tuple[str, ...]
    libraries: list[str]
    fingerprint: dict[str, str]
    blocks: str = ""
    """Names the build of the libraries that the controller's coverage is of."""


class Report(NamedTuple):
    slots: list[LaneSlot]
    notices: list[str]
    slot: str = ""
    answer: Answer = None
    reached: bytes = b""
    """Blocks that the controller has not heard of."""


def fingerprint(examiner: Examiner) -> dict[str, str]:
    """All that decides what a case does, and which targets are safe."""
    layers = examiner.sandbox.layers
    return {
        "fuzzcrash": __version__,
        "TensorFlow": examiner.versions["tensorflow"],
        "Keras": examiner.versions.get("keras", ""),
        "other TensorFlow": examiner.other.versions["tensorflow"] if examiner.other else "",
        "sandbox": ", ".join(name for name, present in vars(layers).items() if present),
    } | {f"build of {name}": digest for name, digest in examiner.sandbox.environment.builds().items()}


def _relay(connection: Connection, workers: Workers, exchange: Exchange | None) -> None:
    workers.wake_on(connection)
    names: dict[int, str] = {}
    while True:
        done = [(names.pop(id(job)), answer) for job, answer in workers.collect(0.5)]
        while connection.poll():
            name, job, reached = connection.recv()
            if exchange and reached:
                exchange.hear(reached)
            if slot := next((slot for slot in workers.slots if slot.name == lane_of(name)), None):
                names[id(job)] = name
                workers.submit(job, slot if slot.name == name else LaneSlot(name))
            else:
                # A message for no slot asks what the busy lanes have found so far.
                done.append((name, None if name else workers.unfinished()))
        for name, answer in done:
            connection.send(
                Report(list(workers.slots), workers.notices, name, answer, exchange.news() if exchange else b"")
            )


def _serve(connection: Connection, config: NodeConfig) -> None:
    environment = probe(config.python, config.modules, config.libraries, config.other_python)
    with open_examiner(environment, config.settings.limits) as (examiner, catalog):
        ours = fingerprint(examiner)
        for name, wanted in config.fingerprint.items():
            if ours.get(name) != wanted:
                raise CannotRun(f"its {name} is {ours.get(name) or 'missing'}, and not {wanted}")
        examiner.sandbox.ready()
        check_sides(config.settings.sides, examiner)
        with open_local_lanes(config.settings, examiner, catalog) as (_, workers, problems):
            coverage = workers.coverage
            exchange = Exchange(coverage) if coverage and coverage.build == config.blocks else None
            workers.notices += problems
            if coverage and not exchange:
                workers.notices.append("its libraries are another build, so its coverage is not merged")
            connection.send(Report(list(workers.slots), workers.notices))
            _relay(connection, workers, exchange)


def main() -> None:
    """Serve on the socket that the command line gives by number, until the actor hangs up."""
    with contextlib.suppress(EOFError, ConnectionError), Connection(int(sys.argv[1])) as connection:
        try:
            _serve(connection, connection.recv())
        except FuzzcrashError as error:
            connection.send(error)


if __name__ == "__main__":
    # Through its real name, so that what it sends can be read by others.
    from fuzzcrash.lanes.ray_agent import main as imported_main

    imported_main()
