"""The values that a block keeps in shared memory for each reduction group of its tile.

Shared memory starts with a table that has one column per position. Threads store their partial sums
after it, and a few adjacent threads combine those of one position. Each group's divisions and
square root are thus computed once, and not in every thread that shares it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from primkey.primitives.codegen.moments import MeanRstd, MeanVariance
from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    Op,
    ScalarType,
    Value,
    apply_op,
    load,
    make_constant,
    store,
)
from primkey.primitives.gpu import strided_resources
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    build_block_stride_loop,
    get_i32_params,
    make_predicate,
    sync_block,
    to_i64,
)
from primkey.primitives.gpu.kernels.reduction.warp import reduce_in_warp
from primkey.primitives.gpu.params import WARP_SIZE

from .tiling import STATISTICS_ARGS, StridedTiling, ThreadTile, TileAction

type PartialSums = list[list[Value]]  # for each of a thread's position vectors, its fields


class Group(NamedTuple):
    """The reduction group that a thread combines."""

    offset: Value  # i32: its position in the tile
    group_index: Value  # i64: its index in the statistics
    is_leader: Value  # whether it is in bounds, and this thread stores its results


class Partial(NamedTuple):
    """What the thread of `rank` contributed to a group."""

    rank: Value
    fields: list[Value]


class GroupTable:
    """Emits the accesses to the table, and the reductions that fill it."""

    def __init__(self, tiling: StridedTiling) -> None:
        self.tiling = tiling
        self.scalar_type = tiling.scalar_type
        self.combine_threads = strided_resources.count_combine_threads(tiling.variant)
        self.statistics_rows = range(strided_resources.count_statistics_rows(tiling.kernel))
        row_count = strided_resources.count_table_rows(tiling.kernel)
        self.extra_rows = range(len(self.statistics_rows), row_count)

    def _get_address(self, ctx: KernelContext, row: int, offset: Value) -> Value:
        index = get_i32_params(ctx).tile_positions * row + offset
        return ctx.shared_base.to("i32") + index * SCALAR_TYPE_BYTES[self.scalar_type]

    def load_rows(
        self, ctx: KernelContext, rows: Sequence[int], offset: Value, lanes: int
    ) -> list[Value]:
        """Load `rows` of the table for `lanes` positions, starting at `offset`."""
        addresses = (self._get_address(ctx, row, offset) for row in rows)
        return [load(address, self.scalar_type, lanes, None, "shared") for address in addresses]

    def store_rows(
        self, ctx: KernelContext, rows: Sequence[int], offset: Value, values: Sequence[Value]
    ) -> None:
        """Store `values` for position `offset`. Every thread of a group stores the same bits."""
        for row, value in zip(rows, values, strict=True):
            store(self._get_address(ctx, row, offset), value, None, "shared")

    def load_mean_rstd(self, ctx: KernelContext, offset: Value, lanes: int) -> MeanRstd:
        values = self.load_rows(ctx, self.statistics_rows, offset, lanes)
        zero = make_constant(self.scalar_type, 0, lanes)
        return MeanRstd(*values) if self.tiling.kernel.centered else MeanRstd(zero, zero, *values)

    def load_thread_mean_rstd(self, ctx: KernelContext, tile: ThreadTile) -> list[MeanRstd]:
        """Load the coefficients of each of the thread's position vectors."""
        lanes = self.tiling.variant.vector
        return [self.load_mean_rstd(ctx, vector.offset, lanes) for vector in tile.vectors]

    def store_statistics(self, ctx: KernelContext, group: Group, statistics: MeanVariance) -> None:
        """Store `statistics` in the table, and in the outputs if the caller requested them."""
        kernel_args = self.tiling.get_args(ctx)
        values = kernel_args.compute_mean_rstd(statistics)[-len(self.statistics_rows) :]
        self.store_rows(ctx, self.statistics_rows, group.offset, values)
        should_store = group.is_leader & kernel_args.should_store_statistics()
        kernel_args.store_statistics(group.group_index, statistics, make_predicate(should_store))

    def build_statistics_loader(self) -> TileAction:
        """Build the function that fills the table from the statistics that are inputs."""

        def load_statistics(ctx: KernelContext, tile: ThreadTile, offset: Value) -> None:
            group = Group(offset, tile.first_group + to_i64(offset), offset < tile.position_count)
            statistics = self.tiling.get_args(ctx).load_statistics(
                group.group_index, 1, make_predicate(group.is_leader)
            )
            self.store_statistics(ctx, group, statistics)

        load_all = build_block_stride_loop(
            lambda ctx, tile: ctx.params.tile_positions, load_statistics
        )

        @device_function
        def fill_table(ctx: KernelContext, tile: ThreadTile) -> None:
            load_all(ctx, tile)
            sync_block()

        return fill_table

    def build_statistics_prefetch(self) -> TileAction:
        """Build the function that prefetches the input statistics of a tile into L2."""
        names = [each.role for each in self.tiling.kernel.operands if each.role in STATISTICS_ARGS]

        def prefetch_group(ctx: KernelContext, tile: ThreadTile, offset: Value) -> None:
            for arg_name in names:
                group_index = tile.first_group + to_i64(offset)
                address = self.tiling.get_args(ctx).get_vector_address(arg_name, group_index)
                instructions.prefetch_to_l2(address)

        return build_block_stride_loop(lambda ctx, tile: tile.position_count, prefetch_group)

    def _get_partial_address(
        self, ctx: KernelContext, field: int, rank: Value, offset: Value, scalar_type: ScalarType
    ) -> Value:
        params = get_i32_params(ctx)
        row = rank + field * self.tiling.variant.row_threads
        index = row * params.partials_pitch + offset
        base = ctx.shared_base.to("i32") + params.partials_offset
        return base + index * SCALAR_TYPE_BYTES[scalar_type]

    def reduce_terms(self, op: Op, terms: Sequence[Sequence[Value]]) -> list[Value]:
        """Reduce `terms`, which has some values for each `Partial`, over a group's threads."""
        totals = [reduce(partial(apply_op, op), column) for column in zip(*terms, strict=True)]
        return reduce_in_warp(op, totals, self.combine_threads)

    def build_reduction(
        self,
        field_count: int,
        scalar_type: ScalarType,
        emit_combine: Callable[[KernelContext, Group, list[Partial]], None],
    ) -> Callable[[KernelContext, ThreadTile, PartialSums], None]:
        """Build the block-wide reduction of `field_count` values of `scalar_type` per position.

        `emit_combine` gets a thread's share of a group's partial sums, and stores in the table.
        """
        thread_count = self.combine_threads

        @intrinsic
        def store_partials(ctx: KernelContext, tile: ThreadTile, partials: PartialSums) -> None:
            for vector, fields in zip(tile.vectors, partials, strict=True):
                for field, value in enumerate(fields):
                    address = self._get_partial_address(
                        ctx, field, tile.rank, vector.offset, scalar_type
                    )
                    store(address, value, None, "shared")

        def count_threads(ctx: KernelContext, tile: ThreadTile) -> Value:
            # Whole warps take part in the shuffles.
            return apply_op("max", get_i32_params(ctx).tile_positions * thread_count, WARP_SIZE)

        def combine_group(ctx: KernelContext, tile: ThreadTile, index: Value) -> None:
            position = index >> (thread_count.bit_length() - 1)
            first_rank = index & (thread_count - 1)
            is_leader = first_rank.equals(0) & (position < tile.position_count)
            offset = position & (get_i32_params(ctx).tile_positions - 1)
            partials = []
            for rank_offset in range(0, self.tiling.variant.row_threads, thread_count):
                rank = first_rank + rank_offset
                addresses = (
                    self._get_partial_address(ctx, field, rank, offset, scalar_type)
                    for field in range(field_count)
                )
                fields = [load(address, scalar_type, 1, None, "shared") for address in addresses]
                partials.append(Partial(rank, fields))
            emit_combine(ctx, Group(offset, tile.first_group + to_i64(offset), is_leader), partials)

        combine_groups = build_block_stride_loop(count_threads, combine_group)

        @device_function
        def reduce_groups(ctx: KernelContext, tile: ThreadTile, partials: PartialSums) -> None:
            store_partials(ctx, tile, partials)
            sync_block()
            combine_groups(ctx, tile)
            sync_block()

        return reduce_groups
