"""Chooses the sizes of work items and tiles. `params.py` defines those terms."""

from __future__ import annotations

from itertools import count
from typing import NamedTuple

from primkey.primitives.keys import Access, Pattern
from primkey.primitives.lowering.arg_table import ArgSpec, ShapeClass, Stage, get_arg_spec
from primkey.primitives.lowering.layout import AFFINE_ARGS, FULL_SIZE_ARGS, IndexLayout
from primkey.primitives.trace.symbolic import select_max, select_min, select_value
from primkey.primitives.utils.integer_math import ceil_div, compute_balanced_tile_size, round_up

from .host import get_cache_sizes
from .params import CACHE_LINE_BYTES
from .traits import count_packed_rows

KIB = 1024
TASK_BYTES = 32 * KIB
WORK_ITEM_BYTES = 32 * KIB
BATCH_NORM_WORK_ITEM_BYTES = 256 * KIB  # its part of each sample should span several pages
LAYER_BACKWARD_TILE_BYTES = 6 * KIB  # the rows that stay cached between the two passes
PREFETCH_BYTES = 8 * KIB  # the prefetch distance for data that is not cached
MAX_WORK_ITEM_GROUPS = 256  # bounds the tables in its scratch memory
MIN_CHUNK_ROWS = 48  # with fewer, combining the chunks' sums costs more than 2%
MAX_SEGMENT_VECTORS = 256  # the most that are summed in f32 before combining in f64
MAX_ACCUMULATED_ROWS = 128  # the same for weight gradients, in rows or packs of short rows


class PrefetchOffsets(NamedTuple):
    """The index of the element to prefetch, relative to the one that is being processed."""

    i: int = 0
    j: int = 0
    k: int = 0


class Tiling(NamedTuple):
    """The fields are those of `KernelParams` and `Schedule`."""

    work_item_channels: int
    tile_channels: int
    tile_spatial: int
    tile_batch: int = 1
    wave_size: int = 0
    apply_prefetch: PrefetchOffsets | None = None  # None selects the default


def compute_pitch(row_bytes: int) -> int:
    """Round up to an odd number of cache lines, so that rows map to different cache sets."""
    return round_up(row_bytes, CACHE_LINE_BYTES) | CACHE_LINE_BYTES


def can_pack_rows(layout: IndexLayout) -> bool:
    """Return whether each argument's rows are adjacent, or an input's are all the same row."""
    for arg_name, (_, access, (_, row_stride)) in layout.arg_layouts.items():
        if access in (Access.contiguous, Access.broadcast) and arg_name not in AFFINE_ARGS:
            row_length = layout.spatial_size if access is Access.contiguous else 1
            is_dense = row_stride == row_length * layout.get_item_bytes(arg_name)
            if not is_dense and (row_stride or arg_name in FULL_SIZE_ARGS):
                return False
    return True


def count_independent_samples(layout: IndexLayout) -> int:
    """Count the samples that have work items of their own: 1 in batch norm."""
    return 1 if layout.reduces_batch else layout.batch_size


def _count_tile_samples(layout: IndexLayout, max_rows: int) -> int:
    """Count the samples that share a work item of `max_rows`, and so its partial gradients."""
    if not layout.kernel.summed or layout.grad_vector_count > 1:
        return 1
    return select_max(max_rows // layout.channel_count, 1)


def tile_short_rows(layout: IndexLayout, lanes: int, thread_count: int) -> Tiling:
    """Tile short rows. Work items fix the summation order, so `thread_count` has no effect."""
    packed_rows = count_packed_rows(layout.spatial_size, lanes) if can_pack_rows(layout) else 1
    row_count = compute_balanced_tile_size(
        layout.channel_count, packed_rows * MAX_ACCUMULATED_ROWS, packed_rows
    )
    tile_batch = _count_tile_samples(layout, MAX_ACCUMULATED_ROWS)
    return Tiling(row_count, row_count, layout.spatial_size, tile_batch)


def tile_layer_backward(layout: IndexLayout, lanes: int, thread_count: int) -> Tiling:
    """Tile layer norm's backward pass. As in `tile_short_rows`, `thread_count` has no effect."""
    row_bytes = layout.spatial_size * count_reread_bytes(layout)
    max_rows = select_max(4, 128 * KIB // row_bytes, layout.batch_size * layout.channel_count // 32)
    max_rows = select_min(max_rows, MAX_ACCUMULATED_ROWS)
    prefetch_rows = ceil_div(PREFETCH_BYTES, layout.spatial_size * layout.get_item_bytes("x"))
    return Tiling(
        compute_balanced_tile_size(layout.channel_count, max_rows),
        select_min(ceil_div(LAYER_BACKWARD_TILE_BYTES, row_bytes), lanes),
        MAX_SEGMENT_VECTORS * lanes,
        _count_tile_samples(layout, max_rows),
        apply_prefetch=_compute_prefetch_offsets(layout, prefetch_rows, prefetch_rows * row_bytes),
    )


def tile_two_pass(layout: IndexLayout, lanes: int, thread_count: int) -> Tiling:
    """Tile a kernel that has separate reduce and apply phases."""
    kernel = layout.kernel
    if kernel.pattern is Pattern.columns:
        return _tile_channels_last(layout, lanes, thread_count)
    is_inference = layout.reduces_batch and kernel.given_stats and not kernel.backward
    if is_inference and layout.spatial_size <= MAX_SEGMENT_VECTORS * lanes:
        return _tile_batch_norm_inference(layout, thread_count)
    return _tile_channels_first(layout, lanes, thread_count)


def count_pipelined_rows(layout: IndexLayout, thread_count: int) -> int:
    """Count the rows of a pipelined work item, which need not fit in a cache."""
    row_count = layout.batch_size * layout.channel_count
    work_item_count = round_up(
        ceil_div(row_count, MAX_WORK_ITEM_GROUPS),
        select_value(thread_count > 1, 4 * thread_count, 1),
    )
    return compute_balanced_tile_size(layout.channel_count, ceil_div(row_count, work_item_count))


def count_reread_bytes(layout: IndexLayout) -> int:
    """Count the bytes per element that both passes read."""
    return sum(
        layout.get_item_bytes(arg_name)
        for arg_name in layout.list_full_size_args()
        if _is_read_by_reduction(get_arg_spec(arg_name), layout.kernel.backward)
    )


def _is_read_by_reduction(spec: ArgSpec, is_backward: bool) -> bool:
    if is_backward:
        return spec.is_saved or spec.name == "dy"
    return spec.stage is Stage.PRE_OP or (
        spec.stage is Stage.PROLOGUE and spec.shape_class is ShapeClass.FULL and not spec.is_output
    )


def _compute_prefetch_offsets(
    layout: IndexLayout, channel_count: int, size_bytes: int
) -> PrefetchOffsets | None:
    """Skip `channel_count` channels, of `size_bytes` in all. Return None if L2 cannot hold them."""
    if size_bytes > get_cache_sizes().l2_bytes // 3:
        return None
    is_whole_sample = channel_count >= layout.channel_count
    return PrefetchOffsets(
        select_value(is_whole_sample, 1, 0), select_value(is_whole_sample, 0, channel_count)
    )


def _is_balanced(task_count: int, thread_count: int) -> bool:
    return 5 * round_up(task_count, thread_count) <= 6 * task_count


def _choose_wave_size(work_item_count: int, work_item_bytes: int, thread_count: int) -> int:
    """Return how many work items all threads cooperate on, or 0 if each takes whole ones."""
    l2_bytes, llc_bytes = get_cache_sizes()
    fits_cache = work_item_bytes * thread_count <= select_max(
        llc_bytes // 2, l2_bytes * thread_count
    )
    if _is_balanced(work_item_count, thread_count) & fits_cache:
        return 0
    wave_bytes = select_max(llc_bytes // 4, l2_bytes * thread_count // 2)
    return compute_balanced_tile_size(work_item_count, wave_bytes // work_item_bytes)


def _choose_channel_tile_count(chunk_count: int, thread_count: int) -> int:
    """Return the fewest channel tiles that balance the load of `thread_count` threads."""
    return next(
        tile_count
        for tile_count in count(1)
        if _is_balanced(tile_count * chunk_count, thread_count)
    )


def _tile_batch_norm_inference(layout: IndexLayout, thread_count: int) -> Tiling:
    """Tile in memory order: with given statistics, nothing is read twice."""
    channel_count = layout.channel_count
    item_bytes = layout.get_item_bytes("x")
    sample_bytes = channel_count * layout.spatial_size * item_bytes
    tile_batch = compute_balanced_tile_size(layout.batch_size, TASK_BYTES // sample_bytes)
    tile_count = _choose_channel_tile_count(ceil_div(layout.batch_size, tile_batch), thread_count)
    return Tiling(
        work_item_channels=channel_count,
        tile_channels=ceil_div(channel_count, tile_count),
        tile_spatial=layout.spatial_size,
        tile_batch=tile_batch,
        wave_size=select_min(thread_count - 1, 1),
        apply_prefetch=PrefetchOffsets(k=PREFETCH_BYTES // 4 // item_bytes),
    )


def _tile_channels_first(layout: IndexLayout, lanes: int, thread_count: int) -> Tiling:
    """Tile so that a work item stays cached between the passes. Layer norm's rows are channels."""
    max_chunk_size = MAX_SEGMENT_VECTORS * lanes
    if layout.kernel.pattern is Pattern.layer:  # its statistics have four accumulators, not two
        max_chunk_size *= 2
    tile_spatial = select_min(layout.spatial_size, max_chunk_size)
    tile_batch = 1
    if layout.reduces_batch and layout.grad_vector_count == 1:
        tile_batch = select_min(
            layout.batch_size, max_chunk_size // round_up(tile_spatial, 4 * lanes)
        )
    group_count = layout.channel_count // layout.channels_per_group
    element_bytes = count_reread_bytes(layout)
    group_bytes = layout.reduction_size * element_bytes
    sample_count = count_independent_samples(layout)

    target_bytes = BATCH_NORM_WORK_ITEM_BYTES if layout.reduces_batch else WORK_ITEM_BYTES
    max_groups = target_bytes // group_bytes
    if thread_count > 1:
        max_groups = select_min(max_groups, sample_count * group_count // (4 * thread_count))
    work_item_groups = compute_balanced_tile_size(
        group_count,
        select_min(max_groups, MAX_WORK_ITEM_GROUPS),
        select_value(max_groups >= lanes, lanes, 1),
    )
    work_item_channels = work_item_groups * layout.channels_per_group
    work_item_bytes = work_item_groups * group_bytes

    wave_size = 0
    if work_item_bytes >= 2 * TASK_BYTES:
        work_item_count = sample_count * ceil_div(group_count, work_item_groups)
        wave_size = _choose_wave_size(work_item_count, work_item_bytes, thread_count)
    tile_channels = work_item_channels
    prefetch = None
    if wave_size:
        max_channels = TASK_BYTES // (tile_spatial * tile_batch * element_bytes)
        tile_channels = compute_balanced_tile_size(work_item_channels, max_channels)
    else:
        prefetch = _compute_prefetch_offsets(layout, work_item_channels, work_item_bytes)
    return Tiling(work_item_channels, tile_channels, tile_spatial, tile_batch, wave_size, prefetch)


def _tile_channels_last(layout: IndexLayout, lanes: int, thread_count: int) -> Tiling:
    """Give each work item all channels: ranges that would fit a core's cache measured slower."""
    element_bytes = count_reread_bytes(layout)
    channel_count = layout.channel_count
    max_chunk_rows = select_min(
        select_max(256 * KIB // (layout.inner_size * element_bytes), 128), 2048
    )
    tile_count = ceil_div(layout.spatial_size, max_chunk_rows)
    # Threads that split a row use only some sets of their caches. To avoid that, the number of
    # spatial tiles is rounded to one that most thread counts divide.
    rounded_count = select_value(
        tile_count > 8, round_up(tile_count, 16), 2 << select_min(tile_count - 1, 7).bit_length()
    )
    can_round = (tile_count > 2) & (layout.spatial_size >= rounded_count * MIN_CHUNK_ROWS)
    tile_count = select_value(can_round, rounded_count, tile_count)
    tile_spatial = ceil_div(layout.spatial_size, tile_count)

    channel_bytes = layout.reduction_size // layout.channels_per_group * element_bytes
    wave_size = _choose_wave_size(
        count_independent_samples(layout), channel_count * channel_bytes, thread_count
    )
    tile_channels = channel_count
    if wave_size and layout.fold_factor == 1:
        wave_samples = layout.batch_size if layout.reduces_batch else wave_size
        chunk_count = ceil_div(layout.spatial_size, tile_spatial) * wave_samples
        channel_tile_count = _choose_channel_tile_count(chunk_count, thread_count)
        tile_channels = compute_balanced_tile_size(
            channel_count, ceil_div(channel_count, channel_tile_count), 4 * lanes
        )
    return Tiling(channel_count, tile_channels, tile_spatial, wave_size=wave_size)
