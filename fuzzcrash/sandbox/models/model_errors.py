"""Why a model does not load, in one line with the next step."""

import re

from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.sandbox.models.model import Model
from fuzzcrash.sandbox.outcome import Ending, Outcome

_NO_MEMORY = r"^(ResourceExhausted|Memory)Error|OOM when|bad_alloc|[Aa]llocat\w+ (failed|memory)|Unable to allocate"
_CAUSES = (
    (
        r"Op type not registered '([^']+)'|unresolved custom op: (\w+)",
        "needs the op {}, which this TensorFlow lacks. Give its --module or --op-library, or a newer --python",
    ),
    (
        r"(Select TensorFlow op)",
        "needs {}s, which this TensorFlow's interpreter lacks. Give a --python whose tf.lite has them",
    ),
    (
        r"(NodeDef mentions attr '?\w+'?|min(?:imum)? consumer[^.]*|Didn't find op for builtin opcode [^.]*"
        r"|Unrecognized keyword arguments[^.]*)",
        "needs a newer TensorFlow ({}). Give the --python that saved it",
    ),
    (
        r"(safe_mode=False|unsafe_deserialization|`Lambda` layer)",
        "holds a Python lambda, which could do anything. If you trust it, give --unsafe-lambdas",
    ),
    (
        r"(Permission ?[Dd]enied)",
        "reads a file outside itself as it loads, or links to one ({}). If it should, give --allow-read PATH",
    ),
    (r"(it holds weights, and no model)", "is not a whole model: {}. Save that with `model.save(path)`"),
    (
        r"Could not locate (?:class|function) '([^']+)'",
        "needs the Keras object {}. Give the --module that registers it",
    ),
)


def too_large(model: Model) -> CannotRun:
    return CannotRun(f"{model.path} ({model.size >> 20:,} MB) does not fit in the memory of a child. Raise --memory.")


def of_loading(model: Model, outcome: Outcome) -> FuzzcrashError:
    if outcome.ending is Ending.OUT_OF_MEMORY or re.search(_NO_MEMORY, outcome.text):
        return too_large(model)
    if outcome.failed:
        how = "does not end" if outcome.ending is Ending.HUNG else f"dies of {outcome.signal or 'an exit'}"
        return CannotRun(f"loading {model.path} {how}. To store that, `fuzzcrash import` a script that loads it.")
    for pattern, words in _CAUSES:
        if found := re.search(pattern, outcome.text):
            return CannotRun(f"{model.path} {words.format(found[found.lastindex or 0])}.")
    return FuzzcrashError(
        f"{model.path} is not a {model.format} model that this TensorFlow reads ({outcome.text[:200]}). "
        "Save it again, or give the --python that saved it."
    )
