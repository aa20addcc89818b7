"""Durations, sizes and counts as people type them."""

import re

from fuzzcrash.errors import FuzzcrashError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d{1,9}(?:\.\d{1,9})?)"
_LEAST_MEMORY = 256 << 20


def duration(text: str) -> float:
    """Seconds, from "90s", "10m" or "1h30m". A bare number is seconds."""
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    part = rf"{_NUMBER}(ms|[smhd])"
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, spelled, re.ASCII))
    if not re.fullmatch(f"(?:{part}){{1,5}}", spelled, re.ASCII) or not seconds:
        raise FuzzcrashError(f"{text[:40]!r} is not a duration. Write one above zero, like 90s, 10m or 8h.")
    return seconds


def memory(text: str) -> int:
    """Bytes, from "512M" or "4G"."""
    found = re.fullmatch(rf"{_NUMBER}(?:([kmgt])i?)?b?", text.strip().lower(), re.ASCII)
    size = int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else 0
    if not _LEAST_MEMORY <= size < 1 << 50:
        raise FuzzcrashError(f"{text[:40]!r} is not a usable amount of memory. Write 256M or more, like 4G.")
    return size


def count(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text.replace("_", ""), re.ASCII) or not int(text.replace("_", "")):
        raise FuzzcrashError(f"{text[:40]!r} is not a count. Write a whole number above zero.")
    return int(text.replace("_", ""))


def clock(seconds: float) -> str:
    whole = max(0, round(seconds))
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"
