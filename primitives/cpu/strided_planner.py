"""Plans the strided kernels, whose work items are ranges of positions and not of channels."""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.codegen.coefficient_table import COEFFICIENT_ROW_COUNT
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.symbolic import select_max, select_min, select_value
from primkey.primitives.utils.integer_math import ceil_div, compute_balanced_tile_size, round_up

from .params import FINALIZE_TILE_COLUMNS, KernelParams, Schedule
from .tiling import KIB, MAX_ACCUMULATED_ROWS, WORK_ITEM_BYTES, compute_pitch, count_reread_bytes

# What stays cached between the passes. Tiles that fit a core's L2 cache have segments so short that
# they measured up to twice as slow.
TILE_BYTES = 2048 * KIB
MIN_SEGMENT_BYTES = 512  # of x in one channel of a tile
# If segments of that size allow it, a problem has this many tiles for each thread. The tiles fix
# the order in which weight gradients are summed, so with those it has a fixed number.
TILES_PER_THREAD = 3
WEIGHT_GRAD_TILES = 16
MAX_TILE_POSITIONS = 1024  # their coefficients and sums must fit the L1 cache
POSITION_STEP = 64  # a multiple of every loop's width, and of the elements in a cache line
BACKWARD_WORK_ITEMS = 256  # each has a row of partial weight gradients
STATISTICS_TOTALS = 3  # the most f64 sums that the statistics of a position need


class StridedTiling(NamedTuple):
    """The fields are those of `KernelParams` and `Schedule`."""

    tile_spatial: int
    spatial_tile_count: int
    tile_batch: int
    work_items_per_sample: int
    work_item_count: int


def tile_positions(layout: IndexLayout, thread_count: int) -> StridedTiling:
    """Choose the tiles and work items. With weight gradients, `thread_count` has no effect."""
    min_tile_count = WEIGHT_GRAD_TILES if layout.kernel.summed else TILES_PER_THREAD * thread_count
    position_bytes = layout.channel_count * count_reread_bytes(layout)
    min_positions = MIN_SEGMENT_BYTES // layout.get_item_bytes("x")
    max_positions = select_min(
        TILE_BYTES // position_bytes,
        layout.batch_size * layout.spatial_size // min_tile_count,
        MAX_TILE_POSITIONS,
    )
    tile_spatial = compute_balanced_tile_size(
        layout.spatial_size, select_max(max_positions, min_positions), POSITION_STEP
    )
    tiles_per_sample = ceil_div(layout.spatial_size, tile_spatial)
    tile_count = ceil_div(WORK_ITEM_BYTES, tile_spatial * position_bytes)
    if layout.kernel.summed:
        balanced_count = layout.batch_size * tiles_per_sample // BACKWARD_WORK_ITEMS
        tile_count = select_min(select_max(tile_count, balanced_count), MAX_ACCUMULATED_ROWS)
    spatial_tile_count = compute_balanced_tile_size(tiles_per_sample, tile_count)
    tile_batch = compute_balanced_tile_size(
        layout.batch_size // layout.grad_vector_count, tile_count // tiles_per_sample
    )
    work_items_per_sample = ceil_div(tiles_per_sample, spatial_tile_count)
    work_item_count = ceil_div(layout.batch_size, tile_batch) * work_items_per_sample
    return StridedTiling(
        tile_spatial, spatial_tile_count, tile_batch, work_items_per_sample, work_item_count
    )


def plan_launch(
    layout: IndexLayout, thread_count: int, use_non_temporal: bool, is_cached: bool
) -> tuple[KernelParams, Schedule]:
    """Return the parameters and schedule. Unless `is_cached`, the next tile is prefetched."""
    kernel = layout.kernel
    tiling = tile_positions(layout, thread_count)
    scalar_bytes = kernel.arithmetic.bits // 8
    padded_positions = round_up(tiling.tile_spatial, POSITION_STEP)
    coefficients_pitch = compute_pitch(padded_positions * scalar_bytes)
    totals_offset = COEFFICIENT_ROW_COUNT * coefficients_pitch
    totals_pitch = compute_pitch(padded_positions * 8)
    total_count = max(STATISTICS_TOTALS, len(kernel.group_summed))
    grad_count = len(kernel.reduced_grads)
    grad_pitch = compute_pitch(layout.channel_count * scalar_bytes)
    sample_stride = layout.arg_layouts["x"].strides[0] // layout.get_item_bytes("x")
    is_whole_sample = tiling.tile_spatial == layout.spatial_size
    tile_stride = select_value(is_whole_sample, sample_stride, tiling.tile_spatial)
    params = KernelParams._make(0 for _ in KernelParams._fields)._replace(
        batch_size=layout.batch_size,
        channel_count=layout.channel_count,
        spatial_size=layout.spatial_size,
        work_items_per_sample=tiling.work_items_per_sample,
        tile_spatial=tiling.tile_spatial,
        spatial_tile_count=tiling.spatial_tile_count,
        tile_batch=tiling.tile_batch,
        apply_prefetch_distance=select_value(is_cached, 0, tile_stride),
        use_non_temporal=use_non_temporal,
        coefficients_pitch=coefficients_pitch,
        combined_sums_offset=totals_offset,
        partials_pitch=totals_pitch,
        partial_grad_rows=tiling.work_item_count,
        partial_grad_pitch=grad_pitch,
        partial_grad_rows_per_sample=tiling.work_items_per_sample,
        grad_vector_count=layout.grad_vector_count,
    )
    grad_tiles = layout.grad_vector_count * ceil_div(layout.channel_count, FINALIZE_TILE_COLUMNS)
    schedule = Schedule(
        work_item_count=tiling.work_item_count,
        scratch_bytes=round_up(totals_offset + total_count * totals_pitch, 128),
        workspace_bytes=round_up(grad_count * tiling.work_item_count * grad_pitch, 128),
        prepare_tasks=int(kernel.has_weight_grads),
        apply_tasks=1,
        finalize_tasks=grad_count * grad_tiles,
    )
    return params, schedule
