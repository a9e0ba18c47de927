"""Times the norms against their peers and the floor, a plain copy of the bytes that must move.

    python tests/benchmarks/norms.py --suite group --peers none             for tuning
    python tests/benchmarks/norms.py --device cuda --budget 280 --json gpu.jsonl
    python tests/benchmarks/norms.py --suite random --peers eager,onednn    every feature
    python tests/benchmarks/norms.py --report gpu.jsonl
    python tests/benchmarks/norms.py --report tests/benchmarks/data/cuda/norms.csv

Every result is checked before it is timed. A CPU time is that of the prepared call into `out`; the
speedup over a peer that allocates is that of primkey's allocating call. A GPU time is device time,
from replaying a graph whose inputs cycle through three times the L2 cache, in at most 128 copies.
Workers compile and check concurrently, and all others are paused while one of them times.

With --json, a run skips the cases that the log has. publish.py makes tables of a log.
Set ONEDNN_LIBRARY to the path of libdnnl to time oneDNN.
"""

import argparse
import importlib.util
import itertools
import math
import os
import random
import signal
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from harness import logs, report, suites, workers
from harness.results import evaluate_record, evaluate_run, read_results

from primkey.primitives import get_num_threads

PEERS = {
    "cpu": ("onednn", "eager", "compile", "onnx"),
    "cuda": ("eager", "compile", "liger", "quack", "flashinfer", "fla", "cudnn"),
}
MAX_JOBS = 16


class Options(NamedTuple):
    device: str
    threads: int
    peers: tuple[str, ...]
    arrays: str
    rounds: int
    jobs: int
    budget: float
    compile_only: bool


def make_subset_option(*choices):
    def parse_subset(text):
        names = tuple(text.split(","))
        if set(names) - set(choices):
            raise argparse.ArgumentTypeError(
                f"expected a subset of {','.join(choices)}, got {text}"
            )
        return names

    return {"type": parse_subset, "metavar": ",".join(choices)}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=PEERS, default="cpu")
    add("--suite", **make_subset_option(*suites.SUITES), default=tuple(suites.SUITES))
    add(
        "--dtype",
        **make_subset_option("f32", "bf16", "f16", "s8"),
        help="default: f32 on a CPU, bf16 on a GPU, and random in the random suite",
    )
    add("--layout", **make_subset_option("first", "last"))
    add("--direction", **make_subset_option("forward", "inference", "backward", "step"))
    add("--match", action="append", metavar="WORDS", help="cases with all WORDS in their name")
    add("--sample", type=int, metavar="N", help="only N problems of each suite and type")
    add("--seed", type=int, default=0, help="the seed of the random suite and of --sample")
    add("--peers", **make_subset_option("none", *dict.fromkeys(PEERS["cpu"] + PEERS["cuda"])))
    add("--threads", type=int, default=get_num_threads(), help="for every implementation")
    add("--arrays", choices=("torch", "numpy"), default="torch", help="primkey's CPU array type")
    add("--rounds", type=int, default=5)
    add("--jobs", type=int, help="the number of worker processes")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="the time limit")
    add("--json", metavar="FILE", help="append to this run log, skipping the cases that it has")
    add("--compile-only", action="store_true", help="only fill the compilers' caches")
    add("--list", action="store_true", help="only list the cases")
    add("--report", nargs="+", type=Path, metavar="FILE", help="list a run log or CSV file")
    return parser.parse_args()


def is_installed(peer):
    if peer == "onednn":
        return bool(os.environ.get("ONEDNN_LIBRARY"))
    module = {
        "eager": "torch",
        "compile": "torch",
        "liger": "liger_kernel",
        "onnx": "onnxruntime",
    }.get(peer, peer)
    return importlib.util.find_spec(module) is not None


def choose_options(arguments):
    peers = arguments.peers or tuple(filter(is_installed, PEERS[arguments.device]))
    if missing := [peer for peer in PEERS[arguments.device] if not is_installed(peer)]:
        print(f"not installed: {', '.join(missing)}", file=sys.stderr)
    peers = tuple(peer for peer in peers if peer != "none")
    jobs = arguments.jobs or min(get_num_threads(), MAX_JOBS)
    return Options(
        arguments.device,
        arguments.threads,
        peers,
        arguments.arrays if arguments.device == "cpu" else "torch",
        arguments.rounds,
        jobs,
        arguments.budget,
        arguments.compile_only,
    )


def choose_problems(arguments):
    def is_selected(case):
        return (
            case.layout in (arguments.layout or [case.layout])
            and case.direction in (arguments.direction or [case.direction])
            and any(all(w in str(case) for w in words.split()) for words in arguments.match or [""])
        )

    ranked = []
    for dtype in arguments.dtype or [None]:
        for suite in arguments.suite:
            problems = suites.list_problems(suite, arguments.device, dtype, arguments.seed)
            problems = [
                cases
                for cases in (list(filter(is_selected, directions)) for directions in problems)
                if cases
            ]
            ranks = random.Random(arguments.seed).sample(range(len(problems)), len(problems))
            sample_size = min(arguments.sample or len(problems), len(problems))
            ranked += [
                (rank / sample_size, cases)
                for rank, cases in zip(ranks, problems, strict=True)
                if rank < sample_size
            ]
    # If the run stops early, it has timed the same random fraction of every suite.
    ranked.sort(key=lambda pair: pair[0])
    return [cases for _, cases in ranked]


def print_summary(results, records=()):
    """Print the summary of `results`, and return whether primkey passed every case."""
    details = *report.format_wall_speedups(records), *report.format_failures(records)
    print("", *report.format_summary(results), *details, f"{len(results)} cases timed", sep="\n")
    return not any(result.has_primkey_failure for result in results)


def print_report(path):
    """List every case of a run log or a CSV file, and return whether primkey passed them all."""
    if path.suffix != ".csv":
        run = logs.read_run(path)
        results = evaluate_run(run)
        print(report.format_settings(run.header), *report.format_listing(results), sep="\n")
        return print_summary(results, run.records)
    passed = True
    for threads, group in itertools.groupby(read_results(path), lambda result: result.threads):
        results = list(group)
        settings = {
            name: " and ".join(sorted({getattr(result, name) for result in results}))
            for name in ("hardware", "torch")
        } | ({"threads": threads} if threads else {})
        print(report.format_settings(settings), *report.format_listing(results), sep="\n")
        passed &= print_summary(results)
    return passed


def measure_problems(problems, options, path):
    settings = {name: getattr(options, name) for name in ("device", "threads", "arrays", "peers")}
    case_count, start_time, new_records = sum(map(len, problems)), time.monotonic(), []
    header = settings
    with logs.RunLog(path, settings) as log:
        problems = [
            remaining for cases in problems if (remaining := list(filter(log.needs_timing, cases)))
        ]
        with closing(workers.run_benchmarks(problems, options)) as entries:
            for entry in entries if problems else ():
                if "seconds" in entry:
                    new_records.append(entry)
                    print(report.format_result(evaluate_record(entry, header)), flush=True)
                else:
                    entry |= settings | {"cases": case_count}
                    header = entry
                    print(report.format_settings(header), report.HEADING, sep="\n", flush=True)
                log.append_entry(entry)
    run = log.get_run()
    passed = options.compile_only or print_summary(evaluate_run(run), run.records)
    remaining = sum(map(len, problems)) - len(new_records)
    elapsed_s = time.monotonic() - start_time
    print(f"{len(new_records)} cases in {elapsed_s:.0f} s, {remaining} of {case_count} left")
    print(report.format_stage_times(new_records))
    return passed


def main():
    arguments = parse_arguments()
    if arguments.report:
        return 0 if all(list(map(print_report, arguments.report))) else 1
    problems = choose_problems(arguments)
    if not problems:
        return "no case matches"
    if arguments.list:
        print(*(f"{case.suite}: {case}" for cases in problems for case in cases), sep="\n")
        return 0
    # Raise SystemExit on SIGTERM, so that cleanup kills the workers, including paused ones.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    path = None if arguments.compile_only else arguments.json
    try:
        return 0 if measure_problems(problems, choose_options(arguments), path) else 1
    except (logs.MismatchError, workers.WorkerError) as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
