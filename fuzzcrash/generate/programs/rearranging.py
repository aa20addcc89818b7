"""The moves that only move elements about. An optimizer merges such steps, or swaps them with their neighbours."""

from fuzzcrash.case.model import Value
from fuzzcrash.generate.programs import fit
from fuzzcrash.generate.programs.draft import Draft, Held, call_of


def rearrange(draft: Draft) -> bool:
    """Reshape or transpose a tensor, or give it one more axis."""
    if not (held := draft.pick(lambda one: one.value.size)):
        return False
    rng, shape = draft.rng, held.value.shape
    way = rng.randrange(5)
    if way < 2 and shape[1:]:
        return bool(draft.add(call_of("tf.transpose", held, rng.sample(range(len(shape)), len(shape)))))
    if way == 2:
        return bool(draft.add(call_of("tf.expand_dims", held, rng.choice([-1, rng.randint(0, len(shape))]))))
    sizes = rng.choice([[*shape, 1], [1, *shape], *[fit.factors(rng, held.value.size, rng.randint(1, 4))] * 3])
    return bool(draft.add(call_of("tf.reshape", held, sizes)))


def restore(draft: Draft) -> bool:
    """Give the last tensor the shape of an earlier one, so that the steps between may look as if they cancel."""
    last = draft.held[-1]
    shapes = [one.value.shape for one in draft.held if one.value.size == last.value.size and one.type != last.type]
    if not (shapes and last.value.size):
        return False
    shape = draft.rng.choice([shapes[0], draft.rng.choice(shapes)])
    if sorted(shape) == sorted(last.value.shape) and draft.chance(0.5):
        axes = sorted(draft.rng.sample(range(len(shape)), len(shape)), key=last.value.shape.__getitem__)
        places = sorted(range(len(shape)), key=shape.__getitem__)
        return bool(draft.add(call_of("tf.transpose", last, [axes[places.index(at)] for at in range(len(shape))])))
    return bool(draft.add(call_of("tf.reshape", last, list(shape))))


def join(draft: Draft) -> bool:
    """Put the results of the last call together again, if it has made several of one dtype."""
    last, rng = draft.held[-1], draft.rng
    parts = [one for one in draft.held if one.local.number == last.local.number and one.value.dtype == last.value.dtype]
    if not parts[1:]:
        return False
    items: list[Held | Value] = list(parts if draft.chance(0.7) else rng.choices(parts, k=len(parts)))
    rank = len(last.value.shape)
    if rank and draft.chance(0.65):
        return bool(draft.add(call_of("tf.concat", items, rng.randrange(-rank, rank))))
    return bool(draft.add(call_of("tf.stack", items, rng.randint(0, rank))))


def regroup(draft: Draft) -> bool:
    """Take a tensor apart along one axis, and join the parts along any."""
    if not (held := draft.pick(lambda one: one.value.size > 1 and not one.is_dynamic)):
        return False
    axis, size = draft.rng.choice([(axis, size) for axis, size in enumerate(held.value.shape) if size > 1])
    if draft.chance(0.6):
        apart = call_of("tf.unstack", held, axis=axis)
    else:
        apart = call_of("tf.split", held, draft.rng.choice([size, [1, size - 1], [size - 1, -1]]), axis)
    is_joined = bool(draft.add(apart)) and join(draft)
    if is_joined and draft.chance(0.5):
        restore(draft)
    return is_joined
