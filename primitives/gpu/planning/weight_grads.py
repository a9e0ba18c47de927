"""Plans the reduction of partial weight gradients, for the layer norm and channel norm kernels.

Each block stores a row of partial sums in the workspace, and a finalize launch sums the rows. With
atomics, several blocks add to the same row, which an earlier launch clears.
"""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.gpu.params import (
    FINALIZE_COLUMNS_PER_THREAD,
    FINALIZE_THREADS,
    PHASE_CLEAR,
    PHASE_FINALIZE,
    PartialGradParams,
)
from primkey.primitives.gpu.resources import FINALIZE_UNROLL, count_affine_grads
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.symbolic import select_max, select_min
from primkey.primitives.utils.integer_math import ceil_div, next_power_of_two

from .launch_plan import Candidate, Launch, make_divmod_fields

LOG2_BLOCKS_PER_ATOMIC_ROW = 6  # bounds the rounding error of a row's f32 sums
THREADS_PER_CACHE_LINE = 8  # of the finalize launch
MAX_FINALIZE_ITERATIONS = 4
MAX_FINALIZE_BLOCKS = (
    4096  # roughly, for one gradient; on an H200, 37,000 took over 100 microseconds
)


class PartialGradsPlan(NamedTuple):
    """What partial weight gradients add to a `LaunchPlan`."""

    params: PartialGradParams
    workspace_bytes: int
    clear_launches: tuple[Launch, ...]  # at most one, before the main launches
    finalize_launches: tuple[Launch, ...]  # at most one, after them


def allows_atomics(layout: IndexLayout) -> bool:
    """Return whether `layout` has weight gradients that may be summed in any order."""
    if layout.deterministic or not layout.kernel.summed:
        return False
    # The blocks of batch norm that share a row could belong to different samples.
    return not layout.reduces_batch or layout.grad_vector_count == 1


def _count_threads_per_column(column_count: int, row_count: int, grad_vector_count: int) -> int:
    """Return enough threads to load all rows at once, if warps still load whole cache lines."""
    min_threads_per_row = min(
        next_power_of_two(ceil_div(column_count, FINALIZE_COLUMNS_PER_THREAD)),
        THREADS_PER_CACHE_LINE,
    )
    # With per-sample gradients most blocks sum only one sample's rows, so the others may iterate.
    rows_per_thread = FINALIZE_UNROLL * select_min(grad_vector_count, MAX_FINALIZE_ITERATIONS)
    threads = select_max(
        next_power_of_two(ceil_div(row_count, rows_per_thread)),
        FINALIZE_COLUMNS_PER_THREAD // select_min(grad_vector_count, 2),
    )
    # More threads per column make narrower tiles, and each vector has a block for every tile.
    block_columns = FINALIZE_THREADS * FINALIZE_COLUMNS_PER_THREAD
    max_threads = MAX_FINALIZE_BLOCKS * block_columns // (grad_vector_count * column_count)
    max_threads = next_power_of_two(select_max(max_threads, FINALIZE_COLUMNS_PER_THREAD))
    return select_min(threads, max_threads, FINALIZE_THREADS // min_threads_per_row)


def plan_partial_grads(
    layout: IndexLayout,
    candidate: Candidate,
    *,
    column_count: int,
    row_pitch: int,
    block_count: int,
    is_needed: bool,
    workspace_offset: int = 0,
) -> PartialGradsPlan:
    """Plan the reduction of `block_count` partial sums for each of `column_count` columns.

    `row_pitch` is in bytes. Unless `is_needed`, there is no workspace and no finalize launch.
    """
    kernel = layout.kernel
    grad_count = len(kernel.reduced_grads)
    grad_vector_count = layout.grad_vector_count
    if not kernel.backward:  # constant parameters need no arithmetic in a host program
        block_count = grad_vector_count
    log2_blocks_per_row = LOG2_BLOCKS_PER_ATOMIC_ROW * candidate.atomics
    rows_per_sample = ceil_div(block_count // grad_vector_count, 1 << log2_blocks_per_row)
    row_count = rows_per_sample * grad_vector_count
    threads_per_column = _count_threads_per_column(column_count, row_count, grad_vector_count)
    threads_per_row = FINALIZE_THREADS // threads_per_column
    tile_columns = threads_per_row * FINALIZE_COLUMNS_PER_THREAD
    tile_count = ceil_div(column_count, tile_columns)
    params = PartialGradParams(
        partial_grads_offset=workspace_offset,
        column_count=column_count,
        partial_grad_rows=row_count,
        partial_grad_rows_per_sample=rows_per_sample,
        partial_grad_pitch=row_pitch,
        log2_blocks_per_partial_row=log2_blocks_per_row,
        log2_finalize_threads_per_row=threads_per_row.bit_length() - 1,
        finalize_threads_per_column=threads_per_column,
        finalize_tile_columns=tile_columns,
        **make_divmod_fields(grad_vector_count=grad_vector_count, finalize_tile_count=tile_count),
    )
    workspace_bytes = grad_count * row_count * row_pitch * is_needed
    block_bytes = FINALIZE_THREADS * FINALIZE_COLUMNS_PER_THREAD * kernel.arithmetic.bits // 8
    affine_count = count_affine_grads(kernel)
    output_vectors = affine_count + (grad_count - affine_count) * grad_vector_count
    clear = Launch(PHASE_CLEAR, ceil_div(workspace_bytes, block_bytes), FINALIZE_THREADS, 0)
    finalize = Launch(PHASE_FINALIZE, output_vectors * tile_count, FINALIZE_THREADS, block_bytes)
    return PartialGradsPlan(
        params,
        workspace_bytes,
        clear_launches=(clear,) if candidate.atomics else (),
        finalize_launches=(finalize,) if is_needed else (),
    )
