"""The conversion to 8-bit integers keeps the order of lanes, saturates, and stores NaN as 0."""

import numpy as np
from norm_helpers import F32, S8, U8, parametrize_cases

from primkey.primitives import layer_norm

NAN_WITH_PAYLOAD = np.uint32([0x7FC00055, 0xFFC000AA]).view(F32)
SPECIAL_VALUES = np.concatenate([NAN_WITH_PAYLOAD, np.float32([np.inf, -np.inf, 3e9, -3e9, 4e4])])


@parametrize_cases("dtype", [S8, U8])
def test_every_lane_rounds_and_saturates(dtype):
    values = np.concatenate([SPECIAL_VALUES, np.arange(-300, 300, 0.5, F32)])
    limits, generator = np.iinfo(dtype), np.random.default_rng(0)
    for width in (*range(17, 131), *[len(values)] * 8):
        bias = generator.permutation(values)[:width]
        y = layer_norm(np.zeros((2, width), F32), np.ones(width, F32), bias, dtype=dtype)
        expected = np.rint(np.nan_to_num(bias)).clip(limits.min, limits.max)
        np.testing.assert_array_equal(y, np.stack([expected] * 2))
