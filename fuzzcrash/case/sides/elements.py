"""An element inside a tensor that is long enough to be vectorised, against the same element alone."""

from random import Random

from fuzzcrash.case.model import Case, Tensor
from fuzzcrash.case.sides.preparing import with_data_as_tensors
from fuzzcrash.case.sides.side import Included, Side


def _may_be_elementwise(valid: Case) -> bool:
    return len(valid.calls) == 1 and len({one.shape for one in valid.tensors()} - {()}) == 1


def _has_an_element_to_repeat(case: Case) -> bool:
    return any(one.shape == (1,) for one in case.tensors())


def _one_element(tensor: Tensor, rng: Random) -> Tensor:
    return tensor.change(shape=[1], values=[rng.choice(tensor.values)]) if tensor.shape else tensor


SIDE = Side(
    """long = tf.nest.flatten(run(*[tf.tile(x, [259]) if x.shape == [1] else x for x in inputs]))[0]
actual = tf.ensure_shape(long, [259])[:1]""",
    suits=_may_be_elementwise,
    takes=_has_an_element_to_repeat,
    prepare=with_data_as_tensors,
    by_values=True,
    cut=_one_element,
    converts=True,
    first_output_only=True,
    may_not_apply=True,  # A softmax of one element is not that of many.
    where="inside a long tensor",
    included=Included.ALWAYS,
    rechecks_unasked=True,
    share=0.3,
    position=11,
)
