"""Loads and stores the first lanes of a vector without a mask: one move per bit of their count.

Before AVX-512 there are no masked moves of 8 or 16 bits, and AMD's masked stores are microcoded.
Every vector's lane count is a power of two.
"""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    ScalarType,
    Value,
    load,
    make_constant,
    store,
    where,
)

from .llvm_ir import IrBuilder, emit_concatenate


def _emit_if_else(
    builder: IrBuilder,
    condition: Value,
    emit_then: Callable[[], Value],
    emit_else: Callable[[], Value],
) -> Value:
    """Emit a branch on `condition`, and return the phi of the two results."""
    incoming = []
    with builder.if_else(condition.handle) as branches:
        for branch, emit_ir in zip(branches, (emit_then, emit_else), strict=True):
            with branch:
                value = emit_ir()
                incoming.append((value.handle, builder.block))
    merged = builder.phi(value.handle.type)
    for pair in incoming:
        merged.add_incoming(*pair)
    return Value(value.scalar_type, value.lanes, merged)


def _locate_part(
    address: Value, scalar_type: ScalarType, size: int, count: Value
) -> tuple[Value, Value]:
    """Return whether `count` has the bit `size`, and the address of that part, largest first."""
    exists = (count & size).not_equals(0)
    return exists, address + (count & -2 * size) * SCALAR_TYPE_BYTES[scalar_type]


def load_partial(
    builder: IrBuilder, address: Value, scalar_type: ScalarType, lanes: int, count: Value
) -> Value:
    """Load the first `count` of `lanes` lanes. The others are zero."""

    def load_parts(lanes: int, count: Value) -> Value:
        if not (size := lanes // 2):
            return make_constant(scalar_type, 0)
        smaller_parts = load_parts(size, count)
        exists, start = _locate_part(address, scalar_type, size, count)
        return _emit_if_else(
            builder,
            exists,
            lambda: emit_concatenate(builder, [load(start, scalar_type, size), smaller_parts]),
            lambda: emit_concatenate(builder, [smaller_parts, make_constant(scalar_type, 0, size)]),
        )

    return _emit_if_else(
        builder,
        count >= lanes,
        lambda: load(address, scalar_type, lanes),
        lambda: load_parts(lanes, where(count > 0, count, 0)),
    )


def store_partial(builder: IrBuilder, address: Value, value: Value, count: Value) -> None:
    """Store the first `count` lanes of `value`."""

    def store_parts(value: Value, count: Value) -> None:
        if size := value.lanes // 2:
            low, high = value.select_lanes(range(size)), value.select_lanes(range(size, 2 * size))
            exists, start = _locate_part(address, value.scalar_type, size, count)

            def store_low_half() -> Value:
                store(start, low)
                return high

            store_parts(_emit_if_else(builder, exists, store_low_half, lambda: low), count)

    with builder.if_else((count >= value.lanes).handle) as (if_full, if_partial):
        with if_full:
            store(address, value)
        with if_partial:
            store_parts(value, where(count > 0, count, 0))
