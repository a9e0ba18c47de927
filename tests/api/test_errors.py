"""An invalid call raises an error with the expected and actual values, and writes nothing."""

import numpy as np
import pytest
from norm_helpers import (
    BATCH,
    E4M3,
    F32,
    F64,
    GROUP,
    LAYER,
    RELU,
    RMS,
    S8,
    SHAPE,
    U8,
    NormRunner,
    NormVariant,
    Op,
    assert_same_bits,
    make_poisoned_array,
    make_positive_array,
    make_random_array,
    parametrize_cases,
    parametrize_libraries,
    replace,
    upload_array,
)

from primkey.primitives import ShapeError, backward, group_norm, layer_norm, ops, rms_norm

STATISTICS = make_random_array((12,)), make_positive_array((12,))


def with_output_dtype(dtype, call):
    return replace(call, dtype=dtype)


def make_binary_call(array, name="add", **fields):
    return GROUP.make_call(post_ops=(Op(name, operand=array, **fields),))


# (call, exception class, *substrings of the message)
INVALID_CALLS = {
    "groups_do_not_divide": (GROUP.make_call(groups=5), ShapeError, "5", "12"),
    "no_groups": (GROUP.make_call(groups=0), ShapeError, "groups", "0"),
    "negative_groups": (GROUP.make_call(groups=-4), ShapeError, "groups", "-4"),
    "fractional_groups": (GROUP.make_call(groups=4.0), TypeError, "groups"),
    "no_channels": (replace(GROUP.make_call(), x=make_random_array((12,))), ShapeError, "12"),
    "instance_of_a_vector": (
        replace(NormVariant("instance").make_call(), x=make_random_array((12,))),
        ShapeError,
        "12",
    ),
    "axis_too_high": (replace(LAYER.make_call(), axis=4), ShapeError, "axis", "4"),
    "axis_too_low": (replace(LAYER.make_call(), axis=-5), ShapeError, "axis"),
    "short_weight": (
        GROUP.make_call(weight=make_random_array((11,))),
        ShapeError,
        "weight",
        "11",
        "12",
    ),
    "long_bias": (LAYER.make_call(bias=make_random_array((8,))), ShapeError, "bias", "8", "19"),
    "one_weight": (RMS.make_call(weight=make_random_array((1,))), ShapeError, "weight", "19"),
    "transposed_weight": (
        LAYER.make_call(axis=2, weight=make_random_array((19, 5))),
        ShapeError,
        "weight",
    ),
    "integer_weight": (GROUP.make_call(weight=make_random_array((12,), S8)), TypeError, "weight"),
    "list_weight": (GROUP.make_call(weight=[1.0] * 12), TypeError, "weight", "list"),
    "int32_x": (with_output_dtype(F32, GROUP.make_call(x=np.ones(SHAPE, "i4"))), TypeError, "32"),
    "complex_x": (
        with_output_dtype(F32, GROUP.make_call(x=np.ones(SHAPE, "c8"))),
        TypeError,
        "complex64",
    ),
    "fp8_x": (with_output_dtype(F32, GROUP.make_call(dtype=E4M3)), TypeError, "e4m3"),
    "int32_result": (with_output_dtype(np.dtype("i4"), GROUP.make_call()), TypeError, "32"),
    "negative_eps": (GROUP.make_call(eps=-1.0), ValueError, "eps", "-1"),
    "nan_eps": (GROUP.make_call(eps=float("nan")), ValueError, "eps"),
    "text_eps": (GROUP.make_call(eps="0.1"), TypeError, "eps"),
    "residual_shape": (
        RMS.make_call(residual=make_random_array(SHAPE[1:])),
        ShapeError,
        "residual",
    ),
    "mean_shape": (
        BATCH.make_call(stats=(make_random_array((11,)), STATISTICS[1])),
        ShapeError,
        "mean",
        "11",
        "12",
    ),
    "variance_shape": (
        GROUP.make_call(stats=(make_random_array((3, 4)), STATISTICS[1])),
        ShapeError,
        "variance",
    ),
    "no_mean": (BATCH.make_call(stats=(None, STATISTICS[1])), (TypeError, ValueError), "mean"),
    "stats_and_running": (
        BATCH.make_call(stats=STATISTICS, update_running=STATISTICS),
        ValueError,
        "running",
    ),
    "running_shape": (
        BATCH.make_call(update_running=(STATISTICS[0], make_positive_array((4,)))),
        ShapeError,
        "4",
    ),
    "nan_momentum": (
        BATCH.make_call(update_running=STATISTICS, momentum=np.nan),
        ValueError,
        "momentum",
    ),
    "operand_does_not_broadcast": (make_binary_call(make_random_array((12,))), ShapeError, "12"),
    "operand_of_higher_rank": (
        make_binary_call(make_random_array((2, *SHAPE))),
        ShapeError,
        "2, 3, 12",
    ),
    "prelu_does_not_broadcast": (
        make_binary_call(make_random_array((12,)), "prelu"),
        ShapeError,
        "12",
    ),
    "float_condition": (
        make_binary_call(1.0, "select", cond=make_random_array(SHAPE)),
        TypeError,
        "cond",
    ),
    "too_many_post_ops": (GROUP.make_call(post_ops=(RELU,) * 33), ValueError, "32", "33"),
    "scale_does_not_broadcast": (
        GROUP.make_call(dst_scale=make_positive_array((12,))),
        ShapeError,
        "12",
    ),
    "zero_scale": (with_output_dtype(S8, GROUP.make_call(dst_scale=0.0)), ValueError, "dst_scale"),
    "unknown_scale": (
        with_output_dtype(S8, RMS.make_call(dst_scale="per_col")),
        ValueError,
        "per_col",
        "per_row",
    ),
    "per_row_of_groups": (
        with_output_dtype(S8, GROUP.make_call(dst_scale="per_row")),
        ValueError,
        "layer",
    ),
    "mx_width": (with_output_dtype(E4M3, RMS.make_call(dst_scale="mx")), ShapeError, "32", "19"),
    "fractional_zero_point": (
        with_output_dtype(U8, GROUP.make_call(dst_zero_point=0.5)),
        (TypeError, ValueError),
        "zero",
    ),
}


@parametrize_cases("name", INVALID_CALLS)
def test_invalid_call_names_the_cause_and_writes_nothing(array_library, name):
    call, error, *substrings = INVALID_CALLS[name]
    runner = NormRunner(array_library, call)
    out = make_poisoned_array(array_library, call.x, call.result_type)
    before = array_library.download_array(out)
    with pytest.raises(error) as raised:
        runner(out=out)
    assert all(substring in str(raised.value) for substring in substrings), raised.value
    assert_same_bits(array_library.download_array(out), before)
    runner.assert_inputs_unchanged()


def test_invalid_scalar_is_rejected_after_a_valid_call_of_the_same_shape(array_library):
    runner = NormRunner(array_library, with_output_dtype(S8, LAYER.make_call(dst_scale=0.5)))
    runner()
    for keywords in ({"eps": -1.0}, {"dst_scale": 0.0}):
        with pytest.raises(ValueError, match=next(iter(keywords))):
            runner(**keywords)


@parametrize_cases("x", [[[1.0, 2.0]], memoryview(np.ones((2, 2), F32)), 3.0, None])
def test_error_for_an_unsupported_array_type_suggests_from_dlpack(x):
    with pytest.raises(TypeError, match="from_dlpack"):
        rms_norm(x)


def test_zero_dimensional_x_is_rejected():
    with pytest.raises(ShapeError):
        layer_norm(np.array(1, F32))


def test_non_native_byte_order_is_rejected():
    with pytest.raises(TypeError):
        rms_norm(make_random_array((2, 8)).astype(F32.newbyteorder()))


def test_unknown_dtype_name_is_rejected():
    with pytest.raises((TypeError, ValueError), match="float13"):
        rms_norm(make_random_array((2, 8)), dtype="float13")


def test_post_ops_rejects_other_objects():
    for not_a_post_op in ("relu", ops.relu, np.tanh):
        with pytest.raises(TypeError, match=r"post.op"):
            rms_norm(make_random_array((2, 8)), post_ops=[not_a_post_op])


def test_clip_needs_its_bounds_in_order():
    with pytest.raises(ValueError, match="alpha"):
        rms_norm(make_random_array((2, 8)), post_ops=[ops.clip(2.0, 1.0)])


def test_sum_needs_out():
    with pytest.raises(ValueError, match="out"):
        rms_norm(make_random_array((2, 8)), post_ops=[ops.sum()])


def test_sum_out_needs_a_residual():
    with pytest.raises(ValueError, match="residual"):
        rms_norm(make_random_array((2, 8)), sum_out=np.empty((2, 8), F32))


def test_read_only_out_is_rejected():
    out = np.zeros((2, 8), F32)
    rms_norm(make_random_array((2, 8)), out=out.copy())
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"read.only|writ"):
        rms_norm(make_random_array((2, 8)), out=out)
    assert not out.any()


@parametrize_libraries("numpy")
def test_read_only_running_statistics_are_rejected(array_library):
    runner = NormRunner(array_library, BATCH.make_call())
    mean, variance = (array.copy() for array in STATISTICS)
    variance.flags.writeable = False
    with pytest.raises(ValueError, match=r"read.only|writ"):
        runner(update_running=(mean, variance))
    assert_same_bits(mean, STATISTICS[0])


@parametrize_libraries("torch", "torch-cuda", "cupy")
def test_arrays_of_two_libraries_are_rejected(array_library):
    with pytest.raises(TypeError, match="weight"):
        rms_norm(upload_array(array_library, make_random_array((2, 8))), make_random_array((8,)))


@parametrize_cases("name", ["out", "sum_out"])
def test_output_of_another_shape_is_rejected(array_library, name):
    runner = NormRunner(array_library, RMS.make_call((4, 8), residual=make_random_array((4, 8))))
    with pytest.raises(ShapeError, match=r"4, 9"):
        runner(**{name: make_poisoned_array(array_library, make_random_array((4, 9)))})


def test_output_of_another_dtype_is_rejected(array_library):
    runner = NormRunner(array_library, RMS.make_call((4, 8), residual=make_random_array((4, 8))))
    f64_out = make_poisoned_array(array_library, make_random_array((4, 8), F64))
    for keywords in ({"out": f64_out, "dtype": F32}, {"sum_out": f64_out}):
        with pytest.raises(TypeError, match="64"):
            runner(**keywords)


def test_output_with_internal_overlap_is_rejected(array_library):
    out = upload_array(array_library, np.broadcast_to(np.zeros(8, F32), (4, 8)))
    with pytest.raises(ValueError, match="overlap"):
        NormRunner(array_library, RMS.make_call((4, 8)))(out=out)


OVERLAPS = {
    "shifted_x": lambda x, memory: (memory[:8], {"out": memory[1:9]}),
    "transposed_x": lambda x, memory: (memory[:8], {"out": memory[:8].T}),
    "weight": lambda x, memory: (x, {"out": memory[:8], "weight": memory[7]}),
    "operand": lambda x, memory: (x, {"out": memory[:8], "post_ops": [ops.add(memory[0])]}),
    "residual": lambda x, memory: (x, {"out": memory[:8], "residual": memory[4:12]}),
    "sum_out_and_out": lambda x, memory: (
        x,
        {"out": memory[:8], "sum_out": memory[:8], "residual": memory[8:]},
    ),
    "shifted_residual": lambda x, memory: (x, {"sum_out": memory[1:9], "residual": memory[:8]}),
}


@parametrize_cases("name", OVERLAPS)
def test_output_that_overlaps_an_input_is_rejected(array_library, name):
    values = make_random_array((16, 8))
    memory = upload_array(array_library, values)
    x, keywords = OVERLAPS[name](upload_array(array_library, make_random_array((8, 8))), memory)
    with pytest.raises(ValueError, match="overlap"):
        rms_norm(x, **keywords)
    assert_same_bits(array_library.download_array(memory), values)


def test_overlap_is_detected_after_a_valid_call_of_the_same_shape(array_library):
    memory = upload_array(array_library, make_random_array((16, 8)))
    rms_norm(memory[:8], out=memory[8:])
    with pytest.raises(ValueError, match="overlap"):
        rms_norm(memory[:8], out=memory[4:12])


def test_running_mean_and_variance_cannot_be_one_array(array_library):
    statistic = upload_array(array_library, STATISTICS[1])
    with pytest.raises(ValueError, match="overlap"):
        NormRunner(array_library, BATCH.make_call())(update_running=(statistic, statistic))
    assert_same_bits(array_library.download_array(statistic), STATISTICS[1])


def test_backward_rejects_invalid_gradients_and_writes_nothing(array_library):
    runner = NormRunner(array_library, GROUP.make_call())
    result = runner(full_output=True)
    out = make_poisoned_array(array_library, runner.call.x)
    dy = upload_array(array_library, make_random_array(SHAPE))
    for arguments, error, substring in (
        ((result, dy[:2]), ShapeError, "dy"),
        ((result, upload_array(array_library, np.ones(SHAPE, "i4"))), TypeError, "dy"),
        ((result, dy, dy), ValueError, "dsum"),
        ((result.y, dy), TypeError, "full_output"),
    ):
        with pytest.raises(error, match=substring):
            backward(*arguments, out=out)
    assert np.isnan(array_library.download_array(out)).all()


def test_dx_cannot_partly_overlap_dy(array_library):
    memory = upload_array(array_library, make_random_array((4, 12, 5, 19)))
    result = group_norm(upload_array(array_library, make_random_array(SHAPE)), 4, full_output=True)
    with pytest.raises(ValueError, match="overlap"):
        backward(result, memory[:3], out=memory[1:])
