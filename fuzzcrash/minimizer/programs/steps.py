"""The steps that make a program smaller. A pass yields candidates, boldest first, each with a name for its step."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

from fuzzcrash.case import programs
from fuzzcrash.case.model import NESTED, Block, Call, Case, Const, Local, Seq, Statement, Tensor, Value
from fuzzcrash.compare.programs.findings import PLAINEST
from fuzzcrash.compare.programs.runner import Watched
from fuzzcrash.compare.programs.verdicts import results_of

Candidates = Iterator[tuple[Hashable, Case]]
Pass = Callable[[Case, Watched], Candidates]


def _with(case: Case, values: Mapping[Local, Value]) -> Case:
    return case.with_call(0, programs.substituted(case.calls[0], values))


def _instead_of(case: Case, number: int, statements: Iterable[Statement]) -> Case:
    new = list(statements)
    return programs.rewritten(case, lambda one: new if one.number == number else [one])


def _used(case: Case) -> list[Local]:
    """The results that a program uses, the latest first."""
    made = {one.number for one in programs.statements_of(case)}
    return list(dict.fromkeys(one for one in case.values() if isinstance(one, Local) and one.number in made))[::-1]


def _is_a_plain_mask(statement: Statement, case: Case) -> bool:
    fed = programs.inputs_of(case)
    return statement.call.api == programs.MASK and all(one.number in fed for one in programs.operands(statement.call))


def drop_outputs(case: Case, watched: Watched) -> Candidates:
    """Keep one output, let an earlier result be the only one, or drop one."""
    outputs, statements = programs.outputs_of(case), programs.body_of(case).statements
    # Eager mode gives no values beyond a call that it refuses.
    results = results_of(case, watched) + [
        Local(one.number) for one in statements if watched.error and not one.call.void
    ]
    earlier = [one for one in programs.operands(statements[-1].call) if one in results]
    siblings = [one for one in results if one.number == statements[-1].number][:1]
    for output in [*(outputs if outputs[1:] else ()), *results[len(results) // 2 :][:1], *earlier, *siblings]:
        if (output,) != outputs:
            yield output, programs.changed(case, outputs=[output])
    for at in range(len(outputs)) if outputs[2:] else ():
        yield (
            ("without", outputs[at], outputs[:at].count(outputs[at])),
            programs.changed(case, outputs=outputs[:at] + outputs[at + 1 :]),
        )


def _hidden_axes(local: Local, watched: Watched) -> list[int]:
    """The axes of a result whose sizes tracing does not know."""
    if local not in watched.open_shapes or local not in watched.first:
        return []
    rank, known = len(watched.first[local].shape), watched.open_shapes[local]
    return [axis for axis in range(rank) if not known or len(known) != rank or known[axis] is None]


def _fed(case: Case, local: Local, watched: Watched, axis: int | None = None, padding: int = 1) -> Case | None:
    """The program with a result as an input. A mask still hides its size on the `axis`, if one is given."""
    statement = next(one for one in programs.statements_of(case) if one.number == local.number)
    value = statement.call.get("initial_value") if statement.call.api == programs.VARIABLE else watched.first.get(local)
    number, inputs = programs.unused_number(case), programs.inputs_of(case)
    if not isinstance(value, Tensor) or local.part == "handle":
        return None
    if axis is None:
        return programs.changed(_with(case, {local: Local(number)}), inputs | {number: value.change(form="tensor")})
    if _is_a_plain_mask(statement, case):
        return None
    padded, mask = programs.with_rows_to_mask(value, axis, padding)
    args: list[tuple[str, Value]] = [("tensor", Local(number)), ("mask", Local(number + 1)), ("axis", Const(axis))]
    hiding = Statement(number + 2, Call(programs.MASK, tuple(args if axis else args[:2])))
    case = programs.changed(_with(case, {local: Local(hiding.number)}), inputs | {number: padded, number + 1: mask})
    return programs.changed(case, statements=[hiding, *programs.body_of(case).statements])


def feed_operands(case: Case, watched: Watched) -> Candidates:
    """Replace all operands of the last statement at once, since that is most often the one at fault."""
    for last in programs.body_of(case).statements[-1:]:
        results, smaller = [one for one in programs.operands(last.call) if one in _used(case)], case
        for local in results:
            smaller = _fed(smaller, local, watched, next(iter(_hidden_axes(local, watched)), None)) or smaller
        if results[1:] and smaller is not case:
            yield last.number, smaller


def feed_results(case: Case, watched: Watched) -> Candidates:
    """Replace a result by its value: as an input, behind a mask, or as a constant."""
    made, fed = {one.number: one for one in programs.statements_of(case)}, programs.inputs_of(case)
    for local in (one for one in _used(case) if one not in programs.outputs_of(case)):
        axes = _hidden_axes(local, watched)[:3]
        for axis, padding in [*((axis, 1) for axis in axes), (None, 0), *((axis, 0) for axis in axes[:1])]:
            if smaller := _fed(case, local, watched, axis, padding):
                yield (local, axis, padding), smaller
        depends_on_data = any(one.number in fed for one in programs.operands(made[local.number].call))
        if local in watched.first and (not depends_on_data or watched.first[local].dtype.startswith("int")):
            yield (local, "constant"), _with(case, {local: watched.first[local]})


def bypass(case: Case, watched: Watched) -> Candidates:
    """Let the users of a result have one of its operands instead."""
    made = {one.number: one.call for one in programs.statements_of(case)}
    for local in (one for one in _used(case) if one not in programs.outputs_of(case)):
        for operand in programs.operands(made[local.number])[:3]:
            own, theirs = watched.first.get(local), watched.first.get(operand)
            if (own and own.dtype) == (theirs and theirs.dtype):
                yield (local, operand), _with(case, {local: operand})


def drop_writes(case: Case, _: Watched) -> Candidates:
    used = {one.number for one in _used(case)}
    for statement in programs.statements_of(case):
        if statement.number not in used:
            yield statement.number, _instead_of(case, statement.number, [])


def spliced(case: Case, number: int, block: Block, arguments: Iterable[Value]) -> Case:
    """The program with a block's statements in place of one statement, and its result in place of that one's."""
    given = dict(zip(map(Local, block.params), arguments, strict=False))
    (block,) = programs.blocks_in(programs.substituted(Call(NESTED, (("", block),)), given))[:1]
    results = dict(enumerate(block.result.items)) if isinstance(block.result, Seq) else {}
    values = {Local(number): block.result} | {Local(number, part): value for part, value in results.items()}
    return _with(_instead_of(case, number, block.statements), values)


def _own_blocks(call: Call) -> list[Block]:
    values = [item for _, value in call.args for item in (value.items if isinstance(value, Seq) else [value])]
    return [value for value in values if isinstance(value, Block)]


def inline(case: Case, watched: Watched) -> Candidates:
    """Put a block in the place of the statement that runs it, or let the block be the whole program."""
    for statement in programs.statements_of(case):
        call, state = statement.call, statement.call.get("loop_vars")
        arguments = state.items if isinstance(state, Seq) else [value for _, value in call.args[1:]]
        for at, block in enumerate(_own_blocks(call)):
            if call.api == NESTED or block is call.get("body") or not block.params:
                yield (statement.number, at), spliced(case, statement.number, block, arguments)
            values = {param: watched.first.get(Local(param)) for param in block.params}
            if block.params and block.statements and statement in programs.body_of(case).statements:
                known = {param: value for param, value in values.items() if value}
                before = programs.body_of(case).statements[: programs.body_of(case).statements.index(statement)]
                outputs = block.result.items if isinstance(block.result, Seq) else [block.result]
                alone = programs.changed(case, programs.inputs_of(case) | known, [*before, *block.statements], outputs)
                yield (statement.number, at, "alone"), alone


def _without_state(case: Case, loop: Statement, at: int) -> Case:
    """The program in which a loop no longer carries one value, which stays what it was at the start."""
    call, state = loop.call, loop.call.get("loop_vars")
    assert isinstance(state, Seq)

    def without(value: Value) -> Value:
        if isinstance(value, Block):
            return Block(value.params[:at] + value.params[at + 1 :], value.statements, without(value.result))
        return replace(value, items=value.items[:at] + value.items[at + 1 :]) if isinstance(value, Seq) else value

    first = {Local(block.params[at]): state.items[at] for block in _own_blocks(call) if at < len(block.params)}
    shorter = programs.substituted(Call(call.api, tuple((name, without(value)) for name, value in call.args)), first)
    moved: dict[Local, Value] = {
        Local(loop.number, n): Local(loop.number, n - 1) for n in range(at + 1, len(state.items))
    }
    return _with(
        _instead_of(case, loop.number, [Statement(loop.number, shorter)]),
        moved | {Local(loop.number, at): state.items[at]},
    )


def drop_state(case: Case, _: Watched) -> Candidates:
    for loop in (one for one in programs.statements_of(case) if one.call.api == programs.LOOP):
        state, body = loop.call.get("loop_vars"), loop.call.get("body")
        if isinstance(state, Seq) and isinstance(body, Block) and state.items[1:]:
            for at, param in reversed(list(enumerate(body.params[: len(state.items)]))):
                yield param, _without_state(case, loop, at)


def drop_arguments(case: Case, _: Watched) -> Candidates:
    """Leave an argument out. Eager mode soon refuses a call that needs it."""
    for statement in programs.statements_of(case):
        call = statement.call
        for at, (name, value) in enumerate(call.args):
            if name and name != "self" and not isinstance(value, Local | Block):
                shorter = replace(statement, call=replace(call, args=call.args[:at] + call.args[at + 1 :]))
                yield (statement.number, name), _instead_of(case, statement.number, [shorter])


def plainer_ops(case: Case, _: Watched) -> Candidates:
    """Put the plainest op of its kind in the place of another, so that a fault of them all has one program."""
    for statement in (one for one in programs.statements_of(case) if one.call.api.startswith("tf.raw_ops.")):
        names = tuple(name for name, _ in statement.call.args)
        api = f"tf.raw_ops.{PLAINEST.get(names[:2])}"
        if names[:2] in PLAINEST and api != statement.call.api:
            args = tuple(("x" if name == "features" else name, value) for name, value in statement.call.args[:2])
            yield statement.number, _instead_of(case, statement.number, [replace(statement, call=Call(api, args))])


STRUCTURE: tuple[Pass, ...] = (drop_outputs, feed_operands, inline, drop_state, feed_results, bypass, drop_writes)
DETAILS: tuple[Pass, ...] = (drop_arguments, plainer_ops)
