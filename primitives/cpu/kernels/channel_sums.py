"""Tasks that sum per channel over a tile, for either pass of the channel backward kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.values import Value
from primkey.primitives.cpu.codegen.frontend import Int64, device_function, intrinsic
from primkey.primitives.cpu.params import REGISTER_BLOCK_ROWS

from .context import KernelContext, RowBlock, SegmentBatch, TaskFunction, Tile, VectorCoord
from .kernel_builder import KernelBuilder, TableColumn, store_table
from .lane_reduction import AccumulatorBuffer, make_zeros
from .tasks import build_batch_task, build_tile_locator
from .vector_loops import build_column_loop, build_reduce_loop


class ChannelSums[Coefficients](NamedTuple):
    """The emitters that define the sums. A `channel` counts from the work item's first.

    Attributes:
        rows: The table row of each sum.
        load_coefficients: Takes `(ctx, channel, lanes, valid_lanes)`.
        accumulate: Takes `(ctx, fragment, coefficients, sums)`, and returns the updated sums.
        locate_sums: Takes `(ctx, chunk, channel)`, and returns where that chunk's sums are stored.
    """

    rows: range
    load_coefficients: Callable[[KernelContext, Int64, int, Int64 | None], Coefficients]
    accumulate: Callable[[KernelContext, Fragment, Coefficients, list[Value]], list[Value]]
    locate_sums: Callable[[KernelContext, Int64, Int64], TableColumn]


class _GradBlock(NamedTuple):
    rows: RowBlock
    is_first: bool  # in its chunk, so that there are no partial sums to add to


def build_channel_sums_task[Coefficients](
    builder: KernelBuilder, reduction: ChannelSums[Coefficients]
) -> TaskFunction:
    """Build the task that stores the sums of each channel of one tile."""
    if builder.is_channels_last:
        return _build_channels_last_task(builder, reduction)
    return _build_channels_first_task(builder, reduction)


def _build_channels_first_task[Coefficients](
    builder: KernelBuilder, reduction: ChannelSums[Coefficients]
) -> TaskFunction:
    buffer = AccumulatorBuffer("add", builder.scalar_type, builder.lanes, len(reduction.rows))

    def load_coefficients(ctx: KernelContext, batch: SegmentBatch, j: Int64) -> Coefficients:
        return reduction.load_coefficients(ctx, j - ctx.first_channel, 1, None)

    def accumulate_sums(
        ctx: KernelContext, fragment: Fragment, coefficients: Coefficients, sums: list[Value]
    ) -> list[Value]:
        sums = reduction.accumulate(ctx, fragment, coefficients, sums)
        builder.prefetch_inputs(fragment, ctx.params.reduce_prefetch_distance)
        return sums

    @intrinsic
    def store_partials(
        ctx: KernelContext, chunk: Int64, channel: Int64, accumulators: Value, segment_count: Int64
    ) -> None:
        sums = buffer.reduce_segments(accumulators, segment_count)
        store_table(reduction.locate_sums(ctx, chunk, channel), reduction.rows, sums, segment_count)

    reduce_segments = build_reduce_loop(
        builder, buffer, load_coefficients, accumulate_sums, builder.unrolled_width
    )

    @device_function
    def reduce_batch(
        ctx: KernelContext, tile: Tile, accumulators: Value, j: Int64, j_end: Int64
    ) -> None:
        chunk, _, _, i, i_end, k, k_end = tile
        reduce_segments(ctx, SegmentBatch(j, accumulators, None, 0), i, i_end, j, j_end, k, k_end)
        store_partials(ctx, chunk, j - ctx.first_channel, accumulators, j_end - j)

    return build_batch_task(builder, buffer, reduce_batch)


def _build_channels_last_task[Coefficients](
    builder: KernelBuilder, reduction: ChannelSums[Coefficients]
) -> TaskFunction:
    width = builder.unrolled_width
    grad_rows = reduction.rows
    locate_tile = build_tile_locator(builder)
    make_zero_sums = intrinsic(lambda: make_zeros(len(grad_rows), builder.scalar_type, width))

    @intrinsic
    def load_coefficients(ctx: KernelContext, k: Int64, valid_lanes: Int64 | None) -> Coefficients:
        return reduction.load_coefficients(ctx, k - ctx.first_channel, width, valid_lanes)

    @intrinsic
    def accumulate_row(
        ctx: KernelContext,
        coord: VectorCoord,
        block: RowBlock,
        coefficients: Coefficients,
        sums: list[Value],
    ) -> list[Value]:
        fragment = builder.make_fragment(ctx, coord, width)
        sums = reduction.accumulate(ctx, fragment, coefficients, sums)
        builder.prefetch_next_block(ctx, fragment, block)
        return sums

    @intrinsic
    def add_partials(
        ctx: KernelContext, chunk: Int64, k: Int64, valid_lanes: Int64 | None, sums: list[Value]
    ) -> list[Value]:
        column = reduction.locate_sums(ctx, chunk, k - ctx.first_channel)
        partials = builder.load_table(column, grad_rows, width, valid_lanes)
        return [previous + addend for previous, addend in zip(partials, sums, strict=True)]

    @intrinsic
    def store_partials(
        ctx: KernelContext, chunk: Int64, k: Int64, valid_lanes: Int64 | None, sums: list[Value]
    ) -> None:
        column = reduction.locate_sums(ctx, chunk, k - ctx.first_channel)
        store_table(column, grad_rows, sums, valid_lanes)

    @device_function
    def reduce_columns(
        ctx: KernelContext, block: _GradBlock, k: Int64, valid_lanes: Int64 | None
    ) -> None:
        rows, is_first = block
        coefficients = load_coefficients(ctx, k, valid_lanes)
        sums = make_zero_sums()
        j = rows.j_start
        while j < rows.j_end:
            coord = VectorCoord(rows.i, j, k, valid_lanes)
            sums = accumulate_row(ctx, coord, rows, coefficients, sums)
            j += 1
        store_partials(
            ctx,
            rows.chunk,
            k,
            valid_lanes,
            sums if is_first else add_partials(ctx, rows.chunk, k, valid_lanes, sums),
        )

    reduce_block = build_column_loop(width, reduce_columns)

    @device_function
    def reduce_tile(ctx: KernelContext, task: Int64) -> None:
        chunk, channel_start, channel_end, i, _, j_start, j_end = locate_tile(ctx, task)
        for j in range(j_start, j_end, REGISTER_BLOCK_ROWS):
            rows = RowBlock(chunk, i, j, min(j + REGISTER_BLOCK_ROWS, j_end))
            block = _GradBlock(rows, j == j_start)
            k_start = ctx.first_channel + channel_start
            k_end = (ctx.first_channel + channel_end) * ctx.params.fold_factor
            reduce_block(ctx, block, k_start, k_end)

    return reduce_tile
