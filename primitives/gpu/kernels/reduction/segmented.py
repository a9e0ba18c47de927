"""A segmented reduction: one block reduces many segments, with a few adjacent lanes on each.

Each lane adds up a strided share of its segment's partial results, and a warp butterfly combines
the lanes. A partial result is a list of plain sums, or the fields of a `Moments`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from primkey.primitives.codegen.moments import Moments
from primkey.primitives.codegen.values import ScalarType, Value, make_constant, where
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    add_i32,
    get_i32_params,
    is_less_i32,
    to_i32,
    to_value,
)
from primkey.primitives.gpu.params import WARP_SIZE
from primkey.primitives.gpu.resources import COMBINE_UNROLL

from .shifted_moments import check_shift
from .warp import sum_in_warp


class SegmentShape(NamedTuple):
    segment_count: Value
    partials_per_segment: Value
    log2_lanes_per_segment: Value


class SegmentedReduction[Tile](NamedTuple):
    """The emitters that define one segmented reduction over a block's tile.

    Attributes:
        get_shape: Returns the sizes of the reduction.
        load_partial: Takes `(ctx, tile, segment_index, partial_index, valid_lanes)`, and returns
            that partial result, or zeros if `valid_lanes` is not positive.
        store_result: Takes `(ctx, tile, segment_index, result)`. One lane per segment calls it.
        sum_count: The number of plain sums in a partial result, or 0 if it is a `Moments`.
    """

    get_shape: Callable[[KernelContext, Tile], SegmentShape]
    load_partial: Callable[[KernelContext, Tile, Value, Value, Value], Sequence[Value]]
    store_result: Callable[[KernelContext, Tile, Value, Sequence[Value]], None]
    sum_count: int


class _LaneShare(NamedTuple):
    """A lane's share of a segment: every `lane_count`th partial result from `lane_index` on."""

    segment_index: Value
    partial_count: Value
    lane_index: Value
    lane_count: Value


def _build_segment_reduction[Tile](
    scalar_type: ScalarType, reduction: SegmentedReduction[Tile]
) -> Callable[[KernelContext, Tile, _LaneShare], Sequence[Value]]:
    """Build the device function that gives every lane of a segment that segment's result."""

    @intrinsic
    def load_partials(
        ctx: KernelContext, tile: Tile, share: _LaneShare, start: Value
    ) -> list[Sequence[Value]]:
        indices = [start + share.lane_index + share.lane_count * i for i in range(COMBINE_UNROLL)]
        return [
            reduction.load_partial(ctx, tile, share.segment_index, i, share.partial_count - i)
            for i in indices
        ]

    @intrinsic
    def accumulate_partials(
        share: _LaneShare,
        start: Value,
        partials: list[Sequence[Value]],
        shift: Value,
        sums: list[Value],
        is_first_try: Value,
    ) -> tuple[Value, Value, list[Value]]:
        if not reduction.sum_count:
            # The shift of a segment's first partial result is nearly always near the overall mean.
            moments = [Moments(*fields) for fields in partials]
            first_shift = instructions.shuffle_up(moments[0].shift, share.lane_index)
            shift = where(is_first_try & start.equals(0), first_shift, shift)
            partials = [[part.element_count, *part.compute_shifted_sums(shift)] for part in moments]
        for terms in partials:
            sums = [total + term for total, term in zip(sums, terms, strict=True)]
        return start + share.lane_count * COMBINE_UNROLL, shift, sums

    make_zero = intrinsic(lambda: make_constant(scalar_type, 0))
    make_zero_sums = intrinsic(lambda: [make_constant(scalar_type, 0)] * (reduction.sum_count or 3))

    @intrinsic
    def get_loop_bounds(ctx: KernelContext, tile: Tile, share: _LaneShare) -> tuple[Value, Value]:
        return reduction.get_shape(ctx, tile).partials_per_segment, share.lane_count

    @device_function
    def sum_partials(
        ctx: KernelContext, tile: Tile, share: _LaneShare, shift: Value, is_first_try: Value
    ) -> tuple[Value, list[Value]]:
        partial_count, lane_count = get_loop_bounds(ctx, tile, share)
        start = to_i32(0)
        sums = make_zero_sums()
        while True:
            partials = load_partials(ctx, tile, share, start)
            start, shift, sums = accumulate_partials(
                share, start, partials, shift, sums, is_first_try
            )
            if not is_less_i32(start, partial_count):
                return shift, sum_in_warp(sums, lane_count)

    @intrinsic
    def make_moments(shift: Value, sums: list[Value]) -> Moments:
        element_count, total, sum_of_squares = sums
        return Moments(element_count, shift, total, sum_of_squares)

    @device_function
    def reduce_moments(ctx: KernelContext, tile: Tile, share: _LaneShare) -> Sequence[Value]:
        shift = make_zero()
        is_first_try = to_value(True)
        while True:
            shift, sums = sum_partials(ctx, tile, share, shift, is_first_try)
            moments = make_moments(shift, sums)
            shift, needs_retry = check_shift(moments)
            if not (needs_retry and is_first_try):
                return moments
            is_first_try = to_value(False)

    @device_function
    def reduce_sums(ctx: KernelContext, tile: Tile, share: _LaneShare) -> Sequence[Value]:
        _shift, sums = sum_partials(ctx, tile, share, make_zero(), to_value(False))
        return sums

    return reduce_sums if reduction.sum_count else reduce_moments


def build_segmented_reduction[Tile](
    scalar_type: ScalarType, reduction: SegmentedReduction[Tile]
) -> Callable[[KernelContext, Tile], None]:
    """Build the device function that runs `reduction`. All threads of the block must call it."""
    reduce_segment = _build_segment_reduction(scalar_type, reduction)

    @intrinsic
    def get_segment_range(ctx: KernelContext, tile: Tile) -> tuple[Value, Value, Value]:
        """Return the start, stop and step of the loop over the first segments of this warp."""
        shape = reduction.get_shape(ctx, tile)
        return (
            (ctx.thread_index.to("i32") & -WARP_SIZE) >> shape.log2_lanes_per_segment,
            shape.segment_count,
            get_i32_params(ctx).threads_per_block >> shape.log2_lanes_per_segment,
        )

    @intrinsic
    def locate_share(
        ctx: KernelContext, tile: Tile, first_segment: Value
    ) -> tuple[_LaneShare, Value]:
        """Return the lane's share, and whether it stores the segment's result."""
        shape = reduction.get_shape(ctx, tile)
        warp_lane = ctx.thread_index.to("i32") & (WARP_SIZE - 1)
        lane_count = make_constant("i32", 1) << shape.log2_lanes_per_segment
        segment_index = first_segment + (warp_lane >> shape.log2_lanes_per_segment)
        lane_index = warp_lane & (lane_count - 1)
        is_valid = segment_index < shape.segment_count
        partial_count = where(is_valid, shape.partials_per_segment, 0)
        share = _LaneShare(segment_index, partial_count, lane_index, lane_count)
        return share, is_valid & lane_index.equals(0)

    @intrinsic
    def store_result(
        ctx: KernelContext, tile: Tile, share: _LaneShare, result: Sequence[Value]
    ) -> None:
        reduction.store_result(ctx, tile, share.segment_index, result)

    @device_function
    def reduce_segments(ctx: KernelContext, tile: Tile) -> None:
        first_segment, segment_count, step = get_segment_range(ctx, tile)
        while is_less_i32(first_segment, segment_count):
            share, is_leader = locate_share(ctx, tile, first_segment)
            result = reduce_segment(ctx, tile, share)
            if is_leader:
                store_result(ctx, tile, share, result)
            first_segment = add_i32(first_segment, step)

    return reduce_segments
