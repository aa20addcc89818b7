"""The size of the HTML report of many findings, and the time that Chromium takes to filter it."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from selenium import webdriver

from fuzzcrash.report import html
from fuzzcrash.report.views import View
from fuzzcrash.store.findings import Store

_FILTER = """const search = document.querySelector("input");
search.value = arguments[0];
search.dispatchEvent(new Event("input", {bubbles: true}));
return document.body.offsetHeight && document.querySelector("output").value;"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="real findings, which are repeated")
    parser.add_argument("--findings", type=int, default=5000)
    parser.add_argument("--pictures", type=Path, help="a folder for screenshots, on a desktop and on a phone")
    arguments = parser.parse_args()
    store, views = Store(arguments.folder).refresh(), []
    real = list(store.findings.values())
    for number in range(arguments.findings):
        original = real[number % len(real)]
        views.append(View(store.path(original.id), copy := original.copy()))
        copy.id, copy.environment.modules = (
            f"crash_{number + 1:04d}",
            [f"m{number // len(real)}"] * (number >= len(real)),
        )
    options = webdriver.ChromeOptions()
    for flag in "headless no-sandbox disable-gpu disable-background-networking disable-component-update".split():
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with tempfile.TemporaryDirectory() as folder, webdriver.Chrome(options, service) as browser:
        (page := Path(folder, "report.html")).write_text(html.render(views))
        print(f"{len(views):,} findings: {page.stat().st_size / 1e6:.1f} MB")
        browser.get(page.as_uri())
        for words in "s", "sparse", "check failed dtype", "":
            began = time.monotonic()
            shown = browser.execute_script(_FILTER, words)
            print(f"{words!r}: {shown} after {time.monotonic() - began:.2f} s")
        for name, size in {"desktop": (1280, 900), "phone": (400, 900)}.items() if arguments.pictures else ():
            browser.set_window_size(*size)
            browser.save_screenshot(arguments.pictures / f"{name}.png")


if __name__ == "__main__":
    main()
