"""A stored finding as the commands and reports show it: its JSON, its facts, its stack and its script."""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from fuzzcrash.case import render
from fuzzcrash.store.findings import beside
from fuzzcrash.triage.crash_log import parse
from fuzzcrash.triage.finding import LARGEST_FILE, Finding, version_key
from fuzzcrash.triage.replay_verdicts import history
from fuzzcrash.triage.security_policy import describe_reach, policy

_MOST_FRAMES = 12
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b-\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text that a terminal or a page shows as it is: control and direction characters are spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", " ")


class View(NamedTuple):
    path: Path
    finding: Finding

    def document(self) -> dict[str, Any]:
        finding = self.finding
        fields = "id kind api op signal title also severity status device tensorflow first_seen minimized"
        fields += " last_seen count category evidence signature site flaky silent reach replays link modules libraries"
        fields += " gpu_only"
        return {name: getattr(finding, name) for name in fields.split()} | {
            "file": str(self.path),
            "repro": str(beside(self.path, ".py")),
            "log": str(beside(self.path, ".log")),
            "mode": finding.case.mode if finding.case else None,
            "side": (finding.case and finding.case.side) or None,
            "promise": finding.comparison.get("promise"),
            "reproduces": {"hits": finding.hits, "tries": finding.tries},
            "policy": policy(finding),
        }

    def script(self) -> str:
        """The script beside the finding. A `.pkl` that came alone has only unchecked names, so they are comments."""
        with contextlib.suppress(OSError):
            if (path := beside(self.path, ".py")).is_file():
                with path.open(encoding="utf-8", errors="replace") as file:
                    return printable(file.read(LARGEST_FILE))
        finding = self.finding
        lines = (render.body(finding.case) if finding.case else finding.statements).splitlines()
        notice = "This finding came without its script. `fuzzcrash minimize` checks these calls and writes one."
        return "".join(f"{render.comment(line)}\n" for line in [notice, *lines])

    def stack(self) -> list[str]:
        frames = [frame for frame in parse(self.finding.log).frames if not frame.library.startswith(("libc.", "shim."))]
        note = ", guessed" * parse(self.finding.log).guessed
        return [one_line(f"{frame.function}  ({frame.library}{note})") for frame in frames[:_MOST_FRAMES]]

    def reproduces(self) -> str:
        finding = self.finding
        if finding.silent:
            return "under guard pages; plain TensorFlow may run on"
        note = " (flaky: it depends on the layout of memory)" if finding.flaky and finding.hits == finding.tries else ""
        return f"{finding.hits} of {finding.tries} runs{note or ' (flaky)' * finding.flaky}"

    def facts(self) -> dict[str, str]:
        finding = self.finding
        case, replays = finding.case, sorted(finding.replays, key=version_key)
        mode = "script" if not case else f"eager and {case.side}" if case.side else case.mode
        onednn = "" if not case or case.onednn is None else f", oneDNN {'on' if case.onednn else 'off'}"
        facts = {
            "API": finding.api,
            "Also": ", ".join(finding.also),
            "Class": f"{finding.category}: {finding.evidence}",
            "Severity": finding.severity,
            "The docs say": finding.comparison.get("promise", ""),
            "Reach": describe_reach(finding) if finding.kind == "crash" else "",
            "Policy": policy(finding),
            "Reproduces": self.reproduces(),
            "Runs on": f"TensorFlow {finding.tensorflow}, {finding.device.upper()}, {mode}{onednn}",
            "Needs": ", ".join(finding.modules + finding.libraries),
            "Replays": "; ".join(
                filter(None, [*(f"{v}: {finding.replays[v]}" for v in replays), history(finding.replays)])
            ),
            "Seen": f"{finding.count} time{'s' * (finding.count != 1)}, first at {finding.first_seen}",
            "Status": f"{finding.status} {finding.link}".strip() + ("" if finding.minimized else ", not minimized yet"),
        }
        return {name: one_line(text) for name, text in facts.items() if text}
