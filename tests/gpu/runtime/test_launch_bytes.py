"""A traced program launches exactly what a fresh plan of plain integers says, in any order."""

import itertools
import random

import pytest
from fake_driver import (
    ARRAY_ADDRESS,
    OK,
    WORKSPACE_ADDRESS,
    RecordedLaunch,
    create_norm_call,
    make_array_backend,
    parse_layout,
)

from primkey.primitives.cache import default_cache
from primkey.primitives.cli import run_command
from primkey.primitives.dispatch.native_entry import create_entry
from primkey.primitives.gpu import backend
from primkey.primitives.gpu.params import TRIGGERS_NEXT_LAUNCH
from primkey.primitives.gpu.planning import plan_selection, transpose_planner, tuned_configs
from primkey.primitives.gpu.planning.device_specs import get_device_spec
from primkey.primitives.gpu.tuning import autotuner
from primkey.primitives.lowering.transpose import TransposeLayout
from primkey.primitives.trace.program_table import count_programs

H100 = get_device_spec("H100")
IMAGE = "mb{batch}ih{height}iw{width}"
SIGNATURES = [
    "--lnorm --dt=bf16 --flags=CH {batch}x{rows}x768",
    "--lnorm --dt=f32 --flags=CH {batch}x{rows}x33",
    "--lnorm --dt=bf16 --flags=CH --attr-deterministic=false {batch}x{rows}x32768",
    f"--gnorm --dt=bf16 --flags=CH --tag=abx g32ic320{IMAGE}",
    f"--gnorm --dt=bf16 --flags=CH --tag=axb g32ic320{IMAGE}",
    f"--gnorm --dt=f32 --flags=CH --tag=axb --attr-deterministic=false g1ic3{IMAGE}",
    f"--bnorm --dt=bf16 --flags=CH --tag=abx ic72{IMAGE}",
    f"--bnorm --dt=f32 --flags=CH --tag=axb ic64{IMAGE}",
    f"--bnorm --dt=bf16 --flags=GCH --tag=abx ic24{IMAGE}",
]


def list_expected_launches(program, arg_count, workspace=0):
    return [
        RecordedLaunch(
            context=100,
            function=100,
            stream=0,
            grid=(launch.block_count, 1, 1),
            block=(launch.threads_per_block, 1, 1),
            shared_bytes=launch.shared_bytes,
            cluster_size=launch.cluster_size,
            use_pdl=program.use_pdl,
            arguments=[
                *[ARRAY_ADDRESS] * arg_count,
                *program.strides,
                workspace,
                launch.phases
                | TRIGGERS_NEXT_LAUNCH
                * (launch.triggers_next_launch or launch is not program.launches[-1]),
                *program.params[2:],
            ],
        )
        for launch in program.launches
    ]


def assert_launches_plan(fake, call, layout, plan=None):
    plan = plan or next(plan_selection.iterate_preferred_plans(layout, H100))
    workspace = WORKSPACE_ADDRESS * bool(plan.workspace_bytes)
    fake.launches.clear()
    call(layout)
    assert fake.launches == list_expected_launches(plan.program, len(layout.arg_layouts), workspace)


def draw_sizes(rng):
    """Yield clusters of nearby sizes, so that most calls run a program traced for another size."""
    for _ in range(8):
        limits = {"batch": 40, "rows": 5000, "height": 200, "width": 200}
        center = {name: limit ** rng.random() for name, limit in limits.items()}
        for _ in range(8):
            sizes = {name: round(size * rng.uniform(1, 1.1)) for name, size in center.items()}
            yield sizes | {"width": sizes["width"] + 1}
    for extra in (0, 8):  # more than 2**31 elements
        yield {"batch": 3, "rows": 2**22 + extra, "height": 2**13, "width": 2**12 + extra}


@pytest.mark.parametrize("direction", ["FWD_D", "BWD_DW"])
@pytest.mark.parametrize("signature", SIGNATURES)
def test_launches_equal_those_of_a_fresh_plan(fake, signature, direction):
    rng, call = random.Random(signature + direction), create_norm_call()
    all_sizes = list(draw_sizes(rng))
    rng.shuffle(all_sizes)
    for sizes in all_sizes:
        layout = parse_layout(f"--dir={direction} {signature.format(**sizes)}")
        assert_launches_plan(fake, call, layout._replace(in_place=rng.random() < 0.2))


def test_a_layer_norm_launches_more_than_2_to_the_31_rows(fake):
    call = create_norm_call()
    for row_count in (5, 2**31 - 1, 2**31 + 1, 2**32 + 5, 6):
        assert_launches_plan(fake, call, parse_layout(f"--lnorm --dt=bf16 {row_count}x8"))


@pytest.mark.parametrize(
    ("line", "max_program_count"),
    [
        ("--lnorm --dt=bf16 --flags=CH {}x4096", 2),
        ("--lnorm --dt=bf16 --flags=CH --dir=BWD_DW {}x4096", 8),
        ("--gnorm --dt=bf16 --flags=CH --tag=axb g32mb2ic320ih{}iw5", 8),
        ("--gnorm --dt=bf16 --flags=CH --tag=abx g32mb2ic320ih{}iw5", 20),
        ("--bnorm --dt=bf16 --flags=CH --tag=abx mb64ic256ih{}iw1", 30),
    ],
)
def test_a_thousand_sizes_share_few_programs(fake, line, max_program_count):
    call = create_norm_call()
    for size in range(200, 1200):
        call(parse_layout(line.format(size)))
    assert count_programs() <= max_program_count


def test_small_channels_first_batch_norms_share_programs(fake):
    call = create_norm_call()
    for size in range(17, 65):
        call(parse_layout(f"--bnorm --dt=bf16 --flags=CH --tag=abx mb2ic256ih{size}iw1"))
    assert count_programs() <= 12


@pytest.mark.parametrize("is_in_bundle", [False, True])
@pytest.mark.parametrize("sides", [(95, 96, 94), (96, 95, 94, 96)])
def test_a_tuning_result_applies_to_its_exact_size_only(
    fake, sides, is_in_bundle, tmp_path, monkeypatch
):
    layouts = {side: parse_layout(f"--gnorm --tag=axb g32mb2ic320ih{side}") for side in sides}
    untuned = {
        side: next(plan_selection.iterate_preferred_plans(layout, H100))
        for side, layout in layouts.items()
    }
    tuned = autotuner.rank_plans(layouts[96], H100)[-1]
    call = create_norm_call()
    if not is_in_bundle:
        call(layouts[96])  # storing a result must invalidate this program
    tuned_configs.store_tuned_config(layouts[96], H100, tuned.config)
    if is_in_bundle:
        default_cache().export_bundle(bundle := tmp_path / "tuned.bundle")
        monkeypatch.setenv("PRIMKEY_CACHE_DIR", str(tmp_path / "empty"))
        monkeypatch.setenv("PRIMKEY_CACHE_SOURCES", str(bundle))
    for side in sides:
        assert_launches_plan(fake, call, layouts[side], tuned if side == 96 else untuned[side])


def test_tune_launches_each_candidate_and_later_calls_launch_the_fastest(fake, capsys):
    replay_times = itertools.count(1000, -1)  # the last candidate is the fastest
    fake.cuStreamCreate = lambda flags: (OK, 4096)
    fake.cuMemAlloc = lambda size_bytes: (OK, WORKSPACE_ADDRESS)
    fake.cuEventElapsedTime = lambda start, end: (OK, next(replay_times))
    line = "--gnorm --tag=axb g32mb2ic320ih45"
    layout = parse_layout(line)
    plans = autotuner.list_plans_to_measure(layout, H100, 3)
    assert run_command(["tune", line, "--best", "3"]) == 0
    assert {(each.stream, each.grid[0], each.block[0]) for each in fake.launches} == {
        (4096, launch.block_count, launch.threads_per_block)
        for plan in plans
        for launch in plan.launches
    }
    assert_launches_plan(fake, create_norm_call(), layout, plans[-1])


def test_transposes_equal_those_of_a_fresh_plan_and_share_programs(fake):
    def make_layout(row_count, column_count):
        matrix_bytes = 2 * row_count * column_count
        pitched_sizes = (row_count, 2 * column_count, column_count, 2 * row_count)
        return TransposeLayout(2, *pitched_sizes, 3, matrix_bytes, matrix_bytes, 1, 0, 0)

    def trace_call(tracer, key, arguments):
        layout = make_layout(*(tracer.declare_size(tracer.unbox_int(each)) for each in arguments))
        addresses = (ARRAY_ADDRESS, ARRAY_ADDRESS)
        backend.trace_transpose_launch(tracer, layout, *addresses, make_array_backend(0), 0)

    entry, rng = create_entry(trace_call), random.Random(0)
    for _ in range(500):
        sizes = rng.randint(8, 3000), rng.choice([9, 320])
        fake.launches.clear()
        entry(None, *sizes)
        program = transpose_planner.make_program(make_layout(*sizes), H100)
        assert fake.launches == list_expected_launches(program, 2)
        assert program.params.tile_rows <= program.params.rows_per_iteration * 16
        assert program.params.tile_columns <= program.params.columns_per_iteration * 16
    assert count_programs() <= 60
