"""GPUs, against a stand-in for the driver's tool and a logical device. `make test-gpu` runs the ones for real ones."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from builders import call
from conftest import ROOT

from fuzzcrash.case import render
from fuzzcrash.case.config import ON_A_GPU, Allocator, Device, RunConfig
from fuzzcrash.case.model import Call, Case, Ref, tensor
from fuzzcrash.case.sides.gpu import on_the_gpu
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch
from fuzzcrash.errors import CannotRun
from fuzzcrash.lanes.slots import arrange
from fuzzcrash.sandbox.gpu import gpus, sanitizer
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.store import findings
from fuzzcrash.triage.diagnose.diagnosis import diagnose

ZERO_DIMENSION = """import numpy as np
import tensorflow as tf
source = tf.keras.Input(shape=(0, 2, 3, 3))
layer = tf.keras.layers.Conv3DTranspose(3, 3, padding="same", dtype="float64")
assert tf.keras.Model(source, layer(source)).predict(np.ones((10, 0, 2, 3, 3)), verbose=0).size == 0
"""


def row(index, used=3, percent=0, mig="Disabled", mode="Default", name="NVIDIA H100", total=81559):
    return f"{index}, GPU-{str(index) * 8}, {total}, {used}, {percent}, {mig}, {mode}, {name}\n"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    folder = Path(shutil.copytree(ROOT / "tests" / "stand_in", tmp_path / "driver"))
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(*rows, apps="", dead=""):
        for name, text in {"gpus.csv": "".join(rows), "apps.csv": apps, "dead": dead}.items():
            (folder / name).write_text(text)

    return install


def usable(**gpu_options):
    return [gpu.index for gpu in gpus.survey(gpus.GpuOptions(**gpu_options)).usable]


def test_gpus_that_others_use_are_left_alone_unless_asked(driver):
    apps = "GPU-22222222, python\nGPU-33333333, nvidia-cuda-mps-server\n"
    odd = row(5, mig="Enabled"), row(6, mode="Exclusive_Process"), row(7, total=4096), row(8, "[N/A]", total="[N/A]")
    driver(row(0), row(1, used=30000), row(2), row(3), row(4, percent=90), *odd, apps=apps)
    assert (usable(), usable(share=True), usable(device="cpu")) == ([0, 8], [0, 1, 2, 3, 4, 8], [])
    assert "GPU 3 is served by MPS" in gpus.survey(gpus.GpuOptions()).why_none()


@pytest.mark.parametrize(
    ("variable", "indices"), [("2,0", [2, 0]), ("GPU-11", [1]), ("", []), ("-1", []), ("1,9,0", [1]), ("MIG-1", [])]
)
def test_cuda_visible_devices_is_honoured(driver, monkeypatch, variable, indices):
    driver(row(0), row(1), row(2))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert usable() == indices


def test_a_number_is_refused_where_cuda_may_mean_another_gpu_by_it(driver, monkeypatch):
    driver(row(0), row(1, name="Tesla T4"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert usable() == []
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert usable() == [1]


def test_64_cores_and_4_gpus_give_two_lanes_on_each_and_the_rest_on_the_cpu(driver):
    driver(*map(row, range(4)))
    slots = arrange(64, gpus.discover(), gpus.GpuOptions())
    assert [slot.device for slot in slots] == ["gpu0", "gpu1", "gpu2", "gpu3"] * 2 + ["cpu"] * 56
    assert (slots[3].pin.uuid, slots[8].pin) == ("GPU-33333333", None)


def test_asking_for_a_gpu_without_one_is_an_error(driver, cli, tmp_path):
    driver(row(0, used=30000))
    cli("run", "--device", "gpu").refused(3, "GPU 0 is busy", "--share-gpus")
    assert not (tmp_path / "crashes").exists()


@contextlib.contextmanager
def on_a_gpu(examiner):
    examiner.sandbox.ready()
    with gpus.open_gpus(examiner.sandbox, gpus.GpuOptions(memory=1 << 30), has_xla=True) as (sandbox, survey):
        sandbox.require_gpu()
        yield replace(examiner, sandbox=sandbox), survey


@pytest.fixture
def on_the_stand_in(examiner, request):
    examiner.sandbox.ready()  # The shared servers must start without the stand-in.
    request.getfixturevalue("driver")(row(0), row(1), dead="GPU-00000000")
    with on_a_gpu(examiner) as opened:
        yield opened


def test_pinning_placement_and_a_wrong_answer(on_the_stand_in):
    pinned, survey = on_the_stand_in
    assert "TensorFlow cannot use GPU 0" in survey.broken[0] and "fuzzcrash[gpu]" in survey.broken[0]
    ask = "import os\n__answer__ = os.environ['CUDA_VISIBLE_DEVICES'], tf.stand_in_megabytes, "
    ask += "tf.config.get_soft_device_placement(), (tf.ones([]) + 1).device[-5:]"
    assert pinned.sandbox.fork([on_the_gpu(ask)], ON_A_GPU)[0].text == "('GPU-11111111', 1024, False, 'CPU:1')"

    assert ("nvidia-modprobe -u" in survey.broken[0]) != os.path.exists("/dev/nvidia-uvm")
    ask = "import os\n__answer__ = os.environ.get('TF_GPU_ALLOCATOR'), os.environ['CUDA_MPS_PIPE_DIRECTORY']"
    answers = [
        pinned.run(
            Case((), RunConfig(device=Device.GPU, allocator=Allocator.UNPOOLED if unpooled else Allocator.USUAL)), ask
        ).text
        for unpooled in (False, True)
    ]
    assert answers == [str((allocator, os.environ["CUDA_MPS_PIPE_DIRECTORY"])) for allocator in (None, "cuda_malloc")]
    assert pinned.sandbox.gpu.may_unpool

    everywhere = call("tf.raw_ops.Max", input=tensor("float32", [0, 4, 2**31, 2**31]), axis=0)
    assert [one.environment.device for one in pinned.examine(Case((everywhere,), RunConfig(device=Device.GPU)))] == [
        "cpu"
    ]

    wrong = confirm_mismatch(Case((call("tf.raw_ops.Abs", x=tensor("float32", [1], [2.0])),), side="gpu"), pinned)
    assert wrong.diagnosis.title == "Wrong values in Abs: 2 in eager mode, and -2 under gpu"


def test_the_first_bad_access_that_the_sanitizer_reports_is_taken(on_the_stand_in):
    sandbox = on_the_stand_in[0].sandbox
    said = "compute-sanitizer reports Invalid __global__ write of size 4 bytes at over+0x30"
    assert sanitizer.first_bad_access(sandbox, "overrun()") == said


@pytest.mark.slow
def test_a_campaign_carries_on_when_its_gpu_dies(sandbox, request, fuzz):
    sandbox.ready()
    install, devices = request.getfixturevalue("driver"), []
    install(row(0))

    def until(run):
        devices.append([lane.device for lane in run.status().lanes])
        if run.calls:
            install(row(0), dead="GPU-00000000")
        return run.notices and run.status().lanes

    run = fuzz("tf.raw_ops.Neg", calls=10**5, jobs=2, until=until)
    assert "GPU 0 is retired" in run.notices[0]
    assert (devices[0], [one for one in devices if one][-1]) == (["gpu0", "cpu"], ["cpu", "cpu"])


@pytest.mark.slow
def test_a_single_lane_takes_turns_on_the_gpu_and_the_cpu(sandbox, request, fuzz):
    sandbox.ready()
    request.getfixturevalue("driver")(row(0))
    run = fuzz("tf.raw_ops.Square", "planted.Correct", calls=1500)
    assert run.schedule.progress["planted.Correct"].calls and "gpu" in run.schedule.progress["tf.raw_ops.Square"].clocks


@pytest.mark.slow
def test_a_gpu_that_tensorflow_cannot_use_is_a_set_up_error(sandbox, request, prepare, monkeypatch):
    sandbox.ready()
    request.getfixturevalue("driver")(row(0))
    monkeypatch.delenv("PYTHONPATH")
    with pytest.raises(CannotRun, match=r"cannot use GPU 0.*fuzzcrash\[gpu\]"):
        prepare("tf.raw_ops.Neg", calls=9, gpus=gpus.GpuOptions("gpu"))


@pytest.mark.slow
def test_a_replay_on_a_real_gpu_clears_the_dry_mark(driver, cli, tmp_path):
    driver(row(0))
    aborts = Case(
        (call("tf.raw_ops.Max", input=tensor("float32", [0, 4, 2**31, 2**31]), axis=0),), RunConfig(device=Device.GPU)
    )
    (tmp_path / "max.py").write_text(render.body(aborts.on_the_cpu()))
    path = tmp_path / cli("import", "max.py", "--json").json["file"]
    with findings.editing(path) as stored:
        stored.repro.case, stored.environment.device = aborts, "gpu"
        stored.mark_dry(True)
    assert cli("replay", path, "--json").json[0]["results"][0]["verdict"] == "fails"
    shown = cli("show", path, "--json").json
    assert (shown["dry"], shown["device"], "dry" in shown["title"] + shown["script"]) == (False, "gpu", False)


LAUNCH = "F0000 00:00:1.0 7 fill_functor.cu.cc:40] Non-OK-status: GpuLaunchKernel(Fill<T>, blocks, 0, d.stream())"
IN_THE_WAIT = '\n  File "/tensorflow/python/ops/gen_math_ops.py", line 9 in add_v2\n'


@pytest.mark.parametrize(
    ("log", "category"),
    [
        ("F0000 00:00:1.0 7 device_event_mgr.cc:226] Unexpected Event status: 1", "gpu-fault"),
        (f"{LAUNCH}\nStatus: INTERNAL: an illegal memory access was encountered", "gpu-fault"),
        (f"{LAUNCH} status: INTERNAL: misaligned address", "gpu-fault"),
        (f"{LAUNCH}\nStatus: INTERNAL: invalid configuration argument", "failed-check"),
    ],
)
def test_a_fault_is_signed_by_the_op_of_its_case_in_the_words_of_any_release(log, category):
    ops = {"neg": "Neg", "_abs": "Abs", "add_v2": "AddV2"}
    death = Outcome(Ending.CRASHED, log + IN_THE_WAIT * (category == "gpu-fault"), "SIGABRT")
    seen = [
        diagnose(death, Case((call(f"tf.raw_ops.{op}"),), RunConfig(device=Device.GPU)), ops).identity
        for op in ("Neg", "Abs")
    ]
    assert [(one.category, one.op) for one in seen] == [(category, "Neg"), (category, "Abs")]
    assert not seen[0].is_same(seen[1])


def test_a_fault_is_one_bug_whichever_thread_sees_it():
    logs = "F0000 00:00:1.0 7 device_event_mgr.cc:226] Unexpected Event status: 1", "CUDA_ERROR_ILLEGAL_ADDRESS"
    case = Case((call("tf.raw_ops.Neg"),), RunConfig(device=Device.GPU))
    one, other = (diagnose(Outcome(Ending.CRASHED, log, "SIGABRT"), case, {"neg": "Neg"}) for log in logs)
    assert one.identity.is_same(other.identity) and "does not name" in one.title


# A container hides parts of /proc under other mounts, which a user namespace inside it may not take away.
IN_A_CONTAINER = """
import json, sys
from dataclasses import replace
from fuzzcrash.harness import contain
from fuzzcrash.sandbox.pin import Pin
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.server import find_layers

inside, outside = sys.argv[1:]
answers = [find_layers(replace(probe(), without=("landlock",)), Pin("GPU-0", 0, inside)).files]
answers.append(contain.confine_writes(inside, ["landlock"], ["/proc"]))
for write in lambda: open(outside, "w"), lambda: contain.confine_writes(inside, ["landlock"], ["/nonexistent"]):
    try:
        answers.append(bool(write()))
    except OSError as error:
        answers.append(str(error).rpartition("] ")[2].partition(":")[0])
print(json.dumps(answers))
"""


def test_mounts_hold_where_proc_has_mounts_inside_and_else_nothing_runs(tmp_path):
    (inside := tmp_path / "inside").mkdir()
    hide = 'mount -t tmpfs none /proc/fs && exec unshare --user --map-root-user --mount "$@"'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", hide, "sh", sys.executable, "-c"]
    answers = json.loads(subprocess.check_output([*command, IN_A_CONTAINER, inside, tmp_path / "outside"]))
    refusal = "the file sandbox cannot allow writes to /nonexistent"
    assert answers == [["mounts"], ["mounts"], "Read-only file system", refusal]


@pytest.mark.gpu
def test_a_real_gpu_works_inside_the_sandbox(examiner):
    with on_a_gpu(examiner) as (pinned, survey):
        where = on_the_gpu("__answer__ = tf.matmul([[1.0]], [[1.0]]).device")
        assert survey.broken == [] and pinned.sandbox.fork([where], ON_A_GPU)[0].text.endswith("GPU:0")
        same = Case((call("tf.raw_ops.Abs", x=tensor("float32", [9], [-2.0])),), side="gpu")
        assert confirm_mismatch(same, pinned) is None


@pytest.mark.gpu
def test_a_zero_dimension_in_a_layer_is_a_gpu_only_finding_wherever_it_crashes(examiner):
    layer = call("tf.keras.layers.Conv3DTranspose", filters=3, kernel_size=3, padding="same", dtype="float64")
    predict = Call("predict", (("self", Ref(0)), ("", tensor("float64", [10, 0, 2, 3, 3], form="numpy"))))
    with on_a_gpu(examiner) as (pinned, _):
        crashes = pinned.sandbox.interpreter(ZERO_DIMENSION, ON_A_GPU).failed
        assert [
            one.diagnosis.gpu_only for one in pinned.examine(Case((layer, predict), RunConfig(device=Device.GPU)))
        ] == [True] * crashes


@pytest.mark.gpu
def test_a_campaign_on_a_real_gpu(cli):
    run = cli("run", "tf.keras.layers.Conv3DTranspose", "--device", "gpu", "--calls", 600, "--seed", 1, "--json")
    assert (run.returncode, run.json["calls"], run.json["accepted"] > 0) == (0, 600, True)
