"""Warp-level butterfly reductions. Every participating lane ends with the same bits."""

from __future__ import annotations

from functools import partial

from primkey.primitives.codegen.values import Op, Value, apply_op, make_constant
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import add_i32, is_less_i32, to_i32


def _emit_butterfly_step(
    op: Op, values: list[Value], lane_mask: Value, member_mask: Value | None = None
) -> list[Value]:
    return [
        apply_op(op, value, instructions.shuffle_xor(value, lane_mask, member_mask))
        for value in values
    ]


def reduce_in_warp(
    op: Op, values: list[Value], width: int, member_mask: Value | None = None
) -> list[Value]:
    """Emit an unrolled reduction of `values` over each `width` adjacent lanes, a power of two.

    `member_mask` is that of `shuffle_xor`.
    """
    for level in range(width.bit_length() - 1):
        values = _emit_butterfly_step(op, values, make_constant("i32", 1 << level), member_mask)
    return values


_add_butterfly_step = intrinsic(partial(_emit_butterfly_step, "add"))


@device_function
def sum_in_warp(values: list[Value], width: Value) -> list[Value]:
    """Sum `values` over each `width` adjacent lanes, a power of two known only at run time.

    All lanes of the warp must call this.
    """
    lane_mask = to_i32(1)
    while is_less_i32(lane_mask, width):
        values = _add_butterfly_step(values, lane_mask)
        lane_mask = add_i32(lane_mask, lane_mask)
    return values
