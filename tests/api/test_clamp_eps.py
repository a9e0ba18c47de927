"""`clamp_eps`: RMS norm with eps as a lower bound of the mean square."""

import numpy as np
import pytest
from norm_helpers import RMS, NormRunner, make_random_array, parametrize_cases, replace

from primkey.primitives import layer_norm, rms_norm


@parametrize_cases("width", [5, 200])
def test_clamped_and_unclamped_rows_match_the_reference(array_library, width):
    row_scales = np.float32([0, 1e-3, 0.3, 0.7, 2, 30])[:, None]
    x = make_random_array((6, width)) * row_scales
    call = replace(RMS.make_call((6, width)), x=x, eps=0.25, clamp_eps=True)
    runner = NormRunner(array_library, call)
    runner.verify_forward()
    runner.verify_backward()


def test_eps_is_a_lower_bound_and_is_not_added():
    x = np.float32([[3, 4, 0, 0, 0], [0.3, 0.4, 0, 0, 0]])
    y = rms_norm(x, np.ones(5, np.float32), eps=1.0, clamp_eps=True)
    np.testing.assert_allclose(y, [x[0] / np.sqrt(5), x[1]], rtol=1e-6)


def test_centered_norms_reject_it():
    with pytest.raises(ValueError, match="clamp_eps is for RMS norm"):
        layer_norm(np.ones((2, 4), np.float32), clamp_eps=True)
