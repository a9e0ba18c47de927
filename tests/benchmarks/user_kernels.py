"""Compares ways to cache a user's function: warm start, call cost, and the edits that each misses.

joblib stores a function's results, not its machine code, so it wraps the plain Python function and
is compared with `cached`. Each warm start is a new process, timed from the import of the cache to
the first result, with NumPy loaded. `--cpu-time` suits a loaded machine.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import hardware

# Each defines the decorator `store`, and `helper` for the functions that a stored one calls.
PLAIN_HELPER = "helper = lambda function: function"
TOOLS = {
    "primkey njit": "from primkey.primitives.cache import njit as store\nhelper = store",
    "numba cache=True": "import functools, numba\nhelper = numba.njit\n"
    "store = functools.partial(numba.njit, cache=True)",
    "primkey cached": f"from primkey.primitives.cache import cached as store\n{PLAIN_HELPER}",
    "joblib Memory": f"import joblib, os\n{PLAIN_HELPER}\n"
    "store = joblib.Memory(os.environ['JOBLIB_DIR'], verbose=0).cache",
}
COMPILERS = ("primkey njit", "numba cache=True")
WARM_START_GOAL, CALL_COST_GOAL = 6, 1.5

TIMED_PROGRAM = """
import json, sys, time, timeit
import numpy as np

x, out = np.ones((4, 8)), np.full((4, 8), 2.0)  # a call leaves `out` equal, for result caches
started = time.{clock}()
from tool import store

@store
def scale_rows(x, factor, out):
    for row in range(x.shape[0]):
        for column in range(x.shape[1]):
            out[row, column] = x[row, column] * factor
    return out[0, 0]

assert scale_rows(x, 2.0, out) == 2
start_s = time.{clock}() - started
timer = timeit.Timer("scale_rows(x, 2.0, out)", globals=globals(), timer=time.{clock})
call_count = int(sys.argv[1])
call_s = min(timer.repeat(5, call_count)) / call_count if call_count else None
print(json.dumps([start_s, call_s]))
"""

# Each edit has its own function, in its own file, since numba checks the file's modification time.
# It replaces the first text with the second. `settings` is the user's module of constants.
EDITS = {
    "the function itself": ("def f(x): return x + 1", "x + 1", "x + 2"),
    "a helper in the same file": (
        "@helper\ndef g(x): return x + 1\n@store\ndef f(x): return g(x)",
        "x + 1",
        "x + 2",
    ),
    "a helper in another module": ("def f(x): return settings.scale(x)", "x * 11", "x * 12"),
    "a global": ("N = settings.GLOBAL\n@store\ndef f(x): return x + N", "L = 1", "L = 2"),
    "a closure value": (
        "def make(n):\n @store\n def f(x): return x + n\n return f\nf = make(settings.CLOSURE)",
        "CLOSURE = 1",
        "CLOSURE = 2",
    ),
    "a default": ("def f(x, n=settings.DEFAULT): return x + n", "DEFAULT = 1", "DEFAULT = 2"),
    "a NumPy constant": ("def f(x): return x + settings.TABLE[0]", "[1.0]", "[2.0]"),
    "an option": (
        "@store(error_model=settings.MODEL)\ndef f(x): return 1 / (x - 1)",
        "'numpy'",
        "'python'",
    ),
    "a library's version": ("import lib\n@store\ndef f(x): return lib.add(x)", "x + 21", "x + 22"),
    "a file, after import": ("def f(x): return x + 31", None, None),
}
SETTINGS = """
import numpy as np
from tool import helper
GLOBAL = 1
CLOSURE = 1
DEFAULT = 1
TABLE = np.array([1.0])
MODEL = 'numpy'
@helper
def scale(x): return x * 11
"""
# The first run edits the last case's file between its import and its call.
STALENESS_PROGRAM = """
import importlib, json, pathlib, sys

results = []
for name in sys.argv[1:]:
    module = importlib.import_module(name)
    path = pathlib.Path(module.__file__)
    if "x + 31" in path.read_text():
        path.write_text(path.read_text().replace("x + 31", "x + 32"))
    try:
        results.append(repr(float(module.f(1.0))))
    except ZeroDivisionError:
        results.append("raises")
print(json.dumps(results))
"""


def run_program(directory, name, *arguments, writes_bytecode=True):
    """Run the script `name` with every cache in `directory`, and return its JSON output."""
    environment = os.environ | {
        variable: str(directory / variable)
        for variable in ("PRIMKEY_CACHE_DIR", "NUMBA_CACHE_DIR", "JOBLIB_DIR")
    }
    environment["PRIMKEY_CACHE_SOURCES"] = ""
    environment["PYTHONDONTWRITEBYTECODE"] = "" if writes_bytecode else "1"
    command = [sys.executable, str(directory / name), *arguments]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def measure_times(directories, clock, rounds):
    """Return each tool's median warm start and its time per call, in seconds."""
    samples = {name: [] for name in directories}
    for directory in directories.values():
        (directory / "timed.py").write_text(TIMED_PROGRAM.format(clock=clock))
    for round_index in range(-1, rounds):  # the first round fills the caches
        for name, directory in directories.items():
            call_count = (round_index == 0) * (100_000 if name in COMPILERS else 200)
            times = run_program(directory, "timed.py", str(call_count))
            samples[name] += [times] * (round_index >= 0)
    return {
        name: (statistics.median(start_s for start_s, _ in times), times[0][1])
        for name, times in samples.items()
    }


def write_library(directory, version, source):
    for metadata in directory.glob("*.dist-info"):
        shutil.rmtree(metadata)
    (directory / "lib.py").write_text(source)
    (directory / f"lib-{version}.dist-info").mkdir()
    (directory / f"lib-{version}.dist-info" / "RECORD").write_text("lib.py,,\n")


def find_stale_edits(directory, is_compiler):
    """Return, for each edit that applies, whether the result after it is the one before it."""
    edits = {name: edit for name, edit in EDITS.items() if is_compiler or name != "an option"}
    modules = [f"case_{index}" for index in range(len(edits))]
    for module, (source, _, _) in zip(modules, edits.values(), strict=True):
        decorator = "" if "@store" in source else "@store\n"
        header = "import settings\nfrom tool import helper, store\n"
        (directory / f"{module}.py").write_text(f"{header}{decorator}{source}\n")
    (directory / "settings.py").write_text(SETTINGS)
    (directory / "staleness.py").write_text(STALENESS_PROGRAM)
    write_library(directory, "1.0", "from tool import helper\n@helper\ndef add(x): return x + 21\n")
    # Python's own bytecode cache would miss an edit within one second.
    before = run_program(directory, "staleness.py", *modules, writes_bytecode=False)
    for module, (_, old, new) in zip(modules, edits.values(), strict=True):
        for path in (directory / f"{name}.py" for name in (module, "settings", "lib") if old):
            if old in path.read_text():
                path.write_text(path.read_text().replace(old, new))
    write_library(directory, "1.1", (directory / "lib.py").read_text())
    after = run_program(directory, "staleness.py", *modules, writes_bytecode=False)
    return {name: old == new for name, old, new in zip(edits, before, after, strict=True)}


def print_report(times, staleness):
    def print_row(heading, cells):
        print(f"{heading:<28}" + "".join(f"{cell:>18}" for cell in cells))

    print_row("", TOOLS)
    print_row("warm start", (f"{times[name][0] * 1e3:.1f} ms" for name in TOOLS))
    print_row("call", (f"{times[name][1] * 1e6:.3f} µs" for name in TOOLS))
    words = {True: "STALE", False: "seen", None: "-"}
    for edit in EDITS:
        print_row(edit, (words[staleness[name].get(edit)] for name in TOOLS))
    (start_s, call_s), (peer_start_s, peer_call_s) = (times[name] for name in COMPILERS)
    speedup, cost = peer_start_s / start_s, call_s / peer_call_s
    verdicts = {True: "met", False: "NOT met"}
    print(
        f"njit starts {speedup:.1f}× as fast as numba; "
        f"goal {WARM_START_GOAL}×: {verdicts[speedup >= WARM_START_GOAL]}\n"
        f"its call takes {cost:.2f}× numba's time; "
        f"goal {CALL_COST_GOAL}×: {verdicts[cost <= CALL_COST_GOAL]}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--json", metavar="FILE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directories = {name: Path(temporary, str(index)) for index, name in enumerate(TOOLS)}
        for name, directory in directories.items():
            directory.mkdir()
            (directory / "tool.py").write_text(TOOLS[name])
        clock = "thread_time" if arguments.cpu_time else "perf_counter"
        times = measure_times(directories, clock, arguments.rounds)
        staleness = {
            name: find_stale_edits(directory, name in COMPILERS)
            for name, directory in directories.items()
        }
    machine = hardware.describe_machine("cpu")
    print(machine)
    print_report(times, staleness)
    if arguments.json:
        results = {"hardware": machine, "seconds": times, "stale": staleness}
        Path(arguments.json).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
