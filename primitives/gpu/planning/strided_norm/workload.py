"""Counts the workload of a strided norm launch. Instruction counts are approximate."""

from __future__ import annotations

from primkey.primitives.gpu.params import StridedNormParams
from primkey.primitives.gpu.planning.launch_plan import Launch, LaunchPlan
from primkey.primitives.gpu.planning.vectorization import MAX_ACCESS_BYTES
from primkey.primitives.gpu.planning.workload import (
    Workload,
    count_resident_blocks,
    count_wave_workload,
    estimate_vector_instructions,
)
from primkey.primitives.keys import HwParams, NormKernel

TILE_INSTRUCTIONS = 500  # to locate a tile, and to combine the sums of its positions
TILE_STALLS = 3  # for its inputs, and at its barriers


def estimate_thread_registers(kernel: NormKernel) -> int:
    return 128 if kernel.backward else 64


def count_workload(plan: LaunchPlan, launch: Launch, hw: HwParams) -> Workload:
    """Return the workload of `launch`, the main launch of `plan`."""
    params = plan.params
    assert isinstance(params, StridedNormParams)
    layout = plan.layout
    variant = plan.candidate.variant
    tile_count = plan.candidate.sample_block
    vector_count = tile_count * plan.vectors_per_thread
    vector_bytes = variant.vector * layout.get_item_bytes("x")
    access_bytes = params.position_threads * vector_bytes
    is_narrow = vector_bytes < MAX_ACCESS_BYTES
    staged_bytes = layout.element_count * sum(map(layout.get_item_bytes, variant.staged))
    instructions = estimate_vector_instructions(plan)
    resident_blocks = count_resident_blocks(launch, estimate_thread_registers(layout.kernel), hw)
    work = count_wave_workload(launch, resident_blocks, hw)
    concurrent_blocks = min(resident_blocks, work.blocks_per_sm)
    return work._replace(
        reduce_dram_bytes=staged_bytes,
        apply_dram_bytes=plan.traffic.moved_bytes - staged_bytes,
        l2_bytes=plan.workspace_bytes * tile_count,
        shared_bytes=staged_bytes,
        strided_accesses_per_byte=1 / access_bytes,
        strided_split_sectors_per_byte=is_narrow / access_bytes,
        strided_unoverlapped_bytes=plan.traffic.moved_bytes / concurrent_blocks**2,
        reduce_instructions=tile_count * TILE_INSTRUCTIONS + vector_count * instructions.reduce,
        apply_instructions=vector_count * instructions.apply,
        reduce_stalls=tile_count * TILE_STALLS,
        row_iterations=tile_count,
    )
