"""The forward passes of the channel norm kernel: reduce x to its moments, then compute y."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from primkey.primitives.codegen.coefficient_table import SCALE_SHIFT_ROWS
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.moments import MeanVariance, Moments, ScaleShift, ShiftedSums
from primkey.primitives.codegen.numba_bridge import map_tree
from primkey.primitives.codegen.values import Value, fma, make_constant, reduce_lanes, where
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    get_i32_params,
    make_predicate,
    skip_call,
)

from .passes import NormPasses, ReducePass
from .peeling import build_peeled_loop
from .tiles import BlockTile, ThreadTile

# One of n values can lie sqrt(n) standard deviations from their mean. So the shift moves to the
# running mean after at most this many vectors.
VECTORS_PER_SHIFT = 16


class ForwardPasses(NormPasses):
    """A partial result is a `Moments`, and the coefficients are a `ScaleShift`."""

    field_count = len(Moments._fields)
    sum_count = 0
    coefficient_rows = SCALE_SHIFT_ROWS

    def build_reduce_pass(self) -> ReducePass:
        scalar_type = self.scalar_type
        vector_width = self.variant.vector
        make_empty_moments = intrinsic(
            lambda: Moments(*[make_constant(scalar_type, 0)] * self.field_count)
        )

        @intrinsic
        def initialize_moments(ctx: KernelContext, thread_tile: ThreadTile) -> Moments:
            """Take the first vector as the shift, or its mean if it lies within one channel."""
            shift = self.pipeline.peek_first_fragment(ctx, thread_tile).compute_centered()
            if not self.is_channels_last:
                first = shift.select_lanes([0])
                shift = fma(reduce_lanes("add", shift - first), 1 / vector_width, first)
            element_count = make_constant(scalar_type, 0)
            return Moments(
                element_count, shift, *ShiftedSums.make_zero(scalar_type, self.channels_per_thread)
            )

        def accumulate_fragment(
            fragment: Fragment, _: None, moments: Moments, sums: ShiftedSums
        ) -> ShiftedSums:
            return sums.accumulate_value(fragment.compute_centered(moments.shift))

        def combine_sums(moments: Moments, vector_count: Value, sums: ShiftedSums) -> Moments:
            if self.is_channels_last:
                return moments.accumulate_and_recenter(vector_count.to(scalar_type), sums)
            element_count = (vector_count * vector_width).to(scalar_type)
            return moments.accumulate_and_recenter(
                element_count, map_tree(partial(reduce_lanes, "add"), sums)
            )

        def accumulate_peeled(fragment: Fragment, _: None, moments: Moments) -> Moments:
            shift = where(moments.element_count > 0, moments.shift, fragment.compute_centered())
            sums = ShiftedSums.make_zero(scalar_type, 1).accumulate_value(
                fragment.compute_centered(shift)
            )
            return moments._replace(shift=shift).accumulate_and_recenter(
                make_constant(scalar_type, 1), sums
            )

        @intrinsic
        def store_moments(ctx: KernelContext, thread_tile: ThreadTile, moments: Moments) -> None:
            if self.is_channels_last:  # `load_thread_partial` recomputes the element count
                self.store_thread_sums(
                    ctx, thread_tile, (moments.shift, moments.sum, moments.sum_of_squares)
                )
            else:
                array_offset = get_i32_params(ctx).channel_sums_offset
                self.store_partial(ctx, array_offset, ctx.thread_index.to("i32"), moments)

        @intrinsic
        def has_vectors(thread_tile: ThreadTile) -> Value:
            return thread_tile.vector_count > 0

        fill_pipeline, reduce_vectors = self.pipeline.build_reduce_loop(
            lambda: ShiftedSums.make_zero(scalar_type, vector_width),
            accumulate_fragment,
            combine_sums,
            VECTORS_PER_SHIFT,
        )
        reduce_peeled = build_peeled_loop(self.kernel, self.variant, accumulate_peeled)

        @device_function
        def finish_thread(ctx: KernelContext, thread_tile: ThreadTile, moments: Moments) -> None:
            store_moments(ctx, thread_tile, reduce_peeled(ctx, thread_tile, None, moments))

        finish_empty_thread = skip_call if self.is_channels_last else finish_thread

        @device_function
        def reduce_thread_tile(ctx: KernelContext, thread_tile: ThreadTile) -> None:
            if has_vectors(thread_tile):
                moments = initialize_moments(ctx, thread_tile)
                finish_thread(ctx, thread_tile, reduce_vectors(ctx, thread_tile, None, moments))
            else:
                finish_empty_thread(ctx, thread_tile, make_empty_moments())

        return ReducePass(fill_pipeline, reduce_thread_tile)

    def load_thread_partial(
        self, ctx: KernelContext, tile: BlockTile, channel: Value, index: Value, valid_lanes: Value
    ) -> Moments:
        min_count = tile.min_vector_count.to(self.scalar_type)
        has_extra_vector = index < tile.extra_vector_count * get_i32_params(ctx).fold_factor
        element_count = where(has_extra_vector, min_count + 1, min_count)
        return Moments(
            where(valid_lanes > 0, element_count, 0),
            *self.load_thread_sums(ctx, channel, index, 3, valid_lanes),
        )

    def finalize_channel(
        self, ctx: KernelContext, tile: BlockTile, channel: Value, sums: Sequence[Value]
    ) -> Sequence[Value]:
        return sums

    def _compute_statistics(self, ctx: KernelContext, group_index: Value) -> MeanVariance:
        moments = Moments(*self.load_group_result(ctx, group_index))
        return moments.compute_mean_variance(self.scalar_type)

    def compute_coefficients(
        self, ctx: KernelContext, tile: BlockTile, column: Value
    ) -> ScaleShift:
        channel, group_index = self.locate_column(ctx, column)
        kernel_args = self.get_args(ctx)
        weight_index = self.get_weight_index(ctx, tile, channel)
        mean_rstd = kernel_args.compute_mean_rstd(self._compute_statistics(ctx, group_index))
        return kernel_args.compute_scale_shift(mean_rstd, weight_index, 1, None)

    def get_thread_coefficients(
        self, ctx: KernelContext, tile: BlockTile, thread_tile: ThreadTile
    ) -> Sequence[Value]:
        if self.kernel.given_stats:
            return self.load_scale_shift(ctx, thread_tile)
        return self.get_reduced_coefficients(ctx, tile, thread_tile)

    def store_results(
        self, fragment: Fragment, coefficients: Sequence[Value], sums: list[Value]
    ) -> list[Value]:
        fragment.store_output(fragment.compute_output(ScaleShift(*coefficients)))
        return sums

    def count_groups_to_store(self, ctx: KernelContext, tile: BlockTile) -> Value:
        kernel_args = self.get_args(ctx)
        should_store = tile.block_rank.equals(0)
        if "running_mean" not in kernel_args:
            should_store = should_store & kernel_args.should_store_statistics()
        return where(should_store, tile.group_count, 0)

    def store_group_outputs(self, ctx: KernelContext, tile: BlockTile, group_index: Value) -> None:
        kernel_args = self.get_args(ctx)
        index = self.get_statistics_index(ctx, tile, group_index)
        if self.kernel.given_stats:
            statistics = self.load_given_statistics(ctx, tile, group_index)
        else:
            statistics = self._compute_statistics(ctx, group_index)
        kernel_args.store_statistics(
            index, statistics, make_predicate(kernel_args.should_store_statistics())
        )
        kernel_args.update_running_statistics(index, statistics, ctx.params.reduction_size, None)
