"""The specialized paths of GPU group and batch norm are selected, and match the reference."""

import numpy as np
import pytest
from norm_helpers import (
    BATCH,
    BATCH_LAST,
    BF16,
    F32,
    F64,
    GROUP,
    GROUP_LAST,
    RELU,
    S8,
    SILU,
    add_random_stats,
    make_random_array,
    parametrize_cases,
    parametrize_libraries,
    replace,
    verify_backward,
    verify_forward,
)

from primkey.primitives import GpuSync
from primkey.primitives.gpu.pipeline_buffers import find_saved_grad
from primkey.primitives.gpu.planning import candidates
from primkey.primitives.gpu.runtime import driver
from primkey.primitives.reference import Op
from primkey.primitives.trace.program_table import clear_programs
from primkey.serial import replace as replace_record

pytestmark = parametrize_libraries("torch-cuda")


@pytest.fixture
def loaded_plans(monkeypatch):
    """The plans that calls have loaded. The last one of a call is the one that it launched."""
    from primkey.primitives.gpu.backend import _PlanLoader

    plans, load_plan = [], _PlanLoader.load_plan

    def record_plan(*arguments):
        kernel = load_plan(*arguments)
        plans.append(kernel.candidate)
        return kernel

    monkeypatch.setattr(_PlanLoader, "load_plan", record_plan)
    clear_programs()
    return plans


@pytest.fixture
def channel_kernel_only(monkeypatch):
    """Keep the register norm kernel from winning at the tests' small sizes."""
    monkeypatch.setattr(candidates, "list_competitors", lambda *_: [])
    yield
    clear_programs()


@pytest.fixture
def interleaved_passes_only(monkeypatch, channel_kernel_only):
    """Plan for an L2 cache that the tests' small tensors exceed, and interleave the passes."""
    hw = replace_record(driver.query_hw_params(0), l2_bytes=1 << 20)
    list_candidates = candidates.list_candidates

    def list_interleaved_candidates(*arguments):
        return [each for each in list_candidates(*arguments) if each.sync is GpuSync.interleaved]

    monkeypatch.setattr(driver, "query_hw_params", lambda device: hw)
    monkeypatch.setattr(candidates, "list_candidates", list_interleaved_candidates)


def make_offset_copy(array, offset):
    """Return a copy of `array` with the same strides, `offset` elements past an aligned address."""
    memory = np.empty(array.size + offset, array.dtype).view("u1")
    view = np.ndarray(array.shape, array.dtype, memory, offset * array.itemsize, array.strides)
    view[...] = array
    return view


@parametrize_cases(
    "variant, dtype, width",
    [
        (GROUP, BF16, 64),
        (GROUP, BF16, 67),
        (GROUP_LAST, BF16, 64),
        (GROUP, F32, 64),
        (GROUP, F64, 64),
    ],
)
@pytest.mark.usefixtures("channel_kernel_only")
def test_inputs_at_any_offset_are_loaded_in_vectors(
    array_library, loaded_plans, variant, dtype, width
):
    call = variant.make_call((2, 16, 49, width), dtype, post_ops=(SILU,))
    dy = variant.apply_layout(make_random_array(call.x.shape, dtype, 5))
    for offset in range(1, 16 // dtype.itemsize):
        x = make_offset_copy(call.x, offset)
        verify_backward(array_library, replace(call, x=x), make_offset_copy(dy, offset - 1))
    assert loaded_plans[-1].candidate.variant.realigned


@pytest.mark.usefixtures("channel_kernel_only")
def test_8_bit_input_at_any_offset_is_loaded_in_vectors(array_library, loaded_plans):
    call = GROUP_LAST.make_call((2, 16, 49, 64), S8)
    for offset in range(1, 8):
        verify_forward(array_library, replace(call, x=make_offset_copy(call.x, offset), dtype=F32))
    assert loaded_plans[-1].candidate.variant.realigned


@pytest.mark.usefixtures("channel_kernel_only")
def test_channel_slice_with_an_odd_pitch_is_loaded_in_vectors(array_library, loaded_plans):
    x = GROUP_LAST.apply_layout(make_random_array((2, 19, 49, 64), BF16))[:, :16]
    verify_backward(array_library, GROUP_LAST.make_call(x=x, post_ops=(SILU,)))
    assert loaded_plans[-1].candidate.variant.realigned


@parametrize_cases("variant", [BATCH, BATCH_LAST])
@parametrize_cases(
    "dtype, activation, is_saved", [(BF16, RELU, True), (F32, SILU, True), (BF16, SILU, False)]
)
@pytest.mark.usefixtures("channel_kernel_only")
def test_apply_pass_reads_the_addends_gradient_unless_that_is_rounded(
    array_library, loaded_plans, variant, dtype, activation, is_saved
):
    addend = variant.apply_layout(make_random_array((9, 16, 56, 56), dtype, 5))
    post_ops = Op("add", operand=addend), activation
    verify_backward(array_library, variant.make_call(addend.shape, dtype, post_ops=post_ops))
    plan = loaded_plans[-1]
    assert bool(find_saved_grad(plan.layout.kernel, plan.candidate.variant)) == is_saved


@pytest.mark.usefixtures("interleaved_passes_only")
@parametrize_cases("shape", [(3, 12, 136, 136), (2, 8, 131, 151), (100, 16, 64, 64)])
def test_interleaved_passes_of_group_norm_match_reference(array_library, loaded_plans, shape):
    verify_backward(array_library, GROUP.make_call(shape, BF16, post_ops=(SILU,)))
    assert {plan.candidate.sync for plan in loaded_plans} == {GpuSync.interleaved}


@pytest.mark.usefixtures("interleaved_passes_only")
def test_interleaved_apply_blocks_wait_for_the_addends_gradient(array_library, loaded_plans):
    addend = make_random_array((23, 16, 56, 56), BF16, 5)
    post_ops = Op("add", operand=addend), RELU
    verify_backward(array_library, BATCH.make_call(addend.shape, BF16, post_ops=post_ops))
    assert {plan.candidate.sync for plan in loaded_plans} == {GpuSync.interleaved}


@parametrize_cases("variant", [BATCH, BATCH_LAST])
@parametrize_cases("shape", [(1, 8, 3, 3), (37, 24, 7, 7), (70, 520, 14, 14)])
def test_inference_computes_coefficients_once_per_thread(
    array_library, loaded_plans, variant, shape
):
    verify_forward(array_library, add_random_stats(variant.make_call(shape, BF16)))
    kernel_variant = loaded_plans[-1].candidate.variant
    assert kernel_variant.is_register_norm and kernel_variant.hoisted


@parametrize_cases("variant", [GROUP, GROUP_LAST, BATCH, BATCH_LAST])
@parametrize_cases("shape", [(1, 16, 2, 4), (3, 80, 8, 8), (70, 16, 2, 2)])
def test_small_backward_pass_sums_pre_op_gradients_in_one_launch(
    array_library, loaded_plans, variant, shape
):
    operand_shape = (shape[0] if variant.kind == "group" else 1, shape[1], 1, 1)
    pre_ops = tuple(
        Op(name, operand=make_random_array(operand_shape, F32, seed))
        for seed, name in enumerate(("mul", "add"), start=5)
    )
    verify_backward(array_library, variant.make_call(shape, pre_ops=pre_ops))
    assert len(loaded_plans[-1].launches) == 1


@parametrize_cases("variant", [GROUP, GROUP_LAST])
@parametrize_cases("first_element", [0.5, 1000])
def test_a_cluster_holds_a_reduction_group_in_registers(
    array_library, loaded_plans, variant, first_element
):
    """An outlier as the first shift makes the blocks sum a second time."""
    call = variant.make_call((2, 160, 28, 30), BF16, post_ops=(SILU,))
    call.x[0, 0, 0, 0] = first_element
    verify_forward(array_library, call)
    candidate = loaded_plans[-1].candidate
    assert candidate.variant.is_register_norm
    assert candidate.sync is GpuSync.cluster or not candidate.variant.hopper
