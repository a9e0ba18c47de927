import pytest

from primkey.primitives.text import ParseError, format_line, read_problems, summary


def parse_problem(text, **options):
    (problem,) = read_problems(text, **options)
    return problem


def test_line_round_trips_and_every_truncation_is_rejected():
    line = (
        "primkey_verbose,v1,group_norm,2x320x96x96,groups:32 eps:1e-05,src:f32:acdb dst:f32:acdb "
        "weight:f32,attr-post-ops:eltwise_swish:1,forward_inference"
    )
    desc = parse_problem(line).desc
    assert format_line(desc) == line
    assert summary(desc) == "group_norm f32 2x320x96x96 nhwc g32 +swish:1"
    for length in range(len(line)):
        with pytest.raises(ParseError):
            read_problems(line[:length])


def test_line_is_parsed_inside_a_json_log():
    desc = read_problems("2x3")[0].desc
    assert read_problems(f'{{"msg": "{format_line(desc)}", "level": 1}}')[0].desc == desc


def make_line(dims="4x6x128", scalars="axis:2 eps:1e-05", attrs=""):
    arguments = "src:bf16:abc dst:bf16:abc weight:bf16"
    return f"primkey_verbose,v1,rms_norm,{dims},{scalars},{arguments},{attrs},forward_inference"


@pytest.mark.parametrize(
    ("fields", "label"),
    [
        ({"scalars": "axis:2 eps:1e-05 weight_offset:1"}, "weight_offset:1"),
        ({"scalars": "axis:0 end_axis:2 eps:1e-05"}, "axes0,1"),
        (
            {"attrs": "attr-pre-ops:binary_add:f32:5:abc+cast:f16 attr-post-ops:eltwise_relu"},
            "+pre:add +pre:cast:f16 +relu",
        ),
        (
            {
                "attrs": "attr-post-ops:binary_select:f64:host_scalar:cond:u8:4"
                ":operand_op:eltwise_linear:1e+22:1:operand_op:cast:bf16"
            },
            "+select(linear:1e+22:1,cast:bf16)",
        ),
        (
            {"attrs": "attr-post-ops:rope:128:half_split:cos:f32:4:sin:f32:5:abc:256x0x1"},
            "+rope:128",
        ),
        (
            {"attrs": "attr-post-ops:rope:32:interleaved:bf16:cos:bf16:5:abc:sin:bf16:5:abc"},
            "+rope:32:interleaved",
        ),
        ({"attrs": "attr-scales:dst:7:f32:1x64:dynamic_fp:per_block"}, "dst_scale:per_block:64"),
        ({"attrs": "attr-scales:dst:7:f32:1x128:dynamic_fp:per_block"}, "dst_scale:per_block:128"),
        ({"attrs": "attr-scales:dst:7:e8m0:1x32:dynamic_mx_ceil"}, "dst_scale:mx_ceil"),
    ],
)
def test_each_fusion_round_trips_and_is_named_in_the_summary(fields, label):
    line = make_line(**fields)
    desc = parse_problem(line).desc
    assert format_line(desc) == line
    assert summary(desc) == f"rms_norm bf16 4x6x128 {label}"


@pytest.mark.parametrize(
    ("attrs", "cause"),
    [
        ("attr-pre-ops:relu attr-pre-ops:relu", "attr-pre-ops is given twice"),
        ("attr-pre-ops:sum", r"pre_ops\[0\] is sum"),
        ("attr-post-ops:cast", "unknown data type"),
        ("attr-post-ops:cast:s8", "dtype of cast"),
        ("attr-post-ops:mul:f32:operand_op", "operand_op must be"),
        ("attr-post-ops:mul:f32:operand_op:add:f32", "operand_op must be"),
        ("attr-post-ops:rope:64:cos:f32:4", "expected a form like rope"),
        ("attr-post-ops:rope:64:paired:cos:f32:4:sin:f32:4", "pairing of rope"),
        ("attr-post-ops:rope:63:cos:f32:4:sin:f32:4", "rotary width"),
        ("attr-scales:dst:7:f32:1x16:dynamic_fp:per_block", "block_size must be 64 or 128"),
    ],
)
def test_invalid_fusion_is_rejected_with_its_cause(attrs, cause):
    with pytest.raises(ParseError, match=cause):
        read_problems(make_line(attrs=attrs))
