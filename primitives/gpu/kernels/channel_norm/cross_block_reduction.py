"""Combines each reduction group's partial results across the blocks of a block group.

If the block group is a thread block cluster, each block writes its partial results to all the
others through distributed shared memory, with no fence: an mbarrier counts the arriving bytes. One
cluster barrier ensures that every block has initialized its mbarrier, and it passes while x loads.
Otherwise the blocks write them to the workspace, and a second launch or later blocks read them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from primkey.primitives.codegen.values import MemorySpace, Value, load, make_constant, store
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.emitter import MAX_ACCESS_BYTES
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    build_block_stride_loop,
    get_i32_params,
    is_less_i32,
    skip_call,
    sync_block,
    to_i64,
)
from primkey.primitives.gpu.kernels.reduction.cluster import initialize_mbarriers
from primkey.primitives.gpu.kernels.reduction.segmented import (
    SegmentedReduction,
    SegmentShape,
    build_segmented_reduction,
)

from .passes import NormPasses
from .tiles import BlockTile


class CrossBlockReduction:
    """Reduces the arrays at `group_sums_offset` of all blocks into `combined_sums_offset`."""

    def __init__(self, passes: NormPasses) -> None:
        self.passes = passes
        self.supports_clusters = passes.variant.hopper
        self.partial_bytes = passes.field_count * passes.item_bytes

    def _get_workspace_address(
        self, ctx: KernelContext, tile: BlockTile, group_index: Value, block_rank: Value
    ) -> Value:
        params = get_i32_params(ctx)
        work_item_offset = to_i64(tile.work_item_index) * to_i64(
            params.groups_per_work_item * params.block_group_size * self.partial_bytes
        )
        base = ctx.params.workspace + work_item_offset
        return base + to_i64(
            (group_index * params.block_group_size + block_rank) * self.partial_bytes
        )

    def _get_dsmem_address(
        self, ctx: KernelContext, tile: BlockTile, group_index: Value, block_rank: Value
    ) -> Value:
        params = get_i32_params(ctx)
        base = ctx.shared_base.to("i32") + params.dsmem_buffer_offset
        return base + (group_index * params.block_group_size + block_rank) * self.partial_bytes

    def _get_mbarrier_address(self, ctx: KernelContext) -> Value:
        return (
            ctx.shared_base.to("i32") + get_i32_params(ctx).dsmem_buffer_offset - MAX_ACCESS_BYTES
        )

    def _load_own_partial(self, ctx: KernelContext, group_index: Value) -> Value:
        return self.passes.load_partial(ctx, get_i32_params(ctx).group_sums_offset, group_index)

    def build_cluster_initializer(self) -> Callable[[KernelContext, BlockTile], None]:
        """Build the intrinsic that initializes the block's mbarrier, and waits for the cluster."""

        @intrinsic
        def initialize_cluster(ctx: KernelContext, tile: BlockTile) -> None:
            expected_bytes = (
                tile.group_count * get_i32_params(ctx).block_group_size * self.partial_bytes
            )
            mbarrier = self._get_mbarrier_address(ctx)
            initialize_mbarriers(ctx.thread_index.to("i32"), mbarrier, 1, expected_bytes)

        return initialize_cluster if self.supports_clusters else skip_call

    def _build_dsmem_exchange(self) -> Callable[[KernelContext, BlockTile], None]:
        """Build the all-gather of the partial results within a cluster."""
        if not self.supports_clusters:
            return skip_call
        field_count = self.passes.field_count
        fields_per_store = min(field_count, MAX_ACCESS_BYTES // self.passes.item_bytes)

        def count_sends(ctx: KernelContext, tile: BlockTile) -> Value:
            return tile.group_count * get_i32_params(ctx).block_group_size

        def send_partial(ctx: KernelContext, tile: BlockTile, index: Value) -> None:
            group_index, receiver_rank = fast_divmod(
                index, get_i32_params(ctx).block_group_size, ctx.params.block_group_size_divmod
            )
            fields = self._load_own_partial(ctx, group_index)
            address = self._get_dsmem_address(ctx, tile, group_index, tile.block_rank)
            for first_field in range(0, field_count, fields_per_store):
                instructions.store_dsmem(
                    address + first_field * self.passes.item_bytes,
                    self._get_mbarrier_address(ctx),
                    receiver_rank,
                    fields.select_lanes(range(first_field, first_field + fields_per_store)),
                    make_constant("i32", 1),
                )

        send_partials = build_block_stride_loop(count_sends, send_partial)

        @intrinsic
        def wait_for_partials(ctx: KernelContext) -> None:
            instructions.wait_for_mbarrier(self._get_mbarrier_address(ctx), make_constant("i32", 0))

        @device_function
        def exchange_partials(ctx: KernelContext, tile: BlockTile) -> None:
            send_partials(ctx, tile)
            wait_for_partials(ctx)

        return exchange_partials

    def _build_combiner(
        self,
        get_address: Callable[[KernelContext, BlockTile, Value, Value], Value],
        space: MemorySpace,
    ) -> Callable[[KernelContext, BlockTile], None]:
        """Build the segmented reduction of the blocks' partial results at `get_address`."""
        passes = self.passes

        def get_shape(ctx: KernelContext, tile: BlockTile) -> SegmentShape:
            params = get_i32_params(ctx)
            return SegmentShape(
                tile.group_count, params.block_group_size, params.log2_cross_block_reduce_threads
            )

        def load_partial(
            ctx: KernelContext,
            tile: BlockTile,
            group_index: Value,
            block_rank: Value,
            valid_lanes: Value,
        ) -> list[Value]:
            address = get_address(ctx, tile, group_index, block_rank)
            return passes.unpack_partial(
                load(address, passes.scalar_type, passes.field_count, valid_lanes, space)
            )

        def store_result(
            ctx: KernelContext, tile: BlockTile, group_index: Value, result: Sequence[Value]
        ) -> None:
            passes.store_partial(ctx, get_i32_params(ctx).combined_sums_offset, group_index, result)

        reduction = SegmentedReduction(get_shape, load_partial, store_result, passes.sum_count)
        return build_segmented_reduction(passes.scalar_type, reduction)

    def build_reduction(self) -> Callable[[KernelContext, BlockTile, Value], None]:
        """Build the device function that all threads call after the reduction within the block."""

        def count_groups(ctx: KernelContext, tile: BlockTile) -> Value:
            return tile.group_count

        def store_partial(ctx: KernelContext, tile: BlockTile, group_index: Value) -> None:
            address = self._get_workspace_address(ctx, tile, group_index, tile.block_rank)
            store(address, self._load_own_partial(ctx, group_index), None, "global_relaxed")

        exchange_through_dsmem = self._build_dsmem_exchange()
        combine_from_dsmem = self._build_combiner(self._get_dsmem_address, "shared")
        store_to_workspace = build_block_stride_loop(count_groups, store_partial)
        combine_from_workspace = self._build_combiner(self._get_workspace_address, "global_relaxed")
        supports_clusters = self.supports_clusters

        @device_function
        def reduce_across_blocks(ctx: KernelContext, tile: BlockTile, runs_reduce: Value) -> None:
            if supports_clusters and is_less_i32(0, ctx.params.uses_cluster):
                exchange_through_dsmem(ctx, tile)
                combine_from_dsmem(ctx, tile)
            elif runs_reduce:
                store_to_workspace(ctx, tile)
            else:
                combine_from_workspace(ctx, tile)
            sync_block()

        return reduce_across_blocks
