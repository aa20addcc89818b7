"""Name the frames that the shim reports, from the symbol tables that stock wheels keep. Tables are cached."""

import contextlib
import ctypes
import functools
import hashlib
import io
import os
import re
from pathlib import Path

import numpy as np
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from numpy.typing import NDArray

from fuzzcrash.files import cache_folder, write_atomically

ELF_SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("start", "<u8"), ("size", "<u8")]
)
FUNCTION = 2
_LONGEST_NAME = 1 << 15
_OPERATOR = re.compile(r"operator ?(\(\)|\[\]|<<=?|>>=?|<=>|->\*?|[<>]=?)")
_LAMBDA = re.compile(r"::(\{lambda|\$_\d|'lambda)")
_WRAPPERS = ("std::", "absl::", "Eigen::")


def _read_table(path: str) -> NDArray[np.uint64]:
    """Three rows, sorted by the first: where each function starts, where it ends, and where its name is in the file."""
    with open(path, "rb") as file:
        elf = ELFFile(file)
        section = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
        if section is None:
            return np.zeros((3, 0), np.uint64)
        names = elf.get_section(section["sh_link"])["sh_offset"]
        symbols = np.frombuffer(section.data(), ELF_SYMBOL)
    functions = symbols[(symbols["info"] & 15 == FUNCTION) & (symbols["size"] > 0)]
    functions = functions[np.argsort(functions["start"], kind="stable")]
    return np.stack([functions["start"], functions["start"] + functions["size"], functions["name"] + np.uint64(names)])


def cache_key(path: str, *formats: int) -> str:
    """Names what is cached of a library. It changes with the file, and with the `formats` of the cached data."""
    status = os.stat(path)
    return hashlib.sha256(repr((*formats, path, status.st_size, status.st_mtime_ns)).encode()).hexdigest()[:24]


@functools.cache
def function_table(path: str) -> NDArray[np.uint64]:
    cached = cache_folder() / f"symbols-{cache_key(path)}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(cached, mmap_mode="r"))
    table, data = _read_table(path), io.BytesIO()
    np.save(data, table)
    with contextlib.suppress(OSError):
        write_atomically(cached, data.getvalue())
    return table


def demangle(symbol: bytes) -> str:
    # What follows a dot names a part of the function that the compiler moved: ".cold", ".isra.0".
    symbol = symbol.partition(b".")[0]
    with contextlib.suppress(OSError):
        convert = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        convert.restype = ctypes.c_void_p
        if symbol.startswith(b"_Z") and (address := convert(symbol, None, None, None)):
            text = ctypes.string_at(address).decode(errors="replace")
            ctypes.CDLL(None).free(ctypes.c_void_p(address))
            return text
    # The name is too long or too new for this libstdc++, but its leading parts are still easy to read.
    parts, rest = [], re.sub(r"^_ZZ*N?K?", "", symbol.decode(errors="replace").replace("_ZNSt", "_ZN3std"))
    while symbol.startswith(b"_Z") and (length := re.match(r"\d+", rest)):
        parts.append(rest[length.end() : length.end() + int(length[0])])
        rest = rest[length.end() + int(length[0]) :]
    return "::".join(parts) or symbol.decode(errors="replace")[:100]


def _without_brackets(text: str) -> list[str]:
    """What is left of the text at each depth of brackets that is still open at its end, outermost first."""
    levels = [""]
    for piece in re.split(r"([<>(){}\[\]])", text):
        if piece in ("<", "(", "{", "["):
            levels.append("")
        elif piece in (">", ")", "}", "]"):
            levels = levels[:-1] or levels
        else:
            levels[-1] += piece
    return levels


def _qualified_name(text: str) -> str:
    words = re.sub(r" (const|volatile|&+)(?=::|$| )", "", text).replace(",", " ").split()
    parts = (words or [""])[-1].lstrip("*&").split("::")
    return "::".join(part for part in parts if part and not re.match(r"\$_\d|'lambda|_FUN$|__invoke$", part))


def simplify(name: str) -> str:
    """A function's name without types, so that it is the same for every dtype. A lambda takes its function's name."""
    name = _OPERATOR.sub("operator", name.replace("(anonymous namespace)::", "").replace("_GLOBAL__N_1::", ""))
    name = name.replace("->", "")
    plain = _qualified_name(_without_brackets(name)[0])
    if plain.startswith(_WRAPPERS):
        owners = (_qualified_name(_without_brackets(name[: mark.start()])[-1]) for mark in _LAMBDA.finditer(name))
        plain = next((owner for owner in owners if owner and not owner.startswith(_WRAPPERS)), plain)
    return re.sub(r"(?<=.)(::operator)+(?=::operator$)", "", plain).removesuffix("::operator")


@functools.lru_cache(maxsize=1 << 16)
def function_at(path: str, offset: int) -> str:
    """The simplified name of the function at an offset in a library, or "" if the library does not say."""
    try:
        starts, ends, names = function_table(path)
        index = int(np.searchsorted(starts, np.uint64(offset), side="right")) - 1
        if index < 0 or offset >= ends[index]:
            return ""
        with open(path, "rb") as file:
            symbol = os.pread(file.fileno(), _LONGEST_NAME, int(names[index])).partition(b"\0")[0]
    except (OSError, ELFError, ValueError, OverflowError):
        return ""
    return simplify(demangle(symbol))


def name_frames(log: str) -> str:
    """A child's log with its frames named, and without the paths of this machine or the lines that say nothing."""

    def named(frame: re.Match[str]) -> str:
        name = function_at(frame[2], int(frame[1], 16)) if frame[2].startswith("/") else ""
        return f"fuzzcrash: in {name or '?'} at {Path(frame[2]).name or 'python'}+{frame[1]}"

    log = re.sub(r"^fuzzcrash: frame (0x[0-9a-f]+) (.*)", named, log, flags=re.MULTILINE)
    log = re.sub(r'File "/[^"\n]*/(?:site-packages|dist-packages|(?=harness/))/?', 'File "', log)
    noise = r"^(Extension modules: .*|.*failed call to cuInit.*|=== Source Location.*|.*cuda_status\.cc.*|)\n"
    return re.sub(noise, "", log, flags=re.MULTILINE)
