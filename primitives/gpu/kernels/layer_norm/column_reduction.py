"""The blocks of the backward layer norm kernel that reduce weight gradients down the columns.

These gradients need no sum along a row, so the blocks run beside those that compute dx. With few
rows, reading x and dy a second time is faster than adding up partial sums in another launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from primkey.primitives.codegen.coefficient_table import load_rows, store_rows
from primkey.primitives.codegen.fragment import Coord
from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    Value,
    apply_op,
    make_constant,
    where,
)
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    get_i32_params,
    is_less_i32,
    sync_block,
    to_i64,
    wait_for_grid_dependency,
)
from primkey.primitives.gpu.kernels.reduction.segmented import (
    SegmentedReduction,
    SegmentShape,
    build_segmented_reduction,
)
from primkey.primitives.gpu.resources import COLUMN_PADDING, COLUMN_UNROLL, split_staged_args

from .row_tiling import RowTiling


class ColumnTile(NamedTuple):
    """The rows and columns of a block. All values are i32."""

    sample_index: Value  # -1 if the tile spans all rows
    first_row: Value
    stop_row: Value
    first_column: Value


def build_column_reduction(tiling: RowTiling) -> Callable[[KernelContext, Value], None]:
    """Build the device function that reduces the column tile of one block index."""
    scalar_type = tiling.scalar_type
    vector_width = tiling.variant.vector
    grad_count = len(tiling.kernel.reduced_grads)
    input_args, _ = split_staged_args(tiling.kernel, tiling.variant)
    item_bytes = SCALAR_TYPE_BYTES[scalar_type]
    make_zero_sums = intrinsic(lambda: [make_constant(scalar_type, 0, vector_width)] * grad_count)

    @intrinsic
    def locate_tile(
        ctx: KernelContext, block_index: Value
    ) -> tuple[ColumnTile, Value, Value, Value, Value]:
        """Return the tile, its stop row, and the thread's y, first row and column in the tile."""
        params = get_i32_params(ctx)
        # Row range 0 is all rows, and row range s + 1 is sample s.
        row_range, column_tile = fast_divmod(
            block_index.to("i32"), params.column_tile_count, ctx.params.column_tile_count_divmod
        )
        y, x = fast_divmod(
            ctx.thread_index.to("i32"),
            params.column_threads_per_row,
            ctx.params.column_threads_per_row_divmod,
        )
        first_row = apply_op("max", row_range - 1, 0) * params.rows_per_grad_vector
        stop_row = where(row_range > 0, first_row + params.rows_per_grad_vector, params.row_count)
        tile = ColumnTile(
            row_range - 1, first_row, stop_row, column_tile * params.column_tile_width
        )
        return tile, stop_row, y, first_row + y, x * vector_width

    @intrinsic
    def accumulate_rows(
        ctx: KernelContext, tile: ColumnTile, first_row: Value, column: Value, sums: list[Value]
    ) -> tuple[Value, list[Value]]:
        params = get_i32_params(ctx)
        kernel_args = tiling.get_args(ctx)
        k = tile.first_column + column
        loaded_rows = []
        for index in range(COLUMN_UNROLL):
            row = first_row + params.column_threads_per_column * index
            i, j = fast_divmod(row, params.rows_per_sample, ctx.params.rows_per_sample_divmod)
            valid_lanes = where(row < tile.stop_row, params.column_count - k, 0)
            fragment = tiling.make_fragment(
                kernel_args, Coord(to_i64(i), to_i64(j), to_i64(k), valid_lanes), vector_width
            )
            for arg_name in input_args:
                fragment.load_bits(arg_name, "non_temporal")
            loaded_rows.append((fragment, kernel_args.load_statistics(to_i64(row), 1, valid_lanes)))
        for fragment, statistics in loaded_rows:
            unused_row_sums = [make_constant(scalar_type, 0, vector_width)] * 2
            _, sums = fragment.accumulate_layer_grads(
                kernel_args.compute_mean_rstd(statistics), unused_row_sums, sums
            )
        return first_row + params.column_threads_per_column * COLUMN_UNROLL, sums

    def locate_thread_sums(ctx: KernelContext, y: Value, column: Value) -> tuple[Value, Value]:
        """Return the shared memory address of the first gradient's sum, and the next's offset."""
        params = get_i32_params(ctx)
        row_pitch = (params.column_tile_width + COLUMN_PADDING) * item_bytes
        address = ctx.shared_base.to("i32") + y * row_pitch + column * item_bytes
        return address, row_pitch * params.column_threads_per_column

    @intrinsic
    def store_thread_sums(ctx: KernelContext, y: Value, column: Value, sums: list[Value]) -> None:
        store_rows(*locate_thread_sums(ctx, y, column), range(grad_count), sums, None, "shared")

    def get_shape(ctx: KernelContext, tile: ColumnTile) -> SegmentShape:
        params = get_i32_params(ctx)
        thread_count = apply_op(
            "min", params.column_threads_per_column, tile.stop_row - tile.first_row
        )
        column_count = apply_op(
            "min", params.column_tile_width, params.column_count - tile.first_column
        )
        return SegmentShape(column_count, thread_count, params.log2_column_reduce_threads)

    def load_thread_sums(
        ctx: KernelContext, tile: ColumnTile, column: Value, y: Value, count: Value
    ) -> list[Value]:
        return load_rows(
            *locate_thread_sums(ctx, y, column), range(grad_count), scalar_type, 1, count, "shared"
        )

    def store_grads(
        ctx: KernelContext, tile: ColumnTile, column: Value, grads: Sequence[Value]
    ) -> None:
        sample_start = to_i64(apply_op("max", tile.sample_index, 0)) * ctx.params.column_count
        index = sample_start + to_i64(tile.first_column + column)
        tiling.get_args(ctx).store_reduced_grads(index, grads, tile.sample_index >= 0)

    reduce_thread_sums = build_segmented_reduction(
        scalar_type, SegmentedReduction(get_shape, load_thread_sums, store_grads, grad_count)
    )

    is_aligned = tiling.variant.aligned
    store_vector_grads = intrinsic(store_grads)

    @intrinsic
    def is_in_row(ctx: KernelContext, tile: ColumnTile, column: Value) -> Value:
        return tile.first_column + column < get_i32_params(ctx).column_count

    @device_function
    def reduce_columns(ctx: KernelContext, block_index: Value) -> None:
        tile, stop_row, y, row, column = locate_tile(ctx, block_index)
        is_sole_thread = is_aligned and is_less_i32(ctx.params.column_threads_per_column, 2)
        wait_for_grid_dependency(ctx)
        if is_less_i32(y, ctx.params.column_threads_per_column):
            sums = make_zero_sums()
            while is_less_i32(row, stop_row):
                row, sums = accumulate_rows(ctx, tile, row, column, sums)
            if not is_sole_thread:
                store_thread_sums(ctx, y, column, sums)
            elif is_in_row(ctx, tile, column):
                store_vector_grads(ctx, tile, column, sums)
        if not is_sole_thread:
            sync_block()
            reduce_thread_sums(ctx, tile)

    return reduce_columns
