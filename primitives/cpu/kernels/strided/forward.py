"""The forward kernel of layer and RMS norm across a strided axis.

The first pass over a tile sums a chunk of channels at a time in registers, and the second stores y.
A dynamic scale adds a pass in between, which finds the absolute maximum of y.
"""

from __future__ import annotations

from primkey.primitives.codegen import chunked_moments
from primkey.primitives.codegen.coefficient_table import GRAD_COEFFICIENT_ROWS
from primkey.primitives.codegen.dynamic_scales import compute_dynamic_scale
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.moments import MeanVariance, Moments
from primkey.primitives.codegen.values import Value, apply_op, make_constant
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_int,
    as_value,
    device_function,
    intrinsic,
)
from primkey.primitives.cpu.kernels.context import KernelContext, KernelFunction, VectorCoord
from primkey.primitives.cpu.kernels.kernel_builder import KernelBuilder
from primkey.primitives.cpu.kernels.tasks import build_entry_point
from primkey.primitives.cpu.params import PHASE_APPLY
from primkey.primitives.keys import QuantMode

from .tiles import (
    PositionTile,
    StridedBuilder,
    TileFunction,
    build_chunk_loop,
    build_position_loop,
    build_work_item_task,
)

CHUNK_CHANNELS = 32  # see `chunked_moments`
INVERSE_SCALE_ROWS = GRAD_COEFFICIENT_ROWS[:1]  # a row that only the backward pass uses otherwise


def build_kernel(builder: KernelBuilder) -> KernelFunction:
    strided = StridedBuilder(builder)
    has_dynamic_scales = builder.kernel.scaling is QuantMode.dynamic_fp
    scale_rows = INVERSE_SCALE_ROWS if has_dynamic_scales else ()

    def store_output(ctx: KernelContext, fragment: Fragment, column: Int64) -> None:
        columns = column, fragment.lanes, as_int(fragment.coord.valid_lanes)
        y = fragment.compute_output(strided.load_mean_rstd(ctx, *columns))
        fragment.store_output(y, *builder.load_coefficients(ctx, scale_rows, *columns))

    fill_table = (
        strided.build_table_writer(strided.load_given_statistics)
        if builder.kernel.given_stats
        else _build_statistics_pass(strided)
    )
    compute_scales = (
        _build_scale_pass(strided) if has_dynamic_scales else intrinsic(lambda ctx, tile: None)
    )
    store_tile = strided.build_store_pass(store_output)

    @device_function
    def normalize_tile(ctx: KernelContext, tile: PositionTile) -> None:
        fill_table(ctx, tile)
        compute_scales(ctx, tile)
        store_tile(ctx, tile)

    return build_entry_point(builder, {PHASE_APPLY: build_work_item_task(normalize_tile)})


def _build_statistics_pass(strided: StridedBuilder) -> TileFunction:
    """Build the function that computes the statistics of a tile, and fills the table."""
    builder = strided.builder
    centered = builder.kernel.centered
    width = 2 * builder.lanes
    field_count = 3 if centered else 1  # the last fields of `Moments`

    def load_total(ctx: KernelContext, column: Int64, lanes: int, channel_count: Int64) -> Moments:
        zeros = [make_constant("f64", 0, lanes)] * (3 - field_count)
        fields = strided.load_totals(ctx, column, field_count, lanes)
        return Moments(as_value(channel_count).to("f64"), *zeros, *fields)

    @intrinsic
    def start_chunk(ctx: KernelContext, coord: VectorCoord, channel_count: Int64) -> Moments:
        fragment = builder.make_fragment(ctx, coord, width)
        return chunked_moments.start_chunk(fragment, as_value(channel_count))

    @intrinsic
    def accumulate_channel(ctx: KernelContext, coord: VectorCoord, chunk: Moments) -> Moments:
        fragment = builder.make_fragment(ctx, coord, width)
        return chunked_moments.accumulate_fragment(chunk, fragment)

    @intrinsic
    def store_first_chunk(ctx: KernelContext, column: Int64, chunk: Moments) -> None:
        strided.store_totals(ctx, column, chunked_moments.widen_moments(chunk)[-field_count:])

    @intrinsic
    def add_chunk(ctx: KernelContext, column: Int64, prior_channels: Int64, chunk: Moments) -> None:
        total = load_total(ctx, column, width, prior_channels)
        total = chunked_moments.add_chunk(total, chunk, centered)
        strided.store_totals(ctx, column, total[-field_count:])

    @device_function
    def sum_vector(
        ctx: KernelContext, tile: PositionTile, k: Int64, valid_lanes: Int64 | None
    ) -> None:
        first = VectorCoord(tile.i, tile.j_start, k, valid_lanes)
        chunk = start_chunk(ctx, first, tile.j_end - tile.j_start)
        for j in range(tile.j_start, tile.j_end):
            chunk = accumulate_channel(ctx, VectorCoord(tile.i, j, k, valid_lanes), chunk)
        if tile.j_start:
            add_chunk(ctx, k - tile.k_start, tile.j_start, chunk)
        else:
            store_first_chunk(ctx, k - tile.k_start, chunk)

    def compute_statistics(
        ctx: KernelContext, tile: PositionTile, k: Int64, valid_lanes: Int64 | None
    ) -> MeanVariance:
        total = load_total(ctx, k - tile.k_start, builder.lanes, tile.j_end)
        return total.compute_mean_variance(builder.scalar_type)

    sum_tile = build_chunk_loop(CHUNK_CHANNELS, build_position_loop(width, sum_vector))
    write_table = strided.build_table_writer(compute_statistics)

    @device_function
    def fill_table(ctx: KernelContext, tile: PositionTile) -> None:
        sum_tile(ctx, tile)
        write_table(ctx, tile)

    return fill_table


def _build_scale_pass(strided: StridedBuilder) -> TileFunction:
    """Build the function that stores each position's scale, and its inverse in the table."""
    builder = strided.builder
    width = 2 * builder.lanes
    make_zero_maximum = intrinsic(lambda: make_constant("i32", 0, width))

    @intrinsic
    def accumulate_abs_max(
        ctx: KernelContext, coord: VectorCoord, column: Int64, maximum: Value
    ) -> Value:
        fragment = builder.make_fragment(ctx, coord, width)
        y = fragment.compute_output(strided.load_mean_rstd(ctx, column, width, coord.valid_lanes))
        return apply_op("max", maximum, fragment.compute_abs_bits(y))

    @intrinsic
    def store_scales(
        ctx: KernelContext, tile: PositionTile, k: Int64, valid_lanes: Int64 | None, maximum: Value
    ) -> None:
        kernel_args = builder.get_args(ctx)
        bits, inverses = compute_dynamic_scale(kernel_args, maximum)
        index = strided.get_group_index(ctx, tile, k)
        kernel_args.store_value("scale", index, bits.view("f32"), as_value(valid_lanes))
        inverses = inverses.to(builder.scalar_type)
        builder.store_coefficients(ctx, INVERSE_SCALE_ROWS, k - tile.k_start, [inverses], None)

    @device_function
    def scale_vector(
        ctx: KernelContext, tile: PositionTile, k: Int64, valid_lanes: Int64 | None
    ) -> None:
        maximum = make_zero_maximum()
        for j in range(tile.j_start, tile.j_end):
            coord = VectorCoord(tile.i, j, k, valid_lanes)
            maximum = accumulate_abs_max(ctx, coord, k - tile.k_start, maximum)
        store_scales(ctx, tile, k, valid_lanes, maximum)

    return build_position_loop(width, scale_vector)
