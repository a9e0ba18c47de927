"""The CPU kernel of a `TransposeLayout`.

A work item is one tile, which is transposed in square blocks by rounds of vector interleaves.
"""

from __future__ import annotations

from primkey.primitives.codegen.values import BITS_TYPE_BY_SIZE, Value, load, store
from primkey.primitives.cpu.codegen.emitter import concatenate_vectors, prefetch_line
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_value,
    intrinsic,
    make_array_loader,
    make_struct_loader,
)
from primkey.primitives.cpu.params import (
    CACHE_LINE_BYTES,
    TRANSPOSE_TILE_COLUMNS,
    TRANSPOSE_TILE_ROWS,
)
from primkey.primitives.lowering.transpose import MIN_TRANSPOSE_SIDE as BLOCK_SIDE
from primkey.primitives.lowering.transpose import TransposeLayout

from .context import KernelFunction


def _interleave_rows(first: Value, second: Value) -> list[Value]:
    both = concatenate_vectors([first, second])
    order = [lane // 2 + lane % 2 * BLOCK_SIDE for lane in range(2 * BLOCK_SIDE)]
    return [both.select_lanes(order[:BLOCK_SIDE]), both.select_lanes(order[BLOCK_SIDE:])]


def build_kernel(item_bytes: int) -> KernelFunction:
    load_addresses = make_array_loader(2)
    load_layout = make_struct_loader(TransposeLayout)

    @intrinsic
    def transpose_block(layout: TransposeLayout, source: Int64, result: Int64) -> None:
        def get_source_row(row: int) -> Value:
            return as_value(source + layout.source_pitch * row)

        bits_type = BITS_TYPE_BY_SIZE[item_bytes]
        vectors = [load(get_source_row(row), bits_type, BLOCK_SIDE) for row in range(BLOCK_SIDE)]
        for row in range(BLOCK_SIDE):  # the hardware prefetcher cannot track so many streams
            prefetch_line(get_source_row(row) + CACHE_LINE_BYTES)
        for _ in range(BLOCK_SIDE.bit_length() - 1):
            pairs = zip(vectors, vectors[BLOCK_SIDE // 2 :], strict=False)
            vectors = [vector for pair in pairs for vector in _interleave_rows(*pair)]
        for row, vector in enumerate(vectors):
            store(as_value(result + layout.result_pitch * row), vector)

    def transpose_tile(
        arguments: Int64,
        phase: Int64,
        work_item: Int64,
        task_start: Int64,
        task_end: Int64,
        scratch: Int64,
        workspace: Int64,
    ) -> Int64:
        source, result = load_addresses(arguments)
        layout = load_layout(arguments + 16)
        row_tile_count = (layout.row_count + TRANSPOSE_TILE_ROWS - 1) // TRANSPOSE_TILE_ROWS
        matrix_column_tile, row_tile = divmod(work_item, row_tile_count)
        column_tile_count = (
            layout.column_count + TRANSPOSE_TILE_COLUMNS - 1
        ) // TRANSPOSE_TILE_COLUMNS
        matrix, column_tile = divmod(matrix_column_tile, column_tile_count)
        outer, inner = divmod(matrix, layout.inner_count)
        source += outer * layout.outer_source_stride + inner * layout.inner_source_stride
        result += outer * layout.outer_result_stride + inner * layout.inner_result_stride
        # The last block of a row or column overlaps the previous one, so no block needs a mask.
        column_start = column_tile * TRANSPOSE_TILE_COLUMNS
        column_end = min((column_tile + 1) * TRANSPOSE_TILE_COLUMNS, layout.column_count)
        for block_column in range(column_start, column_end, BLOCK_SIDE):
            column = min(block_column, layout.column_count - BLOCK_SIDE)
            row_start = row_tile * TRANSPOSE_TILE_ROWS
            row_end = min((row_tile + 1) * TRANSPOSE_TILE_ROWS, layout.row_count)
            for block_row in range(row_start, row_end, BLOCK_SIDE):
                row = min(block_row, layout.row_count - BLOCK_SIDE)
                transpose_block(
                    layout,
                    source + row * layout.source_pitch + column * item_bytes,
                    result + column * layout.result_pitch + row * item_bytes,
                )
        return 0

    return transpose_tile
