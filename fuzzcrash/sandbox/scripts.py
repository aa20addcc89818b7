"""Run a whole script, in a new interpreter or in a fork, and say how it ended."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fuzzcrash.case.config import RunConfig
from fuzzcrash.errors import CannotRun
from fuzzcrash.files import scratch_folder
from fuzzcrash.harness import protocol
from fuzzcrash.sandbox.child import Child, Options, memory_file, read_log, watch
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.sandbox.outcome import Ending, Outcome, of_death
from fuzzcrash.sandbox.server import LONGEST_IMPORT, end_process, spawn

_MEMORY_OF_AN_IMPORT = 512 << 20
# Another Python that a script starts may import TensorFlow too, and leaves no note of that.
_ALLOWANCE_OF_SUBPROCESSES = 30.0
_SECONDS_TO_END = 10.0
_PRINTED_ERROR = re.compile(r"^(?:\w+\.)*(\w+Error: .{0,500})", re.MULTILINE)
_EXIT_STATUS = re.compile(r"exit status (\d+)\n$")
_DIED_IMPORTING = re.compile(r'/tensorflow/__init__.py", line \d+ in <module>')


@dataclass(frozen=True)
class Script:
    source: str
    path: str = ""
    """The user's own file, where that holds just this source and so is the one to run."""
    folders: tuple[str, ...] = ()
    """Where its relative paths lead, in order. Its modules are in the last."""
    learn_in: str = ""
    """A folder whose modules are recorded with it. Each op that runs is then recorded too."""
    tests_done: tuple[str, ...] = ()
    """With `learn_in`, the tests to leave out."""
    notes_functions: bool = False
    """Whether each function that it traces is noted as a program."""

    def with_source(self, source: str) -> "Script":
        return Script(source, folders=self.folders)


def _last_note(notes: Sequence[bytes], mark: str) -> str | None:
    marked = [note for note in notes if note.startswith(mark.encode())]
    return marked[-1].decode(errors="replace").removeprefix(mark) if marked else None


def _as_noted(death: Outcome, notes: Sequence[bytes]) -> Outcome:
    """Every run ends with its process. That is a crash unless no signal did it and the script had noted its end."""
    ending = _last_note(notes, protocol.ENDED)
    if death.ending is not Ending.CRASHED or death.signal or ending is None:
        return death
    if not ending and (status := _EXIT_STATUS.search(death.text)) and int(status[1]):
        ending = f"SystemExit: {status[1]}"  # The script had put another program in its place, which notes nothing.
    if ending.startswith("SystemExit") and (printed := _PRINTED_ERROR.findall(death.text)):
        ending = printed[-1]  # A test runner prints an exception and exits.
    return Outcome(Ending.RAISED if ending else Ending.RETURNED, ending, log=death.text)


class _Progress:
    """A number that changes for as long as the clock must not run: until the script starts, and while it imports."""

    def __init__(self, board: protocol.Board, supervisor: int) -> None:
        self._board, self._supervisor = board, supervisor
        self._count, self._then = 0, time.monotonic()
        self.importing, self._with_subprocesses = 0.0, 0.0

    def _has_subprocesses(self) -> bool:
        with contextlib.suppress(OSError, IndexError):
            script = Path(f"/proc/{self._supervisor}/task/{self._supervisor}/children").read_text().split()[0]
            return bool(Path(f"/proc/{script}/task/{script}/children").read_text())
        return False

    def __call__(self) -> int:
        passed, self._then = time.monotonic() - self._then, time.monotonic()
        if self._board.lines()[-1:] in ([], [protocol.IMPORTING.encode()]):
            self.importing += passed
            self._count += self.importing < LONGEST_IMPORT
        elif self._with_subprocesses < _ALLOWANCE_OF_SUBPROCESSES and self._has_subprocesses():
            self._with_subprocesses += passed
            self._count += 1
        return self._count


def _stop(supervisor: subprocess.Popen[bytes]) -> None:
    """Let the supervisor end the script's processes, some of which may have left its session."""
    supervisor.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        supervisor.wait(_SECONDS_TO_END)
    end_process(supervisor)


def in_interpreter(
    environment: Environment, script: Script, config: RunConfig, options: Options, timeout: float
) -> Outcome:
    """Run a script in a new interpreter, inside the sandbox but with TensorFlow's default settings."""
    options = replace(options, memory=options.memory + _MEMORY_OF_AN_IMPORT)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        log = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        stack.callback(os.close, file := memory_file())
        os.ftruncate(file, protocol.BOARD_SIZE)
        board = stack.enter_context(contextlib.closing(protocol.Board(file)))
        (folder / "source").write_text(script.source, encoding="utf-8")
        job: dict[str, Any] = {"options": options.message(config), "board": file, "source": str(folder / "source")}
        job |= {"path": script.path, "folders": script.folders}
        variables = {"TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1"} if config.guard else {}
        variables |= config.allocator.variables
        variables |= {} if environment.shim() else {"PYTHONHASHSEED": "random"}
        scratch = Path(tempfile.mkdtemp(dir=folder))
        process = spawn(environment, scratch, "run_script", job, variables, log, options.gpu, (file,))

        def ended(seconds: float) -> bool:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            return process.returncode is not None

        progress = _Progress(board, process.pid)
        try:
            stopped = watch(process.pid, ended, progress, timeout, options.memory, cpu_clock=False)
        finally:
            _stop(process)
        text, notes = read_log(log.fileno()), board.lines()
    death = stopped._replace(text=text) if stopped else of_death(process.returncode, text)
    if stopped and progress.importing >= LONGEST_IMPORT:
        raise CannotRun(f"the script's imports take over {LONGEST_IMPORT:.0f} s. See `fuzzcrash doctor`.")
    if cause := _last_note(notes, protocol.NO_TENSORFLOW) or (_DIED_IMPORTING.search(text) and death.signal):
        raise CannotRun(
            f"{environment.python} cannot import TensorFlow ({cause}). Repair it, or give another --python."
        )
    if not notes:
        cause = death.signal or text.strip().rpartition("\n")[2][:300]
        raise CannotRun(f"a sandboxed interpreter cannot start ({cause}). See `fuzzcrash doctor`.")
    return _as_noted(death, notes)


def in_fork(
    child: Child, environment: Environment, script: Script, timeout: float, record: bool = False
) -> tuple[Outcome, list[bytes]]:
    """Run a script in a fresh child, which has imported TensorFlow already. With `record`, return its calls too."""
    job = asdict(script) | {
        "record": record,
        "seconds_of_notes": timeout,
        "modules": environment.modules,
        "roots": [module.partition(".")[0] for module in environment.modules],
        "libraries": list(environment.libraries),
    }
    (death,) = child.run([f"from fuzzcrash_harness import script\nscript.run_in_fork({job!r}, globals())"], timeout)
    return _as_noted(death, child.notes), [note for note in child.notes if note.startswith(b"{")]
