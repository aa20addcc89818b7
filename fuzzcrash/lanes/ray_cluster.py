"""Lanes on a Ray cluster. Each actor holds a few cores and at most one GPU, and relays jobs to an agent beside it."""

import contextlib
import logging
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any

from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.lanes import slots
from fuzzcrash.lanes.jobs import Answer, Job
from fuzzcrash.lanes.ray_agent import NodeConfig, Report, fingerprint
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.lanes.slice import SliceResult
from fuzzcrash.lanes.slots import LaneSlot, Share
from fuzzcrash.native.coverage import Coverage, Exchange
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.finding.finding import Finding

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise CannotRun("--ray needs Ray. Install it with `pip install 'fuzzcrash[ray]'`.") from None

_LOOK_EVERY = 5.0
_LONGEST_WITHOUT_LANES = 600.0
_MOST_RESTARTS = 3
_REST_AFTER_FAILURES = 300.0
_LONGEST_STOP = 10.0
# A Ray from before 2.52 has no tokens, and no such error.
_TOKEN_ERROR = getattr(ray.exceptions, "AuthenticationError", ())


class Relay:
    """The actor. It passes bytes on, so it needs nothing of a job but the name of its slot."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "fuzzcrash.lanes.ray_agent", str(theirs.fileno())]
            self._agent = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._sorting, self._sending = threading.Lock(), threading.Lock()
        self._reports: dict[str, queue.SimpleQueue[bytes]] = defaultdict(queue.SimpleQueue)
        self._last_words = b""
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            while isinstance(report := pickle.loads(data := self._connection.recv_bytes()), Report):
                with self._sorting:
                    self._reports[report.slot].put(data)
        except (EOFError, OSError):
            data = pickle.dumps(None)
        with self._sorting:
            self._last_words = data
            for waiting in self._reports.values():
                waiting.put(data)

    def ask(self, slot: str, message: bytes) -> bytes:
        """A pickled Report, or the error that ended the agent, or None if it died."""
        with self._sorting:
            if self._last_words:
                return self._last_words
            reports = self._reports[slot]
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(message)
        return reports.get()

    def stop(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._agent.wait()


@dataclass
class _Group:
    """One actor, as the controller sees it."""

    name: str
    node: str
    share: Share
    actor: Any = None
    slots: list[LaneSlot] = field(default_factory=list)
    exchange: Exchange | None = None
    told: float = 0.0
    """When the actor was last sent the blocks that the others have reached."""


class Cluster:
    def __init__(self, config: NodeConfig, coverage: Coverage | None) -> None:
        self.coverage = coverage
        self.busy: dict[str, Job] = {}
        self.notices: list[str] = []
        self.slots: Sequence[LaneSlot] = []
        self._config = config
        self._groups: dict[str, _Group] = {}
        self._numbers: dict[str, int] = {}
        self._failures: Counter[str] = Counter()
        self._resting_until: dict[str, float] = {}
        self._done: queue.SimpleQueue[tuple[_Group, str, Future[bytes]]] = queue.SimpleQueue()
        self._looked = self._had_lanes = time.monotonic()
        self._look()
        slots.check_a_new_cluster(self._shares(), config.settings)
        self.expected = [LaneSlot("", share.device) for share in self._shares() for _ in range(share.cores)]

    def _shares(self) -> list[Share]:
        return [group.share for group in self._groups.values()]

    def _look(self) -> None:
        """Start actors on the nodes that lack them. One whose resources others hold waits until they are free."""
        self._looked, settings = time.monotonic(), self._config.settings
        for node in (node for node in ray.nodes() if node["Alive"]):
            number = self._numbers.setdefault(node["NodeID"], len(self._numbers) + 1)
            for index, share in enumerate(slots.divide(node["Resources"], settings)):
                group = _Group(
                    f"{number}{chr(ord('a') + index % 26) * (1 + index // 26)}", node["NodeManagerAddress"], share
                )
                if group.name in self._groups or self._looked < self._resting_until.get(group.name, 0):
                    continue
                place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                options = {"num_cpus": share.cores, "num_gpus": share.gpus}
                options["max_concurrency"] = share.cores * (1 + slots.MOST_ASIDE) + 1
                group.actor = ray.remote(Relay).options(scheduling_strategy=place, **options).remote()
                self._groups[group.name] = group
                group.exchange = Exchange(self.coverage) if self.coverage else None
                own = replace(settings, jobs=share.cores, gpus=replace(settings.gpus, device=share.device))
                self._ask(group, "", self._config._replace(settings=own))

    def _ask(self, group: _Group, slot: str, message: object) -> None:
        future = group.actor.ask.remote(slot, pickle.dumps(message)).future()
        future.add_done_callback(lambda done: self._done.put((group, slot, done)))

    def submit(self, job: Job, slot: LaneSlot) -> None:
        key, _, name = slot.name.partition(".")
        self.busy[slot.name], group, reached = job, self._groups[key], b""
        if group.exchange and time.monotonic() - group.told > _LOOK_EVERY:
            group.told, reached = time.monotonic(), group.exchange.news()
        self._ask(group, name, (name, job, reached))

    def _notice(self, group: _Group, text: str) -> None:
        text = f"node {self._label(group)}: {text}"
        self.notices += [] if text in self.notices else [text]

    @staticmethod
    def _label(group: _Group) -> str:
        return f"{group.name.rstrip('abcdefghijklmnopqrstuvwxyz')} ({group.node})"

    def _hear(self, group: _Group, future: Future[bytes]) -> Answer:
        try:
            report = pickle.loads(future.result())
        except Exception as error:  # Ray has an error of its own for each way in which a node can go.
            # Ray lists a lost node as alive for a while, and an actor that is sent there again never starts.
            has_run = group.slots or self._failures[group.name]
            report = None if has_run else CannotRun(str(error).strip().rpartition("\n")[2][:200])
        before = group.slots
        if self._groups.get(group.name) is not group:
            return None
        if isinstance(report, Report):
            group.slots = [slot._replace(name=f"{group.name}.{slot.name}") for slot in report.slots]
            if group.exchange and report.reached:
                group.exchange.hear(report.reached)
            for text in report.notices:
                self._notice(group, text)
        else:
            refused = isinstance(report, FuzzcrashError)
            self._notice(
                group, f"refused, because {str(report).rstrip('.')}" if refused else "lost, with the jobs that it had"
            )
            self._failures[group.name] += 1
            if refused or self._failures[group.name] % _MOST_RESTARTS == 0:
                self._resting_until[group.name] = time.monotonic() + _REST_AFTER_FAILURES
            ray.kill(self._groups.pop(group.name).actor)
            if refused:
                slots.check_after_a_refusal(self._shares(), self._config.settings, self.notices[-1])
        if group.slots != before or group.name not in self._groups:
            self.slots = [slot for one in self._groups.values() for slot in one.slots]
        return report.answer if isinstance(report, Report) else None

    def collect(self, seconds: float) -> Iterator[tuple[Job, Answer]]:
        with contextlib.suppress(queue.Empty):
            for turn in range(len(self.busy) + 1):
                group, slot, future = self._done.get(timeout=0 if turn else seconds)
                answer = self._hear(group, future)
                yield from [(self.busy.pop(f"{group.name}.{slot}"), answer)] if slot else []
        now = time.monotonic()
        if now - self._looked > _LOOK_EVERY:
            self._look()
        self._had_lanes = now if self.slots else self._had_lanes
        if now - self._had_lanes > _LONGEST_WITHOUT_LANES:
            raise CannotRun("no node of the cluster has had a lane free for ten minutes. See `ray status`.")

    def unfinished(self) -> list[Finding]:
        found: list[Finding] = []
        while not self._done.empty():
            with contextlib.suppress(Exception):  # Its node is lost, which is noticed below.
                done = pickle.loads(self._done.get()[2].result())
                found += done.answer.found() if isinstance(done.answer, SliceResult) else []
        for group in (group for group in self._groups.values() if group.slots):
            try:
                answer = group.actor.ask.remote("", pickle.dumps(("", None, b"")))
                found += pickle.loads(ray.get(answer, timeout=_LONGEST_STOP)).answer
            except Exception:  # Ray has an error of its own for each way in which a node can go.
                self._notice(group, "lost, with the jobs that it had")
        return found

    def await_a_lane(self) -> None:
        while not self.slots:
            list(self.collect(0.5))
            if not self._groups:
                raise CannotRun(f"no node can take part ({self.notices[0]}). Install the same versions on each.")

    def close(self) -> None:
        stops = [group.actor.stop.remote() for group in self._groups.values() if group.slots]
        ray.wait(stops, num_returns=len(stops), timeout=_LONGEST_STOP)
        while self._groups:
            ray.kill(self._groups.popitem()[1].actor)


def join(address: str) -> None:
    """Connect this process to a running cluster."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if address != "auto":
            # Ray itself goes on trying for many minutes, and takes some other words as an order to start a cluster.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        cause, advice = " ".join(str(error).split())[:200], "Give --ray HOST:PORT or auto."
        if isinstance(error, _TOKEN_ERROR):
            cause = "the token is missing or is not the cluster's"
            advice = "Copy ~/.ray/auth_token from its first machine, and set RAY_AUTH_MODE as it is set there."
        raise CannotRun(f"cannot join a Ray cluster at {address} ({cause}). {advice}") from None


@contextlib.contextmanager
def open_cluster(settings: Settings, examiner: Examiner, coverage: Coverage | None) -> Iterator[Cluster]:
    """A node uses its own fuzzcrash's interpreter as the target, unless `--python` names another."""
    environment = examiner.sandbox.environment
    python = None if environment.python == sys.executable else environment.python
    libraries = list(environment.libraries.values())
    config = NodeConfig(
        settings, python, environment.other_python, environment.modules, libraries, fingerprint(examiner)
    )
    join(settings.ray)
    config = config._replace(blocks=coverage.build if coverage else "")
    try:
        # Ray prints its news of nodes on standard output, which is for the result.
        with contextlib.redirect_stdout(sys.stderr), contextlib.closing(Cluster(config, coverage)) as cluster:
            cluster.await_a_lane()
            yield cluster
    finally:
        ray.shutdown()
