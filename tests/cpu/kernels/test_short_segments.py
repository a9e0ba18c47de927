"""Segments are reduced in batches with one lane each, and their tails in separate loops."""

import numpy as np
from norm_helpers import (
    BATCH,
    BATCH_LAST,
    BF16,
    F32,
    LAYER,
    RELU,
    RMS,
    S8,
    NormRunner,
    assert_same_bits,
    make_random_array,
    parametrize_cases,
    verify_backward,
    verify_forward,
)

from primkey.primitives import backward
from primkey.primitives.reference import Op
from primkey.primitives.testing.array_libraries import NumPyLibrary

WIDTHS = (17, 24, 25, 33, 63, 64, 65, 80, 81, 128, 196)


def make_rows_with_large_means(rows, width):
    """Return rows of which a few are ill conditioned with a shift of zero."""
    x = make_random_array((rows, width))
    x[[2, 5, 16, rows - 1]] += F32.type(1000)
    return x


@parametrize_cases("variant", [LAYER, RMS])
def test_a_row_has_the_same_bits_in_any_lane(variant):
    for width in WIDTHS:
        x, dy = make_rows_with_large_means(37, width), make_random_array((37, width), seed=4)
        runner = NormRunner(NumPyLibrary(), variant.make_call(x=x))
        y, dx = runner.verify_forward().y, runner.verify_backward(dy).x
        for rows in (np.s_[3:4], np.s_[5:6], np.s_[1:20]):
            runner = NormRunner(NumPyLibrary(), variant.make_call(x=x[rows]))
            assert_same_bits(runner.verify_forward().y, y[rows])
            assert_same_bits(runner.verify_backward(dy[rows]).x, dx[rows])


def test_each_short_row_gets_a_scale_of_its_own():
    for width in WIDTHS:
        verify_forward(
            NumPyLibrary(),
            LAYER.make_call(x=make_rows_with_large_means(37, width), dtype=S8, dst_scale="per_row"),
        )


@parametrize_cases("variant", [BATCH, BATCH_LAST])
@parametrize_cases("dtype", [F32, BF16])
@parametrize_cases("shape", [(5, 37, 7, 7), (3, 64, 14, 14), (2, 256, 4, 8)])
def test_non_temporal_stores_give_the_same_addend_gradients(
    force_non_temporal, variant, dtype, shape
):
    addend = variant.apply_layout(make_random_array(shape, dtype, 3))
    call = variant.make_call(shape, dtype, post_ops=(Op("add", operand=addend), RELU))
    expected = verify_backward(NumPyLibrary(), call)
    runner = NormRunner(NumPyLibrary(), call)
    dy = variant.apply_layout(make_random_array(shape, dtype, 21))
    force_non_temporal()
    result = runner.prepare_call(full_output=True)(runner.x, *runner.affine, addend)
    actual = backward(result, dy)
    assert_same_bits(actual.x, expected.x)
    assert_same_bits(actual.operands[0], expected.operands[0])


def test_a_mean_that_drifts_within_a_chunk_stays_accurate():
    ramp = np.geomspace(1, 1e4, 4000, dtype=F32)[:, None] + make_random_array((4000, 20))
    for x in (ramp, ramp[::-1].copy(), ramp + F32.type(1e7)):
        verify_forward(NumPyLibrary(), BATCH.make_call(x=x))
