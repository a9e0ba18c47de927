"""The backward kernel of layer norm and RMS norm.

A block loops over its rows, and prefetches each while it computes on the previous one. For a row,
it all-reduces weight * dy and weight * dy * xhat, where xhat is the normalized x, and stores dx. A
block with a single iteration takes a shorter path, which loads its rows straight into registers.

The weight gradients are sums down the columns. Either each block accumulates its rows' share for a
later launch to add up (`grad_accumulators`), or extra blocks compute them (`column_reduction`).
The gradients of pre-op operands and of per-row operands (`row_grads`) are summed as dx is stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from primkey.primitives.codegen.moments import MeanRstd
from primkey.primitives.codegen.values import Value
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import intrinsic, make_constructor
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    KernelFunction,
    LaunchParams,
    enter_kernel,
    skip_call,
    to_value,
    wait_for_grid_dependency,
)
from primkey.primitives.gpu.kernels.reduction.weight_grads import (
    PartialRow,
    build_weight_grad_phases,
)
from primkey.primitives.gpu.params import PHASE_CLEAR, PHASE_FINALIZE, PHASE_REDUCE
from primkey.primitives.keys import GpuVariant, NormKernel
from primkey.primitives.lowering.operand_grads import has_apply_pass_grads

from .column_reduction import build_column_reduction
from .grad_accumulators import GradAccumulators
from .row_backward import build_idle_row, build_row_backward
from .row_prefetch import build_row_loader
from .row_tiling import (
    RowCoord,
    RowRegisters,
    RowTiling,
    compute_divmod,
    locate_row,
    make_row_coord,
)

_make_partial_row = make_constructor(PartialRow)


def build_kernel(kernel: NormKernel, variant: GpuVariant) -> KernelFunction:
    """Build the backward layer norm kernel."""
    tiling = RowTiling(kernel, variant, has_row_loop=True)
    single_row_tiling = RowTiling(kernel, variant)
    accumulators = GradAccumulators(tiling, range(len(kernel.reduced_grads)))
    has_unpredicated_vectors = variant.whole > 0
    is_buffered = variant.buffered
    has_pre_ops = bool(kernel.pre_ops)
    has_apply_grads = has_apply_pass_grads(kernel)

    @intrinsic
    def has_single_row(ctx: KernelContext) -> Value:
        """Return whether the block runs one iteration, with no sums to add across its rows."""
        params = ctx.params
        if has_apply_grads:
            return params.rows_per_block.equals(1)
        is_single = params.rows_per_block.equals(params.rows_per_iteration)
        return is_single & (params.weight_grad_blocks > 0) if kernel.reduced_grads else is_single

    @intrinsic
    def load_statistics_bits(ctx: KernelContext, row: RowCoord, row_index: Value) -> list[Value]:
        return tiling.get_args(ctx).load_statistics_bits(row_index, 1, row.length)

    @intrinsic
    def compute_mean_rstd(ctx: KernelContext, statistics_bits: list[Value]) -> MeanRstd:
        kernel_args = tiling.get_args(ctx)
        return kernel_args.compute_mean_rstd(kernel_args.decode_statistics(statistics_bits))

    @intrinsic
    def prefetch_operands(ctx: KernelContext, row: RowCoord) -> None:
        """Bring in the operands, which the first row would otherwise wait for one at a time."""
        addresses = tiling.list_sector_addresses(ctx, row, tiling.column_args)
        instructions.prefetch_to_l1(addresses, non_negative=ctx.params.rows_per_iteration)

    locate_thread = intrinsic(tiling.locate_thread)
    initialize_cluster = intrinsic(tiling.initialize_cluster)
    make_empty_registers: Callable[[], RowRegisters] = intrinsic(lambda: [])
    prefetch_row, load_row = build_row_loader(tiling)
    clear_accumulators = tiling.build_chunk_loop(accumulators.clear_chunk)
    compute_row_grads = build_row_backward(tiling)
    join_reductions = build_idle_row(tiling)
    has_single_row_path = variant.resident and variant.aligned and not variant.realigned
    load_single_row = intrinsic(single_row_tiling.load_resident_row)
    compute_single_row_grads = build_row_backward(single_row_tiling)
    flush_accumulators = accumulators.build_flush()
    run_weight_grad_phase = build_weight_grad_phases(kernel)
    can_reduce_columns = kernel.has_weight_grads and not has_apply_grads
    reduce_columns = build_column_reduction(tiling) if can_reduce_columns else skip_call

    def compute_grads(arguments: Sequence[Value], params: LaunchParams) -> None:
        ctx, block_index = enter_kernel(arguments, params)
        if params.phases & (PHASE_CLEAR | PHASE_FINALIZE):
            run_weight_grad_phase(ctx, block_index)
            return
        if not params.phases & PHASE_REDUCE:
            block_index += params.weight_grad_blocks
        if block_index < params.weight_grad_blocks:
            reduce_columns(ctx, block_index)
            return
        tile_index, row_in_tile, rank = locate_thread(
            ctx.thread_index, block_index - params.weight_grad_blocks
        )
        sample_index, tile_in_sample = compute_divmod(
            tile_index, params.blocks_per_grad_vector, params.blocks_per_grad_vector_divmod
        )
        partial_row = _make_partial_row(sample_index, tile_in_sample)
        start = sample_index * params.rows_per_grad_vector + tile_in_sample * params.rows_per_block
        reduction_index = zero = to_value(0)
        stop = min(start + params.rows_per_block, (sample_index + 1) * params.rows_per_grad_vector)
        next_row = locate_row(ctx, start + row_in_tile, stop, rank)
        wait_for_grid_dependency(ctx)
        if has_single_row_path and has_single_row(ctx):
            if has_unpredicated_vectors and start + row_in_tile >= stop:
                join_reductions(ctx, next_row, zero)
                return
            statistics_bits = load_statistics_bits(ctx, next_row, start + row_in_tile)
            inputs = load_single_row(ctx, next_row)
            initialize_cluster(ctx)
            mean_rstd = compute_mean_rstd(ctx, statistics_bits)
            compute_single_row_grads(ctx, next_row, inputs, mean_rstd, partial_row, zero)
            if has_apply_grads:
                flush_accumulators(ctx, partial_row, row_in_tile, rank)
            return
        if is_buffered and start + row_in_tile < stop:
            prefetch_row(ctx, next_row)
        statistics_bits = load_statistics_bits(ctx, next_row, start + row_in_tile)
        if not params.weight_grad_blocks:
            any_row = make_row_coord(zero, zero, rank, zero)
            clear_accumulators(ctx, any_row, make_empty_registers(), partial_row, 0)
        if has_pre_ops and not row_in_tile:
            prefetch_operands(ctx, next_row)
        initialize_cluster(ctx)
        while start < stop:
            if has_unpredicated_vectors and start + row_in_tile >= stop:
                join_reductions(ctx, next_row, reduction_index)
                break
            row = next_row
            start = start + params.rows_per_iteration
            registers = load_row(ctx, row)
            mean_rstd = compute_mean_rstd(ctx, statistics_bits)
            next_row = locate_row(ctx, start + row_in_tile, stop, rank)
            if start + row_in_tile < stop:
                prefetch_row(ctx, next_row)
            statistics_bits = load_statistics_bits(ctx, next_row, start + row_in_tile)
            reduction_index = compute_row_grads(
                ctx, row, registers, mean_rstd, partial_row, reduction_index
            )
        if not params.weight_grad_blocks:
            flush_accumulators(ctx, partial_row, row_in_tile, rank)

    return compute_grads
