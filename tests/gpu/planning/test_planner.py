"""GPU planning and `primkey explain`, which need no GPU."""

import json
import random
from statistics import geometric_mean

import pytest

from primkey.primitives import GpuSync
from primkey.primitives.cli import run_command
from primkey.primitives.cli.explain import describe_config
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.gpu import params
from primkey.primitives.gpu.planning import candidates, device_specs, plan_selection, tuned_configs
from primkey.primitives.gpu.planning.cost_model import estimate_plan_time
from primkey.primitives.gpu.tuning import autotuner
from primkey.primitives.jit import toolchain
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.index_mapping import compute_layout
from primkey.primitives.text import read_problems
from primkey.serial import replace

SILU = "--gnorm --dt=bf16 --flags=CH --attr-post-ops=swish:1"
H100 = device_specs.get_device_spec("H100")


def parse_problem(line):
    return read_problems(line)[0].desc


def parse_layout(line):
    return autotuner.compute_problem_layout(parse_problem(line))


def draw_problem_line(rng):
    def draw_size(limit):
        return round(limit ** rng.random())

    options = f"--dt={rng.choice(['f32', 'bf16', 'f64'])} --dir={rng.choice(['FWD_D', 'BWD_DW'])}"
    options += f" --flags={rng.choice(['CH', 'GCH'])}"
    image = f"--tag={rng.choice(['abx', 'axb'])} "
    image += f"mb{1 + draw_size(300)}ih{draw_size(700)}iw{draw_size(700)}"
    groups = draw_size(64)
    return rng.choice(
        [
            f"--lnorm {options} {draw_size(10**6)}x{draw_size(10**6)}",
            f"--bnorm {options} {image}ic{draw_size(5000)}",
            f"--gnorm {options} {image}ic{groups * draw_size(2000)}g{groups}",
        ]
    )


@pytest.mark.parametrize("gpu_name", ["A100", "L4", "H200", "RTX5090"])
def test_every_problem_has_plans_that_fit_the_gpu_aligned_or_not(gpu_name):
    hw, rng = device_specs.get_device_spec(gpu_name), random.Random(gpu_name)
    for line in (draw_problem_line(rng) for _ in range(60)):
        for aligned in (True, False):
            for plan in next(
                candidates.iterate_plans(parse_layout(line), hw, aligned), None
            ) or pytest.fail(line):
                assert plan.config.sync is not GpuSync.grid, line
                for launch in plan.launches:
                    assert launch.shared_bytes < hw.shared_bytes_per_sm, line
                    assert launch.threads_per_block % 32 == 0 and 0 < launch.block_count < 2**31, (
                        line
                    )
                    assert launch.cluster_size <= (8 if hw.target.capability >= 90 else 1), line


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 49, 640, 65537, 2**31 - 1])
def test_fast_divmod_divides_every_31_bit_number(divisor):
    shift, multiplier = divmod(params.encode_fast_divmod(divisor), 2**32)
    top = (2**31 - 1) // divisor * divisor
    for number in (0, 1, divisor - 1, divisor, top - 1, top, 2**31 - 1):
        assert 2 * number * multiplier >> 32 >> shift == number // divisor


@pytest.mark.parametrize("tag", ["abx", "axb"])
@pytest.mark.parametrize("options", [f"{SILU} g32", "--bnorm --dt=bf16 --flags=CH "])
def test_warming_one_size_covers_every_other_with_few_kernels(options, tag):
    def make_problem(batch, side):
        return parse_problem(f"--tag={tag} {options}mb{batch}ic320ih{side}")

    warmed = dispatcher.list_warmup_keys(make_problem(2, 64), "sm_90")
    sizes = [(batch, side) for batch in (2, 3, 64) for side in (1, 7, 14, 33, 96, 512)]
    used = {size: dispatcher.list_kernel_keys(make_problem(*size), "sm_90")[0] for size in sizes}
    assert set(used.values()) <= set(warmed)
    # Images of one pixel have the other layout, and so its kernels.
    assert len({key for (_, side), key in used.items() if side > 1}) <= 6
    assert len(warmed) <= (13 if tag == "abx" else 5)


@pytest.mark.parametrize("direction", ["FWD_D", "BWD_DW"])
def test_the_number_of_rows_never_changes_a_layer_norms_kernel(direction):
    lines = [
        f"--lnorm --dt=bf16 --flags=CH --dir={direction} {n}x4096" for n in (2, 255, 256, 10**6)
    ]
    assert (
        len({dispatcher.list_kernel_keys(parse_problem(line), "sm_90")[0] for line in lines}) == 1
    )


def test_one_image_fills_the_device():
    plan = next(
        plan_selection.iterate_preferred_plans(
            parse_layout(f"{SILU} --tag=axb g32mb1ic512ih96"), H100
        )
    )
    assert all(launch.block_count >= 0.8 * H100.sm_count for launch in plan.launches)


@pytest.mark.parametrize("direction", ["FWD_D", "BWD_DW"])
@pytest.mark.parametrize("tag", ["abx", "axb"])
def test_small_reduction_groups_stay_in_registers_and_take_one_launch(tag, direction):
    first, second, *_ = plan_selection.iterate_preferred_plans(
        parse_layout(f"{SILU} --dir={direction} --tag={tag} g8mb2ic64ih6"), H100
    )
    assert (first.config.variant.resident, len(first.launches), first.workspace_bytes) == (
        True,
        1,
        0,
    )
    assert not second.config.variant.resident


@pytest.mark.parametrize("direction", ["FWD_D", "BWD_DW"])
@pytest.mark.parametrize(
    "problem",
    [f"{SILU} g32mb1ic256ih384", "--bnorm --dt=bf16 mb128ic64ih112"],
    ids=["group", "batch"],
)
def test_apply_blocks_trail_all_reduce_blocks_of_a_large_reduction_group(problem, direction):
    options, shape = problem.rsplit(" ", 1)
    layout = parse_layout(f"{options} --dir={direction} {shape}")
    plan = next(plan_selection.iterate_preferred_plans(layout, H100))
    assert plan.config.sync is GpuSync.interleaved
    assert plan.params.block_group_size <= plan.params.apply_lag < plan.params.tile_count


@pytest.mark.parametrize("side", [9, 33, 101, 250])
def test_segments_of_any_length_are_vectorized_except_for_head_and_tail(side):
    plan = next(
        plan_selection.iterate_preferred_plans(
            parse_layout(f"{SILU} g2mb64ic320ih{side}iw11"), H100
        )
    )
    assert (plan.config.variant.vector, plan.config.variant.ragged) == (8, True)
    assert plan.params.aligned_size + plan.params.peeled_size == side * 11
    assert plan.params.aligned_size % 8 == 0 and 7 <= plan.params.peeled_size < 15


@pytest.mark.parametrize("direction", ["FWD_D", "BWD_DW"])
@pytest.mark.parametrize(("side", "pattern"), [(7, "columns"), (11, "columns"), (17, "rows")])
def test_only_the_longer_odd_segments_of_a_batch_norm_are_peeled(side, pattern, direction):
    plan = next(
        plan_selection.iterate_preferred_plans(
            parse_layout(f"--bnorm --dir={direction} mb128ic512ih{side}"), H100
        )
    )
    assert plan.layout.kernel.pattern == pattern
    assert plan.config.variant.ragged == (pattern == "rows")


@pytest.mark.parametrize("direction", ["FWD_D", "BWD_DW"])
def test_a_cluster_holds_a_row_too_wide_for_a_block(direction):
    wide_rows = parse_layout(f"--lnorm --dt=bf16 --flags=CH --dir={direction} 8x131072")
    hopper, ampere = (
        next(plan_selection.iterate_preferred_plans(wide_rows, hw))
        for hw in (H100, device_specs.get_device_spec("A100"))
    )
    assert (hopper.launches[0].cluster_size, hopper.config.variant.resident) == (8, True)
    assert (ampere.launches[0].cluster_size, ampere.config.variant.resident) == (1, False)


def test_explain_and_the_kernel_keys_name_the_plan_of_the_size_class(capsys):
    differing_count = 0
    for side in range(9, 60, 4):
        line = f"{SILU} g32mb2ic320ih{side}"
        layout = parse_layout(line)
        plan = next(plan_selection.iterate_preferred_plans(layout, H100))
        differing_count += plan.config != autotuner.rank_plans(layout, H100)[0].config
        _, report = run_explain(capsys, line, "--target", "H100")
        (key,) = dispatcher.list_kernel_keys(parse_problem(line), "H100")
        assert report["candidates"][0]["config"] == describe_config(plan.config)
        assert key.config == plan.config.variant
    assert differing_count


@pytest.mark.parametrize("gpu_name", ["L4", "H200"])
def test_size_classes_lose_under_3_percent_to_the_exact_picks(gpu_name):
    hw, rng = device_specs.get_device_spec(gpu_name), random.Random(gpu_name)
    ratios = []
    for layout in (parse_layout(draw_problem_line(rng)) for _ in range(80)):
        class_plan = next(plan_selection.iterate_class_plans(layout, hw, aligned=True))
        exact_plan = autotuner.rank_plans(layout, hw)[0]
        ratios.append(estimate_plan_time(class_plan, hw) / estimate_plan_time(exact_plan, hw))
    assert geometric_mean(ratios) < 1.03


def test_a_tuning_result_is_used_on_its_gpu_until_the_sources_change(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMKEY_CACHE_DIR", str(tmp_path / "cache"))
    shape = parse_layout(f"{SILU} g32mb2ic320ih96")
    best = next(plan_selection.iterate_preferred_plans(shape, H100))
    worst = autotuner.rank_plans(shape, H100)[-1]
    assert tuned_configs.store_tuned_config(shape, H100, worst.config)
    assert next(plan_selection.iterate_preferred_plans(shape, H100)).config == worst.config
    assert tuned_configs.load_tuned_config(shape, device_specs.get_device_spec("H200")) is None
    with monkeypatch.context() as edited:
        edited.setattr(toolchain, "get_source_digest", lambda device: "edited")
        assert next(plan_selection.iterate_preferred_plans(shape, H100)).config == best.config
    assert tuned_configs.load_tuned_config(shape, H100) == worst.config


def run_explain(capsys, *arguments):
    code = run_command(["explain", "--json", *arguments])
    return code, json.loads(capsys.readouterr().out)[0]


def test_explain_lists_candidates_by_estimated_time_with_their_traffic(capsys):
    code, report = run_explain(capsys, f"{SILU} g32mb2ic320ih96", "--target", "sm_90")
    times = [candidate["microseconds"] for candidate in report["candidates"]]
    assert (code, len(times), times[1:]) == (0, 10, sorted(times[1:]))
    assert report["candidates"][0]["kernels"][0]["hbm_bytes"] == 2 * 2 * 320 * 96 * 96 * 2


@pytest.mark.parametrize(
    ("line", "code", "expected_text"),
    [
        ("--gnorm --dt=bf16 g2ic8ih7", 0, "segments of 49 contiguous elements"),
        ("--lnorm --tag=ba 64x128", 0, "copied once"),
        ("--gnorm --tag=aBx16b g2ic32ih4", 1, "blocked layout aBcd16b"),
    ],
)
def test_explain_gives_the_reason_for_a_declined_variant(capsys, line, code, expected_text):
    exit_code, report = run_explain(capsys, line, "--target", "A100")
    assert exit_code == code
    assert expected_text in report["declined"][0]["why"]


def test_explain_prints_a_table(capsys):
    assert run_command(["explain", f"{SILU} g32mb2ic320ih96", "--target", "L4", "--top", "2"]) == 0
    assert capsys.readouterr().out.count("reduce") >= 2


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("--gnorm g32mb2ic320ih8", "block, registers"),
        ("--gnorm g32mb2ic320ih97", ", peeled"),
        ("--lnorm 64x131072", "cluster"),
    ],
)
def test_explain_names_the_kind_of_kernel(capsys, line, expected_text):
    assert run_command(["explain", line, "--target", "H100", "--top", "1"]) == 0
    assert expected_text in capsys.readouterr().out.splitlines()[-2]


def test_an_unknown_gpu_is_rejected_with_the_known_ones(capsys):
    assert run_command(["explain", "g2ic4ih4", "--target", "sm_35"]) == 2
    assert "sm_80" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["--lnorm 4096x768", "--gnorm g4mb3000ic8ih4"])
def test_atomic_sums_are_candidates_only_if_the_caller_allows_them(line):
    def list_launch_names(options):
        plans = autotuner.rank_plans(
            parse_layout(f"--flags=CH --dir=BWD_DW {options} {line}"), H100
        )
        return {tuple(entry.name for entry in p.launches) for p in plans if p.config.atomics}

    assert list_launch_names("--attr-deterministic=true") == set()
    assert ("clear", "reduce+apply", "finalize") in list_launch_names("--attr-deterministic=false")


def test_a_few_rows_go_backward_in_one_launch_or_two_if_dx_may_be_dy():
    few_rows = parse_layout("--lnorm --dt=bf16 --flags=CH --dir=BWD_DW 8x4096")
    out_of_place, in_place = (
        next(plan_selection.iterate_preferred_plans(few_rows._replace(in_place=p), H100))
        for p in (False, True)
    )
    assert out_of_place.config == in_place.config
    assert [len(out_of_place.launches), len(in_place.launches)] == [1, 2]
    assert out_of_place.workspace_bytes == 0


@pytest.mark.parametrize("gpu_name", ["H100", "A100"])
def test_storing_the_sum_does_not_change_the_plan_and_so_not_y(gpu_name):
    rng, hw = random.Random(0), device_specs.get_device_spec(gpu_name)
    for _ in range(40):
        options = rng.choice(["--bnorm --tag={} ", "--gnorm --tag={} g4"])
        sizes = rng.randint(2, 64), 4 * rng.randint(1, 90), rng.randint(1, 70), rng.randint(2, 70)
        desc = parse_problem(
            options.format(rng.choice(["abx", "axb"])) + "mb{}ic{}ih{}iw{}".format(*sizes)
        )
        desc = replace(desc, prop="forward_inference", residual=desc.src)
        arg_descs = arg_table.get_arg_descs(desc)
        without, stored = (
            next(plan_selection.iterate_preferred_plans(compute_layout(desc, entry), hw))
            for entry in (arg_descs, arg_descs | {"sum": desc.src})
        )
        assert (without.config, without.params) == (stored.config, stored.params), desc
