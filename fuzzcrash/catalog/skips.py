"""Why a target is not fuzzed. The rules are data, and the first that matches gives the reason."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuzzcrash.case.config import Device
from fuzzcrash.catalog.targets import Target
from fuzzcrash.sandbox.server import Layers


class SkipRule(NamedTuple):
    reason: str
    applies: Callable[[Target], object]


def _op(pattern: str) -> Callable[[Target], object]:
    search = re.compile(pattern).search
    return lambda target: target.name.startswith("tf.") and target.op and search(target.op)


def _python(pattern: str) -> Callable[[Target], object]:
    search = re.compile(pattern).search
    return lambda target: not target.op and search(target.name.rpartition(".")[2])


UNSAFE = (
    SkipRule("ends the process by design", _op(r"^Abort$")),
    SkipRule("loads or runs outside code", _op(r"PyFunc")),
    SkipRule("loads or runs outside code", _python(r"^load_\w*library$|^register\w*$|^import_graph_def$")),
    SkipRule("needs a network peer", _op(r"DataService|RegisterDataset|DistributedSave|Rpc")),
    SkipRule("needs a network peer", _python(r"^distributed_save$")),
    SkipRule(
        "changes a setting of the whole process",
        _python(r"^(experimental_)?(enable|disable)_|^set_(?!value)|^reset_default|^clear_session|^no_gradient$"),
    ),
    SkipRule("changes a setting of the whole process", _python(r"^trace_(on|off|export)$|^as_default$")),
    SkipRule("changes a setting of the whole process", _op(r"^FileSystemSetConfiguration$")),
)
"""The targets that are not safe to run. A case from a file may not call them either."""

RULES = (
    *UNSAFE,
    SkipRule("needs a TPU", _op(r"TPU")),
    SkipRule("waits for other devices", _op(r"^Collective(?!AssignGroup)|^Nccl|^(Send|Recv)$")),
)

_FILES = re.compile(
    r"file|save|restore|checkpoint|reader|record|snapshot|cache|summary|writer|debug|print|load|csv_?dataset|lmdb"
    r"|sql|text_?line|vocab|immutableconst|write_graph|features_dataset|lookup$|vectorization|mlir",
    re.IGNORECASE,
)
_NETWORK = re.compile(r"remote|copy(host)?$", re.IGNORECASE)


def unsafe_reason(target: Target) -> str | None:
    return next((rule.reason for rule in UNSAFE if rule.applies(target)), None)


def skip_reason(target: Target, layers: Layers, devices: Sequence[Device] = (Device.CPU,)) -> str | None:
    """Why a target is skipped in a sandbox with these layers and devices, or None."""
    reason = next((rule.reason for rule in RULES if rule.applies(target)), target.unfit)
    if not reason and not target.runs_on.intersection(devices):
        return f"has no {' or '.join(devices).upper().replace(' OR ', ' or ')} kernel"
    return reason or uncontained_reason(target, layers)


def opens_files(target: Target) -> bool:
    return bool(_FILES.search(target.name)) or any(re.search("file|path|dir|url", one.name) for one in target.params)


def uncontained_reason(target: Target, layers: Layers) -> str | None:
    # A file name can be a URL, so whatever opens files needs the network layer too.
    opens = opens_files(target)
    if opens and not layers.files:
        return "touches files, and this kernel offers no file sandbox"
    if (opens or _NETWORK.search(target.name)) and not layers.network:
        return "can open connections, and this kernel offers no network sandbox"
    return None
