"""Run campaigns on a real Ray cluster, and print what happened. It needs a network namespace of its own."""

import fcntl
import json
import os
import socket
import struct
import sys
from pathlib import Path

from chaos import Run, wait_for

from fuzzcrash.report.index import read_status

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


def main():
    only_loopback()
    os.environ.update(RAY_USAGE_STATS_ENABLED="0")
    from ray.cluster_utils import Cluster

    here, cluster, run = Path.cwd(), Cluster(), None
    small = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    (here / "scratch").mkdir()

    def status():
        assert run.process.poll() is None, run.said()
        return read_status(here / "crashes")[0]

    try:
        cluster.add_node(include_dashboard=False, **small)
        second = cluster.add_node(**small)
        words = ["planted.NullRead", "planted.DivideByZero", "--op-library", sys.argv[1], "--ray", cluster.address]
        run = Run(here, words)
        wait_for(lambda: len(status().lanes) == 2 and sum(status().findings.values()) == 2 and status().blocks)
        cluster.remove_node(second, allow_graceful=False)
        wait_for(lambda: len(status().lanes) == 1)
        run.goes_on()
        (here / "sitecustomize.py").write_text(OTHER_VERSION)
        os.environ.update(PYTHONPATH=str(here), XDG_CACHE_HOME=str(here / "cache"))
        cluster.add_node(**small)
        wait_for(lambda: "refused" in status().message)
        print(json.dumps(run.finish()))
    finally:
        if run:
            run.close()
        cluster.shutdown()


if __name__ == "__main__":
    main()
