"""Links an x86-64 ELF object file into this process, without LLVM.

Importing llvmlite and creating its engine would double the time of a warm start. LLVM's large code
model, which every JIT uses, addresses symbols with 64 bits, so no stub or offset table is needed.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Mapping
from typing import NamedTuple

from primkey.primitives.cache import LoadError

_IDENTITY = b"\x7fELF\x02\x01"  # 64-bit and little-endian
_HEADER = struct.Struct("<16xHH20xQ12xH2x")  # file type, machine, section offset and count
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQQ")  # name, binding and type, section, value, size
_RELOCATION = struct.Struct("<QIIq")  # offset, type, symbol, addend
_WORD = struct.Struct("<Q")

_ET_REL, _EM_X86_64 = 1, 62
_SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS, _SHT_X86_64_UNWIND = 2, 4, 8, 0x70000001
_SHF_WRITE, _SHF_ALLOC, _SHF_EXECINSTR = 1, 2, 4
_SHN_UNDEF, _SHN_COMMON = 0, 0xFFF2
_STB_LOCAL = 0
_R_X86_64_64 = 1
# By a section's write and execute flags, in the order of their segments.
_PROTECTIONS = {
    _SHF_EXECINSTR: mmap.PROT_READ | mmap.PROT_EXEC,
    0: mmap.PROT_READ,
    _SHF_WRITE: mmap.PROT_READ | mmap.PROT_WRITE,
}

_process = ctypes.CDLL(None, use_errno=True)


class UnsupportedObjectError(Exception):
    """The object file is for another platform, or has a relocation that needs LLVM's linker."""


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


def find_process_symbol(name: str) -> int:
    """Return the address of the global symbol `name` of this process, or 0."""
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(_process, name))
    except ValueError:
        return 0


def link_object(data: bytes, imports: Mapping[str, int]) -> tuple[mmap.mmap, dict[str, int]]:
    """Return the memory that holds the object file `data`, and its global symbols' addresses.

    An undefined symbol is taken from `imports`, or else from the process.
    """
    if not data.startswith(_IDENTITY) or len(data) < _HEADER.size:
        raise UnsupportedObjectError
    file_type, machine, table_offset, section_count = _HEADER.unpack_from(data)
    if (file_type, machine) != (_ET_REL, _EM_X86_64) or os.uname().machine != "x86_64":
        raise UnsupportedObjectError
    table = data[table_offset : table_offset + section_count * _SECTION.size]
    sections = [_Section(*fields) for fields in _SECTION.iter_unpack(table)]
    contents = [data[section.offset : section.offset + section.size] for section in sections]
    symbol_table = next(i for i, section in enumerate(sections) if section.type == _SHT_SYMTAB)
    names = contents[sections[symbol_table].link]
    symbols = []
    for name_offset, info, section_index, value, size in _SYMBOL.iter_unpack(
        contents[symbol_table]
    ):
        if section_index == _SHN_COMMON:  # it gets a section of its own; `value` is its alignment
            sections.append(_Section(_SHT_NOBITS, _SHF_ALLOC | _SHF_WRITE, 0, size, 0, 0, value))
            section_index, value = len(sections) - 1, 0
        name = names[name_offset : names.index(0, name_offset)].decode()
        symbols.append((name, info >> 4, section_index, value))

    offsets, segment_ends = _assign_offsets(sections)
    memory = mmap.mmap(-1, max(segment_ends[-1], 1), mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for index, offset in offsets.items():
        if sections[index].type != _SHT_NOBITS:
            memory[offset : offset + sections[index].size] = contents[index]

    addresses, exports = [], {}
    for name, binding, section_index, value in symbols:
        if section_index == _SHN_UNDEF and name:
            if not (value := imports.get(name) or find_process_symbol(name)):
                raise LoadError(f"the object file needs the symbol {name!r}, which is not loaded")
        elif section_index in offsets:
            value += base + offsets[section_index]
            if binding != _STB_LOCAL:
                exports[name] = value
        addresses.append(value)

    for index, section in enumerate(sections):
        if section.type == _SHT_RELA and section.info in offsets:
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(contents[index]):
                if kind != _R_X86_64_64:
                    raise UnsupportedObjectError
                _WORD.pack_into(memory, offsets[section.info] + offset, addresses[symbol] + addend)

    start = 0
    for end, protection in zip(segment_ends, _PROTECTIONS.values(), strict=True):
        if _process.mprotect(
            ctypes.c_void_p(base + start), ctypes.c_size_t(end - start), protection
        ):
            error_number = ctypes.get_errno()
            raise OSError(error_number, f"cannot map machine code: {os.strerror(error_number)}")
        start = end
    return memory, exports


def _assign_offsets(sections: list[_Section]) -> tuple[dict[int, int], list[int]]:
    """Return each loaded section's offset by index, and the page-aligned end of each segment."""
    offsets, segment_ends, size = {}, [], 0
    for access_flags in _PROTECTIONS:
        for index, section in enumerate(sections):
            # No exception unwinds through generated code, so its unwind tables are left out.
            is_loaded = section.flags & _SHF_ALLOC and section.type != _SHT_X86_64_UNWIND
            if is_loaded and section.flags & (_SHF_WRITE | _SHF_EXECINSTR) == access_flags:
                offsets[index] = size + -size % max(section.alignment, 1)
                size = offsets[index] + section.size
        size += -size % mmap.PAGESIZE
        segment_ends.append(size)
    return offsets, segment_ends
