"""The forward kernel of layer norm and RMS norm.

The threads of a row load it, all-reduce its shifted sums, and store y. A dynamic per-row scale adds
a pass in between, which reduces the absolute maximum of y. Block scales need no such pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from primkey.primitives.codegen.dynamic_scales import compute_dynamic_scale, to_stored_scale
from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.moments import MeanRstd, MeanVariance, Moments, ShiftedSums
from primkey.primitives.codegen.values import Value, apply_op, make_constant, store
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    KernelFunction,
    LaunchParams,
    enter_kernel,
    make_predicate,
    to_value,
    wait_for_grid_dependency,
)
from primkey.primitives.gpu.kernels.reduction.shifted_moments import build_moments_with_retry
from primkey.primitives.gpu.row_resources import MAX_EARLY_LOAD_THREADS, is_light_kernel
from primkey.primitives.keys import GpuVariant, NormKernel, QuantMode

from .block_scales import compute_abs_max_bits, store_block_scaled_chunk, stores_sum_early
from .row_tiling import RowCoord, RowRegisters, RowTiling, locate_row


class OutputCoefficients(NamedTuple):
    """What the output pass needs. The lists are empty unless the row has a dynamic scale."""

    mean_rstd: MeanRstd
    inverse_scale: list[Value]
    cached_outputs: list[Value]  # y before quantization, if the maximum pass kept it in registers


type RowWriter = Callable[[KernelContext, RowCoord, RowRegisters, OutputCoefficients, Value], Value]


def _is_row_leader(row: RowCoord) -> Value:
    return row.rank.equals(0) & (row.length > 0)


def _build_statistics(
    tiling: RowTiling,
) -> Callable[[KernelContext, RowCoord, Value, RowRegisters, Value], MeanVariance]:
    """Build the function that returns a row's mean and variance in all of its threads.

    Its last parameter is the shift of the first summation.
    """
    scalar_type = tiling.scalar_type
    centered = tiling.kernel.centered

    @intrinsic
    def load_statistics(
        ctx: KernelContext, row: RowCoord, row_index: Value, registers: RowRegisters, shift: Value
    ) -> MeanVariance:
        return tiling.get_args(ctx).load_statistics(row_index, 1, row.length)

    if tiling.kernel.given_stats:
        return load_statistics

    def accumulate_chunk(
        ctx: KernelContext,
        row: RowCoord,
        first_column: Value,
        registers: RowRegisters,
        shift: Value,
        totals: list[Value],
    ) -> list[Value]:
        sums = ShiftedSums.make_zero(scalar_type, tiling.variant.vector)
        for fragment in tiling.load_chunk(ctx, row, first_column, registers):
            if stores_sum_early(tiling):
                fragment.store_sum()
            sums = sums.accumulate_value(
                fragment.mask_tail(fragment.compute_centered(shift)), centered
            )
        return tiling.add_chunk_sums(totals, sums if centered else [sums.sum_of_squares])

    @intrinsic
    def make_moments(ctx: KernelContext, shift: Value, totals: list[Value]) -> Moments:
        total, sum_of_squares = totals if centered else (make_constant(scalar_type, 0), *totals)
        return Moments(ctx.params.column_count.to(scalar_type), shift, total, sum_of_squares)

    @intrinsic
    def compute_mean_variance(moments: Moments) -> MeanVariance:
        return moments.compute_mean_variance(scalar_type)

    accumulate_row = tiling.build_chunk_loop(accumulate_chunk, prefetches=True)
    make_zero_totals = intrinsic(lambda: tiling.make_zero_totals(2 if centered else 1))
    reduce_row = tiling.build_row_reduction("add")

    @device_function
    def compute_moments(
        ctx: KernelContext, inputs: tuple[RowCoord, RowRegisters], shift: Value, attempt: Value
    ) -> Moments:
        row, registers = inputs
        totals = accumulate_row(ctx, row, registers, shift, make_zero_totals())
        return make_moments(ctx, shift, reduce_row(ctx, row.rank, attempt, totals))

    # A row wider than a warp has its blocks to itself, so all or none of their threads retry.
    compute_moments_with_retry = build_moments_with_retry(compute_moments, unroll=True)

    @device_function
    def compute_statistics(
        ctx: KernelContext, row: RowCoord, row_index: Value, registers: RowRegisters, shift: Value
    ) -> MeanVariance:
        if centered:
            return compute_mean_variance(compute_moments_with_retry(ctx, (row, registers), shift))
        return compute_mean_variance(compute_moments(ctx, (row, registers), shift, to_value(0)))

    return compute_statistics


def _build_row_writer(tiling: RowTiling) -> RowWriter:
    """Build the output pass. Its last parameter, and its result, is the row index."""

    def store_chunk(
        ctx: KernelContext,
        row: RowCoord,
        first_column: Value,
        registers: RowRegisters,
        coefficients: OutputCoefficients,
        row_index: Value,
    ) -> Value:
        mean_rstd, inverse_scale, cached_outputs = coefficients
        fragments = tiling.iterate_output_fragments(ctx, row, first_column, registers)
        if tiling.kernel.columns_per_scale:
            outputs = {fragment: fragment.compute_output(mean_rstd) for fragment in fragments}
            store_block_scaled_chunk(tiling, row, outputs)
            return row_index
        results: Iterable[tuple[Fragment, Value]] = (
            zip(fragments, cached_outputs, strict=True)
            if cached_outputs
            else ((fragment, fragment.compute_output(mean_rstd)) for fragment in fragments)
        )
        # No load can move above a store, so the stores come last if registers allow.
        if tiling.variant.aligned and tiling.threads_per_row <= MAX_EARLY_LOAD_THREADS:
            results = list(results)
        for fragment, y in results:
            fragment.store_output(y, *inverse_scale)
        return row_index

    return tiling.build_chunk_loop(store_chunk)


class _MaximumState(NamedTuple):
    abs_max_bits: Value
    cached_outputs: list[Value]


def _build_coefficients(
    tiling: RowTiling,
) -> Callable[[KernelContext, RowCoord, RowRegisters, MeanRstd], OutputCoefficients]:
    """Build the function that computes and stores a row's dynamic scale, if it has one."""
    if tiling.kernel.scaling is not QuantMode.dynamic_fp or tiling.kernel.columns_per_scale:
        return intrinsic(
            lambda ctx, row, registers, mean_rstd: OutputCoefficients(mean_rstd, [], [])
        )
    # Only then does a thread store the same vectors that it holds in registers.
    caches_outputs = tiling.variant.resident and tiling.variant.aligned

    def accumulate_chunk_max(
        ctx: KernelContext,
        row: RowCoord,
        first_column: Value,
        registers: RowRegisters,
        mean_rstd: MeanRstd,
        state: _MaximumState,
    ) -> _MaximumState:
        fragments = tiling.load_chunk(ctx, row, first_column, registers)
        outputs = [fragment.compute_output(mean_rstd) for fragment in fragments]
        chunk_max_bits = compute_abs_max_bits([*map(Fragment.mask_tail, fragments, outputs)])
        abs_max_bits = apply_op("max", state.abs_max_bits, chunk_max_bits)
        return _MaximumState(abs_max_bits, outputs if caches_outputs else [])

    @intrinsic
    def store_scale(
        ctx: KernelContext,
        row: RowCoord,
        mean_rstd: MeanRstd,
        state: _MaximumState,
        row_max: list[Value],
    ) -> OutputCoefficients:
        kernel_args = tiling.get_args(ctx)
        scale = compute_dynamic_scale(kernel_args, row_max[0])
        address = kernel_args.get_scale_address(row.i, row.j, make_constant("i64", 0))
        is_leader = make_predicate(_is_row_leader(row))
        store(address, to_stored_scale(kernel_args, scale.bits), is_leader)
        return OutputCoefficients(mean_rstd, [scale.inverse], state.cached_outputs)

    make_initial_state = intrinsic(lambda: _MaximumState(make_constant("i32", 0), []))
    get_thread_max = intrinsic(lambda state: [state.abs_max_bits])
    accumulate_row_max = tiling.build_chunk_loop(accumulate_chunk_max)
    reduce_row_max = tiling.build_row_reduction("max")

    @device_function
    def compute_coefficients(
        ctx: KernelContext,
        row: RowCoord,
        registers: RowRegisters,
        mean_rstd: MeanRstd,
    ) -> OutputCoefficients:
        state = accumulate_row_max(ctx, row, registers, mean_rstd, make_initial_state())
        # The statistics may have used reduction indices 0 and 1.
        row_max = reduce_row_max(ctx, row.rank, to_value(2), get_thread_max(state))
        return store_scale(ctx, row, mean_rstd, state, row_max)

    return compute_coefficients


def build_kernel(kernel: NormKernel, variant: GpuVariant) -> KernelFunction:
    """Build the forward layer norm kernel. Each thread works on one row."""
    tiling = RowTiling(kernel, variant)
    has_unpredicated_vectors = variant.whole > 0
    prefetches_rows = not is_light_kernel(kernel, variant)
    late_args = [name for name in tiling.column_args if name not in tiling.register_args]
    locate_thread = intrinsic(tiling.locate_thread)
    load_resident_row = intrinsic(tiling.load_resident_row)
    prefetch_row = intrinsic(partial(tiling.emit_prefetch, variant.staged))
    initialize_cluster = intrinsic(tiling.initialize_cluster)
    compute_statistics = _build_statistics(tiling)
    compute_coefficients = _build_coefficients(tiling)
    store_row = _build_row_writer(tiling)

    @intrinsic
    def load_first_shift(ctx: KernelContext, row: RowCoord) -> Value:
        if not kernel.centered or kernel.given_stats:
            return make_constant(tiling.scalar_type, 0)
        valid_lanes = None if has_unpredicated_vectors else row.length
        coord = Coord(row.i, row.j, make_constant("i64", 0), valid_lanes)
        return Fragment(tiling.get_args(ctx), coord, 1).compute_centered()

    @intrinsic
    def prefetch_weights(ctx: KernelContext, row: RowCoord) -> None:
        addresses = tiling.list_sector_addresses(ctx, row, late_args)
        instructions.prefetch_to_l1(addresses, non_negative=ctx.params.rows_per_iteration)

    @intrinsic
    def compute_mean_rstd(ctx: KernelContext, statistics: MeanVariance) -> MeanRstd:
        return tiling.get_args(ctx).compute_mean_rstd(statistics)

    @intrinsic
    def store_statistics(
        ctx: KernelContext, row: RowCoord, row_index: Value, statistics: MeanVariance
    ) -> None:
        kernel_args = tiling.get_args(ctx)
        should_store = _is_row_leader(row) & kernel_args.should_store_statistics()
        kernel_args.store_statistics(row_index, statistics, make_predicate(should_store))

    def normalize_rows(arguments: Sequence[Value], params: LaunchParams) -> None:
        ctx, block_index = enter_kernel(arguments, params)
        tile_index, row_in_tile, rank = locate_thread(ctx.thread_index, block_index)
        row_index = tile_index * params.rows_per_iteration + row_in_tile
        if has_unpredicated_vectors and row_index >= params.row_count:
            return
        row = locate_row(ctx, row_index, params.row_count, rank)
        # L2 is coherent, so a prefetch may precede the wait.
        later_index = row_index + params.prefetch_distance
        if prefetches_rows and later_index < params.row_count:
            prefetch_row(ctx, locate_row(ctx, later_index, params.row_count, rank))
        wait_for_grid_dependency(ctx)
        registers = load_resident_row(ctx, row)
        shift = load_first_shift(ctx, row)
        if block_index < params.prefetch_blocks and not row_in_tile:
            prefetch_weights(ctx, row)
        initialize_cluster(ctx)
        statistics = compute_statistics(ctx, row, row_index, registers, shift)
        mean_rstd = compute_mean_rstd(ctx, statistics)
        coefficients = compute_coefficients(ctx, row, registers, mean_rstd)
        store_row(ctx, row, registers, coefficients, row_index)
        store_statistics(ctx, row, row_index, statistics)

    return normalize_rows
