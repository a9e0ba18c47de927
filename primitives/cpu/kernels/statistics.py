"""The reduce and combine phases of the forward kernel: mean and variance from shifted sums.

The reduce phase stores the `Moments` of each channel of each chunk, in the compute type. The
combine phase merges them in f64: first the chunks of a channel, then the channels of a group.
"""

from __future__ import annotations

from primkey.primitives.codegen.coefficient_table import add_to_rows, load_rows
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.moments import CountAndSum, MeanVariance, Moments, ShiftedSums
from primkey.primitives.codegen.values import Value, load, make_constant, reduce_lanes, store
from primkey.primitives.cpu.codegen.emitter import allocate_stack, to_bitmask
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_int,
    as_value,
    device_function,
    intrinsic,
)
from primkey.primitives.cpu.params import LONG_LOOP_VECTORS, REGISTER_BLOCK_ROWS

from .context import KernelContext, RowBlock, SegmentBatch, TaskFunction, Tile, VectorCoord
from .input_cache import store_cached_input
from .kernel_builder import KernelBuilder, TableColumn, make_column, store_table
from .lane_reduction import AccumulatorBuffer
from .row_pipeline import LaggedRow, load_lagged_row, store_lagged_output
from .tasks import build_batch_task, build_coefficient_task, build_tile_locator
from .vector_loops import build_column_loop, build_reduce_loop

# A table of `Moments` has one row per field.
MOMENT_ROWS = range(len(Moments._fields))
_, SHIFT_ROW, *SUM_ROWS = MOMENT_ROWS
FIRST_RECENTER_ROW = 2 * REGISTER_BLOCK_ROWS
MAX_ATTEMPTS = 4

type _SegmentConstants = tuple[Value, LaggedRow]  # the first is the shift


def build_channels_first_reduce_task(builder: KernelBuilder) -> TaskFunction:
    """Build the task that sums each channel of a tile with a shift of zero.

    If the sums are ill conditioned, it sums the channel again with a shift near its mean.
    """
    scalar_type = builder.scalar_type
    lanes = builder.lanes
    is_centered = builder.kernel.centered
    long_width = LONG_LOOP_VECTORS * lanes
    buffer = AccumulatorBuffer("add", scalar_type, lanes, 2 if is_centered else 1)

    @intrinsic
    def allocate_zero_shifts() -> Value:
        shifts = allocate_stack(lanes * builder.scalar_bytes)
        store(shifts, make_constant(scalar_type, 0, lanes))
        return shifts

    def load_constants(ctx: KernelContext, batch: SegmentBatch, j: Int64) -> _SegmentConstants:
        assert batch.scalars is not None
        shift = load(batch.scalars + (j - batch.first_j) * builder.scalar_bytes, scalar_type)
        return shift, load_lagged_row(builder, ctx, j, batch.store_lag)

    def accumulate_sums(
        ctx: KernelContext, fragment: Fragment, constants: _SegmentConstants, sums: list[Value]
    ) -> list[Value]:
        shift, lagged_row = constants
        deviation = fragment.mask_tail(fragment.compute_centered(shift))
        store_cached_input(ctx, fragment)
        updated = ShiftedSums(sums[0], sums[-1]).accumulate_value(deviation, is_centered)
        builder.prefetch_inputs(fragment, ctx.params.reduce_prefetch_distance)
        store_lagged_output(builder, ctx, fragment, lagged_row)
        return list(updated) if is_centered else [updated.sum_of_squares]

    @intrinsic
    def finalize_moments(
        element_count: Int64, shifts: Value, accumulators: Value, segment_count: Int64
    ) -> Moments:
        zero_sum = [] if is_centered else [make_constant(scalar_type, 0, lanes)]
        sums = buffer.reduce_segments(accumulators, segment_count)
        counts = as_value(element_count).to(scalar_type).broadcast_lanes(lanes)
        return Moments(counts, load(shifts, scalar_type, lanes), *zero_sum, *sums)

    @intrinsic
    def find_ill_conditioned(moments: Moments) -> Int64:
        return as_int(to_bitmask(moments.is_well_conditioned()) ^ -1)

    @intrinsic
    def update_shift(
        ctx: KernelContext, coord: VectorCoord, chunk: Int64, shifts: Value, segment: Int64
    ) -> None:
        partials = builder.locate_partials(ctx, chunk, coord.j - ctx.first_channel)
        moments = Moments(*builder.load_table(partials, MOMENT_ROWS, 1, None))
        first_value = builder.make_fragment(ctx, coord, 1).compute_centered()
        store(shifts + segment * builder.scalar_bytes, moments.compute_better_shift(first_value))

    @intrinsic
    def store_moments(
        ctx: KernelContext, chunk: Int64, channel: Int64, moments: Moments, valid_lanes: Int64
    ) -> None:
        store_table(builder.locate_partials(ctx, chunk, channel), MOMENT_ROWS, moments, valid_lanes)

    reduce_segments = build_reduce_loop(
        builder, buffer, load_constants, accumulate_sums, builder.statistics_width, long_width
    )

    @device_function
    def reduce_batch(
        ctx: KernelContext, tile: Tile, accumulators: Value, j: Int64, j_end: Int64
    ) -> None:
        chunk, _, _, i, i_end, k, k_end = tile
        segment_count = j_end - j
        shifts = allocate_zero_shifts()
        start, end = 0, segment_count  # the segments that remain to be summed
        attempt = 1
        while start < end:
            # In place, storing a row a second time would normalize its outputs.
            should_store = attempt == 1 and j > ctx.first_channel
            batch = SegmentBatch(j, accumulators, shifts, ctx.params.store_lag * should_store)
            reduce_segments(ctx, batch, i, i_end, j + start, j + end, k, k_end)
            element_count = (i_end - i) * (k_end - k)
            moments = finalize_moments(element_count, shifts, accumulators, segment_count)
            store_moments(ctx, chunk, j - ctx.first_channel, moments, segment_count)
            # A well-conditioned segment between two others is summed again, to the same bits.
            retry_mask = (
                find_ill_conditioned(moments) & (1 << segment_count) - 1 if is_centered else 0
            )
            start, end = segment_count, 0
            segment = 0
            while retry_mask >> segment and attempt < MAX_ATTEMPTS:
                if retry_mask >> segment & 1:
                    update_shift(ctx, VectorCoord(i, j + segment, k, None), chunk, shifts, segment)
                    start, end = min(start, segment), segment + 1
                segment += 1
            attempt += 1

    return build_batch_task(builder, buffer, reduce_batch)


def build_channels_last_reduce_task(builder: KernelBuilder) -> TaskFunction:
    """Build the task that sums blocks of rows, with a few vectors of channels in registers.

    One of n values can be sqrt(n) standard deviations from their mean, so only the first rows are
    shifted by the first value. The mean of half the values is within one standard deviation, so
    the shift moves to the running mean each time that the row count doubles.
    """
    scalar_type = builder.scalar_type
    lanes = builder.lanes
    width = builder.statistics_width
    locate_tile = build_tile_locator(builder)
    locate_partials = builder.locate_chunk_partials

    @intrinsic
    def initialize_moments(
        ctx: KernelContext, chunk: Int64, coord: VectorCoord, row_count: Int64
    ) -> None:
        shift = builder.make_fragment(ctx, coord, lanes).compute_centered().broadcast_lanes(lanes)
        counts = as_value(row_count).to(scalar_type).broadcast_lanes(lanes)
        moments = Moments(counts, shift, *ShiftedSums.make_zero(scalar_type, lanes))
        store_table(locate_partials(ctx, chunk, coord.k), MOMENT_ROWS, moments, coord.valid_lanes)

    @intrinsic
    def recenter_moments(
        ctx: KernelContext, chunk: Int64, k: Int64, valid_lanes: Int64, row_count: Int64
    ) -> None:
        partials = locate_partials(ctx, chunk, k)
        _, *shift_and_sums = builder.load_table(partials, MOMENT_ROWS, lanes, valid_lanes)
        moments = Moments(as_value(row_count).to(scalar_type), *shift_and_sums)
        _, *shift_and_sums = moments.accumulate_and_recenter(
            make_constant(scalar_type, 0), ShiftedSums.make_zero(scalar_type, 1)
        )
        store_table(partials, [SHIFT_ROW, *SUM_ROWS], shift_and_sums, valid_lanes)

    @intrinsic
    def start_block(
        ctx: KernelContext, chunk: Int64, k: Int64, valid_lanes: Int64 | None
    ) -> tuple[Value, ShiftedSums]:
        partials = locate_partials(ctx, chunk, k)
        (shift,) = builder.load_table(partials, [SHIFT_ROW], width, valid_lanes)
        return shift, ShiftedSums.make_zero(scalar_type, width)

    @intrinsic
    def accumulate_row(
        ctx: KernelContext, coord: VectorCoord, block: RowBlock, shift: Value, sums: ShiftedSums
    ) -> ShiftedSums:
        fragment = builder.make_fragment(ctx, coord, width)
        deviation = fragment.compute_centered(shift)
        builder.prefetch_next_block(ctx, fragment, block)
        return sums.accumulate_value(deviation)

    @intrinsic
    def flush_sums(
        ctx: KernelContext, chunk: Int64, k: Int64, valid_lanes: Int64 | None, sums: ShiftedSums
    ) -> None:
        add_to_rows(*locate_partials(ctx, chunk, k), SUM_ROWS, sums, as_value(valid_lanes))

    @device_function
    def reduce_columns(
        ctx: KernelContext, block: RowBlock, k: Int64, valid_lanes: Int64 | None
    ) -> None:
        shift, sums = start_block(ctx, block.chunk, k, valid_lanes)
        j = block.j_start
        while j < block.j_end:
            sums = accumulate_row(ctx, VectorCoord(block.i, j, k, valid_lanes), block, shift, sums)
            j += 1
        flush_sums(ctx, block.chunk, k, valid_lanes, sums)

    reduce_block = build_column_loop(width, reduce_columns)

    @device_function
    def reduce_tile(ctx: KernelContext, task: Int64) -> None:
        chunk, channel_start, channel_end, i, _, j_start, j_end = locate_tile(ctx, task)
        k_start = ctx.first_channel + channel_start
        k_end = (ctx.first_channel + channel_end) * ctx.params.fold_factor
        for k in range(k_start, k_end, lanes):
            initialize_moments(ctx, chunk, VectorCoord(i, j_start, k, k_end - k), j_end - j_start)
        recenter_j = j_start + FIRST_RECENTER_ROW
        j = j_start
        while j < j_end:
            if j == recenter_j:
                recenter_j += j - j_start
                for k in range(k_start, k_end, lanes):
                    recenter_moments(ctx, chunk, k, k_end - k, j - j_start)
            block_end = min(j + REGISTER_BLOCK_ROWS, j_end)
            reduce_block(ctx, RowBlock(chunk, i, j, block_end), k_start, k_end)
            j = block_end

    return reduce_tile


def build_combine_task(builder: KernelBuilder) -> TaskFunction:
    """Build the task that merges moments in two passes: for their mean, then about that mean."""
    lanes = builder.lanes
    make_zero_total = intrinsic(lambda: CountAndSum.make_zero("f64", lanes))
    accumulate_total = intrinsic(CountAndSum.accumulate_moments)
    make_centered_moments = intrinsic(CountAndSum.make_centered_moments)
    combine_moments = intrinsic(Moments.combine_moments)

    @intrinsic
    def get_shift(moments: Moments) -> Value:
        return moments.shift

    @intrinsic
    def load_partial(
        ctx: KernelContext, partial: Int64, channel: Int64, valid_lanes: Int64
    ) -> Moments:
        column = builder.locate_partials(ctx, partial, channel)
        fields = builder.load_table(column, MOMENT_ROWS, lanes, valid_lanes)
        return Moments(*(field.to("f64") for field in fields))

    @device_function
    def combine_chunks(ctx: KernelContext, channel: Int64, valid_lanes: Int64) -> Moments:
        partial_count = ctx.params.chunk_count * ctx.params.fold_factor
        moments = load_partial(ctx, 0, channel, valid_lanes)
        if partial_count > 1:
            shift = get_shift(moments)
            total = make_zero_total()
            for partial in range(partial_count):
                total = accumulate_total(
                    total, load_partial(ctx, partial, channel, valid_lanes), shift
                )
            moments = make_centered_moments(total, shift)
            for partial in range(partial_count):
                moments = combine_moments(moments, load_partial(ctx, partial, channel, valid_lanes))
        return moments

    def locate_combined(ctx: KernelContext, channel: Int64) -> TableColumn:
        address = ctx.scratch + ctx.params.combined_sums_offset + channel * 8
        return make_column(address, ctx.params.work_item_channels * 8)

    @intrinsic
    def store_combined(
        ctx: KernelContext, channel: Int64, moments: Moments, valid_lanes: Int64
    ) -> None:
        store_table(locate_combined(ctx, channel), MOMENT_ROWS, moments, valid_lanes)

    @intrinsic
    def load_combined(ctx: KernelContext, channel: Int64, valid_lanes: Int64) -> Moments:
        column = locate_combined(ctx, channel)
        return Moments(*load_rows(*column, MOMENT_ROWS, "f64", lanes, as_value(valid_lanes)))

    @intrinsic
    def load_combined_shift(ctx: KernelContext, channel: Int64) -> Value:
        (shift,) = load_rows(*locate_combined(ctx, channel), [SHIFT_ROW], "f64", 1, None)
        return shift

    @intrinsic
    def make_group_moments(total: CountAndSum, shift: Value) -> Moments:
        group_total = CountAndSum(*(reduce_lanes("add", field) for field in total))
        count, mean, _, _ = group_total.make_centered_moments(shift)
        return Moments(count, mean, *ShiftedSums.make_zero("f64", lanes))

    @intrinsic
    def finalize_channels(moments: Moments) -> MeanVariance:
        return moments.compute_mean_variance(builder.scalar_type)

    @intrinsic
    def finalize_group(moments: Moments) -> MeanVariance:
        reduced = moments._replace(
            sum=reduce_lanes("add", moments.sum),
            sum_of_squares=reduce_lanes("add", moments.sum_of_squares),
        )
        return reduced.compute_mean_variance(builder.scalar_type)

    @device_function
    def compute_channel_statistics(
        ctx: KernelContext, group: Int64, channel: Int64, valid_lanes: Int64
    ) -> MeanVariance:
        return finalize_channels(combine_chunks(ctx, channel, valid_lanes))

    @device_function
    def compute_group_statistics(ctx: KernelContext, group: Int64, start: Int64) -> MeanVariance:
        end = start + ctx.params.channels_per_group
        shift = load_combined_shift(ctx, start)
        total = make_zero_total()
        for channel in range(start, end, lanes):
            total = accumulate_total(total, load_combined(ctx, channel, end - channel), shift)
        moments = make_group_moments(total, shift)
        for channel in range(start, end, lanes):
            moments = combine_moments(moments, load_combined(ctx, channel, end - channel))
        return finalize_group(moments)

    compute_coefficients = build_coefficient_task(
        builder, compute_channel_statistics, compute_group_statistics
    )
    if builder.is_layer_norm:
        return compute_coefficients

    @device_function
    def combine_channels(ctx: KernelContext, task: Int64) -> None:
        params = ctx.params
        if params.channels_per_group > 1:
            end = min(
                (task + 1) * params.combine_task_channels,
                params.work_item_channels,
                params.channel_count - ctx.first_channel,
            )
            for channel in range(task * params.combine_task_channels, end, lanes):
                moments = combine_chunks(ctx, channel, end - channel)
                store_combined(ctx, channel, moments, end - channel)
        compute_coefficients(ctx, task)

    return combine_channels
