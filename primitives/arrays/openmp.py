"""PyTorch's OpenMP runtime, and when its thread team must not be used.

A forked child inherits GNU OpenMP's record of the parent's team but none of its threads, so the
child's first parallel region waits forever.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

_PF_FORKNOEXEC = 0x40  # in the `flags` field of /proc/PID/stat
_FLAGS_INDEX = 6  # among the fields after the command name


def _read_proc_file(pid: int | str, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()


def _detect_fork() -> bool:
    """Ask the kernel whether this process was forked and has not called `exec` since."""
    try:
        flags = int(_read_proc_file("self", "stat").rpartition(b")")[2].split()[_FLAGS_INDEX])
        if flags:
            return bool(flags & _PF_FORKNOEXEC)
        # Sandboxes such as gVisor report no flags. The auxiliary vector holds addresses that each
        # `exec` randomizes, and that `fork` copies.
        return _read_proc_file("self", "auxv") == _read_proc_file(os.getppid(), "auxv")
    except OSError:  # no /proc, as on macOS, where LLVM's OpenMP runtime survives a fork
        return False


def _record_fork() -> None:
    global _is_forked
    _is_forked = True


_is_forked = _detect_fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


@cache
def _load_runtime() -> ctypes.CDLL | None:
    """Return the OpenMP runtime that PyTorch is linked to, or None if it has none."""
    from .torch_internals import load_native_library

    library = load_native_library()
    return library if hasattr(library, "omp_set_num_threads") else None


def find_team_entry_points() -> tuple[int, int] | None:
    """Return the addresses of `GOMP_parallel` and `omp_get_thread_num`, if the team is usable."""
    runtime = None if _is_forked else _load_runtime()
    if runtime is None or not hasattr(runtime, "GOMP_parallel"):
        return None
    parallel, thread_number = (
        ctypes.cast(function, ctypes.c_void_p).value or 0
        for function in (runtime.GOMP_parallel, runtime.omp_get_thread_num)
    )
    return parallel, thread_number


def call_single_threaded[T](operator: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a PyTorch operator on the calling thread alone. Other threads keep their teams."""
    # This call also applies PyTorch's lazy per-thread setup, which would undo the limit below.
    thread_count = sys.modules["torch"].get_num_threads()
    if thread_count == 1 or (runtime := _load_runtime()) is None:
        return operator(*args, **kwargs)
    try:
        runtime.omp_set_num_threads(1)
        return operator(*args, **kwargs)
    finally:
        runtime.omp_set_num_threads(thread_count)


def call_fork_safe[T](operator: Callable[..., T], *args: Any) -> T:
    """Call a PyTorch operator, without the OpenMP team if this process is a forked child."""
    return call_single_threaded(operator, *args) if _is_forked else operator(*args)
