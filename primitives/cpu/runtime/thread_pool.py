"""Selects the threads of a call: PyTorch's OpenMP team for its tensors, else primkey's own pool.

PyTorch's workers spin between operators, so a second set of threads would compete for their cores.
"""

from __future__ import annotations

import ctypes
import operator
import os
from _thread import allocate_lock

from primkey.primitives import settings
from primkey.primitives.arrays import ArrayBackend, openmp
from primkey.primitives.cpu.host import count_usable_cpus
from primkey.primitives.cpu.params import POOL_BYTES, POOL_CONDITION, POOL_MUTEX, ThreadTeam
from primkey.primitives.trace.symbolic import get_example_value, select_min, specialize_value
from primkey.primitives.trace.tracer import Tracer

from .object_loader import LoadedObject

MAX_THREADS = 1024


# Programs read these words, so they keep their addresses.
_thread_count_override = ctypes.c_int64()  # from `set_num_threads`, or 0
_fork_count = ctypes.c_int64()  # a team of an earlier count has no threads in this process
_worker_count = ctypes.c_int64()  # of the pool


class _PoolState:
    """The state that is reset in a forked child, which inherits no threads."""

    def __init__(self) -> None:
        self.lock = allocate_lock()
        self.default_thread_count = 0
        self.pool = 0


def _reset_after_fork() -> None:
    global _state
    _state = _PoolState()
    _worker_count.value = 0
    _fork_count.value += 1


_state = _PoolState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def set_num_threads(count: int) -> None:
    """Use at most `count` CPU threads from now on, in place of PRIMKEY_NUM_THREADS."""
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(
            f"count is {count}, but the number of threads must be from 1 to {MAX_THREADS}"
        )
    _thread_count_override.value = operator.index(count)


def get_num_threads() -> int:
    """Return the maximum number of CPU threads that a call uses."""
    return _thread_count_override.value or _get_default_thread_count()


def _get_default_thread_count() -> int:
    if not _state.default_thread_count:
        _state.default_thread_count = min(
            settings.get_requested_thread_count() or count_usable_cpus(), MAX_THREADS
        )
    return _state.default_thread_count


class LoadedRuntime:
    """The loaded thread runtime."""

    def __init__(self, object_file: bytes) -> None:
        code = LoadedObject(object_file)
        self.openmp_worker = code.get_address("run_openmp_worker")
        self.pool_worker = code.get_address("run_pool_worker")
        self.run_launch = code.get_address("run_launch")
        code.pin_code()

    def trace_team(
        self, tracer: Tracer, useful_threads: int, array_backend: ArrayBackend
    ) -> ThreadTeam:
        """Return a team for `useful_threads` threads, at least 2, and guard what selects it."""
        tracer.guard_word(ctypes.addressof(_fork_count))
        override = tracer.guard_word(ctypes.addressof(_thread_count_override))
        if (limit := override or _get_default_thread_count()) == 1:
            return ThreadTeam()
        torch_threads = specialize_value(array_backend.query_thread_count(tracer))
        if torch_threads == 1:
            return ThreadTeam()
        if 0 < torch_threads <= limit:
            # A team of another size than PyTorch's own would make OpenMP end and restart threads.
            count = torch_threads
            if entry_points := openmp.find_team_entry_points():
                return ThreadTeam(count, 0, *entry_points, self.openmp_worker)
        else:
            count = select_min(useful_threads, limit)
        with _state.lock:
            self._grow_pool(get_example_value(count) - 1)
        # The branch is a guard: a call that needs more workers is traced, which starts them.
        if tracer.load_word(ctypes.addressof(_worker_count)) < count - 1:
            raise AssertionError("the thread pool has too few workers")
        return ThreadTeam(count, _state.pool)

    def _grow_pool(self, worker_count: int) -> None:
        libc = ctypes.CDLL(None)
        pointer = ctypes.c_void_p
        if not _state.pool:
            libc.calloc.restype = pointer
            _state.pool = libc.calloc(1, POOL_BYTES)
            libc.pthread_mutex_init(pointer(_state.pool + POOL_MUTEX), None)
            libc.pthread_cond_init(pointer(_state.pool + POOL_CONDITION), None)
        # A thread that cannot be started is harmless: the others steal its tasks.
        while _worker_count.value < worker_count:
            handle = ctypes.byref(pointer())
            libc.pthread_create(handle, None, pointer(self.pool_worker), pointer(_state.pool))
            _worker_count.value += 1
