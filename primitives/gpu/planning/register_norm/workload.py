"""Counts the workload of a register norm launch. Instruction counts are approximate."""

from __future__ import annotations

from math import log2
from typing import NamedTuple

from primkey.primitives.gpu.params import SECTOR_BYTES, WARP_SIZE, RegisterNormParams, TileShape
from primkey.primitives.gpu.planning.launch_plan import Launch, LaunchPlan
from primkey.primitives.gpu.planning.workload import (
    LINE_BYTES,
    Workload,
    count_resident_blocks,
    estimate_vector_instructions,
)
from primkey.primitives.keys import HwParams, Pattern
from primkey.primitives.utils.integer_math import ceil_div

CLUSTER_BARRIERS = 20  # block barriers that take as long as a reduction over a cluster


class _Coalescing(NamedTuple):
    lines_per_access: float  # cache lines that one access of a warp touches
    overfetch_ratio: float  # bytes that a block transfers per byte that it uses


def _estimate_registers_per_thread(plan: LaunchPlan) -> int:
    kernel = plan.layout.kernel
    variant = plan.candidate.variant
    has_many_channels = kernel.pattern is Pattern.columns and variant.vector > 2
    if variant.vector == 1:
        return 72
    if kernel.backward:
        return 128
    if not kernel.given_stats:
        return 128 if has_many_channels else 72
    if has_many_channels:
        return 64 if variant.hoisted else 96
    return 48 if len(variant.staged) > 1 else 40


def _estimate_coalescing(plan: LaunchPlan, tile: TileShape, is_contiguous: bool) -> _Coalescing:
    """Return the coalescing of accesses to `tile`, whose rows are adjacent if `is_contiguous`."""
    vector_bytes = plan.candidate.variant.vector * plan.layout.get_item_bytes("x")
    row_bytes = tile.k_extent * vector_bytes
    block_segment_bytes = row_bytes * max(tile.thread_groups_per_block, 1)
    if is_contiguous:
        block_segment_bytes *= tile.j_extent
        warp_segment_bytes = block_segment_bytes
    else:
        warp_segment_bytes = row_bytes * ceil_div(WARP_SIZE, tile.thread_group_size)
    return _Coalescing(
        lines_per_access=max(WARP_SIZE * vector_bytes / min(warp_segment_bytes, LINE_BYTES), 1),
        overfetch_ratio=max(SECTOR_BYTES / block_segment_bytes, 1),
    )


def count_workload(plan: LaunchPlan, launch: Launch, hw: HwParams) -> Workload:
    """Return the workload of `launch`, the only launch of `plan`."""
    params = plan.params
    assert isinstance(params, RegisterNormParams)
    layout = plan.layout
    variant = plan.candidate.variant
    is_channels_last = layout.kernel.pattern is Pattern.columns
    reduces = not layout.kernel.given_stats
    warp_count = params.threads_per_block / WARP_SIZE
    main_blocks = launch.block_count - params.weight_grad_blocks
    resident_blocks = count_resident_blocks(launch, _estimate_registers_per_thread(plan), hw)

    per_vector = estimate_vector_instructions(plan)
    weight_instructions = (4 * is_channels_last * variant.vector + 6) * (1 if reduces else 3)
    hoisted_instructions = weight_instructions * bool(variant.hoisted)
    weight_instructions -= hoisted_instructions
    load_instructions = 25 + 6 * len(variant.staged) + weight_instructions
    # The kernel has code for one vector, for half of `unroll`, and for all of it.
    half_unroll = variant.unroll // 2
    unrolled_vectors = next(
        count for count in (1, half_unroll, variant.unroll) if count >= params.vectors_per_thread
    )
    groups_per_thread = variant.vector if variant.lanewise else 1
    instructions = (
        60
        + hoisted_instructions
        + 150 * bool(params.terms_per_channel)
        + unrolled_vectors * (load_instructions + per_vector.apply + per_vector.reduce * reduces)
        + 60 * reduces * groups_per_thread * (1 if layout.kernel.backward else 2)
    )

    main_tile = TileShape.from_params(params, "main")
    coalescing = _estimate_coalescing(plan, main_tile, not (is_channels_last and reduces))
    accesses_per_block = params.vectors_per_thread * warp_count * plan.traffic.arg_count
    warps_per_sm = ceil_div(main_blocks, hw.sm_count) * warp_count
    work = Workload(
        wave_count=0,
        sm_utilization=min(launch.block_count / hw.sm_count, 1),
        register_wave_count=max(launch.block_count / (hw.sm_count * resident_blocks), 1),
        register_dram_bytes=plan.traffic.moved_bytes,
        register_extra_sector_bytes=plan.traffic.moved_bytes * (coalescing.overfetch_ratio - 1),
        register_cache_lines=main_blocks * (coalescing.lines_per_access * accesses_per_block),
        register_instructions=instructions,
        register_reduce_levels=log2(main_tile.thread_group_size),
        register_barriers=(reduces and main_tile.thread_group_size > WARP_SIZE)
        + CLUSTER_BARRIERS * (launch.cluster_size > 1),
        register_warp_instructions_per_sm=warps_per_sm * instructions,
        register_blocks_per_sm=ceil_div(launch.block_count, hw.sm_count),
    )
    if not params.weight_grad_blocks:
        return work

    # The weight gradient blocks load x and dy again.
    grad_tile = TileShape.from_params(params, "grad")
    coalescing = _estimate_coalescing(plan, grad_tile, not is_channels_last)
    grad_bytes = 2 * layout.element_count * layout.get_item_bytes("x") * coalescing.overfetch_ratio
    iterations = ceil_div(grad_tile.vector_count, grad_tile.thread_group_size * half_unroll)
    vector_instructions = load_instructions + 2 * weight_instructions + per_vector.reduce
    block_instructions = (150 + iterations * half_unroll * vector_instructions) * warp_count
    sm_instructions = block_instructions * params.weight_grad_blocks / hw.sm_count
    accesses_per_block = 2 * warp_count * grad_tile.vector_count / grad_tile.thread_group_size
    return work._replace(
        register_extra_sector_bytes=work.register_extra_sector_bytes + grad_bytes,
        register_warp_instructions_per_sm=work.register_warp_instructions_per_sm + sm_instructions,
        register_grad_blocks_per_sm=params.weight_grad_blocks / hw.sm_count,
        register_grad_stalls=iterations,
        register_grad_lines_per_block=coalescing.lines_per_access * accesses_per_block,
    )
