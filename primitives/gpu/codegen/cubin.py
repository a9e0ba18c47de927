"""Reads the attributes of a compiled kernel from its cubin, which is an ELF file."""

import re
import struct
from io import BytesIO

from elftools.elf.elffile import ELFFile

# A record of the .nv.info section: format 4 (sized), EIATTR_FRAME_SIZE, and an 8-byte payload.
_FRAME_SIZE_RECORD = re.compile(b"\x04\x11\x08\x00(.{8})", re.DOTALL)


def get_stack_frame_bytes(cubin: bytes) -> int:
    """Return the size of the largest stack frame in `cubin`. Spilled registers are stored there."""
    section = ELFFile(BytesIO(cubin)).get_section_by_name(".nv.info")
    assert section is not None
    records = (struct.unpack("<II", data) for data in _FRAME_SIZE_RECORD.findall(section.data()))
    return max(int(frame_bytes) for _symbol_index, frame_bytes in records)
