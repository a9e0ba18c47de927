"""Comparisons with oneDNN. Set ONEDNN_LIBRARY to the path of libdnnl to run them."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from norm_helpers import (
    ARITHMETIC,
    BATCH,
    BATCH_LAST,
    COMPARISONS,
    ELTWISE,
    GROUP,
    GROUP_LAST,
    LAYER,
    RMS,
    S8,
    SILU,
    Op,
    add_random_stats,
    assert_close,
    make_random_array,
    parametrize_cases,
    parametrize_libraries,
    replace,
    verify_backward,
    verify_forward,
)

pytestmark = [
    pytest.mark.skipif(not os.environ.get("ONEDNN_LIBRARY"), reason="ONEDNN_LIBRARY is not set"),
    parametrize_libraries("numpy"),
]
VARIANTS = (LAYER, RMS, GROUP, GROUP_LAST, BATCH, BATCH_LAST)
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def onednn():
    """A function that runs a call in a subprocess, since oneDNN may need its own C++ runtime."""
    from benchmarks.harness import onednn

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in onednn.get_environment().items():
                patch.setenv(name, value)
            pool.submit(int).result()  # starts the subprocess with these variables

        def compute_norm(call, dy=None):
            post_ops = [
                (op.name, op.alpha, op.beta) if op.operand is None else (op.name, op.operand)
                for op in call.post_ops
            ]
            arguments = call.kind, call.x, call.weight, call.bias, dy
            keywords = {"groups": call.groups, "eps": call.eps, "post_ops": post_ops}
            keywords |= {"dtype": call.dtype, "dst_scale": call.dst_scale, "stats": call.stats}
            return pool.submit(onednn.compute_norm, *arguments, **keywords).result()

        yield compute_norm


@parametrize_cases("variant", VARIANTS)
def test_results_and_statistics_match(array_library, onednn, variant):
    call = variant.make_call()
    actual = verify_forward(array_library, call)
    y, mean, variance = onednn(call)
    assert_close(actual.y, y, TOLERANCE)
    assert_close(actual.variance, variance, TOLERANCE)
    if variant is not RMS:
        assert_close(actual.mean, mean, TOLERANCE)


@parametrize_cases("variant", [LAYER, GROUP, BATCH_LAST])
def test_outputs_with_precomputed_statistics_match(array_library, onednn, variant):
    call = add_random_stats(variant.make_call())
    assert_close(verify_forward(array_library, call).y, onednn(call)[0], TOLERANCE)


# oneDNN's RMS backward subtracts the mean of the gradient, which finite differences refute.
@parametrize_cases("variant", [variant for variant in VARIANTS if variant is not RMS])
def test_gradients_match(array_library, onednn, variant):
    call = variant.make_call()
    dy = variant.apply_layout(make_random_array(call.x.shape, seed=5))
    grads = verify_backward(array_library, call, dy)
    for actual, expected in zip((grads.x, grads.weight, grads.bias), onednn(call, dy), strict=True):
        assert_close(actual, expected, TOLERANCE)


@parametrize_cases(
    "op",
    [
        *ELTWISE,
        *(
            Op(name, operand=make_random_array((4, 50), seed=3))
            for name in ARITHMETIC + COMPARISONS
        ),
    ],
)
def test_each_post_op_matches(array_library, onednn, op):
    call = LAYER.make_call((4, 50), post_ops=(op,))
    assert_close(verify_forward(array_library, call).y, onednn(call)[0], TOLERANCE)


@parametrize_cases("variant", [GROUP, GROUP_LAST])
def test_group_norm_with_silu_matches(array_library, onednn, variant):
    call = variant.make_call((2, 320, 12, 12), groups=32, post_ops=(SILU,))
    assert_close(verify_forward(array_library, call).y, onednn(call)[0], TOLERANCE)


def test_quantized_result_matches(array_library, onednn):
    call = replace(LAYER.make_call((40, 50), dst_scale=0.03), dtype=S8)
    differences = np.abs(verify_forward(array_library, call).y.astype(int) - onednn(call)[0])
    assert differences.max() <= 1
    assert differences.mean() < 0.002
