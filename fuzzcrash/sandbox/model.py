"""A user's model: where it is, what its signatures take, and the source that loads it in a child or a script."""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fuzzcrash.case.expressions import constant
from fuzzcrash.case.model import SERVED
from fuzzcrash.enums import TextEnum
from fuzzcrash.errors import FuzzcrashError

_LITE_MAIN = """def run_the_main_graph(*inputs):
    places = [details["index"] for details in model.get_input_details()]
    for place, value in zip(places, inputs):
        model.resize_tensor_input(place, value.shape)
    model.allocate_tensors()
    for place, value in zip(places, inputs):
        model.set_tensor(place, np.asarray(value.numpy()))
    model.invoke()
"""


class Format(TextEnum):
    SAVED_MODEL = "SavedModel"
    KERAS = ".keras"
    LITE = ".tflite"


class Use(NamedTuple):
    """An op that takes a tensor, at once or after ops that only pass it on."""

    op: str
    argument: str
    attrs: Mapping[str, Any]
    constants: Mapping[str, list[Any]]
    """The elements of the op's other arguments, where they are constant."""
    then: Mapping[int, tuple["Use", ...]]
    """For a decoder, the uses of each of its outputs."""


class Input(NamedTuple):
    name: str
    """A Python keyword argument for it."""
    key: str
    dtype: str
    shape: tuple[int | None, ...] | None
    uses: tuple[Use, ...] = ()

    def takes(self, dtype: str, shape: Sequence[int]) -> bool:
        if self.shape is None or dtype != self.dtype:
            return dtype == self.dtype
        return len(shape) == len(self.shape) and all(a in (None, b) for a, b in zip(self.shape, shape, strict=True))


class Node(NamedTuple):
    name: str
    op: str
    inputs: tuple[str, ...]
    """The names of the model's inputs that reach it."""


@dataclass(frozen=True)
class Entry:
    """One signature of a model."""

    name: str
    """A Python name for it."""
    key: str
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...] = ()
    """Those that an input reaches."""
    tags: tuple[str, ...] = ()
    """Those of its graph, in a SavedModel that has several."""

    @property
    def api(self) -> str:
        return f"{SERVED}.{self.name}"

    def inputs_of(self, node: str) -> list[str]:
        """The inputs that reach a node. At run time, its name begins with those of the calls around it."""
        named = [one for one in self.nodes if f"/{node}".endswith(f"/{one.name}")]
        longest = max((len(one.name) for one in named), default=0)
        return sorted({name for one in named if len(one.name) == longest for name in one.inputs})


@dataclass(frozen=True)
class Model:
    path: str
    format: Format
    digest: str
    size: int
    examples: tuple[str, ...] = ()
    unsafe: bool = False
    """Whether Keras may load the code of lambdas."""
    entries: tuple[Entry, ...] = field(default=(), repr=False)
    """These are known once the catalog has been loaded."""

    def entry(self, api: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.api == api), None)

    def loading(self, tags: str = "") -> str:
        """The statement that sets `model`. `tags` is an expression for those of its graph, before they are known."""
        tags = tags or next((ascii(list(entry.tags)) for entry in self.entries if entry.tags), "")
        return "model = " + {
            Format.SAVED_MODEL: "tf.saved_model.load({}{})",
            Format.KERAS: f"tf.keras.models.load_model({{}}, compile=False, safe_mode={not self.unsafe})",
            Format.LITE: "tf.lite.Interpreter({}, num_threads=1)",
        }[self.format].format(constant(self.path), tags and f", {tags}")

    def _function(self, entry: Entry) -> str:
        names = ", ".join(one.name for one in entry.inputs)
        if self.format is Format.KERAS:
            specs = ", ".join(f"tf.TensorSpec({one.shape and list(one.shape)}, tf.{one.dtype})" for one in entry.inputs)
            call = f"lambda {names}: model(tf.nest.pack_sequence_as(structure, [{names}]), training=False)"
            return f"tf.function(\n        {call},\n        input_signature=[{specs}], autograph=False,\n    )"
        if not entry.key:
            return f"lambda {names}: run_the_main_graph({names})"
        template = "model.get_signature_runner({})" if self.format is Format.LITE else "model.signatures[{}]"
        function = template.format(constant(entry.key))
        value = "np.asarray({}.numpy())" if self.format is Format.LITE else "{}"
        if all(one.name == one.key for one in entry.inputs) and self.format is not Format.LITE:
            return function
        pairs = ", ".join(f"{constant(one.key)}: {value.format(one.name)}" for one in entry.inputs)
        return f"lambda {names}: {function}(**{{{pairs}}})"

    def source(self, apis: Collection[str]) -> list[str]:
        """The statements that make these targets callable. They use `tf`, `np` and `types`."""
        entries = [entry for entry in self.entries if entry.api in apis]
        functions = [f"    {entry.name}={self._function(entry)}," for entry in entries]
        helpers = [_LITE_MAIN] * any(not entry.key for entry in entries)
        helpers += ['structure = getattr(model, "input", model.inputs[0])'] * (self.format is Format.KERAS)
        return [self.loading(), *helpers, f"{SERVED} = types.SimpleNamespace(", *functions, ")"]

    def prologue(self) -> str:
        """What a child runs first. Unlike a script, it then refuses any input that a server would."""
        lines = ["import types", "from fuzzcrash_harness import serving", *self.source([e.api for e in self.entries])]
        for entry in self.entries:
            specs = {one.name: (one.dtype, one.shape) for one in entry.inputs}
            lines.append(f"{entry.api} = serving.guarded({entry.api}, {specs!r})")
        # A case's own scope is emptied when it ends, and a signature does not keep its model's variables alive.
        shared = f"share({SERVED}=scope[{SERVED!r}], loaded=scope)"
        return f"scope = {{'tf': tf, 'np': np}}\nexec({chr(10).join(lines)!r}, scope)\n{shared}"


def _format(path: Path) -> Format:
    if (path / "saved_model.pb").is_file():
        return Format.SAVED_MODEL
    if path.is_file() and path.suffix.lower() in (Format.KERAS, Format.LITE):
        return Format(path.suffix.lower())
    if not path.exists():
        raise FuzzcrashError(f"there is no model at {path}. Check --model.")
    inside = max(path.glob("*/saved_model.pb"), default=None)
    advice = f"Give --model {inside.parent}" if inside else "Give a SavedModel's folder, a .keras or a .tflite file"
    raise FuzzcrashError(f"{path} is not a model. {advice}.")


def find_model(given: str, examples: Sequence[str] = (), unsafe: bool = False) -> Model:
    """Check that a path holds a model, without loading it."""
    path = Path(os.path.abspath(given))
    path = path.parent if path.name == "saved_model.pb" else path
    format, digest, size = _format(path), hashlib.sha256(), 0
    parts = [path / "saved_model.pb", *sorted(path.glob("variables/*")), *sorted(path.glob("assets/*"))]
    for part in filter(Path.is_file, parts if format is Format.SAVED_MODEL else [path]):
        with part.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
            size += file.tell()
    for example in examples:
        if not os.path.isfile(example):
            raise FuzzcrashError(f"there is no file at {example}. Check --example.")
    return Model(str(path), format, digest.hexdigest(), size, tuple(map(os.path.abspath, examples)), unsafe)
