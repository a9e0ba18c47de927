"""Layer and RMS norm over `axes` that do not reach the last axis."""

from functools import partial

import numpy as np
import pytest
from norm_helpers import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    LAYER,
    RMS,
    S8,
    SILU,
    NormRunner,
    NormVariant,
    Op,
    add_random_stats,
    assert_same_bits,
    get_element_strides,
    make_misaligned_copy,
    make_positive_array,
    make_random_array,
    make_rope,
    parametrize_cases,
    parametrize_devices,
    parametrize_libraries,
    replace,
    to_channels_last,
    verify_backward,
    verify_forward,
)

from primkey import serial
from primkey.primitives import (
    UnsupportedError,
    backward,
    get_num_threads,
    layer_norm,
    set_num_threads,
)
from primkey.primitives.api import primitive, validation
from primkey.primitives.gpu.planning.strided_norm import configs as strided_configs
from primkey.primitives.gpu.runtime import driver
from primkey.primitives.trace.program_table import clear_programs, count_programs

SHAPE = (3, 24, 5, 8)
AXES = (1,)


def make_layer_call(shape=SHAPE, **fields):
    return LAYER.make_call(shape, axes=AXES, **fields)


def make_vae_call(shape=SHAPE):
    """Return the RMS norm of a video VAE, with the preceding convolution's bias and a SiLU."""
    convolution_bias = make_random_array((shape[1], *[1] * (len(shape) - 2)), BF16, 5)
    rounding = Op("cast", dtype=BF16)
    pre_ops = (Op("add", operand=convolution_bias), rounding)
    return RMS.make_call(shape, BF16, axes=AXES, pre_ops=pre_ops, post_ops=(rounding, SILU))


@pytest.fixture(autouse=True)
def use_widest_vectors(monkeypatch):
    """Give small problems the GPU kernels of large ones. The inner sizes select narrower ones."""
    monkeypatch.setattr(strided_configs, "MIN_GRID_THREADS", 0)
    clear_programs()
    yield
    clear_programs()


@pytest.fixture
def forbid_copies(monkeypatch):
    """Fail the test if a call copies an array to or from a layout that its kernel needs."""
    monkeypatch.setattr(primitive, "trace_copy", lambda *_: pytest.fail("an array was copied"))


@pytest.mark.portable
@parametrize_devices
@parametrize_cases("make_call", [make_layer_call, make_vae_call])
@parametrize_cases(
    "shape",
    [
        (2, 3, 37, 40),
        (700, 24, 2),
        (1, 96, 2, 20, 52),
        (2, 96, 14, 14),
        (5, 768, 7, 7),
        (33, 104, 7, 7),
        (2, 1001, 24),
        (2, 20_000, 8),
    ],
)
def test_channels_first_matches_the_reference(array_library, forbid_copies, make_call, shape):
    runner = NormRunner(array_library, make_call(shape))
    runner.verify_backward()
    assert get_element_strides(runner.result.y) == get_element_strides(runner.x)


@parametrize_cases(
    "shape, axes", [((24, 5, 8), (0,)), ((2, 4, 6, 8), (1, 2)), ((2, 3, 24, 8), (-2,))]
)
def test_any_adjacent_axes_are_normalized(array_library, forbid_copies, shape, axes):
    verify_backward(array_library, LAYER.make_call(shape, axes=axes))


def test_channels_last_gives_the_bits_of_a_norm_over_the_last_axis(array_library, forbid_copies):
    call = NormVariant("layer", is_channels_last=True).make_call(SHAPE, axes=AXES)
    permuted = replace(call, x=np.moveaxis(call.x, 1, -1), axes=None)
    verify_backward(array_library, call)
    expected = np.moveaxis(verify_forward(array_library, permuted).y, -1, 1)
    assert_same_bits(verify_forward(array_library, call).y, expected)


DIRECT_VIEWS = {
    "channel_slice": lambda x: x[:, 24:],
    "every_other_channel": lambda x: x[:, ::2],
    "row_slice": lambda x: x[:, :24, 1:],
    "cropped_sample": lambda x: x[:1, :24, :, 1:],
    "frames_outermost": lambda x: x.reshape(2, 4, 24, 5, 8).swapaxes(1, 2),
    "unit_image": lambda x: np.ascontiguousarray(x[:, :24, :1, :1]),
    "misaligned": lambda x: make_misaligned_copy(x[:, :24].copy()),
}
COPIED_VIEWS = {
    "cropped": lambda x: x[:, :24, :, 1:],
    "every_other_column": lambda x: x[:, :24, :, ::2],
    "batch_innermost": lambda x: np.asfortranarray(x[:, :24])[..., 1:, :],
}


@parametrize_cases("view", DIRECT_VIEWS)
def test_a_view_is_read_in_place(array_library, forbid_copies, view):
    x = DIRECT_VIEWS[view](make_random_array((4, 48, 5, 8)))
    verify_backward(array_library, make_layer_call(x=x))


@parametrize_cases("view", COPIED_VIEWS)
def test_any_other_view_matches_the_reference(array_library, view):
    x = COPIED_VIEWS[view](make_random_array((4, 48, 5, 8)))
    verify_backward(array_library, make_layer_call(x=x))


def test_dy_may_have_the_other_memory_format(array_library):
    verify_backward(array_library, make_layer_call(), to_channels_last(make_random_array(SHAPE)))


@parametrize_libraries("torch-cuda")
@parametrize_cases("shape", [(3, 200, 24, 40), (3, 200, 33, 35), (35, 200, 7, 7)])
def test_a_gpu_block_loops_over_several_tiles(array_library, monkeypatch, shape):
    small_gpu = serial.replace(driver.query_hw_params(0), sm_count=2)
    monkeypatch.setattr(driver, "query_hw_params", lambda device: small_gpu)
    verify_backward(array_library, make_layer_call(shape))


@parametrize_cases("shape", [SHAPE, (3, 24, 5, 7), (33, 104, 7, 7)])
def test_both_passes_run_in_place(array_library, shape):
    call = make_layer_call(shape)
    expected = verify_backward(array_library, call, call.x)
    runner, dy = NormRunner(array_library, call), array_library.upload_array(call.x)
    assert backward(runner(full_output=True), dy, out=dy).x is dy
    assert_same_bits(array_library.download_array(dy), expected.x)
    runner.verify_forward(out=runner.x)


def test_a_prepared_call_gives_the_same_bits(array_library):
    runner = NormRunner(array_library, make_layer_call())
    y = runner.prepare_call()(*runner.args)
    assert_same_bits(array_library.download_array(y), runner.verify_forward().y)


@parametrize_cases("shape", [(0, 24, 5), (3, 24, 0)])
def test_an_empty_x_gives_zero_weight_gradients(array_library, shape):
    grads = verify_backward(array_library, make_layer_call(shape))
    assert grads.x.shape == shape and not grads.weight.any()


@parametrize_devices
@parametrize_cases("shape", [SHAPE, (3, 24, 7, 101)])
def test_residual_offset_and_operands_compose(array_library, shape):
    """The operands vary by sample and channel, by channel, by position, and along every axis."""
    operands = [
        make_random_array(dims, F32, 7)
        for dims in ((3, 24, 1, 1), (24, 1, 1), (3, 1, *shape[2:]), shape)
    ]
    call = make_layer_call(
        shape,
        dtype=F16,
        weight_offset=1.0,
        residual=make_random_array(shape, F32, 3),
        post_ops=(
            Op("mul", operand=operands[0], operand_ops=(Op("linear", 1.0, 1.0),)),
            *(Op("add", operand=operand) for operand in operands[1:3]),
            Op("mul", operand=operands[3], operand_ops=(SILU,)),
        ),
    )
    verify_backward(array_library, call, dsum=make_random_array(shape, F32, 9))


@parametrize_devices
@parametrize_cases("shape", [SHAPE, (3, 5000, 1, 3)])
def test_broadcast_operand_gradients_are_reduced_in_the_kernel(array_library, monkeypatch, shape):
    """A gradient of the size of x would have to be summed by the array library."""
    dims = [(3, shape[1], 1, 1), (1, shape[1], 1, 1), (3, 1, *shape[2:])]
    ops = tuple(Op("mul", operand=make_positive_array(each)) for each in dims)
    runner = NormRunner(array_library, make_layer_call(shape, pre_ops=ops, post_ops=ops))
    array_backend = type(validation.inspect_arrays({"x": runner.x})[0])
    monkeypatch.setattr(array_backend, "sum_axes", lambda *_: pytest.fail("the host summed"))
    runner.verify_backward()


@parametrize_devices
def test_given_statistics_are_used(array_library):
    verify_backward(array_library, add_random_stats(make_layer_call()))


@parametrize_devices
@parametrize_cases("shape", [SHAPE, (2, 5000, 3)])
def test_float64_keeps_its_precision(array_library, shape):
    call = make_layer_call(shape, dtype=F64)
    verify_backward(array_library, call)
    verify_backward(array_library, replace(call, x=call.x + 1e9))


@parametrize_devices
def test_static_quantization_applies_to_x_and_y(array_library):
    call = make_layer_call(
        dtype=S8,
        src_scale=make_positive_array((1, 24, 1, 1)),
        src_zero_point=3,
        dst_scale=0.03125,
        post_ops=(Op("sum", 0.5, operand=make_random_array(SHAPE, S8, 4)),),
    )
    verify_forward(array_library, call)


@parametrize_devices
@parametrize_cases("shape", [SHAPE, (2, 200, 7, 7)])
def test_a_per_row_scale_covers_the_channels_of_one_position(array_library, shape):
    call = replace(RMS.make_call(shape, BF16, axes=AXES, dst_scale="per_row"), dtype=E4M3)
    assert verify_forward(array_library, call).scale.shape == (shape[0], *shape[2:])


@parametrize_devices
@parametrize_cases("channel_count", [24, 768, 20_000])
def test_a_large_mean_and_outliers_keep_the_accuracy(array_library, channel_count):
    x = make_random_array((3, channel_count, 8))
    x[0] += 1e6
    for position, channel in enumerate((0, 1, 4, 16, 23, channel_count // 2, channel_count - 1)):
        x[1, channel, position] = 1e6
    x[2, : channel_count // 2] -= 1e4
    verify_backward(array_library, make_layer_call(x=x))


@parametrize_devices
@parametrize_cases("channel_count", [24, 20_000])
def test_a_constant_position_gives_exactly_the_bias(array_library, channel_count):
    x = np.repeat(make_random_array((2, 1, 8)) * 1e4, channel_count, axis=1)
    call = make_layer_call(x=x)
    y = verify_forward(array_library, call).y
    assert_same_bits(y, np.broadcast_to(call.bias[:, None], x.shape))


@parametrize_devices
@parametrize_cases("value", [np.nan, np.inf, 1e30])
def test_a_nonfinite_variance_affects_only_its_own_position(array_library, value):
    call = make_layer_call()
    call.x[1, 5, 2, 3] = value
    is_nan = np.isnan(array_library.download_array(NormRunner(array_library, call)()))
    assert is_nan[1, :, 2, 3].all() and is_nan.sum() == SHAPE[1]


@parametrize_devices
@parametrize_cases("width", [7, 6])
def test_the_rounding_of_a_position_depends_only_on_the_channel_count(array_library, width):
    call = make_layer_call((9, 96, 40, 16))
    crop = np.s_[2:4, :, 3:10, :width]

    def run_both_passes(x):
        runner = NormRunner(array_library, replace(call, x=np.ascontiguousarray(x)))
        result = runner(full_output=True)
        return map(array_library.download_array, (result.y, backward(result, runner.x).x))

    for full, cropped in zip(run_both_passes(call.x), run_both_passes(call.x[crop]), strict=True):
        assert_same_bits(full[crop], cropped)


@parametrize_devices
def test_a_small_image_has_the_same_bits_in_any_batch(array_library):
    """A GPU stages whole samples in the large batch only."""
    call = make_layer_call((33, 104, 7, 7))

    def run_both_passes(x):
        runner = NormRunner(array_library, replace(call, x=x))
        result = runner(full_output=True)
        return map(array_library.download_array, (result.y, backward(result, runner.x).x))

    for whole, part in zip(run_both_passes(call.x), run_both_passes(call.x[:2]), strict=True):
        assert_same_bits(whole[:2], part)


@parametrize_devices
def test_a_nan_in_a_small_image_reaches_no_other_channel_gradient(array_library):
    """A staged channel's last vector extends into the next channel."""
    runner = NormRunner(array_library, make_layer_call((33, 104, 7, 7)))
    dy = make_random_array((33, 104, 7, 7))
    dy[:, 5] = np.nan
    grads = backward(runner(full_output=True), array_library.upload_array(dy))
    for grad in (grads.weight, grads.bias):
        assert np.flatnonzero(np.isnan(array_library.download_array(grad))).tolist() == [5]


def test_no_gradient_depends_on_the_thread_count(request):
    call = make_layer_call((5, 96, 40, 50))
    request.addfinalizer(partial(set_num_threads, get_num_threads()))
    grads = []
    for thread_count in (1, 3):
        set_num_threads(thread_count)
        grads.append(
            backward(
                layer_norm(call.x, call.weight, call.bias, axes=AXES, full_output=True), call.x
            )
        )
    assert_same_bits(grads[0].x, grads[1].x)
    assert_same_bits(grads[0].weight, grads[1].weight)


@parametrize_devices
def test_new_sizes_trace_no_program(array_library):
    weight = array_library.upload_array(make_random_array((24,)))

    def run_sizes(sizes):
        for batch_size, height in sizes:
            x = array_library.upload_array(make_random_array((batch_size, 24, height, 4)))
            backward(layer_norm(x, weight, weight, axes=AXES, full_output=True), x)

    run_sizes([(10, 33), (9, 40)])
    warm_count = count_programs()
    run_sizes([(9, 35), (10, 37)])
    assert count_programs() == warm_count


@parametrize_cases(
    "fields, cause",
    [
        ({"dst_scale": "mx", "dtype": E4M3}, "dst_scale"),
        ({"dst_scale": "per_block", "block_size": 64, "dtype": E4M3}, "dst_scale"),
        ({"post_ops": (make_rope((64,)),)}, "rope"),
    ],
)
def test_what_follows_the_last_axis_is_refused(array_library, fields, cause):
    call = replace(RMS.make_call((2, 64, 64), axes=AXES), **fields)
    with pytest.raises(UnsupportedError, match=rf"{cause} .* not among axes=\(1,\)"):
        NormRunner(array_library, call)()
