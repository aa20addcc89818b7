"""The operands of comparisons, from real breakpoints to the cases that they suggest."""

import contextlib
import ctypes
import itertools
import subprocess
from dataclasses import replace

import pytest
from builders import call, planted

from fuzzcrash.campaign.plan import Plan
from fuzzcrash.campaign.schedule import Schedule
from fuzzcrash.case.config import PLAIN, Mode, RunConfig
from fuzzcrash.case.model import Case, tensor
from fuzzcrash.generate.sweep import operands
from fuzzcrash.generate.sweep.operands import Compared
from fuzzcrash.generate.target_state import unpack
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.lanes.fuzz_slice import Lane
from fuzzcrash.native import blocks
from fuzzcrash.native.comparisons import Site, Watch
from fuzzcrash.native.coverage import Coverage
from fuzzcrash.sandbox.child import Options
from fuzzcrash.sandbox.outcome import Ending

# Every width, signed and not, in registers, behind a pointer, and beside the instruction pointer.
BRANCHES = """#include <stdint.h>
static volatile int64_t kept;
static volatile int sum;
#define BOTH(T) if ((T)a < (T)b) sum = 3 * sum + 1; if (*(volatile T *)&b == (T)a) sum = 3 * sum + 2;
int OpKernelContext(int64_t a, int64_t b) {
    sum = 0, kept = b;
    BOTH(int8_t) BOTH(uint8_t) BOTH(int16_t) BOTH(uint16_t) BOTH(int32_t) BOTH(uint32_t) BOTH(int64_t) BOTH(uint64_t)
    if (a > -77) sum++;
    return sum;
}
int InferenceContext(int *wild) { if (*wild == 77) sum++; return sum; }"""


def test_a_watched_comparison_is_logged_and_goes_the_way_that_it_would(sandbox, tmp_path):
    path = str(tmp_path / "branches.so")
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", path], input=BRANCHES, text=True, check=True)
    index = blocks.load(path)
    watch = Watch([Site(0, path, offset) for offset in index.comparisons[:, 2].tolist()])
    pairs = list(itertools.product((0, 5, -1, -77, 128, 2**15, 2**31, 2**63 - 1, -(2**63)), repeat=2))
    library = f"ctypes.CDLL({path!r})"
    calls = [f"import ctypes\n__answer__ = {library}.OpKernelContext(*map(ctypes.c_int64, {pair}))" for pair in pairs]
    layout = {"token": "own", "libraries": [(path, len(index.offsets))]}
    arm = f"""import ctypes, os
{library}
file = ctypes.CDLL(None).memfd_create(b"blocks", 0)
os.write(file, {index.offsets.tobytes() + bytes(2 * len(index.offsets))!r})
breakpoints.arm({layout}, file)"""
    wild = f"import ctypes\n{library}.InferenceContext(ctypes.c_void_p(8))"
    with (
        contextlib.closing(Coverage({path: index})) as coverage,
        contextlib.closing(sandbox.child(PLAIN, Options(1 << 30, cover=coverage.cover))) as child,
    ):
        assert child.run([arm], 60)[0].ending is Ending.RETURNED
        for (a, b), source in zip(pairs, calls, strict=True):
            _, answer, log = child.run([watch.source, source, Watch([]).source], 60)
            assert int(answer.text) == ctypes.CDLL(path).OpKernelContext(ctypes.c_int64(a), ctypes.c_int64(b))
            logged = watch.read(log.text).values()
            assert {one.width for one in logged} == {1, 2, 4, 8}
            assert {a, b} in [{one.left, one.right} for one in logged if one.width == 8]
        fault = child.run([watch.source, wild], 60)[1]
    assert fault.signal == "SIGSEGV" and "address 0x8 " in fault.text and path in fault.text.split("frame")[1]


@pytest.mark.parametrize("share", [0.0, 1.0])
def test_only_a_probe_turns_a_comparison_with_a_value_of_the_run(
    examiner, catalog, planted_library, monkeypatch, share
):
    monkeypatch.setattr(WEIGHTS, "probe_comparisons", share)
    name, plan = "planted.Correct", Plan(1, (Mode.EAGER,), 1, None, None, False, False, feedback="coverage")
    schedule = Schedule([catalog.get(name)], {name: [planted("Correct", 1)]}, catalog, plan)
    with (
        contextlib.closing(Coverage({str(planted_library): blocks.load(str(planted_library))})) as coverage,
        contextlib.closing(Lane(examiner, coverage)) as lane,
    ):
        for _ in range(4):
            work = replace(schedule.next(), calls=200, seconds=None, config=RunConfig(onednn=True), direct=True)
            schedule.record(work, lane.fuzz(work), 0)
    seeds = unpack(schedule.progress[name].known, catalog.admits).coverage_seeds
    given = [(seed.calls[-1].get("index").values[0], seed.calls[-1].get("data").size) for seed in seeds]
    assert any(index == size * 1000003 + 2 for index, size in given) == bool(share)


def test_a_size_that_two_arguments_share_is_solved_for_in_both():
    def case(size):
        return Case((call("any", x=tensor("float32", [size, 2]), y=tensor("float32", [size])),))

    *_, shared = operands.variables(case(3))
    before, after = {("site", 0): Compared(12, 400, 8)}, {("site", 0): Compared(16, 400, 8)}
    assert [make() for _, make in operands.solutions(shared, 1, before, after)] == [case(100), case(101)]


@pytest.mark.parametrize(("dtype", "solved"), [("int8", []), ("int32", [(7, 400), (7, 401)])])
def test_an_element_is_solved_for_only_within_its_dtype(dtype, solved):
    *_, last = operands.variables(Case((call("any", x=tensor(dtype, [2], [7, 9])),)))
    before, after = {("site", 0): Compared(9, 400, 8)}, {("site", 0): Compared(10, 400, 8)}
    assert [make().calls[0].get("x").values for _, make in operands.solutions(last, 1, before, after)] == solved


def test_an_operand_in_a_string_is_replaced_by_the_other_and_makes_no_path():
    def replaced(data, old, new):
        case = Case((call("any", x=tensor("string", [], [data])),))
        compared = Compared(int.from_bytes(old, "big"), int.from_bytes(new, "big"), 4)
        return [make().calls[0].get("x").values[0] for make in operands.replacements(case, compared)]

    assert replaced(b"--abcd--dcba", b"abcd", b"wxyz") == [b"--abcd--zyxw", b"--wxyz--dcba"]
    assert replaced(b"abcd", b"abcd", b"/etc") == [b"_etc"]
