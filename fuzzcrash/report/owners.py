"""Who takes the report of a finding, and where. The addresses are from each owner's SECURITY.md."""

from fuzzcrash.sandbox import runtime
from fuzzcrash.sandbox.runtime import Owner, Policy, Runtime
from fuzzcrash.triage.diagnose.blame import blame
from fuzzcrash.triage.finding.finding import Finding

TENSORFLOW = runtime.TENSORFLOW.owner


def _under_tensorflows_policy(name: str, repository: str) -> Owner:
    return TENSORFLOW._replace(name=name, tracker=f"https://github.com/{repository}/issues")


TENSORFLOW_IO = _under_tensorflows_policy("TensorFlow I/O", "tensorflow/io")
XLA = _under_tensorflows_policy("XLA", "openxla/xla")
_KERAS_ADVISORIES = "https://github.com/keras-team/keras/security/advisories/new"
_PACKAGES = {
    "tensorflow_addons": _under_tensorflows_policy("TensorFlow Addons", "tensorflow/addons"),
    "tensorflow_text": _under_tensorflows_policy("TensorFlow Text", "tensorflow/text"),
    "tensorflow_io": TENSORFLOW_IO,
    "ai_edge_litert": runtime.LITERT.owner,
    "keras": Owner("Keras", "https://github.com/keras-team/keras/issues", _KERAS_ADVISORIES),
    "tf_keras": Owner("Keras 2", "https://github.com/keras-team/tf-keras/issues", _KERAS_ADVISORIES, Policy.KERAS_2),
    "openvino": Owner(
        "OpenVINO", "https://github.com/openvinotoolkit/openvino/issues", "https://www.intel.com/security"
    ),
}


def owner(finding: Finding) -> Owner:
    """The owner of the code that has the bug. An add-on that is not known here has a name and no address."""
    code = blame(finding)
    if finding.diagnosis.hlo and code is runtime.TENSORFLOW:
        return XLA
    return code.owner if isinstance(code, Runtime) else _PACKAGES.get(code.package, Owner(code.name))
