"""Selects the kernel family of a problem, and computes its launch parameters for a thread count.

Sizes and the thread count may be symbolic. Each branch on one multiplies the programs of a
signature, so the planner branches only where that skips many instructions.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from primkey.primitives.codegen.coefficient_table import COEFFICIENT_ROW_COUNT
from primkey.primitives.keys import CpuTarget, CpuVariant, NormKernel, Pattern
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.lowering.operand_grads import has_apply_pass_grads
from primkey.primitives.lowering.transpose import TransposeLayout
from primkey.primitives.trace.symbolic import select_max, select_min, select_value
from primkey.primitives.utils.integer_math import ceil_div, compute_balanced_tile_size, round_up

from . import strided_planner
from .families import KernelFamily
from .host import get_cache_sizes
from .params import (
    CACHE_LINE_BYTES,
    FINALIZE_TILE_COLUMNS,
    LONG_LOOP_VECTORS,
    MIN_LONG_SEGMENT_SIZE,
    REGISTER_BLOCK_ROWS,
    TRANSPOSE_TILE_COLUMNS,
    TRANSPOSE_TILE_ROWS,
    KernelParams,
    Schedule,
    TaskCounts,
)
from .tiling import (
    KIB,
    PREFETCH_BYTES,
    PrefetchOffsets,
    Tiling,
    can_pack_rows,
    compute_pitch,
    count_independent_samples,
    count_pipelined_rows,
    tile_layer_backward,
    tile_short_rows,
    tile_two_pass,
)
from .traits import (
    can_cache_grad_in_dx,
    can_pipeline_rows,
    count_compute_bound_ops,
    get_cached_input_dtype,
    has_16_vector_registers,
    has_chunk_grad_rows,
    needs_reduction,
)

MIN_BYTES_PER_THREAD = 96 * KIB  # less work than this takes less time than waking a thread
# Up to this many threads without AVX-512, an activation is slower than a round trip to memory.
MAX_COMPUTE_BOUND_THREADS = 4
# In a row this short the first value is an accurate shift. Longer rows gain little from packing.
MAX_SHORT_ROW_WIDTH = 16
MIN_FOLDED_ROWS = 32  # the spatial positions that each further position in a row requires
MAX_CACHED_ROW_WIDTH = 64 * KIB  # in elements; the pre-ops of a wider row run in both passes
MOMENT_COUNT = 4  # the fields of `Moments`


class Plan(NamedTuple):
    params: KernelParams
    schedule: Schedule


class FamilyPlanner(NamedTuple):
    """The support check and the planning functions of one kernel family."""

    family: KernelFamily
    is_supported: Callable[[IndexLayout], bool]
    choose_tiling: Callable[[IndexLayout, int, int], Tiling]  # (layout, lanes, thread_count)
    count_tasks: Callable[[NormKernel, int, int], TaskCounts]  # (kernel, tiles, channel ranges)
    splits_work_items: bool  # whether several threads can cooperate on one work item


def _is_layer_norm(layout: IndexLayout) -> bool:
    return layout.kernel.pattern is Pattern.layer


def _has_short_rows(layout: IndexLayout) -> bool:
    can_pack = _is_layer_norm(layout) and not layout.kernel.rotations
    return can_pack and layout.spatial_size <= MAX_SHORT_ROW_WIDTH


def _count_channel_backward_tasks(
    kernel: NormKernel, tile_count: int, range_count: int
) -> TaskCounts:
    if needs_reduction(kernel):
        return TaskCounts(range_count, reduce=tile_count, combine=range_count, apply=tile_count)
    return TaskCounts(prepare=range_count, apply=tile_count)


def _count_forward_tasks(kernel: NormKernel, tile_count: int, range_count: int) -> TaskCounts:
    if kernel.given_stats:
        return TaskCounts(prepare=range_count, apply=tile_count)
    return TaskCounts(reduce=tile_count, combine=range_count, apply=tile_count)


# The first family that supports a problem runs it. The family fixes the order of summation, so the
# choice must not depend on the thread count. The strided pattern has its own planner.
CPU_KERNEL_FAMILIES = (
    FamilyPlanner(
        KernelFamily.SHORT_ROWS,
        _has_short_rows,
        tile_short_rows,
        lambda *_: TaskCounts(apply=1),
        splits_work_items=False,
    ),
    FamilyPlanner(
        KernelFamily.LAYER_BACKWARD,
        lambda layout: _is_layer_norm(layout) and layout.kernel.backward,
        tile_layer_backward,
        lambda *_: TaskCounts(apply=1),
        splits_work_items=False,
    ),
    FamilyPlanner(
        KernelFamily.CHANNEL_BACKWARD,
        lambda layout: layout.kernel.backward,
        tile_two_pass,
        _count_channel_backward_tasks,
        splits_work_items=True,
    ),
    FamilyPlanner(
        KernelFamily.FORWARD,
        lambda layout: not layout.kernel.backward,
        tile_two_pass,
        _count_forward_tasks,
        splits_work_items=True,
    ),
)


def select_planner(layout: IndexLayout) -> FamilyPlanner:
    """Return the first entry of `CPU_KERNEL_FAMILIES` that supports `layout`."""
    return next(planner for planner in CPU_KERNEL_FAMILIES if planner.is_supported(layout))


def select_variant(layout: IndexLayout) -> CpuVariant | None:
    """Return the sizes that are compiled into the kernel of `layout`, if any."""
    is_short = select_planner(layout).family is KernelFamily.SHORT_ROWS
    return CpuVariant(layout.spatial_size) if is_short else None


def _count_lanes(layout: IndexLayout, target: CpuTarget) -> int:
    return target.vector_bytes * 8 // layout.kernel.arithmetic.bits


def _count_work_bytes(layout: IndexLayout) -> int:
    """Return the work of `layout` as bytes of memory traffic. Every dtype is costed like f32."""
    pass_count = len(layout.list_full_size_args()) + 2 * count_compute_bound_ops(layout.kernel)
    return layout.element_count * (4 * pass_count)


def count_work_threads(layout: IndexLayout) -> int:
    """Count the threads that the work of `layout` would pay for, if it could be split freely."""
    return _count_work_bytes(layout) // MIN_BYTES_PER_THREAD


def count_useful_threads(layout: IndexLayout, target: CpuTarget) -> int:
    """Count the threads that `layout` has enough work for."""
    thread_count = count_work_threads(layout)
    if layout.kernel.pattern is Pattern.strided:
        strided_tiling = strided_planner.tile_positions(layout, select_max(1, thread_count))
        thread_count = select_min(thread_count, strided_tiling.work_item_count)
    elif not (planner := select_planner(layout)).splits_work_items:
        tiling = planner.choose_tiling(layout, _count_lanes(layout, target), 1)
        work_items_per_sample = ceil_div(layout.channel_count, tiling.work_item_channels)
        batch_tile_count = ceil_div(layout.batch_size, tiling.tile_batch)
        thread_count = select_min(thread_count, batch_tile_count * work_items_per_sample)
    elif _is_layer_norm(layout):  # threads that split a row synchronize twice
        row_count = layout.batch_size * layout.channel_count
        thread_count = select_min(thread_count, select_max(row_count, thread_count // 4))
    return select_max(1, thread_count)


def compute_size_class(layout: IndexLayout) -> int:
    """Return the key of the subprograms of `layout`. Each class costs at least one trace."""
    work_bytes = _count_work_bytes(layout)
    if layout.kernel.is_row_norm:  # it has few branches, so only the shortest calls are set apart
        return work_bytes >= 2 * MIN_BYTES_PER_THREAD
    return (work_bytes // MIN_BYTES_PER_THREAD).bit_length() >> 1  # a class per factor of 4


def _estimate_cache_capacity(thread_count: int, llc_divisor: int = 2) -> int:
    """Return the bytes that stay in the caches of `thread_count` threads."""
    l2_bytes, llc_bytes = get_cache_sizes()
    return select_max(llc_bytes // llc_divisor, thread_count * l2_bytes * 5 // 4)


def should_use_non_temporal(layout: IndexLayout, thread_count: int) -> bool:
    """Return whether non-temporal stores of the outputs are faster than cached stores."""
    capacity_bytes = _estimate_cache_capacity(thread_count)
    if (moved_bytes := layout.count_moved_bytes()) <= capacity_bytes:
        return False
    # A segment's head and tail take masked, cached stores, unless it is whole cache lines.
    item_bytes = min(map(layout.get_item_bytes, layout.list_full_size_outputs()))
    inner_size = layout.inner_size
    has_few_masks = (inner_size * item_bytes % CACHE_LINE_BYTES == 0) | (inner_size >= 512)
    is_long_enough = inner_size >= (32 if item_bytes >= 4 else 128)
    capacity_quarters = select_value(inner_size >= 128, 5, 8)
    return has_few_masks | (is_long_enough & (4 * moved_bytes > capacity_quarters * capacity_bytes))


@cache
def _rank_fold_factors(channel_count: int, unrolled_lanes: int) -> tuple[int, ...]:
    """Return the fold factors by idle lanes, without any that an earlier one divides.

    Such a factor is never the first to divide a spatial size. Hence the last factor is 1.
    """

    def compute_idle_fraction(fold_factor: int) -> float:
        row_length = channel_count * fold_factor
        return round(1 - row_length / round_up(row_length, unrolled_lanes), 1)

    fold_factors: list[int] = []
    for fold_factor in sorted(range(1, unrolled_lanes + 1), key=compute_idle_fraction):
        if all(fold_factor % earlier for earlier in fold_factors):
            fold_factors.append(fold_factor)
    return tuple(fold_factors)


def fold_layout(layout: IndexLayout, target: CpuTarget) -> IndexLayout:
    """Put several positions in a channels-last row if the channels alone leave many lanes idle."""
    unrolled_lanes = 4 * _count_lanes(layout, target)
    if layout.kernel.pattern is not Pattern.columns or layout.channel_count >= 4 * unrolled_lanes:
        return layout
    if has_chunk_grad_rows(layout.kernel) or layout.kernel.saves_coefficients:
        return layout
    *candidates, _ = _rank_fold_factors(layout.channel_count, unrolled_lanes)
    if not candidates or layout.spatial_size < MIN_FOLDED_ROWS:
        return layout
    max_factor = 1 + layout.spatial_size // MIN_FOLDED_ROWS
    # A score has a byte for the factor, one for its rank, and above those a penalty if unusable.
    best_score = len(candidates) << 8 | 1
    for rank, factor in enumerate(candidates):
        penalty = layout.spatial_size % factor | (max_factor < factor)
        best_score = select_min(best_score, penalty << 16 | (rank << 8 | factor))
    return layout.fold_spatial(best_score & 0xFF) or layout


def _fits_in_cache(layout: IndexLayout, thread_count: int, use_non_temporal: bool) -> bool:
    cached_bytes = layout.count_moved_bytes()
    if layout.kernel.backward:
        output_item_bytes = sum(map(layout.get_item_bytes, layout.list_full_size_outputs()))
        cached_bytes -= layout.element_count * output_item_bytes * use_non_temporal
    # Channels-last blocks defeat the hardware prefetcher: a miss doubles their time, and needless
    # prefetch instructions add a tenth. So they assume that other processes use more of the cache.
    llc_divisor = 4 if layout.kernel.pattern is Pattern.columns else 2
    return cached_bytes <= _estimate_cache_capacity(thread_count, llc_divisor)


def _may_pipeline_rows(layout: IndexLayout, planner: FamilyPlanner, lanes: int) -> bool:
    """Return whether to plan `kernels/row_pipeline.py`. The shortest calls skip that work."""
    is_supported = planner.family is KernelFamily.FORWARD and can_pipeline_rows(layout.kernel)
    return (
        is_supported
        and layout.spatial_size >= MIN_LONG_SEGMENT_SIZE
        and layout.spatial_size % (LONG_LOOP_VECTORS * lanes) == 0
        and _count_work_bytes(layout) >= 2 * MIN_BYTES_PER_THREAD
    )


def plan_launch(
    layout: IndexLayout, target: CpuTarget, thread_count: int, allow_non_temporal: bool
) -> Plan:
    """Return the kernel parameters and the schedule of `layout` on `thread_count` threads."""
    kernel = layout.kernel
    if kernel.pattern is Pattern.strided:
        use_non_temporal = allow_non_temporal & should_use_non_temporal(layout, thread_count)
        is_cached = _fits_in_cache(layout, thread_count, use_non_temporal)
        return Plan(*strided_planner.plan_launch(layout, thread_count, use_non_temporal, is_cached))
    planner = select_planner(layout)
    lanes = _count_lanes(layout, target)
    is_layer = _is_layer_norm(layout)
    tiling = planner.choose_tiling(layout, lanes, thread_count)
    use_non_temporal = allow_non_temporal & should_use_non_temporal(layout, thread_count)
    is_pipelined = False
    if _may_pipeline_rows(layout, planner, lanes) and not tiling.wave_size:
        pipelined_rows = count_pipelined_rows(layout, thread_count)
        # Non-temporal stores start at a cache line, which would change the order of summation.
        is_pipelined = select_value(use_non_temporal, 0, pipelined_rows > lanes) > 0
        tiling = tiling._replace(
            work_item_channels=select_value(
                is_pipelined, pipelined_rows, tiling.work_item_channels
            ),
            tile_channels=select_value(is_pipelined, lanes, tiling.tile_channels),
        )
    channels = tiling.work_item_channels

    sample_count = count_independent_samples(layout)
    if not planner.splits_work_items:  # the samples of one work item count as one
        sample_count = ceil_div(sample_count, tiling.tile_batch)
    work_items_per_sample = ceil_div(layout.channel_count, channels)
    channel_tile_count = ceil_div(channels, tiling.tile_channels)
    spatial_tile_count = ceil_div(layout.spatial_size, tiling.tile_spatial)
    batch_tile_count = ceil_div(layout.batch_size, tiling.tile_batch) if layout.reduces_batch else 1
    chunk_count = spatial_tile_count * batch_tile_count
    combine_task_channels = select_value(is_pipelined, lanes, channels)
    if tiling.wave_size:
        max_channels = select_max(channels * tiling.wave_size // thread_count, lanes)
        combine_task_channels = compute_balanced_tile_size(
            channels, max_channels, layout.channels_per_group
        )

    scalar_bytes = kernel.arithmetic.bits // 8
    coefficients_pitch = compute_pitch(channels * layout.fold_factor * scalar_bytes)
    combined_sums_offset = COEFFICIENT_ROW_COUNT * coefficients_pitch
    partials_offset = combined_sums_offset + round_up(MOMENT_COUNT * 8 * channels, CACHE_LINE_BYTES)
    partials_pitch = compute_pitch(chunk_count * layout.fold_factor * channels * scalar_bytes)

    grad_count = len(kernel.reduced_grads)
    scratch_bytes = partials_offset + select_max(MOMENT_COUNT, grad_count) * partials_pitch
    input_cache_offset = 0
    if (dtype := get_cached_input_dtype(kernel)) and layout.spatial_size <= MAX_CACHED_ROW_WIDTH:
        input_cache_offset = scratch_bytes
        scratch_bytes += channels * layout.spatial_size * dtype.bits // 8
    grad_length = layout.spatial_size if is_layer else layout.channel_count
    grad_rows_per_sample = work_items_per_sample if is_layer else 1
    grad_rows = sample_count * grad_rows_per_sample
    if has_chunk_grad_rows(kernel):
        grad_rows_per_sample, grad_rows = spatial_tile_count, sample_count * chunk_count
    grad_pitch = grad_length * scalar_bytes
    if is_layer:  # padded, because the kernel accumulates two whole vectors at a time
        grad_pitch = compute_pitch(grad_pitch + 2 * target.vector_bytes)

    if has_apply_pass_grads(kernel) and not is_layer:
        use_non_temporal = False
    elif can_cache_grad_in_dx(kernel) and has_16_vector_registers(target):
        use_non_temporal &= thread_count > MAX_COMPUTE_BOUND_THREADS
    # For cached data the hardware prefetcher is faster than prefetch instructions.
    apply_prefetch = (None if is_layer else tiling.apply_prefetch) or PrefetchOffsets()
    reduce_distance = 0
    is_dense_uncached_tile = False
    if not _fits_in_cache(layout, thread_count, use_non_temporal):
        reduce_distance = PREFETCH_BYTES // layout.get_item_bytes("x")
        apply_prefetch = tiling.apply_prefetch or PrefetchOffsets(k=reduce_distance)
        _, row_stride_bytes = layout.arg_layouts["x"].strides
        row_stride = row_stride_bytes // layout.get_item_bytes("x")
        if kernel.pattern is Pattern.columns:
            reduce_distance = row_stride * REGISTER_BLOCK_ROWS
        is_dense_uncached_tile = (channel_tile_count == 1) & (row_stride == layout.inner_size)

    params = KernelParams(
        batch_size=layout.batch_size,
        channel_count=layout.channel_count,
        spatial_size=layout.spatial_size,
        channels_per_group=layout.channels_per_group,
        fold_factor=layout.fold_factor,
        reduction_size=layout.reduction_size,
        work_item_channels=channels,
        work_items_per_sample=work_items_per_sample,
        tile_channels=tiling.tile_channels,
        channel_tile_count=channel_tile_count,
        combine_task_channels=combine_task_channels,
        tile_spatial=tiling.tile_spatial,
        spatial_tile_count=spatial_tile_count,
        tile_batch=tiling.tile_batch,
        chunk_count=chunk_count,
        apply_prefetch_distance=apply_prefetch.k,
        apply_prefetch_i=apply_prefetch.i,
        apply_prefetch_j=apply_prefetch.j,
        reduce_prefetch_distance=reduce_distance,
        can_pack_rows=planner.family is KernelFamily.SHORT_ROWS and can_pack_rows(layout),
        prefetch_in_memory_order=is_dense_uncached_tile,
        use_non_temporal=use_non_temporal,
        store_lag=is_pipelined * lanes,
        coefficients_pitch=coefficients_pitch,
        combined_sums_offset=combined_sums_offset,
        partials_offset=partials_offset,
        partials_pitch=partials_pitch,
        input_cache_offset=input_cache_offset,
        partial_grad_rows=grad_rows,
        partial_grad_pitch=grad_pitch,
        partial_grad_rows_per_sample=grad_rows_per_sample,
        grad_vector_count=layout.grad_vector_count,
    )
    tasks = planner.count_tasks(
        kernel, chunk_count * channel_tile_count, ceil_div(channels, combine_task_channels)
    )
    grad_tile_count = layout.grad_vector_count * ceil_div(grad_length, FINALIZE_TILE_COLUMNS)
    schedule = Schedule(
        work_item_count=sample_count * work_items_per_sample,
        wave_size=tiling.wave_size,
        scratch_bytes=round_up(scratch_bytes, 128),
        workspace_bytes=round_up(grad_rows * grad_count * grad_pitch, 128),
        prepare_tasks=tasks.prepare,
        reduce_tasks=tasks.reduce,
        combine_tasks=select_value(is_pipelined, 0, tasks.combine),
        apply_tasks=select_value(is_pipelined, chunk_count, tasks.apply),
        finalize_tasks=grad_count * grad_tile_count if kernel.summed else 0,
    )
    return Plan(params, schedule)


def plan_transpose(layout: TransposeLayout) -> tuple[Schedule, int]:
    """Return the schedule of a transposition, and the threads that it has enough work for."""
    matrix_count = layout.inner_count * layout.outer_count
    tile_count = (
        matrix_count
        * ceil_div(layout.row_count, TRANSPOSE_TILE_ROWS)
        * ceil_div(layout.column_count, TRANSPOSE_TILE_COLUMNS)
    )
    element_count = matrix_count * layout.row_count * layout.column_count
    return Schedule(tile_count, apply_tasks=1), element_count * 8 // MIN_BYTES_PER_THREAD
