"""Plans the operand pass. Chunks fix the order of summation, so they depend on the shape alone."""

from __future__ import annotations

from primkey.primitives.lowering.operand_pass import OperandPass
from primkey.primitives.trace.symbolic import select_max, select_min
from primkey.primitives.utils.integer_math import ceil_div, compute_balanced_tile_size, round_up

from .params import FINALIZE_TILE_COLUMNS, OperandPassParams, Schedule
from .planner import count_work_threads
from .tiling import MAX_ACCUMULATED_ROWS

WORK_ITEM_ELEMENTS = 16 * 1024


def plan_operand_pass(operand_pass: OperandPass) -> tuple[OperandPassParams, Schedule, int]:
    """Return the parameters, the schedule, and the threads that the pass has enough work for."""
    reducer, layout = operand_pass.reducer, operand_pass.layout
    segment_size, term_count = operand_pass.segment_size, operand_pass.term_count
    chunk_terms = compute_balanced_tile_size(term_count, MAX_ACCUMULATED_ROWS)
    chunk_count = ceil_div(term_count, chunk_terms)
    tiles_per_row = 1 if reducer.sums_segment else ceil_div(segment_size, FINALIZE_TILE_COLUMNS)
    tile_count = chunk_count * operand_pass.row_count * tiles_per_row
    work_item_tiles = ceil_div(WORK_ITEM_ELEMENTS * tiles_per_row, chunk_terms * segment_size)
    params = OperandPassParams(
        segment_size=segment_size,
        row_count=operand_pass.row_count,
        result_count=operand_pass.result_count,
        term_count=term_count,
        chunk_terms=chunk_terms,
        chunk_count=chunk_count,
        tiles_per_row=tiles_per_row,
        tile_count=tile_count,
        work_item_tiles=work_item_tiles,
    )
    partial_count = operand_pass.result_count * select_min(chunk_count - 1, 1)
    partial_bytes = len(reducer.arg_names) * layout.kernel.arithmetic.bits // 8
    schedule = Schedule(
        work_item_count=ceil_div(tile_count, work_item_tiles),
        workspace_bytes=round_up(chunk_count * partial_count * partial_bytes, 128),
        apply_tasks=1,
        finalize_tasks=ceil_div(partial_count, FINALIZE_TILE_COLUMNS),
    )
    thread_count = select_min(count_work_threads(layout), schedule.work_item_count)
    return params, schedule, select_max(1, thread_count)
