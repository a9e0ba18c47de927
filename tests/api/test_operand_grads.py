"""The gradients of broadcast operands are right, and need no temporary of the size of x."""

import pytest
from norm_helpers import (
    BATCH,
    BATCH_LAST,
    BF16,
    F32,
    F64,
    GROUP,
    GROUP_LAST,
    LAYER,
    RMS,
    SILU,
    NormRunner,
    assert_same_bits,
    download_array,
    make_misaligned_copy,
    make_random_array,
    mark_exhaustive,
    parametrize_cases,
    parametrize_libraries,
    replace,
    verify_backward,
)

from primkey import primitives
from primkey.primitives.reference import Op

pytestmark = parametrize_libraries("numpy", "torch-cuda", "cupy")


def make_call(variant, shape, operand_shape, dtype=F32, **fields):
    """Return a call with a pre-op and two post-ops, whose operands have `operand_shape`."""
    operands = (make_random_array(operand_shape, dtype, seed) for seed in (5, 6, 7))
    gate, scale, shift = map(variant.apply_layout, operands)
    post_ops = Op("mul", operand=scale, operand_ops=(SILU,)), Op("add", operand=shift)
    return variant.make_call(
        shape, dtype, pre_ops=(Op("mul", operand=gate),), post_ops=post_ops, **fields
    )


@pytest.fixture
def allocated_sizes(monkeypatch, array_library):
    """The element count of each array that the programs traced in this test allocate."""
    from primkey.primitives.api import primitive
    from primkey.primitives.trace.program_table import clear_programs
    from primkey.primitives.trace.symbolic import get_example_value

    sizes = {}
    lower_call = primitive.lower_call

    def record_sizes(*arguments):
        lowered = lower_call(*arguments)
        for name, tensor in lowered.output_descs.items():
            sizes[name] = get_example_value(tensor.size)
        return lowered

    monkeypatch.setattr(primitive, "lower_call", record_sizes)
    clear_programs()
    return sizes


def assert_grads_are_reduced(allocated_sizes, call):
    sizes = [allocated_sizes[name] for name in ("dpre_operand0", "doperand0", "doperand1")]
    assert max(sizes) < call.x.size


def verify_exact_allocations(array_library, allocated_sizes, call):
    """Check the gradients of `call`, and that the kernels write each at its operand's size."""
    verify_backward(array_library, call)
    for prefix, ops in (("dpre_operand", call.pre_ops), ("doperand", call.post_ops)):
        for index, op in enumerate(ops):
            if op.name != "rope":
                assert allocated_sizes[f"{prefix}{index}"] == op.operand.size


@parametrize_cases(
    "shape",
    [(3, 37, 1152), (2, 150, 77), (2, 45, 12), (2, 3, 20_000), mark_exhaustive((2, 2, 300_000))],
)
def test_per_row_gradients_are_reduced_in_kernel(array_library, allocated_sizes, shape):
    call = make_call(LAYER, shape, (*shape[:2], 1))
    verify_backward(array_library, call)
    assert_grads_are_reduced(allocated_sizes, call)


def test_per_row_gradients_do_not_depend_on_alignment(array_library):
    call = make_call(LAYER, (3, 37, 1152), (3, 37, 1))
    expected = verify_backward(array_library, call)
    actual = verify_backward(array_library, replace(call, x=make_misaligned_copy(call.x)))
    assert_same_bits(actual.pre_operands[0], expected.pre_operands[0])


@parametrize_cases(
    ("shape", "operand_shape"),
    [
        ((5, 110, 77), (5, 1, 77)),
        ((110, 9, 77), (9, 77)),
        ((110, 70, 77), (70, 77)),
        ((5, 9, 77), (77,)),
        ((5, 9, 77), (9, 1)),
        ((5, 9, 77), (5, 1, 1)),
        mark_exhaustive((5, 9, 77), (1,)),
        ((12, 9, 3, 77), (3, 77)),
    ],
)
def test_layer_norm_reduces_gradient_along_broadcast_axes(
    array_library, allocated_sizes, shape, operand_shape
):
    call = make_call(LAYER, shape, operand_shape)
    verify_backward(array_library, call)
    assert_grads_are_reduced(allocated_sizes, call)


@parametrize_cases("variant", [GROUP, GROUP_LAST, BATCH, BATCH_LAST])
@parametrize_cases("shape", [(3, 12, 5, 19), (2, 16, 72, 64)])
@parametrize_cases("varying_axes", ["nc", "c", "nhw", "hw", "chw", "nh", "ncw"])
def test_channel_norm_reduces_gradient_along_broadcast_axes(
    array_library, allocated_sizes, variant, shape, varying_axes
):
    operand_shape = [
        size if axis in varying_axes else 1 for axis, size in zip("nchw", shape, strict=True)
    ]
    call = make_call(variant, shape, operand_shape)
    verify_backward(array_library, call)
    assert_grads_are_reduced(allocated_sizes, call)


def test_batch_norm_reduces_post_op_gradients_per_sample(array_library):
    call = make_call(BATCH, (5, 12, 4, 6), (5, 12, 1, 1))
    verify_backward(array_library, replace(call, pre_ops=()))


def test_per_pixel_gradients_are_right_if_dx_overwrites_dy(array_library):
    call = make_call(GROUP, (3, 12, 5, 19), (3, 1, 5, 19))
    dy = make_random_array(call.x.shape, F32, 21)
    expected = verify_backward(array_library, call, dy)
    dy = array_library.upload_array(dy)
    grads = primitives.backward(NormRunner(array_library, call)(full_output=True), dy, out=dy)
    assert_same_bits(download_array(array_library, dy), expected.x)
    assert_same_bits(download_array(array_library, grads.operands[0]), expected.operands[0])


def test_post_op_gradient_needs_no_temporary_if_dx_overwrites_dy(array_library, monkeypatch):
    from primkey.primitives.api import primitive

    call = replace(make_call(LAYER, (2, 9, 80), (9, 80)), pre_ops=())
    dy = make_random_array(call.x.shape, F32, 21)
    expected = verify_backward(array_library, call, dy)
    result = NormRunner(array_library, call)(full_output=True)
    dy = array_library.upload_array(dy)
    monkeypatch.setattr(primitive, "trace_copy", lambda *_: pytest.fail("dx was copied"))
    grads = primitives.backward(result, dy, out=dy)
    assert_same_bits(download_array(array_library, dy), expected.x)
    assert_same_bits(download_array(array_library, grads.operands[0]), expected.operands[0])


@parametrize_cases(
    ("shape", "operand_shape"),
    [
        ((2, 9, 77), (9, 77)),
        ((3, 9, 600), (9, 600)),
        ((5, 9, 77), (5, 1, 77)),  # too few rows for each vector of partial sums
        ((2, 9, 3, 77), (9, 1, 77)),
        ((2, 9, 3, 77), (2, 9, 1, 77)),
        ((2, 9, 3, 77), (2, 1, 3, 77)),
        ((30, 3, 30, 77), (3, 1, 77)),  # several chunks of terms
        mark_exhaustive((2, 3, 2, 3, 2, 3, 2, 3, 24), (3, 1, 3, 1, 3, 1, 3, 24)),
        mark_exhaustive((3, 9, 12), (9, 12)),
        mark_exhaustive((3, 9, 1), (9, 1)),
    ],
)
def test_operand_pass_sums_along_any_leading_axes(
    array_library, allocated_sizes, shape, operand_shape
):
    verify_exact_allocations(array_library, allocated_sizes, make_call(LAYER, shape, operand_shape))


@parametrize_cases("variant", [GROUP, BATCH_LAST])
@parametrize_cases(
    ("shape", "operand_shape"),
    [
        ((3, 12, 5, 19), (3, 12, 5, 1)),
        ((1, 12, 5, 19), (12, 1, 19)),
        ((20, 12, 16, 16), (16, 1)),  # several chunks of terms
        ((2, 300, 3, 300), (2, 1, 3, 1)),
    ],
)
def test_operand_pass_sums_along_some_spatial_axes(
    array_library, allocated_sizes, variant, shape, operand_shape
):
    operand_shape = (1,) * (len(shape) - len(operand_shape)) + operand_shape
    call = make_call(variant, shape, operand_shape)
    verify_exact_allocations(array_library, allocated_sizes, call)


@parametrize_cases("operand_shape", [(1, 24, 5, 20), mark_exhaustive((3, 24, 5, 1))])
def test_operand_pass_serves_a_norm_across_channels(array_library, allocated_sizes, operand_shape):
    call = make_call(LAYER, (3, 24, 5, 20), operand_shape, axes=(1,))
    verify_exact_allocations(array_library, allocated_sizes, call)


def test_operands_of_different_shapes_each_get_their_own_sum(array_library, allocated_sizes):
    shape = (4, 130, 64)
    call = make_call(RMS, shape, (130, 64), BF16, residual=make_random_array(shape, BF16, 8))
    scale = Op("mul", operand=make_random_array((4, 1, 64), BF16, 9))
    call = replace(call, post_ops=(scale, call.post_ops[1]))
    verify_exact_allocations(array_library, allocated_sizes, call)


@pytest.mark.exhaustive
def test_operand_pass_keeps_the_precision_of_float64(array_library, allocated_sizes):
    call = make_call(LAYER, (2, 9, 78), (9, 78), F64)
    shift = Op("add", operand=call.pre_ops[0].operand.round())
    call = replace(call, x=call.x + 1e9, pre_ops=(shift,))
    verify_exact_allocations(array_library, allocated_sizes, call)


@parametrize_cases(("interleaved", "width"), [(False, 64), mark_exhaustive(True, 24)])
def test_operand_pass_differentiates_through_a_rope(
    array_library, allocated_sizes, interleaved, width
):
    call = make_call(RMS, (2, 9, 3, 64), (9, 1, 64))
    cos, sin = (make_random_array((9, 1, width), F32, seed) for seed in (8, 9))
    rope = Op("rope", cos=cos, sin=sin, interleaved=interleaved)
    call = replace(call, post_ops=(call.post_ops[0], rope))
    verify_exact_allocations(array_library, allocated_sizes, call)
