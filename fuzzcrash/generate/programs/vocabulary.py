"""The calls that programs are made of: valid calls from the corpus, each of which serves as a template."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from fuzzcrash.case import dtypes
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import STEPS, Case, DeepList, Function, Tensor, Value, walk
from fuzzcrash.case.programs import VARIABLE
from fuzzcrash.case.sides.preparing import with_data_as_tensors
from fuzzcrash.case.traits import is_ordinary
from fuzzcrash.catalog.targets import Target

LARGEST_VALUE = 300
"""The most elements of a tensor in a program."""
_LARGEST_SIZE, _MOST_TEMPLATES, _MOST_CALLS = 6, 6, 5
_HOLDS_STATE = re.compile(r"tf\.(Variable|TensorArray)(\.(?!eval|load|.*ref$|.*proto|.*shape|close|grad)\w+)?$")
_USES_A_VARIABLE = re.compile(
    r"tf\.raw_ops\.(Resource(Apply|Sparse|Gather|Scatter|Strided)|(Read|Assign\w*)VariableOp)"
)
_NEEDS_A_FRAME = re.compile(r"tf\.raw_ops\.((Ref)?(Enter|Exit|NextIteration|LoopCond|Switch|Merge)|Batch|Unbatch\w*)$")
"""These are the parts of a loop, a branch or a batch of requests in a graph of version 1, and mean nothing alone."""
_FAVOURED = re.compile(
    r"tf\.raw_ops\.(Reshape|Transpose|Squeeze|ExpandDims|BroadcastTo|Tile|(Strided)?Slice|ConcatV2|Pack|Unpack|SplitV?"
    r"|(Mirror)?Pad(V2)?|ReverseV2|Gather(V2|Nd)|Sum|Mean|Prod|Max|Min|ArgM..|Cumsum|SelectV2|AddN|MatMul|BatchMatMulV2"
    r"|Conv2D|(Max|Avg)Pool|Relu6?|Neg|Abs|Square|Sqrt|Exp|Log|Sigmoid|Tanh|Softmax|Floor|Less|Equal|Shape|ZerosLike)$"
)
"""The ops that optimizers have rules for. They are only drawn more often: their calls come from the corpus too."""


def can_be_used(target: Target | None, is_pure: Callable[[Target], bool]) -> bool:
    if not target or _NEEDS_A_FRAME.match(target.name):
        return False
    return is_pure(target) or bool(_HOLDS_STATE.match(target.name) or _USES_A_VARIABLE.match(target.name))


def is_robust(target: Target) -> bool:
    """Whether a target may be given odd arguments. A rare kernel often dies of those, as single calls show sooner."""
    return not target.op or bool(_FAVOURED.match(target.name))


def _small(value: Value) -> Value:
    """Examples from the documentation may have a batch of 32."""
    if isinstance(value, Tensor) and value.size > LARGEST_VALUE:
        return value.change(shape=[size if size <= _LARGEST_SIZE else 2 + size % 3 for size in value.shape])
    return value


def _template(valid: Case) -> Case | None:
    case = with_data_as_tensors(valid).map(_small)
    has_steps = any(call.api in STEPS and call.api != "call" for call in case.calls)
    if has_steps or len(case.calls) > _MOST_CALLS or case.config.mode is not Mode.EAGER or not is_ordinary(case):
        return None
    if not all(isinstance(call.get("initial_value"), Tensor) for call in case.calls if call.api == VARIABLE):
        return None
    for value in case.values():
        is_unfit = isinstance(value, Tensor) and (
            value.form in ("ref", "sparse", "ragged") or value.dtype in dtypes.QUANTIZED or value.size > LARGEST_VALUE
        )
        if is_unfit or isinstance(value, Function | DeepList):
            return None
    if ".layers." in case.calls[0].api:  # A layer computes in float32, whatever it is given.
        case = case.retyped({"float64": "float32"})
    return case.map(
        lambda one: replace(one, form="tensor") if isinstance(one, Tensor) and one.form == "unshaped" else one
    )


class Vocabulary:
    def __init__(self, targets: Iterable[Target], excluded: Iterable[str], is_pure: Callable[[Target], bool]) -> None:
        """No program calls what is `excluded`. `is_pure` says whether an answer depends on the arguments alone."""
        self.excluded = frozenset(excluded)
        self.targets = {target.name: target for target in targets if target.name not in self.excluded}
        self.templates: dict[str, list[Case]] = {}
        self._is_pure = is_pure
        self._names: dict[tuple[Mode, bool], list[str]] = {}

    def copy(self) -> "Vocabulary":
        """One that can learn more, while this stays as it is."""
        other = copy.copy(self)
        other.templates, other._names = dict(self.templates), dict(self._names)
        return other

    def may_use(self, name: str) -> bool:
        """Whether a target's valid calls can stand in a program."""
        return can_be_used(self.targets.get(name), self._is_pure)

    def takes_any_rank(self, name: str, argument: str) -> bool:
        """Whether an argument has had several ranks, or is one of a function, which checks what it is given."""
        given = (call.get(argument) for case in self.templates[name] for call in case.calls)
        ranks = {len(one.shape) for value in filter(None, given) for one in walk(value) if isinstance(one, Tensor)}
        return len(ranks) > 1 or is_robust(self.targets[name])

    def templates_of(self, name: str, valid: Iterable[Case]) -> list[Case]:
        """The templates that these valid calls of a target give."""
        usable = (case for case in valid if all(map(self.may_use, [name, *case.apis()])))
        return list(dict.fromkeys(filter(None, map(_template, usable))))[:_MOST_TEMPLATES]

    def learn(self, corpus: Mapping[str, Iterable[Case]]) -> None:
        """Take up the valid calls of the targets that have no template yet."""
        for name, valid in corpus.items():
            if name not in self.templates and (templates := self.templates_of(name, valid)):
                self.templates[name] = templates
                self._names.clear()

    def ops(self, mode: Mode) -> list[str]:
        return [name for name in dict.fromkeys(self.names(mode)) if self.targets[name].op]

    def names(self, mode: Mode, favoured: bool = False) -> list[str]:
        """The targets that a mode can run. An op stands several times, because most functions only call one."""
        if (mode, favoured) not in self._names:
            usable = [name for name in sorted(self.templates) if mode in self.targets[name].modes]
            ops = [name for name in usable if self.targets[name].op]
            self._names[mode, favoured] = list(filter(_FAVOURED.match, usable)) if favoured else usable + 3 * ops
        return self._names[mode, favoured]
