"""Tell a compiler's internal error from its refusal of what it does not support."""

import re

INTERNAL = r"^InternalError|RET_CHECK|INTERNAL:|failed to verify|does not dominate this use"
"""Matches the error of a compiler that has broken one of its own rules."""
LIMIT = (
    r"(?i)not (yet |currently )?(supported|implemented)|unsupported|unimplemented|only support|does(n't| not) support"
    r"|'tfl\.\w+' op failed to verify"  # This is how the converter says which ranks and dtypes a LiteRT op takes.
)
"""Matches an error that states a limit, whatever its class."""
_SITE = re.compile(r"RET_CHECK failure \((?:\S*/)?(\S+:\d+)\)")
_NOISE = re.compile(
    r"\{\{.*?\}\}|\[\[.*?\]\]|\[Op:.*?\]|^\w+Error: |INTERNAL: |<stack traces.*?>|during context \[.*?\]: "
)
_IN_MLIR = re.compile(r":\d+:\d+: error: (.*)")
_WORDS_OF_A_GIST, _LONGEST_MESSAGE = 8, 200


def is_internal(error: str) -> bool:
    return bool(re.search(INTERNAL, error)) and not re.search(LIMIT, error)


def message(error: str) -> str:
    """An error in one line, without its location and the names of its function and its nodes."""
    if located := _IN_MLIR.search(error):
        error = located[1]
    return " ".join(
        _NOISE.sub("", re.split("Stack trace for op|Suspected Python|tf2xla conversion", error)[0]).split()
    )[:_LONGEST_MESSAGE]


def gist(error: str) -> str:
    """What is the same in each error of one cause: the place of its check, or else its first plain words."""
    if found := _SITE.search(error):
        return found[1]
    words = [word for word in message(error).split() if re.fullmatch(r"[A-Za-z-]+[:,.;]?|'\w+\.\w+'", word)]
    # What follows a colon is most often a shape or an instruction.
    ends = [at + 1 for at, word in enumerate(words) if at > 1 and word.endswith(":")]
    return " ".join(words[: min([*ends, _WORDS_OF_A_GIST])])
