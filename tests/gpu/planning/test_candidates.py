"""Whichever candidate the model or the tuner picks, the result is right."""

import random

import pytest
from norm_helpers import assert_passed

from primkey.primitives import backward, group_norm, ops
from primkey.primitives.testing.random_problem import RandomProblem
from primkey.primitives.text import read_problems
from primkey.primitives.trace.program_table import clear_programs
from primkey.serial import replace

pytestmark = pytest.mark.gpu

SWISH = "--gnorm --dt=bf16 --flags=CH --attr-post-ops=swish:1"
RELU = "--bnorm --dt=bf16 --flags=CHA"
PROBLEMS = [
    *(
        f"{options} --dir={direction} --tag={tag} {shape}"
        for direction in ("FWD_D", "BWD_DW")
        for tag in ("abx", "axb")
        for options, shape in (
            (SWISH, "g32mb3ic320ih20iw12"),
            (SWISH, "g1mb2ic1536ih6iw6"),
            (SWISH, "g3mb70ic3ih8iw40"),
            (SWISH, "g2mb1ic16ih250iw200"),
            (RELU, "mb37ic72ih7iw7"),
            ("--bnorm --dt=f32 --flags=CHA", "mb37ic72ih7iw7"),
            (RELU, "mb3ic5ih64iw48"),
            (RELU, "mb33ic40ih14iw14"),
            (SWISH, "g4mb3ic32ih4iw6"),
            (SWISH, "g3mb2ic12ih9iw11"),
            (SWISH, "g2mb2ic20ih131iw67"),
            (RELU, "mb5ic8ih13iw7"),
            (RELU, "mb19ic6ih41iw3"),
        )
    ),
    *(
        f"--bnorm --dt=bf16 --flags=GCHA --dir={direction} --tag={tag} mb9ic64ih{side}"
        for direction in ("FWD_I", "BWD_DW")
        for tag in ("abx", "axb")
        for side in (28, 15)
    ),
    *(
        f"--lnorm --dt=bf16 --flags=CH --dir={direction} {shape}"
        for direction in ("FWD_D", "BWD_DW")
        for shape in (
            "1500x40",
            "700x768",
            "19x4097",
            "3x8192",
            "300x33",
            "900x1",
            "77x6",
            "50x770",
            "70x20000",
            "200x16384",
            "37x131072",
            "5x70001",
            "3x300000",
        )
    ),
]


# On a GPU with two SMs a block's tile exceeds its shared memory.
ON_SMALL_DEVICE = [
    f"{options} --dir={direction} --tag={tag} {shape}"
    for direction in ("FWD_D", "BWD_DW")
    for tag in ("abx", "axb")
    for options, shape in (
        (SWISH, "g11mb5ic88ih24iw28"),
        (SWISH, "g3mb3ic24ih60iw72"),
        (RELU, "mb3ic200ih20iw24"),
        (RELU, "mb3ic200ih21iw23"),
    )
]


@pytest.mark.parametrize("line", PROBLEMS + ON_SMALL_DEVICE)
def test_every_kind_of_candidate_meets_the_contract(line, monkeypatch, request):
    from primkey.primitives.gpu.planning import tuned_configs
    from primkey.primitives.gpu.runtime import driver
    from primkey.primitives.gpu.tuning import autotuner

    request.addfinalizer(clear_programs)
    if line in ON_SMALL_DEVICE:
        small = replace(driver.query_hw_params(0), sm_count=2)
        monkeypatch.setattr(driver, "query_hw_params", lambda device: small)
    desc = read_problems(line)[0].desc
    layout = autotuner.compute_problem_layout(desc)
    plans = autotuner.rank_plans(layout, driver.query_hw_params(0))
    random.Random(0).shuffle(plans)
    plans_by_features = {}
    for plan in plans:
        params = plan.params._asdict()
        features = (params.get("channel_tile_count", 1) > 1, params.get("tile_batch", 1) > 1)
        features += (
            plan.vectors_per_thread > params.get("staged_slots", 0),
            plan.config.column_block,
            plan.config.atomics,
        )
        plans_by_features[
            plan.config.sync, plan.config.threads, params.get("vectors_per_thread"), features
        ] = plan
    assert plans_by_features
    for plan in plans_by_features.values():
        monkeypatch.setattr(
            tuned_configs, "load_tuned_config", lambda *_, config=plan.config: config
        )
        clear_programs()
        print(plan.config)
        assert_passed(RandomProblem(desc, "cuda").check_results())


@pytest.mark.parametrize("shape", [(2, 64, 8, 8), (2, 320, 48, 48), (8, 256, 64, 64)])
def test_a_programmatic_dependent_launch_sees_all_writes_of_the_previous_kernel(shape):
    torch = pytest.importorskip("torch")

    def run_norm_chain(x, synchronize):
        for _ in range(20):
            weight = x[0, :, 0, 0].sigmoid()
            result = group_norm(x, 32, weight, post_ops=[ops.silu()], full_output=True)
            synchronize()
            grads = backward(result, x)
            synchronize()
            x = group_norm(result.y, 32, None, grads.weight, post_ops=[ops.tanh()])
            synchronize()
        return x

    x = torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    expected, graph = run_norm_chain(x, torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run_norm_chain(x, lambda: None)
    graph.replay()
    assert expected.isfinite().all()
    assert torch.equal(actual, expected)
