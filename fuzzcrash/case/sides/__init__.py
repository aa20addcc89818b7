"""The sides that `--compare` can name. Each is a module of this package that defines `SIDE`, and has its name."""

import importlib
import pkgutil

from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides.side import Side


def discover() -> dict[str, Side]:
    """Every side of this package by its name, in the order in which they are listed."""
    modules = {one.name: importlib.import_module(f"{__name__}.{one.name}") for one in pkgutil.iter_modules(__path__)}
    found: dict[str, Side] = {name: module.SIDE for name, module in modules.items() if hasattr(module, "SIDE")}
    return dict(sorted(found.items(), key=lambda item: (item[1].position, item[0])))


SIDES = discover()
_NO_SIDE = Side("actual = run(*inputs)", rechecks_unasked=True)


def side_named(name: str) -> Side:
    """The side of this name. The name "", which a case has if it is not compared, gives plain eager mode."""
    return SIDES[name] if name else _NO_SIDE


def with_onednn_for(side: str, case: Case) -> Case:
    """The case with oneDNN as a side has it. A program says itself whether it is on."""
    return case if case.is_program else case.configured(onednn=side_named(side).onednn)


def runs_under_xla(case: Case) -> bool:
    """Whether XLA compiles a case, in its own mode or on its side."""
    return Mode.XLA in (case.config.mode, side_named(case.side).mode)
