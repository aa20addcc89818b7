"""What this machine can spare: cores, memory and disk."""

import errno
import math
import os
import resource
from collections.abc import Iterable
from pathlib import Path

import psutil

from fuzzcrash.sandbox import cgroups

MEMORY_OF_A_LANE = 1 << 30
DISK_RESERVE = 16 << 20
_INODE_RESERVE = 64


def free_memory() -> int:
    group, machine = cgroups.memory_room(), int(psutil.virtual_memory().available)
    return machine if group is None else min(group, machine)


def usable_cores() -> int:
    """A container with a CPU quota still sees every core of its host."""
    quota, cores = cgroups.cpu_quota(), len(os.sched_getaffinity(0))
    return cores if quota is None else min(cores, math.ceil(quota))


def default_jobs() -> int:
    """What the cores and the memory allow. Two lanes' worth of memory goes to the fork servers and the controller."""
    return max(1, min(usable_cores(), free_memory() // MEMORY_OF_A_LANE - 2))


def full_disk(folders: Iterable[Path]) -> Path | None:
    """The first folder whose disk is nearly full. One that does not exist yet is on its parent's."""
    for folder in folders:
        nearest = next(place for place in [folder.absolute(), *folder.absolute().parents] if place.exists())
        disk = os.statvfs(nearest)
        if disk.f_bavail * disk.f_frsize < DISK_RESERVE or (disk.f_files and disk.f_favail < _INODE_RESERVE):
            return folder
    return None


def is_for_want_of_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_a_passing_want(error: OSError) -> bool:
    """Whether the machine has run out of memory, processes or open files, which another job may give back."""
    return error.errno in (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE)


def allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
