"""Worker processes that compile and check concurrently, and time one at a time.

A problem is timed by the worker that compiled it, so torch.compile does not trace it again. The
parent never imports PyTorch, and a worker that crashes or hangs fails only its current case.
"""

import collections
import importlib
import math
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from . import onednn
from .scheduling import AccessClient, AccessScheduler, MemoryBudget, signal_worker

LOCK_TIMEOUT_S = 90
USABLE_MEMORY_FRACTION, WORKER_BYTES = 0.85, 1 << 30
# A worker's peak memory, as a multiple of the size of all copies of x.
COMPILE_FOOTPRINT, MEASURE_FOOTPRINT = 10, 28


class WorkerError(Exception):
    pass


def _serve_requests(connection, options):
    if options.jobs > 1 and not options.compile_only:
        os.setpgid(0, 0)
    try:
        runner = importlib.import_module(f"{__package__}.measure").CaseRunner(
            options, AccessClient(connection)
        )
        while True:
            name, arguments = connection.recv()
            connection.send(("done", getattr(runner, name)(*arguments)))
    except Exception as error:
        with suppress(OSError):
            connection.send(("failed", f"{type(error).__name__}: {error}"[:300]))


class Worker:
    def __init__(self, options, scheduler):
        self._options, self._scheduler = options, scheduler
        self._process, self._is_terminated = None, False
        self.start_method = "forkserver" if "compile" in options.peers else "spawn"

    def call_method(self, name, *arguments):
        """Call `name` on the worker's `CaseRunner`. After a failure, the next call restarts it."""
        if self._is_terminated:
            raise WorkerError("the worker was terminated")
        try:
            if self._process is None:
                self._start_process()
            self._connection.send((name, arguments))
            return self._wait_for_reply()
        except (EOFError, OSError, WorkerError) as error:
            if (process := self._process) is not None:
                self._process = None
                signal_worker(process.pid, signal.SIGKILL)
                process.join(10)
                self._scheduler.remove_worker(process.pid)
            raise WorkerError(str(error) or "the worker process exited") from None

    def kill_process(self):
        self._is_terminated = True
        if (process := self._process) is not None:
            signal_worker(process.pid, signal.SIGKILL)

    def _start_process(self):
        context = multiprocessing.get_context(self.start_method)
        self._connection, child_connection = context.Pipe()
        with child_connection:
            process = context.Process(
                target=_serve_requests, args=(child_connection, self._options), daemon=True
            )
            process.start()
        self._process = process
        self._scheduler.add_worker(process.pid)

    def _wait_for_reply(self):
        pid, timeout = self._process.pid, None
        while self._connection.poll(timeout):
            message_type, value = self._connection.recv()
            if message_type == "done":
                return value
            if message_type == "failed":
                raise WorkerError(value)
            if message_type == "acquire":
                self._scheduler.acquire_access(pid, value)
                self._connection.send(None)
                timeout = LOCK_TIMEOUT_S
            else:
                self._scheduler.release_access(pid)
                timeout = None
        raise WorkerError(f"the worker held its lock for more than {LOCK_TIMEOUT_S} s")


def _set_environment(options):
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if "onednn" in options.peers:
        os.environ.update(onednn.get_environment())
    set_up_fork_server(options.device)


def set_up_fork_server(device, *module_names):
    """Return a multiprocessing context whose fork server imports PyTorch and `module_names`."""
    # Otherwise torch.cuda.is_available would initialize CUDA in the fork server.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # workers end by a signal
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Before Python 3.13, the fork server does not inherit `sys.path`.
    import_root = str(Path(__file__).parents[1 + __package__.count(".")])
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, (os.environ.get("PYTHONPATH"), import_root))
    )
    multiprocessing.set_forkserver_preload([*module_names, f"{__package__}.preload"])
    return multiprocessing.get_context("forkserver")


class _WorkerPool:
    def __init__(self, problems, options):
        self.options, self.entries = options, queue.SimpleQueue()
        self._problems, self._setup_lock = collections.deque(problems), threading.Lock()
        self._memory_budget = self._cache_bytes = None
        scheduler = AccessScheduler()
        self.workers = [Worker(options, scheduler) for _ in range(min(options.jobs, len(problems)))]

    def run_worker_loop(self, worker):
        """Feed problems to `worker`, then put None or the error that stopped it in `entries`."""
        try:
            self._start_worker(worker)
            with suppress(IndexError):
                while True:
                    self._process_problem(worker, self._problems.popleft())
        except Exception as error:
            self.entries.put(error)
        else:
            self.entries.put(None)

    def _start_worker(self, worker):
        try:
            machine = worker.call_method("describe_machine")
        except WorkerError as error:
            if worker.start_method == "spawn":
                raise
            if worker is self.workers[0]:
                print(f"a forked worker failed, so workers use spawn: {error}", file=sys.stderr)
            worker.start_method = "spawn"
            machine = worker.call_method("describe_machine")
        with self._setup_lock:
            if self._memory_budget is None:
                usable_bytes = USABLE_MEMORY_FRACTION * (machine["memory_mib"] << 20)
                self._memory_budget = MemoryBudget(
                    max(int(usable_bytes) - WORKER_BYTES * len(self.workers), 1)
                )
                self._cache_bytes = machine["last_level_cache_mib"] << 20
                self.entries.put(machine)

    def _process_problem(self, worker, cases):
        start_time = time.monotonic()
        # A compilation failure recurs, and is recorded, when the case is measured.
        with (
            self._memory_budget.reserve_bytes(COMPILE_FOOTPRINT * cases[0].x_bytes),
            suppress(WorkerError),
        ):
            worker.call_method("compile_cases", cases)
        compile_seconds = (time.monotonic() - start_time) / len(cases)
        for case in cases:
            record = (
                case.make_record()
                if self.options.compile_only
                else self._measure_with_retries(worker, case)
            )
            record.setdefault("spent", {})["compile"] = round(compile_seconds, 3)
            self.entries.put(record)

    def _measure_with_retries(self, worker, case):
        """Measure `case`. Retry with all memory if it ran out, and otherwise with fewer peers."""
        peers, failures = self.options.peers, {}
        copies = 1 if self.options.device == "cpu" else case.count_input_copies(self._cache_bytes)
        reserved_bytes = MEASURE_FOOTPRINT * case.x_bytes * copies
        torch_peers = tuple(peer for peer in peers if peer in ("eager", "compile"))
        peer_sets = list(dict.fromkeys([peers, torch_peers, ()]))
        while peer_sets:
            try:
                with self._memory_budget.reserve_bytes(reserved_bytes):
                    record = worker.call_method("measure_case", case, peer_sets[0])
                return record | {"faults": record["faults"] | failures}
            except WorkerError as error:
                if "OutOfMemory" in str(error) and reserved_bytes < math.inf:
                    reserved_bytes = math.inf
                else:
                    failures[f"with {','.join(peer_sets.pop(0)) or 'no peer'}"] = str(error)
        return case.make_record() | {"faults": failures}

    def terminate_workers(self):
        self._problems.clear()
        for worker in self.workers:
            worker.kill_process()


def run_benchmarks(problems, options):
    """Yield the machine's description, then each case's record, for `options.budget` seconds."""
    deadline = time.monotonic() + min(options.budget, threading.TIMEOUT_MAX / 2)
    _set_environment(options)
    pool = _WorkerPool(problems, options)
    for worker in pool.workers:
        threading.Thread(target=pool.run_worker_loop, args=(worker,), daemon=True).start()
    exit_errors = []
    try:
        while (
            len(exit_errors) < len(pool.workers)
            and (remaining_s := deadline - time.monotonic()) > 0
        ):
            with suppress(queue.Empty):
                if isinstance(entry := pool.entries.get(timeout=remaining_s), dict):
                    yield entry
                else:
                    exit_errors.append(entry)
    finally:
        pool.terminate_workers()
    if len(exit_errors) == len(pool.workers) and all(exit_errors):
        raise exit_errors[0]
