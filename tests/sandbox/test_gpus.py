"""GPUs, against a stand-in for the driver's tool and a logical device. `make test-gpu` runs the ones for real ones."""

import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from builders import call
from conftest import ROOT

from fuzzcrash.case.model import Call, Case, Ref, tensor
from fuzzcrash.case.sides.gpu import on_the_gpu
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch
from fuzzcrash.errors import CannotRun
from fuzzcrash.lanes.workers import arrange
from fuzzcrash.minimizer.replay import replay
from fuzzcrash.sandbox import gpus
from fuzzcrash.triage import repro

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


def test_pinning_placement_a_late_fault_and_a_wrong_answer(on_the_stand_in, examiner, catalog):
    pinned, survey = on_the_stand_in
    assert "TensorFlow cannot use GPU 0" in survey.broken[0] and "fuzzcrash[gpu]" in survey.broken[0]
    ask = "import os\n__answer__ = os.environ['CUDA_VISIBLE_DEVICES'], tf.stand_in_megabytes, "
    ask += "tf.config.get_soft_device_placement(), (tf.ones([]) + 1).device[-5:]"
    assert pinned.sandbox.fork([on_the_gpu(ask)], gpu=True)[0].text == "('GPU-11111111', 1024, False, 'CPU:1')"

    (fault,) = pinned.examine(Case((call("tf.raw_ops.Neg", x=tensor("float32", [0])),), device="gpu"))
    assert (fault.diagnosis.title, fault.environment.device) == (
        "CUDA fault in Neg: CUDA_ERROR_ILLEGAL_ADDRESS (GPU only)",
        "gpu",
    )
    assert 'with tf.device("/GPU:0"):' in repro.script(fault, pinned.sandbox.environment)
    assert (replay(fault, pinned, catalog).verdict, replay(fault, examiner, catalog).verdict) == ("fails", "cannot run")

    everywhere = call("tf.raw_ops.Max", input=tensor("float32", [0, 4, 2**31, 2**31]), axis=0)
    assert [one.environment.device for one in pinned.examine(Case((everywhere,), device="gpu"))] == ["cpu"]

    wrong = confirm_mismatch(Case((call("tf.raw_ops.Abs", x=tensor("float32", [1], [2.0])),), side="gpu"), pinned)
    assert wrong.diagnosis.title == "Wrong values in Abs: 2 in eager mode, and -2 under gpu"


def test_a_campaign_finds_the_fault_and_carries_on_when_its_gpu_dies(sandbox, request, fuzz):
    sandbox.ready()
    install, devices = request.getfixturevalue("driver"), []
    install(row(0))

    def until(run):
        devices.append([lane.device for lane in run.status().lanes])
        if run.new:
            install(row(0), dead="GPU-00000000")
        return run.notices and run.status().lanes

    run = fuzz("tf.raw_ops.Neg", calls=10**5, jobs=2, until=until)
    assert [(one.identity.category, one.diagnosis.gpu_only) for one in run.findings()] == [("gpu-fault", True)]
    assert "GPU 0 is retired" in run.notices[0]
    assert (devices[0], [one for one in devices if one][-1]) == (["gpu0", "cpu"], ["cpu", "cpu"])


def test_a_single_lane_takes_turns_on_the_gpu_and_the_cpu(sandbox, request, fuzz):
    sandbox.ready()
    request.getfixturevalue("driver")(row(0))
    run = fuzz("tf.raw_ops.Square", "planted.Correct", calls=1500)
    assert run.schedule.progress["planted.Correct"].calls and "gpu" in run.schedule.progress["tf.raw_ops.Square"].clocks


def test_a_gpu_that_tensorflow_cannot_use_is_a_set_up_error(sandbox, request, prepare, monkeypatch):
    sandbox.ready()
    request.getfixturevalue("driver")(row(0))
    monkeypatch.delenv("PYTHONPATH")
    with pytest.raises(CannotRun, match=r"cannot use GPU 0.*fuzzcrash\[gpu\]"):
        prepare("tf.raw_ops.Neg", calls=9, gpus=gpus.GpuOptions("gpu"))


@pytest.mark.gpu
def test_a_real_gpu_works_inside_the_sandbox(examiner):
    with on_a_gpu(examiner) as (pinned, survey):
        where = on_the_gpu("__answer__ = tf.matmul([[1.0]], [[1.0]]).device")
        assert survey.broken == [] and pinned.sandbox.fork([where], gpu=True)[0].text.endswith("GPU:0")
        same = Case((call("tf.raw_ops.Abs", x=tensor("float32", [9], [-2.0])),), side="gpu")
        assert confirm_mismatch(same, pinned) is None


@pytest.mark.gpu
def test_a_zero_dimension_in_a_layer_is_a_gpu_only_finding_wherever_it_crashes(examiner):
    layer = call("tf.keras.layers.Conv3DTranspose", filters=3, kernel_size=3, padding="same", dtype="float64")
    predict = Call("predict", (("self", Ref(0)), ("", tensor("float64", [10, 0, 2, 3, 3], form="numpy"))))
    with on_a_gpu(examiner) as (pinned, _):
        crashes = pinned.sandbox.interpreter(ZERO_DIMENSION, gpu=True).failed
        assert [one.diagnosis.gpu_only for one in pinned.examine(Case((layer, predict), device="gpu"))] == [
            True
        ] * crashes


@pytest.mark.gpu
def test_a_campaign_on_a_real_gpu(cli):
    run = cli("run", "tf.keras.layers.Conv3DTranspose", "--device", "gpu", "--calls", 600, "--seed", 1, "--json")
    assert (run.returncode, run.json["calls"], run.json["accepted"] > 0) == (0, 600, True)
