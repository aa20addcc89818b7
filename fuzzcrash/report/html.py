"""Findings as one page that works offline. Its content security policy lets only its own script run."""

import base64
import hashlib
import html
from collections import Counter
from collections.abc import Sequence

from fuzzcrash.report.plot import chart
from fuzzcrash.report.views import View, one_line
from fuzzcrash.store.campaign_state import Sample
from fuzzcrash.store.status import CoverageSummary
from fuzzcrash.triage.identity import Severity

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: #8881; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 1.5rem auto; padding: 0 1rem; }
svg { width: 25rem; max-width: 100%; }
h1 { margin: 0; font-size: 1.5rem; }
form { display: flex; flex-wrap: wrap; gap: .6rem; align-items: center; margin: 1rem 0; }
input, select, button { font: inherit; padding: .25rem .5rem; }
input { flex: 1; min-width: 10rem; }
details { border-top: 1px solid var(--line); }
summary { display: flex; gap: .8rem; align-items: baseline; padding: .45rem 0; cursor: pointer; }
summary span { overflow-wrap: anywhere; }
summary:hover { background: var(--soft); }
summary code, .badge, .state { flex: none; }
.state { margin-left: auto; opacity: .7; }
.badge { width: 4.4rem; text-align: center; border-radius: .3rem; font-size: .85rem; color: #fff; background: #5f6672; }
.high { background: #b3261e; } .medium { background: #9a5b00; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15rem 1rem; }
dt { opacity: .7; } dd { margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.1rem; margin-top: 2rem; }
.scroll { max-height: 24rem; overflow: auto; }
th, td { text-align: left; vertical-align: top; padding: .15rem 1rem .15rem 0; border-top: 1px solid var(--line); }
td:nth-child(2) { white-space: nowrap; }
pre { background: var(--soft); padding: .7rem; overflow-x: auto; font-size: .85rem; }
"""
_SCRIPT = """
const form = document.querySelector("form"), findings = [...document.querySelectorAll("details")];
function filter() {
  const words = form.elements.search.value.toLowerCase().split(/\\s+/);
  for (const finding of findings) {
    const chosen = [...form.querySelectorAll("select")].every(s => !s.value || finding.dataset[s.name] === s.value);
    finding.hidden = !chosen || !words.every(word => finding.textContent.toLowerCase().includes(word));
  }
  form.elements.shown.value = findings.filter(finding => !finding.hidden).length + " shown";
}
for (const kind of ["input", "change"]) form.addEventListener(kind, filter);
form.addEventListener("submit", event => event.preventDefault());
for (const button of document.querySelectorAll("button")) button.addEventListener("click", async () => {
  const code = button.nextElementSibling;
  getSelection().selectAllChildren(code);
  try { await navigator.clipboard.writeText(code.textContent); button.textContent = "Copied"; }
  catch { button.textContent = document.execCommand("copy") ? "Copied" : "Selected: press Ctrl-C"; }
});
filter();
"""


def _text(text: str) -> str:
    return html.escape(one_line(text))


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _choice(name: str, label: str, values: Sequence[str]) -> str:
    options = "".join(f'<option value="{_text(v)}">{_text(v)} ({n})</option>' for v, n in Counter(values).items())
    return f'<select name="{name}" aria-label="{label}"><option value="">Any {label}</option>{options}</select>'


def _finding(view: View) -> str:
    finding, stack = view.finding, "\n".join(view.stack())
    severity = finding.identity.severity
    filters = {
        "severity": severity,
        "category": finding.identity.category,
        "status": finding.history.status,
    }
    data = " ".join(f'data-{name}="{value}"' for name, value in filters.items())
    facts = "".join(f"<dt>{name}</dt><dd>{html.escape(text)}</dd>" for name, text in view.facts().items())
    return f"""<details {data}>
<summary><span class="badge {severity}">{severity}</span><code>{_text(finding.id)}</code>
<span>{_text(finding.diagnosis.title)}</span><span class="state">{finding.history.status}</span></summary>
<dl>{facts}</dl>{f"<pre>{html.escape(stack)}</pre>" if stack else ""}
<button type="button">Copy the script</button><pre>{html.escape(view.script())}</pre>
</details>"""


def _charts(history: Sequence[Sample]) -> str:
    titles = {"findings": "Findings of the latest campaign", "reached": "Targets that accepted a call"}
    titles |= {"blocks": "Blocks covered"} if history and history[-1].blocks else {}
    lines = {
        title: [(0.0, 0), *((one.elapsed, getattr(one, name)) for one in history)] for name, title in titles.items()
    }
    return "".join(chart(title, {"": points}) for title, points in lines.items()) if history else ""


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = ["".join(f"<th>{name}</th>" for name in header)]
    cells += ["".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows]
    table = "".join(f"<tr>{row}</tr>" for row in cells)
    return f'<h2>{title}</h2><div class="scroll" tabindex="0"><table>{table}</table></div>' if rows else ""


def _coverage(coverage_summary: CoverageSummary) -> str:
    kernels = [
        [one.target, f"{one.reached:,} of {one.total:,}" if one.total else "not entered", one.error]
        for one in coverage_summary.least_covered
    ]
    blocks = [[name, f"{count:,}"] for name, count in coverage_summary.by_target.items()]
    return _table("Least covered kernels", ["Op", "Blocks", "The error that stops most calls"], kernels) + _table(
        "Blocks by target", ["Target", "Blocks that it reached first"], blocks
    )


def render(
    views: Sequence[View], history: Sequence[Sample] = (), coverage_summary: CoverageSummary | None = None
) -> str:
    views = sorted(views, key=lambda view: view.finding.rank())
    findings = [view.finding for view in views]
    counts = Counter(finding.identity.severity for finding in findings)
    summary = ", ".join(f"{counts[name]} {name}" for name in Severity if counts[name]) or "None so far"
    if unconfirmed := sum(not finding.repro.confirmed for finding in findings):
        summary += f" ({unconfirmed} unconfirmed)"
    versions = ", ".join(sorted({finding.tensorflow for finding in findings}))
    policy = f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>fuzzcrash findings</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>fuzzcrash findings</h1>
<p>{summary}{f", on TensorFlow {_text(versions)}" if versions else ""}.
This page may describe unfixed vulnerabilities: keep it private.</p>
{_charts(history)}
<form>
<input name="search" type="search" placeholder="Search ops, stacks and scripts" aria-label="search">
{_choice("severity", "severity", [finding.identity.severity for finding in findings])}
{_choice("category", "class", [finding.identity.category for finding in findings])}
{_choice("status", "status", [finding.history.status for finding in findings])}
<output name="shown"></output>
</form>
{"".join(map(_finding, views))}
{_coverage(coverage_summary or CoverageSummary())}
<script>{_SCRIPT}</script>
</body>
</html>
"""
