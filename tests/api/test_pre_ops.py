"""Pre-ops in every kernel family, forward and backward, against the float64 reference."""

import numpy as np
import pytest
from norm_helpers import (
    BATCH,
    BATCH_LAST,
    BF16,
    F32,
    F64,
    GROUP,
    GROUP_LAST,
    LAYER,
    RMS,
    S8,
    SILU,
    NormRunner,
    add_random_stats,
    assert_close,
    assert_same_bits,
    download_array,
    make_misaligned_copy,
    make_positive_array,
    make_random_array,
    make_rope,
    mark_exhaustive,
    parametrize_cases,
    parametrize_libraries,
    replace,
    verify_backward,
    verify_forward,
)

from primkey import primitives
from primkey.primitives.reference import Op

# CuPy runs the GPU's channel norm kernel on problems that PyTorch runs in the register norm kernel.
pytestmark = parametrize_libraries("numpy", "torch-cuda", "cupy")

ONE_PLUS = Op("linear", 1.0, 1.0)


def make_dit_call(shape, dtype=BF16, **fields):
    """Return a gated residual and adaLN modulation, whose operands are chunks of one array."""
    batch_size, _, width = shape
    gate, scale, shift = np.split(make_random_array((batch_size, 1, 3 * width), dtype, 5), 3, -1)
    defaults = {
        "weight": None,
        "bias": None,
        "pre_ops": (Op("mul", operand=gate),),
        "residual": make_random_array(shape, dtype, 6),
        "post_ops": (Op("mul", operand=scale, operand_ops=(ONE_PLUS,)), Op("add", operand=shift)),
    }
    return LAYER.make_call(shape, dtype, **defaults | fields)


def make_mamba_call(shape, dtype=BF16):
    gate = Op("mul", operand=make_random_array(shape, dtype, 5), operand_ops=(SILU,))
    return RMS.make_call(shape, dtype, pre_ops=(gate,))


def make_channel_addend_call(variant, shape, dtype=BF16, **fields):
    """Return a call that adds a time embedding, or in batch norm a convolution's bias."""
    sample_count = 1 if variant.kind == "batch" else shape[0]
    addend = make_random_array((sample_count, shape[1], 1, 1), dtype, 5)
    return variant.make_call(
        shape, dtype, pre_ops=(Op("add", operand=addend),), post_ops=(SILU,), **fields
    )


def verify_with_dsum(array_library, call):
    dsum = make_random_array(call.x.shape, call.residual.dtype, 22)
    return verify_backward(array_library, call, dsum=dsum)


@parametrize_cases(
    "shape",
    [
        (3, 37, 1152),
        (2, 3, 5120),
        (2, 150, 77),
        (2, 45, 12),
        (2, 2, 70_000),
        mark_exhaustive((2, 2, 300_000)),
    ],
)
def test_gated_residual_with_modulation_matches_reference(array_library, shape):
    grads = verify_with_dsum(array_library, make_dit_call(shape))
    assert grads.pre_operands[0].shape == (shape[0], 1, shape[2])


def test_gated_residual_of_misaligned_arrays_matches_reference(array_library):
    call = make_dit_call((3, 37, 1152))
    verify_with_dsum(array_library, replace(call, x=make_misaligned_copy(call.x)))


def test_casts_reproduce_the_sum_of_separate_bfloat16_operations(array_library):
    call = make_dit_call((3, 37, 1152))
    (gate,) = call.pre_ops
    call = replace(call, pre_ops=(gate, Op("cast", dtype=BF16)))
    actual = verify_forward(array_library, call)
    assert_same_bits(actual.sum, call.x * gate.operand + call.residual)


def test_sum_can_overwrite_residual_and_dx_can_overwrite_dy(array_library):
    call = make_dit_call((3, 37, 1152))
    dy, dsum = (make_random_array(call.x.shape, BF16, seed) for seed in (21, 22))
    expected = verify_backward(array_library, call, dy, dsum)
    runner = NormRunner(array_library, call)
    runner.verify_forward(sum_out=runner.keywords["residual"])
    dy, dsum = map(array_library.upload_array, (dy, dsum))
    grads = primitives.backward(runner.result, dy, dsum, out=dy)
    assert_same_bits(download_array(array_library, dy), expected.x)
    assert_same_bits(download_array(array_library, grads.pre_operands[0]), expected.pre_operands[0])


@parametrize_cases("shape", [(70, 128), (5, 4096), (3, 9, 77)])
def test_full_size_gate_with_activation_matches_reference(array_library, shape):
    verify_backward(array_library, make_mamba_call(shape))


def test_additive_pre_op_with_residual_does_not_save_x(array_library):
    bias = Op("add", operand=make_random_array((77,), F32, 5))
    call = make_dit_call((2, 9, 77), F32, pre_ops=(bias,), post_ops=())
    expected = verify_backward(array_library, call)
    runner = NormRunner(array_library, call)
    result = runner(full_output=True, out=runner.x)
    dy = array_library.upload_array(make_random_array(call.x.shape, F32, 21))
    grads = primitives.backward(result, dy)
    assert_same_bits(download_array(array_library, grads.pre_operands[0]), expected.pre_operands[0])


def test_backward_raises_if_x_that_a_pre_op_needs_was_overwritten(array_library):
    runner = NormRunner(array_library, make_dit_call((3, 37, 1152)))
    result = runner(full_output=True, out=runner.x)
    with pytest.raises(ValueError, match="needs x,"):
        primitives.backward(result, result.y)


@parametrize_cases("variant", [GROUP, GROUP_LAST, BATCH, BATCH_LAST])
@parametrize_cases("shape", [(3, 32, 8, 8), (2, 12, 7, 7), (2, 8, 67, 71), (2, 4, 40, 32)])
def test_per_channel_addend_matches_reference(array_library, variant, shape):
    verify_backward(array_library, make_channel_addend_call(variant, shape))


@parametrize_cases("variant", [BATCH, BATCH_LAST])
def test_running_statistics_see_values_after_pre_ops(array_library, variant):
    running = np.zeros(12, F32), np.ones(12, F32)
    call = make_channel_addend_call(variant, (4, 12, 7, 7), update_running=running, momentum=1.0)
    actual = verify_forward(array_library, call)
    values = call.x.astype(F64) + call.pre_ops[0].operand.astype(F64)
    assert_close(actual.running_mean, values.mean((0, 2, 3)))


@parametrize_cases("variant", [mark_exhaustive(BATCH), BATCH_LAST])
def test_per_channel_addend_with_given_statistics_matches_reference(array_library, variant):
    call = add_random_stats(make_channel_addend_call(variant, (3, 16, 9, 8)))
    verify_backward(array_library, call)


@parametrize_cases("variant", [LAYER, GROUP, mark_exhaustive(GROUP_LAST)])
def test_out_of_bounds_lanes_do_not_reach_sums(array_library, variant):
    """Those lanes load as 0, which the division turns into NaN."""
    shape = (3, 12, 5, 19)
    divisor = variant.apply_layout(make_positive_array(shape, F32, 5))
    factor = make_random_array((19,) if variant is LAYER else (12, 1, 1), F32, 6)
    pre_ops = Op("div", operand=divisor), Op("mul", operand=factor), Op("add", operand=1000.0)
    verify_backward(array_library, variant.make_call(shape, pre_ops=pre_ops, post_ops=(SILU,)))


@parametrize_cases("variant", [GROUP, mark_exhaustive(GROUP_LAST)])
def test_channel_norm_with_gated_residual_matches_reference(array_library, variant):
    shape = (3, 16, 12, 10)
    gate = Op("mul", operand=make_random_array((3, 16, 1, 1), F32, 5))
    residual = variant.apply_layout(make_random_array(shape, F32, 6))
    verify_with_dsum(array_library, variant.make_call(shape, pre_ops=(gate,), residual=residual))


def test_pre_ops_follow_dequantization(array_library):
    call = GROUP.make_call((3, 12, 5, 19), S8, src_scale=0.125, src_zero_point=3, pre_ops=(SILU,))
    verify_forward(array_library, replace(call, dtype=F32))


def test_pre_op_gradient_composes_with_rope(array_library):
    bias = Op("add", operand=make_random_array((64,), F32, 5))
    call = RMS.make_call((2, 9, 3, 64), pre_ops=(bias,), post_ops=(make_rope((9, 1, 64)),))
    verify_backward(array_library, call)


def test_prepared_call_equals_function(array_library):
    runner = NormRunner(array_library, make_dit_call((3, 37, 1152)))
    expected = runner.verify_forward().y
    prepared = runner.prepare_call(full_output=True)
    gate, scale, shift = (op.operand for op in runner.call.pre_ops + runner.call.post_ops)
    arrays = map(array_library.upload_array, (runner.call.residual, gate, scale, shift))
    assert_same_bits(download_array(array_library, prepared(runner.x, *arrays).y), expected)


def test_empty_x_gives_zero_operand_gradients(array_library):
    grads = verify_with_dsum(array_library, make_dit_call((2, 0, 77)))
    assert_close(grads.pre_operands[0], 0, tolerance=0)
