"""The channel norm kernel: group, instance and batch norm, channels-first or channels-last.

A reduction group is the set of elements that share one mean and variance, and a block group is the
set of thread blocks that share the same reduction groups. Each block takes a tile of samples,
channels and spatial positions (`tiles`), and runs these steps:

1. Reduce pass: each thread sums its vectors, which a cp.async multistage pipeline brings into
   shared memory (`pipeline`). Unaligned heads and tails are peeled (`peeling`).
2. The block reduces its threads' sums per channel, and then per group.
3. If a group spans several blocks, they combine their results: through distributed shared memory
   in a thread block cluster, or else through the workspace (`cross_block_reduction`). The
   remaining steps then run in a second launch, or in later blocks of this one (`interleaving`).
4. Each group's result becomes per-channel coefficients: in the forward pass, a scale and a shift.
5. Apply pass: each thread computes y or dx, starting with the vectors still in shared memory.
6. If a pre-op has a per-channel operand, the backward kernel has summed its gradient in the apply
   pass, and the block reduces that per channel. For operands that vary by position, it saves the
   coefficients that the operand pass needs (`coefficient_saver`).

`forward` and `backward` define the sums and the coefficients, and `passes` the layout of shared
memory. `ChannelNormParams` describes the launch parameters.

An `@intrinsic`, or a method that one calls, runs in Python at compile time and emits PTX, so its
`if` statements are like `if constexpr`. A `@device_function` has the run-time control flow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from primkey.primitives.codegen.values import Value, apply_op, where
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    KernelFunction,
    LaunchParams,
    build_block_stride_loop,
    enter_kernel,
    get_i32_params,
    is_less_i32,
    skip_call,
    sync_block,
    to_value,
    wait_for_grid_dependency,
)
from primkey.primitives.gpu.kernels.reduction.segmented import (
    SegmentedReduction,
    SegmentShape,
    build_segmented_reduction,
)
from primkey.primitives.gpu.kernels.reduction.weight_grads import build_weight_grad_phases
from primkey.primitives.gpu.params import (
    PHASE_CLEAR,
    PHASE_CLEAR_COUNTERS,
    PHASE_FINALIZE,
)
from primkey.primitives.gpu.resources import reduces_per_channel
from primkey.primitives.keys import GpuVariant, NormKernel

from .backward import BackwardPasses
from .coefficient_saver import build_coefficient_saver
from .cross_block_reduction import CrossBlockReduction
from .forward import ForwardPasses
from .interleaving import assign_block, clear_counters, increment_counter, wait_for_counter
from .passes import NormPasses
from .peeling import build_peeled_loop
from .tiles import BlockTile, ThreadTile, locate_tiles


def _get_channel_shape(variant: GpuVariant, ctx: KernelContext, tile: BlockTile) -> SegmentShape:
    """Return the shape of the reduction of the threads' sums per channel."""
    params = get_i32_params(ctx)
    if variant.is_peeled:
        thread_count = params.threads_per_channel
    else:  # only the threads that have a vector
        thread_count = where(
            tile.min_vector_count > 0, params.threads_per_channel, tile.extra_vector_count
        )
    return SegmentShape(
        tile.channel_count, thread_count * params.fold_factor, params.log2_channel_reduce_threads
    )


def _build_apply_grad_reduction(passes: NormPasses) -> Callable[[KernelContext, BlockTile], None]:
    """Build the reduction of the threads' sums from the apply pass to partial weight gradients."""
    if not (grad_indices := passes.apply_grad_indices):
        return skip_call

    def load_partial(
        ctx: KernelContext, tile: BlockTile, channel: Value, index: Value, valid_lanes: Value
    ) -> list[Value]:
        return passes.load_thread_sums(ctx, channel, index, len(grad_indices), valid_lanes)

    def store_grads(
        ctx: KernelContext, tile: BlockTile, channel: Value, grads: Sequence[Value]
    ) -> None:
        passes.store_partial_grads(ctx, tile, channel, grad_indices, grads)

    get_shape = partial(_get_channel_shape, passes.variant)
    reduce_channels = build_segmented_reduction(
        passes.scalar_type,
        SegmentedReduction(get_shape, load_partial, store_grads, len(grad_indices)),
    )

    @device_function
    def reduce_apply_grads(ctx: KernelContext, tile: BlockTile) -> None:
        sync_block()
        reduce_channels(ctx, tile)

    return reduce_apply_grads


def _build_reduction_in_block(passes: NormPasses) -> Callable[[KernelContext, BlockTile], None]:
    """Build the reduction of all threads' sums to a result per group, at `group_sums_offset`."""
    has_channel_level = reduces_per_channel(passes.kernel)
    get_channel_shape = partial(_get_channel_shape, passes.variant)

    def store_channel_result(
        ctx: KernelContext, tile: BlockTile, channel: Value, sums: Sequence[Value]
    ) -> None:
        result = passes.finalize_channel(ctx, tile, channel, sums)
        passes.store_partial(ctx, get_i32_params(ctx).channel_sums_offset, channel, result)

    def count_partials(ctx: KernelContext, channel_count: Value) -> Value:
        if has_channel_level:
            return channel_count
        return channel_count * get_i32_params(ctx).threads_per_channel

    def get_group_shape(ctx: KernelContext, tile: BlockTile) -> SegmentShape:
        params = get_i32_params(ctx)
        channel_count = apply_op("min", params.channels_per_group, tile.channel_count)
        return SegmentShape(
            tile.group_count, count_partials(ctx, channel_count), params.log2_group_reduce_threads
        )

    def load_group_partial(
        ctx: KernelContext, tile: BlockTile, group_index: Value, index: Value, valid_lanes: Value
    ) -> list[Value]:
        params = get_i32_params(ctx)
        array_offset = params.channel_sums_offset
        index = group_index * count_partials(ctx, params.channels_per_group) + index
        return passes.unpack_partial(passes.load_partial(ctx, array_offset, index, valid_lanes))

    def store_group_result(
        ctx: KernelContext, tile: BlockTile, group_index: Value, result: Sequence[Value]
    ) -> None:
        passes.store_partial(ctx, get_i32_params(ctx).group_sums_offset, group_index, result)

    grad_count = len(passes.reduce_grad_indices)
    reduce_channels = build_segmented_reduction(
        passes.scalar_type,
        SegmentedReduction(
            get_channel_shape, passes.load_thread_partial, store_channel_result, grad_count
        ),
    )
    reduce_groups = build_segmented_reduction(
        passes.scalar_type,
        SegmentedReduction(
            get_group_shape, load_group_partial, store_group_result, passes.sum_count
        ),
    )

    @device_function
    def reduce_per_group(ctx: KernelContext, tile: BlockTile) -> None:
        reduce_groups(ctx, tile)
        sync_block()

    @device_function
    def reduce_per_channel_and_group(ctx: KernelContext, tile: BlockTile) -> None:
        reduce_channels(ctx, tile)
        sync_block()
        if is_less_i32(1, ctx.params.channels_per_group):
            reduce_per_group(ctx, tile)

    return reduce_per_channel_and_group if has_channel_level else reduce_per_group


def _count_table_columns(ctx: KernelContext, tile: BlockTile) -> Value:
    return tile.channel_count * get_i32_params(ctx).fold_factor


@intrinsic
def _is_active(thread_tile: ThreadTile) -> Value:
    return thread_tile.column >= 0


@device_function
def _wait_for_reduce_blocks(ctx: KernelContext, tile: BlockTile) -> None:
    if is_less_i32(0, ctx.params.apply_lag):
        wait_for_counter(ctx, tile)
    else:
        wait_for_grid_dependency(ctx)


def build_kernel(kernel: NormKernel, variant: GpuVariant) -> KernelFunction:
    """Build the forward or backward channel norm kernel."""
    passes = BackwardPasses(kernel, variant) if kernel.backward else ForwardPasses(kernel, variant)
    reads_statistics = kernel.backward or kernel.given_stats

    locate_thread = intrinsic(partial(locate_tiles, kernel, variant.vector))
    load_hoisted_operands = intrinsic(passes.load_hoisted_operands)
    prepare_columns = build_block_stride_loop(
        _count_table_columns,
        passes.fill_table_from_statistics if reads_statistics else passes.prefetch_weights,
    )
    get_coefficients = intrinsic(passes.get_thread_coefficients)
    fill_apply_pipeline, apply_to_vectors = passes.pipeline.build_apply_loop(
        passes.store_vector_results, len(passes.apply_grad_indices)
    )
    apply_to_peeled = build_peeled_loop(kernel, variant, passes.store_results)
    store_group_outputs = build_block_stride_loop(
        passes.count_groups_to_store, passes.store_group_outputs
    )

    if kernel.given_stats and not kernel.backward:

        def apply_given_statistics(arguments: Sequence[Value], params: LaunchParams) -> None:
            ctx, block_index = enter_kernel(arguments, params)
            tile, initial_tile = locate_thread(ctx, block_index)
            has_reduced = to_value(False)
            wait_for_grid_dependency(ctx)
            fill_apply_pipeline(ctx, initial_tile, has_reduced)
            prepare_columns(ctx, tile)
            thread_tile = load_hoisted_operands(ctx, tile, initial_tile)
            sync_block()
            if _is_active(thread_tile):
                coefficients = get_coefficients(ctx, tile, thread_tile)
                sums = apply_to_vectors(ctx, thread_tile, has_reduced, coefficients)
                apply_to_peeled(ctx, thread_tile, coefficients, sums)
            store_group_outputs(ctx, tile)

        return apply_given_statistics

    fill_reduce_pipeline, reduce_thread_tile = passes.build_reduce_pass()
    reduce_in_block = _build_reduction_in_block(passes)
    cross_block = CrossBlockReduction(passes)
    initialize_cluster = cross_block.build_cluster_initializer()
    reduce_across_blocks = cross_block.build_reduction()
    fill_coefficient_table = build_block_stride_loop(
        _count_table_columns, passes.fill_table_from_sums
    )
    store_thread_sums = intrinsic(passes.store_thread_sums)
    reduce_apply_grads = _build_apply_grad_reduction(passes)
    run_weight_grad_phase = build_weight_grad_phases(kernel)
    save_coefficients = build_coefficient_saver(passes)
    is_channels_last = passes.is_channels_last
    reloads_reduce_output = passes.pipeline.saved_grad is not None

    def reduce_and_apply(arguments: Sequence[Value], params: LaunchParams) -> None:
        ctx, block_index = enter_kernel(arguments, params)
        if params.phases & (PHASE_CLEAR | PHASE_FINALIZE):
            run_weight_grad_phase(ctx, block_index)
            return
        if params.phases & PHASE_CLEAR_COUNTERS:
            wait_for_grid_dependency(ctx)
            clear_counters(ctx, block_index)
            return
        tile_index, runs_reduce, runs_apply = assign_block(ctx, block_index)
        tile, initial_tile = locate_thread(ctx, tile_index)
        if runs_reduce or is_less_i32(0, params.apply_lag):
            wait_for_grid_dependency(ctx)
        if runs_reduce:
            fill_reduce_pipeline(ctx, initial_tile)
        prepare_columns(ctx, tile)
        thread_tile = load_hoisted_operands(ctx, tile, initial_tile)
        if reads_statistics:
            sync_block()
        if is_less_i32(0, params.uses_cluster):
            initialize_cluster(ctx, tile)
        if runs_reduce and _is_active(thread_tile):
            reduce_thread_tile(ctx, thread_tile)
        if reloads_reduce_output and not runs_reduce:
            _wait_for_reduce_blocks(ctx, tile)
        if runs_apply:  # these loads overlap with the reductions below
            fill_apply_pipeline(ctx, thread_tile, runs_reduce)
        if runs_reduce:
            sync_block()
            reduce_in_block(ctx, tile)
        elif not reloads_reduce_output:
            # Programmatic dependent launch: the reduce launch released this one only after its own
            # grid dependency was met, and it writes no input. So the loads above overlap with it,
            # and only its sums must wait.
            _wait_for_reduce_blocks(ctx, tile)
        if is_less_i32(1, params.block_group_size):
            reduce_across_blocks(ctx, tile, runs_reduce)
        if not runs_apply:
            if is_less_i32(0, params.apply_lag):
                increment_counter(ctx, tile)
            return
        if is_channels_last:
            fill_coefficient_table(ctx, tile)
            sync_block()
        if _is_active(thread_tile):
            coefficients = get_coefficients(ctx, tile, thread_tile)
            save_coefficients(ctx, tile, thread_tile, coefficients)
            sums = apply_to_vectors(ctx, thread_tile, runs_reduce, coefficients)
            store_thread_sums(
                ctx, thread_tile, apply_to_peeled(ctx, thread_tile, coefficients, sums)
            )
        reduce_apply_grads(ctx, tile)
        store_group_outputs(ctx, tile)

    return reduce_and_apply
