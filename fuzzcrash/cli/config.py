"""`fuzzcrash.toml`: defaults for the flags. Each key is a flag's name, and its value is read as that flag's is."""

import argparse
import difflib
import os
import stat
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fuzzcrash.errors import FuzzcrashError

FILE = Path("fuzzcrash.toml")
FORMAT = 1
LARGEST_FILE = 64 << 10
_PATHS = ("out", "corpus", "op-library", "python", "model", "example", "allow-read")
_COMMA_LISTS = ("mode", "compare")
_NUMBERS = ("calls", "jobs", "seed", "time", "timeout", "until-plateau")
# Words that people may try as a key, each with the key that an error then suggests.
_OTHER_WORDS = {
    "patterns": "targets",
    "exclusions": "exclude",
    "comparisons": "compare",
    "sides": "compare",
    "lanes": "jobs",
}


def _read(path: Path) -> dict[str, Any]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise FuzzcrashError(f"{path} is not a regular file. Give another --config.")
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise FuzzcrashError(f"{path} is larger than {LARGEST_FILE >> 10} KB. Use patterns for long lists.")
        return tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise FuzzcrashError(f"cannot read {path}: {error.strerror}. Give another --config.") from None
    except UnicodeError:
        raise FuzzcrashError(f"{path} is not UTF-8 text. Save it as that.") from None
    except RecursionError:
        raise FuzzcrashError(f"{path} is nested too deeply. A value is a text, a number or a list.") from None
    except ValueError as error:
        raise FuzzcrashError(
            f'{path} is not valid TOML: {str(error)[:200]}. Put texts such as "10m" in quotes.'
        ) from None


def _texts(key: str, value: object, many: bool) -> list[str]:
    items = value if many and isinstance(value, list) else [value]
    for item in items:
        if not (isinstance(item, str) or (key in _NUMBERS and type(item) in (int, float))):
            raise ValueError(
                f"it takes {'a list of texts' if many else 'a number or a text' if key in _NUMBERS else 'a text'}"
            )
        if not str(item).strip() or "\0" in str(item):
            raise ValueError("it is empty, or holds a NUL")
    return list(map(str, items))


def _located(key: str, text: str, folder: Path) -> str:
    """A value with any relative path resolved against the file's folder. A bare interpreter name is left to PATH."""
    if key == "compare" and text.startswith("python:"):
        return f"python:{_located('python', text.partition(':')[2], folder)}"
    if key in ("tensorflow", "baseline") and ("/" in text or text.endswith(".whl")):
        return _located("out", text, folder)
    if key not in _PATHS or (key == "python" and "/" not in text):
        return text
    return os.path.join(folder if folder != Path() else "", os.path.expanduser(text))


def _value(key: str, value: object, action: argparse.Action, folder: Path) -> Any:
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError("it takes true or false")
        return value
    many = isinstance(action.default, list) and key not in _COMMA_LISTS
    texts = [_located(key, text, folder) for text in _texts(key, value, many or key in _COMMA_LISTS)]
    if many or not texts:
        return texts or action.default
    parsed = action.type(",".join(texts)) if callable(action.type) else texts[0]
    if action.choices and parsed not in action.choices:
        raise ValueError(f"it is one of {', '.join(action.choices)}")
    return parsed


def load(path: Path, actions: Mapping[str, argparse.Action]) -> dict[str, Any]:
    """The file's values, under the names that the parsed command line uses. `actions` holds the flag of each key."""
    data, values = _read(path), {}
    version = data.pop("format", FORMAT)
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise FuzzcrashError(
            f"{path} is not in format {FORMAT}, the newest that this release reads. Upgrade fuzzcrash."
        )
    for key, value in data.items():
        if key not in actions:
            words = {**_OTHER_WORDS, **{name: name for name in actions}}
            close = difflib.get_close_matches(key[:60].lower().replace("_", "-"), words, 1, 0.6)
            hint = f"Did you mean {words[close[0]]}?" if close else f"The keys are {', '.join(actions)}."
            hint = "The keys stand at the top, in no [table]." if isinstance(value, dict) else hint
            raise FuzzcrashError(f"{path} has an unknown key {key[:60]!r}. {hint}")
        try:
            values[actions[key].dest] = _value(key, value, actions[key], path.parent)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise FuzzcrashError(f"{key} in {path} is wrong: {str(error).rstrip('.')}.") from None
    return values
