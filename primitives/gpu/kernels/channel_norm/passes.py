"""What the forward and backward channel norm kernels share: the interface, and shared memory.

Besides the pipeline buffers, a block's shared memory holds:

- the sums of each thread;
- arrays of partial results: per channel, per reduction group in this block, and per reduction group
  combined over the block group;
- a coefficient table, with one row per coefficient and one column per channel. In channels-last
  tensors with few channels, `fold_factor` positions form one row, and the columns repeat.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from primkey.primitives.codegen.coefficient_table import (
    MEAN_RSTD_ROWS,
    SCALE_SHIFT_ROWS,
    load_rows,
    store_rows,
)
from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs, get_compute_type
from primkey.primitives.codegen.moments import MeanVariance, ScaleShift
from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    Value,
    build_vector,
    load,
    store,
    where,
)
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import (
    RUNNING_STATISTICS_ARGS,
    KernelContext,
    get_i32_params,
    make_predicate,
    to_i64,
)
from primkey.primitives.gpu.kernels.reduction.weight_grads import (
    PartialRow,
    get_partial_grad_address,
    store_partial_grad,
)
from primkey.primitives.keys import GpuVariant, NormKernel
from primkey.primitives.lowering.layout import AFFINE_ARGS
from primkey.primitives.lowering.operand_grads import split_reduced_grads

from .pipeline import MultistagePipeline
from .tiles import BlockTile, ThreadTile


class ReducePass(NamedTuple):
    """The device functions that start a thread's loads, and store its sums in shared memory."""

    fill_pipeline: Callable[[KernelContext, ThreadTile], None]
    reduce_thread_tile: Callable[[KernelContext, ThreadTile], None]


class NormPasses(ABC):
    """The emitters that define what one direction reduces and applies.

    A `channel` or `group_index` counts from the start of the block's tile. `valid_lanes` predicates
    a load: the lanes from that index on read as zero.
    """

    field_count: int  # the values in a partial result
    sum_count: int  # the plain sums in a partial result, or 0 if it is a `Moments`
    coefficient_rows: tuple[int, ...]  # the table rows that `compute_coefficients` returns

    def __init__(self, kernel: NormKernel, variant: GpuVariant) -> None:
        self.kernel = kernel
        self.variant = variant
        self.pipeline = MultistagePipeline(kernel, variant)
        self.scalar_type = get_compute_type(kernel)
        self.item_bytes = SCALAR_TYPE_BYTES[self.scalar_type]
        self.is_channels_last = kernel.is_channels_last
        self.channels_per_thread = variant.vector if self.is_channels_last else 1
        self.reduce_grad_indices, self.apply_grad_indices = split_reduced_grads(kernel)

    def get_args(self, ctx: KernelContext) -> KernelArgs:
        return KernelArgs(self.kernel, ctx.arguments)

    def _get_table_address(self, ctx: KernelContext, column: Value) -> Value:
        table = ctx.shared_base.to("i32") + get_i32_params(ctx).coefficients_offset
        return table + column * self.item_bytes

    def load_table(
        self, ctx: KernelContext, rows: Sequence[int], column: Value, lanes: int = 1
    ) -> list[Value]:
        """Load `lanes` columns from `column` on, from `rows` of the coefficient table."""
        address = self._get_table_address(ctx, column)
        pitch = get_i32_params(ctx).coefficients_pitch
        return load_rows(address, pitch, rows, self.scalar_type, lanes, None, "shared")

    def store_table(
        self, ctx: KernelContext, rows: Sequence[int], column: Value, values: Sequence[Value]
    ) -> None:
        address = self._get_table_address(ctx, column)
        store_rows(address, get_i32_params(ctx).coefficients_pitch, rows, values, None, "shared")

    def _get_thread_sums_address(
        self, ctx: KernelContext, column: Value, rank: Value, pitch: Value
    ) -> Value:
        # Adjacent threads store to adjacent addresses, which avoids bank conflicts.
        major, minor = (rank, column) if self.is_channels_last else (column, rank)
        base = ctx.shared_base.to("i32") + get_i32_params(ctx).thread_sums_offset
        return base + major * pitch + minor * self.item_bytes

    def store_thread_sums(
        self, ctx: KernelContext, thread_tile: ThreadTile, sums: Sequence[Value]
    ) -> None:
        params = get_i32_params(ctx)
        address = self._get_thread_sums_address(
            ctx, thread_tile.column, thread_tile.rank, params.thread_sums_row_bytes
        )
        store_rows(address, params.thread_sums_pitch, range(len(sums)), sums, None, "shared")

    def load_thread_sums(
        self, ctx: KernelContext, channel: Value, index: Value, sum_count: int, valid_lanes: Value
    ) -> list[Value]:
        """Load the `index`th sums of `channel`. Each of its threads stored `fold_factor`."""
        params = get_i32_params(ctx)
        address = self._get_thread_sums_address(ctx, channel, index, params.thread_sums_entry_bytes)
        return load_rows(
            address,
            params.thread_sums_pitch,
            range(sum_count),
            self.scalar_type,
            1,
            valid_lanes,
            "shared",
        )

    def _get_partial_address(self, ctx: KernelContext, array_offset: Value, index: Value) -> Value:
        return (
            ctx.shared_base.to("i32") + array_offset + index * (self.field_count * self.item_bytes)
        )

    def load_partial(
        self,
        ctx: KernelContext,
        array_offset: Value,
        index: Value,
        valid_lanes: Value | None = None,
    ) -> Value:
        """Load the fields of partial result `index` of a shared memory array, as one vector."""
        address = self._get_partial_address(ctx, array_offset, index)
        return load(address, self.scalar_type, self.field_count, valid_lanes, "shared")

    def store_partial(
        self, ctx: KernelContext, array_offset: Value, index: Value, fields: Sequence[Value]
    ) -> None:
        address = self._get_partial_address(ctx, array_offset, index)
        store(address, instructions.concatenate_vectors(list(fields)), None, "shared")

    def unpack_partial(self, vector: Value) -> list[Value]:
        return [vector.select_lanes([field]) for field in range(self.field_count)]

    def load_group_result(self, ctx: KernelContext, group_index: Value) -> list[Value]:
        """Load the result of a reduction group, combined over all of its blocks."""
        array_offset = get_i32_params(ctx).combined_sums_offset
        return self.unpack_partial(self.load_partial(ctx, array_offset, group_index))

    def locate_column(self, ctx: KernelContext, column: Value) -> tuple[Value, Value]:
        """Return the channel and the group index of `column` of the coefficient table."""
        params = get_i32_params(ctx)
        channel = column
        if self.is_channels_last:
            _, channel = fast_divmod(column, params.tile_channels, ctx.params.tile_channels_divmod)
        group_index, _ = fast_divmod(
            channel, params.channels_per_group, ctx.params.channels_per_group_divmod
        )
        return channel, group_index

    def get_statistics_index(
        self, ctx: KernelContext, tile: BlockTile, group_index: Value
    ) -> Value:
        """Return the index of a reduction group in the mean and variance arrays."""
        params = get_i32_params(ctx)
        first_group, _ = fast_divmod(
            tile.first_channel, params.channels_per_group, ctx.params.channels_per_group_divmod
        )
        sample_start = to_i64(tile.sample_index) * to_i64(params.groups_per_sample)
        return sample_start + to_i64(first_group + group_index)

    def get_weight_index(self, ctx: KernelContext, tile: BlockTile, channel: Value) -> Value:
        """Return the index of `channel` in the weight and bias arrays."""
        weight_index, _ = fast_divmod(
            tile.first_channel + channel,
            get_i32_params(ctx).channels_per_weight,
            ctx.params.channels_per_weight_divmod,
        )
        return to_i64(weight_index)

    def load_given_statistics(
        self, ctx: KernelContext, tile: BlockTile, group_index: Value
    ) -> MeanVariance:
        index = self.get_statistics_index(ctx, tile, group_index)
        return self.get_args(ctx).load_statistics(index, 1, None)

    def fill_table_from_statistics(
        self, ctx: KernelContext, tile: BlockTile, column: Value
    ) -> None:
        """Fill `column` of the coefficient table from the mean and variance that are inputs."""
        channel, group_index = self.locate_column(ctx, column)
        kernel_args = self.get_args(ctx)
        weight_index = self.get_weight_index(ctx, tile, channel)
        mean_rstd = kernel_args.compute_mean_rstd(
            self.load_given_statistics(ctx, tile, group_index)
        )
        scale_shift = kernel_args.compute_scale_shift(mean_rstd, weight_index, 1, None)
        self.store_table(ctx, SCALE_SHIFT_ROWS, column, scale_shift)
        if self.kernel.backward:
            self.store_table(ctx, MEAN_RSTD_ROWS, column, mean_rstd)

    def prefetch_weights(self, ctx: KernelContext, tile: BlockTile, column: Value) -> None:
        """Prefetch the per-channel inputs of `column`, which are needed after the reduction."""
        channel, _ = self.locate_column(ctx, column)
        kernel_args = self.get_args(ctx)
        weight_index = self.get_weight_index(ctx, tile, channel)
        for arg_name in (*AFFINE_ARGS, *RUNNING_STATISTICS_ARGS):
            if arg_name in kernel_args:
                instructions.prefetch_to_l2(kernel_args.get_vector_address(arg_name, weight_index))

    def load_hoisted_operands(
        self, ctx: KernelContext, tile: BlockTile, thread_tile: ThreadTile
    ) -> ThreadTile:
        """Return `thread_tile` with the values of `variant.hoisted` at the thread's channels."""
        if not self.variant.hoisted:
            return thread_tile
        is_active = make_predicate(thread_tile.column >= 0)
        fragments = []
        for lane in range(self.channels_per_thread):
            channel, _ = self.locate_column(ctx, thread_tile.column + lane)
            index = self.get_weight_index(ctx, tile, channel)
            # Whichever of j and k is not the operand's channel has a stride of 0.
            coord = Coord(to_i64(tile.sample_index), index, index, is_active)
            fragments.append(Fragment(self.get_args(ctx), coord, 1))
        values = [
            build_vector([fragment.load_value(arg_name) for fragment in fragments])
            for arg_name in self.variant.hoisted
        ]
        return thread_tile._replace(hoisted_values=values)

    def load_scale_shift(self, ctx: KernelContext, thread_tile: ThreadTile) -> ScaleShift:
        return ScaleShift(
            *self.load_table(ctx, SCALE_SHIFT_ROWS, thread_tile.column, self.channels_per_thread)
        )

    def fill_table_from_sums(self, ctx: KernelContext, tile: BlockTile, column: Value) -> None:
        self.store_table(
            ctx, self.coefficient_rows, column, self.compute_coefficients(ctx, tile, column)
        )

    def get_reduced_coefficients(
        self, ctx: KernelContext, tile: BlockTile, thread_tile: ThreadTile
    ) -> Sequence[Value]:
        """Return `compute_coefficients` of the thread's channels.

        A channels-first thread has one channel. It computes them itself, which saves a barrier.
        """
        if self.is_channels_last:
            return self.load_table(
                ctx, self.coefficient_rows, thread_tile.column, self.variant.vector
            )
        return self.compute_coefficients(ctx, tile, thread_tile.column)

    def store_partial_grads(
        self,
        ctx: KernelContext,
        tile: BlockTile,
        channel: Value,
        grad_indices: range,
        grads: Sequence[Value],
    ) -> None:
        """Store the tile's sums `grads` of `channel` in its row of partial weight gradients."""
        params = get_i32_params(ctx)
        sample_index = where(params.grad_vector_count > 1, tile.sample_index, 0)
        first_block = (tile.sample_index - sample_index) * params.batch_spatial_tile_count
        partial_row = PartialRow(sample_index, first_block + tile.batch_spatial_tile)
        for grad_index, grad in zip(grad_indices, grads, strict=True):
            byte_offset = to_i64(tile.first_channel + channel) * self.item_bytes
            address = get_partial_grad_address(ctx, grad_index, partial_row, byte_offset)
            store_partial_grad(ctx, address, grad, params.writes_weight_grads.equals(0))

    def store_vector_results(
        self, fragment: Fragment, coefficients: Sequence[Value], sums: list[Value]
    ) -> list[Value]:
        """Run `store_results` on a `fragment` that comes from the pipeline."""
        return self.store_results(fragment, coefficients, sums)

    @abstractmethod
    def build_reduce_pass(self) -> ReducePass:
        """Build the pass in which each thread sums its own elements."""

    @abstractmethod
    def load_thread_partial(
        self, ctx: KernelContext, tile: BlockTile, channel: Value, index: Value, valid_lanes: Value
    ) -> Sequence[Value]:
        """Load the `index`th thread's result for `channel`, or zeros if `valid_lanes` <= 0."""

    @abstractmethod
    def finalize_channel(
        self, ctx: KernelContext, tile: BlockTile, channel: Value, sums: Sequence[Value]
    ) -> Sequence[Value]:
        """Return the partial result of `channel`, given the `sums` over its threads."""

    @abstractmethod
    def compute_coefficients(
        self, ctx: KernelContext, tile: BlockTile, column: Value
    ) -> Sequence[Value]:
        """Return the coefficients of `column` that depend on the result of its reduction group."""

    @abstractmethod
    def get_thread_coefficients(
        self, ctx: KernelContext, tile: BlockTile, thread_tile: ThreadTile
    ) -> Sequence[Value]:
        """Return all coefficients that `store_results` needs for the thread's channels."""

    @abstractmethod
    def store_results(
        self, fragment: Fragment, coefficients: Sequence[Value], sums: list[Value]
    ) -> list[Value]:
        """Compute and store y or dx for `fragment`. Return `sums`, the apply pass's, updated."""

    @abstractmethod
    def count_groups_to_store(self, ctx: KernelContext, tile: BlockTile) -> Value:
        """Return how many groups this block stores outputs of. Only block rank 0 stores any."""

    @abstractmethod
    def store_group_outputs(self, ctx: KernelContext, tile: BlockTile, group_index: Value) -> None:
        """Store the per-group outputs: statistics, or the gradients of weight and bias."""
