"""The backward kernel of layer and RMS norm across a strided axis.

The first pass over a tile takes one channel at a time. It adds weight * dy and weight * dy * xhat
to the sums of each position, and the channel's weight gradients to the work item's row of partial
sums. The second pass stores dx, and sums the gradients of pre-op and per-position operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from primkey.primitives.codegen.coefficient_table import GRAD_COEFFICIENT_ROWS, add_to_rows
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.gradients import OperandGrads
from primkey.primitives.codegen.moments import GradCoefficients
from primkey.primitives.codegen.values import Value, reduce_lanes
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_int,
    as_value,
    device_function,
    intrinsic,
)
from primkey.primitives.cpu.kernels.context import KernelContext, KernelFunction, VectorCoord
from primkey.primitives.cpu.kernels.kernel_builder import KernelBuilder, store_table
from primkey.primitives.cpu.kernels.lane_reduction import accumulate_f64, make_zeros
from primkey.primitives.cpu.kernels.tasks import build_entry_point, build_finalize_task
from primkey.primitives.cpu.params import PHASE_APPLY, PHASE_FINALIZE, PHASE_PREPARE
from primkey.primitives.lowering.arg_table import get_grad_name
from primkey.primitives.lowering.operand_grads import split_reduced_grads, sums_in_apply_pass

from .tiles import (
    ChannelConstants,
    PositionTile,
    StridedBuilder,
    TileFunction,
    build_chunk_loop,
    build_work_item_task,
)

CHUNK_CHANNELS = 128  # the most that are summed in f32 before combining in f64
SUM_ROWS = GRAD_COEFFICIENT_ROWS  # a chunk's sums, until the coefficients replace them


def build_kernel(builder: KernelBuilder) -> KernelFunction:
    strided = StridedBuilder(builder)
    lanes = builder.lanes

    @intrinsic
    def clear_vector(ctx: KernelContext, j: Int64) -> None:
        zeros = make_zeros(len(builder.grad_rows), builder.scalar_type, lanes)
        column = builder.locate_partial_grads(ctx, ctx.work_item, j)
        store_table(column, builder.grad_rows, zeros, None)

    @device_function
    def clear_partial_grads(ctx: KernelContext, task: Int64) -> None:
        for j in range(0, ctx.params.channel_count, lanes):
            clear_vector(ctx, j)

    load_statistics = strided.build_table_writer(strided.load_given_statistics)
    reduce_tile = _build_reduce_pass(strided)
    store_tile = _build_apply_pass(strided)

    @device_function
    def compute_tile_grads(ctx: KernelContext, tile: PositionTile) -> None:
        load_statistics(ctx, tile)
        reduce_tile(ctx, tile)
        store_tile(ctx, tile)

    tasks = {PHASE_APPLY: build_work_item_task(compute_tile_grads)}
    if builder.kernel.has_weight_grads:
        tasks |= {PHASE_PREPARE: clear_partial_grads, PHASE_FINALIZE: build_finalize_task(builder)}
    return build_entry_point(builder, tasks)


def _build_channel_loop(
    strided: StridedBuilder,
    grad_rows: Sequence[int],
    emit_accumulate: Callable[[KernelContext, Fragment, Int64, list[Value]], list[Value]],
) -> TileFunction:
    """Build a pass that sums each channel of a tile into `grad_rows` of the partial gradients.

    `emit_accumulate(ctx, fragment, column, sums)` returns the updated sums of the channel.
    """
    builder = strided.builder
    # An activation's gradient is bound by its latency, unless several vectors overlap.
    width = builder.unrolled_width if builder.is_compute_bound else 2 * builder.lanes
    load_constants = intrinsic(strided.load_channel_constants)
    make_zero_sums = intrinsic(lambda: make_zeros(len(grad_rows), builder.scalar_type, width))

    @intrinsic
    def accumulate_vector(
        ctx: KernelContext, coord: VectorCoord, constants: ChannelConstants, sums: list[Value]
    ) -> list[Value]:
        fragment = builder.make_fragment(ctx, coord, width)
        return emit_accumulate(ctx, fragment, strided.bind_constants(fragment, constants), sums)

    @intrinsic
    def add_to_partial_grads(ctx: KernelContext, j: Int64, sums: list[Value]) -> None:
        if sums:
            column = builder.locate_partial_grads(ctx, ctx.work_item, j)
            totals = [reduce_lanes("add", vector) for vector in sums]
            add_to_rows(*column, grad_rows, totals, None)

    @device_function
    def reduce_channels(ctx: KernelContext, tile: PositionTile) -> None:
        for j in range(tile.j_start, tile.j_end):
            constants = load_constants(ctx, tile, j)
            sums = make_zero_sums()
            k = tile.k_start
            while k + width <= tile.k_end:
                sums = accumulate_vector(ctx, VectorCoord(tile.i, j, k, None), constants, sums)
                k += width
            if k < tile.k_end:
                tail = VectorCoord(tile.i, j, k, tile.k_end - k)
                sums = accumulate_vector(ctx, tail, constants, sums)
            add_to_partial_grads(ctx, j, sums)

    return reduce_channels


def _build_reduce_pass(strided: StridedBuilder) -> TileFunction:
    """Build the first pass over a tile, which leaves its `GradCoefficients` in the table."""
    builder = strided.builder
    lanes = builder.lanes
    scalar_type = builder.scalar_type

    @intrinsic
    def clear_sums(ctx: KernelContext, column: Int64) -> None:
        builder.store_coefficients(ctx, SUM_ROWS, column, make_zeros(2, scalar_type, lanes), None)
        strided.store_totals(ctx, column, make_zeros(2, "f64", lanes))

    @intrinsic
    def flush_sums(ctx: KernelContext, column: Int64) -> None:
        sums = builder.load_coefficients(ctx, SUM_ROWS, column, lanes)
        totals = accumulate_f64(strided.load_totals(ctx, column, 2, lanes), sums)
        strided.store_totals(ctx, column, totals)
        builder.store_coefficients(ctx, SUM_ROWS, column, make_zeros(2, scalar_type, lanes), None)

    @intrinsic
    def store_coefficients(ctx: KernelContext, column: Int64) -> None:
        coefficients = GradCoefficients.from_sums(
            strided.load_mean_rstd(ctx, column, lanes, None),
            as_value(ctx.params.channel_count).to(scalar_type),
            *(total.to(scalar_type) for total in strided.load_totals(ctx, column, 2, lanes)),
        )
        builder.store_coefficients(ctx, GRAD_COEFFICIENT_ROWS, column, coefficients, None)

    def accumulate_grads(
        ctx: KernelContext, fragment: Fragment, column: Int64, sums: list[Value]
    ) -> list[Value]:
        mean_rstd = strided.load_mean_rstd(ctx, column, fragment.lanes, None)
        position_sums = builder.load_coefficients(ctx, SUM_ROWS, column, fragment.lanes)
        position_sums, sums = fragment.accumulate_layer_grads(mean_rstd, position_sums, sums)
        builder.store_coefficients(ctx, SUM_ROWS, column, position_sums, None)
        return sums

    grad_rows, _ = split_reduced_grads(builder.kernel)
    reduce_channels = _build_channel_loop(strided, grad_rows, accumulate_grads)

    @device_function
    def reduce_chunk(ctx: KernelContext, tile: PositionTile) -> None:
        reduce_channels(ctx, tile)
        for column in range(0, tile.k_end - tile.k_start, lanes):
            flush_sums(ctx, column)

    reduce_chunks = build_chunk_loop(CHUNK_CHANNELS, reduce_chunk)

    @device_function
    def reduce_tile(ctx: KernelContext, tile: PositionTile) -> None:
        for column in range(0, tile.k_end - tile.k_start, lanes):
            clear_sums(ctx, column)
        reduce_chunks(ctx, tile)
        for column in range(0, tile.k_end - tile.k_start, lanes):
            store_coefficients(ctx, column)

    return reduce_tile


def _build_apply_pass(strided: StridedBuilder) -> TileFunction:
    """Build the second pass, which stores dx and sums the gradients of the remaining operands."""
    builder = strided.builder
    lanes = builder.lanes
    group_grad_names = [*map(get_grad_name, builder.kernel.group_summed)]

    def store_grads(ctx: KernelContext, fragment: Fragment, column: Int64) -> OperandGrads:
        columns = column, fragment.lanes, as_int(fragment.coord.valid_lanes)
        coefficients = builder.load_coefficients(ctx, GRAD_COEFFICIENT_ROWS, *columns)
        mean_rstd = strided.load_mean_rstd(ctx, *columns)
        return fragment.store_input_grads(mean_rstd, GradCoefficients(*coefficients))

    # The store pass's vectors start where the output is aligned, which would reorder a summation.
    if not sums_in_apply_pass(builder.kernel):
        return strided.build_store_pass(store_grads)

    def accumulate_grads(
        ctx: KernelContext, fragment: Fragment, column: Int64, sums: list[Value]
    ) -> list[Value]:
        operand_grads = store_grads(ctx, fragment, column)
        totals = strided.load_totals(ctx, column, len(group_grad_names), fragment.lanes)
        terms = [fragment.mask_tail(operand_grads[name]) for name in builder.kernel.group_summed]
        strided.store_totals(ctx, column, accumulate_f64(totals, terms))
        builder.prefetch_inputs(fragment, ctx.params.apply_prefetch_distance)
        return fragment.accumulate_apply_grads(sums, operand_grads)

    @intrinsic
    def clear_totals(ctx: KernelContext, column: Int64) -> None:
        strided.store_totals(ctx, column, make_zeros(len(group_grad_names), "f64", lanes))

    @intrinsic
    def store_group_grads(ctx: KernelContext, tile: PositionTile, k: Int64) -> None:
        totals = strided.load_totals(ctx, k - tile.k_start, len(group_grad_names), lanes)
        index = strided.get_group_index(ctx, tile, k)
        for grad_name, total in zip(group_grad_names, totals, strict=True):
            builder.get_args(ctx).store_value(grad_name, index, total, as_value(tile.k_end - k))

    _, grad_rows = split_reduced_grads(builder.kernel)
    store_channels = _build_channel_loop(strided, grad_rows, accumulate_grads)

    @device_function
    def store_tile(ctx: KernelContext, tile: PositionTile) -> None:
        for column in range(0, tile.k_end - tile.k_start, lanes):
            clear_totals(ctx, column)
        store_channels(ctx, tile)
        for k in range(tile.k_start, tile.k_end, lanes):
            store_group_grads(ctx, tile, k)

    return store_tile
