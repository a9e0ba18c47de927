"""Counts the workload of a layer norm launch. Instruction counts are approximate."""

from __future__ import annotations

from primkey.primitives.gpu.params import WARP_SIZE, LayerNormParams
from primkey.primitives.gpu.planning.launch_plan import Launch, LaunchPlan
from primkey.primitives.gpu.planning.traffic import L2_USABLE_FRACTION
from primkey.primitives.gpu.planning.workload import (
    Workload,
    count_reduce_iterations,
    count_resident_blocks,
    count_wave_workload,
)
from primkey.primitives.gpu.resources import COLUMN_UNROLL
from primkey.primitives.keys import HwParams
from primkey.primitives.utils.integer_math import ceil_div


def _estimate_registers_per_thread(plan: LaunchPlan) -> int:
    variant = plan.candidate.variant
    return 128 if plan.layout.kernel.backward and variant.vector * variant.unroll > 2 else 64


def count_workload(plan: LaunchPlan, launch: Launch, hw: HwParams) -> Workload:
    """Return the workload of `launch`, the main launch of `plan`."""
    params = plan.params
    assert isinstance(params, LayerNormParams)
    layout = plan.layout
    variant = plan.candidate.variant
    grad_count = len(layout.kernel.reduced_grads)
    resident_blocks = count_resident_blocks(launch, _estimate_registers_per_thread(plan), hw)
    iterations = min(
        plan.candidate.sample_block,
        ceil_div(params.rows_per_grad_vector, params.rows_per_iteration),
    )
    element_instructions = 8 + (8 + 4 * grad_count) * layout.kernel.backward
    vector_instructions = element_instructions * variant.vector + 16 + 6 * grad_count
    if not variant.aligned:
        vector_instructions *= 3
    row_blocks = launch._replace(block_count=max(launch.block_count - params.weight_grad_blocks, 1))
    work = count_wave_workload(row_blocks, resident_blocks, hw)._replace(
        apply_dram_bytes=plan.traffic.moved_bytes,
        apply_instructions=iterations * (100 + plan.vectors_per_thread * vector_instructions),
        row_iterations=iterations,
        cluster_barriers=iterations * (launch.cluster_size > 1),
    )
    if not params.weight_grad_blocks:
        partial_row_count = launch.block_count // launch.cluster_size
        partial_bytes = partial_row_count * grad_count * params.partial_grads.partial_grad_pitch
        accumulators_per_thread = variant.unroll * variant.vector * grad_count
        return work._replace(
            l2_bytes=partial_bytes,
            grad_workspace_bytes=0 if variant.resident else 2 * iterations * partial_bytes,
            grad_shared_bytes_per_sm=work.blocks_per_sm * params.prefetch_buffer_offset,
            grad_atomic_bytes=partial_bytes * plan.candidate.atomics,
            grad_reduce_levels=params.rows_per_iteration.bit_length() * accumulators_per_thread / 8,
        )

    # Column blocks load x and dy once for the whole batch, and again for per-sample gradients.
    pass_count = 1 + (layout.grad_vector_count > 1)
    item_bytes = layout.get_item_bytes("x")
    column_bytes = 2 * layout.element_count * item_bytes * pass_count
    vectors_per_block = params.column_threads_per_row * params.row_count
    warp_instructions = (
        vectors_per_block * (40 + (4 + 2 * grad_count) * variant.vector)
        + launch.threads_per_block * (100 + 20 * grad_count)
    ) / WARP_SIZE
    column_blocks_per_sm = max(1, params.column_tile_count * pass_count / hw.sm_count)
    wave_count = launch.block_count / (hw.sm_count * resident_blocks)
    stalls = ceil_div(params.row_count, params.column_threads_per_column * COLUMN_UNROLL)
    return work._replace(
        column_bytes=column_bytes,
        column_segments=column_bytes / (params.column_tile_width * item_bytes),
        column_l2_miss_bytes=max(column_bytes - L2_USABLE_FRACTION * hw.l2_bytes, 0),
        column_stalls=stalls,
        column_queued_stalls=stalls * (ceil_div(params.weight_grad_blocks, hw.sm_count) - 1),
        column_warp_instructions_per_sm=warp_instructions * column_blocks_per_sm,
        column_reduce_iterations=count_reduce_iterations(
            launch,
            params.column_tile_width,
            params.column_threads_per_column,
            params.log2_column_reduce_threads,
        ),
        column_extra_waves=wave_count if wave_count > 1 else 0,
    )
