"""Measures the wall time of a call, and of the memory copy that is its baseline."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from primkey.primitives import get_num_threads
from primkey.primitives.testing.array_libraries import NumPyLibrary

_BATCH_COUNT = 5


def measure_call_seconds(
    call: Callable[[], object], library: NumPyLibrary, budget_s: float
) -> float:
    """Return the median time per `call` over several batches that total about `budget_s`."""

    def measure_batch(call_count: int) -> float:
        library.synchronize_device()
        start_time = time.perf_counter()
        for _ in range(call_count):
            call()
        library.synchronize_device()
        return (time.perf_counter() - start_time) / call_count

    measure_batch(1)
    call_count = max(1, int(budget_s / _BATCH_COUNT / measure_batch(1)))
    return statistics.median(measure_batch(call_count) for _ in range(_BATCH_COUNT))


def measure_copy_seconds(moved_bytes: int, library: NumPyLibrary, budget_s: float) -> float:
    """Return the time of a copy that reads plus writes `moved_bytes`, on primkey's thread count."""
    source, destination = (
        library.upload_array(np.ones(moved_bytes // 2, np.uint8)) for _ in range(2)
    )
    serial_seconds = measure_call_seconds(
        lambda: library.copy_array(destination, source), library, budget_s
    )
    thread_count = get_num_threads()
    if library.device != "cpu" or thread_count == 1:
        return serial_seconds
    chunks = np.array_split(destination, thread_count), np.array_split(source, thread_count)
    with ThreadPoolExecutor(thread_count) as pool:
        parallel_seconds = measure_call_seconds(
            lambda: list(pool.map(np.copyto, *chunks)), library, budget_s
        )
    return min(serial_seconds, parallel_seconds)
