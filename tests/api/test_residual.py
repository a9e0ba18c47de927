"""The residual add before the norm."""

import numpy as np
import pytest
from norm_helpers import (
    BF16,
    F16,
    F32,
    GROUP_LAST,
    LAYER,
    NORM_VARIANTS,
    RMS,
    SHAPE,
    NormRunner,
    assert_same_bits,
    get_element_strides,
    make_poisoned_array,
    make_random_array,
    parametrize_cases,
    replace,
    verify_backward,
    verify_forward,
)


def make_residual_call(variant, shape=SHAPE, dtype=F32, residual_dtype=None):
    residual = variant.apply_layout(make_random_array(shape, residual_dtype or dtype, 3))
    return variant.make_call(shape, dtype, residual=residual)


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("shape", [SHAPE, (2, 4, 9, 5000)])
def test_sum_is_returned_and_normalized(array_library, variant, shape):
    runner = NormRunner(array_library, make_residual_call(variant, shape))
    assert_same_bits(runner.verify_forward().sum, runner.call.x + runner.call.residual)
    assert get_element_strides(runner.result.sum) == get_element_strides(runner.x)


@parametrize_cases(
    "variant, dtype, residual_dtype",
    [
        pytest.param(RMS, BF16, BF16, marks=pytest.mark.portable),
        (RMS, BF16, F32),
        (GROUP_LAST, F32, F16),
    ],
)
def test_sum_is_first_rounded_to_the_residual_dtype(array_library, variant, dtype, residual_dtype):
    call = make_residual_call(variant, dtype=dtype, residual_dtype=residual_dtype)
    expected = (call.x.astype(F32) + call.residual.astype(F32)).astype(residual_dtype)
    assert_same_bits(verify_forward(array_library, call).sum, expected)


@parametrize_cases("variant", NORM_VARIANTS)
def test_y_is_the_same_when_the_sum_is_not_returned(array_library, variant):
    runner = NormRunner(array_library, make_residual_call(variant))
    assert_same_bits(array_library.download_array(runner()), runner.verify_forward().y)


@parametrize_cases("variant", NORM_VARIANTS)
def test_sum_out_receives_the_sum(array_library, variant):
    runner = NormRunner(array_library, make_residual_call(variant))
    sum_out = make_poisoned_array(array_library, runner.call.x)
    runner(sum_out=sum_out)
    assert_same_bits(array_library.download_array(sum_out), runner.call.x + runner.call.residual)
    runner.verify_forward(sum_out=sum_out)
    assert runner.result.sum is sum_out


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("shape", [SHAPE, (1, 4, 3, 70000)])
def test_y_and_sum_may_overwrite_x_and_residual(array_library, variant, shape):
    runner = NormRunner(array_library, make_residual_call(variant, shape))
    runner.verify_forward(out=runner.x, sum_out=runner.keywords["residual"])


def test_same_bits_as_bf16_and_f16_are_different_problems(array_library):
    descs = set()
    for dtype in (BF16, F16):
        call = make_residual_call(RMS, (4, 64), dtype)
        runner = NormRunner(
            array_library, replace(call, x=np.full((4, 64), 0x3F80, "u2").view(dtype))
        )
        runner.verify_forward()
        descs.add(runner.prepare_call().desc)
    assert len(descs) == 2


@parametrize_cases("variant", NORM_VARIANTS)
def test_gradients_include_dsum(array_library, variant):
    call = make_residual_call(variant)
    verify_backward(
        array_library, call, dsum=variant.apply_layout(make_random_array(call.x.shape, seed=4))
    )


@parametrize_cases("variant", NORM_VARIANTS)
def test_dsum_bypasses_the_norm(array_library, variant):
    call = make_residual_call(variant)
    grads = verify_backward(
        array_library, call, dy=np.zeros_like(call.x), dsum=np.ones_like(call.x)
    )
    assert (grads.x == 1).all()
    assert (grads.residual == 1).all()


def test_x_and_residual_gradients_keep_their_own_dtypes(array_library):
    call = make_residual_call(RMS, dtype=BF16, residual_dtype=F32)
    grads = verify_backward(array_library, call, dsum=make_random_array(call.x.shape, seed=4))
    assert (grads.x.dtype, grads.residual.dtype) == (BF16, F32)


def test_gradients_after_the_sum_overwrote_the_residual(array_library):
    runner = NormRunner(array_library, make_residual_call(LAYER))
    runner.keywords["sum_out"] = runner.keywords["residual"]
    runner.verify_backward()
