"""Consumers: ordinary calls that take the target's result and trust it to be well formed.

A kernel may accept a broken input and return a broken result, which crashes only the op that uses it next.
"""

import re
from collections.abc import Callable

from fuzzcrash.case.model import Case, Ref, Tensor, lift
from fuzzcrash.generate.producers.builder import CallBuilder, output

Consumer = Callable[[CallBuilder, Ref], Ref]


def _call(api: str, *more: object, **keywords: object) -> Consumer:
    return lambda b, result: b.call(api, result, *more, **keywords)


def _twice(api: str, **keywords: object) -> Consumer:
    return lambda b, result: b.call(api, result, result, **keywords)


def _joined(api: str) -> Consumer:
    return lambda b, result: b.call(api, [result, result], axis=b.rng.choice([0, -1]))


def _method(api: str) -> Consumer:
    return lambda b, result: b.call(api, self=result)


def _layer(name: str, *arguments: object) -> Consumer:
    return lambda b, result: b.call("call", result, self=b.call(f"tf.keras.layers.{name}", *arguments))


DENSE: tuple[Consumer, ...] = (
    _method("evaluate"),
    _call("tf.io.serialize_tensor"),
    _call("tf.math.reduce_sum", axis=-1),
    _call("tf.math.argmax"),
    _call("tf.transpose"),
    _call("tf.reshape", [-1]),
    _call("tf.gather", [0]),
    _call("tf.where"),
    _call("tf.nn.softmax"),
    _twice("tf.math.add"),
    _twice("tf.linalg.matmul", transpose_b=True),
    _joined("tf.concat"),
)
SPARSE: tuple[Consumer, ...] = (
    _call("tf.sparse.to_dense", validate_indices=False),
    _call("tf.sparse.reorder"),
    _call("tf.sparse.reduce_sum", axis=0),
    _call("tf.sparse.transpose"),
    _call("tf.sparse.softmax"),
    _call("tf.sparse.reshape", [-1]),
    _call("tf.sparse.fill_empty_rows", 0),
    _call("tf.io.serialize_many_sparse"),
    _twice("tf.sparse.add"),
)
RAGGED: tuple[Consumer, ...] = (
    _method("tf.RaggedTensor.to_tensor"),
    _method("tf.RaggedTensor.to_sparse"),
    _method("tf.RaggedTensor.value_rowids"),
    _call("tf.math.reduce_sum", axis=-1),
    _call("tf.gather", [0]),
    _joined("tf.concat"),
    _joined("tf.stack"),
)


def fused(b: CallBuilder, result: Ref, rank: int) -> Ref:
    """Pass the result to a layer that suits its rank. In a graph, ops are fused into kernels that no eager call has."""
    layers = [_layer("Dense", 2)] * 3 + [_layer("BatchNormalization"), _layer("LayerNormalization")]
    if 3 <= rank <= 5:
        layers += [_layer(f"Conv{rank - 2}D", 2, 1)] * 3
    return b.rng.choice(layers)(b, result)


def first_rank(case: Case) -> int:
    """The rank of the first tensor that the last call takes, which its result most often has too."""
    return next((len(value.shape) for _, value in case.calls[-1].args if isinstance(value, Tensor)), 2)


def result_of(b: CallBuilder) -> Ref:
    """What the last call before the builder's returns, or one output of an op that has several."""
    count = len(b.target.outputs)
    return Ref(b.first - 1, b.rng.choice([0, b.rng.randrange(count)]) if count > 1 else None)


def consume(b: CallBuilder, case: Case) -> None:
    """Add a consumer of the kind that the result probably needs. A wrong guess only raises."""
    result, pick, outputs = Ref(b.first - 1), b.rng.choice, b.target.outputs
    words = " ".join([*case.apis(), *(value.form for value in case.values() if isinstance(value, Tensor))])
    if len(outputs) >= 3 and outputs[0] == outputs[2] == "int64":
        pick(SPARSE)(b, b.call("tf.SparseTensor", *(output(result, part) for part in range(3))))
    elif "Ragged" in b.target.name and len(outputs) == 2:
        parts = {"values": output(result, 1), "row_splits": output(result, 0), "validate": lift(False)}
        pick(RAGGED)(b, b.call("tf.RaggedTensor.from_row_splits", **parts))
    elif not outputs and (kind := re.search("sparse|ragged", words, re.IGNORECASE)):
        pick(SPARSE if kind[0].lower() == "sparse" else RAGGED)(b, result)
    else:
        pick(DENSE)(b, result_of(b))
