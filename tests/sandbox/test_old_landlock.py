"""Landlock before ABI 3. A right that a ruleset leaves out is unchecked on any kernel, so a new one can stand in."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, json, os, struct, sys
from fuzzcrash.harness import contain

version, filtered, inside, outside = int(sys.argv[1]), sys.argv[2] == "True", *sys.argv[3:]
try:
    version = min(version, contain._landlock_version())
except OSError:
    sys.exit(print("null"))
contain._landlock_version = lambda: version
if not filtered:
    contain._refuse_truncation = lambda: None
contain.cut_network(["namespace", "seccomp"])
layers = contain.confine_writes(inside)

how = struct.pack("QQQ", os.O_RDONLY | os.O_TRUNC, 0, 0)
ways = {
    "truncate": lambda path: os.truncate(path, 0),
    "read": lambda path: os.open(path, os.O_RDONLY | os.O_TRUNC),
    "neither": lambda path: os.open(path, os.O_WRONLY | os.O_RDWR | os.O_TRUNC),
    "openat2": lambda path: contain._checked("syscall", 437, -100, path.encode(), how, len(how)),
    "write": lambda path: open(path, "w"),
}
for name, way in ways.items():
    try:
        way(f"{outside}/{name}")
    except OSError:
        pass
for text in "longer", "own":
    with open("own", "w") as file:
        file.write(text)
os.ftruncate(os.open("own", os.O_RDWR), 2)
print(json.dumps([layers, open("own").read(), open(f"{outside}/write").read()]))
"""
WAYS = {"truncate", "read", "neither", "openat2", "write"}


@pytest.mark.parametrize(
    ("version", "filtered", "emptied"), [(1, True, set()), (2, True, set()), (2, False, WAYS - {"write"})]
)
def test_only_the_filter_keeps_a_file_outside_from_being_truncated(tmp_path, version, filtered, emptied):
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    inside.mkdir()
    outside.mkdir()
    for name in WAYS:
        (outside / name).write_text("kept")
    command = [sys.executable, "-c", PROGRAM, str(version), str(filtered), inside, outside]
    if not (answer := json.loads(subprocess.check_output(command))):
        pytest.skip("this kernel has no Landlock")
    assert answer == [["landlock"], "ow", "kept"]
    assert {path.name for path in outside.iterdir() if path.read_text() != "kept"} == emptied
