"""Keep paths, URLs and host names out of cases. This is a second guard beside the sandbox."""

import re

from fuzzcrash.case.model import Case, Const, Dict, Tensor

_HOST = re.compile(rb"localhost|\[?::|\d+\.\d+\.\d+\.\d+|[\w.-]+:\d+\Z|([a-z0-9-]+\.)+[a-z]{2,}(\Z|[:/])")


def is_harmless(text: bytes | str) -> bool:
    """Whether a string is not a URL, a host name, an absolute path, or a path with ".." in it."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return not (data.startswith((b"/", b"~")) or b".." in data or b"://" in data or _HOST.match(data))


def defuse(data: bytes) -> bytes:
    """The data, with underscores for the characters that would make it a path, a URL or a host name."""
    return data if is_harmless(data) else re.sub(rb"[./:~]|^l", b"_", data)


def strings_are_harmless(case: Case) -> bool:
    scalars = [part.value for part in case.values() if isinstance(part, Const)]
    scalars += [item for part in case.values() if isinstance(part, Tensor) for item in part.values]
    scalars += [key for part in case.values() if isinstance(part, Dict) for key in part.keys]
    return all(is_harmless(scalar) for scalar in scalars if isinstance(scalar, str | bytes))
