"""Computes the kernel parameters and the launch of a register norm configuration.

A thread group processes one tile. A main tile is a reduction group, or the whole tensor if the
statistics are given. A gradient tile is the elements behind one vector of the weight gradients.
"""

from __future__ import annotations

from sys import intern

from primkey.primitives.gpu.params import (
    PHASE_APPLY,
    PHASE_REDUCE,
    WARP_SIZE,
    RegisterNormParams,
    TileShape,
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
from primkey.primitives.gpu.planning.traffic import Traffic
from primkey.primitives.gpu.resources import REDUCTION_BUFFER_BYTES, REDUCTION_BUFFER_COUNT
from primkey.primitives.keys import GpuVariant, HwParams, Pattern
from primkey.primitives.lowering.arg_table import get_grad_name
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.lowering.operand_grads import split_reduced_grads
from primkey.primitives.trace.symbolic import select_min, select_value
from primkey.primitives.utils.integer_math import ceil_div, next_power_of_two, round_up

MAX_GRAD_VECTORS_PER_THREAD = 128  # bounds the rounding error of a thread's f32 gradient sums
ELEMENT_COUNT_LIMIT = 1 << 30
_TILE_FIELDS = [intern(f"{tile}_{name}") for tile in ("main", "grad") for name in TileShape._fields]


def _count_tile_channels(layout: IndexLayout, variant: GpuVariant) -> int:
    if layout.kernel.given_stats:
        return layout.channel_count
    return variant.vector if variant.lanewise else layout.channels_per_group


def count_tile_vectors(layout: IndexLayout, variant: GpuVariant) -> int:
    """Return the number of vectors in a main tile."""
    sample_count = layout.batch_size if layout.reduces_batch or layout.kernel.given_stats else 1
    element_count = sample_count * layout.spatial_size * _count_tile_channels(layout, variant)
    return element_count // variant.vector


def _count_grad_vectors(layout: IndexLayout, arg_names: list[str]) -> int:
    """Return the most vectors that a gradient of `arg_names` has: 1, or one for each sample."""
    is_per_sample = any(layout.arg_layouts[get_grad_name(name)].strides[0] for name in arg_names)
    return layout.batch_size if is_per_sample else 1


def _make_tile_shape(
    layout: IndexLayout,
    candidate: Candidate,
    *,
    tile_channels: int,
    tiles_per_channel: int,
    vector_count: int,
    thread_group_size: int,
) -> TileShape:
    vector_width = candidate.variant.vector
    if layout.kernel.pattern is Pattern.columns:
        j_extent = layout.spatial_size
        k_extent = tile_channels // vector_width
    else:
        j_extent = tile_channels
        k_extent = layout.spatial_size // vector_width
    tiles_per_sample = layout.channel_count // tile_channels
    return TileShape(
        thread_groups_per_block=candidate.threads // thread_group_size,
        tile_count=tiles_per_channel * tiles_per_sample,
        tile_channels=tile_channels,
        vector_count=vector_count,
        **make_divmod_fields(
            thread_group_size=thread_group_size,
            tiles_per_sample=tiles_per_sample,
            j_extent=j_extent,
            k_extent=k_extent,
        ),
    )


def make_plan(
    layout: IndexLayout, candidate: Candidate, traffic: Traffic, hw: HwParams
) -> LaunchPlan | None:
    """Return the plan of `candidate` for `layout`, or None if the layout is too large.

    A block has `channel_block` thread groups, each of which can hold `spatial_block` elements.
    Or else a thread group is a cluster of `sample_block` blocks.
    """
    if layout.element_count >= ELEMENT_COUNT_LIMIT:
        return None
    kernel = layout.kernel
    variant = candidate.variant
    threads = candidate.threads
    cluster_size = candidate.sample_block
    thread_group_size = threads * cluster_size // candidate.channel_block
    vectors_per_thread = candidate.spatial_block // (thread_group_size * variant.vector)
    independent_samples = 1 if layout.reduces_batch else layout.batch_size
    if variant.hoisted:  # whole rows, and enough of them that a warp's accesses coalesce
        thread_group_size = round_up(threads, layout.channel_count // variant.vector)
    main_tile = _make_tile_shape(
        layout,
        candidate,
        tile_channels=_count_tile_channels(layout, variant),
        tiles_per_channel=independent_samples,
        vector_count=count_tile_vectors(layout, variant),
        thread_group_size=thread_group_size,
    )
    if kernel.given_stats:
        thread_groups = ceil_div(main_tile.vector_count, thread_group_size * vectors_per_thread)
        main_blocks = ceil_div(thread_groups * thread_group_size, threads)
    else:
        main_blocks = ceil_div(main_tile.tile_count, candidate.channel_block) * cluster_size

    # A main tile's sum must be a whole pre-op gradient: that of its sample, or of the batch.
    weight_args, pre_op_args = (
        [name for name in kernel.reduced_grads[part.start : part.stop] if name in kernel.summed]
        for part in split_reduced_grads(kernel)
    )
    if any(_count_grad_vectors(layout, [name]) != independent_samples for name in pre_op_args):
        return None
    grad_vector_count = _count_grad_vectors(layout, weight_args)

    grad_channels = variant.vector if kernel.pattern is Pattern.columns else 1
    grad_vectors_per_sample = layout.spatial_size * grad_channels // variant.vector
    grad_tile_vectors = layout.batch_size * grad_vectors_per_sample
    fits_in_warp = grad_tile_vectors <= WARP_SIZE * (variant.unroll // 2)
    warp_threads = next_power_of_two(select_min(grad_tile_vectors, WARP_SIZE))
    grad_threads = select_value(fits_in_warp, warp_threads, threads)
    grad_tile = _make_tile_shape(
        layout,
        candidate,
        tile_channels=grad_channels,
        # One tile spans the batch, and each per-sample gradient vector has another.
        tiles_per_channel=1 + grad_vector_count * (grad_vector_count > 1),
        vector_count=grad_tile_vectors,
        thread_group_size=grad_threads,
    )
    weight_grad_blocks = 0
    if weight_args:
        if grad_tile_vectors > grad_threads * MAX_GRAD_VECTORS_PER_THREAD:
            return None
        weight_grad_blocks = ceil_div(grad_tile.tile_count, grad_tile.thread_groups_per_block)

    warp_count = threads // WARP_SIZE
    groups_per_sample = layout.channel_count // layout.channels_per_group
    sums_per_warp = max(len(kernel.reduced_grads), 4) * grad_channels
    item_bytes = kernel.arithmetic.bits // 8
    shared_bytes = terms_offset = warp_count * sums_per_warp * item_bytes
    terms_per_channel = log2_channel_reduce_threads = 0
    if pre_op_args:
        block_channels = main_tile.thread_groups_per_block * main_tile.tile_channels
        terms_per_channel = main_tile.vector_count * grad_channels // main_tile.tile_channels
        log2_channel_reduce_threads = compute_log2_reduce_threads(
            threads, block_channels, terms_per_channel
        )
        shared_bytes += len(pre_op_args) * block_channels * (terms_per_channel | 1) * item_bytes
        if not count_blocks_per_sm(threads, shared_bytes, hw):
            return None
    if cluster_size > 1:
        shared_bytes = REDUCTION_BUFFER_COUNT * REDUCTION_BUFFER_BYTES
    block_count = weight_grad_blocks + main_blocks
    if block_count * threads >= INT32_LIMIT or cluster_size > hw.max_cluster_size:
        return None
    params = RegisterNormParams(
        workspace=0,
        phases=0,
        threads_per_block=threads,
        padded_warp_count=next_power_of_two(warp_count),
        vectors_per_thread=vectors_per_thread,
        channel_count=layout.channel_count,
        groups_per_sample=0 if layout.reduces_batch else groups_per_sample,
        group_count=independent_samples * groups_per_sample,
        reduction_size=layout.reduction_size,
        grad_vectors_per_sample=grad_vectors_per_sample,
        weight_grad_blocks=weight_grad_blocks,
        terms_offset=terms_offset,
        cluster_size=cluster_size,
        terms_per_channel=terms_per_channel,
        log2_channel_reduce_threads=log2_channel_reduce_threads,
        **make_divmod_fields(channels_per_group=layout.channels_per_group),
        **dict(zip(_TILE_FIELDS, main_tile + grad_tile, strict=True)),
    )
    launch = Launch(PHASE_REDUCE | PHASE_APPLY, block_count, threads, shared_bytes, cluster_size)
    return LaunchPlan(
        layout,
        candidate,
        params,
        launches=(launch,),
        workspace_bytes=0,
        vectors_per_thread=vectors_per_thread,
        traffic=traffic,
    )
