"""Index the basic blocks of kernels, shape functions and what they call, from a library's own symbol table."""

import contextlib
import hashlib
import io
import mmap
import re
import zipfile
from array import array
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from elftools.elf.elffile import ELFFile
from iced_x86 import Code, Decoder, FlowControl, Instruction, Mnemonic
from numpy.typing import NDArray

from fuzzcrash.files import cache_folder, write_atomically
from fuzzcrash.native.symbols import function_table
from fuzzcrash.sandbox.runtime import TENSORFLOW, Roots

_FORMAT = 3
# The mangled names of general libraries: the C++ standard library, Abseil, Eigen and so on.
_GENERAL = re.compile(
    rb"_ZZ*N?K?(S[tsaiod]|9__gnu_cxx|4absl|5Eigen|6google|4llvm|4mlir|3xla|4dnnl|\d+grpc|15stream_executor|3cub|8gemmlowp)"
)
# A kernel's own lambda, which `std::function` files under the standard library's name.
_LAMBDA = re.compile(rb"_ZNSt17_Function_handlerI[^Z]*Z(?!Z*N?K?(5Eigen|St)).*9_M_invoke")
_RELOCATION = np.dtype([("slot", "<u8"), ("kind", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_COMPARES = {
    getattr(Code, f"CMP_{form}") for form in "RM32_IMM8 RM32_IMM32 EAX_IMM32 RM64_IMM8 RM64_IMM32 RAX_IMM32".split()
}
_ALL_COMPARES = {code for name, code in vars(Code).items() if name.startswith("CMP_")}
_PADDING = (Mnemonic.NOP, Mnemonic.INT3)


class Unindexable(Exception):
    """A library's blocks cannot be indexed. The message says why, and is shown after the library's name."""


class Blocks(NamedTuple):
    offsets: NDArray[np.uint32]
    """Where each block starts, in order."""
    kernels: NDArray[np.int64]
    """For each function that is a kernel's entry, its first block and the one after its last."""
    forks: NDArray[np.int64]
    """For each comparison with a constant, the two blocks that can follow, and the constant."""
    functions: NDArray[np.int64]
    """For each function, its first block and the one after its last."""
    comparisons: NDArray[np.int64]
    """For each comparison of integers that decides a branch, the two blocks that can follow, and where it is."""
    imports: NDArray[np.uint8]
    """The names of the functions that it calls in other libraries, one on each line."""


class _Library:
    def __init__(self, path: str, data: mmap.mmap, elf: ELFFile) -> None:
        starts, ends, names = (row.tolist() for row in function_table(path))
        self._data = data
        self._segments = [s.header for s in elf.iter_segments("PT_LOAD") if s["p_flags"] & 1]
        self.ends: dict[int, int] = dict(zip(starts, ends, strict=True))
        self.starts = {self._text(name): start for start, name in zip(starts, names, strict=True)}
        self.names = {start: name for name, start in self.starts.items()}
        self._slots: dict[int, int] = {}
        for section in elf.iter_sections("SHT_RELA"):
            rows = np.frombuffer(section.data(), _RELOCATION)
            self._slots.update(rows[rows["symbol"] > 0][["slot", "symbol"]].tolist())
        self._symbols = np.frombuffer(elf.get_section_by_name(".dynsym").data(), "<u4")[::6]
        self._strings = elf.get_section_by_name(".dynstr")["sh_offset"]

    def _text(self, position: int) -> bytes:
        return self._data[position : self._data.find(b"\0", position)]

    def decoder(self, start: int, end: int) -> Decoder:
        inside = (s for s in self._segments if s["p_vaddr"] <= start < s["p_vaddr"] + s["p_filesz"])
        shift = next((s["p_offset"] - s["p_vaddr"] for s in inside), None)
        return Decoder(64, b"" if shift is None else self._data[start + shift : end + shift], ip=start)

    def name_at(self, address: int) -> bytes:
        """The function at an address, or the one that a stub or a slot of the linker's leads to."""
        if address in self.names:
            return self.names[address]
        jumps = (one for one in self.decoder(address, address + 11) if one.code == Code.JMP_RM64)
        slot = next((one.ip_rel_memory_address for one in jumps if one.is_ip_rel_memory_operand), address)
        return self._text(self._strings + int(self._symbols[self._slots[slot]])) if slot in self._slots else b""


def _is_wanted(name: bytes, roots: Roots, gpu: bool) -> bool:
    """Whether to index a function. General libraries say nothing of a kernel, and code for a GPU needs `gpu`."""
    is_general = _GENERAL.match(name) and not (_LAMBDA.match(name) or roots.decoders.match(name))
    return bool(name) and not is_general and (gpu or b"GpuDevice" not in name)


def _scan(decoder: Decoder, start: int, end: int) -> tuple[set[int], set[int], list[int], list[int]]:
    """One function's blocks, the addresses outside it that it uses, and its rows of `forks` and of `comparisons`."""
    one, after_branch, compared, flags_from = Instruction(), True, (0, 0), 0
    blocks, targets, used, begun = set[int](), set[int](), set[int](), set[int]()
    forks, comparisons = list[int](), list[int]()
    while decoder.can_decode:
        decoder.decode_out(one)
        flow = one.flow_control
        begun.add(one.ip)
        if after_branch and one.mnemonic not in _PADDING:
            blocks.add(one.ip)
            after_branch = False
        if flow == FlowControl.NEXT:
            code = one.code
            if flags_from and one.rflags_modified:
                flags_from = 0
            if code in _ALL_COMPARES:
                flags_from = one.ip
                if code in _COMPARES:
                    compared = one.next_ip, one.immediate(1)
            elif code in (Code.LEA_R64_M, Code.MOV_R64_RM64) and one.is_ip_rel_memory_operand:
                used.add(one.ip_rel_memory_address)
        elif flow == FlowControl.CALL:
            used.add(one.near_branch_target)
        elif flow == FlowControl.INDIRECT_CALL:
            if one.is_ip_rel_memory_operand:
                used.add(one.ip_rel_memory_address)
        elif one.is_invalid:
            return set(), set(), [], []  # It holds data, which a breakpoint would damage.
        else:
            after_branch, target = True, one.near_branch_target
            (targets if start <= target < end else used).add(target)
            if flow == FlowControl.CONDITIONAL_BRANCH and compared[0] == one.ip:
                forks += one.next_ip, target, (compared[1] + 2**31) % 2**32 - 2**31
            if flow == FlowControl.CONDITIONAL_BRANCH and flags_from:
                comparisons += one.next_ip, target, flags_from
        if flow != FlowControl.NEXT:
            flags_from = 0
    return blocks | targets & begun, used, forks, comparisons


def _branches(numbers: "array[int]", blocks: NDArray[np.uint32]) -> NDArray[np.int64]:
    """The numbers in rows of three, with the first two of each row turned from addresses into indices of blocks."""
    rows = np.asarray(numbers, np.int64).reshape(-1, 3)
    rows = rows[np.isin(rows[:, :2], blocks).all(1)]
    rows[:, :2] = np.searchsorted(blocks, rows[:, :2])
    return rows


def _spans(library: _Library, starts: Collection[int], blocks: NDArray[np.uint32]) -> NDArray[np.int64]:
    """The first block of each function that has any, and the one after its last."""
    spans = np.searchsorted(blocks, [(start, library.ends[start]) for start in sorted(starts)]).reshape(-1, 2)
    return spans[spans[:, 0] < spans[:, 1]]


def _index(library: _Library, called: Collection[bytes], roots: Roots, gpu: bool) -> Blocks:
    first = (one for one in library.starts if one in called or roots.functions.search(one) or roots.decoders.match(one))
    queued, comparisons = {name for name in first if _is_wanted(name, roots, gpu)}, array("q")
    waiting, looked, offsets, forks = [library.starts[name] for name in queued], set[int](), array("I"), array("q")
    done: set[int] = set()
    while waiting:
        if (start := waiting.pop()) in done:
            continue
        done.add(start)
        blocks, used, own_forks, own_comparisons = _scan(
            library.decoder(start, library.ends[start]), start, library.ends[start]
        )
        offsets.extend(blocks)
        forks.extend(own_forks)
        comparisons.extend(own_comparisons)
        for name in map(library.name_at, used - looked):
            if name not in queued and _is_wanted(name, roots, gpu):
                queued.add(name)
                waiting += [library.starts[name]] if name in library.starts else []
        looked |= used
        waiting += filter(None, [library.starts.get(library.names[start] + b".cold")])
    ordered = np.unique(np.asarray(offsets, np.uint32))
    entries = {
        library.starts[name]
        for name in queued & library.starts.keys()
        if roots.kernels.search(name) and roots.functions.search(name)
    }
    kernels, functions = _spans(library, entries, ordered), _spans(library, done, ordered)
    imports = np.frombuffer(b"\n".join(sorted(queued - library.starts.keys())), np.uint8)
    return Blocks(ordered, kernels, _branches(forks, ordered), functions, _branches(comparisons, ordered), imports)


def _build_id(path: str, elf: Any) -> str:
    """A library's build id. Some wheels are linked without one, and then the bounds of its functions stand in."""
    notes = (note for section in elf.iter_sections("SHT_NOTE") for note in section.iter_notes())
    if found := next((note["n_desc"] for note in notes if note["n_type"] == "NT_GNU_BUILD_ID"), None):
        return str(found)
    small = Path(path).stat().st_size < 64 << 20
    return hashlib.sha256(Path(path).read_bytes() if small else function_table(path).tobytes()).hexdigest()


def load(
    path: str,
    callers: Sequence[Blocks] = (),
    tell: Callable[[str], None] = lambda _: None,
    gpu: bool = False,
    roots: Roots = TENSORFLOW.roots,
) -> Blocks:
    """The blocks of one library, with those that `callers` reach in it. `tell` is called if none are cached."""
    with open(path, "rb") as file:
        elf = ELFFile(file)
        if elf["e_machine"] != "EM_X86_64":
            raise Unindexable("is not for x86-64")
        if not elf.get_section_by_name(".symtab"):
            raise Unindexable("is stripped")
        called = b"\n".join(caller.imports.tobytes() for caller in callers)
        # A library always has the roots of one runtime, so they need no place in the key.
        inputs = f"{_FORMAT} {_build_id(path, elf)}".encode() + called + (b" gpu" if gpu else b"")
        key = hashlib.sha256(inputs).hexdigest()[:24]
        cached = cache_folder() / f"blocks-{key}.npz"
        with contextlib.suppress(OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile), np.load(cached) as kept:
            return Blocks(**kept)
        tell(f"indexing the blocks of {Path(path).name}, once")
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            blocks, packed = _index(_Library(path, data, elf), set(called.split()), roots, gpu), io.BytesIO()
    np.savez(packed, **blocks._asdict())
    with contextlib.suppress(OSError):
        write_atomically(cached, packed.getvalue())
    return blocks
