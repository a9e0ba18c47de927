"""Sums the gradients of the pre-ops' per-channel operands, in the register norm kernel.

Their terms depend on dx, so only the main blocks have them. Each thread stores its terms in shared
memory, ordered by channel, and a segmented reduction sums each channel of the block's tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    Value,
    apply_op,
    load,
    make_constant,
    reduce_lanes,
    store,
)
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    get_i32_params,
    skip_call,
    sync_block,
    to_i64,
)
from primkey.primitives.gpu.kernels.reduction.segmented import (
    SegmentedReduction,
    SegmentShape,
    build_segmented_reduction,
)
from primkey.primitives.lowering.operand_grads import split_reduced_grads

from .thread_groups import GroupTile, ThreadGroups


class PreOpGrads:
    """The emitters of the sums. A *segment* has the terms of one channel of one tile."""

    def __init__(self, groups: ThreadGroups) -> None:
        self.groups = groups
        _, self.grad_indices = split_reduced_grads(groups.kernel)

    def _get_address(self, ctx: KernelContext, segment: Value, term: Value, grad: int) -> Value:
        row = segment * len(self.grad_indices) + grad
        index = row * (get_i32_params(ctx).terms_per_channel | 1) + term  # odd: no bank conflicts
        base = ctx.shared_base.to("i32") + get_i32_params(ctx).terms_offset
        return base + index * SCALAR_TYPE_BYTES[self.groups.scalar_type]

    def store_terms(
        self, ctx: KernelContext, tile: GroupTile, fragment: Fragment, grads: dict[str, Value]
    ) -> None:
        """Store the terms in `grads`, the result of `fragment.store_input_grads`."""
        if not self.grad_indices:
            return
        groups = self.groups
        shape = groups.get_shape(ctx)
        i, j, k = (index.to("i32") for index in fragment.coord[:3])
        i -= tile.sample_index
        if groups.is_channels_last:
            channel, term = k, i * shape.j_extent + j
        else:
            channel, term = j, i * shape.k_extent + (k >> groups.variant.vector.bit_length() - 1)
        group_in_block, _ = fast_divmod(
            ctx.thread_index.to("i32"),
            shape.thread_group_size,
            ctx.params.main_thread_group_size_divmod,
        )
        segment = group_in_block * shape.tile_channels + channel - tile.first_channel
        for position, grad_index in enumerate(self.grad_indices):
            terms = grads[groups.kernel.reduced_grads[grad_index]].broadcast_lanes(fragment.lanes)
            if not groups.is_channels_last:
                terms = reduce_lanes("add", terms)
            for lane in range(terms.lanes):
                address = self._get_address(ctx, segment + lane, term, position)
                store(address, terms.select_lanes([lane]), fragment.coord.valid_lanes, "shared")

    def build_reduction(self) -> Callable[[KernelContext, Value], None]:
        """Build the device function that all threads call with the index of their main block."""
        if not self.grad_indices:
            return skip_call
        groups = self.groups

        @intrinsic
        def get_first_segment(ctx: KernelContext, block_index: Value) -> Value:
            """Return the index in the gradients of the block's first channel."""
            shape = groups.get_shape(ctx)
            return block_index.to("i32") * shape.thread_groups_per_block * shape.tile_channels

        def get_shape(ctx: KernelContext, first_segment: Value) -> SegmentShape:
            params = get_i32_params(ctx)
            shape = groups.get_shape(ctx)
            segment_count = apply_op(
                "min",
                shape.thread_groups_per_block * shape.tile_channels,
                shape.tile_count * shape.tile_channels - first_segment,
            )
            return SegmentShape(
                segment_count, params.terms_per_channel, params.log2_channel_reduce_threads
            )

        def load_terms(
            ctx: KernelContext, first_segment: Value, segment: Value, term: Value, valid: Value
        ) -> list[Value]:
            addresses = (
                self._get_address(ctx, segment, term, position)
                for position in range(len(self.grad_indices))
            )
            return [load(each, groups.scalar_type, 1, valid, "shared") for each in addresses]

        def store_grads(
            ctx: KernelContext, first_segment: Value, segment: Value, grads: Sequence[Value]
        ) -> None:
            index, one = to_i64(first_segment + segment), make_constant("i32", 1)
            for grad_index, grad in zip(self.grad_indices, grads, strict=True):
                grad_constant = make_constant("i32", grad_index)
                groups.get_args(ctx).store_reduced_grad(grad_constant, index, grad, one)

        reduce_segments = build_segmented_reduction(
            groups.scalar_type,
            SegmentedReduction(get_shape, load_terms, store_grads, len(self.grad_indices)),
        )

        @device_function
        def reduce_terms(ctx: KernelContext, block_index: Value) -> None:
            sync_block()
            reduce_segments(ctx, get_first_segment(ctx, block_index))

        return reduce_terms
