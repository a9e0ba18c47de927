"""Strided, reversed, broadcast and misaligned arrays."""

import tracemalloc

import numpy as np
import pytest
from norm_helpers import (
    BF16,
    F32,
    GROUP,
    GROUP_LAST,
    KERNEL_PATTERN_VARIANTS,
    LAYER,
    NORM_VARIANTS,
    RELU,
    RMS,
    NormRunner,
    Op,
    assert_same_bits,
    get_element_strides,
    make_misaligned_copy,
    make_poisoned_array,
    make_random_array,
    parametrize_cases,
    parametrize_libraries,
    replace,
    to_channels_last,
    upload_array,
    verify_backward,
    verify_forward,
)

from primkey.primitives import backward

VIEWS = {
    "every_other_sample": lambda x: x[::2],
    "channel_slice": lambda x: x[:, 4:],
    "every_other_channel": lambda x: x[:, ::2],
    "cropped": lambda x: x[:, :, 1:-1, 2:],
    "every_other_column": lambda x: x[..., ::2],
    "reversed_columns": lambda x: x[..., ::-1],
    "reversed_samples": lambda x: x[::-1],
    "swapped_spatial_axes": lambda x: x.swapaxes(2, 3),
    "batch_innermost": np.asfortranarray,
    "broadcast_batch": lambda x: np.broadcast_to(x[:1], x.shape),
    "misaligned": make_misaligned_copy,
}


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("view", VIEWS)
def test_any_view_of_x_matches_the_reference(array_library, variant, view):
    x = VIEWS[view](variant.apply_layout(make_random_array((4, 16, 6, 10))))
    verify_backward(array_library, variant.make_call(x=x))


@parametrize_cases("variant", [LAYER, RMS])
@parametrize_cases(
    "x",
    [
        pytest.param(np.arange(12, dtype=F32).reshape(4, 3).T, id="transposed"),
        pytest.param(make_random_array((4, 66))[:, ::2], id="stepped"),
        pytest.param(make_random_array((4, 66))[:, ::-1], id="reversed"),
        pytest.param(make_random_array((5, 12, 64))[:, :4], id="q_of_qkv"),
        pytest.param(make_random_array((2, 5, 192))[..., 64:128], id="k_of_qkv"),
    ],
)
def test_view_is_bitwise_equal_to_its_contiguous_copy(array_library, variant, x):
    assert_same_bits(
        verify_forward(array_library, variant.make_call(x=x)).y,
        verify_forward(array_library, variant.make_call(x=x.copy())).y,
    )


@parametrize_cases("variant", [LAYER, GROUP])
def test_dense_permuted_x_keeps_its_layout(array_library, variant):
    runner = NormRunner(
        array_library, variant.make_call(x=make_random_array((4, 16, 6, 10)).transpose(2, 0, 3, 1))
    )
    assert get_element_strides(runner()) == get_element_strides(runner.x)


@parametrize_cases(
    "variant, dtype", [*((variant, F32) for variant in KERNEL_PATTERN_VARIANTS), (RMS, BF16)]
)
@parametrize_cases("misaligned_arg", ["x", "weight", "residual", "out"])
def test_one_array_may_be_misaligned_after_an_aligned_call(
    array_library, variant, dtype, misaligned_arg
):
    shape = (3, 3584) if variant.normalizes_rows else (2, 32, 8, 8)
    call = variant.make_call(
        shape, dtype, residual=variant.apply_layout(make_random_array(shape, dtype, 3))
    )
    verify_forward(array_library, call, out=make_poisoned_array(array_library, call.x))
    if misaligned_arg == "out":
        verify_forward(
            array_library,
            call,
            out=upload_array(array_library, make_misaligned_copy(np.zeros_like(call.x))),
        )
    else:
        call = replace(
            call, **{misaligned_arg: make_misaligned_copy(getattr(call, misaligned_arg))}
        )
        verify_forward(array_library, call, out=make_poisoned_array(array_library, call.x))


@parametrize_cases("variant", KERNEL_PATTERN_VARIANTS)
def test_weight_residual_and_operands_may_be_views(array_library, variant):
    call = variant.make_call()
    channel_count = len(call.weight)
    verify_forward(array_library, replace(call, weight=make_random_array((channel_count, 3))[:, 1]))
    verify_forward(
        array_library, replace(call, weight=np.broadcast_to(np.float32(2), channel_count))
    )
    verify_forward(
        array_library,
        replace(call, residual=np.asfortranarray(make_random_array(call.x.shape, seed=3))),
    )
    if not variant.normalizes_rows:
        shortcut = make_random_array((3, 12, 5, 38), seed=3)[..., ::2]
        verify_forward(array_library, replace(call, post_ops=(Op("add", operand=shortcut), RELU)))


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("index", [np.s_[1:-1], np.s_[:, 2:-2], np.s_[..., 3:-3], np.s_[..., ::2]])
def test_nothing_is_written_outside_out(array_library, variant, index):
    expected = variant.apply_layout(np.full((5, 16, 5, 39), 7, F32))
    base = upload_array(array_library, expected)
    expected[index] = verify_forward(
        array_library, variant.make_call(expected[index].shape), out=base[index]
    ).y
    assert_same_bits(array_library.download_array(base), expected)


@parametrize_cases("variant", NORM_VARIANTS)
def test_view_can_be_normalized_in_place(array_library, variant):
    expected = variant.apply_layout(make_random_array((3, 12, 5, 38)))
    base = upload_array(array_library, expected)
    view = base[..., ::2]
    runner = NormRunner(array_library, variant.make_call(x=expected[..., ::2].copy()))
    runner.args = (view, *runner.args[1:])
    expected[..., ::2] = runner.verify_forward(out=view).y
    assert_same_bits(array_library.download_array(base), expected)


@parametrize_cases(
    "variant, to_other_layout", [(GROUP, to_channels_last), (GROUP_LAST, np.ascontiguousarray)]
)
def test_out_and_dy_may_have_another_layout_than_x(array_library, variant, to_other_layout):
    call = variant.make_call()
    verify_forward(
        array_library, call, out=make_poisoned_array(array_library, to_other_layout(call.x))
    )
    verify_backward(
        array_library, call, dy=to_other_layout(make_random_array(call.x.shape, seed=5))
    )


@parametrize_cases("variant", NORM_VARIANTS)
def test_broadcast_dy_gives_the_same_gradients_as_a_dense_one(array_library, variant):
    call = variant.make_call((2, 4, 8))
    dense = verify_backward(array_library, call, dy=np.ones_like(call.x))
    broadcast = verify_backward(
        array_library, call, dy=np.broadcast_to(np.float32(1), call.x.shape)
    )
    assert_same_bits(broadcast.x, dense.x)
    assert_same_bits(broadcast.weight, dense.weight)


@parametrize_libraries("numpy")
def test_read_only_inputs_are_accepted(array_library):
    runner = NormRunner(array_library, GROUP.make_call())
    for array in (runner.x, *runner.affine):
        array.flags.writeable = False
    runner.verify_backward()


def measure_peak_bytes(array_library, function):
    if array_library.name == "torch":
        import torch

        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@parametrize_libraries("numpy", "torch-cuda")
@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("shape", [(4, 64, 32, 256), (2, 64, 4, 16, 256)])
def test_dense_inputs_need_no_full_size_temporary(array_library, variant, shape):
    runner = NormRunner(array_library, variant.make_call(shape))
    y, dx = (
        make_poisoned_array(array_library, runner.call.x),
        make_poisoned_array(array_library, runner.call.x),
    )

    def run_both_passes():
        backward(runner(out=y, full_output=True), runner.x, out=dx)

    run_both_passes()
    assert measure_peak_bytes(array_library, run_both_passes) < runner.call.x.nbytes / 2
