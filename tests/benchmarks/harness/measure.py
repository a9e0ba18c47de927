"""Compiles, checks and times a case, in a worker process."""

import collections
import ctypes
import functools
import gc
import importlib
import time
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import numpy as np
import torch

from primkey.primitives import set_num_threads

from . import (
    hardware,
    memory,
    onednn_peer,
    onnx_peer,
    primkey_runner,
    row_specialists,
    tensors,
    timing,
    torch_peers,
)
from .scheduling import EXCLUSIVE_DEVICE, EXCLUSIVE_MACHINE, SHARED_DEVICE
from .verification import Reference, WrongResultError

SPECIALISTS = ("quack", "flashinfer", "fla", "cudnn")
PEERS = {
    **{peer: partial(row_specialists.list_implementations, peer) for peer in SPECIALISTS},
    "eager": torch_peers.list_eager_implementations,
    "compile": torch_peers.list_compiled_implementations,
    "liger": torch_peers.list_liger_implementations,
    "onednn": onednn_peer.list_implementations,
    "onnx": onnx_peer.list_implementations,
}
COMPILING_PEERS = ("compile", "liger", *SPECIALISTS)
COPY_NAMES = ("copy", "copy:other")
MIN_GRAPH_CALLS = 4
CPU_BATCH_S, GPU_BATCH_S, GPU_WALL_ROUNDS = 0.002, 0.0005, 3


@contextmanager
def _record_failure(name, failures):
    try:
        yield
    except torch.OutOfMemoryError:
        raise  # the parent retries the case with more memory
    except Exception as error:
        failures[name] = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]


class CaseRunner:
    def __init__(self, options, access):
        self._options, self._access, self._device = options, access, options.device
        self._on_gpu = options.device != "cpu"
        self._stage_seconds = collections.Counter()
        torch.set_num_threads(options.threads)
        set_num_threads(options.threads)
        self._cache_sizes = hardware.get_last_level_cache(options.device)
        if self._on_gpu:
            # A backward pass runs on its forward pass's stream, so all use the capture stream.
            torch.cuda.set_stream(torch.cuda.Stream())
            if "compile" in options.peers:
                self._serialize_autotuning()
        else:
            # Freeing this block raises glibc's mmap threshold, so smaller blocks are reused.
            # Otherwise the page faults of an allocating call would depend on earlier cases.
            torch.empty(31 << 20, dtype=torch.uint8)
            self._enable_openmp(False)

    def describe_machine(self):
        return hardware.describe_machine(self._device)

    def compile_cases(self, cases):
        """Run each implementation that compiles. `measure_case` reports any failure later."""
        peers = [peer for peer in self._options.peers if peer in COMPILING_PEERS]
        directions = {case.direction for case in cases}
        for case in cases:
            if case.direction != "step" or "backward" not in directions:
                self._warm_up(case, peers)
        self._release_memory()
        # Compilers leave millions of objects, which later garbage collections should skip.
        gc.freeze()

    def measure_case(self, case, peers):
        """Return the record of `case`: each implementation's seconds, or its error message."""
        self._stage_seconds.clear()
        self._access.waited_s = 0.0
        record = self._check_and_time(case, peers)
        self._stage_seconds["wait"] = self._access.waited_s
        self._release_memory()
        return record | {"spent": {stage: round(s, 3) for stage, s in self._stage_seconds.items()}}

    def _warm_up(self, case, peers):
        with self._hold_shared_device():
            inputs = tensors.make_inputs(case, self._device)
        implementations = self._list_implementations(case, peers, {})
        if primkey_runner.PREALLOCATED in implementations:
            implementations.pop(primkey_runner.ALLOCATING, None)
        for name, implementation in implementations.items():
            # This takes no lock, which it would hold while compiling. At most this call is
            # still on the GPU when another worker starts timing, and timing begins with a warm-up.
            with _record_failure(name, {}):
                implementation.bind(inputs)()
            self._synchronize_device()
        tensors.reset_arena()

    def _check_and_time(self, case, peers):
        moved_bytes = case.count_moved_bytes(*self._cache_sizes)
        record = case.make_record() | {"bytes": moved_bytes, "errors": {}}
        implementations = self._list_implementations(case, peers, record["faults"])
        with self._hold_shared_device(), self._time_stage("reference"):
            inputs = tensors.make_inputs(case, self._device)
            eager_is_reference = (
                "eager" in implementations and torch_peers.can_use_eager_as_reference(case)
            )
            reference = (
                None
                if eager_is_reference
                else Reference(case, torch_peers.compute_expected(case, inputs))
            )
        # A check on several CPU threads needs the whole machine too.
        with (
            nullcontext()
            if self._on_gpu or self._options.threads == 1
            else self._hold_exclusive_machine()
        ):
            calls, check_times = self._verify_implementations(
                case, implementations, inputs, reference, record
            )
            del reference
            baselines = dict.fromkeys(COPY_NAMES) | {
                name: primkey_runner.ALLOCATING
                if implementations[name].allocates
                else primkey_runner.PREALLOCATED
                for name in calls
                if name not in primkey_runner.NAMES
            }
            if self._on_gpu:
                graphs = self._capture_graphs(case, implementations, calls, inputs, record)
                seconds = self._time_on_gpu(graphs, calls, timing.EarlyExitRules(baselines), record)
            else:
                # The first call of an allocating implementation may include page faults.
                steady_names = tuple(name for name in calls if not implementations[name].allocates)
                thread_pools = {name: implementations[name].thread_pool for name in calls}
                rules = timing.EarlyExitRules(baselines, check_times, steady_names)
                seconds = self._time_on_cpu(calls, thread_pools, rules, moved_bytes)
            if case.interface and primkey_runner.ALLOCATING in seconds:
                self._measure_interface(case, inputs, calls, seconds, record)
        floor = min(seconds.pop(name) for name in COPY_NAMES)
        preallocated = [
            name for name, implementation in implementations.items() if not implementation.allocates
        ]
        return record | {"floor": floor, "seconds": seconds, "preallocated": preallocated}

    def _measure_interface(self, case, inputs, calls, seconds, record):
        with self._hold_shared_device(), self._time_stage("memory"):
            record["extra_bytes"] = memory.measure_temporary_bytes(
                calls[primkey_runner.ALLOCATING], self._device
            )
        if case.interface != "command":
            return
        # The command times consecutive calls into `out`, so the peers' wall times are used.
        seconds |= record.get("wall", {})
        with (
            self._hold_exclusive_machine(),
            self._time_stage("time"),
            _record_failure(primkey_runner.PREALLOCATED, record["faults"]),
        ):
            seconds[primkey_runner.PREALLOCATED] = primkey_runner.time_cli_command(
                case, self._device, inputs
            )

    def _list_implementations(self, case, peers, failures):
        implementations = primkey_runner.list_implementations(
            case, self._device, self._options.arrays
        )
        if (
            not (self._options.peers or case.interface)
            and primkey_runner.PREALLOCATED in implementations
        ):
            del implementations[primkey_runner.ALLOCATING]
        for peer in peers:
            with _record_failure(peer, failures):
                implementations |= PEERS[peer](case, self._device)
        if case.interface == "module":  # a layer has no `out` to compare with preallocating peers
            return {
                name: implementation
                for name, implementation in implementations.items()
                if implementation.allocates
            }
        return implementations

    def _verify_implementations(self, case, implementations, inputs, reference, record):
        """Return the calls whose outputs are correct, and the seconds that each check took.

        If `reference` is None, eager mode's output is the reference until another one disagrees.
        """
        calls, check_times, errors, failures = {}, {}, record["errors"], record["faults"]
        # A single-threaded check holds no lock and may be paused, so it uses CPU time.
        clock = time.thread_time if self._options.threads == 1 else time.perf_counter
        eager_reference = None
        for name in sorted(implementations, key=lambda name: reference is None and name != "eager"):
            with (
                self._hold_shared_device(),
                self._time_stage("check"),
                _record_failure(name, failures),
            ):
                calls[name] = implementations[name].bind(inputs)
                start_time = clock()
                results = calls[name]()
                check_times[name] = clock() - start_time
                if reference is None and name == "eager":
                    eager_reference = Reference(case, results)
                    continue
                if eager_reference:
                    with suppress(WrongResultError):
                        errors[name] = eager_reference.compute_error(results)
                        continue
                reference = reference or Reference(case, torch_peers.compute_expected(case, inputs))
                if eager_reference:
                    with _record_failure("eager", failures):
                        errors["eager"] = reference.compute_error(eager_reference.expected)
                    eager_reference = None
                errors[name] = reference.compute_error(results)
        return {name: call for name, call in calls.items() if name not in failures}, check_times

    def _time_on_cpu(self, calls, thread_pools, rules, moved_bytes):
        with self._time_stage("check"):
            calls |= _make_copy_calls(moved_bytes, self._device)
        thread_pools |= dict.fromkeys(COPY_NAMES, tensors.TORCH_POOL)
        before_batch = partial(self._switch_thread_pool, len(set(thread_pools.values())) > 1)
        with self._hold_exclusive_machine(), self._time_stage("time"):
            return timing.measure_wall_times(
                calls,
                self._options.rounds,
                CPU_BATCH_S,
                before_batch=before_batch,
                thread_pools=thread_pools,
                rules=rules,
            )

    def _time_on_gpu(self, graphs, calls, rules, record):
        calls = {name: call for name, call in calls.items() if name in graphs}
        with self._hold_exclusive_machine(), self._time_stage("time"):
            seconds = timing.measure_device_times(graphs, self._options.rounds, rules)
            record["wall"] = timing.measure_wall_times(
                calls, GPU_WALL_ROUNDS, GPU_BATCH_S, self._synchronize_device, rules=rules
            )
        return seconds

    def _capture_graphs(self, case, implementations, calls, inputs, record):
        """Return a CUDA graph for each implementation and each copy, by name."""
        with self._hold_shared_device(), self._time_stage("capture"):
            torch.cuda.empty_cache()  # graphs allocate from private memory pools
            input_copies = [
                inputs.clone_activations()
                for _ in range(case.count_input_copies(self._cache_sizes[0]) - 1)
            ]
            copies = [
                _make_copy_calls(record["bytes"], self._device)
                for _ in range(1 + len(input_copies))
            ]
            for call in copies[0].values():
                call()
        rotations = {name: [copy_calls[name] for copy_calls in copies] for name in COPY_NAMES}
        for name, call in calls.items():
            with (
                self._hold_shared_device(),
                self._time_stage("capture"),
                _record_failure(name, record["faults"]),
            ):
                rotation = [call, *map(implementations[name].bind, input_copies)]
                rotation[-1]()  # first-call initialization cannot be captured
                rotations[name] = rotation
        graphs = {}
        for name, rotation in rotations.items():
            with self._time_stage("capture"), _record_failure(name, record["faults"]):
                graphs[name] = timing.CapturedGraph(rotation, max(len(rotation), MIN_GRAPH_CALLS))
        return graphs

    def _switch_thread_pool(self, has_several_pools):
        if self._options.threads > 1:
            if has_several_pools:
                timing.wait_for_idle_threads()
            timing.pin_worker_threads()

    def _synchronize_device(self):
        if self._on_gpu:
            torch.cuda.synchronize()

    def _release_memory(self):
        gc.collect()
        tensors.reset_arena()
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    @contextmanager
    def _time_stage(self, name):
        start_time = time.perf_counter()
        yield
        self._stage_seconds[name] += time.perf_counter() - start_time

    @contextmanager
    def _hold_shared_device(self):
        """Hold shared access to the GPU, and synchronize before releasing it."""
        with self._access.hold_access(SHARED_DEVICE) if self._on_gpu else nullcontext():
            yield
            self._synchronize_device()

    @contextmanager
    def _hold_exclusive_machine(self):
        with self._access.hold_access(EXCLUSIVE_MACHINE):
            self._enable_openmp(True)
            try:
                yield
            finally:
                self._enable_openmp(False)

    def _enable_openmp(self, enabled):
        """Enable parallel regions only for exclusive access, as oversubscribed threads mostly spin.

        The thread count that libraries see, and compile for, does not change.
        """
        if self._options.threads > 1 and not self._on_gpu:
            with suppress(AttributeError):
                tensors.load_openmp().omp_set_max_active_levels(ctypes.c_int(enabled))

    def _serialize_autotuning(self):
        """Give Inductor's autotuner exclusive access, as other GPU work distorts its times."""
        heuristics = importlib.import_module("torch._inductor.runtime.triton_heuristics")
        benchmark = heuristics.CachingAutotuner.bench

        @functools.wraps(benchmark)
        def benchmark_exclusively(*arguments, **keywords):
            with self._access.hold_access(EXCLUSIVE_DEVICE):
                return benchmark(*arguments, **keywords)

        heuristics.CachingAutotuner.bench = benchmark_exclusively


def _make_copy_calls(moved_bytes, device):
    """Return two copies that each read and write `moved_bytes` in total, for the floor."""
    source, target = (
        tensors.allocate_flat(max(moved_bytes // 8, 1), torch.float32, device).fill_(1)
        for _ in "ab"
    )
    if device == "cpu":
        other = partial(np.copyto, target.numpy(), source.numpy())
    else:
        other = partial(torch.abs, source, out=target)
    return dict(zip(COPY_NAMES, (partial(target.copy_, source), other), strict=True))
