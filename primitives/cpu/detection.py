"""Asks LLVM for the host CPU's name and features."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from typing import NamedTuple


class HostCpu(NamedTuple):
    """LLVM's target `triple`, CPU `name`, and the sorted `features` that are present."""

    triple: str
    name: str
    features: tuple[str, ...]


@cache
def detect_host_cpu() -> HostCpu:
    """Return the host CPU, without importing llvmlite's binding if that can be avoided."""
    if "llvmlite.binding" not in sys.modules:
        with suppress(OSError, AttributeError):
            return _query_shared_library()
    import llvmlite.binding as llvm

    features = sorted(name for name, present in llvm.get_host_cpu_features().items() if present)
    return HostCpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), tuple(features))


def _query_shared_library() -> HostCpu:
    """Call llvmlite's C functions, in a quarter of the time of importing its binding."""
    import llvmlite

    library = ctypes.CDLL(os.path.join(llvmlite.__path__[0], "binding", "libllvmlite.so"))
    answers = []
    for query in ("GetProcessTriple", "GetHostCPUName", "GetHostCPUFeatures"):
        answer = ctypes.c_char_p()
        library[f"LLVMPY_{query}"](ctypes.byref(answer))
        answers.append((answer.value or b"").decode())
    triple, name, flags = answers
    features = sorted(flag[1:] for flag in flags.split(",") if flag.startswith("+"))
    return HostCpu(triple, name, tuple(features))
