"""What is evidence that an op library was built against another TensorFlow. `test_old` has real mismatches."""

import contextlib
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from fuzzcrash.campaign import doctor, start
from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.errors import CannotRun
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.triage.confirm import abi
from fuzzcrash.triage.diagnose.load_errors import Cause, explain


@pytest.fixture
def home(sandbox):
    return Path(sandbox.environment.places["tensorflow"]).parent


@pytest.fixture
def needing(tmp_path):
    """Compile a library that refers to one symbol."""

    def build(symbol):
        (tmp_path / "needy.c").write_text(f"extern int {symbol}; int *use = &{symbol};")
        subprocess.run(["gcc", "-shared", "-fPIC", "needy.c", "-o", "needy.so"], cwd=tmp_path, check=True)
        return str(tmp_path / "needy.so")

    return build


@pytest.fixture
def shared_servers(monkeypatch, examiner, catalog, quick_start, try_all=abi.try_all):
    """Have `open_campaign` use the servers that are running, and really try their library."""
    monkeypatch.setattr(abi, "try_all", try_all)
    monkeypatch.setattr(start, "open_examiner", lambda *_: contextlib.nullcontext((examiner, catalog)))


@pytest.mark.parametrize(
    ("stage", "verdict"),
    [
        (0, "does not load: SIGABRT"),
        (1, "loads, and 0 of its 1"),
        pytest.param(2, "loads, and 0 of its 1", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_library_that_always_crashes_has_bugs_and_no_mismatch(examiner, home, tmp_path, stage, verdict):
    path, source = str(tmp_path / "doomed.so"), Path(__file__).with_name("doomed_op.c")
    link = [f"-L{home}", "-l:libtensorflow_framework.so.2"]
    subprocess.run(["gcc", "-shared", "-fPIC", f"-DSTAGE={stage}", source, "-o", path, *link], check=True)
    crash = examiner.sandbox.fork([f"tf.load_op_library({path!r}).doomed([1.0])"])[0]
    assert crash.ending is Ending.CRASHED
    trial = abi.try_library(path, examiner)
    assert trial.verdict.startswith(verdict) and not trial.mismatch


@pytest.mark.parametrize(
    ("symbol", "cause", "words"),
    [
        ("_ZN10tensorflow12OpDefBuilder4AttrESs", Cause.OTHER_TENSORFLOW, "tensorflow::OpDefBuilder::Attr"),
        ("_ZN4absl12lts_202103246StatusD1Ev", Cause.OTHER_TENSORFLOW, "absl::lts_20210324"),
        ("__cudaRegisterFatBinary", Cause.NO_CUDA, "needs CUDA"),
        ("cuLaunchKernel", Cause.NO_CUDA, "needs CUDA"),
        ("_ZN10tensorflow4GoneERKN5Eigen9GpuDeviceE", Cause.NO_CUDA, "built without it"),
        ("_ZTIN10tensorflow8OpKernelE", Cause.UNKNOWN, "get_link_flags"),
        ("_ZN10tensorflow7functor4MineIN5Eigen9GpuDeviceEE3RunEv", Cause.UNKNOWN, "does not load"),
        ("_ZN4mine6HelperEPN10tensorflow6TensorE", Cause.UNKNOWN, "does not load: undefined symbol mine::Helper"),
        ("curl_easy_init", Cause.UNKNOWN, "does not load"),
    ],
)
def test_only_a_symbol_of_another_tensorflow_blames_the_abi(home, symbol, cause, words):
    error = explain(f"NotFoundError: /ops/my.so: undefined symbol: {symbol}", home, cuda_build=False)
    assert error.cause is cause and words in error.words


@pytest.mark.parametrize(("file", "cause"), [("libcudart.so.12", Cause.NO_CUDA), ("libcurl.so.4", Cause.UNKNOWN)])
def test_a_missing_file_may_be_cudas(home, file, cause):
    error = f"NotFoundError: {file}: cannot open shared object file: No such file or directory"
    assert explain(error, home, cuda_build=True).cause is cause


@pytest.mark.slow
def test_a_library_that_needs_cuda_is_told_so_and_is_no_finding(examiner, needing, cli, tmp_path):
    path = needing("__cudaRegisterFatBinary")
    with pytest.raises(CannotRun, match=r"needy\.so needs CUDA"):
        abi.behind(examiner.sandbox.fork([f"tf.load_op_library({path!r})"])[0], examiner)
    cli("run", "--op-library", path).refused(3, "needy.so needs CUDA", "__cudaRegisterFatBinary")
    assert not (tmp_path / "crashes").exists()


def test_a_warning_about_a_mismatched_library_hides_no_crash(examiner, needing):
    load = f"tf.load_op_library({needing('_ZN10tensorflow4GoneE')!r})"
    assert abi.behind(examiner.sandbox.fork([load])[0], examiner).identity.category == "abi-mismatch"
    warn = f"import os\ntry: {load}\nexcept Exception as error: os.write(2, str(error).encode())\nos.abort()"
    assert abi.behind(examiner.sandbox.fork([warn])[0], examiner) is None


@pytest.mark.usefixtures("shared_servers")
@pytest.mark.slow
def test_a_stored_false_mismatch_hides_no_crash_from_a_resumed_campaign(prepare, examiner, planted_library):
    def stop_at_a_crash(campaign):
        if campaign.schedule.progress["planted.NullRead"].findings:
            campaign.stopped_by = signal.SIGTERM

    accused = abi.Trial(str(planted_library), "every call dies", Cause.OTHER_TENSORFLOW, "", Outcome(Ending.CRASHED))
    earlier = prepare("planted.NullRead", calls=10**6, feedback="errors")
    earlier.foreign.append(abi.as_finding("planted", [accused], examiner))
    run_campaign(earlier, stop_at_a_crash)
    assert [one.identity.category for one in earlier.findings()] == ["abi-mismatch"]

    environment = examiner.sandbox.environment
    with start.open_campaign(environment, earlier.settings) as campaign:
        assert (campaign.resumed, campaign.findings()) == (True, [])
        assert any("triage crash_0001 --mark fixed" in warning for warning in campaign.warnings)
        run_campaign(campaign, stop_at_a_crash)
    assert [one.identity.category for one in campaign.findings()] == ["null-dereference"]

    for mismatches, warnings in ([], 1), (earlier.foreign, 0):
        checkup = doctor.Checkup(environment, examiner.versions, examiner.sandbox.layers, findings=mismatches)
        checkup = replace(checkup, trials=[accused])
        doctor.keep(checkup, earlier.settings.out)
        assert len(checkup.warnings) == warnings
