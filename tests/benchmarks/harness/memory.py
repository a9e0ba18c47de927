"""Measures the temporary memory of a call."""

import ctypes
import re
from pathlib import Path

import torch

_SET_THP_DISABLE = 41


def measure_temporary_bytes(call, device):
    """Return the peak memory during `call` minus the memory after it, or None if unavailable."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        _results = call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    libc = ctypes.CDLL(None)
    try:
        # Free pages go back to the system, so that using them again shows in the resident set.
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return None
    # A huge page would also make the free memory around an output resident.
    libc.prctl(_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        _results = call()
    finally:
        libc.prctl(_SET_THP_DISABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))
    libc.malloc_trim(0)
    kibibytes = dict(re.findall(r"(VmHWM|VmRSS):\s*(\d+)", Path("/proc/self/status").read_text()))
    return (int(kibibytes["VmHWM"]) - int(kibibytes["VmRSS"])) << 10
