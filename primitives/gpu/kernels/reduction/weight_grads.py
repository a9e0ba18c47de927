"""The grid-wide reduction of weight gradients, through rows of partial sums in the workspace.

Each block writes its own row, and a `PHASE_FINALIZE` launch adds up the rows. With atomics,
`2**log2_blocks_per_partial_row` blocks add to one row, which a `PHASE_CLEAR` launch zeroes first.
A `grad_index` is an index into `NormKernel.reduced_grads`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from primkey.primitives.codegen.kernel_args import KernelArgs, get_compute_type
from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    Value,
    apply_op,
    load,
    make_constant,
    store,
    where,
)
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    add_i32,
    get_i32_params,
    is_less_i32,
    make_predicate,
    skip_call,
    sync_block,
    to_i32,
    to_i64,
    wait_for_grid_dependency,
)
from primkey.primitives.gpu.params import FINALIZE_COLUMNS_PER_THREAD, FINALIZE_THREADS, PHASE_CLEAR
from primkey.primitives.gpu.resources import COMBINE_UNROLL, FINALIZE_UNROLL, count_affine_grads
from primkey.primitives.keys import NormKernel


class PartialRow(NamedTuple):
    """Selects the row of a sample's `block_index`th block. Without per-sample sums, sample 0."""

    sample_index: Value
    block_index: Value


class _FinalizeTile(NamedTuple):
    partials_address: Value  # of the thread's columns, in the first row
    grad_index: Value
    first_output: Value  # the index in the gradient of the block's first column


def get_partial_grad_address(
    ctx: KernelContext, grad_index: int, partial_row: PartialRow, byte_offset: Value
) -> Value:
    """Return the workspace address at `byte_offset` in `partial_row` of one gradient."""
    params = get_i32_params(ctx)
    row_in_grad = partial_row.sample_index.to("i32") * params.partial_grad_rows_per_sample + (
        partial_row.block_index.to("i32") >> params.log2_blocks_per_partial_row
    )
    row = ctx.params.partial_grad_rows * grad_index + to_i64(row_in_grad)
    partials_base = ctx.params.workspace + ctx.params.partial_grads_offset
    return partials_base + row * ctx.params.partial_grad_pitch + byte_offset


def store_partial_grad(ctx: KernelContext, address: Value, value: Value, predicate: Value) -> None:
    """Store `value` where `predicate` holds, or add it atomically if blocks share a row."""
    log2_blocks = get_i32_params(ctx).log2_blocks_per_partial_row
    store(address, value, make_predicate(predicate & log2_blocks.equals(0)), "workspace")
    store(address, value, make_predicate(predicate & log2_blocks.not_equals(0)), "atomic")


def build_weight_grad_phases(kernel: NormKernel) -> Callable[[KernelContext, Value], None]:
    """Build the device function that runs one block of `PHASE_CLEAR` or `PHASE_FINALIZE`."""
    if not kernel.has_weight_grads:
        return skip_call
    scalar_type = get_compute_type(kernel)
    finalize_grads = _build_finalize_phase(kernel)

    @intrinsic
    def clear_partial_grads(ctx: KernelContext, block_index: Value) -> None:
        params = ctx.params
        bytes_per_thread = FINALIZE_COLUMNS_PER_THREAD * SCALAR_TYPE_BYTES[scalar_type]
        offset = (block_index * FINALIZE_THREADS + ctx.thread_index) * bytes_per_thread
        bytes_per_grad = params.partial_grad_rows * params.partial_grad_pitch
        in_bounds = make_predicate(offset < bytes_per_grad * len(kernel.reduced_grads))
        address = params.workspace + params.partial_grads_offset + offset
        store(
            address,
            make_constant(scalar_type, 0, FINALIZE_COLUMNS_PER_THREAD),
            in_bounds,
            "workspace",
        )

    @device_function
    def run_phase(ctx: KernelContext, block_index: Value) -> None:
        if ctx.params.phases & PHASE_CLEAR:
            wait_for_grid_dependency(ctx)
            clear_partial_grads(ctx, block_index)
        else:
            finalize_grads(ctx, block_index)

    return run_phase


def _build_finalize_phase(kernel: NormKernel) -> Callable[[KernelContext, Value], None]:
    """Build the device function in which a block sums the rows of some columns of one gradient.

    Adjacent threads load adjacent columns. Threads on the same column reduce through shared memory.
    """
    scalar_type = get_compute_type(kernel)
    item_bytes = SCALAR_TYPE_BYTES[scalar_type]
    affine_grad_count = count_affine_grads(kernel)
    make_zero = intrinsic(lambda: make_constant(scalar_type, 0))
    make_zero_vector = intrinsic(lambda: make_constant(scalar_type, 0, FINALIZE_COLUMNS_PER_THREAD))

    @intrinsic
    def locate_tile(
        ctx: KernelContext, block_index: Value
    ) -> tuple[_FinalizeTile, Value, Value, Value]:
        """Return the tile, the thread's first row and row bound, and the block's column count."""
        params = get_i32_params(ctx)
        thread_index = ctx.thread_index.to("i32")
        vector_index, tile_index = fast_divmod(
            block_index.to("i32"), params.finalize_tile_count, ctx.params.finalize_tile_count_divmod
        )
        operand_index, sample_index = fast_divmod(
            apply_op("max", vector_index - affine_grad_count, 0),
            params.grad_vector_count,
            ctx.params.grad_vector_count_divmod,
        )
        grad_index = apply_op("min", vector_index, affine_grad_count) + operand_index
        row_count = where(
            KernelArgs(kernel, ctx.arguments).is_per_sample_grad(grad_index),
            params.partial_grad_rows_per_sample,
            where(sample_index.equals(0), params.partial_grad_rows, 0),
        )
        first_column = tile_index * params.finalize_tile_columns
        tile_columns = params.finalize_tile_columns
        column = first_column + ((thread_index * FINALIZE_COLUMNS_PER_THREAD) & (tile_columns - 1))
        row = to_i64(grad_index) * ctx.params.partial_grad_rows + to_i64(sample_index * row_count)
        partials_base = ctx.params.workspace + ctx.params.partial_grads_offset
        address = partials_base + row * ctx.params.partial_grad_pitch + to_i64(column) * item_bytes
        column_count = where(
            row_count > 0, apply_op("min", tile_columns, params.column_count - first_column), 0
        )
        first_output = to_i64(sample_index) * ctx.params.column_count + to_i64(first_column)
        return (
            _FinalizeTile(address, grad_index, first_output),
            thread_index >> params.log2_finalize_threads_per_row,
            where(column < params.column_count, row_count, 0),
            column_count,
        )

    @intrinsic
    def accumulate_rows(
        ctx: KernelContext, tile: _FinalizeTile, first_row: Value, row_count: Value, sums: Value
    ) -> tuple[Value, Value]:
        row_step = get_i32_params(ctx).finalize_threads_per_column
        terms = []
        for index in range(FINALIZE_UNROLL):
            row = first_row + row_step * index
            address = tile.partials_address + to_i64(row) * ctx.params.partial_grad_pitch
            terms.append(
                load(
                    address, scalar_type, FINALIZE_COLUMNS_PER_THREAD, row_count - row, "workspace"
                )
            )
        return first_row + row_step * FINALIZE_UNROLL, sums + sum(terms[1:], terms[0])

    def get_shared_address(ctx: KernelContext, index: Value) -> Value:
        return ctx.shared_base.to("i32") + index * item_bytes

    @intrinsic
    def store_thread_sums(ctx: KernelContext, sums: Value) -> None:
        index = ctx.thread_index.to("i32") * FINALIZE_COLUMNS_PER_THREAD
        store(get_shared_address(ctx, index), sums, None, "shared")

    @intrinsic
    def accumulate_thread_sums(
        ctx: KernelContext, column: Value, first_row: Value, total: Value
    ) -> tuple[Value, Value]:
        params = get_i32_params(ctx)
        terms = []
        for index in range(COMBINE_UNROLL):
            row = first_row + index
            address = get_shared_address(ctx, row * params.finalize_tile_columns + column)
            terms.append(
                load(address, scalar_type, 1, params.finalize_threads_per_column - row, "shared")
            )
        return first_row + COMBINE_UNROLL, total + sum(terms[1:], terms[0])

    @intrinsic
    def store_grad(ctx: KernelContext, tile: _FinalizeTile, column: Value, total: Value) -> None:
        index = tile.first_output + to_i64(column)
        count = make_constant("i32", 1)
        KernelArgs(kernel, ctx.arguments).store_reduced_grad(tile.grad_index, index, total, count)

    @device_function
    def finalize_grads(ctx: KernelContext, block_index: Value) -> None:
        tile, row, row_count, column_count = locate_tile(ctx, block_index)
        sums = make_zero_vector()
        column = to_i32(ctx.thread_index)
        wait_for_grid_dependency(ctx)
        while is_less_i32(row, row_count):
            row, sums = accumulate_rows(ctx, tile, row, row_count, sums)
        store_thread_sums(ctx, sums)
        sync_block()
        while is_less_i32(column, column_count):
            shared_row = to_i32(0)
            total = make_zero()
            while is_less_i32(shared_row, ctx.params.finalize_threads_per_column):
                shared_row, total = accumulate_thread_sums(ctx, column, shared_row, total)
            store_grad(ctx, tile, column, total)
            column = add_i32(column, FINALIZE_THREADS)

    return finalize_grads
