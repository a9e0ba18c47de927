"""The plans of layer and RMS norm across a strided axis, which need no GPU."""

import json
import random

import pytest

from primkey.primitives.cli import run_command
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.gpu.planning import device_specs, plan_selection
from primkey.primitives.gpu.tuning import autotuner
from primkey.primitives.text import read_problems

H200 = device_specs.get_device_spec("H200")
PROP_KINDS = ("forward_training", "backward")


def format_problem(shape, prop_kind="forward_training", dtype="bf16"):
    tensors = f"src:{dtype}:abc dst:{dtype}:abc weight:{dtype} bias:{dtype}"
    dims = "x".join(map(str, shape))
    return f"primkey_verbose,v1,layer_norm,{dims},axis:1 eps:1e-6 end_axis:2,{tensors},,{prop_kind}"


def parse_problem(*arguments):
    return read_problems(format_problem(*arguments))[0].desc


def select_plan(desc, hw=H200, aligned=True):
    layout = autotuner.compute_problem_layout(desc)
    return next(plan_selection.iterate_preferred_plans(layout, hw, aligned))


@pytest.mark.parametrize("gpu_name", ["A100", "L4", "H200"])
def test_every_problem_has_a_plan_that_fits_the_gpu_and_covers_x(gpu_name):
    hw, rng = device_specs.get_device_spec(gpu_name), random.Random(gpu_name)
    for _ in range(60):
        shape = [1 + round(limit ** rng.random()) for limit in (1000, 100_000, 10**6)]
        desc = parse_problem(shape, rng.choice(PROP_KINDS), rng.choice(["bf16", "f32", "f64"]))
        plan = select_plan(desc, hw, aligned=rng.random() < 0.5)
        launch = plan.launches[0]
        assert launch.shared_bytes < hw.shared_bytes_per_sm, shape
        assert launch.threads_per_block % 32 == 0 and launch.threads_per_block <= 512, shape
        tile_count = launch.block_count * plan.config.sample_block
        assert tile_count * plan.params.tile_positions >= shape[0] * shape[2], shape


@pytest.mark.parametrize("prop_kind", PROP_KINDS)
def test_warming_one_size_covers_every_other_with_five_kernels(prop_kind):
    warmed = dispatcher.list_warmup_keys(parse_problem((2, 96, 64), prop_kind), "sm_90")
    used = {
        dispatcher.list_kernel_keys(parse_problem((batch, 96, side * side), prop_kind), "sm_90")[0]
        for batch in (1, 3, 64)
        for side in (7, 14, 33, 56, 512)
    }
    assert used <= set(warmed)
    assert sorted(key.config.vector for key in used) == [1, 2, 4, 8, 8]


@pytest.mark.parametrize("prop_kind", PROP_KINDS)
@pytest.mark.parametrize("shape", [(1, 96, 399_360), (128, 768, 49), (2, 2048, 1024)])
def test_every_input_is_staged_and_so_read_once(shape, prop_kind):
    staged = select_plan(parse_problem(shape, prop_kind)).config.variant.staged
    assert set(staged) == ({"x", "dy"} if prop_kind == "backward" else {"x"})


@pytest.mark.parametrize(
    ("shape", "spans_samples"), [((128, 768, 49), True), ((3, 2, 2**30), False)]
)
def test_tiles_span_samples_unless_31_bits_cannot_index_the_positions(shape, spans_samples):
    params = select_plan(parse_problem(shape)).params
    assert params.segment_positions == shape[2] * (shape[0] if spans_samples else 1)
    assert bool(params.spatial_size_divmod) == spans_samples


@pytest.mark.parametrize("prop_kind", PROP_KINDS)
@pytest.mark.parametrize(
    ("shape", "is_aligned", "expected"),
    [
        ((128, 768, 49), True, True),
        ((128, 768, 49), False, False),
        ((8, 768, 49), True, False),
        ((128, 768, 81), True, False),
        ((128, 100, 49), True, False),
        ((128, 192, 196), True, False),
    ],
)
def test_whole_samples_are_staged_if_odd_small_aligned_and_numerous(
    shape, is_aligned, expected, prop_kind
):
    plan = select_plan(parse_problem(shape, prop_kind), aligned=is_aligned)
    assert plan.config.variant.ragged == expected
    assert (plan.params.tile_stride == shape[2]) == expected


@pytest.mark.parametrize(
    ("shape", "launch_count"), [((1, 384, 64), 1), ((4, 192, 256), 1), ((8, 192, 784), 2)]
)
def test_a_small_backward_pass_sums_the_weight_gradients_in_its_only_launch(shape, launch_count):
    plan = select_plan(parse_problem(shape, "backward"))
    assert len(plan.launches) == launch_count
    assert bool(plan.workspace_bytes) == (launch_count == 2)
    assert plan.launches[-1].triggers_next_launch == (launch_count == 1)


def test_explain_reports_the_declined_vector_width_and_no_copy(capsys):
    line = format_problem((128, 384, 196))
    assert run_command(["explain", line, "--target", "H200", "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)
    assert report["kernel"] == "strided forward bf16"
    assert [entry["who"] for entry in report["declined"]] == ["strided_norm (vector width 8)"]
    assert report["candidates"][0]["config"]["vector"] == 4
