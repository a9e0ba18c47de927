"""Numerical edge cases: cancellation, overflow, NaN propagation and bitwise reproducibility."""

import numpy as np
import pytest
from norm_helpers import (
    BATCH,
    BF16,
    CENTERED_VARIANTS,
    F16,
    F32,
    F64,
    FLOATS,
    LAYER,
    NORM_VARIANTS,
    RELU,
    RMS,
    NormRunner,
    assert_close,
    assert_same_bits,
    make_misaligned_copy,
    make_random_array,
    parametrize_cases,
    replace,
    verify_backward,
    verify_forward,
    verify_reduction_groups,
)

from primkey.primitives import backward


@pytest.mark.portable
@parametrize_cases("variant", CENTERED_VARIANTS)
def test_variance_has_no_catastrophic_cancellation(array_library, variant):
    y = verify_reduction_groups(array_library, variant, np.float32([[10000, 10001, 10002, 10003]]))
    assert_close(y, [-1.34164, -0.44721, 0.44721, 1.34164])


@parametrize_cases("variant", CENTERED_VARIANTS)
@parametrize_cases("dtype, mean", [(F32, 3e4), (F32, -7e6), (F64, 1e13), (BF16, 200), (F16, 2000)])
def test_mean_much_larger_than_the_deviation(array_library, variant, dtype, mean):
    for group_size in (6, 770, 40002):
        verify_reduction_groups(
            array_library, variant, (mean + make_random_array((2, group_size), F64)).astype(dtype)
        )


@parametrize_cases("variant", CENTERED_VARIANTS)
@parametrize_cases(("dtype", "mean"), [(F32, 1e6), (F64, 1e9)])
def test_gradients_with_a_mean_much_larger_than_the_deviation(array_library, variant, dtype, mean):
    group_values = (mean + make_random_array((2, 770), F64)).astype(dtype)
    verify_backward(array_library, variant.make_call_for_groups(group_values))


@parametrize_cases("variant", NORM_VARIANTS)
def test_rounding_errors_do_not_accumulate_in_a_long_group(array_library, variant):
    # Repeatedly adding one value rounds in the same direction, so the errors accumulate.
    group_values = np.full((1, 1 << 20), 1.1, F32)
    group_values[0, ::1000] = 1.3
    verify_reduction_groups(array_library, variant, group_values)


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("group_size", [34, 4098, 50002])
def test_outlier_at_any_index_is_accurate(array_library, variant, group_size):
    group_values = make_random_array((4, group_size)) * np.float32(1e-2)
    for row, index in enumerate((0, 1, group_size // 2, -1)):
        group_values[row, index] = 3e5
    verify_reduction_groups(array_library, variant, group_values, weight=100.0)


@parametrize_cases("variant", CENTERED_VARIANTS)
def test_group_whose_segments_have_different_means(array_library, variant):
    ramp, step = np.linspace(-1e4, 3e4, 60000), np.repeat([5e4, 5e4 + 2], 30000)
    verify_reduction_groups(
        array_library, variant, (np.stack([ramp, step]) + make_random_array((2, 60000))).astype(F32)
    )


@parametrize_cases("variant", CENTERED_VARIANTS)
@parametrize_cases("dtype", FLOATS)
def test_constant_group_gives_exactly_the_bias(array_library, variant, dtype):
    values = [0, 0.1, -333.3, 60000, *[1.2345e10] * (dtype != F16)]
    for group_size in (3, 100, 4097, 20002):
        group_values = np.repeat(np.array(values, dtype)[:, None], group_size, 1)
        outputs = verify_forward(
            array_library, variant.make_call_for_groups(group_values, weight=3.0, bias=0.5)
        )
        assert (outputs.y == 0.5).all()
        assert (outputs.variance == 0).all()


def test_one_large_constant_channel_gives_exactly_the_bias(array_library):
    x = np.full((1, 1, 10, 10), 1.2345e10, F32)
    outputs = verify_forward(array_library, BATCH.make_call(x=x, bias=np.float32([0.5])))
    assert (outputs.y == 0.5).all()
    assert outputs.variance.tolist() == [0]


@parametrize_cases("residual", [None, np.zeros((3, 2), F16)])
def test_f16_outliers_are_not_squared_in_f16(array_library, residual):
    y = verify_reduction_groups(
        array_library, RMS, np.float16([[60000, -60000]]), residual=residual
    )
    assert (y == [1, -1]).all()


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases(
    "dtype, magnitude", [(F32, 1e30), (BF16, 1e30), (F32, 3e38), (F32, 2e19), (F64, 1e200)]
)
def test_overflow_gives_the_right_value_or_nan(array_library, variant, dtype, magnitude):
    for repeats in (1, 500):
        y = verify_reduction_groups(
            array_library, variant, np.array([[magnitude, -magnitude] * repeats], dtype)
        )
        assert (np.isnan(y) | (np.abs(y - [1, -1] * repeats) < 1e-4)).all()


@parametrize_cases("variant", NORM_VARIANTS)
def test_tiny_values_are_normalized_when_eps_is_zero(array_library, variant):
    verify_reduction_groups(
        array_library, variant, make_random_array((2, 66)) * np.float32(1e-15), eps=0.0
    )


@parametrize_cases("variant", CENTERED_VARIANTS)
def test_fused_relu_propagates_nan(array_library, variant):
    y = verify_reduction_groups(
        array_library, variant, np.float32([[np.nan, 1], [np.inf, 1], [0, 2]]), post_ops=(RELU,)
    )
    assert np.isnan(y[:, :2]).all()
    assert_close(y[:, 2], [0, 0.999995])


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("dtype", [F32, BF16, F16])
def test_nan_stays_in_its_own_group(array_library, variant, dtype):
    for group_size in (6, 33, 5000):
        group_values = make_random_array((5, group_size), dtype)
        group_values[1, -1] = group_values[3, 0] = np.nan
        y = verify_reduction_groups(array_library, variant, group_values)
        assert np.isnan(y[:, 1::2]).all()
        assert np.isfinite(y[:, ::2]).all()


@parametrize_cases("variant", NORM_VARIANTS)
def test_nan_stays_in_its_own_group_in_the_gradient(array_library, variant):
    group_values = make_random_array((3, 34))
    group_values[1, 5] = np.nan
    dx = variant.reshape_to_groups(
        verify_backward(array_library, variant.make_call_for_groups(group_values)).x, group_values
    )
    assert np.isnan(dx[:, 1]).all()
    assert np.isfinite(dx[:, ::2]).all()


def test_f16_output_overflows_to_infinity(array_library):
    y = verify_reduction_groups(array_library, LAYER, np.float16([[0, 0, 0, 0, 1]]), weight=60000.0)
    assert (y[..., -1] == np.inf).all()


def test_rms_norm_rounds_once_and_is_within_one_ulp_of_llama(array_library):
    call = RMS.make_call((4, 64), BF16)
    x = call.x.astype(F32)
    x_hat = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + np.float32(call.eps))
    llama = x_hat.astype(BF16) * call.weight
    ulp_errors = np.abs(
        verify_forward(array_library, call).y.view("i2").astype(int) - llama.view("i2")
    )
    assert ulp_errors.max() == 1


def compute_y_and_dx(array_library, call, dy):
    result = NormRunner(array_library, call)(full_output=True)
    return array_library.download_array(result.y), array_library.download_array(
        backward(result, array_library.upload_array(dy)).x
    )


@parametrize_cases("variant", [LAYER, RMS])
@parametrize_cases(
    "width, row_counts", [(4096, (255, 256, 4096)), (100, (7, 3000)), (70000, (2, 40))]
)
def test_rows_are_batch_invariant(array_library, variant, width, row_counts):
    single_row = variant.make_call((1, width))
    dy = make_random_array((1, width), seed=5)
    expected = compute_y_and_dx(array_library, single_row, dy)
    for row_count in row_counts:
        call = replace(single_row, x=np.tile(single_row.x, (row_count, 1)))
        for actual, row in zip(
            compute_y_and_dx(array_library, call, np.tile(dy, (row_count, 1))),
            expected,
            strict=True,
        ):
            assert (actual.view("u4") == row.view("u4")).all()


@parametrize_cases("variant", [LAYER, RMS])
@parametrize_cases("width", [33, 768, 4096])
def test_rows_do_not_depend_on_alignment(array_library, variant, width):
    call = variant.make_call((5, width))
    dy = make_random_array((5, width), seed=5)
    misaligned = compute_y_and_dx(
        array_library, replace(call, x=make_misaligned_copy(call.x)), make_misaligned_copy(dy)
    )
    for actual, expected in zip(misaligned, compute_y_and_dx(array_library, call, dy), strict=True):
        assert_same_bits(actual, expected)


@parametrize_cases("variant", NORM_VARIANTS)
def test_results_are_bitwise_reproducible(array_library, variant):
    runner = NormRunner(array_library, variant.make_call((4, 32, 24, 130)))
    dy = array_library.upload_array(
        variant.apply_layout(make_random_array(runner.call.x.shape, seed=5))
    )

    def run_both_passes():
        result = runner(full_output=True)
        grads = backward(result, dy)
        return [
            array_library.download_array(array)
            for array in (result.y, result.variance, grads.x, grads.weight)
        ]

    first = run_both_passes()
    for _ in range(20):
        for actual, expected in zip(run_both_passes(), first, strict=True):
            assert np.array_equal(actual, expected)
