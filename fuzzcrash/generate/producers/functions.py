"""Guess the function that an op such as `While` or `MapDataset` takes as an argument."""

import re

from fuzzcrash.case.model import Function
from fuzzcrash.generate.producers.builder import CallBuilder
from fuzzcrash.generate.weights import WEIGHTS


def function(b: CallBuilder, name: str) -> Function:
    """A function that suits a parameter's name, more often than not."""
    key, pick = f"{b.target.name}:{name}".lower(), b.rng.choice
    body = pick(["first", "all", "all", "sum", "next", "pair", "last", "one", "dataset"])
    if re.search(r"predicate|:cond|:pred", key):
        body = pick(["true", "false", "small"])
    elif (
        re.search(r"key_func|size_func|length_func|class_func|shard_func", key)
        and b.rng.random() < WEIGHTS.function_from_name
    ):
        body = "one"
    elif re.search(r"flat_?map|interleave|window\w*:reduce_func", key) and b.rng.random() < WEIGHTS.function_from_name:
        body = "dataset"
    elif b.target.makes == "callable" and b.rng.random() < WEIGHTS.function_from_name:
        body = pick(["first", "sum"])
    if b.target.kind != "op":
        return Function(body)
    traced = [[b.dtype]] * 4 + [[b.dtype] * 2, [], ["int64"], ["int64", "variant"], ["int32", b.dtype]]
    return Function(body, tuple(pick(traced)))
