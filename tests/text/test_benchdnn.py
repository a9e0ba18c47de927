from pathlib import Path

import pytest

from primkey.primitives.keys import Binary, Eltwise
from primkey.primitives.text import (
    ParseError,
    SkippedWarning,
    format_line,
    read_problems,
    read_text,
    summary,
)

ONEDNN_INPUTS = Path(__file__).resolve().parents[3] / "shared" / "benchdnn"


def parse_problem(text, **options):
    (problem,) = read_problems(text, **options)
    return problem


def read_summaries(source):
    return [summary(problem.desc) for problem in read_problems(source)]


@pytest.mark.parametrize(
    ("text", "kind", "dims", "eps", "name"),
    [
        ("ic3", "batch", (2, 3), 1 / 16, ""),
        ("iw5_ic3_mb4_eps1e-3", "batch", (4, 3, 5), 1e-3, ""),
        ('ic4ih5n"g2a*6"', "batch", (2, 4, 5, 5), 1 / 16, "g2a*6"),
        ("--mb=7 ic4id3g2", "group", (7, 4, 3, 3, 3), 1 / 16, ""),
        ('--mb=7 2x3x4_n"a&b"', "layer", (2, 3, 4), 1 / 16, "a&b"),
        ("./benchdnn --lnorm --mode=P -v1 --flags=M 768", "rms", (768,), 1 / 16, ""),
    ],
)
def test_descriptor_takes_benchdnn_defaults(text, kind, dims, eps, name):
    problem = parse_problem(text)
    desc = problem.desc
    assert (desc.kind, desc.src.dims, desc.eps, problem.name) == (kind, dims, eps, name)


def test_src_scale_becomes_a_leading_mul_and_its_value_is_kept():
    problem = parse_problem(
        "--dt=s8 --attr-scales=src:common:64+dst:common:0.5 --attr-post-ops=relu 4x8"
    )
    attrs = problem.desc.attrs
    assert [op.alg for op in attrs.post_ops] == ["mul", "relu"]
    assert list(attrs.scales.entries) == ["dst"]
    assert problem.values == {0: 64, "dst_scale": 0.5}


def test_flag_a_becomes_add_and_relu():
    desc = parse_problem("--flags=A --tag=axb ic4ih3").desc
    assert desc.attrs.post_ops.ops == (Binary("add", desc.src), Eltwise("relu"))


def test_select_post_op_has_operand_and_condition_masks():
    (op,) = parse_problem("--attr-post-ops=select:bf16.2:1 2x3x4").desc.attrs.post_ops
    assert (op.src1.dtype, op.src1.dims, op.cond.dims) == ("bf16", (1, 3, 1), (2, 1, 1))


@pytest.mark.parametrize(
    ("strides", "src_strides", "dst_strides"),
    [
        ("64x1:32x1", (64, 1), (32, 1)),
        ("1x8:", (1, 8), (1, 4)),
        (":32x1", (16, 1), (32, 1)),
        (":", (16, 1), (16, 1)),
    ],
)
def test_strides_option_sets_src_and_dst_strides(strides, src_strides, dst_strides):
    desc = parse_problem(f"--strides={strides} mb4ic16").desc
    assert (desc.src.strides, desc.dst.strides) == (src_strides, dst_strides)


@pytest.mark.parametrize(
    "option",
    [
        *("--execution-mode=graph", "--cpu-isa-hints=prefer_ymm", "--stream-kind=in_order"),
        *("--num-streams=2", "--summary=no-impl", "--mem-check=false", "--check-ref-impl=true"),
        *("--attr-same-pd-check=true", "--buffer-prefix=data", "--fast-ref-gpu=false"),
    ],
)
def test_execution_option_does_not_change_the_problem(option):
    assert parse_problem(f"{option} 2x3").desc == parse_problem("2x3").desc


@pytest.mark.parametrize(
    ("direction", "expected"),
    [
        ("BWD_W", "backward"),
        ("BWD_WB", "backward"),
        ("FWD_B", "forward_training"),
        ("fwd_i", "forward_inference"),
    ],
)
def test_every_benchdnn_direction_is_accepted(direction, expected):
    assert parse_problem(f"--dir={direction} ic4").desc.prop == expected


def test_option_lists_form_a_cross_product_and_persist_until_changed():
    text = "--dt=f32,f16 --flags=,M 2x3 --dt= 4x5 --reset 6x7"
    assert read_summaries(text) == [
        *("layer_norm f32 2x3", "rms_norm f32 2x3", "layer_norm f16 2x3", "rms_norm f16 2x3"),
        *("layer_norm f32 4x5", "rms_norm f32 4x5", "layer_norm f32 6x7"),
    ]


def test_comments_are_dropped_and_backslashes_join_tokens():
    text = "# 1x1\n--dt=f32,\\\n  f16 \\\n ,bf16 #--dt=s8\n2x3 # 4x5\n"
    assert read_summaries(text) == [f"layer_norm {dtype} 2x3" for dtype in ("f32", "f16", "bf16")]


def test_backslash_does_not_merge_an_argument_into_an_ignored_option():
    text = "--mode=P \\\n --dt=f16 --engine=cpu \\\n 2x3"
    assert summary(parse_problem(text).desc) == "layer_norm f16 2x3"


def test_included_file_shares_option_state_and_sets_origin(write_file):
    inner = write_file("set/inner", "\n2x3 --flags=M")
    problems = read_problems(write_file("set/outer", "--dt=f16 --inplace=true --batch=inner\n4x5"))
    assert [summary(p.desc) for p in problems] == ["layer_norm f16 2x3", "rms_norm f16 4x5"]
    assert (problems[0].origin, problems[0].inplace) == (f"{inner}:2", True)


def test_error_in_an_included_file_names_that_file_and_line(write_file):
    inner = write_file("inner", "2x3\n\n2xx3\n")
    with pytest.raises(ParseError) as exc_info:
        read_problems(write_file("outer", "--batch=inner"))
    assert (exc_info.value.file, exc_info.value.line) == (inner, 3)
    assert str(exc_info.value).startswith(f"{inner}:3: '2xx3'")


def test_include_cycle_is_rejected(write_file):
    write_file("b", "--batch=./a")
    with pytest.raises(ParseError, match="b:1: include cycle"):
        read_problems(write_file("a", "2x3 --batch=b"))


def test_exponential_include_count_is_rejected(write_file):
    for level in range(25):
        write_file(f"f{level}", f"--batch=f{level + 1} " * 2)
    write_file("f25", "")
    with pytest.raises(ParseError, match="too many includes"):
        read_problems(write_file("top", "--batch=f0"))


def test_cross_product_above_the_limit_is_rejected():
    option_lists = " ".join(f"--{name}={',' * 999}" for name in ("dt", "tag", "flags", "dir"))
    with pytest.raises(ParseError, match="1,000,000,000,000 problems"):
        read_problems(f"{option_lists} 2x3")


def test_includes_can_be_disabled(write_file):
    with pytest.raises(ParseError, match="not allowed"):
        read_text(f"--batch={write_file('inner', '2x3')}", includes=False)


def test_combination_with_no_valid_key_is_skipped_and_reported():
    text, skipped = "--dir=BWD_D --dt=f32,s8 2x3", []
    assert len(read_problems(text, on_skip=skipped.append)) == 1
    assert "--dt=s8" in skipped[0].cause
    with pytest.warns(SkippedWarning, match="skipped 1 "):
        read_problems(text)


@pytest.mark.parametrize("options", ["", "--dt=f32,f16"])
def test_invalid_descriptor_among_valid_ones_is_an_error(options):
    with pytest.raises(ParseError, match=":2: 7 groups"):
        read_problems(f"{options} g2ic4\ng7ic4")


@pytest.mark.skipif(
    not ONEDNN_INPUTS.is_dir(), reason="oneDNN's test inputs are not beside the checkout"
)
def test_every_onednn_input_file_parses_with_nothing_skipped():
    counts = {}
    for path in [*ONEDNN_INPUTS.glob("?norm/*"), ONEDNN_INPUTS / "verbose.log"]:
        problems = read_problems(path, on_skip=pytest.fail)
        counts[path.name] = len(problems)
        for desc in {problem.desc for problem in problems[::7]}:
            assert parse_problem(format_line(desc)).desc == desc
    assert counts["shapes_resnet_50"] == 9
    assert counts["option_set_fwks_key_gpu"] == 25
    assert counts["test_gnorm_ci"] == 10 * 2 * (108 + 6 + 12 + 8 + 16 + 16 + 6)
    assert counts["verbose.log"] == 16
