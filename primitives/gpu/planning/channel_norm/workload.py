"""Counts the workload of a channel norm launch. Instruction counts are approximate."""

from __future__ import annotations

from math import gcd, log2

from primkey.primitives.gpu.params import (
    PHASE_APPLY,
    PHASE_REDUCE,
    SECTOR_BYTES,
    WARP_SIZE,
    ChannelNormParams,
)
from primkey.primitives.gpu.pipeline_buffers import find_saved_grad, split_pipeline_args
from primkey.primitives.gpu.planning.launch_plan import Launch, LaunchPlan
from primkey.primitives.gpu.planning.traffic import L2_USABLE_FRACTION
from primkey.primitives.gpu.planning.workload import (
    LINE_BYTES,
    Workload,
    count_reduce_iterations,
    count_resident_blocks,
    count_wave_workload,
    estimate_vector_instructions,
)
from primkey.primitives.gpu.resources import PEEL_UNROLL, PIPELINE_STAGES, reduces_per_channel
from primkey.primitives.keys import GpuSync, HwParams, Pattern
from primkey.primitives.utils.integer_math import ceil_div

INSTRUCTIONS_PER_STAGE = 50  # of the cp.async pipeline
INTERLEAVED_L2_READ_WEIGHT = 0.3  # the rest of their time overlaps with other blocks' DRAM reads


def _estimate_registers_per_thread(plan: LaunchPlan) -> int:
    kernel = plan.layout.kernel
    variant = plan.candidate.variant
    has_many_channels = kernel.pattern is Pattern.columns and variant.vector > 2
    if kernel.backward:
        return 80 if variant.vector == 1 else 128 if has_many_channels else 96
    if not kernel.given_stats:
        return 80 if has_many_channels else 56
    if has_many_channels:
        return 56
    return 48 if variant.ragged or len(variant.staged) > 1 else 40


def _count_access_overheads(
    plan: LaunchPlan, params: ChannelNormParams, launch: Launch, hw: HwParams
) -> dict[str, float]:
    """Return the `Workload` fields for short, misaligned and uncoalesced segments."""
    layout = plan.layout
    item_bytes = layout.get_item_bytes("x")
    is_channels_last = layout.kernel.pattern is Pattern.columns
    splits_channels = params.tile_channels < layout.channel_count
    if is_channels_last:
        row_count = params.tile_spatial if params.tile_channels == layout.channel_count else 1
        segment_bytes = params.tile_channels * params.fold_factor * item_bytes * row_count
        segments_per_byte = 1 / segment_bytes
        uncoalesced_lines = 0.0
        splits_sectors = False
    else:
        row_count = params.tile_channels if params.spatial_tile_count == 1 else 1
        segment_bytes = params.tile_spatial * item_bytes * row_count
        access_bytes = params.threads_per_channel * plan.candidate.variant.vector * item_bytes
        segments_per_byte = 0.5 / segment_bytes + 0.25 / access_bytes
        channel_bytes = layout.spatial_size * item_bytes
        access_step = access_bytes * (access_bytes < params.tile_spatial * item_bytes)
        splits_sectors = (
            gcd(access_step, channel_bytes * (not layout.peeled_size)) % SECTOR_BYTES > 0
        )
        channels_per_warp = WARP_SIZE // params.threads_per_channel
        lines_per_access = channels_per_warp * min(channel_bytes / LINE_BYTES, 1)
        uncoalesced_lines = plan.vectors_per_thread * lines_per_access * plan.traffic.arg_count
    _, row_stride = layout.arg_layouts["x"].strides
    alignment = gcd(segment_bytes, row_stride * splits_channels, LINE_BYTES)
    split_sectors = max(1 - alignment / SECTOR_BYTES, 0) / segment_bytes
    evicted_bytes = max(plan.traffic.moved_bytes - hw.l2_bytes, 0)
    return {
        "segments_per_byte": segments_per_byte,
        "split_sectors_per_byte": split_sectors,
        "split_lines_per_byte": (1 - alignment / LINE_BYTES) / segment_bytes * is_channels_last,
        "splits_sectors": splits_sectors,
        "partial_sector_writes": split_sectors * evicted_bytes * bool(launch.phases & PHASE_APPLY),
        "uncoalesced_lines_per_warp": uncoalesced_lines,
    }


def _count_block_reductions(
    plan: LaunchPlan, params: ChannelNormParams, launch: Launch
) -> dict[str, float]:
    """Return the `Workload` fields for the reductions over each channel and each group."""
    if not launch.phases & PHASE_REDUCE:
        return {}
    kernel = plan.layout.kernel
    is_channels_last = kernel.pattern is Pattern.columns
    per_channel = reduces_per_channel(kernel)
    channel_iterations = per_channel * count_reduce_iterations(
        launch,
        params.tile_channels,
        params.threads_per_channel * params.fold_factor,
        params.log2_channel_reduce_threads,
    )
    sums_per_channel = 1 if per_channel else params.threads_per_channel
    has_group_sums = params.channels_per_group > 1 or not per_channel
    group_iterations = has_group_sums * count_reduce_iterations(
        launch,
        params.groups_per_work_item,
        min(params.channels_per_group, params.tile_channels) * sums_per_channel,
        params.log2_group_reduce_threads,
    )
    return {
        "channels_last_reduce_iterations": channel_iterations * is_channels_last,
        "channels_first_reduce_iterations": channel_iterations * (not is_channels_last),
        "group_reduce_iterations": group_iterations,
    }


def count_workload(plan: LaunchPlan, launch: Launch, hw: HwParams) -> Workload:
    """Return the workload of `launch`, which runs one or both passes of `plan`."""
    params = plan.params
    assert isinstance(params, ChannelNormParams)
    layout = plan.layout
    variant = plan.candidate.variant
    reduces = bool(launch.phases & PHASE_REDUCE)
    applies = bool(launch.phases & PHASE_APPLY)
    is_interleaved = plan.candidate.sync is GpuSync.interleaved
    if is_interleaved:  # a tile's two blocks count as one that runs both passes
        launch = launch._replace(block_count=params.tile_count)
    resident_blocks = count_resident_blocks(launch, _estimate_registers_per_thread(plan), hw)
    work = count_wave_workload(launch, resident_blocks, hw)

    # The apply pass reloads the vectors that shared memory does not hold, from L2 if possible.
    vector_count = plan.vectors_per_thread
    staged_args, apply_args = split_pipeline_args(layout.kernel, variant)
    staged_bytes = layout.element_count * sum(map(layout.get_item_bytes, staged_args))
    reloaded_vectors = vector_count - params.staged_slots * (reduces and not is_interleaved)
    reloaded_bytes = staged_bytes * reloaded_vectors / vector_count * applies
    l2_bytes = min(reloaded_bytes, L2_USABLE_FRACTION * hw.l2_bytes * work.wave_count)
    apply_bytes = plan.traffic.moved_bytes - staged_bytes + reloaded_bytes - l2_bytes
    saved_bytes = 0
    if saved_grad := find_saved_grad(layout.kernel, variant):
        # The reduce pass reads the addend and writes its gradient, at the apply pass's rate.
        saved_bytes = layout.element_count * sum(
            map(layout.get_item_bytes, (*apply_args, saved_grad))
        )
        apply_args = []
    overlaps_l2_reads = is_interleaved and not saved_grad  # as measured
    apply_copies = vector_count if apply_args else reloaded_vectors

    in_flight_vectors = PIPELINE_STAGES * params.reduce_stage_vectors
    is_dependent = not reduces and bool(staged_args) and variant.hopper
    is_co_resident = 2 * work.blocks_per_sm <= resident_blocks
    prefetch_bytes = min(staged_bytes * in_flight_vectors / vector_count, l2_bytes)

    instructions = estimate_vector_instructions(plan)
    reduce_instructions = vector_count * (instructions.reduce + instructions.copy)
    reduce_instructions += INSTRUCTIONS_PER_STAGE * ceil_div(
        vector_count, params.reduce_stage_vectors
    )
    apply_instructions = vector_count * instructions.apply + apply_copies * (
        instructions.copy + INSTRUCTIONS_PER_STAGE / params.apply_stage_vectors
    )
    peel_iterations = ceil_div(
        params.tile_batch * layout.peeled_size, params.threads_per_channel * PEEL_UNROLL
    )
    coefficient_count = params.tile_channels * params.fold_factor

    combines_blocks = applies and params.block_group_size > 1 and bool(staged_args)
    cross_block_iterations = count_reduce_iterations(
        launch,
        params.groups_per_work_item,
        params.block_group_size,
        params.log2_cross_block_reduce_threads,
    )
    partial_sum_count = params.groups_per_work_item * params.block_group_size
    return work._replace(
        reduce_dram_bytes=staged_bytes * reduces,
        apply_dram_bytes=(apply_bytes - saved_bytes) * applies + saved_bytes * reduces,
        l2_bytes=l2_bytes * (INTERLEAVED_L2_READ_WEIGHT if overlaps_l2_reads else 1),
        shared_bytes=(staged_bytes - reloaded_bytes) * applies,
        reduce_instructions=reduce_instructions * reduces,
        apply_instructions=apply_instructions * applies,
        reduce_stalls=ceil_div(vector_count, in_flight_vectors) * reduces,
        apply_stalls=ceil_div(apply_copies, PIPELINE_STAGES * params.apply_stage_vectors) * applies,
        peel_stalls=peel_iterations * (reduces + applies),
        coefficient_stalls=ceil_div(coefficient_count, params.threads_per_block) - 1,
        dependent_launches=is_dependent,
        pdl_prefetch_bytes=prefetch_bytes * is_dependent * is_co_resident,
        cross_block_iterations=cross_block_iterations * combines_blocks,
        cross_block_partial_sums=partial_sum_count * combines_blocks,
        cross_block_levels=log2(params.block_group_size) * combines_blocks,
        cluster_barriers=plan.candidate.sync is GpuSync.cluster,
        **_count_access_overheads(plan, params, launch, hw),
        **_count_block_reductions(plan, params, launch),
    )
