"""Reports are valid, say the right thing, and keep text from a finding as text."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from builders import finding, planted
from conftest import FIXTURES, ROOT
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from fuzzcrash.report import html, markdown, sarif
from fuzzcrash.report.views import View
from fuzzcrash.store.findings import Store
from fuzzcrash.triage.finding.history import FindingStatus
from fuzzcrash.triage.finding.identity import Category

HOSTILE = '</pre><script>document.title="owned"</script><img src=x> [red]\x1b[2J\n```\n# [a](http://x) {0} \u202e`'
SCHEMA = json.loads((FIXTURES / "sarif-2.1.0.schema.json").read_text())
WRITE = {"severity": "high", "category": "out-of-bounds-write", "signature": "memory", "title": "SIGSEGV in Scatter"}


def tainted(text):
    fields = dict.fromkeys(["title", "api", "op", "evidence", "log", "link", "signature", "signal", "first_seen"], text)
    return finding(
        **fields, also=[text], modules=[text], versions={"tensorflow": text, "os": text}, replays={f"dev{text}": "gone"}
    )


def view(one):
    return View(Path("/nowhere/crash_0001.pkl"), one)


@given(st.text("`\n\r <>[]()#*_\\&!a") | st.just(HOSTILE))
def test_no_text_changes_the_structure_of_the_markdown(text):
    def structure(one):
        tokens = MarkdownIt().parse(markdown.render([view(one)]))
        return [(token.type, [child.type for child in token.children or []]) for token in tokens]

    assert structure(tainted(f"a{text}")) == structure(tainted("a"))


def test_markdown_says_what_a_nightly_build_did():
    def text(**fields):
        return markdown.render([view(finding(**fields))])

    assert "Not checked" in text(replays={"2.22.0": "fails"})
    assert "Yes, on `2.23.0-dev20261201`" in text(replays={"2.23.0-dev20261201": "fails"})
    assert "No, on `2.23.0-dev20261201`" in text(replays={"2.23.0-dev20261201": "gone"})


def test_a_report_links_to_a_search_for_duplicates_with_the_op_and_the_message():
    found = finding(log="F0000 a.cc:1] Check failed: d < dims() (7 vs. 2)\n")
    links = view(found).document()["searches"]
    assert links == {
        "tracker": "https://github.com/tensorflow/tensorflow/issues?q=is%3Aissue+AddV2+d+dims",
        "advisories": "https://github.com/advisories?query=tensorflow+AddV2",
    }
    assert all(f"]({link})" in markdown.render([view(found)]) for link in links.values())
    assert all(f'href="{link}"' in html.render([view(found)]) for link in links.values())
    assert view(finding(api="mine.Op", op="Op", libraries=["/lib/mine.so"])).document()["searches"] == {}


def test_sarif_is_valid():
    stacked = finding(**WRITE, log="fuzzcrash: in a::B at lib.so+0x1\n")
    document = json.loads(sarif.render([view(stacked), view(tainted(HOSTILE)), view(finding(severity="none"))]))
    jsonschema.validate(document, SCHEMA)
    assert [result["level"] for result in document["runs"][0]["results"]] == ["error", "note", "none"]
    jsonschema.validate(json.loads(sarif.render([])), SCHEMA)


def scanned(*findings):
    return json.loads(sarif.render(list(map(view, findings))))["runs"][0]


def test_sarif_leaves_out_what_github_should_close():
    results = scanned(*(finding(status=status.value, signature=status.value) for status in FindingStatus))["results"]
    assert [one["partialFingerprints"]["fuzzcrash/v1"] for one in results] == ["new", "reported", "regressed"]


def test_githubs_fingerprint_follows_the_bug_and_not_its_script():
    results = scanned(finding(), finding(title="smaller", case=planted("Add", 1)), finding(signature="other"))[
        "results"
    ]
    first, minimized, other = (one["partialFingerprints"]["primaryLocationLineHash"] for one in results)
    assert first == minimized != other


def test_every_class_has_the_texts_that_github_requires():
    rules = scanned(*(finding(category=category.value) for category in Category))["tool"]["driver"]["rules"]
    assert {rule["id"] for rule in rules} == set(Category)
    for part in "shortDescription", "fullDescription", "help":
        assert all(0 < len(rule[part]["text"]) <= 1024 for rule in rules)


def test_a_class_has_the_security_severity_of_its_worst_finding():
    run = scanned(
        finding(category="wild-address", severity="medium"),
        finding(category="wild-address", severity="high"),
        finding(category="out-of-bounds-read", severity="medium"),
        finding(hits=1),
        finding(kind="mismatch", category="wrong-values", severity="medium"),
        finding(kind="oom", category="out-of-memory", severity="none"),
    )
    scores = {rule["id"]: rule["properties"].get("security-severity") for rule in run["tool"]["driver"]["rules"]}
    assert 0 < float(scores["failed-check"]) < 4 <= float(scores["out-of-bounds-read"]) < 7
    assert 7 <= float(scores["wild-address"]) < 9
    assert scores["wrong-values"] is scores["out-of-memory"] is None
    assert "1 of 3" in run["results"][3]["message"]["text"]


def test_the_nightly_workflows_own_steps_mark_a_finding_and_close_its_alert(tmp_path):
    workflow = yaml.safe_load((ROOT / "docs/nightly.md").read_text().split("```")[1].removeprefix("yaml"))
    steps = {step.get("name"): step.get("run") for step in workflow["jobs"]["fuzz"]["steps"]}
    store = Store(tmp_path / "state/crashes")
    store.create()
    for one in finding(), finding(**WRITE):
        store.add(one, "script")
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "FINDING": "2", "MARK": "ignored"}
    script = f"{steps['mark']}\n{steps['report']}"
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | variables, check=True)
    results = json.loads((tmp_path / "findings.sarif").read_text())["runs"][0]["results"]
    assert [one["properties"]["id"] for one in results] == ["crash_0001"]


@pytest.mark.parametrize("command", [["list"], ["show", 1], ["triage"], ["report"], ["report", "--format", "html"]])
def test_no_control_character_reaches_the_terminal(cli, tmp_path, command):
    store = Store(tmp_path / "crashes")
    store.create()
    store.add(tainted(HOSTILE), HOSTILE)
    done = cli(*command)
    assert done.returncode == 0 and "[red]\\x1b[2J" in done.stdout
    assert not {"\x1b", "\u202e"} & set(done.stdout + done.stderr)


def test_a_page_of_5000_findings_names_them_all_and_holds_the_first_of_each_family_in_full(tmp_path):
    (tmp_path / "crash_0001.py").write_text("tf.constant('<>')\n" * 500)
    fields = [{"id": f"crash_{at:04d}", "site": f"{at // 100}.cc:1"} for at in range(5000)]
    page = html.render([View(tmp_path / "crash_0001.pkl", finding(**one)) for one in fields])
    assert len(page.encode()) < 15e6 and page.count('class="finding"') == 5000 and page.count('class="family"') == 50
    assert "show crash_4999" in page and "show crash_4900" not in page


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and ChromeDriver")
def test_the_page_sorts_filters_and_copies_in_chromium(tmp_path):
    page = tmp_path / "report.html"
    page.write_text(html.render([view(tainted(HOSTILE)), view(finding(**WRITE))]))
    options = webdriver.ChromeOptions()
    for flag in "headless no-sandbox disable-gpu disable-background-networking disable-component-update".split():
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get(page.as_uri())

        def shown():
            return [badge.text for badge in browser.find_elements(By.CLASS_NAME, "badge") if badge.is_displayed()]

        assert (browser.title, shown(), browser.find_elements(By.TAG_NAME, "img")) == (
            "fuzzcrash findings",
            ["high", "low"],
            [],
        )
        Select(browser.find_element(By.NAME, "severity")).select_by_value("low")
        assert shown() == ["low"]
        Select(browser.find_element(By.NAME, "severity")).select_by_value("")
        browser.find_element(By.NAME, "search").send_keys("scatter")
        assert shown() == ["high"]
        browser.find_element(By.TAG_NAME, "summary").click()
        button = browser.find_element(By.TAG_NAME, "button")
        button.click()
        WebDriverWait(browser, 30).until(lambda _: button.text == "Copied")
        assert "tf.raw_ops.AddV2" in browser.execute_script("return getSelection().toString()")
