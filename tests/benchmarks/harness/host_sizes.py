"""Host time at changing sizes: the first call at a size, and rotations over many sizes.

Each `set_up_*` function compiles and checks, and returns a generator function of result rows.
"""

import itertools
import multiprocessing
import os
import statistics
import time
from pathlib import Path

from .host_norms import VariableSizeNorm, list_rotation_sizes

SHORT_ROTATION, LONG_ROTATION = 5_000, 100_000
_TIMED_SIZE_COUNT = 400
_MIN_SIZE_COUNT = 40  # visited even if compilation has used up the budget
_CHUNK_LENGTH = 20  # sizes between synchronizations; far fewer launches than the GPU's queue holds
_WARMUP_SIZE = (2, 27, 55)  # not in `list_new_sizes`


def read_resident_mib():
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return page_count * os.sysconf("SC_PAGE_SIZE") / 2**20


def visit_sizes(norm, sizes, deadline):
    """Call primkey once at each of `sizes` until `deadline`, and return the number of calls."""
    for index, size in enumerate(sizes):
        if index >= _MIN_SIZE_COUNT and time.monotonic() > deadline:
            return index
        norm.bind_call("primkey", *norm.make_inputs(size))()
    return len(sizes)


def time_sizes(norm, sizes, budget_s):
    """Return statistics of the microseconds of one call at each of `sizes`, within `budget_s`.

    "repeated" is primkey's call directly after a call at the same size, so it has the same kernel
    time as "primkey". The clock does not wait for the GPU.
    """
    samples = {"primkey": [], "eager": [], "repeated": []}
    deadline = time.monotonic() + budget_s
    for chunk in itertools.batched(sizes, _CHUNK_LENGTH):
        inputs = [norm.make_inputs(size) for size in chunk]
        for name, microseconds in samples.items():
            calls = [norm.bind_call("eager" if name == "eager" else "primkey", *i) for i in inputs]
            norm.synchronize()
            for call in calls:
                if name == "repeated":
                    call()
                start_ns = time.perf_counter_ns()
                call()
                microseconds.append((time.perf_counter_ns() - start_ns) / 1e3)
        if time.monotonic() > deadline:
            break
    row = {"calls": len(samples["primkey"])}
    for name in ("primkey", "eager"):
        row[f"{name}_us"] = statistics.median(samples[name])
        row[f"{name}_mean_us"] = statistics.fmean(samples[name])
        row[f"{name}_max_us"] = max(samples[name])
    row["repeated_us"] = statistics.median(samples["repeated"])
    return row | {"speedup": row["eager_us"] / row["primkey_us"]}


def _compile_new_sizes(norm_arguments, deadline, compiled_count):
    norm = VariableSizeNorm(*norm_arguments)
    compiled_count.value = visit_sizes(norm, norm.list_new_sizes(), deadline)
    os._exit(0)  # PyTorch's autograd threads can abort the interpreter's finalization


def set_up_new_sizes(options, name, has_backward):
    """A child process fills the disk cache, so the first calls load kernels but compile none."""
    norm_arguments = name, has_backward, options.device
    context = multiprocessing.get_context("spawn")
    compiled_count, deadline = context.Value("i"), time.monotonic() + options.warmup_budget
    compiler = context.Process(
        target=_compile_new_sizes, args=(norm_arguments, deadline, compiled_count)
    )
    compiler.start()
    norm = VariableSizeNorm(*norm_arguments)
    norm.check_result(_WARMUP_SIZE)
    compiler.join()
    if compiler.exitcode:
        raise RuntimeError(f"the compiling process exited with status {compiler.exitcode}")
    sizes = norm.list_new_sizes()[: compiled_count.value]

    def measure_rows():
        for contestant in norm.functions:
            call = norm.bind_call(contestant, *norm.make_inputs(_WARMUP_SIZE))
            for _ in range(_CHUNK_LENGTH):
                call()
        row = time_sizes(norm, sizes, options.budget)
        norm.check_result(sizes[0])
        yield row

    return measure_rows


def set_up_rotations(options, name, has_backward):
    """The warm-up is the first cycle. If it exceeds its budget, `shapes` is less than `rotation`.

    Resident memory grows by loaded kernels too, so the second half of a cycle is also reported.
    """
    deadline = time.monotonic() + options.warmup_budget
    norm = VariableSizeNorm(name, has_backward, options.device)
    sizes = list_rotation_sizes(LONG_ROTATION)
    norm.check_result(_WARMUP_SIZE)
    visited_count, resident_mib = 0, {0: read_resident_mib()}
    for end in (SHORT_ROTATION // 2, SHORT_ROTATION, LONG_ROTATION // 2, LONG_ROTATION):
        visited_count += visit_sizes(norm, sizes[visited_count:end], deadline)
        resident_mib[end] = read_resident_mib()
    norm.synchronize()

    def time_rotation(length, shape_count):
        row = time_sizes(norm, sizes[: min(shape_count, _TIMED_SIZE_COUNT)], options.budget)
        norm.check_result(sizes[0])
        growth = {
            "rss_growth_mib": resident_mib[length] - resident_mib[0],
            "second_half_mib": resident_mib[length] - resident_mib[length // 2],
        }
        return {"rotation": length, "shapes": shape_count} | row | growth

    def measure_rows():
        yield time_rotation(LONG_ROTATION, visited_count)
        short_sizes = sizes[: min(SHORT_ROTATION, visited_count)]
        shape_count = visit_sizes(norm, short_sizes, time.monotonic() + 2 * options.budget)
        yield time_rotation(SHORT_ROTATION, shape_count)

    return measure_rows
