"""A finding in the fields of TensorFlow's bug form, ready to paste."""

import re
from collections.abc import Sequence

from fuzzcrash.report.views import View, one_line, printable
from fuzzcrash.triage.crash_log import parse
from fuzzcrash.triage.finding import Finding, version_key
from fuzzcrash.triage.replay_verdicts import FAILS, GONE
from fuzzcrash.triage.severity import MEMORY_ERRORS

_TENSORFLOW = "https://github.com/tensorflow/tensorflow/issues"
_MODULE_TRACKERS = {
    "tensorflow_addons": "https://github.com/tensorflow/addons/issues",
    "tensorflow_text": "https://github.com/tensorflow/text/issues",
    "tensorflow_io": "https://github.com/tensorflow/io/issues",
    "openvino": "https://github.com/openvinotoolkit/openvino/issues",
}
_NOT_AN_ADD_ON = re.compile(r"lib(c|m|stdc\+\+|gcc_s|pthread|ffi)[.-]|ld-|shim\.so|.*(python|tensorflow|pywrap|tf_)")
_LOG_LINES = 40


def _code(text: str) -> str:
    """Text in a code span, where Markdown and HTML mean nothing."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return f"{ticks}{padding}{one_line(text) or 'unknown'}{padding}{ticks}"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text).strip()}\n{fence}"


def tracker(finding: Finding) -> tuple[str, bool]:
    """Where to report it, and whether that is TensorFlow's or Keras's own. The stack knows best whose code it is."""
    stack = [frame.library for frame in parse(finding.log).frames]
    if any("openvino" in library for library in stack) or (finding.case and finding.case.side == "openvino"):
        return f"OpenVINO, at {_MODULE_TRACKERS['openvino']}", False
    foreign = [library for library in stack if not _NOT_AN_ADD_ON.match(library)]
    root = finding.api.partition(".")[0]
    named = [name.rpartition("/")[2] for name in finding.modules + finding.libraries]
    if foreign or finding.category == "abi-mismatch" or (not stack and root not in ("tf", "script")):
        owner = next((name for name in [root, *finding.modules] if name in _MODULE_TRACKERS), None)
        if owner:
            return f"{owner}, at {_MODULE_TRACKERS[owner]}", False
        return f"the authors of {_code([*foreign, *named, root][0])}", False
    # A crash in one of TensorFlow's kernels is TensorFlow's, whichever layer led to it.
    if finding.api.startswith("tf.keras.") and not (finding.op or any("tensorflow" in library for library in stack)):
        project = "keras" if version_key(finding.versions.get("keras", "3")) >= [3] else "tf-keras"
        return f"Keras, at https://github.com/keras-team/{project}/issues", True
    return f"TensorFlow, at {_TENSORFLOW}", True


def _nightly(finding: Finding) -> str:
    verdicts = {finding.tensorflow: FAILS} | finding.replays
    latest = max(
        (version for version in verdicts if "dev" in version), key=lambda v: v.partition("dev")[2], default=None
    )
    if latest is None:
        return "Not checked. `fuzzcrash replay --python` with a nightly build fills this in."
    return f"{ {FAILS: 'Yes', GONE: 'No'}.get(verdicts[latest], 'It fails differently') }, on {_code(latest)}"


def _one(view: View) -> str:
    finding, facts, versions = view.finding, view.facts(), view.finding.versions
    where, is_google = tracker(finding)
    if finding.category in (*MEMORY_ERRORS, "uninitialised"):
        privately = "at https://g.co/vulnz" if is_google else f"to {where.partition(', at')[0]}"
        advice = f"> **This is a memory-safety bug. Report it privately, {privately}, and not in a public issue.**"
    else:
        advice = f"Report it to {where}."
    shown: list[str] = [
        name for name in ("API", "Also", "Class", "The docs say", "Reproduces", "Replays") if name in facts
    ]
    shown += ["Reach", "Policy"] * bool(finding.reach)
    behaviour = "\n".join(f"- {name}: {_code(facts[name])}" for name in shown)
    expected = "The call should return or raise an exception."
    expected = (
        "Both should give the answer that the documentation describes." if finding.kind == "mismatch" else expected
    )
    fields = {
        "Issue type": "Bug",
        "Have you reproduced the bug with TensorFlow Nightly?": _nightly(finding),
        "Source": "binary",
        "TensorFlow version": _code(f"{finding.tensorflow} ({versions.get('git', 'unknown')})"),
        "Custom code": "Yes",
        "OS platform and distribution": _code(versions.get("os", "")),
        "Python version": _code(versions.get("python", "")),
        "Current behavior?": f"{_code(finding.title)}\n\n{expected}\n\n{behaviour}",
        "Standalone code to reproduce the issue": _fenced(view.script(), "python"),
        "Relevant log output": _fenced("\n".join(finding.log.strip().splitlines()[:_LOG_LINES]), "shell"),
    }
    return "\n\n".join(
        [f"# {_code(finding.title)}", advice, *(f"### {name}\n\n{text}" for name, text in fields.items())]
    )


def render(views: Sequence[View]) -> str:
    return "\n\n---\n\n".join(map(_one, views)) + "\n"
