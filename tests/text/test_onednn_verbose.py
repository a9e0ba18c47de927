import pytest

from primkey.primitives import keys
from primkey.primitives.keys import Attributes, Binary, Eltwise, QuantEntry, Scales, TensorDesc
from primkey.primitives.text import format_attrs, read_problems


def parse_problem(text, **options):
    (problem,) = read_problems(text, **options)
    return problem


def make_verbose_line(kind, memory_descs, attrs, flags, descriptor, prop="forward_inference"):
    columns = (
        f"{kind}_normalization,ref:any,{prop},{memory_descs},{attrs},flags:{flags},{descriptor},0.4"
    )
    return f"onednn_verbose,v1,primitive,exec,cpu,{columns}"


def test_verbose_line_sets_every_field_of_the_key():
    line = make_verbose_line(
        "group",
        "src:f32::blocked:acdb::f0 dst:s8:a:blocked:acdb::f0",
        "attr-scales:dst:0:f32 attr-post-ops:eltwise_swish:1+binary_add:bf16:2",
        "CH",
        "g32mb2ic320ih64iw48",
    )
    ops = Eltwise("swish", 1), Binary("add", TensorDesc.from_tag((1, 320, 1, 1), "bf16"))
    assert parse_problem(line).desc == keys.NormDesc(
        kind="group",
        prop="forward_inference",
        src=TensorDesc.from_tag((2, 320, 64, 48), "f32", "nhwc"),
        dst=TensorDesc.from_tag((2, 320, 64, 48), "s8", "nhwc"),
        eps=1e-5,
        groups=32,
        weight="f32",
        bias="f32",
        attrs=Attributes(keys.PostOps(ops), Scales({"dst": QuantEntry(0, "f32")})),
    )


@pytest.mark.parametrize(
    ("prefix", "memory_descs", "attrs", "flags"),
    [
        ("dnnl_verbose,exec,cpu", "data_f32::blocked:aBcd8b:f0 diff_undef::undef::f0", "", "GSR"),
        (
            "dnnl_verbose,1617.25,create:cache_miss,gpu:1",
            "data_f32::blocked:aBcd8b:f0",
            "post_ops:'eltwise_relu;';",
            "GS",
        ),
        (
            "onednn_verbose,exec,cpu",
            "data_f32::blocked:aBcd8b:f0",
            "attr-post-ops:eltwise_relu ",
            "GCH",
        ),
        (
            "onednn_verbose,primitive,exec,cpu",
            "data_f32::blocked:aBcd8b::f0 diff_undef::undef:::",
            "",
            "GCHR",
        ),
        (
            "[rank 0] onednn_verbose,v1,17.5,primitive,create_nested:kernel_cache_hit,cpu",
            "data:f32:p:blocked:aBcd8b::f0",
            "",
            "GCHR",
        ),
    ],
)
def test_log_format_of_every_release_gives_the_same_key(prefix, memory_descs, attrs, flags):
    line = (
        f"{prefix},batch_normalization,jit:avx2,forward_inference,{memory_descs},{attrs},"
        f"flags:{flags},mb2ic12ih7iw7,0.1"
    )
    benchdnn_text = "--dir=FWD_I --tag=nChw8c --flags=GCH --attr-post-ops=relu ic12ih7eps1e-5"
    assert parse_problem(line).desc == parse_problem(benchdnn_text).desc


def test_backward_line_gives_strides_and_dy_and_weight_dtypes():
    memory_descs = (
        "src:bf16::blocked:ab:128x1:f0 dst:f32::blocked:ab::f0 stats:f32::blocked:a::f0 "
        "scale:bf16::blocked:a::f0 diff_src:bf16::blocked:ab::f0"
    )
    desc = parse_problem(
        make_verbose_line("layer", memory_descs, "", "CM", "5x64", "backward")
    ).desc
    assert (desc.kind, desc.axis, desc.weight, desc.bias) == ("rms", 1, "bf16", None)
    assert (desc.src.strides, desc.dst.dtype) == ((128, 1), "f32")


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("post-ops=swish+linear:1e+2:-1", "post-ops:eltwise_swish+eltwise_linear:100:-1"),
        (
            "post-ops=tanh_dst+clip:0:6:2",
            "post-ops:eltwise_tanh_use_dst_for_bwd+eltwise_clip:0:6:2",
        ),
        ("post-ops=add:f32:per_oc+mul:s8", "post-ops:binary_add:f32:2+binary_mul:s8:0:abc"),
        ("post-ops=max:f16:per_tensor:axb", "post-ops:binary_max:f16:7:acb"),
        ("post-ops=sum+sum:0.5:3:u8", "post-ops:sum+sum:0.5:3:u8"),
        ("post-ops=prelu:per_oc+dw:k3s2p1:s8", "post-ops:prelu:2+dw:k3s2p1:s8"),
        ("scales=dst:mx", "scales:dst:7:e8m0:1x32:dynamic_mx"),
        ("scales=dst:dynamic_fp:f32:1x64", "scales:dst:3:f32:dynamic_fp"),
        ("scales=dst:host_scalar:2", "scales:dst:0:f32:host_scalar"),
        ("zero-points=dst:common:1+src:per_dim_1:u8", "zero-points:src0:2:u8+dst:0:s32"),
        ("fpmath=bf16:true", "fpmath:bf16:true"),
        ("acc-mode=relaxed", "acc-mode:relaxed"),
        ("scratchpad=user", "scratchpad:user"),
        ("deterministic=true", "deterministic:1"),
        ("rounding-mode=dst:stochastic", "rounding-mode:dst:stochastic"),
        ("dropout=0.5:12:axb", "dropout:acb:s32:0:0"),
    ],
)
def test_benchdnn_attribute_round_trips_through_verbose_syntax(option, expected):
    attrs = parse_problem(f"--dt=s8 --attr-{option} 2x3x64").desc.attrs
    assert format_attrs(attrs) == f"attr-{expected}"
    memory_descs = "src:s8::blocked:abc::f0 dst:s8::blocked:abc::f0"
    assert (
        parse_problem(
            make_verbose_line("layer", memory_descs, f"attr-{expected}", "", "2x3x64")
        ).desc.attrs
        == attrs
    )
