"""Measures the median times of several implementations in interleaved rounds."""

import gc
import itertools
import math
import os
import statistics
import time
from contextlib import suppress
from types import MappingProxyType
from typing import NamedTuple

# The measurement time after which an implementation stops: if it is much slower than another; if it
# has three samples; in any case.
_MIN_TIME_S, _SUFFICIENT_TIME_S, _MAX_TIME_S = 0.01, 0.04, 1.0
_EARLY_EXIT_RATIO, _SKIP_RATIO, _MIN_SKIPPED_CALL_S = 2.5, 6, 0.05
# In a call this long, waking threads and refilling caches are negligible, so it needs no warm-up.
_LONG_CALL_S = 0.01
_IDLE_TIMEOUT_S = 0.3


class EarlyExitRules(NamedTuple):
    """The data that lets `measure_interleaved` stop sampling an implementation early.

    Attributes:
        baselines: For each peer, the primkey call that it is compared with. Each copy maps to None.
        check_times: The seconds that each implementation took in its correctness check.
        steady_names: The implementations whose check time represents their steady state.
    """

    baselines: dict
    check_times: dict = MappingProxyType({})
    steady_names: tuple = ()


def wait_for_idle_threads():
    """Wait until the spin-waiting threads of the previous implementation are asleep."""
    deadline = time.perf_counter() + _IDLE_TIMEOUT_S
    while time.perf_counter() < deadline:
        # The sleep exceeds a scheduler tick, at which other threads' CPU time is accounted.
        cpu_time = time.process_time()
        time.sleep(0.005)
        if time.process_time() - cpu_time < 0.001:
            return


def pin_worker_threads():
    """Pin the threads of each pool to distinct CPUs, other than the calling thread's.

    Some virtual machines wake a whole pool on one CPU, where a spin barrier takes scheduler ticks.
    A pool's threads have consecutive ids, so round-robin assignment by id separates them.
    """
    first, *others = sorted(allowed := os.sched_getaffinity(0))
    thread_ids = sorted(set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()})
    for thread_id, cpu in zip(thread_ids, itertools.cycle(others)):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread_id, {cpu})
    # The calling thread migrates but is not pinned, because later threads inherit its affinity.
    os.sched_setaffinity(0, {first})
    os.sched_setaffinity(0, allowed)


def measure_interleaved(take_sample, names, rounds, rules=None):
    """Return the median seconds for each of `names`, over up to `rounds` interleaved rounds.

    `take_sample(name)` returns the seconds of one call, and the seconds spent measuring it. With
    `rules`, sampling stops after three long samples, or if another implementation is much faster.
    """
    samples, elapsed = {name: [] for name in names}, dict.fromkeys(names, 0.0)

    def compute_relative_time(name, seconds):
        baseline = samples.get(rules.baselines[name])
        return seconds / statistics.median(baseline) if baseline else seconds

    def compute_slowdown(name):
        """Return the best time of `name` over the median of its fastest competitor."""
        if name not in rules.baselines:
            return 1
        baseline = rules.baselines[name]
        competitors = [
            n for n, m in rules.baselines.items() if samples.get(n) and bool(m) == bool(baseline)
        ]
        if not competitors or not all(samples.get(m) for m in rules.baselines.values() if m):
            return 1
        best = min([*samples[name], rules.check_times.get(name, math.inf)])
        return compute_relative_time(name, best) / min(
            compute_relative_time(n, statistics.median(samples[n])) for n in competitors
        )

    def is_finished(name):
        if rules is None or elapsed[name] > _MAX_TIME_S:
            return elapsed[name] > _MAX_TIME_S
        if not samples[name]:
            slow = name in rules.steady_names and rules.check_times[name] > _MIN_SKIPPED_CALL_S
            return slow and compute_slowdown(name) > _SKIP_RATIO
        has_enough_samples = len(samples[name]) >= 3 and elapsed[name] > _SUFFICIENT_TIME_S
        return has_enough_samples or (
            elapsed[name] > _MIN_TIME_S and compute_slowdown(name) > _EARLY_EXIT_RATIO
        )

    if rules:
        # Slow peers go last, so that there are samples to compare them with.
        slow = {n for n in rules.baselines if rules.check_times.get(n, 0) > _MIN_SKIPPED_CALL_S}
        names = sorted(names, key=lambda name: rules.check_times[name] if name in slow else 0)
    gc.disable()
    try:
        for _ in range(rounds):
            for name in names:
                if not is_finished(name):
                    seconds, cost = take_sample(name)
                    samples[name].append(seconds)
                    elapsed[name] += cost
    finally:
        gc.enable()
    return {name: statistics.median(s or [rules.check_times[name]]) for name, s in samples.items()}


def measure_wall_times(
    calls,
    rounds,
    batch_s,
    synchronize=lambda: None,
    before_batch=lambda: None,
    thread_pools=None,
    rules=None,
):
    """Return the median seconds of each of `calls`, over `rounds` batches of `batch_s` seconds.

    `before_batch` runs before each batch or, given `thread_pools`, whenever the pool changes.
    """
    fastest, last_pool = {}, None

    def time_batch(call, count):
        synchronize()
        start_time = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return (time.perf_counter() - start_time) / count

    def take_sample(name):
        nonlocal last_pool
        start_time = time.perf_counter()
        if thread_pools is None or thread_pools[name] != last_pool:
            before_batch()
            last_pool = thread_pools and thread_pools[name]
        # This first call also wakes the threads and refills the caches.
        first = time_batch(calls[name], 1)
        if min(first, fastest.get(name, first)) > _LONG_CALL_S:
            return first, first
        estimate = min(first, fastest.get(name) or time_batch(calls[name], 1))
        count = max(1, int(batch_s / estimate))
        seconds = time_batch(calls[name], count)
        fastest[name] = min(estimate, seconds)
        return seconds, time.perf_counter() - start_time

    return measure_interleaved(take_sample, list(calls), rounds, rules)


class CapturedGraph:
    """A CUDA graph of `count` calls that rotate through `calls`, captured on the current stream."""

    def __init__(self, calls, count):
        import torch

        self.count, self._graph = count, torch.cuda.CUDAGraph()
        # Outputs stay allocated for one cycle, so that they do not all reuse the same cache lines.
        self._calls, self._results = calls, [None] * len(calls)
        # torch.cuda.graph would collect garbage and empty the allocator's cache on each capture.
        self._graph.capture_begin()
        try:
            for index in range(count):
                self._results[index % len(calls)] = calls[index % len(calls)]()
        finally:
            self._graph.capture_end()

    def __call__(self):
        self._graph.replay()


def measure_device_times(graphs, rounds, rules=None):
    """Return the median device seconds of one call in each of `graphs`, by name."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def take_sample(name):
        # The first replay keeps the device busy while the host queues the second.
        graphs[name]()
        start.record()
        graphs[name]()
        end.record()
        end.synchronize()
        seconds = start.elapsed_time(end) / 1e3
        return seconds / graphs[name].count, 2 * seconds

    return measure_interleaved(take_sample, list(graphs), rounds, rules)
