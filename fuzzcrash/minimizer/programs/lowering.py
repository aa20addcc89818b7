"""Replace a call of the Python API by the raw ops that it is traced to.

Many functions lead to one op, and one function may hold many ops of which only one is at fault.
"""

import itertools

from fuzzcrash.case import programs
from fuzzcrash.case.model import GRADIENT_OF, Block, Case, Local, Seq, Statement, Value
from fuzzcrash.compare.programs.runner import ProgramRunner, Watched
from fuzzcrash.minimizer.programs import steps


def can_be_lowered(statement: Statement) -> bool:
    """A mask stays whole, because its several ops together say only that a size depends on data."""
    call = statement.call
    if call.api in (GRADIENT_OF, "call"):
        return True
    is_kept = call.api.startswith(("tf.raw_ops.", "tf.TensorArray")) or call.api in (programs.MASK, programs.SHAPE)
    return not (is_kept or call.get("self") or programs.blocks_in(call) or programs.is_made_outside(call))


def _with_the_same_variables(block: Block, variables: list[Statement]) -> Block:
    """The block with the program's own variables in place of the copies that tracing has shown."""
    own = {one.call: one.number for one in variables}
    copies = {one.number: own[one.call] for one in block.statements if one.call in own}
    handles: dict[Local, Value] = {Local(copy, "handle"): Local(number, "handle") for copy, number in copies.items()}
    kept = [one for one in block.statements if one.number not in copies]
    return Block(
        block.params,
        tuple(Statement(one.number, programs.substituted(one.call, handles)) for one in kept),
        block.result,
    )


def lowered(case: Case, number: int, watched: Watched, runner: ProgramRunner) -> Case | None:
    """The program with one statement lowered, or None if that cannot be done."""
    made = {one.number: one for one in programs.statements_of(case)}
    results = [one for one in watched.first if one.number == number]
    if not (results and number in made):
        return None
    operands = programs.operands(made[number].call)
    objects = [
        made[one.number] for one in operands if one.number in made and programs.is_made_outside(made[one.number].call)
    ]
    tensors = [one for one in operands if one in watched.first]
    if len(objects) + len(tensors) < len(operands):
        return None
    params = dict(zip(tensors, itertools.count(programs.unused_number(case))))
    call = programs.substituted(made[number].call, {one: Local(param) for one, param in params.items()})
    inputs = {param: watched.first[one] for one, param in params.items()}
    results.sort(key=lambda one: one.part or 0)
    shapes = {Local(param): watched.open_shapes[one] for one, param in params.items() if one in watched.open_shapes}
    if not (ops := runner.lowered(programs.program(inputs, [*objects, Statement(number, call)], results), shapes)):
        return None
    ops = programs.numbered(programs.pruned(ops, keeps_inputs=True), programs.unused_number(case))
    block = _with_the_same_variables(programs.body_of(ops), objects)
    if results[0].part is None and isinstance(block.result, Seq):
        block = Block(block.params, block.statements, block.result.items[0])
    captured = list(programs.inputs_of(ops).values())[len(tensors) :]
    return steps.spliced(case, number, block, [*tensors, *captured])
