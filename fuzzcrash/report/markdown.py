"""A finding in the fields of TensorFlow's bug form, ready to paste."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fuzzcrash.report.views import View, one_line, printable
from fuzzcrash.triage.crash_log import parse
from fuzzcrash.triage.finding import Finding
from fuzzcrash.triage.identity import MEMORY_ERRORS, Category, Kind
from fuzzcrash.triage.replay_verdicts import ReplayVerdict, version_key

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
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{one_line(text) or 'unknown'}{padding}{ticks}"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text).strip()}\n{fence}"


class Tracker(NamedTuple):
    owner: str
    url: str = ""
    is_google: bool = False
    """Whether it is TensorFlow's or Keras's own, whose vulnerabilities go to Google."""


def tracker(finding: Finding) -> Tracker:
    """Where to report it. The stack knows best whose code it is."""
    stack = [frame.library for frame in parse(finding.diagnosis.log).frames]
    if any("openvino" in library for library in stack) or (finding.case and finding.case.side == "openvino"):
        return Tracker("OpenVINO", _MODULE_TRACKERS["openvino"])
    foreign = [library for library in stack if not _NOT_AN_ADD_ON.match(library)]
    root = finding.identity.api.partition(".")[0]
    named = [name.rpartition("/")[2] for name in finding.environment.modules + finding.environment.libraries]
    if foreign or finding.identity.category is Category.ABI_MISMATCH or (not stack and root not in ("tf", "script")):
        owner = next((name for name in [root, *finding.environment.modules] if name in _MODULE_TRACKERS), None)
        if owner:
            return Tracker(owner, _MODULE_TRACKERS[owner])
        return Tracker(f"the authors of {_code([*foreign, *named, root][0])}")
    # A crash in one of TensorFlow's kernels is TensorFlow's, whichever layer led to it.
    if finding.identity.api.startswith("tf.keras.") and not (
        finding.identity.op or any("tensorflow" in library for library in stack)
    ):
        project = "keras" if version_key(finding.environment.versions.get("keras", "3")) >= [3] else "tf-keras"
        return Tracker("Keras", f"https://github.com/keras-team/{project}/issues", is_google=True)
    return Tracker("TensorFlow", _TENSORFLOW, is_google=True)


def _nightly(finding: Finding) -> str:
    verdicts = {finding.tensorflow: ReplayVerdict.FAILS} | finding.history.replays
    latest = max(
        (version for version in verdicts if "dev" in version), key=lambda v: v.partition("dev")[2], default=None
    )
    if latest is None:
        return "Not checked. `fuzzcrash replay --python` with a nightly build fills this in."
    answers = {ReplayVerdict.FAILS: "Yes", ReplayVerdict.GONE: "No"}
    return f"{answers.get(verdicts[latest], 'It fails differently')}, on {_code(latest)}"


def _one(view: View) -> str:
    finding, facts, versions = view.finding, view.facts(), view.finding.environment.versions
    where = tracker(finding)
    if finding.identity.category in (*MEMORY_ERRORS, Category.UNINITIALISED):
        privately = "at https://g.co/vulnz" if where.is_google else f"to {where.owner}"
        advice = f"> **This is a memory-safety bug. Report it privately, {privately}, and not in a public issue.**"
    else:
        advice = f"Report it to {where.owner}, at {where.url}." if where.url else f"Report it to {where.owner}."
    shown: list[str] = [
        name for name in ("API", "Also", "Class", "The docs say", "Reproduces", "Replays") if name in facts
    ]
    shown += ["Reach", "Policy"] if finding.diagnosis.reach else []
    behaviour = "\n".join(f"- {name}: {_code(facts[name])}" for name in shown)
    expected = "The call should return or raise an exception."
    expected = (
        "Both should give the answer that the documentation describes."
        if finding.identity.kind is Kind.MISMATCH
        else expected
    )
    fields = {
        "Issue type": "Bug",
        "Have you reproduced the bug with TensorFlow Nightly?": _nightly(finding),
        "Source": "binary",
        "TensorFlow version": _code(f"{finding.tensorflow} ({versions.get('git', 'unknown')})"),
        "Custom code": "Yes",
        "OS platform and distribution": _code(versions.get("os", "")),
        "Python version": _code(versions.get("python", "")),
        "Current behavior?": f"{_code(finding.diagnosis.title)}\n\n{expected}\n\n{behaviour}",
        "Standalone code to reproduce the issue": _fenced(view.script(), "python"),
        "Relevant log output": _fenced("\n".join(finding.diagnosis.log.strip().splitlines()[:_LOG_LINES]), "shell"),
    }
    return "\n\n".join(
        [f"# {_code(finding.diagnosis.title)}", advice, *(f"### {name}\n\n{text}" for name, text in fields.items())]
    )


def render(views: Sequence[View]) -> str:
    return "\n\n---\n\n".join(map(_one, views)) + "\n"
