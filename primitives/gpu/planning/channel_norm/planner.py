"""Computes the kernel parameters and launches of a channel norm configuration.

A work item is some whole groups of channels of one sample, or of all samples in batch norm. A
block group shares it: each block takes one tile of channels, spatial positions and samples.
"""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from primkey.primitives.gpu.params import (
    FINALIZE_COLUMNS_PER_THREAD,
    FINALIZE_THREADS,
    PHASE_APPLY,
    PHASE_CLEAR_COUNTERS,
    PHASE_REDUCE,
    ChannelNormParams,
)
from primkey.primitives.gpu.pipeline_buffers import (
    compute_pipeline_slot_bytes,
    find_saved_grad,
    split_pipeline_args,
)
from primkey.primitives.gpu.planning.launch_plan import (
    INT32_LIMIT,
    Candidate,
    Launch,
    LaunchPlan,
    compute_log2_reduce_threads,
    make_divmod_fields,
)
from primkey.primitives.gpu.planning.occupancy import MIN_THREADS_PER_SM, count_blocks_per_sm
from primkey.primitives.gpu.planning.traffic import L2_USABLE_FRACTION, Traffic
from primkey.primitives.gpu.planning.weight_grads import plan_partial_grads
from primkey.primitives.gpu.resources import PIPELINE_STAGES, reduces_per_channel
from primkey.primitives.keys import GpuSync, HwParams, Pattern
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.symbolic import select_max, select_min, select_value
from primkey.primitives.utils.integer_math import ceil_div, compute_magic_multiplier, round_up

MAX_VECTORS_PER_THREAD = 4096  # bounds the rounding error of a thread's f32 sums
# The bytes per thread in one stage of the cp.async pipeline of each pass.
REDUCE_STAGE_BYTES = 64
APPLY_STAGE_BYTES = 32
MAX_STAGE_VECTORS = 16  # the most vectors that the forward pass may sum with the same shift
# How far apply blocks trail the last reduce block that they need, so that they rarely wait for it.
INTERLEAVED_LAG_L2_FRACTION = 0.18


class _Pipeline(NamedTuple):
    """A thread's cp.async buffers. A slot holds one vector of each of a buffer's arguments."""

    staged_slots: int  # for the arguments that both passes read
    apply_slots: int  # for those that only the apply pass reads
    reduce_stage_vectors: int
    apply_stage_vectors: int


def has_reduce_pass(layout: IndexLayout) -> bool:
    """Return whether the kernel of `layout` computes statistics or gradient sums."""
    return layout.kernel.backward or not layout.kernel.given_stats


def _plan_pipeline(
    layout: IndexLayout,
    vector_count: int,
    staged_slot_bytes: int,
    apply_slot_bytes: int,
    available_bytes: int,
    saves_grad: bool,
    hw: HwParams,
) -> _Pipeline:
    """Size the buffers for a thread with `vector_count` vectors and `available_bytes`."""
    apply_stage = vector_count
    if apply_slot_bytes:
        apply_stage = select_min(max(APPLY_STAGE_BYTES // apply_slot_bytes, 1), vector_count)
    apply_slots = select_min(vector_count, PIPELINE_STAGES * apply_stage)
    resident_bytes = vector_count * staged_slot_bytes + apply_slots * apply_slot_bytes
    if staged_slot_bytes and resident_bytes <= available_bytes:
        if saves_grad:  # the second buffer serves the reduce pass instead
            return _Pipeline(vector_count, apply_slots, apply_stage, vector_count)
        # Issuing copies stalls a thread, so the compute-heavy backward pass starts after a few.
        min_stage = 1 if layout.kernel.backward else ceil_div(vector_count, PIPELINE_STAGES)
        reduce_stage = select_max(REDUCE_STAGE_BYTES // staged_slot_bytes, min_stage)
        return _Pipeline(
            vector_count, apply_slots, select_min(reduce_stage, MAX_STAGE_VECTORS), apply_stage
        )
    stage_bytes = min(
        REDUCE_STAGE_BYTES,
        hw.shared_bytes_per_sm // (MIN_THREADS_PER_SM * PIPELINE_STAGES * 3 // 2),
    )
    stage = stage_bytes // (staged_slot_bytes + apply_slot_bytes or 1)
    stage = select_min(max(min(stage, MAX_STAGE_VECTORS), 1), vector_count)
    apply_slots = select_min(vector_count, PIPELINE_STAGES * stage)
    remaining_bytes = available_bytes - apply_slots * apply_slot_bytes
    stage_count = select_max(remaining_bytes // (staged_slot_bytes * stage or 1), PIPELINE_STAGES)
    return _Pipeline(select_min(vector_count, stage_count * stage), apply_slots, stage, stage)


def make_plan(
    layout: IndexLayout, candidate: Candidate, traffic: Traffic, hw: HwParams
) -> LaunchPlan | None:
    """Return the plan of `candidate` for the vectorized `layout`, or None if it exceeds a limit."""
    kernel = layout.kernel
    variant = candidate.variant
    threads = candidate.threads
    group_size = layout.channels_per_group
    is_channels_last = kernel.pattern is Pattern.columns
    reduces = has_reduce_pass(layout)

    # Split the tensor into work items, and each work item into the tiles of a block group.
    tile_channels = candidate.channel_block
    tile_spatial = candidate.spatial_block
    tile_batch = candidate.sample_block
    work_item_channels = max(tile_channels, group_size)
    groups_per_work_item = work_item_channels // group_size
    work_items_per_sample = ceil_div(layout.channel_count, work_item_channels)
    independent_samples = 1 if layout.reduces_batch else layout.batch_size
    work_item_count = independent_samples * work_items_per_sample
    channel_tile_count = ceil_div(work_item_channels, tile_channels)
    spatial_tile_count = ceil_div(layout.spatial_size, tile_spatial)
    batch_tile_count = ceil_div(layout.batch_size, tile_batch) if layout.reduces_batch else 1
    batch_spatial_tile_count = spatial_tile_count * batch_tile_count
    block_group_size = batch_spatial_tile_count * channel_tile_count
    block_count = work_item_count * block_group_size
    cluster_size = block_group_size if candidate.sync is GpuSync.cluster else 1

    # Distribute a tile over the threads of its block.
    folded_channels = tile_channels * layout.fold_factor
    if is_channels_last:
        threads_per_row = folded_channels // variant.vector
        threads_per_channel = threads // threads_per_row
        vectors_per_sample = tile_spatial
    else:
        threads_per_row = threads_per_channel = threads // tile_channels
        vectors_per_sample = tile_spatial // variant.vector
    if not threads_per_channel:
        return None
    vectors_per_thread = ceil_div(tile_batch * vectors_per_sample, threads_per_channel)
    if (
        vectors_per_thread > MAX_VECTORS_PER_THREAD
        or cluster_size > hw.max_cluster_size
        or select_max(block_count, layout.channel_count, layout.batch_size) >= INT32_LIMIT
        or (tile_batch > 1) * tile_batch * vectors_per_sample**2 >= INT32_LIMIT
    ):
        return None

    # Shared memory holds the two pipeline buffers, and then the regions in `region_bytes`.
    grad_count = len(kernel.reduced_grads)
    accumulator_bytes = kernel.arithmetic.bits // 8
    partial_sum_bytes = (2 if kernel.backward else 4) * accumulator_bytes
    per_channel = reduces_per_channel(kernel)
    if is_channels_last:
        # Four entries of padding avoid bank conflicts among the threads that reduce a channel.
        sums_row_bytes = (folded_channels + 4 * (layout.fold_factor == 1)) * accumulator_bytes
        sums_row_count = threads_per_channel
    else:
        sums_row_bytes = threads_per_channel * accumulator_bytes
        sums_row_count = tile_channels
    thread_sums_pitch = round_up(sums_row_bytes * sums_row_count, 16) * reduces * per_channel
    channel_sum_count = tile_channels if per_channel else threads * reduces
    has_group_sums = group_size > 1 or not per_channel
    group_sums_bytes = round_up(groups_per_work_item * partial_sum_bytes, 16)
    coefficients_pitch = round_up(folded_channels * accumulator_bytes, 16)
    region_bytes = (
        (grad_count or 3) * thread_sums_pitch,
        round_up(channel_sum_count * partial_sum_bytes, 16),
        group_sums_bytes * has_group_sums + 16,  # and the mbarrier of the DSMEM buffer
        group_sums_bytes * block_group_size * (candidate.sync is GpuSync.cluster),
        group_sums_bytes * (block_group_size > 1),
        (7 if kernel.backward else 3) * coefficients_pitch,
    )
    staged_slot_bytes, apply_slot_bytes = (
        sum(compute_pipeline_slot_bytes(layout.arg_layouts[n].tensor.dtype, variant) for n in names)
        for names in split_pipeline_args(kernel, variant)
    )
    saves_grad = find_saved_grad(kernel, variant) is not None
    available_bytes = select_max(candidate.shared_bytes - sum(region_bytes), 0) // threads
    pipeline = _plan_pipeline(
        layout,
        vectors_per_thread,
        staged_slot_bytes,
        apply_slot_bytes,
        available_bytes,
        saves_grad,
        hw,
    )
    buffer_bytes = (
        pipeline.staged_slots * threads * staged_slot_bytes,
        pipeline.apply_slots * threads * apply_slot_bytes,
    )
    (
        apply_buffer_offset,
        thread_sums_offset,
        channel_sums_offset,
        group_sums_offset,
        dsmem_buffer_offset,
        combined_sums_offset,
        coefficients_offset,
        shared_bytes,
    ) = accumulate(buffer_bytes + region_bytes)
    if not has_group_sums:
        group_sums_offset = channel_sums_offset
    wave_size = count_blocks_per_sm(threads, shared_bytes, hw) * hw.sm_count
    if not wave_size:
        return None

    # The workspace holds the block groups' partial sums, the partial weight gradients, and then
    # the coefficients that an operand pass reads.
    writes_weight_grads = (
        grad_count == 2 and group_size == layout.channels_per_weight and independent_samples == 1
    )
    needs_partial_grads = bool(kernel.summed) and not writes_weight_grads
    if candidate.atomics and not needs_partial_grads:
        return None
    partial_grads_offset = 0
    if reduces and block_group_size > 1:
        partial_grads_offset = round_up(block_count * groups_per_work_item * partial_sum_bytes, 32)
    partial_grads = plan_partial_grads(
        layout,
        candidate,
        column_count=layout.channel_count,
        row_pitch=round_up(layout.channel_count, FINALIZE_COLUMNS_PER_THREAD) * accumulator_bytes,
        block_count=independent_samples * batch_spatial_tile_count,
        is_needed=needs_partial_grads,
        workspace_offset=partial_grads_offset,
    )

    workspace_bytes = partial_grads_offset + partial_grads.workspace_bytes

    # If the traffic exceeds L2, retain there the last vectors that shared memory does not hold.
    is_interleaved = candidate.sync is GpuSync.interleaved
    is_split = is_interleaved or candidate.sync is GpuSync.launch
    on_chip_vectors = 0 if is_split else pipeline.staged_slots
    exceeds_l2 = (
        reduces & (vectors_per_thread > on_chip_vectors) & (traffic.moved_bytes > hw.l2_bytes)
    )
    l2_end_vector = vectors_per_thread - on_chip_vectors * exceeds_l2
    wave_slot_bytes = select_min(wave_size, block_count) * threads * (staged_slot_bytes or 1)
    l2_begin_vector = l2_end_vector - int(L2_USABLE_FRACTION * hw.l2_bytes) // wave_slot_bytes

    apply_lag = counters_offset = 0
    if is_interleaved:
        tile_bytes = vectors_per_thread * threads * staged_slot_bytes
        extra_lag = int(INTERLEAVED_LAG_L2_FRACTION * hw.l2_bytes) // tile_bytes
        apply_lag = select_min(block_group_size + extra_lag, block_count)
        counters_offset = round_up(workspace_bytes, 4)
        workspace_bytes = counters_offset + 4 * work_item_count
        l2_begin_vector = 0

    sums_per_group = min(group_size, tile_channels) * (1 if per_channel else threads_per_channel)
    params = ChannelNormParams(
        workspace=0,
        phases=0,
        batch_size=layout.batch_size,
        channel_count=layout.channel_count,
        groups_per_sample=layout.channel_count // group_size,
        groups_per_work_item=groups_per_work_item,
        fold_factor=layout.fold_factor,
        reduction_size=layout.reduction_size,
        work_item_channels=work_item_channels,
        tile_spatial=tile_spatial,
        last_tile_spatial=layout.spatial_size - (spatial_tile_count - 1) * tile_spatial,
        tile_batch=tile_batch,
        batch_spatial_tile_count=batch_spatial_tile_count,
        tile_count=block_count,
        apply_lag=apply_lag,
        counters_offset=counters_offset,
        uses_cluster=cluster_size > 1,
        threads_per_block=threads,
        vectors_per_sample=vectors_per_sample,
        aligned_size=layout.spatial_size,
        vectors_per_sample_magic=compute_magic_multiplier(vectors_per_sample) * (tile_batch > 1),
        staged_slots=pipeline.staged_slots,
        staged_slots_magic=compute_magic_multiplier(pipeline.staged_slots),
        reduce_stage_vectors=pipeline.reduce_stage_vectors,
        apply_stage_vectors=pipeline.apply_stage_vectors,
        apply_stage_vectors_magic=compute_magic_multiplier(pipeline.apply_stage_vectors),
        exceeds_l2=exceeds_l2,
        l2_keep_begin=l2_begin_vector // pipeline.reduce_stage_vectors * exceeds_l2,
        l2_keep_end=ceil_div(l2_end_vector, pipeline.reduce_stage_vectors),
        apply_buffer_offset=apply_buffer_offset,
        thread_sums_offset=thread_sums_offset,
        thread_sums_row_bytes=sums_row_bytes,
        thread_sums_entry_bytes=sums_row_bytes // layout.fold_factor,
        thread_sums_pitch=thread_sums_pitch,
        channel_sums_offset=channel_sums_offset,
        group_sums_offset=group_sums_offset,
        dsmem_buffer_offset=dsmem_buffer_offset,
        combined_sums_offset=select_value(
            block_group_size > 1, combined_sums_offset, group_sums_offset
        ),
        coefficients_offset=coefficients_offset,
        coefficients_pitch=coefficients_pitch,
        log2_channel_reduce_threads=compute_log2_reduce_threads(
            threads, tile_channels, threads_per_channel * layout.fold_factor
        ),
        log2_group_reduce_threads=compute_log2_reduce_threads(
            threads, groups_per_work_item, sums_per_group
        ),
        log2_cross_block_reduce_threads=compute_log2_reduce_threads(
            threads, groups_per_work_item, block_group_size
        ),
        writes_weight_grads=writes_weight_grads,
        partial_grads=partial_grads.params,
        **make_divmod_fields(
            peeled_size=select_max(layout.peeled_size, 1),
            block_group_size=block_group_size,
            work_items_per_sample=work_items_per_sample,
            channel_tile_count=channel_tile_count,
            spatial_tile_count=spatial_tile_count,
            tile_channels=tile_channels,
            threads_per_row=threads_per_row,
            threads_per_channel=threads_per_channel,
            channels_per_group=group_size,
            channels_per_weight=layout.channels_per_weight,
        ),
    )
    if not reduces:
        launch_phases = [PHASE_APPLY]
    elif candidate.sync is GpuSync.launch:
        launch_phases = [PHASE_REDUCE, PHASE_APPLY]
    else:
        launch_phases = [PHASE_REDUCE | PHASE_APPLY]
    launches = [
        Launch(phases, block_count << is_interleaved, threads, shared_bytes, cluster_size)
        for phases in launch_phases
    ]
    if is_interleaved:
        clear_blocks = ceil_div(work_item_count, FINALIZE_THREADS)
        launches.insert(0, Launch(PHASE_CLEAR_COUNTERS, clear_blocks, FINALIZE_THREADS, 0))
    return LaunchPlan(
        layout,
        candidate,
        params,
        launches=(
            *partial_grads.clear_launches,
            *launches,
            *partial_grads.finalize_launches,
        ),
        workspace_bytes=workspace_bytes,
        vectors_per_thread=vectors_per_thread,
        traffic=traffic,
    )
