"""The backward passes of the channel norm kernel: reduce dy * xhat and dy, then compute dx.

xhat is the normalized x. The per-channel sums are also the partial gradients of weight and bias.
"""

from __future__ import annotations

from collections.abc import Sequence

from primkey.primitives.codegen.coefficient_table import GRAD_COEFFICIENT_ROWS, MEAN_RSTD_ROWS
from primkey.primitives.codegen.conversions import encode_value
from primkey.primitives.codegen.fragment import Fragment, FragmentGrads
from primkey.primitives.codegen.moments import (
    GradCoefficients,
    MeanRstd,
    ScaleShift,
    split_dx_coefficients,
)
from primkey.primitives.codegen.values import Value, make_constant, where
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import KernelContext, get_i32_params

from .passes import NormPasses, ReducePass
from .peeling import build_peeled_loop
from .tiles import BlockTile, ThreadTile

VECTORS_PER_BATCH = 64  # of the two-level summation


class BackwardPasses(NormPasses):
    """A partial result is the sums of dy * xhat and of dy.

    If a group has several weights, each channel's sums are weighted before the group reduction.
    Otherwise the group's result is weighted after it.
    """

    field_count = 2
    sum_count = 2
    coefficient_rows = GRAD_COEFFICIENT_ROWS

    def build_reduce_pass(self) -> ReducePass:
        grad_count = len(self.reduce_grad_indices)

        def make_zero_sums(lanes: int) -> list[Value]:
            return [make_constant(self.scalar_type, 0, lanes)] * grad_count

        def accumulate_grads(
            fragment: Fragment, scale_shift: ScaleShift, sums: list[Value]
        ) -> list[Value]:
            grads = fragment.compute_grads(scale_shift)
            return fragment.accumulate_weight_grads(sums, grads, grads.centered)

        def combine_sums(
            totals: list[Value], vector_count: Value, sums: list[Value]
        ) -> list[Value]:
            return self.pipeline.add_to_channel_totals(totals, sums)

        def accumulate_fragment(
            fragment: Fragment, scale_shift: ScaleShift, totals: list[Value], sums: list[Value]
        ) -> list[Value]:
            grads = fragment.compute_grads(scale_shift)
            if saved_grad := self.pipeline.saved_grad:
                dtype = self.pipeline.dtypes[saved_grad]
                fragment.loaded_bits[saved_grad] = encode_value(grads.affine_grad, dtype)
            return fragment.accumulate_weight_grads(sums, grads, grads.centered)

        fill_pipeline, reduce_vectors = self.pipeline.build_reduce_loop(
            lambda: make_zero_sums(self.variant.vector),
            accumulate_fragment,
            combine_sums,
            VECTORS_PER_BATCH,
        )
        reduce_peeled = build_peeled_loop(self.kernel, self.variant, accumulate_grads)
        make_zero_totals = intrinsic(lambda: make_zero_sums(self.channels_per_thread))
        load_scale_shift = intrinsic(self.load_scale_shift)
        store_thread_sums = intrinsic(self.store_thread_sums)

        @device_function
        def reduce_thread_tile(ctx: KernelContext, thread_tile: ThreadTile) -> None:
            scale_shift = load_scale_shift(ctx, thread_tile)
            totals = reduce_vectors(ctx, thread_tile, scale_shift, make_zero_totals())
            store_thread_sums(
                ctx, thread_tile, reduce_peeled(ctx, thread_tile, scale_shift, totals)
            )

        return ReducePass(fill_pipeline, reduce_thread_tile)

    def load_thread_partial(
        self, ctx: KernelContext, tile: BlockTile, channel: Value, index: Value, valid_lanes: Value
    ) -> list[Value]:
        return self.load_thread_sums(
            ctx, channel, index, len(self.reduce_grad_indices), valid_lanes
        )

    def _load_weight(
        self, ctx: KernelContext, tile: BlockTile, channel: Value, predicate: Value
    ) -> Value:
        """Return the weight of `channel` where `predicate` holds, and 1 elsewhere."""
        weight_index = self.get_weight_index(ctx, tile, channel)
        one = make_constant(self.scalar_type, 1)
        return where(predicate, self.get_args(ctx).apply_weight(one, weight_index, 1, None), 1)

    def finalize_channel(
        self, ctx: KernelContext, tile: BlockTile, channel: Value, sums: Sequence[Value]
    ) -> list[Value]:
        params = get_i32_params(ctx)
        dy_centered_sum, dy_sum, *operand_grads = sums
        mean_rstd = MeanRstd(*self.load_table(ctx, MEAN_RSTD_ROWS, channel))
        dy_xhat_sum = mean_rstd.compute_dy_xhat_sum(dy_centered_sum, dy_sum)
        if self.kernel.has_weight_grads:
            grads = [dy_xhat_sum, dy_sum, *operand_grads]
            self.store_partial_grads(ctx, tile, channel, self.reduce_grad_indices, grads)
        has_several_weights = params.channels_per_group > params.channels_per_weight
        weight = self._load_weight(ctx, tile, channel, has_several_weights)
        return [dy_xhat_sum * weight, dy_sum * weight]

    def compute_coefficients(
        self, ctx: KernelContext, tile: BlockTile, column: Value
    ) -> GradCoefficients:
        params = get_i32_params(ctx)
        channel, group_index = self.locate_column(ctx, column)
        has_one_weight = params.channels_per_group.equals(params.channels_per_weight)
        weight = self._load_weight(ctx, tile, channel, has_one_weight)
        dy_xhat_sum, dy_sum = (total * weight for total in self.load_group_result(ctx, group_index))
        mean_rstd = MeanRstd(*self.load_table(ctx, MEAN_RSTD_ROWS, column))
        element_count = ctx.params.reduction_size.to(self.scalar_type)
        return GradCoefficients.from_sums(mean_rstd, element_count, dy_sum, dy_xhat_sum)

    def get_thread_coefficients(
        self, ctx: KernelContext, tile: BlockTile, thread_tile: ThreadTile
    ) -> list[Value]:
        return [
            *self.load_scale_shift(ctx, thread_tile),
            *self.get_reduced_coefficients(ctx, tile, thread_tile),
        ]

    def store_results(
        self, fragment: Fragment, coefficients: Sequence[Value], sums: list[Value]
    ) -> list[Value]:
        operand_grads = fragment.store_input_grads(*split_dx_coefficients(coefficients))
        return fragment.accumulate_apply_grads(sums, operand_grads)

    def store_vector_results(
        self, fragment: Fragment, coefficients: Sequence[Value], sums: list[Value]
    ) -> list[Value]:
        if not self.pipeline.saved_grad:
            return self.store_results(fragment, coefficients, sums)
        scale_shift, grad_coefficients = split_dx_coefficients(coefficients)
        centered = fragment.compute_centered(scale_shift.mean_hi)
        grads = FragmentGrads(centered, fragment.load_value("dy"), {})
        operand_grads = fragment.store_input_grads(scale_shift, grad_coefficients, grads)
        return fragment.accumulate_apply_grads(sums, operand_grads)

    def count_groups_to_store(self, ctx: KernelContext, tile: BlockTile) -> Value:
        should_store = tile.block_rank.equals(0) & get_i32_params(
            ctx
        ).writes_weight_grads.not_equals(0)
        return where(should_store, tile.group_count, 0)

    def store_group_outputs(self, ctx: KernelContext, tile: BlockTile, group_index: Value) -> None:
        index = self.get_statistics_index(ctx, tile, group_index)
        valid_lanes = make_constant("i32", 1)
        for grad_index, grad in enumerate(self.load_group_result(ctx, group_index)):
            self.get_args(ctx).store_reduced_grad(
                make_constant("i32", grad_index), index, grad, valid_lanes
            )
