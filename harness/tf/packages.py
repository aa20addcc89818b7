"""Find the ops that a package registers, and put them under `PACKAGE.raw_ops`."""

from __future__ import annotations

import contextlib
import glob
import importlib
import inspect
import mmap
import os
import re
import sys
import types
from typing import Any, Iterator

WRAPPER_MAKER = """def op_wrapper(name, member):
    from tensorflow.core.framework.op_def_pb2 import OpList
    from tensorflow.python.framework import load_library, op_def_registry

    made = {"__name__": member}
    exec(load_library._pywrap_python_op_gen.GetPythonWrappers(OpList(op=[op_def_registry.get(name)]).SerializeToString()), made)
    return made[member]
"""  # noqa: E501
"""Source that makes the Python wrapper of an op which `tf.load_op_library` did not load. Scripts hold this text too."""
_DEEPEST = 3

recipes: dict[str, tuple[str, str]] = {}
"""By target: a statement that registers its op, or "", and an expression for its wrapper."""
libraries: list[str] = []


def registered_ops() -> set[str]:
    session = sys.modules["tensorflow.python.client.pywrap_tf_session"]
    listed = importlib.import_module("tensorflow.core.framework.op_def_pb2").OpList
    return {op.name for op in listed.FromString(session.TF_GetBuffer(session.TF_GetAllOpList())).op}


def mapped_libraries() -> set[str]:
    with open("/proc/self/maps") as maps:
        return set(re.findall(r"/.*\.so[.\d]*$", maps.read(), re.MULTILINE))


def _links_to_tensorflow(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ).find(b"libtensorflow_framework.so") >= 0
    return False


def _survives_loading(tf: Any, path: str) -> bool:
    """Whether a fork can load a library.

    One that was built for another TensorFlow may abort, which would end a server.
    """
    pid = os.fork()
    if not pid:
        try:
            tf.load_op_library(path)
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(pid, 0)[1]


def _look_into(name: str, module: Any, depth: int = _DEEPEST) -> Iterator[str]:
    """Touch each public member, which is what imports a lazy one. Yield the names that have imported something."""
    for member in sorted({*dir(module), *map(str, getattr(module, "__all__", ()))}):
        before = len(sys.modules)
        with contextlib.suppress(Exception, SystemExit):
            value = getattr(module, member) if member.isidentifier() and not member.startswith("_") else None
            is_own = inspect.ismodule(value) and dir(value) and value.__name__ == f"{name}.{member}"
            if len(sys.modules) > before:
                yield f"{name}.{member}"
            yield from _look_into(f"{name}.{member}", value, depth - 1) if is_own and depth else ()


def _members(op: str) -> list[str]:
    """The names that an op's wrapper may have. They differ for an op in a namespace, such as "Addons>Gelu"."""
    return [op.replace(">", joint) for joint in ("", "_")]


def load(name: str, names: dict[str, Any]) -> None:
    """Import a module with its lazy parts and its op libraries, and add its package to `names`."""
    tf, root, known, mapped = names["tf"], name.partition(".")[0], registered_ops(), mapped_libraries()
    module = importlib.import_module(name)
    package = names[root] = sys.modules[root]
    statements = dict.fromkeys(registered_ops() - known, "")
    for lazy in _look_into(name, module):
        statements = {**dict.fromkeys(registered_ops() - known, f"dir({lazy})"), **statements}
    own = [
        path
        for folder in getattr(module, "__path__", ())
        for path in sorted(glob.glob(os.path.join(glob.escape(folder), "**", "*.so"), recursive=True))
    ]
    home, found = os.path.realpath(os.path.dirname(tf.__file__)) + os.sep, {}
    others = sorted(path for path in mapped_libraries() - mapped if not path.startswith(home))
    for path in filter(_links_to_tensorflow, dict.fromkeys([*own, *others])):
        if os.path.realpath(path) in mapped_libraries() or _survives_loading(tf, path):
            libraries.append(os.path.realpath(path))
            folder = next(iter(getattr(package, "__path__", ())), "")
            is_inside = folder and path.startswith(folder + os.sep)
            place = f"{root}.__path__[0] + {path[len(folder) :]!r}" if is_inside else repr(path)
            with contextlib.suppress(Exception):
                found.update(dict.fromkeys(vars(tf.load_op_library(path)), f"tf.load_op_library({place})"))
    scope, wrappers = dict(names), {}
    exec(WRAPPER_MAKER, scope)
    for op in sorted(registered_ops() - known):
        for member in _members(op):
            is_listed = member in found
            expression = f"{found[member]}.{member}" if is_listed else f"op_wrapper({op!r}, {member!r})"
            with contextlib.suppress(Exception):
                wrappers[member] = eval(expression, scope)
                recipes[f"{root}.raw_ops.{member}"] = "" if is_listed else statements.get(op, ""), expression
                break
    if wrappers:
        vars(vars(package).setdefault("raw_ops", types.SimpleNamespace())).update(wrappers)


def owners() -> dict[str, Any]:
    """The `raw_ops` object of each package that has ops, by its dotted name."""
    roots = {name.partition(".")[0] for name in recipes}
    return {f"{root}.raw_ops": sys.modules[root].raw_ops for root in sorted(roots)}
