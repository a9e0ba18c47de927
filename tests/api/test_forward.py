"""Every norm, layout, rank and dtype against the reference."""

import itertools

import numpy as np
import pytest
from norm_helpers import (
    BF16,
    CHANNEL_VARIANTS,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FLOATS,
    GROUP,
    GROUP_LAST,
    KERNEL_PATTERN_VARIANTS,
    LAYER,
    NORM_VARIANTS,
    RMS,
    S8,
    SHAPE,
    SILU,
    U8,
    NormRunner,
    assert_same_bits,
    get_element_strides,
    make_poisoned_array,
    make_random_array,
    mark_exhaustive,
    parametrize_cases,
    parametrize_libraries,
    replace,
    verify_forward,
)

from primkey.primitives import DataType, NormResult, group_norm, ops

WIDTHS = [1, 2, 7, 8, 15, 16, 17, 33, 64, 127, 768, 3584, 4097, 16384, 131072]
SHAPES = [
    (5, 12),
    (2, 3, 33),
    (1, 8, 2, 1),
    (2, 1, 6, 6),
    (2, 64, 8, 8),
    (1, 3, 97, 101),
    (2, 20, 3, 4, 5),
    (2, 4, 2, 3, 2, 3),
    (3, 4100, 2),
]
# (x dtype, y dtype) pairs that run by default. The others need --exhaustive.
VARIANT_BY_DTYPE_PAIR = {
    (F32, BF16): GROUP_LAST,
    (BF16, F32): LAYER,
    (F16, F64): RMS,
    (F64, F16): GROUP,
    (S8, F32): GROUP_LAST,
    (U8, S8): LAYER,
    (F32, U8): GROUP,
}
DTYPE_CASES = [
    (VARIANT_BY_DTYPE_PAIR[pair], *pair)
    if pair in VARIANT_BY_DTYPE_PAIR
    else mark_exhaustive(KERNEL_PATTERN_VARIANTS[index % 4], *pair)
    for index, pair in enumerate(
        itertools.product((*FLOATS, S8, U8), (*FLOATS, S8, U8, E4M3, E5M2))
    )
]


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("dtype", FLOATS)
def test_each_norm_in_each_float_dtype(array_library, variant, dtype):
    verify_forward(array_library, variant.make_call(dtype=dtype))


@parametrize_cases("variant, x_dtype, y_dtype", DTYPE_CASES)
def test_y_may_have_another_dtype_than_x(array_library, variant, x_dtype, y_dtype):
    call = variant.make_call((2, 24, 4, 40), x_dtype)
    verify_forward(array_library, replace(call, dtype=y_dtype))


@parametrize_cases("variant", [LAYER, RMS])
@parametrize_cases("dtype", [pytest.param(F32, marks=pytest.mark.portable), BF16])
def test_rows_of_any_width(array_library, variant, dtype):
    for width in WIDTHS:
        verify_forward(array_library, variant.make_call((3, width), dtype))


@parametrize_cases("variant", CHANNEL_VARIANTS)
@parametrize_cases("dtype", [F32, pytest.param(BF16, marks=pytest.mark.portable)])
def test_channel_norms_of_any_rank_and_size(array_library, variant, dtype):
    for shape in SHAPES:
        verify_forward(array_library, variant.make_call(shape, dtype))


@parametrize_cases("variant", [GROUP, GROUP_LAST])
def test_any_number_of_groups(array_library, variant):
    for groups in (1, 2, 3, 5, 10, 32, 96, 480):
        verify_forward(array_library, variant.make_call((2, 480, 3, 5), groups=groups))


@parametrize_cases("variant", [LAYER, RMS])
def test_axis_normalizes_all_trailing_dimensions(array_library, variant):
    verify_forward(array_library, variant.make_call((37,)))
    for axis in (0, 1, 2, 3, -2, -4):
        verify_forward(array_library, variant.make_call(axis=axis))


@parametrize_cases(
    "variant, absent",
    [
        *((variant, ("weight", "bias")) for variant in KERNEL_PATTERN_VARIANTS),
        (LAYER, ("weight",)),
        (GROUP_LAST, ("bias",)),
    ],
)
def test_weight_and_bias_are_optional(array_library, variant, absent):
    verify_forward(array_library, variant.make_call(**dict.fromkeys(absent)))


@parametrize_cases(
    "variant, dtype, weight_dtype, bias_dtype",
    [(LAYER, BF16, F32, F16), (GROUP_LAST, F32, BF16, F64)],
)
def test_weight_and_bias_may_have_any_float_dtype(
    array_library, variant, dtype, weight_dtype, bias_dtype
):
    call = variant.make_call(dtype=dtype)
    verify_forward(
        array_library,
        replace(call, weight=call.weight.astype(weight_dtype), bias=call.bias.astype(bias_dtype)),
    )


@parametrize_cases("variant", NORM_VARIANTS)
def test_eps_is_inside_the_square_root(array_library, variant):
    for eps in (0.0, 1e-12, 0.5, 100.0):
        verify_forward(array_library, variant.make_call(eps=eps))
    verify_forward(
        array_library, variant.make_call(x=variant.apply_layout(make_random_array(SHAPE) * 1e-3))
    )


@parametrize_cases("variant", [GROUP, GROUP_LAST])
@parametrize_cases("dtype", [pytest.param(F32, marks=pytest.mark.portable), BF16])
def test_group_norm_with_silu_on_a_diffusion_shape(array_library, variant, dtype):
    verify_forward(
        array_library, variant.make_call((2, 320, 24, 24), dtype, groups=32, post_ops=(SILU,))
    )


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("shape", [(2, 8, 3, 5), (2, 8, 3, 4, 5)])
def test_result_keeps_the_layout_of_x(array_library, variant, shape):
    runner = NormRunner(array_library, variant.make_call(shape))
    y = runner()
    assert get_element_strides(y) == get_element_strides(runner.x)
    assert (y.dtype, y.device) == (runner.x.dtype, runner.x.device)


@parametrize_cases("variant", NORM_VARIANTS)
def test_default_output_equals_y_of_full_output(array_library, variant):
    runner = NormRunner(array_library, variant.make_call())
    full = runner.verify_forward()
    assert isinstance(runner.result, NormResult)
    assert_same_bits(array_library.download_array(runner()), full.y)


@parametrize_cases("variant", NORM_VARIANTS)
def test_out_receives_the_result_and_is_returned(array_library, variant):
    runner = NormRunner(array_library, variant.make_call())
    out = make_poisoned_array(array_library, runner.call.x)
    runner.verify_forward(out=out)
    assert runner.result.y is out
    assert runner(out=out) is out


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("shape", [SHAPE, (1, 8, 300, 301)])
def test_out_may_be_x(array_library, variant, shape):
    runner = NormRunner(array_library, variant.make_call(shape))
    runner.verify_forward(out=runner.x)


@parametrize_cases("variant", NORM_VARIANTS)
def test_later_call_does_not_overwrite_a_result(array_library, variant):
    first = NormRunner(array_library, variant.make_call())
    outputs = first.verify_forward()
    verify_forward(array_library, variant.make_call(seed=1))
    assert_same_bits(array_library.download_array(first.result.y), outputs.y)
    assert_same_bits(array_library.download_array(first.result.variance), outputs.variance)


@parametrize_cases("variant", NORM_VARIANTS)
def test_empty_batch_gives_an_empty_result(array_library, variant):
    assert tuple(NormRunner(array_library, variant.make_call((0, 12, 4)))().shape) == (0, 12, 4)


@parametrize_cases("variant", NORM_VARIANTS)
def test_more_rows_or_channels_than_the_cuda_grid_limit(array_library, variant):
    for shape in [(65537, 8)] if variant.normalizes_rows else [(65537, 4, 2), (2, 65537, 2)]:
        call = variant.make_call(shape)
        verify_forward(array_library, call, out=make_poisoned_array(array_library, call.x))


@parametrize_cases("variant", NORM_VARIANTS)
def test_nondeterministic_outputs_match_the_reference(array_library, variant):
    verify_forward(array_library, variant.make_call((2, 8, 90, 91)), deterministic=False)


@parametrize_libraries("numpy", "torch")
def test_dtype_accepts_names_and_dtype_objects(array_library):
    torch = pytest.importorskip("torch")
    runner = NormRunner(array_library, replace(GROUP_LAST.make_call(), dtype=BF16))
    expected = runner.verify_forward().y
    for dtype in ("bfloat16", "bf16", BF16.type, torch.bfloat16, DataType.bf16):
        assert_same_bits(array_library.download_array(runner(dtype=dtype)), expected)


def test_readme_example_matches_the_reference(array_library):
    call = GROUP.make_call((2, 64, 4, 4), groups=32, post_ops=(SILU,))
    x, weight, bias = (
        array_library.upload_array(array) for array in (call.x, call.weight, call.bias)
    )
    y = group_norm(x, np.int64(32), weight, bias, post_ops=(ops.silu(),))
    assert_same_bits(array_library.download_array(y), verify_forward(array_library, call).y)
