"""Times the candidate launch configurations of the suites' cases on a GPU, for fit_model.py.

    python tests/benchmarks/sweep_gpu.py --suite group,batch,awkward --dtype bf16,f32 --best 24
    python tests/benchmarks/sweep_gpu.py --suite rows,random --dtype bf16 --seed 1,2 --best 16
    python tests/benchmarks/sweep_gpu.py --suite strided

These commands measure data/cost-model-sweep.csv, except for about 50 other cases on an H100. A
sweep replaces the cases that the output file already has for the same GPU.
"""

import argparse
import math
import multiprocessing
import random
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path

from harness import suites
from harness.cases import Case
from harness.sweeps import (
    STRIDED_SUITE,
    SWEEP_PATH,
    Sweep,
    build_norm_desc,
    read_sweeps,
    write_sweeps,
)

from primkey.primitives.cache import default_cache
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.dispatch.native_entry import create_entry
from primkey.primitives.gpu.runtime import driver, kernel_loader
from primkey.primitives.gpu.tuning import autotuner

# ConvNeXt's layer norms, and the RMS norms of video VAEs.
STRIDED_SHAPES = {
    ("layer", "plain"): [
        *((100, 80, 24, 24), (4, 96, 241, 417), (128, 96, 56, 56), (5, 112, 120, 160)),
        *((20, 128, 56, 56), (3, 160, 18, 18), (48, 160, 40, 40), (1, 192, 8, 8)),
        *((1, 192, 16, 16), (1, 192, 16, 32), (1, 192, 32, 32), (8, 192, 28, 28)),
        *((16, 192, 64, 64), (32, 192, 28, 28), (128, 192, 14, 14), (128, 192, 28, 28)),
        *((7, 224, 72, 88), (2, 256, 200, 304), (2, 768, 7, 7), (8, 768, 7, 7)),
        *((64, 1024, 7, 7), (8, 2048, 32, 32)),
    ],
    ("rms", "silu"): [
        *((1, 320, 3, 64, 112), (2, 320, 10, 12), (1, 384, 2, 120, 208), (1, 384, 8, 8)),
        *((1, 384, 16, 16), (1, 384, 16, 32), (1, 384, 32, 32), (1, 384, 32, 64)),
        *((2, 384, 160, 160), (16, 384, 64, 64), (3, 448, 48, 48), (1, 512, 96, 96)),
    ],
}


def list_cases(suite, dtype, seed):
    if suite != STRIDED_SUITE:
        return chain.from_iterable(suites.list_problems(suite, "cuda", dtype, seed))
    return [
        Case(suite, kind, shape, dtype, fusion, direction=direction)
        for (kind, fusion), shapes in STRIDED_SHAPES.items()
        for shape in shapes
        for direction in ("forward", "backward")
    ]


def compile_into_cache(key):
    default_cache().get_or_build(key, lambda: dispatcher.compile_kernel(key))


def sample_plans(ranked_plans, best_count):
    """Return the first `best_count` of `ranked_plans`, and half as many random others."""
    others = ranked_plans[best_count:]
    sample = random.Random(0).sample(others, min(best_count // 2, len(others)))
    return ranked_plans[:best_count] + sample


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--csv", type=Path, default=SWEEP_PATH, metavar="FILE", help="default: the stored sweep")
    add("--suite", default=",".join([*suites.SUITES, STRIDED_SUITE]))
    add("--dtype", default="bf16")
    add("--seed", default="1", help="comma-separated seeds of the random suite")
    add("--best", type=int, default=1000, help="time the N lowest estimates, and N/2 others")
    add("--budget", type=float, default=math.inf, metavar="SECONDS")
    arguments = parser.parse_args()
    sweeps = read_sweeps(arguments.csv) if arguments.csv.exists() else []
    deadline, hw = time.monotonic() + arguments.budget, driver.query_hw_params(0)
    layouts = {
        case: autotuner.compute_problem_layout(desc)
        for suite in arguments.suite.split(",")
        for dtype in arguments.dtype.split(",")
        for seed in arguments.seed.split(",")
        for case in list_cases(suite, dtype, int(seed))
        if (desc := build_norm_desc(case))
    }
    plans = {
        case: sample_plans(ranked_plans, arguments.best)
        for case, layout in layouts.items()
        if len(ranked_plans := autotuner.rank_plans(layout, hw)) > 2
    }
    keys = {
        kernel_loader.make_kernel_key(plan, hw)
        for case_plans in plans.values()
        for plan in case_plans
    }
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_into_cache, keys))
    # A terminated sweep still writes the cases that it has timed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    try:
        for case in random.Random(0).sample(list(plans), len(plans)):
            if time.monotonic() > deadline:
                break
            timed_plans = autotuner.measure_plans(layouts[case], plans[case], 0, create_entry)
            sweeps.append(Sweep(hw, case, {plan.config: us for plan, us in timed_plans}))
    finally:
        write_sweeps(arguments.csv, sweeps)


if __name__ == "__main__":
    main()
