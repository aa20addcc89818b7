"""Start a real Ray cluster as docs/cluster.md says, run a campaign on it, and print what happened.

It needs network and process namespaces of its own. Ray's daemons end with the second, so nothing stops them here.
"""

import contextlib
import fcntl
import json
import os
import re
import shlex
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import psutil
from chaos import Run, wait_for

from fuzzcrash.report.index import read_status

MANUAL = Path(__file__).parents[2] / "docs" / "cluster.md"
SMALL_NODE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}',
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(100 << 20),
}
JOIN = """import sys
from fuzzcrash.errors import CannotRun
from fuzzcrash.lanes.ray_cluster import join
try:
    join(sys.argv[1])
except CannotRun as error:
    print(error)
"""
OTHER_VERSION = """import importlib.machinery, sys
class Finder:
    def find_spec(name, *_):
        if name == "tensorflow":
            spec = importlib.machinery.PathFinder.find_spec(name)
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), setattr(module, "__version__", "2.99.0"))
            return spec
sys.meta_path.insert(0, Finder)
"""


def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    set_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


def machine(name, token=None):
    """The variables of one machine, which has a home of its own."""
    home = Path.cwd() / name
    (home / ".ray").mkdir(parents=True)
    if token:
        shutil.copy(token, home / ".ray")
    return os.environ | {"HOME": str(home)}


def type_on(variables, commands):
    ray = f'ray() {{ {shlex.quote(sys.executable)} -m ray.scripts.scripts "$@"; }}'
    subprocess.run(["sh", "-ec", f"{ray}\n{commands}"], env=variables, stdout=sys.stderr, check=True)


def switch_off(variables):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == variables["HOME"]:
                process.kill()


def main():
    only_loopback()
    assert os.getpid() == 1
    os.environ.update(SMALL_NODE)
    blocks = re.findall(r"```sh\n(.*?)```", MANUAL.read_text().replace("FIRST", "127.0.0.1"), re.DOTALL)
    on_the_first, on_each_other, campaign = blocks
    program, command, *options = shlex.split(campaign)
    assert (program, command) == ("fuzzcrash", "run")
    here = Path.cwd()
    (here / "scratch").mkdir()

    def status():
        assert run.process.poll() is None, run.said()
        return read_status(here / "crashes")[0]

    os.environ.update(machine("first"))
    type_on(os.environ, on_the_first)
    token = Path.home() / ".ray" / "auth_token"
    type_on(second := machine("second", token), on_each_other)
    run = Run(here, ["planted.NullRead", "planted.DivideByZero", "--op-library", sys.argv[1], *options])
    join = [sys.executable, "-c", JOIN, options[options.index("--ray") + 1]]
    outsiders = [machine("no token"), machine("wrong token") | {"RAY_AUTH_TOKEN": "of another cluster"}]
    refusals = [subprocess.check_output(join, env=variables, text=True, timeout=120) for variables in outsiders]
    wait_for(lambda: len(status().lanes) == 2 and sum(status().findings.values()) == 2 and status().blocks)
    switch_off(second)
    wait_for(lambda: len(status().lanes) == 1)
    run.goes_on()
    (here / "sitecustomize.py").write_text(OTHER_VERSION)
    other_version = {"PYTHONPATH": str(here), "XDG_CACHE_HOME": str(here / "cache")}
    type_on(machine("third", token) | other_version, on_each_other)
    wait_for(lambda: "refused" in status().message)
    print(json.dumps(run.finish() | {"refusals": refusals}))


if __name__ == "__main__":
    main()
