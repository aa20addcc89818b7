"""Families: the targets that work on one kind of handle or object, so that calls of them can be put in a row."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuzzcrash.case.dtypes import HANDLES
from fuzzcrash.catalog.skips import RULES, opens_files
from fuzzcrash.catalog.targets import Target

_KIND = re.compile(
    r"TensorList|TensorMap|TensorArray|^Stack|^Reader|Queue|Barrier|Accumulator|Table|Summary|SparseMatrix|Optional"
    r"|MultiDeviceIterator|Iterator|Mutex|Dataset"
)
"""The word in an op's name that says what its handle is. Without one, a resource is a variable."""
_VARIABLE = "Variable"
# Most users of a variable are optimizers, which all do the same to it.
_CHANGES_A_VARIABLE = re.compile(r"Variable|^(Destroy)?Resource(Op|Gather|ScatterUpdate)$|CopyOnRead")


def _family(target: Target, classes: set[str]) -> str:
    """The name of a target's family, or "" if it has none."""
    if not target.op:
        name = re.sub(r"(?<=\.LinearOperator)\w+$", "", target.name)
        return next((one for one in (name, name.rpartition(".")[0]) if one in classes), "")
    if not (handle := target.handle):
        return ""
    if kind := _KIND.search(target.op):
        # A dataset op must be told the types of its elements, which no guess would keep in step along a chain.
        return "" if kind[0] == "Dataset" else f"{kind[0]} {handle.dtypes[0]}"
    return _VARIABLE if handle.dtypes[0] == "resource" else ""


def _is_operation(target: Target, family: str) -> bool:
    if target.unfit or any(rule.applies(target) for rule in RULES):
        return False
    if not target.op:
        return target.kind == "method"
    return target.has_cpu_kernel and (family != _VARIABLE or bool(_CHANGES_A_VARIABLE.search(target.op)))


def _with_makers(targets: Sequence[Target]) -> Iterator[Target]:
    """`generate.producers.handles` makes TensorFlow's own handles. No table lists those of other people's ops."""
    foreign = [one for one in targets if one.op and not one.name.startswith("tf.")]
    for target in targets:
        owner, handle = target.name.rpartition(".")[0], target.handle
        is_foreign = target.op and handle and not target.name.startswith("tf.")
        own = [one for one in foreign if one.name.rpartition(".")[0] == owner] if is_foreign else []
        makers = tuple(one for one in own if set(one.outputs) & set(HANDLES) and not one.handle and one.modes)
        yield replace(target, makers=makers) if makers else target


def with_relatives(targets: Sequence[Target]) -> list[Target]:
    """The targets, each with the operations of its family that run in its simplest mode."""
    targets = list(_with_makers(targets))
    classes = {target.name.rpartition(".")[0] for target in targets if target.kind == "method"}
    families = [_family(target, classes) for target in targets]
    operations: dict[str, list[tuple[Target, bool]]] = {}
    for target, family in zip(targets, families, strict=True):
        if family and _is_operation(target, family):
            operations.setdefault(family, []).append((target, opens_files(target)))

    def related(target: Target, family: str) -> Target:
        # Without a file sandbox only those that open files are skipped, so no other may bring one in.
        may_open = opens_files(target)
        fit = (one for one, opens in operations[family] if target.modes[0] in one.modes and (may_open or not opens))
        return replace(target, relatives=tuple(fit))

    pairs = zip(targets, families, strict=True)
    return [related(target, family) if family in operations and target.modes else target for target, family in pairs]
