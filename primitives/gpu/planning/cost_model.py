"""Estimates the time of a plan in microseconds. tests/benchmarks/fit_model.py fits the constants.

A pass takes about the maximum of three times: memory transfer, instruction issue, and the latency
of one thread. Passes and reductions add up, except so far as the blocks on an SM are in different
passes. The estimates use no branches, so that the fitting script can pass arrays.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from primkey.primitives.gpu.params import RegisterNormParams
from primkey.primitives.keys import HwParams

from .family_planners import count_workload
from .launch_plan import LaunchPlan
from .workload import Workload


class CostConstants(NamedTuple):
    """The fitted cost of each `Workload` field. A name ends in its unit.

    `_us` and `_cycles` are times per counted event. `_bytes` is the traffic that takes as long as
    one event. A `_byte_factor` scales bytes that move at the data sheet's DRAM bandwidth.
    """

    launch_us: float = 0.92
    dependent_launch_us: float = 0.103

    # Memory transfer in the reduce and apply passes.
    reduce_byte_factor: float = 0.637
    apply_byte_factor: float = 1.13
    l2_byte_factor: float = 0.85
    pdl_prefetch_byte_factor: float = 0.136
    segment_bytes: float = 23.1
    split_sector_bytes: float = 61.1
    split_line_bytes: float = 9.18
    split_access_byte_factor: float = 0.433
    partial_sector_write_bytes: float = 69.6
    saturating_sm_fraction: float = 0.595  # of the SMs, that suffices to saturate the bandwidth

    # Instructions and latency.
    warp_issue_cycles: float = 0.241  # the throughput of an SM
    instruction_latency_cycles: float = 2.02  # in one thread
    uncoalesced_line_cycles: float = 1.22
    reduce_stall_us: float = 0.548
    apply_stall_us: float = 0.134
    peel_stall_us: float = 0.844
    coefficient_stall_us: float = 0.441
    row_iteration_us: float = 0.201

    # Scheduling.
    block_setup_us: float = 0.556
    warp_setup_cycles: float = 1.14
    block_dispatch_cycles: float = 26
    tail_wave_saving_ratio: float = 0.214  # of saved to unsaved time in the last wave's idle part
    pass_overlap_weight: float = 1.95
    smooth_max_exponent: float = 2.52

    # Reductions.
    channels_last_reduce_us: float = 0.0446
    channels_first_reduce_us: float = 0.0516
    channel_reduce_warp_cycles: float = 40.1
    group_reduce_us: float = 0.233
    cross_block_iteration_us: float = 0.187
    cross_block_partial_sum_us: float = 0.00111
    cross_block_level_us: float = 0.0642
    cluster_barrier_us: float = 0.0522

    # Weight gradients.
    grad_reduce_level_us: float = 0.0548
    grad_shared_byte_cycles: float = 0.0401
    grad_workspace_byte_factor: float = 0.587
    grad_atomic_byte_factor: float = 0.3
    column_byte_factor: float = 0.804
    column_segment_bytes: float = 26.9
    column_l2_miss_byte_factor: float = 0.299
    column_stall_us: float = 0.379
    column_reduce_us: float = 0.0209
    column_warp_issue_cycles: float = 0.187
    column_queued_stall_us: float = 0.0757
    column_queued_row_us: float = 0.15  # per iteration of row blocks that wait for a free SM
    column_wave_us: float = 0.791
    finalize_iteration_us: float = 0.382
    finalize_byte_factor: float = 0.131
    finalize_block_us: float = 0.12

    # The strided norm kernels.
    strided_access_bytes: float = 19.8
    strided_split_sector_bytes: float = 26
    strided_unoverlapped_byte_factor: float = 0.245

    # The register norm kernel.
    register_launch_us: float = 0.576
    register_byte_factor: float = 0.38
    register_extra_sector_byte_factor: float = 1
    register_cache_line_bytes: float = 43.5
    register_wave_us: float = 0.106
    register_instruction_latency_cycles: float = 2.23
    register_reduce_level_us: float = 0.0551
    register_barrier_us: float = 0.0229
    register_warp_issue_cycles: float = 0.199
    register_block_dispatch_cycles: float = 62.8
    register_grad_block_us: float = 0.08
    register_grad_stall_us: float = 0.331
    register_grad_line_cycles: float = 0.334
    register_smooth_max_exponent: float = 1.23


FITTED_CONSTANTS = CostConstants()


def _compute_smooth_max(exponent: float, *times: float) -> float:
    """Return the p-norm of `times`: more than their maximum, as they overlap only in part."""
    norm: float = sum([time**exponent for time in times]) ** (1 / exponent)
    return norm


def _estimate_register_norm_time(work: Workload, hw: HwParams, cost: CostConstants) -> float:
    cycle_us = 1 / hw.clock_mhz
    effective_bytes = (
        cost.register_byte_factor * work.register_dram_bytes
        + cost.register_extra_sector_byte_factor * work.register_extra_sector_bytes
        + cost.register_cache_line_bytes * work.register_cache_lines
    )
    wave_us = (
        cost.register_wave_us
        + cost.register_instruction_latency_cycles * work.register_instructions * cycle_us
        + cost.register_barrier_us * work.register_barriers
    )
    weight_grad_us = (
        cost.register_grad_stall_us * work.register_grad_stalls
        + cost.register_grad_line_cycles * work.register_grad_lines_per_block * cycle_us
    )
    serial_us = (
        cost.register_launch_us
        + cost.register_reduce_level_us * work.register_reduce_levels
        + cost.register_grad_block_us * work.register_grad_blocks_per_sm
    )
    return serial_us + _compute_smooth_max(
        cost.register_smooth_max_exponent,
        effective_bytes / (1000 * hw.memory_bandwidth),
        work.register_wave_count * wave_us,
        cost.register_warp_issue_cycles * work.register_warp_instructions_per_sm * cycle_us,
        cost.register_block_dispatch_cycles * work.register_blocks_per_sm * cycle_us,
        weight_grad_us,
    )


def _estimate_transfer_times(
    work: Workload, hw: HwParams, cost: CostConstants
) -> tuple[float, float]:
    """Return the memory transfer times of the reduce pass and of the apply pass."""
    overhead_factor = (
        1
        + cost.segment_bytes * work.segments_per_byte
        + cost.split_sector_bytes * work.split_sectors_per_byte
        + cost.split_access_byte_factor * work.splits_sectors
        + cost.strided_access_bytes * work.strided_accesses_per_byte
        + cost.strided_split_sector_bytes * work.strided_split_sectors_per_byte
        + cost.split_line_bytes * work.split_lines_per_byte
    )
    idle_sm_factor = _compute_smooth_max(
        cost.smooth_max_exponent, 1, cost.saturating_sm_fraction / work.sm_utilization
    )
    byte_us = overhead_factor * idle_sm_factor / (1000 * hw.memory_bandwidth)
    apply_bytes = (
        cost.apply_byte_factor * work.apply_dram_bytes
        + cost.pdl_prefetch_byte_factor * work.pdl_prefetch_bytes
        + cost.l2_byte_factor * (work.l2_bytes - work.pdl_prefetch_bytes)
    )
    return cost.reduce_byte_factor * work.reduce_dram_bytes * byte_us, apply_bytes * byte_us


def _estimate_passes_time(work: Workload, hw: HwParams, cost: CostConstants) -> float:
    """Return the time of the reduce and apply passes, with the reductions between them."""
    smooth_max = partial(_compute_smooth_max, cost.smooth_max_exponent)
    cycle_us = 1 / hw.clock_mhz
    tail_saving = cost.tail_wave_saving_ratio / (1 + cost.tail_wave_saving_ratio)
    waves = work.wave_count - tail_saving * work.tail_wave_idle_fraction

    # Each of these has one element for the reduce pass and one for the apply pass.
    transfer_us = _estimate_transfer_times(work, hw, cost)
    instruction_us = (work.reduce_instructions * cycle_us, work.apply_instructions * cycle_us)
    issue_us = [cost.warp_issue_cycles * work.warps_per_sm * time for time in instruction_us]
    stall_us = (
        cost.reduce_stall_us * work.reduce_stalls,
        cost.row_iteration_us * work.row_iterations + cost.apply_stall_us * work.apply_stalls,
    )
    latency_us = [
        waves * (cost.instruction_latency_cycles * time + stall)
        for time, stall in zip(instruction_us, stall_us, strict=True)
    ]

    is_channel_norm = work.row_iterations == 0
    block_overhead_us = waves * (
        cost.block_setup_us * is_channel_norm
        + cost.coefficient_stall_us * work.coefficient_stalls
        + cost.peel_stall_us * work.peel_stalls
        + cost.channels_last_reduce_us * work.channels_last_reduce_iterations
        + cost.channels_first_reduce_us * work.channels_first_reduce_iterations
        + cost.group_reduce_us * work.group_reduce_iterations
        + cost.grad_reduce_level_us * work.grad_reduce_levels
        + cost.cross_block_iteration_us * work.cross_block_iterations
        + cost.cross_block_partial_sum_us * work.cross_block_partial_sums
        + cost.cross_block_level_us * work.cross_block_levels
        + cost.cluster_barrier_us * work.cluster_barriers
    )
    warp_cycles = cost.warp_setup_cycles + cost.channel_reduce_warp_cycles * (
        work.channels_last_reduce_iterations + work.channels_first_reduce_iterations
    )
    warp_cycles = (
        warp_cycles * is_channel_norm
        + cost.uncoalesced_line_cycles * work.uncoalesced_lines_per_warp
    )
    warp_overhead_us = warp_cycles * work.warps_per_sm * cycle_us

    pass_us = map(smooth_max, transfer_us, issue_us, latency_us)
    sequential_us = sum(pass_us) + block_overhead_us + warp_overhead_us
    overlapped_us = smooth_max(
        sum(transfer_us), sum(issue_us) + warp_overhead_us, sum(latency_us) + block_overhead_us
    )
    overlap_weight = cost.pass_overlap_weight * work.pass_overlap_fraction
    return (sequential_us + overlap_weight * overlapped_us) / (1 + overlap_weight)


def _estimate_two_pass_time(work: Workload, hw: HwParams, cost: CostConstants) -> float:
    """Return the time of any launch of the layer norm or channel norm kernel."""
    cycle_us = 1 / hw.clock_mhz
    byte_us = 1 / (1000 * hw.memory_bandwidth)
    extra_bytes = (
        cost.column_byte_factor * work.column_bytes
        + cost.strided_unoverlapped_byte_factor * work.strided_unoverlapped_bytes
        + cost.column_segment_bytes * work.column_segments
        + cost.column_l2_miss_byte_factor * work.column_l2_miss_bytes
        + cost.grad_workspace_byte_factor * work.grad_workspace_bytes
        + cost.partial_sector_write_bytes * work.partial_sector_writes
    )
    main_blocks_us = (
        _estimate_passes_time(work, hw, cost)
        + extra_bytes * byte_us
        + cost.grad_shared_byte_cycles * work.grad_shared_bytes_per_sm * cycle_us
    )
    column_blocks_us = (
        cost.column_stall_us * work.column_stalls
        + cost.column_reduce_us * work.column_reduce_iterations
        + cost.column_warp_issue_cycles * work.column_warp_instructions_per_sm * cycle_us
    )
    dispatch_us = cost.block_dispatch_cycles * work.blocks_per_sm * cycle_us
    serial_us = (
        cost.launch_us
        + (cost.dependent_launch_us - cost.launch_us) * work.dependent_launches
        + cost.column_queued_stall_us * work.column_queued_stalls
        + cost.column_queued_row_us * work.row_iterations * (work.column_extra_waves > 0)
        + cost.column_wave_us * work.column_extra_waves
        + cost.grad_atomic_byte_factor * work.grad_atomic_bytes * byte_us
        + cost.finalize_byte_factor * work.finalize_bytes * byte_us
        + cost.finalize_iteration_us * work.finalize_iterations
        + cost.finalize_block_us * work.finalize_blocks_per_sm
    )
    return serial_us + _compute_smooth_max(
        cost.smooth_max_exponent, main_blocks_us, column_blocks_us, dispatch_us
    )


def estimate_launch_time(
    work: Workload, hw: HwParams, cost: CostConstants = FITTED_CONSTANTS
) -> float:
    """Return the estimated microseconds of one launch with the workload `work`."""
    register_norm_us = (work.register_wave_count > 0) * _estimate_register_norm_time(work, hw, cost)
    two_pass_us = (work.register_wave_count == 0) * _estimate_two_pass_time(work, hw, cost)
    return register_norm_us + two_pass_us


def estimate_plan_time(plan: LaunchPlan, hw: HwParams) -> float:
    """Return the estimated microseconds of all launches of `plan`."""
    is_register_norm = isinstance(plan.params, RegisterNormParams)
    estimate_time = _estimate_register_norm_time if is_register_norm else _estimate_two_pass_time
    return sum(
        estimate_time(count_workload(plan, launch, hw), hw, FITTED_CONSTANTS)
        for launch in plan.launches
    )
