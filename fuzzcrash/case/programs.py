"""Take a program apart, and put one together.

A *program* is a case whose only call holds a block and the tensors that are fed to it. Those are its *inputs*. A tensor
inside the block is a *constant*, which a compiler may fold. The items of the block's result are its *outputs*.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from fuzzcrash.case.config import RunConfig
from fuzzcrash.case.model import (
    GRADIENT_OF,
    NESTED,
    PROGRAM,
    Block,
    Call,
    Case,
    Local,
    Ref,
    Seq,
    Statement,
    Tensor,
    Value,
    tensor,
    walk,
)
from fuzzcrash.case.traits import STATEFUL_OBJECT

VARIABLE, MASK, SHAPE, LOOP = "tf.Variable", "tf.boolean_mask", "tf.TensorShape", "tf.while_loop"
"""Programs treat these apart. A mask is the plainest way to a size that depends on data."""
Values = Mapping[Local, Tensor]
"""What the parameters and the results of a program have held in one run."""
_IN_A_MASKED_ROW = 7
_CONFIG = RunConfig(onednn=True)


def program(
    inputs: Mapping[int, Tensor], statements: Iterable[Statement], outputs: Iterable[Value], side: str = ""
) -> Case:
    body = Block(tuple(inputs), tuple(statements), Seq(tuple(outputs)))
    return Case((Call(PROGRAM, (("body", body), ("inputs", Seq(tuple(inputs.values()))))),), _CONFIG, side=side)


def body_of(case: Case) -> Block:
    body = case.calls[0].args[0][1]
    assert isinstance(body, Block)
    return body


def inputs_of(case: Case) -> dict[int, Tensor]:
    fed = [one for one in walk(case.calls[0].args[1][1]) if isinstance(one, Tensor)]
    return dict(zip(body_of(case).params, fed, strict=True))


def outputs_of(case: Case) -> tuple[Value, ...]:
    result = body_of(case).result
    return result.items if isinstance(result, Seq) else (result,)


def changed(
    case: Case,
    inputs: Mapping[int, Tensor] | None = None,
    statements: Iterable[Statement] | None = None,
    outputs: Iterable[Value] | None = None,
) -> Case:
    """The program with some of its parts replaced."""
    inputs = inputs_of(case) if inputs is None else inputs
    statements = body_of(case).statements if statements is None else statements
    return case.with_calls(program(inputs, statements, outputs_of(case) if outputs is None else outputs).calls)


def blocks_in(call: Call) -> list[Block]:
    """The blocks among a call's arguments, with those inside them."""
    return [part for _, value in call.args for part in walk(value) if isinstance(part, Block)]


def statements_of(case: Case) -> list[Statement]:
    """The statements of all its blocks, outermost first."""
    return [one for block in blocks_in(case.calls[0]) for one in block.statements]


def names_in(call: Call) -> set[int]:
    """The parameters and the results that the blocks of a call define."""
    return {name for block in blocks_in(call) for name in (*block.params, *(one.number for one in block.statements))}


def operands(call: Call) -> list[Local]:
    """What a call uses that is defined outside it."""
    used = dict.fromkeys(part for _, value in call.args for part in walk(value) if isinstance(part, Local))
    own = names_in(call)
    return [one for one in used if one.number not in own]


def unused_number(case: Case) -> int:
    """The first number beyond all names of a program."""
    return max(names_in(case.calls[0]), default=-1) + 1


def substituted(call: Call, values: Mapping[Local, Value]) -> Call:
    return call.map(lambda value: values.get(value, value) if isinstance(value, Local) else value)


def rewritten(case: Case, change: Callable[[Statement], Iterable[Statement]]) -> Case:
    """The program with each statement, in any block, replaced by those that `change` gives for it."""

    def visit(value: Value) -> Value:
        if isinstance(value, Block):
            return replace(value, statements=tuple(new for old in value.statements for new in change(old)))
        return value

    return case.map(visit)


def is_made_outside(call: Call) -> bool:
    """Whether a call makes a variable or a layer, which a program does once, before it is traced."""
    return bool(STATEFUL_OBJECT.match(call.api)) and not operands(call)


def writes(call: Call) -> bool:
    """Whether a call, or one in its blocks, may change a variable."""
    calls = [call, *(one.call for block in blocks_in(call) for one in block.statements)]
    return any(one.void or one.api.startswith((f"{VARIABLE}.assign", f"{VARIABLE}.scatter")) for one in calls)


def _live(block: Block, variables: set[int]) -> Block:
    needed, kept = {one.number for one in walk(block.result) if isinstance(one, Local)}, []
    for statement in reversed(block.statements):
        used = {one.number for one in operands(statement.call)}
        if statement.number in needed or (used & variables and writes(statement.call)):
            kept.append(statement)
            needed |= used
    return replace(block, statements=tuple(reversed(kept)))


def pruned(case: Case, keeps_inputs: bool = False) -> Case:
    """The program without the statements and the inputs on which no output depends."""

    def without_dead_code(variables: set[int]) -> Case:
        return case.map(lambda value: _live(value, variables) if isinstance(value, Block) else value)

    live = without_dead_code(set())
    if variables := {one.number for one in statements_of(live) if one.call.api == VARIABLE}:
        live = without_dead_code(variables)
    if keeps_inputs:
        return live
    used = {one.number for one in live.values() if isinstance(one, Local)}
    return changed(live, inputs={number: value for number, value in inputs_of(live).items() if number in used})


def renamed(block: Block, numbers: Iterator[int]) -> Block:
    """The block with these numbers for the names that it defines, in the order in which a reader meets them."""
    new: dict[int, int] = {}

    def define(inner: Block) -> None:
        new.update({param: next(numbers) for param in inner.params})
        for statement in inner.statements:
            for nested in (one for one in blocks_in(statement.call) if one.params or one.statements):
                if (nested.params or [nested.statements[0].number])[0] not in new:
                    define(nested)
            new[statement.number] = next(numbers)

    def visit(value: Value) -> Value:
        if isinstance(value, Block):
            statements = tuple(replace(one, number=new[one.number]) for one in value.statements)
            return Block(tuple(new[param] for param in value.params), statements, value.result)
        return Local(new.get(value.number, value.number), value.part) if isinstance(value, Local) else value

    define(block)
    return blocks_in(Call(NESTED, (("", block),)).map(visit))[0]


def numbered(case: Case, first: int = 0) -> Case:
    """The program with its names counted up from `first`."""
    return case.with_call(0, case.calls[0].put("body", renamed(body_of(case), itertools.count(first))))


def merged(cases: Sequence[Case]) -> Case:
    """One program that does all that these do."""
    whole = cases[0]
    for case in cases[1:]:
        more = numbered(case, unused_number(whole))
        statements = body_of(whole).statements + body_of(more).statements
        whole = changed(whole, inputs_of(whole) | inputs_of(more), statements, outputs_of(whole) + outputs_of(more))
    return whole


def with_rows_to_mask(value: Tensor, axis: int, rows: int) -> tuple[Tensor, Tensor]:
    """A tensor that is longer by some rows on one axis, and the mask that takes those away again."""
    size, items = value.shape[axis], value.listed()
    row = math.prod(value.shape[axis + 1 :])
    chunks = (items[start : start + size * row] for start in range(0, len(items), size * row or 1))
    padded = [item for chunk in chunks for item in (*chunk, *[_IN_A_MASKED_ROW] * (rows * row))]
    shape = (*value.shape[:axis], size + rows, *value.shape[axis + 1 :])
    return tensor(value.dtype, shape, padded), tensor("bool", [size + rows], [at < size for at in range(size + rows)])


def as_plain_calls(case: Case, constants: str = "numpy") -> Case | None:
    """A program that has no inner block as a plain case, which returns what its last call does.

    `constants` is the form that those get. A plain case feeds each tensor, and an array stays a constant.
    """
    statements, inputs = body_of(case).statements, inputs_of(case)
    if not statements or any(blocks_in(one.call) or one.call.api in (NESTED, GRADIENT_OF) for one in statements):
        return None
    positions = {one.number: position for position, one in enumerate(statements)}

    def visit(value: Value) -> Value:
        if isinstance(value, Local):
            return inputs[value.number] if value.number in inputs else Ref(positions[value.number], value.part)
        return replace(value, form=constants) if isinstance(value, Tensor) and value.form == "tensor" else value

    return case.with_calls(one.call.map(visit) for one in statements)
