"""The apply task of a layer or RMS norm that computes the scale of each row or block of y.

A first sweep reduces the largest magnitudes of `lanes` rows or blocks, which gives one vector of
scales. A second sweep quantizes and stores.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from primkey.primitives.codegen.coefficient_table import MEAN_RSTD_ROWS
from primkey.primitives.codegen.conversions import get_storage_type
from primkey.primitives.codegen.dynamic_scales import compute_dynamic_scale, to_stored_scale
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.moments import MeanRstd
from primkey.primitives.codegen.values import Value, apply_op, load, store
from primkey.primitives.cpu.codegen.emitter import allocate_stack
from primkey.primitives.cpu.codegen.frontend import Int64, as_value, device_function, intrinsic
from primkey.primitives.cpu.traits import get_cached_input_dtype
from primkey.primitives.keys.quant import MX_BLOCK_SIZE

from .context import KernelContext, SegmentBatch, TaskFunction, Tile, VectorCoord
from .input_cache import load_cached_input
from .kernel_builder import KernelBuilder
from .lane_reduction import AccumulatorBuffer
from .tasks import build_apply_task, build_batch_task
from .vector_loops import build_reduce_loop, build_store_loop

_SCALE_BYTES = 4  # of each field of a `DynamicScale`

# (ctx, accumulators, scales, count, i, j, k)
type _ScaleWriter = Callable[[KernelContext, Value, Value, Int64, Int64, Int64, Int64], None]


class _BlockBatch(NamedTuple):
    """Consecutive blocks of one row, from column `first_k` on."""

    first_k: Int64
    outputs: Value  # the address of their y before quantization
    sums: Value  # the address of the bits of their residual sum, if that is an output
    inverse_scales: Value  # the address of one f32 per block


def build_scaled_task(builder: KernelBuilder) -> TaskFunction:
    """Build the apply task for per-row or per-block dynamic scales."""
    buffer = AccumulatorBuffer("max", "i32", builder.lanes, 1)
    build_task = _build_block_task if builder.kernel.columns_per_scale else _build_row_task
    return build_task(builder, buffer, _build_scale_writer(builder, buffer))


def _load_mean_rstd(builder: KernelBuilder, ctx: KernelContext, j: Int64) -> MeanRstd:
    return MeanRstd(*builder.load_coefficients(ctx, MEAN_RSTD_ROWS, j - ctx.first_channel))


def _build_scale_allocator(builder: KernelBuilder) -> Callable[[], Value]:
    """Build the allocation of a vector of inverse scales, followed by a vector of their bits."""
    return intrinsic(lambda: allocate_stack(2 * _SCALE_BYTES * builder.lanes))


def _build_scale_writer(builder: KernelBuilder, buffer: AccumulatorBuffer) -> _ScaleWriter:
    """Build the function that stores the scales of `count` rows or blocks, from (i, j, k) on.

    It leaves their inverses at the address `scales`.
    """
    block_size = builder.kernel.columns_per_scale
    vector_bytes = _SCALE_BYTES * builder.lanes

    @intrinsic
    def compute_scales(
        ctx: KernelContext, accumulators: Value, scales: Value, count: Int64
    ) -> None:
        (abs_max_bits,) = buffer.reduce_segments(accumulators, count)
        bits, inverse = compute_dynamic_scale(builder.get_args(ctx), abs_max_bits)
        store(scales, inverse)
        store(scales + vector_bytes, bits)

    @intrinsic
    def store_scale(
        ctx: KernelContext, scales: Value, index: Int64, i: Int64, j: Int64, k: Int64
    ) -> None:
        kernel_args = builder.get_args(ctx)
        coord = (i, j, k + index * block_size) if block_size else (i, j + index, k)
        bits = load(scales + (index * _SCALE_BYTES + vector_bytes), "i32")
        address = kernel_args.get_scale_address(*map(as_value, coord))
        store(address, to_stored_scale(kernel_args, bits))

    @device_function
    def store_scales(
        ctx: KernelContext,
        accumulators: Value,
        scales: Value,
        count: Int64,
        i: Int64,
        j: Int64,
        k: Int64,
    ) -> None:
        compute_scales(ctx, accumulators, scales, count)
        for index in range(count):
            store_scale(ctx, scales, index, i, j, k)

    return store_scales


def _build_row_task(
    builder: KernelBuilder, buffer: AccumulatorBuffer, store_scales: _ScaleWriter
) -> TaskFunction:
    """Build the task for per-row scales, in which the first tile of a row processes all of it."""
    allocate_scales = _build_scale_allocator(builder)

    def load_mean_rstd(ctx: KernelContext, batch: SegmentBatch, j: Int64) -> MeanRstd:
        return _load_mean_rstd(builder, ctx, j)

    def accumulate_abs_max(
        ctx: KernelContext, fragment: Fragment, mean_rstd: MeanRstd, maxima: list[Value]
    ) -> list[Value]:
        abs_bits = fragment.compute_abs_bits(fragment.compute_output(mean_rstd))
        return [apply_op("max", abs_max, abs_bits) for abs_max in maxima]

    def load_row_constants(
        ctx: KernelContext, batch: SegmentBatch, j: Int64
    ) -> tuple[MeanRstd, Value]:
        assert batch.scalars is not None
        inverse_scale = load(batch.scalars + (j - batch.first_j) * _SCALE_BYTES, "f32")
        return _load_mean_rstd(builder, ctx, j), inverse_scale

    def store_output(
        ctx: KernelContext, fragment: Fragment, row_constants: tuple[MeanRstd, Value]
    ) -> None:
        mean_rstd, inverse_scale = row_constants
        fragment.store_output(fragment.compute_output(mean_rstd), inverse_scale)

    reduce_rows = build_reduce_loop(
        builder, buffer, load_mean_rstd, accumulate_abs_max, builder.unrolled_width
    )
    store_rows = build_store_loop(builder, load_row_constants, store_output)

    @device_function
    def apply_batch(
        ctx: KernelContext, tile: Tile, accumulators: Value, j: Int64, j_end: Int64
    ) -> None:
        if tile.spatial_start == 0:
            i, row_width = tile.sample_start, ctx.params.spatial_size
            scales = allocate_scales()
            batch = SegmentBatch(j, accumulators, scales, 0)
            reduce_rows(ctx, batch, i, i + 1, j, j_end, 0, row_width)
            store_scales(ctx, accumulators, scales, j_end - j, i, j, 0)
            store_rows(ctx, batch, i, j, j_end, 0, row_width)

    return build_batch_task(builder, buffer, apply_batch)


def _build_block_task(
    builder: KernelBuilder, buffer: AccumulatorBuffer, store_scales: _ScaleWriter
) -> TaskFunction:
    """Build the task for block scales. Between the sweeps, y and the sum stay on the stack."""
    block_size = builder.kernel.columns_per_scale
    block_shift = block_size.bit_length() - 1
    batch_columns = builder.lanes * block_size
    width = MX_BLOCK_SIZE  # divides every block size
    allocate_accumulators, clear_accumulators = buffer.allocate, buffer.clear
    allocate_scales = _build_scale_allocator(builder)
    allocate_outputs = intrinsic(lambda: allocate_stack(batch_columns * builder.scalar_bytes))
    sum_bytes = builder.item_bytes.get("sum", 0)
    allocate_sums = intrinsic(lambda: allocate_stack(batch_columns * sum_bytes))
    load_mean_rstd = intrinsic(lambda ctx, j: _load_mean_rstd(builder, ctx, j))
    may_cache_input = get_cached_input_dtype(builder.kernel) is not None

    def buffer_output(
        is_cached: bool,
        ctx: KernelContext,
        coord: VectorCoord,
        mean_rstd: MeanRstd,
        batch: _BlockBatch,
        accumulators: Value,
    ) -> None:
        """Compute y at `coord` into `batch`, and reduce its magnitude into `accumulators`."""
        fragment = builder.make_fragment(ctx, coord, width)
        if is_cached:
            load_cached_input(ctx, fragment)
        y = fragment.compute_output(mean_rstd)
        offset = coord.k - batch.first_k
        store(batch.outputs + offset * builder.scalar_bytes, y)
        if sum_bytes:
            store(batch.sums + offset * sum_bytes, fragment.compute_input_bits())
        abs_bits = fragment.compute_abs_bits(y)
        buffer.accumulate_segment(accumulators, offset >> block_shift, [abs_bits])
        builder.prefetch_next_tile(ctx, fragment)

    def store_output(ctx: KernelContext, fragment: Fragment, batch: _BlockBatch) -> None:
        offset = fragment.coord.k - as_value(batch.first_k)
        y = load(batch.outputs + offset * builder.scalar_bytes, builder.scalar_type, width)
        if sum_bytes:
            sum_type = get_storage_type(fragment.kernel_args.operands["sum"].dtype)
            fragment.input_bits = load(batch.sums + offset * sum_bytes, sum_type, width)
        inverse_scale = load(batch.inverse_scales + (offset >> block_shift) * _SCALE_BYTES, "f32")
        fragment.store_output(y, inverse_scale)

    buffer_from_input = intrinsic(partial(buffer_output, False))
    buffer_from_cache = intrinsic(partial(buffer_output, may_cache_input))
    store_batch = build_store_loop(builder, lambda ctx, batch, j: batch, store_output, width)

    @device_function
    def store_segments(
        ctx: KernelContext,
        batch: None,
        i: Int64,
        j_start: Int64,
        j_end: Int64,
        k_start: Int64,
        k_end: Int64,
    ) -> None:
        accumulators = allocate_accumulators()
        scales = allocate_scales()
        outputs, sums = allocate_outputs(), allocate_sums()
        # A tile takes the blocks that start in it.
        first_column = (k_start + block_size - 1) & -block_size
        end_column = (k_end + block_size - 1) & -block_size
        for j in range(j_start, j_end):
            mean_rstd = load_mean_rstd(ctx, j)
            for k in range(first_column, end_column, batch_columns):
                column_count = min(batch_columns, end_column - k)
                block_count = column_count >> block_shift
                for block in range(block_count):
                    clear_accumulators(accumulators, block)
                block_batch = _BlockBatch(k, outputs, sums, scales)
                for column in range(k, k + column_count, width):
                    coord = VectorCoord(i, j, column, None)
                    if may_cache_input and ctx.params.input_cache_offset:
                        buffer_from_cache(ctx, coord, mean_rstd, block_batch, accumulators)
                    else:
                        buffer_from_input(ctx, coord, mean_rstd, block_batch, accumulators)
                store_scales(ctx, accumulators, scales, block_count, i, j, k)
                store_batch(ctx, block_batch, i, j, j + 1, k, k + column_count)

    return build_apply_task(builder, store_segments)
