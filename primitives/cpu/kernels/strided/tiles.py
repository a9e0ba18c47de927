"""The loops over tiles that the strided kernels share.

A tile has all channels of some consecutive *positions* of one sample, and stays cached between the
passes. Each position is a reduction group, and has one vector lane and one column of the
coefficient table. A work item is one task: `spatial_tile_count` tiles of `tile_batch` samples.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from primkey.primitives.codegen.coefficient_table import MEAN_RSTD_ROWS, load_rows, store_rows
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.moments import MeanRstd, MeanVariance
from primkey.primitives.codegen.values import Value, make_constant, where
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_int,
    as_value,
    device_function,
    intrinsic,
)
from primkey.primitives.cpu.kernels.context import KernelContext, TaskFunction, VectorCoord
from primkey.primitives.cpu.kernels.kernel_builder import KernelBuilder
from primkey.primitives.cpu.kernels.vector_loops import build_column_loop, build_store_loop
from primkey.primitives.keys import Access


class PositionTile(NamedTuple):
    """The channels from `j_start` to `j_end` of a tile."""

    i: Int64
    j_start: Int64
    j_end: Int64
    k_start: Int64
    k_end: Int64


class ChannelConstants(NamedTuple):
    """What is constant along one channel of a tile."""

    k_start: Value
    broadcast_bits: list[Value]  # of each of `StridedBuilder.broadcast_args`


type TileFunction = Callable[[KernelContext, PositionTile], None]
type VectorFunction = Callable[[KernelContext, PositionTile, Int64, Int64 | None], None]


def build_position_loop(width: int, process_vector: VectorFunction) -> TileFunction:
    """Build a loop that calls `process_vector(ctx, tile, k, valid_lanes)` every `width` of k."""
    iterate_columns = build_column_loop(width, process_vector)

    @device_function
    def iterate_positions(ctx: KernelContext, tile: PositionTile) -> None:
        iterate_columns(ctx, tile, tile.k_start, tile.k_end)

    return iterate_positions


def build_chunk_loop(chunk_channels: int, process_chunk: TileFunction) -> TileFunction:
    """Build a loop that calls `process_chunk` on every `chunk_channels` channels of a tile."""

    @device_function
    def iterate_chunks(ctx: KernelContext, tile: PositionTile) -> None:
        for j in range(tile.j_start, tile.j_end, chunk_channels):
            j_end = min(j + chunk_channels, tile.j_end)
            process_chunk(ctx, PositionTile(tile.i, j, j_end, tile.k_start, tile.k_end))

    return iterate_chunks


def build_work_item_task(process_tile: TileFunction) -> TaskFunction:
    """Build the task that calls `process_tile` on each tile of a work item, in memory order."""

    @device_function
    def iterate_tiles(ctx: KernelContext, task: Int64) -> None:
        params = ctx.params
        position_count = params.spatial_tile_count * params.tile_spatial
        start = (ctx.work_item - ctx.sample * params.work_items_per_sample) * position_count
        end = min(start + position_count, params.spatial_size)
        first_sample = ctx.sample * params.tile_batch
        for i in range(first_sample, min(first_sample + params.tile_batch, params.batch_size)):
            k = start
            while k < end:
                k_end = min(k + params.tile_spatial, end)
                process_tile(ctx, PositionTile(i, 0, params.channel_count, k, k_end))
                k = k_end

    return iterate_tiles


class StridedBuilder:
    """Emits the accesses to a tile's values per position, and builds the loops that need them."""

    def __init__(self, builder: KernelBuilder) -> None:
        self.builder = builder
        self.kernel = builder.kernel
        self.broadcast_args = [
            operand.role for operand in self.kernel.operands if operand.access is Access.broadcast
        ]

    def get_group_index(self, ctx: KernelContext, tile: PositionTile, k: Int64) -> Value:
        """Return the index of position `k` in the statistics."""
        return as_value(tile.i * ctx.params.spatial_size + k)

    def _locate_totals(self, ctx: KernelContext, column: Int64) -> tuple[Value, Value]:
        address = ctx.scratch + ctx.params.combined_sums_offset + column * 8
        return as_value(address), as_value(ctx.params.partials_pitch)

    def load_totals(self, ctx: KernelContext, column: Int64, count: int, lanes: int) -> list[Value]:
        """Load `count` f64 sums for `lanes` positions. Their rows are padded to whole vectors."""
        return load_rows(*self._locate_totals(ctx, column), range(count), "f64", lanes, None)

    def store_totals(self, ctx: KernelContext, column: Int64, totals: Sequence[Value]) -> None:
        store_rows(*self._locate_totals(ctx, column), range(len(totals)), totals, None)

    def load_mean_rstd(
        self, ctx: KernelContext, column: Int64, lanes: int, valid_lanes: Int64 | None
    ) -> MeanRstd:
        values = self.builder.load_coefficients(ctx, MEAN_RSTD_ROWS, column, lanes, valid_lanes)
        zero = make_constant(self.builder.scalar_type, 0, lanes)
        return MeanRstd(*values) if self.kernel.centered else MeanRstd(zero, zero, values[-1])

    def build_table_writer(
        self,
        emit_statistics: Callable[[KernelContext, PositionTile, Int64, Int64 | None], MeanVariance],
    ) -> TileFunction:
        """Build the function that fills the table, and saves the statistics if they are outputs.

        `emit_statistics(ctx, tile, k, valid_lanes)` returns those of one vector of positions.
        """
        builder = self.builder

        @intrinsic
        def store_vector(
            ctx: KernelContext, tile: PositionTile, k: Int64, valid_lanes: Int64 | None
        ) -> None:
            kernel_args = builder.get_args(ctx)
            statistics = emit_statistics(ctx, tile, k, valid_lanes)
            mean_rstd = kernel_args.compute_mean_rstd(statistics)
            builder.store_coefficients(ctx, MEAN_RSTD_ROWS, k - tile.k_start, mean_rstd, None)
            saved_lanes = where(kernel_args.should_store_statistics(), as_value(tile.k_end - k), 0)
            kernel_args.store_statistics(
                self.get_group_index(ctx, tile, k), statistics, saved_lanes
            )

        return build_position_loop(builder.lanes, store_vector)

    def load_given_statistics(
        self, ctx: KernelContext, tile: PositionTile, k: Int64, valid_lanes: Int64 | None
    ) -> MeanVariance:
        index = self.get_group_index(ctx, tile, k)
        kernel_args = self.builder.get_args(ctx)
        return kernel_args.load_statistics(index, self.builder.lanes, as_value(valid_lanes))

    def load_channel_constants(
        self, ctx: KernelContext, tile: PositionTile, j: Int64
    ) -> ChannelConstants:
        """Hoist these loads by hand: LLVM assumes that the outputs alias the weights."""
        fragment = self.builder.make_fragment(ctx, VectorCoord(tile.i, j, tile.k_start, None), 1)
        return ChannelConstants(
            as_value(tile.k_start), [*map(fragment.load_bits, self.broadcast_args)]
        )

    def bind_constants(self, fragment: Fragment, constants: ChannelConstants) -> Int64:
        """Give `fragment` the `constants` of its channel, and return its column of the table."""
        fragment.loaded_bits.update(zip(self.broadcast_args, constants.broadcast_bits, strict=True))
        return as_int(fragment.coord.k - constants.k_start)

    def build_store_pass(
        self, emit_store: Callable[[KernelContext, Fragment, Int64], object]
    ) -> TileFunction:
        """Build the pass that calls `emit_store(ctx, fragment, column)`, one channel at a time."""

        def store_fragment(
            ctx: KernelContext, fragment: Fragment, constants: ChannelConstants
        ) -> None:
            emit_store(ctx, fragment, self.bind_constants(fragment, constants))

        store_segments = build_store_loop(self.builder, self.load_channel_constants, store_fragment)

        @device_function
        def store_chunk(ctx: KernelContext, tile: PositionTile) -> None:
            store_segments(ctx, tile, tile.i, tile.j_start, tile.j_end, tile.k_start, tile.k_end)

        return build_chunk_loop(self.builder.lanes, store_chunk)
