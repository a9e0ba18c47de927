"""The result of each benchmark case, and the CSV files that store the results of one run."""

import csv
import functools
import math
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import get_args

from . import logs
from .cases import Case
from .suites import SUITES

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
PRIMKEY_NAMES = ("primkey:out", "primkey")
NOISE_FACTOR, SLACK_US = 1.03, 2
SPEEDUP_GOAL, FLOOR_GOAL = 2, 1.15


@dataclass(frozen=True)
class Result:
    """One row of a machine's CSV file. An empty cell is a value that was not recorded.

    Attributes:
        torch: The PyTorch version.
        threads: The CPU thread count, or None on a GPU.
        time_us: primkey's time, into `out` on a CPU. None if primkey failed.
        floor_us: The time of a plain copy of `moved_bytes`.
        allocating_us: primkey's time on a CPU when it allocates its output.
        peer: The peer over which primkey has the lowest speedup. A peer that allocates its output
            is compared with `allocating_us`.
        goal: "met", "missed", or "slower" if a peer is faster by more than the noise.
        wall_speedup: On a GPU, the speedup over the best peer in wall time.
        extra_bytes: The peak temporary memory of a call, excluding its outputs.
        failed: The implementations that raised or returned a wrong result, separated by spaces.
    """

    hardware: str
    torch: str
    threads: int | None
    suite: str
    name: str
    moved_bytes: int | None = None
    time_us: float | None = None
    floor_us: float | None = None
    floor_ratio: float | None = None
    allocating_us: float | None = None
    peer: str = ""
    peer_us: float | None = None
    speedup: float | None = None
    goal: str = ""
    eager_us: float | None = None
    compile_us: float | None = None
    wall_speedup: float | None = None
    extra_bytes: int | None = None
    failed: str = ""

    @functools.cached_property
    def case(self):
        return Case.from_name(self.suite, self.name)

    @property
    def key(self):
        return self.threads, self.suite, self.name

    @property
    def has_primkey_failure(self):
        return self.time_us is None or bool(set(PRIMKEY_NAMES) & set(self.failed.split()))


def _compute_goal_gap(time_us, floor_us, speedup):
    floor_gap = time_us / (FLOOR_GOAL * floor_us + SLACK_US)
    return min(floor_gap, SPEEDUP_GOAL / speedup if speedup else math.inf)


def _compute_slowdown(primkey_us, peer_us, threads):
    """Return a ratio above 1 if the peer is faster by more than the noise."""
    return primkey_us / (NOISE_FACTOR * peer_us + (SLACK_US if threads else 0))


def evaluate_record(record, header):
    """Return the `Result` of a case's `record` in a run log with this `header`."""
    threads = None if "gpu" in header else header["threads"]
    common = {
        "hardware": header.get("gpu") or header.get("cpu", ""),
        "torch": header.get("torch", ""),
        "threads": threads,
        "suite": record["suite"],
        "name": record["name"],
        "moved_bytes": record.get("bytes"),
        "extra_bytes": record.get("extra_bytes"),
        "failed": " ".join(record["faults"]),
    }
    times_us = {name: seconds * 1e6 for name, seconds in record["seconds"].items()}
    time_us = next((times_us[name] for name in PRIMKEY_NAMES if name in times_us), None)
    if time_us is None:
        return Result(**common)
    primkey_us_by_peer = {
        name: time_us if name in record["preallocated"] else times_us.get("primkey", time_us)
        for name in times_us
        if name not in PRIMKEY_NAMES
    }
    speedups = {name: times_us[name] / us for name, us in primkey_us_by_peer.items()}
    peer = min(speedups, key=speedups.__getitem__, default="")
    floor_us = record["floor"] * 1e6
    if any(_compute_slowdown(us, times_us[n], threads) > 1 for n, us in primkey_us_by_peer.items()):
        goal = "slower"
    else:
        goal = "met" if _compute_goal_gap(time_us, floor_us, speedups.get(peer)) <= 1 else "missed"
    wall_times = dict(record.get("wall", {}))
    primkey_wall_time = wall_times.pop("primkey", None)
    return Result(
        **common,
        time_us=time_us,
        floor_us=floor_us,
        floor_ratio=time_us / floor_us,
        allocating_us=times_us.get("primkey") if threads else None,
        peer=peer,
        peer_us=times_us.get(peer),
        speedup=speedups.get(peer),
        goal=goal,
        eager_us=times_us.get("eager"),
        compile_us=times_us.get("compile"),
        wall_speedup=(
            min(wall_times.values()) / primkey_wall_time
            if wall_times and primkey_wall_time
            else None
        ),
    )


def evaluate_run(run):
    return [evaluate_record(record, run.header) for record in run.records]


def select_timed(results):
    """Return the `results` in which primkey has a time."""
    return [result for result in results if result.time_us is not None]


def sort_results(results):
    """Return `results` ordered by thread count, suite, norm, fusion and size."""

    def get_sort_key(result):
        case = result.case
        group = result.threads or 0, list(SUITES).index(case.suite), case.kind, case.fusion
        return *group, math.prod(case.shape), result.name

    return sorted(results, key=get_sort_key)


def read_results(path):
    """Return the results in `path`: a machine's CSV file, or a run log of `norms.py --json`."""
    if Path(path).suffix != ".csv":
        return evaluate_run(logs.read_run(path))

    def parse_cell(field, text):
        if field.type is str:
            return text
        return get_args(field.type)[0](text) if text else None

    with open(path, newline="", encoding="utf-8") as file:
        return [
            Result(*(parse_cell(field, row[field.name]) for field in fields(Result)))
            for row in csv.DictReader(file)
        ]


def write_results(path, results):
    """Write `results` to the CSV file `path`, with floats rounded to three decimals."""
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(field.name for field in fields(Result))
        for result in sort_results(results):
            writer.writerow(round(v, 3) if isinstance(v, float) else v for v in astuple(result))
