"""The backward kernel of group, instance and batch norm, in two passes over a work item.

The reduce phase sums dy and dy * (x - mean) for each channel of each chunk. The combine phase turns
those into partial weight gradients and the coefficients of dx. The apply phase stores dx, and the
finalize phase sums the partial weight gradients over the samples.

The apply phase also sums the gradients of per-channel pre-op operands. For those of operands that
vary by position, it saves the coefficients that the operand pass needs.
"""

from __future__ import annotations

from functools import partial

from primkey.primitives.codegen.coefficient_table import (
    DX_COEFFICIENT_ROWS,
    GRAD_COEFFICIENT_ROWS,
    MEAN_RSTD_ROWS,
    SCALE_SHIFT_ROWS,
)
from primkey.primitives.codegen.conversions import encode_value
from primkey.primitives.codegen.fragment import Fragment, FragmentGrads
from primkey.primitives.codegen.gradients import OperandGrads
from primkey.primitives.codegen.moments import (
    GradCoefficients,
    MeanRstd,
    ScaleShift,
    split_dx_coefficients,
)
from primkey.primitives.codegen.operand_terms import list_saved_indices
from primkey.primitives.codegen.values import Value, make_constant, reduce_lanes, store
from primkey.primitives.cpu.codegen.emitter import store_if
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_int,
    as_value,
    device_function,
    intrinsic,
)
from primkey.primitives.cpu.params import (
    CACHE_LINE_BYTES,
    PHASE_APPLY,
    PHASE_COMBINE,
    PHASE_FINALIZE,
    PHASE_PREPARE,
    PHASE_REDUCE,
)
from primkey.primitives.cpu.traits import can_cache_grad_in_dx, has_chunk_grad_rows, needs_reduction
from primkey.primitives.keys import BinaryAlg, Eltwise, EltwiseAlg
from primkey.primitives.lowering.arg_table import POST_OP_ARG_NAMES
from primkey.primitives.lowering.operand_grads import has_apply_pass_grads, split_reduced_grads

from .channel_sums import ChannelSums, build_channel_sums_task
from .context import KernelContext, KernelFunction, StoreLoop, TaskFunction
from .kernel_builder import KernelBuilder, TableColumn, store_table
from .lane_reduction import accumulate_f64, make_zeros
from .tasks import (
    build_apply_task,
    build_entry_point,
    build_finalize_task,
    build_prepare_task,
    build_tile_locator,
)
from .vector_loops import build_store_loop

ADDEND_GRAD = POST_OP_ARG_NAMES[0].operand_grad
WEIGHT_AND_BIAS_ROWS = (0, 1)  # of the partial weight gradients

type DxCoefficients = tuple[ScaleShift, GradCoefficients]


def build_kernel(builder: KernelBuilder) -> KernelFunction:
    tasks = {
        PHASE_PREPARE: build_prepare_task(builder),
        PHASE_APPLY: (
            _build_summing_apply_task(builder)
            if has_apply_pass_grads(builder.kernel)
            else build_apply_task(builder, _build_dx_loop(builder))
        ),
    }
    if needs_reduction(builder.kernel):
        tasks[PHASE_REDUCE] = _build_reduce_task(builder)
        tasks[PHASE_COMBINE] = _build_combine_task(builder)
    if builder.kernel.saves_coefficients:
        tasks[PHASE_APPLY] = _build_saving_task(builder, tasks[PHASE_APPLY])
    if builder.kernel.has_weight_grads:
        tasks[PHASE_FINALIZE] = build_finalize_task(builder)
    return build_entry_point(builder, tasks)


def _build_saving_task(builder: KernelBuilder, apply_tile: TaskFunction) -> TaskFunction:
    """Build the task that runs `apply_tile`, and saves the coefficients of the tile's channels."""
    lanes = builder.lanes
    locate_tile = build_tile_locator(builder)

    @intrinsic
    def save_coefficients(ctx: KernelContext, channel: Int64, valid_lanes: Int64) -> None:
        values = builder.load_coefficients(ctx, DX_COEFFICIENT_ROWS, channel, lanes, valid_lanes)
        channel_count = as_value(ctx.params.channel_count)
        indices = list_saved_indices(
            channel_count * ctx.sample, as_value(ctx.first_channel + channel), channel_count
        )
        for index, value in zip(indices, values, strict=True):
            builder.get_args(ctx).store_value(
                "dx_coefficients", index, value, as_value(valid_lanes)
            )

    @device_function
    def apply_and_save(ctx: KernelContext, task: Int64) -> None:
        apply_tile(ctx, task)
        tile = locate_tile(ctx, task)
        if not tile.chunk:
            for channel in range(tile.channel_start, tile.channel_end, lanes):
                save_coefficients(ctx, channel, tile.channel_end - channel)

    return apply_and_save


def _can_reuse_addend_grad(builder: KernelBuilder) -> bool:
    """Return whether the gradient of a leading add's operand is exactly that of the norm's output.

    The first pass then stores it, and the second reads it in place of dy and the addend.
    """
    kernel = builder.kernel
    if kernel.post_ops[:1] != (BinaryAlg.add,) or {*builder.outputs} != {"dx", ADDEND_GRAD}:
        return False
    if not needs_reduction(kernel):  # there is no first pass
        return False
    dtypes = {operand.role: operand.dtype for operand in kernel.operands}
    only_masks_dy = all(op == Eltwise(EltwiseAlg.relu) for op in kernel.post_ops[1:])
    dtype = dtypes[ADDEND_GRAD]
    return dtype is kernel.arithmetic or (only_masks_dy and dtype is dtypes["dy"])


def _cache_grad(
    builder: KernelBuilder, ctx: KernelContext, fragment: Fragment, grads: FragmentGrads
) -> None:
    """Store the gradient of the norm's output for the second pass, if an output can hold it."""
    grad = grads.affine_grad.broadcast_lanes(fragment.lanes)
    valid_lanes = fragment.coord.valid_lanes
    use_non_temporal = as_value(ctx.params.use_non_temporal)
    if can_cache_grad_in_dx(builder.kernel):
        store_if(use_non_temporal.equals(0), fragment.get_address("dx"), grad, valid_lanes)
    elif _can_reuse_addend_grad(builder):
        address = fragment.get_address(ADDEND_GRAD)
        bits = encode_value(grad, fragment.kernel_args.operands[ADDEND_GRAD].dtype)
        if valid_lanes is None and ADDEND_GRAD in builder.non_temporal_outputs:
            is_enabled = use_non_temporal.not_equals(0)
            is_non_temporal = is_enabled & (address & CACHE_LINE_BYTES - 1).equals(0)
            store_if(is_non_temporal, address, bits, None, "non_temporal")
            store_if(is_non_temporal.equals(0), address, bits, None)
        else:
            store(address, bits, valid_lanes)


def _build_reduce_task(builder: KernelBuilder) -> TaskFunction:
    grad_rows, _ = split_reduced_grads(builder.kernel)

    def load_scale_shift(
        ctx: KernelContext, channel: Int64, lanes: int, valid_lanes: Int64 | None
    ) -> ScaleShift:
        return ScaleShift(
            *builder.load_coefficients(ctx, SCALE_SHIFT_ROWS, channel, lanes, valid_lanes)
        )

    def accumulate_sums(
        ctx: KernelContext, fragment: Fragment, scale_shift: ScaleShift, sums: list[Value]
    ) -> list[Value]:
        grads = fragment.compute_grads(scale_shift)
        _cache_grad(builder, ctx, fragment, grads)
        return fragment.accumulate_weight_grads(sums, grads, grads.centered)

    def locate_sums(ctx: KernelContext, chunk: Int64, channel: Int64) -> TableColumn:
        index = chunk * ctx.params.fold_factor if builder.is_channels_last else chunk
        return builder.locate_partials(ctx, index, channel)

    reduction = ChannelSums(grad_rows, load_scale_shift, accumulate_sums, locate_sums)
    return build_channel_sums_task(builder, reduction)


def _locate_chunk_grads(
    builder: KernelBuilder, ctx: KernelContext, chunk: Int64, channel: Int64
) -> TableColumn:
    """Locate the partial weight gradients of `chunk`, if the kernel `has_chunk_grad_rows`."""
    row = ctx.sample * ctx.params.chunk_count + chunk
    return builder.locate_partial_grads(ctx, row, ctx.first_channel + channel)


def _build_combine_task(builder: KernelBuilder) -> TaskFunction:
    """Build the task that sums the chunks of each channel, then the channels of each group."""
    lanes = builder.lanes
    scalar_type = builder.scalar_type
    grad_rows, _ = split_reduced_grads(builder.kernel)
    has_chunk_rows = has_chunk_grad_rows(builder.kernel)
    make_zero_sums = intrinsic(lambda: make_zeros(2, "f64", lanes))

    def locate_partial_grads(ctx: KernelContext, channel: Int64) -> TableColumn:
        """Locate the sample's sums for weight and bias, which are in its first row."""
        row = ctx.sample * ctx.params.chunk_count if has_chunk_rows else ctx.sample
        return builder.locate_partial_grads(ctx, row, ctx.first_channel + channel)

    @intrinsic
    def accumulate_partial(
        ctx: KernelContext, index: Int64, channel: Int64, valid_lanes: Int64, sums: list[Value]
    ) -> list[Value]:
        partials = builder.locate_partials(ctx, index, channel)
        dy_centered_sum, dy_sum, *operand_sums = builder.load_table(
            partials, grad_rows, lanes, valid_lanes
        )
        if has_chunk_rows:
            chunk_grads = make_zeros(2, scalar_type, lanes) + operand_sums
            column = _locate_chunk_grads(builder, ctx, index, channel)
            store_table(column, grad_rows, chunk_grads, valid_lanes)
        return accumulate_f64(sums, (dy_centered_sum, dy_sum))

    @intrinsic
    def store_partial_grads(
        ctx: KernelContext, channel: Int64, valid_lanes: Int64, sums: list[Value]
    ) -> None:
        mean_rstd = MeanRstd(
            *builder.load_coefficients(ctx, MEAN_RSTD_ROWS, channel, lanes, valid_lanes)
        )
        dy_centered_sum, dy_sum = (total.to(scalar_type) for total in sums)
        grads = [mean_rstd.compute_dy_xhat_sum(dy_centered_sum, dy_sum), dy_sum]
        store_table(locate_partial_grads(ctx, channel), WEIGHT_AND_BIAS_ROWS, grads, valid_lanes)

    @intrinsic
    def accumulate_channels(
        ctx: KernelContext, channel: Int64, valid_lanes: Int64, sums: list[Value]
    ) -> list[Value]:
        column = locate_partial_grads(ctx, channel)
        grads = builder.load_table(column, WEIGHT_AND_BIAS_ROWS, lanes, valid_lanes)
        weight = builder.get_args(ctx).apply_weight(
            make_constant(scalar_type, 1),
            as_value(ctx.first_channel + channel),
            lanes,
            as_value(valid_lanes),
        )
        return accumulate_f64(sums, (weight * grad for grad in grads))

    def compute_coefficients(
        ctx: KernelContext, mean_rstd: list[Value], sums: list[Value]
    ) -> GradCoefficients:
        dy_xhat_sum, dy_sum = (total.to(scalar_type) for total in sums)
        count = as_value(ctx.params.reduction_size).to(scalar_type)
        coefficients = GradCoefficients.from_sums(MeanRstd(*mean_rstd), count, dy_sum, dy_xhat_sum)
        return GradCoefficients(*(value.broadcast_lanes(lanes) for value in coefficients))

    @intrinsic
    def compute_channel_coefficients(
        ctx: KernelContext, channel: Int64, valid_lanes: Int64, sums: list[Value]
    ) -> GradCoefficients:
        mean_rstd = builder.load_coefficients(ctx, MEAN_RSTD_ROWS, channel, lanes, valid_lanes)
        return compute_coefficients(ctx, mean_rstd, sums)

    @intrinsic
    def compute_group_coefficients(
        ctx: KernelContext, channel: Int64, sums: list[Value]
    ) -> GradCoefficients:
        mean_rstd = builder.load_coefficients(ctx, MEAN_RSTD_ROWS, channel)
        return compute_coefficients(ctx, mean_rstd, [reduce_lanes("add", total) for total in sums])

    @intrinsic
    def store_copy(
        ctx: KernelContext, column: Int64, valid_lanes: Int64, coefficients: GradCoefficients
    ) -> None:
        builder.store_coefficients(ctx, GRAD_COEFFICIENT_ROWS, column, coefficients, valid_lanes)

    @device_function
    def store_coefficients(
        ctx: KernelContext, channel: Int64, valid_lanes: Int64, coefficients: GradCoefficients
    ) -> None:
        for copy_index in range(ctx.params.fold_factor):
            column = channel + copy_index * ctx.params.work_item_channels
            store_copy(ctx, column, valid_lanes, coefficients)

    @device_function
    def combine_channels(ctx: KernelContext, task: Int64) -> None:
        params = ctx.params
        start = task * params.combine_task_channels
        end = min(
            start + params.combine_task_channels,
            params.work_item_channels,
            params.channel_count - ctx.first_channel,
        )
        for channel in range(start, end, lanes):
            sums = make_zero_sums()
            for index in range(params.chunk_count * params.fold_factor):
                sums = accumulate_partial(ctx, index, channel, end - channel, sums)
            store_partial_grads(ctx, channel, end - channel, sums)
            if params.channels_per_group == 1:
                weighted = accumulate_channels(ctx, channel, end - channel, make_zero_sums())
                coefficients = compute_channel_coefficients(ctx, channel, end - channel, weighted)
                store_coefficients(ctx, channel, end - channel, coefficients)
        while params.channels_per_group > 1 and start < end:
            group_end = start + params.channels_per_group
            group_sums = make_zero_sums()
            for channel in range(start, group_end, lanes):
                group_sums = accumulate_channels(ctx, channel, group_end - channel, group_sums)
            group_coefficients = compute_group_coefficients(ctx, start, group_sums)
            for channel in range(start, group_end, lanes):
                store_coefficients(ctx, channel, group_end - channel, group_coefficients)
            start = group_end

    return combine_channels


def _load_dx_coefficients(
    builder: KernelBuilder,
    ctx: KernelContext,
    channel: Int64,
    lanes: int = 1,
    valid_lanes: Int64 | None = None,
) -> DxCoefficients:
    values = builder.load_coefficients(ctx, DX_COEFFICIENT_ROWS, channel, lanes, valid_lanes)
    return split_dx_coefficients(values)


def _store_input_grads(
    fragment: Fragment, coefficients: DxCoefficients, cached_grad_arg: str | None
) -> OperandGrads:
    """Store the fragment's gradients. `cached_grad_arg` is the output that `_cache_grad` wrote."""
    scale_shift, grad_coefficients = coefficients
    cached_grads = None
    if cached_grad_arg:
        centered = fragment.compute_centered(scale_shift.mean_hi)
        cached_grads = FragmentGrads(centered, fragment.load_value(cached_grad_arg), {})
    return fragment.store_input_grads(scale_shift, grad_coefficients, cached_grads)


def _build_summing_apply_task(builder: KernelBuilder) -> TaskFunction:
    """Build the apply task that also sums the gradients of pre-op operands, in a fixed order.

    It uses no non-temporal stores, whose vectors would start where the output is aligned.
    """
    _, apply_rows = split_reduced_grads(builder.kernel)
    cached_grad_arg = ADDEND_GRAD if _can_reuse_addend_grad(builder) else None
    if can_cache_grad_in_dx(builder.kernel):
        cached_grad_arg = "dx"

    def accumulate_sums(
        ctx: KernelContext, fragment: Fragment, coefficients: DxCoefficients, sums: list[Value]
    ) -> list[Value]:
        operand_grads = _store_input_grads(fragment, coefficients, cached_grad_arg)
        return fragment.accumulate_apply_grads(sums, operand_grads)

    load_coefficients = partial(_load_dx_coefficients, builder)
    locate_sums = partial(_locate_chunk_grads, builder)
    reduction = ChannelSums(apply_rows, load_coefficients, accumulate_sums, locate_sums)
    return build_channel_sums_task(builder, reduction)


def _build_dx_loop(builder: KernelBuilder) -> StoreLoop[None]:
    """Build the loop that stores dx and the full-size gradients of operands."""
    load_channels = partial(_load_dx_coefficients, builder)

    def load_coefficients(ctx: KernelContext, batch: None, j: Int64) -> DxCoefficients | None:
        # Channels-last coefficients vary along the segment, so each fragment loads its own.
        return None if builder.is_channels_last else load_channels(ctx, j - ctx.first_channel)

    def build_loop(cached_grad_arg: str | None, allow_non_temporal: bool) -> StoreLoop[None]:
        def store_grads(
            ctx: KernelContext, fragment: Fragment, coefficients: DxCoefficients | None
        ) -> None:
            coord = fragment.coord
            coefficients = coefficients or load_channels(
                ctx, as_int(coord.k) - ctx.first_channel, fragment.lanes, as_int(coord.valid_lanes)
            )
            _store_input_grads(fragment, coefficients, cached_grad_arg)

        return build_store_loop(builder, load_coefficients, store_grads, 0, allow_non_temporal)

    reused_arg = ADDEND_GRAD if _can_reuse_addend_grad(builder) else None
    store_segments = build_loop(reused_arg, allow_non_temporal=True)
    if not can_cache_grad_in_dx(builder.kernel):
        return store_segments
    store_from_cached_grad = build_loop("dx", allow_non_temporal=False)

    @device_function
    def dispatch_segments(
        ctx: KernelContext, batch: None, i: Int64, j: Int64, j_end: Int64, k: Int64, k_end: Int64
    ) -> None:
        if ctx.params.use_non_temporal:
            store_segments(ctx, batch, i, j, j_end, k, k_end)
        else:
            store_from_cached_grad(ctx, batch, i, j, j_end, k, k_end)

    return dispatch_segments
