"""Whose code a finding is in, and where that owner takes reports. The addresses are from each one's SECURITY.md."""

import re
from pathlib import PurePath
from typing import NamedTuple

from fuzzcrash.triage.crash_log import Fault, parse
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import Category
from fuzzcrash.triage.replay_verdicts import version_key


class Owner(NamedTuple):
    name: str
    """A project. Without a tracker, it is the name of a library or a module, and is text from the finding."""
    tracker: str = ""
    private: str = ""
    """Where it takes vulnerabilities."""
    follows_tensorflow: bool = False
    """Whether TensorFlow's security policy is its policy too."""


def _under_tensorflows_policy(name: str, repository: str) -> Owner:
    return Owner(name, f"https://github.com/{repository}/issues", "https://g.co/vulnz", follows_tensorflow=True)


TENSORFLOW = _under_tensorflows_policy("TensorFlow", "tensorflow/tensorflow")
TENSORFLOW_IO = _under_tensorflows_policy("TensorFlow I/O", "tensorflow/io")
_LITERT = _under_tensorflows_policy("LiteRT", "google-ai-edge/LiteRT")
_KERAS_2 = _under_tensorflows_policy("Keras 2", "keras-team/tf-keras")
_KERAS = Owner(
    "Keras",
    "https://github.com/keras-team/keras/issues",
    "https://github.com/keras-team/keras/security/advisories/new",
)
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

# A log has only the names of files. These must match from the start, or `my_tf_ops.so` would pass for TensorFlow.
_TENSORFLOWS_LIBRARY = re.compile(r"libtensorflow(_cc|_framework)?\.so|libtfkernel_|(lib)?_pywrap_|_tf_stack\.so")
_SYSTEM_LIBRARY = re.compile(
    r"lib(c|m|stdc\+\+|gcc_s|pthread|ffi)[.-]|ld-|shim\.so|dry_driver\.|(lib)?python[\d.]*(m?\.so|$)|.*\.cpython-"
    r"|lib(cuda|cudart|cudnn\w*|cublas\w*|cufft|cusolver|cusparse)\.so"
)
_LITERTS_FUNCTION = re.compile(r"tflite::|mlir::TFL::")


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
    foreign = [name for name in stack if not _TENSORFLOWS_LIBRARY.match(name) and not _SYSTEM_LIBRARY.match(name)]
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
    if not foreign and not noticed_later and any(map(_TENSORFLOWS_LIBRARY.match, stack)):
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
    if identity.api.startswith("tf.lite.") or any(_LITERTS_FUNCTION.match(frame.function) for frame in fault.frames):
        return _LITERT
    # A crash in one of TensorFlow's kernels is TensorFlow's, whichever layer led to it.
    in_a_kernel = identity.op or any(_TENSORFLOWS_LIBRARY.match(frame.library) for frame in fault.frames)
    if identity.api.startswith("tf.keras.") and not in_a_kernel:
        return _KERAS if version_key(finding.environment.versions.get("keras", "3")) >= [3] else _KERAS_2
    return TENSORFLOW
