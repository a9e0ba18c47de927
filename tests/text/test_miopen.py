import pytest

from primkey.primitives.keys import Eltwise
from primkey.primitives.text import ParseError, read_problems, summary

LOG_PREFIX = "MIOpen(HIP): Command [LogCmd] ./bin/MIOpenDriver"
SIZES = "-n 3 -c 6 -H 2 -W 4 -m 1"


def parse_desc(text):
    (problem,) = read_problems(text)
    return problem.desc


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            f"MIOpenDriver bnorm {SIZES} -I 0 --forw 1 -b 0 -r 1 -s 1 --layout NCHW",
            "batch_norm f32 3x6x2x4 nchw running",
        ),
        (
            f"{LOG_PREFIX} bnormfp16 {SIZES} -I 1 --forw 2 -b 0 --layout NHWC",
            "batch_norm f16 3x6x2x4 nhwc stats",
        ),
        (f"bnormbfp16 {SIZES} -D 5 --forw 0 -b 1", "batch_norm backward bf16 3x6x5x2x4 ncdhw"),
        (f"bnorm {SIZES} --forw 1 -b 1", "batch_norm f32 3x6x2x4 nchw"),
        (f"bnorm {SIZES} --forw 0", "batch_norm f32 3x6x2x4 nchw"),
        (f"{LOG_PREFIX} bnorm -n 2 -c 3 -H 4 -W 5 -m 0 -F 1", "batch_norm f32 2x60"),
        (f"{LOG_PREFIX} layernormbfp16 -n 2 -c 3 -W 8 -F 1 -m 1", "layer_norm bf16 2x3x8"),
        (f"{LOG_PREFIX} layernormfp32 -n 2 -c 8 -F 2 -m 1", "layer_norm backward f32 2x8"),
        ("MIOpenDriver layernorm -X 2x3x4x5 -o 1", "layer_norm f32 2x3x4x5 axis1"),
        ("layernorm -N 2 -C 3 -H 4 -W 5 -o 1 -L NHWC", "layer_norm f32 2x3x4x5 acdb axis1"),
        ("layernorm -N 2 -C 0 -H 0 -W 8 -o 1 --layout NW", "layer_norm f32 2x8"),
        (f"{LOG_PREFIX} groupnormfp64 -n 2 -c 6 -W 4 -g 3 -m 0", "group_norm f64 2x6x4 ncw g3"),
        ("groupnormfp16 -n 2 -c 6 -g 3 -m 1 -F 1", "group_norm f16 2x6 g3"),
    ],
)
def test_command_gives_kind_shape_and_layout(command, expected):
    assert summary(parse_desc(command)) == expected


@pytest.mark.parametrize(
    ("driver", "data_dtype", "weight_dtype", "dy_dtype"),
    [
        ("bnorm", "f32", "f32", "f32"),
        ("bnormfp16", "f16", "f32", "f16"),
        ("bnormbfp16", "bf16", "f32", "bf16"),
        ("bnormfp16fp32", "f16", "f16", "f32"),
        ("bnormbfp16fp32", "bf16", "bf16", "f32"),
    ],
)
def test_bnorm_suffix_selects_dtypes(driver, data_dtype, weight_dtype, dy_dtype):
    for direction, dst_dtype in (("--forw 1", data_dtype), ("--forw 0 -b 1", dy_dtype)):
        desc = parse_desc(f"{driver} {SIZES} {direction}")
        actual = (desc.src.dtype, desc.dst.dtype, desc.weight, desc.bias)
        assert actual == (data_dtype, dst_dtype, weight_dtype, weight_dtype)


@pytest.mark.parametrize("driver", ["layernormfp16", "groupnormfp16 -g 3"])
def test_layer_and_group_norm_weights_have_the_data_dtype(driver):
    desc = parse_desc(f"{driver} {SIZES}")
    assert (desc.weight, desc.bias) == ("f16", "f16")


@pytest.mark.parametrize(
    ("command", "running_option", "saved_option"),
    [
        (f"MIOpenDriver bnorm {SIZES} --forw 1", "-r", "-s"),
        (f"{LOG_PREFIX} bnorm {SIZES} -I 0 --forw 1 -b 0", "-r", "-s"),
        (f"{LOG_PREFIX} bnorm {SIZES} --forw 1 -b 0", "-s", "-r"),
        (f"{LOG_PREFIX} bnorm -n 3 -c 6 -H 2 -W 4 -M 1 --forw 1 -b 0", "-s", "-r"),
    ],
    ids=["typed", "current log", "log without -I", "log with -M"],
)
def test_running_statistics_option_depends_on_the_source(command, running_option, saved_option):
    assert parse_desc(f"{command} {running_option} 1").running == "f32"
    assert parse_desc(f"{command} {saved_option} 1").running is None


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("bnorm -n 3 -c 6 -m 1 --forw 1", "batch_norm f32 3x6x32x32 nchw"),
        ("bnorm -W 4 -m 1", "batch_norm f32 32x3x32x4 nchw"),
        ("bnorm -n 3 -c 6 -D 2 -m 1", "batch_norm f32 3x6x2x32x32 ncdhw"),
        ("MIOpenDriver bnorm", "batch_norm f32 32x3072"),
        ("layernorm -N 2 -C 6", "layer_norm f32 2x6x32x32"),
        ("layernorm -D 2", "layer_norm f32 100x3x2x32x32 axis3"),
        ("groupnorm -n 2 -c 8", "group_norm f32 2x8x14x14x14 ncdhw g4"),
        ("groupnorm -n 2 -c 8 -H 5", "group_norm f32 2x8x5x14 nchw g4"),
    ],
)
def test_omitted_options_take_the_driver_defaults(command, expected):
    assert summary(parse_desc(command)) == expected


@pytest.mark.parametrize("args", ["bnorm -n 3 -c 6", f"bnorm {SIZES} -I 0", "layernorm -n 3 -c 6"])
def test_truncated_log_line_does_not_take_defaults(args):
    with pytest.raises(ParseError, match="truncated"):
        read_problems(f"{LOG_PREFIX} {args}")


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (0, []),
        (1, [Eltwise("logistic")]),
        (2, [Eltwise("linear", 0.5), Eltwise("tanh", scale=6)]),
        (3, [Eltwise("relu")]),
        (4, [Eltwise("soft_relu", 1)]),
        (5, [Eltwise("abs")]),
        (6, [Eltwise("linear", 6, 0.5), Eltwise("pow", 1, 2)]),
        (7, [Eltwise("clip", 0, 0.5)]),
        (8, [Eltwise("relu", 0.5)]),
        (9, [Eltwise("elu", 0.5)]),
        (10, [Eltwise("clip", 0.5, 6)]),
    ],
)
def test_fused_activation_becomes_post_ops(mode, expected):
    desc = parse_desc(f"bnorm {SIZES} -f {mode} -x 0.5 -y 6 -z 2 --forw 1")
    assert list(desc.attrs.post_ops) == expected


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (f"bnorm {SIZES}", "--tuning_policy 4 -t 1 -i 100 -V 0 -P 0 -A 1 -B 0"),
        (f"bnorm {SIZES} -r 1", "--ping_pong_buffers 1 --use_hip_graph 1 --gpubuffer_check 2"),
        ("layernorm -X 2x8", "--mt 1"),
        (f"groupnorm {SIZES} -g 3", "-u 1"),
    ],
)
def test_execution_options_do_not_change_the_problem(command, options):
    assert parse_desc(f"{command} {options}") == parse_desc(command)


def test_layernorm_forw_0_gives_both_passes():
    problems = read_problems("layernorm -N 2 -C 6 -F 0")
    assert [problem.desc.prop for problem in problems] == ["forward_training", "backward"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("bnorm -n 2 -c 4 -q 1", "unknown bnorm option '-q'"),
        ("bnorm -n 2 -c", "-c has no value"),
        ("bnorm -f 11", "unknown activation mode -f '11'"),
        ("groupnorm -F 2", "unknown groupnorm -F '2'"),
    ],
)
def test_invalid_command_is_reported_with_its_cause(command, cause):
    with pytest.raises(ParseError, match=cause):
        read_problems(command)
