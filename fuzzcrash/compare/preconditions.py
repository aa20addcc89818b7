"""What an API promises: which answers must be the same everywhere, and which inputs void that."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

from fuzzcrash.case.model import Call, Case, Const, Mode, Ref, Tensor, Value
from fuzzcrash.case.traits import scalars
from fuzzcrash.catalog.targets import Target

_NOT_A_FUNCTION_OF_ITS_INPUTS = re.compile(
    r"random|stateless|sampler|dropout|noise|shuffle|timestamp|\.rand|Empty$|\.empty|FakeParam|Inplace|Fractional|fractional|uid$"
    r"|Dataset|\.data\.|assert|print|Debug|Variable|variable|lookup\.|TensorArray|placeholder|Summary|summary|sample"
    r"|truncated_normal|multinomial|elastic_transform|raw_ops\.Batch$",
    re.IGNORECASE,
)
_UNIQUE_UP_TO_SIGN_OR_ORDER = re.compile(
    r"svd|eig(?!ht)|qr$|\.lu|approx_?(top|max|min)|non_?max|pinv|lstsq|solve_?ls", re.IGNORECASE
)
_UNDEFINED = re.compile(
    r"undefined|implementation.defined|not guaranteed|non-?deterministic|not deterministic|assumes"
    r"|(must|should|assumed to) be (sorted|ordered|unique)",
    re.IGNORECASE,
)
_PRECONDITION = re.compile(r"(must|ha(s|ve) to|should) be (in the|within|between|positive|symmetric|invertible)", re.I)
# Every side checks these, so a case that has an answer has met them.
_ON_SHAPES = re.compile(r"rank|axis|axes|\bdims?\b|dimension|padding|shape|length|size|stride|order", re.IGNORECASE)
_A_CHOICE = re.compile(r"(mode|method|interpolation)$")


def is_comparable(target: Target) -> bool:
    has_handle = any(param.dtypes == ("resource",) or param.ref for param in target.params)
    pure = not (target.stateful or has_handle or _NOT_A_FUNCTION_OF_ITS_INPUTS.search(target.name))
    return pure and {Mode.EAGER, Mode.GRAPH} <= set(target.modes) and not (target.op and not target.outputs)


def leeway(api: str, doc: str) -> str:
    """Why an API's answer need not be unique, in its documentation's words where it has them. "" if it must be."""
    for sentence in re.split(r"(?<=\.) ", " ".join(doc.split())):
        if _UNDEFINED.search(sentence) or (_PRECONDITION.search(sentence) and not _ON_SHAPES.search(sentence)):
            return sentence[:300]
    return "Its answer is unique only up to sign, order or ties." if _UNIQUE_UP_TO_SIGN_OR_ORDER.search(api) else ""


def is_random(ops: Iterable[str]) -> bool:
    """Whether any of these ops draws numbers. Even with one seed, each compiler draws its own."""
    return any(re.search("Random|TruncatedNormal|Multinomial|StatelessShuffle|Rng", op) for op in ops)


def inherited_leeway(ops: Iterable[str], docs: Mapping[str, str]) -> bool:
    """Whether a Python API runs an op whose own documentation leaves its result to the implementation."""
    return any(re.search("implementation.defined", docs.get(f"tf.raw_ops.{op}", "")) for op in ops)


def _numbers(value: Value) -> list[float]:
    return [item for item in scalars(value) if isinstance(item, int | float)]


def _crossed_bounds(call: Call) -> bool:
    """A minimum that is not below its maximum. Complex numbers have no order, and a result may be anything."""
    pairs = [(low, call.get(name.replace("min", "max"))) for name, low in call.args if "min" in name]
    for low, high in ((low, high) for low, high in pairs if high and Const(None) not in (low, high)):
        if not (_numbers(low) and _numbers(high)) or max(_numbers(low)) >= min(_numbers(high)):
            return True
    return False


def _unsorted(call: Call) -> bool:
    for value in (value for name, value in call.args if name.startswith("sorted_") or name in ("bins", "boundaries")):
        if isinstance(value, Ref):
            return True
        row = value.shape[-1] if isinstance(value, Tensor) and value.shape else 0
        items = (
            _numbers(value)
            if not isinstance(value, Tensor)
            else [complex(x).real for x in value.listed() if not isinstance(x, bytes)]
        )
        if any(low > high and not (row and (at + 1) % row == 0) for at, (low, high) in enumerate(pairwise(items))):
            return True
    return False


def _made_up_forward_result(call: Call) -> bool:
    """A gradient that is given its forward op's input and result may trust either, and here they do not agree."""
    names = {name for name, _ in call.args}
    return "Grad" in call.api and bool(names & {"orig_output", "output_image", "argmax", "reserve_space_1"})


def _no_such_class(call: Call) -> bool:
    """Labels count along the last axis of the scores."""
    scores, labels = call.get("predictions") or call.get("logits"), call.get("targets") or call.get("labels")
    numbers = [number for number in _numbers(labels) if isinstance(number, int)] if labels else []
    classes = scores.shape[-1] if isinstance(scores, Tensor) and scores.shape else 1
    return bool(scores) and any(not 0 <= number < classes for number in numbers)


def _no_such_mode(call: Call, doc: str) -> bool:
    """Some kernels take a mode that their documentation does not list, and then do anything."""
    modes = [value.value for name, value in call.args if isinstance(value, Const) and _A_CHOICE.search(name)]
    return any(isinstance(mode, str) and '"' in doc and mode.lower() not in doc.lower() for mode in modes)


def _declines_a_safeguard(call: Call, doc: str) -> bool:
    """The documentation warns of a problem, and names a flag against it that the call leaves off."""
    flags = re.findall(r"Set\s+(\w+)\s+to\s+`?True`?\s+to\s+avoid", doc)
    return any(call.get(flag) in (None, Const(False), Const(None)) for flag in flags)


_VOIDING: tuple[Callable[[Call], bool], ...] = (
    _crossed_bounds,
    _unsorted,
    _made_up_forward_result,
    _no_such_class,
    lambda call: call.get("sorted") == Const(False),
)
_VOIDING_BY_DOC = (_no_such_mode, _declines_a_safeguard)


def is_off_contract(call: Call, output: int, doc: str) -> bool:
    """Whether the call's own arguments make an output meaningless: it is switched off, or a precondition is broken."""
    switched_off = any(name.startswith("compute_") and value == Const(False) for name, value in call.args)
    unused = bool(output and switched_off) or (output > 2 and "reserve_space" in doc)
    return unused or any(rule(call, doc) for rule in _VOIDING_BY_DOC) or any(rule(call) for rule in _VOIDING)


def leaves_a_shape_open(case: Case) -> bool:
    """Whether the elements of a list are declared with an unknown shape, or with two. A compiler may know better."""
    declared = [_numbers(value) for call in case.calls for name, value in call.args if name == "element_shape"]
    leading = {
        size for call in case.calls for name, value in call.args if name == "leading_dims" for size in _numbers(value)
    }
    return any(min(shape, default=0) < 0 or shape != declared[0] or leading - set(shape[:1]) for shape in declared)


def promise(api: str, doc: str) -> str:
    """What the documentation says that an API does: its opening, up to its examples or arguments."""
    opening = re.split(r"\n\s*(?:Args:|Arguments:|>>>|```|For example|Example)", doc)[0]
    return " ".join(f"{' '.join(opening.split())[:600]} {leeway(api, doc)}".split())
