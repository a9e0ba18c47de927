"""The store loop of a kernel with a `paired_rotation`, which stores both columns of a pair at once.

A range of k takes the pairs whose first column it has, so tasks that split a row can run in place.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.rotation import HeadCoord, pair_fragments
from primkey.primitives.codegen.values import Value
from primkey.primitives.cpu.codegen.frontend import Int64, as_value, device_function, intrinsic
from primkey.primitives.cpu.params import CACHE_LINE_BYTES
from primkey.primitives.keys import Rotation
from primkey.primitives.utils.integer_math import next_power_of_two

from .context import KernelContext, ReduceLoop, SegmentBatch, StoreLoop, VectorCoord
from .kernel_builder import KernelBuilder
from .lane_reduction import AccumulatorBuffer

type _Head = tuple[Int64, Int64, Int64]  # (i, j, head)


def build_rotary_store_loop[Batch, Coefficients](
    builder: KernelBuilder,
    op: Rotation,
    emit_coefficients: Callable[[KernelContext, Batch, Int64], Coefficients],
    emit_store: Callable[[KernelContext, Fragment, Coefficients], None],
) -> StoreLoop[Batch]:
    """Build the loop that `build_store_loop` describes, head by head."""
    head_size, rotary_width = op.head_size, op.width
    has_unrotated_columns = rotary_width < head_size
    offsets = (0,) if op.interleaved else (0, op.partner_distance)  # of the fragments of a pair
    first_columns = rotary_width // len(offsets)
    useful_lanes = max(next_power_of_two(first_columns), builder.lanes)
    lanes = min(builder.unrolled_width // len(offsets), useful_lanes)
    has_tails = op.granularity % lanes != 0
    # A cache line that gets both kinds of store is slow, so all vectors must be aligned.
    item_sizes = [builder.item_bytes[name] for name in builder.non_temporal_outputs]
    allows_non_temporal = not has_tails and all(
        op.granularity * size % CACHE_LINE_BYTES == 0 and lanes * size >= 16 for size in item_sizes
    )
    load_coefficients = intrinsic(emit_coefficients)

    def build_column_range(
        is_rotated: bool, is_non_temporal: bool
    ) -> Callable[[KernelContext, _Head, Coefficients, Int64, Int64], None]:
        @intrinsic
        def store_columns(
            ctx: KernelContext,
            head_index: _Head,
            coefficients: Coefficients,
            column: Int64,
            valid_lanes: Int64 | None,
        ) -> None:
            i, j, head = head_index
            k = head * head_size + column
            coords = (VectorCoord(i, j, k + n, valid_lanes) for n in offsets[: 1 + is_rotated])
            fragments = [builder.make_fragment(ctx, at, lanes, is_non_temporal) for at in coords]
            pair_fragments(fragments, HeadCoord(as_value(head), as_value(column), is_rotated))
            for fragment in fragments:
                emit_store(ctx, fragment, coefficients)
                builder.prefetch_next_tile(ctx, fragment)

        @device_function
        def store_range(
            ctx: KernelContext, head: _Head, coefficients: Coefficients, column: Int64, end: Int64
        ) -> None:
            while column + lanes <= end:
                store_columns(ctx, head, coefficients, column, None)
                column += lanes
            if has_tails and column < end:
                store_columns(ctx, head, coefficients, column, end - column)

        return store_range

    def build_row_loop(
        is_non_temporal: bool,
    ) -> Callable[[KernelContext, Coefficients, Int64, Int64, Int64, Int64], None]:
        store_rotated = build_column_range(True, is_non_temporal)
        store_unrotated = build_column_range(False, is_non_temporal)

        @device_function
        def store_row(
            ctx: KernelContext,
            coefficients: Coefficients,
            i: Int64,
            j: Int64,
            k_start: Int64,
            k_end: Int64,
        ) -> None:
            head = k_start // head_size
            while head * head_size < k_end:
                start, end = max(k_start - head * head_size, 0), k_end - head * head_size
                store_rotated(ctx, (i, j, head), coefficients, start, min(end, first_columns))
                if has_unrotated_columns:
                    start = max(start, rotary_width)
                    store_unrotated(ctx, (i, j, head), coefficients, start, min(end, head_size))
                head += 1

        return store_row

    @intrinsic
    def is_aligned(ctx: KernelContext, i: Int64, j: Int64, k: Int64) -> Value:
        addresses = (
            builder.get_args(ctx).get_address(arg_name, as_value(i), as_value(j), as_value(k))
            for arg_name in builder.non_temporal_outputs
        )
        return (reduce(Value.__or__, addresses) & CACHE_LINE_BYTES - 1).equals(0)

    store_cached_row = build_row_loop(is_non_temporal=False)
    store_non_temporal_row = build_row_loop(is_non_temporal=True)

    @device_function
    def store_segments(
        ctx: KernelContext,
        batch: Batch,
        i: Int64,
        j: Int64,
        j_end: Int64,
        k_start: Int64,
        k_end: Int64,
    ) -> None:
        while j < j_end:
            coefficients = load_coefficients(ctx, batch, j)
            if (
                allows_non_temporal
                and ctx.params.use_non_temporal
                and is_aligned(ctx, i, j, k_start)
            ):
                store_non_temporal_row(ctx, coefficients, i, j, k_start, k_end)
            else:
                store_cached_row(ctx, coefficients, i, j, k_start, k_end)
            j += 1

    return store_segments


def build_rotary_reduce_loop[Coefficients](
    builder: KernelBuilder,
    op: Rotation,
    buffer: AccumulatorBuffer,
    emit_coefficients: Callable[[KernelContext, SegmentBatch, Int64], Coefficients],
    emit_accumulate: Callable[[KernelContext, Fragment, Coefficients, list[Value]], list[Value]],
) -> ReduceLoop:
    """Build the loop that `build_reduce_loop` describes, for an `emit_accumulate` that stores."""

    def load_constants(
        ctx: KernelContext, batch: SegmentBatch, j: Int64
    ) -> tuple[Coefficients, Value, Int64]:
        return emit_coefficients(ctx, batch, j), batch.accumulators, j - batch.first_j

    def accumulate_fragment(
        ctx: KernelContext, fragment: Fragment, constants: tuple[Coefficients, Value, Int64]
    ) -> None:
        coefficients, accumulators, segment = constants
        sums = emit_accumulate(ctx, fragment, coefficients, buffer.make_zeros(fragment.lanes))
        buffer.accumulate_segment(accumulators, segment, sums)

    store_segments = build_rotary_store_loop(builder, op, load_constants, accumulate_fragment)
    clear_accumulators = buffer.clear

    @device_function
    def reduce_segments(
        ctx: KernelContext,
        batch: SegmentBatch,
        i_start: Int64,
        i_end: Int64,
        j: Int64,
        j_end: Int64,
        k_start: Int64,
        k_end: Int64,
    ) -> None:
        for segment in range(j - batch.first_j, j_end - batch.first_j):
            clear_accumulators(batch.accumulators, segment)
        for i in range(i_start, i_end):
            store_segments(ctx, batch, i, j, j_end, k_start, k_end)

    return reduce_segments
