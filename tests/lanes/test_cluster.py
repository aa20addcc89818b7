"""Ray, which runs only in a network namespace that has nothing but loopback."""

import json
import os
import subprocess
import sys
import tempfile

import pytest
from conftest import ROOT

from fuzzcrash.files import cache_folder
from fuzzcrash.lanes.settings import Settings
from fuzzcrash.lanes.slots import divide
from fuzzcrash.sandbox.gpu.gpus import GpuOptions

ALONE = ["unshare", "-rn", sys.executable]
CONTAINED = ["unshare", "-rnp", "--mount-proc", "--kill-child", sys.executable]


@pytest.fixture(autouse=True)
def _namespace():
    if subprocess.run([*CONTAINED, "-c", ""]).returncode:
        pytest.skip("this kernel gives no network and process namespaces")


@pytest.mark.slow
def test_two_nodes_share_a_campaign_a_lost_one_ends_nothing_and_another_version_is_refused(tmp_path, planted_library):
    # The path of a socket has 107 bytes, and Ray's own part of it is long.
    with tempfile.TemporaryDirectory() as short:
        variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        variables |= {"PYTHONPATH": str(ROOT / "bench"), "RAY_TMPDIR": short, "TMPDIR": short}
        variables |= {"HOME": short, "XDG_CACHE_HOME": str(cache_folder().parent)}
        command = [*CONTAINED, ROOT / "tests" / "lanes" / "two_nodes.py", planted_library]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + "".join(log.read_text() for log in tmp_path.glob("run.log"))
    run = json.loads(done.stdout.splitlines()[-1])
    assert sorted(one["op"] for one in run["findings"]) == ["DivideByZero", "NullRead"] and run["blocks"] > 0
    lost, refused = run["warnings"]
    assert "lost" in lost and "refused, because its TensorFlow is 2.99.0, and not 2.22.0" in refused
    assert ["Copy ~/.ray/auth_token" in refusal for refusal in run["refusals"]] == [True, True], run["refusals"]


@pytest.mark.parametrize(
    ("resources", "device", "groups"),
    [
        ({"CPU": 20, "GPU": 2}, "auto", [(2, 1, "gpu"), (2, 1, "gpu"), (8, 0, "cpu"), (8, 0, "cpu")]),
        ({"CPU": 3, "GPU": 4}, "gpu", [(2, 1, "gpu"), (1, 1, "gpu")]),
        ({"CPU": 9, "GPU": 1}, "cpu", [(4, 0, "cpu"), (5, 0, "cpu")]),
        ({"CPU": 2, "GPU": 1}, "dry", [(2, 0, "dry")]),
    ],
)
def test_each_gpu_is_asked_for_by_an_actor_of_its_own(resources, device, groups):
    assert divide(resources, Settings(gpus=GpuOptions(device))) == groups


def test_an_address_with_no_cluster_is_an_error(tmp_path, catalog):
    command = [*ALONE, "-m", "fuzzcrash", "run", "tf.abs", "--calls", "9", "--ray", "127.0.0.1:6379"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "cannot join a Ray cluster" in done.stderr, os.listdir(tmp_path)) == (3, True, [])
