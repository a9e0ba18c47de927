"""Horizontal reductions of many segments at once, each into one lane of the result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    ArithmeticOp,
    ScalarType,
    Value,
    apply_op,
    load,
    make_constant,
    mask_lanes,
    store,
)
from primkey.primitives.cpu.codegen.emitter import allocate_stack
from primkey.primitives.cpu.codegen.frontend import Int64, as_value, intrinsic


def reduce_lane_groups(
    op: ArithmeticOp, value: Value, group_lanes: int, result_lanes: int = 1
) -> Value:
    """Reduce every `group_lanes` adjacent lanes to `result_lanes`, in `reduce_lanes`'s order."""
    while group_lanes > result_lanes:
        group_lanes //= 2
        low_lanes = [lane for lane in range(value.lanes) if not lane & group_lanes]
        high_lanes = [lane + group_lanes for lane in low_lanes]
        value = apply_op(op, value.select_lanes(low_lanes), value.select_lanes(high_lanes))
    return value


def make_zeros(count: int, scalar_type: ScalarType, lanes: int) -> list[Value]:
    """Return `count` zero vectors."""
    return [make_constant(scalar_type, 0, lanes) for _ in range(count)]


def accumulate_f64(sums: Iterable[Value], addends: Iterable[Value]) -> list[Value]:
    """Add each of `addends` to the matching f64 vector of `sums`."""
    return [total + addend.to("f64") for total, addend in zip(sums, addends, strict=True)]


class AccumulatorBuffer:
    """The layout of a stack buffer with `field_count` vectors for each of `lanes` segments.

    `allocate` and `clear` are intrinsics; the methods emit IR.
    """

    def __init__(
        self, op: ArithmeticOp, scalar_type: ScalarType, lanes: int, field_count: int
    ) -> None:
        self.op = op
        self.scalar_type = scalar_type
        self.lanes = lanes
        self.field_count = field_count
        self.vector_bytes = lanes * SCALAR_TYPE_BYTES[scalar_type]
        self.allocate = intrinsic(lambda: allocate_stack(field_count * lanes * self.vector_bytes))
        self.clear = intrinsic(self._clear_segment)

    def make_zeros(self, lanes: int) -> list[Value]:
        return make_zeros(self.field_count, self.scalar_type, lanes)

    def _list_addresses(self, buffer: Value, segment: Int64) -> list[Value]:
        return [
            buffer + (segment + field * self.lanes) * self.vector_bytes
            for field in range(self.field_count)
        ]

    def _clear_segment(self, buffer: Value, segment: Int64) -> None:
        for address in self._list_addresses(buffer, segment):
            store(address, make_constant(self.scalar_type, 0, self.lanes))

    def accumulate_segment(self, buffer: Value, segment: Int64, values: Sequence[Value]) -> None:
        """Combine `values`, one per field, with the accumulators of `segment`."""
        for address, value in zip(self._list_addresses(buffer, segment), values, strict=True):
            reduced = reduce_lane_groups(self.op, value, value.lanes, self.lanes)
            store(address, apply_op(self.op, load(address, self.scalar_type, self.lanes), reduced))

    def reduce_segments(self, buffer: Value, segment_count: Int64) -> list[Value]:
        """Return one vector per field, with one lane per segment. Further lanes are zero."""
        field_bytes = self.lanes * self.vector_bytes
        fields = (
            load(buffer + field * field_bytes, self.scalar_type, self.lanes * self.lanes)
            for field in range(self.field_count)
        )
        return [
            mask_lanes(as_value(segment_count), reduce_lane_groups(self.op, field, self.lanes))
            for field in fields
        ]
