"""TensorFlow's GPU kernels on the dry driver: its answers, what counts as a finding, and injected faults."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from builders import call

from fuzzcrash.case.config import ON_A_GPU, Device, Guard, RunConfig
from fuzzcrash.case.model import Case, tensor
from fuzzcrash.case.sides.gpu import on_the_gpu
from fuzzcrash.errors import CannotRun
from fuzzcrash.minimizer.cases.reduce_case import minimize
from fuzzcrash.minimizer.finish import Finisher
from fuzzcrash.minimizer.replay import replay
from fuzzcrash.minimizer.scripts.import_script import import_script
from fuzzcrash.minimizer.verify import minimize_and_verify
from fuzzcrash.report import html, markdown, sarif
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.child import Options
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.gpu import dry
from fuzzcrash.sandbox.gpu.gpus import GpuOptions
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.store import finding_file
from fuzzcrash.triage.confirm import dry_rules
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.script import repro

pytestmark = pytest.mark.xdist_group("dry")


def bias_add(dtype, shape=(3, 4, 2, 2)):
    value, bias = tensor(dtype, shape), tensor(dtype, [4])
    return Case((call("tf.raw_ops.BiasAdd", value=value, bias=bias, data_format="NCHW"),), RunConfig(device=Device.GPU))


# The first is a public bug of the GPU's kernel.
ABORTS, VALID = bias_add("float32", (3, 4)), bias_add("float32")
LIBRARIES = ["libcudart.so.12", "libcudnn.so.9", "libcufft.so.11"]
A_BLOCK = """import ctypes
cuda, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(12))
"""


@pytest.fixture(scope="module")
def on_dry(examiner):
    with dry.open_dry(examiner.sandbox, 1 << 30) as sandbox:
        yield replace(examiner, sandbox=sandbox, controls=dry_rules.Controls(lambda _: [VALID]))


def ask_the_driver(libraries, **variables):
    command = [sys.executable, Path(__file__).with_name("ask_the_driver.py"), *libraries]
    return json.loads(subprocess.check_output(command, env=os.environ | variables, stderr=subprocess.DEVNULL))


def test_the_dry_driver_refuses_what_cuda_and_cudnn_document_as_invalid():
    answers = ask_the_driver(LIBRARIES, LD_PRELOAD=str(probe().dry_driver()))
    invalid_value, out_of_memory, bad_parameter = 1, 2, 2000
    launches = {name: error for name, error in answers.items() if name.startswith("launch")}
    assert launches == {name: invalid_value * (" too " in name or " no " in name) for name in launches}
    for size, error in {"nothing": 0, "all": 0, "a byte too many": invalid_value}.items():
        assert [answers[f"copy {size} {way}"] for way in ("in", "across", "out")] == [error] * 3
    assert (answers["allocate too much"], answers["free twice"]) == (out_of_memory, [0, invalid_value])
    assert (answers["what is copied comes back"], answers["what is set comes back"]) == ("abc", [7, 7, 7])
    assert [answers[f"tensor of size {size}"] for size in (2, 0, -1)] == [0, bad_parameter, bad_parameter]
    assert answers["the last error is taken once"] == [invalid_value] * 3 + [0]


def test_each_kernel_has_48_kb_of_shared_memory_until_its_own_limit_is_set():
    answers = ask_the_driver(LIBRARIES, LD_PRELOAD=str(probe().dry_driver()))
    limits = {"unasked": 48, "lowered": 8, "raised": 64, "of another kernel": 48, "after a refusal": 64}
    assert {name: answers[f"shared memory {name}"] for name in limits} == {n: [kb, 0, 1] for n, kb in limits.items()}
    assert answers["settings of a kernel"] == [1, 1, 1, 1, 0]
    assert [answers[f"occupancy with {size} shared bytes"] for size in (20480, 49153)] == ["7 blocks", "0 blocks"]


def test_a_limit_that_is_set_through_the_runtime_holds_in_the_driver_too(on_dry):
    source = """runtime, host = ctypes.CDLL("libcudart.so.12"), ctypes.byref(ctypes.c_int())
runtime.cudaGetFuncBySymbol(ctypes.byref(kernel := ctypes.c_void_p()), host)
__answer__ = []
for limit in 48 << 10, 64 << 10:
    runtime.cudaFuncSetAttribute(host, 8, limit)
    runtime.cudaFuncGetAttributes(attributes := (ctypes.c_int * 36)(), host)
    __answer__ += [attributes[11] >> 10, cuda.cuLaunchKernel(kernel, *[1] * 6, 64 << 10, None, None, None)]"""
    assert on_dry.sandbox.fork([A_BLOCK + source], ON_A_GPU)[0].text == "[48, 1, 64, 0]"


@pytest.mark.gpu
def test_the_dry_driver_answers_as_a_real_one_does():
    folders = ":".join(map(str, probe().cudnn_folder().parent.parent.glob("*/lib")))
    real = ask_the_driver(LIBRARIES, LD_LIBRARY_PATH=f"{folders}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    dry_answers = ask_the_driver(LIBRARIES, LD_PRELOAD=str(probe().dry_driver()))
    of_any_model = [name for name in real if not name.startswith(("attribute", "occupancy"))]
    assert {name: dry_answers[name] for name in of_any_model} == {name: real[name] for name in of_any_model}


def test_a_call_into_each_library_returns_on_the_gpu_and_a_hidden_gpu_is_not_there(on_dry):
    calls = [
        "tf.matmul(tf.ones([2, 2]), tf.ones([2, 2]))",
        "tf.nn.conv2d(tf.ones([1, 4, 4, 2]), tf.ones([2, 2, 2, 3]), 1, 'VALID')",
        "tf.nn.avg_pool2d(tf.ones([1, 4, 4, 2]), 2, 1, 'VALID')",
        "tf.signal.fft(tf.ones([4], tf.complex64))",
        "tf.linalg.cholesky(tf.eye(2))",
        "tf.linalg.tridiagonal_solve(tf.ones([3, 4]), tf.ones([4, 1]))",
    ]
    outcomes = on_dry.sandbox.fork([on_the_gpu(f"__answer__ = {one}.device[-5:]") for one in calls], ON_A_GPU)
    assert [outcome.text for outcome in outcomes] == ["GPU:0"] * len(calls)
    with pytest.raises(CannotRun, match="finds no GPU"):
        on_dry.sandbox.with_pin(uuid="-1").fork(["pass"], ON_A_GPU)


def test_what_was_copied_comes_back_and_what_a_kernel_should_write_is_the_fill(on_dry):
    source = """x = tf.constant([5, 6], tf.int64)
__answer__ = [tf.identity(x).numpy().tolist(), (x + x).numpy().tolist()]
in_place = tf.Variable(tf.constant([7, 8], tf.int64))
__answer__.append(in_place.assign_add(x).numpy().tolist())"""
    answers = [on_dry.sandbox.with_pin(fill=fill).fork([on_the_gpu(source)], ON_A_GPU)[0].text for fill in (0, 1, -1)]
    assert answers == [str([[5, 6], [fill, fill], [fill, fill]]) for fill in (0, 1, -1)]


def test_writing_part_of_a_block_leaves_the_rest_unknown(on_dry):
    source = """cuda.cuMemsetD8_v2(block, 7, ctypes.c_size_t(4))
host, __answer__ = ctypes.create_string_buffer(8), []
for size in 4, 8:
    cuda.cuMemcpyDtoH_v2(host, block, ctypes.c_size_t(size))
    __answer__.append(host.raw[size - 1])"""
    assert on_dry.sandbox.with_pin(fill=-1).fork([A_BLOCK + source], ON_A_GPU)[0].text == "[7, 255]"


@pytest.mark.parametrize(
    ("source", "category", "evidence"),
    [
        ("cuda.cuMemcpyHtoD_v2(block, bytes(13), ctypes.c_size_t(13))", "out-of-bounds-write", "write 0 bytes past"),
        ("cuda.cuMemcpyDtoH_v2(bytes(13), block, ctypes.c_size_t(13))", "out-of-bounds-read", "a 12-byte block"),
        ("ctypes.string_at(block, 4)", "wild-address", "read at"),
    ],
)
def test_a_copy_beyond_its_block_and_the_host_touching_the_device_are_memory_errors(on_dry, source, category, evidence):
    seen = diagnose(on_dry.sandbox.fork([A_BLOCK + source], replace(ON_A_GPU, guard=Guard.OVERFLOW))[0], None, {})
    assert (seen.identity.category, evidence in seen.evidence) == (category, True)


@pytest.mark.parametrize(
    ("condition", "objection"),
    [
        ("True", ""),
        ("tf.ones([1], tf.int64).numpy()[0] < 9", ""),
        ("tf.ones([1], tf.int64).numpy()[0] <= 0", "depends on device memory"),
        ("tf.ones([1], tf.int64).numpy()[0] >= 0", "depends on device memory"),
        ("ctypes.CDLL('libcublas.so.12').cublasSdot_v2() == 15", "it lacks cublasSdot_v2"),
        ("cuda.cuFuncSetAttribute(block, 11, 2) == 801", "it lacks the kernel attribute 11"),
        ("cuda.cuMemsetD8_v2(block, 0, ctypes.c_size_t(13)) == 1", "a pool of memory would have allowed"),
    ],
)
def test_a_crash_that_leans_on_the_driver_does_not_count(on_dry, condition, objection):
    def run(sandbox):
        return sandbox.fork([A_BLOCK + on_the_gpu(f"if {condition}: __import__('os').abort()")], ON_A_GPU)[0]

    said = dry_rules.objection(outcome := run(on_dry.sandbox), None, {}, on_dry.sandbox, run)
    assert outcome.signal == "SIGABRT" and objection in said and bool(said) == bool(objection)


@pytest.mark.parametrize("valid", [[], [ABORTS], [bias_add("string")]])
def test_a_crash_counts_only_if_a_valid_call_of_its_op_returns(on_dry, valid):
    assert replace(on_dry, controls=dry_rules.Controls(lambda _: valid)).examine(ABORTS) == []


def test_a_finding_is_gpu_only_and_is_marked_dry_everywhere(on_dry, tmp_path):
    found = minimize(on_dry, *on_dry.examine(ABORTS))
    assert found.diagnosis.title == "SIGABRT in BiasAdd: Check failed: d < dims() (GPU only) (dry)"
    script = repro.script(found, on_dry.sandbox.environment)
    assert 'with tf.device("/GPU:0"):' in script and "no device code" in script and "fuzzcrash" not in script
    view = View(tmp_path / "crash_0001.pkl", finding_file.loads(finding_file.dumps(found)))
    assert [view.document()[name] for name in ("dry", "gpu_only", "device")] == [True, True, "gpu"]
    assert all("no device code" in report.render([view]) for report in (markdown, sarif, html))


def test_a_bug_that_the_cpu_has_too_is_a_finding_of_the_cpu(on_dry):
    case = Case(
        (call("tf.raw_ops.Max", input=tensor("float32", [0, 4, 2**31, 2**31]), axis=0),), RunConfig(device=Device.GPU)
    )
    assert [(one.environment.device, one.diagnosis.dry) for one in on_dry.examine(case)] == [("cpu", False)]


@pytest.mark.parametrize("kind", ["late", "sticky"])
def test_a_fault_on_the_device_is_blamed_on_the_case_that_caused_it(on_dry, kind):
    faulty = replace(on_dry, sandbox=on_dry.sandbox.with_pin(fault=f"{kind}:*BiasNCHWKernelId*"))
    in_doubles = bias_add("float64")
    (found,) = faulty.examine(in_doubles)
    assert (found.identity.category, found.identity.op, found.diagnosis.gpu_only) == ("gpu-fault", "BiasAdd", True)
    sources = ["tf.raw_ops.BiasAdd(value=tf.ones([3, 4, 2], d), bias=tf.ones([4], d), data_format='NCHW')"] * 3
    sources = [
        f"d = {dtype!r}\n{source}" for dtype, source in zip(["float32", "float64", "float32"], sources, strict=True)
    ]
    outcomes = faulty.sandbox.child(ON_A_GPU, Options(1 << 30, placed=True)).run(sources, 30)
    assert [outcome.ending for outcome in outcomes] == [Ending.RETURNED, Ending.CRASHED]
    assert diagnose(outcomes[1], in_doubles, on_dry.ops).identity.category == "gpu-fault"


@pytest.mark.slow
def test_a_campaign_finds_the_bug_unaided_and_ends_when_its_device_is_lost(fuzz, tmp_path, monkeypatch, on_dry):
    monkeypatch.setenv("FUZZCRASH_DRY_FAULT", f"lost:{tmp_path / 'lost'}")
    found = []

    def until(run):
        found[:] = run.findings()
        if found:
            (tmp_path / "lost").touch()

    with pytest.raises(CannotRun, match="no GPU is left"):
        fuzz("tf.raw_ops.MatrixInverse", calls=20_000, gpus=GpuOptions("dry"), until=until)
    assert [(one.diagnosis.dry, one.diagnosis.gpu_only, one.repro.confirmed) for one in found] == [(True, True, True)]


def test_the_dry_driver_cannot_compare(cli):
    for command in ["run"], ["import", __file__]:
        cli(*command, "--device", "dry", "--compare", "gpu").refused(2, "--compare gpu", "--device dry")


@pytest.mark.slow
def test_a_replay_on_the_dry_driver_calls_only_its_own_findings_gone(on_dry, examiner, catalog):
    (found,) = on_dry.examine(ABORTS)
    mended, of_a_real_gpu = found.copy(), found.copy()
    mended.repro.case = of_a_real_gpu.repro.case = VALID
    of_a_real_gpu.mark_dry(False)
    verdicts = [replay(one, on_dry, catalog).verdict for one in (found, mended, of_a_real_gpu)]
    assert [*verdicts, replay(found, examiner, catalog).verdict] == ["fails", "gone", "cannot run", "cannot run"]
    with pytest.raises(CannotRun, match="is from a real GPU"):
        minimize_and_verify(of_a_real_gpu, Finisher(on_dry))


@pytest.mark.slow
def test_an_imported_script_gives_its_call_and_one_that_reads_the_fill_gives_nothing(on_dry, catalog):
    importer, start = replace(on_dry, scripts_on_gpu=True), "import os\nimport tensorflow as tf\n"
    source = "tf.raw_ops.BiasAdd(value=tf.constant([[2.0]]), bias=tf.constant([1.0]), data_format='NCHW')"
    found = import_script(Script(start + source), "a.py", importer, catalog)
    assert (found.case.config.device, found.identity.op, found.diagnosis.dry) == ("gpu", "BiasAdd", True)
    with pytest.raises(CannotRun, match="no op was running"):
        import_script(Script(start + "(tf.ones([1]) + 1).numpy()[0] or os.abort()"), "b.py", importer, catalog)


@pytest.mark.old
@pytest.mark.slow
def test_a_wheel_without_cuda_is_refused(cli, old_python):
    cli("doctor", "--device", "dry", "--python", old_python("tf211")).refused(3, "without CUDA", "--device dry")


@pytest.mark.old
@pytest.mark.slow
def test_the_zero_dimension_in_a_layer_is_found_unaided_in_the_real_cudnn(cli, old_python):
    old = ["--python", old_python("tf29")]
    run = cli("run", "tf.keras.layers.Conv3DTranspose", "--device", "dry", "--calls", 3000, "--seed", 1, "--json", *old)
    found = next(one for one in run.json["findings"] if "cudnnSetTensorNdDescriptor" in one["title"])
    (smaller,) = cli("minimize", found["id"], "--json", *old).json
    assert [smaller[name] for name in ("minimized", "gpu_only", "dry")] == [True] * 3


@pytest.mark.old
@pytest.mark.slow
def test_a_depthwise_convolution_aborts_when_its_launch_is_refused_shared_memory(sandboxes, old_python):
    source = "tf.nn.depthwise_conv2d(tf.ones([1, 16, 16, 2]), tf.ones([3, 3, 2, 1]), [1] * 4, 'SAME')"
    with dry.open_dry(sandboxes[old_python("tf29"),], 1 << 30) as sandbox:
        ample, scarce = (
            sandbox.with_pin(fault=one).fork([on_the_gpu(source)], ON_A_GPU)[0] for one in ("", "shared:99")
        )
    assert (ample.ending, scarce.signal) == (Ending.RETURNED, "SIGABRT")
    assert "depthwise_conv_op_gpu.h" in scarce.text and not dry.doubt(scarce.text)
