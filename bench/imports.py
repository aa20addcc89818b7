"""How many known crashes `fuzzcrash minimize SCRIPT.py` turns into a script that dies of the same signal."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import known
from common import command

from fuzzcrash.case.render import lines_of_code
from fuzzcrash.catalog.load import load_catalog
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.runner import open_sandbox


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--python", default=sys.executable)
    arguments = parser.parse_args()
    # Without the shim, the final run is plain Python in all but its containment.
    with open_sandbox(replace(probe(arguments.python), without=("shim",))) as sandbox:
        version = load_catalog(sandbox).versions["tensorflow"]
        bugs, lines, seconds = known.crashes(arguments.file, version), [], []
        for bug in bugs:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "report.py").write_text(f"import numpy as np\nimport tensorflow as tf\n{bug.code}\n")
                words = command("minimize", "report.py", "--json", "--python", sandbox.environment.python)
                started = time.monotonic()
                done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
            took, found = time.monotonic() - started, json.loads(done.stdout or "[]")
            died = sandbox.interpreter(found[0]["script"]).signal if found else done.stderr.strip().splitlines()[-1]
            if died == bug.signal:
                lines.append(lines_of_code(found[0]["script"]))
                seconds.append(took)
            result = f"{lines[-1]} lines, {found[0]['mode']}" if died == bug.signal else f"MISSED ({died})"
            print(f"{bug.api} {bug.signal}: {result}, {took:.0f} s", flush=True)
    print(f"TensorFlow {version}: {len(lines)} of {len(bugs)} ({len(lines) / len(bugs):.0%})", end="")
    print(f", median {statistics.median(lines)} lines and {statistics.median(seconds):.1f} s" if lines else "")


if __name__ == "__main__":
    main()
