"""Measures how the cache scales, and stress-tests it with killed processes and corrupted files.

python tests/benchmarks/cache.py scale [--entries 100 10000 100000]
python tests/benchmarks/cache.py race [--processes 32] [--seconds 30]
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

from primkey.primitives.cache import CacheWarning, KernelCache
from primkey.serial import digest, record

PAYLOAD_BYTES = 6144  # a typical CPU kernel
SAMPLES = 1000
STRESS_KEY_COUNT, STRESS_MAX_ENTRIES = 300, 200
HANG_TIMEOUT_S = 30
CALLS, WRONG, RAISED, SLOWEST_MS = FIELDS = range(4)


@record("benchmarks.cache.Key")
class Key:
    width: int
    target: str = "znver5"

    @property
    def label(self):
        return f"rms_norm f32[{self.width}]"


def make_payload(key):
    return digest(key) * (PAYLOAD_BYTES // 16)


def get_payload(cache, key):
    return cache.get_or_build(key, lambda: make_payload(key))


def time_calls_us(call, arguments):
    times = []
    for argument in arguments:
        start_time = time.perf_counter()
        call(argument)
        times.append((time.perf_counter() - start_time) * 1e6)
    return times


def measure_cache_size(directory, entries):
    """Return the times of a full cache of size `entries`, in which inserts cause eviction."""
    cache = KernelCache(directory / "cache", sources=(), max_entries=entries, no_compile=False)
    for key in map(Key, range(entries)):
        cache.put(key, make_payload(key), keep=False)
    cache.export_bundle(directory / "bundle")
    bundled = KernelCache(directory / "other", sources=[directory / "bundle"])
    cached_keys = [Key(random.randrange(entries)) for _ in range(SAMPLES)]
    hit = time_calls_us(lambda key: get_payload(cache, key), cached_keys)
    bundle_hit = time_calls_us(lambda key: get_payload(bundled, key), cached_keys)
    listing = time_calls_us(lambda _: cache.entries(), range(3))
    command = [sys.executable, "-c", "from primkey.primitives.cli import main; main()"]
    command += ["cache", "list", "--cache", cache.path]
    cli_listing = time_calls_us(
        lambda _: subprocess.run(command, stdout=subprocess.DEVNULL, check=True), range(3)
    )
    new_keys = map(Key, range(entries, entries + max(SAMPLES, entries // 5)))
    start_time = time.process_time()
    insert = time_calls_us(lambda key: get_payload(cache, key), new_keys)
    insert_cpu = (time.process_time() - start_time) * 1e6 / len(insert)
    assert cache.stats().entries <= entries
    median = statistics.median
    return {
        "entries": entries,
        "hit_us": median(hit),
        "bundle_hit_us": median(bundle_hit),
        "insert_us": median(insert),
        "insert_mean_us": statistics.mean(insert),
        "insert_cpu_us": insert_cpu,
        "insert_max_ms": max(insert) / 1e3,
        "listing_ms": median(listing) / 1e3,
        "command_ms": median(cli_listing) / 1e3,
    }


def measure_scaling(sizes):
    for entries in sizes:
        with tempfile.TemporaryDirectory() as directory:
            yield print_row(measure_cache_size(Path(directory), entries))


def print_row(row):
    print(", ".join(f"{name}: {value:.6g}" for name, value in row.items()), flush=True)
    return row


def run_stress_worker(directory, deadline, counters):
    """Load random keys and check each payload. `counters` is shared memory that survives a kill."""
    warnings.simplefilter("ignore", CacheWarning)
    random.seed(os.getpid())
    cache = KernelCache(
        directory, sources=(), max_entries=STRESS_MAX_ENTRIES, max_loaded=8, no_compile=False
    )
    while time.monotonic() < deadline:
        key, start_time = Key(random.randrange(STRESS_KEY_COUNT)), time.monotonic()
        try:
            loaded = cache.load(key, lambda key=key: time.sleep(0.02) or make_payload(key), bytes)
            counters[WRONG] += loaded.value != make_payload(key)
        except Exception as error:
            print(f"raised: {error!r:.200}", file=sys.stderr)
            counters[RAISED] += 1
        counters[CALLS] += 1
        counters[SLOWEST_MS] = max(counters[SLOWEST_MS], int((time.monotonic() - start_time) * 1e3))


def corrupt_random_file(directory):
    """Corrupt or delete one entry or state file, and return whether there was one."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        files = list(directory.glob("entries/*.pkentry"))
        path = random.choice(files if random.random() < 0.9 else list(directory.glob("state/*")))
        data, corruption = (
            path.read_bytes(),
            random.choice(["truncated", "flipped", "swapped", "deleted"]),
        )
        offset = random.randrange(len(data) or 1)
        if corruption == "deleted":
            path.unlink()
        elif corruption == "swapped":
            path.write_bytes(random.choice(files).read_bytes())
        elif corruption == "truncated":
            os.truncate(path, offset)
        else:
            path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        return True
    return False


def run_stress_test(processes, seconds):
    """Return the number of each kind of fault that was injected, and of each outcome."""
    context, events = multiprocessing.get_context("fork"), Counter(killed=0, stopped=0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, deadline = Path(temporary_directory, "cache"), time.monotonic() + seconds
        all_counters = [context.RawArray("q", len(FIELDS)) for _ in range(processes)]

        def start_worker(worker_index):
            process = context.Process(
                target=run_stress_worker, args=(directory, deadline, all_counters[worker_index])
            )
            process.start()
            return process

        workers, stopped = [start_worker(worker_index) for worker_index in range(processes)], []
        while time.monotonic() < deadline:
            time.sleep(0.01)
            events["corrupted"] += corrupt_random_file(directory)
            worker_index, draw = random.randrange(processes), random.random()
            if draw < 0.12:
                events["killed" if draw < 0.11 else "stopped"] += 1
                if draw < 0.11:
                    workers[worker_index].kill()
                    workers[worker_index].join()
                else:
                    os.kill(workers[worker_index].pid, signal.SIGSTOP)
                    stopped.append(workers[worker_index])
                workers[worker_index] = start_worker(worker_index)
        for process in workers:
            process.join(max(deadline + HANG_TIMEOUT_S - time.monotonic(), 0))
        hung = sum(process.is_alive() for process in workers)
        crashed = sum(bool(process.exitcode) for process in workers)
        for process in workers + stopped:
            process.kill()
            process.join()
        entry_count = KernelCache(directory, sources=()).stats().entries
    calls, wrong, raised = (
        sum(counters[field] for counters in all_counters) for field in (CALLS, WRONG, RAISED)
    )
    slowest_ms = max(counters[SLOWEST_MS] for counters in all_counters)
    outcomes = {"calls": calls, "wrong": wrong, "raised": raised, "hung": hung, "crashed": crashed}
    outcomes |= {"slowest_ms": slowest_ms, "entries": entry_count}
    return print_row({"processes": processes, "seconds": seconds, **events, **outcomes})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["scale", "race"], help="default: both")
    parser.add_argument("--entries", type=int, nargs="+", default=[100, 10_000, 100_000])
    parser.add_argument("--processes", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--json", type=Path)
    options, results = parser.parse_args(), {}
    if options.part != "race":
        results["scale"] = list(measure_scaling(options.entries))
    if options.part != "scale":
        results["race"] = race = run_stress_test(options.processes, options.seconds)
        if not race["calls"] or any(race[name] for name in ("wrong", "raised", "hung", "crashed")):
            sys.exit("the stress test failed")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
