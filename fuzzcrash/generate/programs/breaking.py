"""Make a valid program invalid in a way that tracing does not see. A compiler must refuse it, and must not crash."""

from random import Random

from fuzzcrash.case import dtypes, programs
from fuzzcrash.case.model import Call, Case, Const, Local, Statement, Tensor, Value
from fuzzcrash.generate.mutate import edges
from fuzzcrash.generate.mutate.context import DrawEdge
from fuzzcrash.generate.programs.draft import small_numbers
from fuzzcrash.generate.weights import chance


def _misshapen(value: Tensor, rng: Random) -> Tensor:
    shape = value.shape
    resized = [rng.choice([size, size, 0, 1, size + 1]) for size in shape]
    return value.change(shape=rng.choice([(), (), shape[1:], shape[:-1], (*shape, 2), (1, *shape), resized, resized]))


def _out_of_range(value: Tensor, rng: Random, draw: DrawEdge) -> Tensor:
    numbers, at = value.listed(), rng.randrange(value.size)
    numbers[at] = draw(edges.INTEGERS.choose(rng))(numbers[at], rng.randint(1, 4))
    return value.change(values=numbers)


def broken(case: Case, rng: Random, draw: DrawEdge, target: str = "") -> Case | None:
    """The program with a bad input in place of one operand, of the `target`'s call if there is one."""
    statements, known = programs.statements_of(case), dict[Local, Tensor]()
    for one in statements:
        parts = [None] if len(one.types) == 1 else range(len(one.types))
        known |= {Local(one.number, part): small_numbers(rng, *of) for part, of in zip(parts, one.types, strict=False)}
    known |= {Local(number): value for number, value in programs.inputs_of(case).items()}
    places = [
        (one, at, old)
        for one in [one for one in statements if one.call.api == target] or statements
        for at, (_, value) in enumerate(one.call.args)
        if (old := known.get(value) if isinstance(value, Local) else value) and isinstance(old, Tensor)
        if not programs.is_made_outside(one.call)
    ]
    if not places:
        return None
    (victim, at, old), number = rng.choice(places), programs.unused_number(case)
    is_a_number = old.dtype in dtypes.INTEGERS and old.size and chance(rng, 0.5)
    bad = (_out_of_range(old, rng, draw) if is_a_number else _misshapen(old, rng)).change(form="tensor")
    hiding = Call("tf.raw_ops.PlaceholderWithDefault", (("input", Local(number)), ("shape", Const(None))))
    hidden = [Statement(number + 1, hiding)] if chance(rng, 0.6) else []
    args: list[tuple[str, Value]] = list(victim.call.args)
    args[at] = args[at][0], Local(number + len(hidden))
    new = Statement(victim.number, Call(victim.call.api, tuple(args), victim.call.void))
    case = programs.rewritten(case, lambda one: [*hidden, new] if one.number == victim.number else [one])
    return programs.pruned(programs.changed(case, programs.inputs_of(case) | {number: bad}))
