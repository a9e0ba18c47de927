"""Enumerates the variants and launch configurations of the channel norm kernel."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd, lcm

from primkey.primitives.gpu.params import SECTOR_BYTES
from primkey.primitives.gpu.planning.launch_plan import INT32_LIMIT, Candidate
from primkey.primitives.gpu.planning.occupancy import (
    MIN_THREADS_PER_SM,
    RESERVED_SHARED_BYTES,
    count_usable_sms,
    has_sm90_features,
)
from primkey.primitives.gpu.planning.traffic import compute_traffic, select_staged_args
from primkey.primitives.gpu.planning.vectorization import (
    Declined,
    LayoutVariant,
    check_peeling_support,
    check_vector_support,
    compute_fold_factor,
    get_max_vector_width,
)
from primkey.primitives.gpu.planning.weight_grads import allows_atomics
from primkey.primitives.keys import GpuSync, GpuVariant, HwParams, Pattern
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.symbolic import select_max, select_min
from primkey.primitives.utils.integer_math import ceil_div, compute_balanced_tile_size, round_up
from primkey.serial import replace

from .planner import MAX_VECTORS_PER_THREAD, has_reduce_pass

MAX_TILE_CHANNELS = 512
# Interleaved passes need small tiles, so that the blocks in flight cover a fraction of L2.
INTERLEAVED_THREADS = 128
INTERLEAVED_TILE_VECTORS = 16 * INTERLEAVED_THREADS
# The bytes of x in a reduction group, as fractions of L2. A cluster holds a smaller one as well.
MIN_INTERLEAVED_L2_FRACTION, MAX_INTERLEAVED_L2_FRACTION = 1 / 64, 1 / 3


def list_variants(layout: IndexLayout, hw: HwParams) -> list[LayoutVariant]:
    """Return the variants for `layout`, fastest first. The last accepts any array."""
    max_width = get_max_vector_width(layout)
    hoisted = layout.list_channel_pre_operands()

    def make_variant(view: IndexLayout, width: int, peeled: bool = False) -> LayoutVariant:
        staged = select_staged_args(view)
        hopper = has_sm90_features(hw)
        return LayoutVariant(
            view, GpuVariant(width, 1, staged, hopper=hopper, ragged=peeled, hoisted=hoisted)
        )

    is_channels_first = layout.kernel.pattern is Pattern.rows
    narrow_width = min(max_width, 4) if is_channels_first else gcd(max_width, layout.channel_count)
    widths = dict.fromkeys((max_width, narrow_width))
    variants = [make_variant(layout, width) for width in widths if width > 1]
    # Only short segments fit a block as channels-last, and peeling those would be slow.
    if channels_last := layout.to_channels_last(hoisted):
        variants.append(make_variant(channels_last, max_width))
    if is_channels_first:
        variants.append(make_variant(layout, max_width, peeled=True))
    # Misaligned inputs get only the widths that cover every size, since each is another kernel.
    realigned_width = max_width if is_channels_first else narrow_width
    realigned = [
        LayoutVariant(view, replace(variant, realigned=True))
        for view, variant in variants
        if view is layout
        and variant.vector == realigned_width
        and all(variant.vector * layout.get_item_bytes(name) >= 4 for name in variant.staged)
    ]
    return [*variants, *realigned, make_variant(layout, 1)]


def check_support(layout: IndexLayout, variant: GpuVariant) -> IndexLayout | Declined:
    """Return `layout` in the vectors of `variant`, or the reason why that is impossible."""
    # A tile holds whole segments in whole vectors. Ranking would specialize `segment_size`.
    segment_size = layout.channels_per_weight
    if segment_size * compute_fold_factor(segment_size, variant.vector) > MAX_TILE_CHANNELS:
        return Declined(
            f"segments of {segment_size} contiguous elements, joined into whole vectors, exceed a "
            f"tile of {MAX_TILE_CHANNELS}"
        )
    if variant.ragged:
        return check_peeling_support(layout, variant)
    return check_vector_support(layout, variant)


def _list_balanced_tiles(channel_count: int, step: int, limit: int) -> list[int]:
    """Return multiples of `step` up to `limit` that split `channel_count` about evenly."""
    sizes = {compute_balanced_tile_size(channel_count, step << shift, step) for shift in range(10)}
    return sorted(size for size in sizes if size <= limit)


def _list_channels_last_tiles(layout: IndexLayout, vector_width: int, threads: int) -> list[int]:
    """Return candidates for the channels per block: whole groups, or part of a large group."""
    limit = min(MAX_TILE_CHANNELS, threads * vector_width)
    if layout.fold_factor > 1:
        return [layout.channel_count] if layout.inner_size <= limit else []
    group_size = layout.channels_per_group
    sizes = _list_balanced_tiles(layout.channel_count, lcm(group_size, vector_width), limit)
    item_bytes = layout.get_item_bytes("x")
    sizes = [size for size in sizes if size * item_bytes >= SECTOR_BYTES] or sizes[-1:]
    if group_size > limit and group_size % vector_width == 0:
        sizes.append(compute_balanced_tile_size(group_size, min(limit, 128), vector_width))
    return sizes


def _list_channels_first_tiles(layout: IndexLayout, vector_width: int, threads: int) -> list[int]:
    """Return candidates for the channels per block: whole groups, or part of a large group."""
    group_size = layout.channels_per_group
    is_large_group = group_size > threads // 16
    sizes = _list_balanced_tiles(layout.channel_count, group_size, threads)
    # A channel needs enough threads to load whole sectors, but not many more than it has vectors.
    vectors_per_channel = layout.reduction_size // group_size // vector_width
    min_threads = min(8, vectors_per_channel // 4)
    fallback = [] if is_large_group else sizes[:1]
    sizes = [size for size in sizes if threads // size >= min_threads] or fallback
    sizes = [size for size in sizes if threads // size < 2 * vectors_per_channel] or sizes[-1:]
    if is_large_group:
        sizes += [
            compute_balanced_tile_size(group_size, threads // threads_per_channel)
            for threads_per_channel in (16, 8, 4)
        ]
    return sizes


def _split_batch_spatial(
    layout: IndexLayout, vector_width: int, tile_count: int
) -> tuple[int, int]:
    """Return (tile_spatial, tile_batch) that split a channel into at most about `tile_count`."""
    sample_count = layout.batch_size if layout.reduces_batch else 1
    is_channels_last = layout.kernel.pattern is Pattern.columns
    if (
        not is_channels_last
        and tile_count < sample_count
        and layout.grad_vector_count == 1  # else each sample needs its own partial gradients
        # The kernel's division by vectors_per_sample is exact only below this bound.
        and sample_count * layout.spatial_size**2 < vector_width**2 * INT32_LIMIT
    ):
        return layout.spatial_size, ceil_div(sample_count, tile_count)
    tile_spatial = ceil_div(layout.spatial_size, select_max(tile_count // sample_count, 1))
    alignment = 1 if is_channels_last else 4 * vector_width
    return select_min(layout.spatial_size, round_up(tile_spatial, alignment)), 1


def _list_block_groups(
    layout: IndexLayout, variant: GpuVariant, threads: int, tile_channels: int, hw: HwParams
) -> list[tuple[GpuSync, int]]:
    """Return candidates for how a work item's blocks synchronize, and for their maximum number."""
    reduces = has_reduce_pass(layout)
    blocks_per_sm = MIN_THREADS_PER_SM // threads
    wave_size = hw.sm_count * blocks_per_sm
    channel_tile_count = ceil_div(layout.channels_per_group, tile_channels)
    work_item_count = (1 if layout.reduces_batch else layout.batch_size) * ceil_div(
        layout.channel_count, max(tile_channels, layout.channels_per_group)
    )
    min_group_size = channel_tile_count * ceil_div(
        layout.element_count // (work_item_count * channel_tile_count),
        threads * variant.vector * MAX_VECTORS_PER_THREAD // 4,
    )
    grid_sizes = [wave_size] if reduces else [wave_size, 4 * wave_size]
    if reduces and variant.hopper:
        # With few blocks, those of the reduce and apply launches are co-resident.
        grid_sizes += [wave_size // 2, hw.sm_count, 2 * wave_size]
    block_groups = [
        (GpuSync.launch, max(grid_size // work_item_count, min_group_size))
        for grid_size in grid_sizes
    ]
    if reduces:
        block_groups.append((GpuSync.block, 1))
    if reduces and variant.hopper:
        sm_count = count_usable_sms(hw, hw.max_cluster_size)
        sizes = {2, 4, 8, sm_count // work_item_count, sm_count * blocks_per_sm // work_item_count}
        block_groups += [
            (GpuSync.cluster, size) for size in sorted(sizes) if 1 < size <= hw.max_cluster_size
        ]
    return block_groups


def _should_try_interleaving(layout: IndexLayout, hw: HwParams) -> bool:
    """Return whether L2 holds a few reduction groups of `layout`, but not all its traffic.

    Channels-last groups share cache lines, and measured no faster when interleaved.
    """
    l2_fraction = layout.reduction_size * layout.get_item_bytes("x") / hw.l2_bytes
    return (
        layout.kernel.pattern is Pattern.rows
        and has_reduce_pass(layout)
        and compute_traffic(layout).moved_bytes > hw.l2_bytes
        and MIN_INTERLEAVED_L2_FRACTION <= l2_fraction <= MAX_INTERLEAVED_L2_FRACTION
    )


def _count_interleaved_tiles(layout: IndexLayout, vector_width: int) -> int:
    """Return the number of tiles of up to `INTERLEAVED_TILE_VECTORS` in one channel of a group."""
    sample_count = layout.batch_size if layout.reduces_batch else 1
    vectors_per_sample = layout.spatial_size // vector_width
    samples_per_tile = select_max(INTERLEAVED_TILE_VECTORS // vectors_per_sample, 1)
    tiles_per_sample = ceil_div(vectors_per_sample, INTERLEAVED_TILE_VECTORS)
    return ceil_div(sample_count, samples_per_tile) * tiles_per_sample


def rescale_candidate(layout: IndexLayout, candidate: Candidate, hw: HwParams) -> Candidate | None:
    """Return `candidate` with the tiles that split a work item among `block_limit` blocks.

    Return None if that takes more blocks than its `sync` can synchronize.
    """
    variant = candidate.variant
    threads = candidate.threads
    tile_channels = candidate.channel_block
    block_limit = candidate.block_limit
    sync = candidate.sync
    reduces = has_reduce_pass(layout)
    channel_tile_count = ceil_div(layout.channels_per_group, tile_channels)
    if sync is GpuSync.interleaved:
        tile_count = _count_interleaved_tiles(layout, variant.vector)
    else:
        tile_count = select_max(block_limit // channel_tile_count, 1)
    tile_spatial, tile_batch = _split_batch_spatial(layout, variant.vector, tile_count)
    batch_tile_count = ceil_div(layout.batch_size, tile_batch) if layout.reduces_batch else 1
    spatial_tile_count = ceil_div(layout.spatial_size, tile_spatial)
    block_group_size = spatial_tile_count * batch_tile_count * channel_tile_count
    if not reduces or block_group_size <= 1:
        sync = GpuSync.block
    elif sync is GpuSync.block or (sync is GpuSync.cluster and block_group_size > block_limit):
        return None
    # Only a single launch can keep x in shared memory between the passes.
    shared_bytes = 0
    if reduces and sync in (GpuSync.block, GpuSync.cluster):
        blocks_per_sm = MIN_THREADS_PER_SM // threads
        shared_bytes = hw.shared_bytes_per_sm // blocks_per_sm - RESERVED_SHARED_BYTES
    return Candidate(
        variant,
        threads,
        tile_channels,
        tile_spatial,
        tile_batch,
        sync,
        shared_bytes,
        atomics=candidate.atomics,
        block_limit=block_limit,
    )


def iterate_candidates(
    layout: IndexLayout, variant: GpuVariant, hw: HwParams
) -> Iterator[Candidate]:
    """Yield the candidates of `variant`, possibly with duplicates."""
    is_channels_last = layout.kernel.pattern is Pattern.columns
    list_tiles = _list_channels_last_tiles if is_channels_last else _list_channels_first_tiles
    if _should_try_interleaving(layout, hw):
        unsized = Candidate(variant, INTERLEAVED_THREADS, 1, 0, 0, GpuSync.interleaved)
        yield from filter(None, [rescale_candidate(layout, unsized, hw)])
    for threads in (128, 256, 512):
        for tile_channels in list_tiles(layout, variant.vector, threads):
            for sync, limit in _list_block_groups(layout, variant, threads, tile_channels, hw):
                unsized = Candidate(variant, threads, tile_channels, 0, 0, sync, block_limit=limit)
                if candidate := rescale_candidate(layout, unsized, hw):
                    yield candidate
                    if allows_atomics(layout):
                        yield candidate._replace(atomics=True)
