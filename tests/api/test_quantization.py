"""Static and dynamic quantization: scales, zero points, rounding and saturation."""

import numpy as np
import pytest
from norm_helpers import (
    BATCH_LAST,
    BF16,
    E4M3,
    E5M2,
    F32,
    F64,
    GROUP,
    GROUP_LAST,
    LAYER,
    RMS,
    S8,
    SHAPE,
    SILU,
    U8,
    NormRunner,
    add_random_stats,
    assert_close,
    assert_same_bits,
    make_positive_array,
    make_random_array,
    parametrize_cases,
    replace,
    verify_forward,
)


def quantize_values(array_library, values, dtype, scale=1.0, zero_point=None):
    """Quantize `values` to `dtype` in a kernel: with a weight of zero, y is the bias."""
    bias = np.float32(values)
    call = LAYER.make_call((2, len(bias)), weight=np.zeros_like(bias), bias=bias)
    call = replace(call, dtype=dtype, dst_scale=scale, dst_zero_point=zero_point)
    return verify_forward(array_library, call).y[0].astype(F64)


def make_dynamic_scale_call(variant, mode, dtype, shape=(5, 64), **fields):
    return replace(variant.make_call(shape, dst_scale=mode, **fields), dtype=dtype)


@pytest.mark.portable
def test_integers_round_half_to_even_and_saturate(array_library):
    values = [-1e30, -128.6, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 126.5, 1000, 3e9, np.inf]
    assert quantize_values(array_library, values, S8).tolist() == [
        -128,
        -128,
        -2,
        -2,
        0,
        0,
        2,
        2,
        126,
        127,
        127,
        127,
    ]


def test_zero_point_is_added_before_rounding_and_replaces_nan(array_library):
    quantized = quantize_values(array_library, [np.nan, -100, 0, 0.25, 0.75, 100], U8, 0.5, 101)
    assert quantized.tolist() == [101, 0, 101, 102, 102, 255]
    assert quantize_values(array_library, [np.nan, 1], S8).tolist() == [0, 1]


@parametrize_cases("dtype, max_finite", [(E4M3, 448), (E5M2, 57344)])
def test_fp8_saturates_and_keeps_nan(array_library, dtype, max_finite):
    quantized = quantize_values(array_library, [max_finite * 1.1, 1e9, -1e9, np.inf, np.nan], dtype)
    assert_close(quantized, [max_finite, max_finite, -max_finite, max_finite, np.nan], 0)


@parametrize_cases("dtype", [E4M3, E5M2])
def test_fp8_rounds_every_value_and_tie_to_the_nearest_even(array_library, dtype):
    codes = np.arange(128, dtype=U8).view(dtype).astype(F32)
    codes = codes[np.isfinite(codes)]
    ties = (codes[1:] + codes[:-1]) / 2
    values = np.concatenate([codes, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([values, -values])
    assert_close(quantize_values(array_library, values, dtype), values.astype(dtype), 0)


def test_scale_may_change_between_calls_of_one_kernel(array_library):
    call = replace(LAYER.make_call(), dtype=S8)
    keys = set()
    for scale in (0.5, 0.25):
        runner = NormRunner(array_library, replace(call, dst_scale=scale))
        runner.verify_forward()
        keys.add(tuple(key for key, _ in runner.prepare_call().kernels))
    assert len(keys) == 1


@parametrize_cases("variant, shape", [(GROUP_LAST, (12, 1, 1)), (RMS, (3, 12, 5, 1))])
def test_dst_scale_and_zero_point_may_be_arrays(array_library, variant, shape):
    scale = make_positive_array(shape) / 30
    zero_point = make_random_array(shape, S8).astype("i4") // 2 + 128
    call = variant.make_call(post_ops=(SILU,), dst_scale=scale, dst_zero_point=zero_point)
    verify_forward(array_library, replace(call, dtype=U8))


@parametrize_cases("variant, dtype", [(GROUP, U8), (RMS, S8)])
def test_src_scale_applies_before_the_statistics(array_library, variant, dtype):
    # With eps=1, scaling x gives a very different result from scaling y.
    call = variant.make_call(dtype=dtype, src_scale=0.0125, src_zero_point=37, eps=1.0)
    verify_forward(array_library, replace(call, dtype=F32))


@parametrize_cases("variant, shape", [(GROUP_LAST, (12, 1, 1)), (LAYER, (19,))])
def test_src_scale_and_zero_point_may_be_arrays(array_library, variant, shape):
    scale, zero_point = make_positive_array(shape) / 30, make_random_array(shape, S8).astype("i4")
    call = variant.make_call(dtype=S8, src_scale=scale, src_zero_point=zero_point)
    verify_forward(array_library, replace(call, dtype=F32))


def test_int8_batch_norm_inference(array_library):
    verify_forward(
        array_library,
        add_random_stats(BATCH_LAST.make_call(dtype=S8, src_scale=0.02, dst_scale=0.05)),
    )


def test_quantized_x_is_dequantized_before_the_residual_is_added(array_library):
    call = RMS.make_call(dtype=S8, src_scale=0.03125, residual=make_random_array(SHAPE, BF16, 3))
    verify_forward(array_library, replace(call, dtype=BF16))


@parametrize_cases("variant, dtype, max_finite", [(RMS, E4M3, 448), (LAYER, S8, 127)])
@parametrize_cases("shape", [(64,), (5, 1), (2, 3, 33), (3, 4097), (2, 70000)])
def test_per_row_scale_maps_amax_to_the_dtype_maximum(
    array_library, variant, dtype, max_finite, shape
):
    outputs = verify_forward(
        array_library, make_dynamic_scale_call(variant, "per_row", dtype, shape)
    )
    assert (outputs.scale.dtype, outputs.scale.shape) == (F32, shape[:-1])
    assert (np.abs(outputs.y.astype(F32)).max(-1) == max_finite).all()


def test_per_row_scale_spans_all_normalized_axes(array_library):
    assert verify_forward(
        array_library, make_dynamic_scale_call(LAYER, "per_row", S8, SHAPE, axis=2)
    ).scale.shape == (3, 12)


def test_per_row_scale_is_computed_after_the_residual_and_post_ops(array_library):
    call = RMS.make_call(
        (5, 768), BF16, residual=make_random_array((5, 768), BF16, 3), post_ops=(SILU,)
    )
    runner = NormRunner(array_library, replace(call, dtype=E4M3, dst_scale="per_row"))
    runner.verify_forward(sum_out=runner.keywords["residual"])


@parametrize_cases("mode", ["per_row", "mx"])
@parametrize_cases("amax", [0, 1e-38, 1e-42])
def test_nearly_zero_row_gets_a_finite_positive_scale(array_library, mode, amax):
    call = make_dynamic_scale_call(
        RMS, mode, E4M3, x=np.ones((2, 64), F32), weight=np.full(64, amax, F32)
    )
    outputs = verify_forward(array_library, call)
    scale = (
        outputs.scale.astype(F64) if mode == "per_row" else 2.0 ** (outputs.scale.view(U8) - 127.0)
    )
    assert (scale == 2.0 ** (-126 if mode == "per_row" else -127)).all()
    assert np.isfinite(outputs.y.astype(F32)).all()


@parametrize_cases(
    "variant, mode, dtype", [(RMS, "per_row", E4M3), (LAYER, "per_row", S8), (RMS, "mx", E4M3)]
)
def test_nan_propagates_only_to_the_scale_of_its_row(array_library, variant, mode, dtype):
    x = make_random_array((3, 64))
    x[1, 40] = np.nan
    scale = verify_forward(array_library, make_dynamic_scale_call(variant, mode, dtype, x=x)).scale
    is_nan = np.isnan(scale) if mode == "per_row" else scale.view(U8) == 0xFF
    assert is_nan[1].all()
    assert not is_nan[::2].any()


def test_one_nan_from_the_weight_makes_the_scale_nan(array_library):
    weight = make_random_array((64,))
    weight[17] = np.nan
    assert np.isnan(
        verify_forward(
            array_library, make_dynamic_scale_call(RMS, "per_row", E4M3, weight=weight)
        ).scale
    ).all()


@parametrize_cases("variant, dtype", [(RMS, E4M3), (LAYER, E5M2)])
@parametrize_cases("shape", [(32,), (2, 3, 96), (3, 4128), (2, 70016)])
def test_mx_gives_a_power_of_two_for_each_32_values(array_library, variant, dtype, shape):
    weight = np.repeat(np.geomspace(1e-2, 1e4, shape[-1] // 32), 32).astype(F32)
    outputs = verify_forward(
        array_library, make_dynamic_scale_call(variant, "mx", dtype, shape, weight=weight)
    )
    assert outputs.scale.shape == (*shape[:-1], shape[-1] // 32)


def test_mx_scale_rounds_down(array_library):
    weight = np.repeat(np.float32([1.5, 1.99, 2.01, 300]), 32)
    outputs = verify_forward(
        array_library,
        make_dynamic_scale_call(RMS, "mx", E4M3, x=np.ones((1, 128), F32), weight=weight),
    )
    assert_same_bits(outputs.scale.view(U8), np.uint8([[119, 119, 120, 127]]))
    assert outputs.y.astype(F32)[0, ::32].tolist() == [384, 448, 256, 288]
