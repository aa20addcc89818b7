"""Fault: what the log of a dead child says, once its frames are named."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from fuzzcrash.enums import TextEnum
from fuzzcrash.harness.tf.gpu import fault_in

_FATAL_LINE = re.compile(r"^(?:F\d{4} .*?|[\d-]+ [\d:.]+: F )(?:\S*/)?([\w.-]+:\d+)\] ?(.*)", re.MULTILINE)
_ASSERTION = re.compile(r"([\w.-]+:\d+): .*(Assertion .* failed)")
_UNCAUGHT = re.compile(r"terminate called (?:after throwing an instance of '(.*)'|.*)(?:\n +what\(\): +(.*))?")
_HEAP = re.compile(
    r"^(?:(?:free|malloc|realloc|munmap_chunk|malloc_consolidate|_int_\w+|tcache_\w+)\(\): .*|double free or .*"
    r"|corrupted (?:size|double|top).*|Fatal glibc error: malloc.*|.*sysmalloc: Assertion.*)",
    re.MULTILINE,
)
_SIGNAL = re.compile(r"^fuzzcrash: signal", re.MULTILINE)
_CHATTER = re.compile(
    r"[IWE]\d{4} |[\d-]+ [\d:.]+: [IWE] |WARNING|fuzzcrash: |Fatal Python|  File |(Current t|T)hread|$"
    r"|fully_quantize: |INFO: Created TensorFlow Lite"
)
OF_THE_SHIM = "fuzzcrash: "
"""What each line that the shim writes begins with."""


class Speaker(Enum):
    """What wrote the last words, which are the message with which a process dies."""

    CHECK = auto()
    EXCEPTION = auto()
    HEAP = auto()
    CUDA = auto()
    OTHER = auto()


class FoundLate(TextEnum):
    """What the allocator saw at a free, in the words of the shim."""

    CANARY = "canary"
    BAD_FREE = "bad free"


class Frame(NamedTuple):
    function: str
    library: str


class Block(NamedTuple):
    """The guarded block that a fault was in or beside."""

    size: int
    offset: int
    freed: bool


@dataclass(frozen=True)
class Fault:
    words: str = ""
    """The process's own last words, without the values that differ from one call to the next."""
    source: Speaker = Speaker.OTHER
    site: str = ""
    """The file and line of a failed CHECK."""
    address: int | None = None
    """None where the processor gave none."""
    stack: int = 0
    access: str = "unknown"
    block: Block | None = None
    found_late: FoundLate | None = None
    """Set if the damage was only noticed at a free. The frames are then not those of the code at fault."""
    frames: tuple[Frame, ...] = ()
    guessed: bool = False
    """The frames come from a scan of the stack, and some may be stale."""
    python_function: str = ""
    """The generated op function that was running."""
    exit_status: int | None = None


def _condition(message: str) -> str:
    message = re.sub(r"\(::tsl::TfCheckOkDeprecationMarker\(\), (.*?)\) is OK.*", r"\1 is OK", message)
    return re.sub(r"( \([^()]* vs\. .*| status: .*|(?<= is OK) .*)", "", message).strip()[:160]


def _last_words(log: str) -> tuple[str, Speaker, str]:
    if cuda := fault_in(log):
        return cuda, Speaker.CUDA, ""
    if fatal := _FATAL_LINE.search(log) or _ASSERTION.search(log):
        return _condition(fatal[2]), Speaker.CHECK, fatal[1]
    if heap := _HEAP.search(log):
        return heap[0][:160], Speaker.HEAP, ""
    if uncaught := _UNCAUGHT.search(log):
        return (
            ": ".join(filter(None, [f"uncaught {uncaught[1] or 'exception'}", uncaught[2]]))[:160],
            Speaker.EXCEPTION,
            "",
        )
    said = [line for line in log.partition("fuzzcrash: signal")[0].splitlines() if not _CHATTER.match(line)]
    return " ".join(" ".join(said[-4:]).split())[:160], Speaker.OTHER, ""


def last_words_start(log: str) -> int:
    """Where the line of the last words begins, or else the shim's report of the signal, or else the log's end."""
    found = (pattern.search(log) for pattern in (_FATAL_LINE, _ASSERTION, _HEAP, _UNCAUGHT, _SIGNAL))
    return min((log.rfind("\n", 0, match.start()) + 1 for match in found if match), default=len(log))


def _block(said: re.Match[str]) -> Block | None:
    """The block that the shim names. A freed one counts only if it holds the address: a wild one may be near it."""
    block = Block(int(said[1]), int(said[2]), said[3] == "freed")
    return None if block.freed and not 0 <= block.offset < block.size else block


def parse(log: str) -> Fault:
    def line(pattern: str) -> re.Match[str] | None:
        return re.search(f"^fuzzcrash: {pattern}$", log, re.MULTILINE)

    signal = line(r"signal \d+ code (-?\d{1,9}) address 0x([0-9a-f]+) stack 0x([0-9a-f]+) access (\w+)")
    block = line(r"block size (\d{1,20}) offset (-?\d{1,20}) (live|freed)")
    late, exited = line("(canary|bad free)"), line(r"exit status (\d{1,3})")
    wrapper = re.search(r'File "(?:[^"\n]*\bgen_\w+\.py|<string>)", line \d+ in (\w+?)(?:_eager_fallback)?$', log, re.M)
    # Codes 1 and 2 are a page that is not there, and one that may not be touched.
    return Fault(
        *_last_words(log),
        address=int(signal[2], 16) if signal and signal[1] in ("1", "2") else None,
        stack=int(signal[3], 16) if signal else 0,
        access="write" if late and late[1] == "canary" else signal[4] if signal else "unknown",
        block=_block(block) if block else None,
        found_late=FoundLate(late[1]) if late else None,
        frames=tuple(Frame(*found) for found in re.findall(r"^fuzzcrash: in (\S+) at (.*)\+0x\w+$", log, re.MULTILINE)),
        guessed=bool(line("frames below are guessed")),
        python_function=wrapper[1] if wrapper else "",
        exit_status=int(exited[1]) if exited else None,
    )


def without_earlier_output(log: str) -> str:
    """The log with only the shim's lines before the last words. A model may have printed its inputs or variables."""
    start = last_words_start(log)
    return "".join(line for line in log[:start].splitlines(True) if line.startswith(OF_THE_SHIM)) + log[start:]
