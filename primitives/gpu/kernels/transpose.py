"""The transpose kernel: a block loads a tile by rows into shared memory, and stores it by columns.

The last tile of a matrix overlaps the previous one, and so does a thread's last batch of lines
(rows or columns). No load then needs a predicate, so ptxas issues all before it waits for any.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from primkey.primitives.codegen.values import (
    BITS_TYPE_BY_SIZE,
    MemorySpace,
    ScalarType,
    Value,
    apply_op,
    load,
    make_constant,
    store,
    where,
)
from primkey.primitives.gpu.codegen.frontend import intrinsic
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.params import TRANSPOSE_ELEMENTS_PER_THREAD
from primkey.primitives.lowering.transpose import MIN_TRANSPOSE_SIDE as LINES_PER_BATCH

from .common import (
    KernelContext,
    KernelFunction,
    LaunchParams,
    enter_kernel,
    get_i32_params,
    sync_block,
    to_i64,
    wait_for_grid_dependency,
)


class TileAddresses(NamedTuple):
    source: Value
    result: Value


class StridedView(NamedTuple):
    """A thread's element in each line of a tile: at `address` in line 0, and `pitch` apart."""

    address: Value
    pitch: Value
    space: MemorySpace

    def list_batch_addresses(self, first_line: Value) -> list[Value]:
        line = first_line if self.space == "shared" else to_i64(first_line)
        addresses = [self.address + line * self.pitch]
        while len(addresses) < LINES_PER_BATCH:
            addresses.append(addresses[-1] + self.pitch)
        return addresses


def _copy_lines(
    scalar_type: ScalarType,
    source: StridedView,
    result: StridedView,
    line_count: Value,
    y: Value,
    y_count: Value,
) -> None:
    """Copy `line_count` lines with `y_count` rows of threads. This thread is in row `y`."""
    batch_count = TRANSPOSE_ELEMENTS_PER_THREAD // LINES_PER_BATCH
    starts = [(y + y_count * index) * LINES_PER_BATCH for index in range(batch_count)]
    clamped_starts = [apply_op("min", start, line_count - LINES_PER_BATCH) for start in starts]
    batches = [
        [
            load(address, scalar_type, 1, None, source.space)
            for address in source.list_batch_addresses(start)
        ]
        for start in clamped_starts
    ]
    for start, clamped_start, values in zip(starts, clamped_starts, batches, strict=True):
        # Another thread stores the first `overlap` lines of the batch.
        overlap = where(y < y_count, start - clamped_start, LINES_PER_BATCH)
        addresses = result.list_batch_addresses(clamped_start)
        for index, (address, value) in enumerate(zip(addresses, values, strict=True)):
            store(address, value, index + 1 - overlap, result.space)


def build_kernel(item_bytes: int) -> KernelFunction:
    """Build the kernel that executes a `TransposeLayout` with elements of `item_bytes` bytes."""
    scalar_type = BITS_TYPE_BY_SIZE[item_bytes]

    @intrinsic
    def locate_tile(ctx: KernelContext, block_index: Value) -> TileAddresses:
        params = get_i32_params(ctx)
        params64 = ctx.params
        rest, row_tile = fast_divmod(
            block_index.to("i32"), params.row_tile_count, params64.row_tile_count_divmod
        )
        matrix, column_tile = fast_divmod(
            rest, params.column_tile_count, params64.column_tile_count_divmod
        )
        outer, inner = map(
            to_i64, fast_divmod(matrix, params.inner_count, params64.inner_count_divmod)
        )
        row = to_i64(
            apply_op("min", row_tile * params.tile_rows, params.row_count - params.tile_rows)
        )
        column = to_i64(
            apply_op(
                "min", column_tile * params.tile_columns, params.column_count - params.tile_columns
            )
        )
        source, result = ctx.arguments
        source = (
            source + outer * params64.outer_source_stride + inner * params64.inner_source_stride
        )
        result = (
            result + outer * params64.outer_result_stride + inner * params64.inner_result_stride
        )
        return TileAddresses(
            source + row * params64.source_pitch + column * item_bytes,
            result + column * params64.result_pitch + row * item_bytes,
        )

    @intrinsic
    def load_tile(ctx: KernelContext, tile: TileAddresses) -> None:
        params = get_i32_params(ctx)
        y, column = fast_divmod(
            ctx.thread_index.to("i32"), params.tile_columns, ctx.params.tile_columns_divmod
        )
        source = StridedView(
            tile.source + to_i64(column) * item_bytes, ctx.params.source_pitch, "global"
        )
        staged = StridedView(
            ctx.shared_base.to("i32") + column * item_bytes, params.tile_pitch, "shared"
        )
        _copy_lines(scalar_type, source, staged, params.tile_rows, y, params.rows_per_iteration)

    @intrinsic
    def store_tile(ctx: KernelContext, tile: TileAddresses) -> None:
        params = get_i32_params(ctx)
        y, row = fast_divmod(
            ctx.thread_index.to("i32"), params.tile_rows, ctx.params.tile_rows_divmod
        )
        row_address = ctx.shared_base.to("i32") + row * params.tile_pitch
        staged = StridedView(row_address, make_constant("i32", item_bytes), "shared")
        result = StridedView(
            tile.result + to_i64(row) * item_bytes, ctx.params.result_pitch, "global"
        )
        _copy_lines(
            scalar_type, staged, result, params.tile_columns, y, params.columns_per_iteration
        )

    def transpose_tile(arguments: Sequence[Value], params: LaunchParams) -> None:
        ctx, block_index = enter_kernel(arguments, params)
        tile = locate_tile(ctx, block_index)
        wait_for_grid_dependency(ctx)
        load_tile(ctx, tile)
        sync_block()
        store_tile(ctx, tile)

    return transpose_tile
