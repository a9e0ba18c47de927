"""Plans the transpose kernel: each block copies one tile of a `TransposeLayout`."""

from __future__ import annotations

from functools import cache
from itertools import product
from typing import NamedTuple

from primkey.primitives.gpu.params import (
    PHASE_APPLY,
    TRANSPOSE_ELEMENTS_PER_THREAD,
    TRANSPOSE_MAX_THREADS,
    WARP_SIZE,
    TransposeParams,
)
from primkey.primitives.keys import GpuVariant, HwParams
from primkey.primitives.lowering.transpose import TransposeLayout
from primkey.primitives.trace.symbolic import select_min, specialize_value
from primkey.primitives.utils.integer_math import ceil_div, compute_balanced_tile_size, round_up

from .launch_plan import Launch, Program, make_divmod_fields
from .occupancy import has_sm90_features
from .size_classes import combine_class_sizes, round_up_size

# In elements. Tiles start at multiples of it, and starting a segment costs about as many elements.
_TILE_ALIGNMENT = 16
_CLASS_BITS = 3
_MAX_CLASS_SIZE = 1024  # beyond it, partial tiles are too few to affect the choice


class _Tile(NamedTuple):
    threads: int
    rows: int
    columns: int


def make_variant(hw: HwParams) -> GpuVariant:
    return GpuVariant(1, TRANSPOSE_ELEMENTS_PER_THREAD, hopper=has_sm90_features(hw))


def _list_tile_sizes(size: int) -> set[int]:
    limits = range(_TILE_ALIGNMENT, TRANSPOSE_MAX_THREADS + 1, _TILE_ALIGNMENT)
    return {compute_balanced_tile_size(size, limit, _TILE_ALIGNMENT) for limit in limits}


@cache
def _select_tile(row_count: int, column_count: int) -> _Tile:
    """Return the tile that best combines few idle threads with long contiguous segments."""

    def estimate_cost(tile: _Tile) -> float:
        tile_count = ceil_div(row_count, tile.rows) * ceil_div(column_count, tile.columns)
        segment_overhead = 1 + _TILE_ALIGNMENT / tile.rows + _TILE_ALIGNMENT / tile.columns
        return tile.threads * tile_count * segment_overhead

    block_sizes = range(WARP_SIZE, TRANSPOSE_MAX_THREADS + 1, WARP_SIZE)
    tiles = (
        _Tile(threads, rows, columns)
        for threads, rows, columns in product(
            block_sizes, _list_tile_sizes(row_count), _list_tile_sizes(column_count)
        )
        if rows <= threads // columns * TRANSPOSE_ELEMENTS_PER_THREAD
        and columns <= threads // rows * TRANSPOSE_ELEMENTS_PER_THREAD
    )
    return min(tiles, key=estimate_cost)


def _compute_class_sizes(layout: TransposeLayout) -> list[int]:
    """Return the row count and the column count that represent the size class of `layout`."""
    return [
        round_up_size(select_min(size, _MAX_CLASS_SIZE), _CLASS_BITS)
        for size in (layout.row_count, layout.column_count)
    ]


def compute_class_key(layout: TransposeLayout) -> int:
    """Return an integer that is equal for all layouts of one size class."""
    return combine_class_sizes(*_compute_class_sizes(layout))


def _rescale_tile_size(size: int, max_size: int) -> int:
    """Return the size, at most `max_size`, of the fewest equal tiles that cover `size`."""
    balanced_size = round_up(ceil_div(size, ceil_div(size, max_size)), _TILE_ALIGNMENT)
    return select_min(size, max_size, balanced_size)


def make_program(layout: TransposeLayout, hw: HwParams) -> Program:
    """Return the kernel parameters and the launch that transpose `layout`."""
    class_tile = _select_tile(*map(specialize_value, _compute_class_sizes(layout)))
    tile = _Tile(
        class_tile.threads,
        _rescale_tile_size(layout.row_count, class_tile.rows),
        _rescale_tile_size(layout.column_count, class_tile.columns),
    )
    row_tile_count = ceil_div(layout.row_count, tile.rows)
    column_tile_count = ceil_div(layout.column_count, tile.columns)
    block_count = row_tile_count * column_tile_count * layout.inner_count * layout.outer_count
    word_bytes = max(layout.item_bytes, 4)
    # An odd number of words per row avoids shared memory bank conflicts down a column.
    tile_pitch = (ceil_div(tile.columns * layout.item_bytes, word_bytes) | 1) * word_bytes
    fields = {
        **layout._asdict(),
        "workspace": 0,
        "phases": 0,
        "tile_pitch": tile_pitch,
        "rows_per_iteration": tile.threads // tile.columns,
        "columns_per_iteration": tile.threads // tile.rows,
        **make_divmod_fields(
            row_tile_count=row_tile_count,
            column_tile_count=column_tile_count,
            inner_count=layout.inner_count,
            tile_rows=tile.rows,
            tile_columns=tile.columns,
        ),
    }
    params = TransposeParams._make(fields[name] for name in TransposeParams._fields)
    launch = Launch(PHASE_APPLY, block_count, tile.threads, tile.rows * tile_pitch)
    return Program([], params, (launch,), use_pdl=has_sm90_features(hw))
