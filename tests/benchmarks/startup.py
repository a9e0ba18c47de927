"""Measures the time from import to the first group norm + SiLU, with a cold or a warm cache.

Each sample is a new process. NumPy is loaded before the clock starts, and on a GPU so are PyTorch
and its CUDA context. The time is wall time, so it includes primkey's compiler subprocess.
`--cpu-time` counts the main thread's CPU time instead, for warm starts on a loaded machine.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import hardware

PROGRAM = """
import time
import numpy as np

rng = np.random.default_rng(0)
x, w, b = (rng.standard_normal(shape, "f4") for shape in ((2, 64, 16, 16), 64, 64))
{before}
started = time.{clock}()
{timed}
{wait}
print(time.{clock}() - started, float(abs(y).sum()))
"""
ON_GPU = """
import torch
x, w, b = (torch.from_numpy(array).cuda() for array in (x, w, b))
torch.cuda.synchronize()
"""
IMPLEMENTATIONS = {
    "primkey": """
from primkey.primitives import group_norm, ops
y = group_norm(x, 32, w, b, post_ops=[ops.silu()])
""",
    "numba": """
import numba

@numba.njit(cache=True)
def group_norm_silu(x, groups, w, b):
    y, size = np.empty_like(x), x.shape[1] // groups
    for n in range(len(x)):
        for first in range(0, x.shape[1], size):
            group = x[n, first : first + size]
            mean, scale = group.mean(), 1 / np.sqrt(group.var() + 1e-5)
            for c in range(first, first + size):
                for i in range(x.shape[2]):
                    value = (x[n, c, i] - mean) * scale * w[c] + b[c]
                    y[n, c, i] = value / (1 + np.exp(-value))
    return y

y = group_norm_silu(x.reshape(2, 64, -1), 32, w, b)
""",
    "compile": """
import torch
import torch.nn.functional as F
norm = torch.compile(lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), dynamic=False)
y = norm(*map(torch.as_tensor, (x, w, b)))
""",
}
GOALS = {("warm", "numba"): 6, ("warm", "compile"): 50, ("cold", "compile"): 3}
CACHE_VARIABLES = (
    "PRIMKEY_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


def time_new_process(directory, name):
    """Return the seconds to the first output, and its checksum, with all caches in `directory`."""
    caches = {variable: str(directory / name / variable) for variable in CACHE_VARIABLES}
    # Inductor stores its precompiled headers in TMPDIR, regardless of its cache directory.
    environment = (
        os.environ | caches | {"PRIMKEY_CACHE_SOURCES": "", "TMPDIR": str(directory / name)}
    )
    command = [sys.executable, "-P", str(directory / f"{name}_start.py")]
    process = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return tuple(map(float, process.stdout.split()[-2:]))


def measure_startup_times(names, device, clock, cold_rounds, warm_rounds):
    samples = {state: {name: [] for name in names} for state in ("cold", "warm")}
    checksums = []
    gpu = {"before": ON_GPU, "wait": "torch.cuda.synchronize()"}
    parts = gpu if device == "cuda" else dict.fromkeys(gpu, "")
    for remaining in reversed(range(cold_rounds)):
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            for name in names:
                (directory / name).mkdir(0o700)
                program = PROGRAM.format(timed=IMPLEMENTATIONS[name], clock=clock, **parts)
                (directory / f"{name}_start.py").write_text(program)
            for state in ["cold"] + ["warm"] * (0 if remaining else warm_rounds):
                for name in names:
                    seconds, checksum = time_new_process(directory, name)
                    samples[state][name].append(seconds)
                    checksums.append(checksum)
    if not all(math.isclose(checksum, checksums[0], rel_tol=1e-4) for checksum in checksums):
        sys.exit(f"the output checksums differ: {checksums}")
    return {
        state: {name: statistics.median(elapsed) for name, elapsed in by_name.items()}
        for state, by_name in samples.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--peers", nargs="*", choices=("numba", "compile"))
    parser.add_argument("--cold-rounds", type=int, default=1)
    parser.add_argument("--warm-rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--json", metavar="FILE")
    arguments = parser.parse_args()
    peers = arguments.peers
    if peers is None:
        peers = ["numba", "compile"] if arguments.device == "cpu" else ["compile"]
    rounds = arguments.cold_rounds, arguments.warm_rounds
    clock = "thread_time" if arguments.cpu_time else "perf_counter"
    results = measure_startup_times(["primkey", *peers], arguments.device, clock, *rounds)

    machine = hardware.describe_machine(arguments.device)
    print(machine)
    for state, seconds in results.items():
        for name, elapsed in seconds.items():
            text, ratio = f"{state} {name:<8}{elapsed * 1e3:10.1f} ms", elapsed / seconds["primkey"]
            if name != "primkey":
                text += f"{ratio:8.1f}×"
            if goal := GOALS.get((state, name)):
                text += f"  goal {goal}×: {'met' if ratio >= goal else 'NOT met'}"
            print(text)
    if arguments.json:
        Path(arguments.json).write_text(json.dumps({"hardware": machine, **results}, indent=1))


if __name__ == "__main__":
    main()
