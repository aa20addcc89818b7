"""The catalog: every target of one environment, read from its own registry and cached by version."""

import contextlib
import difflib
import fnmatch
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fuzzcrash import harness
from fuzzcrash.case.config import MODES, Mode, RunConfig
from fuzzcrash.case.model import SERVED, Call, Case
from fuzzcrash.case.safe_strings import strings_are_harmless
from fuzzcrash.catalog import signatures
from fuzzcrash.catalog.families import with_relatives
from fuzzcrash.catalog.skips import unsafe_reason
from fuzzcrash.catalog.targets import Target, from_inventory
from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.files import cache_folder, write_atomically
from fuzzcrash.sandbox.environment import Environment
from fuzzcrash.sandbox.models.model import Entry
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.sandbox.runner import Sandbox

_INVENTORY_TIMEOUT = 300.0


class Catalog:
    def __init__(self, inventory: dict[str, Any], entries: Sequence[Entry] = ()) -> None:
        """`entries` are the signatures of a model."""
        self.entries = tuple(entries)
        self.package_ops = {name: (line, text) for name, (line, text) in inventory["package_ops"].items()}
        self.package_libraries = tuple(dict.fromkeys(inventory["package_libraries"]))
        self.versions: dict[str, str] = inventory["versions"]
        self.targets = with_relatives([from_inventory(entry) for entry in inventory["targets"]])
        self.targets += map(signatures.as_target, entries)
        self.docs: dict[str, str] = {entry["name"]: entry["doc"] for entry in inventory["targets"]}
        self.docs |= {entry.api: "" for entry in entries}
        self.ops: dict[str, str] = {entry["function"]: entry["op"] for entry in inventory["targets"] if "op" in entry}
        """Each op, by the name of its generated Python function, which is what a traceback shows."""
        self.required = {one.name: tuple(p.name for p in one.params if p.required) for one in self.targets}
        self._by_name = {name: target for target in self.targets for name in (*target.aliases, target.name)}

    def get(self, name: str) -> Target | None:
        return self._by_name.get(name)

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The modes that this version can run. `jit_compile` came with TensorFlow 2.5."""
        has_xla = [int(part) for part in self.versions["tensorflow"].split(".")[:2]] >= [2, 5]
        return MODES if has_xla else (Mode.EAGER, Mode.GRAPH, Mode.SESSION)

    def match(self, patterns: Sequence[str], exclude: Sequence[str] = ()) -> list[Target]:
        """The targets that any pattern names, by any alias. Without patterns, those of the model, or else all."""
        names = {name: target for name, target in self._by_name.items() if target.kind != "constructor"}
        chosen: set[str] = set()
        for pattern in patterns or [f"{SERVED}.*" if self.entries else "*"]:
            found = [pattern] if pattern in names else fnmatch.filter(names, pattern)
            if not found:
                raise FuzzcrashError(
                    f"no target matches {pattern!r}.{_suggest(pattern, names)} See `fuzzcrash targets`."
                )
            chosen.update(names[name].name for name in found)
        for pattern in exclude:
            chosen.difference_update(names[name].name for name in fnmatch.filter(names, pattern))
        return [target for target in self.targets if target.name in chosen]

    def check(self, case: Case) -> None:
        """Refuse a case that calls anything but this catalog's targets."""
        where = f"TensorFlow {self.versions['tensorflow']}"
        for api in case.apis():
            target = self.get(api)
            if target is None:
                raise CannotRun(
                    f"{where} has no target {api}. Give the --python, --module or --op-library that has it."
                )
            if reason := unsafe_reason(target):
                raise FuzzcrashError(f"the case calls {api}, which {reason}. It is not one that fuzzcrash made.")
        if not self._calls_only_methods(case):
            raise FuzzcrashError("the case calls a function as a method. It is not one that fuzzcrash made.")
        if any(part.config.mode not in self.modes for part in (case, *case.before)):
            raise CannotRun(f"{where} has no jit_compile, which this case needs. Give a newer --python.")

    def _calls_only_methods(self, case: Case) -> bool:
        """Only the last word of a method's name is rendered. That of a function could name a method of any object."""
        on_objects = [call for call in case.every_call() if call.get("self")]
        return all((target := self.get(call.api)) is None or target.kind == "method" for call in on_objects)

    def allows(self, case: Case) -> bool:
        known = all((target := self.get(api)) and not unsafe_reason(target) for api in case.apis())
        return known and self._calls_only_methods(case)

    def admits(self, case: Case) -> bool:
        """Whether a case from a file may be a start for fuzzing."""
        usual = RunConfig(case.config.mode, onednn=case.config.onednn, guard=case.config.guard)
        plain = case.config == usual and not (case.before or case.side or case.is_program)
        return plain and self.allows(case) and strings_are_harmless(case)

    def completed(self, environment: Environment) -> Environment:
        """The environment, with what a script needs in order to call the model and the ops of modules."""
        environment = signatures.with_entries(environment, self.entries)
        return replace(environment, package_ops=self.package_ops, package_libraries=self.package_libraries)

    def renamed(self, call: Call) -> Call:
        """The call under its target's own name."""
        target = self.get(call.api)
        return replace(call, api=target.name) if target and target.name != call.api else call


def _suggest(pattern: str, names: dict[str, Target]) -> str:
    lower = {name.lower(): name for name in names}
    wanted = pattern.lower()[:200]
    close = [name for name in lower if name == wanted] or [name for name in lower if name.endswith(f".{wanted}")]
    close = close or difflib.get_close_matches(wanted, lower, 1, 0.8)
    return f" Did you mean {lower[close[0]]}?" if close else ""


def _cache_file(environment: Environment) -> Path:
    """Named after all that the inventory depends on. Installing anything changes the time of site-packages."""
    tensorflow = Path(environment.places["tensorflow"])
    paths = [*environment.places.values(), *environment.libraries.values(), str(tensorflow.parent.parent)]
    stamps = [(str(path), os.stat(path).st_mtime_ns) for path in paths]
    code = Path(harness.__file__).with_name("tf").joinpath("inventory.py").read_text()
    key = repr([environment.python, environment.modules, stamps, os.environ.get("TF_USE_LEGACY_KERAS"), code])
    return cache_folder() / f"catalog-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def load_catalog(sandbox: Sandbox) -> Catalog:
    """The catalog of the sandbox's environment. Without a model, only the first time does this import TensorFlow."""
    environment, path = sandbox.environment, _cache_file(sandbox.environment)
    entries = signatures.read_entries(sandbox, environment.model)
    # A module under development changes without a trace in its top folder, so its targets are listed every time.
    if not environment.modules:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return Catalog(json.loads(path.read_bytes()), entries)
    libraries = ", ".join(f"{name!r}: {name}" for name in environment.libraries)
    source = "from fuzzcrash_harness.tf import inventory\n"
    source += f"__answer__ = inventory.describe({list(environment.modules)!r}, {{{libraries}}})"
    outcome = sandbox.with_timeout(_INVENTORY_TIMEOUT).fork([source])[0]
    if outcome.ending is not Ending.RETURNED:
        cause = outcome.signal or outcome.text[:200] or outcome.ending.value
        raise CannotRun(f"{environment.python} cannot list its ops ({cause}). Repair it, or give another --python.")
    with contextlib.suppress(OSError):
        write_atomically(path, outcome.text.encode())
    return Catalog(json.loads(outcome.text), entries)
