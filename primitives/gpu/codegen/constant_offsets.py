"""Reassociates integer arithmetic so that constant offsets are added last.

A thread's vectors lie at constant offsets from its first. Written as `base + (k + 256) * 2`, each
needs its own 64-bit address register. As `(base + k * 2) + 512` they share one, and the constant
becomes the instruction's immediate offset. The compiler does not reassociate this by itself.
"""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.codegen.values import SCALAR_TYPE_BYTES, Op, ScalarType

from .scalar_builder import Register, ScalarBuilder


class OffsetSum(NamedTuple):
    """The integer `base + constant`. A `base` of None stands for zero."""

    base: Register | None
    constant: int


class OffsetReassociator:
    """Emits the integer operations of one intrinsic, and tracks each result as an `OffsetSum`."""

    def __init__(self, builder: ScalarBuilder) -> None:
        self._builder = builder
        self._sums: dict[Register, OffsetSum] = {}

    def split_sum(self, register: Register) -> OffsetSum:
        return self._sums.get(register) or OffsetSum(register, 0)

    def emit_sum(self, scalar_type: ScalarType, base: Register | None, constant: int) -> Register:
        """Emit `base + constant`, with `constant` wrapped to the range of `scalar_type`."""
        sign_bit = 1 << 8 * SCALAR_TYPE_BYTES[scalar_type] - 1
        constant = (constant + sign_bit) % (2 * sign_bit) - sign_bit
        result = self._builder.emit_constant(scalar_type, constant)
        if base is not None:
            result = self._builder.emit_integer_op("add", base, result) if constant else base
        self._sums[result] = OffsetSum(base, constant)
        return result

    def emit_low_word(self, register: Register) -> Register:
        """Truncate the i64 `register` to i32."""
        base, constant = self.split_sum(register)
        low_word = None if base is None else self._builder.emit_cast("trunci", "i32", base)
        return self.emit_sum("i32", low_word, constant)

    def emit_integer_op(
        self, op: Op, scalar_type: ScalarType, x: Register, y: Register
    ) -> Register:
        x_base, x_constant = self.split_sum(x)
        y_base, y_constant = self.split_sum(y)
        emit_op = self._builder.emit_integer_op
        if op == "add":
            if x_base is None or y_base is None:
                base = y_base if x_base is None else x_base
            else:
                base = emit_op(op, x_base, y_base)
            return self.emit_sum(scalar_type, base, x_constant + y_constant)
        if op == "sub" and x_base is not None:
            base = x_base if y_base is None else emit_op(op, x_base, y_base)
            return self.emit_sum(scalar_type, base, x_constant - y_constant)
        if op == "mul" and y_base is None:
            base = None if x_base is None else emit_op(op, x_base, y)
            return self.emit_sum(scalar_type, base, x_constant * y_constant)
        return emit_op(op, x, y)
