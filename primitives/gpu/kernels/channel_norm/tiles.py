"""Maps blocks and threads to their tiles, in the channel norm kernel. Indices are i32."""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs
from primkey.primitives.codegen.values import Value, apply_op, make_constant, where
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    get_i32_params,
    rebase_arguments,
    to_i64,
)
from primkey.primitives.keys import GpuVariant, NormKernel


class BlockTile(NamedTuple):
    """A block's part of a work item (see `ChannelNormParams`)."""

    work_item_index: Value
    block_rank: Value  # the block's index in its block group
    sample_index: Value  # 0 in batch norm
    batch_spatial_tile: Value  # the tile's index along the samples and spatial positions together
    first_channel: Value
    channel_count: Value
    group_count: Value  # reduction groups that the channels belong to
    # Of the threads on one channel, the first `extra_vector_count` have one vector more than this.
    min_vector_count: Value
    extra_vector_count: Value


class ThreadTile(NamedTuple):
    """A thread's part of a `BlockTile`: every `threads_per_channel`th vector of its channels."""

    arguments: list[Value]  # the kernel's arguments, rebased to the tile at the thread's channels
    rank: Value  # the thread's index among the threads on the same channels
    column: Value  # its first column in the block's shared memory tables, or -1 if it is idle
    vector_count: Value
    peeled_count: Value  # head and tail elements, which the threads on the channel share
    hoisted_values: list[Value]  # of `GpuVariant.hoisted` at the thread's channels, once loaded


def make_tile_fragment(
    kernel: NormKernel, variant: GpuVariant, thread_tile: ThreadTile, coord: Coord, lanes: int
) -> Fragment:
    """Return the `lanes` elements at `coord`, which counts from the start of `thread_tile`."""
    fragment = Fragment(KernelArgs(kernel, thread_tile.arguments), coord, lanes)
    fragment.hoisted_values |= zip(variant.hoisted, thread_tile.hoisted_values, strict=False)
    return fragment


def locate_tiles(
    kernel: NormKernel, vector_width: int, ctx: KernelContext, block_index: Value
) -> tuple[BlockTile, ThreadTile]:
    """Return the tiles of block `block_index` and of the calling thread."""
    params = get_i32_params(ctx)
    params64 = ctx.params
    work_item_index, block_rank = fast_divmod(
        block_index.to("i32"), params.block_group_size, params64.block_group_size_divmod
    )
    sample_index, item_in_sample = fast_divmod(
        work_item_index, params.work_items_per_sample, params64.work_items_per_sample_divmod
    )
    batch_spatial_tile, channel_tile = fast_divmod(
        block_rank, params.channel_tile_count, params64.channel_tile_count_divmod
    )
    batch_tile, spatial_tile = fast_divmod(
        batch_spatial_tile, params.spatial_tile_count, params64.spatial_tile_count_divmod
    )
    i = sample_index + batch_tile * params.tile_batch
    first_position = to_i64(spatial_tile) * to_i64(params.tile_spatial)
    first_channel = item_in_sample * params.work_item_channels + channel_tile * params.tile_channels
    channel_count = apply_op(
        "min",
        apply_op(
            "min",
            params.tile_channels,
            params.work_item_channels - channel_tile * params.tile_channels,
        ),
        params.channel_count - first_channel,
    )
    is_last_spatial_tile = spatial_tile.equals(params.spatial_tile_count - 1)
    position_count = where(is_last_spatial_tile, params.last_tile_spatial, params.tile_spatial)
    sample_count = apply_op("min", params.tile_batch, params.batch_size - i)

    # Adjacent threads (along x) take adjacent vectors in memory, so that accesses coalesce.
    y, x = fast_divmod(
        ctx.thread_index.to("i32"), params.threads_per_row, params64.threads_per_row_divmod
    )
    if kernel.is_channels_last:
        rank = y
        column = x * vector_width
        vectors_per_channel = position_count
        j, k = first_position, to_i64(first_channel + column)
    else:
        rank = x
        column = y
        vectors_per_channel = sample_count * (position_count >> (vector_width.bit_length() - 1))
        j, k = to_i64(first_channel + y), first_position
    min_count, extra_count = fast_divmod(
        vectors_per_channel, params.threads_per_channel, params64.threads_per_channel_divmod
    )
    is_active = (rank < params.threads_per_channel) & (column < channel_count * params.fold_factor)
    vector_count = where(
        is_active, where(rank < extra_count, min_count + 1, min_count), make_constant("i32", 0)
    )

    arguments = rebase_arguments(kernel, ctx.arguments, to_i64(i), j, k)
    group_count, _ = fast_divmod(
        channel_count + params.channels_per_group - 1,
        params.channels_per_group,
        params64.channels_per_group_divmod,
    )
    tile = BlockTile(
        work_item_index,
        block_rank,
        sample_index,
        batch_spatial_tile,
        first_channel,
        channel_count,
        group_count,
        min_count,
        extra_count,
    )
    peeled_count = where(spatial_tile.equals(0), sample_count * params.peeled_size, 0)
    return tile, ThreadTile(
        arguments, rank, where(is_active, column, -1), vector_count, peeled_count, []
    )
