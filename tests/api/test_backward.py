"""Gradients against the reference, finite differences and PyTorch."""

import numpy as np
import pytest
from norm_helpers import (
    ARITHMETIC,
    BATCH,
    BATCH_LAST,
    BF16,
    CHANNEL_VARIANTS,
    ELTWISE,
    F16,
    F32,
    F64,
    GROUP,
    GROUP_LAST,
    KERNEL_PATTERN_VARIANTS,
    LAYER,
    NORM_VARIANTS,
    RELU,
    RMS,
    S8,
    SHAPE,
    SILU,
    NormRunner,
    Op,
    add_random_stats,
    assert_close,
    assert_same_bits,
    get_element_strides,
    make_poisoned_array,
    make_positive_array,
    make_random_array,
    mark_exhaustive,
    parametrize_cases,
    replace,
    upload_array,
    verify_backward,
)

from primkey.primitives import UnsupportedError, backward

ELTWISE_BY_NAME = {op.name: op for op in ELTWISE}
# Every algorithm with a gradient, in orders that keep each within its domain.
POST_OP_CHAINS = [
    ("relu", "tanh", "elu", "linear", "gelu_tanh"),
    ("swish", "clip", "square", "exp", "log"),
    ("hardswish", "mish", "abs", "logistic", "sqrt"),
    ("gelu_erf", "clip_v2", "soft_relu", "pow", "hardsigmoid"),
]


def make_differentiable_call(variant):
    return variant.make_call((2, 8, 3, 5), F64, post_ops=(SILU,))


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases(
    "dtype", [pytest.param(F32, marks=pytest.mark.portable), BF16, mark_exhaustive(F16)]
)
def test_gradients_of_each_norm(array_library, variant, dtype):
    verify_backward(array_library, variant.make_call(dtype=dtype))


@parametrize_cases("variant", [LAYER, RMS])
def test_gradients_for_any_row_width_and_count(array_library, variant):
    for shape in ((9,), (3, 1), (1, 33), (5, 768), (3, 4097), (2, 131072), (3001, 40), (65537, 8)):
        verify_backward(array_library, variant.make_call(shape))
    verify_backward(array_library, variant.make_call(axis=1))


@parametrize_cases("variant", CHANNEL_VARIANTS)
def test_channel_norm_gradients_for_any_rank_and_size(array_library, variant):
    for shape in ((5, 12), (2, 3, 33), (1, 3, 197, 201), (2, 320, 9, 9), (2, 20, 3, 4, 5)):
        verify_backward(array_library, variant.make_call(shape))
    for shape in ((65537, 4, 2), (2, 65537, 2)):
        verify_backward(array_library, variant.make_call(shape))


@parametrize_cases("variant", NORM_VARIANTS)
def test_precomputed_statistics_are_constants(array_library, variant):
    verify_backward(array_library, add_random_stats(variant.make_call()))


@parametrize_cases(
    "variant, absent", [(RMS, ("weight",)), (GROUP, ("weight", "bias")), (GROUP_LAST, ("bias",))]
)
def test_absent_weight_or_bias_has_no_gradient(array_library, variant, absent):
    grads = verify_backward(array_library, variant.make_call(**dict.fromkeys(absent)))
    assert all(getattr(grads, name) is None for name in (*absent, "residual"))


def test_each_gradient_has_the_dtype_of_its_input(array_library):
    call = LAYER.make_call(dtype=BF16)
    grads = verify_backward(
        array_library, replace(call, weight=call.weight.astype(F32), bias=call.bias.astype(F16))
    )
    assert (grads.x.dtype, grads.weight.dtype, grads.bias.dtype) == (BF16, F32, F16)


def test_dy_has_the_dtype_of_y(array_library):
    verify_backward(array_library, replace(GROUP_LAST.make_call(), dtype=BF16))


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("shape", [(2, 8, 3, 5), (2, 8, 3, 4, 5)])
def test_dx_keeps_the_layout_of_x(array_library, variant, shape):
    runner = NormRunner(array_library, variant.make_call(shape))
    runner.verify_backward()
    assert get_element_strides(runner.grads.x) == get_element_strides(runner.x)


@parametrize_cases("variant", NORM_VARIANTS)
def test_out_receives_dx(array_library, variant):
    runner = NormRunner(array_library, variant.make_call())
    out = make_poisoned_array(array_library, runner.call.x)
    runner.verify_backward(out=out)
    assert runner.grads.x is out


@parametrize_cases("variant", NORM_VARIANTS)
def test_dx_may_overwrite_dy(array_library, variant):
    runner = NormRunner(array_library, variant.make_call((2, 8, 70, 130)))
    values = variant.apply_layout(make_random_array(runner.call.x.shape, seed=5))
    expected = runner.verify_backward(values)
    dy = upload_array(array_library, values)
    grads = backward(runner.result, dy, out=dy)
    assert_same_bits(array_library.download_array(dy), expected.x)
    assert_same_bits(array_library.download_array(grads.weight), expected.weight)


@parametrize_cases("variant", NORM_VARIANTS)
def test_empty_batch_has_zero_weight_gradients(array_library, variant):
    assert not verify_backward(array_library, variant.make_call((0, 12, 4))).weight.any()


@parametrize_cases("variant", NORM_VARIANTS)
def test_nondeterministic_gradients_match_the_reference(array_library, variant):
    runner = NormRunner(array_library, variant.make_call((6, 8, 40, 41)))
    runner.keywords["deterministic"] = False
    runner.verify_backward()


@parametrize_cases(
    "names",
    [
        *POST_OP_CHAINS,
        *(
            mark_exhaustive((name,))
            for name in ELTWISE_BY_NAME
            if name not in ("round", "sqrt", "log")
        ),
    ],
)
def test_gradients_through_each_eltwise(array_library, names):
    verify_backward(
        array_library,
        LAYER.make_call((40, 50), post_ops=tuple(ELTWISE_BY_NAME[name] for name in names)),
    )


@parametrize_cases("variant", [BATCH, BATCH_LAST])
def test_batch_norm_add_relu(array_library, variant):
    for shape in (SHAPE, (4, 64, 28, 28)):
        shortcut = variant.apply_layout(make_random_array(shape, seed=3))
        grads = verify_backward(
            array_library, variant.make_call(shape, post_ops=(Op("add", operand=shortcut), RELU))
        )
        assert grads.operands[1] is None


def test_relu_passes_no_gradient_at_zero(array_library):
    call = BATCH.make_call(x=np.ones(SHAPE, F32), bias=np.zeros(12, F32), post_ops=(RELU,))
    grads = verify_backward(array_library, call)
    assert not grads.x.any()
    assert not grads.bias.any()


@parametrize_cases("variant", [LAYER, GROUP_LAST])
def test_per_sample_scale_and_shift_get_gradients(array_library, variant):
    shape = (3, 1, 1, 19) if variant.normalizes_rows else (3, 12, 1, 1)
    post_ops = (
        Op("mul", operand=make_random_array(shape, seed=3)),
        Op("add", operand=make_random_array(shape, BF16, 4)),
    )
    verify_backward(array_library, variant.make_call(post_ops=(*post_ops, SILU)))


def test_every_kind_of_operand_gets_its_gradient(array_library):
    shapes = [(), (19,), (12, 1, 1), (3, 1, 5, 1), (5, 19), SHAPE]
    factors = {"max": -1.0, "min": 2.0}
    post_ops = [
        Op(name, operand=np.asarray(make_positive_array(shape, seed=1) * factors.get(name, 1)))
        for name, shape in zip(ARITHMETIC, shapes, strict=True)
    ]
    post_ops += [
        Op("prelu", operand=make_random_array((12, 1, 1), seed=2)),
        Op(
            "select",
            operand=make_random_array((19,), seed=3),
            cond=make_random_array(SHAPE, seed=4) > 0,
        ),
        Op("mul", operand=0.75),
    ]
    verify_backward(array_library, GROUP.make_call(post_ops=tuple(post_ops)))


def test_f64_operand_gets_an_f64_gradient(array_library):
    call = GROUP.make_call(post_ops=(Op("sub", operand=make_random_array((5, 1), F64, 3)),))
    verify_backward(array_library, replace(call, dtype=F64))


@parametrize_cases("variant", NORM_VARIANTS)
def test_gradients_match_finite_differences(array_library, variant):
    call = make_differentiable_call(variant)
    step = 1e-5
    dy = make_random_array(call.x.shape, F64, 5)
    grads = verify_backward(array_library, call, dy)
    for name in ("x", "weight", *["bias"] * (call.bias is not None)):
        primal = getattr(call, name)
        direction = np.empty_like(primal)
        direction[...] = make_random_array(primal.shape, F64, 6)
        y_plus, y_minus = (
            array_library.download_array(
                NormRunner(
                    array_library, replace(call, **{name: primal + sign * step * direction})
                )()
            )
            for sign in (1, -1)
        )
        derivative = ((y_plus - y_minus) * dy).sum() / (2 * step)
        assert (getattr(grads, name) * direction).sum() == pytest.approx(derivative, rel=1e-6)


@parametrize_cases("variant", NORM_VARIANTS)
def test_both_passes_match_pytorch_in_float64(array_library, variant):
    runner = NormRunner(array_library, make_differentiable_call(variant))
    dy = make_random_array(runner.call.x.shape, F64, 5)
    y, expected = pytest.importorskip("torch_oracle").evaluate_with_torch(runner.call, dy)
    grads = runner.verify_backward(dy)
    assert_close(array_library.download_array(runner.result.y), y, 1e-11)
    for name in ("x", "weight", *["bias"] * (expected.bias is not None)):
        assert_close(getattr(grads, name), getattr(expected, name), 1e-10)


@parametrize_cases("variant", KERNEL_PATTERN_VARIANTS)
def test_result_can_be_reused_for_backward_after_other_calls(array_library, variant):
    runner = NormRunner(array_library, variant.make_call())
    dy = variant.apply_layout(make_random_array(SHAPE, seed=5))
    first = runner.verify_backward(dy)
    verify_backward(array_library, variant.make_call(seed=1))
    assert_same_bits(
        array_library.download_array(backward(runner.result, upload_array(array_library, dy)).x),
        first.x,
    )
    assert_same_bits(array_library.download_array(runner.grads.weight), first.weight)


@parametrize_cases(
    "call",
    [
        pytest.param(LAYER.make_call(post_ops=(Op("round"),)), id="round"),
        pytest.param(
            LAYER.make_call(post_ops=(Op("ge", operand=make_random_array(SHAPE)),)), id="comparison"
        ),
        pytest.param(
            GROUP.make_call(post_ops=(Op("sum", 0.5, operand=make_random_array(SHAPE)), Op("abs"))),
            id="sum",
        ),
        pytest.param(replace(LAYER.make_call(dst_scale=0.5), dtype=S8), id="quantized_result"),
        pytest.param(replace(GROUP_LAST.make_call(dtype=S8), dtype=F32), id="integer_x"),
    ],
)
def test_backward_of_a_nondifferentiable_call_raises(array_library, call):
    result = NormRunner(array_library, call)(full_output=True)
    with pytest.raises(UnsupportedError, match="gradient"):
        backward(result, result.y)


@parametrize_cases("variant", KERNEL_PATTERN_VARIANTS)
def test_backward_raises_if_the_call_overwrote_x(array_library, variant):
    runner = NormRunner(array_library, variant.make_call())
    result = runner(out=runner.x, full_output=True)
    with pytest.raises((ValueError, RuntimeError), match="overwr"):
        backward(result, upload_array(array_library, make_random_array(SHAPE)))
