"""What a failed CHECK has tested, apart from the words that each release's macros put around that."""

import re

# The end of a message often holds values, or is reworded from one version to the next.
_TELLING_PART = 40
_MACRO = re.compile(r"(Check failed|Non-OK-status): ")
# The ways in which a macro, or the code itself, asks whether a status is OK.
_STATUS_TESTS = (
    r"\(?[\w:]*TfCheckOkDeprecationMarker\(\),(?P<tested>.*?)\)?",
    r"[\w:]*(?:Status::OK|OkStatus)\(\)==\(?(?P<tested>.*?)\)?",
    r"(?P<tested>.*)\.ok\(\)",
)
_MIRRORED = {"<": ">", "<=": ">=", "==": "==", "!=": "!="}
_COMPARISON = re.compile(r"(\S+) (<=?|[=!]=) (\S+)")


def _expression(text: str) -> str:
    """The C++ that a text starts with. It ends where a word or a bracket follows an operand, with no operator."""
    depth = 0
    for at, character in enumerate(text):
        depth += (character in "([") - (character in ")]")
        if not depth and re.match(r"[\w)\]] +[\w(]|\)[A-Z]", text[at : at + _TELLING_PART]):
            return text[: at + 1]
    return text


def tested(message: str) -> str:
    """The expression of a CHECK, in one spelling for all releases. Any other fatal message stays as it is."""
    if not (macro := _MACRO.match(message)):
        return message
    expression = _expression(message[macro.end() :])
    if expression in ("false", "0"):
        return message  # Such a CHECK tests nothing, so only its message tells it from another.
    if sides := _COMPARISON.fullmatch(expression):
        forms = [expression, f"{sides[3]} {_MIRRORED[sides[2]]} {sides[1]}"]
        # An equality may be written either way round, and "<" is written as ">".
        is_a_status = re.search(r"(Status::OK|OkStatus)\(\)$", sides[1])
        expression = expression if is_a_status else min(forms) if sides[2] in ("==", "!=") else forms[1]
    expression = expression.replace(" ", "")
    found = next(filter(None, (re.fullmatch(form, expression) for form in _STATUS_TESTS)), None)
    # One release puts brackets around the expression, and a long message is cut before they close.
    return (found["tested"] if found else expression).strip("()")


def is_one_check(one: str, other: str) -> bool:
    """Whether two fatal messages, perhaps of two releases, come from the same test."""
    return tested(one)[:_TELLING_PART] == tested(other)[:_TELLING_PART]
