"""The limits that control groups, of version 1 or 2, put on this process."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

PROCESS = Path("/proc/self")


def _read(path: Path) -> str:
    """A group has only the files of its own version and controllers, so a missing one is as good as empty."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in some of a group's files. No limit is written as "max" or -1, and those are left out."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdecimal()]


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, as far up as they are mounted."""
    lines = re.findall(r"^\d+:([^:]*):(.*)$", _read(PROCESS / "cgroup"), re.MULTILINE)
    # Version 2 has one tree, whose line names no controller.
    own = {name: PurePath(path) for names, path in lines for name in names.split(",")}
    mounts = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", _read(PROCESS / "mountinfo"), re.M)
    for root, place, kind, options in mounts:
        if kind == "cgroup" and controller not in options.split(","):
            continue
        # A container often mounts only its own part of the tree, and still sees the host's name for its group.
        path, top = own.get(controller if kind == "cgroup" else ""), _unescape(root)
        if path and path.is_relative_to(top) and ".." not in (below := path.relative_to(top)).parts:
            yield from (Path(_unescape(place), part) for part in [below, *below.parents])


def memory_room() -> int | None:
    """The bytes that the tightest group still allows. Its file cache can be taken back, so it counts as room."""
    rooms = []
    for group in _groups("memory"):
        stat = {name: int(size) for name, size in re.findall(r"^(\w+) (\d+)$", _read(group / "memory.stat"), re.M)}
        limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        # Version 1 also tells of a limit on a group above those that are mounted.
        if "hierarchical_memory_limit" in stat:
            limits.append(stat["hierarchical_memory_limit"])
        held = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
        rooms += [limit - sum(stat.get(name, 0) for name in held) for limit in limits]
    return min(rooms, default=None)


def cpu_quota() -> float | None:
    """How many cores' worth of time the tightest group allows."""
    pairs = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu"))
    # A group with no quota has only a period.
    return min((pair[0] / pair[1] for pair in pairs if len(pair) == 2 and all(pair)), default=None)
