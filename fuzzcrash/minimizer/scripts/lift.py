"""Move a crash out of a process that a script starts, into the script's own process.

In the other process the recorder does not see the calls, and the script itself may exit with 0.
"""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.harness.supervise import IN_A_CHILD
from fuzzcrash.minimizer.reading.read_script import read_script
from fuzzcrash.minimizer.reading.syntax import error_in, with_prologue
from fuzzcrash.minimizer.scripts.run_script import in_fork
from fuzzcrash.sandbox.outcome import Outcome
from fuzzcrash.sandbox.runner import Sandbox
from fuzzcrash.sandbox.scripts import Script

_ON_A_THREAD = "lambda *_, initializer=None, initargs=(), **__: {}(1, initializer=initializer, initargs=initargs)"
# For a word in a script, the lines that make the work of its children run in its own process.
_STAND_INS = {
    "Process": [
        "import multiprocessing.process",
        "multiprocessing.process.BaseProcess.start = lambda process: process.run()",
        "multiprocessing.process.BaseProcess.join = lambda *_, **__: None",
    ],
    "Pool": [
        "import multiprocessing.pool",
        "multiprocessing.Pool = multiprocessing.context.BaseContext.Pool = "
        + _ON_A_THREAD.format("multiprocessing.pool.ThreadPool"),
    ],
    "ProcessPoolExecutor": [
        "import concurrent.futures",
        "concurrent.futures.ProcessPoolExecutor = " + _ON_A_THREAD.format("concurrent.futures.ThreadPoolExecutor"),
    ],
    "fork": ["import os", "os.fork = lambda: 0"],
}
_COMMAND = "fuzzcrash: command "
_NOTE_COMMANDS = f"""import json, os, subprocess
def noting(start, position):
    def call(*arguments, **named):
        os.write(2, ("\\n{_COMMAND}%s\\n" % json.dumps(named.get("args") or arguments[position], default=str)).encode())
        return start(*arguments, **named)
    return call
subprocess.Popen.__init__, os.system = noting(subprocess.Popen.__init__, 1), noting(os.system, 0)"""


def is_in_a_child(outcome: Outcome) -> bool:
    return IN_A_CHILD.decode() in outcome.text


def _of_a_command(command: str | list[str], script: Script) -> Script | None:
    """The script that a command hands to Python, if it does."""
    words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    if not (words and os.path.basename(words[0]).startswith("python")):
        return None
    at = next((at for at, word in enumerate(words[1:], 1) if word == "-c" or word.endswith(".py")), None)
    if at is None:
        return None
    if words[at] == "-c":
        source, arguments = words[at + 1], words[at + 2 :]
    else:
        places = (Path(folder, words[at]) for folder in script.folders)
        source, arguments = read_script(next(filter(Path.is_file, places), Path(words[at]))).source, words[at + 1 :]
    lines = ["import sys", f"sys.argv[1:] = {arguments!r}"] if arguments else []
    return None if error_in(source) else script.with_source(with_prologue(source, lines))


def in_one_process(script: Script, sandbox: Sandbox) -> Iterator[Script]:
    """Scripts that do in their own process what this one does in others."""
    words = set(re.findall(r"\w+", script.source))
    if lines := [line for word, stand_ins in _STAND_INS.items() if word in words for line in stand_ins]:
        yield script.with_source(with_prologue(script.source, lines))
    if words & {"subprocess", "system"}:
        # The file itself must run, as its children may be given its path.
        noting = f"{_NOTE_COMMANDS}\nimport runpy\nrunpy.run_path({script.path!r}, run_name='__main__')"
        noted = script.with_source(noting if script.path else with_prologue(script.source, [_NOTE_COMMANDS]))
        before_the_end = in_fork(sandbox, noted).text.partition("Fatal Python error")[0]
        for command in re.findall(f"^{_COMMAND}(.*)", before_the_end, re.MULTILINE)[-1:]:
            with contextlib.suppress(ValueError, TypeError, IndexError, FuzzcrashError):
                yield from filter(None, [_of_a_command(json.loads(command), script)])
