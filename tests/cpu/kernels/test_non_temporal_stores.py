"""Non-temporal stores have separate loops, which by default only large problems reach."""

import numpy as np
from norm_helpers import (
    BF16,
    E4M3,
    F32,
    GROUP,
    GROUP_LAST,
    LAYER,
    SILU,
    NormRunner,
    assert_same_bits,
    make_random_array,
    parametrize_cases,
)

from primkey.primitives import backward
from primkey.primitives.testing.array_libraries import NumPyLibrary

GUARD_BYTES = 128


class GuardedOutput:
    """An output that starts `offset` elements past a cache line, between guard bytes."""

    def __init__(self, like, offset):
        self.memory = np.full(like.nbytes + 3 * GUARD_BYTES, 0xAB, np.uint8)
        start = GUARD_BYTES + -self.memory.ctypes.data % 64 + offset * like.itemsize
        self.data_slice = np.s_[start : start + like.nbytes]
        self.array = np.ndarray(like.shape, like.dtype, self.memory, start, like.strides)

    def assert_equals(self, expected):
        assert_same_bits(self.array, expected)
        assert (np.delete(self.memory, self.data_slice) == 0xAB).all()


@parametrize_cases("variant", [LAYER, GROUP, GROUP_LAST])
@parametrize_cases("offset", [0, 1, 12])
def test_non_temporal_stores_change_no_bit_of_either_pass(force_non_temporal, variant, offset):
    shape = (2, 300, 3, 67)
    runner = NormRunner(NumPyLibrary(), variant.make_call(shape, post_ops=(SILU,)))
    dy = variant.apply_layout(make_random_array(shape, seed=5))
    expected = runner(full_output=True)
    gradients = backward(expected, dy)
    force_non_temporal()
    y, dx = GuardedOutput(expected.y, offset), GuardedOutput(gradients.x, offset)
    result = runner.prepare_call(full_output=True)(runner.x, *runner.affine, out=y.array)
    assert_same_bits(backward(result, dy, out=dx.array).weight, gradients.weight)
    y.assert_equals(expected.y)
    dx.assert_equals(gradients.x)


@parametrize_cases("fields", [{"dtype": BF16}, {"dtype": E4M3, "dst_scale": "mx"}])
@parametrize_cases("offset", [0, 1, 32])
def test_low_precision_outputs_may_start_at_any_address(force_non_temporal, fields, offset):
    runner = NormRunner(
        NumPyLibrary(), LAYER.make_call(x=make_random_array((5, 224), F32), dtype=F32)
    )
    expected = runner(**fields)
    force_non_temporal()
    y = GuardedOutput(expected, offset)
    runner.prepare_call(**fields)(runner.x, *runner.affine, out=y.array)
    y.assert_equals(expected)


@parametrize_cases("offsets", [(0, 0), (3, 3), (0, 4), (5, 0)])
def test_two_outputs_may_differ_in_alignment(force_non_temporal, offsets):
    residual = make_random_array((5, 333), seed=3)
    runner = NormRunner(NumPyLibrary(), LAYER.make_call((5, 333), residual=residual))
    expected = runner(full_output=True)
    force_non_temporal()
    y, total = (GuardedOutput(expected.y, offset) for offset in offsets)
    runner.prepare_call()(runner.x, *runner.affine, residual, out=y.array, sum_out=total.array)
    y.assert_equals(expected.y)
    total.assert_equals(expected.sum)


@parametrize_cases("offset", [0, 3])
def test_a_norm_across_channels_keeps_its_bits(force_non_temporal, offset):
    runner = NormRunner(NumPyLibrary(), LAYER.make_call((2, 20, 11, 67), axes=(1,)))
    expected = runner(full_output=True)
    expected_dx = backward(expected, runner.x).x
    force_non_temporal()
    y, dx = GuardedOutput(expected.y, offset), GuardedOutput(expected_dx, offset)
    backward(runner(full_output=True, out=y.array), runner.x, out=dx.array)
    y.assert_equals(expected.y)
    dx.assert_equals(expected_dx)
