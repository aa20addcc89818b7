"""Follow a model's inputs through its graph: which nodes each one reaches, and which ops take it."""

import keyword
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from fuzzcrash.sandbox.model import Entry, Input, Node, Use

# The result of these holds elements of their first argument.
_PASSES_ON = re.compile(
    r"IdentityN?|Cast|Reshape|EnsureShape|Squeeze|ExpandDims|(Strided)?Slice|Pack|Unpack|ConcatV2|Gather(V2|Nd)?"
    r"|Switch|Merge|Enter|StopGradient|Tile|Transpose|StringStrip|TensorList(FromTensor|GetItem|Stack)"
)
_TELLS_A_SHAPE = ("Reshape", "EnsureShape")
_SAYS_NOTHING = ("Shape", "ShapeN", "Size", "Rank", "Assert")
_DECODES = re.compile(r"Decode|Parse")
_MOST_USES, _DEEPEST_DECODER = 12, 3
_TAKEN = ("self", "model", "tf", "np", "structure", "run_the_main_graph")


def python_names(keys: Iterable[str], fallback: str) -> list[str]:
    """A distinct keyword argument for each key, which may be any text."""
    names: list[str] = []
    for key in keys:
        name = re.sub(r"\W", "_", key, flags=re.ASCII).strip("_")[:80] or fallback
        name = name if name[0].isalpha() else f"{fallback}_{name}"
        while name in names or name in _TAKEN or keyword.iskeyword(name):
            name += "_"
        names.append(name)
    return names


class _Graph:
    def __init__(self, nodes: list[dict[str, Any]]) -> None:
        self._nodes = nodes
        self._takers: dict[tuple[int, int], list[tuple[int, str]]] = defaultdict(list)
        self._outputs: dict[int, set[int]] = defaultdict(set)
        for number, node in enumerate(nodes):
            for argument, sources in node["inputs"]:
                for source, output in sources:
                    self._takers[source, output].append((number, argument))
                    self._outputs[source].add(output)

    def _use(self, number: int, argument: str, depth: int) -> Use:
        node, constants = self._nodes[number], defaultdict[str, list[Any]](list)
        for name, sources in node["inputs"]:
            constants[name] += (sources and self._nodes[sources[0][0]].get("value")) or []
        outputs = sorted(self._outputs[number]) if depth and _DECODES.match(node["op"]) else []
        then = {output: self.uses(number, output, depth - 1) for output in outputs}
        return Use(node["op"], argument, node["attrs"], dict(constants), then)

    def uses(self, source: int, output: int, depth: int = _DEEPEST_DECODER) -> tuple[Use, ...]:
        """The nearest first."""
        waiting, seen, found = deque(self._takers[source, output]), set(), list[Use]()
        while waiting and len(found) < _MOST_USES:
            if (taker := waiting.popleft()) in seen:
                continue
            seen.add(taker)
            node = self._nodes[taker[0]]
            passes = _PASSES_ON.fullmatch(node["op"]) and taker[1] == node["inputs"][0][0]
            if node["op"] in _TELLS_A_SHAPE or not (passes or node["op"] in _SAYS_NOTHING):
                found.append(self._use(*taker, depth))
            for passed in sorted(self._outputs[taker[0]]) if passes else ():
                waiting += self._takers[taker[0], passed]
        return tuple(found)


def entry(name: str, signature: dict[str, Any]) -> Entry:
    """The entry for a signature that `harness/model_graph.py` describes."""
    specs, nodes = signature["inputs"], signature["nodes"]
    names, graph = python_names([spec["key"] for spec in specs], "input"), _Graph(nodes)
    inputs = tuple(
        Input(word, spec["key"], spec["dtype"], None if spec["shape"] is None else tuple(spec["shape"]), uses)
        for word, spec, uses in zip(names, specs, (graph.uses(at, 0) for at in range(len(specs))), strict=True)
    )
    reached = [{word} for word in names]
    for node in nodes[len(names) :]:
        reached.append(set().union(*(reached[source] for _, sources in node["inputs"] for source, _ in sources)))
    steered = (Node(node["name"], node["op"], tuple(sorted(by))) for node, by in zip(nodes, reached, strict=True) if by)
    return Entry(name, signature["key"], inputs, tuple(steered)[len(names) :], tuple(signature.get("tags") or ()))
