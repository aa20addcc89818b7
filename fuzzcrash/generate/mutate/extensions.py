"""Extensions: add what a program would do next with an accepted call, most often a broken one.

An extension takes the call's gradient, passes its result on, or puts it in a loop or a branch. An extended case runs
once and never becomes a seed, so the weights alone decide how much time these take.
"""

from collections.abc import Callable

from fuzzcrash.case import dtypes
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case, Ref, Tensor, tensor
from fuzzcrash.case.traits import Aspect, in_mode, traits
from fuzzcrash.generate.mutate import consumers, edges, splice
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed, mutate, reshape_alike
from fuzzcrash.generate.producers.builder import CallBuilder
from fuzzcrash.generate.target_state import TargetState
from fuzzcrash.generate.weights import WEIGHTS, Weighted

Extension = Callable[[Case, MutationContext], Case | None]
"""A function that extends a case. It returns None for a case that it does not suit."""
_TRIES = 3


def _builder(case: Case, ctx: MutationContext) -> CallBuilder:
    return CallBuilder(ctx.target, ctx.rng, len(case.calls))


def _has_a_result(case: Case) -> bool:
    last = case.calls[-1]
    return not last.void and last.api not in ("iterate", "as_default")


def _has_a_gradient(case: Case) -> bool:
    tensors = (value for value in case.values() if isinstance(value, Tensor))
    return any(one.dtype in dtypes.FLOATS + dtypes.COMPLEX and one.form in ("tensor", "unshaped") for one in tensors)


def _wrapped(case: Case, ctx: MutationContext, step: str, **keywords: object) -> Case | None:
    if not _has_a_result(case):
        return None
    b = _builder(case, ctx)
    result = Ref(b.first - 1) if case.main < b.first - 1 else consumers.result_of(b)
    b.call(step, self=result, **keywords)
    return case.with_calls([*case.calls, *b.calls])


def _differentiated(case: Case, ctx: MutationContext, step: str, **keywords: object) -> Case | None:
    return _wrapped(case, ctx, step, **keywords) if _has_a_gradient(case) else None


def _perhaps_differentiated(case: Case | None, ctx: MutationContext) -> Case | None:
    return (case and ctx.chance(WEIGHTS.and_its_gradient) and _differentiated(case, ctx, "gradient")) or case


def take_gradient(case: Case, ctx: MutationContext) -> Case | None:
    """Take the gradient: now and then of the second order, or with an incoming one of the wrong shape."""
    first = next((value for value in case.values() if isinstance(value, Tensor)), None)
    if first and ctx.chance(WEIGHTS.incoming_gradient):
        shape = ctx.rng.choice([first.shape, ctx.shape()])
        return _differentiated(case, ctx, "gradient", output_gradients=tensor(first.dtype, shape))
    return _perhaps_differentiated(_differentiated(case, ctx, "gradient"), ctx)


def take_jacobian(case: Case, ctx: MutationContext) -> Case | None:
    return _differentiated(case, ctx, "jacobian")


def take_forward_gradient(case: Case, ctx: MutationContext) -> Case | None:
    return _differentiated(case, ctx, "jvp")


def in_a_branch(case: Case, ctx: MutationContext) -> Case | None:
    return _perhaps_differentiated(_wrapped(case, ctx, "cond", pred=tensor("bool", [])), ctx)


def in_a_loop(case: Case, ctx: MutationContext) -> Case | None:
    settings = {"maximum_iterations": ctx.rng.choice((0, 1, 3)), "parallel_iterations": ctx.rng.choice((1, 10))}
    return _perhaps_differentiated(_wrapped(case, ctx, "loop", **settings), ctx)


def in_a_map(case: Case, ctx: MutationContext) -> Case | None:
    return _perhaps_differentiated(_wrapped(case, ctx, ctx.rng.choice(("vectorized_map", "map_fn"))), ctx)


def pass_on(case: Case, ctx: MutationContext) -> Case | None:
    if not _has_a_result(case):
        return None
    b = _builder(case, ctx)
    consumers.consume(b, case)
    return case.with_calls([*case.calls, *b.calls])


def pass_to_a_layer(case: Case, ctx: MutationContext) -> Case | None:
    if not (_has_a_result(case) and _has_a_gradient(case)):
        return None
    b = _builder(case, ctx)
    consumers.fused(b, consumers.result_of(b), consumers.first_rank(case))
    return case.with_calls([*case.calls, *b.calls])


CHEAP = Weighted[Extension](take_gradient, pass_on)
TRACING = Weighted[Extension](take_jacobian, take_forward_gradient)
"""These trace a function even in eager mode."""
IN_A_GRAPH = Weighted[Extension](*CHEAP.options, *TRACING.options, in_a_branch, in_a_loop, in_a_map, pass_to_a_layer)


def _choose(ctx: MutationContext, mode: Mode) -> Extension | None:
    target = ctx.target
    # A constructor alone runs little. What it was given is used by the methods.
    if target.relatives and ctx.chance(WEIGHTS.use_object if target.kind == "function" else WEIGHTS.operate_after):
        return splice.after
    if mode != Mode.EAGER:
        return IN_A_GRAPH.choose(ctx.rng) if ctx.chance(WEIGHTS.extend_in_a_graph) else None
    if not ctx.chance(WEIGHTS.extend_an_op if target.op else WEIGHTS.extend_python):
        return None
    return (TRACING if ctx.chance(WEIGHTS.trace_an_op if target.op else WEIGHTS.trace_python) else CHEAP).choose(
        ctx.rng
    )


def _has_extreme_shape(case: Case) -> bool:
    """Whether a tensor has a huge axis or rank. That would abort most later ops, which their own fuzzing finds."""
    return any(trait.aspect in (Aspect.LARGE_AXIS, Aspect.HIGH_RANK) for trait in traits(case))


def _case_to_extend(known: TargetState, ctx: MutationContext) -> Case:
    if ctx.chance(WEIGHTS.extend_emptied_call):
        # The first ones come from the corpus, and are the most natural.
        return reshape_alike(Seed(ctx.rng.choice(known.valid[:3])), ctx, edges.ZERO_SHAPES)
    if known.accepted_broken and ctx.chance(WEIGHTS.extend_broken_seed):
        return ctx.rng.choice(known.accepted_broken)
    return mutate(Seed(ctx.rng.choice(known.valid)), ctx)


def extended(known: TargetState, ctx: MutationContext, mode: Mode) -> Case | None:
    """An extended case, if chance makes one due. Most of the time this returns None."""
    if not known.valid or not (extension := _choose(ctx, mode)):
        return None
    for _ in range(_TRIES):
        case = _case_to_extend(known, ctx)
        if case.calls[-1].api != "predict" and (not _has_extreme_shape(case) or ctx.chance(WEIGHTS.extend_extreme)):
            return extension(in_mode(case, mode) if extension is splice.after else case, ctx)
    return None
