"""Real forks and real signals. The guards are tried only against a listener and a folder that the test makes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from fuzzcrash.case.config import PLAIN, RunConfig
from fuzzcrash.catalog.load import load_catalog
from fuzzcrash.catalog.skips import skip_reason
from fuzzcrash.errors import SandboxLost
from fuzzcrash.sandbox.child import Options
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.runner import Limits, open_sandbox


def kinds(outcomes):
    return [outcome.ending for outcome in outcomes]


def test_the_case_that_dies_is_known_and_its_log_is_its_own(sandbox):
    sources = [
        "import os; os.write(2, b'earlier')",
        "1 / 0",
        "import os; os.write(2, b'last words'); os.abort()",
        "pass",
    ]
    outcomes = sandbox.fork(sources)
    assert kinds(outcomes) == [Ending.RETURNED, Ending.RAISED, Ending.CRASHED]
    assert outcomes[1].text == "ZeroDivisionError: division by zero"
    assert outcomes[2].signal == "SIGABRT"
    assert "last words" in outcomes[2].text and "earlier" not in outcomes[2].text


def test_crash_hang_and_out_of_memory_stay_apart(sandbox):
    tight = replace(sandbox, limits=Limits(timeout=1, memory=400 << 20))
    assert tight.fork(["import ctypes; ctypes.string_at(8)"])[0].signal == "SIGSEGV"
    spinning, waiting = (tight.fork([source])[0] for source in ("while True: pass", "import time; time.sleep(99)"))
    assert (spinning.ending, waiting.ending, waiting.blocked) == (Ending.HUNG, Ending.HUNG, True)
    lenient = replace(sandbox, limits=Limits(timeout=60, memory=400 << 20))
    assert lenient.fork(["tf.ones([2**28])"])[0].text.startswith("ResourceExhaustedError")
    bad_alloc = "import ctypes; ctypes.CDLL('libstdc++.so.6')._Znwm(ctypes.c_size_t(2**31))"
    assert lenient.fork([bad_alloc])[0].ending is Ending.OUT_OF_MEMORY


def test_a_null_dereference_after_our_own_refusal_is_out_of_memory(sandbox):
    source = "import ctypes\ntry: tf.ones([{}])\nexcept Exception: ctypes.string_at(8)"
    assert sandbox.fork([source.format(2**31)])[0].ending is Ending.OUT_OF_MEMORY
    assert sandbox.fork([source.format(2**50)])[0].ending is Ending.CRASHED


def test_memory_in_a_grandchild_counts_and_the_whole_tree_ends(sandbox):
    hog = "import mmap, os, time\nif not os.fork():\n note(str(os.getpid()))\n m = mmap.mmap(-1, 2 << 30)\n"
    hog += " for at in range(0, len(m), 4096): m[at] = 1\ntime.sleep(99)"
    with contextlib.closing(sandbox.child(PLAIN, Options(256 << 20))) as child:
        assert child.run([hog], 60)[0].ending is Ending.OUT_OF_MEMORY
    assert has_ended(int(child.notes[0]))


def test_a_function_runs_in_every_fork(sandbox):
    source = "tf.function(lambda x: x @ x, autograph=False)(tf.ones([300, 300]))"
    assert [kinds(sandbox.fork([source], RunConfig(threads=4))) for _ in range(3)] == [[Ending.RETURNED]] * 3


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def attempts(listener, folder):
    return [
        f"import socket; socket.create_connection({listener.getsockname()}, 2)",
        f"tf.io.write_file({str(folder / 'new')!r}, 'x')",
        f"import os; os.remove({str(folder / 'precious')!r})",
        f"open({str(folder / 'precious')!r}, 'w')",
        "open('../beside', 'w')",
        "tf.io.write_file('own', 'x')",
    ]


@pytest.mark.parametrize(
    ("without", "network", "files"),
    [(("seccomp",), "namespace", "landlock"), (("namespace", "landlock"), "seccomp", "mounts")],
)
def test_each_layer_holds_alone(without, network, files, listener, tmp_path, monkeypatch):
    (tmp_path / "precious").write_text("kept")
    monkeypatch.setenv("CLOUD_TOKEN", "secret")
    with open_sandbox(replace(probe(), without=without)) as sandbox:
        layers = sandbox.layers
        if (layers.network, layers.files) != ((network,), (files,)):
            pytest.skip(f"this kernel offers only {layers}")
        assert kinds(sandbox.fork(attempts(listener, tmp_path))) == [Ending.RAISED] * 5 + [Ending.RETURNED]
        ask = "import os, resource\n"
        ask += "__answer__ = ('CLOUD_TOKEN' in os.environ, resource.getrlimit(resource.RLIMIT_CORE)[1] <= 1)"
        assert sandbox.fork([ask])[0].text == "(False, True)"
        script = "import tensorflow as tf\n" + "".join(
            f"try: exec({s!r})\nexcept Exception: pass\n" for s in attempts(listener, tmp_path)
        )
        assert sandbox.interpreter(script).ending is Ending.RETURNED
    with pytest.raises(BlockingIOError):
        listener.accept()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"precious": "kept"}


def test_without_any_layer_the_same_attempts_get_through_and_such_targets_are_skipped(listener, tmp_path):
    (tmp_path / "precious").write_text("kept")
    with open_sandbox(replace(probe(), without=("namespace", "seccomp", "landlock", "mounts", "shim"))) as sandbox:
        assert kinds(sandbox.fork(attempts(listener, tmp_path))) == [Ending.RETURNED] * 6
        layers, catalog = sandbox.layers, load_catalog(sandbox)
        crash = sandbox.fork(["import os; os.abort()"])[0]
    assert (crash.signal, len(layers.warnings())) == ("SIGABRT", 3)
    for name in "raw_ops.WriteFile", "raw_ops.SaveV2", "raw_ops.DebugIdentity", "io.read_file", "data.Dataset.save":
        assert "sandbox" in skip_reason(catalog.get(f"tf.{name}"), layers)
    assert skip_reason(catalog.get("tf.raw_ops.AddV2"), layers) is None


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for _ in range(200):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            psutil.wait_procs([process], 0.1)
        return False
    return True


def test_everything_dies_with_its_parent():
    program = """
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.runner import open_sandbox
with open_sandbox(probe()) as sandbox:
    sandbox.fork(["pass"])
    from fuzzcrash.case.config import PLAIN
    from fuzzcrash.sandbox.child import Options
    child = sandbox.child(PLAIN, Options(1 << 30))
    print(flush=True)
    child.run(["while True: pass"], 600)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) >= 2
    assert all(has_ended(member.pid) for member in family)


def test_a_killed_server_is_no_finding_and_starts_again(sandbox):
    with contextlib.closing(sandbox.child(RunConfig(onednn=False), Options(1 << 30))) as child:
        server = psutil.Process(child.pid).ppid()
        os.kill(server, signal.SIGKILL)
        assert has_ended(server) and has_ended(child.pid)
        with pytest.raises(SandboxLost):
            child.run(["pass"], 10)
    assert kinds(sandbox.fork(["pass"], RunConfig(onednn=False))) == [Ending.RETURNED]
