"""Confine a process: no network, no writes outside one folder, no core file, and no life after its parent.

A *layer* is one mechanism of the kernel: a network namespace or seccomp for the network, and Landlock or read-only
mounts for files. Containers and old kernels refuse some, so each is tried, and those that took effect are returned.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import platform
import re
import resource
import signal
import struct
from typing import Collection, NamedTuple, Sequence

_libc = ctypes.CDLL(None, use_errno=True)

_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_PARENT_DEATH_SIGNAL, _SET_SECCOMP, _CHILD_SUBREAPER, _NO_NEW_PRIVILEGES = 1, 22, 36, 38
_READ_ONLY, _NO_DEVICES, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 4, 32, 4096, 16384, 1 << 18
_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_LANDLOCK_WRITE_FILE, _LANDLOCK_MAKE_DEVICE = 1 << 1, 1 << 6 | 1 << 11
_LANDLOCK_READ_FILE, _LANDLOCK_READ_FOLDER, _LANDLOCK_MOVE = 1 << 2, 1 << 3, 1 << 13
_LANDLOCK_WITH_TRUNCATION = 3
_IO_URING_SETUP, _OPENAT2 = 425, 437
_PATH_ONLY = 0o10000000  # O_PATH, which conda's Python lacks. Opening a GPU's device file for real would wake it.
_UNIX_FAMILY = 1
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
_LARGEST_FILE = 64 << 20
_NO_SETUID, _FOLLOWER = 2, 1 << 19
SHARED_MEMORY = "/dev/shm"

# A step of a seccomp filter is an instruction, the steps to skip if it holds and if it does not, and an operand.
_LOAD, _AND, _EQUAL, _AT_LEAST, _ANSWER = 0x20, 0x54, 0x15, 0x35, 0x06
_CALL_NUMBER, _PROCESSOR, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH, _NEVER = 0x7FFF0000, 0x00050000, 0xFFFFFFFF
_X32_CALLS = 0x40000000  # Another numbering of the same calls.


class _Numbers(NamedTuple):
    """A processor's audit number, and its numbers for the system calls that are filtered."""

    processor: int
    socket: int
    connect: int
    truncate: int
    open: int
    openat: int
    open_by_handle_at: int


_NUMBERS = {
    "x86_64": _Numbers(0xC000003E, 41, 42, 76, 2, 257, 304),
    "aarch64": _Numbers(0xC00000B7, 198, 203, 45, _NEVER, 56, 265),
}


def _checked(function: str, *arguments: int | bytes | None) -> int:
    widened = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result = int(getattr(_libc, function)(*widened))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends, whatever session it is in."""
    _checked("prctl", _CHILD_SUBREAPER, 1, 0, 0, 0)


def default_action(number: int) -> None:
    """Drop any handler of a signal, the shim's included."""
    _libc.signal(number, None)


def die_with_parent(parent: int, by: int = signal.SIGKILL) -> None:
    """Be killed when `parent` ends. Call it last: a change of credentials clears the request."""
    _checked("prctl", _PARENT_DEATH_SIGNAL, int(by), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def _unshare(namespace: int) -> None:
    """Enter a new namespace, through a user namespace when unprivileged. The process must have one thread."""
    try:
        _checked("unshare", namespace)
    except OSError:
        user, group = os.geteuid(), os.getegid()
        _checked("unshare", namespace | _NEW_USER)
        for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
            # AppArmor may allow the namespace and refuse the map, which only changes how owners are shown.
            with contextlib.suppress(OSError), open(f"/proc/self/{name}", "w") as file:
                file.write(text)


def _own_network() -> None:
    _unshare(_NEW_NETWORK)


def _numbers() -> _Numbers:
    if platform.machine() not in _NUMBERS:
        raise OSError(errno.ENOSYS, "no seccomp filter for this processor")
    return _NUMBERS[platform.machine()]


def _filter_calls(steps: list[tuple[int, int, int, int]]) -> None:
    """Install a filter whose steps start with the call's number. What could go around them is refused first."""
    program = [
        (_LOAD, 0, 0, _PROCESSOR),
        (_EQUAL, 0, 3, _numbers().processor),
        (_LOAD, 0, 0, _CALL_NUMBER),
        (_AT_LEAST, 1, 0, _X32_CALLS),
        (_EQUAL, 0, 1, _IO_URING_SETUP),
        (_ANSWER, 0, 0, _FAIL_WITH | errno.EACCES),
        *steps,
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    _checked("prctl", _SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def _refuse_sockets(unix: str) -> None:
    """Make socket() fail. Unlike a network namespace, this also covers the Unix sockets of other programs."""
    numbers = _numbers()
    _filter_calls(
        [
            (_EQUAL, 4, 0, _NEVER if unix == "connect" else numbers.connect),
            (_EQUAL, 0, 2, numbers.socket),
            (_LOAD, 0, 0, _FIRST_ARGUMENT),
            (_EQUAL, 0, 1, _UNIX_FAMILY if unix else _NEVER),
            (_ANSWER, 0, 0, _ALLOW),
            (_ANSWER, 0, 0, _FAIL_WITH | errno.EACCES),
        ]
    )


def _refuse_truncation() -> None:
    """Refuse each way to shorten a file without opening it for writing, which is all that an old Landlock checks."""
    numbers = _numbers()
    steps = [
        (_EQUAL, 0, 1, numbers.truncate),
        (_ANSWER, 0, 0, _FAIL_WITH | errno.EACCES),
        # A filter cannot read the flags of openat2(). Callers fall back on openat() where it is missing.
        (_EQUAL, 0, 1, _OPENAT2),
        (_ANSWER, 0, 0, _FAIL_WITH | errno.ENOSYS),
    ]
    for call, flags_argument in (numbers.open, 1), (numbers.openat, 2), (numbers.open_by_handle_at, 2):
        steps += [
            (_EQUAL, 0, 6, call),
            (_LOAD, 0, 0, _FIRST_ARGUMENT + 8 * flags_argument),
            (_AND, 0, 0, os.O_TRUNC | os.O_WRONLY | os.O_RDWR),
            (_EQUAL, 2, 0, os.O_TRUNC | os.O_RDONLY),
            (_EQUAL, 1, 0, os.O_TRUNC | os.O_WRONLY | os.O_RDWR),  # Both bits mean neither reading nor writing.
            (_ANSWER, 0, 0, _ALLOW),
            (_ANSWER, 0, 0, _FAIL_WITH | errno.EACCES),
        ]
    _filter_calls([*steps, (_ANSWER, 0, 0, _ALLOW)])


def _landlock_version() -> int:
    return _checked("syscall", _LANDLOCK_CREATE, None, 0, 1)


def _move_right(version: int) -> int:
    """The right to move a file to another folder.

    Every Landlock layer refuses that unless it grants it, from version 2.
    """
    return _LANDLOCK_MOVE if version >= 2 else 0


def _restrict(handled: bytes, allowed: dict[str, int]) -> None:
    """Add a Landlock layer that refuses the `handled` accesses, but for those that are allowed under each path."""
    rules = _checked("syscall", _LANDLOCK_CREATE, handled, len(handled), 0)
    try:
        for path, access in allowed.items():
            place = os.open(path, _PATH_ONLY)
            _checked("syscall", _LANDLOCK_ADD, rules, 1, struct.pack("=Qi", access, place), 0)
            os.close(place)
        _checked("syscall", _LANDLOCK_RESTRICT, rules, 0)
    finally:
        os.close(rules)


def _landlock(folder: str, also: Sequence[str]) -> None:
    version = _landlock_version()
    if version < _LANDLOCK_WITH_TRUNCATION:
        # This comes first: if it fails, the mounts must take over, and no process under Landlock can mount.
        _refuse_truncation()
    writes = _LANDLOCK_WRITE_FILE | 0x1FF0 | _move_right(version) | (version >= _LANDLOCK_WITH_TRUNCATION) << 14
    # From version 6, signals and abstract sockets can be kept inside the sandbox too.
    handled = struct.pack("QQQ", writes, 0, 3) if version >= 6 else struct.pack("Q", writes)
    paths, in_a_folder = [folder, *_DEVICES, *also], writes & ~_LANDLOCK_MAKE_DEVICE
    _restrict(handled, {path: in_a_folder if os.path.isdir(path) else _LANDLOCK_WRITE_FILE for path in paths})


def confine_reads(paths: Sequence[str], listable: Sequence[str]) -> None:
    """Allow reading these paths alone, and listing some more folders. It needs Landlock."""
    reads = _LANDLOCK_READ_FILE | _LANDLOCK_READ_FOLDER | _move_right(_landlock_version())
    allowed = dict.fromkeys(filter(os.path.isdir, listable), _LANDLOCK_READ_FOLDER)
    for path in filter(os.path.exists, [*paths, *_DEVICES]):
        allowed[path] = reads if os.path.isdir(path) else _LANDLOCK_READ_FILE
    _restrict(struct.pack("Q", reads), allowed)


def _remount(path: bytes, wanted: int) -> None:
    # An unprivileged remount must repeat the flags that the mount has: nosuid, nodev, noexec and the atime ones.
    flags = os.statvfs(path).f_flag
    kept = flags & (2 | 4 | 8 | 1024 | 2048) | (1 << 21 if flags & os.ST_RELATIME else 0)
    _checked("mount", None, path, None, _REMOUNT | _BIND | kept | wanted, None)


def _read_only_mounts(folder: str, also: Sequence[str]) -> None:
    _unshare(_NEW_MOUNTS)
    _checked("mount", None, b"/", None, _RECURSIVE | _PRIVATE, None)
    spared = [os.fsencode(os.path.realpath(path)) for path in [folder, *_DEVICES, *also]]
    for path in spared:
        # In a user namespace, a folder with mounts inside, as /proc has in a container, binds only together with them.
        _checked("mount", path, path, None, _BIND | _RECURSIVE, None)
    with open("/proc/self/mountinfo", "rb") as table:
        points = [re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4]) for line in table]
    for point in points:
        if point not in spared and os.path.exists(point):
            _remount(point, _READ_ONLY | _NO_DEVICES)


def own_shared_memory() -> list[str]:
    """Put an empty, private folder in place of /dev/shm. Return its path, or nothing where mounts are refused."""
    try:
        _unshare(_NEW_MOUNTS)
        _checked("mount", None, b"/", None, _RECURSIVE | _FOLLOWER, None)
        options = f"size={_LARGEST_FILE}".encode()
        _checked("mount", b"tmpfs", SHARED_MEMORY.encode(), b"tmpfs", _NO_SETUID | _NO_DEVICES, options)
    except OSError:
        return []
    return [SHARED_MEMORY]


def _drop_capabilities() -> None:
    """Give up root's power to undo the layers. The right to read stays, as the target may be in another user's home."""
    header, sets = struct.pack("Ii", 0x20080522, 0), ctypes.create_string_buffer(24)
    _libc.capget(header, sets)
    read_anything = struct.unpack("6I", sets.raw)[1] & 1 << 2
    _checked("capset", header, struct.pack("6I", read_anything, read_anything, 0, 0, 0, 0))


def cut_network(without: Collection[str] = (), unix: str = "") -> list[str]:
    """Take the network away from this process and all that it starts. Return the layers in force.

    `unix` lets it "make" Unix sockets, as the CUDA driver does, or also "connect" them, as a client of MPS must.
    """
    _checked("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    layers = []
    for name, apply in ("namespace", _own_network), ("seccomp", lambda: _refuse_sockets(unix)):
        if name not in without:
            with contextlib.suppress(OSError):
                apply()
                layers.append(name)
    return layers


def _first_working_layer(folder: str, without: Collection[str], also: Sequence[str]) -> list[str]:
    for name, apply in ("landlock", _landlock), ("mounts", _read_only_mounts):
        if name not in without:
            with contextlib.suppress(OSError):
                apply(folder, also)
                return [name]
    return []


def confine_writes(folder: str, without: Collection[str] = (), also: Sequence[str] = ()) -> list[str]:
    """Allow writes only in `folder` and in `also`, and work in `folder`. Return the layer in force, if any.

    Raises OSError if a layer would work without `also` and fails with it. The user has been told that files are
    protected, so the process must not go on without a layer.
    """
    layers = _first_working_layer(folder, without, also)
    if also and not layers and _first_working_layer(folder, without, ()):
        raise OSError(f"the file sandbox cannot allow writes to {', '.join(also)}")
    os.chdir(folder)
    os.environ.update(HOME=folder, TMPDIR=folder)
    return layers


def _lower(limit: int, value: int) -> None:
    hard = resource.getrlimit(limit)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(limit, (value, value))


def step_back() -> None:
    """Yield to other people's jobs, in processor time and when memory runs out, and leave no core file."""
    niceness = os.nice(5)
    if os.getsid(0) == os.getpid():
        # Where the kernel shares time out by session, a process's own niceness counts only within that.
        with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as file:
            file.write(str(niceness))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    # A core_pattern that is a pipe ignores a limit of 0, and takes 1 to mean "do not dump".
    _lower(resource.RLIMIT_CORE, 1)


def limit_resources(memory: int) -> None:
    """Allow `memory` more bytes than are in use now, and drop all privileges. This cannot be undone."""
    with open("/proc/self/statm") as file:
        in_use = int(file.read().split()[5]) * resource.getpagesize()
    # RLIMIT_DATA, unlike RLIMIT_AS, does not count the address space that CUDA and the guard pages only reserve.
    _lower(resource.RLIMIT_DATA, in_use + memory)
    _lower(resource.RLIMIT_FSIZE, _LARGEST_FILE)
    _drop_capabilities()
