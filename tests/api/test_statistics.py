"""Returned, precomputed and running statistics."""

import numpy as np
import pytest
from norm_helpers import (
    BATCH,
    BATCH_LAST,
    BF16,
    F32,
    F64,
    GROUP,
    LAYER,
    NORM_VARIANTS,
    SHAPE,
    NormRunner,
    NormVariant,
    Op,
    add_random_stats,
    assert_close,
    assert_same_bits,
    make_poisoned_array,
    make_positive_array,
    make_random_array,
    parametrize_cases,
    replace,
    verify_backward,
    verify_forward,
)


def make_running_stats(channel_count, dtype=F32):
    return make_random_array((channel_count,), dtype, 8), make_positive_array(
        (channel_count,), dtype, 9
    )


@parametrize_cases(
    "variant, fields, shape",
    [
        (GROUP, {}, (3, 4)),
        (NormVariant("instance"), {}, (3, 12)),
        (BATCH, {}, (12,)),
        (LAYER, {}, (3, 12, 5)),
        (LAYER, {"axis": 1}, (3,)),
        (LAYER, {"axis": 0}, ()),
    ],
)
def test_statistics_are_float64_with_one_value_per_reduction_group(
    array_library, variant, fields, shape
):
    outputs = verify_forward(array_library, variant.make_call(**fields))
    assert (outputs.mean.dtype, outputs.mean.shape) == (F64, shape)
    assert (outputs.variance.dtype, outputs.variance.shape) == (F64, shape)


@parametrize_cases("variant", NORM_VARIANTS)
def test_precomputed_statistics_are_used(array_library, variant):
    verify_forward(array_library, add_random_stats(variant.make_call()))
    verify_forward(array_library, add_random_stats(variant.make_call((2, 8, 70, 130))))


def test_precomputed_statistics_may_be_bf16(array_library):
    verify_forward(array_library, add_random_stats(BATCH_LAST.make_call(dtype=BF16), BF16))


@parametrize_cases("variant", [LAYER, BATCH_LAST])
def test_returned_statistics_reproduce_y_when_passed_back(array_library, variant):
    call = variant.make_call(x=variant.apply_layout(np.float32(1e6) + make_random_array(SHAPE)))
    first = verify_forward(array_library, call)
    assert_close(
        verify_forward(array_library, replace(call, stats=(first.mean, first.variance))).y,
        first.y,
        1e-4,
    )


def test_running_variance_is_unbiased_while_y_is_not(array_library):
    zero, one = np.float32([0]), np.float32([1])
    call = BATCH.make_call(x=np.float32([[0], [2]]), weight=one, bias=zero)
    outputs = verify_forward(array_library, replace(call, update_running=(zero, one)))
    assert_close(outputs.y.ravel(), [-0.999995, 0.999995], 1e-6)
    assert_close([outputs.running_mean, outputs.running_variance], [[0.1], [1.1]], 1e-6)


@parametrize_cases("variant", [BATCH, BATCH_LAST])
@parametrize_cases("momentum", [0.0, 0.1, 0.75, 1.0])
def test_running_statistics_follow_the_momentum(array_library, variant, momentum):
    for shape in (SHAPE, (4, 12, 90, 91), (6, 12)):
        verify_forward(
            array_library,
            variant.make_call(shape, update_running=make_running_stats(12), momentum=momentum),
        )


@parametrize_cases("variant, dtype", [(BATCH, BF16), (BATCH_LAST, F64)])
def test_running_statistics_keep_their_dtype(array_library, variant, dtype):
    verify_forward(
        array_library, variant.make_call(update_running=make_running_stats(12, dtype), momentum=0.5)
    )


def test_running_statistics_may_be_strided_views(array_library):
    interleaved = make_positive_array((12, 2))
    verify_forward(
        array_library, BATCH.make_call(update_running=(interleaved[:, 0], interleaved[:, 1]))
    )


@parametrize_cases("variant", [BATCH, BATCH_LAST])
def test_empty_batch_leaves_running_statistics_unchanged(array_library, variant):
    initial = make_running_stats(3)
    runner = NormRunner(array_library, variant.make_call((0, 3, 4), update_running=initial))
    grads = runner.verify_backward()
    assert grads.weight.tolist() == grads.bias.tolist() == [0, 0, 0]
    for actual, expected in zip(runner.keywords["update_running"], initial, strict=True):
        assert_same_bits(array_library.download_array(actual), expected)


def test_one_value_per_channel_is_rejected_before_any_write(array_library):
    call = BATCH.make_call((1, 3, 1, 1))
    runner = NormRunner(array_library, replace(call, update_running=make_running_stats(3)))
    out = make_poisoned_array(array_library, call.x)
    with pytest.raises(ValueError, match="more than 1 value"):
        runner(out=out)
    runner.assert_inputs_unchanged()
    assert np.isnan(array_library.download_array(out)).all()


def test_one_value_per_channel_works_with_precomputed_statistics(array_library):
    verify_forward(array_library, add_random_stats(BATCH.make_call((1, 3, 1, 1))))


def test_backward_does_not_update_running_statistics_again(array_library):
    runner = NormRunner(array_library, BATCH.make_call(update_running=make_running_stats(12)))
    runner.verify_backward()
    after_one_update = verify_forward(array_library, runner.call).running_mean
    assert_same_bits(
        array_library.download_array(runner.keywords["update_running"][0]), after_one_update
    )


def test_call_that_compiles_updates_running_statistics_once(array_library):
    uncached_op = Op("linear", 0.3125, 0.6875)  # no other test uses these constants
    call = BATCH.make_call(update_running=make_running_stats(12), post_ops=(uncached_op,))
    runner = NormRunner(
        array_library, replace(call, residual=make_random_array(call.x.shape, seed=3))
    )
    runner.verify_forward(sum_out=runner.keywords["residual"])


def test_gradients_while_updating_running_statistics(array_library):
    verify_backward(array_library, BATCH_LAST.make_call(update_running=make_running_stats(12)))
