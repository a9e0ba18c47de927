"""Layer and RMS norm, forward and backward, of short rows whose width is compiled in.

Several rows are packed into vectors, and stay in registers from load to store. Remaining rows, and
rows that are not adjacent in memory, go through the same arithmetic one at a time.
"""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.codegen.coefficient_table import add_to_rows
from primkey.primitives.codegen.dynamic_scales import compute_dynamic_scale, to_stored_scale
from primkey.primitives.codegen.moments import GradCoefficients, MeanVariance, Moments
from primkey.primitives.codegen.values import Value, make_constant, store
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_int,
    as_value,
    device_function,
    intrinsic,
)
from primkey.primitives.cpu.params import PHASE_APPLY, PHASE_FINALIZE
from primkey.primitives.cpu.traits import count_packed_rows
from primkey.primitives.keys import QuantMode
from primkey.primitives.lowering.arg_table import get_grad_name
from primkey.primitives.lowering.operand_grads import split_reduced_grads

from .context import KernelContext, KernelFunction, TaskFunction
from .kernel_builder import KernelBuilder, TableColumn, store_table
from .lane_reduction import make_zeros
from .packed_rows import PackedRows
from .tasks import build_entry_point, build_finalize_task, build_sample_loop

type RowLoop = Callable[[KernelContext, Int64, Int64], None]  # (ctx, j_start, j_end)


def build_kernel(builder: KernelBuilder) -> KernelFunction:
    assert builder.variant is not None
    row_width = builder.variant.row_width
    packed_row_count = count_packed_rows(row_width, builder.lanes)
    build_loop = _build_backward_loop if builder.kernel.backward else _build_forward_loop
    process_packed_rows = build_loop(builder, row_width, packed_row_count)
    process_single_rows = build_loop(builder, row_width, 1)

    @intrinsic
    def clear_partial_grads(ctx: KernelContext) -> None:
        zeros = [make_constant(builder.scalar_type, 0, row_width)] * len(builder.grad_rows)
        store_table(_locate_partial_grads(builder, ctx), builder.grad_rows, zeros, None)

    @device_function
    def process_rows(ctx: KernelContext, sample_index: Int64) -> None:
        params = ctx.params
        start = ctx.first_channel
        end = min(start + params.work_item_channels, params.channel_count)
        packed_end = end - (end - start) % packed_row_count if params.can_pack_rows else start
        if not sample_index:
            clear_partial_grads(ctx)
        if start < packed_end:
            process_packed_rows(ctx, start, packed_end)
        if packed_end < end:
            process_single_rows(ctx, packed_end, end)

    tasks: dict[int, TaskFunction] = {PHASE_APPLY: build_sample_loop(process_rows)}
    if builder.grad_rows:
        tasks[PHASE_FINALIZE] = build_finalize_task(builder)
    return build_entry_point(builder, tasks)


def _make_rows(
    builder: KernelBuilder, ctx: KernelContext, j: Int64, row_width: int, row_count: int
) -> PackedRows:
    kernel_args = builder.get_args(ctx)
    return PackedRows(kernel_args, as_value(ctx.sample), as_value(j), row_width, row_count)


def _locate_partial_grads(builder: KernelBuilder, ctx: KernelContext) -> TableColumn:
    return builder.locate_partial_grads(ctx, ctx.work_item, as_int(make_constant("i64", 0)))


def _get_row_index(ctx: KernelContext, j: Int64) -> Value:
    """Return the index of row `j` among the rows of all samples."""
    return as_value(ctx.sample * ctx.params.channel_count + j)


def _compute_statistics(ctx: KernelContext, rows: PackedRows, j: Int64) -> MeanVariance:
    """Shift each row by its first value, which in a short row is close enough to the mean."""
    scalar_type = rows.kernel_args.scalar_type
    if rows.kernel.given_stats:
        return rows.kernel_args.load_statistics(_get_row_index(ctx, j), rows.row_count, None)
    shift = shifted_sum = make_constant(scalar_type, 0, rows.row_count)
    deviation = rows.compute_centered()
    if rows.kernel.centered:
        shift = rows.select_first_column(deviation)
        deviation = rows.compute_centered(rows.broadcast_rows(shift))
        shifted_sum = rows.reduce_rows("add", deviation)
    sum_of_squares = rows.reduce_rows("add", deviation * deviation)
    count = make_constant(scalar_type, rows.row_width)
    return Moments(count, shift, shifted_sum, sum_of_squares).compute_mean_variance(scalar_type)


def _build_forward_loop(builder: KernelBuilder, row_width: int, row_count: int) -> RowLoop:
    @intrinsic
    def should_save_statistics(ctx: KernelContext) -> Value:
        return builder.get_args(ctx).should_store_statistics()

    @intrinsic
    def save_statistics(ctx: KernelContext, j: Int64, statistics: MeanVariance) -> None:
        builder.get_args(ctx).store_statistics(_get_row_index(ctx, j), statistics, None)

    @intrinsic
    def normalize_pack(ctx: KernelContext, j: Int64) -> MeanVariance:
        rows = _make_rows(builder, ctx, j, row_width, row_count)
        kernel_args = rows.kernel_args
        statistics = _compute_statistics(ctx, rows, j)
        y = rows.compute_output(rows.broadcast_rows(kernel_args.compute_mean_rstd(statistics)))
        inverse_scale = None
        if builder.kernel.scaling is QuantMode.dynamic_fp:
            abs_max = rows.reduce_rows("max", rows.compute_abs_bits(y))
            scales = compute_dynamic_scale(kernel_args, abs_max)
            store(rows.get_address("scale"), to_stored_scale(kernel_args, scales.bits))
            inverse_scale = rows.broadcast_rows(scales.inverse)
        rows.store_output(y, inverse_scale)
        builder.prefetch_inputs(rows, ctx.params.apply_prefetch_distance)
        return statistics

    @device_function
    def normalize_rows(ctx: KernelContext, j_start: Int64, j_end: Int64) -> None:
        for j in range(j_start, j_end, row_count):
            statistics = normalize_pack(ctx, j)
            if should_save_statistics(ctx):
                save_statistics(ctx, j, statistics)

    return normalize_rows


def _build_backward_loop(builder: KernelBuilder, row_width: int, row_count: int) -> RowLoop:
    scalar_type = builder.scalar_type
    reduce_pass_count = len(split_reduced_grads(builder.kernel)[0])

    @intrinsic
    def make_zero_grads(ctx: KernelContext) -> list[Value]:
        rows = _make_rows(builder, ctx, ctx.first_channel, row_width, row_count)
        return make_zeros(len(builder.grad_rows), scalar_type, rows.lanes)

    @intrinsic
    def compute_pack_grads(ctx: KernelContext, j: Int64, weight_grads: list[Value]) -> list[Value]:
        rows = _make_rows(builder, ctx, j, row_width, row_count)
        statistics = rows.kernel_args.load_statistics(_get_row_index(ctx, j), row_count, None)
        mean_rstd = rows.kernel_args.compute_mean_rstd(statistics)
        element_mean_rstd = rows.broadcast_rows(mean_rstd)
        zeros = [make_constant(scalar_type, -0.0, rows.lanes)] * 2
        reduce_sums, apply_sums = weight_grads[:reduce_pass_count], weight_grads[reduce_pass_count:]
        terms, reduce_sums = rows.accumulate_layer_grads(element_mean_rstd, zeros, reduce_sums)
        row_sums = (rows.reduce_rows("add", term) for term in terms)
        count = make_constant(scalar_type, row_width)
        coefficients = GradCoefficients.from_sums(mean_rstd, count, *row_sums)
        operand_grads = rows.store_input_grads(element_mean_rstd, rows.broadcast_rows(coefficients))
        for arg_name in builder.kernel.group_summed:
            rows.store_row_sums(get_grad_name(arg_name), operand_grads[arg_name])
        builder.prefetch_inputs(rows, ctx.params.apply_prefetch_distance)
        return reduce_sums + rows.accumulate_apply_grads(apply_sums, operand_grads)

    @intrinsic
    def flush_weight_grads(ctx: KernelContext, weight_grads: list[Value]) -> None:
        rows = _make_rows(builder, ctx, ctx.first_channel, row_width, row_count)
        if column_sums := [rows.sum_columns(grad) for grad in weight_grads]:
            add_to_rows(*_locate_partial_grads(builder, ctx), builder.grad_rows, column_sums, None)

    @device_function
    def compute_row_grads(ctx: KernelContext, j_start: Int64, j_end: Int64) -> None:
        weight_grads = make_zero_grads(ctx)
        for j in range(j_start, j_end, row_count):
            weight_grads = compute_pack_grads(ctx, j, weight_grads)
        flush_weight_grads(ctx, weight_grads)

    return compute_row_grads
