"""The reference agrees with PyTorch and exact arithmetic, and its checker rejects wrong results."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from norm_helpers import (
    ARITHMETIC,
    BATCH,
    BF16,
    COMPARISONS,
    E4M3,
    E5M2,
    ELTWISE,
    F16,
    F32,
    F64,
    GROUP,
    LAYER,
    NORM_VARIANTS,
    RELU,
    RMS,
    S8,
    SHAPE,
    SILU,
    U8,
    add_random_stats,
    assert_close,
    assert_passed,
    assert_same_bits,
    get_element_strides,
    make_misaligned_copy,
    make_random_array,
    make_rope,
    parametrize_cases,
    replace,
    to_channels_last,
    upload_array,
)

from primkey.primitives.reference import (
    Call,
    Gradients,
    Op,
    Outputs,
    check_backward,
    check_forward,
    compute_gradients,
    compute_outputs,
    round_to_dtype,
)

OPERAND = make_random_array((3, 1, 5, 19), F64, 5)
CAST_BF16 = Op("cast", dtype=BF16)
BINARY = [
    *(Op(name, operand=OPERAND) for name in (*ARITHMETIC, *COMPARISONS, "prelu")),
    Op("select", operand=OPERAND, cond=make_random_array(SHAPE) > 0),
]


def is_accepted(call, y, **other_outputs):
    return all(result.passed for result in check_forward(call, Outputs(y, **other_outputs)))


def compute_rounded_y(call):
    return round_to_dtype(compute_outputs(call).y.value, call.result_type)


def assert_agrees_with_pytorch(call, dsum=None):
    oracle = pytest.importorskip("torch_oracle")
    has_gradient = not any(op.name in (*COMPARISONS, "round") for op in call.post_ops)
    dy = make_random_array(call.x.shape, F64, 7) if has_gradient else None
    y, grads = oracle.evaluate_with_torch(call, dy, dsum)
    assert_passed(check_forward(call, Outputs(y)))
    if has_gradient:
        assert_passed(check_backward(call, grads, dy, dsum))
        assert np.isfinite(compute_gradients(call, dy, dsum).x.radius).all()


@parametrize_cases("variant", NORM_VARIANTS)
def test_each_norm_agrees_with_pytorch(variant):
    call = variant.make_call(dtype=F64, residual=make_random_array(SHAPE, F64, 3), eps=0.25)
    assert_agrees_with_pytorch(call, dsum=make_random_array(SHAPE, F64, 4))


def test_input_statistics_agree_with_pytorch():
    assert_agrees_with_pytorch(add_random_stats(BATCH.make_call(dtype=F64), F64))


@parametrize_cases("op", [*ELTWISE, *BINARY])
def test_each_post_op_agrees_with_pytorch(op):
    positive_input_ops = (Op("logistic"),) if op.name in ("sqrt", "log") else ()
    assert_agrees_with_pytorch(GROUP.make_call(dtype=F64, post_ops=(*positive_input_ops, op)))


@parametrize_cases("variant", NORM_VARIANTS)
@pytest.mark.parametrize("has_residual", [False, True])
def test_pre_ops_operand_ops_and_weight_offset_agree_with_pytorch(variant, has_residual):
    gate = Op("mul", operand=OPERAND, operand_ops=(Op("linear", 0.5, 1.0), SILU))
    divisor = Op("div", operand=2.0, operand_ops=(Op("exp"),))
    call = variant.make_call(
        dtype=F64,
        weight_offset=1.0,
        pre_ops=(gate, Op("tanh"), Op("add", operand=OPERAND[0])),
        residual=make_random_array(SHAPE, F64, 3) if has_residual else None,
        post_ops=(gate, divisor),
    )
    assert_agrees_with_pytorch(call, make_random_array(SHAPE, F64, 4) if has_residual else None)


@parametrize_cases("name", ["max", "min", "prelu"])
def test_gradient_of_a_pre_op_exactly_at_its_kink_agrees_with_pytorch(name):
    x, operand = np.float64([[0, 2, -1, 3]]), np.float64([[0.5, 2, -1, 1]])
    assert_agrees_with_pytorch(RMS.make_call(x=x, pre_ops=(Op(name, operand=operand),)))


def test_casts_agree_with_pytorch():
    gate = Op("mul", operand=OPERAND, operand_ops=(SILU, CAST_BF16))
    chain = (CAST_BF16, gate, Op("cast", dtype=F16))
    assert_agrees_with_pytorch(RMS.make_call(dtype=F64, pre_ops=chain, post_ops=chain))


@parametrize_cases(
    "width, interleaved, product_dtype", [(18, False, None), (6, True, None), (8, False, BF16)]
)
def test_rope_agrees_with_pytorch(width, interleaved, product_dtype):
    rope = make_rope((12, 1, width), F64, interleaved=interleaved, product_dtype=product_dtype)
    assert_agrees_with_pytorch(RMS.make_call(dtype=F64, post_ops=(SILU, rope, SILU)))


@parametrize_cases("variant", [LAYER, RMS])
@parametrize_cases("axes", [(0,), (1,), (-2, 1)])
def test_axes_agree_with_pytorch(variant, axes):
    assert_agrees_with_pytorch(variant.make_call(dtype=F64, axes=axes))


@pytest.mark.parametrize(
    "fields, wrong_fields",
    [
        ({"post_ops": (CAST_BF16,)}, {}),
        ({"pre_ops": (SILU, CAST_BF16)}, {"pre_ops": (SILU,)}),
        (
            {"post_ops": (Op("mul", operand=OPERAND, operand_ops=(SILU, CAST_BF16)),)},
            {"post_ops": (Op("mul", operand=OPERAND, operand_ops=(SILU,)),)},
        ),
        (
            {"post_ops": (make_rope((18,), product_dtype=BF16),)},
            {"post_ops": (make_rope((18,)),)},
        ),
    ],
    ids=["post_op", "pre_op", "operand_op", "rope_product"],
)
def test_omitted_rounding_fails(fields, wrong_fields):
    call = LAYER.make_call(**fields)
    assert is_accepted(call, compute_rounded_y(call))
    assert not is_accepted(call, compute_rounded_y(LAYER.make_call(**wrong_fields)))


def test_cast_may_round_either_way_only_near_a_rounding_boundary():
    bias = np.float32([1 + 2**-8 - 1e-6, 1 + 2**-8 - 1e-3])
    call = Call("layer", np.zeros((1, 2), F32), bias=bias, post_ops=(CAST_BF16,))
    assert is_accepted(call, np.float32([[1, 1]]))
    assert is_accepted(call, np.float32([[1 + 2**-7, 1]]))
    assert not is_accepted(call, np.float32([[1, 1 + 2**-7]]))


@parametrize_cases("variant", [LAYER, RMS])
def test_pre_op_cast_that_rounds_the_other_way_passes_in_both_directions(variant):
    x = np.float32([[1 + 2**-8 - 1e-6, 1.25, 0.5, 1]])
    call = variant.make_call(x=x, pre_ops=(Op("abs"), CAST_BF16))
    other_call = replace(call, x=x + np.float32([2e-6, 0, 0, 0]))
    assert np.abs(compute_rounded_y(call) - compute_rounded_y(other_call)).max() > 1e-3
    assert is_accepted(call, compute_rounded_y(other_call))
    dy = make_random_array(x.shape)
    grads = compute_gradients(other_call, dy)
    arrays = [grad and grad.value.astype(F32) for grad in (grads.x, grads.weight, grads.bias)]
    assert_passed(check_backward(call, Gradients(*arrays, pre_operands=(None, None)), dy))


def test_large_mean_loses_no_accuracy():
    x = 1e12 + make_random_array((1, 50), F64)
    exact_x = [Fraction(value) for value in x[0]]
    centered = [value - sum(exact_x) / 50 for value in exact_x]
    std = float(sum(value**2 for value in centered) / 50) ** 0.5
    expected = [float(value) / std for value in centered]
    assert_close(compute_outputs(Call("layer", x, eps=0.0)).y.value, expected, 1e-15)


@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("dtype", [F64, F32, F16, BF16, S8, U8, E4M3, E5M2])
def test_correctly_rounded_result_passes_and_perturbed_result_fails(variant, dtype):
    call = replace(variant.make_call(post_ops=(SILU,), dst_scale=0.01), dtype=dtype)
    y = compute_rounded_y(call)
    assert is_accepted(call, y)
    index = np.unravel_index(np.argmin(np.abs(y.astype(F64) - 50)), y.shape)
    y.view(f"u{y.itemsize}")[index] += {8: 1 << 20, 4: 1 << 13}.get(y.itemsize, 2)
    assert not is_accepted(call, y)


def test_error_is_reported_as_a_multiple_of_the_bound():
    call = Call("layer", np.float32([[-1, 1]]), np.float32([3, 3]), np.float32([2, 2]), eps=0.0)
    bound = 2e-5 * (1 + 3 * (1 + 1) + 2)
    (result,) = check_forward(call, Outputs(np.float32([[-1 + bound / 2, 5]])))
    assert result.error == pytest.approx(0.5, abs=1e-3)


def test_truncating_to_bf16_fails():
    call = LAYER.make_call(dtype=BF16)
    y = (compute_outputs(call).y.value.astype(F32).view("u4") >> 16).astype("u2").view(BF16)
    assert not is_accepted(call, y)


def test_mean_rounded_to_f32_fails():
    x = 1e6 + make_random_array((4, 300))
    centered = x - x.mean(-1, keepdims=True, dtype=F64).astype(F32)
    assert not is_accepted(
        Call("layer", x), centered / x.std(-1, keepdims=True, dtype=F64).astype(F32)
    )


def test_overflow_may_give_nan_but_not_zeros():
    call = Call("layer", np.float32([[1e30, -1e30]]))
    assert is_accepted(call, np.float32([[1, -1]]))
    assert is_accepted(call, np.float32([[np.nan, np.nan]]))
    assert not is_accepted(call, np.float32([[0, 0]]))


def test_nan_is_required_in_its_own_row_and_rejected_in_others():
    call = Call("layer", np.float32([[np.nan, 1], [0, 2]]), post_ops=(RELU,))
    assert is_accepted(call, np.float32([[np.nan, np.nan], [0, 1]]))
    assert not is_accepted(call, np.float32([[0, 0], [0, 1]]))
    assert not is_accepted(call, np.float32([[np.nan, np.nan], [np.nan, 1]]))
    int8_call = replace(call, dtype=S8, dst_zero_point=3)
    assert is_accepted(int8_call, np.int8([[3, 3], [3, 4]]))
    assert not is_accepted(int8_call, np.int8([[0, 0], [3, 4]]))


def test_both_sides_of_a_discontinuity_pass_only_within_tolerance_of_it():
    call = Call("layer", np.float32([[-1, 0, 1]]), post_ops=(Op("gt", operand=0.0),))
    assert is_accepted(call, np.float32([[0, 0, 1]]))
    assert is_accepted(call, np.float32([[0, 1, 1]]))
    assert not is_accepted(call, np.float32([[1, 0, 1]]))


def test_fp8_must_saturate():
    call = Call("layer", np.float32([[-1, 1]]), dtype=E5M2, dst_scale=1e-6)
    assert is_accepted(call, np.array([[-57344, 57344]], E5M2))
    assert not is_accepted(call, np.array([[-np.inf, np.inf]], E5M2))


@parametrize_cases("mode", ["per_row", "per_block", "mx", "mx_ceil"])
def test_doubled_dynamic_scale_fails(mode):
    call = replace(RMS.make_call((3, 256), dst_scale=mode), dtype=E4M3)
    scale_dtype = ml_dtypes.float8_e8m0fnu if "mx" in mode else F32
    for factor, is_correct in ((1, True), (2, False)):
        scale = (factor * compute_outputs(call).scale.value).astype(scale_dtype)
        y = round_to_dtype(compute_outputs(call, scale=scale).y.value, E4M3)
        assert is_accepted(call, y, scale=scale) == is_correct


def test_wrong_dtype_or_shape_fails():
    call = LAYER.make_call()
    assert not is_accepted(call, compute_rounded_y(call).astype(F64))
    assert not is_accepted(call, compute_rounded_y(call)[0])


def test_rms_gradient_that_subtracts_the_mean_fails():
    call, dy = RMS.make_call((4, 64), weight=None), make_random_array((4, 64), seed=3)
    dx = compute_gradients(call, dy).x.value
    wrong_dx = dx - dy.mean(-1, keepdims=True) / np.sqrt(np.square(call.x).mean(-1, keepdims=True))
    for value, is_correct in ((dx, True), (wrong_dx, False)):
        (result,) = check_backward(call, Gradients(value.astype(F32)), dy)
        assert result.passed == is_correct


def test_missing_gradient_fails():
    call, dy = RMS.make_call((4, 64)), make_random_array((4, 64), seed=3)
    results = check_backward(call, Gradients(compute_gradients(call, dy).x.value.astype(F32)), dy)
    assert [result.name for result in results if not result.passed] == ["dweight"]


@parametrize_cases("dtype", [F32, BF16, S8, E4M3])
def test_upload_preserves_bits_strides_and_misalignment(array_library, dtype):
    contiguous = make_random_array(SHAPE, dtype)
    for view in (
        to_channels_last(contiguous),
        contiguous[:, 1::2],
        np.broadcast_to(contiguous[:1], SHAPE),
    ):
        array = upload_array(array_library, view)
        assert get_element_strides(array) == get_element_strides(view)
        assert_same_bits(array_library.download_array(array), view)
    array = upload_array(array_library, make_misaligned_copy(contiguous))
    address = {
        "numpy": lambda: array.ctypes.data,
        "torch": lambda: array.data_ptr(),
        "cupy": lambda: array.data.ptr,
    }[array_library.name]()
    assert address % 16 == dtype.itemsize
