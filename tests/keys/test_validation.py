import math

import pytest

from primkey.primitives.keys import (
    Attributes,
    Binary,
    Depthwise,
    Dropout,
    Eltwise,
    NormDesc,
    PostOps,
    PrecomputedReductions,
    PRelu,
    QuantEntry,
    Scales,
    ShapeError,
    Sum,
    TensorDesc,
    ZeroPoints,
)
from primkey.serial import DecodeError, deserialize, diff, digest, serialize


def make_tensor(*dims, dtype="f32"):
    return TensorDesc.from_tag(dims, dtype)


X = make_tensor(2, 6, 64)
MX = QuantEntry(7, "e8m0", (1, 32), mode="dynamic_mx")


def make_norm(kind="layer", *ops, x=X, scales=None, **fields):
    attrs = Attributes(PostOps(ops), Scales(scales or {}))
    defaults = {"prop": "forward_inference", "src": x, "dst": x, "attrs": attrs}
    return NormDesc(kind=kind, **defaults | fields)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Eltwise("clip", 2, 1), "alpha <= beta"),
        (lambda: Eltwise("clip_v2", math.nan, 1), "alpha <= beta"),
        (lambda: Eltwise("relu_use_dst_for_bwd", -1), "alpha >= 0"),
        (lambda: Eltwise("silu"), "has no member 'silu'"),
        (lambda: Binary("select", X), "needs a condition"),
        (lambda: Binary("add", X, X), "takes no condition"),
        (lambda: Sum(1, 3, "f32"), "must be s8 or u8"),
        (lambda: PRelu(-1), "PRelu.mask"),
        (lambda: Depthwise(3, 0, 1), "stride"),
        (lambda: Depthwise(3, 1, 3), "padding"),
        (lambda: PostOps([Sum()] * 33), "at most 32"),
        (lambda: QuantEntry(-1, "f32"), "mask"),
        (lambda: QuantEntry(3, "f32", (32,)), "two sizes"),
        (lambda: QuantEntry(3, "f32", (0, 32)), "group size"),
        (lambda: QuantEntry(0, "f32", (1, 32)), "mask above 0"),
        (lambda: QuantEntry(1, "f32", host_scalar=True), "needs mask 0"),
        (lambda: Scales({"dst": QuantEntry(0, "s8")}), "dtype of a scale"),
        (lambda: Scales({"dst": QuantEntry(0, "e8m0")}), "mask above 0"),
        (lambda: Scales({"diff_src": QuantEntry(0, "f32")}), "cannot have a scale"),
        (lambda: ZeroPoints({"src1": QuantEntry(0, "s32")}), "argument with a zero point"),
        (lambda: ZeroPoints({"src0": QuantEntry(0, "u4")}), "mask above 0"),
        (lambda: ZeroPoints({"dst": QuantEntry(0, "s8")}), "must be s32"),
        (lambda: ZeroPoints({"dst": QuantEntry(3, "s32", (1, 2))}), "cannot have groups"),
        (lambda: ZeroPoints({"src0": QuantEntry(1, "s32", mode="dynamic_fp")}), "mode"),
        (lambda: PrecomputedReductions({"dst": QuantEntry(1, "s32")}), "must be src0"),
        (lambda: PrecomputedReductions({"src0": QuantEntry(0, "s32", (), True)}), "host scalar"),
        (lambda: Attributes(rounding={"src0": "stochastic"}), "stochastic rounding"),
        (lambda: Dropout(X), "must be u8"),
        (lambda: make_norm(eps=-1), "eps"),
        (lambda: make_norm(eps=math.nan), "eps"),
        (lambda: make_norm(eps=math.inf), "eps"),
        (lambda: make_norm(groups=2), "has no groups"),
        (lambda: make_norm("batch", axis=1), "has no axis"),
        (lambda: make_norm(running="f32"), "only batch norm"),
        (lambda: make_norm("batch", running="f32", stats="f32"), "when stats are given"),
        (lambda: make_norm(weight="s8"), "dtype of weight"),
        (lambda: make_norm(x=make_tensor(4, dtype="f8_e4m3")), "dtype of x"),
        (lambda: make_norm(x=make_tensor(4, dtype="s8"), prop="backward"), "backward pass"),
        (lambda: make_norm("layer", Sum(dtype="f16")), "cannot read an output"),
        (lambda: make_norm("layer", Sum(zero_point=1)), "must be s8 or u8"),
        (lambda: make_norm("batch", scales={"dst": MX}), "layer or RMS"),
        (lambda: make_norm(scales={"src1": QuantEntry(0, "f32")}), "src0 or dst"),
        (
            lambda: make_norm(scales={"dst": QuantEntry(1, "f32", mode="dynamic_fp")}),
            "needs mask 0",
        ),
    ],
)
def test_invalid_key_cannot_be_built(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_norm("group", groups=7), "7 groups do not divide the 6 channels of x"),
        (lambda: make_norm("group", groups=0), "groups must be positive"),
        (
            lambda: make_norm("batch", x=make_tensor(4)),
            r"needs x of shape \(N, C, ...\), got \(4,\)",
        ),
        (lambda: make_norm("batch", x=make_tensor(1, 3, 1, 1)), "more than 1 value per channel"),
        (lambda: make_norm(x=make_tensor()), "at least 1 dimension"),
        (lambda: make_norm(axis=3), "axis 3 is out of range"),
        (
            lambda: make_norm(residual=make_tensor(2, 6)),
            r"residual has shape \(2, 6\) but x has \(2, 6, 64\)",
        ),
        (lambda: make_norm(dst=TensorDesc(X.dims, "f32", (0, 64, 1))), "overlaps itself"),
        (lambda: make_norm(dst=TensorDesc.from_tag(X.dims, "f32", "any")), "needs a layout"),
        (lambda: make_norm("layer", Binary("add", make_tensor(1, 3, 1))), "does not broadcast"),
        (
            lambda: make_norm("layer", Binary("select", X, make_tensor(64))),
            "condition of post-op 0",
        ),
        (lambda: make_norm("layer", PRelu(8)), "only 3 dimensions"),
        (
            lambda: make_norm(x=make_tensor(2, 2, 33), scales={"dst": MX}),
            "block_size of 32, which does not divide 33",
        ),
    ],
)
def test_shape_error_gives_the_expected_and_actual_values(build, message):
    with pytest.raises(ShapeError, match=message):
        build()


def test_invalid_key_cannot_be_decoded():
    data = serialize(make_norm("group", groups=3)).replace(b"groups\x03", b"groups\x07")
    with pytest.raises(DecodeError, match="7 groups do not divide"):
        deserialize(NormDesc, data)


def test_empty_batches_views_and_broadcast_gradients_are_valid():
    assert make_norm("batch", x=make_tensor(0, 3, 4), running="f32").reduced_size == 0
    assert make_norm(src=TensorDesc(X.dims, "f32", (0, 64, -1))).width_stride == -1
    assert not make_norm(prop="backward", dst=TensorDesc(X.dims, "f32", (0, 0, 0))).is_forward


def test_condition_of_select_is_part_of_the_key():
    a, b = (
        make_norm("rms", Binary("select", X, make_tensor(n, 6, 64, dtype="boolean")))
        for n in (1, 2)
    )
    assert digest(a) != digest(b)
    assert diff(a, b)[0].path == "attrs.post_ops.ops[0].cond.dims[0]"


def test_order_of_post_ops_is_part_of_the_key():
    assert PostOps((Sum(), Eltwise("relu"))) != PostOps((Eltwise("relu"), Sum()))


def test_quantization_settings_give_distinct_keys():
    entries = [QuantEntry(0, "f32"), QuantEntry(2, "f32")]
    entries += [QuantEntry(3, "f32", (1, size)) for size in (16, 32)]
    attrs = [Attributes(scales=Scales({"dst": entry})) for entry in entries]
    attrs += [Attributes(), Attributes(zero_points=ZeroPoints({"dst": QuantEntry(0, "s32")}))]
    assert len(set(map(digest, attrs))) == 6


def test_default_rounding_has_one_encoding():
    assert Attributes(rounding={"dst": "environment"}) == Attributes()


def test_getters_never_truncate():
    desc = make_norm("batch", x=make_tensor(2**33, 3, 5, 7, 2**20))
    assert (desc.batch, desc.channels, desc.depth, desc.height) == (2**33, 3, 5, 7)
    assert (desc.width, desc.batch_stride, desc.depth_stride) == (2**20, 105 * 2**20, 7 * 2**20)
    assert desc.reduced_size == 35 * 2**53


@pytest.mark.parametrize(
    ("dims", "ncdhw"),
    [
        ((2,), (2, 1, 1, 1, 1)),
        ((2, 3), (2, 3, 1, 1, 1)),
        ((2, 3, 4), (2, 3, 1, 1, 4)),
        ((2, 3, 4, 5), (2, 3, 1, 4, 5)),
        ((2, 3, 4, 5, 6, 7), (2, 3, 20, 6, 7)),
    ],
)
def test_getters_fill_absent_dimensions_with_one(dims, ncdhw):
    assert make_norm(x=make_tensor(*dims)).ncdhw == ncdhw
