"""Computes the kernel parameters and launches of a layer norm configuration."""

from __future__ import annotations

from primkey.primitives.gpu.params import (
    FINALIZE_COLUMNS_PER_THREAD,
    PHASE_APPLY,
    PHASE_REDUCE,
    LayerNormParams,
)
from primkey.primitives.gpu.planning.launch_plan import (
    INT32_LIMIT,
    Candidate,
    Launch,
    LaunchPlan,
    compute_log2_reduce_threads,
    make_divmod_fields,
)
from primkey.primitives.gpu.planning.occupancy import count_blocks_per_sm
from primkey.primitives.gpu.planning.traffic import Traffic, compute_staged_bytes
from primkey.primitives.gpu.planning.weight_grads import plan_partial_grads
from primkey.primitives.gpu.resources import (
    COLUMN_PADDING,
    REDUCTION_BUFFER_BYTES,
    REDUCTION_BUFFER_COUNT,
)
from primkey.primitives.keys import HwParams
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.symbolic import select_max, select_min
from primkey.primitives.utils.integer_math import ceil_div, round_up

from .overlap import plan_overlap

MAX_ROWS_PER_THREAD = 256  # bounds the rounding error of the f32 sums down a column


def make_plan(
    layout: IndexLayout, candidate: Candidate, traffic: Traffic, hw: HwParams
) -> LaunchPlan | None:
    """Return the plan of `candidate` for `layout`, or None if it exceeds a limit.

    A block runs `sample_block` iterations over `channel_block` rows each, and holds `spatial_block`
    elements of a row at once. If `column_block` is not 0, additional blocks reduce the weight
    gradients, each over that many columns.
    """
    kernel = layout.kernel
    variant = candidate.variant
    threads = candidate.threads
    grad_count = len(kernel.reduced_grads)
    accumulator_bytes = kernel.arithmetic.bits // 8
    grad_vector_count = layout.grad_vector_count

    row_count = layout.batch_size * layout.channel_count
    rows_per_iteration = candidate.channel_block
    rows_per_block = rows_per_iteration * candidate.sample_block
    rows_per_grad_vector = row_count // grad_vector_count
    blocks_per_grad_vector = ceil_div(rows_per_grad_vector, rows_per_block)
    row_tile_count = grad_vector_count * blocks_per_grad_vector

    # Shared memory holds the reduction buffers, the gradient accumulators and the prefetched rows.
    padded_columns = round_up(layout.spatial_size, candidate.spatial_block)
    grad_pitch = round_up(padded_columns, FINALIZE_COLUMNS_PER_THREAD) * accumulator_bytes
    prefetch_buffer_offset = (
        REDUCTION_BUFFER_COUNT * REDUCTION_BUFFER_BYTES
        + variant.resident * grad_count * rows_per_iteration * grad_pitch // variant.cluster
    )
    shared_bytes = prefetch_buffer_offset
    if variant.buffered:
        vector_bytes = compute_staged_bytes(layout, variant, variant.staged)
        shared_bytes += threads * variant.unroll * vector_bytes

    column_tile_width = candidate.column_block
    column_tile_count = round_up(
        ceil_div(layout.spatial_size, column_tile_width or 1), variant.cluster
    )
    column_threads_per_row = max(column_tile_width // variant.vector, 1)
    threads_per_column = threads // column_threads_per_row
    weight_grad_blocks = 0
    if column_tile_width:
        threads_per_column = select_min(threads_per_column, row_count)
        if not threads_per_column or row_count > threads_per_column * MAX_ROWS_PER_THREAD:
            return None
        # Each column tile is reduced over all rows, and again for each per-sample gradient vector.
        weight_grad_blocks = column_tile_count * (1 + grad_vector_count * (grad_vector_count > 1))
        column_pitch = (column_tile_width + COLUMN_PADDING) * accumulator_bytes
        shared_bytes = select_max(shared_bytes, grad_count * threads_per_column * column_pitch)

    block_count = weight_grad_blocks + row_tile_count * variant.cluster
    if (
        not count_blocks_per_sm(threads, shared_bytes, hw)
        or block_count >= INT32_LIMIT
        or (row_count >= INT32_LIMIT and layout.batch_size > 1)
    ):
        return None
    partial_grads = plan_partial_grads(
        layout,
        candidate,
        column_count=layout.spatial_size,
        row_pitch=grad_pitch,
        block_count=row_tile_count,
        is_needed=bool(kernel.summed) and not column_tile_width,
    )
    overlap = plan_overlap(layout, candidate, traffic, block_count, hw)
    params = LayerNormParams(
        workspace=0,
        phases=0,
        row_count=row_count,
        rows_per_iteration=rows_per_iteration,
        rows_per_grad_vector=rows_per_grad_vector,
        rows_per_block=rows_per_block,
        threads_per_block=threads,
        prefetch_blocks=overlap.prefetch_blocks,
        prefetch_distance=overlap.prefetch_distance,
        prefetch_buffer_offset=prefetch_buffer_offset,
        weight_grad_blocks=weight_grad_blocks,
        column_tile_width=column_tile_width,
        column_threads_per_column=threads_per_column,
        log2_column_reduce_threads=compute_log2_reduce_threads(
            threads, column_tile_width or 1, threads_per_column
        ),
        partial_grads=partial_grads.params,
        **make_divmod_fields(
            rows_per_sample=layout.channel_count,
            blocks_per_grad_vector=blocks_per_grad_vector,
            column_tile_count=column_tile_count,
            column_threads_per_row=column_threads_per_row,
        ),
    )
    launch = Launch(
        PHASE_REDUCE | PHASE_APPLY,
        block_count,
        threads,
        shared_bytes,
        variant.cluster,
        overlap.triggers_next_launch,
    )
    return LaunchPlan(
        layout,
        candidate,
        params,
        launches=(*partial_grads.clear_launches, launch, *partial_grads.finalize_launches),
        workspace_bytes=partial_grads.workspace_bytes,
        vectors_per_thread=ceil_div(layout.spatial_size, candidate.spatial_block) * variant.unroll,
        traffic=traffic,
    )
