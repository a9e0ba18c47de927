"""The blocks that sum the weight gradients of a small strided norm, in the launch that stores dx.

Each warp takes one channel, and reads its inputs and all statistics again. With few positions that
is faster than a second launch.
"""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs
from primkey.primitives.codegen.moments import MeanRstd
from primkey.primitives.codegen.values import Value, build_vector, make_constant, reduce_lanes
from primkey.primitives.gpu import strided_resources
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    add_i32,
    get_i32_params,
    is_less_i32,
    make_predicate,
    skip_call,
    to_i32,
    to_i64,
    wait_for_grid_dependency,
)
from primkey.primitives.gpu.kernels.reduction.warp import reduce_in_warp
from primkey.primitives.gpu.params import WARP_SIZE
from primkey.primitives.gpu.strided_resources import GRAD_BLOCK_UNROLL

from .tiling import StridedTiling


def build_weight_grad_block(tiling: StridedTiling) -> Callable[[KernelContext, Value], None]:
    """Build the function that runs one of the first `weight_grad_blocks` blocks."""
    kernel, lanes = tiling.kernel, tiling.variant.vector
    if not strided_resources.has_weight_grad_blocks(kernel, tiling.variant):
        return skip_call
    warp_positions = WARP_SIZE * lanes
    iteration_positions = warp_positions * GRAD_BLOCK_UNROLL

    @intrinsic
    def locate_channel(ctx: KernelContext, block_index: Value) -> Value:
        first_thread = block_index.to("i32") * get_i32_params(ctx).threads_per_block
        return (first_thread + ctx.thread_index.to("i32")) >> (WARP_SIZE.bit_length() - 1)

    @intrinsic
    def make_zero_sums() -> list[Value]:
        return [make_constant(tiling.scalar_type, 0, lanes)] * len(kernel.reduced_grads)

    @intrinsic
    def accumulate_positions(
        ctx: KernelContext, channel: Value, start: Value, sums: list[Value]
    ) -> list[Value]:
        zero = make_constant("i64", 0)
        kernel_args = tiling.get_args(ctx)
        first_position = start + (ctx.thread_index.to("i32") & (WARP_SIZE - 1)) * lanes
        loaded = []
        for index in range(GRAD_BLOCK_UNROLL):
            position = first_position + index * warp_positions
            valid_lanes = make_predicate(position < get_i32_params(ctx).segment_positions)
            i, k = tiling.locate_position(ctx, zero, to_i64(position))
            coord = Coord(i, to_i64(channel), k, valid_lanes)
            fragment = Fragment(KernelArgs(kernel, ctx.arguments), coord, lanes)
            for arg_name in tiling.inputs:
                fragment.load_bits(arg_name)
            # The statistics need not be aligned to a vector.
            statistics_bits = [
                kernel_args.load_statistics_bits(to_i64(position) + lane, 1, valid_lanes)
                for lane in range(lanes)
            ]
            loaded.append((fragment, statistics_bits))
        unused_sums = [make_constant(tiling.scalar_type, 0, lanes)] * 2
        for fragment, statistics_bits in loaded:
            statistics = map(kernel_args.decode_statistics, statistics_bits)
            fields = zip(*map(kernel_args.compute_mean_rstd, statistics), strict=True)
            mean_rstd = MeanRstd(*map(build_vector, fields))
            _, sums = fragment.accumulate_layer_grads(mean_rstd, unused_sums, sums)
        return sums

    @intrinsic
    def store_grads(ctx: KernelContext, channel: Value, sums: list[Value]) -> None:
        grads = reduce_in_warp("add", [reduce_lanes("add", each) for each in sums], WARP_SIZE)
        is_leader = (ctx.thread_index.to("i32") & (WARP_SIZE - 1)).equals(0)
        for index, grad in enumerate(grads):
            tiling.get_args(ctx).store_reduced_grad(
                make_constant("i32", index), to_i64(channel), grad, make_predicate(is_leader)
            )

    @device_function
    def run_block(ctx: KernelContext, block_index: Value) -> None:
        channel = locate_channel(ctx, block_index)
        wait_for_grid_dependency(ctx)
        if is_less_i32(channel, ctx.params.channel_count):
            sums = make_zero_sums()
            start = to_i32(0)
            while is_less_i32(start, ctx.params.segment_positions):
                sums = accumulate_positions(ctx, channel, start, sums)
                start = add_i32(start, iteration_positions)
            store_grads(ctx, channel, sums)

    return run_block
