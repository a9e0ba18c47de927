"""The compile-time properties of a CPU normalization kernel, and emitters for its memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from primkey.primitives.codegen.coefficient_table import SCALE_SHIFT_ROWS, load_rows, store_rows
from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs, get_compute_type
from primkey.primitives.codegen.moments import ScaleShift
from primkey.primitives.codegen.values import SCALAR_TYPE_BYTES, Value
from primkey.primitives.cpu import traits
from primkey.primitives.cpu.codegen.emitter import emit_if, prefetch_line
from primkey.primitives.cpu.codegen.frontend import Int64, as_int, as_value
from primkey.primitives.cpu.params import CACHE_LINE_BYTES
from primkey.primitives.keys import CpuTarget, CpuVariant, NormKernel, Pattern
from primkey.primitives.lowering.layout import AFFINE_ARGS
from primkey.primitives.lowering.operand_grads import list_unread_operands

from .context import KernelContext, RowBlock, VectorCoord

OUTPUT_PREFETCH_DISTANCE = 256  # in elements


class TableColumn(NamedTuple):
    """A column of a table in memory: its address in row 0, and the bytes between rows."""

    address: Value
    pitch: Value


class KernelBuilder:
    """What the functions of one kernel share. Methods emit IR, so only intrinsics call them."""

    def __init__(self, kernel: NormKernel, target: CpuTarget, variant: CpuVariant | None) -> None:
        self.kernel = kernel
        self.variant = variant
        self.scalar_type = get_compute_type(kernel)
        self.scalar_bytes = SCALAR_TYPE_BYTES[self.scalar_type]
        self.lanes = target.vector_bytes // self.scalar_bytes
        self.is_channels_last = kernel.is_channels_last
        self.is_layer_norm = kernel.pattern is Pattern.layer
        self.has_16_vector_registers = traits.has_16_vector_registers(target)
        self.is_compute_bound = traits.count_compute_bound_ops(kernel) > 0
        self.grad_rows = range(len(kernel.reduced_grads))  # one table row per reduced gradient

        self.item_bytes = {operand.role: operand.dtype.bits // 8 for operand in kernel.operands}
        contiguous_args = traits.list_contiguous_args(kernel)
        self.outputs = traits.list_outputs(kernel)
        self.non_temporal_outputs = traits.list_non_temporal_outputs(kernel, target)
        self.affine_args = [name for name in contiguous_args if name in AFFINE_ARGS]
        skipped_args = *self.affine_args, "sum", *list_unread_operands(kernel)
        self.prefetched_args = [name for name in contiguous_args if name not in skipped_args]

        # The elements per iteration of an unrolled loop: `statistics_width` in the forward
        # reduction, else `unrolled_width`. The sums and coefficients of four vectors spill from 16
        # registers, but with two an activation or a conversion is bound by its latency, and an
        # iteration stores only part of a cache line.
        converted_args = {
            name for name, item_bytes in self.item_bytes.items() if item_bytes < self.scalar_bytes
        }
        would_spill = self.has_16_vector_registers and "x" not in converted_args
        self.statistics_width = self.lanes * (2 if would_spill else 4)
        is_latency_bound = self.is_compute_bound or converted_args.intersection(self.outputs)
        self.unrolled_width = 4 * self.lanes if is_latency_bound else self.statistics_width

    def get_args(self, ctx: KernelContext) -> KernelArgs:
        return KernelArgs(self.kernel, [as_value(slot) for slot in ctx.arg_slots])

    def make_fragment(
        self, ctx: KernelContext, coord: VectorCoord, lanes: int, is_non_temporal: bool = False
    ) -> Fragment:
        """Return the `lanes` elements at `coord`."""
        i, j, k, valid_lanes = coord
        return Fragment(
            self.get_args(ctx),
            Coord(as_value(i), as_value(j), as_value(k), as_value(valid_lanes)),
            lanes,
            self.non_temporal_outputs if is_non_temporal else (),
        )

    def load_coefficients(
        self,
        ctx: KernelContext,
        rows: Sequence[int],
        channel: Int64,
        lanes: int = 1,
        valid_lanes: Int64 | None = None,
    ) -> list[Value]:
        """Load `rows` of the coefficient table, for `lanes` channels from `channel` on."""
        return self.load_table(self._locate_coefficients(ctx, channel), rows, lanes, valid_lanes)

    def store_coefficients(
        self,
        ctx: KernelContext,
        rows: Sequence[int],
        channel: Int64,
        values: Sequence[Value],
        valid_lanes: Int64 | None,
    ) -> None:
        store_table(self._locate_coefficients(ctx, channel), rows, values, valid_lanes)

    def load_scale_shift(
        self, ctx: KernelContext, k: Int64, lanes: int, valid_lanes: Int64 | None
    ) -> ScaleShift:
        """Load the coefficients of the channels from `k` on, in the channels-last pattern."""
        channel = k - ctx.first_channel
        return ScaleShift(
            *self.load_coefficients(ctx, SCALE_SHIFT_ROWS, channel, lanes, valid_lanes)
        )

    def load_table(
        self, column: TableColumn, rows: Sequence[int], lanes: int, valid_lanes: Int64 | None
    ) -> list[Value]:
        """Load a vector of the compute type from each of `rows`."""
        return load_rows(*column, rows, self.scalar_type, lanes, as_value(valid_lanes))

    def _locate_coefficients(self, ctx: KernelContext, channel: Int64) -> TableColumn:
        return make_column(ctx.scratch + channel * self.scalar_bytes, ctx.params.coefficients_pitch)

    def locate_partials(self, ctx: KernelContext, partial: Int64, channel: Int64) -> TableColumn:
        """Locate partial sums. Each chunk has `fold_factor` of them for every channel."""
        params = ctx.params
        start = ctx.scratch + params.partials_offset
        offset = (partial * params.work_item_channels + channel) * self.scalar_bytes
        return make_column(start + offset, params.partials_pitch)

    def locate_chunk_partials(self, ctx: KernelContext, chunk: Int64, k: Int64) -> TableColumn:
        """Locate the partial sums of column `k` of `chunk`, in the channels-last pattern."""
        return self.locate_partials(ctx, chunk * ctx.params.fold_factor, k - ctx.first_channel)

    def locate_partial_grads(self, ctx: KernelContext, row: Int64, column: Int64) -> TableColumn:
        """Locate partial weight gradients in the workspace. The pitch is between gradients."""
        params = ctx.params
        return make_column(
            ctx.workspace + row * params.partial_grad_pitch + column * self.scalar_bytes,
            params.partial_grad_rows * params.partial_grad_pitch,
        )

    def _prefetch_args(
        self, fragment: Fragment, arg_names: Iterable[str], offsets: tuple[Int64, Int64, Int64]
    ) -> None:
        """Prefetch `arg_names` at the index of `fragment` plus `offsets`."""
        i, j, k = offsets
        for arg_name in arg_names:
            stride_i, stride_j = fragment.kernel_args.strides[arg_name]
            distance = stride_i * i + stride_j * j + k * self.item_bytes[arg_name]
            start = fragment.get_address(arg_name) + distance
            for offset in range(0, fragment.lanes * self.item_bytes[arg_name], CACHE_LINE_BYTES):
                prefetch_line(start + offset)

    def _list_loaded_inputs(self, fragment: Fragment) -> list[str]:
        return [name for name in self.prefetched_args if name in fragment.loaded_bits]

    def prefetch_inputs(self, fragment: Fragment, distance: Int64, skew: Int64 = 0) -> None:
        """Prefetch `distance + skew` elements ahead of each input that `fragment` has loaded.

        A `distance` of 0 disables it. LLVM unswitches the loops that are short enough to gain.
        """
        with emit_if(as_value(distance).not_equals(0)):
            offsets = 0, 0, distance + skew
            self._prefetch_args(fragment, self._list_loaded_inputs(fragment), offsets)

    def prefetch_next_tile(self, ctx: KernelContext, fragment: Fragment) -> None:
        """Prefetch the inputs that `fragment` has loaded, at the offsets of the apply phase.

        A layer norm also prefetches the outputs that never take non-temporal stores.
        """
        params = ctx.params
        i, j, k = params.apply_prefetch_i, params.apply_prefetch_j, params.apply_prefetch_distance
        with emit_if(as_value(i | j | k).not_equals(0)):
            self._prefetch_args(fragment, self._list_loaded_inputs(fragment), (i, j, k))
            if self.is_layer_norm:
                outputs = [name for name in self.outputs if name not in self.non_temporal_outputs]
                self._prefetch_args(fragment, outputs, (0, 0, OUTPUT_PREFETCH_DISTANCE))

    def prefetch_next_block(self, ctx: KernelContext, fragment: Fragment, block: RowBlock) -> None:
        """Prefetch the next block in memory order, while `block` is read column by column."""
        params = ctx.params
        j, k = as_int(fragment.coord.j), as_int(fragment.coord.k)
        row_skew = (j - block.j_start) * (
            params.channel_count * params.fold_factor - fragment.lanes
        )
        column_skew = (k - ctx.first_channel) * (block.j_end - block.j_start - 1)
        skew = (column_skew - row_skew) * params.prefetch_in_memory_order
        self.prefetch_inputs(fragment, params.reduce_prefetch_distance, skew)


def make_column(address: Int64, pitch: Int64) -> TableColumn:
    return TableColumn(as_value(address), as_value(pitch))


def store_table(
    column: TableColumn, rows: Sequence[int], values: Sequence[Value], valid_lanes: Int64 | None
) -> None:
    """Store one of `values` in each of `rows`."""
    store_rows(*column, rows, values, as_value(valid_lanes))
