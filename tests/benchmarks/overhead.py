"""Measures the host time of small calls, beside PyTorch eager.

python tests/benchmarks/overhead.py --device cuda --json overhead.json
python tests/benchmarks/overhead.py --parts new_sizes rotations --norms rms group+silu

  new_sizes  the first call at a size that the process has not seen
  rotations  the steady state over 5,000 and 100,000 shapes, and the growth of resident memory
  tensors    a repeated call on tensors: function, prepared, backward and layer
  arrays     a repeated call on NumPy or CuPy arrays
  compiled   a repeated call under torch.compile

Each case has its own process, so a failure loses only that case. All compile concurrently, then
are timed one at a time. Times are medians unless named otherwise; speedup is relative to eager.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path

from harness import hardware, host_norms, host_repeats, host_sizes, timing

SIZE_PARTS = {"new_sizes": host_sizes.set_up_new_sizes, "rotations": host_sizes.set_up_rotations}
REPEAT_PARTS = {
    "tensors": host_repeats.set_up_tensors,
    "arrays": host_repeats.set_up_arrays,
    "compiled": host_repeats.set_up_compiled,
}
PARTS = SIZE_PARTS | REPEAT_PARTS
DIRECTIONS = {"forward": False, "forward+backward": True}
ROW_TIMEOUT_S = 30


def list_cases(options):
    """Yield the part, the label and the set-up arguments of each selected case."""
    for part, norm in itertools.product(options.parts, options.norms):
        if part in SIZE_PARTS:
            for direction in options.directions:
                yield part, f"{norm} {direction}", (norm, DIRECTIONS[direction])
        else:
            names = [name for name in host_repeats.PROBLEMS if name.split()[0] == norm]
            yield from ((part, name, (name,)) for name in names)


def serve_case(pipe, warmup_semaphore, options, part, arguments):
    """Send None after the warm-up. On request, send each result row and then None."""
    try:
        with warmup_semaphore:
            measure_rows = PARTS[part](options, *arguments)
        pipe.send(None)
        pipe.recv()
        if options.device == "cpu":
            timing.pin_worker_threads()
        for row in measure_rows():
            pipe.send(row)
        pipe.send(None)
        pipe.recv()  # Destroying a CUDA context now would disturb the timing of the next case.
    except Exception:
        pipe.send({"failed": traceback.format_exc()})


def receive_rows(pipe):
    """Yield the rows of a case that has finished or failed its warm-up."""
    try:
        if failure := pipe.recv():
            yield failure
            return
        pipe.send("start")
        while pipe.poll(ROW_TIMEOUT_S):
            if (row := pipe.recv()) is None:
                return
            yield row
            if "failed" in row:
                return
        yield {"failed": f"no result within {ROW_TIMEOUT_S} s"}
    except (EOFError, OSError):
        yield {"failed": "the worker process exited"}


def run_cases(options):
    """Yield the result rows of all selected cases."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    warmup_semaphore, workers = context.Semaphore(options.jobs), {}
    deadline = time.monotonic() + options.timeout
    try:
        for part, label, arguments in list_cases(options):
            pipe, child_pipe = context.Pipe()
            process = context.Process(
                target=serve_case, args=(child_pipe, warmup_semaphore, options, part, arguments)
            )
            process.start()
            child_pipe.close()
            workers[part, label] = process, pipe
        timed_out = set()
        for case, (process, pipe) in workers.items():
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                timed_out.add(case)
                process.kill()
        timeout_row = {"failed": f"the warm-up exceeded --timeout {options.timeout}"}
        for (part, label), (process, pipe) in workers.items():
            for row in [timeout_row] if (part, label) in timed_out else receive_rows(pipe):
                yield {"part": part, "case": label} | row
                if "failed" in row:
                    process.kill()
    finally:
        for process, _ in workers.values():
            process.kill()
        for process, _ in workers.values():
            process.join()


def format_line(cells):
    """Return a table line from (column name, value) pairs."""
    texts = []
    for column, value in cells:
        text = f"{value:.2f}" if isinstance(value, float) else str(value)
        texts.append(text.ljust(28) if column in ("case", "call") else text.rjust(len(column) + 3))
    return "".join(texts)


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--norms", nargs="+", choices=host_norms.NORMS, default=list(host_norms.NORMS))
    add("--directions", nargs="+", choices=DIRECTIONS, default=list(DIRECTIONS))
    add("--budget", type=float, default=0.5, help="seconds of timing for a row of changing sizes")
    add(
        "--warmup-budget",
        type=float,
        help="seconds for a case to visit its sizes; cuda 25, cpu 300",
    )
    add("--timeout", type=float, help="seconds for all warm-ups; cuda 60, cpu 3600")
    add("--jobs", type=int, default=3 * os.cpu_count(), help="cases that warm up at once")
    add("--json", type=Path, help="rewritten after each result")
    options = parser.parse_args()
    warmup_budget, timeout = (25, 60) if options.device == "cuda" else (300, 3600)
    options.warmup_budget = options.warmup_budget or warmup_budget
    options.timeout = options.timeout or timeout
    return options


def main():
    options, rows, last_part = parse_options(), [], None
    machine = hardware.describe_machine(options.device)
    print(machine, flush=True)
    for row in run_cases(options):
        rows.append(row)
        if options.json:
            options.json.write_text(json.dumps({"hardware": machine, "rows": rows}, indent=1))
        if "failed" in row:
            print(f"{row['part']}, {row['case']} failed: {row['failed']}", flush=True)
            continue
        cells = {column: value for column, value in row.items() if column != "part"}
        if row["part"] != last_part:
            last_part = row["part"]
            print(f"\n{last_part}\n{format_line((column, column) for column in cells)}")
        print(format_line(cells.items()), flush=True)
    return any("failed" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
