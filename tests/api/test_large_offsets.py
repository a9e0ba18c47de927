"""Offsets past 2**31 and 2**32 elements."""

import importlib
import os

import pytest
from norm_helpers import (
    BF16,
    GROUP,
    GROUP_LAST,
    LAYER,
    NormRunner,
    make_random_array,
    parametrize_cases,
    parametrize_devices,
)

from primkey.primitives import backward
from primkey.primitives.reference import Gradients, Outputs, check_backward, check_forward


def release_cached_memory(array_library):
    if array_library.device != "cpu":
        importlib.import_module("torch").cuda.empty_cache()


def get_free_bytes(array_library):
    if array_library.device == "cpu":
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free_bytes, _ = importlib.import_module("torch").cuda.mem_get_info()
    return free_bytes


@pytest.mark.huge
@parametrize_devices
@parametrize_cases(
    "variant, shape, fields",
    [
        (LAYER, (2**19 + 1, 4096), {}),
        (LAYER, (2**20 + 1, 4096), {}),
        (LAYER, (2**13 + 1, 64, 4096), {"axes": (1,)}),
        (GROUP, (2**13 + 1, 64, 4096), {}),
        (GROUP_LAST, (2**13 + 1, 64, 4096), {}),
    ],
)
def test_last_sample_of_a_huge_batch_matches_the_reference(array_library, variant, shape, fields):
    single_sample = NormRunner(array_library, variant.make_call((1, *shape[1:]), BF16, **fields))
    required_bytes = 3 * shape[0] * single_sample.call.x.nbytes  # x, y and dx
    release_cached_memory(array_library)
    if get_free_bytes(array_library) <= 1.1 * required_bytes:
        pytest.skip("not enough available memory")
    storage_shape = (shape[0], *shape[:0:-1]) if variant.is_channels_last else shape
    x = importlib.import_module(array_library.name).empty(
        storage_shape, dtype=single_sample.x.dtype, device=array_library.device
    )
    x = x.swapaxes(1, 2) if variant.is_channels_last else x
    x[...] = array_library.upload_array(
        variant.apply_layout(make_random_array((1, *shape[1:]), BF16, 9))
    )
    x[-1:] = single_sample.x

    result = single_sample.function(x, *single_sample.args[1:], full_output=True, **fields)
    y, dx = (
        array_library.download_array(result.y[-1:]),
        array_library.download_array(backward(result, x).x[-1:]),
    )
    del x, result
    release_cached_memory(array_library)  # for the other xdist workers

    assert check_forward(single_sample.call, Outputs(y))[0].passed
    assert check_backward(single_sample.call, Gradients(dx), single_sample.call.x)[0].passed
    if variant.normalizes_rows:
        assert (y == single_sample.verify_forward().y).all()
        assert (dx == single_sample.verify_backward(single_sample.call.x).x).all()
