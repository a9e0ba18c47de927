"""`backward` raises if an array that it reads was changed after the forward pass."""

import numpy as np
import pytest
from norm_helpers import (
    assert_same_bits,
    make_random_array,
    parametrize_cases,
    parametrize_libraries,
)

from primkey.primitives import backward, layer_norm, ops
from primkey.primitives.api.input_snapshots import MAX_FULL_BYTES

WIDTH = 64
FULL_SNAPSHOT_ROWS = MAX_FULL_BYTES // (4 * WIDTH)


def run_forward(array_library, row_count):
    """Return the result of a layer norm, and the arrays that `backward` reads, by name."""
    shape = (row_count, WIDTH)
    shapes = {"x": shape, "weight": (WIDTH,), "bias": (WIDTH,), "operand0": shape}
    arrays = {
        arg_name: array_library.upload_array(make_random_array(arg_shape, seed=seed))
        for seed, (arg_name, arg_shape) in enumerate(shapes.items())
    }
    x, weight, bias, operand = arrays.values()
    result = layer_norm(x, weight, bias, post_ops=[ops.mul(operand)], full_output=True)
    return result, arrays | {"mean": result.mean, "variance": result.variance}


@parametrize_cases("arg_name", ["x", "weight", "bias", "operand0", "mean", "variance"])
@parametrize_cases("row_count", [4, 40 * FULL_SNAPSHOT_ROWS])
def test_update_of_a_whole_array_raises(array_library, arg_name, row_count):
    result, arrays = run_forward(array_library, row_count)
    arrays[arg_name] += 1
    with pytest.raises(ValueError, match=f"backward needs {arg_name}, which was changed"):
        backward(result, result.y)


@parametrize_cases("index", [(0, 0), (101, 7), (-1, -1)])
def test_change_to_one_element_of_a_small_array_raises(array_library, index):
    result, arrays = run_forward(array_library, FULL_SNAPSHOT_ROWS)
    arrays["x"][index] += 1
    with pytest.raises(ValueError, match="backward needs x, which was changed"):
        backward(result, result.y)


@parametrize_cases("first_row", [0, 5003, 40 * FULL_SNAPSHOT_ROWS - 32])
def test_change_to_2048_consecutive_elements_of_a_large_array_raises(array_library, first_row):
    result, arrays = run_forward(array_library, 40 * FULL_SNAPSHOT_ROWS)
    arrays["x"][first_row : first_row + 32] = 0
    with pytest.raises(ValueError, match="backward needs x, which was changed"):
        backward(result, result.y)


def test_change_to_the_sum_raises(array_library):
    x = array_library.upload_array(make_random_array((4, WIDTH)))
    result = layer_norm(x, residual=x, full_output=True)
    result.sum += result.y
    with pytest.raises(ValueError, match="backward needs x, which was changed"):
        backward(result, result.y)


@parametrize_libraries("numpy", "cupy")
@parametrize_cases("row_count", [4, 40 * FULL_SNAPSHOT_ROWS])
def test_nan_and_writes_outside_a_view_do_not_raise(array_library, row_count):
    host = make_random_array((row_count, 2 * WIDTH))
    host[0] = np.nan
    base = array_library.upload_array(host)
    result = layer_norm(base[:, :WIDTH], full_output=True)
    expected = array_library.download_array(backward(result, result.y).x)
    base[:, WIDTH:] = 0
    assert_same_bits(array_library.download_array(backward(result, result.y).x), expected)
