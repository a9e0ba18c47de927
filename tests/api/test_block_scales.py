"""Scales per block (`"per_block"` and `"mx_ceil"`), and `scale_out` for every computed scale."""

import ml_dtypes
import numpy as np
import pytest
from norm_helpers import (
    BF16,
    E4M3,
    E5M2,
    F32,
    F64,
    LAYER,
    RMS,
    S8,
    SILU,
    U8,
    NormRunner,
    Op,
    assert_same_bits,
    make_misaligned_copy,
    make_random_array,
    parametrize_cases,
    parametrize_libraries,
    replace,
    upload_array,
    verify_forward,
)

from primkey.primitives import ShapeError, group_norm, rms_norm
from primkey.primitives.trace.program_table import clear_programs, count_programs

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
BLOCK_SIZES = {"per_block": 128, "mx_ceil": 32}
CANARY_BYTE = 0xA5


def make_scaled_call(mode, shape, variant=RMS, dtype=E4M3, x_dtype=BF16, **fields):
    """Return a call whose weight changes in magnitude every 32 columns, and so do its scales."""
    magnitudes = np.geomspace(1e-2, 1e3, 7)[np.arange(shape[-1]) // 32 % 7]
    call = variant.make_call(shape, x_dtype, dst_scale=mode, **fields)
    weight = fields.get("weight", (call.weight * magnitudes).astype(call.weight.dtype))
    return replace(call, dtype=dtype, weight=weight)


def get_scale_values(scale):
    return (scale.view(E8M0) if scale.itemsize == 1 else scale).astype(F64)


@pytest.mark.portable
@parametrize_cases(
    "shape", [(128,), (37, 128), (9, 256), (5, 384), (2, 3, 1152), (3, 7168), (2, 128 * 1025)]
)
def test_per_block_scale_maps_each_amax_to_the_dtype_maximum(array_library, shape):
    outputs = verify_forward(array_library, make_scaled_call("per_block", shape))
    assert (outputs.scale.dtype, outputs.scale.shape) == (F32, (*shape[:-1], shape[-1] // 128))
    assert (np.abs(outputs.y.astype(F32)).reshape(-1, 128).max(-1) == 448).all()


@parametrize_cases("shape", [(7, 64), (5, 192), (3, 4160)])
def test_block_size_64_composes_with_every_other_stage(array_library, shape):
    gate = Op("mul", operand=make_random_array(shape, BF16, 4), operand_ops=(SILU,))
    call = make_scaled_call(
        "per_block",
        shape,
        LAYER,
        S8,
        block_size=64,
        weight_offset=1.0,
        pre_ops=(Op("mul", operand=make_random_array(shape[1:], BF16, 5)),),
        residual=make_random_array(shape, BF16, 3),
        post_ops=(Op("cast", dtype=BF16), gate),
    )
    runner = NormRunner(array_library, call)
    outputs = runner.verify_forward(sum_out=runner.keywords["residual"])
    assert outputs.scale.shape == (shape[0], shape[1] // 64)


@parametrize_cases("shape", [(37, 128), (5, 1152), (3, 7168)])
def test_fused_add_in_place_gives_the_same_bits(array_library, shape):
    call = make_scaled_call("per_block", shape, residual=make_random_array(shape, BF16, 3))
    runner = NormRunner(array_library, call)
    expected = runner.verify_forward()
    actual = runner.verify_forward(sum_out=runner.keywords["residual"])
    assert_same_bits(actual.sum, (call.x.astype(F32) + call.residual.astype(F32)).astype(BF16))
    assert_same_bits(actual.y, expected.y)


@parametrize_cases("x_dtype", [F32, F64])
@parametrize_cases("shape", [(5, 128), (3, 2176)])
def test_per_block_scale_of_wide_input_types(array_library, x_dtype, shape):
    verify_forward(array_library, make_scaled_call("per_block", shape, x_dtype=x_dtype))


def test_per_block_scale_of_misaligned_rows(array_library):
    call = make_scaled_call("per_block", (3, 1152))
    verify_forward(array_library, replace(call, x=make_misaligned_copy(call.x)))


def test_blocks_follow_the_last_of_several_normalized_axes(array_library):
    call = make_scaled_call("per_block", (3, 4, 256), axis=1)
    assert verify_forward(array_library, call).scale.shape == (3, 4, 2)


def test_a_row_of_one_block_gives_the_bits_of_a_per_row_scale(array_library):
    per_block, per_row = (
        verify_forward(array_library, make_scaled_call(mode, (37, 128)))
        for mode in ("per_block", "per_row")
    )
    assert_same_bits(per_block.y, per_row.y)
    assert_same_bits(per_block.scale[:, 0], per_row.scale)


@parametrize_cases("mode", BLOCK_SIZES)
def test_zero_block_gets_the_smallest_scale_and_nan_only_its_own(array_library, mode):
    block_size = BLOCK_SIZES[mode]
    weight = np.ones(384, BF16)
    weight[:block_size] = 0
    weight[-3] = np.nan
    outputs = verify_forward(array_library, make_scaled_call(mode, (5, 384), weight=weight))
    scale = get_scale_values(outputs.scale)
    assert (scale[:, 0] == 2.0 ** (-126 if mode == "per_block" else -127)).all()
    assert np.isnan(scale[:, -1]).all()
    assert np.isfinite(scale[:, :-1]).all()
    assert np.isfinite(outputs.y[:, :-block_size].astype(F32)).all()


@parametrize_cases("dtype, dtype_max", [(E4M3, 448), (E5M2, 57344), (S8, 127)])
def test_mx_ceil_rounds_the_ratio_up_exactly_above_a_power_of_two(array_library, dtype, dtype_max):
    above_max = np.nextafter(np.float32(dtype_max), np.float32(np.inf))
    amax = np.float32([dtype_max, above_max, -dtype_max / 8, 0.51 * dtype_max])
    bias = np.repeat(amax, 32)
    call = make_scaled_call("mx_ceil", (2, 128), LAYER, dtype, F32, weight=0 * bias, bias=bias)
    scale = get_scale_values(verify_forward(array_library, call).scale)
    assert scale.tolist() == [[1, 2, 1 / 8, 1]] * 2


@parametrize_cases("shape", [(64, 32), (3, 4128)])
def test_mx_ceil_saturates_nothing(array_library, shape):
    call = make_scaled_call("mx_ceil", shape)
    outputs = verify_forward(array_library, call)
    x = call.x.astype(F64)
    exact_y = x / np.sqrt((x**2).mean(-1, keepdims=True) + call.eps) * call.weight.astype(F64)
    amax = np.abs(exact_y).reshape(*outputs.scale.shape, 32).max(-1)
    quantized_amax = amax / get_scale_values(outputs.scale)
    assert quantized_amax.min() > 223.9
    assert quantized_amax.max() < 448.1


# Each selects a view of the shape (rows, blocks) from a larger square array.
SCALE_VIEWS = {
    "row_major": lambda memory, rows, blocks: memory.reshape(-1, blocks)[:rows],
    "padded_rows": lambda memory, rows, blocks: memory[:rows, 1 : blocks + 1],
    "padded_columns": lambda memory, rows, blocks: memory.T[:rows, :blocks],
    "stepped": lambda memory, rows, blocks: memory[: 2 * rows : 2, : 3 * blocks : 3],
}


def make_canary_array(shape, dtype):
    return np.full((*shape, dtype.itemsize), CANARY_BYTE, U8).view(dtype)[..., 0]


def verify_scale_out(array_library, call, memory, select_view):
    """Check that the call writes its scale to `select_view(memory)`, and no other byte of it."""
    runner = NormRunner(array_library, call)
    expected = runner.verify_forward()
    uploaded = upload_array(array_library, memory)
    scale_out = select_view(uploaded)
    assert_same_bits(runner.verify_forward(scale_out=scale_out).y, expected.y)
    assert runner.result.scale is scale_out
    select_view(memory)[...] = expected.scale.view(memory.dtype)
    assert_same_bits(array_library.download_array(uploaded), memory)


@pytest.mark.parametrize("view", SCALE_VIEWS)
@parametrize_cases("mode, scale_dtype", [("per_block", F32), ("mx_ceil", U8)])
def test_block_scales_go_to_scale_out_with_any_strides(array_library, view, mode, scale_dtype):
    rows, blocks = 19, 1152 // BLOCK_SIZES[mode]
    verify_scale_out(
        array_library,
        make_scaled_call(mode, (rows, 1152)),
        make_canary_array((108, 108), scale_dtype),
        lambda memory: SCALE_VIEWS[view](memory, rows, blocks),
    )


@parametrize_cases("width", [8, 128])
@parametrize_cases("step", [1, 3])
def test_per_row_scale_goes_to_scale_out_with_any_strides(array_library, width, step):
    verify_scale_out(
        array_library,
        make_scaled_call("per_row", (2, 37, width)),
        make_canary_array((2, 120), F32),
        lambda memory: memory[:, 1 : 1 + 37 * step : step],
    )


@parametrize_cases("mode, scale_dtype", [("per_block", F32), ("mx_ceil", U8)])
def test_scale_out_whose_axes_cannot_be_merged_is_copied(array_library, mode, scale_dtype):
    blocks = 256 // BLOCK_SIZES[mode]
    verify_scale_out(
        array_library,
        make_scaled_call(mode, (2, 3, 4, 256)),
        make_canary_array((3, 4, 5, 9), scale_dtype),
        lambda memory: memory[:2, :3, :4, :blocks],
    )


@parametrize_libraries("numpy", "cupy")
def test_scale_out_may_have_negative_strides(array_library):
    verify_scale_out(
        array_library,
        make_scaled_call("per_block", (5, 384)),
        make_canary_array((7, 7), F32),
        lambda memory: memory[5:0:-1, 3:0:-1],
    )


@parametrize_libraries("numpy", "torch", "torch-cuda")
def test_scale_out_may_be_e8m0(array_library):
    call = make_scaled_call("mx_ceil", (3, 1152))
    verify_scale_out(array_library, call, make_canary_array((36, 3), E8M0), lambda m: m.T)


def test_column_major_scale_out_is_written_without_a_copy(array_library, monkeypatch):
    monkeypatch.setattr("primkey.primitives.api.primitive.trace_copy", None)
    clear_programs()
    call = make_scaled_call("per_block", (2, 5, 384))
    memory = make_canary_array((3, 2, 8), F32)
    verify_scale_out(array_library, call, memory, lambda m: m.swapaxes(0, 1).swapaxes(1, 2)[:, :5])


def test_scale_out_needs_no_full_output_and_a_prepared_call_takes_it(array_library):
    runner = NormRunner(array_library, make_scaled_call("per_block", (5, 384)))
    expected = runner.verify_forward()
    first, second = (upload_array(array_library, np.zeros((3, 5), F32).T) for _ in range(2))
    prepared = runner.prepare_call(scale_out=first)
    assert not array_library.download_array(first).any()
    for y in (runner(scale_out=first), prepared(*runner.args, scale_out=second)):
        assert_same_bits(array_library.download_array(y), expected.y)
    for scale in (first, second):
        assert_same_bits(array_library.download_array(scale), expected.scale)
    with pytest.raises(ShapeError, match=r"scale_out must have shape \(5, 3\)"):
        prepared(*runner.args, scale_out=second[1:])


@parametrize_cases("mode, shape", [("per_block", (0, 128)), ("per_row", (3, 0))])
def test_scale_out_of_an_empty_x(array_library, mode, shape):
    runner = NormRunner(array_library, make_scaled_call(mode, shape))
    expected = array_library.download_array(runner(full_output=True).scale)
    scale_out = upload_array(array_library, np.zeros_like(expected))
    runner(scale_out=scale_out)
    assert_same_bits(array_library.download_array(scale_out), expected)


@parametrize_libraries("numpy", "torch-cuda")
def test_new_row_counts_with_padded_scales_trace_no_program(array_library):
    def run_rows(row_counts):
        for row_count in row_counts:
            memory = make_canary_array((3, row_count + 4 - row_count % 4), F32)
            call = make_scaled_call("per_block", (row_count, 384))
            verify_scale_out(array_library, call, memory, lambda m, n=row_count: m.T[:n])

    run_rows([8, 9, 10, 12, 13, 15, 16, 17])
    program_count = count_programs()
    run_rows([11, 14])
    assert count_programs() == program_count


X = make_random_array((4, 256))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"dst_scale": None}, ValueError, "scale_out needs .* dst_scale"),
        ({"dst_scale": 0.5}, ValueError, "scale_out needs .* dst_scale"),
        ({"block_size": 64}, ShapeError, r"scale_out must have shape \(4, 4\), got \(4, 2\)"),
        ({"block_size": 96}, ValueError, "block_size must be 64 or 128"),
        ({"x": X[:, :192]}, ShapeError, "block_size of 128, which does not divide 192"),
        ({"scale_out": np.zeros((4, 2), U8)}, TypeError, "scale_out must have type f32"),
        ({"scale_out": 1.0}, TypeError, "scale_out"),
        ({"scale_out": X[:, :2]}, ValueError, "scale_out must overlap no other array.* x"),
        (
            {"scale_out": np.lib.stride_tricks.as_strided(np.zeros(4, F32), (4, 2), (4, 0))},
            ValueError,
            "scale_out overlaps itself",
        ),
        (
            {"scale_out": np.frombuffer(bytes(32), F32).reshape(4, 2)},
            ValueError,
            "scale_out .*read-only",
        ),
    ],
)
def test_bad_request_raises_before_any_write(keywords, error, message):
    scale_out = np.zeros((4, 2), F32)
    keywords = {"x": X, "dst_scale": "per_block", "scale_out": scale_out} | keywords
    out = np.zeros(keywords["x"].shape, S8)
    with pytest.raises(error, match=message):
        rms_norm(**keywords, out=out)
    assert not out.any()
    assert not scale_out.any()


def test_scale_out_that_overlaps_out_raises():
    memory = np.zeros(4 * 256, S8)
    with pytest.raises(ValueError, match=r"overlap no other array, but overlaps (scale_)?out"):
        rms_norm(X, dst_scale="per_row", out=memory.reshape(4, 256), scale_out=memory.view(F32)[:4])


def test_group_norm_rejects_scale_out():
    with pytest.raises(ValueError, match="scale_out needs a layer or RMS norm"):
        group_norm(X, 4, scale_out=np.zeros((4, 4), F32))
