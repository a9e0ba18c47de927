"""Rows of up to 16 values have a separate kernel, which packs several rows into its vectors."""

import numpy as np
import pytest
from norm_helpers import (
    BF16,
    F32,
    F64,
    LAYER,
    RMS,
    S8,
    SILU,
    NormRunner,
    Op,
    add_random_stats,
    assert_same_bits,
    make_positive_array,
    make_random_array,
    parametrize_cases,
    verify_backward,
    verify_forward,
)

from primkey.primitives.keys import CpuVariant
from primkey.primitives.testing.array_libraries import NumPyLibrary

ROWS = 2 * 64 + 5  # leaves a remainder for every pack size


def test_only_short_rows_have_their_width_compiled_in():
    def get_variant(*shape):
        return (
            NormRunner(NumPyLibrary(), LAYER.make_call(shape)).prepare_call().kernels[0][0].config
        )

    assert get_variant(1, 16) == get_variant(ROWS, 16) == CpuVariant(16)
    assert get_variant(ROWS, 17) is None


@parametrize_cases(
    "variant, dtype, width",
    [(LAYER, F32, 1), (LAYER, F32, 3), (RMS, F32, 8), (LAYER, BF16, 7), (LAYER, F64, 13)],
)
def test_a_row_has_the_same_bits_packed_alone_and_in_a_view(variant, dtype, width):
    padded = make_random_array((ROWS, width + 2), dtype)
    dy = make_random_array((ROWS, width), dtype, 4)
    padded[[2, 64, ROWS - 1]] += dtype.type(1000)
    x = padded[:, 1:-1].copy()
    runner = NormRunner(NumPyLibrary(), variant.make_call(x=x))
    y, dx = runner.verify_forward().y, runner.verify_backward(dy).x
    for rows, view in ((np.s_[2:3], x), (np.s_[3:], x), (np.s_[:], padded[:, 1:-1])):
        runner = NormRunner(NumPyLibrary(), variant.make_call(x=view[rows]))
        assert_same_bits(runner.verify_forward().y, y[rows])
        assert_same_bits(runner.verify_backward(dy[rows]).x, dx[rows])


def test_nan_and_constant_rows_do_not_affect_adjacent_rows():
    x = make_random_array((ROWS, 3))
    x[5, 0], x[6, 2], x[8], x[9] = np.nan, np.inf, 0.1, -3e30
    call = LAYER.make_call(x=x)
    y = verify_forward(NumPyLibrary(), call).y
    assert np.flatnonzero(np.isnan(y).any(1)).tolist() == [5, 6]
    assert_same_bits(y[8:10], np.tile(call.bias, (2, 1)))


@pytest.mark.portable
def test_operands_may_vary_by_row_or_be_shared_by_rows():
    shape = 2, ROWS, 5
    for mul_shape, add_shape in (((2, 1, 5), (ROWS, 1)), (shape, (2, 1, 1))):
        post_ops = (
            Op("mul", operand=make_positive_array(mul_shape, BF16)),
            SILU,
            Op("add", operand=make_random_array(add_shape)),
        )
        verify_backward(NumPyLibrary(), LAYER.make_call(shape, post_ops=post_ops))


def test_each_packed_row_gets_a_residual_and_a_scale_of_its_own():
    x = make_random_array((ROWS, 6)) * np.geomspace(1e-3, 1e3, ROWS, dtype=F32)[:, None]
    verify_forward(
        NumPyLibrary(), RMS.make_call(x=x, residual=x[::-1].copy(), dtype=S8, dst_scale="per_row")
    )


def test_packed_rows_take_given_statistics():
    verify_backward(NumPyLibrary(), add_random_stats(LAYER.make_call((ROWS, 3))))


def test_weight_gradients_stay_accurate_over_many_rows():
    padded, dy = make_random_array((300_000, 4)), np.full((300_000, 3), 0.1, F32)
    for x in (padded[:, :3], padded[:, :3].copy()):
        verify_backward(NumPyLibrary(), LAYER.make_call(x=x), dy)
