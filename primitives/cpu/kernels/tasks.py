"""The tasks that several kernel families share, and the entry point that dispatches on phase."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from primkey.primitives.codegen.coefficient_table import MEAN_RSTD_ROWS, SCALE_SHIFT_ROWS
from primkey.primitives.codegen.kernel_args import count_arg_slots
from primkey.primitives.codegen.moments import MeanRstd, MeanVariance
from primkey.primitives.codegen.values import Value, load, make_constant
from primkey.primitives.cpu.codegen.emitter import prefetch_line
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_value,
    device_function,
    intrinsic,
    make_array_loader,
    make_struct_loader,
)
from primkey.primitives.cpu.params import (
    CACHE_LINE_BYTES,
    FINALIZE_TILE_COLUMNS,
    PHASE_APPLY,
    PHASE_COMBINE,
    PHASE_FINALIZE,
    PHASE_PREPARE,
    PHASE_REDUCE,
    KernelParams,
)
from primkey.primitives.cpu.traits import can_pipeline_rows

from .context import KernelContext, KernelFunction, StoreLoop, TaskFunction, Tile
from .kernel_builder import KernelBuilder
from .lane_reduction import AccumulatorBuffer


def build_entry_point(builder: KernelBuilder, tasks: Mapping[int, TaskFunction]) -> KernelFunction:
    """Build the kernel from its `tasks`, which are keyed by phase."""
    slot_count = count_arg_slots(builder.kernel)
    can_pipeline = can_pipeline_rows(builder.kernel)
    load_arg_slots = make_array_loader(slot_count)
    load_params = make_struct_loader(KernelParams)

    @intrinsic
    def skip_task(ctx: KernelContext, task: Int64) -> None:
        pass

    run_prepare = tasks.get(PHASE_PREPARE, skip_task)
    run_reduce = tasks.get(PHASE_REDUCE, skip_task)
    run_combine = tasks.get(PHASE_COMBINE, skip_task)
    run_apply = tasks.get(PHASE_APPLY, skip_task)
    run_finalize = tasks.get(PHASE_FINALIZE, skip_task)

    def run_tasks(
        arguments: Int64,
        phase: Int64,
        work_item: Int64,
        task_start: Int64,
        task_end: Int64,
        scratch: Int64,
        workspace: Int64,
    ) -> Int64:
        params = load_params(arguments + 8 * slot_count)
        per_sample = params.work_items_per_sample
        sample = work_item // per_sample if work_item >= per_sample else 0
        first_channel = (work_item - sample * per_sample) * params.work_item_channels
        ctx = KernelContext(
            load_arg_slots(arguments), params, scratch, workspace, sample, first_channel, work_item
        )
        if phase == PHASE_PREPARE:
            for task in range(task_start, task_end):
                run_prepare(ctx, task)
        elif PHASE_REDUCE <= phase <= PHASE_COMBINE:
            for task in range(task_start, task_end):
                combine_task, should_combine = task, phase == PHASE_COMBINE
                if phase == PHASE_REDUCE:
                    run_reduce(ctx, task)
                    if can_pipeline and params.store_lag:
                        combine_task, chunk = divmod(task, params.chunk_count)
                        should_combine = chunk == params.chunk_count - 1
                if should_combine:
                    run_combine(ctx, combine_task)
        elif phase == PHASE_APPLY:
            for task in range(task_start, task_end):
                run_apply(ctx, task)
        else:
            for task in range(task_start, task_end):
                run_finalize(ctx, task)
        return 0

    return run_tasks


def build_sample_loop(process_sample: TaskFunction) -> TaskFunction:
    """Build the task of a layer norm's work item that has `tile_batch` samples.

    It calls `process_sample(ctx, index)` with the context of each, and its index in the work item.
    """

    @device_function
    def process_samples(ctx: KernelContext, task: Int64) -> None:
        slots, params, scratch, workspace, batch_tile, first_channel, work_item = ctx
        start = batch_tile * params.tile_batch
        for sample in range(start, min(start + params.tile_batch, params.batch_size)):
            sample_ctx = KernelContext(
                slots, params, scratch, workspace, sample, first_channel, work_item
            )
            process_sample(sample_ctx, sample - start)

    return process_samples


def build_tile_locator(builder: KernelBuilder) -> Callable[[KernelContext, Int64], Tile]:
    """Build the function from a task's index to its tile. Tasks are numbered in memory order."""
    is_channels_last = builder.is_channels_last

    @device_function
    def locate_tile(ctx: KernelContext, task: Int64) -> Tile:
        params = ctx.params
        channel_tile = chunk = batch_tile = 0
        if task and is_channels_last:
            chunk, channel_tile = divmod(task, params.channel_tile_count)
        elif task:
            channel_tile, chunk = divmod(task, params.chunk_count)
        if chunk >= params.spatial_tile_count:
            batch_tile = chunk // params.spatial_tile_count
        channel_start = channel_tile * params.tile_channels
        sample_start = ctx.sample + batch_tile * params.tile_batch
        spatial_start = (chunk - batch_tile * params.spatial_tile_count) * params.tile_spatial
        channel_end = min(
            channel_start + params.tile_channels,
            params.work_item_channels,
            params.channel_count - ctx.first_channel,
        )
        return Tile(
            chunk,
            channel_start,
            channel_end,
            sample_start,
            min(sample_start + params.tile_batch, params.batch_size),
            spatial_start,
            min(spatial_start + params.tile_spatial, params.spatial_size),
        )

    return locate_tile


def build_batch_task(
    builder: KernelBuilder,
    buffer: AccumulatorBuffer,
    process_batch: Callable[[KernelContext, Tile, Value, Int64, Int64], None],
) -> TaskFunction:
    """Build a task that calls `process_batch(ctx, tile, accumulators, j, j_end)` on a tile.

    The tile is channels-first, and each call takes as many segments as `buffer` holds.
    """
    lanes = buffer.lanes
    locate_tile = build_tile_locator(builder)
    allocate_accumulators = buffer.allocate

    @device_function
    def process_tile(ctx: KernelContext, task: Int64) -> None:
        tile = locate_tile(ctx, task)
        accumulators = allocate_accumulators()
        j_end = ctx.first_channel + tile.channel_end
        for j in range(ctx.first_channel + tile.channel_start, j_end, lanes):
            process_batch(ctx, tile, accumulators, j, min(j + lanes, j_end))

    return process_tile


def _build_table_writer(
    builder: KernelBuilder,
) -> Callable[[KernelContext, MeanRstd, Int64, Int64], None]:
    """Build the function that stores the coefficients of one vector of channels."""
    lanes = builder.lanes

    @intrinsic
    def store_copy(
        ctx: KernelContext, mean_rstd: MeanRstd, channel: Int64, column: Int64, valid_lanes: Int64
    ) -> None:
        if builder.is_layer_norm or builder.kernel.backward:
            values = [value.broadcast_lanes(lanes) for value in mean_rstd]
            builder.store_coefficients(ctx, MEAN_RSTD_ROWS, column, values, valid_lanes)
        if not builder.is_layer_norm:
            scale_shift = builder.get_args(ctx).compute_scale_shift(
                mean_rstd, as_value(ctx.first_channel + channel), lanes, as_value(valid_lanes)
            )
            builder.store_coefficients(ctx, SCALE_SHIFT_ROWS, column, scale_shift, valid_lanes)

    @device_function
    def store_coefficients(
        ctx: KernelContext, mean_rstd: MeanRstd, channel: Int64, valid_lanes: Int64
    ) -> None:
        for copy_index in range(ctx.params.fold_factor):
            column = channel + copy_index * ctx.params.work_item_channels
            store_copy(ctx, mean_rstd, channel, column, valid_lanes)

    return store_coefficients


def build_coefficient_task(
    builder: KernelBuilder,
    get_channel_statistics: Callable[[KernelContext, Int64, Int64, Int64], MeanVariance],
    get_group_statistics: Callable[[KernelContext, Int64, Int64], MeanVariance],
) -> TaskFunction:
    """Build a task that saves statistics, updates running ones, and fills the coefficient table.

    `get_channel_statistics(ctx, group, channel, valid_lanes)` returns those of a vector of groups
    of one channel each. `get_group_statistics(ctx, group, channel)` returns those of a larger one.
    """
    lanes = builder.lanes
    has_groups = not builder.is_layer_norm
    store_coefficients = _build_table_writer(builder)

    @intrinsic
    def should_save_statistics(ctx: KernelContext) -> Value:
        return builder.get_args(ctx).should_store_statistics()

    @intrinsic
    def save_statistics(
        ctx: KernelContext, group: Int64, statistics: MeanVariance, valid_lanes: Int64 | None
    ) -> None:
        builder.get_args(ctx).store_statistics(as_value(group), statistics, as_value(valid_lanes))

    @intrinsic
    def finalize_statistics(
        ctx: KernelContext, group: Int64, statistics: MeanVariance, valid_lanes: Int64 | None
    ) -> MeanRstd:
        kernel_args = builder.get_args(ctx)
        kernel_args.update_running_statistics(
            as_value(group), statistics, as_value(ctx.params.reduction_size), as_value(valid_lanes)
        )
        return kernel_args.compute_mean_rstd(statistics)

    @device_function
    def compute_coefficients(ctx: KernelContext, task: Int64) -> None:
        params = ctx.params
        start = task * params.combine_task_channels
        end = min(
            start + params.combine_task_channels,
            params.work_item_channels,
            params.channel_count - ctx.first_channel,
        )
        group = ctx.sample * params.channel_count + ctx.first_channel + start
        if has_groups and params.channels_per_group > 1:
            group //= params.channels_per_group
            while start < end:
                group_statistics = get_group_statistics(ctx, group, start)
                if should_save_statistics(ctx):
                    save_statistics(ctx, group, group_statistics, None)
                group_mean_rstd = finalize_statistics(ctx, group, group_statistics, None)
                for channel in range(start, start + params.channels_per_group, lanes):
                    remaining = start + params.channels_per_group - channel
                    store_coefficients(ctx, group_mean_rstd, channel, remaining)
                start += params.channels_per_group
                group += 1
        else:
            for channel in range(start, end, lanes):
                statistics = get_channel_statistics(ctx, group, channel, end - channel)
                if should_save_statistics(ctx):
                    save_statistics(ctx, group, statistics, end - channel)
                mean_rstd = finalize_statistics(ctx, group, statistics, end - channel)
                store_coefficients(ctx, mean_rstd, channel, end - channel)
                group += lanes

    return compute_coefficients


def build_prepare_task(builder: KernelBuilder) -> TaskFunction:
    """Build the task that fills the coefficient table from statistics that the caller gave."""

    @intrinsic
    def load_channel_statistics(
        ctx: KernelContext, group: Int64, channel: Int64, valid_lanes: Int64
    ) -> MeanVariance:
        kernel_args = builder.get_args(ctx)
        return kernel_args.load_statistics(as_value(group), builder.lanes, as_value(valid_lanes))

    @intrinsic
    def load_group_statistics(ctx: KernelContext, group: Int64, channel: Int64) -> MeanVariance:
        return builder.get_args(ctx).load_statistics(as_value(group), 1, None)

    return build_coefficient_task(builder, load_channel_statistics, load_group_statistics)


def build_apply_task(builder: KernelBuilder, store_segments: StoreLoop[None]) -> TaskFunction:
    """Build the task that calls `store_segments` on a tile, a few segments at a time."""
    locate_tile = build_tile_locator(builder)
    is_channels_last = builder.is_channels_last
    lanes = builder.lanes
    can_pipeline = can_pipeline_rows(builder.kernel)

    @device_function
    def apply_tile(ctx: KernelContext, task: Int64) -> None:
        tile = locate_tile(ctx, task)
        fold_factor = ctx.params.fold_factor
        channel_start = ctx.first_channel + tile.channel_start
        channel_end = ctx.first_channel + tile.channel_end
        if can_pipeline and ctx.params.store_lag:  # the reduce phase stored the other rows
            channel_end = ctx.first_channel + ctx.params.work_item_channels
            channel_end = min(channel_end, ctx.params.channel_count)
            channel_start = max(ctx.first_channel, channel_end - ctx.params.store_lag)
        j_start, j_end, k_start, k_end = (
            (tile.spatial_start, tile.spatial_end, channel_start, channel_end * fold_factor)
            if is_channels_last
            else (channel_start, channel_end, tile.spatial_start, tile.spatial_end)
        )
        for i in range(tile.sample_start, tile.sample_end):
            for j in range(j_start, j_end, lanes):
                store_segments(ctx, None, i, j, min(j + lanes, j_end), k_start, k_end)

    return apply_tile


def build_finalize_task(builder: KernelBuilder) -> TaskFunction:
    """Build the task that sums partial weight gradients in f64, for one tile of columns."""
    width = 4 * builder.lanes
    width_bytes = width * builder.scalar_bytes
    is_layer_norm = builder.is_layer_norm

    @intrinsic
    def make_zero_sum() -> Value:
        return make_constant("f64", 0, width)

    @intrinsic
    def is_per_sample_grad(ctx: KernelContext, grad_index: Int64) -> Value:
        return builder.get_args(ctx).is_per_sample_grad(as_value(grad_index))

    @intrinsic
    def accumulate_row(
        ctx: KernelContext, row: Int64, column: Int64, valid_lanes: Int64, total: Value
    ) -> Value:
        address = builder.locate_partial_grads(ctx, row, column).address
        for offset in range(0, width_bytes, CACHE_LINE_BYTES):
            prefetch_line(address + (2 * width_bytes + offset))
        return total + load(address, builder.scalar_type, width, as_value(valid_lanes)).to("f64")

    @intrinsic
    def store_grad(
        ctx: KernelContext, grad_index: Int64, index: Int64, total: Value, valid_lanes: Int64
    ) -> None:
        builder.get_args(ctx).store_reduced_grad(
            as_value(grad_index), as_value(index), total, as_value(valid_lanes)
        )

    @device_function
    def sum_partial_grads(ctx: KernelContext, task: Int64) -> None:
        params = ctx.params
        length = params.spatial_size if is_layer_norm else params.channel_count
        tile_count = (length + FINALIZE_TILE_COLUMNS - 1) // FINALIZE_TILE_COLUMNS
        vector_index, tile_index = divmod(task, tile_count)
        grad_index, sample = divmod(vector_index, params.grad_vector_count)
        row_count = (
            params.partial_grad_rows_per_sample
            if is_per_sample_grad(ctx, grad_index)
            else params.partial_grad_rows
        )
        if sample * row_count < params.partial_grad_rows:
            first_row = grad_index * params.partial_grad_rows + sample * row_count
            column_start = tile_index * FINALIZE_TILE_COLUMNS
            column_end = min((tile_index + 1) * FINALIZE_TILE_COLUMNS, length)
            for column in range(column_start, column_end, width):
                total = make_zero_sum()
                for row in range(first_row, first_row + row_count):
                    total = accumulate_row(ctx, row, column, length - column, total)
                store_grad(ctx, grad_index, sample * length + column, total, length - column)

    return sum_partial_grads
