"""Computes the kernel parameters and launches of a strided norm configuration."""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.gpu import strided_resources
from primkey.primitives.gpu.params import (
    FINALIZE_COLUMNS_PER_THREAD,
    PHASE_APPLY,
    PHASE_REDUCE,
    WARP_SIZE,
    StridedNormParams,
    encode_fast_divmod,
)
from primkey.primitives.gpu.planning.launch_plan import (
    INT32_LIMIT,
    Candidate,
    Launch,
    LaunchPlan,
    make_divmod_fields,
)
from primkey.primitives.gpu.planning.occupancy import count_blocks_per_sm
from primkey.primitives.gpu.planning.traffic import Traffic
from primkey.primitives.gpu.planning.vectorization import MAX_ACCESS_BYTES
from primkey.primitives.gpu.planning.weight_grads import plan_partial_grads
from primkey.primitives.gpu.resources import COLUMN_PADDING
from primkey.primitives.keys import GpuVariant, HwParams, NormKernel
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.symbolic import select_min, select_value
from primkey.primitives.utils.integer_math import ceil_div, round_up

MAX_THREADS = 512


class SharedLayout(NamedTuple):
    """The regions of shared memory that follow the table. The pitch is in elements."""

    partials_offset: int
    partials_pitch: int
    staging_offset: int
    total_bytes: int


def count_thread_positions(kernel: NormKernel, variant: GpuVariant) -> int:
    """Count the positions that one thread has in a tile."""
    return variant.vector * strided_resources.count_position_vectors(kernel, variant)


def _count_iterations(layout: IndexLayout, variant: GpuVariant) -> int:
    return ceil_div(layout.channel_count, variant.unroll * variant.row_threads)


def compute_sample_bytes(layout: IndexLayout) -> int:
    """Return the bytes of one sample of x."""
    return layout.channel_count * layout.spatial_size * layout.get_item_bytes("x")


def compute_shared_layout(layout: IndexLayout, variant: GpuVariant, threads: int) -> SharedLayout:
    """Lay out the shared memory of a block of `threads`."""
    kernel = layout.kernel
    item_bytes = kernel.arithmetic.bits // 8
    positions = threads // variant.row_threads * count_thread_positions(kernel, variant)
    partials_offset = strided_resources.count_table_rows(kernel) * positions * item_bytes
    # With this padding, the threads that combine a group read from different banks.
    padding = WARP_SIZE // strided_resources.count_combine_threads(variant) % WARP_SIZE
    pitch = positions + round_up(padding, COLUMN_PADDING)
    partial_rows = strided_resources.count_partial_rows(kernel) * variant.row_threads
    staging_offset = round_up(partials_offset + partial_rows * pitch * item_bytes, MAX_ACCESS_BYTES)
    batch_bytes = strided_resources.compute_batch_bytes(kernel, variant)
    staged_bytes = _count_iterations(layout, variant) * threads * batch_bytes
    if variant.ragged:  # the last vector extends beyond the sample
        staged_bytes = len(variant.staged) * compute_sample_bytes(layout) + 2 * MAX_ACCESS_BYTES
    return SharedLayout(partials_offset, pitch, staging_offset, staging_offset + staged_bytes)


def split_segments(layout: IndexLayout) -> tuple[int, int]:
    """Return the number of *segments*, which no block spans, and the positions in each.

    All samples form one segment, so that small images fill a tile, unless a gradient is per sample
    or 31 bits cannot index the positions.
    """
    is_large = layout.batch_size * layout.spatial_size >= INT32_LIMIT
    segment_count = select_value(is_large, layout.batch_size, layout.grad_vector_count)
    return segment_count, layout.batch_size // segment_count * layout.spatial_size


def make_plan(
    layout: IndexLayout, candidate: Candidate, traffic: Traffic, hw: HwParams
) -> LaunchPlan | None:
    """Return the plan of `candidate` for `layout`, or None if it exceeds a limit.

    A block takes `sample_block` tiles in turn, each with all channels of `spatial_block` positions.
    If `column_block` is not 0, extra blocks each sum the weight gradients of that many channels.
    """
    kernel = layout.kernel
    variant = candidate.variant
    threads = candidate.threads
    shared = compute_shared_layout(layout, variant, threads)
    segment_count, segment_positions = split_segments(layout)
    blocks_per_segment = ceil_div(
        segment_positions, candidate.sample_block * candidate.spatial_block
    )
    block_count = segment_count * blocks_per_segment
    grad_blocks = candidate.column_block and ceil_div(layout.channel_count, candidate.column_block)
    if (
        not count_blocks_per_sm(threads, shared.total_bytes, hw)
        or block_count >= INT32_LIMIT
        or layout.channel_count >= INT32_LIMIT
    ):
        return None
    grad_columns = round_up(layout.channel_count, FINALIZE_COLUMNS_PER_THREAD)
    partial_grads = plan_partial_grads(
        layout,
        candidate,
        column_count=layout.channel_count,
        row_pitch=grad_columns * kernel.arithmetic.bits // 8,
        block_count=block_count,
        is_needed=bool(kernel.summed) and not grad_blocks,
    )
    position_threads = threads // variant.row_threads
    spans_samples = segment_count < layout.batch_size
    sample_divisor = select_min(layout.spatial_size, INT32_LIMIT - 1)
    params = StridedNormParams(
        workspace=0,
        phases=0,
        channel_count=layout.channel_count,
        batch_count=layout.channel_count // variant.unroll,
        spatial_size=layout.spatial_size,
        spatial_size_divmod=encode_fast_divmod(sample_divisor) * spans_samples,
        segment_positions=segment_positions,
        tile_positions=position_threads * count_thread_positions(kernel, variant),
        tile_stride=candidate.spatial_block,
        sample_bytes=compute_sample_bytes(layout) if variant.ragged else 0,
        weight_grad_blocks=grad_blocks,
        threads_per_block=threads,
        position_threads=position_threads,
        log2_position_threads=position_threads.bit_length() - 1,
        partials_offset=shared.partials_offset,
        partials_pitch=shared.partials_pitch,
        staging_offset=shared.staging_offset,
        partial_grads=partial_grads.params,
        **make_divmod_fields(blocks_per_segment=blocks_per_segment),
    )
    launch = Launch(
        PHASE_REDUCE | PHASE_APPLY, grad_blocks + block_count, threads, shared.total_bytes
    )
    launch = launch._replace(triggers_next_launch=candidate.column_block > 0)
    vectors_per_batch = variant.unroll * strided_resources.count_position_vectors(kernel, variant)
    return LaunchPlan(
        layout,
        candidate,
        params,
        launches=(launch, *partial_grads.finalize_launches),
        workspace_bytes=partial_grads.workspace_bytes,
        vectors_per_thread=_count_iterations(layout, variant) * vectors_per_batch,
        traffic=traffic,
    )
