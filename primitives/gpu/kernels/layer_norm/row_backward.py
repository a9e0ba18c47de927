"""The two passes of the backward layer norm kernel over one row."""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.codegen.moments import GradCoefficients, MeanRstd
from primkey.primitives.codegen.values import Value, make_constant
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import KernelContext
from primkey.primitives.gpu.kernels.reduction.weight_grads import PartialRow
from primkey.primitives.lowering.operand_grads import has_apply_pass_grads, split_reduced_grads

from .grad_accumulators import GradAccumulators
from .row_grads import build_row_grad_writer
from .row_tiling import RowCoord, RowRegisters, RowTiling

# (ctx, row, registers, mean_rstd, partial_row, reduction_index) -> the next reduction index
type RowBackward = Callable[
    [KernelContext, RowCoord, RowRegisters, MeanRstd, PartialRow, Value], Value
]


class _SingleRowAccumulators(GradAccumulators):
    """The sums of a thread that has one row. They start at zero, without a load.

    They are stored only if `column_reduction` cannot compute them instead.
    """

    def load_sums(
        self, ctx: KernelContext, partial_row: PartialRow, column: Value, vector_index: int
    ) -> list[Value]:
        return [make_constant(self.scalar_type, 0, self.variant.vector)] * len(self.grad_indices)

    def store_sums(
        self,
        ctx: KernelContext,
        partial_row: PartialRow,
        column: Value,
        vector_index: int,
        sums: list[Value],
    ) -> None:
        if has_apply_pass_grads(self.tiling.kernel):
            super().store_sums(ctx, partial_row, column, vector_index, sums)


def build_row_backward(tiling: RowTiling) -> RowBackward:
    """Build the function that stores a row's dx, and adds its terms to the weight gradients."""
    kernel = tiling.kernel
    variant = tiling.variant
    scalar_type = tiling.scalar_type
    row_grad_count = len(kernel.group_summed)
    accumulator_class = GradAccumulators if tiling.has_row_loop else _SingleRowAccumulators
    reduce_accumulators, apply_accumulators = (
        accumulator_class(tiling, grad_indices) for grad_indices in split_reduced_grads(kernel)
    )

    @intrinsic
    def compute_coefficients(
        ctx: KernelContext, mean_rstd: MeanRstd, totals: list[Value]
    ) -> GradCoefficients:
        return GradCoefficients.from_sums(
            mean_rstd, ctx.params.column_count.to(scalar_type), *totals
        )

    def accumulate_chunk(
        ctx: KernelContext,
        row: RowCoord,
        first_column: Value,
        registers: RowRegisters,
        invariants: tuple[MeanRstd, PartialRow],
        totals: list[Value],
    ) -> list[Value]:
        mean_rstd, partial_row = invariants
        row_sums = [make_constant(scalar_type, 0, variant.vector)] * 2
        for index, fragment in enumerate(tiling.load_chunk(ctx, row, first_column, registers)):
            column_sums = reduce_accumulators.load_sums(ctx, partial_row, fragment.coord.k, index)
            row_sums, column_sums = fragment.accumulate_layer_grads(
                mean_rstd, row_sums, column_sums
            )
            reduce_accumulators.store_sums(ctx, partial_row, fragment.coord.k, index, column_sums)
        return tiling.add_chunk_sums(totals, row_sums)

    def store_chunk_grads(
        ctx: KernelContext,
        row: RowCoord,
        first_column: Value,
        registers: RowRegisters,
        invariants: tuple[MeanRstd, GradCoefficients, PartialRow],
        totals: list[Value],
    ) -> list[Value]:
        mean_rstd, coefficients, partial_row = invariants
        row_sums = [make_constant(scalar_type, 0, variant.vector)] * row_grad_count
        fragments = tiling.iterate_output_fragments(ctx, row, first_column, registers)
        for index, fragment in enumerate(fragments):
            column = fragment.coord.k
            column_sums = apply_accumulators.load_sums(ctx, partial_row, column, index)
            operand_grads = fragment.store_input_grads(mean_rstd, coefficients)
            column_sums = fragment.accumulate_apply_grads(column_sums, operand_grads)
            apply_accumulators.store_sums(ctx, partial_row, column, index, column_sums)
            row_sums = fragment.accumulate_group_grads(row_sums, operand_grads)
        return tiling.add_chunk_sums(totals, row_sums)

    make_zero_totals = intrinsic(lambda: tiling.make_zero_totals(2))
    make_zero_row_grads = intrinsic(lambda: tiling.make_zero_totals(row_grad_count))
    accumulate_row = tiling.build_chunk_loop(accumulate_chunk, prefetches=True)
    reduce_row = tiling.build_row_reduction("add")
    store_input_grads = tiling.build_chunk_loop(store_chunk_grads)
    store_row_grads = build_row_grad_writer(tiling)

    @device_function
    def compute_row_grads(
        ctx: KernelContext,
        row: RowCoord,
        registers: RowRegisters,
        mean_rstd: MeanRstd,
        partial_row: PartialRow,
        reduction_index: Value,
    ) -> Value:
        totals = accumulate_row(ctx, row, registers, (mean_rstd, partial_row), make_zero_totals())
        row_totals = reduce_row(ctx, row.rank, reduction_index, totals)
        coefficients = compute_coefficients(ctx, mean_rstd, row_totals)
        row_grads = store_input_grads(
            ctx, row, registers, (mean_rstd, coefficients, partial_row), make_zero_row_grads()
        )
        return store_row_grads(ctx, row, reduction_index + 1, row_grads)

    return compute_row_grads


def build_idle_row(tiling: RowTiling) -> Callable[[KernelContext, RowCoord, Value], None]:
    """Build the function that joins the barriers of `build_row_backward`, past the last row."""
    make_zero_totals = intrinsic(lambda: tiling.make_zero_totals(2))
    row_grad_count = len(tiling.kernel.group_summed)
    make_zero_row_grads = intrinsic(lambda: tiling.make_zero_totals(row_grad_count))
    reduce_row = tiling.build_row_reduction("add")
    store_row_grads = build_row_grad_writer(tiling)

    @device_function
    def join_reductions(ctx: KernelContext, row: RowCoord, reduction_index: Value) -> None:
        reduce_row(ctx, row.rank, reduction_index, make_zero_totals())
        store_row_grads(ctx, row, reduction_index + 1, make_zero_row_grads())

    return join_reductions
