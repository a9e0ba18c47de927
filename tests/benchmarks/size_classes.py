"""Compares the plan of a problem's size class with the cost model's pick at its exact size.

    python tests/benchmarks/size_classes.py --count 3000           # estimates; needs no GPU
    python tests/benchmarks/size_classes.py --count 150 --measure  # device times on cuda:0

It prints the class plan's time divided by the exact pick's, for each family and direction.
"""

import argparse
import multiprocessing
import random
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean

from sweep_gpu import compile_into_cache

from primkey.primitives.dispatch.native_entry import create_entry
from primkey.primitives.gpu.families import get_family
from primkey.primitives.gpu.planning import cost_model, device_specs, plan_selection
from primkey.primitives.gpu.runtime import driver, kernel_loader
from primkey.primitives.gpu.tuning import autotuner
from primkey.primitives.text import read_problems

MAX_ELEMENT_COUNT = 1 << 27


def draw_problem_line(rng):
    def draw_size(low, high):
        return round(low * (high / low) ** rng.random())

    options = f"--dt=bf16 --flags=CH --dir={rng.choice(['FWD_D', 'BWD_DW'])}"
    height = draw_size(4, 256)
    image = f"--tag={rng.choice(['abx', 'axb'])} ih{height}iw{draw_size(height / 2, height * 2)}"
    return rng.choice(
        [
            f"--lnorm {options} {draw_size(1, 100_000)}x{rng.choice([128, 768, 4096])}",
            f"--bnorm {options} {image}mb{draw_size(2, 256)}ic{rng.choice([64, 256, 1024])}",
            f"--gnorm {options} {image}mb{draw_size(1, 32)}ic{rng.choice([128, 320, 1280])}g32",
        ]
    )


def draw_plan_pairs(count, seed, hw):
    """Yield `count` problems: a line, its layout, its class's plan and the exact pick."""
    rng = random.Random(seed)
    while count:
        line = draw_problem_line(rng)
        layout = autotuner.compute_problem_layout(read_problems(line)[0].desc)
        if layout.element_count <= MAX_ELEMENT_COUNT:
            count -= 1
            class_plan = next(plan_selection.iterate_class_plans(layout, hw, aligned=True))
            yield line, layout, class_plan, autotuner.rank_plans(layout, hw)[0]


def compile_plans(plans, hw):
    keys = {kernel_loader.make_kernel_key(plan, hw) for plan in plans}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_into_cache, keys))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--count", type=int, default=150, help="the number of random problems")
    add("--seed", type=int, default=0)
    add("--measure", action="store_true", help="time both plans on cuda:0")
    add("--target", default="H200", help="the GPU for estimates")
    add("--budget", type=float, default=25, metavar="SECONDS", help="of measuring")
    arguments = parser.parse_args()
    measures = arguments.measure
    hw = driver.query_hw_params(0) if measures else device_specs.get_device_spec(arguments.target)
    problems = list(draw_plan_pairs(arguments.count, arguments.seed, hw))
    if measures:
        compile_plans([plan for _, _, *plans in problems for plan in plans], hw)
    deadline = time.monotonic() + arguments.budget
    ratios = defaultdict(list)
    for line, layout, *plans in problems:
        if plans[0].config == plans[1].config:
            times = [1, 1]
        elif not measures:
            times = [cost_model.estimate_plan_time(plan, hw) for plan in plans]
        elif time.monotonic() < deadline:
            times = [us for _, us in autotuner.measure_plans(layout, plans, 0, create_entry)]
        else:
            break
        family = get_family(layout.kernel, plans[1].config.variant).value
        direction = "backward" if layout.kernel.backward else "forward"
        for group in (f"{family} {direction}", "all"):
            ratios[group].append((times[0] / times[1], line))
    for group, rows in sorted(ratios.items()):
        mean = geometric_mean(ratio for ratio, _ in rows)
        worst, line = max(rows)
        print(f"{group:23} {len(rows):5} problems  mean {mean:.3f}  worst {worst:.2f}: {line}")


if __name__ == "__main__":
    main()
