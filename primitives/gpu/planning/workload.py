"""Defines `Workload`, the input of the cost model, and the counts that kernel families share."""

from __future__ import annotations

from math import log2
from typing import NamedTuple

from primkey.primitives.gpu.params import PHASE_CLEAR, SECTOR_BYTES, WARP_SIZE, RegisterNormParams
from primkey.primitives.gpu.resources import COMBINE_UNROLL, FINALIZE_UNROLL
from primkey.primitives.keys import Eltwise, HwParams
from primkey.primitives.utils.integer_math import ceil_div

from .launch_plan import Launch, LaunchPlan
from .occupancy import count_blocks_per_sm, count_usable_sms

SMS_PER_GPC = 16  # in most of Hopper's graphics processing clusters
REGISTERS_PER_SM = 65536
LINE_BYTES = 4 * SECTOR_BYTES


class Workload(NamedTuple):
    """The bytes, instructions and occupancy of one launch.

    A name ends in its unit or in what it counts. Instructions, iterations and stalls (waits for
    global memory) are per thread, and `_per_sm` means the total on the busiest SM. In
    tests/benchmarks/fit_model.py each field is an array.
    """

    # Occupancy of the layer norm and channel norm kernels.
    wave_count: float = 1
    tail_wave_idle_fraction: float = 0
    warps_per_sm: float = 0
    blocks_per_sm: float = 0
    pass_overlap_fraction: float = 0  # how far the blocks on an SM are in different passes
    sm_utilization: float = 1  # from 0 to 1

    # Their reduce and apply passes.
    reduce_dram_bytes: float = 0
    apply_dram_bytes: float = 0
    l2_bytes: float = 0
    shared_bytes: float = 0
    reduce_instructions: float = 0
    apply_instructions: float = 0
    cluster_barriers: float = 0

    # Channel norm: memory access.
    segments_per_byte: float = 0  # a segment is a contiguous range of addresses
    split_sectors_per_byte: float = 0  # segments that share a sector with another block
    split_lines_per_byte: float = 0  # segments that share a cache line with another block
    splits_sectors: float = 0  # 1 if the accesses of warps begin and end within sectors
    partial_sector_writes: float = 0  # split sectors that are evicted from L2 half written
    uncoalesced_lines_per_warp: float = 0
    reduce_stalls: float = 0
    apply_stalls: float = 0
    peel_stalls: float = 0  # for the peeled heads and tails of segments
    coefficient_stalls: float = 0  # for weights and statistics, after the first
    dependent_launches: float = 0  # 1 for an apply launch that loads during the reduce launch
    pdl_prefetch_bytes: float = 0  # what it loads meanwhile, if both launches are co-resident

    # Channel norm: the reductions over each channel, each group and each block group.
    channels_last_reduce_iterations: float = 0
    channels_first_reduce_iterations: float = 0
    group_reduce_iterations: float = 0
    cross_block_iterations: float = 0
    cross_block_partial_sums: float = 0
    cross_block_levels: float = 0  # a larger block group waits longer for its slowest block

    # Layer norm, with partial weight gradients in each block.
    row_iterations: float = 0
    grad_reduce_levels: float = 0
    grad_shared_bytes_per_sm: float = 0  # accumulators that are cleared and then summed
    grad_workspace_bytes: float = 0  # traffic of accumulators that exceed shared memory
    grad_atomic_bytes: float = 0

    # Layer norm: the blocks that reduce weight gradients down columns.
    column_bytes: float = 0
    column_segments: float = 0
    column_l2_miss_bytes: float = 0
    column_stalls: float = 0
    column_reduce_iterations: float = 0
    column_warp_instructions_per_sm: float = 0
    column_extra_waves: float = 0
    column_queued_stalls: float = 0  # of the further column blocks on the busiest SM

    # Strided norm.
    strided_accesses_per_byte: float = 0  # an access is the contiguous part of a tile's channel
    strided_split_sectors_per_byte: float = 0  # with narrow vectors, one for each access
    strided_unoverlapped_bytes: float = 0  # moved while no other block of the SM computes

    # The launch that sums partial weight gradients.
    finalize_iterations: float = 0
    finalize_bytes: float = 0
    finalize_blocks_per_sm: float = 0

    # The register norm kernel.
    register_wave_count: float = 0
    register_dram_bytes: float = 0
    register_extra_sector_bytes: float = 0  # unused parts of sectors, and data that is loaded twice
    register_cache_lines: float = 0  # touched by all warps' accesses
    register_instructions: float = 0
    register_barriers: float = 0
    register_reduce_levels: float = 0  # log2 of the threads that share a tile
    register_warp_instructions_per_sm: float = 0
    register_blocks_per_sm: float = 0
    register_grad_blocks_per_sm: float = 0
    register_grad_stalls: float = 0
    register_grad_lines_per_block: float = 0


class VectorInstructions(NamedTuple):
    """The approximate instructions per vector in each pass, and to copy it to shared memory."""

    reduce: int
    apply: int
    copy: int


def estimate_vector_instructions(plan: LaunchPlan) -> VectorInstructions:
    kernel = plan.layout.kernel
    variant = plan.candidate.variant
    costly_activations = sum(isinstance(op, Eltwise) and op.alg != "relu" for op in kernel.post_ops)
    epilogue = (len(kernel.post_ops) + 6 * costly_activations) * (1 + kernel.backward)
    prologue = len(kernel.pre_ops)
    reduce_per_element = prologue + (5 + epilogue if kernel.backward else 4)
    apply_per_element = prologue * (1 + kernel.backward) + (7 if kernel.backward else 4) + epilogue
    return VectorInstructions(
        reduce=6 + reduce_per_element * variant.vector,
        apply=16 + apply_per_element * variant.vector,
        copy=12 + 8 * len(variant.staged),
    )


def count_resident_blocks(launch: Launch, registers_per_thread: int, hw: HwParams) -> int:
    """Return the number of blocks of `launch` that one SM runs concurrently."""
    # Each of an SM's four partitions holds whole warps.
    granularity = 4 * WARP_SIZE
    register_limit = REGISTERS_PER_SM // registers_per_thread // granularity * granularity
    threads_per_sm = min(register_limit, hw.threads_per_sm)
    return count_blocks_per_sm(launch.threads_per_block, launch.shared_bytes, hw, threads_per_sm)


def count_wave_workload(launch: Launch, resident_blocks: int, hw: HwParams) -> Workload:
    """Return a `Workload` with the occupancy of `launch`, given `resident_blocks` per SM."""
    block_count = launch.block_count
    sm_count = count_usable_sms(hw, launch.cluster_size)
    # A cluster lies within one GPC, so fewer blocks than `sm_count` can each have their own SM.
    clustered_sms_per_gpc = SMS_PER_GPC - SMS_PER_GPC % launch.cluster_size
    exclusive_sm_count = max(sm_count * clustered_sms_per_gpc // SMS_PER_GPC, 1)
    if resident_blocks == 1:
        sm_count = exclusive_sm_count
    blocks_per_sm = max(ceil_div(block_count, sm_count), 1 + (block_count > exclusive_sm_count))
    wave_size = sm_count * resident_blocks
    wave_count = ceil_div(block_count, wave_size)
    return Workload(
        wave_count=wave_count,
        tail_wave_idle_fraction=(wave_count - block_count / wave_size) * (wave_count > 1),
        warps_per_sm=blocks_per_sm * launch.threads_per_block / WARP_SIZE,
        blocks_per_sm=blocks_per_sm,
        pass_overlap_fraction=(1 - 1 / min(resident_blocks, blocks_per_sm)) * (1 - 1 / wave_count),
        sm_utilization=block_count / (blocks_per_sm * hw.sm_count),
    )


def count_reduce_iterations(
    launch: Launch, segment_count: int, segment_size: int, log2_threads: int
) -> int:
    """Return the iterations of a segmented reduction with 2**`log2_threads` threads per segment."""
    outer_iterations = ceil_div(segment_count << log2_threads, launch.threads_per_block)
    return outer_iterations * (2 + ceil_div(segment_size, COMBINE_UNROLL << log2_threads))


def count_partial_grads_workload(plan: LaunchPlan, launch: Launch, hw: HwParams) -> Workload:
    """Return the workload of a launch that clears or finalizes the partial weight gradients."""
    assert not isinstance(plan.params, RegisterNormParams)
    params = plan.params.partial_grads
    if launch.phases == PHASE_CLEAR:
        return Workload(wave_count=0)
    row_count = params.partial_grad_rows
    threads_per_column = params.finalize_threads_per_column
    load_iterations = ceil_div(row_count, FINALIZE_UNROLL * threads_per_column)
    return Workload(
        wave_count=0,
        finalize_iterations=load_iterations + log2(threads_per_column) / 8,
        finalize_bytes=len(plan.layout.kernel.reduced_grads)
        * row_count
        * params.partial_grad_pitch,
        finalize_blocks_per_sm=launch.block_count / hw.sm_count,
    )
