"""The lanes that a container gets, on copies of the files that the kernel shows in one."""

import os
from types import SimpleNamespace

import psutil
import pytest

from fuzzcrash.sandbox import cgroups, resources

GB = 1 << 30
NO_LIMIT = 9223372036854771712
V2 = ("0::/a/b", ["/ {} rw shared:4 - cgroup2 cgroup2 rw"])
V1_MOUNTS = ["/memory rw - cgroup cgroup rw,memory", "/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"]
V1 = ("5:cpuset:/\n4:memory:/a/b\n2:cpu,cpuacct:/a/b\n0::/", [f"/ {{}}{mount}" for mount in V1_MOUNTS])
DOCKER_V1 = (V1[0], [f"/a/b {{}}{mount}" for mount in V1_MOUNTS])
HYBRID = (V1[0], [*V1[1], "/ {}/unified rw - cgroup2 cgroup2 rw"])


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


def memory(folder, limit, above=NO_LIMIT):
    stat = f"rss 1\nshmem 1\nhierarchical_memory_limit {min(limit, above)}\n"
    stat += f"total_cache {4 * GB}\ntotal_rss {GB}\ntotal_shmem {GB}"
    return {f"{folder}/memory.limit_in_bytes": limit, f"{folder}/memory.stat": stat}


@pytest.mark.parametrize(
    ("layout", "files", "lanes"),
    [
        (V2, {"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, 64),
        (V2, {"a/b/cpu.max": "200000 100000"}, 2),
        (V2, {"a/b/cpu.max": "800000 100000", "a/cpu.max": "125000 50000"}, 3),
        (V2, {"a/b/cpu.max": "10000 100000"}, 1),
        (V2, {"a/memory.max": 9 * GB, "a/memory.stat": f"anon {GB}\nfile {4 * GB}\nshmem {GB}"}, 5),
        (V2, {"a/b/memory.max": "max", "a/b/memory.high": 6 * GB}, 4),
        (("0::/", V2[1]), {"cpu.max": "200000 100000"}, 2),
        (("0::/../other", V2[1]), {"cpu.max": "200000 100000"}, 64),
        (V1, quota("cpu,cpuacct/a/b", -1) | memory("memory/a/b", NO_LIMIT), 64),
        (V1, quota("cpu,cpuacct/a/b", -1) | quota("cpu,cpuacct/a", 400000), 4),
        (V1, memory("memory/a/b", 9 * GB), 5),
        (HYBRID, memory("memory/a/b", 9 * GB), 5),
        (DOCKER_V1, quota("cpu,cpuacct", 200000), 2),
        (DOCKER_V1, memory("memory", NO_LIMIT, above=9 * GB), 5),
        (DOCKER_V1, {"memory/memory.limit_in_bytes": 6 * GB}, 4),
        (("", []), {}, 64),
    ],
)
def test_a_container_on_a_large_host_gets_the_lanes_of_its_limits(tmp_path, monkeypatch, layout, files, lanes):
    tree = tmp_path / "control groups"
    place = str(tree).replace(" ", r"\040")
    mounts = "\n".join(f"30 20 0:26 {mount.format(place)}" for mount in layout[1])
    for name, text in (files | {"../cgroup": layout[0], "../mountinfo": mounts}).items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=256 * GB))
    assert resources.default_jobs() == lanes
