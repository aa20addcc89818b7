"""Splicing: run several operations on one handle or object, so that each meets the state that the last one left.

A target's *relatives* are the other operations on the same kind of handle. `TensorListPushBack` is a relative of
`TensorListStack`, for example. One of them is put before the target's call, or after it.
"""

import re
from dataclasses import replace

from fuzzcrash.case.model import Call, Case, Ref, Tensor, Value, insert_calls
from fuzzcrash.catalog.targets import Target
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_value import any_break
from fuzzcrash.generate.producers.builder import CallBuilder
from fuzzcrash.generate.valid.guess import arguments
from fuzzcrash.generate.weights import WEIGHTS

_RETURNS_A_COPY = re.compile(
    r"\.Dataset\.|TensorArray\.(write|scatter|split|unstack|identity)$|\.(with_\w+|merge_dims)$"
)
"""The methods that return the changed object, and leave the one that they were called on."""


_MAY_WAIT = re.compile(r"dequeue|take(_|Many|Grad)|MutexLock", re.IGNORECASE)


def _relative(ctx: MutationContext) -> Target:
    """Choose a relative of the target. One that may wait on an empty queue costs a child, so it is seldom chosen."""
    quick = [one for one in ctx.target.relatives if not _MAY_WAIT.search(one.name)]
    return ctx.rng.choice(quick if quick and not ctx.chance(WEIGHTS.splice_any_operation) else ctx.target.relatives)


def _keyword(target: Target) -> str:
    """The keyword under which the target takes its handle or object."""
    return target.handle.name if target.handle else "self"


def _successor(target: Target, position: int) -> Ref | None:
    """The handle that a call returns in place of the one that it took, as those of a TensorList do."""
    if target.op:
        return Ref(position, 0 if len(target.outputs) > 1 else None) if target.outputs[:1] == ("variant",) else None
    return Ref(position) if _RETURNS_A_COPY.search(target.name) else None


def _builder(case: Case, relative: Target, ctx: MutationContext, first: int) -> CallBuilder:
    """A builder whose data has the dtype and shape of the case's tensor of highest rank, or of one row of it."""
    b = CallBuilder(relative, ctx.rng, first)
    tensors = case.tensors()
    if tensors and ctx.chance(WEIGHTS.parameter_like_the_case):
        like = max(tensors, key=lambda one: len(one.shape))
        b.dtype, b.rank = like.dtype, min(max(len(like.shape) - ctx.rng.choice((0, 1, 1)), 0), 6)
        b.size = min(max(like.shape[-1], 1), 8) if like.shape else b.size
    return b


def _operate(b: CallBuilder, handle: Value, ctx: MutationContext) -> int:
    """Add a call of the builder's target on a handle, and return its position."""
    target, keyword = b.target, _keyword(b.target)
    args = arguments([param for param in target.params if param.name != keyword], b)
    if args and ctx.chance(WEIGHTS.break_spliced_call):
        at = ctx.rng.randrange(len(args))
        ctx.param = target.param(args[at][0])
        args[at] = args[at][0], any_break(args[at][1], ctx)
    b.calls.append(Call(target.name, ((keyword, handle), *args), void=bool(target.op) and not target.outputs))
    return b.first + len(b.calls) - 1


def _with_a_shared_handle(case: Case, keyword: str) -> Case:
    """The case with its variable made by a call of its own, so that two calls can use the same one.

    A tensor in the form "handle" would make a new variable at each use.
    """
    main, held = case.main, case.calls[case.main].get(keyword)
    if not (isinstance(held, Tensor) and held.form == "handle"):
        return case
    case = insert_calls(case, main, [Call("tf.Variable", (("", replace(held, form="tensor")),))])
    return case.with_call(main + 1, case.calls[main + 1].put(keyword, Ref(main, "handle")))


def before(case: Case, ctx: MutationContext) -> Case | None:
    """The case with a relative's call before the target's. None if the target takes no handle, or has no relatives."""
    keyword = _keyword(ctx.target)
    case = _with_a_shared_handle(case, keyword)
    main, handle = case.main, case.calls[case.main].get(keyword)
    if not (ctx.target.relatives and isinstance(handle, Ref)):
        return None
    b = _builder(case, _relative(ctx), ctx, main)
    successor = _successor(b.target, _operate(b, handle, ctx))
    case, main = insert_calls(case, main, b.calls), main + len(b.calls)
    return case.with_call(main, case.calls[main].put(keyword, successor)) if successor else case


def after(case: Case, ctx: MutationContext) -> Case | None:
    """The case with one or two calls of relatives after the target's, on the handle that it took or made."""
    if not ctx.target.relatives:
        return None
    keyword, iterated = _keyword(ctx.target), case.calls[-1].api == "iterate"
    case = _with_a_shared_handle(case.with_calls(case.calls[: case.main + 1]), keyword)
    handle = _successor(ctx.target, case.main) or case.calls[case.main].get(keyword) or Ref(case.main)
    for _ in range(ctx.rng.choice((1, 1, 2))):
        b = _builder(case, _relative(ctx), ctx, len(case.calls))
        handle = _successor(b.target, _operate(b, handle, ctx)) or handle
        case = case.with_calls([*case.calls, *b.calls])
    return case.with_calls([*case.calls, Call("iterate", (("self", handle),))]) if iterated else case
