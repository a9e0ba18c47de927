"""Reduces and stores the gradients of operands that have one value per row, such as (B, S, 1)."""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.values import Value, make_constant
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import KernelContext, make_predicate
from primkey.primitives.lowering.arg_table import get_grad_name

from .row_tiling import RowCoord, RowTiling

VALUES_PER_REDUCTION = 2  # that a reduction buffer holds

# (ctx, row, reduction_index, totals) -> the next reduction index
type RowGradWriter = Callable[[KernelContext, RowCoord, Value, list[Value]], Value]


def build_row_grad_writer(tiling: RowTiling, start: int = 0) -> RowGradWriter:
    """Build the function that stores the gradients of `kernel.group_summed` from `start` on.

    Its `totals` are the thread's sums for all of them. All threads of the block must call it.
    """
    stop = start + VALUES_PER_REDUCTION
    arg_names = tiling.kernel.group_summed[start:stop]
    if not arg_names:
        return intrinsic(lambda ctx, row, reduction_index, totals: reduction_index)
    select_totals = intrinsic(lambda totals: totals[start:stop])
    reduce_row = tiling.build_row_reduction("add")
    store_remaining_grads = build_row_grad_writer(tiling, stop)

    @intrinsic
    def store_grads(ctx: KernelContext, row: RowCoord, grads: list[Value]) -> None:
        is_leader = make_predicate(row.rank.equals(0) & (row.length > 0))
        coord = Coord(row.i, row.j, make_constant("i64", 0), is_leader)
        for arg_name, grad in zip(arg_names, grads, strict=True):
            Fragment(tiling.get_args(ctx), coord, 1).store_value(get_grad_name(arg_name), grad)

    @device_function
    def store_row_grads(
        ctx: KernelContext, row: RowCoord, reduction_index: Value, totals: list[Value]
    ) -> Value:
        store_grads(ctx, row, reduce_row(ctx, row.rank, reduction_index, select_totals(totals)))
        return store_remaining_grads(ctx, row, reduction_index + 1, totals)

    return store_row_grads
