"""Each post-op on values over its whole range, with broadcast operands and in chains."""

import itertools

import numpy as np
import pytest
from norm_helpers import (
    ARITHMETIC,
    BF16,
    COMPARISONS,
    ELTWISE,
    F16,
    F32,
    F64,
    GROUP,
    GROUP_LAST,
    LAYER,
    RMS,
    S8,
    SHAPE,
    SILU,
    U8,
    NormRunner,
    Op,
    add_random_stats,
    assert_same_bits,
    make_positive_array,
    make_random_array,
    mark_exhaustive,
    parametrize_cases,
    parametrize_libraries,
    replace,
    verify_forward,
)

from primkey.primitives import ops

INPUT_VALUES = np.concatenate(
    [
        np.linspace(-12, 12, 1921),
        np.outer([1, -1], np.geomspace(1e-8, 1e8, 300)).ravel(),
        np.outer([1, -1], [0, 20.5, 44, 87, 88.7, 89, 104, 709, 750, 1e12, 1e30]).ravel(),
    ]
)


def make_post_op_call(values, *post_ops, dtype=F32):
    """Return a call whose `post_ops` get exactly `values`: with a weight of zero, y is the bias.

    Precomputed statistics halve the time that its kernel takes to compile.
    """
    bias = np.asarray(values, dtype)
    x = make_random_array((2, len(bias)), dtype)
    return add_random_stats(
        LAYER.make_call(x=x, weight=np.zeros_like(bias), bias=bias, post_ops=post_ops)
    )


@parametrize_cases("op", ELTWISE)
@parametrize_cases("dtype", [F32, mark_exhaustive(F64)])
def test_each_eltwise_over_its_whole_range(array_library, op, dtype):
    verify_forward(array_library, make_post_op_call(INPUT_VALUES, op, dtype=dtype))


@parametrize_cases("op", ELTWISE)
def test_each_eltwise_propagates_nan(array_library, op):
    y = verify_forward(array_library, make_post_op_call([np.nan, 1] * 20, op)).y
    assert np.isnan(y[:, ::2]).all()
    assert np.isfinite(y[:, 1::2]).all()


def test_round_rounds_half_to_even(array_library):
    y = verify_forward(
        array_library, make_post_op_call([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 8388609], Op("round"))
    ).y
    assert (y == [-2, -2, 0, 0, 2, 2, 8388609]).all()


@parametrize_cases(
    "op", [Op("pow", 2.0, -0.5), Op("pow", 1.0, 2.0), mark_exhaustive(Op("soft_relu", -1.0))]
)
def test_constants_that_select_another_code_path(array_library, op):
    verify_forward(array_library, make_post_op_call(INPUT_VALUES, op))


def test_f64_post_ops_keep_f64_accuracy(array_library):
    smooth = ("gelu_erf", "mish", "gelu_tanh", "elu", "tanh", "exp", "log", "swish", "soft_relu")
    post_ops = [next(op for op in ELTWISE if op.name == name) for name in smooth]
    verify_forward(
        array_library,
        make_post_op_call(np.linspace(-3, 3, 601), *post_ops, Op("logistic"), dtype=F64),
    )


@parametrize_libraries("numpy")
def test_silu_and_gelu_are_swish_and_gelu_erf(array_library):
    for shorthand, op in ((ops.silu(), SILU), (ops.gelu(), Op("gelu_erf"))):
        runner = NormRunner(array_library, GROUP.make_call(post_ops=(op,)))
        assert runner.prepare_call(post_ops=[shorthand]).desc == runner.prepare_call().desc


@parametrize_cases("name", [*ARITHMETIC, *COMPARISONS])
def test_each_binary_follows_ieee(array_library, name):
    special = [np.nan, -np.inf, np.inf, -2.5, 0.0, 1.0, 3.0]
    left, right = np.float32(list(itertools.product(special, repeat=2))).T.copy()
    y = verify_forward(
        array_library, make_post_op_call(left, Op(name, operand=np.tile(right, (2, 1))))
    ).y
    if name in COMPARISONS:
        assert (y == getattr(left, f"__{name}__")(right)).all()
    else:
        assert np.isnan(y[:, np.isnan(left) | np.isnan(right)]).all()


@parametrize_cases("variant", [LAYER, GROUP, GROUP_LAST])
def test_operand_broadcasts_along_any_axes(array_library, variant):
    shapes = [(), (19,), (12, 1, 1), (3, 1, 1, 1), (3, 12, 1, 1), (5, 1), (3, 1, 5, 19), SHAPE]
    post_ops = [
        Op(("add", "mul")[index % 2], operand=make_positive_array(shape, seed=index))
        for index, shape in enumerate(shapes)
    ]
    verify_forward(array_library, variant.make_call(post_ops=tuple(post_ops)))


@parametrize_cases("variant", [GROUP, GROUP_LAST])
@parametrize_cases("operand_variant", [GROUP, GROUP_LAST])
def test_full_operand_may_have_either_layout(array_library, variant, operand_variant):
    shortcut = operand_variant.apply_layout(make_random_array(SHAPE, seed=3))
    verify_forward(
        array_library, variant.make_call(post_ops=(Op("add", operand=shortcut), Op("relu")))
    )


def test_operands_may_have_any_dtype(array_library):
    dtypes = (BF16, F16, F64, S8, U8)
    post_ops = [Op("add", operand=make_random_array((19,), dtype, 3)) for dtype in dtypes]
    verify_forward(array_library, RMS.make_call(post_ops=tuple(post_ops)))


def test_scalar_operand_may_change_between_calls(array_library):
    for scale, shift in ((0.5, 1), (-3.0, 0.25)):
        verify_forward(
            array_library,
            RMS.make_call(post_ops=(Op("mul", operand=scale), Op("sub", operand=shift))),
        )


def test_x_may_be_its_own_operand(array_library):
    call = GROUP.make_call()
    runner = NormRunner(
        array_library, replace(call, post_ops=(Op("add", operand=call.x), Op("relu")))
    )
    runner.verify_forward(post_ops=[ops.add(runner.x), ops.relu()])


@parametrize_cases(
    "variant, dtype", [(GROUP_LAST, np.dtype(bool)), (LAYER, S8), mark_exhaustive(GROUP, U8)]
)
def test_select_keeps_the_value_where_its_condition_holds(array_library, variant, dtype):
    cond = variant.apply_layout((make_random_array(SHAPE, S8, 4) // 64).astype(dtype))
    other = np.where(make_random_array((12, 1, 1), seed=3) > 1, np.nan, -7).astype(F32)
    verify_forward(
        array_library, variant.make_call(post_ops=(Op("select", operand=other, cond=cond),))
    )


@parametrize_cases("variant, shape", [(GROUP_LAST, (12, 1, 1)), (LAYER, (5, 19))])
def test_prelu_scales_negative_values_by_its_weights(array_library, variant, shape):
    verify_forward(
        array_library,
        variant.make_call(post_ops=(Op("prelu", operand=make_random_array(shape, seed=3)),)),
    )


@parametrize_cases("variant, dtype, zero_point", [(GROUP, F32, 0), (LAYER, U8, 100)])
def test_sum_accumulates_into_out(array_library, variant, dtype, zero_point):
    op = Op("sum", 0.5, zero_point, operand=make_random_array(SHAPE, dtype, 3))
    verify_forward(array_library, replace(variant.make_call(post_ops=(op, Op("abs"))), dtype=dtype))


def test_post_ops_apply_in_order(array_library):
    post_ops = Op("linear", 2.0, -3.0), Op("relu")
    assert (
        verify_forward(array_library, make_post_op_call([-1, 1, 2], *post_ops)).y == [0, 0, 1]
    ).all()
    assert (
        verify_forward(array_library, make_post_op_call([-1, 1, 2], *post_ops[::-1])).y
        == [-3, -1, 1]
    ).all()


def test_maximum_of_32_post_ops(array_library):
    post_ops = [
        op
        for seed in range(8)
        for op in (
            Op("add", operand=make_random_array((19,), seed=seed)),
            Op("relu", 0.5),
            Op("linear", -0.75, 0.25),
            Op("max", operand=-5.0 - seed),
        )
    ]
    verify_forward(array_library, LAYER.make_call(post_ops=tuple(post_ops)))


def test_post_op_is_immutable_and_reusable(array_library):
    runner = NormRunner(array_library, GROUP.make_call(post_ops=(SILU,)))
    silu = ops.silu()
    expected = runner.verify_forward().y
    with pytest.raises((AttributeError, TypeError)):
        silu.alpha = 2.0
    for _ in range(2):
        assert_same_bits(array_library.download_array(runner(post_ops=[silu])), expected)
