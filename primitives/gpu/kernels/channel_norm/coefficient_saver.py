"""Saves each channel's coefficients of dx, from which the operand pass recomputes its terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from primkey.primitives.codegen.operand_terms import list_saved_indices
from primkey.primitives.codegen.values import Value
from primkey.primitives.gpu.codegen.frontend import intrinsic
from primkey.primitives.gpu.kernels.common import KernelContext, make_predicate, skip_call, to_i64

from .passes import NormPasses
from .tiles import BlockTile, ThreadTile


def build_coefficient_saver(
    passes: NormPasses,
) -> Callable[[KernelContext, BlockTile, ThreadTile, Sequence[Value]], None]:
    """Build the intrinsic with which one thread per channel saves its coefficients."""

    @intrinsic
    def save_coefficients(
        ctx: KernelContext, tile: BlockTile, thread_tile: ThreadTile, coefficients: Sequence[Value]
    ) -> None:
        is_leader = tile.batch_spatial_tile.equals(0) & thread_tile.rank.equals(0)
        channel_count = ctx.params.channel_count
        sample_start = to_i64(tile.sample_index) * channel_count
        lanes = passes.channels_per_thread
        # A row of several positions repeats the channels, so a vector may reach past the last.
        for lane in range(lanes):
            channel = to_i64(tile.first_channel + thread_tile.column) + lane
            valid_lanes = make_predicate(is_leader & (channel < channel_count))
            indices = list_saved_indices(sample_start, channel, channel_count)
            for index, vector in zip(indices, coefficients, strict=True):
                value = vector.broadcast_lanes(lanes).select_lanes([lane])
                passes.get_args(ctx).store_value("dx_coefficients", index, value, valid_lanes)

    return save_coefficients if passes.kernel.saves_coefficients else skip_call
