"""Batch norm with given statistics, in which a thread computes its channels' coefficients once.

The tensor is channels-last, or is viewed so, with each spatial position as a channel. A thread
group has a thread for each vector of some whole rows, and may span blocks. A thread's vectors are
one thread group apart, so they all have the same channels.
"""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.codegen.moments import ScaleShift
from primkey.primitives.codegen.values import Value, apply_op, build_vector, make_constant, where
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import KernelContext, get_i32_params, to_i64

from .thread_groups import GroupTile, ThreadGroups, TileRegisters


def locate_periodic_tile(groups: ThreadGroups, ctx: KernelContext, block_index: Value) -> GroupTile:
    params = get_i32_params(ctx)
    shape = groups.get_shape(ctx)
    thread_index = block_index.to("i32") * params.threads_per_block + ctx.thread_index.to("i32")
    group_index, rank = fast_divmod(
        thread_index, shape.thread_group_size, ctx.params.main_thread_group_size_divmod
    )
    first_vector = group_index * shape.thread_group_size * params.vectors_per_thread + rank
    zero = make_constant("i32", 0)
    return GroupTile(zero, zero, rank, first_vector, shape.vector_count)


def build_periodic_apply(groups: ThreadGroups) -> Callable[[KernelContext, GroupTile], None]:
    """Build the function that computes y of a thread's vectors."""
    vector_width = groups.variant.vector

    def compute_scale_shift(ctx: KernelContext, channel: Value, lanes: int) -> ScaleShift:
        kernel_args = groups.get_args(ctx)
        statistics = kernel_args.load_statistics(to_i64(channel), lanes, None)
        mean_rstd = kernel_args.compute_mean_rstd(statistics)
        return kernel_args.compute_scale_shift(mean_rstd, to_i64(channel), lanes, None)

    @intrinsic
    def load_coefficients(ctx: KernelContext, tile: GroupTile) -> ScaleShift:
        column = groups.locate_vector(ctx, tile, tile.first_vector).k.to("i32")
        if groups.variant.lanewise:
            return compute_scale_shift(ctx, column, vector_width)
        # A channel has at least `vector_width` positions, so a vector spans at most two.
        params = get_i32_params(ctx)
        channel, position = fast_divmod(
            column, params.channels_per_group, ctx.params.channels_per_group_divmod
        )
        first = compute_scale_shift(ctx, channel, 1)
        second = compute_scale_shift(ctx, apply_op("min", channel + 1, params.group_count - 1), 1)
        first_lanes = params.channels_per_group - position
        return ScaleShift(
            *(
                build_vector([where(first_lanes > lane, *pair) for lane in range(vector_width)])
                for pair in zip(first, second, strict=True)
            )
        )

    def store_vector(
        ctx: KernelContext,
        tile: GroupTile,
        index: int,
        invariants: tuple[TileRegisters, ScaleShift],
        state: int,
    ) -> int:
        registers, scale_shift = invariants
        fragment = groups.make_fragment(ctx, tile, index, registers[index])
        fragment.store_output(fragment.compute_output(scale_shift))
        return state

    load_tile = groups.build_tile_load(with_statistics=False)
    store_vectors = groups.build_vector_loop(store_vector)

    @device_function
    def apply_coefficients(ctx: KernelContext, tile: GroupTile) -> None:
        registers = load_tile(ctx, tile)
        store_vectors(ctx, tile, (registers, load_coefficients(ctx, tile)), 0)

    return apply_coefficients
