"""The register norm kernel: group, instance and batch norm of small reduction groups.

The channel norm kernel spends microseconds on its pipeline and reductions, however small its input.
Here one thread group holds a whole reduction group in registers, and needs one all-reduce. With
given statistics there is no reduction, and each block takes a contiguous range of vectors, or those
that `periodic` assigns. In the backward kernel, the first `weight_grad_blocks` blocks compute the
weight gradients, and the others those of the pre-ops (`pre_op_grads`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.moments import (
    GradCoefficients,
    MeanRstd,
    MeanVariance,
    Moments,
    ShiftedSums,
)
from primkey.primitives.codegen.values import Value, apply_op, make_constant, where
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    RUNNING_STATISTICS_ARGS,
    KernelContext,
    KernelFunction,
    LaunchParams,
    enter_kernel,
    get_i32_params,
    is_less_i32,
    make_predicate,
    skip_call,
    to_i64,
    to_value,
    wait_for_grid_dependency,
)
from primkey.primitives.gpu.kernels.reduction.cluster import (
    initialize_dsmem_buffers,
    reduce_in_cluster,
)
from primkey.primitives.gpu.kernels.reduction.shifted_moments import build_moments_with_retry
from primkey.primitives.gpu.params import PHASE_REDUCE
from primkey.primitives.keys import GpuVariant, NormKernel

from .periodic import build_periodic_apply, locate_periodic_tile
from .pre_op_grads import PreOpGrads
from .thread_groups import GroupTile, ThreadGroups, TileRegisters, is_group_leader

type TileFunction = Callable[[KernelContext, GroupTile], None]


def _build_forward(groups: ThreadGroups) -> TileFunction:
    """Build the function that computes the statistics and y of one reduction group."""
    scalar_type = groups.scalar_type

    def make_first_fragment(ctx: KernelContext, tile: GroupTile) -> Fragment:
        coord = groups.locate_vector(ctx, tile, make_constant("i32", 0))
        return Fragment(groups.get_args(ctx), coord, groups.groups_per_vector)

    @intrinsic
    def load_first_bits(ctx: KernelContext, tile: GroupTile) -> Value:
        return make_first_fragment(ctx, tile).load_bits("x")

    @intrinsic
    def compute_first_shift(ctx: KernelContext, tile: GroupTile, x_bits: Value) -> Value:
        fragment = make_first_fragment(ctx, tile)
        fragment.loaded_bits["x"] = x_bits
        return fragment.compute_centered()

    @intrinsic
    def prefetch_running_statistics(ctx: KernelContext, tile: GroupTile) -> None:
        kernel_args = groups.get_args(ctx)
        for arg_name in RUNNING_STATISTICS_ARGS:
            if arg_name in kernel_args:
                channel = to_i64(where(tile.vector_count > 0, tile.first_channel, 0))
                instructions.prefetch_to_l2(kernel_args.get_vector_address(arg_name, channel))

    def accumulate_vector(
        ctx: KernelContext,
        tile: GroupTile,
        index: int,
        invariants: tuple[TileRegisters, Value],
        sums: list[Value],
    ) -> list[Value]:
        registers, shift = invariants
        fragment = groups.make_fragment(ctx, tile, index, registers[index])
        centered = fragment.mask_tail(fragment.compute_centered(shift))
        return [*ShiftedSums(*sums).accumulate_value(centered)]

    def store_vector(
        ctx: KernelContext,
        tile: GroupTile,
        index: int,
        invariants: tuple[TileRegisters, MeanRstd],
        state: int,
    ) -> int:
        registers, mean_rstd = invariants
        fragment = groups.make_fragment(ctx, tile, index, registers[index])
        fragment.store_output(fragment.compute_output(mean_rstd))
        return state

    @intrinsic
    def make_moments(ctx: KernelContext, shift: Value, sums: list[Value]) -> Moments:
        return Moments(get_i32_params(ctx).reduction_size.to(scalar_type), shift, *sums)

    @intrinsic
    def compute_statistics(ctx: KernelContext, moments: Moments) -> tuple[MeanVariance, MeanRstd]:
        statistics = moments.compute_mean_variance(scalar_type)
        return statistics, groups.get_args(ctx).compute_mean_rstd(statistics)

    @intrinsic
    def store_statistics(ctx: KernelContext, tile: GroupTile, statistics: MeanVariance) -> None:
        kernel_args = groups.get_args(ctx)
        index = groups.get_statistics_index(ctx, tile.sample_index, tile.first_channel)
        kernel_args.store_statistics(
            index, statistics, make_predicate(kernel_args.should_store_statistics())
        )
        kernel_args.update_running_statistics(index, statistics, ctx.params.reduction_size, None)

    load_tile = groups.build_tile_load(with_statistics=False)
    make_zero_sums = intrinsic(lambda: [*ShiftedSums.make_zero(scalar_type, groups.variant.vector)])
    accumulate_vectors = groups.build_vector_loop(accumulate_vector)
    reduce_group = groups.build_group_reduction(groups.groups_per_vector)
    store_vectors = groups.build_vector_loop(store_vector)

    supports_clusters = groups.variant.hopper and not groups.variant.lanewise
    initialize_cluster = intrinsic(initialize_dsmem_buffers) if supports_clusters else skip_call

    @intrinsic
    def sum_in_cluster(ctx: KernelContext, attempt: Value, sums: list[Value]) -> list[Value]:
        if not supports_clusters:
            return sums
        return reduce_in_cluster("add", ctx, attempt, sums, get_i32_params(ctx).cluster_size)

    @device_function
    def compute_moments(
        ctx: KernelContext, inputs: tuple[GroupTile, TileRegisters], shift: Value, attempt: Value
    ) -> Moments:
        tile, registers = inputs
        sums = accumulate_vectors(ctx, tile, (registers, shift), make_zero_sums())
        totals = reduce_group(ctx, sums, attempt)
        if supports_clusters and is_less_i32(1, ctx.params.cluster_size):
            totals = sum_in_cluster(ctx, attempt, totals)
        return make_moments(ctx, shift, totals)

    compute_moments_with_retry = build_moments_with_retry(compute_moments, unroll=False)

    @device_function
    def normalize_tile(ctx: KernelContext, tile: GroupTile) -> None:
        registers = load_tile(ctx, tile)
        prefetch_running_statistics(ctx, tile)
        first_bits = load_first_bits(ctx, tile)
        if supports_clusters and is_less_i32(1, ctx.params.cluster_size):
            initialize_cluster(ctx)
        shift = compute_first_shift(ctx, tile, first_bits)
        moments = compute_moments_with_retry(ctx, (tile, registers), shift)
        statistics, mean_rstd = compute_statistics(ctx, moments)
        store_vectors(ctx, tile, (registers, mean_rstd), 0)
        if is_group_leader(tile):
            store_statistics(ctx, tile, statistics)

    return normalize_tile


def _build_backward(groups: ThreadGroups) -> TileFunction:
    """Build the function that computes dx of one reduction group."""
    scalar_type = groups.scalar_type

    @intrinsic
    def load_mean_rstd(ctx: KernelContext, tile: GroupTile) -> MeanRstd:
        kernel_args = groups.get_args(ctx)
        index = groups.get_statistics_index(ctx, tile.sample_index, tile.first_channel)
        return kernel_args.compute_mean_rstd(
            kernel_args.load_statistics(index, groups.groups_per_vector, tile.vector_count)
        )

    def accumulate_vector(
        ctx: KernelContext,
        tile: GroupTile,
        index: int,
        invariants: tuple[TileRegisters, MeanRstd],
        sums: list[Value],
    ) -> list[Value]:
        registers, mean_rstd = invariants
        unused_weight_grads = sums[:1] * groups.weight_grad_count
        fragment = groups.make_fragment(ctx, tile, index, registers[index])
        sums, _ = fragment.accumulate_layer_grads(mean_rstd, sums, unused_weight_grads)
        return sums

    def store_vector(
        ctx: KernelContext,
        tile: GroupTile,
        index: int,
        invariants: tuple[TileRegisters, MeanRstd, GradCoefficients],
        state: int,
    ) -> int:
        registers, mean_rstd, coefficients = invariants
        fragment = groups.make_fragment(ctx, tile, index, registers[index])
        grads = fragment.store_input_grads(mean_rstd, coefficients)
        PreOpGrads(groups).store_terms(ctx, tile, fragment, grads)
        return state

    @intrinsic
    def compute_coefficients(
        ctx: KernelContext, mean_rstd: MeanRstd, sums: list[Value]
    ) -> GradCoefficients:
        element_count = get_i32_params(ctx).reduction_size.to(scalar_type)
        return GradCoefficients.from_sums(mean_rstd, element_count, *sums)

    load_tile = groups.build_tile_load(with_statistics=False)
    make_zero_sums = intrinsic(lambda: [*ShiftedSums.make_zero(scalar_type, groups.variant.vector)])
    accumulate_vectors = groups.build_vector_loop(accumulate_vector)
    reduce_group = groups.build_group_reduction(groups.groups_per_vector)
    store_vectors = groups.build_vector_loop(store_vector)

    @device_function
    def compute_tile_grads(ctx: KernelContext, tile: GroupTile) -> None:
        registers = load_tile(ctx, tile)
        mean_rstd = load_mean_rstd(ctx, tile)
        sums = accumulate_vectors(ctx, tile, (registers, mean_rstd), make_zero_sums())
        coefficients = compute_coefficients(ctx, mean_rstd, reduce_group(ctx, sums, to_value(0)))
        store_vectors(ctx, tile, (registers, mean_rstd, coefficients), 0)

    return compute_tile_grads


def _build_elementwise(groups: ThreadGroups) -> TileFunction:
    """Build the function that computes y or dx from given statistics.

    The threads of the first vectors also copy the statistics to their outputs.
    """

    def store_vector(
        ctx: KernelContext, tile: GroupTile, index: int, registers: TileRegisters, state: int
    ) -> int:
        fragment = groups.make_fragment(ctx, tile, index, registers[index])
        mean_rstd = groups.decode_mean_rstd(ctx, registers[index])
        if groups.kernel.backward:
            fragment.store_input_grads(mean_rstd, None)
        else:
            fragment.store_output(fragment.compute_output(mean_rstd))
        return state

    def copy_statistics_vector(
        ctx: KernelContext, tile: GroupTile, index: int, _: int, state: int
    ) -> int:
        kernel_args = groups.get_args(ctx)
        lanes = groups.groups_per_vector
        group_index = (tile.first_vector + groups.get_shape(ctx).thread_group_size * index) * lanes
        count = get_i32_params(ctx).group_count - group_index
        statistics_index = to_i64(group_index)
        statistics = kernel_args.load_statistics(statistics_index, lanes, count)
        kernel_args.store_statistics(statistics_index, statistics, count)
        return state

    @intrinsic
    def should_store_statistics(ctx: KernelContext) -> Value:
        return groups.get_args(ctx).should_store_statistics()

    load_tile = groups.build_tile_load(with_statistics=True)
    store_vectors = groups.build_vector_loop(store_vector)
    copy_statistics = groups.build_vector_loop(copy_statistics_vector)

    @device_function
    def apply_per_vector(ctx: KernelContext, tile: GroupTile) -> None:
        store_vectors(ctx, tile, load_tile(ctx, tile), 0)

    store_results = build_periodic_apply(groups) if groups.variant.hoisted else apply_per_vector

    @device_function
    def apply_statistics(ctx: KernelContext, tile: GroupTile) -> None:
        store_results(ctx, tile)
        if should_store_statistics(ctx):
            copy_statistics(ctx, tile, 0, 0)

    return apply_statistics


def _build_weight_grads(groups: ThreadGroups) -> Callable[[KernelContext, Value], None]:
    """Build the function that computes the weight gradients of one block index.

    The first tiles sum over all samples. Any others each sum over one, for per-sample gradients.
    """
    grad_count = groups.weight_grad_count
    batch_vectors = groups.variant.unroll // 2

    @intrinsic
    def locate_tile(ctx: KernelContext, block_index: Value) -> tuple[GroupTile, Value]:
        tile = groups.locate_tile(ctx, block_index)
        is_per_sample = tile.sample_index > 0
        sample_vectors = apply_op(
            "min", tile.vector_count, get_i32_params(ctx).grad_vectors_per_sample
        )
        vector_count = where(is_per_sample, sample_vectors, tile.vector_count)
        sample_index = apply_op("max", tile.sample_index - 1, 0)
        return tile._replace(sample_index=sample_index, vector_count=vector_count), is_per_sample

    @intrinsic
    def has_vectors(tile: GroupTile) -> Value:
        return tile.first_vector < tile.vector_count

    @intrinsic
    def accumulate_batch(
        ctx: KernelContext, tile: GroupTile, sums: list[Value]
    ) -> tuple[GroupTile, list[Value]]:
        registers = [
            groups.load_vector(ctx, tile, index, with_statistics=True)
            for index in range(batch_vectors)
        ]
        for index, bits in enumerate(registers):
            fragment = groups.make_fragment(ctx, tile, index, bits)
            _, sums = fragment.accumulate_layer_grads(
                groups.decode_mean_rstd(ctx, bits), sums[:2], sums
            )
        next_vector = tile.first_vector + groups.get_shape(ctx).thread_group_size * batch_vectors
        return tile._replace(first_vector=next_vector), sums

    @intrinsic
    def store_grads(
        ctx: KernelContext, tile: GroupTile, is_per_sample: Value, grads: list[Value]
    ) -> None:
        index = to_i64(tile.sample_index * get_i32_params(ctx).channel_count + tile.first_channel)
        groups.get_args(ctx).store_reduced_grads(index, grads, is_per_sample)

    make_zero_sums = intrinsic(
        lambda: [make_constant(groups.scalar_type, 0, groups.variant.vector)] * grad_count
    )
    reduce_group = groups.build_group_reduction(groups.channels_per_vector)

    @device_function
    def compute_weight_grads(ctx: KernelContext, block_index: Value) -> None:
        tile, is_per_sample = locate_tile(ctx, block_index)
        sums = make_zero_sums()
        wait_for_grid_dependency(ctx)
        while has_vectors(tile):
            tile, sums = accumulate_batch(ctx, tile, sums)
        grads = reduce_group(ctx, sums, to_value(0))
        if is_group_leader(tile):
            store_grads(ctx, tile, is_per_sample, grads)

    return compute_weight_grads


def build_kernel(kernel: NormKernel, variant: GpuVariant) -> KernelFunction:
    """Build the forward or backward register norm kernel."""
    groups = ThreadGroups(kernel, variant, "main")
    if kernel.given_stats:
        process_tile = _build_elementwise(groups)
    else:
        process_tile = _build_backward(groups) if kernel.backward else _build_forward(groups)
    has_weight_grads = kernel.has_weight_grads
    compute_weight_grads = (
        _build_weight_grads(ThreadGroups(kernel, variant, "grad"))
        if has_weight_grads
        else skip_call
    )

    reduce_pre_op_grads = PreOpGrads(groups).build_reduction()

    @intrinsic
    def locate_tile(ctx: KernelContext, block_index: Value) -> GroupTile:
        if not kernel.given_stats:
            return groups.locate_tile(ctx, block_index)
        if variant.hoisted:
            return locate_periodic_tile(groups, ctx, block_index)
        params = get_i32_params(ctx)
        rank = ctx.thread_index.to("i32")
        zero = make_constant("i32", 0)
        block_start = block_index.to("i32") * params.threads_per_block * params.vectors_per_thread
        return GroupTile(zero, zero, rank, block_start + rank, params.main_vector_count)

    def normalize_in_registers(arguments: Sequence[Value], params: LaunchParams) -> None:
        ctx, block_index = enter_kernel(arguments, params)
        if has_weight_grads:
            if not params.phases & PHASE_REDUCE:
                block_index += params.weight_grad_blocks
            if is_less_i32(block_index, params.weight_grad_blocks):
                compute_weight_grads(ctx, block_index)
                return
            block_index -= params.weight_grad_blocks
        tile = locate_tile(ctx, block_index)
        wait_for_grid_dependency(ctx)
        process_tile(ctx, tile)
        reduce_pre_op_grads(ctx, block_index)

    return normalize_in_registers
