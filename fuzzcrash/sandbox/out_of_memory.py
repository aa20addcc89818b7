"""Tell from its log whether a process died because memory ran out."""

import re

# No machine has this much memory, so a refusal of more is not the doing of our own cap.
_IMPOSSIBLE_ALLOCATION = 1 << 42
_OUT_OF_MEMORY = re.compile(
    r"std::bad_alloc|OOM when allocating|out of memory|Cannot allocate memory|cannot allocate memory|Allocation failed"
    r"|creation via pthread_create\(\) failed|Unable to allocate section memory"
)
_ABOUT_A_BLOCK = re.compile(r"alloc|null|buf|initialized|resource.exhausted", re.IGNORECASE)
_NULL_PAGES_END = 1 << 16
_FATAL_LINE = re.compile(r"^(?:F\d{4} |[\d-]+ [\d:.]+: F |terminate called|LLVM ERROR)", re.MULTILINE)
_SIGNAL_LINE = re.compile(r"^fuzzcrash: signal \d+ code (-?\d+) address 0x([0-9a-f]+)", re.MULTILINE)
_DAMAGED_HEAP = re.compile(r"^(fuzzcrash: (block size|canary|bad free)|\w+\(\): |double free|corrupted )", re.MULTILINE)


def _last_words(log: str) -> str:
    """What a process said as it aborted. Its earlier lines may say anything."""
    said = re.split(r"^(?:fuzzcrash: signal|Fatal Python error)", log, maxsplit=1, flags=re.MULTILINE)[0].rstrip()
    fatal = _FATAL_LINE.search(said)
    return said[fatal.start() :] if fatal else said.rpartition("\n")[2]


def _refusals(log: str) -> list[int]:
    """The sizes of the allocations that the shim saw fail during the last case."""
    tensors = map(int, re.findall(r"^fuzzcrash: refused (\d+)", log, re.MULTILINE))
    others = map(int, re.findall(r"^fuzzcrash: out of memory for (\d+)", log, re.MULTILINE))
    # A failed malloc becomes bad_alloc at any size. An impossible size must still not excuse every wild address.
    return [size for size in tensors if size < _IMPOSSIBLE_ALLOCATION] + [
        size if size < _IMPOSSIBLE_ALLOCATION else 0 for size in others
    ]


def largest_refusal(log: str) -> int:
    """The size of the largest allocation that the shim saw fail during the last case, or 0."""
    sizes = re.findall(r"^fuzzcrash: (?:refused|out of memory for) (\d{1,20})$", log, re.MULTILINE)
    return max(map(int, sizes), default=0)


def refused_an_address(log: str) -> bool:
    """Whether the shim saw that the number of elements of a refused allocation was an address in the process."""
    return bool(re.search(r"^fuzzcrash: that size is \d+ times an address$", log, re.MULTILINE))


def died_of_a_refusal(name: str | None, log: str) -> bool:
    """Whether a failed allocation explains the signal of this name."""
    refused = _refusals(log)
    if _DAMAGED_HEAP.search(log):
        return False
    if name == "SIGABRT":
        words = _last_words(log)
        is_another_check = "Check failed" in words and not _ABOUT_A_BLOCK.search(words)
        return bool(_OUT_OF_MEMORY.search(words) or (refused and not is_another_check))
    if name not in ("SIGSEGV", "SIGBUS"):
        return False
    if not (fault := _SIGNAL_LINE.search(log)):
        return "OOM when allocating" in log  # Without the shim there is no address, and TensorFlow's word must do.
    # A refused allocation leaves a null pointer, so the fault lies no further from zero than the block was long.
    return fault[1] in ("1", "2") and any(int(fault[2], 16) < size + _NULL_PAGES_END for size in refused)


def died_for_want_of_memory(name: str | None, log: str) -> bool:
    """Whether more memory would have saved a process. None would if it has taken an address for a size."""
    return name == "SIGKILL" or (died_of_a_refusal(name, log) and not refused_an_address(log))
