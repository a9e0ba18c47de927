"""Vectorized loops along the contiguous index k: an unrolled body, then a masked tail.

The tails of a tile's segments have a separate loop. In one loop with the whole vectors, a short
segment spends more instructions on addresses and masks than on arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.values import Value, where
from primkey.primitives.cpu.codegen.emitter import prefetch_line
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_int,
    as_value,
    device_function,
    intrinsic,
)
from primkey.primitives.cpu.params import CACHE_LINE_BYTES, MIN_LONG_SEGMENT_SIZE

from .context import KernelContext, ReduceLoop, SegmentBatch, StoreLoop, VectorCoord
from .kernel_builder import KernelBuilder
from .lane_reduction import AccumulatorBuffer
from .rotary_loop import build_rotary_store_loop


def build_column_loop[Block](
    width: int, process_columns: Callable[[KernelContext, Block, Int64, Int64 | None], None]
) -> Callable[[KernelContext, Block, Int64, Int64], None]:
    """Build a loop that calls `process_columns(ctx, block, k, valid_lanes)` every `width` of k."""

    @device_function
    def iterate_columns(ctx: KernelContext, block: Block, k: Int64, k_end: Int64) -> None:
        while k + width <= k_end:
            process_columns(ctx, block, k, None)
            k += width
        if k < k_end:
            process_columns(ctx, block, k, k_end - k)

    return iterate_columns


def build_reduce_loop[Coefficients](
    builder: KernelBuilder,
    buffer: AccumulatorBuffer,
    emit_coefficients: Callable[[KernelContext, SegmentBatch, Int64], Coefficients],
    emit_accumulate: Callable[[KernelContext, Fragment, Coefficients, list[Value]], list[Value]],
    width: int,
    long_width: int = 0,
) -> ReduceLoop:
    """Build a loop that reduces each segment of a batch into `buffer`, `width` elements at a time.

    It first clears those segments' accumulators. A long segment starts with `long_width` elements
    at a time, if that is more.
    `emit_coefficients(ctx, batch, j)` loads what is constant in segment j.
    `emit_accumulate(ctx, fragment, coefficients, sums)` returns the updated sums.
    """
    lanes = builder.lanes
    is_layer_norm = builder.is_layer_norm
    load_coefficients = intrinsic(emit_coefficients)
    clear_accumulators = buffer.clear
    make_unrolled_zeros = intrinsic(lambda: buffer.make_zeros(width))
    make_vector_zeros = intrinsic(lambda: buffer.make_zeros(lanes))

    @intrinsic
    def accumulate_fragment(
        ctx: KernelContext, coord: VectorCoord, coefficients: Coefficients, sums: list[Value]
    ) -> list[Value]:
        fragment = builder.make_fragment(ctx, coord, sums[0].lanes)
        return emit_accumulate(ctx, fragment, coefficients, sums)

    @intrinsic
    def flush_sums(batch: SegmentBatch, j: Int64, sums: list[Value]) -> None:
        buffer.accumulate_segment(batch.accumulators, j - batch.first_j, sums)

    def build_unmasked_loop(step: int) -> ReduceLoop:
        make_zeros = intrinsic(lambda: buffer.make_zeros(step))

        @device_function
        def reduce_unmasked(
            ctx: KernelContext,
            batch: SegmentBatch,
            i_start: Int64,
            i_end: Int64,
            j: Int64,
            j_end: Int64,
            k_start: Int64,
            k_end: Int64,
        ) -> None:
            while j < j_end:
                coefficients = load_coefficients(ctx, batch, j)
                sums = make_zeros()
                for i in range(i_start, i_end):
                    k = k_start
                    while k < k_end:
                        coord = VectorCoord(i, j, k, None)
                        sums = accumulate_fragment(ctx, coord, coefficients, sums)
                        k += step
                flush_sums(batch, j, sums)
                j += 1

        return reduce_unmasked

    reduce_unrolled = build_unmasked_loop(width)
    has_long_loop = long_width > width
    reduce_long = build_unmasked_loop(long_width) if has_long_loop else intrinsic(lambda *_: None)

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
        i_end = i_start + 1 if is_layer_norm else i_end
        samples = range(i_start, i_end)
        segments = range(j, j_end)
        for segment in range(j - batch.first_j, j_end - batch.first_j):
            clear_accumulators(batch.accumulators, segment)
        if has_long_loop and ctx.params.spatial_size >= MIN_LONG_SEGMENT_SIZE:
            long_end = k_end - ((k_end - k_start) & (long_width - 1))
            reduce_long(ctx, batch, i_start, i_end, j, j_end, k_start, long_end)
            k_start = long_end
        tail_size = (k_end - k_start) & (width - 1)
        tail_start = k_end - tail_size
        if k_start < tail_start:
            reduce_unrolled(ctx, batch, i_start, i_end, j, j_end, k_start, tail_start)
        if tail_size > lanes:
            for j in segments:
                coefficients = load_coefficients(ctx, batch, j)
                sums = make_unrolled_zeros()
                for i in samples:
                    tail = VectorCoord(i, j, tail_start, tail_size)
                    sums = accumulate_fragment(ctx, tail, coefficients, sums)
                flush_sums(batch, j, sums)
        elif tail_size:
            for j in segments:
                coefficients = load_coefficients(ctx, batch, j)
                vector_sums = make_vector_zeros()
                for i in samples:
                    tail = VectorCoord(i, j, tail_start, tail_size)
                    vector_sums = accumulate_fragment(ctx, tail, coefficients, vector_sums)
                flush_sums(batch, j, vector_sums)

    return reduce_segments


def build_store_loop[Batch, Coefficients](
    builder: KernelBuilder,
    emit_coefficients: Callable[[KernelContext, Batch, Int64], Coefficients],
    emit_store: Callable[[KernelContext, Fragment, Coefficients], None],
    block_size: int = 0,
    allow_non_temporal: bool = True,
) -> StoreLoop[Batch]:
    """Build a loop that computes and stores the outputs of a range of segments.

    `emit_coefficients(ctx, batch, j)` loads what is constant in segment j, and
    `emit_store(ctx, fragment, coefficients)` stores one fragment. With a `block_size`, every
    fragment is one block. Non-temporal stores start at the first cache line boundary of a segment.
    """
    if rotation := builder.kernel.paired_rotation:
        return build_rotary_store_loop(builder, rotation, emit_coefficients, emit_store)
    if builder.kernel.rotations and not block_size:  # its vectors cannot start at any column
        allow_non_temporal = False
    width = block_size or builder.unrolled_width
    lanes = block_size or builder.lanes
    item_bytes = {name: builder.item_bytes[name] for name in builder.non_temporal_outputs}
    alignments = {name: min(CACHE_LINE_BYTES, width * size) for name, size in item_bytes.items()}
    line_width = block_size or min(width, CACHE_LINE_BYTES // min(item_bytes.values()))
    # One cache line per iteration leaves the fewest elements to cached stores. But in the
    # channels-last pattern each coefficient row needs a pointer, and the backward pass has five.
    should_unroll = width > line_width and (
        (builder.is_channels_last and builder.kernel.backward)
        or (builder.has_16_vector_registers and builder.is_compute_bound)
    )
    load_coefficients = intrinsic(emit_coefficients)

    def build_store(
        fragment_lanes: int, is_non_temporal: bool
    ) -> Callable[[KernelContext, VectorCoord, Coefficients, Sequence[Value] | None], None]:
        @intrinsic
        def store_fragment(
            ctx: KernelContext,
            coord: VectorCoord,
            coefficients: Coefficients,
            affine_bits: Sequence[Value] | None,
        ) -> None:
            fragment = builder.make_fragment(ctx, coord, fragment_lanes, is_non_temporal)
            fragment.loaded_bits.update(zip(builder.affine_args, affine_bits or (), strict=False))
            emit_store(ctx, fragment, coefficients)
            builder.prefetch_next_tile(ctx, fragment)

        return store_fragment

    def build_affine_loader(
        fragment_lanes: int,
    ) -> Callable[[KernelContext, Int64, Int64], list[Value]]:
        # Hoisted by hand: LLVM assumes that outputs alias the weights, and reloads them per row.
        @intrinsic
        def load_affine_bits(ctx: KernelContext, k: Int64, valid_lanes: Int64) -> list[Value]:
            fragment = builder.make_fragment(ctx, VectorCoord(k, k, k, valid_lanes), fragment_lanes)
            return [fragment.load_bits(arg_name) for arg_name in builder.affine_args]

        return load_affine_bits

    def get_address(ctx: KernelContext, arg_name: str, i: Int64, j: Int64, k: Int64) -> Value:
        return builder.get_args(ctx).get_address(arg_name, as_value(i), as_value(j), as_value(k))

    @intrinsic
    def is_aligned(ctx: KernelContext, i: Int64, j: Int64, k: Int64) -> Value:
        misalignments = (
            get_address(ctx, arg_name, i, j, k) & alignment - 1
            for arg_name, alignment in alignments.items()
        )
        return reduce(Value.__or__, misalignments).equals(0)

    @intrinsic
    def count_head_elements(ctx: KernelContext, i: Int64, j: Int64, k: Int64) -> Int64:
        """Count the elements from `k` to the next aligned one."""
        arg_name = builder.non_temporal_outputs[0]
        alignment_mask = 0 if block_size else alignments[arg_name] - 1
        head_bytes = -get_address(ctx, arg_name, i, j, k) & alignment_mask
        return as_int(head_bytes >> (item_bytes[arg_name].bit_length() - 1))

    @intrinsic
    def prefetch_boundary(ctx: KernelContext, i: Int64, j: Int64, k: Int64) -> None:
        """Prefetch a line that two segments share: a miss on its cached store stalls later stores.

        The masked store at the head of a segment also waits for the next line, without writing it.
        """
        for arg_name in builder.non_temporal_outputs:
            address = get_address(ctx, arg_name, i, j, k)
            is_line_start = (address & CACHE_LINE_BYTES - 1).equals(0)
            address = where(is_line_start, ctx.scratch, address)  # scratch is already cached
            prefetch_line(address)
            prefetch_line(address + CACHE_LINE_BYTES)

    store_unrolled = build_store(width, is_non_temporal=False)
    store_vector = build_store(lanes, is_non_temporal=False)
    store_unrolled_non_temporal = build_store(width, is_non_temporal=True)
    store_line_non_temporal = build_store(line_width, is_non_temporal=True)
    load_unrolled_affine = build_affine_loader(width)
    load_vector_affine = build_affine_loader(lanes)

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
        segments = range(j, j_end)
        tail_size = (k_end - k_start) & (width - 1)
        tail_start = k_end - tail_size
        if (
            allow_non_temporal
            and ctx.params.use_non_temporal
            and is_aligned(ctx, i, j, k_start + count_head_elements(ctx, i, j, k_start))
        ):
            prefetch_boundary(ctx, i, j, k_start)
            for j in segments:
                prefetch_boundary(ctx, i, j, k_end)
            for j in segments:
                coefficients = load_coefficients(ctx, batch, j)
                k = k_start
                while k < k_end:
                    if is_aligned(ctx, i, j, k):
                        if should_unroll:
                            while k + width <= k_end:
                                coord = VectorCoord(i, j, k, None)
                                store_unrolled_non_temporal(ctx, coord, coefficients, None)
                                k += width
                        while k + line_width <= k_end:
                            coord = VectorCoord(i, j, k, None)
                            store_line_non_temporal(ctx, coord, coefficients, None)
                            k += line_width
                    if k < k_end:
                        count = min(count_head_elements(ctx, i, j, k) or lanes, lanes, k_end - k)
                        store_vector(ctx, VectorCoord(i, j, k, count), coefficients, None)
                        k += count
            return
        if k_start < tail_start:
            for j in segments:
                coefficients = load_coefficients(ctx, batch, j)
                k = k_start
                while k < tail_start:
                    store_unrolled(ctx, VectorCoord(i, j, k, None), coefficients, None)
                    k += width
        if tail_size > lanes:
            unrolled_affine = load_unrolled_affine(ctx, tail_start, tail_size)
            for j in segments:
                tail = VectorCoord(i, j, tail_start, tail_size)
                store_unrolled(ctx, tail, load_coefficients(ctx, batch, j), unrolled_affine)
        elif tail_size:
            vector_affine = load_vector_affine(ctx, tail_start, tail_size)
            for j in segments:
                tail = VectorCoord(i, j, tail_start, tail_size)
                store_vector(ctx, tail, load_coefficients(ctx, batch, j), vector_affine)

    return store_segments
