"""Arbitrates the workers' access to the GPU, the CPUs and memory.

A worker's `AccessClient` sends requests over its pipe, and the parent's `AccessScheduler` grants
them.
"""

import os
import signal
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

# Access modes: the GPU with other workers; the GPU alone; the GPU and every CPU alone.
SHARED_DEVICE, EXCLUSIVE_DEVICE, EXCLUSIVE_MACHINE = "shared", "device", "machine"


def signal_worker(pid, signal_number):
    """Send `signal_number` to the worker `pid` and to the compilers that it has started."""
    # primkey's compiler process leads its own process group, so it needs its own signal. A killed
    # worker no longer lists its children, and a running one can start more, so they are read twice.
    child_pids = _list_child_pids(pid)
    _signal_group_or_process(pid, signal_number)
    for child_pid in child_pids | _list_child_pids(pid):
        _signal_group_or_process(child_pid, signal_number)


def _list_child_pids(pid):
    try:
        return set(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    except OSError:
        return set()


def _signal_group_or_process(pid, signal_number):
    try:
        os.killpg(pid, signal_number)
    except ProcessLookupError:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


class AccessScheduler:
    """A readers-writer lock by process id. `EXCLUSIVE_MACHINE` also pauses the other workers."""

    def __init__(self, send_signal=signal_worker):
        self._send_signal, self._condition = send_signal, threading.Condition()
        self._worker_pids, self._requested_modes, self._granted_modes = set(), {}, {}

    def add_worker(self, pid):
        with self._condition:
            self._worker_pids.add(pid)
            if EXCLUSIVE_MACHINE in self._granted_modes.values():
                self._send_signal(pid, signal.SIGSTOP)

    def remove_worker(self, pid):
        with self._condition:
            self._worker_pids.discard(pid)
            self.release_access(pid)

    def acquire_access(self, pid, mode):
        with self._condition:
            self._requested_modes[pid] = mode
            self._grant_requests(prefer_shared=False)
            self._condition.wait_for(lambda: pid not in self._requested_modes)

    def release_access(self, pid):
        with self._condition:
            mode = self._granted_modes.pop(pid, SHARED_DEVICE)
            if mode == EXCLUSIVE_MACHINE:
                self._signal_other_workers(pid, signal.SIGCONT)
            self._grant_requests(prefer_shared=mode != SHARED_DEVICE)

    def _grant_requests(self, prefer_shared):
        """Grant what can be granted. Shared and exclusive access alternate, so neither starves."""
        requested, granted = self._requested_modes, self._granted_modes
        if set(granted.values()) - {SHARED_DEVICE}:
            return
        shared_pids = [pid for pid, mode in requested.items() if mode == SHARED_DEVICE]
        exclusive_pids = [pid for pid in requested if pid not in shared_pids]
        if shared_pids and (prefer_shared or not exclusive_pids):
            granted |= {pid: requested.pop(pid) for pid in shared_pids}
        elif exclusive_pids and not granted:
            granted[exclusive_pids[0]] = mode = requested.pop(exclusive_pids[0])
            if mode == EXCLUSIVE_MACHINE:
                self._signal_other_workers(exclusive_pids[0], signal.SIGSTOP)
        self._condition.notify_all()

    def _signal_other_workers(self, pid, signal_number):
        for other_pid in self._worker_pids - {pid}:
            self._send_signal(other_pid, signal_number)


class MemoryBudget:
    """A counting semaphore of bytes, which serves one waiting request at a time."""

    def __init__(self, total_bytes):
        self._total_bytes = self._free_bytes = total_bytes
        self._queue_lock, self._condition = threading.Lock(), threading.Condition()

    @contextmanager
    def reserve_bytes(self, byte_count):
        """Reserve `byte_count` bytes, or the whole budget if that is less."""
        byte_count = min(byte_count, self._total_bytes)
        with self._queue_lock, self._condition:
            self._condition.wait_for(lambda: self._free_bytes >= byte_count)
            self._free_bytes -= byte_count
        try:
            yield
        finally:
            with self._condition:
                self._free_bytes += byte_count
                self._condition.notify_all()


class AccessClient:
    """A worker's connection to the `AccessScheduler`."""

    def __init__(self, connection):
        self._connection, self._has_access, self.waited_s = connection, False, 0.0

    @contextmanager
    def hold_access(self, mode):
        """Hold access in `mode`. A nested request keeps the mode of the outer one."""
        if self._has_access:
            yield
            return
        start_time = time.perf_counter()
        self._connection.send(("acquire", mode))
        self._connection.recv()
        self.waited_s += time.perf_counter() - start_time
        self._has_access = True
        try:
            yield
        finally:
            self._has_access = False
            self._connection.send(("release", None))
