"""Each release keeps TSL and StreamExecutor in another place, and a source link leads there."""

import pytest
from builders import finding
from conftest import ENVIRONMENTS

from fuzzcrash.sandbox.environment import probe
from fuzzcrash.triage.diagnose.source_file import add_source


def old(*values):
    return pytest.param(*values, marks=pytest.mark.old)


@pytest.mark.parametrize(
    ("release", "name", "folder"),
    [
        ("", "bfc_allocator.cc", "third_party/xla/xla/tsl/framework"),
        ("", "dtensor_device.cc", "tensorflow/dtensor/cc"),
        ("", "tensor_shape.cc", None),
        old("tf211", "bfc_allocator.cc", "tensorflow/tsl/framework"),
        old("tf211", "stream_executor_pimpl.cc", "tensorflow/compiler/xla/stream_executor"),
        old("tf211", "statusor.cc", None),
        old("tf29", "cuda_dnn.cc", "tensorflow/stream_executor/cuda"),
        old("tf22", "cuda_dnn.cc", "tensorflow/stream_executor/cuda"),
    ],
)
def test_a_check_outside_any_known_kernel_links_to_its_own_line_unless_it_checks_for_others(release, name, folder):
    found = finding(op=None, site=f"{name}:12", log="")
    add_source(found, probe(str(ENVIRONMENTS / release / "bin" / "python") if release else None))
    expected = (f"{folder}/{name}", 12) if folder else (None, None)
    assert (found.diagnosis.source, found.diagnosis.source_line) == expected
