"""The scripts and test files that some paths name, each in the form in which `learn` runs it."""

import ast
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.minimizer.reading.read_script import read_script
from fuzzcrash.sandbox.scripts import Script

MOST_FILES = 2000
_TESTS = ("test_*.py", "*_test.py", "*_tests.py")
_NOT_SCRIPTS = ("__init__.py", "conftest.py", "setup.py")
_RUNNER = "from fuzzcrash_harness.tf import learn\nlearn.run_tests"


def _python_files(folder: Path) -> Iterator[Path]:
    """Yield the scripts under a folder. Hidden folders and virtual environments hold other people's code."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(one for one in folders if one[0] != "." and not Path(parent, one, "pyvenv.cfg").exists())
        yield from (Path(parent, name) for name in sorted(names) if name.endswith(".py") and name not in _NOT_SCRIPTS)


def find(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each file, with the folder of the modules that are its own. A folder gives its tests, or else all its scripts."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise FuzzcrashError(f"there is no script or folder at {path}. Check its name.")
        files = list(_python_files(path)) if path.is_dir() else [path]
        if not files:
            raise FuzzcrashError(f"{path} holds no Python script. Name a script, or a folder of tests.")
        tests = [file for file in files if any(map(file.match, _TESTS))]
        found |= dict.fromkeys(tests or files, path if path.is_dir() else path.parent)
    if len(found) > MOST_FILES:
        raise FuzzcrashError(f"these are {len(found):,} files, and the limit is {MOST_FILES:,}. Name fewer.")
    return found


def _needs_a_runner(path: Path, source: str) -> bool:
    tree = ast.parse(source)
    kinds = (ast.FunctionDef, ast.ClassDef) if any(map(path.match, _TESTS)) else (ast.FunctionDef,)
    defined = [node for node in ast.walk(tree) if isinstance(node, kinds)]
    has_tests = any(isinstance(node, ast.ClassDef) or node.name.startswith("test") for node in defined)
    return has_tests and not any(isinstance(node, ast.If) and "__main__" in ast.dump(node.test) for node in tree.body)


def as_script(path: Path, own: Path) -> Script:
    """The script that runs a file, or that runs its tests. Raises FuzzcrashError for a file that is not Python."""
    script = read_script(path)
    source, file = script.source, script.path
    if path.suffix == ".py" and _needs_a_runner(path, source):
        source, file = f"{_RUNNER}({str(path.resolve())!r})", ""
    return Script(source, file, script.folders, str(own.resolve()))


def is_given_to_a_runner(script: Script) -> bool:
    """Whether `as_script` has found tests in a file, and no main block that runs them."""
    return script.source.startswith(_RUNNER)
