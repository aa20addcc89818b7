"""Follow a model's inputs through its graph: which nodes each one reaches, and which ops take it."""

import keyword
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from fuzzcrash.sandbox.models.model import Entry, Input, Node, Part, Role, Shape, Use

# The result of these holds elements of their first argument.
_PASSES_ON = re.compile(
    r"IdentityN?|Cast|Reshape|EnsureShape|Squeeze|ExpandDims|(Strided)?Slice|Pack|Unpack|ConcatV2|Gather(V2|Nd)?"
    r"|Switch|Merge|Enter|StopGradient|Tile|Transpose|StringStrip|TensorList(FromTensor|GetItem|Stack)"
)
_TELLS_A_SHAPE = ("Reshape", "EnsureShape")
_READS_A_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "SHAPE", "RANK")
_SAYS_NOTHING = (*_READS_A_SHAPE, "Assert")
_DOES_NO_WORK = (*_READS_A_SHAPE, "Identity", "IdentityN", "Switch", "Merge")
_DECODES = re.compile(r"Decode|Parse")
_MOST_USES, _DEEPEST_DECODER = 12, 3
_TAKEN = ("self", "model", "tf", "np", "structure", "run_the_main_graph", "traced")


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
        """The ops that take one output of a node, the nearest first."""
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


def _sources(node: dict[str, Any]) -> list[set[int]]:
    """For each of a node's inputs, the nodes that it may come from."""
    return [{source for source, _ in sources} for _, sources in node["inputs"]]


def _choosers(node: dict[str, Any]) -> list[set[int]]:
    """For each branch that a node lies in or opens, the nodes that choose it."""
    around = [{source for source, _ in sources} for sources in node.get("choices", ())]
    return around + _sources(node)[1:] if node["op"] == "Switch" else around


def _leading_to(results: Iterable[int], nodes: list[dict[str, Any]]) -> set[int]:
    """The nodes that some results depend on. Those that only feed an assertion are not among them."""
    needed = set(results)
    for number in reversed(range(len(nodes))):
        if number in needed:
            needed.update(*_sources(nodes[number]), *_choosers(nodes[number]))
    return needed


def _reached_nodes(names: list[str], nodes: list[dict[str, Any]], results: Iterable[int]) -> Iterator[Node]:
    """The nodes that an input reaches. The first of `nodes` stand for the inputs."""
    reached, with_values, optional = [{word} for word in names], set(range(len(names))), set[int]()
    needed = _leading_to(results, nodes)
    for number, node in enumerate(nodes[len(names) :], len(names)):
        sources, op = _sources(node), node["op"]
        reached.append(set().union(*(reached[source] for some in sources for source in some)))
        data = tuple(at for at, some in enumerate(sources) if some & with_values)
        if data and op not in _READS_A_SHAPE:
            with_values.add(number)
        is_chosen_by_inputs = all(any(reached[source] for source in some) for some in _choosers(node))
        if not is_chosen_by_inputs or (op != "Merge" and any(some & optional for some in sources)):
            optional.add(number)
        if reached[number]:
            data = data if number in needed and op not in _DOES_NO_WORK else ()
            yield Node(node["name"], op, tuple(sorted(reached[number])), node["path"], data, number in optional)


def _shape(sizes: list[int | None] | None) -> Shape:
    return None if sizes is None else tuple(sizes)


def _input(name: str, spec: dict[str, Any], uses: tuple[Use, ...]) -> Input:
    whole, role, shape = spec.get("part") or ("", "", None)
    part = Part(whole, Role(role), _shape(shape)) if role else None
    return Input(name, spec["key"], spec["dtype"], _shape(spec["shape"]), uses, spec.get("tensor", ""), part)


def entry(name: str, signature: dict[str, Any], checks_shapes: bool) -> Entry:
    """The entry for a signature that `harness/tf/models/model_graph.py` describes."""
    specs, nodes = signature["inputs"], signature["nodes"]
    names, graph = python_names([spec["key"] for spec in specs], "input"), _Graph(nodes)
    inputs = tuple(_input(word, specs[at], graph.uses(at, 0)) for at, word in enumerate(names))
    reached = tuple(_reached_nodes(names, nodes, signature.get("results", range(len(nodes)))))
    outputs, tags = (tuple(signature.get(key, ())) for key in ("outputs", "tags"))
    return Entry(name, signature["key"], inputs, reached, outputs, tags, checks_shapes)
