"""Asks Linux to back large new results with huge pages, as NumPy does for its own arrays.

Page faults on a new result's 4 KiB pages take several times as long as the kernel that fills it.
"""

import ctypes
import mmap

HUGE_PAGE_MIN_BYTES = 4 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def advise_huge_pages(address: int, size: int) -> None:
    """Call `madvise(MADV_HUGEPAGE)` on `size` bytes at `address`, and ignore a failure."""
    if _ADVICE is not None:
        padding_bytes = -address % mmap.PAGESIZE
        _madvise(address + padding_bytes, size - padding_bytes, _ADVICE)
