"""The layer norm planner's prefetches, early triggers and variants for misaligned inputs."""

import pytest

from primkey.primitives.gpu.planning import device_specs, plan_selection
from primkey.primitives.gpu.tuning import autotuner
from primkey.primitives.text import read_problems

H100 = device_specs.get_device_spec("H100")


def select_plan(shape, direction="FWD_D", aligned=True):
    (problem,) = read_problems(f"--lnorm --dt=bf16 --flags=CH --dir={direction} {shape}")
    layout = autotuner.compute_problem_layout(problem.desc)
    return next(plan_selection.iterate_class_plans(layout, H100, aligned))


@pytest.mark.parametrize(
    ("shape", "direction", "expected"),
    [
        ("16x4096", "FWD_D", True),
        ("16x4096", "BWD_DW", True),
        ("1x4096", "FWD_D", False),  # one block
        ("16x16384", "FWD_D", False),  # the weights do not fit in registers
        ("8192x4096", "FWD_D", False),
        ("8192x4096", "BWD_DW", False),
    ],
)
def test_only_small_problems_trigger_the_next_kernel(shape, direction, expected):
    assert select_plan(shape, direction).launches[-1].triggers_next_launch == expected


@pytest.mark.parametrize(("row_count", "expected"), [(100, False), (8192, True)])
def test_only_large_forward_passes_prefetch_later_rows(row_count, expected):
    assert (0 < select_plan(f"{row_count}x4096").params.prefetch_distance < row_count) == expected


@pytest.mark.parametrize("direction", ["FWD_D", "BWD_DW"])
def test_misaligned_inputs_keep_vector_stores_and_the_order_of_summation(direction):
    aligned, misaligned = (
        select_plan("64x4096", direction, aligned).candidate.variant for aligned in (True, False)
    )
    assert misaligned.realigned and misaligned.aligned
    for field in ("vector", "unroll", "row_threads", "cluster"):
        assert getattr(misaligned, field) == getattr(aligned, field)
