"""Reports are valid, say the right thing, and keep text from a finding as text."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest
from builders import finding
from conftest import FIXTURES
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


def test_markdown_warns_of_memory_errors_and_names_the_tracker():
    def text(**fields):
        return markdown.render([view(finding(**fields))])

    assert "privately, at https://g.co/vulnz" in text(**WRITE) and "privately" not in text()
    assert "tensorflow/tensorflow/issues" in text(api="tf.keras.layers.Dense")
    assert "keras-team/keras/issues" in text(api="tf.keras.layers.Dense", op=None)
    assert "tensorflow/addons/issues" in text(api="tensorflow_addons.image.rotate")
    assert "the authors of `my.so`" in text(api="my.Op", libraries=["/x/my.so"])
    core, add_on = (f"fuzzcrash: in f at {library}+0x1\n" for library in ("libtensorflow_cc.so.2", "_image_ops.so"))
    assert "g.co/vulnz" in text(**WRITE, api="tensorflow_addons.image.rotate", modules=["tensorflow_addons"], log=core)
    assert "the authors of `_image_ops.so`" in text(api="script", log=core + add_on)
    assert "Not checked" in text(replays={"2.22.0": "fails"})
    assert "Yes, on `2.23.0-dev20261201`" in text(replays={"2.23.0-dev20261201": "fails"})
    assert "No, on `2.23.0-dev20261201`" in text(replays={"2.23.0-dev20261201": "gone"})


def test_sarif_is_valid():
    stacked = finding(**WRITE, log="fuzzcrash: in a::B at lib.so+0x1\n", status="ignored")
    document = json.loads(sarif.render([view(stacked), view(tainted(HOSTILE)), view(finding(severity="none"))]))
    jsonschema.validate(document, SCHEMA)
    assert [result["level"] for result in document["runs"][0]["results"]] == ["error", "note", "none"]
    jsonschema.validate(json.loads(sarif.render([])), SCHEMA)


@pytest.mark.parametrize("command", [["list"], ["show", 1], ["triage"], ["report"], ["report", "--format", "html"]])
def test_no_control_character_reaches_the_terminal(cli, tmp_path, command):
    store = Store(tmp_path / "crashes")
    store.create()
    store.add(tainted(HOSTILE), HOSTILE)
    done = cli(*command)
    assert done.returncode == 0 and "[red]\\x1b[2J" in done.stdout
    assert not {"\x1b", "\u202e"} & set(done.stdout + done.stderr)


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
