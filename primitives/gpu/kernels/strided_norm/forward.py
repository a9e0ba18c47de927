"""The forward kernel of layer and RMS norm across a strided axis.

A block stages one tile in shared memory, reduces the moments of each position, and stores y. A
dynamic scale adds a pass in between, which reduces the absolute maximum of y.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from primkey.primitives.codegen import chunked_moments
from primkey.primitives.codegen.dynamic_scales import compute_dynamic_scale
from primkey.primitives.codegen.moments import CountAndSum, MeanRstd, Moments
from primkey.primitives.codegen.values import Value, apply_op, make_constant
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    KernelFunction,
    LaunchParams,
    add_i32,
    enter_kernel,
    is_less_i32,
    make_predicate,
    skip_call,
    to_i32,
    wait_for_grid_dependency,
)
from primkey.primitives.gpu.strided_resources import MAX_CHUNK_CHANNELS
from primkey.primitives.keys import GpuVariant, NormKernel, QuantMode

from .group_table import Group, GroupTable, Partial, PartialSums
from .sample_tiling import make_tiling
from .tiling import StridedTiling, ThreadTile, locate_block


def _build_thread_moments(
    tiling: StridedTiling,
) -> Callable[[KernelContext, ThreadTile], list[Moments]]:
    """Build the function that sums the thread's channels, for each of its position vectors."""
    variant = tiling.variant
    chunk_batches = MAX_CHUNK_CHANNELS // variant.unroll

    @intrinsic
    def start_chunk(
        ctx: KernelContext, tile: ThreadTile, start: Value
    ) -> tuple[Value, list[Moments]]:
        stop = apply_op("min", start + chunk_batches, tiling.count_batches(ctx, tile.rank))
        element_count = (stop - start) * variant.unroll
        first_channel = tiling.load_batch(ctx, tile, start)[0]
        return stop, [chunked_moments.start_chunk(each, element_count) for each in first_channel]

    def accumulate_batch(
        ctx: KernelContext, tile: ThreadTile, iteration: Value, _: None, chunks: list[Moments]
    ) -> list[Moments]:
        for fragments in tiling.load_batch(ctx, tile, iteration):
            chunks = [*map(chunked_moments.accumulate_fragment, chunks, fragments)]
        return chunks

    accumulate_batches = tiling.build_range_loop(accumulate_batch)

    @device_function
    def sum_chunk(ctx: KernelContext, tile: ThreadTile, start: Value) -> list[Moments]:
        stop, chunks = start_chunk(ctx, tile, start)
        return accumulate_batches(ctx, tile, start, stop, None, chunks)

    @device_function
    def sum_only_chunk(ctx: KernelContext, tile: ThreadTile) -> list[Moments]:
        return sum_chunk(ctx, tile, to_i32(0))

    if variant.resident:
        return sum_only_chunk

    @intrinsic
    def add_chunks(totals: list[Moments], chunks: list[Moments]) -> list[Moments]:
        pairs = zip(totals, chunks, strict=True)
        return [chunked_moments.add_chunk(*pair, tiling.kernel.centered) for pair in pairs]

    @intrinsic
    def narrow_totals(totals: list[Moments]) -> list[Moments]:
        return [chunked_moments.narrow_moments(total, tiling.scalar_type) for total in totals]

    widen_chunks = intrinsic(lambda chunks: [*map(chunked_moments.widen_moments, chunks)])
    count_batches = intrinsic(lambda ctx, tile: tiling.count_batches(ctx, tile.rank))

    @device_function
    def sum_all_chunks(ctx: KernelContext, tile: ThreadTile) -> list[Moments]:
        totals = widen_chunks(sum_only_chunk(ctx, tile))
        start = to_i32(chunk_batches)
        while is_less_i32(start, count_batches(ctx, tile)):
            totals = add_chunks(totals, sum_chunk(ctx, tile, start))
            start = add_i32(start, chunk_batches)
        return narrow_totals(totals)

    return sum_all_chunks


def _build_statistics(table: GroupTable) -> Callable[[KernelContext, ThreadTile], None]:
    """Build the function that computes the statistics of a staged tile, and fills the table."""
    tiling = table.tiling
    scalar_type = tiling.scalar_type
    field_count = len(table.statistics_rows)

    def combine_moments(ctx: KernelContext, group: Group, partials: list[Partial]) -> None:
        count = ctx.params.channel_count.to("i32").to(scalar_type)
        if tiling.kernel.centered:
            parts = [
                Moments(
                    (tiling.count_batches(ctx, rank) * tiling.variant.unroll).to(scalar_type),
                    *fields,
                )
                for rank, fields in partials
            ]
            shift = instructions.shuffle_xor(parts[0].shift, partials[0].rank)  # that of rank 0
            (total,) = table.reduce_terms(
                "add", [[part.compute_sum_about(shift)] for part in parts]
            )
            mean = CountAndSum(count, total).make_centered_moments(shift).shift
            sums = table.reduce_terms("add", [part.compute_shifted_sums(mean) for part in parts])
            moments = Moments(count, mean, *sums)
        else:
            zero = make_constant(scalar_type, 0)
            sums = table.reduce_terms("add", [fields for _, fields in partials])
            moments = Moments(count, zero, zero, *sums)
        table.store_statistics(ctx, group, moments.compute_mean_variance(scalar_type))

    @intrinsic
    def select_fields(thread_moments: list[Moments]) -> PartialSums:
        return [list(moments[-field_count:]) for moments in thread_moments]

    @intrinsic
    def make_zero_partials() -> PartialSums:
        zero = make_constant(scalar_type, 0, tiling.variant.vector)
        return [[zero] * field_count] * tiling.vector_count

    is_active = intrinsic(lambda tile: tile.is_active)
    wait_for_staging = intrinsic(tiling.wait_for_staging)
    compute_thread_moments = _build_thread_moments(tiling)
    reduce_groups = table.build_reduction(field_count, scalar_type, combine_moments)

    @device_function
    def compute_statistics(ctx: KernelContext, tile: ThreadTile) -> None:
        wait_for_staging()
        partials = make_zero_partials()
        if is_active(tile):
            partials = select_fields(compute_thread_moments(ctx, tile))
        reduce_groups(ctx, tile, partials)

    return compute_statistics


def _build_dynamic_scales(
    table: GroupTable,
) -> Callable[[KernelContext, ThreadTile, list[MeanRstd]], None]:
    """Build the function that stores each position's scale, and its inverse in the table."""
    tiling = table.tiling

    def accumulate_abs_max(
        ctx: KernelContext,
        tile: ThreadTile,
        iteration: Value,
        mean_rstds: list[MeanRstd],
        maxima: PartialSums,
    ) -> PartialSums:
        for fragments in tiling.load_batch(ctx, tile, iteration):
            maxima = [
                [apply_op("max", maximum, each.compute_abs_bits(each.compute_output(mean_rstd)))]
                for each, mean_rstd, (maximum,) in zip(fragments, mean_rstds, maxima, strict=True)
            ]
        return maxima

    def store_scale(ctx: KernelContext, group: Group, partials: list[Partial]) -> None:
        kernel_args = tiling.get_args(ctx)
        (abs_max,) = table.reduce_terms("max", [fields for _, fields in partials])
        bits, inverse = compute_dynamic_scale(kernel_args, abs_max)
        predicate = make_predicate(group.is_leader)
        kernel_args.store_value("scale", group.group_index, bits.view("f32"), predicate)
        table.store_rows(ctx, table.extra_rows, group.offset, [inverse.to(tiling.scalar_type)])

    @intrinsic
    def make_zero_maxima() -> PartialSums:
        return [[make_constant("i32", 0, tiling.variant.vector)]] * tiling.vector_count

    accumulate_maxima = tiling.build_batch_loop(accumulate_abs_max)
    reduce_groups = table.build_reduction(1, "i32", store_scale)

    @device_function
    def compute_scales(ctx: KernelContext, tile: ThreadTile, mean_rstds: list[MeanRstd]) -> None:
        reduce_groups(ctx, tile, accumulate_maxima(ctx, tile, mean_rstds, make_zero_maxima()))

    return compute_scales


def build_kernel(kernel: NormKernel, variant: GpuVariant) -> KernelFunction:
    """Build the forward strided norm kernel. Each block works on one tile."""
    tiling = make_tiling(kernel, variant)
    table = GroupTable(tiling)

    @intrinsic
    def load_inverse_scales(ctx: KernelContext, tile: ThreadTile) -> list[list[Value]]:
        return [
            table.load_rows(ctx, table.extra_rows, vector.offset, variant.vector)
            for vector in tile.vectors
        ]

    def store_batch(
        ctx: KernelContext,
        tile: ThreadTile,
        iteration: Value,
        mean_rstds: list[MeanRstd],
        inverse_scales: list[list[Value]],
    ) -> list[list[Value]]:
        for fragments in tiling.load_batch(ctx, tile, iteration):
            for fragment, mean_rstd, scale in zip(
                fragments, mean_rstds, inverse_scales, strict=True
            ):
                fragment.store_output(fragment.compute_output(mean_rstd), *scale)
        return inverse_scales

    locate_tile = intrinsic(tiling.locate_tile)
    stage_tile = tiling.build_staging()
    wait_for_staging = intrinsic(tiling.wait_for_staging) if kernel.given_stats else skip_call
    write_tile = tiling.build_writeback()
    prefetch_parameters = tiling.build_prefetch()
    fill_table = table.build_statistics_loader() if kernel.given_stats else _build_statistics(table)
    load_mean_rstds = intrinsic(table.load_thread_mean_rstd)
    has_dynamic_scales = kernel.scaling is QuantMode.dynamic_fp
    compute_scales = _build_dynamic_scales(table) if has_dynamic_scales else skip_call
    store_tile = tiling.build_batch_loop(store_batch)

    def normalize_tile(arguments: Sequence[Value], params: LaunchParams) -> None:
        ctx, block_index = enter_kernel(arguments, params)
        segment, start = locate_block(ctx, block_index)
        tile = locate_tile(ctx, segment, start)
        wait_for_grid_dependency(ctx)
        stage_tile(ctx, tile)
        prefetch_parameters(ctx, tile)
        fill_table(ctx, tile)
        wait_for_staging()
        mean_rstds = load_mean_rstds(ctx, tile)
        compute_scales(ctx, tile, mean_rstds)
        store_tile(ctx, tile, mean_rstds, load_inverse_scales(ctx, tile))
        write_tile(ctx, tile)

    return normalize_tile
