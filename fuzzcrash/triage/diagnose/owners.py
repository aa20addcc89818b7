"""Whose code a finding is in, and where that owner takes reports. The addresses are from each one's SECURITY.md."""

import re
from enum import Enum, auto
from pathlib import PurePath
from typing import NamedTuple

from fuzzcrash.triage.diagnose.crash_log import Fault, parse
from fuzzcrash.triage.diagnose.wheel_libraries import is_tensorflows
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import Category
from fuzzcrash.triage.finding.replay_verdicts import version_key


class Policy(Enum):
    """Whose SECURITY.md says what counts as a vulnerability."""

    TENSORFLOW = auto()
    LITERT = auto()
    KERAS_2 = auto()
    OTHER = auto()


class Owner(NamedTuple):
    name: str
    """A project. Without a tracker, it is the name of a library or a module, and is text from the finding."""
    tracker: str = ""
    private: str = ""
    """Where it takes vulnerabilities."""
    policy: Policy = Policy.OTHER


def _under_tensorflows_policy(name: str, repository: str) -> Owner:
    return Owner(name, f"https://github.com/{repository}/issues", "https://g.co/vulnz", Policy.TENSORFLOW)


TENSORFLOW = _under_tensorflows_policy("TensorFlow", "tensorflow/tensorflow")
TENSORFLOW_IO = _under_tensorflows_policy("TensorFlow I/O", "tensorflow/io")
_LITERT = Owner("LiteRT", "https://github.com/google-ai-edge/LiteRT/issues", "https://g.co/vulnz", Policy.LITERT)
_KERAS = Owner(
    "Keras",
    "https://github.com/keras-team/keras/issues",
    "https://github.com/keras-team/keras/security/advisories/new",
)
_KERAS_2 = Owner("Keras 2", "https://github.com/keras-team/tf-keras/issues", _KERAS.private, Policy.KERAS_2)
_OPENVINO = Owner("OpenVINO", "https://github.com/openvinotoolkit/openvino/issues", "https://www.intel.com/security")
_PACKAGES = {
    "tensorflow_addons": _under_tensorflows_policy("TensorFlow Addons", "tensorflow/addons"),
    "tensorflow_text": _under_tensorflows_policy("TensorFlow Text", "tensorflow/text"),
    "tensorflow_io": TENSORFLOW_IO,
    "ai_edge_litert": _LITERT,
    "keras": _KERAS,
    "tf_keras": _KERAS_2,
    "openvino": _OPENVINO,
}
_SIDES = {"openvino": _OPENVINO, "tflite": _LITERT}

_SYSTEM_LIBRARY = re.compile(
    r"lib(c|m|stdc\+\+|gcc_s|pthread|ffi)[.-]|ld-|shim\.so|dry_driver\.|(lib)?python[\d.]*(m?\.so|$)|.*\.cpython-"
    r"|lib(cuda|cudart|cudnn\w*|cublas\w*|cufft|cusolver|cusparse)\.so"
)
_LITERTS_FUNCTION = re.compile(r"tflite::|mlir::TFL::")
_LITERTS_LIBRARY = re.compile(
    r"libpywrap_tflite_common\.so|_(pywrap_tensorflow|tensorflow_wrap)_interpreter_wrapper\.so"
)


def _package(name: str) -> Owner:
    return _PACKAGES.get(name.partition(".")[0], Owner(name))


def _library(path: PurePath) -> Owner:
    """An op library belongs to the package that it is installed in."""
    package = re.search(r"/(?:site|dist)-packages/(\w+)/", str(path))
    return _PACKAGES.get(package[1] if package else "", Owner(path.name))


def _add_on(finding: Finding, fault: Fault) -> Owner | None:
    """The owner of a module or an op library, if the fault is there and not in a kernel of TensorFlow's."""
    identity, modules = finding.identity, finding.environment.modules
    root = "tf" if finding.environment.model else identity.api.partition(".")[0]
    given = {path.name: path for path in map(PurePath, finding.environment.libraries)}
    stack = [frame.library for frame in fault.frames]
    if in_stack := next((given[name] for name in stack if name in given), None):
        return _library(in_stack)
    own = {name for name in stack if is_tensorflows(name, finding.diagnosis.log)}
    foreign = [name for name in stack if name not in own and not _SYSTEM_LIBRARY.match(name)]
    if root in ("tf", "script"):
        # A case that calls only `tf` can reach no libraries but those that TensorFlow depends on.
        if not foreign or (root == "tf" and not modules):
            return None
        loaded_by_the_script = foreign[0] in finding.repro.statements
        return _package(modules[0]) if len(modules) == 1 and not loaded_by_the_script else Owner(foreign[0])
    if given and not modules:
        return _library(next(iter(given.values())))
    # Damage to the heap is noticed by whoever comes next, so then the stack does not clear the module.
    noticed_later = fault.found_late or identity.category in (Category.HEAP_CORRUPTION, Category.ABI_MISMATCH)
    if not foreign and not noticed_later and own:
        return None
    return _package(root)


def owner(finding: Finding) -> Owner:
    """Whose bug it is. The stack knows best, and the API decides where the stack says nothing."""
    identity, fault = finding.identity, parse(finding.diagnosis.log)
    if finding.case and finding.case.side in _SIDES:
        return _SIDES[finding.case.side]
    if any(frame.library.startswith(("libopenvino", "_pyopenvino")) for frame in fault.frames):
        return _OPENVINO
    if add_on := _add_on(finding, fault):
        return add_on
    in_litert = any(_LITERTS_FUNCTION.match(name) or _LITERTS_LIBRARY.match(file) for name, file in fault.frames)
    if identity.api.startswith("tf.lite.") or in_litert:
        return _LITERT
    # A crash in one of TensorFlow's kernels is TensorFlow's, whichever layer led to it.
    in_a_kernel = identity.op or any(is_tensorflows(frame.library, finding.diagnosis.log) for frame in fault.frames)
    if identity.api.startswith("tf.keras.") and not in_a_kernel:
        return _KERAS if version_key(finding.environment.versions.get("keras", "3")) >= [3] else _KERAS_2
    return TENSORFLOW
