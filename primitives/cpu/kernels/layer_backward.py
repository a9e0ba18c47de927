"""The backward kernel of layer and RMS norm.

A work item is one task, because its rows accumulate into one row of partial weight gradients. For
each tile of rows, the first pass computes the row sums and updates those gradients, and the second
stores dx. Tiles of several rows hide the latency of a short row's coefficients, and keep a range of
the partial gradients cached across long rows. The partial gradients are padded to whole vectors.

The second pass also sums the gradients of pre-op operands, and those of per-row operands.
"""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.codegen.coefficient_table import GRAD_COEFFICIENT_ROWS, MEAN_RSTD_ROWS
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.moments import GradCoefficients, MeanRstd
from primkey.primitives.codegen.values import Value, make_constant
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_int,
    as_value,
    device_function,
    intrinsic,
)
from primkey.primitives.cpu.params import PHASE_APPLY, PHASE_FINALIZE
from primkey.primitives.lowering.arg_table import get_grad_name
from primkey.primitives.lowering.operand_grads import split_reduced_grads

from .context import KernelContext, KernelFunction, SegmentBatch, TaskFunction, VectorCoord
from .kernel_builder import KernelBuilder, store_table
from .lane_reduction import AccumulatorBuffer, accumulate_f64, make_zeros
from .rotary_loop import build_rotary_reduce_loop
from .tasks import build_entry_point, build_finalize_task, build_prepare_task, build_sample_loop
from .vector_loops import build_reduce_loop, build_store_loop

type DxCoefficients = tuple[MeanRstd, GradCoefficients]


def build_kernel(builder: KernelBuilder) -> KernelFunction:
    tasks = {PHASE_APPLY: build_sample_loop(_build_rows_task(builder))}
    if builder.kernel.has_weight_grads:
        tasks[PHASE_FINALIZE] = build_finalize_task(builder)
    return build_entry_point(builder, tasks)


def _build_rows_task(builder: KernelBuilder) -> TaskFunction:
    lanes = builder.lanes
    width = 2 * lanes
    scalar_type = builder.scalar_type
    grad_rows, _ = split_reduced_grads(builder.kernel)
    buffer = AccumulatorBuffer("add", scalar_type, lanes, 2)
    allocate_accumulators = buffer.allocate
    make_zero_row_sums = intrinsic(lambda: make_zeros(2, "f64", lanes))

    @intrinsic
    def clear_partial_grads(ctx: KernelContext, k: Int64) -> None:
        zeros = [make_constant(scalar_type, 0, width)] * len(builder.grad_rows)
        column = builder.locate_partial_grads(ctx, ctx.work_item, k)
        store_table(column, builder.grad_rows, zeros, None)

    def accumulate_grads(
        ctx: KernelContext, fragment: Fragment, mean_rstd: MeanRstd, sums: list[Value]
    ) -> list[Value]:
        column = builder.locate_partial_grads(ctx, ctx.work_item, as_int(fragment.coord.k))
        partial_grads = builder.load_table(column, grad_rows, fragment.lanes, None)
        sums, partial_grads = fragment.accumulate_layer_grads(mean_rstd, sums, partial_grads)
        store_table(column, grad_rows, partial_grads, None)
        builder.prefetch_inputs(fragment, ctx.params.reduce_prefetch_distance)
        return sums

    @intrinsic
    def add_to_row_sums(
        row_sums: list[Value], accumulators: Value, row_count: Int64
    ) -> list[Value]:
        return accumulate_f64(row_sums, buffer.reduce_segments(accumulators, row_count))

    @intrinsic
    def store_grad_coefficients(
        ctx: KernelContext, j: Int64, row_count: Int64, row_sums: list[Value]
    ) -> None:
        channel = j - ctx.first_channel
        mean_rstd = MeanRstd(
            *builder.load_coefficients(ctx, MEAN_RSTD_ROWS, channel, lanes, row_count)
        )
        row_width = as_value(ctx.params.spatial_size).to(scalar_type)
        coefficients = GradCoefficients.from_sums(
            mean_rstd, row_width, *(total.to(scalar_type) for total in row_sums)
        )
        builder.store_coefficients(ctx, GRAD_COEFFICIENT_ROWS, channel, coefficients, row_count)

    def load_mean_rstd(ctx: KernelContext, batch: SegmentBatch, j: Int64) -> MeanRstd:
        return _load_mean_rstd(builder, ctx, j)

    reduce_rows = build_reduce_loop(builder, buffer, load_mean_rstd, accumulate_grads, width)
    store_rows = _build_apply_pass(builder)
    load_statistics = build_prepare_task(builder)

    @device_function
    def compute_row_grads(ctx: KernelContext, sample_index: Int64) -> None:
        params = ctx.params
        load_statistics(ctx, 0)
        accumulators = allocate_accumulators()
        j = ctx.first_channel
        j_end = min(ctx.first_channel + params.work_item_channels, params.channel_count)
        while j < j_end:
            row_count = min(params.tile_channels, j_end - j)
            k = 0
            row_sums = make_zero_row_sums()
            while k < params.spatial_size:
                k_end = min(k + params.tile_spatial, params.spatial_size)
                if j == ctx.first_channel and not sample_index:
                    for column in range(k, k_end, width):
                        clear_partial_grads(ctx, column)
                batch = SegmentBatch(j, accumulators, None, 0)
                reduce_rows(ctx, batch, ctx.sample, ctx.sample + 1, j, j + row_count, k, k_end)
                row_sums = add_to_row_sums(row_sums, accumulators, row_count)
                k = k_end
            store_grad_coefficients(ctx, j, row_count, row_sums)
            store_rows(ctx, j, row_count)
            j += row_count

    return compute_row_grads


def _load_mean_rstd(builder: KernelBuilder, ctx: KernelContext, j: Int64) -> MeanRstd:
    return MeanRstd(*builder.load_coefficients(ctx, MEAN_RSTD_ROWS, j - ctx.first_channel))


def _build_apply_pass(builder: KernelBuilder) -> Callable[[KernelContext, Int64, Int64], None]:
    """Build the second pass over a tile, a function of `(ctx, first_row, row_count)`."""
    _, grad_rows = split_reduced_grads(builder.kernel)
    row_grad_names = [*map(get_grad_name, builder.kernel.group_summed)]

    def load_coefficients(
        ctx: KernelContext, batch: SegmentBatch | None, j: Int64
    ) -> DxCoefficients:
        mean_rstd = _load_mean_rstd(builder, ctx, j)
        values = builder.load_coefficients(ctx, GRAD_COEFFICIENT_ROWS, j - ctx.first_channel)
        return mean_rstd, GradCoefficients(*values)

    def accumulate_grads(
        ctx: KernelContext, fragment: Fragment, coefficients: DxCoefficients, row_sums: list[Value]
    ) -> list[Value]:
        operand_grads = fragment.store_input_grads(*coefficients)
        if grad_rows:
            _, _, k, valid_lanes = fragment.coord
            column = builder.locate_partial_grads(ctx, ctx.work_item, as_int(k))
            sums = builder.load_table(column, grad_rows, fragment.lanes, as_int(valid_lanes))
            sums = fragment.accumulate_apply_grads(sums, operand_grads)
            store_table(column, grad_rows, sums, as_int(valid_lanes))
        return fragment.accumulate_group_grads(row_sums, operand_grads)

    if not row_grad_names:

        def store_grads(
            ctx: KernelContext, fragment: Fragment, coefficients: DxCoefficients
        ) -> None:
            accumulate_grads(ctx, fragment, coefficients, [])

        store_segments = build_store_loop(builder, load_coefficients, store_grads)

        @device_function
        def store_rows(ctx: KernelContext, j: Int64, row_count: Int64) -> None:
            store_segments(ctx, None, ctx.sample, j, j + row_count, 0, ctx.params.spatial_size)

        return store_rows

    # The store loop's vectors start where the output is aligned, which would change a row's order
    # of summation.
    buffer = AccumulatorBuffer("add", builder.scalar_type, builder.lanes, len(row_grad_names))
    allocate_accumulators = buffer.allocate
    make_zero_totals = intrinsic(lambda: make_zeros(len(row_grad_names), "f64", builder.lanes))
    if rotation := builder.kernel.paired_rotation:
        reduce_segments = build_rotary_reduce_loop(
            builder, rotation, buffer, load_coefficients, accumulate_grads
        )
    else:
        reduce_segments = build_reduce_loop(
            builder, buffer, load_coefficients, accumulate_grads, 2 * builder.lanes
        )

    @intrinsic
    def add_to_totals(totals: list[Value], accumulators: Value, row_count: Int64) -> list[Value]:
        return accumulate_f64(totals, buffer.reduce_segments(accumulators, row_count))

    @intrinsic
    def store_totals(ctx: KernelContext, j: Int64, row_count: Int64, totals: list[Value]) -> None:
        # These outputs are dense along j, so each lane can be a row.
        rows = builder.make_fragment(ctx, VectorCoord(ctx.sample, j, j, row_count), builder.lanes)
        for grad_name, total in zip(row_grad_names, totals, strict=True):
            rows.store_value(grad_name, total)

    @device_function
    def store_and_reduce_rows(ctx: KernelContext, j: Int64, row_count: Int64) -> None:
        params = ctx.params
        accumulators = allocate_accumulators()
        batch = SegmentBatch(j, accumulators, None, 0)
        totals = make_zero_totals()
        for k in range(0, params.spatial_size, params.tile_spatial):
            k_end = min(k + params.tile_spatial, params.spatial_size)
            reduce_segments(ctx, batch, ctx.sample, ctx.sample + 1, j, j + row_count, k, k_end)
            totals = add_to_totals(totals, accumulators, row_count)
        store_totals(ctx, j, row_count, totals)

    return store_and_reduce_rows
